"""Reads the specification of a diffusers model from its JSON files, without importing torch."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from repro.core.architectures import find_size_error
from repro.core.errors import InputError, wrap_read_errors
from repro.core.limits import MAX_TIMESTEPS, read_limited_bytes
from repro.core.types import Record
from repro.diffusion.schedule import PAPER_T, compute_alpha_bar
from repro.models.schedules import compute_betas
from repro.models.weight_files import find_weight_files
from repro.storage.files import write_text

PREDICTION_TYPES = ("epsilon", "v_prediction", "sample")
_UNET_SUBDIRECTORIES = ("unet_ema", "unet")
TRAINING_SPEC_DIRECTORY = "network"  # beside the checkpoints of a run
WEIGHT_FILES = ("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin")
# The only scheduler keys that are read. `clip_sample` and `thresholding` would change the sampler.
PAPER_SCHEDULER: Record = {
    "num_train_timesteps": PAPER_T,
    "beta_schedule": "linear",
    "beta_start": 1e-4,
    "beta_end": 0.02,
    "trained_betas": None,
    "prediction_type": "epsilon",
}


@dataclass(frozen=True)
class ModelSpec:
    unet: Record
    scheduler: Record

    @property
    def alpha_bar(self) -> np.ndarray:
        if (betas := self.scheduler["trained_betas"]) is not None:
            return np.cumprod(1 - np.array(betas, float))
        keys = ("beta_schedule", "num_train_timesteps", "beta_start", "beta_end")
        return compute_alpha_bar(*(self.scheduler[key] for key in keys))


def get_unet_directory(directory: Path) -> Path:
    """Return the network's directory: the EMA of a training checkpoint, `unet/`, or `directory`."""
    subdirectories = (directory / name for name in _UNET_SUBDIRECTORIES)
    return next((path for path in subdirectories if (path / "config.json").is_file()), directory)


def has_saved_weights(directory: Path) -> bool:
    return (get_unet_directory(directory) / WEIGHT_FILES[0]).exists()


def list_weight_files(directory: Path) -> list[Path]:
    """Return every file that the weights of the model in `directory` are read from."""
    return find_weight_files(get_unet_directory(directory)).paths


def get_weights_path(directory: Path) -> Path:
    """Return the weight file of an unsharded model, such as one from `save_model`."""
    return list_weight_files(directory)[0]


def needs_new_model_key(directory: Path) -> bool:
    """Return whether releases up to 0.5.1 loaded raw weights or a wrong prediction type."""
    scheduler = _read_scheduler_config(directory) or {}
    return (
        get_unet_directory(directory).name == "unet_ema"
        or scheduler.get("predict_epsilon") is False
    )


def find_run_model_spec(checkpoint_path: Path) -> ModelSpec | None:
    """For a checkpoint in a run's `work/training/NAME-KEY/`, return the spec of NAME's network.

    Earlier releases saved no spec beside the checkpoints. It is then that of the trained network,
    or before training ends, the one from `init_from`. Returns None if there is none of these.
    """
    training_directory = checkpoint_path.absolute().parent
    if training_directory.parent.name != "training":
        return None
    if ((path := training_directory / TRAINING_SPEC_DIRECTORY) / "config.json").is_file():
        return read_model_spec(path, str(path))
    dataset_name = training_directory.name.rpartition("-")[0]
    for stage in ("trained", "loaded"):
        specs = [
            read_model_spec(path, str(path))
            for path in sorted(training_directory.parent.parent.glob(f"{stage}/[!.]*"))
            if path.name.rpartition("-")[0] == dataset_name and (path / "unet").is_dir()
        ]
        if any(other != specs[0] for other in specs):
            raise InputError(
                f"the run of {checkpoint_path} has different networks in work/{stage}; "
                "select one with `ddim-repro convert --config`"
            )
        if specs:
            return specs[0]
    return None


def write_model_spec(spec: ModelSpec, directory: Path) -> None:
    write_text(directory / "scheduler_config.json", json.dumps(spec.scheduler))
    write_text(directory / "config.json", json.dumps({"_class_name": "UNet2DModel", **spec.unet}))


def read_model_spec(directory: Path, name: str) -> ModelSpec:
    """Read a model's configs. Raise InputError, which quotes `name`, if it is unsupported."""
    unet = _read_first_json(get_unet_directory(directory) / "config.json")
    if unet is None:
        raise InputError(f"{name} is not a diffusers model: it has no unet/config.json")
    scheduler = _read_scheduler_config(directory)
    with wrap_read_errors(f"the config of {name}"):
        if reason := _find_network_error(
            unet, _read_first_json(directory / "model_index.json") or {}
        ):
            raise InputError(f"{name} cannot be sampled: {reason}")
        if scheduler is None:
            raise InputError(
                f"{name} has no scheduler_config.json, so its noise schedule is unknown; "
                "pass the pipeline's directory, or save the scheduler into this directory"
            )
        spec = ModelSpec(
            {key: value for key, value in unet.items() if not key.startswith("_")},
            _normalize_scheduler(scheduler),
        )
        if reason := _find_scheduler_error(scheduler, spec):
            raise InputError(f"{name} cannot be sampled: {reason}")
    return spec


