"""The real Snakefile, through `snakemake` and through `ddim-repro run`."""

import json
import re
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from support import (
    ROOT,
    TINY,
    edit_json,
    random_images,
    run_stages,
    save_celeba,
    save_cifar10,
    save_pngs,
    tiny_plan,
)

from repro.config.loader import load_config
from repro.verification import paper
from repro.workflow.execution.scheduling import list_declared_inputs
from repro.workflow.planning import state
from repro.workflow.planning.planner import create_plan


@pytest.fixture
def tiny(tmp_path):
    (tmp_path / "tiny.yaml").write_text(json.dumps(TINY))
    return tmp_path / "tiny.yaml"


def run_snakemake(config, *options):
    command = [sys.executable, "-m", "snakemake", "--snakefile", ROOT / "Snakefile"]
    command += ["--cores", "all", "--configfile", config, *options]
    return subprocess.run(command, cwd=config.parent, capture_output=True, text=True)


def test_workflow_writes_and_checks_table(cli, tiny, tmp_path):
    out = tmp_path / "results" / "tiny"
    first = run_snakemake(tiny)
    assert first.returncode == 0, first.stderr
    assert "200 network evaluations" in first.stdout and "paper's claims" in first.stdout
    assert "FID" not in first.stdout
    table = pd.read_csv(out / "table.csv")
    assert ",".join(table).startswith("dataset,eta,steps,n,fid,paper_fid,verdict,reason")
    assert table[["eta", "steps"]].values.tolist() == [
        ["0.0", 2],
        ["0.0", 3],
        ["hat", 2],
        ["hat", 3],
    ]
    assert set(table["verdict"]) == {"not comparable"} and table["fid"].nunique() == 4
    assert cli("check", out / "table.csv").status == 3
    shutil.rmtree(tmp_path / ".snakemake")
    assert "Nothing to be done" in run_snakemake(tiny).stderr

    # The launcher resumes the run in a directory whose name has shell metacharacters.
    moved = out.rename(tmp_path / "it's a $HOME {run}")
    assert "Nothing to do" in cli("run", tiny, "--out", moved).out
    again = cli("run", tiny, "--out", moved, "--set", "scoring.tolerance=0.1")
    assert again.status == 0 and "2 jobs, up to 0 network evaluations" in again.out
    assert pd.read_csv(moved / "table.csv")["fid"].equals(table["fid"])


