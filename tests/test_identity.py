"""Weights are recognised by their content, in any file, layout or form of their URL."""

import dataclasses

import pytest
import torch
from support import HUB_MODEL, authors_layout, edit_json

from repro.core.types import INCEPTION_2015, Weights
from repro.models import sources
from repro.models.identity import get_initial_weights_label, identify_weights, list_known_weights
from repro.models.store import open_model, save_model
from repro.scoring.features import FeatureExtractor
from repro.storage.files import hash_file
from repro.verification.verdict import Row, judge_row

DRIVE_ID = "1R_H-fJYXSH79wfSKs9D-fuKQVan5L-GR"


@pytest.mark.parametrize(
    ("url", "dataset_name"),
    [
        (f"https://drive.google.com/file/d/{DRIVE_ID}/view?usp=sharing", "celeba"),
        (f"http://drive.google.com/open?id={DRIVE_ID}", "celeba"),
        (f"https://drive.usercontent.google.com/download?export=download&id={DRIVE_ID}", "celeba"),
        ("https://heibox.uni-heidelberg.de/f/2e4f01e2d9ee49bab1d5", "cifar10"),
        ("HTTP://HEIBOX.uni-heidelberg.de/f/2e4f01e2d9ee49bab1d5/?raw=1", "cifar10"),
        (f"https://drive.google.com.example.org/uc?id={DRIVE_ID}", None),
        (f"https://drive.google.com/uc?id={DRIVE_ID}x", None),
        ("https://example.org/f/2e4f01e2d9ee49bab1d5/", None),
    ],
)
def test_published_url_is_recognised_in_any_form(url, dataset_name):
    download = sources.get_model_download(url)
    assert sources.classify_source(url) == "url"
    assert (
        download == sources.PUBLISHED_CHECKPOINTS[dataset_name]
        if dataset_name
        else download.url == url
    )


def test_converted_copy_is_recognised_after_original_is_loaded(tmp_path, monkeypatch):
    state = authors_layout("cifar10") | {"conv_out.bias": torch.tensor([1.0, 2, 3])}
    torch.save(state, original := tmp_path / "original.ckpt")
    save_model(open_model(str(original)), converted := tmp_path / "converted")
    (converted / "provenance.json").unlink()
    initial_record = open_model(str(converted)).record
    assert initial_record["weights"] == Weights.OTHER

    monkeypatch.setattr(sources, "CIFAR10_EMA_MD5", hash_file(original, "md5"))
    assert open_model(str(original)).record["tensors_sha256"] == initial_record["tensors_sha256"]
    assert open_model(str(converted)).record["weights"] == Weights.EMA
    assert identify_weights(initial_record, list_known_weights())["weights"] == Weights.EMA

    edit_json(converted / "scheduler" / "scheduler_config.json", beta_end=0.03)
    assert open_model(str(converted)).record["weights"] == Weights.OTHER
    edit_json(converted / "scheduler" / "scheduler_config.json", beta_end=0.02)
    edit_json(converted / "unet" / "config.json", attention_head_dim=8)
    assert open_model(str(converted)).record["weights"] == Weights.OTHER
    torch.save(state | {"conv_out.bias": torch.tensor([1.0, 2, 3.000001])}, original)
    assert open_model(str(original)).record["weights"] == Weights.OTHER


def test_hub_model_is_recognised(hub_model, tiny_model):
    assert get_initial_weights_label(hub_model.record) == HUB_MODEL
    assert get_initial_weights_label(open_model(str(tiny_model)).record) == Weights.OTHER


def test_seeded_inception_is_not_recognised(seeded_inception):
    assert FeatureExtractor("inception", seeded_inception).identify() == "other"


def test_inception_is_recognised_by_its_features(real_inception, tmp_path):
    assert FeatureExtractor("inception", real_inception).identify() == INCEPTION_2015
    state = torch.load(real_inception)
    torch.save({key: value.half() for key, value in state.items()}, tmp_path / "rounded.pth")
    assert FeatureExtractor("inception", tmp_path / "rounded.pth").identify() == "other"


@pytest.mark.parametrize(
    ("inception", "verdict"), [(INCEPTION_2015, "pass"), ("other", "undecided")]
)
def test_inception_identity_overrides_the_file_hash(inception, verdict):
    row = Row("cifar10", 0.0, 10, 50_000, 13.36, inception_sha256="another file")
    assert judge_row(dataclasses.replace(row, inception=inception)).verdict == verdict
