"""Scores stored features against a data set's reference."""

from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

import numpy as np

from repro.core.types import Record
from repro.scoring import statistics
from repro.storage.files import read_record
from repro.storage.shards import ShardStore
from repro.workflow.planning import paths
from repro.workflow.planning.plan import Plan
from repro.workflow.stages.scores import ScoringInputs, compute_score

_RECORDED_PACKAGES = ("ddim-repro", "diffusers", "torch-fidelity")


@dataclass(frozen=True)
class Scorer:
    plan: Plan
    dataset_name: str

    def score_features(self, features: ShardStore, n: int, sampling_summary: Record) -> Record:
        """Score the first `n` rows. `sampling_summary` is empty for external samples."""
        provenance = {
            "evaluations": sampling_summary.get("evaluations"),
            "sampling_seconds": sampling_summary.get("seconds"),
            "backend": sampling_summary.get("backend"),
            "inception_backend": features.summarize(n).get("backend"),
            "device": sampling_summary.get("device"),
            "versions": ", ".join(f"{name} {version(name)}" for name in _RECORDED_PACKAGES),
        }
        return compute_score(features.create_reader(n), n, self._inputs) | provenance

    @cached_property
    def reference_columns(self) -> Record:
        record = read_record(self._reference_path)
        return {key: value for key, value in record.items() if key.startswith("reference")}

    @property
    def _reference_path(self) -> Path:
        return paths.get_reference_path(self.plan, self.dataset_name)

    @cached_property
    def _inputs(self) -> ScoringInputs:
        scoring, path = self.plan.config.scoring, self._reference_path

        def open_features() -> np.ndarray:
            return np.load(path.with_suffix(".npy"), mmap_mode="c")

        def read_radii() -> np.ndarray:
            with np.load(path.with_suffix(paths.RADII_SUFFIX)) as archive:
                return archive["radii"]

        return ScoringInputs(
            scoring.metric,
            statistics.read_statistics(path.with_suffix(".npz")),
            open_features() if scoring.kid else None,
            self.plan.extractor.classifier if scoring.inception_score else None,
            (open_features(), read_radii()) if scoring.precision_recall else None,
        )
