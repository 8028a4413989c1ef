"""The Winograd training layers, against torch's gradients in float64."""

import copy

import pytest
import torch
from diffusers import UNet2DModel
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

from repro.acceleration.cpu_training import use_tiled_convolutions
from repro.acceleration.training import compile_for_training
from repro.core.architectures import build_unet_config

pytestmark = pytest.mark.usefixtures("two_threads")


def compute_output_and_gradients(layer, x, output_gradient):
    x = x.to(layer.weight.dtype).detach().requires_grad_()
    y = layer(x)
    return y, *torch.autograd.grad(y, [x, layer.weight, layer.bias], output_gradient.to(y.dtype))


@settings(max_examples=20)
@given(st.integers(1, 5), st.integers(8, 21), st.integers(8, 21), st.integers(32, 70))
@example(batch_size=3, height=17, width=16, channels=35)
def test_output_and_gradients_match_torch(batch_size, height, width, channels):
    torch.manual_seed(0)
    layer = nn.Conv2d(channels, 33, 3, padding=1)
    x, gradient = (torch.randn(batch_size, count, height, width) for count in (channels, 33))
    expected_tensors = compute_output_and_gradients(copy.deepcopy(layer).double(), x, gradient)
    use_tiled_convolutions(layer)
    actual_tensors = compute_output_and_gradients(layer, x, gradient)
    assert "TiledConvolution" in actual_tensors[0].grad_fn.name()
    for actual, expected in zip(actual_tensors, expected_tensors, strict=True):
        assert actual.shape == expected.shape
        assert (actual - expected).norm() < 3e-5 * expected.norm()


@pytest.mark.parametrize(
    "options", [{"bias": False}, {"groups": 2}, {"dilation": 2}, {"padding_mode": "circular"}]
)
def test_unsupported_convolution_keeps_its_output(options):
    layer, x = nn.Conv2d(32, 32, 3, padding=1, **options), torch.randn(1, 32, 8, 9)
    expected = layer(x)
    use_tiled_convolutions(layer)
    assert torch.equal(layer(x), expected)


@pytest.mark.parametrize("is_mixed_precision", [False, True])
def test_training_network_matches_diffusers(is_mixed_precision):
    torch.manual_seed(0)
    stock = UNet2DModel(**build_unet_config((16, 16, 3), [32, 64, 64], 1, [8], 8)).eval()
    unet = copy.deepcopy(stock).to(memory_format=torch.channels_last)
    stock.to(memory_format=torch.channels_last)
    predict = compile_for_training(unet, 1, torch.device("cpu"))
    assert type(unet.down_blocks[0].resnets[0].conv1) is not nn.Conv2d
    assert list(unet.state_dict()) == list(stock.state_dict())
    x, t = torch.randn(2, 3, 16, 16), torch.tensor([700, 3])
    with torch.autocast("cpu", torch.bfloat16, enabled=is_mixed_precision):
        losses = [y.float().square().mean() for y in (predict(x, t), stock(x, t).sample)]
    sum(losses).backward()
    actual, expected = (
        torch.cat([weight.grad.flatten() for weight in network.parameters()])
        for network in (unet, stock)
    )
    assert (actual - expected).norm() < 1e-4 * expected.norm()
