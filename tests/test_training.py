import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from diffusers import DDPMScheduler, DiffusionPipeline
from support import random_images

from repro.config.schema import Training
from repro.core.architectures import build_unet_config
from repro.core.errors import ReproError
from repro.data.images import wrap_pixels
from repro.models.spec import PAPER_SCHEDULER, ModelSpec
from repro.models.store import save_model
from repro.scoring.features import FeatureExtractor
from repro.training import history
from repro.training.batches import draw_batch
from repro.training.evaluation import PeriodicEvaluation
from repro.training.run import TrainingRun, run_training
from repro.training.trainer import Trainer

CPU = torch.device("cpu")
SPEC = ModelSpec(build_unet_config((8, 8, 3), [8, 16], 1, [4], 4), PAPER_SCHEDULER)
IMAGES = random_images(10)
SETTINGS = {"steps": 6, "batch_size": 6, "warmup_steps": 2, "learning_rate": 1e-3, "processes": 1}


@pytest.fixture
def create_run(tmp_path):
    np.savez(tmp_path / "images.npz", images=IMAGES)

    def create_training_run(directory_name, **overrides):
        settings = Training(**SETTINGS | overrides)
        return TrainingRun(tmp_path / "images.npz", SPEC, settings, 0, tmp_path / directory_name)

    return create_training_run


def read_latest_state(run):
    return history.read_checkpoint(
        history.find_latest_checkpoint(run.directory, run.settings.steps)
    )


def train_and_read_state(run):
    run_training(run)
    return read_latest_state(run)


def assert_identical(a, b):
    for part in ("unet", "ema", "losses"):
        torch.testing.assert_close(a[part], b[part], rtol=0, atol=0)


def test_initialization_matches_ddpm():
    for name, weight in Trainer(SPEC, Training(), 0, CPU).unet.named_parameters():
        if name.endswith("bias"):
            assert not weight.any()
        elif weight.ndim > 1:
            fan_average = (weight.shape[0] + weight.shape[1]) * weight[0, 0].numel() / 2
            scale = 1e-10 if any(last in name for last in ("conv2", "to_out", "conv_out")) else 1
            limit = math.sqrt(3 * scale / fan_average)
            assert 0.9 * limit < weight.abs().max() <= limit * (1 + 1e-6), name


def test_steps_match_plain_diffusers_loop():
    """Warm-up, the loss's mean, clipping, Adam and the EMA, written out explicitly."""
    settings = Training(**SETTINGS | {"dropout": 0, "gradient_clip": 0.3, "ema_decay": 0.2})
    trainer, plain = (Trainer(SPEC, settings, 0, CPU) for _ in range(2))
    optimizer, images = torch.optim.Adam(plain.unet.parameters()), wrap_pixels(IMAGES)
    average = plain.unet.conv_out.weight.detach().clone()
    for step, (rate, decay) in enumerate([(5e-4, 0.1), (1e-3, 2 / 11), (1e-3, 0.2), (1e-3, 0.2)]):
        trainer.run_step(images)
        x_0, t, eps = draw_batch(images, settings, 0, step, range(6), 1000, CPU)
        prediction = plain.unet(DDPMScheduler().add_noise(x_0, eps, t), t).sample
        loss = torch.nn.functional.mse_loss(prediction, eps)
        optimizer.zero_grad()
        loss.backward()
        assert torch.nn.utils.clip_grad_norm_(plain.unet.parameters(), 0.3) > 0.3
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        average = decay * average + (1 - decay) * plain.unet.conv_out.weight.detach()
        assert trainer.collect_losses()[-1] == pytest.approx(loss.item(), rel=1e-5)
    torch.testing.assert_close(trainer.ema.conv_out.weight, average, rtol=0, atol=1e-6)


@pytest.mark.parametrize("flips", [True, False])
def test_epoch_draws_each_image_once_and_flips_half(flips):
    settings = Training(batch_size=400, flips=flips)
    x_0, t, _ = draw_batch(wrap_pixels(IMAGES), settings, 0, 1, range(400), 1000, CPU)
    drawn = ((x_0 + 1) * 127.5).round().permute(0, 2, 3, 1).numpy()
    original_and_flipped = np.concatenate([IMAGES, IMAGES[:, :, ::-1]])
    matches = (drawn[:, None] == original_and_flipped).all(axis=(2, 3, 4)).nonzero()[1]
    epochs = matches.reshape(40, 10) % 10
    assert (np.sort(epochs) == np.arange(10)).all() and len(np.unique(epochs, axis=0)) == 40
    assert (matches >= 10).mean() == (pytest.approx(0.5, abs=0.1) if flips else 0)
    assert t.min() < 20 and t.max() > 980


