"""Compares ddim-repro with diffusers and torch-fidelity, on a GPU if available. Prints Markdown.

The networks have seeded weights and the images are random, which does not affect the time. The
rates are those of `ddim-repro doctor`, measured alternately. The other rows time entire processes.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from timing import (
    REPRO_COMMAND,
    Benchmark,
    build_script_command,
    create_process_benchmark,
    describe_machine,
    format_median_and_range,
    time_alternately,
)

from repro.acceleration.device import get_default_device
from repro.acceleration.isolation import Worker
from repro.acceleration.selection import TrialRunner, select_backend
from repro.benchmarking import stages
from repro.benchmarking.seeded import create_seeded_model, save_seeded_inception
from repro.core.architectures import PAPER_SHAPES, build_paper_unet_config
from repro.models.store import save_model

HAS_CUDA = torch.cuda.is_available()
TIMEOUT_SECONDS = 1800


class Comparison(NamedTuple):
    label: str
    ours: Benchmark
    peers: dict[str, Benchmark]


def compare_rates(stage: stages.Stage, count: int) -> Iterator[Comparison]:
    """Each side reports the seconds for `count` units of work, at its measured rate."""
    with Worker() as worker:
        runner = TrialRunner(stage.workload, worker)
        names = dict.fromkeys(backend.implementation for backend in stage.backends)
        candidates = [[b for b in stage.backends if b.implementation == name] for name in names]
        backend = select_backend(runner, candidates)
        yield Comparison(
            f"{stage.name}, {count:,} {stage.unit}, {backend}",
            lambda _: count / runner.run_trial(backend).rate,
            {
                name: lambda _, peer=peer: count / worker.call(peer, timeout=TIMEOUT_SECONDS)
                for name, peer in stage.peers.items()
            },
        )


def compare_sampling(input_directory: Path) -> Iterator[Comparison]:
    for name in PAPER_SHAPES:
        stage = stages.create_sampling_stage(
            name, build_paper_unet_config(name), get_default_device()
        )
        yield from compare_rates(stage, 100_000 if HAS_CUDA else 100)


def compare_training(input_directory: Path) -> Iterator[Comparison]:
    stage = stages.create_training_stage(
        "cifar10", build_paper_unet_config("cifar10"), get_default_device()
    )
    yield from compare_rates(stage, 1000 if HAS_CUDA else 10)


def compare_small_jobs(input_directory: Path) -> Iterator[Comparison]:
    model = input_directory / "cifar10"
    for steps in (2, 20):
        options = ["--steps", steps, "--eta", 0, "--spacing", "linear", "--n", 16, "--out", "out"]
        peer = build_script_command(
            "peers.py", "sample_to_directory", model=model, n=16, steps=steps, out="out"
        )
        yield Comparison(
            f"16 images × {steps} steps to PNGs, whole process",
            create_process_benchmark([*REPRO_COMMAND, "sample", "--model", model, *options]),
            {"`DDIMPipeline`": create_process_benchmark(peer)},
        )


def compare_scoring(input_directory: Path) -> Iterator[Comparison]:
    n = 25_000 if HAS_CUDA else 1000
    a, b, weights = input_directory / "a", input_directory / "b", input_directory / "inception.pth"
    for seed, image_directory in enumerate((a, b)):
        image_directory.mkdir()
        for index, image in enumerate(np.random.default_rng(seed).integers(0, 256, (n, 8, 8, 3))):
            Image.fromarray(image.astype(np.uint8)).resize((32, 32)).save(
                image_directory / f"{index}.png"
            )
    peer = [sys.executable, "-m", "torch_fidelity.fidelity", "--fid", "--input1", a, "--input2", b]
    peer += ["--feature-extractor-weights-path", weights]
    if HAS_CUDA:
        peer += ["--gpu", 0]
    yield Comparison(
        f"two directories of {n:,} images, whole process",
        create_process_benchmark([*REPRO_COMMAND, "fid", a, b, "--inception-weights", weights]),
        {"`fidelity`": create_process_benchmark(peer)},
    )


def compare_cells(input_directory: Path) -> Iterator[Comparison]:
    n, batch_size = (10_240, 256) if HAS_CUDA else (32, 32)
    etas, steps = [0, 0.2, 0.5, 0.8, 1], [10, 20]  # diffusers has no σ̂ row
    model, reference, weights = (
        input_directory / name for name in ("cifar10", "ref.npz", "inception.pth")
    )
    features = np.random.default_rng(0).random((4096, 2048))
    np.savez(reference, mu=features.mean(axis=0), sigma=np.cov(features.T))
    settings = {
        "only": "cifar10",
        "datasets.cifar10.model": model,
        "datasets.cifar10.reference": reference,
        "datasets.cifar10.spacing": "linear",
        "grid.eta": etas,
        "grid.steps": steps,
        "sampling.n": n,
        "scoring.inception_weights": weights,
    }
    run_command = [
        *REPRO_COMMAND,
        "run",
        "--out",
        "out",
        *(f"--set={k}={v}" for k, v in settings.items()),
    ]
    peer_arguments = {
        "model": model,
        "n": n,
        "batch_size": batch_size,
        "etas": etas,
        "steps": steps,
    }
    peer = build_script_command(
        "peers.py",
        "score_cells",
        **peer_arguments,
        reference=reference,
        inception=weights,
        out="out",
    )
    yield Comparison(
        f"ten cells of {n:,} images, S = 10 and 20, whole process",
        create_process_benchmark(
            [*run_command, "--", "--until", "table"], allowed_statuses=(0, 1)
        ),  # the peer writes no report
        {"a script over both": create_process_benchmark(peer)},
    )


GROUPS = {
    "sampling": compare_sampling,
    "training": compare_training,
    "small": compare_small_jobs,
    "scoring": compare_scoring,
    "cells": compare_cells,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--inception-weights", type=Path)
    args = parser.parse_args()
    print(f"{describe_machine()}\n\n| work | peer | peer, s | ours, s | ratio |\n{'|---' * 5}|")
    with tempfile.TemporaryDirectory() as directory:
        input_directory = Path(directory)
        save_model(
            create_seeded_model(build_paper_unet_config("cifar10")), input_directory / "cifar10"
        )
        (input_directory / "cifar10" / "provenance.json").unlink()
        if args.inception_weights:
            (input_directory / "inception.pth").symlink_to(args.inception_weights.resolve())
        else:
            save_seeded_inception(input_directory / "inception.pth")
        for group in args.only:
            for comparison in GROUPS[group](input_directory):
                our_times, *all_peer_times = time_alternately(
                    [comparison.ours, *comparison.peers.values()], args.repeats
                )
                for peer, peer_times in zip(comparison.peers, all_peer_times, strict=True):
                    ratios = [
                        peer_seconds / our_seconds
                        for peer_seconds, our_seconds in zip(peer_times, our_times, strict=True)
                    ]
                    row = [
                        comparison.label,
                        peer,
                        format_median_and_range(peer_times),
                        format_median_and_range(our_times),
                        format_median_and_range(ratios, 2),
                    ]
                    print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
