"""Extracts the features that a distance is measured on: Inception features or pixels."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np
from tqdm import tqdm

from repro.core.types import INCEPTION_2015, INCEPTION_FEATURES, Record
from repro.data.images import split_range
from repro.scoring.identity import identify_network
from repro.scoring.inception_score import load_classifier
from repro.storage.downloads import Download
from repro.storage.files import get_cache_directory, hash_file, memoize_record
from repro.storage.shards import Rows, ShardStore

if TYPE_CHECKING:
    from repro.scoring.inception import Inception

INCEPTION_SHA256 = "6726825d0af5f729cebd5821db510b11b1cfad8faad88a03f1befd49fb9129b2"
INCEPTION = Download(
    "https://github.com/toshas/torch-fidelity/releases/download/v0.2.0/"
    "weights-inception-2015-12-05-6726825d.pth",
    "weights-inception-2015-12-05-6726825d.pth",
    f"sha256:{INCEPTION_SHA256}",
)


@dataclass(frozen=True)
class FeatureExtractor:
    """Identifies and extracts features. The network is loaded on first use."""

    metric: Literal["inception", "pixels"] = "inception"
    weights: Path | None = None  # None is torch-fidelity's release
    precision: str = "auto"  # on CUDA
    image_count: int | None = None  # the job's total; a small job skips the backend selection

    @cached_property
    def weights_sha256(self) -> str | None:
        if self.metric == "pixels":
            return None
        return hash_file(self.weights) if self.weights else INCEPTION_SHA256

    @property
    def name(self) -> str:
        if not self.weights_sha256:
            return "pixels"
        suffix = "" if self.precision == "auto" else f"-{self.precision}"
        return f"inception-{self.weights_sha256[:12]}{suffix}"

    def get_feature_count(self, shape: tuple[int, ...]) -> int:
        return INCEPTION_FEATURES if self.metric == "inception" else int(np.prod(shape))

    def extract(
        self, read: Callable[[range], np.ndarray], rows: Rows, store: ShardStore, progress_bar: tqdm
    ) -> None:
        """Compute the features of the images in `rows` that `store` lacks, and store them."""
        network = self.network if self.metric == "inception" else None

        def compute_features(gap: range) -> Iterator[np.ndarray]:
            batches = map(
                read, split_range(gap.start, gap.stop, network.batch_size if network else 1024)
            )
            for batch_features in (
                network.features(batches) if network else map(_compute_pixel_features, batches)
            ):
                progress_bar.update(len(batch_features))
                yield batch_features

        store.extend(rows, compute_features, network.record if network else dict)

    def identify(self) -> str:
        """Return INCEPTION_2015 if the weights give that network's features, or else "other"."""
        if self.weights_sha256 == INCEPTION_SHA256:
            return INCEPTION_2015

        def probe_network() -> Record:
            from repro.scoring.inception import compute_probe_features

            assert self.weights
            return {"inception": identify_network(compute_probe_features(self.weights))}

        path = get_cache_directory() / "inception" / f"{self.weights_sha256}.json"
        return str(memoize_record(path, probe_network)["inception"])

    @cached_property
    def classifier(self) -> np.ndarray:
        """The Inception Score's classifier. Raises InputError if the weights file has none."""
        return load_classifier(self.weights or INCEPTION.fetch())

    @cached_property
    def network(self) -> "Inception":
        weights = self.weights or INCEPTION.fetch()
        from repro.scoring.backends import choose_inception_backend
        from repro.scoring.inception import Inception

        backend = choose_inception_backend(weights, self.precision, self.image_count)
        return Inception(weights, backend)


def _compute_pixel_features(images: np.ndarray) -> np.ndarray:
    return images.reshape(len(images), -1).astype(np.float32) / 255
