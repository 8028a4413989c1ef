"""The manual's examples, as they are printed. Runs are shrunk, and downloads are mocked."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from support import (
    HUB_MODEL,
    ROOT,
    TINY,
    random_images,
    run_stages,
    save_cifar10,
    save_pngs,
    save_tiny_pipeline,
)

from repro.config import reference as config_reference
from repro.config.loader import apply_overlays
from repro.data import cifar10
from repro.models import sources
from repro.scoring.features import INCEPTION
from repro.storage.downloads import Download
from repro.workflow.execution.options import read_options
from repro.workflow.execution.start import start_run
from repro.workflow.planning.planner import create_plan

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Their commands are the measurements themselves.
EXAMPLES = [page for page in PAGES if page.stem not in ("measurements", "speed")]


def list_code_blocks(page):
    """`console` blocks are benchmarks and the like, which take too long."""
    return re.findall(r"^```(?!console)(\w+)\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.fixture(scope="module")
def fake_home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    save_tiny_pipeline(home / "models" / "flowers", sample_size=32)
    save_pngs(home / "data" / "flowers64", random_images(4, size=32))
    directory = save_cifar10(home / "data" / "cifar-10-batches-py", random_images(5, size=32))
    shutil.copy(directory / "data_batch_1.bin", directory / "test_batch.bin")
    return home


@pytest.fixture
def checkout(tmp_path, fake_home, monkeypatch, pixels_as_inception):
    model, images = fake_home / "models" / "flowers", fake_home / "data" / "cifar-10-batches-py"
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    for run in ("demo", "published"):
        work = shutil.ignore_patterns("work")
        shutil.copytree(ROOT / "results" / "demo-recorded", tmp_path / "results" / run, ignore=work)
    (tmp_path / "mine.csv").write_text("dataset,eta,steps,n,fid\ncifar10,0,10,50000,13.4")
    np.savez(tmp_path / "x.npz", images=random_images(500))
    np.savez(tmp_path / "cifar10.npz", images=random_images(9, seed=1))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(fake_home))
    monkeypatch.setattr(sys, "path", [*sys.path])
    downloads = {cifar10.DOWNLOAD: images, INCEPTION: fake_home}  # no network reads the second
    monkeypatch.setattr(Download, "fetch", lambda self: downloads[self])
    locate = sources.locate_model
    monkeypatch.setattr(
        sources,
        "locate_model",
        lambda name, **k: locate(str(model) if name == HUB_MODEL else name, **k),
    )

    def launch(config, options):
        read_options(options)
        small = {"network": TINY["datasets"]["digits"]["network"]}
        datasets = {
            name: small | ({"model": str(model)} if dataset.model.startswith("http") else {})
            for name, dataset in config.get_selected_datasets().items()
        }
        shrunk = {"only": [*datasets][:1], "datasets": datasets, "training": TINY["training"]}
        cells = [
            {"sampler" if c.sampler else "eta": c.eta, "steps": 3} for c in config.grid.list_cells()
        ]
        shrunk |= {"grid": {"cells": cells[:3]}, "sampling": {"n": 3}}
        shrunk["table2"] = {"n": min(2, config.table2.n), "steps": [2]}
        plan = create_plan(apply_overlays([config.model_dump(), shrunk], ""))
        start_run(plan)
        run_stages(plan)
        assert not (plan.work / "failures").exists()
        return 0

    monkeypatch.setattr("repro.workflow.execution.launch.launch_workflow", launch)


@pytest.mark.parametrize(
    "page", [p for p in EXAMPLES if list_code_blocks(p)], ids=lambda page: page.stem
)
def test_the_examples_run(page, checkout, cli):
    ran = 0
    for language, code in list_code_blocks(page):
        if language == "yaml":
            Path(code.split()[1]).write_text(code)  # its first line names it
        elif language == "csv":
            Path("example.csv").write_text(code)
            assert "2 pass" in cli("check", "example.csv").out
            ran += 1
        elif language == "python":
            exec(code, {})
            ran += 1
        for line in code.replace("\\\n", " ").splitlines() if language == "sh" else ():
            program, *arguments = shlex.split(line, comments=True)
            if program == "ddim-repro" and "[PRESET" not in line:
                if arguments[0] in ("sample", "prepare"):
                    Path(arguments[-1]).unlink(missing_ok=True)
                outcome = cli(*arguments)
                assert outcome.status in ((0, 3) if arguments[0] == "check" else (0,)), (
                    line,
                    outcome,
                )
                ran += 1
    assert ran


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.stem)
def test_link_targets_exist(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w-]", "", h.replace(" ", "-")) for h in headings], anchor


def test_settings_page_matches_schema():
    assert (ROOT / "docs" / "config.md").read_text() == config_reference.render_page()
