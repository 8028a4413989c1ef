"""The screen stage: scores cells at growing sample counts, and stops those that fail."""

from itertools import product

from repro.core.types import Cell, Record
from repro.storage.files import write_record
from repro.verification import paper
from repro.verification.verdict import Verdict, judge_row
from repro.workflow.planning import state
from repro.workflow.planning.jobs import Job
from repro.workflow.planning.plan import Plan
from repro.workflow.stages import manifests
from repro.workflow.stages.cells import CellPipeline
from repro.workflow.stages.discarding import discard_scores
from repro.workflow.stages.stage import Stage


def screen_cells(plan: Plan, job: Job) -> None:
    """The output record has the scores of the stopped cells, which later jobs skip."""
    model_name, pipeline = job.model_name, CellPipeline(plan, job.model_name)
    completed_cells = state.find_completed_cells(plan, model_name)
    active_cells = [
        c for c in job.cells if (job.dataset_name, c) in paper.FID and c not in completed_cells
    ]
    stopped_scores: list[Record] = []
    nfe = plan.inputs[model_name].calls
    rounds = product({cell.steps for cell in active_cells}, plan.config.sampling.screening_rounds)
    for _, steps, n in sorted((nfe[steps] * n, steps, n) for steps, n in rounds):
        cells = [cell for cell in active_cells if cell.steps == steps]
        for seed in plan.seeds:
            unscored_cells = pipeline.filter_unscored(cells, seed, n)
            pipeline.generate_samples(unscored_cells, seed, n)
            pipeline.extract_features(unscored_cells, seed, n)
        for cell in cells:
            scores = [pipeline.score_cell(cell, seed, n) for seed in plan.seeds]
            if _judge_cell(pipeline, cell, scores) == Verdict.FAIL:
                active_cells.remove(cell)
                stopped_scores += scores
    write_record(plan.work / job.output, {"cells": stopped_scores, **pipeline.read_provenance()})


def _judge_cell(pipeline: CellPipeline, cell: Cell, scores: list[Record]) -> Verdict:
    from repro.workflow.stages.rows import build_table_rows, convert_to_row

    plan, model_name = pipeline.plan, pipeline.model_name
    (row,) = build_table_rows(plan, model_name, [cell], scores, pipeline.read_provenance())
    judgement = judge_row(convert_to_row(row))
    print(f"{model_name}, {cell}: {judgement.verdict}: {judgement.reason}", flush=True)
    return judgement.verdict


def _is_valid(plan: Plan, job: Job, record: Record) -> bool:
    if not manifests.matches_model_and_precision(plan, job, record):
        return False
    stopped_cells = state.collect_cells(record["cells"])
    return stopped_cells.isdisjoint(state.find_completed_cells(plan, job.model_name))


STAGE = Stage(
    screen_cells,
    _is_valid,
    discard_results=discard_scores,
    uses_gpu=True,
    waits_for_preflight=True,
)
