"""Provides the Snakefile's rules with their paths, input functions and resources."""

import os
import re
import sys
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from snakemake.io import ancient, report
from snakemake.ioflags import update
from snakemake.settings.types import DeploymentMethod

from repro.core.errors import exit_on_failure
from repro.core.types import Record
from repro.storage.files import read_optional_record
from repro.workflow.execution.preemption import enable_preemption_retries
from repro.workflow.execution.resources import ResourceAllocation
from repro.workflow.execution.scheduling import list_declared_inputs
from repro.workflow.execution.session import open_session
from repro.workflow.execution.targets import RULE_GROUPS
from repro.workflow.planning.graph import OUTPUT_PATTERNS
from repro.workflow.planning.jobs import Job
from repro.workflow.planning.paths import get_output_path
from repro.workflow.planning.state import list_pending_jobs
from repro.workflow.stages.report import write_partial_results


class Declarations:
    """A method that takes a `rule` returns the value of one directive of that rule."""

    def __init__(self, workflow: Any, config: Record) -> None:
        with exit_on_failure():
            self._session = session = open_session(workflow, config)
        self._workflow, self.plan = workflow, session.plan
        self._allocation = ResourceAllocation(self.plan)
        self.working_directory = session.working_directory
        self.work = Path()
        if session.declared_out:
            is_mirrored = self.plan.out != session.declared_out.absolute()
            uses_mirror_path = is_mirrored and not session.working_directory
            self.work = self.plan.work if uses_mirror_path else session.declared_out / "work"
        self._uses_conda = DeploymentMethod.CONDA in workflow.deployment_settings.deployment_method
        os.environ["DDIM_REPRO_PYTHON"] = "python" if self._uses_conda else sys.executable
        if not self.plan.on_cluster:
            workflow.register_resource("workers", self.plan.workers)

    def get_input(self, rule: str, name: str) -> Callable[[Any], list[str]]:
        """Paths contain cache keys, so modification times are irrelevant."""
        return lambda wildcards: [
            ancient(str(self.work / path))
            for path in self._inputs[self._find_job(rule, wildcards).output].get(name, ())
        ]

    def describe_job(self, rule: str) -> Callable[[Any, Any], str]:
        """A rule's `message` replaces Snakemake's own job summary, so it includes the resources."""

        def format_description(wildcards: Any, resources: Any) -> str:
            details = self._find_job(rule, wildcards).details or "all data sets"
            values = (f"{name}={value}" for name, value in resources.items() if name[0] != "_")
            return f"{details}\n    resources: {', '.join(values)}"

        return format_description

    def get_threads(self, rule: str) -> int:
        return self._allocation.count_threads(rule, self._workflow.resource_settings.cores or 1)

    def get_workers(self, rule: str) -> int:
        return self._allocation.count_workers(rule)

    def get_priority(self, rule: str, level: int) -> Callable[[Any], float]:
        """Among the rule's jobs, those of the cheapest cells have the highest priority."""
        offsets = {job: index / len(self.plan.jobs) for index, job in enumerate(self.plan.jobs)}
        return lambda wildcards: level - offsets[self._find_job(rule, wildcards).output]

    def get_job_name(self, rule: str) -> str:
        return self.plan.get_job(rule).name

    def get_environment(self, wildcards: Any) -> str | None:
        """Snakemake calls conda for any environment name, even if conda is not enabled."""
        return "ddim-repro" if self._uses_conda else None

    def get_job_constraint(self) -> str:
        """Return the regular expression of the `job` wildcard.

        A parent workflow does not use this workflow's profile, so changed inputs would trigger a
        rerun there. In a module, the rules therefore do not match finished jobs.
        """
        if self._workflow.modifier.is_main_snakefile() or self._workflow.remote_exec:
            return "[^/]+"
        jobs = [job for job in self.plan.jobs.values() if self._is_unfinished(job)]
        return "|".join(re.escape(job.name) for job in jobs) or "(?!)"

    def declare_result_file(self, name: str) -> list[str]:
        """Snakemake does not delete an `update` output, so the stage can back up a user's file."""
        out = self._session.declared_out
        return [update(str(out / name))] if out and self._session.declares_result_files else []

    def list_target_outputs(self) -> list[str]:
        return [str(self.work / job.output) for job in self.plan.jobs.values() if job.is_target]

    def list_group_outputs(self, group: str) -> list[str]:
        """Samples that were deleted after scoring are not generated again."""
        return [
            str(self.work / job.output)
            for job in self.plan.list_jobs(*RULE_GROUPS[group])
            if not job.cells or job.output in self._pending_outputs or not self._is_unfinished(job)
        ]

    def list_report_items(self, wildcards: Any) -> list[str]:
        """Return the tables and figures of a finished run, flagged for `snakemake --report`."""
        record = read_optional_record(get_output_path(self.plan, "report"))
        paths = [self.plan.out / Path(name).name for name in record.get("files", ())]
        categories = {".csv": "Tables", ".png": "Figures", ".html": "Report"}
        return [
            report(ancient(str(path)), category=categories[path.suffix])
            for path in paths
            if path.suffix in categories
        ]

    def handle_start(self) -> None:
        if self.plan.on_cluster:
            with exit_on_failure():
                enable_preemption_retries(self.plan.work / "slurm-commands")

    def handle_error(self) -> None:
        with exit_on_failure():
            write_partial_results(self.plan)

    def _find_job(self, rule: str, wildcards: Any) -> Job:
        name = wildcards.get("job") or self.get_job_name(rule)
        return self.plan.jobs[OUTPUT_PATTERNS[rule].format(job=name)]

    def _is_unfinished(self, job: Job) -> bool:
        return job.output in self._pending_outputs or not (self.plan.work / job.output).exists()

    @cached_property
    def _pending_outputs(self) -> set[str]:
        return {job.output for job in list_pending_jobs(self.plan)}

    @cached_property
    def _inputs(self) -> dict[str, dict[str, list[str]]]:
        return list_declared_inputs(self.plan)
