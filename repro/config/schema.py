"""Every setting of a run, with its type, limits and default."""
# ruff: noqa: RUF012 - pydantic copies mutable defaults

from difflib import get_close_matches
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from repro.config.fields import (
    CaseInsensitive,
    Integer,
    Label,
    NonEmptyString,
    Number,
    OneOrMany,
    PositiveInteger,
    Section,
)
from repro.config.grid import Grid
from repro.core.architectures import PAPER_CHANNELS
from repro.core.datasets import BUILT_IN_SIZES
from repro.core.limits import MAX_CELLS
from repro.core.types import (
    BASELINE,
    MAX_SEED,
    PAPER_SAMPLES,
    SCREENING_ROUNDS,
    Implementation,
    InceptionPrecision,
    Precision,
    Record,
    SpacingOrTimesteps,
    normalize_dataset_name,
    parse_spacing,
)

TRAIN = "train"
_WARMUP_STEPS, _FINE_TUNING_WARMUP_STEPS = 5000, 200
Seed = Annotated[Integer, Field(ge=0, le=MAX_SEED)]
DatasetName = Annotated[str, Field(pattern=r"^\w[\w.-]*$", max_length=64)]


class Network(Section):
    """The U-Net that `model: train` builds. The defaults are the paper's CIFAR10 network."""

    channels: list[PositiveInteger] = Field(default=list(PAPER_CHANNELS["cifar10"]), min_length=1)
    """Sets the channel count of each U-Net level. Each level after the first halves the
    resolution."""
    blocks: PositiveInteger = 2
    """Sets the number of residual blocks per level."""
    attention_at: list[PositiveInteger] = [16]
    """Lists the feature map heights that have attention. The middle block always has it."""
    groups: PositiveInteger = 32
    """Sets the number of groups in group normalization. It must divide every channel count."""

    @model_validator(mode="after")
    def _check_channels(self) -> Self:
        if any(channels % self.groups for channels in self.channels):
            raise ValueError(
                f"channels {self.channels} must be multiples of groups ({self.groups})"
            )
        if self.channels[0] < 4:
            raise ValueError(f"channels[0] is {self.channels[0]}, but must be at least 4")
        return self


class Dataset(Section):
    images: NonEmptyString | None = None
    """Names the directory, archive or `.npz` file of the training images. If it is null, `cifar10`
    and `celeba` are downloaded, and `digits` comes from scikit-learn."""
    reference: NonEmptyString | None = None
    """Names the images, or the `.npz` file of `mu` and `sigma`, that samples are scored against.
    If it is null, the training images are the reference."""
    model: NonEmptyString = TRAIN
    """Selects the model: `train` trains one, and a hub name with an optional `@revision`, a
    diffusers directory, a checkpoint's path or URL, or [`module:function`](models.md) loads one."""
    other_models: dict[Label, NonEmptyString] = {}
    """Maps labels to [further models](models.md#several-models-in-one-table), which share the
    reference, the grid and the noise of `model`."""
    init_from: NonEmptyString | None = None
    """Names the model that provides the initial weights, the network and the noise schedule for
    fine-tuning. It requires `model: train`."""
    spacing: Annotated[SpacingOrTimesteps, BeforeValidator(parse_spacing)] = "linear"
    """Sets the spacing of the sampling timesteps. The paper uses `quadratic` for CIFAR10 and
    `linear` for CelebA. It can also be a [list of timesteps](samplers.md#explicit-timesteps)."""
    network: Network = Network()

    @property
    def weights_source(self) -> str | None:
        """The model to load, for sampling or as the initial weights of training."""
        return self.init_from if self.model == TRAIN else self.model

    def select_model(self, label: str) -> Self:
        """Return these settings with one of `other_models` as `model`. "" keeps the baseline."""
        if not label:
            return self
        return self.model_copy(update={"model": self.other_models[label], "init_from": None})

    @model_validator(mode="after")
    def _check_init_from(self) -> Self:
        if self.init_from and self.model != TRAIN:
            raise ValueError(f"init_from requires model: train, but model is {self.model}")
        return self

    @field_validator("other_models")
    @classmethod
    def _check_other_models(cls, sources: dict[str, str]) -> dict[str, str]:
        labels = {BASELINE}
        for label, source in sources.items():
            if source == TRAIN:
                raise ValueError(f"{label} cannot be train; only `model` can be trained")
            if label.casefold() in labels:
                raise ValueError(f"the label {label} is a duplicate; `model` is the {BASELINE}")
            labels.add(label.casefold())
        return sources


