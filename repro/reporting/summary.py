"""Summarize the verdicts of all cells in a few sentences."""

from collections import Counter
from collections.abc import Sequence

from repro.verification import paper
from repro.verification.verdict import CRASHED, Judgement, Verdict


def describe_loose_tolerance(judgements: Sequence[Judgement]) -> str:
    """Return the sentence that accompanies a verdict under a looser tolerance, or ""."""
    rows = [judgement.row for judgement in judgements if has_loose_tolerance(judgement)]
    if not rows:
        return ""
    tolerance = format_percentage(max(row.tolerance or 0 for row in rows))
    default = format_percentage(min(row.default_tolerance for row in rows))
    return f" Judged with tolerance {tolerance}, which is looser than the default {default}."


def has_loose_tolerance(judgement: Judgement) -> bool:
    return judgement.paper_fid is not None and judgement.row.has_loose_tolerance


def format_percentage(fraction: float) -> str:
    return f"{fraction * 100:g}%"


def summarize_verdicts(judgements: Sequence[Judgement]) -> list[str]:
    counts = Counter(judgement.verdict for judgement in judgements)
    totals = {verdict: f"{counts[verdict]} {verdict}" for verdict in Verdict if counts[verdict]}
    if crash_count := sum(bool(judgement.row.failure) for judgement in judgements):
        totals[Verdict.FAIL] += f" ({crash_count} {CRASHED})"
    lines = [", ".join(totals.values()) + "." + describe_loose_tolerance(judgements)]
    comparable_judgements = [
        judgement
        for judgement in judgements
        if judgement.paper_fid and judgement.verdict != Verdict.NOT_COMPARABLE
    ]
    cell_count = len(
        {(judgement.row.dataset, judgement.row.cell) for judgement in comparable_judgements}
    )
    if 0 < cell_count < len(paper.FID):
        lines[0] += f" This covers {cell_count} of the paper's {len(paper.FID)} cells."
    if any(judgement.row.has_unrecorded_protocol for judgement in comparable_judgements):
        lines.append(
            "Taken on trust: where the table does not record the weights, spacing, reference or "
            "Inception file, they are assumed to be the paper's."
        )
    return lines
