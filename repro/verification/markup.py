"""Split the text of a delimited, Markdown or LaTeX file into grids of plain-text cells."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

_DELIMITERS = ",;\t| "
_MAX_CELL_LENGTH = 2000  # for cells with markup; bounds the run time of the patterns below
_MARKDOWN_RULE = re.compile(r"^(?=.*\|)(?=.*-)[-|: \t]+$", re.MULTILINE)
_LATEX_ROW = re.compile(r"^[^&\n]*+&.*\\\\", re.MULTILINE)
_BRACED = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+\}"
_TABULAR = r"(?:tabular[x*]?|longtable|array)"
_LATEX_LAYOUT = re.compile(
    r"\\(?:hline|(?:top|mid|bottom)rule|addlinespace|endhead|endfirsthead)(?:\[[^][]*+\])?"
    r"|\\(?:cline|cmidrule|rowcolor|cellcolor|color|textcolor|label|cite[pt]?)"
    r"(?:\([lr]*\)|\[[^][]*+\])?\{[^{}]*+\}"
)
_LATEX_SPAN = re.compile(
    rf"\\multi(column|row)\s*(?:\[\w\])?\{{(\d{{1,2}})\}}\s*(?:\*|{_BRACED})\s*({_BRACED})"
)
_LATEX_STYLE = re.compile(
    r"text(?:bf|it|tt|rm|sc)?|math(?:bf|it|rm)|bf(?:series)?|it|bm|boldsymbol|emph|underline|small"
    r"|tiny"
)
# The LaTeX source of each character that needs one, for reading and for writing.
LATEX_SYMBOLS = {
    "σ̂": r"$\hat\sigma$",
    "η": r"$\eta$",
    "≈": r"$\approx$",
    "±": r"$\pm$",
    "×": r"$\times$",
    "–": "--",
    "é": r"\'e",
    "_": r"\_",
    "%": r"\%",
}
_LATEX_COMMANDS = {source.strip("$"): symbol for symbol, source in LATEX_SYMBOLS.items()} | {
    r"\hat": "hat",
    r"\sigma": "σ",
    r"\downarrow": "↓",
    r"\,": " ",
    "~": " ",
}


class Line(NamedTuple):
    number: int
    cells: list[str]


@dataclass(frozen=True)
class Grid:
    lines: list[Line]
    caption: str = ""  # the LaTeX caption, or the Markdown heading and paragraph above the table
    footer: str = ""  # the Markdown paragraph below the table
    delimiter: str | None = None


def iterate_parses(text: str) -> Iterator[list[Grid]]:
    """Yield the grids of `text` under each syntax that it may have, the most specific first."""
    text = io.StringIO(text, newline=None).read()
    if _MARKDOWN_RULE.search(text):
        yield _parse_markdown(text)
    if _LATEX_ROW.search(text):
        yield _parse_latex(text)
    for delimiter in _DELIMITERS:
        # A trailing space would add an empty column.
        source = re.sub(r"(?m)(?<! ) +$", "", text) if delimiter == " " else text
        reader = csv.reader(io.StringIO(source), delimiter=delimiter, skipinitialspace=True)
        lines = [Line(reader.line_num, [*map(_strip_emphasis, cells)]) for cells in reader]
        yield [Grid(lines, delimiter=delimiter)]


def join_words(words: list[str]) -> list[str]:
    """Group space-separated words into cells such as `S = 10`, `DDIM (η = 0)` and `4.2 ± 0.1`."""
    cells: list[str] = []
    for word in words:
        previous = cells[-1] if cells else ""
        is_continuation = (
            word.startswith(("(", "=", "±"))
            or previous.endswith(("=", "±"))
            or previous.count("(") > previous.count(")")
            or {previous, word} == {"σ", "ˆ"}
        )
        if is_continuation and 0 < len(previous) < _MAX_CELL_LENGTH:
            cells[-1] = f"{previous} {word}"
        else:
            cells.append(word)
    return cells


def _strip_emphasis(cell: str) -> str:
    return re.sub(r"^(\*\*?|__?|`)(.+)\1$", r"\2", cell.strip())


def _parse_markdown(text: str) -> list[Grid]:
    numbered_lines = enumerate(text.split("\n"), 1)
    blocks = [[*group] for _, group in groupby(numbered_lines, lambda line: "|" in line[1])]
    grids, heading, heading_search_start = [], "", 0
    for index, block in enumerate(blocks):
        if "|" not in block[0][1]:
            continue
        lines_above = [line for part in blocks[heading_search_start:index] for _, line in part]
        heading_search_start = index + 1
        heading = next((line for line in reversed(lines_above) if line.startswith("#")), heading)
        paragraph = next((line for line in reversed(lines_above) if line.strip()), heading)
        lines_below = (line for part in blocks[index + 1 : index + 2] for _, line in part)
        footer = next((line for line in lines_below if line.strip()), "")
        caption = "\n".join(line.lstrip("# ") for line in dict.fromkeys([heading, paragraph]))
        lines = [Line(number, _split_markdown_row(line)) for number, line in block]
        grids.append(Grid(lines, _convert_markdown(caption), _convert_markdown(footer)))
    return grids


def _split_markdown_row(line: str) -> list[str]:
    cells = re.split(r"(?<!\\)\|", line.strip().removeprefix("|").removesuffix("|"))
    return [_convert_markdown(cell) for cell in cells]


def _convert_markdown(text: str) -> str:
    if len(text) > _MAX_CELL_LENGTH:
        return text.strip()
    text = re.sub(r"(?<!\\)\$([^$]+)\$", lambda match: _convert_latex(match[1]), text)
    text = re.sub(r"(?<!\\)\*\*([^*]+)\*\*|</?(?:b|i|u|strong|em)>", r"\1", text)
    return re.sub(r"\\([^\w\s]|_)", r"\1", _strip_emphasis(text))


def _parse_latex(text: str) -> list[Grid]:
    text = re.sub(r"(?<!\\)%.*", "", text)
    grids, line_number = [], 1
    # Rows without any `tabular` environment are the body of one, as in a file for `\input`.
    is_body = not re.search(rf"\\begin\{{{_TABULAR}\}}", text)
    for environment in re.split(r"\\(?:begin|end)\{table\*?\}", text):
        match = re.search(rf"\\caption\*?(?:\[[^][]*+\])?({_BRACED})", environment)
        caption = _convert_latex(match[1]) if match else ""
        boundary_pattern = rf"(\\begin\{{{_TABULAR}\}}(?:\[\w\]|{_BRACED})*+|\\end\{{{_TABULAR}\}})"
        for index, part in enumerate(re.split(boundary_pattern, environment)):
            if index % 2:
                is_body = part.startswith(r"\begin")
            elif is_body:
                grids.append(Grid(_split_latex_rows(part, line_number), caption))
            line_number += part.count("\n")
    return grids


def _split_latex_rows(body: str, line_number: int) -> list[Line]:
    lines = []
    row_spans: dict[int, tuple[int, str]] = {}  # column index → (last row index, text)
    for row_index, source in enumerate(re.split(r"\\\\(?:\[[\w.-]*+\])?", body)):
        line_number += source.count("\n")
        cells: list[str] = []
        for cell in re.split(r"(?<!\\)&", _LATEX_LAYOUT.sub("", source)):
            spans = {"column": 1, "row": 1}
            while len(cell) <= _MAX_CELL_LENGTH and (match := _LATEX_SPAN.search(cell)):
                spans[match[1]] = int(match[2])
                cell = cell.replace(match[0], match[3], 1)
            last_row_index, spanning_text = row_spans.get(len(cells), (-1, ""))
            cell = _convert_latex(cell) or (spanning_text if row_index <= last_row_index else "")
            if spans["row"] > 1:
                row_spans[len(cells)] = row_index + spans["row"] - 1, cell
            cells += [cell] * spans["column"]
        lines.append(Line(line_number, cells))
    return lines


def _convert_latex(source: str) -> str:
    def convert_token(match: re.Match[str]) -> str:
        token = match[0]
        if token in _LATEX_COMMANDS:
            return _LATEX_COMMANDS[token]
        if match["code"]:
            return chr(int(match["code"]))
        if token in "${}" or _LATEX_STYLE.fullmatch(token[1:]):
            return ""
        return token[1:]

    token_pattern = r"\\char(?P<code>\d{2,3})|\\hat\\sigma|\\'e|\\[A-Za-z]+|\\.|--|[${}~]"
    return " ".join(re.sub(token_pattern, convert_token, source).split())