def find_scheduler_spec(directory: Path) -> ModelSpec | None:
    """Return the scheduler of a pipeline or of its network's directory, with no network config."""
    is_subdirectory = directory.name in _UNET_SUBDIRECTORIES
    if (
        config := _read_scheduler_config(directory.parent if is_subdirectory else directory)
    ) is None:
        return None
    spec = ModelSpec({}, _normalize_scheduler(config))
    if reason := _find_scheduler_error(config, spec):
        raise InputError(reason)
    return spec


def _read_scheduler_config(directory: Path) -> Record | None:
    paths = [directory / "scheduler" / "scheduler_config.json", directory / "scheduler_config.json"]
    # diffusers' training script saves the pipeline in the parent of its checkpoints.
    if re.fullmatch(r"checkpoint-\d+", directory.absolute().name):
        paths.append(directory.absolute().parent / "scheduler" / "scheduler_config.json")
    return _read_first_json(*paths)


def _normalize_scheduler(config: Record) -> Record:
    scheduler: Record = {key: config.get(key, default) for key, default in PAPER_SCHEDULER.items()}
    if config.get("predict_epsilon") is False:  # early diffusers' name for predicting x₀
        if config.get("prediction_type") == "epsilon":
            raise ValueError(
                "predict_epsilon: false contradicts prediction_type: epsilon; "
                "delete the wrong one from scheduler_config.json"
            )
        scheduler["prediction_type"] = config.get("prediction_type", "sample")
    if max(scheduler["num_train_timesteps"], len(scheduler["trained_betas"] or ())) > MAX_TIMESTEPS:
        raise ValueError(f"it has over {MAX_TIMESTEPS:,} timesteps")
    if scheduler["trained_betas"] is None:
        scheduler["trained_betas"] = compute_betas(scheduler)
    return scheduler


def _read_first_json(*paths: Path) -> Record | None:
    for path in paths:
        if path.is_file():
            with wrap_read_errors(path):
                return dict(json.loads(read_limited_bytes(path)))
    return None


def _find_network_error(unet: Record, pipeline: Record) -> str | None:
    class_name = unet.get("_class_name", "of an unknown class")
    in_channels, out_channels = unet.get("in_channels", 3), unet.get("out_channels", 3)
    if "Condition" in class_name or unet.get("num_class_embeds") or unet.get("class_embed_type"):
        return "it is a conditional model"
    if "vae" in pipeline or "vqvae" in pipeline:
        return "it is a latent model"
    if class_name != "UNet2DModel":
        return f"its network is {class_name}, not a UNet2DModel"
    if out_channels == 2 * in_channels:
        return "it has a learned variance"
    if in_channels > out_channels:
        return "it is a conditional model, with more input than output channels"
    if in_channels != out_channels or in_channels not in (1, 3):
        return f"it has {out_channels} channels, so it is a latent model or not an image model"
    if unet.get("time_embedding_type") == "fourier":
        return "it is a score model that takes noise levels, not timesteps"
    size, level_count = unet.get("sample_size"), len(unet.get("block_out_channels", range(4)))
    sides = size if isinstance(size, list) else [size, size]
    multiple = 2 ** (level_count - 1)
    if len(sides) != 2 or not all(type(s) is int and s > 0 and s % multiple == 0 for s in sides):
        return f"its sample_size, {size!r}, is not one or two multiples of {multiple}"
    return find_size_error(unet)


def _find_scheduler_error(scheduler: Record, spec: ModelSpec) -> str | None:
    if str(scheduler.get("variance_type")).startswith("learned"):
        return "it has a learned variance"
    if "beta_schedule" not in scheduler and not scheduler.get("trained_betas"):
        return f"its scheduler, {scheduler.get('_class_name')}, has no beta_schedule"
    if scheduler.get("rescale_betas_zero_snr"):
        return "its noise schedule is rescaled to zero terminal SNR"
    if (prediction_type := spec.scheduler["prediction_type"]) not in PREDICTION_TYPES:
        return f"its prediction type {prediction_type!r} is not one of {PREDICTION_TYPES}"
    alpha_bar = np.append(1, spec.alpha_bar)
    if not (len(alpha_bar) > 1 and np.all(np.diff(alpha_bar) < 0) and alpha_bar[-1] > 0):
        return "its betas are not all between 0 and 1"
    return None
