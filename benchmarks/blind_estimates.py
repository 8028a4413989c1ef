"""Bias, error and coverage of `repro.estimate_fid` on a run's complete cells. Prints Markdown.

Each cell's 50,000 samples are cut into consecutive, disjoint subsets. The cell's FID is the truth.
"""

import argparse
from pathlib import Path

import numpy as np

import repro
from repro.core.types import PAPER_SAMPLES, Cell, parse_eta
from repro.data.images import split_range
from repro.scoring.statistics import compute_frechet_distance, compute_statistics, read_statistics
from repro.workflow.planning import paths, stores
from repro.workflow.planning.plan_files import read_latest_plan


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--eta", type=parse_eta, default=0.0)
    parser.add_argument("--steps", type=int, default=10)
    args = parser.parse_args()
    plan, cell = read_latest_plan(args.run), Cell(args.eta, args.steps)
    dataset_name = next(iter(plan.inputs))
    read = stores.get_feature_store(plan, dataset_name, cell).create_reader(PAPER_SAMPLES)
    reference = read_statistics(paths.get_reference_path(plan, dataset_name).with_suffix(".npz"))
    truth = compute_frechet_distance(compute_statistics(read, PAPER_SAMPLES), reference)
    print(f"{cell}: FID {truth:.3f}\n")
    print(f"| samples | subsets | bias | mean error | mean half-width | covered |\n{'|---' * 6}|")
    for size in (5000, 2000, 1000):
        subsets = map(read, split_range(0, PAPER_SAMPLES, size))
        estimates = [repro.estimate_fid(x, reference.mu, reference.sigma) for x in subsets]
        errors = np.array([estimate.value - truth for estimate in estimates])
        half_width = np.mean([estimate.high - estimate.low for estimate in estimates]) / 2
        covered = sum(estimate.low <= truth <= estimate.high for estimate in estimates)
        mean_error = f"{np.abs(errors).mean():.2f} ({np.abs(errors).mean() / truth:.1%})"
        row = [f"{size:,}", len(errors), f"{errors.mean():+.2f}", mean_error, f"{half_width:.2f}"]
        print(f"| {' | '.join(map(str, row))} | {covered} |", flush=True)


if __name__ == "__main__":
    main()
