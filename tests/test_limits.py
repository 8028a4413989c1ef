"""Small files cannot exhaust memory or write outside their directory."""

import csv
import gzip
import io
import json
import shutil
import struct
import tarfile
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch
from numpy.lib import format as npy
from PIL import Image
from support import Payload, edit_json, random_images, run_stages, save_tiny_pipeline, tiny_plan

from repro.config.loader import load_config
from repro.core.errors import InputError
from repro.data.sources import open_images
from repro.models.spec import read_model_spec
from repro.models.store import open_model
from repro.scoring.fid import open_image_set
from repro.storage.files import write_table
from repro.storage.tensors import load_tensors

MB = 1 << 20


def is_rejected_within_memory(read, cause, max_bytes=20 * MB):
    """Assert that `read` raises InputError, and return whether peak memory is under the limit."""
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=cause):
            read()
        return tracemalloc.get_traced_memory()[1] < max_bytes
    finally:
        tracemalloc.stop()


def create_npy_header(shape, dtype):
    file = io.BytesIO()
    npy.write_array_header_1_0(file, {"descr": dtype, "fortran_order": False, "shape": shape})
    return file.getvalue()


def save_zip(path, members, padding_mb=0, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method, compresslevel=1) as archive:
        for name, content in members.items():
            with archive.open(name, "w") as member:
                for part in (content, *[bytes(MB)] * padding_mb):
                    member.write(part)
    return path


def create_yaml_bomb(template):
    """Return a "billion laughs" YAML document, in which each level has 9 aliases of the last."""
    return "a0: &a0 {k: 1}\n" + "".join(
        f"a{n}: &a{n} {template.format(', '.join([f'*a{n - 1}'] * 9))}\n" for n in range(1, 12)
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (create_yaml_bomb("[{}]"), "over 100,000 values"),
        (create_yaml_bomb("{{<<: [{}]}}"), "over 100,000 values"),
        ("grid: &a {cells: [*a]}", "over 100,000 values"),
        (f"a: &a {'x' * 50_000}\nseed: [{'*a,' * 5000}]", "over 100,000 values"),
        ("seed: " + "[" * 50_000, "over 16 levels"),
        ("#" * MB, "limit of 128 kB"),
        ("seed: !!python/object/apply:os.getpid []", "could not determine a constructor"),
        ("seed: 1\nseed: 2", 'line 2: found duplicate key "seed"'),
        ("grid: {steps: [10, 20, 20]}", "grid.steps: 20 is a duplicate"),
        ("grid: {cells: [{eta: 0, steps: 5}, {eta: 0.0, steps: 5}]}", "S = 5 is a duplicate"),
        (json.dumps({"grid": {"steps": [*range(1, 1000)]}, "sampling": {"seeds": 2}}), "10,000"),
    ],
    ids=lambda value: value[:20],
)
def test_oversized_or_invalid_config_is_rejected(tmp_path, text, cause):
    (tmp_path / "c.yaml").write_text(text)
    assert is_rejected_within_memory(lambda: load_config([str(tmp_path / "c.yaml")]), cause)


@pytest.mark.parametrize(
    ("name", "members", "padding_mb", "cause"),
    [
        (
            "x.npz",
            {"images.npy": create_npy_header((102_400, 32, 32, 3), "|u1")},
            300,
            "would unpack to",
        ),
        (
            "x.npz",
            {"images.npy": create_npy_header((10**9, 32, 32, 3), "|u1")},
            0,
            "does not match",
        ),
        (
            "x.npz",
            {"images.npy": create_npy_header((1, 64, 16384, 1), "|u1")},
            1,
            "8,192 pixels per side",
        ),
        ("x.npz", {"images.npy": b"\x93NUMPY\x02\x00\xff\xff\xff\x7f"}, 100, "header"),
        (
            "x.npz",
            dict.fromkeys(["mu.npy", "sigma.npy"], create_npy_header((10**12,), "<f8")),
            0,
            "not match",
        ),
        (
            "x.npz",
            dict.fromkeys(["mu.npy", "sigma.npy"], create_npy_header((MB,), "|u1")),
            1,
            "up to 4,096",
        ),
        ("x.zip", {"a.png": b""}, 300, "would unpack to"),
    ],
)
def test_oversized_zip_is_rejected(tmp_path, name, members, padding_mb, cause):
    path = save_zip(tmp_path / name, members, padding_mb)
    assert is_rejected_within_memory(lambda: open_image_set(path), cause)


