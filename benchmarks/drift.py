"""Measures how much each backend changes the samples, at equal seeds. Prints Markdown. Resumable.

`stock` is diffusers' own network in float32 under our sampler. Any other backend is `auto`, a
precision, or an implementation and a precision such as `triton-float16`.
"""

import argparse
from functools import cache
from pathlib import Path

import numpy as np
from timing import describe_machine

import repro
from repro.core.types import Cell, parse_eta
from repro.data.images import wrap_pixels
from repro.models.store import open_model
from repro.sampling.generate import SampleGenerator
from repro.scoring.features import FeatureExtractor
from repro.scoring.fid import FeatureCache
from repro.scoring.statistics import compute_frechet_distance, read_statistics
from repro.storage.shards import ShardStore


@cache
def load_denoiser(source: str, backend: str):
    if backend != "stock":
        implementation, _, precision = backend.rpartition("-")
        return repro.load_model(source, precision, backend=implementation or "auto")
    denoiser = repro.load_model(source, "float32", evaluations=1)
    unet = open_model(source).unet.to(denoiser.device)
    denoiser._network = denoiser._batch_network = lambda x, t: unet(x, t.flatten()).sample
    return denoiser


def get_samples(args: argparse.Namespace, backend: str) -> np.ndarray:
    name = f"{backend}-S{args.steps}-eta{args.eta}"
    store = ShardStore(args.work / args.model.replace("/", "-") / name, "images")
    if store.count_stored(args.n) < args.n:
        generator = SampleGenerator(
            load_denoiser(args.model, backend), Cell(args.eta, args.steps), "quadratic", 0
        )
        store.extend(args.n, generator.generate_batches, generator.build_record)
    return store.create_reader(args.n)(range(args.n))


def format_fid(args: argparse.Namespace, pixels: np.ndarray, inception_precision: str) -> str:
    if not args.reference:
        return "–"
    samples = wrap_pixels(pixels, [])
    extractor = FeatureExtractor("inception", args.inception_weights, inception_precision)
    statistics = FeatureCache(samples, samples.digest(), extractor, "features").statistics()
    return f"{compute_frechet_distance(statistics, read_statistics(args.reference)):.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backends", nargs="+", help="each is compared with the first")
    parser.add_argument("--model", default="google/ddpm-cifar10-32")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--eta", type=parse_eta, default=0.0)
    parser.add_argument("--n", type=int, default=2048)
    parser.add_argument("--reference", type=Path, help="a statistics .npz, to measure FID too")
    parser.add_argument("--inception-weights", type=Path)
    parser.add_argument("--work", type=Path, default=Path("results/drift/work"))
    args = parser.parse_args()
    header = "| backend | η | S | n | mean difference | largest | FID | FID, auto Inception |"
    print(f"{describe_machine()}\n\n{header}\n{'|---' * 8}|")
    for backend in args.backends:
        pixels = get_samples(args, backend)
        difference = np.abs(pixels.astype(int) - get_samples(args, args.backends[0]))
        row = [backend, args.eta, args.steps, args.n, f"{difference.mean():.2g}", difference.max()]
        row += [format_fid(args, pixels, precision) for precision in ("float32", "auto")]
        print(f"| {' | '.join(map(str, row))} |", flush=True)


if __name__ == "__main__":
    main()
