"""Compares FID estimates with the measured FID of the large sample."""

import json

import numpy as np
import pytest
from support import random_images, shared

import repro
from repro.scoring.features import FeatureExtractor
from repro.scoring.statistics import read_statistics


def compute_stock_fid(x, mu, sigma):
    from torch_fidelity.metric_fid import fid_statistics_to_metric

    statistics = {"mu": x.mean(axis=0), "sigma": np.cov(x.T)}
    (value,) = fid_statistics_to_metric(statistics, {"mu": mu, "sigma": sigma}, False).values()
    return value


def sample_heavy_tailed(rng, n, scales):
    """Sample Student's t with 6 degrees of freedom, for which a Gaussian theory is biased."""
    return rng.normal(size=(n, len(scales))) * scales / np.sqrt(rng.chisquare(6, (n, 1)) / 4)


@pytest.mark.parametrize(("dimensions", "shift"), [(200, 0.0), (200, 0.1), (700, 0.0)])
def test_estimate_has_low_bias_and_calibrated_interval(dimensions, shift):
    rng, scales = np.random.default_rng(0), np.arange(1, dimensions + 1) ** -0.3
    mu, sigma = np.full(dimensions, shift), np.diag(scales**2)
    source = sample_heavy_tailed(rng, 15_000, scales)
    expected_fid, small_sample_fid = (
        compute_stock_fid(source, mu, sigma),
        compute_stock_fid(source[:500], mu, sigma),
    )
    estimates = [repro.estimate_fid(x, mu, sigma, 15_000) for x in np.split(source, 30)]
    values = np.array([estimate.value for estimate in estimates])
    assert abs(values.mean() - expected_fid) < 0.04 * (small_sample_fid - expected_fid)
    assert (
        np.mean([estimate.low <= expected_fid <= estimate.high for estimate in estimates]) >= 0.85
    )
    assert np.mean([estimate.standard_error for estimate in estimates]) < 3 * values.std()


def test_estimate_from_all_n_samples_equals_fid():
    x = np.random.default_rng(0).exponential(size=(600, 40))
    mu, sigma = np.zeros(40), np.eye(40)
    assert repro.estimate_fid(x, mu, sigma, 600).value == pytest.approx(
        compute_stock_fid(x, mu, sigma)
    )
    subset_estimate = repro.estimate_fid(x, mu, sigma, 500)
    assert subset_estimate == repro.estimate_fid(x, mu, sigma, 500)
    assert subset_estimate.low < compute_stock_fid(x, mu, sigma) < subset_estimate.high


@pytest.mark.parametrize("distinct_count", [1, 20, 490])
def test_duplicates_up_to_rounding_are_rejected(distinct_count):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(distinct_count, 30))[np.arange(500) % distinct_count]
    if distinct_count > 1:
        x *= 1 + 1e-7 * rng.normal(size=x.shape)
    with pytest.raises(
        repro.InputError, match=f"{500 - distinct_count} of 500 samples are duplicates"
    ):
        repro.estimate_fid(x, np.zeros(30), np.eye(30))


@pytest.mark.parametrize("rank", [20, 600])
def test_estimate_is_accurate_for_low_rank_samples(rank):
    rng, scales = np.random.default_rng(0), np.arange(1, 701) ** -0.5
    source = rng.normal(size=(10_000, 700)) * scales
    source[:, rank:] = 0
    mu, sigma = np.zeros(700), np.diag(scales**2)
    values = [repro.estimate_fid(x, mu, sigma, 10_000).value for x in np.split(source[:2000], 4)]
    assert np.mean(values) == pytest.approx(compute_stock_fid(source, mu, sigma), abs=0.03)


@pytest.mark.parametrize("sigma", [np.zeros((4, 4)), np.diag([1.0, 1, 0, 0])])
def test_estimate_supports_singular_reference(sigma):
    x = np.random.default_rng(0).normal(size=(500, 4))
    estimate = repro.estimate_fid(x, np.zeros(4), sigma)
    assert estimate.value == pytest.approx(4 - sigma.trace(), abs=3 * estimate.standard_error)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"features": np.ones((1, 3))}, "at least 500 samples, not 1"),
        ({"features": np.ones((499, 3))}, "at least 500 samples"),
        ({"features": np.full((500, 3), np.nan)}, "not finite"),
        ({"features": np.ones((500, 4))}, r"shape \(samples, 3\)"),
        ({"features": np.ones(500)}, "shape"),
        ({"mu": [0, np.inf, 0]}, "not finite"),
        ({"sigma": -np.eye(3)}, "not a covariance"),
        ({"features": [np.ones((2, 3)), np.ones((3, 3))]}, "one NumPy array"),
        ({"n": 0}, "n must be"),
        ({"n": np.nan}, "n must be"),
    ],
)
def test_invalid_arguments_are_rejected(overrides, cause):
    arguments = {"features": np.ones((500, 3)), "mu": np.zeros(3), "sigma": np.eye(3)}
    with pytest.raises(repro.InputError, match=cause):
        repro.estimate_fid(**arguments | overrides)


def test_fid_command_estimates_from_cached_features(cli, tmp_path, pixels_as_inception):
    a, b = random_images(600, size=2), random_images(50, size=2, seed=1) // 2
    paths = tmp_path / "a.npz", tmp_path / "b.npz"
    for path, images in zip(paths, (a, b), strict=True):
        np.savez(path, images=images)
    assert "--estimate" in cli("fid", *paths).err
    pixels_as_inception.clear()
    x, y = (images.reshape(len(images), -1) / 255 for images in (a, b))
    expected = repro.estimate_fid(x, y.mean(axis=0), np.cov(y.T), 9000)
    result = json.loads(cli("fid", *paths, "--estimate-at", 9000, "--json").out)
    assert result["estimate_high"] == pytest.approx(expected.high) and result["n"] == 600
    assert "Estimated for 50,000 images: ≈" in cli("fid", "--estimate", *paths).out
    assert not pixels_as_inception
    assert cli("fid", *paths[::-1], "--estimate").is_input_error("at least 500 samples, not 50")


@pytest.mark.slow
def test_1000_test_images_predict_fid_of_10000(real_inception):
    images = np.load(shared("data/cifar10_test_2048.npz"))["images"][:1000]
    features = np.concatenate(
        [*FeatureExtractor("inception", real_inception).network.features([images])]
    )
    training = read_statistics(shared("data/cifar10_train_stats.npz"))
    estimate = repro.estimate_fid(features, training.mu, training.sigma, 10_000)
    assert estimate.low < 3.151 < estimate.high < estimate.low + 2
