"""Builds the job graph: the jobs of a run, their named inputs and their cache keys.

A job's output path contains a hash of everything that determines its content. An existing output
is therefore current regardless of its modification time.
"""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

from repro.config.schema import TRAIN
from repro.core.types import MODEL_RECORD, Cell
from repro.revisions import (
    append_revisions,
    get_revision,
    hash_package_source,
    list_later_revisions,
)
from repro.storage.downloads import Download
from repro.storage.files import compute_fingerprint
from repro.workflow.planning.batching import group_cells, split_samples
from repro.workflow.planning.jobs import Job, get_dataset_name
from repro.workflow.planning.keys import get_sampler_key, get_sampling_key
from repro.workflow.planning.plan import Plan
from repro.workflow.planning.redaction import redact_settings

# By rule, relative to `work/`. The rules in the Snakefile declare the same paths.
OUTPUT_PATTERNS = {
    "data": "images/{job}.npz",
    "download": "downloaded/{job}.json",
    "load": "loaded/{job}/" + MODEL_RECORD,
    "train": "trained/{job}/" + MODEL_RECORD,
    "inception": "inception/{job}.json",
    "reference": "references/{job}.json",
    "screen": "screened/{job}.json",
    "sample": "sampled/{job}.json",
    "features": "extracted/{job}.json",
    "fid": "scores/{job}.json",
    "external": "external/{job}.json",
    "table": "tables/{job}.json",
    "table2": "reconstructed/{job}.json",
    "report": "reports/{job}.json",
    "check": "checked/{job}.json",
}


def build_job_graph(plan: Plan) -> dict[str, Job]:
    """Return the jobs by output path, in topological order."""
    builder = _GraphBuilder(plan)
    for dataset_name in plan.config.datasets:
        builder.add_dataset_jobs(dataset_name)
    builder.add_result_jobs()
    return builder.jobs


