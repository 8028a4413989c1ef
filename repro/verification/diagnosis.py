"""Diagnose deviations from the paper: first from recorded columns, then from the FID values."""

from collections.abc import Sequence
from dataclasses import dataclass

from repro.verification import paper
from repro.verification.mistakes import CLIPPING, MISTAKES, Mistake, get_tolerance_range
from repro.verification.verdict import (
    FAILURE_STANDARD_ERRORS,
    Judgement,
    Row,
    Verdict,
    group_by,
    ranges_overlap,
)

NO_CAUSE_FOUND = "no single known mistake matches"


@dataclass(frozen=True)
class Finding:
    mistake: Mistake
    rows: tuple[Row, ...]  # the affected rows
    is_recorded: bool  # True if a column records the mistake, False if inferred from FID values

    def __str__(self) -> str:
        name, evidence, fix = self.mistake.name, self.mistake.evidence, self.mistake.fix
        if self.is_recorded:
            return f"known: {name}; {fix}"
        return f"likely: {name} ({evidence}); {fix}"


@dataclass(frozen=True)
class Diagnosis:
    findings: list[Finding]
    unexplained_rows: list[Row]

    def list_causes(self, row: Row) -> list[str]:
        """Return the description of each cause that applies to `row`."""
        causes = [str(finding) for finding in self.findings if row in finding.rows]
        if row in self.unexplained_rows:
            causes.append(NO_CAUSE_FOUND)
        return causes


def diagnose_cells(judgements: Sequence[Judgement]) -> Diagnosis:
    """Diagnose each model separately, and its external samples apart from its other cells."""
    cells = [cell for cell in judgements if cell.paper_fid is not None]
    cells_by_origin = group_by(cells, lambda cell: cell.row.origin)
    diagnoses = [*map(_diagnose_origin, cells_by_origin.values())]
    return Diagnosis(
        [finding for diagnosis in diagnoses for finding in diagnosis.findings],
        [row for diagnosis in diagnoses for row in diagnosis.unexplained_rows],
    )


def _diagnose_origin(cells: list[Judgement]) -> Diagnosis:
    recorded_findings = [
        Finding(mistake, rows, is_recorded=True)
        for mistake in MISTAKES
        if (rows := tuple(cell.row for cell in cells if mistake.is_recorded(cell.row)))
    ]
    recorded_names = {finding.mistake.name for finding in recorded_findings}
    explained_rows = {
        row
        for finding in recorded_findings
        if finding.mistake.explains_failure
        for row in finding.rows
    }
    # Widen estimates by their standard error only if no mistake matches the point estimates.
    candidates = _infer_findings(cells, 0) or _infer_findings(cells, FAILURE_STANDARD_ERRORS)
    # A recorded mistake supersedes an inferred one, unless the latter is a special case of it.
    inferred_findings = [
        finding
        for finding in candidates
        if not set(finding.rows) <= explained_rows or finding.mistake.parent_name in recorded_names
    ]
    explained_rows.update(row for finding in inferred_findings for row in finding.rows)
    unexplained_rows = [
        cell.row
        for cell in cells
        if cell.verdict == Verdict.FAIL and not cell.row.failure and cell.row not in explained_rows
    ]
    return Diagnosis(recorded_findings + inferred_findings, unexplained_rows)


def _infer_findings(cells: list[Judgement], standard_errors: float) -> list[Finding]:
    findings = [
        finding
        for mistake in MISTAKES
        if (finding := _match_mistake(mistake, cells, standard_errors))
    ]
    # Clipping matches any deviation in the η rows, so it is reported only as the sole match.
    return [
        finding for finding in findings if finding.mistake is not CLIPPING or len(findings) == 1
    ]


def _match_mistake(
    mistake: Mistake, cells: list[Judgement], standard_errors: float
) -> Finding | None:
    """Return a finding if `mistake` is unrecorded, contradicts no cell and predicts a deviation."""
    if any(mistake.is_recorded(cell.row) for cell in cells):
        return None
    deviating_rows, predicts_deviation, has_sigma_hat = [], False, False
    for cell in cells:
        row, paper_fid = cell.row, cell.paper_fid or 0
        measured_range = row.get_full_sample_range(standard_errors)
        if measured_range is None:  # a small sample adds an unknown bias to the FID
            continue
        if (row.dataset, row.cell) in paper.DISPUTED_RERUN:  # the correct FID is disputed
            continue
        predicted_range = mistake.predict_range(row, paper_fid)
        if predicted_range and not ranges_overlap(measured_range, predicted_range):
            return None
        has_sigma_hat |= row.eta == "hat"
        is_outside_tolerance = cell.verdict == Verdict.FAIL or (
            cell.verdict == Verdict.NOT_COMPARABLE
            and not ranges_overlap(measured_range, get_tolerance_range(paper_fid))
        )
        if is_outside_tolerance and mistake.is_recorded(row) is None:
            deviating_rows.append(row)
            predicts_deviation |= predicted_range is not None
    if not predicts_deviation or (mistake is CLIPPING and not has_sigma_hat):
        return None
    return Finding(mistake, tuple(deviating_rows), is_recorded=False)
