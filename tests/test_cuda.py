"""Compares the CUDA-only code paths with the CPU or with the stock float32 network."""

import numpy as np
import pytest
import torch
from support import random_images
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3

import repro
from repro.acceleration import training
from repro.acceleration.device import stream_to_host
from repro.acceleration.graphs import forbid_synchronization
from repro.acceleration.microbatches import MicrobatchExecutor
from repro.acceleration.selection import Backend
from repro.config.schema import Training
from repro.core.types import Cell
from repro.data.images import wrap_pixels
from repro.models.backends import MAX_DRIFT
from repro.models.store import open_model
from repro.sampling.generate import SampleGenerator
from repro.scoring.inception import Inception, compute_stock_features
from repro.training.batches import preload_images
from repro.training.trainer import Trainer

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("error:continuing without")]
CUDA = torch.device("cuda")


@pytest.mark.parametrize("backend", ["eager", "triton"])
@pytest.mark.parametrize(
    ("precision", "max_error"), [("float32", 1e-5), ("tf32", 2**-8), ("float16", 2**-8)]
)
def test_network_matches_cpu_with_fused_attention(wide_model, backend, precision, max_error):
    x, t = torch.randn(4, 3, 16, 16), torch.tensor([0, 10, 500, 999])
    with torch.no_grad():
        expected = open_model(str(wide_model)).unet(x, t).sample
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        actual = repro.load_model(wide_model, precision, backend=backend)(x, t)
    assert (actual - expected).norm() < max_error * expected.norm()


@pytest.mark.parametrize("backend", ["triton", "compiled"])
def test_backend_is_deterministic_and_matches_eager(wide_model, backend):
    def generate_images(backend, first_evaluations):
        model = repro.load_model(wide_model, "float16", backend=backend)
        model.batch_size = 8
        generators = [
            SampleGenerator(model, Cell(eta, 4), "linear", 0, first_evaluations)
            for eta in (0.0, 1.0)
        ]
        return np.array([generator.images(range(20)) for generator in generators], int)

    actual = generate_images(backend, {})
    assert np.array_equal(actual, generate_images(backend, None))
    assert np.abs(actual - generate_images("eager", None)).mean() < MAX_DRIFT


def test_selected_backend_is_cached(wide_model, monkeypatch):
    first = repro.load_model(wide_model)
    monkeypatch.setattr("repro.acceleration.isolation.Worker.call", None)
    second = repro.load_model(wide_model)
    assert (second.backend, second.precision) == (first.backend, first.precision)


def train_steps(model, device, **settings):
    model = open_model(str(model))
    settings = Training(batch_size=8, accumulation=2, warmup_steps=0, **settings)
    trainer = Trainer(model.spec, settings, 0, device, model.unet.state_dict())
    images = preload_images(wrap_pixels(random_images(16, 16)), device)
    trainer.run_step(images)
    with forbid_synchronization():
        for _ in range(4):
            trainer.run_step(images)
    return trainer.collect_losses()


@pytest.mark.parametrize(
    ("precision", "max_error"), [("float32", 1e-4), ("float16", 2**-7), ("bfloat16", 2**-5)]
)
def test_graphed_training_matches_cpu_and_never_synchronizes(wide_model, precision, max_error):
    expected = train_steps(wide_model, torch.device("cpu"), dropout=0, precision="float32")
    actual = train_steps(wide_model, CUDA, dropout=0, precision=precision)
    assert actual == pytest.approx(expected, rel=max_error)


def test_compiled_training_is_deterministic_and_matches_eager(wide_model, monkeypatch):
    monkeypatch.setitem(training.MIN_COMPILE_FLOP, "cuda", float("inf"))
    expected = train_steps(wide_model, CUDA, dropout=0)
    monkeypatch.setitem(training.MIN_COMPILE_FLOP, "cuda", 0)
    first, second = (train_steps(wide_model, CUDA, dropout=0) for _ in range(2))
    assert first == second == pytest.approx(expected, rel=2**-7)


@pytest.mark.parametrize(("precision", "max_error"), [("float32", 1e-4), ("float16", 1e-2)])
def test_triton_inception_matches_stock(seeded_inception, precision, max_error):
    images = random_images(6, size=32)
    expected = compute_stock_features(seeded_inception, images, torch.device("cpu"))
    (actual,) = Inception(seeded_inception, Backend("triton", precision)).features([images])
    assert np.linalg.norm(actual - expected) < max_error * np.linalg.norm(expected)


def test_inception_ignores_global_tf32_setting(seeded_inception, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    images = random_images(6, size=32)
    stock = FeatureExtractorInceptionV3("stock", ["2048"], seeded_inception)
    (expected,) = stock(torch.tensor(images).permute(0, 3, 1, 2))
    actual = np.concatenate(list(Inception(seeded_inception).features(np.split(images, 3))))
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def test_stream_to_host_yields_completed_copies():
    def fill_after_delay(value):
        torch.cuda._sleep(10**8)
        return torch.full((2**20,), value, device=CUDA)

    assert [int(copy.min()) for copy in stream_to_host(map(fill_after_delay, range(1, 5)))] == [
        1,
        2,
        3,
        4,
    ]


def test_out_of_memory_halves_microbatch_size():
    bytes_per_image = torch.cuda.mem_get_info()[0] // 6

    def allocate_rows(rows):
        torch.empty(rows.stop - rows.start, bytes_per_image, dtype=torch.uint8, device=CUDA)
        return torch.arange(rows.start, rows.stop)

    executor = MicrobatchExecutor(CUDA, 16)
    assert executor.map(allocate_rows, 16).tolist() == list(range(16)) and executor.batch_size == 4
    torch.cuda.empty_cache()
