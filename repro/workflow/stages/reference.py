"""The reference stage: computes the feature statistics that samples are compared with."""

from pathlib import Path

import numpy as np

from repro.config.schema import Scoring
from repro.data.images import Images
from repro.scoring import statistics
from repro.scoring.fid import FeatureCache, fingerprint_set, open_image_set
from repro.scoring.precision_recall import compute_radii
from repro.scoring.reference import identify_reference
from repro.storage.files import hash_file, read_record, write_atomically
from repro.storage.npz import write_array
from repro.workflow.planning import migrations, paths
from repro.workflow.planning.inputs import check_unchanged
from repro.workflow.planning.jobs import Job
from repro.workflow.planning.plan import Plan
from repro.workflow.stages import manifests
from repro.workflow.stages.data import discard_corrupt_archive
from repro.workflow.stages.discarding import discard_scores
from repro.workflow.stages.extractor import check_extractor, count_features
from repro.workflow.stages.restart import delete_if_restarted, request_restart
from repro.workflow.stages.stage import Cost, Stage


def compute_reference(plan: Plan, job: Job) -> None:
    dataset_name, output = job.dataset_name, plan.work / job.output
    scoring = plan.config.scoring
    if scoring.inception_score:
        _ = plan.extractor.classifier  # a missing classifier is an error before any sampling
    custom_reference = plan.config.datasets[dataset_name].reference
    path = Path(custom_reference or paths.get_images_path(plan, dataset_name))
    source, files = open_image_set(path, dataset_name), [output.with_suffix(".npz")]
    if isinstance(source, Images):
        digest, official_name = source.digest(), source.official
        cache = FeatureCache(source, digest, plan.extractor, f"reference {dataset_name}")
        delete_if_restarted(plan, job, *cache.paths)
        if scoring.pairwise_metrics:
            files += _write_features(output, cache.features()(range(source.count)), scoring)
        reference = cache.statistics()
    else:
        digest = hash_file(path) if path.is_file() else fingerprint_set(source, path)
        official_name, reference = "", source
    check_extractor(plan)
    if custom_reference:
        planned_key = plan.inputs[dataset_name].reference_key
        check_unchanged(path, planned_key, fingerprint_set(source, path))
    statistics.write_statistics(files[0], reference)
    record = {
        "reference": identify_reference(dataset_name, reference, official_name),
        "reference_n": reference.n,
        "reference_sha256": digest,
    }
    if scoring.pairwise_metrics:
        record["features_sha256"] = hash_file(output.with_suffix(".npy"))
    manifests.write_manifest(plan, job, files, record)


def _write_features(output: Path, features: np.ndarray, scoring: Scoring) -> list[Path]:
    """Store what the pairwise metrics need beside `output`, and return those files."""
    files = [output.with_suffix(".npy")]
    with write_atomically(files[0]) as partial_path:
        np.save(partial_path, features)
    if scoring.precision_recall:
        files.append(output.with_suffix(paths.RADII_SUFFIX))
        write_array(files[1], "radii", len(features), [compute_radii(features)], {})
    return files


def _discard_corrupt(plan: Plan, job: Job) -> None:
    discard_corrupt_archive(plan, job)
    discard_corrupt_archive(plan, job, paths.RADII_SUFFIX)
    output = plan.work / job.output
    features_path = output.with_suffix(".npy")  # this format has no checksum
    if output.exists() and features_path.exists():
        digest = migrations.get_features_digest(read_record(output))
        if digest and digest != hash_file(features_path):
            features_path.unlink()


def _discard_results(plan: Plan, job: Job) -> None:
    request_restart(plan, job)
    for scoring_job in plan.list_jobs("screen", "fid"):
        if scoring_job.dataset_name == job.dataset_name:
            discard_scores(plan, scoring_job)


def _estimate_cost(plan: Plan, job: Job) -> Cost:
    image_count = plan.inputs[job.dataset_name].image_count
    feature_count = count_features(plan, job.dataset_name)
    covariance_bytes, features_bytes = 8 * feature_count**2, 4 * feature_count * image_count
    return Cost(
        extracted_images=0 if plan.config.datasets[job.dataset_name].reference else image_count,
        work_bytes=covariance_bytes + features_bytes * bool(plan.config.scoring.pairwise_metrics),
        cache_bytes=covariance_bytes + features_bytes,
    )


STAGE = Stage(
    compute_reference,
    estimate_cost=_estimate_cost,
    discard_corrupt=_discard_corrupt,
    discard_results=_discard_results,
    uses_gpu=True,
    is_preflight=True,
)
