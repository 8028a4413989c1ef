"""`ddim-repro run`: plans a run, executes it with Snakemake, and prints the verdicts."""

import os
import shutil
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from repro.config.schema import Config
from repro.core.errors import MESSAGE_PREFIXES, InputError, ReproError
from repro.core.types import PAPER_SAMPLES
from repro.workflow.execution.cost_estimate import print_cost_estimate
from repro.workflow.execution.options import Options, read_options
from repro.workflow.execution.resources import ResourceAllocation
from repro.workflow.execution.retries import repeat_while_training_advances
from repro.workflow.execution.start import open_run
from repro.workflow.execution.targets import find_forced_outputs, resolve_path
from repro.workflow.planning import state
from repro.workflow.planning.plan import Plan
from repro.workflow.planning.planner import create_plan
from repro.workflow.stages.check import print_verdicts

SNAKEFILE = Path(__file__).parents[1] / "Snakefile"
_CANCEL_TIMEOUT_SECONDS = 120
_FULL_DISK_BYTES = 1 << 20


def launch_workflow(config: Config, arguments: Sequence[str] = ()) -> int:
    options = read_options(arguments)
    plan = create_plan(config, options.on_cluster)
    forced_outputs = find_forced_outputs(plan, options)
    options = _translate_paths(plan, options)
    output_directory = plan.out
    with open_run(plan, options, "ddim-repro run", forced_outputs) as (plan, environment):
        if options.is_dry_run or options.is_inspection or options.is_export:
            exit_status = _run_snakemake(plan, options, environment)
            if options.is_dry_run and not (options.is_inspection or exit_status):
                # It comes last, because Snakemake's list of jobs can have thousands of lines.
                print_cost_estimate(plan, output_directory)
            return exit_status
        if arguments or state.list_pending_jobs(plan):
            _run_jobs(plan, options, environment)
        return _print_summary(plan)


def _translate_paths(plan: Plan, options: Options) -> Options:
    """Replace each target file by its job's output, because Snakemake runs in `work/`."""
    names = {*options.targets, *options.forced_names, *options.until_names}
    outputs = {name: resolve_path(plan, name) for name in names}
    return options._replace(arguments=[outputs.get(a) or a for a in options.arguments])


def _print_summary(plan: Plan) -> int:
    exit_status, sampling = print_verdicts(plan), plan.config.sampling
    if state.list_pending_jobs(plan):  # after a target or an option such as --until
        print("Snakemake stopped before the report. Run again without its options to finish.")
        return exit_status
    if sampling.screen and sampling.n < PAPER_SAMPLES and not exit_status:
        print(
            f"To extend these samples to a full measurement, add --set sampling.n={PAPER_SAMPLES}"
        )
    print(f"The table is {plan.out / 'table.csv'}\nThe report is {plan.out / 'report.html'}")
    return exit_status


def _run_jobs(plan: Plan, options: Options, environment: dict[str, str]) -> None:
    for job in state.list_pending_jobs(plan):
        (plan.work / job.log).unlink(missing_ok=True)
    exit_status = repeat_while_training_advances(
        plan, lambda: _run_snakemake(plan, options, environment)
    )
    if exit_status or (state.list_pending_jobs(plan) and not options.arguments):
        _raise_job_error(plan)


def _run_snakemake(plan: Plan, options: Options, environment: dict[str, str]) -> int:
    """Jobs print their progress, so Snakemake's log is shown only if it was given options."""
    from snakemake.utils import available_cpu_count

    core_count = max(available_cpu_count(), ResourceAllocation(plan).max_parallel_jobs)
    command = [sys.executable, "-m", "snakemake"]
    if not options.targets:
        command.append("results")
    if options.needs_cores:
        command += ["--cores", str(core_count)]
    command += ["--snakefile", str(SNAKEFILE)]
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (plan.work / "snakemake.log").open("a") as log:
        process = psutil.Popen(
            [*command, *options.arguments],
            cwd=plan.work,
            env=os.environ | environment | _get_import_environment(),
            stderr=None if options.arguments else log,
        )
    try:
        return int(process.wait())
    except KeyboardInterrupt:
        _stop_snakemake(process, plan.on_cluster)
        raise
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _get_import_environment() -> dict[str, str]:
    """Make the jobs import the checkout from which `python -m repro` was started."""
    checkout = SNAKEFILE.parents[2].resolve()  # the Snakefile itself is a symbolic link
    if checkout != Path.cwd():
        return {}
    directories = str(checkout), os.environ.get("PYTHONPATH")
    return {"PYTHONPATH": os.pathsep.join(filter(None, directories))}


def _stop_snakemake(snakemake: psutil.Popen, on_cluster: bool) -> None:
    """Kill Snakemake and its jobs, and wait for them. Writes are atomic, so this is safe."""
    with suppress(psutil.NoSuchProcess):
        if on_cluster:  # an interrupt makes it cancel its jobs; Ctrl-C has sent it one already
            if psutil.wait_procs([snakemake], timeout=10)[1]:
                snakemake.send_signal(signal.SIGINT)
            psutil.wait_procs([snakemake], timeout=_CANCEL_TIMEOUT_SECONDS)
        snakemake.suspend()  # so that it starts no further job
        processes = [*snakemake.children(recursive=True), snakemake]
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes, timeout=5)


def _raise_job_error(plan: Plan) -> None:
    """Raise the error in the last line of the failed job's log."""
    if shutil.disk_usage(plan.work).free < _FULL_DISK_BYTES:  # the error could not be logged
        raise ReproError(f"the disk of {plan.out} is full; free disk space and rerun to resume")
    for job in state.list_pending_jobs(plan):
        if not (log := plan.work / job.log).exists():
            continue
        lines = log.read_text(errors="replace").strip().splitlines()
        last_line = (
            lines[-1] if lines and lines != [job.description] else "it was killed or crashed"
        )
        for error_type in (InputError, ReproError):
            if last_line.startswith(prefix := MESSAGE_PREFIXES[error_type.exit_status]):
                raise error_type(last_line.removeprefix(prefix))
        raise ReproError(f"the {job.rule} stage failed ({last_line[:200]}); see {log}")
    raise ReproError(f"the workflow did not finish; see {plan.work / 'snakemake.log'}")
