"""The table stage: writes table.csv and run.json."""

from dataclasses import asdict
from importlib.metadata import version

from repro.core.types import BASELINE, DDIM, Record, get_row_sort_key
from repro.scoring.estimate import COLUMNS as ESTIMATE_COLUMNS
from repro.storage.files import hash_file, read_record, write_record, write_table
from repro.verification.diagnosis import diagnose_cells
from repro.verification.verdict import Verdict, judge_row
from repro.workflow.planning import paths, state, stores
from repro.workflow.planning.directory import TABLE_NAMES
from repro.workflow.planning.jobs import Job, get_dataset_name
from repro.workflow.planning.plan import Plan
from repro.workflow.planning.redaction import redact_settings, redact_source
from repro.workflow.stages import manifests
from repro.workflow.stages.publishing import publish_outputs
from repro.workflow.stages.scorer import Scorer
from repro.workflow.stages.scores import OPTIONAL_METRIC_COLUMNS
from repro.workflow.stages.stage import Stage

_FIRST_COLUMNS = ["dataset", "eta", "steps", "n", "fid", "paper_fid", "verdict", "reason"]
_FIRST_COLUMNS += [*ESTIMATE_COLUMNS, "course", "sampler", "evaluations"]


def create_table(plan: Plan, job: Job) -> None:
    write_record(plan.work / job.output, write_table_files(plan))


def write_table_files(plan: Plan) -> Record:
    """Return the job record, which has the hash of table.csv."""
    manifests.delete_rule_records(plan, "table")
    rows, datasets = [], {}
    for dataset_name in plan.config.datasets:
        dataset_rows, datasets[dataset_name] = _build_dataset_rows(plan, dataset_name)
        rows += dataset_rows
    optional_columns = {"model", "model_source", "sample_source", *OPTIONAL_METRIC_COLUMNS}
    omitted_columns = {"unrecognized"} | {
        column for column in optional_columns if all(row.get(column) is None for row in rows)
    }
    if plan.config.scoring.kid:
        omitted_columns -= {"kid", "kid_spread"}
    table = [
        {column: value for column, value in row.items() if column not in omitted_columns}
        for row in rows
    ]
    settings = redact_settings(plan.config)
    run_record = {"release": version("ddim-repro"), "settings": settings, "datasets": datasets}
    with publish_outputs(plan, TABLE_NAMES):
        write_record(plan.out / "run.json", run_record)
        write_table(plan.out / "table.csv", table, _FIRST_COLUMNS)
    has_failure = any(row["failure"] for row in rows)
    return {"sha256": hash_file(plan.out / "table.csv"), "failure": has_failure}


def _build_dataset_rows(plan: Plan, dataset_name: str) -> tuple[list[Record], Record]:
    """Return the judged rows of the data set, and its entry in run.json."""
    from repro.workflow.stages.rows import build_external_rows, build_table_rows

    rows, provenances, model_names = [], {}, plan.get_model_names(dataset_name)
    for label, name in model_names.items():
        columns = {
            "model": label if len(model_names) > 1 else None,
            "model_source": redact_source(plan.get_dataset(name).model),
        }
        name = plan.model_aliases.get(name, name)
        provenances[label] = _read_provenance(plan, name)
        cells, scores = plan.config.grid.list_cells(), state.read_scores(plan, name)
        model_rows = build_table_rows(plan, name, cells, scores, provenances[label])
        rows += _add_verdicts([row | columns for row in model_rows])
    rows += _add_verdicts(build_external_rows(plan, dataset_name))
    entry = provenances.pop(BASELINE, None) or _read_provenance(plan, dataset_name)
    if provenances:
        entry["other_models"] = {label: value["model"] for label, value in provenances.items()}
    return rows, entry


def _read_provenance(plan: Plan, model_name: str) -> Record:
    """Prefer a score record, because the model and the reference may have been deleted."""
    pending_outputs = {job.output for job in state.list_pending_jobs(plan)}
    for job in plan.list_jobs("fid", "external"):
        is_finished = job.output not in pending_outputs
        if (
            job.model_name == model_name
            and is_finished
            and (job.cells or not plan.config.needs_model)
        ):
            record = read_record(plan.work / job.output)
            return {key: record.get(key, {}) for key in ("model", "reference")}
    has_model = plan.config.needs_model and stores.has_model(plan, model_name)
    has_reference = paths.get_reference_path(plan, model_name).exists()
    scorer = Scorer(plan, get_dataset_name(model_name))
    return {
        "model": read_record(paths.get_model_path(plan, model_name)) if has_model else {},
        "reference": scorer.reference_columns if has_reference else {},
    }


def _add_verdicts(rows: list[Record]) -> list[Record]:
    """Sort and judge the rows of one model. The reason of a failed cell includes its diagnosis."""
    from repro.workflow.stages.rows import convert_to_row

    rows = sorted(rows, key=lambda row: (get_row_sort_key(row["eta"]), row["steps"]))
    judgements = [judge_row(convert_to_row(row)) for row in rows]
    diagnosis = diagnose_cells(judgements)
    judged_rows = []
    for measured_row, judgement in zip(rows, judgements, strict=True):
        columns = asdict(judgement)
        if judgement.verdict == Verdict.FAIL:
            causes = diagnosis.list_causes(judgement.row)
            columns["reason"] = "; ".join([judgement.reason, *causes])
        row = columns.pop("row") | columns | measured_row
        influences = " ".join(f"{value:.4g}" for value in row.pop("influences") or ())
        # Without the brackets, a spreadsheet would parse "-1 2" as a formula.
        row["influences"] = f"[{influences}]" if influences else ""
        if sampler := judgement.row.cell.sampler:
            row |= {"eta": None, "spacing": None}
        judged_rows.append(row | {"sampler": sampler or DDIM})
    return judged_rows


def _is_valid(plan: Plan, job: Job, record: Record) -> bool:
    has_files = all((plan.out / name).exists() for name in TABLE_NAMES)
    return has_files and hash_file(plan.out / "table.csv") == record["sha256"]


STAGE = Stage(create_table, _is_valid)
