"""The names of the top-level files in a run's directory, and the check of its `work/`."""

from collections.abc import Collection, Iterable
from pathlib import Path

from repro.core.errors import InputError
from repro.reporting.captions import (
    CHART_CAPTIONS,
    IMAGE_FIGURE_CAPTIONS,
    get_figure_path,
    get_training_fid_path,
)
from repro.workflow.planning.migrations import has_legacy_run_record

TABLE_NAMES = ("table.csv", "run.json")
TABLE2_NAME = "table2.csv"
# The top-level files that are Snakemake targets, and the rules that write them.
TARGET_FILE_RULES = {"table.csv": "table", "report.html": "report"}


def list_report_names(dataset_names: Iterable[str]) -> list[str]:
    """Return the files that `write_report` writes."""
    return [
        "report.html",
        "table.md",
        "table.tex",
        "paper-comparison.md",
        "paper-comparison.tex",
        *list_figure_names(dataset_names, CHART_CAPTIONS),
    ]


def list_figure_names(
    dataset_names: Iterable[str], kinds: Iterable[str] = IMAGE_FIGURE_CAPTIONS
) -> list[str]:
    return [get_figure_path(Path(), name, kind).name for name in dataset_names for kind in kinds]


def list_report_stage_names(dataset_names: Collection[str]) -> list[str]:
    """Return the files that the report stage may write."""
    return [
        TABLE2_NAME,
        *list_report_names(dataset_names),
        *list_figure_names(dataset_names),
        *(get_training_fid_path(Path(), name).name for name in dataset_names),
    ]


def check_work_directory(output_directory: Path) -> None:
    """Reject a `work` that no run created, because a run deletes files in it."""
    work = output_directory / "work"
    is_unused = not work.exists() or (work.is_dir() and not any(work.iterdir()))
    if not (is_unused or has_legacy_run_record(output_directory) or (work / "plans").is_dir()):
        raise InputError(f"{work} was not created by ddim-repro; move it, or choose another --out")
