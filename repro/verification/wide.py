"""Parse tables with several measurements per line, such as Table 1 and a run's exports."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from repro.core.errors import InputError
from repro.core.types import is_sigma_hat, normalize_name
from repro.scoring.estimate import Estimate
from repro.verification.captions import DATASET_NAME_PATTERN, parse_sample_count
from repro.verification.columns import assign_roles, require_unique_roles
from repro.verification.markup import Line
from repro.verification.numbers import parse_number, split_annotation, split_spread
from repro.verification.records import Entry, TextRecord, is_comment, iterate_data_lines
from repro.verification.samplers import is_paper_sampler, split_row_label
from repro.verification.verdict import CRASHED, Verdict

_STEPS_WORD = r"(?:s|t|nfes?|(?:time)?steps?)"
_COUNT = r"(?!0)\d+(?:[,. '’\xa0\u202f]\d{3})*(?:[.,]0+)?k?|\d(?:\.\d+)?e\+?\d+"
_STEPS_HEADER = re.compile(
    rf"(?:fid)?[ _@]*(?:{_STEPS_WORD}[ _=:]*)?({_COUNT})(?:[ -]?{_STEPS_WORD})?"
    r" ?([(*†‡].*)?",
    re.IGNORECASE,
)
# The letters of a header cell that only names the axes, such as `η \ S` or `FID↓`.
_AXIS_NAMES = re.compile(rf"(?:η|eta|fid|method|sampler|sampling|numberof|{_STEPS_WORD}){{0,4}}")
_TABLE_NUMBER = re.compile(r"tab(le|\.) ?\w?\.?\d", re.IGNORECASE)
_TITLE_WORD = re.compile(r"\b(fids?|results?|scores?|table)\b", re.IGNORECASE)
# An exported table has several lines per cell. This maps each line's name to its role.
_EXPORTED_LINES = {
    "ours": "fid",
    "samples": "n",
    "nfe": "evaluations",
    "evaluations": "evaluations",  # the name of the NFE line in exports up to release 0.6.0
    "estimate": "estimate",
    "verdict": "exported_verdict",
    "tolerance": "tolerance",
    "kid1000": "provenance",
    "paper": "provenance",
}


@dataclass(frozen=True)
class WideHeader:
    names: list[str]
    roles: list[str]  # "fid" for the value columns
    value_columns: dict[int, list[Entry]]  # column index → the entries that its header states


def parse_wide_header(
    names: list[str], names_above: list[str], delimiter: str | None
) -> WideHeader | None:
    """Return None unless `names` has label columns, followed by columns of S, η or data sets."""
    roles = assign_roles(names)
    etas = {index: name for index, name in enumerate(names) if index and _is_eta_header(name)}
    has_steps = any(
        _STEPS_HEADER.fullmatch(name) and not _is_eta_header(name) for name in names[1:]
    )
    is_transposed = "steps" in roles and bool(etas) and not has_steps
    value_columns, dataset_entries = {}, []
    for index, name in enumerate(names[1:], 1):
        if match := DATASET_NAME_PATTERN.search(name):
            dataset_entries = [Entry("dataset", "dataset", match[0])]
            name = name.replace(match[0], "").strip(" ,:_")
        if is_transposed and index in etas:
            value_columns[index] = [Entry("row", "eta", name), *dataset_entries]
        elif not is_transposed and (steps := _STEPS_HEADER.fullmatch(name)):
            annotation = Entry("annotation", "steps", steps[2] or "")
            value_columns[index] = [Entry("steps", "steps", steps[1]), annotation, *dataset_entries]
        elif match and "steps" in roles and normalize_name(name) in ("", "fid"):
            value_columns[index] = [*dataset_entries]
    if not value_columns:
        return None
    first_index = min(value_columns)
    header_role = value_columns[first_index][0].role
    for index, name in enumerate(names):
        is_axis_name = index < first_index and _AXIS_NAMES.fullmatch(normalize_name(name))
        if index in value_columns:
            roles[index] = "fid"
        elif is_axis_name and (header_role == "steps" or roles[index] != "steps"):
            roles[index] = "row"
        elif roles[index] == "fid":
            roles[index] = ""
    if header_role != "row" and not {"row", "sampler", "eta"} & set(roles):
        # The first column names the rows, provided that the line is unlikely to be a line of data.
        is_explicit = any(re.search("[A-Za-z]", names[index]) for index in value_columns)
        is_corner = bool(DATASET_NAME_PATTERN.search(names[0])) and set(roles[1:]) == {"fid"}
        if not (is_corner or roles[0] == "model" or (is_explicit and not roles[0])):
            return None
        roles[0] = "row"
    corner_entries = [
        Entry("dataset", "dataset", name) for name in DATASET_NAME_PATTERN.findall(names[0])
    ]
    names_above = _align_dataset_names(names, names_above, [*value_columns]) or names_above
    if _detect_title(names, names_above, [*value_columns], delimiter):
        names_above = []
    for index, entries in _parse_group_header(names, names_above, [*value_columns]):
        value_columns[index] += [*entries, *corner_entries]
    return WideHeader(names, roles, value_columns)


def _is_eta_header(name: str) -> bool:
    if re.fullmatch(r"0([.,]\d+)?|1([.,]0+)?", name) or is_sigma_hat(name):
        return True
    return bool(re.search(r"(η|\beta) ?=", name, re.IGNORECASE)) or is_paper_sampler(name)


def _align_dataset_names(
    names: list[str], names_above: list[str], indices: list[int]
) -> list[str] | None:
    """Put each data set's name above one repetition of the value columns.

    Text copied from a PDF has no empty cells that would align them. Return None unless
    `names_above` has only data set names, and exactly one for each repetition.
    """
    dataset_names = [*filter(None, names_above)]
    if len(dataset_names) < 2 or not all(map(DATASET_NAME_PATTERN.match, dataset_names)):
        return None
    value_names = [names[index] for index in indices]
    group_size = len(indices) // len(dataset_names)
    if value_names != value_names[:group_size] * len(dataset_names):
        return None
    name_by_index = dict(zip(indices[::group_size], dataset_names, strict=True))
    return [name_by_index.get(index, "") for index in range(len(names))]


def _parse_group_header(
    names: list[str], names_above: list[str], indices: list[int]
) -> Iterator[tuple[int, list[Entry]]]:
    """Yield each value column's entries from the line above the header, such as its data set."""
    is_aligned = len(names_above) == len(names) or names_above[:1] == [""]
    group = ""
    for index in indices:
        if is_aligned and index < len(names_above):
            group = names_above[index] or group
        yield index, _parse_group_name(group)


