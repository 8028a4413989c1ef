"""Combine the sections of one data set, so that a statement about several models appears once."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from repro.config.schema import TRAIN
from repro.core.types import BASELINE
from repro.reporting.layout import Section, build_sections
from repro.reporting.methods import (
    MAX_LISTED_CELLS,
    Column,
    Method,
    arrange_columns,
    group_by_method,
)
from repro.reporting.metric_tables import (
    Metric,
    MetricTable,
    build_metric_tables,
    get_distance_metric,
)
from repro.verification.claims import compare_with_baseline, compare_with_ddim
from repro.verification.verdict import CRASHED, Judgement, Row, group_by


@dataclass(frozen=True, eq=False)
class DatasetResults:
    """The cells of all models of one data set."""

    name: str
    judgements: list[Judgement]
    configured_model: str | None = None  # from run.json, for tables without `model_source`

    @cached_property
    def rows(self) -> list[Row]:
        return [judgement.row for judgement in self.judgements]

    @cached_property
    def sections(self) -> list[Section]:
        return build_sections(self.judgements)

    @cached_property
    def methods(self) -> list[Method]:
        return group_by_method(self.rows)

    @cached_property
    def columns(self) -> list[Column]:
        return arrange_columns(self.methods)

    @cached_property
    def metric_tables(self) -> list[MetricTable]:
        return build_metric_tables(self.methods, self.columns)

    @property
    def metric(self) -> Metric:
        return get_distance_metric(self.rows)

    @property
    def has_paper_values(self) -> bool:
        return any(section.has_paper_values for section in self.sections)

    @cached_property
    def comparisons(self) -> list[str]:
        """One sentence for each pair of cells that is compared."""
        return compare_with_ddim(self.rows) + compare_with_baseline(self.rows)

    @cached_property
    def models(self) -> dict[str | None, str]:
        """The source of each model that generated samples, by label. A sole model's is None."""
        models = {}
        for row in self.rows:
            default_source = self.configured_model if row.model in (None, BASELINE) else None
            if not row.sample_source and (source := row.model_source or default_source):
                models[row.model] = "trained with ddim-repro" if source == TRAIN else source
        return models

    @property
    def model_notes(self) -> list[str]:
        """The sentences that identify the models and their fine-tuning."""
        sources = [
            f"{label} = {source}" if label else source for label, source in self.models.items()
        ]
        notes = (
            [f"Model{'s' if len(sources) > 1 else ''}: {'; '.join(sources)}."] if sources else []
        )
        return notes + [
            f"{section.model}: {note}" if section.model else note
            for section in self.sections
            for note in section.weights_notes
        ]

    @property
    def evidence_notes(self) -> list[str]:
        return [*dict.fromkeys(note for s in self.sections for note in s.evidence_notes)]

    @cached_property
    def caveats(self) -> list[str]:
        """Each crash message and deviation from the paper's protocol, with the cells it affects."""
        return self._group_statements(
            (caveat, judgement.row)
            for section in self.sections
            for judgement in section.judgements
            for caveat in _split_reason(section, judgement)[1]
        )

    @cached_property
    def value_comparisons(self) -> list[str]:
        """The deviation of each value from the paper's."""
        return [
            f"{self._describe_cells([judgement.row])}: {comparison}"
            for section in self.sections
            for judgement in section.judgements
            if (comparison := _split_reason(section, judgement)[0])
        ]

    @cached_property
    def causes(self) -> list[str]:
        causes = self._group_statements(
            (cause, row)
            for section in self.sections
            for cause, rows in section.rows_by_cause.items()
            for row in rows
        )
        section = max(self.sections, key=lambda s: (s.has_failed_cell, s.has_paper_values))
        return causes or [section.no_cause_message]

    @cached_property
    def _method_labels(self) -> dict[Row, str]:
        return {row: method.label for method in self.methods for row in method.rows}

    def _group_statements(self, statements: Iterable[tuple[str, Row]]) -> list[str]:
        groups: dict[str, list[Row]] = {}
        for statement, row in statements:
            groups.setdefault(statement, []).append(row)
        return [f"{text} ({self._describe_cells(rows)})" for text, rows in groups.items()]

    def _describe_cells(self, rows: Sequence[Row]) -> str:
        if len(rows) == len(self.rows) > 1:
            return "all cells"
        if len(rows) <= MAX_LISTED_CELLS:
            return " | ".join(f"{self._method_labels[row]}, S = {row.steps}" for row in rows)
        models = ", ".join(dict.fromkeys(row.model for row in rows if row.model))
        return f"{len(rows)} cells of {models}" if models else f"{len(rows)} cells"


def build_dataset_results(
    judgements: Sequence[Judgement], configured_models: Mapping[str, str] | None = None
) -> list[DatasetResults]:
    """`configured_models` maps the name of a data set to its `model` setting."""
    return [
        DatasetResults(name, group, (configured_models or {}).get(name))
        for name, group in group_by(judgements, lambda cell: cell.row.dataset).items()
    ]


def _split_reason(section: Section, judgement: Judgement) -> tuple[str, list[str]]:
    """Return the clause that compares the value with the paper's, or "", and the other clauses."""
    reason = section.get_reason(judgement)
    if judgement.row.failure:
        return "", [f"{CRASHED}: {reason}"]
    clauses = reason.split("; ")
    paper_value = f"the paper's {judgement.paper_fid or 0:.2f}"
    comparison = next((clause for clause in clauses if paper_value in clause), "")
    return comparison, [clause for clause in clauses if clause != comparison]
