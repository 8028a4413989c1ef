"""Compares each optimized layer and network with its torch or diffusers equivalent."""

import copy
from types import SimpleNamespace

import pytest
import torch
from diffusers import UNet2DModel
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import repro
from repro.acceleration import training
from repro.acceleration.cpu_kernels import apply_group_norm_silu
from repro.acceleration.cpu_layers import FastConvolution, FusedResidual
from repro.acceleration.device import has_onednn
from repro.acceleration.layers import FoldedAttention
from repro.acceleration.microbatches import MicrobatchExecutor
from repro.acceleration.selection import EXACT_BACKEND, Backend
from repro.acceleration.unet import optimize_unet
from repro.core.architectures import build_unet_config
from repro.core.errors import ReproError
from repro.core.memory_errors import is_out_of_memory

pytestmark = pytest.mark.usefixtures("two_threads")

CPU = torch.device("cpu")
needs_onednn = pytest.mark.skipif(not has_onednn(CPU), reason="this torch has no oneDNN")
# Kernel size, tile size and maximum relative error. Rounding to float16 or TF32 gives 3e-4.
CONVOLUTION_CASES = [
    ((3, 3), (10, 10), 3e-5),
    ((3, 3), (8, 8), 6e-6),
    ((3, 3), (6, 6), 2e-6),
    ((5, 5), (8, 8), 6e-6),
    ((1, 7), (1, 12), 6e-6),
    ((7, 1), (12, 1), 6e-6),
    ((3, 3), None, 1e-6),
]


