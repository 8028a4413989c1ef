"""The inception stage: fetches and validates the Inception weights before any sampling."""

from repro.core.types import Record
from repro.scoring.features import INCEPTION
from repro.workflow.planning import migrations
from repro.workflow.planning.jobs import Job
from repro.workflow.planning.plan import Plan
from repro.workflow.stages import manifests
from repro.workflow.stages.extractor import check_extractor
from repro.workflow.stages.stage import Cost, Stage

_DOWNLOAD_BYTES = 96e6


def fetch_inception(plan: Plan, job: Job) -> None:
    record = {"sha256": plan.extractor.weights_sha256, "inception": plan.extractor.identify()}
    check_extractor(plan)
    files = [] if plan.extractor.weights else [INCEPTION.fetch()]
    manifests.write_manifest(plan, job, files, record)


def _is_valid(plan: Plan, job: Job, record: Record) -> bool:
    return not migrations.is_legacy_inception_record(record)


def _estimate_cost(plan: Plan, job: Job) -> Cost:
    return Cost(cache_bytes=0 if plan.extractor.weights else _DOWNLOAD_BYTES)


STAGE = Stage(fetch_inception, _is_valid, _estimate_cost, uses_gpu=True, is_preflight=True)
