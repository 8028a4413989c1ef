"""A temporary mirror of a run's directory, in which a dry run can invalidate and write freely."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from repro.storage.files import PARTIAL_PREFIX
from repro.workflow.planning.directory import TARGET_FILE_RULES
from repro.workflow.planning.paths import get_output_path
from repro.workflow.planning.plan import Plan
from repro.workflow.planning.plan_files import relocate_plan

# These files are large, and nothing modifies them in place.
_LINKED_SUFFIXES = (".npz", ".npy", ".pt", ".safetensors", ".png", ".damaged")


@contextmanager
def mirror_run(plan: Plan) -> Iterator[Plan]:
    """Yield the plan of the mirror."""
    with TemporaryDirectory(prefix="ddim-repro-") as directory:
        mirror = relocate_plan(plan, Path(directory, "mirror"))
        mirror.out.mkdir(parents=True, exist_ok=True)
        for path in plan.out.glob("*.*"):
            (mirror.out / path.name).symlink_to(path)
        for source, _, names in os.walk(plan.work, followlinks=True):
            if PARTIAL_PREFIX not in (relative_path := os.path.relpath(source, plan.work)):
                (mirror.work / relative_path).mkdir(parents=True, exist_ok=True)
                for name in names:
                    _mirror_file(Path(source, name), mirror.work / relative_path / name)
        yield mirror


def unlink_stale_targets(mirror: Plan) -> None:
    """Remove the links to the target files that a real run would replace."""
    for name, rule in TARGET_FILE_RULES.items():
        if not get_output_path(mirror, rule).exists():
            (mirror.out / name).unlink(missing_ok=True)


def mirror_working_directory(mirror: Plan, relative_out: Path) -> Path:
    """Return a temporary directory in which the path `relative_out` leads to the mirror."""
    directory = mirror.out.parent / "parent" / "current"
    directory.mkdir(parents=True)
    (directory / relative_out).parent.mkdir(parents=True, exist_ok=True)
    (directory / relative_out).symlink_to(mirror.out)
    if (metadata := Path(".snakemake").absolute()).is_dir():
        (directory / metadata.name).symlink_to(metadata)
    return directory


def _mirror_file(source: Path, target: Path) -> None:
    if source.suffix in _LINKED_SUFFIXES:
        target.symlink_to(source)
        return
    with suppress(FileNotFoundError):  # an active run has deleted it
        shutil.copy2(source, target)
