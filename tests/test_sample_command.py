import shutil
import subprocess
import sys
from importlib.metadata import version

import numpy as np
import pytest
import torch
from support import pixels_of, save_tiny_pipeline

from repro.cli import _build_parser
from repro.data.sources import open_images
from repro.diffusion.pixels import convert_to_pixels
from repro.diffusion.scaling import convert_from_pixels


@pytest.fixture
def run_sample(cli, tiny_model):
    def run_command(out, **overrides):
        options = {
            "model": tiny_model,
            "steps": 3,
            "eta": 1,
            "spacing": "linear",
            "n": 7,
        } | overrides
        return cli(
            "sample",
            "--out",
            out,
            *(f"--{name.replace('_', '-')}={value}" for name, value in options.items()),
        )

    return run_command


def test_pixels_are_rounded_and_clamped():
    levels = torch.tensor([-20, 0.4, 0.6, 127.9, 254.6, 300]).view(1, 1, 1, -1)
    assert convert_to_pixels(levels / 127.5 - 1).flatten().tolist() == [0, 0, 1, 128, 255, 255]


def test_pixel_conversion_round_trips_every_value():
    pixels = torch.arange(256, dtype=torch.uint8).view(2, 4, 8, 4)
    x = convert_from_pixels(pixels)
    assert x.shape == (2, 4, 4, 8) and (x.min(), x.max()) == (-1, 1)
    assert torch.equal(convert_to_pixels(x), pixels.float())


def test_image_depends_only_on_seed_and_index(run_sample, tmp_path):
    def sample_images(**overrides):
        assert run_sample(tmp_path / "x.npz", **overrides).status == 0
        return np.load(tmp_path / "x.npz")["images"].astype(int)

    expected = sample_images(batch_size=3)
    assert expected.shape == (7, 8, 8, 3) and len(np.unique(expected, axis=0)) == 7
    assert np.abs(sample_images(n=12, batch_size=5)[:7] - expected).max() <= 1
    assert np.abs(sample_images(seed=1) - expected).mean() > 20


def test_png_output_matches_npz_output(run_sample, tmp_path):
    assert (
        run_sample(tmp_path / "x.npz", eta="hat").status
        == run_sample(tmp_path / "x", eta="hat").status
        == 0
    )
    assert np.array_equal(
        pixels_of(open_images(tmp_path / "x")), np.load(tmp_path / "x.npz")["images"]
    )


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"model": "./nowhere"}, "does not exist"),
        ({"model": "models/missing.ckpt"}, "does not exist"),
        ({"steps": 0}, "from 1 to T = 1000"),
        ({"steps": 1001}, "from 1 to T = 1000"),
        ({"eta": -1}, "negative"),
        ({"eta": 3}, "no real value"),
        ({"n": 0}, "--n"),
        ({"spacing": "cubic"}, "--spacing"),
    ],
)
def test_invalid_argument_is_rejected_without_output_files(run_sample, tmp_path, overrides, cause):
    assert run_sample(tmp_path / "new" / "x.npz", **overrides).is_input_error(cause)
    assert not any(tmp_path.iterdir())


def test_output_can_be_symlink_to_empty_directory(run_sample, tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "real")
    assert run_sample(tmp_path / "link", n=2).status == 0
    assert sorted(path.name for path in (tmp_path / "real").iterdir()) == [
        "000000.png",
        "000001.png",
    ]


def test_unrelated_files_are_not_overwritten(run_sample, tmp_path):
    np.savez(tmp_path / "mine.npz", images=np.ones(3))
    assert run_sample(tmp_path / "mine.npz").is_input_error("did not write it")
    assert run_sample(tmp_path).is_input_error("not an empty directory")
    assert np.load(tmp_path / "mine.npz")["images"].tolist() == [1, 1, 1]


@pytest.mark.parametrize("out", ["x.npz", "x"])
def test_nan_output_fails_without_writing_images(run_sample, tmp_path, out):
    pipeline = save_tiny_pipeline(tmp_path / "model")
    pipeline.unet.conv_out.bias.data.fill_(torch.nan)
    pipeline.save_pretrained(tmp_path / "model")
    result = run_sample(tmp_path / out, model=tmp_path / "model")
    shutil.rmtree(tmp_path / "model")
    assert result.status == 1 and "not finite" in result.err and not any(tmp_path.iterdir())


def test_help_check_and_planning_import_no_torch():
    modules = (
        "repro.cli, repro.reporting.check, repro.workflow.execution.launch, repro.workflow.stages"
    )
    code = f"import sys, {modules}; print({{'torch', 'diffusers'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_version_option_prints_the_release(capsys):
    with pytest.raises(SystemExit):
        _build_parser().parse_args(["--version"])
    assert capsys.readouterr().out == f"ddim-repro {version('ddim-repro')}\n"