def test_dropout_is_enabled_during_training(create_run):
    assert not torch.equal(
        *(train_and_read_state(create_run(str(p), dropout=p))["losses"] for p in (0, 0.5))
    )


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_interrupted_training_resumes_bit_identically(create_run, monkeypatch, precision):
    stopped = create_run("stopped", checkpoint_minutes=0, preview_every=2, precision=precision)
    original_run_step = Trainer.run_step

    def interrupt_at_step_3(trainer, images):
        if trainer.step == 3:
            raise KeyboardInterrupt
        original_run_step(trainer, images)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "run_step", interrupt_at_step_3)
        run_training(stopped)
    previous, last = sorted(stopped.directory.glob("*.pt"))
    assert (previous.name, last.name) == ("step-0000002.pt", "step-0000003.pt")
    if precision == "float32":  # a corrupt last checkpoint falls back to the previous one
        last.write_bytes(last.read_bytes()[:5000] + b"?" * 100 + last.read_bytes()[5100:])
    assert_identical(
        train_and_read_state(stopped),
        train_and_read_state(create_run("uninterrupted", precision=precision)),
    )
    assert len([*stopped.directory.glob("samples-*.png")]) == 3


def test_training_saves_and_exits_before_the_time_limit(create_run, monkeypatch):
    run = create_run("limited", steps=3)
    with monkeypatch.context() as patch:
        patch.setattr("repro.training.run.get_stop_time", lambda: 0)
        for step in (1, 2):
            with pytest.raises(ReproError, match=f"step {step} of 3 .* time limit"):
                run_training(run)
            assert len(read_latest_state(run)["losses"]) == step
        run_training(run)  # the last step completes the training, even past the stop time
    assert_identical(read_latest_state(run), train_and_read_state(create_run("unlimited", steps=3)))


def test_resumed_training_keeps_initial_precision(create_run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("repro.training.trainer.resolve_training_precision", lambda *_: "float16")
        run_training(create_run("resumed", steps=2))
    assert_identical(
        train_and_read_state(create_run("resumed")),
        train_and_read_state(create_run("float16", precision="float16")),
    )


def test_changing_step_count_reuses_and_keeps_checkpoints(create_run, monkeypatch):
    uninterrupted = train_and_read_state(create_run("uninterrupted"))
    run_training(create_run("extended", steps=4))
    executed_steps, original_run_step = [], Trainer.run_step
    monkeypatch.setattr(
        Trainer, "run_step", lambda t, x: executed_steps.append(t.step) or original_run_step(t, x)
    )
    assert_identical(train_and_read_state(create_run("extended")), uninterrupted)
    run_training(create_run("extended", steps=2))
    run_training(create_run("extended"))
    assert executed_steps == [4, 5, 0, 1]


@pytest.mark.parametrize(
    "split",
    [
        {"accumulation": 4},
        pytest.param({"processes": 2, "accumulation": 2}, marks=pytest.mark.slow),
    ],
)
def test_splitting_the_batch_changes_only_rounding(create_run, tmp_path, split):
    if torch.cuda.device_count() == 1:
        pytest.skip("needs no GPU, or two")
    common = {"dropout": 0, "precision": "float32", "gradient_clip": 100}
    np.savez(tmp_path / "reference.npz", mu=np.zeros(192), sigma=np.eye(192))
    evaluation = PeriodicEvaluation(4, FeatureExtractor("pixels"), tmp_path / "reference.npz", 4, 2)
    unsplit_state, split_state = (
        train_and_read_state(create_run("unsplit", **common)),
        train_and_read_state(
            replace(create_run("split", **common, **split), evaluation=evaluation)
        ),
    )
    assert pd.read_csv(tmp_path / "split" / "fid.csv")["step"].tolist() == [4, 6]
    torch.testing.assert_close(split_state["losses"], unsplit_state["losses"], rtol=1e-5, atol=0)
    # Adam's update is invariant to the gradient's scale, so compare its first moments too.
    actual, expected = (
        torch.cat([moments["exp_avg"].flatten() for moments in run["optimizer"]["state"].values()])
        for run in (split_state, unsplit_state)
    )
    assert (actual - expected).norm() < 1e-4 * expected.norm()
    torch.testing.assert_close(split_state["ema"], unsplit_state["ema"], rtol=0, atol=1e-5)


def test_non_finite_loss_raises_and_keeps_last_valid_checkpoint(create_run):
    run = create_run("diverging", learning_rate=1e30, checkpoint_minutes=0)
    with pytest.raises(ReproError, match="not finite at step 2"):
        run_training(run)
    state = read_latest_state(run)
    assert len(state["losses"]) == 1 and all(w.isfinite().all() for w in state["unet"].values())


def test_trained_model_has_ema_weights_and_loads_in_diffusers(create_run, tmp_path):
    run = create_run("run", steps=40)
    save_model(run_training(run), tmp_path / "model")
    pipeline, state = DiffusionPipeline.from_pretrained(tmp_path / "model"), read_latest_state(run)
    torch.testing.assert_close(dict(pipeline.unet.state_dict()), dict(state["ema"]), rtol=0, atol=0)
    assert not torch.equal(pipeline.unet.conv_out.weight, state["unet"]["conv_out.weight"])
    assert not pipeline.scheduler.config.clip_sample
    assert pipeline(num_inference_steps=2).images[0].size == (8, 8)
    log = pd.read_csv(run.directory / "loss.csv")
    assert log["step"].tolist() == list(range(1, 41))
    assert log["loss"][-10:].mean() < 0.8 * log["loss"][:10].mean()
