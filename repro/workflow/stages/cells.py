"""Generates, extracts and scores one model's cells. Each step resumes from stored shards."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from filelock import FileLock

from repro.core.errors import InputError, SamplingError
from repro.core.progress import create_progress_bar
from repro.core.types import AS_GIVEN, Cell, Record
from repro.revisions import get_revision
from repro.sampling.samplers import load_sampler
from repro.storage.files import read_record, write_record
from repro.storage.shards import ShardStore
from repro.workflow.planning import paths, state, stores
from repro.workflow.planning.jobs import describe_cells, get_dataset_name
from repro.workflow.planning.plan import Plan
from repro.workflow.stages.extractor import load_extractor
from repro.workflow.stages.load import load_planned_custom_model
from repro.workflow.stages.scorer import Scorer

if TYPE_CHECKING:
    from repro.acceleration.selection import Backend
    from repro.diffusion.solvers import Sampler
    from repro.models.denoiser import Denoiser
    from repro.models.store import Model
    from repro.sampling.generate import AnyDenoiser


@dataclass(frozen=True)
class CellPipeline:
    """In each method, `n` is the sample count of a cell, and `rows` defaults to `range(n)`."""

    plan: Plan
    model_name: str
    exact_evaluations: int | None = None  # the evaluation count of float32 work outside any cell

    def filter_unscored(self, cells: Sequence[Cell], seed: int, n: int) -> list[Cell]:
        return [
            c for c in cells if not stores.find_score_path(self.plan, self.model_name, c, seed, n)
        ]

    def generate_samples(
        self, cells: Sequence[Cell], seed: int, n: int, rows: range | None = None
    ) -> None:
        plan, model_name = self.plan, self.model_name
        required_rows = self._find_required_rows(cells, seed, rows or range(n))
        missing_counts = {
            cell: count
            for cell, indices in required_rows.items()
            if (count := len(indices) - self._get_samples(cell, seed).count_stored(indices))
        }
        if not missing_counts:
            return
        from repro.sampling.generate import SampleGenerator
        from repro.sampling.grouping import SamplingRequest, sample_requests

        def record_failure(cell: Cell, error: SamplingError) -> None:
            print(f"{model_name}, {cell} fails: {error}", flush=True)
            path = stores.get_score_path(plan, model_name, cell, seed, n, is_failure=True)
            write_record(path, {**cell._asdict(), "n": n, "failure": str(error)})

        try:
            model = self.model
        except SamplingError as error:
            for cell in missing_counts:
                record_failure(cell, error)
            return
        spacing, requests = plan.get_dataset(model_name).spacing, []
        for cell in missing_counts:
            try:
                sampler = self._load_sampler(cell)
                generator = SampleGenerator(model, cell, spacing, seed, sampler=sampler)
                store = self._get_samples(cell, seed)
                requests.append(SamplingRequest(generator, store, required_rows[cell]))
            except SamplingError as error:
                record_failure(cell, error)
        total = sum(count * plan.get_nfe(model_name, c) for c, count in missing_counts.items())
        label = f"sample {model_name}; {describe_cells(missing_counts)}"
        with create_progress_bar(label, total, "eval") as bar:
            model.on_evaluations = bar.update
            sample_requests(requests, record_failure)

    def extract_features(
        self, cells: Sequence[Cell], seed: int, n: int, rows: range | None = None
    ) -> None:
        """Corrupt or missing samples are generated again first."""
        rows, cells = rows or range(n), self.filter_unscored(cells, seed, n)
        for cell in cells:
            self._get_features(cell, seed).discard_corrupt(rows)
        required_rows = self._find_required_rows(cells, seed, rows)
        if not (cells := [cell for cell in cells if required_rows[cell]]):
            return
        for cell in cells:
            self._get_samples(cell, seed).discard_corrupt(required_rows[cell])
        self.generate_samples(cells, seed, n, rows)
        load_extractor(self.plan)
        total = sum(len(rows) - self._get_features(c, seed).count_stored(rows) for c in cells)
        label = f"features {self.model_name}; {describe_cells(cells)}"
        with create_progress_bar(label, total) as bar:
            for cell in self.filter_unscored(cells, seed, n):  # sampling may have failed
                read_samples = self._get_samples(cell, seed).create_reader(required_rows[cell])
                self._summarize_sampling(cell, seed, n)
                store = self._get_features(cell, seed)
                self.plan.extractor.extract(read_samples, required_rows[cell], store, bar)

    def score_cell(self, cell: Cell, seed: int, n: int) -> Record:
        if not (path := stores.find_score_path(self.plan, self.model_name, cell, seed, n)):
            features = self._get_features(cell, seed)
            features.discard_corrupt(n)  # the next run extracts them again
            path = stores.get_score_path(self.plan, self.model_name, cell, seed, n)
            summary = self._summarize_sampling(cell, seed, n)
            score = self._scorer.score_features(features, n, summary)
            write_record(path, cell._asdict() | score)
        return read_record(path)

    def read_provenance(self) -> Record:
        return {
            "reference": self._scorer.reference_columns,
            "model": read_record(paths.get_model_path(self.plan, self.model_name)),
            "precision": stores.read_precision(self.plan, self.model_name),
            "revision": get_revision("scores"),
        }

    @cached_property
    def model(self) -> "AnyDenoiser":
        """Raise SamplingError if it is a model as code that cannot be loaded."""
        if self.plan.inputs[self.model_name].custom_model:
            denoiser: AnyDenoiser = load_planned_custom_model(self.plan, self.model_name)
        else:
            denoiser = self._load_saved_model()
        if not self.exact_evaluations or denoiser.precision == AS_GIVEN:
            denoiser.batch_size = self.plan.config.sampling.batch_size or denoiser.batch_size
        return denoiser

    def _load_saved_model(self) -> "Denoiser":
        from repro.acceleration.device import get_default_device
        from repro.acceleration.selection import EXACT_BACKEND
        from repro.models.denoiser import Denoiser
        from repro.models.store import open_saved_model

        plan, sampling, device = self.plan, self.plan.config.sampling, get_default_device()
        model = open_saved_model(paths.get_model_path(plan, self.model_name).parent)
        if self.exact_evaluations:
            return Denoiser(model, EXACT_BACKEND, device, self.exact_evaluations)
        # Compiled kernels are cached across jobs, so the evaluations of the entire run count.
        nfe = sum(plan.get_nfe(self.model_name, cell) for cell in plan.config.grid.list_cells())
        evaluations = nfe * sampling.n * sampling.seeds
        return Denoiser(model, self._choose_backend(model, evaluations), device, evaluations)

    @cached_property
    def _scorer(self) -> Scorer:
        return Scorer(self.plan, get_dataset_name(self.model_name))

    def _get_samples(self, cell: Cell, seed: int) -> ShardStore:
        return stores.get_sample_store(self.plan, self.model_name, cell, seed)

    def _get_features(self, cell: Cell, seed: int) -> ShardStore:
        return stores.get_feature_store(self.plan, self.model_name, cell, seed)

    def _find_required_rows(
        self, cells: Sequence[Cell], seed: int, rows: range
    ) -> dict[Cell, range]:
        return {
            cell: state.find_required_rows(self.plan, self.model_name, cell, seed, rows)
            for cell in cells
        }

    def _load_sampler(self, cell: Cell) -> "Sampler | None":
        if not cell.sampler:
            return None
        row, function = self.plan.get_sampler_row(cell), self.plan.get_custom_sampler(cell)
        return load_sampler(row.sampler, function, row.kwargs, self.plan.work)

    def _summarize_sampling(self, cell: Cell, seed: int, n: int) -> Record:
        """The summary is also stored with the features, because the samples may be deleted."""
        samples = self._get_samples(cell, seed)
        summary_path = self._get_features(cell, seed).directory / f"sampled-{n}.json"
        if samples.find_missing(n):
            with suppress(InputError):
                return read_record(summary_path)
        write_record(summary_path, summary := samples.summarize(n))
        return summary

    def _choose_backend(self, model: "Model", evaluations: int) -> "Backend":
        """`auto` selects a precision only for a model without samples, and stores the choice."""
        from repro.acceleration.device import get_default_device
        from repro.acceleration.selection import Backend
        from repro.models.backends import choose_backend

        plan, model_name, sampling = self.plan, self.model_name, self.plan.config.sampling
        path, is_automatic = (
            paths.get_precision_path(plan, model_name),
            sampling.precision == "auto",
        )
        with FileLock(path.with_suffix(".lock")):  # one job runs the trials for all
            is_unresolved = is_automatic and not stores.has_started_sampling(plan, model_name)
            precision = "auto" if is_unresolved else stores.read_precision(plan, model_name)
            requested = Backend(sampling.backend, precision)
            choice = stores.read_precision_choice(plan, model_name) if is_automatic else {}
            recorded = choice.get("backend")
            # A small run also runs the trials, because it may be extended later.
            backend = choose_backend(model, get_default_device(), requested, evaluations, recorded)
            if is_unresolved:
                choice = {"precision": backend.precision, "backend": backend.implementation}
                write_record(path, choice)
        return backend
