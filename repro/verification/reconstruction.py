"""Compare a reconstruction error with the paper's Table 2."""

from dataclasses import dataclass

from repro.verification.verdict import Verdict, find_weights_deviation, ranges_overlap

PAPER_ERRORS = {
    10: 0.014,
    20: 0.0065,
    50: 0.0023,
    100: 0.0009,
    200: 0.0004,
    500: 0.0001,
    1000: 0.0001,
}
PAPER_IMAGE_COUNT = 10_000
TEST_SET = "test set"
# A heuristic. The paper omits its timesteps, and ending them at 999 adds 25% at S = 10.
TOLERANCE = 0.35
_MARGIN_STANDARD_ERRORS = 3  # for a mean over a subset of the test set
_MIN_IMAGES_TO_FAIL = 30  # fewer images give an unreliable standard error


@dataclass(frozen=True)
class Reconstruction:
    dataset: str
    steps: int
    n: int
    error: float
    standard_error: float
    images: str
    weights: str
    initial_weights: str | None = None
    training_images: str | None = None

    @property
    def paper_error(self) -> float | None:
        is_paper_dataset = self.dataset == "cifar10" and self.images == TEST_SET
        return PAPER_ERRORS.get(self.steps) if is_paper_dataset else None

    def judge(self) -> tuple[Verdict, str]:
        if not self.error < float("inf"):
            return Verdict.FAIL, "the error is not a finite number"
        if (paper_error := self.paper_error) is None:
            return (
                Verdict.NOT_COMPARABLE,
                "the paper reports only the CIFAR-10 test set, at seven values of S",
            )
        rounding_error = 10 ** -len(str(paper_error).partition(".")[2]) / 2
        low, high = (
            (paper_error - rounding_error) * (1 - TOLERANCE),
            (paper_error + rounding_error) * (1 + TOLERANCE),
        )
        side = "within" if low <= self.error <= high else "outside"
        reason = f"{side} {low:.2g} to {high:.2g}"
        margin, deviations = 0.0, []
        if self.n < PAPER_IMAGE_COUNT:
            margin = _MARGIN_STANDARD_ERRORS * self.standard_error
            deviations.append(f"{self.n:,} images instead of {PAPER_IMAGE_COUNT:,}")
        if find_weights_deviation(self.weights, self.initial_weights, self.training_images):
            deviations.append("the weights are not the paper's")
        if self.n >= _MIN_IMAGES_TO_FAIL and not ranges_overlap(
            (self.error - margin, self.error + margin), (low, high)
        ):
            verdict = Verdict.FAIL
        else:
            verdict = Verdict.UNDECIDED if deviations else Verdict.PASS
        return verdict, "; ".join([reason, *deviations])
