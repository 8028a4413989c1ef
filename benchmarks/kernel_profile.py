"""The GPU time of each kernel in the sampling, scoring and training stages."""

import argparse
import tempfile
from pathlib import Path

from timing import describe_machine
from torch.profiler import ProfilerActivity, profile

from repro.acceleration.device import get_default_device
from repro.benchmarking import stages
from repro.benchmarking.seeded import save_seeded_inception
from repro.core.architectures import PAPER_SHAPES, build_paper_unet_config


def create_stage(name: str, directory: Path) -> stages.Stage:
    if name == "inception":
        weights = save_seeded_inception(directory / "inception.pth")
        return stages.create_scoring_stage(weights, get_default_device())
    if name == "training":
        return stages.create_training_stage(
            "cifar10", build_paper_unet_config("cifar10"), get_default_device()
        )
    return stages.create_sampling_stage(name, build_paper_unet_config(name), get_default_device())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="+", choices=[*PAPER_SHAPES, "inception", "training"])
    print(describe_machine())
    for name in parser.parse_args().stages:
        with tempfile.TemporaryDirectory() as directory:
            stage = create_stage(name, Path(directory))
            reference = stage.workload.compute_reference()
            with profile(activities=[ProfilerActivity.CUDA]) as profiler:
                _, rate = stage.workload.measure(stage.backends[0], reference)
        times = {event.key: event.self_device_time_total for event in profiler.key_averages()}
        print(f"\n{stage.name}, {stage.backends[0]}: {rate:,.0f} {stage.unit} per second")
        for kernel in sorted(times, key=times.get, reverse=True)[:14]:
            print(f"{times[kernel] / sum(times.values()):6.1%}  {kernel[:130]}", flush=True)


if __name__ == "__main__":
    main()
