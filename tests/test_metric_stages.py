"""The optional metrics and FID during training, through the workflow's stages."""

import numpy as np
import pandas as pd
import pytest
import torch
from support import random_images, run_stages, tiny_plan
from torch_fidelity.metric_isc import isc_features_to_metric
from torch_fidelity.metric_prc import prc_features_to_metric

from repro.core.errors import InputError
from repro.scoring.features import FeatureExtractor
from repro.workflow.stages.stage import run_job

ALL_METRICS = {"metric": "inception", "inception_score": True, "precision_recall": True}


@pytest.fixture
def external_settings(tmp_path):
    """Two sets from one distribution, so that precision and recall are neither 0 nor 1."""
    np.savez(tmp_path / "reference.npz", images=random_images(50, 4, 1))
    np.savez(tmp_path / "samples.npz", images=random_images(40, 4, 1, seed=1))
    return {
        "only": ["mine"],
        "datasets": {"mine": {"reference": str(tmp_path / "reference.npz")}},
        "grid": {"cells": [{"eta": 0, "steps": 2, "samples": str(tmp_path / "samples.npz")}]},
        "sampling": {"n": 40},
        "scoring": {"metric": "inception"},
    }


def test_added_metrics_match_torch_fidelity_and_reuse_features(
    tmp_path, external_settings, pixels_as_inception, monkeypatch
):
    classifier = np.random.default_rng(0).normal(size=(10, 16)).astype("float32")
    monkeypatch.setattr(FeatureExtractor, "classifier", classifier)
    run_stages(tiny_plan(tmp_path / "out", external_settings))
    assert "feature_recall" not in pd.read_csv(tmp_path / "out" / "table.csv")
    pixels_as_inception.clear()

    def read_metrics():
        run_stages(tiny_plan(tmp_path / "out", external_settings, {"scoring": ALL_METRICS}))
        columns = ["inception_score", "feature_precision", "feature_recall"]
        return pd.read_csv(tmp_path / "out" / "table.csv").loc[0, columns].tolist()

    samples, reference = (
        torch.from_numpy(np.load(tmp_path / name)["images"]).flatten(1) / 255
        for name in ("samples.npz", "reference.npz")
    )
    stock = prc_features_to_metric(samples, reference, verbose=False)
    stock |= isc_features_to_metric(samples @ torch.from_numpy(classifier).T)
    expected = [stock["inception_score_mean"], stock["precision"], stock["recall"]]
    assert expected[1] != expected[2]
    assert read_metrics() == pytest.approx(expected, abs=1e-4) and not pixels_as_inception

    (radii_path,) = tmp_path.glob("out/work/references/*.radii.npz")
    radii_path.write_bytes(radii_path.read_bytes()[:-200])
    for path in tmp_path.glob("out/work/external/*.json"):
        path.unlink()
    assert read_metrics() == pytest.approx(expected, abs=1e-4)


def test_missing_classifier_stops_the_reference_job(tmp_path, seeded_inception):
    weights = torch.load(seeded_inception)
    weights["fc.weight"].zero_()
    torch.save(weights, tmp_path / "weights.pth")
    scoring = ALL_METRICS | {"inception_weights": str(tmp_path / "weights.pth")}
    plan = tiny_plan(tmp_path / "out", {"scoring": scoring})
    with pytest.raises(InputError, match="needs a classifier"):
        run_job(plan, plan.get_job("reference", "digits"))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"scoring": {"inception_score": True}}, "inception_score requires metric: inception"),
        ({"scoring": ALL_METRICS, "sampling": {"n": 19}}, "needs 20 samples per cell, not 19"),
        ({"training": {"fid_every": 1, "fid_steps": 1001}}, "fid_steps is 1001"),
    ],
)
def test_invalid_metric_settings_are_rejected(tmp_path, settings, cause):
    with pytest.raises(InputError, match=cause):
        tiny_plan(tmp_path / "out", settings)


def test_training_curve_ends_at_the_cell_and_is_dropped_when_stale(tmp_path, finished_run, capsys):
    def run_with_report(sample_count):
        training = {"fid_every": 2, "fid_samples": sample_count, "fid_steps": 2}
        run_stages(tiny_plan(tmp_path, {"training": training}), report=True)

    run_with_report(20)
    curve, table = (pd.read_csv(tmp_path / n) for n in ("digits-training-fid.csv", "table.csv"))
    assert curve["step"].tolist() == [2, 3]
    assert curve["fid"].iloc[-1] == pytest.approx(table["fid"][0], rel=1e-3)
    assert table["weights_sha256"].equals(pd.read_csv(finished_run / "table.csv")["weights_sha256"])
    assert "during training" in (tmp_path / "report.html").read_text()

    run_with_report(30)
    assert not [*tmp_path.glob("*-training-fid.*")]
    assert "digits has no FID curve" in capsys.readouterr().out
