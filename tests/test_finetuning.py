"""Training from existing weights, and the conditions under which the result can pass."""

import numpy as np
import pandas as pd
import pytest
import torch
from diffusers import DDPMScheduler
from support import HUB_MODEL, random_images, run_stages, save_tiny_pipeline, tiny_plan

from repro.config.loader import load_config
from repro.config.schema import Training
from repro.core.errors import InputError
from repro.data.images import wrap_pixels
from repro.models.store import open_model
from repro.training import recipe
from repro.training.batches import draw_batch
from repro.training.trainer import Trainer
from repro.workflow.execution.cost_estimate import print_cost_estimate
from repro.workflow.planning import paths

CPU = torch.device("cpu")


@pytest.fixture
def plan_fine_tuning(tmp_path, tiny_model):
    np.savez(tmp_path / "images.npz", images=random_images(10))

    def plan_fine_tuning(name, source=tiny_model, **training):
        dataset = {"images": str(tmp_path / "images.npz"), "init_from": str(source)}
        settings = {"datasets": {"digits": dataset}, "grid": {"eta": [0], "steps": [2]}}
        return tiny_plan(tmp_path / name, settings, {"training": training})

    return plan_fine_tuning


def load_trained_model(plan):
    run_stages(plan)
    return open_model(str(paths.get_model_path(plan, "digits").parent))


def test_average_is_uniform_after_the_warmup_and_then_exponential(tiny_model):
    model = open_model(str(tiny_model))
    settings = Training(batch_size=4, warmup_steps=1, ema_decay=0.75, learning_rate=1e-2)
    trainer = Trainer(model.spec, settings, 0, CPU, model.unet.state_dict())
    assert torch.equal(trainer.unet.conv_out.weight, model.unet.conv_out.weight)
    weights, averages = [], []
    for _ in range(7):
        trainer.run_step(wrap_pixels(random_images(8)))
        weights.append(trainer.unet.conv_out.weight.detach().clone())
        averages.append(trainer.ema.conv_out.weight.clone())
    torch.testing.assert_close(averages[5], torch.stack(weights[2:6]).mean(0))
    torch.testing.assert_close(averages[6], 0.75 * averages[5] + 0.25 * weights[6])


@pytest.mark.parametrize("prediction_type", ["epsilon", "v_prediction", "sample"])
def test_loss_has_the_target_that_diffusers_uses(prediction_type):
    scheduler = DDPMScheduler()
    batch = draw_batch(
        wrap_pixels(random_images(4)), Training(batch_size=4), 0, 0, range(4), 99, CPU
    )
    x_0, t, eps = batch
    targets = {"epsilon": eps, "v_prediction": scheduler.get_velocity(x_0, eps, t), "sample": x_0}
    loss = recipe.compute_loss(lambda x, t: x, batch, scheduler.alphas_cumprod, prediction_type)
    expected = (scheduler.add_noise(x_0, eps, t) - targets[prediction_type]).square().mean()
    torch.testing.assert_close(loss, expected)


