"""The LaTeX environments that all exported tables share."""

from collections.abc import Iterable, Sequence

from repro.reporting.escaping import escape_latex

# After \begin{document}, LaTeX's \@nodocument is \relax.
_PREAMBLE = r"""% Compile this file alone, or \input it into a document. It needs no package.
\makeatletter
\ifx\@nodocument\relax
  \def\endofddimtables{}
\else
  \documentclass{article}
  \def\endofddimtables{\end{document}}
  \begin{document}
\fi
\makeatother
"""


def render_document(tables: Iterable[str]) -> str:
    return "\n".join([_PREAMBLE, *tables, r"\endofddimtables", ""])


def render_float(caption: str, lines: Sequence[str]) -> str:
    """Return a `table` environment. `caption` is plain text, and `lines` are LaTeX source."""
    return "\n".join(
        [
            r"\begin{table}[htbp]\centering\footnotesize",
            r"\setlength{\tabcolsep}{3pt}\renewcommand{\arraystretch}{1.2}",
            rf"\caption{{{escape_latex(caption)}}}",
            *lines,
            r"\end{table}",
        ]
    )


def render_tabular(
    alignment: str, header: Sequence[str], row_groups: Iterable[Iterable[Sequence[str]]]
) -> str:
    """Return a centered `tabular` of LaTeX cells, with a rule between the groups of rows."""
    lines = [r"\par\medskip\makebox[\linewidth]{%", rf"\begin{{tabular}}{{{alignment}}}", r"\hline"]
    for rows in [[header], *row_groups]:
        lines += [*(" & ".join(row) + r" \\" for row in rows), r"\hline"]
    return "\n".join([*lines, r"\end{tabular}}"])
