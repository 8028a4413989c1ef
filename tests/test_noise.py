import numpy as np
import pytest
import torch
from scipy import stats

from repro.diffusion.noise import generate_noise, splitmix64

CPU = torch.device("cpu")


def test_splitmix64_matches_published_values():
    words = splitmix64(1234567, torch.arange(3)).numpy().view(np.uint64)
    assert words.tolist() == [6457827717110365317, 3203168211198807973, 9817491932198370423]


def test_noise_is_independent_of_batch():
    full_batch = generate_noise(3, "x_T", range(10), (3, 5, 5), CPU)
    assert torch.equal(generate_noise(3, "x_T", range(7, 9), (3, 5, 5), CPU), full_batch[7:9])


def test_noise_is_standard_normal_and_uncorrelated():
    keys = [(0, "x_T", 0), (1, "x_T", 0), (0, "z_9", 0), (0, "x_T", 1), (0, "x_T", 5_000_000)]
    draws = np.stack(
        [generate_noise(s, p, range(i, i + 1), (100_000,), CPU)[0] for s, p, i in keys]
    )
    assert stats.kstest(draws.flatten(), "norm").pvalue > 0.01
    with_shifted_copy = np.vstack([draws, np.roll(draws[0], 1)])
    assert np.abs(np.corrcoef(with_shifted_copy) - np.eye(6)).max() < 4 / np.sqrt(100_000)


@pytest.mark.cuda
def test_gpu_noise_matches_cpu():
    gpu_noise = generate_noise(0, "x_T", range(64), (3, 32, 32), torch.device("cuda"))
    torch.testing.assert_close(
        gpu_noise.cpu(), generate_noise(0, "x_T", range(64), (3, 32, 32), CPU)
    )
