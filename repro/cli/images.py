"""The commands that create and score images."""

import argparse
import json
import sys
from collections.abc import Callable
from typing import get_args

from repro.cli.arguments import AddCommand, create_integer_parser, parse_path
from repro.core.errors import InputError
from repro.core.types import (
    INCEPTION_2015,
    MAX_SEED,
    PAPER_SAMPLES,
    Cell,
    Implementation,
    InceptionPrecision,
    Precision,
    normalize_dataset_name,
    parse_eta,
    parse_sampler,
    parse_spacing,
)
from repro.data.options import LAYOUTS, PIXEL_RANGES, ReadOptions


def _sample_images(args: argparse.Namespace) -> int:
    from repro.sampling.export import export_samples

    if {args.eta is None, args.spacing is None} != {args.sampler is not None}:
        raise InputError("pass either --eta and --spacing, or --sampler without them")
    spacing = "linear" if args.spacing is None else parse_spacing(args.spacing, "--spacing")
    if args.steps is None and isinstance(spacing, str):
        raise InputError("--steps is required, unless --spacing lists the timesteps")
    row = parse_eta(args.eta) if args.sampler is None else parse_sampler(args.sampler)
    cell = Cell(row, len(spacing) if args.steps is None else args.steps)
    options = args.seed, args.batch_size, args.precision, args.backend
    record = export_samples(args.model, cell, spacing, args.n, args.out, *options)
    print(f"Wrote {args.n:,} images to {args.out} (weights: {record['weights']})")
    return 0


def _convert_model(args: argparse.Namespace) -> int:
    from repro.models.conversion import convert_model

    convert_model(args.source, args.out, args.key, args.config, args.variant)
    print(f"Wrote a diffusers model to {args.out}")
    return 0


def _get_read_options(args: argparse.Namespace) -> ReadOptions:
    return ReadOptions(args.key, args.layout, args.pixel_range, args.frames, args.include)


def _add_read_options(add_argument: Callable[..., object]) -> None:
    add_argument("--key", metavar="NAME", help="the array to read from a file that has several")
    add_argument("--layout", choices=LAYOUTS, help="the axes of an array whose shape is ambiguous")
    add_argument(
        "--pixel-range",
        choices=list(PIXEL_RANGES),
        help="[0, 1], [-1, 1] or [0, 255], for an array that is not uint8",
    )
    add_argument(
        "--frames",
        choices=["all", "first"],
        help="the frames to read from a multi-frame image file",
    )
    add_argument(
        "--include", metavar="GLOB", help="read only the matching paths of a directory or zip"
    )


def _print_fid(args: argparse.Namespace) -> int:
    from repro.scoring.estimate import COLUMNS, MIN_SAMPLES, Estimate
    from repro.scoring.fid import compute_fid_between
    from repro.scoring.reference import ORIGIN_DESCRIPTIONS

    result = compute_fid_between(
        args.a,
        args.b,
        args.inception_weights,
        args.estimate,
        args.precision,
        _get_read_options(args),
        args.allow_different_sizes,
    )
    for path, origin in result["statistics_origins"].items():
        print(f"{path}: {ORIGIN_DESCRIPTIONS[origin]}", file=sys.stderr)
    if args.json:
        print(json.dumps(result))
        return 0
    print(f"FID {result['fid']:.3f}" + (f" from {result['n']:,} images" if result["n"] else ""))
    if args.estimate:
        estimate = Estimate(*(result[column] for column in COLUMNS))
        print(f"Estimated for {args.estimate:,} images: {estimate} (90% confidence interval)")
    elif result["n"] and result["n"] < PAPER_SAMPLES:
        message = f"FID is biased upward at small sample counts; the paper uses {PAPER_SAMPLES:,}."
        if result["n"] >= MIN_SAMPLES:
            message += " Use --estimate to predict the FID at that count."
        print(message, file=sys.stderr)
    if result["inception"] not in (None, INCEPTION_2015):
        print("The Inception weights are not those of the 2015 network.", file=sys.stderr)
    return 0


