"""Progress bars and the encoding of terminal output."""

import io
import sys
from typing import Any

from tqdm import tqdm

# A workflow job sets this, because its standard error is its log file.
on_stdout = False


def create_progress_bar(label: str, total: int | None, unit: str = "image", **options: Any) -> tqdm:
    """Create a bar that appears after 1 s. In a log file, it updates at most every 10 s."""
    file = sys.stdout if on_stdout else sys.stderr
    return tqdm(
        desc=label,
        total=total,
        unit=unit,
        file=file,
        delay=1,
        mininterval=0.2 if file.isatty() else 10,
        dynamic_ncols=file.isatty(),
        **options,
    )


def replace_unencodable_output() -> None:
    """Make stdout print "?" for characters that its encoding lacks, such as η or σ̂."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