def test_bzip2_zip_is_rejected(tmp_path):
    path = save_zip(tmp_path / "x.zip", {"a.png": b""}, method=zipfile.ZIP_BZIP2)
    assert is_rejected_within_memory(lambda: open_image_set(path), "method other than Deflate")


def test_checkpoint_zip_bomb_is_rejected(tmp_path):
    path = save_zip(tmp_path / "x.pt", {"archive/data/0": b""}, 300)
    assert is_rejected_within_memory(lambda: load_tensors(path), "would unpack to")


def test_pickled_statistics_are_rejected(tmp_path):
    np.savez(tmp_path / "x.npz", mu=np.array([Payload(tmp_path / "ran")]), sigma=np.eye(1))
    assert is_rejected_within_memory(lambda: open_image_set(tmp_path / "x.npz"), "pickled")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("size", [(9000, 10), (12_000, 12_000), (20_000, 20_000)])
def test_oversized_image_is_rejected(cli, tmp_path, size):
    Image.new("1", size).save(tmp_path / "a.png")
    assert cli("prepare", tmp_path, "--out", tmp_path / "x.npz").is_input_error("limit of")


def test_tar_bomb_is_rejected(tmp_path):
    (tmp_path / "x.tar.gz").write_bytes(gzip.compress(bytes(10 * MB)) * 500)
    assert is_rejected_within_memory(
        lambda: open_images(tmp_path / "x.tar.gz"), "limit of 256 MB", 300 * MB
    )


@pytest.mark.parametrize(
    "pickled", [b"Nr" + struct.pack("<I", 2**31 - 1) + b".", b"\x96" + struct.pack("<Q", 2**34)]
)
def test_pickle_with_large_allocation_is_rejected(tmp_path, pickled):
    (tmp_path / "data_batch_1").write_bytes(pickled)
    assert is_rejected_within_memory(lambda: open_images(tmp_path), "cannot read data_batch_1")


def test_archives_are_never_extracted_to_disk(cli, tmp_path):
    (inner := tmp_path / "a" / "b").mkdir(parents=True)
    Image.fromarray(random_images(1)[0]).save(png := io.BytesIO(), "PNG")
    save_zip(inner / "x.zip", {"../up.png": png.getvalue(), f"{tmp_path}/top.png": png.getvalue()})
    with tarfile.open(inner / "x.tar", "w") as archive:
        for number in range(1, 6):
            member = tarfile.TarInfo(f"../../data_batch_{number}.bin")
            member.size = 3073
            archive.addfile(member, io.BytesIO(bytes(3073)))
    before = set(tmp_path.rglob("*"))
    for name in ("x.zip", "x.tar"):
        assert cli("prepare", inner / name, "--out", inner / "x.npz").status == 0
    assert set(tmp_path.rglob("*")) - before == {inner / "x.npz"}


@pytest.mark.parametrize(
    ("file", "overrides", "cause"),
    [
        ("unet/config.json", {"block_out_channels": [8, 100_000]}, "parameters"),
        ("unet/config.json", {"time_embedding_dim": 10**6}, "parameters"),
        ("unet/config.json", {"layers_per_block": 10**4}, "blocks"),
        ("unet/config.json", {"sample_size": 2**20}, "pixels per side"),
        ("scheduler/scheduler_config.json", {"num_train_timesteps": 10**10}, "timesteps"),
    ],
)
def test_oversized_model_config_is_rejected(tmp_path, file, overrides, cause):
    save_tiny_pipeline(tmp_path)
    edit_json(tmp_path / file, **overrides)
    assert is_rejected_within_memory(lambda: read_model_spec(tmp_path, "it"), cause)