def _detect_title(
    names: list[str], names_above: list[str], indices: list[int], delimiter: str | None
) -> bool:
    """Return whether `names_above` is running text that has one cell for each of `names`.

    A group header has an empty or labelled first cell, several data sets or sample counts, a group
    that spans several columns, or groups that distinguish columns of the same name. Raise if the
    line can be either, because a title does not affect the verdict and a model's name does.
    """
    if len(names_above) != len(names) or not all(names_above) or assign_roles(names_above[:1])[0]:
        return False
    roles = [entry.role for name in names_above for entry in _parse_group_name(name)]
    lines = names, names_above
    has_repeats = any(len({line[i] for i in indices}) < len(indices) for line in lines)
    if has_repeats or max(roles.count("dataset"), roles.count("n")) > 1:
        return False
    text = (delimiter or " ").join(names_above)
    if _TABLE_NUMBER.match(text) or (delimiter == " " and _TITLE_WORD.search(text)):
        return True
    raise InputError(
        f"{text[:80]!r} may be a title or may name the model of each column; "
        "begin a title with `Table 1:`, or write `model` in the first cell"
    )


def _parse_group_name(name: str) -> list[Entry]:
    if _AXIS_NAMES.fullmatch(normalize_name(name)):
        return []
    if match := DATASET_NAME_PATTERN.search(name):
        return [
            Entry("dataset", "dataset", match[0]),
            *_parse_group_name(name[: match.start()] + name[match.end() :]),
        ]
    return parse_sample_count(name) or [Entry("model", "group", name.strip(" ,:"))]


