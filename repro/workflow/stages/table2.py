"""The table2 stage: stores per-image reconstruction errors, so that it can resume and extend."""

import math
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import numpy as np

from repro.core.errors import SamplingError
from repro.core.progress import create_progress_bar
from repro.core.types import Record
from repro.data import cifar10
from repro.data.cifar10_mirror import fetch_cifar10
from repro.data.images import Images, split_range
from repro.data.npz import open_npz
from repro.data.sources import open_test_images
from repro.models.identity import identify_weights
from repro.revisions import get_revision, list_later_revisions
from repro.scoring.fid import fingerprint_set
from repro.storage.files import compute_fingerprint, read_record, write_record, write_table
from repro.storage.shards import ShardStore
from repro.verification.reconstruction import TEST_SET, Reconstruction
from repro.workflow.planning import paths
from repro.workflow.planning.directory import TABLE2_NAME
from repro.workflow.planning.inputs import check_unchanged, require_same_size
from repro.workflow.planning.jobs import Job
from repro.workflow.planning.plan import Plan
from repro.workflow.planning.stores import read_model_id
from repro.workflow.stages.cells import CellPipeline
from repro.workflow.stages.manifests import delete_rule_records, matches_model
from repro.workflow.stages.publishing import publish_outputs
from repro.workflow.stages.restart import delete_if_restarted, request_restart
from repro.workflow.stages.stage import Cost, Stage
from repro.workflow.stages.weights_columns import get_weights_columns


def measure_reconstruction(plan: Plan, job: Job) -> None:
    delete_rule_records(plan, "report")
    delete_rule_records(plan, "table2")
    try:
        record: Record = {"rows": _write_table2(plan, job)}
    except SamplingError as error:  # from a model as code
        record = {"rows": [], "failure": str(error)}
    model_id = read_model_id(plan, job.dataset_name)
    write_record(plan.work / job.output, record | {"model": {"id": model_id}})


def _write_table2(plan: Plan, job: Job) -> list[Record]:
    dataset_name, (images, kind) = job.dataset_name, open_table2_images(plan)
    n = min(plan.config.table2.n, images.count)
    model = identify_weights(
        read_record(paths.get_model_path(plan, dataset_name)), plan.known_weights
    )
    revisions = get_revision("sampler"), *list_later_revisions("encoder")
    key = compute_fingerprint(read_model_id(plan, dataset_name), images.digest(), *revisions)
    directory = plan.work / "reconstructions" / f"{dataset_name}-{key}"
    delete_if_restarted(plan, job, directory)
    stores = {
        steps: ShardStore(directory / f"S{steps}", "errors") for steps in plan.config.table2.steps
    }
    for store in stores.values():
        store.discard_corrupt(n)
    if evaluation_count := sum(
        2 * steps * (n - store.count_stored(n)) for steps, store in stores.items()
    ):
        _store_errors(
            CellPipeline(plan, dataset_name, exact_evaluations=evaluation_count),
            images,
            n,
            stores,
            evaluation_count,
        )
    if isinstance(source := plan.table2_source, Path):
        check_unchanged(source, plan.table2_key, fingerprint_set(images, source))
    rows = []
    for steps, store in stores.items():
        errors = store.create_reader(n)(range(n)).astype(float)
        standard_error = errors.std() / math.sqrt(max(1, n - 1))
        provenance = model["weights"], model.get("initial_weights"), model.get("training_images")
        result = Reconstruction(
            dataset_name, steps, n, errors.mean(), standard_error, kind, *provenance
        )
        verdict, reason = result.judge()
        rows.append(
            asdict(result)
            | {"paper_error": result.paper_error, "verdict": verdict, "reason": reason}
            | get_weights_columns(model)
            | store.summarize(n)
        )
    with publish_outputs(plan, [TABLE2_NAME]):
        write_table(plan.out / TABLE2_NAME, rows)
    return rows


def open_table2_images(plan: Plan) -> tuple[Images, str]:
    dataset_name, source = plan.config.table2_dataset, plan.table2_source
    if source is None:
        return open_npz(paths.get_images_path(plan, dataset_name)), "training images"
    images = (
        open_test_images(source, dataset_name)
        if isinstance(source, Path)
        else fetch_cifar10("test")
    )
    return images, TEST_SET if images.official == cifar10.TEST_SET else "other"


def _store_errors(
    pipeline: CellPipeline,
    images: Images,
    n: int,
    stores: dict[int, ShardStore],
    evaluation_count: int,
) -> None:
    from repro.acceleration.device import describe_device
    from repro.sampling.reconstruct import compute_squared_errors

    model = pipeline.model
    require_same_size(model.image_shape, images.shape, "table2.images", pipeline.model_name)
    with create_progress_bar(f"reconstruct {pipeline.model_name}", evaluation_count, "eval") as bar:
        model.on_evaluations = bar.update
        for steps, store in stores.items():

            def compute_errors(rows: range, steps: int = steps) -> Iterator[np.ndarray]:
                for batch_rows in split_range(rows.start, rows.stop, model.batch_size):
                    yield compute_squared_errors(
                        model, match_channels(images.read(batch_rows), model.image_shape), steps
                    )

            store.extend(n, compute_errors, lambda: describe_device(model.device))


def match_channels(images: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Convert to the channel count of `shape`. Image files are always read as RGB."""
    return np.broadcast_to(images[..., : shape[2]], (len(images), *shape))


def _is_valid(plan: Plan, job: Job, record: Record) -> bool:
    return (plan.out / TABLE2_NAME).exists() and matches_model(plan, job, record)


def _estimate_cost(plan: Plan, job: Job) -> Cost:
    return Cost(evaluations=2 * sum(plan.config.table2.steps) * plan.config.table2.n)


STAGE = Stage(
    measure_reconstruction,
    _is_valid,
    _estimate_cost,
    discard_results=request_restart,
    uses_gpu=True,
    waits_for_preflight=True,
)
