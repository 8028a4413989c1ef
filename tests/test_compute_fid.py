"""`repro.compute_fid`, and its agreement with the `fid` command."""

import json

import numpy as np
import pytest
import torch
from support import random_images, save_pngs
from torch_fidelity.metric_fid import fid_features_to_statistics, fid_statistics_to_metric

import repro
from repro.scoring.features import FeatureExtractor

IMAGES, REFERENCE = random_images(60, size=4), random_images(70, size=4, seed=1) // 2
NCHW = torch.from_numpy(IMAGES).permute(0, 3, 1, 2)


@pytest.fixture(scope="module")
def expected_fid():
    pixels = (torch.from_numpy(x).flatten(1).double() / 255 for x in (IMAGES, REFERENCE))
    (fid,) = fid_statistics_to_metric(*map(fid_features_to_statistics, pixels), False).values()
    return pytest.approx(fid, rel=1e-6)


@pytest.mark.parametrize(
    ("images", "options"),
    [
        (IMAGES, {}),
        (IMAGES.transpose(0, 3, 1, 2), {}),
        (torch.from_numpy(IMAGES), {}),
        (NCHW, {}),
        (IMAGES.astype(np.float32), {}),
        ((NCHW / 127.5 - 1).requires_grad_(), {}),
        (NCHW.bfloat16(), {}),
        (NCHW / 255, {"pixel_range": "unit"}),
    ],
)
def test_arrays_and_tensors_match_torch_fidelity(
    pixels_as_inception, expected_fid, images, options
):
    fid = repro.compute_fid(images, REFERENCE, **options)
    assert type(fid) is float and fid == expected_fid


def test_function_and_command_share_result_and_cache(
    pixels_as_inception, cli, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    directory = save_pngs(tmp_path / "reference", IMAGES)  # also the name of an argument
    np.savez("b.npz", images=REFERENCE)
    fid = repro.compute_fid(NCHW, REFERENCE)
    assert json.loads(cli("fid", directory, "b.npz", "--json").out)["fid"] == fid
    assert repro.compute_fid("reference", REFERENCE) == fid
    assert repro.compute_fid(directory, tmp_path / "b.npz") == fid
    assert sum(pixels_as_inception) == len(IMAGES) + len(REFERENCE)


def test_array_that_is_modified_in_place_is_scored_again(pixels_as_inception, expected_fid):
    images = IMAGES // 4
    assert repro.compute_fid(images, REFERENCE) != expected_fid
    images[:] = IMAGES
    assert repro.compute_fid(images, REFERENCE) == expected_fid


def test_custom_weights_key_cache_and_warn(pixels_as_inception, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(FeatureExtractor, "identify", lambda _: "other")
    (weights := tmp_path / "weights.pth").write_bytes(b"the mock network does not read this")
    np.savez(a := tmp_path / "a.npz", images=IMAGES)
    np.savez(b := tmp_path / "b.npz", images=REFERENCE)
    with pytest.warns(UserWarning, match="weights.pth is not the 2015 Inception"):
        repro.compute_fid(IMAGES, REFERENCE, inception_weights=str(weights))
    assert cli("fid", a, b, "--inception-weights", weights).status == 0
    assert pixels_as_inception == [70, 60]
    assert cli("fid", a, b).status == 0
    assert pixels_as_inception == [70, 60, 70, 60]


@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        (NCHW / 255, {}, "ambiguous.*argument `pixel_range`"),
        (np.zeros((5, 3, 4, 3), np.uint8), {}, "NHWC or NCHW.*argument `layout`"),
        (random_images(5), {}, "8×8 images.*4×4 images.*argument `allow_different_sizes`"),
        (np.full((5, 4, 4, 3), np.nan), {}, "not finite"),
        (IMAGES[:1], {}, "one image"),
        (IMAGES[:0], {}, "no images"),
        (IMAGES[0], {}, "has the shape"),
        (np.zeros((5, 48)), {}, "not an N×H×W×C"),
        (IMAGES > 0, {}, "not an N×H×W×C"),
        (list(IMAGES), {}, "not list"),
        ("", {}, "images must be a non-empty path"),
        ("missing.npz", {}, "does not exist"),
        (IMAGES, {"pixel_range": (0, 1)}, "pixel_range must be one of"),
        (IMAGES, {"precision": "half"}, "precision must be one of"),
    ],
)
def test_invalid_input_is_rejected_before_extraction(pixels_as_inception, images, options, message):
    with pytest.raises(repro.InputError, match=message):
        repro.compute_fid(images, REFERENCE, **options)
    assert not pixels_as_inception
