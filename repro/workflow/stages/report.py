"""The report stage: writes the figures, report.html and the exported tables."""

from collections.abc import Callable

from repro.config.schema import TRAIN
from repro.core.types import Record
from repro.reporting.captions import get_training_fid_path
from repro.storage.files import copy_file, write_record, write_table
from repro.workflow.planning import paths, state
from repro.workflow.planning.directory import TABLE2_NAME, TABLE_NAMES, list_report_stage_names
from repro.workflow.planning.jobs import Job
from repro.workflow.planning.plan import Plan
from repro.workflow.stages import manifests
from repro.workflow.stages.publishing import publish_outputs
from repro.workflow.stages.stage import Stage
from repro.workflow.stages.table import write_table_files


def create_report(plan: Plan, job: Job) -> None:
    from repro.workflow.stages.figures import write_figures

    names = _write_report_files(plan, write_figures)
    write_record(plan.work / job.output, {"files": [f"../{name}" for name in names]})


def write_partial_results(plan: Plan) -> None:
    """Write the table and the report after a job has crashed, if any cell has a score."""
    from repro.workflow.stages.figures import remove_figures

    is_incomplete = any(job.rule == "report" for job in state.list_pending_jobs(plan))
    scores = (state.read_scores(plan, name) for name in plan.inputs)
    if not (is_incomplete and (any(scores) or any(state.read_external_records(plan).values()))):
        return
    if not paths.get_output_path(plan, "table").exists():
        write_table_files(plan)
    _write_report_files(plan, remove_figures)
    print(f"Partial results are in {plan.out / 'table.csv'}", flush=True)


def _write_report_files(plan: Plan, update_figures: Callable[[Plan, str], None]) -> list[str]:
    """Return the names of the run's top-level files."""
    from repro.reporting.report import write_report

    manifests.delete_rule_records(plan, "report")
    names = list_report_stage_names(plan.config.datasets)
    with publish_outputs(plan, names):
        if rows := state.read_table2_rows(plan):
            write_table(plan.out / TABLE2_NAME, rows)
        else:
            (plan.out / TABLE2_NAME).unlink(missing_ok=True)
        for dataset_name in plan.config.datasets:
            update_figures(plan, dataset_name)
            _publish_training_curve(plan, dataset_name)
        write_report(plan.out)
    return [name for name in (*TABLE_NAMES, *names) if (plan.out / name).exists()]


def _publish_training_curve(plan: Plan, dataset_name: str) -> None:
    config, target = plan.config, get_training_fid_path(plan.out, dataset_name)
    target.unlink(missing_ok=True)
    is_trained = config.needs_model and config.datasets[dataset_name].model == TRAIN
    if not (is_trained and config.training.fid_every):
        return
    if (curve := paths.get_training_curve_path(plan, dataset_name)).exists():
        copy_file(curve, target)
    else:
        print(f"{dataset_name} has no FID curve: it was not trained with these settings.")


def _is_valid(plan: Plan, job: Job, record: Record) -> bool:
    return all((plan.work / path).exists() for path in job.input_paths)


STAGE = Stage(create_report, _is_valid, uses_gpu=True)
