"""All code in the workflow that reads the files of earlier releases."""

from pathlib import Path

from repro.core.types import MODEL_RECORD, Record
from repro.models import sources
from repro.models.spec import needs_new_model_key
from repro.storage.files import compute_fingerprint, read_optional_record, write_record
from repro.workflow.planning.redaction import strip_urls


def redact_stored_plans(work: Path) -> None:
    """Release 0.5.1 stored URLs with their credentials."""
    for path in work.glob("plans/*.json"):
        if (record := read_optional_record(path)) != strip_urls(record):
            write_record(path, strip_urls(record))


def get_hub_model_key(source: str, models_directory: Path, dataset_name: str) -> str:
    """A model that release 0.5.1 misread has a new key. A stored copy needs no network access."""
    old_key = compute_fingerprint(source)
    new_key = compute_fingerprint(source, "unet_ema or predict_epsilon")
    if (models_directory / f"{dataset_name}-{new_key}" / MODEL_RECORD).exists():
        return new_key
    if (models_directory / f"{dataset_name}-{old_key}" / MODEL_RECORD).exists():
        from huggingface_hub import try_to_load_from_cache

        repository, revision = sources.split_hub_name(source)
        index_path = try_to_load_from_cache(repository, "model_index.json", revision=revision)
        is_misread = isinstance(index_path, str) and needs_new_model_key(Path(index_path).parent)
    else:
        is_misread = needs_new_model_key(sources.locate_model(source, weights=False))
    return new_key if is_misread else old_key


def has_legacy_run_record(output_directory: Path) -> bool:
    """Identify a run by its `run.json`, for a `work/` directory that has no `plans/`."""
    return "settings" in read_optional_record(output_directory / "run.json")


def get_recorded_precision(record: Record, default: str) -> str:
    """Job records from before `precision: auto` have no precision."""
    return str(record.get("precision", default))


def is_legacy_inception_record(record: Record) -> bool:
    """Earlier records do not identify the network."""
    return "inception" not in record


def is_legacy_shard_manifest(record: Record) -> bool:
    """Earlier manifests do not list their cells, and cover all cells of their job."""
    return "cells" not in record


def is_legacy_score_record(record: Record) -> bool:
    """Earlier records have no revision of the scoring code."""
    return record.get("revision") is None


def get_features_digest(reference_record: Record) -> str | None:
    """Earlier reference records have no hash of the features file."""
    return reference_record.get("features_sha256")


def upgrade_score(score: Record, planned_nfe: int | None) -> Record:
    """Fill in the NFE, which earlier releases did not count."""
    return score | {"evaluations": score.get("evaluations") or planned_nfe}
