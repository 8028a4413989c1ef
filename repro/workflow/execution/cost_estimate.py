"""Estimates a run's remaining jobs, network evaluations, disk space and CPU time."""

import math
import shutil
import timeit
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from repro.config.schema import TRAIN, Training
from repro.core.architectures import PAPER_SHAPES, estimate_network_cost
from repro.core.errors import InputError
from repro.core.types import Reference, format_count
from repro.storage.files import get_cache_directory
from repro.verification.verdict import OTHER_RESIZE_REASON
from repro.workflow.planning import state
from repro.workflow.planning.jobs import Job
from repro.workflow.planning.plan import Plan
from repro.workflow.stages.stage import get_stage

_INCEPTION_FLOP = 11.4e9  # per image
_LONG_RUN_FLOP = 1e14  # several minutes on a CPU


@dataclass
class RunCost:
    evaluations: int = 0
    training_steps: int = 0
    flop: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))  # by kind
    work_bytes: float = 0
    cache_bytes: float = 0


def estimate_unit_flop(plan: Plan, model_name: str) -> dict[str, float]:
    """Return the FLOP of a training step, a network evaluation and an image's features."""
    unet = plan.inputs[model_name].unet
    flop = estimate_network_cost(unet)[1] if unet else 0
    return {
        "train": 3 * flop * plan.config.training.batch_size,
        "sample": flop,
        "features": _INCEPTION_FLOP if plan.extractor.metric == "inception" else 0,
    }


def print_cost_estimate(plan: Plan, mirrored_directory: Path | None = None) -> None:
    """Print the remaining work, and raise if the disk is too small.

    In a dry run, `plan` belongs to a mirror of `mirrored_directory`, and the disk is not checked.
    """
    is_dry_run, output_directory = mirrored_directory is not None, mirrored_directory or plan.out
    is_training = any(dataset.model == TRAIN for dataset in plan.config.datasets.values())
    if not is_training and plan.config.training != Training():
        print(
            "The training.* settings have no effect, because no model is trained. To continue "
            "training a model, set datasets.NAME.model=train and datasets.NAME.init_from=SOURCE.",
            flush=True,
        )
    pending_jobs = state.list_pending_jobs(plan)
    if not pending_jobs:
        print("Nothing to do: every cell is measured.", flush=True)
        return
    _print_reference_notices(plan)
    _print_sample_count_notices(plan)
    _print_custom_code_notices(plan)
    if plan.gpus and not is_dry_run:
        from repro.acceleration.device import get_default_device

        get_default_device()  # raises if torch cannot use the GPUs
    cost = estimate_run_cost(plan)
    cell_count = len(plan.inputs) * len(plan.config.grid.list_cells())
    cell_count += len(plan.config.grid.get_external_samples())
    names = ", ".join(plan.inputs)
    seeds = f" at each of {plan.config.sampling.seeds} seeds" if len(plan.seeds) > 1 else ""
    gpus = f", on {len(plan.gpus)} GPUs" if len(plan.gpus) > 1 else ""
    print(
        f"{format_count(cell_count, 'cell')} of {plan.config.sampling.n:,} samples{seeds} "
        f"({names}) in {output_directory}{gpus}\n{format_remaining_work(len(pending_jobs), cost)}",
        flush=True,
    )
    if not is_dry_run:
        check_disk_space(plan, cost, InputError)
    flop = sum(cost.flop.values())
    if flop > _LONG_RUN_FLOP and not (plan.on_cluster or plan.gpus):
        rate = _measure_cpu_flop_rate()
        saved_flop = cost.flop["sample"] / 2 + cost.flop["train"] / 3  # by Winograd convolutions
        print(
            f"No GPU is in use. These {flop / 1e15:,.1f} PFLOP would take this CPU roughly "
            f"{format_duration((flop - saved_flop) / rate)}, less any cached reference. "
            "Ctrl-C stops the run; the same command resumes it.",
            flush=True,
        )


