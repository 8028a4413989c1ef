"""Known protocol mistakes: how a table records each one, and its effect on FID."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass

from repro.core.types import Reference, Weights
from repro.diffusion.schedule import PAPER_T
from repro.verification import paper
from repro.verification.verdict import Range, Row, is_near_paper_sample_count, is_one_of

_RERUN_TOLERANCE = 0.03  # correct reruns are within this fraction of the paper's FID
_EMA_STEPS, _PAPER_BATCH_SIZE = 20_000, 128  # the steps that determine the paper's EMA


@dataclass(frozen=True)
class Mistake:
    name: str
    fix: str
    # Whether the row's columns record the mistake, or None if they do not determine it.
    is_recorded: Callable[[Row], bool | None]
    # (row, paper FID) → the FID range under this mistake, or None if no FID has been reported.
    predict_range: Callable[[Row, float], Range | None] = lambda row, paper_fid: None
    evidence: str = ""
    explains_failure: bool = True
    parent_name: str = ""  # the name of the more general mistake that includes this one


def _compute_offset_range(paper_fid: float, min_offset: float, max_offset: float) -> Range:
    return paper_fid * (1 - _RERUN_TOLERANCE) + min_offset, paper_fid * (
        1 + _RERUN_TOLERANCE
    ) + max_offset


def _create_offset_predictor(
    dataset_name: str, min_offset: float, max_offset: float
) -> Callable[[Row, float], Range | None]:
    return lambda row, paper_fid: (
        _compute_offset_range(paper_fid, min_offset, max_offset)
        if dataset_name == row.dataset
        else None
    )


def get_tolerance_range(paper_fid: float) -> Range:
    return paper_fid * (1 - paper.TOLERANCE), paper_fid * (1 + paper.TOLERANCE)


def _predict_linear_spacing(row: Row, paper_fid: float) -> Range | None:
    if row.steps == PAPER_T:
        return get_tolerance_range(paper_fid)
    is_near_ddim = row.dataset == "cifar10" and not isinstance(row.eta, str) and row.eta <= 0.2
    return (1.25 * paper_fid, 1.75 * paper_fid) if is_near_ddim else None


def _predict_celeba_rerun(row: Row, paper_fid: float) -> Range | None:
    """The reported reruns are at S = 100 and S = 1000, and exceed the paper by 2.3 to 3.6."""
    return (
        _compute_offset_range(paper_fid, 2.3, 3.6)
        if row.dataset == "celeba" and row.steps >= 100
        else None
    )


def _predict_raw_weights(row: Row, paper_fid: float) -> Range:
    """At small S, σ̂ leaves residual noise: the hub model measured about 184, expected 133.37."""
    return _compute_offset_range(paper_fid, 4.2, max(12, paper_fid / 2) if row.eta == "hat" else 12)


def _contains_word(text: str | None, word: str) -> bool:
    return word in re.findall(r"[a-z]+", (text or "").lower())


def _has_wrong_spacing(row: Row) -> bool | None:
    if row.spacing is None:
        return None
    return not paper.is_paper_spacing(row.dataset, row.steps, row.spacing.lower())


def _has_raw_weights(row: Row) -> bool | None:
    if row.weights is None or is_one_of(row.weights, Weights.OTHER):
        return None
    return _contains_word(row.weights, "raw")


def _has_unknown_weights(row: Row) -> bool:
    has_unknown_origin = row.find_unrecognized("initial_weights", "training_images")
    return bool(row.weights_deviation) and not (_has_raw_weights(row) or has_unknown_origin)


def _is_fine_tuning_short(row: Row) -> bool:
    image_count = (row.training_steps or 0) * (row.training_batch_size or 0)
    return row.is_fine_tuned and 0 < image_count < _EMA_STEPS * _PAPER_BATCH_SIZE


def _has_test_set_reference(row: Row) -> bool | None:
    is_unknown = is_one_of(row.reference, Reference.UNVERIFIED, Reference.OTHER)
    return None if is_unknown else _contains_word(row.reference, "test")


def _has_other_reference(row: Row) -> bool:
    is_accepted = is_one_of(row.reference, Reference.UNVERIFIED, Reference.TRAINING_SET)
    return not (
        is_accepted or _has_test_set_reference(row) or row.reference == Reference.OTHER_RESIZE
    )


def _has_other_crop(row: Row) -> bool | None:
    """For CelebA, a run records `training set` only if ddim-repro cropped the reference."""
    return False if row.reference == Reference.TRAINING_SET else None


def _has_dropped_batch(row: Row) -> bool:
    return row.n < paper.SAMPLES and is_near_paper_sample_count(row.n)


_OTHER_WEIGHTS = "weights that are not the paper's"
_OTHER_REFERENCE = "a reference other than the training set"
# The ranges are heuristics, chosen around the reported values in `evidence`.
CLIPPING = Mistake(
    "diffusers' clip_sample",
    "set clip_sample=False; the hub model's scheduler config enables it",
    lambda row: None if row.clip_sample is None else row.is_clipped,
    lambda row, paper_fid: get_tolerance_range(paper_fid) if row.eta == "hat" else (0, math.inf),
    "only the η rows deviate, and the authors also clip in the σ̂ row; no FID is published",
)
MISTAKES = (
    Mistake(
        "the wrong spacing",
        "use quadratic timesteps for CIFAR10, and linear ones for CelebA",
        _has_wrong_spacing,
        _predict_linear_spacing,
        "linear spacing on CIFAR10 measured 18.77, expected 13.36, and 11.65, expected 6.84; "
        "S = 1000 is unaffected",
    ),
    Mistake(
        "raw weights instead of the EMA",
        "use the authors' EMA checkpoint, as the `published` preset does",
        _has_raw_weights,
        _predict_raw_weights,
        "FID rises by 5 to 10 at any S, or more for σ̂; google/ddpm-cifar10-32 shows this pattern",
        parent_name=_OTHER_WEIGHTS,
    ),
    Mistake(
        _OTHER_WEIGHTS,
        "use the `published` preset, or train with the `paper` preset",
        _has_unknown_weights,
    ),
    Mistake(
        f"fine-tuning for fewer than {_EMA_STEPS:,} steps at batch size {_PAPER_BATCH_SIZE}",
        "increase training.steps; training resumes from its last checkpoint",
        _is_fine_tuning_short,
    ),
    Mistake(
        "the test set as the reference",
        "score against the training set",
        _has_test_set_reference,
        _create_offset_predictor("cifar10", 1.6, 2.5),
        "measured 5.27, expected 3.21",
        parent_name=_OTHER_REFERENCE,
    ),
    Mistake(
        _OTHER_REFERENCE,
        "create the reference with `ddim-repro prepare`",
        _has_other_reference,
    ),
    Mistake(
        "reference statistics from a different resize method",
        "leave datasets.NAME.reference unset, or set it to the images",
        lambda row: row.reference == Reference.OTHER_RESIZE,
    ),
    Mistake(
        "a CelebA reference with a different crop",
        "create the reference with `ddim-repro prepare --as celeba`",
        _has_other_crop,
        _create_offset_predictor("celeba", 20, 60),
        "measured over 30, expected 3.51",
        parent_name=_OTHER_REFERENCE,
    ),
    Mistake(
        "images saved as JPEG",
        "keep samples and reference as PNG or .npz",
        lambda row: None if row.file_format is None else row.is_jpeg,
        _create_offset_predictor(
            "cifar10", 2.7, 4.0
        ),  # on CelebA, reruns without JPEG are as far from the paper
        "measured 5.80, expected 2.5",
    ),
    Mistake(
        "the unexplained gap between the paper and independent CelebA reruns",
        "no fix is known, and the measurement may be correct",
        lambda row: None,
        _predict_celeba_rerun,
        "the reruns are 2.3 to 3.6 above the paper at S = 100 and S = 1000",
    ),
    Mistake(
        "fewer than 50,000 samples",
        "generate 50,000 samples; fewer samples bias FID upward",
        lambda row: (
            row.n < paper.SAMPLES and not (_has_dropped_batch(row) or row.full_sample_estimate)
        ),
        explains_failure=False,  # a cell that this could explain is undecided, not failed
    ),
    Mistake(
        "the last partial batch dropped",
        "keep the last batch to reach 50,000 samples",
        _has_dropped_batch,
        explains_failure=False,
    ),
    Mistake(
        "Inception weights that are not those of the 2015 network",
        "leave scoring.inception_weights unset",
        # A file with another hash may contain the same weights.
        lambda row: bool(row.inception) and not row.has_fid_inception,
        explains_failure=False,
    ),
    CLIPPING,
)
