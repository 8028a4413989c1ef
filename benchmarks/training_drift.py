"""The CIFAR10 network's first steps in float32 and in the default precision. Prints Markdown.

Both use the same batches and dropout masks. A second seed shows the random variation of the loss.
"""

import argparse
from pathlib import Path

import numpy as np
from timing import describe_machine

from repro.acceleration.device import get_default_device
from repro.acceleration.memory import retain_freed_memory
from repro.config.schema import Training
from repro.core.architectures import build_paper_unet_config
from repro.data.sources import open_images
from repro.models.spec import PAPER_SCHEDULER, ModelSpec
from repro.training.trainer import Trainer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="32×32 images in any form that `prepare` reads")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--batch-size", type=int, default=2)
    args = parser.parse_args()
    retain_freed_memory()
    images = open_images(args.images)
    spec = ModelSpec(build_paper_unet_config("cifar10"), PAPER_SCHEDULER)
    print(f"{describe_machine()}\n\n| precision | seed | mean loss, by thirds |\n|---|---|---|")
    for precision, seed in [("float32", 0), ("auto", 0), ("auto", 1)]:
        settings = Training(batch_size=args.batch_size, warmup_steps=50, precision=precision)
        trainer = Trainer(spec, settings, seed, get_default_device())
        for _ in range(args.steps):
            trainer.run_step(images)
        mean_losses = ", ".join(
            f"{part.mean():.4f}" for part in np.array_split(trainer.collect_losses(), 3)
        )
        print(f"| {trainer.precision} | {seed} | {mean_losses} |", flush=True)


if __name__ == "__main__":
    main()
