"""FID during training."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from support import random_images
from torch_fidelity.metric_fid import fid_features_to_statistics, fid_statistics_to_metric

import repro
from repro.config.schema import Training
from repro.core.architectures import build_unet_config
from repro.core.errors import InputError
from repro.diffusion.noise import generate_noise
from repro.models.denoiser import Denoiser
from repro.models.spec import PAPER_SCHEDULER, ModelSpec
from repro.scoring.features import FeatureExtractor
from repro.scoring.statistics import Statistics, write_statistics
from repro.training import history
from repro.training.evaluation import PeriodicEvaluation
from repro.training.run import TrainingRun, run_training

SPEC = ModelSpec(build_unet_config((4, 4, 1), [8, 8], 1, [], 4), PAPER_SCHEDULER)
SETTINGS = {"steps": 5, "batch_size": 4, "warmup_steps": 0, "learning_rate": 1e-2, "processes": 1}
REFERENCE = Statistics(np.full(16, 0.5), np.eye(16) / 12)


@pytest.fixture
def create_run(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "write_loss_log", lambda *_: None)  # its figure is slow
    np.savez(tmp_path / "images.npz", images=random_images(10, size=4, channels=1))
    write_statistics(reference := tmp_path / "reference.npz", REFERENCE)

    def create_training_run(directory_name, settings=None, **overrides):
        evaluation = PeriodicEvaluation(2, FeatureExtractor("pixels"), reference, 40, 2)
        return TrainingRun(
            tmp_path / "images.npz",
            SPEC,
            Training(**SETTINGS | (settings or {})),
            3,
            tmp_path / directory_name,
            evaluation=replace(evaluation, **overrides),
        )

    return create_training_run


def train_and_read_curve(run):
    run_training(run)
    return pd.read_csv(run.directory / "fid.csv", index_col="step")


def test_evaluation_keeps_training_bit_identical(create_run):
    runs = create_run("with", every=1), replace(create_run("without"), evaluation=None)
    models = [run_training(run) for run in runs]
    with_state, without_state = (
        history.read_checkpoint(run.directory / "final-0000005.pt") for run in runs
    )
    for part in ("unet", "ema", "losses"):
        torch.testing.assert_close(with_state[part], without_state[part], rtol=0, atol=0)
    torch.testing.assert_close(*(model.unet.state_dict() for model in models), rtol=0, atol=0)
    assert [(run.directory / "fid.csv").exists() for run in runs] == [True, False]


def test_row_is_torch_fidelity_distance_of_ema_samples(create_run):
    curve = train_and_read_curve(create_run("run"))
    assert curve.to_csv().startswith(
        "step,n,fid,standard_error,estimate,estimate_low,estimate_high\n"
    )
    assert curve.index.tolist() == [2, 4, 5] and (curve["n"] == 40).all()
    assert (curve["standard_error"] > 0).all() and curve["estimate"].isna().all()
    x_T = generate_noise(3, "x_T", range(40), (1, 4, 4), torch.device("cpu"))
    for step in (2, 5):
        ema = run_training(replace(create_run("plain", {"steps": step}), evaluation=None)).unet
        with torch.no_grad():
            x_0 = repro.sample(lambda x, t, ema=ema: ema.eval()(x, t).sample, x_T, [0, 500], 0)
        pixels = ((x_0 + 1) * 127.5).clamp(0, 255).round().flatten(1).double() / 255
        statistics = fid_features_to_statistics(pixels)
        (expected,) = fid_statistics_to_metric(statistics, vars(REFERENCE), False).values()
        assert curve["fid"][step] == pytest.approx(expected, rel=1e-3)


def test_inception_rows_have_estimate_from_500_samples(create_run, pixels_as_inception):
    run = create_run("run", {"steps": 1}, extractor=FeatureExtractor("inception"), n=500)
    row = train_and_read_curve(run).loc[1]
    assert row["estimate_low"] < row["estimate"] < min(row["estimate_high"], row["fid"])


def test_interrupted_evaluation_resumes_without_repeated_work(create_run, monkeypatch, evaluations):
    expected, run = train_and_read_curve(create_run("uninterrupted")), create_run("interrupted")
    compute_score = PeriodicEvaluation._compute_score

    def interrupt_at_step_4(*arguments):
        if arguments[-1].endswith("step 4"):
            raise KeyboardInterrupt
        return compute_score(*arguments)

    evaluations.clear()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(PeriodicEvaluation, "_compute_score", interrupt_at_step_4)
        run_training(run)
    assert history.find_latest_checkpoint(run.directory, 5).name == "step-0000004.pt"
    for _ in range(2):
        pd.testing.assert_frame_equal(train_and_read_curve(run), expected, check_exact=True)
    assert sum(evaluations) == 3 * 40 * 2


def test_changed_settings_never_mix_rows(create_run):
    original = train_and_read_curve(run := create_run("run"))
    for overrides in ({"n": 30}, {"sampling_steps": 3}, {"spacing": "quadratic"}):
        curve = train_and_read_curve(create_run("run", **overrides))
        assert curve.index.tolist() == [5] and curve["fid"][5] != original["fid"][5]
    assert train_and_read_curve(create_run("run", {"steps": 3})).index.tolist() == [2, 3]
    extended = train_and_read_curve(create_run("run", {"steps": 7}, every=3))
    assert extended.index.tolist() == [2, 3, 4, 5, 6, 7]
    pd.testing.assert_frame_equal(extended.loc[original.index], original, check_exact=True)
    write_statistics(run.evaluation.reference, replace(REFERENCE, mu=np.zeros(16)))
    curve = train_and_read_curve(run)
    assert curve.index.tolist() == [5] and curve["fid"][5] != original["fid"][5]


def test_other_weights_at_same_step_replace_row(create_run):
    original = train_and_read_curve(run := create_run("run"))
    (run.directory / "final-0000005.pt").unlink()
    curve = train_and_read_curve(create_run("run", {"accumulation": 2}))  # other dropout masks
    assert curve.index.tolist() == [2, 4, 5] and (curve["fid"] != original["fid"]).all()


def test_non_finite_samples_skip_row_and_training_continues(create_run, monkeypatch, capsys):
    predict, factors = Denoiser.__call__, iter([torch.nan])
    monkeypatch.setattr(Denoiser, "__call__", lambda *a: predict(*a) * next(factors, 1))
    assert train_and_read_curve(create_run("run")).index.tolist() == [4, 5]
    assert "no FID at training step 2" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"every": 0}, "every must"), ({"n": 1}, "n at least"), ({"sampling_steps": 1001}, "steps")],
)
def test_invalid_settings_are_rejected_before_training(create_run, tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        run_training(create_run("run", **overrides))
    assert not (tmp_path / "run").exists()


def test_run_is_picklable_after_extractor_loaded_network(create_run):
    extractor = FeatureExtractor("inception")
    vars(extractor)["network"] = lambda: None
    run = create_run("run", extractor=extractor)
    assert pickle.loads(pickle.dumps(run)).evaluation == run.evaluation