class _GraphBuilder:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.config = plan, plan.config
        self.jobs: dict[str, Job] = {}
        self.verification_key = hash_package_source("verification")
        self.inception = []
        if plan.config.scoring.metric == "inception":
            self.inception.append(self.add_job("inception", plan.extractor_name))

    def add_job(
        self,
        rule: str,
        key: str,
        model_name: str = "",
        inputs: Mapping[str, Sequence[str]] | None = None,
        **fields: Any,
    ) -> str:
        """Return the job's output path. `fields` are further fields of `Job`."""
        name = f"{get_dataset_name(model_name)}-{key}" if model_name else key
        job = Job(rule, name, OUTPUT_PATTERNS[rule], inputs or {}, model_name, **fields)
        self.jobs[job.output] = job
        return job.output

    def add_dataset_jobs(self, dataset_name: str) -> None:
        images = []
        if self.config.needs_images(dataset_name):
            key = append_revisions(self.plan.inputs[dataset_name].images_key, "images")
            images.append(self.add_job("data", key, dataset_name))
        models = {
            name: self._add_model_jobs(name, images)
            for name in self.plan.get_model_names(dataset_name).values()
            if name not in self.plan.model_aliases
        }
        reference = self._add_reference_job(dataset_name, images)
        for model_name, model in models.items():
            screens = self._add_screen_jobs(model_name, model, reference)
            groups = group_cells(self.plan, model_name, self.config.sampling.n)
            for seed, cells in product(self.plan.seeds, groups):
                screening = [*dict.fromkeys(screens[cell] for cell in cells if screens)]
                self._add_cell_jobs(model_name, cells, seed, model, reference, screening)
        for path in self.plan.external_samples:
            self._add_external_job(dataset_name, path, reference)
        if self.config.table2.n and dataset_name == self.config.table2_dataset:
            self._add_table2_jobs(dataset_name, models[dataset_name], images)

    def add_result_jobs(self) -> None:
        plan, scores = self.plan, self._list_outputs("screen", "fid", "external")
        source_keys = self.verification_key, hash_package_source("workflow/stages")
        settings = redact_settings(self.config)
        sample_paths = self.config.grid.get_external_samples().values()
        model_labels = [list(dataset.other_models) for dataset in self.config.datasets.values()]
        # Several cells or models can share a job, so its output does not say which they are.
        shared_keys = plan.model_aliases, [plan.get_external_key(path) for path in sample_paths]
        key = compute_fingerprint(
            scores, settings, shared_keys, model_labels, plan.known_weights, *source_keys
        )
        # The table states whether a custom weights file contains the 2015 Inception network.
        inception = self.inception if plan.extractor.weights else []
        self.add_job("table", key, inputs={"scores": scores, "inception": inception})
        tables = self._list_outputs("table", "table2")
        key = compute_fingerprint(tables, hash_package_source("reporting"))
        report = self.add_job("report", key, inputs={"tables": tables}, is_target=True)
        self.add_job("check", key, inputs={"report": [report]})

    def _list_outputs(self, *rules: str) -> list[str]:
        return [output for output, job in self.jobs.items() if job.rule in rules]

    def _add_model_jobs(self, model_name: str, images: list[str]) -> str:
        dataset, inputs = self.plan.get_dataset(model_name), self.plan.inputs[model_name]
        if dataset.model != TRAIN:
            return self.add_job("load", append_revisions(inputs.model_key, "loader"), model_name)
        initial_model, components = [], ["training", "images"]
        if dataset.init_from:
            key = append_revisions(inputs.initial_model_key, "loader")
            initial_model.append(self.add_job("load", key, model_name))
            components.append("loader")
        key = append_revisions(inputs.model_key, *components)
        job_inputs = {"images": images, "initial_model": initial_model, "reference": []}
        if self.config.training.fid_every:  # the reference does not affect the weights or `key`
            job_inputs["reference"].append(self._add_reference_job(model_name, images))
        return self.add_job("train", key, model_name, job_inputs)

    def _add_reference_job(self, dataset_name: str, images: list[str]) -> str:
        key_parts = [self.plan.inputs[dataset_name].reference_key, self.plan.extractor_name]
        # The key of every score includes this key.
        key_parts += self.config.scoring.optional_metrics
        key = append_revisions(compute_fingerprint(*key_parts), "statistics", "images")
        has_reference_file = self.config.datasets[dataset_name].reference
        inputs = {"inception": self.inception, "images": [] if has_reference_file else images}
        return self.add_job("reference", key, dataset_name, inputs)

    def _add_screen_jobs(self, model_name: str, model: str, reference: str) -> dict[Cell, str]:
        """Return the output of each cell's screening job. It is empty if screening is off."""
        plan, rounds = self.plan, self.config.sampling.screening_rounds
        if not (rounds and self.inception):
            return {}
        sampling_keys = [
            get_sampling_key(plan, model_name, seed, plan.nominal_precision) for seed in plan.seeds
        ]
        tolerance = self.config.scoring.tolerance
        criterion = rounds, tolerance, get_revision("scores"), self.verification_key
        inputs = {"model": [model], "reference": [reference], "inception": self.inception}
        outputs: dict[Cell, str] = {}
        for cells in group_cells(plan, model_name, rounds[-1]):
            key = compute_fingerprint(model, sampling_keys, cells, reference, criterion)
            output = self.add_job("screen", key, model_name, inputs, cells=cells)
            outputs |= dict.fromkeys(cells, output)
        return outputs

    def _add_cell_jobs(
        self,
        model_name: str,
        cells: tuple[Cell, ...],
        seed: int,
        model: str,
        reference: str,
        screening: list[str],
    ) -> None:
        plan, n = self.plan, self.config.sampling.n
        sampling_key = get_sampling_key(plan, model_name, seed, plan.nominal_precision)
        sampler_keys = [get_sampler_key(plan, cell) for cell in cells if cell.sampler]
        samples_key = compute_fingerprint(model, sampling_key, n, cells, *sampler_keys)
        features_key = compute_fingerprint(samples_key, plan.extractor_name)
        common_inputs, features = {"model": [model], "screening": screening}, []
        for rows in split_samples(plan, model_name, cells):
            suffix = f"-{rows.start}-{rows.stop}" if len(rows) < n else ""
            fields = {"cells": cells, "seed": seed, "rows": rows}
            key = samples_key + suffix
            samples = self.add_job("sample", key, model_name, common_inputs, **fields)
            inputs = common_inputs | {"samples": [samples], "inception": self.inception}
            key = features_key + suffix
            features.append(self.add_job("features", key, model_name, inputs, **fields))
        key = append_revisions(compute_fingerprint(features_key, reference), "scores")
        inputs = common_inputs | {"features": features, "reference": [reference]}
        self.add_job("fid", key, model_name, inputs, cells=cells, seed=seed)

    def _add_external_job(self, dataset_name: str, path: str, reference: str) -> None:
        n = self.plan.count_external_samples(path)
        key = compute_fingerprint(self.plan.get_external_key(path), n, reference)
        inputs = {"reference": [reference], "inception": self.inception}
        fields = {"sample_source": path, "rows": range(n)}
        self.add_job("external", append_revisions(key, "scores"), dataset_name, inputs, **fields)

    def _add_table2_jobs(self, dataset_name: str, model: str, training_images: list[str]) -> None:
        plan, table2 = self.plan, self.config.table2
        images = training_images if plan.table2_source is None else []
        revisions = get_revision("sampler"), *list_later_revisions("encoder")
        settings = table2.n, table2.steps, revisions, self.verification_key, plan.known_weights
        images_key = append_revisions(plan.table2_key, "images")
        key = compute_fingerprint(model, images, images_key, settings)
        if isinstance(plan.table2_source, Download):
            images = [self.add_job("download", "test", dataset_name)]
        self.add_job("table2", key, dataset_name, {"model": [model], "images": images})
