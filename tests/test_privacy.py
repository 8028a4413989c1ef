"""A run's files contain no credentials and none of the user's images."""

import json
import sys

import numpy as np
import pytest
from support import random_images, run_stages, save_pngs, tiny_plan

from repro.core.errors import (
    InputError,
    SamplingError,
    exit_on_failure,
    wrap_custom_errors,
    wrap_read_errors,
)
from repro.core.redaction import redact_secrets, redact_urls, strip_url
from repro.models.sources import PUBLISHED_CHECKPOINTS
from repro.storage.files import write_record
from repro.workflow.execution.environment import read_published_plan
from repro.workflow.execution.start import start_run
from repro.workflow.planning.redaction import redact_settings
from repro.workflow.stages import figures

URL = "http://me:hunter2@127.0.0.1/a.ckpt?token=hunter2#hunter2"


def list_leaking_files(directory):
    files = filter(lambda path: path.is_file(), directory.rglob("*"))
    return [path.name for path in files if b"hunter2" in path.read_bytes()]


@pytest.mark.parametrize(
    "dataset",
    [{"model": URL}, {"model": "train", "init_from": URL}, {"other_models": {"a": URL}}],
    ids=["model", "init_from", "other_models"],
)
def test_url_credentials_reach_jobs_but_no_file(tmp_path, monkeypatch, dataset):
    write_record(tmp_path / "work" / "plans" / "earlier.json", {"config": {"model": URL}})
    plan = tiny_plan(tmp_path, {"only": ["cifar10"], "datasets": {"cifar10": dataset}})
    monkeypatch.setattr("repro.workflow.execution.start.print_cost_estimate", lambda _: None)
    environment = start_run(plan)
    assert not list_leaking_files(tmp_path)
    assert '"http://127.0.0.1/..."' in json.dumps(redact_settings(plan.config))
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    job_plan = read_published_plan()
    assert job_plan.config == plan.config and job_plan.jobs == plan.jobs


def test_share_link_token_is_stripped():
    url = "https://host/s/Xk3fPq9LmZt2RwA/download"
    assert strip_url(url) == redact_secrets(url) == "https://host/..."


@pytest.mark.parametrize(
    "message",
    [
        f"cannot fetch {URL}",
        "postgres://me:a/b@hunter2@host:5432/db",
        "https://hunter2@host/repository",
        "https://host/a.pt?hunter2",
        "Max retries exceeded with url: /a.pt?v=1&sig=hunter2 (refused)",
    ],
)
def test_error_line_has_no_url_credentials(capsys, message):
    with pytest.raises(SystemExit), exit_on_failure():
        raise InputError(message)
    assert "hunter2" not in capsys.readouterr().err


def test_truncated_message_has_no_url_credentials():
    with (
        pytest.raises(InputError, match=r"http://127\.0\.0\.1") as caught,
        wrap_read_errors("model"),
    ):
        raise ValueError("x" * 182 + " " + URL)
    assert "hunter" not in str(caught.value)


@pytest.mark.parametrize("text", [download.url for download in PUBLISHED_CHECKPOINTS.values()])
def test_public_download_url_stays_usable(text):
    assert redact_urls(f"get it from {text}, then retry") == f"get it from {text}, then retry"


@pytest.mark.parametrize(
    "message",
    [
        "password=hunter2",
        "invalid token hunter2",
        "{'api_key': 'a hunter2'}",
        "AWS_SECRET_ACCESS_KEY: hunter2",
        "Authorization: Basic hunter2",
        "sent Bearer hunter2",
        "401 for hf_hunter2abcdef",
        "401 for abcdefghhunter2ijklmnopqrstuv",
        "401 for my-hunter2",
    ],
)
def test_sampler_error_has_no_credentials(capsys, monkeypatch, message):
    monkeypatch.setenv("SERVICE_TOKEN", "my-hunter2")
    with pytest.raises(SamplingError) as caught, wrap_custom_errors("mine:sample", "failed"):
        raise RuntimeError(message)
    assert "hunter2" not in str(caught.value) + capsys.readouterr().err


def test_ordinary_sampler_error_is_unchanged():
    message = "mat1 and mat2 shapes cannot be multiplied (20x64 and 8x8); is x_T float32?"
    assert redact_secrets(message) == message


def test_failed_sampler_leaves_no_credentials_in_results_or_log(out, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "leaking.py").write_text(
        "def connect(user, key): raise OSError(f'login failed, password={key}')\n"
        "def sample(*arguments): connect('me', 'hunter2')\n"
    )
    run_stages(tiny_plan(out, {"grid": {"samplers": "leaking:sample"}}), report=True)
    del sys.modules["leaking"]
    output = "".join(capsys.readouterr())
    assert 'leaking.py", line 2' in output and "hunter2" not in output
    assert "login failed" in (out / "table.csv").read_text() and not list_leaking_files(out)


@pytest.mark.parametrize("has_test_images", [False, True])
def test_report_shows_no_private_image(tmp_path, tiny_model, monkeypatch, has_test_images):
    directory = str(save_pngs(tmp_path / "private", random_images(3)))
    table2 = {"n": 2, "steps": 2, "images": directory if has_test_images else None}
    datasets = {"mine": {"model": str(tiny_model), "images": directory}}
    plan = tiny_plan(tmp_path / "out", {"only": ["mine"], "datasets": datasets, "table2": table2})
    run_stages(plan)
    strips = []
    monkeypatch.setattr(figures, "write_strips", lambda _, rows, *__: strips.append(rows))
    figures.write_figures(plan, "mine")
    assert ("sample", "") in strips[-1]
    images = np.concatenate([row for rows in strips for row in rows.values()])
    assert not (images[:, None] == random_images(3)).all(axis=(2, 3, 4)).any()
