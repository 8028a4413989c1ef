"""`ddim-repro status`: prints a run's progress and its remaining time, and changes no result."""

from collections.abc import Iterator
from pathlib import Path

from rich import box
from rich.table import Table

from repro.core.errors import InputError
from repro.core.types import Cell, format_row_label, get_row_sort_key
from repro.reporting.console import create_console
from repro.storage.npz import read_npz_record
from repro.storage.shards import ShardStore, is_valid_shard
from repro.workflow.execution.cost_estimate import (
    RunCost,
    estimate_run_cost,
    estimate_unit_flop,
    format_duration,
    format_remaining_work,
)
from repro.workflow.execution.run_lock import list_active_processes
from repro.workflow.planning import state, stores
from repro.workflow.planning.labels import get_row_labels
from repro.workflow.planning.plan import Plan
from repro.workflow.planning.plan_files import LATEST_PLAN, read_latest_plan


def show_status(out: Path | None) -> None:
    """Without `out`, show every run under results/."""
    runs = [out] if out else [p.parents[1] for p in Path().glob(f"results/*/work/{LATEST_PLAN}")]
    if not runs:
        raise InputError("no run has started under results/; pass a run's output directory")
    for run in sorted(runs):
        _print_run_status(read_latest_plan(run))


def _print_run_status(plan: Plan) -> None:
    console, pending_jobs = create_console(), state.list_pending_jobs(plan)
    processes = list_active_processes(plan.work)
    activity = "running" if processes else "stopped; the same command resumes it"
    console.print(
        f"{plan.out}: {activity if pending_jobs else 'finished'}", style="bold", soft_wrap=True
    )
    for process in processes:
        console.print(f"  {process}")
    for model_name in plan.inputs if plan.config.needs_model else ():
        is_trained = plan.get_model_rule(model_name) == "train"
        if is_trained and not stores.has_model(plan, model_name):
            step = state.read_training_progress(plan, model_name).get("step", 0)
            console.print(
                f"{model_name}: {step:,} of {plan.config.training.steps:,} training steps saved"
            )
        console.print(_build_progress_table(plan, model_name))
    for cell, record in state.read_external_records(plan).items():
        console.print(f"{cell}, from external samples: {'done' if record else 'pending'}")
    if pending_jobs:
        cost = estimate_run_cost(plan)
        console.print(
            format_remaining_work(len(pending_jobs), cost),
            _format_remaining_time(plan, cost),
            sep="\n",
            soft_wrap=True,
        )


def _build_progress_table(plan: Plan, model_name: str) -> Table:
    cells, entries = plan.config.grid.list_cells(), _describe_cell_progress(plan, model_name)
    labels = get_row_labels(plan.config.grid)
    columns = sorted({cell.steps for cell in cells})
    table = Table(model_name, box=box.SIMPLE_HEAD, show_edge=False)
    for steps in columns:
        table.add_column(f"S = {steps}", justify="right", overflow="fold")
    for row in sorted({cell.eta for cell in cells}, key=get_row_sort_key):
        table.add_row(
            format_row_label(labels.get(row, row)),
            *(entries.get(Cell(row, steps), "") for steps in columns),
        )
    return table


def _describe_cell_progress(plan: Plan, model_name: str) -> dict[Cell, str]:
    n, entries = plan.config.sampling.n, {}
    scores = state.read_scores(plan, model_name)
    for cell in plan.config.grid.list_cells():
        cell_scores = [score for score in scores if state.get_cell(score) == cell]
        if any("failure" in score for score in cell_scores):
            entries[cell] = "failed"
        elif len(cell_scores) == len(plan.seeds):
            entries[cell] = "done" if cell_scores[0]["n"] == n else "stopped"
        else:
            seeds = plan.seeds if stores.has_model(plan, model_name) else ()
            stored_count = sum(
                stores.get_sample_store(plan, model_name, cell, seed).count_stored(n)
                for seed in seeds
            )
            entries[cell] = f"{100 * stored_count // (n * len(plan.seeds))}%"
    return entries


def _format_remaining_time(plan: Plan, cost: RunCost) -> str:
    """A stage without a measured rate is assumed to have the highest measured rate."""
    model_names = plan.inputs if plan.config.needs_model else {}
    rates = dict(rate for model_name in model_names for rate in _read_flop_rates(plan, model_name))
    if not rates:
        return "Time left: unknown until a checkpoint or a shard is saved"
    seconds = sum(
        flop / rates.get(kind, max(rates.values())) / (1 if kind == "train" else plan.workers)
        for kind, flop in cost.flop.items()
    )
    is_extrapolated = any(flop and kind not in rates for kind, flop in cost.flop.items())
    qualifier = "very roughly" if is_extrapolated else "about"
    return f"Time left: {qualifier} {format_duration(seconds)} of work"


def _read_flop_rates(plan: Plan, model_name: str) -> Iterator[tuple[str, float]]:
    """Yield the FLOP/s of one job of each stage, from the latest checkpoint and shards."""
    flop = estimate_unit_flop(plan, model_name)
    if progress := state.read_training_progress(plan, model_name):
        yield "train", flop["train"] / progress["seconds_a_step"]
    cells = plan.config.grid.list_cells() if stores.has_model(plan, model_name) else []
    for kind, get_store in (
        ("sample", stores.get_sample_store),
        ("features", stores.get_feature_store),
    ):
        nfe_by_store = {
            get_store(plan, model_name, cell, seed): plan.get_nfe(model_name, cell)
            if kind == "sample"
            else 1
            for cell in cells
            for seed in plan.seeds
        }
        if flop[kind] and (rate := _read_latest_rate(nfe_by_store, plan.config.sampling.n)):
            yield kind, flop[kind] * rate


def _read_latest_rate(nfe_by_store: dict[ShardStore, int], n: int) -> float | None:
    shards = [
        (path, len(rows) * evaluations)
        for s, evaluations in nfe_by_store.items()
        for rows, path in s.list_shards(n)
    ]
    latest_shards = sorted(shards, key=lambda shard: shard[0].stat().st_mtime)[-5:]
    valid_shards = [
        (path, evaluations) for path, evaluations in latest_shards if is_valid_shard(path)
    ]
    seconds = sum(read_npz_record(path)["seconds"] for path, _ in valid_shards)
    return sum(evaluations for _, evaluations in valid_shards) / seconds if seconds else None
