"""Opens the run that a Snakefile describes, once per Snakemake process."""

import json
import os
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from repro.config.loader import load_snakemake_config
from repro.core.errors import InputError
from repro.core.types import Record
from repro.storage.files import make_absolute
from repro.workflow.execution.cost_estimate import print_cost_estimate
from repro.workflow.execution.dry_run import mirror_working_directory
from repro.workflow.execution.environment import PLAN_VARIABLE, read_published_plan
from repro.workflow.execution.options import parse_options
from repro.workflow.execution.run_lock import OWNER_VARIABLE, register_process
from repro.workflow.execution.start import open_run
from repro.workflow.execution.targets import find_forced_outputs, resolve_names
from repro.workflow.planning.plan import Plan
from repro.workflow.planning.planner import create_plan

# Snakemake parses the Snakefile again in each cluster job, where it must declare the same paths.
_OUT_VARIABLE = "DDIM_REPRO_DECLARED_OUT"


@dataclass(frozen=True)
class Session:
    plan: Plan
    # The output directory as the rules declare it. With None, Snakemake runs in `work/`.
    declared_out: Path | None
    working_directory: Path | None  # None keeps the current one
    declares_result_files: bool = True


_sessions: dict[str, Session] = {}  # by config; each `use rule` includes the Snakefile again
_process_resources = ExitStack()  # held until Snakemake exits


def open_session(workflow: Any, config: Record) -> Session:
    key = json.dumps(config, sort_keys=True, default=str)
    if key not in _sessions:
        if _sessions:
            raise InputError("a workflow can use ddim-repro as a module with only one config")
        is_child_process = PLAN_VARIABLE in os.environ
        _sessions[key] = _join_run() if is_child_process else _start_run(workflow, config)
    return _sessions[key]


def _join_run() -> Session:
    """Join the run that the launcher or another Snakemake process has started."""
    plan = read_published_plan()
    if OWNER_VARIABLE in os.environ:
        _process_resources.enter_context(register_process(plan.work, "Snakemake"))
    if declared_out := os.environ.get(_OUT_VARIABLE):
        return Session(plan, Path(declared_out), None)
    return Session(plan, None, plan.work)


def _start_run(workflow: Any, config: Record) -> Session:
    is_module = not workflow.modifier.is_main_snakefile()
    config_files = [] if is_module else workflow.overwrite_configfiles
    settings = load_snakemake_config(config, config_files, workflow.config_settings.config)
    options = parse_options(sys.argv[1:])  # Snakemake selects its executor after parsing
    plan = create_plan(settings, workflow.nodes is not None and options.on_cluster)
    if is_module:  # `--forceall` and the targets refer to the parent's graph
        rename_rule = workflow.modifier.modify_rulename
        forced_outputs = resolve_names(plan, options.forced_names, rename_rule)
    else:
        forced_outputs = find_forced_outputs(plan, options)
    declared_out = _get_declared_out(str(settings.out))
    can_change_directory = not (is_module or workflow.overwrite_workdir)
    if declared_out is None and not can_change_directory:
        raise InputError(f"Snakemake would read the braces in {plan.out} as a wildcard; change out")

    active_plan, environment = _process_resources.enter_context(
        open_run(plan, options, "Snakemake", forced_outputs)
    )
    if options.is_dry_run and not options.is_inspection:
        print_cost_estimate(active_plan, plan.out)
    os.environ.update(environment)
    if declared_out is None:
        return Session(active_plan, None, active_plan.work)
    os.environ[_OUT_VARIABLE] = str(declared_out)
    working_directory = None
    is_named_relative_path = not declared_out.is_absolute() and declared_out.name not in ("", "..")
    if active_plan is not plan and can_change_directory and is_named_relative_path:
        working_directory = mirror_working_directory(active_plan, declared_out)
    return Session(active_plan, declared_out, working_directory, not options.deletes_outputs)


def _get_declared_out(out: str) -> Path | None:
    """Keep the user's spelling, because Snakemake matches targets as text."""
    path = Path(out)
    # Snakemake copies an `update` output to .snakemake/backups/PATH, which `../..` would escape.
    if out.startswith("~") or path.parts.count("..") > 1:
        path = make_absolute(out)
    return None if {"{", "}"}.intersection(str(path)) else path
