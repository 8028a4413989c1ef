"""Opens a model from any source, and saves it in diffusers' format with its provenance record."""

import hashlib
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from diffusers import DDIMPipeline, DDIMScheduler, UNet2DModel
from diffusers.utils import logging as diffusers_logging

from repro.core.architectures import PAPER_CHANNELS, build_paper_unet_config
from repro.core.errors import InputError, ReproError, wrap_read_errors
from repro.core.types import MODEL_RECORD, Record, Weights
from repro.models import sources
from repro.models.checkpoints import Checkpoint, read_checkpoint
from repro.models.identity import (
    describe_tensors,
    identify_weights,
    list_known_weights,
    register_weights,
)
from repro.models.layer_names import count_levels
from repro.models.spec import (
    PAPER_SCHEDULER,
    ModelSpec,
    find_run_model_spec,
    get_unet_directory,
    get_weights_path,
    read_model_spec,
)
from repro.models.weight_files import WeightFiles, find_weight_files
from repro.storage.archives import open_zip
from repro.storage.files import (
    compute_fingerprint,
    copy_file,
    hash_file,
    read_record,
    remove_path,
    sync_file,
    write_atomically,
    write_record,
)

_CONFIG_REMEDY = (
    "pass the model's diffusers directory, or run `ddim-repro convert --config DIRECTORY` with "
    "one that has its unet/config.json and scheduler"
)


@dataclass(frozen=True)
class Model:
    unet: UNet2DModel
    spec: ModelSpec
    record: Record  # provenance; its `weights` entry labels the origin of the weights


def open_model(
    source: str,
    key: str | None = None,
    config_directory: Path | None = None,
    variant: str | None = None,
) -> Model:
    """`key` and `config_directory` apply to a checkpoint file, and `variant` to a directory."""
    is_file = sources.classify_source(source) in ("url", "file")
    has_file_options = key is not None or config_directory is not None
    if (is_file and variant) or (not is_file and has_file_options):
        raise InputError("--key and --config apply to a checkpoint file, --variant to a directory")
    if is_file:
        return _open_checkpoint(sources.locate_model(source), key, config_directory)
    spec = read_model_spec(sources.locate_model(source, weights=False), source)
    directory = sources.locate_model(source)
    files = find_weight_files(get_unet_directory(directory), variant)
    digest = _hash_weight_files(files)
    verbosity = diffusers_logging.get_verbosity()
    diffusers_logging.set_verbosity(diffusers_logging.CRITICAL)  # the checks below raise instead
    try:
        with wrap_read_errors(f"the weights of {source}"):
            _check_weight_sizes(spec, files)
            unet, loading_info = UNet2DModel.from_pretrained(
                get_unet_directory(directory),
                variant=files.variant,
                use_safetensors=files.is_safetensors,
                low_cpu_mem_usage=False,
                output_loading_info=True,
            )
    finally:
        diffusers_logging.set_verbosity(verbosity)
    if mismatched_keys := sorted([*loading_info["missing_keys"], *loading_info["unexpected_keys"]]):
        raise InputError(
            f"the weights of {source} do not match its config at tensor {mismatched_keys[0]}"
        )
    record = read_record(directory / MODEL_RECORD) if (directory / MODEL_RECORD).is_file() else {}
    if record.get("id") != _compute_model_id(digest, spec):  # no record, or the files were replaced
        record = {"weights": Weights.OTHER, "weights_sha256": digest}
        record |= describe_tensors(unet, spec)
    return Model(unet, spec, identify_weights(record, list_known_weights()))


def open_saved_model(directory: Path) -> Model:
    """Open a directory from `save_model`. Raise ReproError if it was modified since."""
    with suppress(InputError):
        if "id" in (model := open_model(str(directory))).record:
            return model
    raise ReproError(f"{get_weights_path(directory)} is corrupt; delete it and rerun")


def _hash_weight_files(files: WeightFiles) -> str:
    digests = [hash_file(path) for path in files.paths]
    return (
        digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()
    )


def _build_meta_unet(spec: ModelSpec) -> UNet2DModel:
    """Return a network without storage, to check a config before it allocates any memory."""
    with torch.device("meta"):
        return UNet2DModel.from_config(spec.unet)


