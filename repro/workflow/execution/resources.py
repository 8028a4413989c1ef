"""Each job's GPUs and threads on a single machine. On a cluster, the profile sets them."""

from dataclasses import dataclass

from repro.workflow.planning.plan import Plan
from repro.workflow.stages.stage import get_stage


@dataclass(frozen=True)
class ResourceAllocation:
    plan: Plan

    @property
    def max_parallel_jobs(self) -> int:
        """With GPUs, one more job runs, so that no GPU is idle while a cell is scored."""
        return self.plan.workers + 1 if self.plan.gpus else self.plan.workers

    def count_gpus(self, rule: str) -> int:
        if rule == "train":
            return self.plan.config.training.processes or len(self.plan.gpus)
        return 1 if get_stage(rule).uses_gpu else 0

    def count_workers(self, rule: str) -> int:
        if rule == "train" and not self.plan.gpus:  # keeps the thread count, and thus the rounding
            return self.plan.workers
        return min(self.count_gpus(rule), self.plan.workers)

    def count_threads(self, rule: str, core_count: int) -> int:
        return max(1, core_count * max(1, self.count_workers(rule)) // self.max_parallel_jobs)
