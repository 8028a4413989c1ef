"""Test the paper's claims, and compare other samplers with DDIM and models with the baseline."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import pandas as pd

from repro.core.types import BASELINE
from repro.diffusion.schedule import PAPER_T
from repro.verification.comparison import (
    UNLABELLED_MODEL,
    Comparison,
    Outcome,
    compare_cells,
    compare_models,
    group_by_model,
)
from repro.verification.difference import compute_difference, compute_full_sample_difference
from repro.verification.frames import build_row_frame
from repro.verification.verdict import Row, group_by

_TIE_STANDARD_ERRORS = 2
_RELATIONS = {
    Outcome.BETTER: "is better than",
    Outcome.WORSE: "is worse than",
    Outcome.TIE: "ties with",
    Outcome.UNDECIDED: "cannot be ranked against",
    Outcome.NOT_COMPARABLE: "is not comparable with",
}

RowPair = tuple[Row, Row]  # (the cell expected to be lower, the cell expected to be higher)


@dataclass(frozen=True)
class Claim:
    text: str
    held_count: int
    tie_count: int
    reversals: list[str]

    @property
    def outcome(self) -> str:
        if self.tie_count > self.held_count + len(self.reversals):
            return "inconclusive"
        return "reversed" if self.reversals else "holds"

    def __str__(self) -> str:
        counts = f"{self.held_count} held, {self.tie_count} tied, {len(self.reversals)} reversed"
        return f"{self.outcome}: {self.text} ({counts})"


def judge_claims(rows: Sequence[Row]) -> list[Claim]:
    """Return the claims that one model can test. Rows without a standard error are omitted."""
    pairs_by_claim: dict[str, list[RowPair]] = {}
    for origin_rows in group_by(rows, lambda row: row.origin).values():
        for text, pairs in _list_claim_pairs(origin_rows).items():
            pairs_by_claim.setdefault(text, []).extend(pairs)
    claims = [_judge_claim(text, pairs) for text, pairs in pairs_by_claim.items()]
    return [claim for claim in claims if claim.held_count or claim.tie_count or claim.reversals]


def compare_with_ddim(rows: Sequence[Row]) -> list[str]:
    """Compare each cell of another sampler with its model's DDIM (η = 0) cell of nearest NFE."""
    models, lines = group_by_model(rows), []
    for label, model_rows in models.items():
        if not any(row.cell.sampler for row in model_rows):
            continue
        prefix = f"{label}: " if label and len(models) > 1 else ""
        scored_rows = list(_build_scored_frame(model_rows)["row"])
        ddim_rows = [row for row in scored_rows if row.eta == 0]
        # External samples may come from another model.
        ddim_rows = [row for row in ddim_rows if not row.sample_source] or ddim_rows
        lines += [
            prefix + _describe_sampler(row, ddim_rows) for row in scored_rows if row.cell.sampler
        ]
    return lines


def compare_with_baseline(rows: Sequence[Row]) -> list[str]:
    """Compare each cell of every other model with the baseline's, if both cells are scored."""
    return [
        _describe_comparison(
            f"{comparison.b.model or UNLABELLED_MODEL} at {comparison.b.cell}",
            comparison.a.model or BASELINE,
            comparison,
        )
        for comparison in compare_models(rows)
        if comparison.a and comparison.b and _is_scored(comparison.a) and _is_scored(comparison.b)
    ]


def _list_claim_pairs(rows: Sequence[Row]) -> dict[str, list[RowPair]]:
    if len(rows) < 2:
        return {}
    frame = _build_scored_frame(rows)
    frame = frame[frame["sampler"].isna()]
    is_sigma_hat = frame["eta"] == "hat"
    eta_cells = frame.loc[~is_sigma_hat, ["steps", "row"]]
    hat_pairs = frame.loc[is_sigma_hat, ["steps", "row"]].merge(
        eta_cells, on="steps", suffixes=("_hat", "_eta")
    )
    below_t = hat_pairs[hat_pairs["steps"] < PAPER_T]
    at_t = hat_pairs[hat_pairs["steps"] == PAPER_T]
    return {
        "the distance decreases as S increases": [
            (more_steps, fewer_steps) for fewer_steps, more_steps in _pair_adjacent(frame, "label")
        ],
        "the distance increases with η": _pair_adjacent(eta_cells, "steps"),
        "σ̂ is the worst row below S = 1000": [
            *zip(below_t["row_eta"], below_t["row_hat"], strict=True)
        ],
        "σ̂ is the best row at S = 1000": [*zip(at_t["row_hat"], at_t["row_eta"], strict=True)],
    }


def _is_scored(row: Row) -> bool:
    return row.fid is not None and row.standard_error is not None


def _build_scored_frame(rows: Sequence[Row]) -> pd.DataFrame:
    return build_row_frame([*filter(_is_scored, rows)]).sort_values(["label", "steps"])


def _pair_adjacent(frame: pd.DataFrame, group_column: str) -> list[RowPair]:
    groups = frame.groupby(group_column, observed=True)["row"]
    return [pair for _, rows in groups for pair in pairwise(rows)]


def _describe_sampler(row: Row, ddim_rows: list[Row]) -> str:
    subject = f"{row.eta} at {_describe_nfe(row)}"
    if not ddim_rows:
        return f"{subject} has no DDIM (η = 0) cell to compare with"
    nfe = row.nfe or row.steps
    candidates = [(ddim.nfe or ddim.steps, ddim) for ddim in ddim_rows]
    # Of two equally near cells, the one with the higher NFE is the stronger baseline.
    _, ddim = min(candidates, key=lambda item: (abs(item[0] - nfe), -item[0]))
    comparison = compare_cells(ddim, row, ("DDIM", str(row.eta)))
    return _describe_comparison(subject, f"DDIM at {_describe_nfe(ddim)}", comparison)


def _describe_nfe(row: Row) -> str:
    return f"NFE {row.nfe:.5g}" if row.nfe else f"S = {row.steps} with unknown NFE"


def _describe_comparison(subject: str, baseline: str, comparison: Comparison) -> str:
    details = "; ".join(map(str, filter(None, [comparison.difference, *comparison.notes])))
    return f"{subject} {_RELATIONS[comparison.outcome]} {baseline} ({details})"


def _judge_claim(text: str, pairs: list[RowPair]) -> Claim:
    held_count, tie_count, reversals = 0, 0, []
    for lower, higher in pairs:
        # FID's bias depends on n, so unequal n are compared at 50,000 samples.
        subtract = compute_difference if lower.n == higher.n else compute_full_sample_difference
        if not (difference := subtract(lower, higher)) or difference.standard_error is None:
            continue
        threshold = _TIE_STANDARD_ERRORS * difference.standard_error
        if abs(difference.value) <= threshold:
            tie_count += 1
        elif difference.value > threshold:
            held_count += 1
        elif difference.value < -threshold:  # a NaN satisfies none of the three conditions
            reversals.append(f"({lower.cell}) is higher than ({higher.cell})")
    return Claim(text, held_count, tie_count, reversals)
