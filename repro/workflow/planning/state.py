"""Read-only queries of a run's progress: its pending jobs, and its cells that need work."""

from collections.abc import Iterable
from contextlib import suppress

from repro.core.errors import InputError
from repro.core.types import Cell, Record
from repro.storage.files import read_optional_record, read_record
from repro.workflow.planning.jobs import MODEL_RULES, Job
from repro.workflow.planning.paths import get_training_progress_path
from repro.workflow.planning.plan import Plan
from repro.workflow.planning.stores import find_score_path, get_feature_store, has_model


def list_pending_jobs(plan: Plan) -> list[Job]:
    """Return the jobs that the targets require and that have not run, in topological order."""
    missing_jobs = _list_missing_jobs(plan, set())
    return _list_missing_jobs(plan, {j.model_name for j in missing_jobs if j.rule in MODEL_RULES})


def _list_missing_jobs(plan: Plan, missing_models: set[str]) -> list[Job]:
    """A rebuilt model may have other weights, so the jobs that use it count as missing."""
    required_outputs: set[str] = set()
    missing_jobs = []
    for job in reversed(plan.jobs.values()):
        is_stale = "model" in job.inputs and job.model_name in missing_models
        is_required = job.is_target or job.output in required_outputs
        if is_required and (is_stale or not (plan.work / job.output).exists()):
            required_outputs.update(job.input_paths)
            missing_jobs.append(job)
    return missing_jobs[::-1]


def get_cell(record: Record) -> Cell:
    return Cell(record["eta"], record["steps"])


def collect_cells(records: Iterable[Record]) -> set[Cell]:
    return set(map(get_cell, records))


def has_failure(record: Record) -> bool:
    return any(part.get("failure") for part in [record, *record.get("cells", [])])


def list_active_cells(plan: Plan, job: Job) -> list[Cell]:
    """Return the job's cells that screening has not stopped."""
    paths = [plan.work / path for path in job.inputs.get("screening", ())]
    scores = (score for path in paths if path.exists() for score in read_record(path)["cells"])
    stopped_cells = collect_cells(scores)
    return [cell for cell in job.cells if cell not in stopped_cells]


def list_unscored_cells(plan: Plan, job: Job) -> list[Cell]:
    return [
        cell
        for cell in list_active_cells(plan, job)
        if not find_score_path(plan, job.model_name, cell, job.seed, plan.config.sampling.n)
    ]


def find_required_rows(plan: Plan, model_name: str, cell: Cell, seed: int, rows: range) -> range:
    """Return the smallest range that contains all of `rows` that have no features."""
    gaps = get_feature_store(plan, model_name, cell, seed).find_missing(rows)
    return range(gaps[0].start, gaps[-1].stop) if gaps else range(0)


def read_scores(plan: Plan, model_name: str) -> list[Record]:
    """Return one record for each cell and seed that has a score or a failure."""
    scores, pending_outputs = [], {job.output for job in list_pending_jobs(plan)}
    for job in plan.list_jobs("screen", "fid"):
        if job.model_name != model_name:
            continue
        if job.output not in pending_outputs and (plan.work / job.output).exists():
            scores += read_record(plan.work / job.output)["cells"]
        elif job.rule == "fid":
            for cell in list_active_cells(plan, job):
                n = plan.config.sampling.n
                if path := find_score_path(plan, model_name, cell, job.seed, n):
                    scores.append(read_record(path))
    return scores


def read_external_records(plan: Plan) -> dict[Cell, Record]:
    """Return the record of each cell with external samples. It is empty until the job has run."""
    outputs = {
        plan.get_external_key(job.sample_source): job.output for job in plan.list_jobs("external")
    }
    return {
        cell: read_optional_record(plan.work / outputs[plan.get_external_key(path)])
        for cell, path in plan.config.grid.get_external_samples().items()
    }


def read_table2_rows(plan: Plan) -> list[Record]:
    paths = (plan.work / job.output for job in plan.list_jobs("table2"))
    return [row for path in paths if path.exists() for row in read_record(path)["rows"]]


def read_training_progress(plan: Plan, model_name: str) -> Record:
    """Return `step` and `seconds_a_step` of the latest checkpoint, or an empty record."""
    path = get_training_progress_path(plan, model_name)
    with suppress(InputError):
        progress = read_record(path)
        return progress if (path.parent / progress["checkpoint"]).exists() else {}
    return {}


def find_completed_cells(plan: Plan, model_name: str) -> set[Cell]:
    """Return the cells that have a score or all features at some seed. Screening skips them."""
    cells, n = set(), plan.config.sampling.n
    for job in plan.list_jobs("fid"):
        if job.model_name != model_name:
            continue
        if (plan.work / job.output).exists():
            cells |= collect_cells(read_record(plan.work / job.output)["cells"])
        for cell in job.cells if has_model(plan, model_name) else ():
            features = get_feature_store(plan, model_name, cell, job.seed)
            is_scored = find_score_path(plan, model_name, cell, job.seed, n)
            if is_scored or features.count_stored(n) == n:
                cells.add(cell)
    return cells
