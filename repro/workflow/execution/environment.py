"""Passes the plan to Snakemake and to its jobs through environment variables."""

import json
import os
from pathlib import Path

from repro.storage.files import CACHE_VARIABLE, get_cache_directory, write_text
from repro.workflow.planning.plan import Plan
from repro.workflow.planning.plan_files import read_plan, write_plan

# As a rule parameter, any change to the plan would make Snakemake rerun every job.
PLAN_VARIABLE = "DDIM_REPRO_PLAN"
# The stored plan has no credentials, so jobs get each model's complete URL from the environment.
_URLS_VARIABLE = "DDIM_REPRO_URLS"


def publish_plan(plan: Plan) -> dict[str, str]:
    """Write the plan to `work/`, and return the environment variables that jobs need."""
    path = write_plan(plan)
    write_text(plan.work / ".gitignore", "*\n")
    urls = {
        dataset_name: sources
        for dataset_name, dataset in plan.config.datasets.items()
        if "://"
        in str(sources := dataset.model_dump(include={"model", "init_from", "other_models"}))
    }
    return {
        PLAN_VARIABLE: str(path),
        _URLS_VARIABLE: json.dumps(urls),
        CACHE_VARIABLE: str(get_cache_directory()),  # absolute, because jobs run in `work/`
    }


def read_published_plan() -> Plan:
    urls = json.loads(os.environ.get(_URLS_VARIABLE, "{}"))
    return read_plan(Path(os.environ[PLAN_VARIABLE]), urls)