def _prepare_images(args: argparse.Namespace) -> int:
    from repro.data.prepare import prepare_images

    images = prepare_images(args.source, args.dataset, args.out, _get_read_options(args))
    print(f"Wrote {images.count:,} images of {images.shape[1]}×{images.shape[0]} to {args.out}")
    if args.dataset and images.official != args.dataset:
        print(
            f"The images are not verified as the official {args.dataset} training set.",
            file=sys.stderr,
        )
    return 0


def add_commands(add_command: AddCommand) -> None:
    add_argument = add_command(
        "sample", _sample_images, "generate images for one sampler and step count"
    )
    add_argument(
        "--model",
        required=True,
        metavar="SOURCE",
        help="hub name[@revision], diffusers directory, checkpoint path or URL, or module:function",
    )
    add_argument("--steps", type=int, metavar="S", help="default: the length of a --spacing list")
    add_argument("--eta", metavar="{NUMBER,hat}", help="0 is DDIM, 1 is DDPM, hat is σ̂")
    add_argument(
        "--spacing",
        metavar="{linear,quadratic,LIST}",
        help="the paper uses quadratic for CIFAR10, linear for CelebA; or timesteps: 0,250,500",
    )
    add_argument(
        "--sampler",
        metavar="NAME",
        help="DPM-Solver++, UniPC or module:function; it replaces --eta and --spacing",
    )
    add_argument("--n", required=True, type=create_integer_parser(1), help="the number of images")
    add_argument("--out", required=True, type=parse_path, metavar="{X.npz,DIR}")
    add_argument("--seed", default=0, type=create_integer_parser(0, MAX_SEED), metavar="K")
    add_argument(
        "--batch-size",
        type=create_integer_parser(1),
        metavar="B",
        help="default: chosen for the device",
    )
    add_argument("--precision", default="auto", choices=get_args(Precision))
    add_argument(
        "--backend",
        default="auto",
        choices=get_args(Implementation),
        help="the network implementation on CUDA",
    )

    add_argument = add_command("fid", _print_fid, "compute the FID between two sets of images")
    add_argument(
        "a",
        type=parse_path,
        metavar="A",
        help="images, features or statistics: a directory, zip, .npz, .npy or .pt",
    )
    add_argument("b", type=parse_path, metavar="B", help="the reference, in any of those forms")
    add_argument(
        "--inception-weights",
        type=parse_path,
        metavar="FILE",
        help="default: torch-fidelity's release",
    )
    add_argument(
        "--estimate",
        action="store_const",
        const=PAPER_SAMPLES,
        help="also estimate A's FID at 50,000 images, with a 90%% confidence interval",
    )
    add_argument(
        "--estimate-at",
        dest="estimate",
        type=create_integer_parser(2),
        metavar="N",
        help="like --estimate, at N images",
    )
    add_argument(
        "--precision",
        default="auto",
        choices=get_args(InceptionPrecision),
        help="the Inception network's precision on CUDA",
    )
    add_argument("--allow-different-sizes", action="store_true", help="compare images of two sizes")
    _add_read_options(add_argument)
    add_argument("--json", action="store_true", help="print the result as JSON")

    add_argument = add_command(
        "prepare", _prepare_images, "convert a data set or custom images to one .npz file"
    )
    add_argument(
        "source",
        type=parse_path,
        metavar="SOURCE",
        help="a directory, archive, .npz, .npy or .pt; or cifar10 or celeba, to download it",
    )
    add_argument(
        "--as",
        dest="dataset",
        type=normalize_dataset_name,
        choices=["cifar10", "celeba"],
        help="select that data set's training split, as the paper did",
    )
    add_argument("--out", required=True, type=parse_path, metavar="X.npz")
    _add_read_options(add_argument)

    add_argument = add_command("convert", _convert_model, "save a model as a diffusers directory")
    add_argument("source", metavar="SOURCE", help="any model source that `sample` accepts")
    add_argument(
        "--key", metavar="NAME", help="the dotted key of the state dict in a checkpoint file"
    )
    add_argument(
        "--config",
        type=parse_path,
        metavar="DIR",
        help="a diffusers directory with the checkpoint's network config and scheduler",
    )
    add_argument("--variant", metavar="NAME", help="the weight variant of a diffusers directory")
    add_argument("--out", required=True, type=parse_path, metavar="DIR")
