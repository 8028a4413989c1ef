"""Read run.json and table2.csv, the files besides table.csv that determine a run's verdicts."""

import csv
import io
from dataclasses import asdict
from pathlib import Path

import pandas as pd

from repro.core.errors import InputError, wrap_read_errors
from repro.core.limits import read_limited_bytes
from repro.core.types import Record
from repro.storage.files import FORMAT_COLUMN, read_optional_record, require_known_format
from repro.verification.reconstruction import Reconstruction


def read_run_tolerance(table_path: Path) -> float | None:
    """Return `scoring.tolerance` of the run whose table.csv is `table_path`, if there is one."""
    path = table_path.with_name("run.json")
    if table_path.name != "table.csv":
        return None
    with wrap_read_errors(path):  # another tool's run.json has no `format`, and reads as empty
        settings = read_optional_record(path).get("settings", {})
        tolerance = settings.get("scoring", {}).get("tolerance")
    if tolerance is not None and not (isinstance(tolerance, float) and 0 < tolerance < 1):
        raise InputError(f"{path}: scoring.tolerance must be between 0 and 1, not {tolerance!r}")
    return tolerance


def read_csv_frame(path: Path) -> pd.DataFrame:
    """Read a CSV file that a run wrote. Every value is a string, and a missing value is empty."""
    with wrap_read_errors(path):
        text = read_limited_bytes(path).decode("utf-8-sig")
        # Unlike pandas.read_csv, this accepts an empty file and rows with extra fields.
        records = list(csv.DictReader(io.StringIO(text, ""), restval=""))
        versions = (float(record.get(FORMAT_COLUMN) or 0) for record in records)
        require_known_format(max(versions, default=0), path)
        return pd.DataFrame(records, dtype=object)


def judge_table2(run_directory: Path) -> list[Record]:
    """Return the rows of the run's table2.csv with recomputed verdicts, or [] if it has none."""
    path = run_directory / "table2.csv"
    if not path.is_file():
        return []
    rows = []
    with wrap_read_errors(path):
        for record in read_csv_frame(path).to_dict("records"):
            required = ("dataset", "steps", "n", "error", "standard_error", "images", "weights")
            if missing := [name for name in required if name not in record]:
                if FORMAT_COLUMN not in record:  # a user's file of the same name
                    return []
                raise ValueError(f"missing columns: {', '.join(missing)}")
            reconstruction = Reconstruction(
                record["dataset"],
                int(record["steps"]),
                int(record["n"]),
                float(record["error"] or "nan"),
                float(record["standard_error"] or "nan"),
                record["images"],
                record["weights"],
                record.get("initial_weights"),
                record.get("training_images"),
            )
            verdict, reason = reconstruction.judge()
            judgement = {"verdict": verdict, "reason": reason}
            rows.append(
                asdict(reconstruction) | judgement | {"paper_error": reconstruction.paper_error}
            )
    return rows
