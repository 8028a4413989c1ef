"""Every cache key that names stored work, for the configurations in golden/cache_keys.json."""

from support import ROOT

from repro.config.loader import load_config
from repro.data.sources import DOWNLOADS
from repro.models.sources import PUBLISHED_CHECKPOINTS
from repro.scoring.features import INCEPTION
from repro.storage.files import get_cache_directory, write_record
from repro.workflow.planning import paths, stores
from repro.workflow.planning.planner import create_plan

GOLDEN_KEYS = ROOT / "tests" / "golden" / "cache_keys.json"
# The keys of the other rules include the source of the verdicts, and their jobs take seconds.
DURABLE_RULES = ("data", "load", "train", "inception", "reference", "sample", "features", "fid")
SMALL_GRID = ["grid.eta=[0, hat]", "grid.steps=[10, 1000]", "sampling.n=1000"]
CONFIGURATIONS = {
    "demo": (["demo"], ["grid.steps=[5]"]),
    "paper": (["paper"], SMALL_GRID),
    "published": (["published"], SMALL_GRID),
    "quick": (["quick"], []),
    "float16, two seeds": (
        ["quick"],
        ["sampling.precision=float16", "seed=7", "sampling.seeds=2", "grid.eta=[0.2]"],
    ),
    "solvers, KID, two workers": (
        ["quick"],
        ["grid.samplers=[DPM-Solver++, UniPC]", "scoring.kid=true", "sampling.workers=2"],
    ),
    "another recipe": (
        ["demo"],
        ["grid.steps=[5]", "grid.eta=[1]", "training.warmup_steps=5000", "training.flips=true"],
    ),
}


def list_run_keys(configuration, output_directory):
    layers, settings = CONFIGURATIONS[configuration]
    plan = create_plan(load_config(layers, [*settings, f"out={output_directory}"]))
    key_paths = [plan.work / job.output for job in plan.jobs.values() if job.rule in DURABLE_RULES]
    for dataset_name in plan.inputs:
        write_record(paths.get_model_path(plan, dataset_name), {"id": "0123456789ab"})
        key_paths.append(paths.get_precision_path(plan, dataset_name))
        for cell in plan.config.grid.list_cells():
            key_paths.append(
                stores.get_feature_store(plan, dataset_name, cell, plan.seeds[-1]).directory
            )
            key_paths.append(stores.get_score_path(plan, dataset_name, cell, plan.seeds[-1], 1000))
    return sorted(path.relative_to(plan.work).as_posix() for path in key_paths)


def list_download_keys():
    downloads = [*DOWNLOADS.values(), *PUBLISHED_CHECKPOINTS.values(), INCEPTION]
    return sorted(
        download.path.relative_to(get_cache_directory()).as_posix() for download in downloads
    )
