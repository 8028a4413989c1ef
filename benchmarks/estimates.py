"""Error, coverage and width of `repro.estimate_fid`, against linear extrapolation. Resumable.

python benchmarks/estimates.py DIRECTORY GENERATED

DIRECTORY is the output of `estimate_sources.py`. GENERATED is the directory of feature shards of a
cell with 10,000 samples. Each source is split into disjoint subsets, and reshuffled when exhausted.
"""

import argparse
import json
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

import repro
from repro.scoring.statistics import Statistics, compute_frechet_distance, compute_statistics
from repro.storage.shards import ShardStore
from repro.verification.verdict import FAILURE_STANDARD_ERRORS

TRIAL_COUNT = 10
FeatureLoader = Callable[[], np.ndarray]


def compute_array_statistics(x: np.ndarray) -> Statistics:
    return compute_statistics(lambda rows: x[rows.start : rows.stop], len(x))


def extrapolate_linearly(x: np.ndarray, reference: Statistics, n: int) -> float:
    """Extrapolate FID linearly in 1/n, from its value on `x` and its mean on the halves of `x`."""
    full_fid, *half_fids = (
        compute_frechet_distance(compute_array_statistics(part), reference)
        for part in (x, *np.split(x, 2))
    )
    return full_fid - (np.mean(half_fids) - full_fid) * (1 - len(x) / n)


def run_trials(source: np.ndarray, reference: Statistics, m: int) -> list[dict]:
    n, rng, results = len(source), np.random.default_rng(m), []
    true_fid = compute_frechet_distance(compute_array_statistics(source), reference)
    while len(results) < TRIAL_COUNT:
        for rows in rng.permutation(n).reshape(-1, m)[: TRIAL_COUNT - len(results)]:
            estimate = repro.estimate_fid(source[rows], reference.mu, reference.sigma, n)
            results.append(
                {
                    "m": m,
                    "n": n,
                    "truth": true_fid,
                    "line": extrapolate_linearly(source[rows], reference, n),
                }
                | vars(estimate)
                | {"error": estimate.standard_error}
            )
    return results


def list_cases(
    directory: Path, generated: Path
) -> list[tuple[str, FeatureLoader, FeatureLoader, list[int]]]:
    """Return (name, source, reference, sample sizes). Source and reference share no image."""

    def create_loader(name: str) -> FeatureLoader:
        path = generated if name == "generated" else directory / name
        count = 50_000 if name == "train" else 10_000
        return cache(lambda: ShardStore(path, "features").create_reader(count)(range(count)))

    test_features, noise_features, jpeg_features, blur_features, train_features, model_features = (
        map(create_loader, ["test", "noise", "jpeg", "blur", "train", "generated"])
    )

    def select_classes(name: str, features: FeatureLoader, *labels: int) -> FeatureLoader:
        labels_path = directory / f"{name}-labels.npy"
        return lambda: features()[np.isin(np.load(labels_path), labels)][:10_000]

    def mix_with_clean(distorted: FeatureLoader, count: int) -> FeatureLoader:
        return lambda: np.concatenate([distorted()[:count], test_features()[count:]])

    small_sizes, large_sizes = [1000, 2000], [1000, 5000]
    return [
        ("test images*", test_features, train_features, small_sizes),
        ("noise*", noise_features, train_features, small_sizes),
        ("a third JPEG", mix_with_clean(jpeg_features, 3333), train_features, small_sizes),
        ("a fifth noisy", mix_with_clean(noise_features, 2000), train_features, small_sizes),
        ("JPEG", jpeg_features, train_features, small_sizes),
        ("blur", blur_features, train_features, small_sizes),
        (
            "7 classes",
            select_classes("train", train_features, 0, 1, 2, 3, 4, 5, 6),
            test_features,
            small_sizes,
        ),
        ("2 classes", select_classes("train", train_features, 1, 5), test_features, small_sizes),
        ("training images", train_features, test_features, large_sizes),
        (
            "… against 5 classes",
            train_features,
            select_classes("test", test_features, 0, 2, 4, 6, 8),
            large_sizes,
        ),
        ("… against JPEG", train_features, jpeg_features, large_sizes),
        ("… against noise", train_features, noise_features, large_sizes),
        ("generated", model_features, train_features, small_sizes),
        ("… against generated", train_features, model_features, large_sizes),
    ]


def print_report(rows: pd.DataFrame) -> None:
    signed_error = rows["value"] - rows["truth"]
    rows = rows.assign(
        absolute_error=signed_error.abs(),
        bias=signed_error,
        line_error=(rows["line"] - rows["truth"]).abs(),
        half_width=rows["high"] - rows["value"],
        covered=rows["truth"].between(rows["low"], rows["high"]),
        z=signed_error.abs() / rows["error"],
    )
    for (m, n), group in rows.groupby(["m", "n"]):
        print(f"\nFrom {m:,} to {n:,}: {group['covered'].sum()} of {len(group)} covered\n")
        print("| source | FID | error | bias | line's error | interval | covered |")
        print("|---" * 7 + "|")
        for name, source_rows in group.groupby("source", sort=False):
            means = source_rows.mean(numeric_only=True)
            print(
                f"| {name} | {means['truth']:.2f} | {means['absolute_error']:.2f} "
                f"| {means['bias']:+.2f} | {means['line_error']:.2f} "
                f"| ±{means['half_width']:.2f} | {source_rows['covered'].sum()} |"
            )
    outlier_count = (rows["z"] > FAILURE_STANDARD_ERRORS).sum()
    print(
        f"\n{outlier_count} of {len(rows)} errors exceed {FAILURE_STANDARD_ERRORS} "
        "standard errors; "
        f"the largest is {rows['z'].max():.1f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("generated", type=Path)
    args = parser.parse_args()
    results_path = args.directory / "trials.json"  # delete it after a change to the estimator
    results_by_case = json.loads(results_path.read_text()) if results_path.exists() else {}
    for name, source, reference, sizes in list_cases(args.directory, args.generated):
        if name not in results_by_case:
            x, reference_statistics = source(), compute_array_statistics(reference())
            results_by_case[name] = [
                trial for m in sizes for trial in run_trials(x, reference_statistics, m)
            ]
            results_path.write_text(json.dumps(results_by_case))
    rows = [
        {"source": name, **trial} for name, trials in results_by_case.items() for trial in trials
    ]
    print_report(pd.DataFrame(rows))


if __name__ == "__main__":
    main()
