"""The Triton kernels against torch in float64. Without a GPU, Triton's interpreter runs them."""

import copy
import os
import subprocess
import sys

import pytest
import torch
from diffusers import UNet2DModel
from support import ROOT
from torch import nn
from torch.nn import functional

from repro.acceleration.device import get_default_device, set_float32_mode
from repro.acceleration.selection import Backend
from repro.acceleration.unet import optimize_unet
from repro.core.architectures import build_unet_config
from repro.core.errors import InputError

pytest.importorskip("triton")
from repro.acceleration.cuda_kernels import Activation, allocate_like, apply_group_norm
from repro.acceleration.split_convolution import SplitConvolution

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter


@pytest.fixture(autouse=True)
def configure_torch():
    torch.manual_seed(0)
    with torch.no_grad(), get_default_device(), set_float32_mode():
        yield


def compute_relative_error(actual, expected):
    assert actual.shape == expected.shape
    return (actual - expected).norm() / expected.norm()


@pytest.mark.parametrize(("mean", "std"), [(0, 1), (30, 0.5), (0, 1e3)])
@pytest.mark.parametrize(
    ("groups", "x_channels", "skip_channels", "size"),
    [(4, 20, 0, (9, 5)), (32, 256, 128, (9, 15)), (1, 3, 0, (1, 2)), (6, 8, 10, (20, 15))],
)
def test_group_norm_matches_torch(groups, x_channels, skip_channels, size, mean, std):
    norm = nn.GroupNorm(groups, x_channels + skip_channels)
    norm.weight.normal_(), norm.bias.normal_()
    value, residual = mean / 2 + std * torch.randn(2, 2, x_channels, *size)
    bias, skip = torch.randn(2, x_channels), mean + std * torch.randn(2, skip_channels, *size)
    x = torch.cat([value + bias[..., None, None] + residual, skip], 1)
    activation, concatenated = (
        Activation(value, bias, residual),
        allocate_like(x, x_channels + skip_channels, x.dtype),
    )
    actual = apply_group_norm(
        norm, activation, x.dtype, skip if skip_channels else None, concatenated, True
    )
    assert (
        compute_relative_error(actual, functional.silu(copy.deepcopy(norm).double()(x.double())))
        < 1e-5
    )
    assert torch.equal(concatenated, x) and torch.equal(activation.materialize(), x[:, :x_channels])


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
@pytest.mark.parametrize(
    ("channels", "filters", "kernel", "stride", "padding"),
    [
        (3, 32, 3, 2, 0),
        (48, 3, 5, 1, 2),
        (80, 192, 1, 1, 0),
        (33, 70, (1, 7), 1, (0, 3)),
        (32, 16, (7, 1), 1, (3, 0)),
    ],
)
def test_split_convolution_has_float32_accuracy(channels, filters, kernel, stride, padding, scale):
    layer = nn.Conv2d(channels, filters, kernel, stride, padding)
    layer.bias *= scale
    x = scale * torch.randn(2, channels, 9, 8)
    expected = copy.deepcopy(layer).double()(x.double())
    assert (
        compute_relative_error(SplitConvolution(layer)(x), expected) < 1e-6
    )  # float16 or TF32 would give 3e-4
    assert compute_relative_error(SplitConvolution(layer, relu=True)(x), expected.relu()) < 1e-6
    if scale == 1:  # a float16 input keeps the weights unrounded
        expected = copy.deepcopy(layer).double()(x.half().double())
        assert compute_relative_error(SplitConvolution(layer)(x.half()), expected) < 1e-5


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e5, -1e5])
def test_split_convolution_returns_nan_on_overflow(value):
    x = torch.ones(1, 16, 4, 4)
    x[0, 5, 2, 2] = value
    assert SplitConvolution(nn.Conv2d(16, 16, 3), relu=True)(x).isnan().all()


def rewrite_for_triton(unet, precision):
    return optimize_unet(
        copy.deepcopy(unet), Backend("triton", precision), get_default_device(), False
    )


@pytest.mark.parametrize(
    ("precision", "max_error", "config_overrides"),
    [
        ("float16", 2**-8, {}),
        ("float32", 1e-5, {}),
        ("float32", 1e-5, {"attention_head_dim": 8, "downsample_padding": 1}),
        ("float32", 1e-5, {"mid_block_scale_factor": 1, "add_attention": False, "in_channels": 1}),
    ],
)
def test_triton_network_matches_diffusers(precision, max_error, config_overrides):
    stock = UNet2DModel(
        **build_unet_config((8, 8, 3), [32, 64], 1, [4], 8) | config_overrides
    ).eval()
    for weight in stock.parameters():
        weight += 0.02 * torch.randn_like(weight)  # give the norms a non-trivial scale and shift
    optimized = rewrite_for_triton(stock, precision)
    x, t = torch.randn(2, stock.config.in_channels, 8, 8), torch.tensor([700, 3])
    assert (
        compute_relative_error(optimized(x, t).sample, stock.double()(x.double(), t).sample)
        < max_error
    )
    if not config_overrides:
        assert (
            compute_relative_error(optimized(x, t[:1, None]).sample, stock(x.double(), 700).sample)
            < max_error
        )


@pytest.mark.parametrize("config_overrides", [{"act_fn": "gelu"}, {"downsample_type": "resnet"}])
def test_unsupported_blocks_are_rejected(config_overrides):
    unet = UNet2DModel(**build_unet_config((8, 8, 3), [8, 8], 1, [8], 4) | config_overrides)
    with pytest.raises(InputError, match="supports only"):
        rewrite_for_triton(unet, "float16")


@pytest.mark.parametrize("shape", [(1, 1, 8, 8), (1, 4, 8, 8), (1, 3, 7, 7)])
def test_mismatched_input_is_rejected(shape):
    unet = UNet2DModel(**build_unet_config((8, 8, 3), [8, 64], 1, [], 1))
    with pytest.raises(RuntimeError, match="channels"):
        rewrite_for_triton(unet, "float16")(torch.randn(shape), 5)


@pytest.mark.slow
def test_kernels_compile_for_ampere_and_hopper(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, ROOT / "tests" / "compile_kernels.py", "80", "90"]
    subprocess.run(command, env=environment, check=True)
    targets = [path.read_text().split(".target ")[1][:5] for path in tmp_path.rglob("*.ptx")]
    assert targets.count("sm_80") == targets.count("sm_90") == len(targets) / 2 == 7
    assert len([*tmp_path.rglob("*.cubin")]) == len(targets)