@pytest.fixture(autouse=True)
def configure_torch():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@needs_onednn
@pytest.mark.parametrize(("kernel", "tile_size", "max_error"), CONVOLUTION_CASES)
@given(st.integers(7, 21), st.integers(7, 21), st.integers(32, 70), st.booleans(), st.booleans())
@example(height=7, width=7, channels=67, padded=False, relu=False)  # narrower than a 1×12 tile
def test_fast_convolution_matches_torch(
    kernel, tile_size, max_error, height, width, channels, padded, relu
):
    torch.manual_seed(0)
    padding = (kernel[0] // 2, kernel[1] // 2) if padded else (0, 0)
    layer = nn.Conv2d(channels, 33, kernel, padding=padding, bias=relu).requires_grad_(False)
    fast = FastConvolution(layer, lambda *_: tile_size, relu)
    for x in torch.randn(2, channels, height, width), torch.randn(1, channels, width, height):
        expected = copy.deepcopy(layer).double()(x.double()).float()
        difference = fast(x) - (expected.relu() if relu else expected)
        assert (
            difference.shape == expected.shape and difference.norm() < max_error * expected.norm()
        )


@pytest.mark.parametrize(("mean", "std", "gain"), [(0, 1, 1), (30, 0.5, 1), (0, 1e3, 200)])
def test_fused_group_norm_matches_torch(mean, std, gain):
    norm = nn.GroupNorm(4, 20).requires_grad_(False)
    norm.weight.normal_(std=gain), norm.bias.normal_()
    x, actual = mean + std * torch.randn(3, 9, 5, 20), torch.empty(3, 9, 5, 20)
    expected = functional.silu(copy.deepcopy(norm).double()(x.double().permute(0, 3, 1, 2)))
    apply_group_norm_silu(
        x.numpy(), actual.numpy(), 4, norm.eps, norm.weight.numpy(), norm.bias.numpy()
    )
    torch.testing.assert_close(
        actual.permute(0, 3, 1, 2), expected.float(), rtol=1e-5, atol=1e-4 * gain
    )


@needs_onednn
def test_fast_convolution_propagates_nan():
    x = torch.ones(1, 32, 8, 8).index_fill(2, torch.tensor(3), torch.nan)
    layer, norm = nn.Conv2d(32, 32, 3).requires_grad_(False), nn.GroupNorm(4, 32)
    assert FastConvolution(layer, lambda *_: (6, 6), relu=True)(x).isnan().any()
    assert (
        FastConvolution(layer, lambda *_: (6, 6), norm=norm.requires_grad_(False))(x).isnan().all()
    )


@pytest.mark.parametrize("is_small_job", [False, True])
@pytest.mark.parametrize(
    "config_overrides",
    [
        {},
        {"sample_size": [16, 24], "attention_head_dim": 8, "downsample_padding": 1},
        {"resnet_time_scale_shift": "scale_shift", "center_input_sample": True},
        {"act_fn": "gelu", "mid_block_scale_factor": 2, "in_channels": 1, "out_channels": 1},
        {"downsample_type": "resnet", "upsample_type": "resnet"},
        {"time_embedding_type": "learned", "num_train_timesteps": 1000, "add_attention": False},
        {
            "down_block_types": ["ResnetDownsampleBlock2D", "DownBlock2D"],
            "up_block_types": ["ResnetUpsampleBlock2D", "UpBlock2D"],
        },
        {
            "down_block_types": ["SkipDownBlock2D", "AttnSkipDownBlock2D"],
            "up_block_types": ["AttnSkipUpBlock2D", "SkipUpBlock2D"],
        },
    ],
)
def test_optimized_unet_matches_diffusers(config_overrides, is_small_job):
    stock = UNet2DModel(
        **build_unet_config((16, 16, 3), [32, 64], 1, [16, 8], 8) | config_overrides
    ).eval()
    for weight in stock.parameters():
        weight += 0.02 * torch.randn_like(weight)  # give the norms a non-trivial scale and shift
    size = config_overrides.get("sample_size", [16, 16])
    x, t = torch.randn(3, stock.config.in_channels, *size), torch.tensor([700, 3, 40])
    optimized = optimize_unet(copy.deepcopy(stock), EXACT_BACKEND, CPU, is_small_job)
    for given_t, stock_t in [(t, t), (t[:1, None], 700)]:
        expected = stock(x, stock_t).sample
        torch.testing.assert_close(optimized(x, given_t).sample, expected, rtol=1e-4, atol=1e-4)


@needs_onednn
@pytest.mark.skipif(torch.cuda.is_available(), reason="these layers are for a CPU")
@pytest.mark.parametrize(
    ("evaluations", "is_optimized"), [(None, True), (10**6, True), (16, False)]
)
def test_small_job_skips_optimized_cpu_layers(wide_model, monkeypatch, evaluations, is_optimized):
    called_types, forward = set(), nn.Module.__call__
    monkeypatch.setattr(
        nn.Module, "__call__", lambda m, *a, **k: called_types.add(type(m)) or forward(m, *a, **k)
    )
    repro.load_model(wide_model, evaluations=evaluations)(torch.randn(2, 3, 16, 16), 5)
    assert (
        FoldedAttention in called_types
        and (FastConvolution in called_types) == (FusedResidual in called_types) == is_optimized
    )


def test_denoiser_ignores_caller_autocast(wide_model):
    x, model = torch.randn(1, 3, 16, 16), repro.load_model(wide_model, "float32")
    with torch.autocast(model.device.type, torch.bfloat16):
        autocast_output = model(x, 5)
    assert torch.equal(autocast_output, repro.load_model(wide_model, "float32")(x, 5))


def test_timestep_is_embedded_once_per_microbatch(tiny_model, monkeypatch):
    rows, linear = [], functional.linear
    monkeypatch.setattr(
        functional, "linear", lambda x, *a: (x.ndim == 2 and rows.append(len(x))) or linear(x, *a)
    )
    repro.sample(repro.load_model(tiny_model), torch.randn(64, 3, 8, 8), [0, 500], 0)
    assert set(rows) == {1}


@given(st.integers(1, 60), st.integers(1, 20), st.integers(1, 20))
def test_microbatches_preserve_order_and_shrink_to_fit_memory(count, max_size, memory_limit):
    executor, rows, sizes = MicrobatchExecutor(CPU, max_size), torch.arange(count), []

    def double_rows(row_slice):
        if len(rows[row_slice]) > memory_limit:
            raise torch.OutOfMemoryError
        sizes.append(len(rows[row_slice]))
        return 2 * rows[row_slice]

    assert executor.map(double_rows, count).tolist() == (2 * rows).tolist()
    assert len(set(sizes)) == 1 and executor.max_size >= min(max_size, memory_limit // 2)


def test_out_of_memory_is_reported_and_other_errors_propagate():
    with pytest.raises(ReproError, match="out of memory on cpu at a batch size of 1"):
        MicrobatchExecutor(CPU, 4).map(lambda _: torch.empty(2**60, dtype=torch.uint8), 8)
    with pytest.raises(RuntimeError, match="shape"):
        MicrobatchExecutor(CPU, 4).map(lambda _: torch.ones(2).view(3), 8)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (MemoryError(), True),
        (torch.OutOfMemoryError(), True),
        (RuntimeError("CUDA error: out of memory"), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED"), True),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), False),
    ],
)
def test_out_of_memory_is_detected_by_type_or_message(error, expected):
    assert is_out_of_memory(error) == expected


def test_microbatches_preserve_caller_thread_count():
    thread_count = torch.get_num_threads()
    worker_thread_counts = MicrobatchExecutor(CPU, 1).map(
        lambda _: torch.tensor([torch.get_num_threads()]), 2 * thread_count
    )
    assert set(worker_thread_counts.tolist()) == {1} and torch.get_num_threads() == thread_count


def test_training_continues_without_a_compiler(monkeypatch, tmp_path):
    monkeypatch.setitem(training.MIN_COMPILE_FLOP, "cpu", 0)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))

    def unet(x, t):
        return SimpleNamespace(sample=x.cos() + t)

    unet.config = {"block_out_channels": [8]}
    forward = training.compile_for_training(unet, 1, CPU)
    with (
        torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",)}),
        pytest.warns(UserWarning, match="without torch.compile"),
    ):
        assert [forward(torch.zeros(2), torch.ones(2)).tolist() for _ in range(2)] == [[2, 2]] * 2


def test_compiled_sampling_network_is_one_graph():
    unet = UNet2DModel(**build_unet_config((8, 8, 3), [8, 8], 1, [4], 4))
    optimized = optimize_unet(unet, Backend("compiled", "float16"), CPU, True)
    x, t = torch.randn(2, 3, 8, 8), torch.tensor([[9]])
    traced = torch.compile(lambda x, t: optimized(x, t).sample, fullgraph=True, backend="eager")
    assert torch.equal(traced(x, t), optimized(x, t).sample)


def test_cuda_training_layers_match_diffusers_in_one_graph():
    stock = UNet2DModel(**build_unet_config((8, 16, 3), [8, 8], 1, [4], 4))
    training.use_deterministic_layers(optimized := copy.deepcopy(stock))
    traced = torch.compile(lambda x, t: optimized(x, t).sample, fullgraph=True, backend="eager")
    x, t = torch.randn(2, 3, 8, 16), torch.tensor([9, 500])
    with torch.enable_grad():
        traced(x, t).square().mean().backward()
        stock(x, t).sample.square().mean().backward()
    assert optimized.state_dict().keys() == stock.state_dict().keys()
    for actual, expected in zip(optimized.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(actual.grad, expected.grad, rtol=1e-4, atol=1e-6)
