"""The distance between two sets of images. A set's features are computed once, then cached."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from filelock import FileLock

from repro.core.errors import InputError
from repro.core.progress import create_progress_bar
from repro.core.types import PAPER_SAMPLES, Record
from repro.data.arrays import StoredArray
from repro.data.image_arrays import convert_image_arrays, is_image_array
from repro.data.images import Images, fingerprint_images
from repro.data.options import DEFAULT_OPTIONS, ReadOptions
from repro.data.sources import list_array_files, open_images
from repro.revisions import append_revisions
from repro.scoring.estimate import estimate_fid, extrapolate_fid, require_sample_count
from repro.scoring.feature_files import FeatureSet, open_feature_files
from repro.scoring.features import FeatureExtractor
from repro.scoring.reference import describe_origin
from repro.scoring.statistics import (
    FrechetDecomposition,
    Statistics,
    compute_frechet_distance,
    compute_statistics,
    read_statistics,
    write_statistics,
)
from repro.storage.archives import is_corrupt
from repro.storage.files import compute_fingerprint, fingerprint_files, get_cache_directory
from repro.storage.shards import ShardStore

Location = Path | StoredArray  # a file or directory, or an array of images in memory


def open_image_set(
    path: Location, dataset_name: str | None = None, options: ReadOptions = DEFAULT_OPTIONS
) -> Images | Statistics:
    """Open one side of a distance: images, their features, or their statistics."""
    if isinstance(path, StoredArray):
        if not is_image_array(path):
            raise InputError(f"{path} is not an N×H×W×C or N×C×H×W array of pixels")
        images = convert_image_arrays([path], options)
    elif stored := open_feature_files(list_array_files(path, dataset_name, options), options.key):
        return stored
    else:
        images = open_images(path, dataset_name, options)
    if images.count < 2:
        raise InputError(f"{path} contains one image, and a covariance needs at least 2")
    return images


def fingerprint_set(source: Images | Statistics, path: Path) -> str:
    """Return the cache key of `source`, which is the result of `open_image_set(path)`."""
    if isinstance(source, Images):
        return fingerprint_images(source)
    return fingerprint_files(source.files if isinstance(source, FeatureSet) else [path])


@dataclass(frozen=True)
class FeatureCache:
    """Caches features and statistics by pixel digest, extractor weights and code revision."""

    images: Images
    digest: str
    extractor: FeatureExtractor
    label: str

    def features(self) -> Callable[[range], np.ndarray]:
        count, store = self.images.count, self._store
        store.discard_corrupt(count)
        if store.find_missing(count):
            with (
                self._create_lock("features"),
                create_progress_bar(
                    self.label, count, initial=store.count_stored(count)
                ) as progress_bar,
            ):
                self.extractor.extract(self.images.read, count, store, progress_bar)
        return store.create_reader(count)

    def statistics(self) -> Statistics:
        _, path = self.paths
        with self._create_lock("statistics"):
            if not path.exists() or is_corrupt(path):
                write_statistics(path, compute_statistics(self.features(), self.images.count))
                if self.images.count >= PAPER_SAMPLES:  # estimates reuse smaller sets
                    shutil.rmtree(self._store.directory)
        return read_statistics(path)

    @property
    def paths(self) -> tuple[Path, Path]:
        """The directory of the cached features, and the file of the cached statistics."""
        return self._store.directory, self._store.directory.with_suffix(".npz")

    @property
    def _store(self) -> ShardStore:
        key = append_revisions(self.digest, self.extractor.metric, "statistics")
        name = f"{compute_fingerprint(key, self.images.shape)}-{self.extractor.name}"
        return ShardStore(get_cache_directory() / "statistics" / name, "features")

    def _create_lock(self, lock_name: str) -> FileLock:
        return FileLock(self._store.directory.with_suffix(f".{lock_name}.lock"))


def compute_fid_between(
    path_a: Location,
    path_b: Location,
    inception_weights: Path | None = None,
    estimate_at: int | None = None,
    precision: str = "auto",
    options: ReadOptions = DEFAULT_OPTIONS,
    allow_different_sizes: bool = False,
) -> Record:
    sets = {path: open_image_set(path, options=options) for path in (path_a, path_b)}
    if not allow_different_sizes:
        _check_image_sizes(sets)
    image_count = sum(source.count for source in sets.values() if isinstance(source, Images))
    extractor = FeatureExtractor("inception", inception_weights, precision, image_count)
    if type(sets[path_a]) is Statistics and type(sets[path_b]) is not Statistics:
        path_a, path_b = path_b, path_a  # `n` counts the images that were scored, on either side
    # Validate both inputs before the slow feature extraction.
    scored = sets[path_a]
    if estimate_at:
        if not isinstance(scored, Images | FeatureSet):
            raise InputError("an estimate needs images, and both inputs contain only statistics")
        require_sample_count(scored.count, estimate_at)
    caches = {
        path: FeatureCache(source, source.digest(), extractor, f"features of {path.name}")
        for path, source in sets.items()
        if isinstance(source, Images)
    }
    for path, source in sets.items():
        if caches and isinstance(source, Statistics):
            require_feature_count(source, extractor.get_feature_count(()), path)

    def get_statistics(path: Location) -> Statistics:
        source = sets[path]
        return source if isinstance(source, Statistics) else caches[path].statistics()

    b = get_statistics(path_b)
    if estimate_at:
        assert isinstance(scored, Images | FeatureSet)
        read = scored.read if isinstance(scored, FeatureSet) else caches[path_a].features()
        features = read(range(scored.count))  # before `get_statistics`, which may delete them
    a = get_statistics(path_a)
    if estimate_at:
        fid, estimate = _measure_and_estimate(features, a, b, estimate_at)
    else:
        fid, estimate = compute_frechet_distance(a, b), {}
    return {
        "fid": fid,
        "n": a.n,
        "n_reference": b.n,
        "inception": extractor.identify() if caches else None,
        "inception_sha256": extractor.weights_sha256 if caches else None,
        "statistics_origins": {
            str(path): describe_origin(source)
            for path, source in sets.items()
            if isinstance(source, Statistics)
        },
        **estimate,
    }


def _measure_and_estimate(
    features: np.ndarray, statistics: Statistics, reference: Statistics, n: int
) -> tuple[float, Record]:
    """Return the FID of `features`, and the columns of its estimate for `n` samples."""
    if len(features) > n:  # the estimate uses a subset, which has other eigenvalues
        estimate = estimate_fid(features, reference.mu, reference.sigma, n)
        return compute_frechet_distance(statistics, reference), estimate.columns()
    decomposition = FrechetDecomposition(features.__getitem__, len(features), reference, statistics)
    return decomposition.distance, extrapolate_fid(decomposition, int(n)).columns()


def _check_image_sizes(sets: dict[Location, Images | Statistics]) -> None:
    sizes = {
        path: f"{source.shape[1]}×{source.shape[0]}"
        for path, source in sets.items()
        if isinstance(source, Images)
    }
    if len(set(sizes.values())) > 1:
        raise InputError(
            " but ".join(f"{path} has {size} images" for path, size in sizes.items())
            + "; FID depends on the size, so resize one set (for CelebA, with `ddim-repro "
            "prepare --as celeba`), or pass --allow-different-sizes"
        )


def require_feature_count(statistics: Statistics, dimensions: int, path: Location) -> None:
    if len(statistics.mu) != dimensions:
        raise InputError(
            f"{path} describes {len(statistics.mu)} features, but the images give {dimensions}"
        )
