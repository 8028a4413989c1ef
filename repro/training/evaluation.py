"""FID during training: scores DDIM samples of the EMA network, always from the same noise."""

import copy
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd
import torch

from repro.acceleration.selection import EXACT_BACKEND
from repro.core.errors import InputError, SamplingError
from repro.core.progress import create_progress_bar
from repro.core.types import Cell, Record
from repro.diffusion.schedule import timesteps
from repro.models.denoiser import Denoiser
from repro.models.identity import hash_tensors
from repro.models.spec import ModelSpec
from repro.models.store import Model
from repro.revisions import list_later_revisions
from repro.sampling.generate import SampleGenerator
from repro.scoring import estimate
from repro.scoring.distance import measure_distance
from repro.scoring.features import FeatureExtractor
from repro.scoring.statistics import read_statistics
from repro.storage.files import (
    compute_fingerprint,
    fingerprint_files,
    read_optional_record,
    write_atomically,
    write_record,
)
from repro.storage.shards import ShardStore

CURVE_NAME = "fid.csv"  # in the training directory
COLUMNS = ("step", "n", "fid", "standard_error", *estimate.COLUMNS)


def create_ddim_generator(
    ema: Model, device: torch.device, seed: int, n: int, steps: int, spacing: str | list[int]
) -> SampleGenerator:
    """Return a generator for `n` images. It copies the network, which `Denoiser` rewrites."""
    model = Model(copy.deepcopy(ema.unet), ema.spec, {})
    denoiser = Denoiser(model, EXACT_BACKEND, device, evaluations=n * steps)
    return SampleGenerator(denoiser, Cell(0.0, steps), spacing, seed)


@dataclass(frozen=True)
class PeriodicEvaluation:
    """Scores the EMA at each multiple of `every` training steps, and at the last step.

    Each score is a record in a directory that is keyed by the settings, and the curve is rebuilt
    from those records. Resuming or changing a setting thus cannot repeat or mix rows.
    """

    every: int
    extractor: FeatureExtractor
    reference: Path  # a statistics file
    n: int = 2000
    sampling_steps: int = 20
    spacing: str | list[int] = "linear"

    def __post_init__(self) -> None:
        if self.every < 1 or self.n < 2:
            raise InputError(
                f"every must be at least 1 and n at least 2, not {self.every}, {self.n}"
            )
        # The copy has no loaded network, so it can be pickled.
        object.__setattr__(self, "extractor", replace(self.extractor, image_count=self.n))

    def check_settings(self, spec: ModelSpec) -> None:
        """Raise InputError now for a setting that would stop the training at an evaluation."""
        timesteps(self.sampling_steps, self.spacing, len(spec.alpha_bar))
        read_statistics(self.reference)

    def evaluate(
        self, ema: Model, step: int, seed: int, device: torch.device, directory: Path
    ) -> None:
        """Store the score of `step` under the training `directory`, unless `ema` has one."""
        path = self._get_record_directory(directory) / f"{step:07}.json"
        identity = {"step": step, "seed": seed, "tensors_sha256": hash_tensors(ema.unet)}
        if identity.items() <= read_optional_record(path).items():
            return
        try:
            score = self._compute_score(ema, seed, device, f"FID at step {step}")
        except SamplingError as error:
            print(f"There is no FID at training step {step}: {error}", flush=True)
            score = {"failure": str(error)}
        write_record(path, identity | score)

    def write_curve(self, directory: Path, max_step: int) -> None:
        """Write a row to `directory / CURVE_NAME` for each score up to `max_step`."""
        records = map(read_optional_record, self._get_record_directory(directory).glob("[0-9]*"))
        rows = [record for record in records if "fid" in record and record["step"] <= max_step]
        with write_atomically(directory / CURVE_NAME) as temporary_path:
            curve = pd.DataFrame(rows, columns=list(COLUMNS)).sort_values("step")
            curve.to_csv(temporary_path, index=False)

    def _get_record_directory(self, directory: Path) -> Path:
        key = compute_fingerprint(
            (self.n, self.sampling_steps, self.spacing),
            self.extractor.name,
            fingerprint_files([self.reference]),
            list_later_revisions("sampler", self.extractor.metric, "statistics", "scores"),
        )
        return directory / "evaluations" / key

    def _compute_score(self, ema: Model, seed: int, device: torch.device, label: str) -> Record:
        n, steps = self.n, self.sampling_steps
        generator = create_ddim_generator(ema, device, seed, n, steps, self.spacing)
        with create_progress_bar(f"{label}: sample", n * steps, "eval", leave=False) as bar:
            generator.model.on_evaluations = bar.update
            images = generator.images(range(n))
        extractor = replace(self.extractor)  # its network is freed after this evaluation
        with (
            tempfile.TemporaryDirectory() as feature_directory,
            create_progress_bar(f"{label}: features", n, leave=False) as bar,
        ):
            store = ShardStore(Path(feature_directory), "features")
            extractor.extract(images.__getitem__, n, store, bar)
            reference = read_statistics(self.reference)
            return measure_distance(store.create_reader(n), n, reference, extractor.metric)