class Sampling(Section):
    n: Integer = Field(default=PAPER_SAMPLES, ge=2, le=5_000_000)
    """Sets the number of samples per cell. A `pass` verdict requires 50,000."""
    seeds: Annotated[PositiveInteger, Field(le=100)] = 1
    """Sets how many seeds each cell is sampled with: `seed`, `seed` + 1, and so on. All use the
    same model."""
    screen: bool = False
    """Samples in screening rounds of increasing size, and stops a cell once it clearly fails."""
    batch_size: PositiveInteger | None = None
    """Sets the sampling batch size, which affects samples only by rounding. If it is null, it is
    chosen for the device."""
    workers: Annotated[PositiveInteger, Field(le=1000)] | None = None
    """Sets the number of parallel sampling jobs. If it is null, there is one per GPU, 8 on a
    cluster, and otherwise 1."""
    precision: Annotated[Precision, CaseInsensitive] = "auto"
    """Sets the network's precision for sampling. `auto` is float32 on a CPU, and on CUDA the
    fastest precision that agrees with float32."""
    backend: Annotated[Implementation, CaseInsensitive] = "auto"
    """Selects the network's CUDA implementation. `auto` is the fastest that agrees with
    float32."""

    @property
    def screening_rounds(self) -> list[int]:
        """The sample count of each round. Rounds larger than `n` / 2 are omitted."""
        return [count for count in SCREENING_ROUNDS if self.screen and 2 * count <= self.n]


class Scoring(Section):
    metric: Annotated[Literal["inception", "pixels"], CaseInsensitive] = "inception"
    """Selects the features of the Fréchet distance. `inception` gives FID. `pixels` needs no
    network, and supports up to 4,096 values per image."""
    inception_weights: NonEmptyString | None = None
    """Names a file of Inception weights. If it is null, torch-fidelity's release is downloaded."""
    precision: Annotated[InceptionPrecision, CaseInsensitive] = "auto"
    """Sets Inception's precision on CUDA. `auto` is the fastest that changes the FID of a test set
    of synthetic images by less than 0.02."""
    tolerance: Annotated[Number, Field(gt=0, lt=1)] | None = None
    """Sets the allowed deviation as a fraction of the paper's FID. If it is null, it is 0.05, or
    0.1 for a retrained model."""
    kid: bool = False
    """Adds KID to the table. The reference must then be images, not statistics."""
    inception_score: bool = False
    """Adds the Inception Score to the table. The Inception weights must include the classifier."""
    precision_recall: bool = False
    """Adds precision and recall to the table. The reference must then be images, not statistics."""

    @property
    def optional_metrics(self) -> list[str]:
        return [key for key in ("kid", "inception_score", "precision_recall") if getattr(self, key)]

    @property
    def pairwise_metrics(self) -> list[str]:
        """The enabled metrics that need the features of every reference image."""
        return [key for key in self.optional_metrics if key != "inception_score"]

    @model_validator(mode="after")
    def _check_optional_metrics(self) -> Self:
        if self.optional_metrics and self.metric != "inception":
            key = self.optional_metrics[0]
            raise ValueError(f"{key} requires metric: inception, but metric is {self.metric}")
        return self


class Table2(Section):
    n: Integer = Field(default=0, ge=0, le=5_000_000)
    """Sets the maximum number of images to reconstruct. 0 omits Table 2; the paper uses 10,000."""
    steps: Annotated[list[PositiveInteger], Field(min_length=1), OneOrMany] = [
        10,
        20,
        50,
        100,
        200,
        500,
        1000,
    ]
    """Lists the numbers of steps, S. Encoding and decoding each take S steps."""
    dataset: Annotated[NonEmptyString, AfterValidator(normalize_dataset_name)] | None = None
    """Names the data set whose model is used. If it is null, the run's first data set is used."""
    images: NonEmptyString | None = None
    """Names the images to reconstruct. If it is null, `cifar10` uses its test set, and any other
    data set uses its training images."""

    @field_validator("steps")
    @classmethod
    def _sort_steps(cls, steps: list[int]) -> list[int]:
        return sorted(set(steps))


