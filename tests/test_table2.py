"""Reconstruction errors, and KID: the two measurements beside Table 1."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
import torch_fidelity
from support import random_images, run_stages, save_cifar10, save_pngs, tiny_plan

import repro
from repro.core.types import Cell
from repro.data.sources import open_test_images
from repro.verification.reconstruction import Reconstruction
from repro.workflow.planning import stores


@pytest.fixture
def mine(tmp_path, tiny_model):
    images = save_pngs(tmp_path / "in", random_images(9))
    dataset = {"model": str(tiny_model), "images": str(images)}
    return {"only": ["mine"], "datasets": {"mine": dataset}, "grid": {"eta": 0, "steps": 2}}


def test_table_2_is_the_error_on_a_unit_scale_and_extends(tmp_path, mine, tiny_model, evaluations):
    def errors(n, report=False):
        run_stages(tiny_plan(tmp_path / "out", mine, {"table2": {"n": n, "steps": [4, 2]}}), report)
        return pd.read_csv(tmp_path / "out" / "table2.csv") if n else None

    errors(3)
    evaluations.clear()
    table = errors(5)
    assert sum(evaluations) == 2 * 2 * (2 + 4) and table["steps"].tolist() == [2, 4]
    assert set(table["verdict"]) == {"not comparable"} and set(table["n"]) == {5}
    model, tau = repro.load_model(tiny_model), [0, 250, 500, 750]
    unit = torch.tensor(random_images(9)[:5]).permute(0, 3, 1, 2) / 255
    again = repro.sample(model, repro.encode(model, 2 * unit - 1, tau), tau, 0) / 2 + 0.5
    assert table["error"][1] == pytest.approx(float((again - unit).square().mean()), rel=1e-3)

    assert errors(5, report=True).equals(table)
    assert "reconstruction error of 5" in (tmp_path / "out" / "report.html").read_text()
    assert set(errors(3)["n"]) == {3} and errors(5, report=True).equals(table)
    shutil.rmtree(tmp_path / "out" / "work" / "images")
    (tmp_path / "out" / "run.json").unlink()
    assert errors(5, report=True).equals(table)
    errors(0, report=True)
    assert not (tmp_path / "out" / "table2.csv").exists()


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        ({}, "pass"),
        ({"error": 0.02}, "fail"),
        ({"error": 0.008}, "fail"),
        ({"steps": 1000, "error": 0.00004}, "pass"),  # the paper prints one digit
        ({"steps": 1000, "error": 0.0003}, "fail"),
        ({"n": 128}, "undecided"),
        ({"n": 128, "error": 0.02}, "undecided"),
        ({"n": 128, "error": 0.03}, "fail"),
        ({"n": 2, "error": 0.03}, "undecided"),
        ({"weights": "other"}, "undecided"),
        ({"images": "other"}, "not comparable"),
        ({"steps": 15}, "not comparable"),
        ({"error": np.nan}, "fail"),
    ],
)
def test_verdicts(change, verdict):
    right = {"dataset": "cifar10", "steps": 10, "n": 10_000, "error": 0.014, "standard_error": 1e-3}
    columns = {"images": "test set", "weights": "authors' EMA"}
    assert Reconstruction(**right | columns | change).judge()[0] == verdict


def test_cifar10_uses_test_batch_only(tmp_path):
    directory = save_cifar10(tmp_path / "cifar10", random_images(10, size=32))
    with pytest.raises(repro.InputError, match="lacks CIFAR-10's test_batch"):
        open_test_images(directory)
    (directory / "test_batch.bin").write_bytes(bytes([7]) * 3073)
    images = open_test_images(directory)
    assert images.count == 1 and (images.read([0]) == 7).all() and not images.official


def test_kid_matches_torch_fidelity_and_reuses_samples(
    tmp_path, mine, seeded_inception, evaluations
):
    scoring = {"metric": "inception", "inception_weights": str(seeded_inception)}
    settings = mine | {"sampling": {"n": 4}, "scoring": scoring}
    run_stages(tiny_plan(tmp_path / "out", settings))
    assert "kid" not in pd.read_csv(tmp_path / "out" / "table.csv")
    evaluations.clear()
    store = stores.get_sample_store(tiny_plan(tmp_path / "out", settings), "mine", Cell(0.0, 2))
    samples, before = store.create_reader(4)(range(4)), pd.read_csv(tmp_path / "out" / "table.csv")
    store.list_shards(4)[0][1].unlink()
    run_stages(tiny_plan(tmp_path / "out", settings, {"scoring": {"kid": True}}))
    assert pd.read_csv(tmp_path / "out" / "table.csv")[[*before]].equals(before) and not evaluations
    stock = torch_fidelity.calculate_metrics(
        input1=str(save_pngs(tmp_path / "samples", samples)),
        input2=str(tmp_path / "in"),
        feature_extractor_weights_path=str(seeded_inception),
        **{"kid": True, "kid_subset_size": 4, "cuda": False, "cache": False, "verbose": False},
    )
    ours = pd.read_csv(tmp_path / "out" / "table.csv")["kid"][0]
    assert ours == pytest.approx(stock["kernel_inception_distance_mean"], rel=1e-3)
