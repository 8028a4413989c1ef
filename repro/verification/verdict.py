"""Compare one cell with the paper, and return its verdict."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NamedTuple, TypeVar

from repro.core.types import (
    HUB_MODEL,
    INCEPTION_2015,
    Cell,
    Reference,
    RowName,
    Weights,
    normalize_name,
)
from repro.scoring.estimate import Estimate
from repro.scoring.features import INCEPTION_SHA256
from repro.verification import paper

FID_METRIC, PIXEL_METRIC = "FID", "pixel Fréchet distance"
CRASHED = "crashed"  # displayed for a `fail` whose sampler or job raised an error
OTHER_RESIZE_REASON = (
    "the reference is the training set under another resize than the paper's, such as pytorch-fid's"
)
# Within this fraction of 50,000, the sample count moves FID by less than 0.01.
_SAMPLE_COUNT_TOLERANCE = 0.01
# A cell fails if its estimate is this many standard errors outside the tolerance. With five
# two-sided tests (four screening rounds and a final one), a correct cell fails with a probability
# below 10 × 0.097%.
FAILURE_STANDARD_ERRORS = 3.1


Range = tuple[float, float]
Key = TypeVar("Key")
Item = TypeVar("Item")


class Verdict(StrEnum):
    PASS = "pass"
    DISPUTED = "disputed"
    FAIL = "fail"
    UNDECIDED = "undecided"
    NOT_COMPARABLE = "not comparable"


class UnrecognizedValue(NamedTuple):
    """A value in a protocol column that is neither the paper's nor a known deviation from it."""

    role: str
    column: str
    text: str

    def __str__(self) -> str:
        if self.role == "exported_verdict":
            return f"the table was exported with the verdict {self.text!r}"
        if self.role == "annotation":
            return f"the annotation {self.text!r} on {self.column} is not recognized"
        return f"{self.column} = {self.text!r} is not recognized as the paper's protocol"


