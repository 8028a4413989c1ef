"""The paths under `work/` that depend only on the plan. No function reads a file."""

from pathlib import Path

from repro.storage.files import compute_fingerprint
from repro.workflow.planning.jobs import get_dataset_name
from repro.workflow.planning.keys import get_sampling_key
from repro.workflow.planning.plan import Plan

SCORES_DIRECTORY = "scores/cells"
FAILURES_DIRECTORY = "failures"  # emptied at each start, so that failed cells are retried
RADII_SUFFIX = ".radii.npz"  # of the file beside a reference that precision and recall use


def get_output_path(plan: Plan, rule: str, model_name: str = "") -> Path:
    return plan.work / plan.get_job(rule, model_name).output


def get_images_path(plan: Plan, dataset_name: str) -> Path:
    return get_output_path(plan, "data", dataset_name)


def get_model_path(plan: Plan, model_name: str) -> Path:
    """Return the path of the model's record, which is in its diffusers directory."""
    return get_output_path(plan, plan.get_model_rule(model_name), model_name)


def get_reference_path(plan: Plan, model_name: str) -> Path:
    return get_output_path(plan, "reference", get_dataset_name(model_name))


def get_precision_path(plan: Plan, model_name: str) -> Path:
    """Return the path of the record of the precision that `auto` selected."""
    sampling_key = get_sampling_key(plan, model_name, plan.config.seed, "auto")
    key = compute_fingerprint(get_model_path(plan, model_name).parent.name, sampling_key)
    return plan.work / "precisions" / f"{get_dataset_name(model_name)}-{key}.json"


def get_training_progress_path(plan: Plan, model_name: str) -> Path:
    return plan.work / "progress" / f"{get_model_path(plan, model_name).parent.name}.json"


def get_training_curve_path(plan: Plan, dataset_name: str) -> Path:
    """Return the path of the FID curve of a finished training, under the current settings."""
    training, spacing = plan.config.training, plan.config.datasets[dataset_name].spacing
    reference_keys = plan.inputs[dataset_name].reference_key, plan.extractor_name
    key = compute_fingerprint(training.fid_samples, training.fid_steps, spacing, reference_keys)
    return plan.work / "curves" / f"{get_model_path(plan, dataset_name).parent.name}-{key}.csv"
