"""The data stage: converts a data set's images to one .npz file."""

import math
from pathlib import Path

from repro.data.npz import write_images
from repro.data.sources import DOWNLOADS, open_built_in, open_images
from repro.scoring.fid import fingerprint_set
from repro.storage.archives import is_corrupt
from repro.storage.files import write_atomically
from repro.workflow.planning.inputs import check_unchanged
from repro.workflow.planning.jobs import Job
from repro.workflow.planning.plan import Plan
from repro.workflow.stages.stage import Cost, Stage

_DOWNLOAD_BYTES = {"cifar10": 170e6, "celeba": 1.45e9}


def prepare_images(plan: Plan, job: Job) -> None:
    dataset_name = job.dataset_name
    source = plan.config.datasets[dataset_name].images
    images = open_images(Path(source), dataset_name) if source else open_built_in(dataset_name)
    with write_atomically(plan.work / job.output) as partial_path:
        write_images(partial_path, images, f"prepare {dataset_name}")
        if source:
            planned_key = plan.inputs[dataset_name].images_key
            check_unchanged(source, planned_key, fingerprint_set(images, Path(source)))


def discard_corrupt_archive(plan: Plan, job: Job, suffix: str = ".npz") -> None:
    path = (plan.work / job.output).with_suffix(suffix)
    if path.exists() and is_corrupt(path):
        path.unlink()


def _estimate_cost(plan: Plan, job: Job) -> Cost:
    inputs, download = plan.inputs[job.dataset_name], DOWNLOADS.get(job.dataset_name)
    has_local_images = plan.config.datasets[job.dataset_name].images
    needs_download = download and not has_local_images and not download.path.exists()
    return Cost(
        work_bytes=inputs.image_count * math.prod(inputs.sample_shape),
        cache_bytes=_DOWNLOAD_BYTES[job.dataset_name] if needs_download else 0,
    )


STAGE = Stage(
    prepare_images,
    estimate_cost=_estimate_cost,
    discard_corrupt=discard_corrupt_archive,
    is_preflight=True,
)
