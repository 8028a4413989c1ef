"""The text of one measurement in a table, before its values are parsed."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from repro.core.errors import InputError
from repro.core.types import normalize_name
from repro.verification.markup import Line


class Entry(NamedTuple):
    role: str
    column: str  # the column name in the input file
    text: str


@dataclass(frozen=True)
class TextRecord:
    line_number: int
    entries: list[Entry]

    def get_text(self, role: str) -> str:
        """Return the first non-empty value with this role, or ""."""
        return next((entry.text for entry in self.entries if entry.role == role and entry.text), "")


def is_comment(cells: list[str]) -> bool:
    return bool(cells and re.match(r"#(?!N/A)", cells[0]))


def iterate_data_lines(header: list[str], lines: list[Line]) -> Iterator[Line]:
    """Yield the lines with data, padded to the width of `header`."""
    names = [*map(normalize_name, header)]
    for line_number, cells in lines:
        # Concatenated files repeat the header.
        if (
            not normalize_name("".join(cells))
            or is_comment(cells)
            or [*map(normalize_name, cells)] == names
        ):
            continue
        # An unquoted decimal comma would otherwise shift the values into other columns.
        if any(cells[len(header) :]):
            raise InputError(
                f"line {line_number} has more values than the header has columns; "
                "quote each value that contains the column separator"
            )
        yield Line(line_number, (cells + [""] * len(header))[: len(header)])
