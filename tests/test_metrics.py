"""Inception Score, precision and recall against torch-fidelity, and reuse of eigenvalues."""

import json

import numpy as np
import pytest
import torch
from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3
from torch_fidelity.metric_isc import isc_featuresdict_to_metric
from torch_fidelity.metric_prc import prc_features_to_metric

import repro
from repro.core.errors import InputError
from repro.scoring import inception_score, precision_recall, statistics
from repro.scoring.distance import measure_distance
from repro.scoring.features import FeatureExtractor
from repro.scoring.inception_score import compute_inception_score, load_classifier
from repro.scoring.precision_recall import compute_precision_recall, compute_radii
from repro.scoring.statistics import Statistics


def test_inception_score_matches_torch_fidelity(seeded_inception, monkeypatch):
    monkeypatch.setattr(inception_score, "_ROWS_PER_BATCH", 50)
    # The rows are sorted by scale, so the result depends on the shuffle.
    scales = torch.linspace(0, 8, 123)[:, None]
    features = torch.randn(123, 2048, generator=torch.Generator().manual_seed(0)) * scales
    stock = FeatureExtractorInceptionV3("stock", ["logits_unbiased"], seeded_inception)
    stock.AvgPool.register_forward_hook(lambda *_: features)
    (logits,) = stock(torch.zeros(1, 3, 8, 8, dtype=torch.uint8))
    expected = isc_featuresdict_to_metric({"logits": logits}, "logits", verbose=False)
    classifier = FeatureExtractor("inception", seeded_inception).classifier
    assert expected["inception_score_mean"] > 2
    assert compute_inception_score(features.numpy().__getitem__, 123, classifier) == {
        "inception_score": pytest.approx(expected["inception_score_mean"], abs=1e-4),
        "inception_score_spread": pytest.approx(expected["inception_score_std"], abs=1e-4),
    }


@pytest.mark.parametrize(
    ("create_state", "cause"),
    [
        (lambda: {"fc.weight": torch.zeros(1008, 2048)}, "same for every class"),
        (lambda: {"fc.weight": torch.full((1008, 2048), torch.nan)}, "not finite"),
        (lambda: {"fc.weight": torch.eye(4)}, "no fc.weight of shape"),
        (lambda: {"fc.bias": torch.ones(1008)}, "no fc.weight"),
        (lambda: torch.ones(3), "no fc.weight"),
    ],
)
def test_weights_without_classifier_are_rejected(tmp_path, create_state, cause):
    torch.save(create_state(), tmp_path / "weights.pth")
    with pytest.raises(InputError, match=f"needs a classifier.*{cause}"):
        load_classifier(tmp_path / "weights.pth")


@pytest.mark.parametrize("block_rows", [2048, 64])
@pytest.mark.parametrize("duplicate_count", [0, 40])
def test_precision_and_recall_match_torch_fidelity(monkeypatch, block_rows, duplicate_count):
    monkeypatch.setattr(precision_recall, "_MAX_BLOCK_ROWS", block_rows)
    generator = np.random.default_rng(0)
    features = generator.normal(0.3, 0.8, (300, 12)).astype(np.float32)
    reference = generator.normal(size=(430, 12)).astype(np.float32)
    features[:duplicate_count] = features[0]
    expected = prc_features_to_metric(*map(torch.from_numpy, (features, reference)), verbose=False)
    assert 0.1 < expected["recall"] < expected["precision"] - 0.1 < 0.9
    for reference_radii in (None, compute_radii(reference)):
        assert compute_precision_recall(features, reference, reference_radii) == {
            "feature_precision": pytest.approx(expected["precision"], abs=1e-4),
            "feature_recall": pytest.approx(expected["recall"], abs=1e-4),
        }


def test_radius_is_inclusive_distance_to_third_neighbour():
    reference = np.array([[0], [1], [2], [3]], np.float32)
    assert compute_radii(reference).tolist() == [3, 2, 2, 3]
    features = np.array([[6], [7], [8], [9]], np.float32)
    assert compute_precision_recall(features, reference) == {
        "feature_precision": 0.25,
        "feature_recall": 0.25,
    }


def test_too_few_samples_and_different_dimensions_are_rejected():
    x = np.eye(19, dtype=np.float32)
    with pytest.raises(InputError, match="at least 20 samples, not 19"):
        compute_inception_score(x.__getitem__, 19, x)
    for features, reference in [(x[:3], x), (x, x[:3])]:
        with pytest.raises(InputError, match="at least 4 images in each set, not 3"):
            compute_precision_recall(features, reference)
    with pytest.raises(InputError, match="cannot compare features"):
        compute_precision_recall(x, x[:, :5])


@pytest.fixture
def eigensolver_calls(monkeypatch):
    calls = []

    def record_calls(name, solver):
        monkeypatch.setattr(np.linalg, name, lambda matrix: calls.append(name) or solver(matrix))

    for name in ("eigh", "eigvalsh"):
        record_calls(name, getattr(np.linalg, name))
    return calls


def test_cells_share_eigenvalues_of_equal_references_only(eigensolver_calls):
    generator = np.random.default_rng(0)
    features, variances = generator.normal(size=(500, 520)), generator.random(520)

    def measure_cell(x, reference_variances):
        reference = Statistics(np.zeros(520), np.diag(reference_variances))
        return measure_distance(x.__getitem__, 500, reference, "inception")

    first = measure_cell(features, variances)
    measure_cell(2 * features, variances)
    assert eigensolver_calls == ["eigh", "eigvalsh", "eigh"]
    measure_cell(features, variances**2)
    assert eigensolver_calls[3:] == ["eigh", "eigvalsh"]
    assert measure_cell(features, variances) == first


def test_cached_fractions_equal_recomputed_fractions(monkeypatch):
    features = np.random.default_rng(0).normal(size=(2500, 8))
    arguments = features.__getitem__, 2500, Statistics(np.ones(8), np.eye(8)), "inception"
    cached = measure_distance(*arguments)
    monkeypatch.setattr(statistics, "_MAX_CACHED_FRACTIONS", 0)
    assert "estimate" in cached and measure_distance(*arguments) == cached


@pytest.mark.parametrize(("n", "solver_count"), [(50_000, 1), (550, 2)])
def test_fid_estimate_reuses_eigenvalues_and_matches_separate_calls(
    cli, tmp_path, eigensolver_calls, n, solver_count
):
    features = np.random.default_rng(0).normal(size=(600, 8))
    np.savez(a := tmp_path / "a.npz", features=features)
    np.savez(b := tmp_path / "b.npz", mu=np.ones(8), sigma=np.eye(8))
    result = json.loads(cli("fid", a, b, "--json", "--estimate-at", n).out)
    assert len(eigensolver_calls) == solver_count
    expected = repro.estimate_fid(features, np.ones(8), np.eye(8), n).columns()
    expected["fid"] = repro.compute_fid(a, b)
    assert {name: result[name] for name in expected} == pytest.approx(expected, rel=1e-12)
    np.savez(b, mu=np.ones(9), sigma=np.eye(9))
    assert cli("fid", a, b, "--estimate-at", n).is_input_error("9")
