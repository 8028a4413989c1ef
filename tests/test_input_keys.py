"""A run's keys follow every file that a result is read from, and the way that it is read."""

import shutil

import numpy as np
from PIL import ExifTags, Image
from support import random_images, run_stages, save_pngs, save_tiny_pipeline, shared, tiny_plan

from repro.config.loader import load_config
from repro.models import sources
from repro.storage.files import compute_fingerprint, fingerprint_files
from repro.workflow.execution.cost_estimate import print_cost_estimate
from repro.workflow.planning.planner import create_plan


def inspect_inputs(tmp_path, **dataset):
    settings = {name: str(value) for name, value in dataset.items()}
    return tiny_plan(tmp_path / "out", {"datasets": {"digits": settings}}).inputs["digits"]


def test_exif_orientation_changes_the_images_key(tmp_path):
    directory, exif = save_pngs(tmp_path / "images", random_images(2)), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (8, 8)).save(directory / "x.jpg", exif=exif)
    old_key = fingerprint_files(sorted(directory.iterdir()))
    assert inspect_inputs(tmp_path, images=directory).images_key != old_key


def test_model_key_covers_every_shard(tmp_path):
    keys = set()
    for seed in (0, 1):
        unet = save_tiny_pipeline(tmp_path / "model", seed=seed, in_channels=1, out_channels=1).unet
        shutil.rmtree(tmp_path / "model" / "unet")
        unet.save_pretrained(tmp_path / "model" / "unet", max_shard_size="20KB")
        keys.add(inspect_inputs(tmp_path, model=tmp_path / "model").model_key)
    assert len(keys) == 2


def test_hub_model_key_changes_only_if_it_was_misread(tmp_path, monkeypatch):
    save_tiny_pipeline(model := tmp_path / "model", in_channels=1, out_channels=1)
    monkeypatch.setattr(sources, "locate_model", lambda *_, **__: model)
    assert inspect_inputs(tmp_path, model="owner/name").model_key == compute_fingerprint(
        "owner/name"
    )
    shutil.copytree(model / "unet", model / "unet_ema")
    assert inspect_inputs(tmp_path, model="owner/name").model_key != compute_fingerprint(
        "owner/name"
    )


def test_run_accepts_the_final_checkpoint_of_another_run(tmp_path, finished_run):
    (checkpoint,) = finished_run.glob("work/training/*/final-*.pt")
    plan = tiny_plan(tmp_path, {"datasets": {"digits": {"model": str(checkpoint)}}})
    assert run_stages(plan)[-1] == "table"


def test_statistics_from_another_resize_are_named_before_sampling(tmp_path, capfd, cli):
    with np.load(shared("data/cifar10_train_stats.npz")) as statistics:
        np.savez(tmp_path / "resized.npz", mu=statistics["mu"] + 0.01, sigma=statistics["sigma"])
    settings = [f"out={tmp_path / 'run'}", f"datasets.cifar10.reference={tmp_path / 'resized.npz'}"]
    print_cost_estimate(create_plan(load_config(["quick"], [*settings, "sampling.n=2"])))
    assert "training set under another resize" in capfd.readouterr().out
    table = (
        'dataset,eta,steps,n,fid,reference\ncifar10,0,10,50000,13.4,"training set, another resize"'
    )
    (tmp_path / "table.csv").write_text(table)
    outcome = cli("check", tmp_path / "table.csv")
    assert outcome.status == 3 and "training set under another resize" in outcome.out
