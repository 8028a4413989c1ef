"""The `grid` section: the rows and cells of the table.

A sampler row has a name and a label. The name identifies the sampler and its keyword arguments, and
is part of cache keys. The label appears only in the results, so changing it recomputes nothing.
"""
# ruff: noqa: RUF012 - pydantic copies mutable defaults

import json
import re
from collections import Counter
from itertools import product
from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    Field,
    JsonValue,
    SerializerFunctionWrapHandler,
    field_validator,
    model_serializer,
    model_validator,
)

from repro.config.fields import Label, NonEmptyString, OneOrMany, PositiveInteger, Section
from repro.core.redaction import is_secret_name
from repro.core.types import Cell, RowName, get_row_sort_key, parse_eta, parse_sampler
from repro.core.types import Eta as AnyEta
from repro.storage.files import compute_fingerprint

Eta = Annotated[AnyEta, BeforeValidator(parse_eta)]
Sampler = Annotated[str, BeforeValidator(parse_sampler)]


class SamplerRow(Section):
    """A plain string is a row with only a `sampler`."""

    sampler: Sampler
    label: Label | None = None
    kwargs: dict[str, JsonValue] = {}

    @model_validator(mode="before")
    @classmethod
    def _parse_string(cls, value: Any) -> Any:
        return value if isinstance(value, dict | SamplerRow) else {"sampler": value}

    @model_serializer(mode="wrap")
    def _serialize(self, serialize: SerializerFunctionWrapHandler) -> Any:
        return serialize(self) if self.label or self.kwargs else self.sampler

    @field_validator("kwargs")
    @classmethod
    def _check_kwargs(cls, kwargs: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if not all(map(str.isidentifier, kwargs)):
            raise ValueError(f"the keys {list(kwargs)} must be Python identifiers")
        if "://" in json.dumps(kwargs, allow_nan=False):
            raise ValueError(
                "a value must not be a URL, because its credentials would be stored; "
                "pass it in an environment variable"
            )
        for key, value in kwargs.items():
            if isinstance(value, str) and is_secret_name(key):
                raise ValueError(
                    f"{key} is a credential, which table.csv would publish; "
                    "pass it in an environment variable"
                )
        return kwargs

    @property
    def name(self) -> str:
        """A long value, or one that may be a path, is replaced by its fingerprint."""
        arguments = ", ".join(
            f"{key}={value!r}"
            if re.fullmatch(r"[\w.'+-]{1,24}", repr(value))
            else f"{key}=#{compute_fingerprint(value)}"
            for key, value in sorted(self.kwargs.items())
        )
        return f"{self.sampler} ({arguments})" if arguments else self.sampler


class GridCell(Section):
    eta: Eta | None = None
    sampler: Label | None = None  # with `samples`, it is only the name of the row
    label: Label | None = None
    kwargs: dict[str, JsonValue] = {}
    steps: PositiveInteger
    samples: NonEmptyString | None = None

    @model_validator(mode="after")
    def _check_row(self) -> Self:
        if (self.eta is None) != bool(self.sampler or (self.samples and self.label)):
            raise ValueError(
                "a cell must have steps, and either eta or sampler; "
                "with samples, a label can replace either"
            )
        if (self.label and self.eta is not None) or (self.kwargs and not self.sampler_row):
            raise ValueError("a cell with eta takes no label or kwargs, and samples take no kwargs")
        _ = self.sampler_row  # validates the sampler and its arguments
        return self

    @property
    def sampler_row(self) -> SamplerRow | None:
        if self.samples or not self.sampler:
            return None
        return SamplerRow(sampler=parse_sampler(self.sampler), label=self.label, kwargs=self.kwargs)

    @property
    def cell(self) -> Cell:
        if self.eta is not None:
            return Cell(self.eta, self.steps)
        row = self.sampler_row
        return Cell(row.name if row else str(self.label or self.sampler), self.steps)


class Grid(Section):
    eta: Annotated[list[Eta], Field(min_length=1), OneOrMany] = [0.0, 0.2, 0.5, 1.0, "hat"]
    """Lists the table's rows as values of η: 0 is DDIM, 1 is DDPM, and `hat` is σ̂."""
    steps: Annotated[list[PositiveInteger], Field(min_length=1), OneOrMany] = [
        10,
        20,
        50,
        100,
        1000,
    ]
    """Lists the table's columns as numbers of sampling steps, S."""
    samplers: Annotated[list[SamplerRow], OneOrMany] = []
    """Adds a row for each listed sampler: `DPM-Solver++`, `UniPC`, a custom `module:function`, or
    one of them as [`{sampler, label, kwargs}`](samplers.md#labels-and-keyword-arguments)."""
    cells: Annotated[list[GridCell], Field(min_length=1)] | None = None
    """Lists individual cells as `{eta, steps}` or `{sampler, steps}`. A cell with
    [`samples: PATH`](samplers.md#external-samples) scores existing images. If it is set, `grid.eta`
    and `grid.steps` are ignored."""

    @field_validator("eta", "steps", "samplers", "cells")
    @classmethod
    def _reject_duplicates(cls, entries: list | None) -> list | None:
        """Reject a duplicate entry, which is probably a typo for another value."""
        keys = (getattr(entry, "cell", getattr(entry, "name", entry)) for entry in entries or ())
        for key, count in Counter(keys).items():
            if count > 1:
                has_samples = any(getattr(entry, "samples", None) for entry in entries or ())
                remedy = "; give the cell with samples a label instead" if has_samples else ""
                raise ValueError(f"{key} is a duplicate{remedy}")
        return entries

    @property
    def max_cell_count(self) -> int:
        """The table's rows times its columns, including the positions that `cells` omits."""
        rows = {entry.cell.eta for entry in self.cells} if self.cells else set(self.eta)
        return len(rows | {row.name for row in self.samplers}) * len(self._step_counts)

    @property
    def has_sampled_cells(self) -> bool:
        return bool(self.samplers) or not self.cells or not all(c.samples for c in self.cells)

    @property
    def _step_counts(self) -> set[int]:
        return {cell.steps for cell in self.cells} if self.cells else set(self.steps)

    def list_cells(self) -> list[Cell]:
        """Return the distinct cells that the run samples, in ascending order of steps."""
        rows: list[RowName] = [*([] if self.cells else self.eta), *(r.name for r in self.samplers)]
        cells = {entry.cell for entry in self.cells or () if not entry.samples}
        step_counts = {cell.steps for cell in cells} or self._step_counts
        cells |= {Cell(*pair) for pair in product(rows, step_counts)}
        return sorted(cells, key=lambda cell: (cell.steps, get_row_sort_key(cell.eta)))

    def list_sampler_rows(self) -> list[SamplerRow]:
        """Return the row of every entry that names a sampler. A name can occur several times."""
        return [*self.samplers, *filter(None, (entry.sampler_row for entry in self.cells or ()))]

    def get_external_samples(self) -> dict[Cell, str]:
        """Return the path of each cell whose samples the run does not generate."""
        return {entry.cell: entry.samples for entry in self.cells or () if entry.samples}
