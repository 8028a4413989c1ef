"""Read a table file into `Row` objects. It may come from a run, a spreadsheet or an editor."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from charset_normalizer import from_bytes

from repro.core.errors import InputError, wrap_read_errors
from repro.core.limits import MAX_CELLS, read_limited_bytes
from repro.core.types import DDIM, Cell, normalize_dataset_name, normalize_name
from repro.scoring.estimate import COLUMNS as ESTIMATE_COLUMNS
from repro.scoring.estimate import Estimate
from repro.storage.files import FORMAT_COLUMN, require_known_format
from repro.verification import paper
from repro.verification.layouts import extract_records
from repro.verification.numbers import (
    parse_count,
    parse_fraction,
    parse_number,
    parse_number_list,
    split_annotation,
    split_spread,
)
from repro.verification.protocol import PROTOCOL_ROLES, parse_protocol
from repro.verification.records import Entry, TextRecord
from repro.verification.run_files import read_run_tolerance
from repro.verification.samplers import resolve_row_name
from repro.verification.verdict import Row

T = TypeVar("T")
# In priority order. charset_normalizer's ranking can decode a short UTF-8 table with η as cp1252.
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_DISTINGUISHING_ROLES = {*PROTOCOL_ROLES, "label", "n", "sample_source"}
_DISTINGUISHING_ROLES -= {"failure", "exported_verdict"}
_OPTIONAL_NUMBERS = (
    "evaluations",
    "sampling_seconds",
    "inception_score",
    "feature_precision",
    "feature_recall",
)
_OPTIONAL_COUNTS = ("training_steps", "training_batch_size", "seeds")


@dataclass(frozen=True)
class TableOptions:
    """The values of --dataset, --n and --tolerance."""

    dataset: str | None = None
    n: int | None = None
    tolerance: float | None = None
    is_fallback: bool = False  # if true, a table may state another data set or sample count


@dataclass(frozen=True)
class Table:
    rows: list[Row]
    notes: list[str]  # messages about the ignored parts of the file


def read_table(path: Path) -> list[Row]:
    """Return the rows of a table file, or of the table in a run's directory."""
    return load_table(path, TableOptions()).rows


