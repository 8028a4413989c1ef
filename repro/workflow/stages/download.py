"""The download stage: fetches Table 2's images, because a cluster node may have no network."""

from repro.data.cifar10_mirror import fetch_cifar10
from repro.workflow.planning.jobs import Job
from repro.workflow.planning.plan import Plan
from repro.workflow.stages import manifests
from repro.workflow.stages.stage import Stage


def download_test_images(plan: Plan, job: Job) -> None:
    manifests.write_manifest(plan, job, list(fetch_cifar10("test").files), {})


STAGE = Stage(download_test_images, is_preflight=True)
