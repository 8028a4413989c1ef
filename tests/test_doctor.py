"""`ddim-repro doctor`, and the error for a GPU that torch cannot use."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from support import tiny_plan

from repro.acceleration import device
from repro.acceleration.selection import EXACT_BACKEND
from repro.benchmarking import doctor, stages
from repro.benchmarking.seeded import create_seeded_model
from repro.benchmarking.training import TrainingWorkload
from repro.config.loader import load_config
from repro.core.architectures import build_unet_config
from repro.core.errors import ReproError
from repro.training import recipe
from repro.workflow.execution.environment import publish_plan
from repro.workflow.execution.run_lock import acquire_run_lock
from repro.workflow.planning import state
from repro.workflow.planning.planner import create_plan

SMALL_UNET = build_unet_config((8, 8, 3), [8, 8], 1, [4], 4)
cpu_only = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")


@cpu_only
def test_doctor_reports_every_path_and_continues_after_a_failure(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(doctor, "NETWORKS", dict.fromkeys(doctor.NETWORKS, SMALL_UNET))
    create_stage = stages.create_scoring_stage

    def create_small_stage(weights, device):
        stage = create_stage(weights, device)
        workload = replace(stage.workload, image_count=2)
        return replace(stage, workload=workload, peers={"crashing": os.abort})

    monkeypatch.setattr(stages, "create_scoring_stage", create_small_stage)
    outcome = cli("doctor", "--json", "--out", tmp_path / "doctor.json")
    report = json.loads(outcome.out)
    assert outcome.status == 0 and report["table1_hours"] > 0
    assert json.loads((tmp_path / "doctor.json").read_text())["checks"] == report["checks"]
    rejections = {check["path"]: check["rejection"] for check in report["checks"]}
    assert {path for path, cause in rejections.items() if cause} == {"crashing"}
    assert len(report["checks"]) == 8 and len(report["selected"]) == 4
    assert report["selected"]["training cifar10"]["speedups"]["diffusers loop"] > 0


def test_doctor_skips_checks_after_its_time_limit(capsys):
    checker = doctor.Doctor(False, None, time_limit=0)
    checker.check_stages([stages.create_sampling_stage("cifar10", SMALL_UNET, torch.device("cpu"))])
    output = capsys.readouterr().out
    assert not checker.report["ok"] and output.count("skipped") == 2
    assert "raise --time-limit" in output and "no backend passed" not in output


def test_doctor_does_not_overwrite_another_file(cli, tmp_path):
    (path := tmp_path / "notes.json").write_text("{}")
    assert cli("doctor", "--out", path).is_input_error("not a doctor report")


def test_training_check_detects_a_wrong_loss(monkeypatch):
    workload, compute_loss = (
        TrainingWorkload(create_seeded_model(SMALL_UNET), 128, 1),
        recipe.compute_loss,
    )
    reference = workload.compute_reference()
    monkeypatch.setattr(recipe, "compute_loss", lambda *a: compute_loss(*a[:3], "v_prediction"))
    assert workload.measure(EXACT_BACKEND, reference)[0] > workload.max_error


def test_projection_counts_every_evaluation_and_image():
    rates = {"sampling cifar10": 1000, "sampling celeba": 100, "scoring": 50}
    seconds = 5 * (10 + 20 + 49 + 96 + 1000) / 1000 + 5 * 1180 / 100 + 50 / 50
    assert stages.project_table1_hours(rates) == pytest.approx(50_000 * seconds / 3600)


@pytest.fixture
def unusable_gpus(tmp_path, monkeypatch):
    script = 'case "$1" in *uuid) echo GPU-a GPU-b;; *) echo 535.104.05;; esac'
    (tool := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return ["535.104.05", f"torch.version.cuda {torch.version.cuda}", "CUDA_VISIBLE_DEVICES="]


@cpu_only
def test_unusable_gpu_stops_a_run_before_any_job(cli, unusable_gpus, tmp_path, monkeypatch):
    outcome = cli("run", "demo", "--set=device=auto", "--out", tmp_path / "run")
    assert outcome.status == 1 and "GPUs" not in outcome.out
    assert all(part in outcome.err for part in unusable_gpus)
    assert not create_plan(load_config(["demo"], [f"out={tmp_path / 'demo'}"])).gpus
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert device.get_default_device().type == "cpu"


@cpu_only
@pytest.mark.parametrize(("setting", "status"), [("auto", 1), ("cpu", 0)])
def test_unusable_gpu_stops_a_cluster_job(out, unusable_gpus, setting, status):
    plan = tiny_plan(out, {"sampling": {"n": 21}, "device": setting})
    plan.on_cluster, plan.gpus = True, []
    job = state.list_pending_jobs(plan)[0]
    command = [sys.executable, "-m", "repro.workflow.execution.job", job.rule, job.name]
    with acquire_run_lock(plan.work, "test") as ownership:
        environment = os.environ | publish_plan(plan) | ownership | {"CUDA_VISIBLE_DEVICES": "0"}
        job = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert job.returncode == status
    assert all((part in job.stderr) == bool(status) for part in unusable_gpus)


def test_gpu_older_than_the_torch_build_is_an_error(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (7, 0))
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "sm_120"])
    with pytest.raises(ReproError, match=r"compute capability, 7\.0"):
        device.get_default_device()
