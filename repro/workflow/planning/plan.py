"""The plan: the validated settings of a run, the cache keys of its inputs, and its jobs."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

from pydantic import BaseModel, Field, InstanceOf

from repro.config.grid import SamplerRow
from repro.config.schema import TRAIN, Config, Dataset
from repro.core.types import BASELINE, Cell, RowName
from repro.data import cifar10
from repro.models.custom_code import CustomFunction
from repro.revisions import append_revisions
from repro.scoring.features import FeatureExtractor
from repro.storage.downloads import Download
from repro.workflow.planning.external_samples import ExternalSamples
from repro.workflow.planning.inputs import Inputs, create_extractor
from repro.workflow.planning.jobs import Job


class Plan(BaseModel):
    """The field names are stored in `work/plans/`."""

    config: Config  # with absolute paths
    inputs: dict[str, Inputs]  # by model name, as `get_dataset_name` defines it
    # The name of each model that is identical to an earlier one, mapped to the name of that one.
    model_aliases: dict[str, str] = {}
    external_samples: dict[str, ExternalSamples] = {}  # by path
    extractor_name: str
    samplers: dict[str, CustomFunction] = {}  # by `module:function`
    sampler_file_keys: dict[RowName, str] = {}  # of the files that a row's `kwargs` name
    table2_key: str = ""  # of the images to reconstruct
    known_weights: dict[str, str] = {}  # labels by tensor hash, from the user's cache
    on_cluster: bool = False
    gpus: list[str] = []  # empty on a cluster, whose scheduler allocates them
    workers: int = 1
    # By output path, in topological order. They are derived from the other fields, and not stored.
    jobs: dict[str, InstanceOf[Job]] = Field(default={}, exclude=True)

    @property
    def out(self) -> Path:
        return Path(str(self.config.out))

    @property
    def work(self) -> Path:
        return self.out / "work"

    @property
    def seeds(self) -> range:
        return range(self.config.seed, self.config.seed + self.config.sampling.seeds)

    @property
    def nominal_precision(self) -> str:
        """The precision in job names, which are computed before any device is known."""
        return self.config.sampling.precision.replace("auto", "float32")

    @cached_property
    def extractor(self) -> FeatureExtractor:
        config = self.config
        sample_count = len(config.grid.list_cells()) * config.sampling.n * config.sampling.seeds
        image_count = sample_count * len(self.inputs)
        image_count += sum(self.inputs[name].image_count for name in config.datasets)
        image_count += sum(map(self.count_external_samples, self.external_samples))
        return replace(create_extractor(config), image_count=image_count)

    @property
    def table2_source(self) -> Path | Download | None:
        """The images to reconstruct. None selects the data set's training images."""
        dataset_name, path = self.config.table2_dataset, self.config.table2.images
        if path or dataset_name != "cifar10":
            return Path(path) if path else None
        path = self.config.datasets[dataset_name].images
        return Path(path) if path and cifar10.contains_cifar10(Path(path)) else cifar10.DOWNLOAD

    def get_nfe(self, model_name: str, cell: Cell) -> int:
        """Return the cell's NFE. For a solver or a custom sampler, this is the requested NFE."""
        return cell.steps if cell.sampler else self.inputs[model_name].calls[cell.steps]

    def get_dataset(self, model_name: str) -> Dataset:
        """Return the settings of the model's data set, with that model as their `model`."""
        dataset_name, _, label = model_name.partition("/")
        return self.config.datasets[dataset_name].select_model(label)

    def get_model_rule(self, model_name: str) -> str:
        return "train" if self.get_dataset(model_name).model == TRAIN else "load"

    def get_model_names(self, dataset_name: str) -> dict[str, str]:
        """Return the name of each of the data set's models by its label, the baseline first."""
        labels = self.config.datasets[dataset_name].other_models
        names = {BASELINE: dataset_name} | {label: f"{dataset_name}/{label}" for label in labels}
        return names if self.config.needs_model else {}

    def get_sampler_row(self, cell: Cell) -> SamplerRow:
        return self._sampler_rows[cell.eta]

    def get_custom_sampler(self, cell: Cell) -> CustomFunction | None:
        return self.samplers.get(self.get_sampler_row(cell).sampler) if cell.sampler else None

    def count_external_samples(self, path: str) -> int:
        """Return how many of the images are scored. Like any cell, it has at most `sampling.n`."""
        return min(self.external_samples[path].image_count, self.config.sampling.n)

    def get_external_key(self, path: str) -> str:
        return append_revisions(self.external_samples[path].key, "images")

    def list_jobs(self, *rules: str) -> list[Job]:
        return [job for job in self.jobs.values() if job.rule in rules]

    def get_job(self, rule: str, model_name: str = "") -> Job:
        """Return the job of a rule that has one job per model, per data set or in total."""
        return self._jobs_by_rule[rule, model_name]

    @cached_property
    def _jobs_by_rule(self) -> dict[tuple[str, str], Job]:
        return {(job.rule, job.model_name): job for job in self.jobs.values()}

    @cached_property
    def _sampler_rows(self) -> dict[RowName, SamplerRow]:
        return {row.name: row for row in self.config.grid.list_sampler_rows()}