def test_stratified_timesteps_cover_each_interval_once():
    settings, images = (
        Training(batch_size=8, stratified_timesteps=True),
        wrap_pixels(random_images(4)),
    )
    t = torch.stack([draw_batch(images, settings, 0, s, range(8), 1000, CPU).t for s in range(50)])
    assert (t.sort().values // 125 == torch.arange(8)).all() and len(t.unique()) > 250


def test_fine_tuning_extends_bit_for_bit_and_is_labelled(plan_fine_tuning, tiny_model, monkeypatch):
    expected = load_trained_model(plan_fine_tuning("unbroken", steps=4))
    run_stages(plan_fine_tuning("extended", steps=2))
    steps, original_run_step = [], Trainer.run_step
    monkeypatch.setattr(
        Trainer, "run_step", lambda t, x: steps.append(t.step) or original_run_step(t, x)
    )
    found = load_trained_model(plan := plan_fine_tuning("extended", steps=4))
    assert steps == [2, 3] and found.record["tensors_sha256"] == expected.record["tensors_sha256"]
    change = found.unet.conv_out.weight - open_model(str(tiny_model)).unet.conv_out.weight
    assert 0 < change.abs().max() < 4 * 2e-4 * 1.5  # Adam moves a weight by about its rate a step

    row = pd.read_csv(plan.out / "table.csv").iloc[0]
    assert (row["weights"], row["initial_weights"]) == ("fine-tuned", "other")
    run_stages(plan, report=True)
    for name in ("table.md", "table.tex", "report.html"):
        assert "from other weights for 4 steps at batch size 4" in (plan.out / name).read_text()


def test_other_initial_weights_start_another_training(plan_fine_tuning, tmp_path):
    first = load_trained_model(plan_fine_tuning("run"))
    save_tiny_pipeline(tmp_path / "other", {"prediction_type": "v_prediction"}, seed=1)
    second = load_trained_model(plan_fine_tuning("run", tmp_path / "other"))
    assert first.record["initial_tensors_sha256"] != second.record["initial_tensors_sha256"]
    assert second.spec.scheduler["prediction_type"] == "v_prediction"
    assert len([*tmp_path.glob("run/work/training/*")]) == 2


def test_invalid_init_from_is_rejected(tmp_path, tiny_model):
    with pytest.raises(InputError, match="has 3 channels, but the training images have 1"):
        tiny_plan(tmp_path, {"datasets": {"digits": {"init_from": str(tiny_model)}}})
    with pytest.raises(InputError, match="init_from requires model: train"):
        load_config(["published"], [f"datasets.cifar10.init_from={HUB_MODEL}"])


def test_warmup_is_short_only_with_init_from():
    recipes = [load_config([name]).get_training("cifar10") for name in ("paper", "finetune")]
    assert [(r.steps, r.warmup_steps) for r in recipes] == [(800_000, 5000), (20_000, 200)]
    assert recipes[0].get_recipe("steps", "warmup_steps") == recipes[1].get_recipe(
        "steps", "warmup_steps"
    )


@pytest.mark.parametrize("is_trained", [False, True])
def test_unused_training_settings_point_to_init_from(tmp_path, tiny_model, capsys, is_trained):
    np.savez(images := tmp_path / "images.npz", images=random_images(4))
    dataset = {"images": str(images), "model": "train" if is_trained else str(tiny_model)}
    print_cost_estimate(tiny_plan(tmp_path / "run", {"datasets": {"digits": dataset}}))
    assert ("init_from" in capsys.readouterr().out) != is_trained


@pytest.mark.parametrize(
    ("initial_weights", "training_images", "fid", "status"),
    [
        (HUB_MODEL, "training set", 14.69, 0),
        (HUB_MODEL, "training set", 14.70, 1),
        (HUB_MODEL, "other", 13.36, 3),
        ("other", "training set", 13.36, 3),
        ("", "", 13.36, 3),
    ],
)
def test_only_the_public_weights_on_official_images_pass(
    cli, tmp_path, initial_weights, training_images, fid, status
):
    row = {"dataset": "cifar10", "eta": 0, "steps": 10, "n": 50_000, "fid": fid}
    row |= {"weights": "fine-tuned", "initial_weights": initial_weights}
    row |= {"training_images": training_images, "training_steps": 20_000}
    pd.DataFrame([row | {"training_batch_size": 128}]).to_csv(tmp_path / "table.csv", index=False)
    outcome = cli("check", tmp_path / "table.csv")
    assert outcome.status == status and "for 20,000 steps at batch size 128" in outcome.out


def test_training_seed_keeps_the_model_when_the_sampling_seed_changes(tmp_path):
    def run(settings):
        plan = tiny_plan(tmp_path, {"grid": {"eta": [0], "steps": [2]}}, settings)
        rules = run_stages(plan)
        row = pd.read_csv(tmp_path / "table.csv").iloc[0]
        return "train" in rules, row["seed"], row["weights_sha256"], row["fid"]

    _, _, weights, fid = run({"seed": 3})
    *resampled, resampled_fid = run({"seed": 4, "training": {"seed": 3}})
    assert resampled == [False, 4, weights] and resampled_fid != fid
    assert run({"seed": 4, "training": {"seed": 0}})[2] not in (weights, run({"seed": 4})[2])
