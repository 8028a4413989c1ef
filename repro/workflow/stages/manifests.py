"""Writes and validates job records.

Snakemake deletes a job's outputs when the job starts or fails. The declared output is therefore a
manifest, and the resumable files that it lists are not declared.
"""

from collections.abc import Callable
from pathlib import Path

from repro.core.types import Cell, Record
from repro.storage.files import write_record
from repro.storage.shards import ShardStore
from repro.workflow.planning import migrations
from repro.workflow.planning.graph import OUTPUT_PATTERNS
from repro.workflow.planning.jobs import Job
from repro.workflow.planning.plan import Plan
from repro.workflow.planning.state import collect_cells, list_unscored_cells
from repro.workflow.planning.stores import has_model, read_model_id, read_precision


def write_manifest(plan: Plan, job: Job, files: list[Path], record: Record) -> None:
    names = [str(p.relative_to(plan.work) if p.is_relative_to(plan.work) else p) for p in files]
    write_record(plan.work / job.output, record | {"files": names})


def write_shard_manifest(
    plan: Plan, job: Job, get_store: Callable[[Plan, str, Cell, int], ShardStore]
) -> None:
    cells = list_unscored_cells(plan, job)
    record = {
        "model": {"id": read_model_id(plan, job.model_name)},
        "precision": read_precision(plan, job.model_name),
        "cells": [cell._asdict() for cell in cells],
    }
    stores = (get_store(plan, job.model_name, cell, job.seed) for cell in cells)
    write_manifest(plan, job, [path for s in stores for _, path in s.list_shards(job.rows)], record)


def is_shard_manifest_valid(plan: Plan, job: Job, record: Record) -> bool:
    if not matches_model_and_precision(plan, job, record):
        return False
    if migrations.is_legacy_shard_manifest(record):
        return True
    return collect_cells(record["cells"]).issuperset(list_unscored_cells(plan, job))


def matches_model(plan: Plan, job: Job, record: Record) -> bool:
    """A record stays valid if the model has been deleted."""
    if not has_model(plan, job.model_name):
        return True
    return bool(record["model"]["id"] == read_model_id(plan, job.model_name))


def matches_model_and_precision(plan: Plan, job: Job, record: Record) -> bool:
    precision = migrations.get_recorded_precision(record, plan.nominal_precision)
    return matches_model(plan, job, record) and precision == read_precision(plan, job.model_name)


def delete_rule_records(plan: Plan, rule: str) -> None:
    """Delete the rule's records for all settings, before it overwrites a top-level file."""
    for path in plan.work.glob(OUTPUT_PATTERNS[rule].format(job="*")):
        path.unlink()
