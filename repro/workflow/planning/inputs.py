"""Validates a data set's inputs before any job starts, and computes their cache keys."""

import math
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from repro.config.schema import TRAIN, Config, Dataset
from repro.core.architectures import (
    PAPER_SHAPES,
    build_paper_unet_config,
    build_unet_config,
    find_size_error,
    get_image_shape,
)
from repro.core.datasets import BUILT_IN_SIZES
from repro.core.errors import InputError, ReproError
from repro.core.limits import MAX_FEATURES
from repro.core.redaction import strip_url
from repro.core.types import MODEL_RECORD, Cell, Record
from repro.data.images import Images
from repro.diffusion.schedule import timesteps
from repro.models import sources
from repro.models.spec import (
    PAPER_SCHEDULER,
    ModelSpec,
    find_run_model_spec,
    list_weight_files,
    read_model_spec,
)
from repro.revisions import append_revisions
from repro.sampling.samplers import count_evaluations
from repro.scoring.features import FeatureExtractor
from repro.scoring.fid import fingerprint_set, open_image_set, require_feature_count
from repro.scoring.reference import identify_reference
from repro.scoring.statistics import Statistics
from repro.storage.files import compute_fingerprint, fingerprint_files
from repro.workflow.planning.custom_models import CustomModel, inspect_custom_model
from repro.workflow.planning.external_samples import ExternalSamples
from repro.workflow.planning.migrations import get_hub_model_key


class Inputs(BaseModel):
    """Each key is a hash of the content of its input. The field names are stored."""

    images_key: str
    reference_key: str
    model_key: str = ""  # the fields of the model have their defaults if the run needs none
    initial_model_key: str = ""  # of `init_from`
    image_count: int  # 0 if the images are not needed
    shape: tuple[int, ...] | None
    unet: Record = {}  # for a checkpoint file or a function, an assumption for the cost estimate
    T: int = 0
    calls: dict[int, int] = {}  # the NFE of the η rows for each S
    reference_identity: str = ""  # of a statistics file
    custom_model: CustomModel | None = None

    @property
    def sample_shape(self) -> tuple[int, ...]:
        return get_image_shape(self.unet) if self.unet else self.shape or ()


def inspect_inputs(
    dataset_name: str,
    config: Config,
    extractor: FeatureExtractor,
    work: Path,
    external_samples: dict[str, ExternalSamples],
) -> dict[str, Inputs]:
    """Return the inputs of each of the data set's models, by model name."""
    dataset, needs_images = config.datasets[dataset_name], config.needs_images(dataset_name)
    images_key, image_count, shape = "", 0, None
    if needs_images and dataset.images:
        images = open_image_set(Path(dataset.images), dataset_name)
        if not isinstance(images, Images):
            raise InputError(f"{dataset.images} contains statistics; set it as `reference` instead")
        images_key = fingerprint_set(images, Path(dataset.images))
        image_count, shape = images.count, images.shape
    elif needs_images:
        images_key, (image_count, shape) = "built-in", BUILT_IN_SIZES[dataset_name]

    reference_key, reference = images_key, None
    if dataset.reference:
        reference = open_image_set(Path(dataset.reference), dataset_name)
        reference_key = fingerprint_set(reference, Path(dataset.reference))
        if isinstance(reference, Images):
            require_same_size(
                shape or reference.shape, reference.shape, dataset.reference, dataset_name
            )
            shape = shape or reference.shape
    shape = shape or PAPER_SHAPES.get(dataset_name)

    def require_comparable(sample_shape: tuple[int, ...]) -> None:
        if extractor.metric == "pixels":
            _require_comparable_pixels(
                dataset_name, sample_shape, getattr(reference, "shape", shape)
            )
        if isinstance(reference, Statistics):
            dimensions = extractor.get_feature_count(sample_shape)
            require_feature_count(reference, dimensions, Path(str(dataset.reference)))

    if isinstance(reference, Statistics) and (keys := config.scoring.pairwise_metrics):
        raise InputError(
            f"scoring.{keys[0]} needs images, and {dataset.reference} contains statistics"
        )
    for path, samples in external_samples.items():
        shape = shape or samples.shape
        require_same_size(shape, samples.shape, path, dataset_name)
        require_comparable(samples.shape)
    inputs = Inputs(
        images_key=images_key,
        reference_key=reference_key,
        image_count=image_count,
        shape=shape,
        reference_identity=identify_reference(dataset_name, reference)
        if isinstance(reference, Statistics)
        else "",
    )
    if not config.needs_model:
        return {dataset_name: inputs}
    models = {}
    for label in ("", *dataset.other_models):
        model_inputs = _add_model(inputs, dataset_name, label, config, work)
        models[f"{dataset_name}/{label}" if label else dataset_name] = model_inputs
        if not (model_inputs.custom_model and model_inputs.custom_model.failure):
            require_comparable(model_inputs.sample_shape)
            # If only statistics are given, the first model determines the image size.
            if dataset.other_models and not inputs.shape:
                inputs = inputs.model_copy(update={"shape": model_inputs.sample_shape})
    return models


