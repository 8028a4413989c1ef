"""The load stage: copies an existing model into the run, in the diffusers layout.

A model as code cannot be copied. Its identity is recorded, and each job builds and verifies it.
"""

from typing import TYPE_CHECKING

from repro.core.architectures import estimate_network_cost, get_image_shape
from repro.core.errors import SamplingError
from repro.core.redaction import strip_url
from repro.core.types import Record, Weights
from repro.models.sources import PUBLISHED_CHECKPOINTS, classify_source
from repro.models.spec import has_saved_weights
from repro.storage.files import read_optional_record, write_record
from repro.workflow.planning.custom_models import PROBE_RECORD
from repro.workflow.planning.inputs import check_unchanged, hash_local_model, require_same_size
from repro.workflow.planning.jobs import Job
from repro.workflow.planning.plan import Plan
from repro.workflow.stages.stage import Cost, Stage

if TYPE_CHECKING:
    from repro.models.custom_denoiser import CustomDenoiser

_DOWNLOAD_MODEL_SIZES = 5  # a downloaded checkpoint may include the EMA and the optimizer state


def import_model(plan: Plan, job: Job) -> None:
    inputs, path = plan.inputs[job.model_name], plan.work / job.output
    if not inputs.custom_model:
        _copy_model(plan, job)
        return
    probe = inputs.custom_model.probe
    record = {
        "id": inputs.model_key,
        "weights": Weights.OTHER,
        "weights_sha256": probe.get("state"),
    }
    write_record(path.with_name(PROBE_RECORD), probe)
    write_record(path, record | {"failure": probe["failure"]} if "failure" in probe else record)


def load_planned_custom_model(plan: Plan, model_name: str) -> "CustomDenoiser":
    """Raise SamplingError if the model fails, or if it is not the one that was planned."""
    planned = plan.inputs[model_name].custom_model
    assert planned is not None
    if planned.failure:
        raise SamplingError(planned.failure)
    from repro.models.custom_denoiser import load_custom_model
    from repro.models.probing import probe_model

    model = load_custom_model(planned.function, tuple(planned.probe["image_shape"]), plan.work)
    if not planned.is_same_model(probe_model(model)):
        raise SamplingError(
            f"the model of {model.name} changed after the run began; run again, "
            "and make sure that the function returns the same weights at every call"
        )
    return model


def _copy_model(plan: Plan, job: Job) -> None:
    from repro.models.store import open_model, save_model

    source = str(plan.get_dataset(job.model_name).weights_source)
    model, inputs = open_model(source), plan.inputs[job.model_name]
    if classify_source(source) in ("file", "directory"):
        planned_key = inputs.initial_model_key or inputs.model_key
        check_unchanged(source, planned_key, hash_local_model(source))
    shape = get_image_shape(model.spec.unet)
    require_same_size(inputs.shape or shape, shape, strip_url(source), job.dataset_name)
    is_unrecognized_file = (
        classify_source(source) == "file" and model.record["weights"] == Weights.OTHER
    )
    if job.dataset_name == "celeba" and is_unrecognized_file:  # the authors published no checksum
        path = PUBLISHED_CHECKPOINTS["celeba"].path
        print(f"If {source} is the authors' file, move it to {path} and use the preset's URL.")
    save_model(model, (plan.work / job.output).parent)


def is_model_valid(plan: Plan, job: Job, record: Record) -> bool:
    path = plan.work / job.output
    if plan.inputs[job.model_name].custom_model:
        return bool(read_optional_record(path.with_name(PROBE_RECORD)))
    return has_saved_weights(path.parent)


def estimate_model_bytes(plan: Plan, model_name: str) -> float:
    parameter_count, _ = estimate_network_cost(plan.inputs[model_name].unet)
    return 4 * parameter_count


def _estimate_cost(plan: Plan, job: Job) -> Cost:
    if plan.inputs[job.model_name].custom_model:
        return Cost()
    model_bytes = estimate_model_bytes(plan, job.model_name)
    is_url = str(plan.get_dataset(job.model_name).weights_source).startswith("http")
    cache_bytes = _DOWNLOAD_MODEL_SIZES * model_bytes if is_url else 0
    return Cost(work_bytes=model_bytes, cache_bytes=cache_bytes)


STAGE = Stage(import_model, is_model_valid, _estimate_cost, is_preflight=True)
