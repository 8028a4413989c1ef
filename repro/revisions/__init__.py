"""The revision of the code behind each kind of result. Cache keys include these revisions.

Released source has the integer revision that `released.json` lists for its hash. Edited source has
its hash as its revision. `python -m repro.revisions` rewrites `released.json`.
"""

from functools import cache
from pathlib import Path

from repro.core.errors import ReproError
from repro.revisions.hashing import SourceHasher
from repro.storage.files import compute_fingerprint, hash_file, read_record

PACKAGE_DIRECTORY = Path(__file__).parents[1]
RELEASED_PATH = Path(__file__).with_name("released.json")

_NOISE_SCHEDULE = "repro.models.spec:ModelSpec.alpha_bar"
_FEATURE_LOOP = "repro.scoring.features:FeatureExtractor.extract"
# A component consists of these definitions and all that they reference by name. An object that
# arrives as an argument is not such a reference, so its class needs an entry of its own.
ENTRY_POINTS = {
    "images": ("repro.data.sources:open_images", "repro.data.sources:open_built_in"),
    "loader": ("repro.models.store:open_model",),
    "sampler": (
        "repro.sampling.generate:SampleGenerator",
        "repro.sampling.grouping:sample_requests",
        "repro.models.denoiser:Denoiser",
        "repro.models.custom_denoiser:CustomDenoiser",
        _NOISE_SCHEDULE,
    ),
    "solvers": ("repro.diffusion.solvers:SOLVERS",),
    "encoder": (
        "repro.sampling.reconstruct:compute_squared_errors",
        "repro.sampling.reconstruct:sample_interpolation",
    ),
    "training": ("repro.training.run:run_training", _NOISE_SCHEDULE),
    "pixels": (_FEATURE_LOOP,),
    "inception": (_FEATURE_LOOP, "repro.scoring.inception:Inception"),
    "statistics": ("repro.scoring.statistics:compute_statistics",),
    "scores": (
        "repro.workflow.stages.scores:compute_score",
        "repro.scoring.statistics:compute_frechet_distance",
    ),
}
# I/O, progress, settings and device selection. What they contribute to a result is in its key.
EXCLUDED_NAMES = (
    "repro.config.schema",
    "repro.data.cifar10_mirror",
    "repro.acceleration.device.get_default_device",
    "repro.acceleration.device.describe_device",
    "repro.storage.downloads",
    "repro.core.errors",
    "repro.storage.files",
    "repro.core.limits",
    "repro.core.architectures.estimate_network_cost",
    "repro.models.identity",
    "repro.models.sources",
    "repro.sampling.output_range",
    "repro.core.types",
    "repro.core.progress",
    "repro.storage.shards",
    "repro.training.time_limit",
    "repro.training.history",
    "repro.training.evaluation",
    "repro.training.run._EVALUATION_TIMEOUT",
    "repro.training.run._evaluate",
    "repro.training.run._is_evaluation_due",
    "repro.training.run._save_checkpoint",
    "repro.training.run._write_preview",
    "repro.acceleration.memory",
    "repro.acceleration.selection",
)

# The readers' results are stored, so only these two components depend on the readers' code.
_READER_COMPONENTS = ("images", "loader")
_READER_NAMES = ("repro.data", "repro.models.checkpoints", "repro.models.store")


@cache
def _get_hasher(root_directory: Path, includes_readers: bool) -> SourceHasher:
    return SourceHasher(
        root_directory, EXCLUDED_NAMES + (() if includes_readers else _READER_NAMES)
    )


def hash_component(component: str) -> str:
    hasher = _get_hasher(PACKAGE_DIRECTORY.parent, component in _READER_COMPONENTS)
    return hasher.hash_definitions(ENTRY_POINTS[component])


@cache
def get_revision(component: str) -> int | str:
    released, source_hash = read_record(RELEASED_PATH)[component], hash_component(component)
    return int(released["revision"]) if source_hash == released["source_hash"] else source_hash


def list_later_revisions(*components: str) -> list[tuple[str, int | str]]:
    """Omit components at revision 1, so that keys from before they had revisions stay valid."""
    return [(name, get_revision(name)) for name in components if get_revision(name) != 1]


def append_revisions(key: str, *components: str) -> str:
    revisions = list_later_revisions(*components)
    return f"{key}-{compute_fingerprint(revisions)}" if revisions else key


def hash_package_source(package: str) -> str:
    """Hash the bytes of a subpackage whose outputs, such as reports, take seconds to remake."""
    directory = PACKAGE_DIRECTORY / package
    if not (paths := sorted(directory.glob("*.*"))):
        raise ReproError(f"the source directory {directory} is missing or empty")
    return compute_fingerprint([hash_file(path) for path in paths])
