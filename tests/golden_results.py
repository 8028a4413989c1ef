"""A small result of each component in `repro.revisions`, and its recorded values by revision.

`python tests/golden_results.py` records the revisions that have no values yet.
"""

import json
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from PIL import Image
from support import GOLDEN, ROOT, random_images, run_stages, save_pngs, tiny_plan

from repro.benchmarking.seeded import save_seeded_inception
from repro.core.types import Cell
from repro.data.celeba import _crop_and_resize
from repro.data.sources import open_images
from repro.models.store import open_model, open_saved_model
from repro.revisions import get_revision
from repro.scoring.estimate import estimate_fid
from repro.scoring.inception import Inception
from repro.scoring.statistics import compute_frechet_distance, compute_statistics
from repro.workflow.planning import paths, stores

GOLDEN_RESULTS = GOLDEN / "revisions.json"
STORED = ROOT / "tests" / "formats" / "1-0.5.1"
SETTINGS = {
    "only": ["digits", "trained"],
    "datasets": {
        "digits": {"model": str(STORED / "model"), "spacing": "quadratic"},
        "trained": {
            "images": str(STORED / "images.npz"),
            "network": {"channels": [4], "blocks": 1, "attention_at": [], "groups": 2},
        },
    },
    "device": "cpu",
    "grid": {"eta": [0, 0.5, "hat"], "steps": [3], "samplers": ["DPM-Solver++", "UniPC"]},
    "sampling": {"n": 12, "precision": "float32"},
    "table2": {"n": 4, "steps": [2]},
    "training": {"learning_rate": 0.01, "precision": "float32", "dropout": 0},
}


def compute_results(directory):
    """Return a flat list of numbers for each component."""
    plan = tiny_plan(directory / "run", SETTINGS)
    run_stages(plan)

    def read_row_means(store, *rows):
        arrays = [store("digits", Cell(row, 3)).create_reader(12)(range(12)) for row in rows]
        weights = np.linspace(1, 2, arrays[0][0].size)  # so that the order of pixels matters
        return [array.reshape(12, -1) @ weights / len(weights) for array in arrays]

    table, reference = pd.read_csv(plan.out / "table.csv"), paths.get_reference_path(plan, "digits")
    reference = np.load(reference.with_suffix(".npz"))
    losses = pd.read_csv(paths.get_model_path(plan, "trained").with_name("loss.csv"))["loss"]
    unet = open_saved_model(paths.get_model_path(plan, "trained").parent).unet
    features = np.random.default_rng(0).normal(size=(1000, 6))
    halves = [
        compute_statistics(half.__getitem__, 500) for half in (features[:500], features[500:] * 2)
    ]
    estimate = estimate_fid(features[:500], halves[1].mu, halves[1].sigma)
    aligned_image = Image.fromarray(random_images(1, size=218)[0, :, :178])
    inception = Inception(save_seeded_inception(directory / "inception.pth"))
    np.save(directory / "floats.npy", random_images(2).astype("float32") / 127.5 - 1)
    results = {
        "images": [
            np.asarray(_crop_and_resize(aligned_image))[::63, ::21],
            open_images(directory / "floats.npy").read([1])[0, 0],
            open_images(save_pngs(directory / "pngs", random_images(2))).read([1])[0, 0],
        ],
        "loader": [
            open_model(str(STORED / "model")).unet.conv_in.weight.detach()[0],
            open_model(str(min(plan.work.glob("training/*/*.pt")))).unet.conv_in.weight.detach()[0],
        ],
        "sampler": read_row_means(partial(stores.get_sample_store, plan), 0.0, 0.5, "hat"),
        "solvers": read_row_means(partial(stores.get_sample_store, plan), "DPM-Solver++", "UniPC"),
        "encoder": [pd.read_csv(plan.out / "table2.csv")[["error", "standard_error"]]],
        "training": [losses, unet.conv_out.weight.detach().norm(), unet.conv_in.weight.detach()[0]],
        "pixels": read_row_means(partial(stores.get_feature_store, plan), 0.0),
        "inception": [next(inception.features([random_images(1)])).reshape(16, -1).mean(axis=1)],
        "statistics": [reference["mu"][:8], reference["sigma"][27, 24:32]],
        "scores": [
            table.query("dataset == 'digits'")[["fid", "standard_error"]],
            [compute_frechet_distance(*halves), estimate.value, estimate.low, estimate.high],
        ],
    }
    return {
        component: [float(f"{value:.7g}") for part in parts for value in np.ravel(part)]
        for component, parts in results.items()
    }


def get_golden_key(component):
    return f"{component} {get_revision(component)}"


if __name__ == "__main__":
    with TemporaryDirectory() as directory:
        current = {get_golden_key(c): v for c, v in compute_results(Path(directory)).items()}
    recorded = current | json.loads(GOLDEN_RESULTS.read_text())
    lines = [f" {json.dumps(key)}: {json.dumps(recorded[key])}" for key in sorted(recorded)]
    GOLDEN_RESULTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
