"""A run replaces only files that it wrote and can remake, and leaves no stale table."""

import json
import shutil
import subprocess
import sys

import pandas as pd
import pytest
from support import ROOT, TINY, run_stages, tiny_plan

from repro.core.errors import InputError
from repro.workflow.execution.start import start_run
from repro.workflow.stages.publishing import regenerate_report

USER_FILES = ["table.csv", "table2.csv", "run.json", "report.html", "digits-loss.png"]


@pytest.fixture(scope="module")
def reported_run(finished_run, tmp_path_factory):
    directory = shutil.copytree(finished_run, tmp_path_factory.mktemp("reported") / "run")
    run_stages(tiny_plan(directory), report=True)
    return directory


@pytest.fixture
def run_directory(reported_run, tmp_path):
    return shutil.copytree(reported_run, tmp_path / "run")


def read_files(directory, pattern="**/*"):
    paths = directory.glob(pattern)
    return {str(p.relative_to(directory)): p.is_file() and p.read_bytes() for p in paths}


def start_tiny_run(directory, *overlays):
    plan = tiny_plan(directory, *overlays)
    start_run(plan)
    return plan


def test_user_files_are_moved_to_a_backup(run_directory, capsys):
    for name in [*USER_FILES, "table-notes.txt"]:
        (run_directory / name).write_text("mine")
    run_stages(start_tiny_run(run_directory), report=True)
    assert read_files(run_directory / "backup-1") == dict.fromkeys(USER_FILES, b"mine")
    assert str(run_directory / "backup-1") in capsys.readouterr().out
    assert (run_directory / "table-notes.txt").read_text() == "mine"
    assert len(pd.read_csv(run_directory / "table.csv")) == 4


def test_file_created_during_a_run_is_moved_to_a_new_backup(run_directory):
    (run_directory / "backup-1").mkdir()
    plan = start_tiny_run(run_directory, {"scoring": {"tolerance": 0.1}})
    (run_directory / "table.csv").write_text("mine")
    run_stages(plan)
    assert read_files(run_directory, "backup-*/*") == {"backup-2/table.csv": b"mine"}


@pytest.mark.parametrize("deleted", ["work", "work/scores"])
def test_trial_keeps_the_only_copy_of_a_finished_run(run_directory, deleted):
    finished_files = read_files(run_directory, "*.*")
    shutil.rmtree(run_directory / deleted)
    run_stages(start_tiny_run(run_directory, {"sampling": {"n": 2}}))
    assert read_files(run_directory / "backup-1") == finished_files
    assert set(pd.read_csv(run_directory / "table.csv")["n"]) == {2}


def test_killed_run_leaves_no_table_of_other_weights(run_directory):
    table = (run_directory / "table.csv").read_bytes()
    start_tiny_run(run_directory, {"training": {"steps": 4}})
    assert [path.name for path in run_directory.iterdir()] == ["work"]
    assert run_stages(start_tiny_run(run_directory)) == ["table"]
    assert (run_directory / "table.csv").read_bytes() == table


def test_report_command_keeps_a_user_file(run_directory):
    shutil.rmtree(run_directory / "work")
    (run_directory / "table.md").write_text("mine")
    regenerate_report(run_directory)
    assert read_files(run_directory, "backup-*/*") == {"backup-1/table.md": b"mine"}
    assert not (run_directory / "work").exists()


def test_failed_report_command_moves_nothing(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(InputError, match=r"no run\.json"):
        regenerate_report(tmp_path)
    assert read_files(tmp_path) == {"report.html": b"mine"}


def test_user_work_directory_is_rejected(tmp_path):
    (tmp_path / "work" / "failures").mkdir(parents=True)
    with pytest.raises(InputError, match="work was not created by ddim-repro"):
        tiny_plan(tmp_path)


def test_dry_run_changes_no_file(run_directory, tmp_path, cli):
    (config := tmp_path / "tiny.yaml").write_text(json.dumps(TINY))
    shutil.rmtree(run_directory / "work" / "cells")  # which invalidates two manifests
    (run_directory / "table.csv").write_text("mine")
    files = read_files(run_directory)
    result = cli("run", config, "--out", run_directory, "--", "--dry-run")
    assert result.status == 0 and f"in {run_directory}\nTo do: 2 jobs" in result.out
    assert read_files(run_directory) == files


def test_snakemake_dry_run_creates_no_run_directory(tmp_path):
    (config := tmp_path / "tiny.yaml").write_text(json.dumps(TINY))
    command = [sys.executable, "-m", "snakemake", "-s", ROOT / "Snakefile", "-n"]
    command += ["--configfile", config]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0 and "rule train" in result.stdout, result.stderr
    assert result.stdout.count("To do: ") == 1
    assert not (tmp_path / "results").exists()


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_git_ignores_the_output_of_make_demo():
    command = ["git", "check-ignore", "results/demo/table.csv", "results/demo/report.html"]
    assert subprocess.check_output(command, cwd=ROOT, text=True).split() == command[2:]
