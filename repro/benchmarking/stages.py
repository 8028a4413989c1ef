"""The backends and the peer libraries that are measured for each stage of the workflow."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

import torch

from repro.acceleration.selection import EXACT_BACKEND, Backend, Workload
from repro.benchmarking import peers
from repro.benchmarking.seeded import create_seeded_model
from repro.benchmarking.training import TrainingWorkload
from repro.core.types import Record
from repro.diffusion.schedule import timesteps
from repro.models.backends import PRECISIONS, SamplingWorkload
from repro.models.denoiser import get_batch_size
from repro.scoring.backends import CANDIDATES, ScoringWorkload
from repro.training.trainer import resolve_training_precision
from repro.verification import paper

SCORING = "scoring"


@dataclass(frozen=True)
class Stage:
    name: str
    unit: str  # rates are in this unit per second
    error_unit: str
    workload: Workload
    backends: list[Backend]
    peers: dict[str, Callable[[], float]]

    @property
    def paths(self) -> list[Backend | str]:
        return [*self.backends, *self.peers]


def create_sampling_stage(dataset_name: str, unet_config: Record, device: torch.device) -> Stage:
    model = create_seeded_model(unet_config)
    image_count = get_batch_size(model, device)
    if device.type == "cuda":
        steps, implementations = 10, ("triton", "eager", "compiled")
        backends = [
            Backend(name, precision) for name in implementations for precision in PRECISIONS
        ]
        measure = partial(peers.measure_pipeline_rate, model, image_count, image_count, steps)
        measure_optimized = partial(measure, is_optimized=True)
        peer_functions = {
            "DDIMPipeline": measure,
            "DDIMPipeline, float16, compiled": measure_optimized,
        }
    else:
        steps, backends = 2, [EXACT_BACKEND]
        measure = partial(
            peers.measure_pipeline_rate, model, image_count, min(image_count, 16), steps
        )
        peer_functions = {"DDIMPipeline": measure}
    workload = SamplingWorkload(model, image_count, steps)
    name = f"sampling {dataset_name}"
    return Stage(name, "evaluations", "pixel levels", workload, backends, dict(peer_functions))


def create_scoring_stage(weights: Path, device: torch.device) -> Stage:
    if device.type == "cuda":
        workload, backends = ScoringWorkload(weights), list(chain.from_iterable(CANDIDATES))
    else:
        workload, backends = ScoringWorkload(weights, image_count=16), [EXACT_BACKEND]
    peer = partial(peers.measure_fidelity_rate, weights, workload.image_count)
    return Stage(SCORING, "images", "FID", workload, backends, {"torch-fidelity": peer})


def create_training_stage(dataset_name: str, unet_config: Record, device: torch.device) -> Stage:
    model, is_cuda = create_seeded_model(unet_config), device.type == "cuda"
    batch_size, steps = (128, 30) if is_cuda else (8, 2)
    measure = partial(peers.measure_loop_rate, model, batch_size, steps)
    peer_functions: dict[str, Callable[[], float]] = {"diffusers loop": measure}
    if is_cuda:
        peer_functions["diffusers loop, mixed precision"] = partial(
            measure, is_mixed_precision=True
        )
    precision = resolve_training_precision("auto", unet_config, device)
    backends = [
        Backend(name, precision) for name in (["compiled", "eager"] if is_cuda else ["eager"])
    ]
    workload = TrainingWorkload(model, batch_size, steps)
    unit = f"steps of {batch_size} images"
    return Stage(
        f"training {dataset_name}",
        unit,
        "times the dropout noise",
        workload,
        backends,
        peer_functions,
    )


def project_table1_hours(rates: dict[str, float]) -> float | None:
    """Return the hours to sample and score all 50 cells, from the rates by stage name."""
    try:
        seconds_per_sample = sum(
            len(set(timesteps(cell.steps, paper.SPACING[name]))) / rates[f"sampling {name}"]
            + 1 / rates[SCORING]
            for name, cell in paper.FID
        )
    except KeyError:
        return None
    return paper.SAMPLES * seconds_per_sample / 3600
