"""Resolves the rule names and paths on Snakemake's command line to job outputs."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from repro.storage.files import make_absolute
from repro.workflow.execution.options import Options
from repro.workflow.planning.directory import TARGET_FILE_RULES
from repro.workflow.planning.jobs import MODEL_RULES
from repro.workflow.planning.plan import Plan

# The target rules that have no job of their own, and the rules whose outputs they collect.
RULE_GROUPS = {"models": MODEL_RULES, "samples": ("sample",), "tables": ("table", "table2")}


def resolve_path(plan: Plan, text: str) -> str | None:
    """Return the output of the job that writes the file `text`, if there is such a job."""
    path = Path(os.path.relpath(make_absolute(text), plan.out))
    if rule := TARGET_FILE_RULES.get(str(path)):
        return plan.get_job(rule).output
    output = os.path.relpath(path, "work")
    return output if output in plan.jobs else None


def resolve_names(
    plan: Plan, names: Iterable[str], rename_rule: Callable[[str], str] = str
) -> set[str]:
    """`rename_rule` returns the name of a rule in a workflow that uses this one as a module."""
    groups = {job.rule: (job.rule,) for job in plan.jobs.values()} | RULE_GROUPS
    rules_by_name = {rename_rule(name): rules for name, rules in groups.items()}
    outputs: set[str] = set()
    for name in names:
        if name in rules_by_name:
            outputs.update(job.output for job in plan.list_jobs(*rules_by_name[name]))
        elif output := resolve_path(plan, name):
            outputs.add(output)
    return outputs


def find_forced_outputs(plan: Plan, options: Options) -> set[str]:
    """Return the outputs that `--forcerun`, `--force` and `--forceall` select."""
    target_outputs = resolve_names(plan, options.targets)
    forced_outputs = resolve_names(plan, options.forced_names)
    if options.forces_targets:
        forced_outputs |= target_outputs
    # Results are discarded only if this invocation computes them again.
    scheduled_outputs = set(plan.jobs)
    if options.targets and not {"all", "results"}.intersection(options.targets):
        scheduled_outputs = _add_ancestors(plan, target_outputs)
    if options.until_names:
        scheduled_outputs &= _add_ancestors(plan, resolve_names(plan, options.until_names))
    return scheduled_outputs if options.forces_all else forced_outputs & scheduled_outputs


def _add_ancestors(plan: Plan, outputs: set[str]) -> set[str]:
    outputs = set(outputs)
    for job in reversed(plan.jobs.values()):
        if job.output in outputs:
            outputs.update(job.input_paths)
    return outputs