def _check_weight_sizes(spec: ModelSpec, files: WeightFiles) -> None:
    parameter_count = _build_meta_unet(spec).num_parameters()
    if parameter_count > sum(path.stat().st_size for path in files.paths):
        raise ValueError(
            f"the file is too small for the {parameter_count:,} parameters of its config"
        )
    for path in files.paths:
        if path.suffix != ".safetensors" and zipfile.is_zipfile(path):
            open_zip(path).close()


def _resolve_checkpoint_spec(
    path: Path, checkpoint: Checkpoint, config_directory: Path | None
) -> ModelSpec:
    """Return the spec of `checkpoint`. Its tensors do not give the heads, padding or schedule."""
    if config_directory:
        return read_model_spec(config_directory, str(config_directory))
    if checkpoint.is_from_trainer and (spec := find_run_model_spec(path)):
        return spec
    if checkpoint.has_authors_names or checkpoint.is_from_trainer:
        for dataset_name, channels in PAPER_CHANNELS.items():
            if len(channels) == count_levels(checkpoint.state):
                return ModelSpec(build_paper_unet_config(dataset_name), PAPER_SCHEDULER)
    raise InputError(f"{path} has a U-Net's weights, but not its configuration; {_CONFIG_REMEDY}")


def _open_checkpoint(path: Path, key: str | None, config_directory: Path | None) -> Model:
    checkpoint = read_checkpoint(path, key)
    spec = _resolve_checkpoint_spec(path, checkpoint, config_directory)
    with wrap_read_errors(f"the weights of {path}"):
        expected_state = _build_meta_unet(spec).state_dict()
        expected = {name: list(tensor.shape) for name, tensor in expected_state.items()}
        actual = {name: list(tensor.shape) for name, tensor in checkpoint.state.items()}
        for name in expected | actual:
            if expected.get(name) != actual.get(name):
                raise InputError(
                    f"{path} does not match {config_directory or 'the assumed network'}: {name} is "
                    f"{actual.get(name, 'missing')}, expected {expected.get(name, 'none')}; "
                    f"{_CONFIG_REMEDY}"
                )
        unet = UNet2DModel.from_config(spec.unet)
        unet.load_state_dict(checkpoint.state)
    labels_by_md5 = {sources.CIFAR10_EMA_MD5: Weights.EMA, sources.CIFAR10_RAW_MD5: Weights.RAW}
    authors_label = labels_by_md5.get(hash_file(path, "md5"))
    record = describe_tensors(unet, spec)
    is_celeba_ema = checkpoint.is_ema and record["paper_network"] == "celeba"
    if is_celeba_ema and path == sources.PUBLISHED_CHECKPOINTS["celeba"].path:
        authors_label = Weights.EMA  # no checksum is published, so its URL identifies it
    if not record["paper_network"]:  # --config changed the network or its schedule
        authors_label = None
    label = authors_label or (Weights.UNAVERAGED if checkpoint.is_raw else Weights.OTHER)
    record = {"weights": label, "weights_sha256": hash_file(path)} | record
    if authors_label:
        register_weights(record)
    return Model(unet, spec, identify_weights(record, list_known_weights()))


def save_model(model: Model, directory: Path, extra_files: Sequence[Path] = ()) -> None:
    """Replace `directory` with a diffusers pipeline, its record, and copies of `extra_files`."""
    scheduler = DDIMScheduler(**model.spec.scheduler, clip_sample=False)
    model.unet.register_to_config(_name_or_path="")  # keep local paths out of the saved config
    with write_atomically(directory) as temporary_directory:
        DDIMPipeline(model.unet, scheduler).save_pretrained(temporary_directory)
        for file in filter(Path.is_file, temporary_directory.rglob("*")):
            sync_file(file)
        for file in extra_files:
            copy_file(file, temporary_directory / file.name)
        digest = hash_file(get_weights_path(temporary_directory))
        model_id = _compute_model_id(digest, read_model_spec(temporary_directory, str(directory)))
        record = {"weights_sha256": digest} | model.record | {"id": model_id}
        write_record(temporary_directory / MODEL_RECORD, record)
        remove_path(directory)


def _compute_model_id(weights_digest: str, spec: ModelSpec) -> str:
    return compute_fingerprint(weights_digest, spec.unet, spec.scheduler)
