"""Measures how the excess width of the paired interval depends on the sample count.

Each trial draws n sample indices with replacement from one pool of paired samples. The pool is then
the population, so its influences give the exact first-order variance of a difference.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from interval_coverage import STEPS, VARIANTS, load_demo_run, score_features

from repro.core.types import Cell
from repro.sampling.generate import SampleGenerator
from repro.scoring.features import _compute_pixel_features
from repro.scoring.statistics import FrechetDecomposition, Statistics
from repro.verification.difference import compute_difference

SAMPLE_COUNTS = (256, 1024, 4096)


def measure_variances(
    pools: list[np.ndarray], n: int, trial_count: int, reference: Statistics
) -> tuple[np.ndarray, np.ndarray]:
    """Return the variance of each B − A over the trials, and its mean squared standard error."""
    rng, trials = np.random.default_rng(n), []
    for _ in range(trial_count):
        indices = rng.integers(len(pools[0]), size=n)
        a, *rows_b = (score_features(pool[indices], reference, seed=0) for pool in pools)
        differences = [compute_difference(a, b) for b in rows_b]
        trials.append([(item.value, item.standard_error) for item in differences])
    values, standard_errors = np.transpose(trials)
    return values.var(axis=1, ddof=1), np.square(standard_errors).mean(axis=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a demo run's directory, with its work/")
    parser.add_argument("--pool", type=int, default=3072, help="samples per variant")
    parser.add_argument("--trials", type=int, default=800, help="trials per sample count")
    args = parser.parse_args()
    denoisers, reference = load_demo_run(args.run)
    start_time, pools = time.process_time(), []
    for bits, eta in VARIANTS.values():
        generator = SampleGenerator(denoisers[bits], Cell(eta, STEPS), "quadratic", 0)
        pools.append(_compute_pixel_features(generator.images(range(args.pool))))
    influences_a, *influences_b = (
        FrechetDecomposition(pool.__getitem__, args.pool, reference).compute_influences()
        for pool in pools
    )
    influence_variances = np.var(np.subtract(influences_b, influences_a), axis=1)
    print("| n | B | measured excess | predicted excess |\n|--:|---|--:|--:|")
    for n in SAMPLE_COUNTS:
        actual, reported = measure_variances(pools, n, args.trials, reference)
        # Counting the higher-order terms twice gives first + 2 (actual − first), so the actual
        # variance would be the mean of the reported and the first-order variance.
        predicted = (reported + influence_variances / n) / 2
        excesses = np.sqrt(reported / [actual, predicted]).T - 1
        for name, (measured, expected) in zip([*VARIANTS][1:], excesses, strict=True):
            print(f"| {n:,} | {name} | {measured:+.1%} | {expected:+.1%} |", flush=True)
    print(f"\n{time.process_time() - start_time:.0f} CPU seconds")


if __name__ == "__main__":
    main()
