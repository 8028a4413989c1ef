"""Find the header of each table in a text, and extract one record per measurement."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

from repro.core.errors import InputError
from repro.core.limits import MAX_CELLS
from repro.core.types import normalize_name
from repro.verification.captions import parse_caption, parse_other_metric, parse_sample_count
from repro.verification.columns import assign_roles, require_unique_roles
from repro.verification.markup import Grid, Line, iterate_parses, join_words
from repro.verification.records import Entry, TextRecord, iterate_data_lines
from repro.verification.wide import iterate_wide_records, parse_wide_header

REQUIRED_ROLES = ("dataset", "eta", "steps", "n", "fid")
_MAX_TITLE_LINES = 200
_MAX_COLUMNS = 500


@dataclass
class Extraction:
    records: list[TextRecord] = field(default_factory=list)
    ignored_columns: list[str] = field(default_factory=list)
    skipped_line_numbers: list[int] = field(default_factory=list)  # of tables without a header
    has_header: bool = False

    def add_table(
        self,
        names: list[str],
        roles: list[str],
        records: Iterable[TextRecord],
        caption: list[Entry],
    ) -> None:
        """Add `records`. The entries of `caption` apply where a record lacks that role."""
        self.has_header = True
        self.ignored_columns += [
            name
            for name, role in zip(names, roles, strict=True)
            if name and role in ("", "label") and name != "seed"  # a run writes `seed`
        ]
        for record in records:
            if len(self.records) == MAX_CELLS:
                raise InputError(f"the number of cells is over the limit of {MAX_CELLS:,}")
            defaults = [entry for entry in caption if not record.get_text(entry.role)]
            self.records.append(TextRecord(record.line_number, record.entries + defaults))


def extract_records(text: str) -> Extraction:
    """Use the first syntax under which `text` has a header. A long layout takes precedence."""
    for is_wide_allowed in (False, True):
        for grids in iterate_parses(text):
            extraction = Extraction()
            for grid in grids:
                is_added = _add_long_table(extraction, grid)
                if not is_added and (is_wide_allowed or grid.delimiter is None):
                    is_added = _add_wide_table(extraction, grid)
                if not is_added and len(grid.lines) > 1:
                    extraction.skipped_line_numbers.append(grid.lines[0].number)
            if extraction.has_header:
                return extraction
    raise InputError(
        "the table needs a header with steps, fid, and eta or sampler, "
        "or one with a column for each S, such as `eta, S = 10, S = 20`"
    )


def _list_header_candidates(grid: Grid) -> list[tuple[int, list[str]]]:
    lines = enumerate(grid.lines[:_MAX_TITLE_LINES])
    return [
        (index, cells)
        for index, (_, cells) in lines
        if len(cells) <= _MAX_COLUMNS and normalize_name("".join(cells))
    ]


def _parse_text_above(grid: Grid, header_index: int) -> list[Entry]:
    separator = grid.delimiter or " "
    titles = [separator.join(filter(None, cells)) for _, cells in grid.lines[:header_index]]
    is_export = any(cells[1:2] == ["ours"] for _, cells in grid.lines[: header_index + 3])
    return parse_caption("\n".join(filter(None, [grid.caption, *titles])), grid.footer, is_export)


def _list_body_lines(grid: Grid, header_index: int) -> list[Line]:
    """Return the lines below the header. In a `|`-delimited table, skip lines without a `|`."""
    lines = grid.lines[header_index + 1 :]
    return [line for line in lines if grid.delimiter != "|" or len(line.cells) > 1]


def _add_long_table(extraction: Extraction, grid: Grid) -> bool:
    for index, names in _list_header_candidates(grid):
        roles = assign_roles(names)
        # Space-separated prose may contain column names too, but it also has unrecognized words.
        is_prose = grid.delimiter == " " and not set(REQUIRED_ROLES) <= set(roles) and "" in roles
        if {"steps", "fid"} <= set(roles) and {"eta", "sampler"} & set(roles) and not is_prose:
            require_unique_roles(roles)
            records = _iterate_long_records(names, roles, _list_body_lines(grid, index), grid)
            extraction.add_table(names, roles, records, _parse_text_above(grid, index))
            return True
    return False


def _iterate_long_records(
    names: list[str], roles: list[str], lines: list[Line], grid: Grid
) -> Iterator[TextRecord]:
    fid_index = roles.index("fid")
    header_entries = parse_sample_count(names[fid_index])
    if grid.delimiter == " ":
        lines = [_join_excess_words(line, len(names)) for line in lines]
    for line_number, cells in iterate_data_lines(names, lines):
        pair = ",".join(cells[fid_index : fid_index + 2])
        is_split_decimal = "," not in cells[fid_index] and re.fullmatch(r"\d+,\d+", pair)
        if (
            grid.delimiter == ","
            and is_split_decimal
            and roles[fid_index + 1] not in REQUIRED_ROLES
        ):
            raise InputError(
                f"line {line_number}: {pair} may be one number or two; use a decimal point in fid"
            )
        entries = [Entry(*parts) for parts in zip(roles, names, cells, strict=True) if parts[0]]
        yield TextRecord(line_number, entries + header_entries)


def _join_excess_words(line: Line, column_count: int) -> Line:
    """Join words only if that fills every column, because `(0.2)` may be a cell of its own."""
    cells = join_words(line.cells)
    return Line(line.number, cells) if len([*filter(None, cells)]) == column_count else line


def _add_wide_table(extraction: Extraction, grid: Grid) -> bool:
    if grid.delimiter == " ":
        grid = replace(grid, lines=[Line(number, join_words(line)) for number, line in grid.lines])
    candidates = _list_header_candidates(grid)
    for position, (index, names) in enumerate(candidates):
        names_above = candidates[position - 1][1] if position else []
        if not (header := parse_wide_header(names, names_above, grid.delimiter)):
            continue
        # A title or a line of data set names may itself resemble a header.
        names_below = candidates[position + 1][1] if position + 1 < len(candidates) else []
        is_labelled_below = names_below and assign_roles(names_below)[0]
        if is_labelled_below and parse_wide_header(names_below, names, grid.delimiter):
            continue
        if len(names_below) != len(names) and not assign_roles(names)[0]:
            continue
        records = iterate_wide_records(header, _list_body_lines(grid, index), grid.delimiter)
        caption = _parse_text_above(grid, index) + parse_other_metric(grid.caption)
        extraction.add_table(names, header.roles, records, caption)
        return True
    return False
