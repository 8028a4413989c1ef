import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch_fidelity
from support import Payload, random_images, save_celeba, save_pngs, shared
from torch_fidelity import metric_fid
from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3
from torch_fidelity.metric_fid import fid_statistics_to_metric

from repro.scoring import statistics as statistics_module
from repro.scoring.inception import Inception
from repro.scoring.reference import identify_reference
from repro.scoring.statistics import (
    FrechetDecomposition,
    Statistics,
    compute_frechet_distance,
    compute_statistics,
    read_statistics,
    write_statistics,
)
from repro.verification.difference import compute_difference
from repro.verification.verdict import Row


def test_features_match_torch_fidelity(seeded_inception, two_threads):
    images = random_images(2, size=32)
    stock = FeatureExtractorInceptionV3("stock", ["2048"], seeded_inception)
    (expected,) = stock(torch.tensor(images).permute(0, 3, 1, 2))
    batches = images, images[..., :1], images[..., [0, 0, 0]]
    features, gray_features, replicated_gray_features = Inception(seeded_inception).features(
        batches
    )
    np.testing.assert_allclose(features, expected, rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(gray_features, replicated_gray_features, atol=1e-4)


def test_fid_matches_torch_fidelity_and_statistics_are_cached(
    cli, tmp_path, seeded_inception, monkeypatch
):
    a, b = random_images(6, seed=1), random_images(5, seed=2) // 2
    expected = torch_fidelity.calculate_metrics(
        input1=str(save_pngs(tmp_path / "a", a)),
        input2=str(save_pngs(tmp_path / "b", b)),
        fid=True,
        cuda=False,
        cache=False,
        verbose=False,
        save_cpu_ram=True,
        feature_extractor_weights_path=str(seeded_inception),
    )["frechet_inception_distance"]
    np.savez(tmp_path / "b.npz", images=b)

    def run_fid(first, second):
        arguments = ["fid", tmp_path / first, tmp_path / second, "--json"]
        return json.loads(cli(*arguments, "--inception-weights", seeded_inception).out)

    result = run_fid("a", "b.npz")
    assert expected > 1 and (result["fid"], result["n"]) == (pytest.approx(expected, rel=1e-4), 6)

    batch_sizes = []
    original = Inception._compute_features
    monkeypatch.setattr(
        Inception, "_compute_features", lambda s, x: batch_sizes.append(len(x)) or original(s, x)
    )
    save_pngs(tmp_path / "a", b[:2])  # other pixels under the same names
    assert run_fid("a", "b")["fid"] < result["fid"] and sum(batch_sizes) == 6


def test_real_features_stay_within_1e_4_of_stock(real_inception):
    images = np.load(shared("data/cifar10_test_2048.npz"))["images"][:16]
    stock = FeatureExtractorInceptionV3("stock", ["2048"], real_inception)
    (expected,) = stock(torch.tensor(images).permute(0, 3, 1, 2))
    (features,) = Inception(real_inception).features([images])
    np.testing.assert_allclose(features, expected, rtol=0, atol=1e-4)


@pytest.mark.slow
def test_fid_of_256_cifar10_test_images_matches_known_value(cli, tmp_path, real_inception):
    np.savez(
        tmp_path / "test.npz", images=np.load(shared("data/cifar10_test_2048.npz"))["images"][:256]
    )
    reference = shared("data/cifar10_train_stats.npz")
    outcome = cli(
        "fid", tmp_path / "test.npz", reference, "--inception-weights", real_inception, "--json"
    )
    result = json.loads(outcome.out)
    assert (result["fid"], result["n"]) == (pytest.approx(90.300, abs=0.02), 256)


def test_two_statistics_files_give_the_closed_form(cli, tmp_path):
    np.savez(tmp_path / "a.npz", mu=np.float32([0, 0]), sigma=np.diag(np.float32([1, 4])))
    np.savez(tmp_path / "b.npz", mu=[3.0, 4.0], sigma=np.diag([9.0, 4.0]))
    result = json.loads(cli("fid", tmp_path / "a.npz", tmp_path / "b.npz", "--json").out)
    assert (result["fid"], result["n"]) == (pytest.approx(25 + (3 - 1) ** 2), None)


@pytest.mark.parametrize(("n_a", "n_b"), [(2, 2), (30, 900), (900, 30), (100, 120), (900, 900)])
def test_distance_matches_torch_fidelity_at_any_rank(n_a, n_b):
    rng = np.random.default_rng(0)
    mixing = rng.normal(size=(300, 300)) / np.arange(1, 301)[:, None]
    mixing[:, 7] = 0  # a feature that never varies
    a, b = (
        compute_statistics((rng.normal(shift, 0.3, (n, 300)) @ mixing).clip(0).__getitem__, n)
        for n, shift in [(n_a, 0), (n_b, 0.1)]
    )
    (expected,) = fid_statistics_to_metric(vars(a), vars(b), False).values()
    for first in (a, Statistics(a.mu, a.sigma)):
        assert compute_frechet_distance(first, b) == pytest.approx(expected, abs=1e-4)


@pytest.fixture
def torch_fidelity_values(monkeypatch):
    """Record each FID that torch-fidelity returns."""
    values = []

    def record_fid(*arguments, **options):
        metrics = fid_statistics_to_metric(*arguments, **options)
        values.extend(metrics.values())
        return metrics

    monkeypatch.setattr(metric_fid, "fid_statistics_to_metric", record_fid)
    return values


@pytest.mark.parametrize(
    ("n", "feature_count", "uses_torch_fidelity"),
    [(50_000, 16, True), (60_000, 16, True), (49_999, 16, False), (50_000, 12, False)],
)
def test_decomposition_reports_torch_fidelity_fid_from_50000_inception_samples(
    monkeypatch, torch_fidelity_values, n, feature_count, uses_torch_fidelity
):
    monkeypatch.setattr(statistics_module, "INCEPTION_FEATURES", 16)  # 2048 would take minutes
    rng = np.random.default_rng(0)
    features = rng.random((n, feature_count), np.float32)
    reference = Statistics(np.zeros(feature_count), np.cov(rng.random((feature_count, 40))))
    decomposition = FrechetDecomposition(features.__getitem__, n, reference)
    distance = decomposition.distance
    assert torch_fidelity_values == ([distance] if uses_torch_fidelity else [])
    assert distance == pytest.approx(decomposition.spectral_distance, rel=1e-10)


@pytest.mark.parametrize(("n", "uses_torch_fidelity"), [(50_000, True), (49_999, False)])
def test_fid_command_reports_torch_fidelity_fid_from_50000_samples(
    cli, tmp_path, torch_fidelity_values, n, uses_torch_fidelity
):
    identity = np.eye(2048, dtype=np.float32)
    write_statistics(tmp_path / "a.npz", Statistics(np.zeros(2048, np.float32), identity, n))
    write_statistics(tmp_path / "b.npz", Statistics(np.ones(2048), 9 * identity, 50_000))
    fid = json.loads(cli("fid", tmp_path / "a.npz", tmp_path / "b.npz", "--json").out)["fid"]
    assert torch_fidelity_values == ([fid] if uses_torch_fidelity else [])
    assert fid == pytest.approx(2048 * (1 + (3 - 1) ** 2))


def test_distance_supports_zero_covariance():
    point = compute_statistics(np.ones((5, 3)).__getitem__, 5)
    assert compute_frechet_distance(point, Statistics(np.zeros(3), 2 * np.eye(3))) == 3 + 6


@pytest.mark.parametrize("shape", [(1, 1), (20, 64), (299, 299), (400, 310)])
def test_any_size_is_resized_as_torch_fidelity_does(seeded_inception, shape):
    images = np.random.default_rng(0).integers(0, 256, (1, *shape, 3), np.uint8)
    stock = FeatureExtractorInceptionV3("stock", ["2048"], seeded_inception)
    (expected,) = stock(torch.tensor(images).permute(0, 3, 1, 2))
    (features,) = Inception(seeded_inception).features([images])
    np.testing.assert_allclose(features, expected, rtol=1e-4, atol=1e-4)


def test_streamed_statistics_match_numpy():
    features = np.random.default_rng(0).normal(1e4, 1, (5000, 6)).astype(np.float32)
    statistics = compute_statistics(features.__getitem__, 4999)
    np.testing.assert_allclose(statistics.mu, features[:4999].mean(axis=0, dtype=float), rtol=1e-12)
    np.testing.assert_allclose(statistics.sigma, np.cov(features[:4999].T), atol=1e-10)


def test_standard_error_matches_deviation_across_seeds():
    rng, n = np.random.default_rng(0), 400
    mixing = rng.normal(size=(8, 8))
    reference = Statistics(np.full(8, 0.5), np.diag([0.0, *rng.uniform(1, 9, 7)]))
    distances, errors = [], []
    for _ in range(300):
        read = (rng.laplace(size=(n, 8)) @ mixing).__getitem__
        statistics = compute_statistics(read, n)
        distances.append(compute_frechet_distance(statistics, reference))
        errors.append(FrechetDecomposition(read, n, reference).compute_influences().std() / n**0.5)
    assert np.mean(errors) == pytest.approx(np.std(distances), rel=0.12)  # 3 σ of 300 trials


@pytest.mark.parametrize("n", [5, 60])
def test_influence_is_derivative_with_respect_to_sample_weight(n):
    rng = np.random.default_rng(0)
    x, reference = rng.normal(size=(n, 8)), Statistics(np.ones(8), np.cov(rng.random((8, 20))))

    def compute_reweighted_distance(index, step):
        weights = np.full(n, (1 - step) / n)
        weights[index] += step
        reweighted = Statistics(weights @ x, np.cov(x.T, ddof=0, aweights=weights) * n / (n - 1))
        return compute_frechet_distance(reweighted, reference)

    slopes = [
        (compute_reweighted_distance(i, 1e-4) - compute_reweighted_distance(i, -1e-4)) / 2e-4
        for i in range(n)
    ]
    np.testing.assert_allclose(
        FrechetDecomposition(x.__getitem__, n, reference).compute_influences(), slopes, atol=1e-3
    )


def test_identical_samples_have_no_influence():
    read = np.ones((5, 3)).__getitem__
    assert (
        not FrechetDecomposition(read, 5, Statistics(np.zeros(3), np.eye(3)))
        .compute_influences()
        .any()
    )


def test_paired_error_matches_deviation_of_difference_across_seeds():
    rng, n = np.random.default_rng(0), 640
    reference, differences, paired, unpaired = (
        Statistics(np.full(8, 0.5), 2 * np.eye(8)),
        [],
        [],
        [],
    )
    for _ in range(300):
        shared_noise, rows = rng.laplace(size=(n, 8)), []
        for x in (0.7 * shared_noise, 0.7 * shared_noise + 0.1 * rng.normal(size=(n, 8))):
            statistics = compute_statistics(x.__getitem__, n)
            effects = FrechetDecomposition(x.__getitem__, n, reference).compute_influences()
            row = Row(
                "x",
                0.0,
                1,
                n,
                compute_frechet_distance(statistics, reference),
                effects.std() / n**0.5,
            )
            rows.append(replace(row, influences=tuple(effects.reshape(32, -1).mean(axis=1))))
        differences.append(rows[0].fid - rows[1].fid)
        paired.append(compute_difference(*rows).standard_error)
        unpaired.append(compute_difference(rows[0], replace(rows[1], seed=1)).standard_error)
    assert np.mean(paired) == pytest.approx(np.std(differences), rel=0.12)  # 3 σ of 300 trials
    assert np.mean(unpaired) > 5 * np.mean(paired)


def test_only_training_set_is_identified_as_training_set():
    training = read_statistics(shared("data/cifar10_train_stats.npz"))
    shifted = Statistics(training.mu + 1e-3, training.sigma)
    assert (
        identify_reference("cifar10", training)
        == identify_reference("cifar10", shifted, "cifar10")
        == "training set"
    )
    assert (
        identify_reference("cifar10", shifted) == identify_reference("celeba", training) == "other"
    )
    assert identify_reference("celeba", shifted) == "unverified"


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"mu": np.zeros(2)}, "mu and sigma"),
        ({"mu": np.zeros(2), "sigma": np.eye(3)}, "D×D"),
        ({"mu": [np.nan, 0], "sigma": np.eye(2)}, "not finite"),
        ({"mu": np.zeros(2), "sigma": -np.eye(2)}, "not a covariance"),
        ({"mu": np.zeros(2), "sigma": np.eye(2)}, "describes 2 features"),
        ({"images": random_images(1)}, "at least 2"),
    ],
)
def test_invalid_sets_are_rejected_before_inception_loads(cli, tmp_path, arrays, cause):
    np.savez(tmp_path / "a.npz", images=random_images(2))
    np.savez(tmp_path / "b.npz", **arrays)
    arguments = [
        "fid",
        tmp_path / "a.npz",
        tmp_path / "b.npz",
        "--inception-weights",
        tmp_path / "absent",
    ]
    assert cli(*arguments).is_input_error(cause)