@dataclass(frozen=True)
class Row:
    """One measurement. A protocol field that is None is assumed to have the paper's value."""

    dataset: str
    eta: RowName
    steps: int
    n: int
    fid: float | None
    standard_error: float | None = None
    tolerance: float | None = None
    metric: str | None = None
    spacing: str | None = None
    weights: str | None = None
    reference: str | None = None
    inception_sha256: str | None = None
    file_format: str | None = None
    clip_sample: str | None = None
    fid_spread: float | None = None  # standard deviation over seeds; `fid` is then their mean
    influences: tuple[float, ...] | None = None  # mean influence on `fid` per block of samples
    estimate: float | None = None  # of the FID at 50,000 samples, with a 90% confidence interval
    estimate_low: float | None = None
    estimate_high: float | None = None
    evaluations: float | None = None  # NFE: network evaluations per image
    sampling_seconds: float | None = None
    kid: float | None = None
    failure: str | None = None  # the error message, if the cell crashed
    inception: str | None = None  # the network name, identified from its features
    initial_weights: str | None = None  # this and the next three fields describe fine-tuning
    training_images: str | None = None
    training_steps: int | None = None
    training_batch_size: int | None = None
    model: str | None = None  # distinguishes several measurements of one cell
    model_source: str | None = None  # a hub name, a file name, `module:function` or `train`
    sample_source: str | None = None  # the file name of samples that the run did not generate
    inception_score: float | None = None
    feature_precision: float | None = None  # the precision metric; `precision` is the dtype
    feature_recall: float | None = None
    seed: int | None = None  # with `seeds` and `n`, this determines the noise
    seeds: int | None = None  # the number of seeds
    reference_sha256: str | None = None
    # Only the table reader sets this field.
    unrecognized: tuple[UnrecognizedValue, ...] | None = None

    def find_unrecognized(self, *roles: str) -> list[UnrecognizedValue]:
        return [value for value in self.unrecognized or () if value.role in roles]

    @property
    def default_tolerance(self) -> float:
        is_retrained = self.weights is not None and is_one_of(self.weights, Weights.RETRAINED)
        is_retrained |= self.is_fine_tuned and not self.weights_deviation
        return paper.RETRAINED_TOLERANCE if is_retrained else paper.TOLERANCE

    @property
    def has_loose_tolerance(self) -> bool:
        return (self.tolerance or 0) > self.default_tolerance

    @property
    def cell(self) -> Cell:
        return Cell(self.eta, self.steps)

    @property
    def nfe(self) -> float | None:
        """The recorded NFE, or else S for an η row that was sampled here, or else None."""
        return self.evaluations or (None if self.cell.sampler or self.sample_source else self.steps)

    @property
    def origin(self) -> tuple[str, str | None, bool]:
        """Cells with equal origins have one model and protocol, unless a column says otherwise."""
        return self.dataset, self.model, bool(self.sample_source)

    @property
    def full_sample_estimate(self) -> Estimate | None:
        """The estimate of the FID at 50,000 samples, or None if it is absent or was measured."""
        value, low, high = self.estimate, self.estimate_low, self.estimate_high
        if value is None or low is None or high is None or is_near_paper_sample_count(self.n):
            return None
        return Estimate(value, low, high)

    def get_full_sample_range(self, standard_errors: float = 0) -> Range | None:
        """Return the FID at 50,000 samples: measured, or the estimate ± `standard_errors`."""
        if estimate := self.full_sample_estimate:
            margin = standard_errors * estimate.standard_error
            return estimate.value - margin, estimate.value + margin
        measured = self.fid if is_near_paper_sample_count(self.n) else None
        return None if measured is None else (measured, measured)

    @property
    def is_fid(self) -> bool:
        return is_one_of(self.metric, FID_METRIC)

    @property
    def is_fine_tuned(self) -> bool:
        return self.weights == Weights.FINE_TUNED

    @property
    def weights_deviation(self) -> str | None:
        return find_weights_deviation(self.weights, self.initial_weights, self.training_images)

    @property
    def has_fid_inception(self) -> bool:
        if self.inception:
            return is_one_of(self.inception, INCEPTION_2015)
        return is_one_of(self.inception_sha256, INCEPTION_SHA256)

    @property
    def is_jpeg(self) -> bool:
        return is_one_of(self.file_format or "", "jpg", "jpeg")

    @property
    def is_clipped(self) -> bool:
        """Whether x̂0 was clipped in an η row. The paper clips only in its σ̂ row."""
        is_enabled = is_one_of(self.clip_sample or "", "true", "yes", "on", "1", "1.0")
        return is_enabled and self.eta != "hat"

    @property
    def has_unrecorded_protocol(self) -> bool:
        if self.sample_source:  # such a cell cannot pass, so nothing is assumed
            return False
        protocol_values = [self.metric, self.spacing, self.weights, self.reference]
        return None in protocol_values or (
            self.is_fid and not (self.inception or self.inception_sha256)
        )


@dataclass(frozen=True)
class Judgement:
    row: Row
    paper_fid: float | None
    verdict: Verdict
    reason: str
    course: str | None = None  # "on course" or "off course", for an undecided estimate


def judge_row(row: Row) -> Judgement:
    judgement = _judge_value(row)
    if not row.sample_source:
        return judgement
    # The protocol that generated these samples is unknown.
    is_accepted = judgement.verdict in (Verdict.PASS, Verdict.DISPUTED)
    return replace(
        judgement,
        verdict=Verdict.UNDECIDED if is_accepted else judgement.verdict,
        reason=f"not sampled here ({row.sample_source}); {judgement.reason}",
    )


