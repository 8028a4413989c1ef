"""Table 2's error at S = 10 under several interpretations of the paper, on the same test images.

python benchmarks/table2_timesteps.py CIFAR10_FILES [--n 16]
"""

import argparse
from pathlib import Path

import numpy as np
import torch

import repro
from repro.data.sources import open_test_images
from repro.diffusion.scaling import convert_from_pixels

TIMESTEP_VARIANTS = {
    "linear: 0, 100, … 900": repro.timesteps(10, "linear"),
    "from 0 to 999": np.linspace(0, 999, 10).astype(int).tolist(),
    "99, 199, … 999": list(range(99, 1000, 100)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cifar10", type=Path)
    parser.add_argument("--n", type=int, default=16)
    args = parser.parse_args()
    model = repro.load_model("google/ddpm-cifar10-32", "float32")
    images = open_test_images(args.cifar10).read(range(args.n))
    x_0 = convert_from_pixels(torch.tensor(images))
    for name, tau in TIMESTEP_VARIANTS.items():
        reconstruction = repro.sample(model, repro.encode(model, x_0, tau), tau, 0)
        print(f"{name}: {((reconstruction - x_0) / 2).square().mean():.4f}")


if __name__ == "__main__":
    main()
