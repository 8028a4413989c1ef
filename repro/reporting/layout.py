"""Arrange judgements as DataFrames and plain text for the terminal, the report and the exports."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from repro.core.types import HUB_MODEL
from repro.reporting.methods import EXTERNAL_MARK, describe_cells, describe_external_samples
from repro.reporting.metric_tables import (
    OPTIONAL_METRICS,
    format_sample_counts,
    get_distance_metric,
)
from repro.reporting.summary import format_percentage, has_loose_tolerance
from repro.verification import paper
from repro.verification.claims import Claim, judge_claims
from repro.verification.diagnosis import NO_CAUSE_FOUND, diagnose_cells
from repro.verification.frames import build_judgement_frame
from repro.verification.verdict import CRASHED, Judgement, Row, Verdict

ESTIMATE_LEGEND = "≈ marks an estimate of the FID of 50,000 samples, ± its 90% confidence interval."
# The table reader would parse these lines of an export as further FID values.
_UNEXPORTED_LINES = [metric.name for metric in OPTIONAL_METRICS if metric.field != "kid"]


@dataclass(frozen=True, eq=False)
class Section:
    """The cells of one data set and model."""

    frame: pd.DataFrame  # a subset of the rows of `build_judgement_frame`

    @cached_property
    def judgements(self) -> list[Judgement]:
        return list(self.frame["judgement"])

    @cached_property
    def rows(self) -> list[Row]:
        return list(self.frame["row"])

    @property
    def dataset_name(self) -> str:
        return self.rows[0].dataset

    @property
    def model(self) -> str | None:
        return self.rows[0].model

    @property
    def heading(self) -> str:
        name = f"{self.dataset_name} ({self.model})" if self.model else self.dataset_name
        metric_name = get_distance_metric(self.rows).name
        heading = f"{name}: {metric_name} of {format_sample_counts(self.rows)} samples"
        if any(self.frame["fid_spread"]):
            heading += ", mean ± standard deviation over seeds"
        return heading

    @cached_property
    def has_paper_values(self) -> bool:
        return bool(self.frame["paper_fid"].notna().any())

    @cached_property
    def has_failed_cell(self) -> bool:
        return bool(self.frame["verdict"].eq(Verdict.FAIL).any())

    @cached_property
    def line_names(self) -> list[str]:
        """The names of the text lines in each cell, from top to bottom."""
        is_shown = {
            "ours": True,
            "samples": self.frame["n"].nunique() > 1,
            "NFE": any(row.cell.sampler and row.evaluations for row in self.rows),
            "estimate": any(row.full_sample_estimate for row in self.rows),
            **{
                metric.name: any(map(metric.format_value, self.rows)) for metric in OPTIONAL_METRICS
            },
            "paper": self.has_paper_values,
            "verdict": self.has_paper_values or self.has_failed_cell,
            "tolerance": any(map(has_loose_tolerance, self.judgements)),
        }
        return [line_name for line_name in is_shown if is_shown[line_name]]

    @property
    def comparison_line_names(self) -> list[str]:
        return [name for name in self.line_names if name not in _UNEXPORTED_LINES]

    @cached_property
    def verdict_table(self) -> pd.DataFrame:
        """The verdicts, with a row per label and a column per S. An absent cell is empty."""
        return self.frame.pivot(index="label", columns="steps", values="verdict").fillna("")

    @cached_property
    def text_table(self) -> pd.DataFrame:
        """The text, with a row per (label, line name) and a column per S."""
        cell_texts = pd.DataFrame(map(_format_cell, self.judgements), index=self.frame.index)
        table = cell_texts.join(self.frame[["label", "steps"]]).melt(
            ["label", "steps"], self.line_names, var_name="line_name", value_name="text"
        )
        table = table.pivot(index=["label", "line_name"], columns="steps", values="text")
        row_order = pd.MultiIndex.from_product([list(self.verdict_table.index), self.line_names])
        return table.reindex(row_order).fillna("")

    @cached_property
    def comparison_table(self) -> pd.DataFrame:
        """The lines of `text_table` that the comparison with the paper shows."""
        return self.text_table[self.text_table.index.isin(self.comparison_line_names, level=1)]

    @property
    def legend(self) -> list[str]:
        notes = [*self.weights_notes, *self.evidence_notes, *describe_external_samples(self.rows)]
        if "estimate" in self.line_names:
            notes.append(ESTIMATE_LEGEND)
        return notes

    @property
    def evidence_notes(self) -> list[str]:
        evidence = paper.CONTRARY_EVIDENCE.get(self.dataset_name)
        if evidence and self.has_paper_values:
            return [f"{evidence[0].upper()}{evidence[1:]}."]
        return []

    @property
    def weights_notes(self) -> list[str]:
        return sorted({_describe_fine_tuning(row) for row in self.rows if row.is_fine_tuned})

    def get_reason(self, judgement: Judgement) -> str:
        """Return the reason without the contrary evidence, which `evidence_notes` states once."""
        return judgement.reason.removesuffix(f"; {paper.CONTRARY_EVIDENCE.get(self.dataset_name)}")

    @cached_property
    def reasons(self) -> list[str]:
        """One line per distinct reason. A pass is listed only if it has a custom tolerance."""
        listed_cells = pd.DataFrame(
            [
                (
                    str(CRASHED if judgement.row.failure else judgement.verdict),
                    self.get_reason(judgement),
                    judgement.row,
                )
                for judgement in self.judgements
                if judgement.verdict != Verdict.PASS or judgement.row.tolerance
            ],
            columns=["verdict", "reason", "row"],
        )
        return [
            f"{verdict} ({describe_cells(list(group['row']))}): {reason}"
            for (verdict, reason), group in listed_cells.groupby(["verdict", "reason"], sort=False)
        ]

    @cached_property
    def rows_by_cause(self) -> dict[str, list[Row]]:
        diagnosis = diagnose_cells(self.judgements)
        causes: dict[str, list[Row]] = {}
        for finding in diagnosis.findings:
            causes.setdefault(str(finding), []).extend(finding.rows)
        if diagnosis.unexplained_rows:
            causes[NO_CAUSE_FOUND] = diagnosis.unexplained_rows
        return causes

    @property
    def causes(self) -> list[str]:
        return [f"{cause} ({describe_cells(rows)})" for cause, rows in self.rows_by_cause.items()]

    @property
    def no_cause_message(self) -> str:
        if self.has_failed_cell:
            return "See the reason of each failed cell."
        if self.has_paper_values:
            return "No cell fails."
        return "These cells have no value in the paper."

    @cached_property
    def claims(self) -> list[Claim]:
        return judge_claims(self.rows)

    @property
    def claims_heading(self) -> str:
        if self.has_paper_values:
            return "The paper's claims:"
        return "The paper has no values for these cells, so they are judged on the paper's claims:"


def build_sections(judgements: Sequence[Judgement]) -> list[Section]:
    """Return one section per data set and model, in order of first appearance."""
    groups = build_judgement_frame(judgements).groupby(
        ["dataset", "model"], sort=False, dropna=False
    )
    return [
        Section(frame.assign(label=frame["label"].cat.remove_unused_categories()))
        for _, frame in groups
    ]


def _format_cell(judgement: Judgement) -> dict[str, str]:
    """Return the text of one cell for each line name."""
    row = judgement.row
    decimals = get_distance_metric([row]).decimals
    value_text = "–" if row.fid is None or row.failure else f"{row.fid:.{decimals}f}"
    if row.fid is not None and row.fid_spread is not None and math.isfinite(row.fid):
        value_text += f" ± {row.fid_spread:.{decimals}f}"
    if row.sample_source and value_text[0].isdigit():
        value_text += EXTERNAL_MARK
    return {
        "ours": value_text,
        "samples": f"{row.n:,}",
        "NFE": f"{row.evaluations:.4g}" if row.evaluations else "",
        "estimate": str(row.full_sample_estimate or ""),
        **{metric.name: metric.format_value(row) for metric in OPTIONAL_METRICS},
        "paper": "–" if judgement.paper_fid is None else f"{judgement.paper_fid:.2f}",
        "verdict": CRASHED if row.failure else str(judgement.course or judgement.verdict),
        "tolerance": format_percentage(row.tolerance or 0)
        if has_loose_tolerance(judgement)
        else "",
    }


def _describe_fine_tuning(row: Row) -> str:
    source = HUB_MODEL if row.initial_weights == HUB_MODEL else "other weights"
    schedule = ""
    if row.training_steps and row.training_batch_size:
        schedule = f" for {row.training_steps:,} steps at batch size {row.training_batch_size:,}"
    return f"The weights are not the authors': they are fine-tuned from {source}{schedule}."