def _judge_value(row: Row) -> Judgement:
    paper_fid = paper.FID.get((row.dataset, row.cell))
    if row.failure:
        return Judgement(row, paper_fid, Verdict.FAIL, row.failure)
    if row.fid is not None and not math.isfinite(row.fid):
        return Judgement(row, paper_fid, Verdict.FAIL, "the value is not a finite number")
    if not row.is_fid:
        return Judgement(row, None, Verdict.NOT_COMPARABLE, f"the paper does not use {row.metric}")
    if paper_fid is None:
        return Judgement(row, None, Verdict.NOT_COMPARABLE, "the paper has no such cell")
    if row.reference == Reference.OTHER_RESIZE:
        return Judgement(row, paper_fid, Verdict.NOT_COMPARABLE, OTHER_RESIZE_REASON)
    if not is_one_of(row.reference, Reference.UNVERIFIED, Reference.TRAINING_SET):
        reason = "the reference is not the paper's training set"
        return Judgement(row, paper_fid, Verdict.NOT_COMPARABLE, reason)
    # A number in that column names no reference set: it may be a published FID or an image count.
    if references := [
        value for value in row.find_unrecognized("reference") if value.text.strip("0123456789.,")
    ]:
        return Judgement(row, paper_fid, Verdict.NOT_COMPARABLE, str(references[0]))
    if row.full_sample_estimate:
        judgement = _judge_estimate(row, row.full_sample_estimate, paper_fid)
    elif row.fid is None:
        return Judgement(row, paper_fid, Verdict.UNDECIDED, "no value is given")
    else:
        judgement = Judgement(row, paper_fid, *_judge_measurement(row, row.fid, paper_fid))
    evidence = paper.CONTRARY_EVIDENCE.get(row.dataset)
    return replace(judgement, reason=f"{judgement.reason}; {evidence}") if evidence else judgement