def test_invalid_inception_files_are_rejected_and_run_no_code(cli, tmp_path):
    images, weights = tmp_path / "a.npz", tmp_path / "weights.pth"
    np.savez(images, images=random_images(2))
    arguments = ["fid", images, images, "--inception-weights", weights]
    assert cli(*arguments).is_input_error("No such file")
    for content, cause in [
        ({"fc.bias": torch.zeros(1)}, "Inception"),
        (Payload(tmp_path / "ran"), "tensors"),
    ]:
        torch.save(content, weights)
        assert cli(*arguments).is_input_error(cause)
    assert not (tmp_path / "ran").exists()


def test_different_image_sizes_require_an_option(cli, tmp_path, seeded_inception):
    np.savez(tmp_path / "crops.npz", images=random_images(2, size=64))
    uncropped = save_celeba(tmp_path, n=2, train=2) / "img_align_celeba"
    arguments = ["fid", tmp_path / "crops.npz", uncropped, "--inception-weights", seeded_inception]
    outcome = cli(*arguments)
    for cause in ("64×64", "178×218", "prepare --as celeba", "--allow-different-sizes"):
        assert outcome.is_input_error(cause)
    assert cli(*arguments, "--allow-different-sizes").out.startswith("FID ")


def test_real_training_statistics_with_shifted_means_are_another_resize():
    training = read_statistics(shared("data/cifar10_train_stats.npz"))
    shifted = replace(training, mu=training.mu + np.linspace(-0.013, 0.013, 2048))
    assert identify_reference("cifar10", shifted) == "training set, another resize"