def _print_reference_notices(plan: Plan) -> None:
    """Warn before any sampling that a statistics file rules out a comparison with the paper."""
    reasons = {
        Reference.OTHER_RESIZE: OTHER_RESIZE_REASON,
        Reference.OTHER: "the reference is not recognized as the paper's training set",
    }
    for dataset_name in plan.config.datasets:
        inputs = plan.inputs[dataset_name]
        is_paper_metric = dataset_name in PAPER_SHAPES and plan.extractor.metric == "inception"
        if is_paper_metric and inputs.reference_identity in reasons:
            print(
                f"The {dataset_name} cells will be not comparable: "
                f"{reasons[Reference(inputs.reference_identity)]}. "
                f"Unset datasets.{dataset_name}.reference to compute the paper's statistics.",
                flush=True,
            )


def _print_sample_count_notices(plan: Plan) -> None:
    n = plan.config.sampling.n
    for path, samples in plan.external_samples.items():
        if (count := samples.image_count) != n:
            effect = f"its first {n:,} are scored" if count > n else f"its cell has n = {count:,}"
            print(f"{path} has {count:,} images, and sampling.n is {n:,}, so {effect}.", flush=True)


def _print_custom_code_notices(plan: Plan) -> None:
    """Report the failures that are already known, because their jobs may start hours later."""
    for model_name, inputs in plan.inputs.items():
        if inputs.custom_model and (failure := inputs.custom_model.failure):
            print(f"The cells of {model_name} will fail: {failure}", flush=True)
    for name, function in plan.samplers.items():
        if module_name := function.find_missing_module():
            print(
                f"The cells of {name} will fail: the module {module_name} is neither in the "
                "current directory nor on Python's path.",
                flush=True,
            )


def format_remaining_work(job_count: int, cost: RunCost) -> str:
    training = f" and {cost.training_steps:,} training steps" if cost.training_steps else ""
    return (
        f"To do: {format_count(job_count, 'job')}, "
        f"up to {cost.evaluations:,} network evaluations{training}, "
        f"about {_format_size(cost.work_bytes + cost.cache_bytes)} of disk space"
    )


def estimate_run_cost(plan: Plan, jobs: Iterable[Job] | None = None) -> RunCost:
    """Sum the costs of `jobs`, which default to the pending jobs."""
    total = RunCost()
    for job in state.list_pending_jobs(plan) if jobs is None else jobs:
        cost = get_stage(job.rule).estimate_cost(plan, job)
        total.training_steps += cost.training_steps
        total.evaluations += cost.evaluations
        total.work_bytes += cost.work_bytes
        total.cache_bytes += cost.cache_bytes
        if job.dataset_name:
            unit_flop = estimate_unit_flop(plan, job.model_name)
            total.flop["train"] += cost.training_steps * unit_flop["train"]
            total.flop["sample"] += cost.evaluations * unit_flop["sample"]
            total.flop["features"] += cost.extracted_images * unit_flop["features"]
    return total


def check_disk_space(plan: Plan, cost: RunCost, error_type: type[Exception]) -> None:
    sizes = {plan.work: cost.work_bytes, get_cache_directory(): cost.cache_bytes}
    ancestors = {path: next(p for p in (path, *path.parents) if p.exists()) for path in sizes}
    devices = {path: ancestor.stat().st_dev for path, ancestor in ancestors.items()}
    for path, ancestor in ancestors.items():
        required_bytes = sum(size for p, size in sizes.items() if devices[p] == devices[path])
        if required_bytes > (free_bytes := shutil.disk_usage(ancestor).free):
            raise error_type(
                f"the disk of {path} has {_format_size(free_bytes)} free, and this run needs "
                f"{_format_size(required_bytes)}; free disk space, or move --out or "
                "DDIM_REPRO_CACHE to another disk"
            )


def _measure_cpu_flop_rate() -> float:
    """Return the peak FLOP/s of a float32 matrix product. torch would take seconds to import."""
    matrix = np.ones((1024, 1024), np.float32)
    return 2 * len(matrix) ** 3 / min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=8))


def _format_size(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{math.ceil(size / 1e6)} MB"


def format_duration(seconds: float) -> str:
    for unit, unit_seconds in (("years", 31_557_600), ("days", 86_400), ("hours", 3600)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:,.1f} {unit}"
    return f"{seconds / 60:.0f} minutes" if seconds >= 120 else f"{seconds:.0f} seconds"