def iterate_wide_records(
    header: WideHeader, lines: list[Line], delimiter: str | None
) -> Iterator[TextRecord]:
    """Yield one record per non-empty value in `lines`."""
    require_unique_roles([role for role in header.roles if role != "fid"])
    for name, role in zip(header.names, header.roles, strict=True):
        if not role and re.search(r"\b\d+\b", name):
            raise InputError(
                f"column {name!r} may contain FID values; rename it as in `S = 10`, or delete it"
            )
    lines = [_remove_eta_axis_name(line, len(header.names)) for line in lines]
    if delimiter == " ":
        _reject_short_lines(header, lines)
    labels = [""] * min(header.value_columns)
    section: list[Entry] = []
    records: dict[int, TextRecord] = {}  # of the current row, by column index
    for line_number, cells in iterate_data_lines(header.names, lines):
        if _is_section_title(cells):
            entries = _parse_group_name(cells[0] or max(cells))
            has_dataset = any(entry.role == "dataset" for entry in entries)
            section = entries + [
                entry for entry in section if entry.role == "dataset" and not has_dataset
            ]
            continue
        line_role = "fid"
        for index in range(1, len(labels)):
            # An export's line names have no header. Under `Method`, `Ours` names a sampler.
            is_line_name_column = header.roles[index] == "row" and not header.names[index]
            if is_line_name_column and normalize_name(cells[index]) in _EXPORTED_LINES:
                line_role, cells[index] = _EXPORTED_LINES[normalize_name(cells[index])], ""
        if line_role != "fid":
            for index, record in records.items():
                record.entries.extend(_parse_exported_entry(line_role, cells[index], record))
            continue
        _reject_second_header(header, line_number, cells)
        # Leading empty labels are cells that are merged with the line above.
        start = next((index for index in range(len(labels)) if cells[index]), len(labels))
        labels[start:] = cells[start : len(labels)]
        entries = [
            _create_label_entry(role, name, text)
            for role, name, text in zip(
                header.roles, header.names, labels + cells[len(labels) :], strict=True
            )
            if role not in ("", "fid")
        ]
        yield from filter(_has_measurement, records.values())
        records = {
            index: TextRecord(
                line_number,
                [Entry("fid", "fid", cells[index]), *entries, *column_entries, *section],
            )
            for index, column_entries in header.value_columns.items()
        }
    yield from filter(_has_measurement, records.values())


def _remove_eta_axis_name(line: Line, column_count: int) -> Line:
    """Remove the `η` that spans several rows in a PDF, and precedes one of them in copied text."""
    has_axis_name = len([*filter(None, line.cells)]) == column_count + 1 and line.cells[0] == "η"
    return Line(line.number, line.cells[1:]) if has_axis_name else line


def _reject_second_header(header: WideHeader, line_number: int, cells: list[str]) -> None:
    """Raise if a line starts like a header, because its columns have another meaning."""
    label_count = min(header.value_columns)
    names, labels = ([*map(normalize_name, line[:label_count])] for line in (header.names, cells))
    if (any(names) and names == labels) or "steps" in assign_roles(cells[:label_count]):
        raise InputError(
            f"line {line_number} is a second header with other columns; "
            "merge the two tables, or put them in separate files"
        )


def _reject_short_lines(header: WideHeader, lines: list[Line]) -> None:
    """Raise if a space-separated line omits a value, because the later values would shift left."""
    for line_number, cells in lines:
        has_values = normalize_name("".join(cells[min(header.value_columns) :]))
        if has_values and len(cells) <= max(header.value_columns) and not is_comment(cells):
            raise InputError(
                f"line {line_number} has {len(cells)} cells, but the header has "
                f"{len(header.names)} columns; write - for each empty cell"
            )


def _is_section_title(cells: list[str]) -> bool:
    """Return whether a line is only a title for the rows below it, such as a data set's name."""
    text, *other_texts = set(cells) - {""}
    if other_texts or not (cells[0] or DATASET_NAME_PATTERN.search(text)):
        return False
    etas, names = split_row_label(text)
    return not etas and not all(map(is_paper_sampler, names))


def _has_measurement(record: TextRecord) -> bool:
    return bool(normalize_name(record.get_text("fid") + record.get_text("exported_verdict")))


def _create_label_entry(role: str, column: str, text: str) -> Entry:
    if role == "row" and DATASET_NAME_PATTERN.fullmatch(text):
        return Entry("dataset", "dataset", text)
    is_axis_name = role == "row" and normalize_name(text) in ("η", "eta")
    return Entry(role, column, "" if is_axis_name else text)


def _parse_exported_entry(role: str, text: str, record: TextRecord) -> list[Entry]:
    has_value = bool(normalize_name(record.get_text("fid")))
    if role == "exported_verdict" and (text == CRASHED or (text == Verdict.FAIL and not has_value)):
        return [Entry(role, "verdict", text), Entry("failure", "failure", "the cell crashed")]
    if role != "estimate" or not text:
        return [Entry(role, role.removeprefix("exported_"), text)]
    value, margin = (parse_number(part, role) for part in split_spread(split_annotation(text)[0]))
    if value is None or margin is None:
        raise InputError(f"line {record.line_number}: estimate {text!r} has no ± margin")
    columns = Estimate(value, max(0.0, value - margin), value + margin).columns()
    return [Entry(name, name, str(number)) for name, number in columns.items()]
