import hashlib
import io

import numpy as np
import pyarrow
import pytest
from file_server import start_server  # noqa: F401
from PIL import Image
from pyarrow import parquet
from support import pixels_of, random_images, tiny_plan

from repro.core.errors import InputError
from repro.data import cifar10, cifar10_mirror
from repro.data.cifar10_mirror import fetch_cifar10, rank_images
from repro.data.sources import open_built_in
from repro.storage.downloads import Download
from repro.workflow.stages.stage import run_job
from repro.workflow.stages.table2 import open_table2_images

SPLITS = {"train": random_images(20, size=32), "test": random_images(10, size=32, seed=1)}
SPLITS["train"][7] = SPLITS["train"][3]  # duplicates must not disturb the order
LABELS = {"train": "cifar10", "test": cifar10.TEST_SET}


def publish_split(server, split, pixels):
    """Serve `pixels` in random order, in the hub's Parquet schema."""
    rows = []
    for image in np.random.default_rng(0).permutation(pixels):
        Image.fromarray(image).save(png := io.BytesIO(), "PNG")
        rows.append({"img": {"bytes": png.getvalue(), "path": None}, "label": 0})
    parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO())
    path = f"/datasets/uoft-cs/cifar10/resolve/main/plain_text/{split}-00000-of-00001.parquet"
    server.files[path] = file.getvalue()


@pytest.fixture
def hub(server, monkeypatch, tmp_path):
    """Serve a small fake CIFAR-10 from a mock hub. The official URL returns 404."""
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setattr(cifar10, "DOWNLOAD", Download(f"{server.url}/official", "a.tgz", "md5:0"))
    digests = {hashlib.sha256(SPLITS[split].data).hexdigest(): LABELS[split] for split in SPLITS}
    monkeypatch.setattr(cifar10, "OFFICIAL", digests)
    monkeypatch.setattr(cifar10_mirror, "RANKS_PATH", tmp_path / "ranks.npz")
    np.savez(tmp_path / "ranks.npz", **{split: rank_images(SPLITS[split]) for split in SPLITS})
    for split, pixels in SPLITS.items():
        publish_split(server, split, pixels)
    return server


@pytest.mark.parametrize("split", SPLITS)
def test_mirror_gives_the_official_order_and_then_needs_no_network(hub, split):
    images = fetch_cifar10(split)
    np.testing.assert_array_equal(pixels_of(images), SPLITS[split])
    assert images.official == LABELS[split]
    hub.offsets.clear()
    assert fetch_cifar10(split).files == images.files and not hub.offsets


@pytest.mark.parametrize(
    ("pixels", "cause"),
    [
        (np.concatenate([SPLITS["train"][:-1], SPLITS["train"][-1:] ^ 1]), "images differ"),
        (SPLITS["train"][:-1], "19 rows, expected 20"),
        (random_images(20, size=16), "16×16, expected 32×32"),
    ],
)
def test_mirror_with_other_images_is_rejected(hub, pixels, cause):
    publish_split(hub, "train", pixels)
    with pytest.raises(InputError, match=f"404.*{cause}"):
        fetch_cifar10()


def test_run_falls_back_for_training_and_test_images(hub, tmp_path):
    assert open_built_in("cifar10").official == "cifar10"
    plan = tiny_plan(tmp_path / "run", {"only": ["cifar10"], "table2": {"n": 2}})
    run_job(plan, plan.get_job("download", "cifar10"))
    hub.stop()
    images, _ = open_table2_images(plan)
    np.testing.assert_array_equal(pixels_of(images), SPLITS["test"])


def test_packaged_ranks_are_permutations():
    with np.load(cifar10_mirror.RANKS_PATH) as ranks:
        np.testing.assert_array_equal(np.sort(ranks["train"]), np.arange(50_000))
        np.testing.assert_array_equal(np.sort(ranks["test"]), np.arange(10_000))