def _add_model(inputs: Inputs, dataset_name: str, label: str, config: Config, work: Path) -> Inputs:
    """Return `inputs` with the fields of the model that `label` selects."""
    dataset, shape = config.datasets[dataset_name].select_model(label), inputs.shape
    source, custom_model = dataset.weights_source, None
    if not source:
        assert shape is not None
        source_key, spec = "", _build_training_spec(dataset_name, dataset, shape)
    elif sources.classify_source(source) == "function" and not dataset.init_from:
        function_shape = shape or BUILT_IN_SIZES.get(dataset_name, (0, None))[1]
        uses_cpu = config.device == "cpu"
        source_key, spec, custom_model = inspect_custom_model(
            source, function_shape, work, uses_cpu
        )
    else:
        source_key, spec = _inspect_model(dataset_name, source, shape, work / "loaded")
    model_key, model_shape = source_key, get_image_shape(spec.unet)
    require_same_size(shape or model_shape, model_shape, strip_url(source or TRAIN), dataset_name)
    if dataset.model == TRAIN:
        recipe = config.get_training(dataset_name).get_recipe()
        model_key = compute_fingerprint(
            inputs.images_key, source_key or spec.unet, recipe, config.training_seed
        )
        if shape and shape[2] != model_shape[2]:
            raise InputError(
                f"datasets.{dataset_name}.init_from has {model_shape[2]} channels, "
                f"but the training images have {shape[2]}"
            )

    alpha_bar = spec.alpha_bar
    if custom_model and custom_model.failure:  # its schedule is unknown, and its cells will fail
        nfe_by_steps = {cell.steps: cell.steps for cell in config.grid.list_cells()}
    else:
        nfe_by_steps = _count_grid_evaluations(config, dataset, alpha_bar)
        fid_steps = config.training.fid_steps if config.training.fid_every else 0
        if dataset.model == TRAIN and fid_steps > len(alpha_bar):
            raise InputError(f"training.fid_steps is {fid_steps}, more than T = {len(alpha_bar)}")
        if config.table2.n and dataset_name == config.table2_dataset and not label:
            timesteps(max(config.table2.steps), "linear", len(alpha_bar))
    return inputs.model_copy(
        update={
            "model_key": model_key,
            "initial_model_key": source_key if dataset.init_from else "",
            "unet": spec.unet,
            "T": len(alpha_bar),
            "calls": nfe_by_steps,
            "custom_model": custom_model,
        }
    )


def _count_grid_evaluations(
    config: Config, dataset: Dataset, alpha_bar: np.ndarray
) -> dict[int, int]:
    """Validate every cell, and return the NFE of the η rows for each S."""
    cells = config.grid.list_cells()
    if isinstance(dataset.spacing, list):  # the figures use it even if no cell does
        cells.append(Cell(0.0, len(dataset.spacing)))
    nfe_by_cell = {cell: count_evaluations(cell, dataset.spacing, alpha_bar) for cell in cells}
    return {cell.steps: nfe for cell, nfe in nfe_by_cell.items() if not cell.sampler}


