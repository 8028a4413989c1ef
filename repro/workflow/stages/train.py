"""The train stage: trains from random or existing weights, and records their provenance."""

import math
from typing import TYPE_CHECKING

from repro.config.schema import Training
from repro.core.architectures import PAPER_SHAPES, build_paper_unet_config
from repro.core.types import Record, Reference, Weights
from repro.data.npz import open_npz
from repro.models.spec import PAPER_SCHEDULER, TRAINING_SPEC_DIRECTORY, ModelSpec, write_model_spec
from repro.revisions import append_revisions
from repro.storage.files import compute_fingerprint, copy_file
from repro.workflow.planning import paths, state
from repro.workflow.planning.jobs import Job
from repro.workflow.planning.plan import Plan
from repro.workflow.stages.load import estimate_model_bytes, is_model_valid
from repro.workflow.stages.restart import delete_if_restarted, request_restart
from repro.workflow.stages.stage import Cost, Stage

if TYPE_CHECKING:
    from repro.training.evaluation import PeriodicEvaluation

# The model, and three checkpoints of the weights, the EMA and the two moments of Adam.
_STORED_MODEL_SIZES = 1 + 3 * 4


def train_model(plan: Plan, job: Job) -> None:
    from repro.models.identity import describe_tensors, get_initial_weights_label
    from repro.models.store import open_saved_model, save_model
    from repro.training.evaluation import CURVE_NAME
    from repro.training.run import TrainingRun, run_training

    dataset_name, seed = job.dataset_name, plan.config.training_seed
    settings, images = (
        plan.config.get_training(dataset_name),
        open_npz(paths.get_images_path(plan, dataset_name)),
    )
    is_official = images.official == dataset_name
    images_digest, initial_directory = images.digest(), None
    if plan.config.datasets[dataset_name].init_from:
        initial_directory = (plan.work / job.inputs["initial_model"][0]).parent
        initial_model = open_saved_model(initial_directory)
        spec = initial_model.spec
        initial_record = initial_model.record | describe_tensors(initial_model.unet, spec)
        del initial_model
        network_key: object = initial_record["tensors_sha256"], vars(spec)
        provenance: Record = {
            "weights": Weights.FINE_TUNED,
            "initial_weights": get_initial_weights_label(initial_record),
            "initial_tensors_sha256": initial_record["tensors_sha256"],
            "training_images": Reference.TRAINING_SET if is_official else Reference.OTHER,
        }
    else:
        spec = ModelSpec(plan.inputs[dataset_name].unet, PAPER_SCHEDULER)
        network_key = spec.unet
        follows_paper = (
            dataset_name in PAPER_SHAPES
            and is_official
            and spec.unet == build_paper_unet_config(dataset_name)
            and settings.get_recipe("precision")
            == Training().resolve_warmup(False).get_recipe("precision")
        )
        provenance = {"weights": Weights.RETRAINED if follows_paper else Weights.OTHER}

    # The key omits the step count, so more steps extend a training. It has the digest of the
    # pixels, so the same images in another archive do not restart it.
    key = compute_fingerprint(images_digest, network_key, settings.get_recipe("steps"), seed)
    directory = plan.work / "training" / append_revisions(f"{dataset_name}-{key}", "training")
    delete_if_restarted(plan, job, directory)
    write_model_spec(spec, directory / TRAINING_SPEC_DIRECTORY)
    print(f"Checkpoints, loss curve and sample grids: {directory}", flush=True)
    model = run_training(
        TrainingRun(
            paths.get_images_path(plan, dataset_name),
            spec,
            settings,
            seed,
            directory,
            f"train {dataset_name}",
            paths.get_training_progress_path(plan, dataset_name),
            initial_directory,
            _create_evaluation(plan, dataset_name),
        )
    )
    if settings.fid_every:
        copy_file(directory / CURVE_NAME, paths.get_training_curve_path(plan, dataset_name))
    model.record.update(provenance, images_sha256=images_digest, seed=seed)
    model.record.update(describe_tensors(model.unet, spec))
    loss_files = [directory / "loss.csv", directory / "loss.png"]
    save_model(model, (plan.work / job.output).parent, loss_files)


def _get_fid_steps(plan: Plan, dataset_name: str) -> int:
    spacing = plan.config.datasets[dataset_name].spacing
    return plan.config.training.fid_steps if isinstance(spacing, str) else len(spacing)


def _create_evaluation(plan: Plan, dataset_name: str) -> "PeriodicEvaluation | None":
    from repro.training.evaluation import PeriodicEvaluation

    training = plan.config.training
    if not training.fid_every:
        return None
    return PeriodicEvaluation(
        training.fid_every,
        plan.extractor,
        paths.get_reference_path(plan, dataset_name).with_suffix(".npz"),
        training.fid_samples,
        _get_fid_steps(plan, dataset_name),
        plan.config.datasets[dataset_name].spacing,
    )


def _estimate_cost(plan: Plan, job: Job) -> Cost:
    saved_step = state.read_training_progress(plan, job.dataset_name).get("step", 0)
    training = plan.config.training
    step_count = training.steps - saved_step
    fid_count = math.ceil(step_count / training.fid_every) if training.fid_every else 0
    return Cost(
        training_steps=step_count,
        evaluations=fid_count * training.fid_samples * _get_fid_steps(plan, job.dataset_name),
        extracted_images=fid_count * training.fid_samples,
        work_bytes=_STORED_MODEL_SIZES * estimate_model_bytes(plan, job.dataset_name),
    )


def _discard_results(plan: Plan, job: Job) -> None:
    request_restart(plan, job)
    paths.get_training_progress_path(plan, job.dataset_name).unlink(missing_ok=True)


STAGE = Stage(
    train_model,
    is_model_valid,
    _estimate_cost,
    discard_results=_discard_results,
    uses_gpu=True,
    waits_for_preflight=True,
)
