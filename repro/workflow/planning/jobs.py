"""One node of the job graph."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from repro.core.types import Cell, format_row_label, get_row_sort_key

MODEL_RULES = ("load", "train")


@dataclass(frozen=True)
class Job:
    """All paths are relative to the run's `work/` directory."""

    rule: str
    name: str  # the value of the `job` wildcard, which contains the cache key
    output_pattern: str
    inputs: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by name, as in the rule
    model_name: str = ""  # see `get_dataset_name`; a job that uses no model has its data set's name
    cells: tuple[Cell, ...] = ()
    seed: int = 0  # of the cells' samples
    rows: range = range(0)  # the indices of the cells' samples
    sample_source: str = ""  # the path of external samples
    is_target: bool = False  # a run is complete when the outputs of all targets exist

    @property
    def dataset_name(self) -> str:
        return get_dataset_name(self.model_name)

    @property
    def output(self) -> str:
        return self.output_pattern.format(job=self.name)

    @property
    def input_paths(self) -> list[str]:
        return [path for paths in self.inputs.values() for path in paths]

    @property
    def log(self) -> str:
        return f"logs/{self.rule}/{self.name}.log"

    @property
    def label(self) -> str:
        return f"{self.rule} {self.model_name}".rstrip()

    @property
    def description(self) -> str:
        return f"{self.rule} {self.details}".rstrip()

    @property
    def details(self) -> str:
        parts = [self.model_name]
        if self.cells:
            parts.append(describe_cells(self.cells))
        if self.sample_source:
            parts.append(Path(self.sample_source).name)
        elif self.rows:
            parts.append(f"seed {self.seed}, samples {self.rows.start}-{self.rows.stop - 1}")
        return "; ".join(parts)


def get_dataset_name(model_name: str) -> str:
    """A data set's `model` has the data set's name, and one of its `other_models` is NAME/LABEL."""
    return model_name.partition("/")[0]


def describe_cells(cells: Iterable[Cell]) -> str:
    """Return a summary such as `η = 0.0, σ̂; S = 10, 20`."""
    etas, step_counts = map(set, zip(*cells, strict=True))
    first_label, *other_labels = map(format_row_label, sorted(etas, key=get_row_sort_key))
    labels = [first_label, *(label.removeprefix("η = ") for label in other_labels)]
    return f"{', '.join(labels)}; S = {', '.join(map(str, sorted(step_counts)))}"