def create_extractor(config: Config) -> FeatureExtractor:
    weights = config.scoring.inception_weights
    return FeatureExtractor(
        config.scoring.metric, Path(weights) if weights else None, config.scoring.precision
    )


def get_extractor_name(extractor: FeatureExtractor) -> str:
    return append_revisions(extractor.name, extractor.metric)


def check_unchanged(source: object, planned_key: str, current_key: str) -> None:
    """Call it after reading `source` and before storing the result under `planned_key`."""
    if current_key != planned_key:
        raise ReproError(f"{source} changed after the run began; run again")


def hash_local_model(source: str) -> str:
    """Return the key of a checkpoint file or a diffusers directory."""
    if not (path := Path(source)).is_dir():
        return fingerprint_files([path])
    spec = read_model_spec(path, source)
    weights = fingerprint_files(list_weight_files(path))
    return compute_fingerprint(weights, spec.unet, spec.scheduler)


def require_same_size(
    expected: tuple[int, ...], actual: tuple[int, ...], source: str, dataset_name: str
) -> None:
    if expected[:2] != actual[:2]:
        raise InputError(
            f"{source} is for {actual[1]}×{actual[0]} images, but {dataset_name} is "
            f"{expected[1]}×{expected[0]}; use a source with the data set's image size"
        )


def _require_comparable_pixels(
    dataset_name: str, samples: tuple[int, ...], reference: tuple[int, ...] | None
) -> None:
    if math.prod(samples) > MAX_FEATURES:
        raise InputError(
            f"scoring.metric: pixels takes up to {MAX_FEATURES} values per image, "
            f"and {dataset_name} has {math.prod(samples)}"
        )
    if reference not in (None, samples):
        raise InputError(
            f"scoring.metric: pixels cannot compare {dataset_name}'s grayscale and RGB images; "
            "image files are read as RGB, so pass grayscale images as an .npz"
        )


def _build_training_spec(dataset_name: str, dataset: Dataset, shape: tuple[int, ...]) -> ModelSpec:
    downsampling_count = len(dataset.network.channels) - 1
    if shape[0] % 2**downsampling_count or shape[1] % 2**downsampling_count:
        raise InputError(
            f"datasets.{dataset_name}.network halves its images {downsampling_count} times, which "
            f"{shape[1]}×{shape[0]} does not allow; give it fewer `channels`, or resize them"
        )
    unet = build_unet_config(shape, **dataset.network.model_dump())
    if size_error := find_size_error(unet):
        raise InputError(f"datasets.{dataset_name}.network is too large: {size_error}")
    return ModelSpec(unet, PAPER_SCHEDULER)


def _inspect_model(
    dataset_name: str, source: str, shape: tuple[int, ...] | None, models_directory: Path
) -> tuple[str, ModelSpec]:
    kind = sources.classify_source(source)
    if kind == "function":
        raise InputError(f"{source} is a function, but init_from needs saved weights")
    if kind == "directory":
        return hash_local_model(source), read_model_spec(Path(source), source)
    if kind == "hub":
        key = get_hub_model_key(source, models_directory, dataset_name)
    else:
        key = hash_local_model(source) if kind == "file" else compute_fingerprint(source)
    copy_directory = models_directory / f"{dataset_name}-{key}"
    if (copy_directory / MODEL_RECORD).exists():  # a stored copy needs no network access
        return key, read_model_spec(copy_directory, source)
    if kind == "hub":
        return key, read_model_spec(sources.locate_model(source, weights=False), source)
    if kind == "file" and (run_spec := find_run_model_spec(Path(source))):
        return key, run_spec
    assumed_dataset = "celeba" if shape == PAPER_SHAPES["celeba"] else "cifar10"
    return key, ModelSpec(build_paper_unet_config(assumed_dataset), PAPER_SCHEDULER)