def test_config_larger_than_its_weights_is_rejected(tmp_path):
    save_tiny_pipeline(tmp_path)
    edit_json(
        tmp_path / "unet/config.json", time_embedding_type="learned", num_train_timesteps=10**9
    )
    assert is_rejected_within_memory(lambda: open_model(str(tmp_path)), "too small for the 8,000,")


def test_images_larger_than_the_first_are_not_decoded(tmp_path):
    for name, side in [("a", 8), ("b", 4096), ("c", 4096)]:
        Image.new("1", (side, side)).save(tmp_path / f"{name}.png")
    assert is_rejected_within_memory(open_images(tmp_path).digest, "b.png: it is 4096×4096")


def test_sparse_table_over_cell_limit_is_rejected(cli, tmp_path):
    rows = (f"cifar10,{steps / 1000},{steps},50000,5.5" for steps in range(1, 900))
    (tmp_path / "t.csv").write_text("\n".join(["dataset,eta,steps,n,fid", *rows]))
    assert cli("check", tmp_path / "t.csv").is_input_error("over the limit of 10,000")


def test_oversized_training_network_is_rejected(tmp_path):
    network = {"datasets": {"digits": {"network": {"channels": [8, 80_000]}}}}
    assert is_rejected_within_memory(lambda: tiny_plan(tmp_path, network), "too large")


def test_formula_in_model_record_is_escaped_in_csv(tmp_path, finished_run):
    (trained,) = finished_run.glob("work/trained/*")
    model = shutil.copytree(trained, tmp_path / "model")
    edit_json(model / "provenance.json", weights="=1+1")
    run_stages(tiny_plan(tmp_path / "out", {"datasets": {"digits": {"model": str(model)}}}))
    with (tmp_path / "out" / "table.csv").open(encoding="utf-8") as file:
        assert {row["weights"] for row in csv.DictReader(file)} == {"'=1+1"}


def test_negative_number_is_not_escaped_in_csv(tmp_path):
    write_table(tmp_path / "t.csv", [{"kid": np.float64(-0.5), "name": "-x", "other": "@y"}])
    assert (tmp_path / "t.csv").read_text().splitlines()[1] == "-0.5,'-x,'@y,1"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (create_npy_header((10**9, 32, 32, 3), "|u1"), "does not match"),
        (create_npy_header((1, 3, 2, 9000), "|u1") + bytes(54_000), "8,192 pixels per side"),
        (create_npy_header((2, 5000), "<f4") + bytes(40_000), "expected 1 to 4,096"),
    ],
    ids=["count", "side", "features"],
)
def test_oversized_npy_is_rejected(tmp_path, content, cause):
    (tmp_path / "x.npy").write_bytes(content)
    assert is_rejected_within_memory(lambda: open_image_set(tmp_path / "x.npy"), cause)


def test_expanded_and_repeated_tensors_are_limited(tmp_path):
    for content in (torch.zeros(1).expand(10**6, 3, 32, 32), [torch.zeros(9, 3, 64, 64)] * 1000):
        torch.save(content, tmp_path / "x.pt")
        assert is_rejected_within_memory(
            lambda: open_image_set(tmp_path / "x.pt"), "would unpack to"
        )


def test_animation_size_is_limited(tmp_path):
    first, *others = (Image.new("L", (1, 1), level) for level in range(8))
    first.save(path := tmp_path / "x.gif", save_all=True, append_images=others)
    content = path.read_bytes()
    path.write_bytes(content[:6] + struct.pack("<HH", 4096, 4096) + content[10:])
    assert is_rejected_within_memory(lambda: open_image_set(path), "would unpack to")


def test_checkpoint_with_reference_cycle_is_limited(tmp_path):
    content = {"weight": torch.zeros(1)}
    content["state"] = content
    torch.save(content, tmp_path / "x.pt")
    assert is_rejected_within_memory(
        lambda: open_model(str(tmp_path / "x.pt")), "10,000,000 characters"
    )
