import shutil

import numpy as np
import pytest
import torch
from diffusers import DDIMScheduler
from safetensors.torch import load_file, save_file
from support import GOLDEN, Payload, authors_layout, edit_json, save_tiny_pipeline

import repro
from repro.core.architectures import build_paper_unet_config, estimate_network_cost
from repro.models import sources
from repro.models.store import open_model, save_model
from repro.storage.files import hash_file

UNET, SCHEDULER = "unet/config.json", "scheduler/scheduler_config.json"
WEIGHTS = "unet/diffusion_pytorch_model.safetensors"


@pytest.fixture
def model_directory(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction", "sample"])
@pytest.mark.parametrize("schedule", ["linear", "scaled_linear", "squaredcos_cap_v2"])
def test_schedule_and_prediction_type_come_from_the_scheduler_file(tmp_path, schedule, prediction):
    config = {"beta_schedule": schedule, "prediction_type": prediction, "num_train_timesteps": 200}
    pipeline = save_tiny_pipeline(tmp_path, config | {"clip_sample": True, "beta_end": 0.03})
    scheduler = DDIMScheduler.from_config(pipeline.scheduler.config, clip_sample=False)
    scheduler.set_timesteps(5)
    x = x_T = 2 * torch.randn(2, 3, 8, 8)
    with torch.no_grad():
        for t in scheduler.timesteps:
            x = scheduler.step(pipeline.unet(x, t).sample, t, x).prev_sample
    x_0 = repro.sample(repro.load_model(tmp_path), x_T, repro.timesteps(5, "linear", 200), 0)
    assert x.abs().max() > 1  # so clipping would change the result
    torch.testing.assert_close(x_0, x, rtol=1e-4, atol=1e-4)


def test_denoiser_accepts_per_image_timesteps(model_directory):
    edit_json(model_directory / SCHEDULER, prediction_type="v_prediction")
    model, x, t = repro.load_model(model_directory), torch.randn(2, 3, 8, 8), torch.tensor([5, 900])
    torch.testing.assert_close(model(x, t), torch.cat([model(x[:1], t[:1]), model(x[1:], t[1:])]))


@pytest.mark.parametrize(("precision", "max_error"), [("bfloat16", 2**-5), ("float16", 2**-8)])
def test_reduced_precision_error_is_below_eight_unit_roundoffs(tiny_model, precision, max_error):
    x, t = (
        torch.randn(4, 3, 8, 8, generator=torch.Generator().manual_seed(0)),
        torch.full((4,), 300),
    )
    exact = repro.load_model(tiny_model, "float32")(x, t)
    assert (
        0
        < (repro.load_model(tiny_model, precision)(x, t) - exact).norm()
        < max_error * exact.norm()
    )


@pytest.mark.parametrize(
    ("file", "config_overrides", "cause"),
    [
        (UNET, {"num_class_embeds": 10}, "conditional"),
        (UNET, {"_class_name": "UNet2DConditionModel"}, "conditional"),
        (UNET, {"in_channels": 6}, "conditional"),
        ("model_index.json", {"vqvae": ["diffusers", "VQModel"]}, "latent"),
        (UNET, {"in_channels": 4, "out_channels": 4}, "latent"),
        (UNET, {"out_channels": 6}, "learned variance"),
        (SCHEDULER, {"variance_type": "learned_range"}, "learned variance"),
        (UNET, {"sample_size": 7}, "sample_size"),
        (UNET, {"sample_size": [8]}, "sample_size"),
        (UNET, {"time_embedding_type": "fourier"}, "score model"),
        (SCHEDULER, {"beta_schedule": "cubic"}, "cubic"),
        (SCHEDULER, {"prediction_type": "flow_prediction"}, "flow_prediction"),
        (SCHEDULER, {"rescale_betas_zero_snr": True}, "zero terminal SNR"),
        (SCHEDULER, {"beta_end": 2}, "between 0 and 1"),
        (UNET, {"block_out_channels": [8, 16]}, "weights of"),
    ],
)
def test_unsupported_model_is_rejected(model_directory, file, config_overrides, cause):
    edit_json(model_directory / file, **config_overrides)
    with pytest.raises(repro.InputError, match=cause):
        repro.load_model(model_directory)


def test_missing_scheduler_config_is_rejected(model_directory):
    with pytest.raises(repro.InputError, match="noise schedule is unknown"):
        repro.load_model(model_directory / "unet")


def test_missing_tensor_is_rejected(model_directory):
    tensors = load_file(model_directory / WEIGHTS)
    del tensors["conv_out.bias"]
    save_file({key: value.clone() for key, value in tensors.items()}, model_directory / "new")
    (model_directory / "new").replace(model_directory / WEIGHTS)
    with pytest.raises(repro.InputError, match=r"conv_out\.bias"):
        repro.load_model(model_directory)


@pytest.mark.parametrize(
    ("dataset_name", "parameter_count", "gflop"),
    [("cifar10", 35_746_307, 12.44), ("celeba", 78_700_803, 48.1)],
)
def test_authors_checkpoint_matches_golden_output(
    synthetic_checkpoint, dataset_name, parameter_count, gflop
):
    path = synthetic_checkpoint(dataset_name)
    golden = np.load(GOLDEN / f"network_{dataset_name}.npz")
    eps = repro.load_model(path, "float32")(torch.tensor(golden["x"]), torch.tensor(golden["t"]))
    np.testing.assert_allclose(eps, golden["eps"], rtol=0, atol=1e-3)
    assert open_model(str(path)).unet.num_parameters() == parameter_count
    assert estimate_network_cost(build_paper_unet_config(dataset_name)) == pytest.approx(
        (parameter_count, gflop * 1e9), rel=0.05
    )


def test_checkpoint_with_raw_and_ema_weights_loads_ema(tmp_path):
    raw = authors_layout("cifar10")
    ema = raw | {"conv_out.bias": torch.ones(3)}
    torch.save([raw, {"optimizer": {}}, 3, 1000, ema], tmp_path / "ckpt.pth")
    assert open_model(str(tmp_path / "ckpt.pth")).unet.conv_out.bias.tolist() == [1, 1, 1]


def test_md5_distinguishes_ema_from_raw_checkpoint(tmp_path, monkeypatch):
    path = tmp_path / "model-790000.ckpt"
    torch.save(authors_layout("cifar10"), path)
    assert open_model(str(path)).record["weights"] == "other"
    for constant, label in [
        ("CIFAR10_EMA_MD5", "authors' EMA"),
        ("CIFAR10_RAW_MD5", "authors' raw"),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(sources, constant, hash_file(path, "md5"))
            assert open_model(str(path)).record["weights"] == label


def test_replaced_weights_invalidate_saved_record(model_directory, tmp_path):
    model = open_model(str(model_directory))
    model.record["weights"] = "retrained"
    save_model(model, tmp_path / "saved")
    assert open_model(str(tmp_path / "saved")).record["weights"] == "retrained"
    save_tiny_pipeline(model_directory, seed=1)
    shutil.copy(model_directory / WEIGHTS, tmp_path / "saved" / WEIGHTS)
    assert open_model(str(tmp_path / "saved")).record["weights"] == "other"


def test_invalid_checkpoint_is_rejected_without_executing_code(tmp_path):
    path = tmp_path / "model.ckpt"
    for content, cause in [
        (
            authors_layout("cifar10") | {"conv_in.weight": torch.zeros(64, 3, 3, 3)},
            r"\[64, 3, 3, 3\]",
        ),
        ({"weight": torch.zeros(2)}, "not a DDIM checkpoint"),
        ([], "not a DDIM checkpoint"),
        (Payload(tmp_path / "ran"), "other than tensors"),
    ]:
        torch.save(content, path)
        with pytest.raises(repro.InputError, match=cause):
            repro.load_model(path)
    for content, cause in [
        (path.read_bytes()[:200], "complete PyTorch"),
        (b"<html>Quota", "web page"),
    ]:
        path.write_bytes(content)
        with pytest.raises(repro.InputError, match=cause):
            repro.load_model(path)
    assert not (tmp_path / "ran").exists()