class Training(Section):
    """The defaults are DDPM's recipe."""

    steps: PositiveInteger = 800_000
    """Sets the number of optimizer steps."""
    seed: Seed | None = None
    """Sets the random seed of training, so that a change of the top-level `seed` keeps the model.
    If it is null, it is the top-level `seed`."""
    batch_size: PositiveInteger = 128
    """Sets the number of images per optimizer step, summed over GPUs and accumulation steps."""
    learning_rate: Number = Field(default=2e-4, gt=0)
    """Sets the learning rate of the Adam optimizer."""
    warmup_steps: Annotated[Integer, Field(ge=0)] | None = None
    """Sets the number of steps over which the learning rate rises linearly. If it is null, it is
    5,000, or 200 with `init_from`."""
    gradient_clip: Number = Field(default=1.0, gt=0)
    """Clips each step's gradient to this norm."""
    dropout: Number = Field(default=0.1, ge=0, lt=1)
    """Sets the dropout probability in the residual blocks."""
    flips: bool = True
    """Flips each training image horizontally with probability 0.5."""
    stratified_timesteps: bool = False
    """Spreads each batch's timesteps evenly, which lowers the gradient noise of small batches."""
    ema_decay: Number = Field(default=0.9999, ge=0, lt=1)
    """Sets the decay of the weights' exponential moving average (EMA), which sampling uses."""
    precision: Annotated[Precision, CaseInsensitive] = "auto"
    """Sets the training precision. `auto` is mixed precision if the hardware supports it."""
    processes: PositiveInteger | None = None
    """Sets the number of data-parallel training processes. If it is null, there is one per GPU."""
    accumulation: PositiveInteger = 1
    """Sets the number of gradient accumulation steps per batch. Raise it if a batch does not fit
    in memory."""
    checkpoint_minutes: Number = Field(default=5, ge=0)
    """Sets the interval between checkpoints, in minutes."""
    preview_every: PositiveInteger = 10_000
    """Sets the number of optimizer steps between preview grids of samples."""
    fid_every: PositiveInteger | None = None
    """Sets the number of optimizer steps between FID estimates of the EMA. If it is null, there
    are none."""
    fid_samples: Integer = Field(default=2000, ge=2, le=PAPER_SAMPLES)
    """Sets the number of samples for each FID estimate during training."""
    fid_steps: PositiveInteger = 20
    """Sets the number of DDIM steps for those samples. A list in `spacing` overrides it."""

    @model_validator(mode="after")
    def _check_batch_size(self) -> Self:
        if self.accumulation * (self.processes or 1) > self.batch_size:
            raise ValueError("processes × accumulation must not exceed batch_size")
        return self

    def resolve_warmup(self, is_fine_tuning: bool) -> Self:
        if self.warmup_steps is not None:
            return self
        warmup_steps = _FINE_TUNING_WARMUP_STEPS if is_fine_tuning else _WARMUP_STEPS
        return self.model_copy(update={"warmup_steps": warmup_steps})

    def get_recipe(self, *excluded_keys: str) -> Record:
        """Return the settings that determine the weights, except the seed and `excluded_keys`."""
        execution_keys = {"processes", "accumulation", "checkpoint_minutes", "preview_every"}
        execution_keys |= {"fid_every", "fid_samples", "fid_steps"}
        # The result is part of the checkpoints' cache key, so a newer setting appears only if set.
        unused_keys = set() if self.stratified_timesteps else {"stratified_timesteps"}
        return self.model_dump(exclude=execution_keys | unused_keys | {"seed", *excluded_keys})


