"""Samples, features and statistics in the array files that other tools write."""

import json

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from support import Payload, pixels_of, random_images, save_pngs

from repro.core.errors import InputError
from repro.data.sources import open_images
from repro.scoring import reference
from repro.scoring.fid import fingerprint_set, open_image_set
from repro.scoring.statistics import Statistics

IMAGES = random_images(4)
NCHW = IMAGES.transpose(0, 3, 1, 2).copy()
SIGNED = NCHW.astype(np.float32) / 127.5 - 1
FEATURES = np.random.default_rng(0).random((600, 16)).astype(np.float32)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def prepare(cli):
    def run(source, *options):
        outcome = cli("prepare", source, "--out", "out.npz", *options)
        assert outcome.status == 0, outcome
        return np.load("out.npz")["images"]

    return run


WRITERS = {
    "labelled.npz": lambda path: np.savez(path, IMAGES, np.arange(4)),
    "one_hot.npz": lambda path: np.savez_compressed(path, samples=NCHW, labels=np.eye(4, 10)),
    "metadata.npz": lambda path: np.savez(path, x=IMAGES, arguments={"seed": 0}),
    "channels_first.npy": lambda path: np.save(path, NCHW),
    "fortran.npy": lambda path: np.save(path, np.asfortranarray(NCHW)),
    "floats.npz": lambda path: np.savez(path, SIGNED.transpose(0, 2, 3, 1)),
    "float16.npy": lambda path: np.save(path, SIGNED.astype(np.float16)),
    "byte_floats.npy": lambda path: np.save(path, IMAGES.astype(">f8")),
    "int64.npy": lambda path: np.save(path, IMAGES.astype(np.int64)),
    "tensor.pt": lambda path: torch.save(torch.tensor(SIGNED, requires_grad=True), path),
    "dict.pth": lambda path: torch.save({"samples": torch.tensor(NCHW), "step": 3}, path),
    "tuple.pt": lambda path: torch.save((torch.tensor(NCHW), torch.arange(4)), path),
    "batches.pt": lambda path: torch.save(list(torch.tensor(SIGNED).split(3)), path),
    "list.pt": lambda path: torch.save(list(torch.tensor(SIGNED)), path),
    "x.safetensors": lambda path: save_file({"samples": NCHW}, path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_array_file_gives_original_pixels(prepare, name):
    WRITERS[name](name)
    assert np.array_equal(prepare(name), IMAGES)


def test_unclamped_samples_are_clamped(prepare):
    np.save("x.npy", np.float32([-1.2, -1, 0.004, 1, 1.2]).reshape(1, 1, 5, 1).repeat(2, axis=1))
    assert prepare("x.npy")[0, 0, :, 0].tolist() == [0, 0, 128, 255, 255]


@pytest.mark.parametrize(
    ("arrays", "option", "value", "expected"),
    [
        ({"x": IMAGES / 255}, "--pixel-range", "unit", IMAGES),
        ({"x": IMAGES / 255 - 1e-3}, "--pixel-range", "unit", IMAGES),
        ({"x": (IMAGES | 128) / 127.5 - 1}, "--pixel-range", "signed", IMAGES | 128),
        ({"real": IMAGES // 2, "fake": IMAGES}, "--key", "fake", IMAGES),
        ({"x": SIGNED[..., :3]}, "--layout", "NCHW", IMAGES[:, :, :3]),
        ({"x": SIGNED[0]}, "--layout", "CHW", IMAGES[:1]),
        ({"x": IMAGES[0]}, "--layout", "HWC", IMAGES[:1]),
    ],
)
def test_ambiguous_file_names_resolving_option(cli, prepare, arrays, option, value, expected):
    np.savez("x.npz", **arrays)
    assert cli("prepare", "x.npz", "--out", "out.npz").is_input_error(option)
    assert np.array_equal(prepare("x.npz", option, value), expected)


def test_invalid_pixel_values_are_rejected(cli):
    np.save("x.npy", SIGNED)
    outcome = cli("prepare", "x.npy", "--out", "out.npz", "--pixel-range", "unit")
    assert outcome.is_input_error("contradicts --pixel-range unit")
    np.save("x.npy", np.where(SIGNED > 0.9, np.nan, SIGNED))
    assert cli("prepare", "x.npy", "--out", "out.npz").is_input_error("not finite")


def test_shards_are_concatenated_with_one_pixel_range(tmp_path):
    images = np.concatenate([IMAGES | 128, IMAGES])  # the first shard alone would be ambiguous
    for index, shard in enumerate(np.split(images, [3, 7])):
        np.savez_compressed(f"samples_{index}.npz", samples=shard / 127.5 - 1)
        np.savez(f"statistics_{index}.npz", pool_3=FEATURES)
    source = open_image_set(tmp_path)
    assert np.array_equal(source.read([7, 0, 3, 2]), images[[7, 0, 3, 2]])
    assert [path.name for path in source.files] == [f"samples_{i}.npz" for i in range(3)]


def test_output_inside_shard_directory_is_not_a_shard(prepare):
    np.savez("0.npz", images=IMAGES)
    assert np.array_equal(prepare("."), IMAGES)
    assert np.array_equal(prepare("."), IMAGES)


@pytest.mark.parametrize("extra_file", ["preview", "other key", "other size"])
def test_mixed_directory_requires_include(cli, prepare, tmp_path, extra_file):
    np.savez("samples_0.npz", IMAGES)
    if extra_file == "preview":
        save_pngs(tmp_path, IMAGES[:1])
    elif extra_file == "other key":
        np.savez("z.npz", real=IMAGES)
    else:
        np.savez("z.npz", random_images(2, size=16))
    assert cli("prepare", ".", "--out", "out.npz").is_input_error("--include")
    assert np.array_equal(prepare(".", "--include", "samples_*"), IMAGES)


def test_image_directory_ignores_its_own_array_copy(tmp_path):
    np.savez(save_pngs(tmp_path, IMAGES) / "copy.npz", images=IMAGES)
    assert np.array_equal(pixels_of(open_images(tmp_path)), IMAGES)


@pytest.mark.parametrize("name", ["pool_3.npz", "x.npy", "x.pt", "shards", "mu.pt", "mean.npz"])
def test_features_give_the_fid_of_their_statistics(cli, tmp_path, name):
    mu, sigma = FEATURES.mean(axis=0, dtype=float), np.cov(FEATURES.T)
    np.savez("statistics.npz", mu=mu, sigma=sigma)
    np.savez("reference.npz", mu=mu + 0.1, sigma=np.eye(16))
    np.savez("mean.npz", mean=mu, cov=sigma)
    torch.save({"mu": torch.tensor(mu), "sigma": torch.tensor(sigma)}, "mu.pt")
    np.savez("pool_3.npz", pool_3=FEATURES, logits=FEATURES[:, :5])
    np.save("x.npy", FEATURES)
    torch.save(torch.tensor(FEATURES)[..., None, None], "x.pt")
    (tmp_path / "shards").mkdir()
    for index, shard in enumerate(np.split(FEATURES, 3)):
        np.savez(f"shards/{index}.npz", pool_3=shard)
    expected = json.loads(cli("fid", "statistics.npz", "reference.npz", "--json").out)["fid"]
    result = json.loads(cli("fid", name, "reference.npz", "--json").out)
    assert result["fid"] == pytest.approx(expected, rel=1e-9)
    assert result["n"] == (None if name.startswith("m") else 600)


def test_features_allow_an_estimate(cli):
    np.save("x.npy", FEATURES)
    np.savez("reference.npz", mu=np.zeros(16), sigma=np.eye(16))
    outcome = cli("fid", "reference.npz", "x.npy", "--estimate")
    assert outcome.status == 0 and "Estimated for 50,000" in outcome.out


def test_feature_directory_key_covers_every_shard(tmp_path):
    np.save("0.npy", FEATURES)
    np.save("1.npy", FEATURES)
    key = fingerprint_set(open_image_set(tmp_path), tmp_path)
    np.save("1.npy", FEATURES[1:])
    assert fingerprint_set(open_image_set(tmp_path), tmp_path) != key


def test_covariance_matrix_is_not_read_as_features(cli):
    np.save("sigma.npy", np.eye(16))
    assert cli("fid", "sigma.npy", "sigma.npy").is_input_error("arr_0 (float64, shape (16, 16))")


def test_array_files_run_no_code(tmp_path):
    payload = Payload(tmp_path / "ran")
    np.save("x.npy", np.full((2, 8, 8, 3), payload))
    torch.save({"images": payload}, "x.pt")
    for name, cause in [("x.npy", "pickled"), ("x.pt", "other than tensors")]:
        with pytest.raises(InputError, match=cause):
            open_image_set(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_fid_reports_unknown_origin_of_statistics(cli):
    np.savez("a.npz", mu=np.zeros(2), sigma=np.eye(2))
    outcome = cli("fid", "a.npz", "a.npz", "--json")
    assert "a.npz: cannot tell how these statistics were made" in outcome.err
    assert json.loads(outcome.out)["statistics_origins"] == {"a.npz": "unknown"}


# pytorch-fid's resize minus torch-fidelity's, averaged over the first 400 training images.
RESIZE_SHIFT = np.array([-49, 0, -25, -9, -5, -71, -111, -96, 3, -17, -35, -107, 107, 2, 9, -11])


@pytest.mark.parametrize(
    ("dataset_name", "shift_factor", "correlation_noise", "n", "expected"),
    [
        ("cifar10", 1, 0.004, None, "training set, another resize"),
        ("cifar10", 1, 0.004, 50_000, "training set, another resize"),
        ("cifar10", 1, 0.011, None, "other"),  # the test set
        ("cifar10", 1, 0.004, 40_000, "other"),
        ("cifar10", 0.05, 0.001, None, "other"),  # a large subset under torch-fidelity's resize
        ("cifar10", 10, 0.004, None, "other"),
        ("celeba", 1, 0.004, None, "other"),
    ],
)
def test_training_set_is_recognised_under_another_resize(
    dataset_name, shift_factor, correlation_noise, n, expected
):
    mu, upper = np.zeros(2048), np.zeros((16, 16))
    mu[:16] = reference._CIFAR10_MEANS + shift_factor * RESIZE_SHIFT / 1e4
    noise = np.random.default_rng(0).normal(0, correlation_noise, 120)
    upper[np.triu_indices(16, 1)] = np.divide(reference._CIFAR10_CORRELATIONS, 1000) + noise
    sigma = np.eye(2048)
    sigma[:16, :16] += upper + upper.T
    assert reference.identify_reference(dataset_name, Statistics(mu, 0.05 * sigma, n)) == expected