def group_by(items: Iterable[Item], get_key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """Group `items` by key, in order of first appearance."""
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(get_key(item), []).append(item)
    return groups


def get_exit_status(cell_verdicts: Iterable[Verdict]) -> int:
    verdicts = set(cell_verdicts)
    if Verdict.FAIL in verdicts:
        return 1
    return 0 if verdicts and verdicts <= {Verdict.PASS, Verdict.DISPUTED} else 3


def ranges_overlap(a: Range, b: Range) -> bool:
    return a[0] <= b[1] and b[0] <= a[1]


def _get_tolerance(row: Row) -> float:
    return row.tolerance or row.default_tolerance


def _compute_relative_errors(row: Row, fid: float, paper_fid: float) -> list[float]:
    """Return the relative error from `paper_fid`, then from the disputed rerun if there is one."""
    rerun_fid = paper.DISPUTED_RERUN.get((row.dataset, row.cell))
    return [round(fid / expected - 1, 12) for expected in (paper_fid, rerun_fid) if expected]


def _describe_relative_error(row: Row, fid: float, paper_fid: float) -> str:
    relative_error, *rerun_errors = _compute_relative_errors(row, fid, paper_fid)
    tolerance = _get_tolerance(row)
    side = "above" if relative_error >= 0 else "below"
    text = f"{abs(relative_error):.1%} {side} the paper's {paper_fid:.2f}"
    text += f" (tolerance {tolerance * 100:g}%)"
    if rerun_errors and abs(rerun_errors[0]) < abs(relative_error):
        rerun_error = abs(rerun_errors[0])
        rerun_fid = paper.DISPUTED_RERUN[row.dataset, row.cell]
        relation = "but near" if rerun_error <= tolerance else f"and {rerun_error:.1%} from"
        text += f", {relation} an independent rerun's {rerun_fid}"
    return text


def _judge_estimate(row: Row, estimate: Estimate, paper_fid: float) -> Judgement:
    def overlaps_tolerance(fid_range: Range) -> bool:
        error_ranges = zip(
            *(_compute_relative_errors(row, bound, paper_fid) for bound in fid_range), strict=True
        )
        accepted_range = -_get_tolerance(row), _get_tolerance(row)
        return any(ranges_overlap(error_range, accepted_range) for error_range in error_ranges)

    prediction = f"{row.n:,} samples predict {estimate} at {paper.SAMPLES:,}"
    comparison = _describe_relative_error(row, estimate.value, paper_fid)
    reason = "; ".join([f"{prediction}, {comparison}", *_list_protocol_deviations(row)])
    plausible_range = row.get_full_sample_range(FAILURE_STANDARD_ERRORS)
    if plausible_range and not overlaps_tolerance(plausible_range):
        return Judgement(row, paper_fid, Verdict.FAIL, reason)
    course = "on course" if overlaps_tolerance((estimate.low, estimate.high)) else "off course"
    return Judgement(row, paper_fid, Verdict.UNDECIDED, f"{course}: {reason}", course)


def _judge_measurement(row: Row, fid: float, paper_fid: float) -> tuple[Verdict, str]:
    relative_errors = _compute_relative_errors(row, fid, paper_fid)
    comparison = _describe_relative_error(row, fid, paper_fid)
    is_within_tolerance = [
        abs(relative_error) <= _get_tolerance(row) for relative_error in relative_errors
    ]
    deviations = _list_protocol_deviations(row)
    # Fewer samples only raise FID and more only lower it, so each explains an error of one sign.
    is_explained_by_sample_count = not is_near_paper_sample_count(row.n) and (
        max(relative_errors) > 0 if row.n < paper.SAMPLES else min(relative_errors) < 0
    )
    if not any(is_within_tolerance) and not is_explained_by_sample_count:
        verdict = Verdict.FAIL
    elif deviations:
        verdict = Verdict.UNDECIDED
    else:
        verdict = Verdict.PASS if is_within_tolerance[0] else Verdict.DISPUTED
    return verdict, "; ".join([comparison, *deviations])


def _list_protocol_deviations(row: Row) -> list[str]:
    """Return the deviations from the paper's protocol. Each prevents the cell from passing."""
    deviations = [str(value) for value in row.unrecognized or ()]
    if row.n != paper.SAMPLES and not row.full_sample_estimate:
        effect = "fewer samples raise FID" if row.n < paper.SAMPLES else "more samples lower FID"
        deviations.append(f"{row.n:,} samples instead of {paper.SAMPLES:,}, and {effect}")
    if row.weights_deviation:
        deviations.append(row.weights_deviation)
    if row.spacing and not paper.is_paper_spacing(row.dataset, row.steps, row.spacing.lower()):
        spacing = "explicit" if paper.is_timestep_list(row.spacing) else row.spacing
        deviations.append(f"{spacing} spacing, expected {paper.SPACING[row.dataset]}")
    if not is_one_of(row.reference, Reference.TRAINING_SET):
        deviations.append("the reference could not be verified as the paper's training set")
    if not row.has_fid_inception:
        deviations.append("the Inception weights are not known to be those of the 2015 network")
    if row.is_jpeg:
        deviations.append("the images were saved as JPEG")
    if row.is_clipped:
        deviations.append("x̂0 was clipped")
    return deviations


def find_weights_deviation(
    weights: str | None, initial_weights: str | None, training_images: str | None
) -> str | None:
    """Return the reason why these weights cannot pass, or None if they can."""
    if is_one_of(weights, Weights.EMA, Weights.RETRAINED):
        return None
    if is_one_of(weights, Weights.RAW):
        return "the weights are the authors' raw weights, not their EMA"
    if weights == Weights.UNAVERAGED:
        return "the weights are raw, not an EMA"
    if weights != Weights.FINE_TUNED:
        return "the weights are not known to be the authors' or trained by the paper's recipe"
    # That model predicts ε on the paper's schedule, so its training has the paper's loss.
    if initial_weights != HUB_MODEL:
        return f"the weights are not known to be fine-tuned from {HUB_MODEL}"
    if training_images != Reference.TRAINING_SET:
        return "the weights are not known to be fine-tuned on the official training images"
    return None


def is_near_paper_sample_count(n: int) -> bool:
    return abs(n - paper.SAMPLES) <= _SAMPLE_COUNT_TOLERANCE * paper.SAMPLES


def is_one_of(recorded: str | None, *accepted: str) -> bool:
    """Return whether `recorded` is None (not recorded) or matches one of `accepted`."""
    return recorded is None or normalize_name(recorded) in map(normalize_name, accepted)