def load_table(path: Path, options: TableOptions) -> Table:
    path = path / "table.csv" if path.is_dir() else path
    with wrap_read_errors(path):
        matches = from_bytes(read_limited_bytes(path), cp_isolation=_ENCODINGS, threshold=1)
        text = min(matches, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
        if text is None or "\0" in str(text):
            raise ValueError("not a text file; save the table as CSV")
        with _prefix_errors(f"{path}: "):
            extraction = extract_records(str(text))
    if not (records := extraction.records):
        raise InputError(f"{path} has a header but no rows")
    format_version = _parse_optional(records[0], FORMAT_COLUMN, parse_number)
    require_known_format(format_version or 0, path)
    _require_dataset_and_n(path, records, options)
    numbers = (record.get_text("eta") + " " + record.get_text("fid") for record in records)
    has_decimal_comma = any(re.search(r"\d,\d", text) for text in numbers)
    tolerance = options.tolerance or read_run_tolerance(path)
    rows, ignored_columns = [], extraction.ignored_columns
    for record in records:
        with _prefix_errors(f"{path}, line {record.line_number}: "):
            row = _parse_row(record, options, has_decimal_comma)
        stated_tolerance = _parse_optional(record, "tolerance", parse_fraction)
        is_tighter = 0 < (stated_tolerance or 0) <= row.default_tolerance
        rows.append(replace(row, tolerance=tolerance or (stated_tolerance if is_tighter else None)))
        if record.get_text("tolerance") and rows[-1].tolerance != (stated_tolerance or 0):
            ignored_columns.append("tolerance (only --tolerance or run.json can loosen it)")
    rows = _assign_model_labels(path, records, rows)
    row_count = len({(row.dataset, row.model, row.eta) for row in rows})
    if (cell_count := row_count * len({row.steps for row in rows})) > MAX_CELLS:
        raise InputError(
            f"{path} has a grid of {cell_count:,} cells, over the limit of {MAX_CELLS:,}"
        )
    notes = [
        f"Ignored the table at line {number}, whose header has no steps and FID columns."
        for number in extraction.skipped_line_numbers
    ]
    if ignored_columns:
        notes.append(f"Ignored columns: {', '.join(dict.fromkeys(ignored_columns))}.")
    return Table(rows, notes)


@contextmanager
def _prefix_errors(prefix: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{prefix}{error}") from None


def _require_dataset_and_n(path: Path, records: list[TextRecord], options: TableOptions) -> None:
    missing = {
        role: usage
        for role, usage in (("dataset", "--dataset NAME"), ("n", "--n N"))
        if not getattr(options, role)
        and not any(entry.role == role for record in records for entry in record.entries)
    }
    if missing:
        names = " and ".join("n (the sample count)" if role == "n" else role for role in missing)
        raise InputError(f"{path} does not specify {names}; pass {' and '.join(missing.values())}")


def _parse_row(record: TextRecord, options: TableOptions, has_decimal_comma: bool) -> Row:
    annotations = []

    def remove_annotation(role: str, text: str) -> str:
        number, annotation = split_annotation(text)
        annotations.append(Entry("annotation", role, annotation))
        return number

    def parse_annotated_count(text: str, role: str) -> int:
        return parse_count(remove_annotation(role, text), role, has_decimal_comma)

    dataset_name = _resolve_value(
        record, "dataset", options, lambda text, _: normalize_dataset_name(text)
    )
    n = _resolve_value(record, "n", options, parse_annotated_count)
    steps = _resolve_value(record, "steps", options, parse_annotated_count)
    # A run's labels are free text. It records the protocol in other columns, such as `weights`.
    is_from_run = bool(record.get_text(FORMAT_COLUMN))
    label_roles = ("model", "model_source") if is_from_run else ()
    protocol_entries = [entry for entry in record.entries if entry.role not in label_roles]
    sampler_label = "" if record.get_text("eta") else _get_name(record, "sampler")
    row_name, is_eta_inferred = (
        (sampler_label, False)
        if is_from_run and sampler_label and sampler_label != DDIM
        else resolve_row_name(record.entries)
    )
    fid_text, spread_text = split_spread(remove_annotation("fid", record.get_text("fid")))
    fid = parse_number(fid_text, "fid")
    sigma_hat_fid = paper.FID.get((dataset_name, Cell("hat", steps)))
    if (
        is_eta_inferred
        and fid
        and sigma_hat_fid
        and abs(fid / sigma_hat_fid - 1) <= paper.TOLERANCE
    ):
        raise InputError(
            f"DDPM may mean η = 1 or σ̂, and {fid} is near the paper's σ̂ value; "
            "add an eta column with 1 or hat, or write DDPM (σ̂)"
        )
    return Row(
        dataset_name,
        row_name,
        steps,
        n,
        fid,
        parse_number(record.get_text("standard_error"), "standard_error"),
        fid_spread=parse_number(record.get_text("fid_spread") or spread_text, "fid_spread"),
        kid=_parse_optional(record, "kid", lambda text, _: float(text.replace(",", "."))),
        influences=parse_number_list(record.get_text("influences"), "influences"),
        model_source=_get_name(record, "model_source"),
        sample_source=_get_name(record, "sample_source"),
        seed=_parse_seed(record),
        reference_sha256=record.get_text("reference_sha256").lower() or None,
        **_parse_optional_numbers(record),
        **_parse_estimate(record),
        **parse_protocol(protocol_entries + annotations, dataset_name, Cell(row_name, steps)),
    )


def _get_name(record: TextRecord, role: str) -> str | None:
    return _unescape_formula(record.get_text(role)) or None


def _unescape_formula(text: str) -> str:
    """Remove the apostrophe that `write_table` puts before a name such as `+EMA`."""
    return re.sub(r"^'(?=\s*[-=+@])", "", text)


def _parse_seed(record: TextRecord) -> int | None:
    for _, column, text in record.entries:
        if normalize_name(column) == "seed":
            with suppress(InputError):
                return 0 if re.fullmatch(r"0([.,]0+)?", text) else parse_count(text, "seed")
    return None


def _parse_optional_numbers(record: TextRecord) -> dict[str, Any]:
    numbers = {role: _parse_optional(record, role, parse_number) for role in _OPTIONAL_NUMBERS}
    return numbers | {role: _parse_optional(record, role, parse_count) for role in _OPTIONAL_COUNTS}


def _resolve_value(
    record: TextRecord, role: str, options: TableOptions, parse: Callable[[str, str], T]
) -> T:
    """Return the one value that the record's entries and the command-line option agree on."""
    option: T | None = getattr(options, role, None)
    texts = [entry.text for entry in record.entries if entry.role == role and entry.text]
    values = [*dict.fromkeys(parse(text, role) for text in texts)]
    if len(values) > 1:
        raise InputError(f"{role} is both {values[0]} and {values[1]}; correct one of them")
    if values and option not in (None, values[0]) and not options.is_fallback:
        raise InputError(f"{role} is {values[0]}, but --{role} is {option}; omit --{role}")
    if values:
        return values[0]
    if option is None:
        raise InputError(f"{role} is empty" + ("" if role == "steps" else f"; pass --{role}"))
    return option


def _parse_optional(record: TextRecord, role: str, parse: Callable[[str, str], T]) -> T | None:
    """Return None for a missing or invalid value. An optional column cannot make a cell pass."""
    with suppress(ValueError):
        return parse(record.get_text(role), role)
    return None


def _parse_estimate(record: TextRecord) -> dict[str, Any]:
    """Require the confidence interval too: an `estimate` column alone may have another meaning."""
    if not all(normalize_name(record.get_text(name)) for name in ESTIMATE_COLUMNS):
        return {}
    value, low, high = (parse_number(record.get_text(name), name) or 0 for name in ESTIMATE_COLUMNS)
    if not low <= value <= high < math.inf:
        raise InputError("estimate must lie between estimate_low and estimate_high")
    return Estimate(value, low, high).columns()


def _assign_model_labels(path: Path, records: list[TextRecord], rows: list[Row]) -> list[Row]:
    """Set `Row.model` from the model column and the columns that distinguish repeated cells."""
    settings = [
        {column: text for role, column, text in record.entries if role in _DISTINGUISHING_ROLES}
        for record in records
    ]
    model_columns = {
        entry.column for record in records for entry in record.entries if entry.role == "model"
    }
    label_columns = set(model_columns)
    first_settings: dict[object, dict[str, str]] = {}
    for row, values in zip(rows, settings, strict=True):
        model = [values.get(column) for column in sorted(model_columns)]
        first = first_settings.setdefault((row.dataset, row.cell, *model), values)
        label_columns |= {
            column for column in first | values if first.get(column) != values.get(column)
        }
    labelled_rows = []
    line_numbers: dict[object, int] = {}
    for record, row, values in zip(records, rows, settings, strict=True):
        label = ", ".join(
            _unescape_formula(text) if normalize_name(key) == "model" else f"{key} = {text}"
            for key, text in values.items()
            if key in label_columns and text
        )
        key = row.dataset, row.cell, label
        if line_numbers.get(key) == record.line_number:
            raise InputError(
                f"{path}: line {record.line_number} has two values for {row.dataset}, {row.cell}; "
                "delete one column, or name each column's data set in the header"
            )
        if key in line_numbers:
            raise InputError(
                f"{path}: lines {line_numbers[key]} and {record.line_number} are both "
                f"{row.dataset}, {row.cell}; delete one, or add a `model` or `run` column"
            )
        line_numbers[key] = record.line_number
        labelled_rows.append(replace(row, model=label or None))
    return labelled_rows