def test_uninstalled_checkout_uses_its_source(tiny, tmp_path):
    shutil.copytree(ROOT / "repro", tmp_path / "repro", symlinks=True)
    shutil.copytree(ROOT / "profiles", tmp_path / "profiles")
    for name in ("Snakefile", "config.yaml"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "repro" / "reporting" / "edited.py").touch()  # which renames the report's job
    command = [sys.executable, "-m", "repro", "run", tiny, "--", "--dry-run"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0 and "rule report" in result.stdout, result.stderr


def test_snakemake_rejects_unknown_setting_without_traceback(tiny):
    tiny.write_text("sampling: {m: 5}")
    result = run_snakemake(tiny)
    assert result.returncode == 2 and "sampling.m is not a setting" in result.stderr
    assert "Traceback" not in result.stderr
    tiny.write_text("seed: 1\nseed: 2")
    assert 'duplicate key "seed"' in run_snakemake(tiny, "--dry-run").stderr


def test_input_error_in_job_prints_one_line(cli, tiny, tmp_path):
    (save_pngs(tmp_path / "in", random_images(3)) / "002.png").write_bytes(b"")
    arguments = [
        "run",
        tiny,
        "--out",
        tmp_path / "out",
        "--set",
        f"datasets.digits.images={tmp_path / 'in'}",
    ]
    assert cli(*arguments).is_input_error("002.png")
    assert not [*(tmp_path / "out").rglob("*.npz"), *(tmp_path / "out").glob("*.csv")]


def test_snakemake_schedules_the_pending_jobs(tiny, tmp_path):
    out = tmp_path / "results" / "tiny"
    run_stages(tiny_plan(out))
    (out / "table.csv").unlink()
    for deleted, rules in [
        (["images", "references", "scores"], ["data", "reference", "fid", "table"]),
        (["trained"], ["data", "train", "reference", "sample", "features", "fid", "table"]),
    ]:
        for name in deleted:
            shutil.rmtree(out / "work" / name)
        assert [job.rule for job in state.list_pending_jobs(tiny_plan(out))] == [*rules, "report"]
        result = run_snakemake(tiny, "--dry-run")
        scheduled = re.findall(r"rule (\w+):", result.stdout + result.stderr)
        assert sorted(scheduled) == sorted([*rules, "report", "check", "all"])


def test_failed_cell_fails_run_and_keeps_table(cli, tiny, tmp_path):
    out = tmp_path / "results" / "tiny"
    run_stages(tiny_plan(out), report=True)
    (scores,) = (out / "work" / "scores").glob("*.json")
    cells = json.loads(scores.read_text())["cells"]
    edit_json(scores, cells=[cells[0] | {"fid": float("inf")}, *cells[1:]])
    (out / "table.csv").unlink()
    assert run_snakemake(tiny).returncode == 1 and cli("run", tiny, "--out", out).status == 1
    assert pd.read_csv(out / "table.csv")["verdict"][0] == "fail"


def test_terminating_the_launcher_ends_its_jobs(tiny, out, tmp_path):
    command = [sys.executable, "-m", "repro", "run", tiny, "--set", "training.steps=5000"]
    command += ["--out", out]
    (final_checkpoint,) = out.rglob("final-*.pt")
    with psutil.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as launcher:
        assert any("Checkpoints" in line for line in launcher.stdout)
        launcher.terminate()
        launcher.stdout.read()  # ends only when every process that shares the pipe has
        assert launcher.wait() == 130
    assert [*out.rglob("final-*.pt")] == [final_checkpoint]


@pytest.mark.parametrize(
    ("option", "cause"), [("--bogus", "no option"), ("--report", "requires a file name")]
)
def test_invalid_snakemake_options_are_rejected(cli, tiny, tmp_path, option, cause):
    assert cli("run", tiny, "--out", tmp_path / "out", "--", option).is_input_error(cause)


def test_dry_run_prints_cost_estimate(cli, tmp_path):
    result = cli("run", "paper", "--out", tmp_path, "--", "--dry-run")
    job_list, _, cost_estimate = result.out.partition("50 cells of 50,000 samples")
    assert result.status == 0 and "rule train" in job_list
    assert 2 <= len(cost_estimate.splitlines()) <= 3
    assert ("No GPU is in use" in result.out) != torch.cuda.is_available()
    assert not (tmp_path / "table.csv").exists()


@pytest.mark.slow
def test_file_targets_keep_user_files_and_the_workflow_report_has_the_results(cli, tiny, out):
    out = out.rename(tiny.parent / "run")
    arguments = ["--config", "out=run", "--"]
    (out / "table.csv").write_text("mine")
    dry_run = run_snakemake(tiny, "--dry-run", *arguments, "run/table.csv")
    assert re.findall(r"rule (\w+):", dry_run.stdout) == ["table"], dry_run.stderr
    assert "output: run/work/tables/" in dry_run.stdout
    result = run_snakemake(tiny, *arguments, "run/report.html")
    assert result.returncode == 0, result.stderr
    assert (out / "backup-1" / "table.csv").read_text() == "mine"
    assert len(pd.read_csv(out / "table.csv")) == 4 and (out / "report.html").exists()

    result = run_snakemake(tiny, "--report", "plain.zip", *arguments)
    assert result.returncode == 0, result.stderr
    with chdir(tiny.parent):
        assert cli("run", tiny, "--out", out, "--", "--report", "launched.zip").status == 0
    for name in ("plain.zip", "launched.zip"):
        with ZipFile(tiny.parent / name) as archive:
            names = {Path(path).name for path in archive.namelist()}
        assert {"table.csv", "digits-samples.png", "digits-distance.png"} <= names


def test_forcerun_recomputes_the_scores_and_labels_the_job(cli, tiny, out):
    expected = pd.read_csv(out / "table.csv")["fid"]
    for path in out.glob("work/scores/cells/*.json"):
        edit_json(path, fid=-1.0)
    result = cli("run", tiny, "--out", out, "--", out / "table.csv", "--forcerun", "fid")
    assert "fid digits; η = 0.0, σ̂; S = 2, 3" in result.out, result.err
    np.testing.assert_allclose(pd.read_csv(out / "table.csv")["fid"], expected, rtol=1e-9)
    (log,) = out.glob("work/logs/fid/digits_eta_0.0_hat_S_2_3_*.log")
    assert "S = 2, 3" in log.read_text() and not (out / "report.html").exists()


PARENT_SNAKEFILE = """
module ddim:
    snakefile: {snakefile!r}
    config: config["ddim"]

use rule * from ddim as ddim_*

rule copy_table:
    input: "moved/table.csv"
    output: "summary/table.csv"
    shell: "cp {{input}} {{output}}"
"""


def test_module_keeps_the_working_directory_and_files_of_its_parent(out, tmp_path):
    (tmp_path / "Snakefile").write_text(PARENT_SNAKEFILE.format(snakefile=str(ROOT / "Snakefile")))
    (tmp_path / "parent.yaml").write_text(json.dumps({"ddim": TINY | {"out": "moved"}}))
    (tmp_path / "table.csv").write_text("mine")
    shutil.rmtree(out / "work" / "tables")
    command = [sys.executable, "-m", "snakemake", "copy_table", "-c1", "--configfile=parent.yaml"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert len(pd.read_csv(tmp_path / "summary" / "table.csv")) == 4
    assert (tmp_path / "table.csv").read_text() == "mine"
    expected_names = {".snakemake", "Snakefile", "moved", "parent.yaml", "summary", "table.csv"}
    assert {path.name for path in tmp_path.iterdir()} == expected_names


def test_rules_declare_the_inputs_and_outputs_of_the_job_graph(tmp_path):
    settings = [f"out={tmp_path}", "table2.n=2", "sampling.screen=true"]
    plan = create_plan(load_config(["paper"], settings))
    snakefile = (ROOT / "Snakefile").read_text()
    for output, inputs in list_declared_inputs(plan).items():
        job = plan.jobs[output]
        assert set(re.findall(rf'get_input\("{job.rule}", "(\w+)"', snakefile)) == set(inputs)
        assert f'"{job.output_pattern}"' in re.sub(r"TABLE|REPORT", "job", snakefile)


def test_finished_run_does_not_import_torch(tiny, out):
    run_stages(tiny_plan(out), report=True)
    code = "import sys; from repro.cli import main; main(sys.argv[1:]); "
    code += "print({'torch'} & set(sys.modules))"
    command = [sys.executable, "-c", code, "run", tiny, "--out", out]
    output = subprocess.check_output(command, text=True)
    assert "Nothing to do" in output and output.endswith("set()\n")


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["paper", "published"])
def test_the_full_presets_run_with_the_full_size_networks(
    cli, tmp_path, seeded_inception, synthetic_checkpoint, preset
):
    images = {
        "cifar10": save_cifar10(tmp_path / "cifar10", random_images(10, size=32)),
        "celeba": save_celeba(tmp_path / "celeba", n=8, train=6),
    }
    settings = [f"datasets.{name}.images={path}" for name, path in images.items()]
    settings += [f"scoring.inception_weights={seeded_inception}", "sampling.n=2"]
    settings += ["grid.cells=[{eta: hat, steps: 2}]", "training.steps=2", "training.batch_size=2"]
    if preset == "published":
        settings += [f"datasets.{name}.model={synthetic_checkpoint(name)}" for name in images]
    result = cli("run", preset, "--out", tmp_path / "out", *(f"--set={s}" for s in settings))
    assert result.status == 0, result.err
    table = pd.read_csv(tmp_path / "out" / "table.csv")
    assert table["dataset"].tolist() == list(paper.SPACING) and np.isfinite(table["fid"]).all()
    assert set(table["weights"]) == set(table["reference"]) == {"other"}