class Config(Section):
    out: NonEmptyString | None = None
    """Names the run's output directory. If it is null, it is `results/NAME`, where NAME is the
    last preset or config file."""
    seed: Seed = 0
    """Sets the random seed of sampling, and of training unless `training.seed` is set."""
    device: Annotated[Literal["auto", "cpu"], CaseInsensitive] = "auto"
    """Selects the device. `auto` uses every visible GPU, and `cpu` uses none."""
    only: Annotated[list[str], Field(min_length=1), OneOrMany] | None = None
    """Lists the data sets to run. If it is null, all entries of `datasets` run."""
    datasets: dict[DatasetName, Dataset] = Field(min_length=1)
    grid: Grid = Grid()
    sampling: Sampling = Sampling()
    scoring: Scoring = Scoring()
    table2: Table2 = Table2()
    training: Training = Training()

    @field_validator("only")
    @classmethod
    def _normalize_dataset_names(cls, names: list[str] | None) -> list[str] | None:
        return names and [normalize_dataset_name(name) for name in names]

    @model_validator(mode="after")
    def _check_datasets(self) -> Self:
        for name in self.only or ():
            if name not in self.datasets:
                raise ValueError(f"only: {name!r} is not among datasets {list(self.datasets)}")
        for name, dataset in self.datasets.items():
            if normalize_dataset_name(name) != name:
                raise ValueError(
                    f"datasets.{name}: write this name as {normalize_dataset_name(name)}"
                )
            # If `only` excludes a misspelled name, its settings would be silently ignored.
            matches = get_close_matches(name, BUILT_IN_SIZES, 1, 0.8)
            suggestions = [match for match in matches if match not in name]
            if suggestions and name not in self.get_selected_datasets():
                raise ValueError(
                    f"datasets.{name} is not in `only`; did you mean {suggestions[0]}?"
                )
            if self.needs_images(name) and not dataset.images and name not in BUILT_IN_SIZES:
                raise ValueError(
                    f"datasets.{name} needs `images`: only {list(BUILT_IN_SIZES)} are built in"
                )
        return self

    @model_validator(mode="after")
    def _check_cell_count(self) -> Self:
        model_count = sum(1 + len(d.other_models) for d in self.get_selected_datasets().values())
        cell_count = self.grid.max_cell_count * self.sampling.seeds * model_count
        if cell_count > MAX_CELLS:
            raise ValueError(
                f"{cell_count:,} cells, counting each seed, are over the limit of {MAX_CELLS:,}"
            )
        return self

    @model_validator(mode="after")
    def _check_table2_images(self) -> Self:
        name, selected = self.table2_dataset, self.get_selected_datasets()
        if self.table2.n and name not in selected:
            raise ValueError(f"table2.dataset: {name!r} is not among {list(selected)}")
        if self.table2.n and not (
            self.table2.images or name == "cifar10" or self.needs_images(name)
        ):
            raise ValueError(
                f"table2.images is required, because this run reads no images of {name}"
            )
        return self

    @model_validator(mode="after")
    def _check_external_samples(self) -> Self:
        if (
            len(names := list(self.get_selected_datasets())) > 1
            and self.grid.get_external_samples()
        ):
            raise ValueError(
                f"a cell with samples belongs to one data set; set `only` to one of {names}"
            )
        return self

    @property
    def needs_model(self) -> bool:
        """It is false if all samples are external, and the run then has one data set."""
        return self.grid.has_sampled_cells or bool(self.table2.n)

    def needs_images(self, dataset_name: str) -> bool:
        dataset = self.datasets[dataset_name]
        return (self.needs_model and dataset.model == TRAIN) or dataset.reference is None

    @property
    def table2_dataset(self) -> str:
        return self.table2.dataset or next(iter(self.get_selected_datasets()))

    @property
    def training_seed(self) -> int:
        return self.seed if self.training.seed is None else self.training.seed

    def get_training(self, dataset_name: str) -> Training:
        return self.training.resolve_warmup(bool(self.datasets[dataset_name].init_from))

    def get_selected_datasets(self) -> dict[str, Dataset]:
        return {
            name: dataset
            for name, dataset in self.datasets.items()
            if not self.only or name in self.only
        }
