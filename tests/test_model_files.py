"""Checkpoints in common wrappers, and the directories that `save_pretrained` writes."""

import argparse
import json
import shutil

import numpy as np
import pytest
import torch
from diffusers import DDPMScheduler, HeunDiscreteScheduler
from diffusers.training_utils import EMAModel
from safetensors.torch import save_file
from support import ROOT, authors_layout, edit_json, save_tiny_pipeline

from repro.core.architectures import build_paper_unet_config
from repro.core.errors import InputError
from repro.models.checkpoints import read_checkpoint
from repro.models.identity import hash_tensors
from repro.models.spec import list_weight_files, needs_new_model_key, read_model_spec
from repro.models.store import open_model, save_model

SCHEDULER = "scheduler/scheduler_config.json"
OPTIMIZER = {"state": {0: {"exp_avg": torch.zeros(1)}}, "param_groups": []}
RAW = {"temb.dense.0.weight": torch.zeros(2, 2), "conv_in.bias": torch.zeros(2)}
EMA = {name: tensor + 1 for name, tensor in RAW.items()}


def add_prefix(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def hash_model(source):
    return open_model(str(source)).record["tensors_sha256"]


@pytest.mark.parametrize(
    "content",
    [
        add_prefix("_orig_mod.module.", EMA),
        {"state_dict": add_prefix("model.", EMA) | {"betas": torch.ones(5)}, "epoch": 3},
        {"model": RAW, "ema": EMA, "optimizer": OPTIMIZER, "args": argparse.Namespace(lr=1)},
        {"ema_model": add_prefix("module.", EMA), "net_model": RAW},
        {"G": RAW, "modelEMA": EMA},
        {"non_ema": RAW, "ema": EMA},
        {"ema": add_prefix("online_model.", RAW) | add_prefix("ema_model.", EMA)},
        RAW | add_prefix("ema.", EMA),
        {"model": RAW, "ema": {"decay": 0.9, "shadow_params": list(EMA.values())}},
        add_prefix("model.", RAW) | {f"model_ema.{k.replace('.', '')}": v for k, v in EMA.items()},
        (add_prefix("module.", RAW), OPTIMIZER, 1, 1000, add_prefix("_orig_mod.", EMA)),
    ],
)
def test_ema_is_found_under_any_key_or_prefix(tmp_path, content):
    torch.save(content, tmp_path / "x.pt")
    checkpoint = read_checkpoint(tmp_path / "x.pt")
    assert {name: tensor.mean().item() for name, tensor in checkpoint.state.items()} == {
        "time_embedding.linear_1.weight": 1,
        "conv_in.bias": 1,
    }
    assert not checkpoint.is_raw


@pytest.mark.parametrize(
    ("content", "key"),
    [
        ({"ema_0.999": RAW, "ema_0.9999": EMA}, "ema_0.9999"),
        ({"student": RAW, "teacher": add_prefix("module.", EMA)}, "teacher"),
        ({"model": EMA, "ema": {"flat": torch.zeros(6)}}, "model"),
    ],
)
def test_ambiguous_checkpoint_requires_key(tmp_path, content, key):
    torch.save(content, tmp_path / "x.pt")
    with pytest.raises(InputError, match="convert --key"):
        read_checkpoint(tmp_path / "x.pt")
    assert read_checkpoint(tmp_path / "x.pt", key).state["conv_in.bias"].tolist() == [1, 1]


def test_wrapped_checkpoint_has_same_tensor_hash(tmp_path):
    state = authors_layout("cifar10") | {"conv_out.bias": torch.tensor([1.0, 2, 3])}
    torch.save(state, tmp_path / "plain.pth")
    plain = open_model(str(tmp_path / "plain.pth"))
    converted = read_checkpoint(tmp_path / "plain.pth").state
    for content, label in [
        (add_prefix("_orig_mod.", state), "other"),
        ([add_prefix("module.", state), {}, 1, 1000], "raw"),
        ({"format": 1, "losses": torch.ones(3), "unet": converted, "ema": converted}, "other"),
    ]:
        torch.save(content, tmp_path / "x.pth")
        model = open_model(str(tmp_path / "x.pth"))
        assert model.record == model.record | {
            "tensors_sha256": plain.record["tensors_sha256"],
            "weights": label,
        }
        assert model.spec.unet == build_paper_unet_config("cifar10")


def test_final_checkpoint_samples_match_trained_model(cli, tmp_path):
    work = ROOT / "tests" / "formats" / "1-0.5.1" / "run" / "work"
    (checkpoint,), (trained,) = work.glob("training/*/final-*.pt"), work.glob("trained/*")
    options = ["--steps=2", "--eta=0", "--spacing=linear", "--n=2"]
    for source, name in [(checkpoint, "a.npz"), (trained, "b.npz")]:
        assert cli("sample", "--model", source, "--out", tmp_path / name, *options).status == 0
    assert np.array_equal(*(np.load(tmp_path / name)["images"] for name in ("a.npz", "b.npz")))


def test_convert_resolves_unknown_configuration(cli, tmp_path, tiny_model):
    unet = save_tiny_pipeline(tmp_path / "expected", seed=1).unet
    save_file(add_prefix("ema.", unet.state_dict()), path := tmp_path / "x.safetensors")
    arguments = ["convert", path, "--out", tmp_path / "converted"]
    assert cli(*arguments).is_input_error("convert --config")
    assert cli(*arguments, "--config", tiny_model).status == 0
    assert hash_model(tmp_path / "converted") == hash_tensors(unet)
    assert cli(*arguments, "--config", tiny_model).is_input_error("exists")


@pytest.mark.parametrize("scheduler_directory", ["checkpoint-500", "scheduler"])
def test_training_checkpoint_directory_loads_ema(tmp_path, tiny_model, scheduler_directory):
    unet = save_tiny_pipeline(tmp_path / "expected", seed=1).unet
    checkpoint = tmp_path / "checkpoint-500"
    shutil.copytree(tiny_model / "unet", checkpoint / "unet")
    ema = EMAModel(unet.parameters(), model_cls=type(unet), model_config=unet.config)
    ema.save_pretrained(checkpoint / "unet_ema")
    DDPMScheduler().save_pretrained(tmp_path / scheduler_directory)
    assert hash_model(checkpoint) == hash_tensors(unet)
    assert [path.parent.name for path in list_weight_files(checkpoint)] == ["unet_ema"]
    assert needs_new_model_key(checkpoint) and not needs_new_model_key(tiny_model)


@pytest.mark.parametrize("variant", [None, "fp16"])
@pytest.mark.parametrize("safe_serialization", [True, False])
@pytest.mark.parametrize("max_shard_size", ["10GB", "20KB"])
def test_model_loads_with_any_save_pretrained_options(
    tmp_path, variant, safe_serialization, max_shard_size
):
    unet = save_tiny_pipeline(tmp_path).unet.half()
    shutil.rmtree(tmp_path / "unet")
    unet.save_pretrained(
        tmp_path / "unet",
        variant=variant,
        safe_serialization=safe_serialization,
        max_shard_size=max_shard_size,
    )
    model = open_model(str(tmp_path))
    assert (hash_tensors(model.unet), model.unet.dtype) == (hash_tensors(unet), torch.float32)
    assert set(list_weight_files(tmp_path)) == set(tmp_path.glob("unet/diffusion_*"))


def test_variant_precedence_and_explicit_selection(cli, tmp_path):
    unet, directory = save_tiny_pipeline(tmp_path / "other", seed=1).unet, tmp_path / "model"
    plain_hash = hash_tensors(save_tiny_pipeline(directory).unet)
    for variant in ("fp16", "bf16"):
        unet.save_pretrained(directory / "unet", variant=variant)
    assert hash_model(directory) == plain_hash
    list_weight_files(directory)[0].unlink()
    arguments = ["convert", directory, "--out", tmp_path / "converted"]
    assert cli(*arguments).is_input_error("convert --variant")
    assert cli(*arguments, "--variant", "bf16").status == 0
    save_tiny_pipeline(directory)
    unet.save_pretrained(directory / "unet", variant="ema")
    assert hash_model(directory) == hash_model(tmp_path / "converted") == hash_tensors(unet)


def test_shard_path_outside_directory_is_rejected(tmp_path):
    save_tiny_pipeline(tmp_path)
    index = tmp_path / "unet" / "diffusion_pytorch_model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"conv_in.bias": "../model_index.json"}}))
    with pytest.raises(InputError, match="not a file in the same directory"):
        open_model(str(tmp_path))


def test_legacy_predict_epsilon_selects_x0_prediction(tmp_path):
    save_tiny_pipeline(tmp_path, {"prediction_type": "sample"})
    expected = read_model_spec(tmp_path, "model")
    config = json.loads((tmp_path / SCHEDULER).read_text())
    del config["prediction_type"]
    (tmp_path / SCHEDULER).write_text(json.dumps(config | {"predict_epsilon": False}))
    assert read_model_spec(tmp_path, "model") == expected and needs_new_model_key(tmp_path)
    edit_json(tmp_path / SCHEDULER, prediction_type="epsilon")
    with pytest.raises(InputError, match="contradicts prediction_type"):
        read_model_spec(tmp_path, "model")


@pytest.mark.parametrize(
    ("scheduler_class", "schedule"),
    [(DDPMScheduler, "sigmoid"), (DDPMScheduler, "laplace"), (HeunDiscreteScheduler, "exp")],
)
def test_schedule_matches_diffusers_and_survives_saving(tmp_path, scheduler_class, schedule):
    save_tiny_pipeline(tmp_path / "model")
    scheduler = scheduler_class(beta_schedule=schedule)
    scheduler.save_pretrained(tmp_path / "model" / "scheduler")
    model = open_model(str(tmp_path / "model"))
    np.testing.assert_allclose(model.spec.alpha_bar, scheduler.alphas_cumprod, rtol=1e-4)
    save_model(model, tmp_path / "saved")
    assert read_model_spec(tmp_path / "saved", "saved").scheduler == model.spec.scheduler
