"""Measures the coverage of the 90% interval of `ddim-repro compare`. Prints Markdown.

Each seed samples and scores every cell with a finished demo run's model and reference. The true
difference of a pair of cells is its mean over all seeds.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from timing import describe_machine

from repro.acceleration.selection import EXACT_BACKEND
from repro.core.progress import create_progress_bar
from repro.core.types import Cell
from repro.models.denoiser import Denoiser
from repro.models.store import open_saved_model
from repro.sampling.generate import SampleGenerator
from repro.scoring.distance import measure_distance
from repro.scoring.features import _compute_pixel_features
from repro.scoring.statistics import Statistics, read_statistics
from repro.verification.comparison import Comparison, Outcome, compare_cells
from repro.verification.verdict import PIXEL_METRIC, Row

STEPS = 10
# name → (bits per weight or None for the original weights, η). Each is compared with the first.
VARIANTS = {
    "η = 0": (None, 0.0),
    "4-bit weights": (4, 0.0),
    "η = 0.2": (None, 0.2),
    "η = 0.5": (None, 0.5),
}


def find_single_file(run_directory: Path, pattern: str) -> Path:
    paths = list(run_directory.glob(pattern))
    if len(paths) != 1:
        raise SystemExit(f"{run_directory} has {len(paths)} files {pattern}, expected 1")
    return paths[0]


def load_denoiser(model_directory: Path, bit_count: int | None) -> Denoiser:
    """Round each output channel's weights to a symmetric grid of `bit_count` bits, if given."""
    model = open_saved_model(model_directory)
    for weight in model.unet.parameters():
        if bit_count and weight.ndim > 1:
            channels = weight.data.flatten(1)
            scale = channels.abs().amax(1, keepdim=True) / (2 ** (bit_count - 1) - 1)
            weight.data = ((channels / scale).round() * scale).view_as(weight)
    return Denoiser(model, EXACT_BACKEND, torch.device("cpu"))


def load_demo_run(run_directory: Path) -> tuple[dict[int | None, Denoiser], Statistics]:
    """Return a denoiser for each bit count in `VARIANTS`, and the reference."""
    model_directory = find_single_file(run_directory, "work/trained/*/provenance.json").parent
    reference = read_statistics(find_single_file(run_directory, "work/references/*.npz"))
    return {bits: load_denoiser(model_directory, bits) for bits, _ in VARIANTS.values()}, reference


def score_features(features: np.ndarray, reference: Statistics, seed: int) -> Row:
    score = measure_distance(features.__getitem__, len(features), reference, "pixels")
    score["influences"] = tuple(score["influences"])
    return Row("digits", 0.0, STEPS, **score, metric=PIXEL_METRIC, seed=seed)


def measure_intervals(comparisons: list[Comparison], truth: float) -> tuple[float, float, float]:
    """Return the coverage of `truth`, the mean half-width, and the fraction of ties."""
    low, high = np.transpose([comparison.difference.interval for comparison in comparisons])
    tie_fraction = np.mean([comparison.outcome == Outcome.TIE for comparison in comparisons])
    return np.mean((low <= truth) & (truth <= high)), np.mean(high - low) / 2, tie_fraction


def format_pair(name: str, rows_a: list[Row], rows_b: list[Row]) -> str:
    differences = [b.fid - a.fid for a, b in zip(rows_a, rows_b, strict=True)]
    truth = np.mean(differences)
    paired = measure_intervals([*map(compare_cells, rows_a, rows_b)], truth)
    # The same difference without pairing: each B is compared with the A of the next seed.
    unpaired = measure_intervals([*map(compare_cells, rows_a[1:] + rows_a[:1], rows_b)], truth)
    columns = [name, f"{truth:+.4f}", f"{np.std(differences, ddof=1):.4f}"]
    for coverage, half_width, tie_fraction in (paired, unpaired):
        columns += [f"{coverage:.1%}", f"{half_width:.4f}", f"{tie_fraction:.0%}"]
    return f"| {' | '.join(columns)} | {unpaired[1] / paired[1]:.1f}× |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a demo run's directory, with its work/")
    parser.add_argument("--seeds", type=int, default=200)
    parser.add_argument("--n", type=int, default=256, help="samples per cell and seed")
    args = parser.parse_args()
    denoisers, reference = load_demo_run(args.run)
    rows: dict[str, list[Row]] = {name: [] for name in VARIANTS}
    start_time = time.process_time()
    with create_progress_bar("seeds", args.seeds, "seed") as progress_bar:
        for seed in range(args.seeds):
            for name, (bits, eta) in VARIANTS.items():
                generator = SampleGenerator(denoisers[bits], Cell(eta, STEPS), "quadratic", seed)
                features = _compute_pixel_features(generator.images(range(args.n)))
                rows[name].append(score_features(features, reference, seed))
            progress_bar.update()
    baseline_rows = rows.pop(next(iter(VARIANTS)))
    print(describe_machine())
    print(
        f"{args.seeds} seeds of {args.n} samples in {time.process_time() - start_time:.0f} CPU "
        f"seconds; mean distance of A {np.mean([row.fid for row in baseline_rows]):.4f}\n"
    )
    header = ["B", "mean B − A", "standard deviation"]
    for kind in ("paired", "unpaired"):
        header += [f"{kind} coverage", "half-width", "ties"]
    print(f"| {' | '.join(header)} | width ratio |\n|---{'|--:' * len(header)}|")
    for name, variant_rows in rows.items():
        print(format_pair(name, baseline_rows, variant_rows))


if __name__ == "__main__":
    main()
