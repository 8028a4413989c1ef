"""Verdicts from estimates, and runs that stop the cells that clearly fail."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from support import edit_json, random_images, run_stages, save_pngs, tiny_plan

from repro.core.types import SCREENING_ROUNDS, Cell
from repro.scoring.estimate import Estimate
from repro.verification import paper
from repro.verification.claims import judge_claims
from repro.verification.diagnosis import diagnose_cells
from repro.verification.verdict import Row, judge_row


def build_estimated_row(value, half_width=1.0, eta=0.0, **overrides):
    columns = Estimate(value, value - half_width, value + half_width).columns()
    return Row("cifar10", eta, 10, 2000, value + 12, **columns, **overrides)


@pytest.mark.parametrize(
    ("row", "verdict", "course"),
    [
        (build_estimated_row(13.36, 0.01), "undecided", "on course"),
        (build_estimated_row(14.9), "undecided", "on course"),
        (build_estimated_row(15.5), "undecided", "off course"),
        (build_estimated_row(16.0), "fail", None),
        (build_estimated_row(10.7), "fail", None),
        (build_estimated_row(16.0, weights="retrained"), "undecided", "off course"),
        (build_estimated_row(280, eta="hat"), "undecided", "on course"),
        (build_estimated_row(320, eta="hat"), "fail", None),
        (build_estimated_row(30, reference="other"), "not comparable", None),
        (replace(build_estimated_row(30), n=50_000, fid=13.4), "pass", None),
    ],
)
def test_estimate_can_fail_but_not_pass_a_cell(row, verdict, course):
    assert (judge_row(row).verdict, judge_row(row).course) == (verdict, course)


def test_estimate_near_independent_rerun_is_reported():
    assert (
        "but near an independent rerun's 278.67"
        in judge_row(build_estimated_row(280, eta="hat")).reason
    )


def test_false_stop_rate_at_tolerance_is_below_one_percent():
    # Independent rounds are the worst case: real ones share their samples.
    misses = np.random.default_rng(0).normal(size=(4000, len(SCREENING_ROUNDS) + 1))
    edge = 13.36 * 1.05
    stopped = [
        any(judge_row(build_estimated_row(edge + z, 1.645)).verdict == "fail" for z in run)
        for run in misses
    ]
    assert 0 < np.mean(stopped) < 0.01


def test_diagnosis_of_failed_estimate_excludes_sample_count():
    columns = {"weights": "other", "spacing": "quadratic", "reference": "training set"}
    findings = diagnose_cells([judge_row(build_estimated_row(23.5, **columns))]).findings
    assert [str(finding).split(";")[0].split(" (")[0] for finding in findings] == [
        "known: weights that are not the paper's",
        "likely: raw weights instead of the EMA",
    ]


def test_estimate_error_adds_no_cause_if_one_matches():
    (finding,) = diagnose_cells([judge_row(build_estimated_row(23.5, 0.8))]).findings
    assert "raw weights" in finding.mistake.name


def test_claims_skip_cells_with_unequal_sample_bias():
    stopped = replace(build_estimated_row(10.0), steps=20, standard_error=0.1)
    full = Row("cifar10", 0.0, 10, 50_000, 13.4, 0.1)
    assert stopped.fid > full.fid and judge_claims([stopped, full])[0].outcome == "holds"
    assert not judge_claims([replace(stopped, estimate=None), full])


def test_table_marks_estimates_and_rejects_invalid_interval(cli, tmp_path):
    header = "dataset,eta,steps,n,fid,estimate,estimate_low,estimate_high\n"
    (tmp_path / "t.csv").write_text(header + "cifar10,0,10,2000,25.1,13.5,13,14")
    output = cli("check", tmp_path / "t.csv")
    assert output.status == 3 and all(
        s in output.out for s in ("25.10", "≈13.50 ± 0.50", "on course")
    )
    (tmp_path / "t.csv").write_text(header + "cifar10,0,10,2000,25.1,13.5,14,15")
    assert cli("check", tmp_path / "t.csv").is_input_error("between")


@pytest.fixture
def run(tmp_path, tiny_model, monkeypatch, pixels_as_inception):
    monkeypatch.setattr(
        "repro.workflow.stages.reference.identify_reference", lambda *_: "training set"
    )
    (inception_path := tmp_path / "inception.pth").touch()
    monkeypatch.setattr("repro.storage.downloads.Download.fetch", lambda _: inception_path)
    monkeypatch.setitem(paper.SPACING, "mine", "linear")
    mine = {"model": str(tiny_model), "images": str(save_pngs(tmp_path / "in", random_images(9)))}
    settings = {"only": ["mine"], "datasets": {"mine": mine}, "scoring": {"metric": "inception"}}

    def table(directory, tolerance=None, **sampling):
        overlay = {"grid": {"eta": 0, "steps": [1, 2]}, "sampling": sampling}
        table.plan = tiny_plan(
            tmp_path / directory, settings, overlay, {"scoring": {"tolerance": tolerance}}
        )
        table.rules = run_stages(table.plan)
        return pd.read_csv(tmp_path / directory / "table.csv").set_index("steps")

    return table


def test_screening_stops_failing_cell_and_extension_reuses_samples(
    run, monkeypatch, evaluations, capsys
):
    unscreened = run("unscreened", n=4000)
    monkeypatch.setitem(paper.FID, ("mine", Cell(0.0, 1)), unscreened["estimate"][1])
    monkeypatch.setitem(paper.FID, ("mine", Cell(0.0, 2)), unscreened["estimate"][2] / 2)
    evaluations.clear()

    screened = run("screened", n=4000, screen=True)
    assert screened["n"].tolist() == [4000, 1000] and sum(evaluations) == 4000 + 2 * 1000
    assert screened["verdict"].tolist() == ["undecided", "fail"]
    assert screened["course"][1] == "on course" and "known: weights" in screened["reason"][2]
    rounds = [
        line.split(":")[0] for line in capsys.readouterr().out.splitlines() if "predict" in line
    ]
    assert [screening_round[-1] for screening_round in rounds] == [
        "1",
        "1",
        "2",
    ]  # the cheaper round comes first

    finished = run("screened", n=4000)
    assert sum(evaluations) == 3 * 4000
    np.testing.assert_allclose(finished["fid"], unscreened["fid"], rtol=1e-4)
    assert run("screened", n=4000, screen=True).equals(finished)  # a measurement is never undone


def test_stopped_cell_resumes_without_resampling(run, monkeypatch, evaluations):
    monkeypatch.setitem(paper.FID, ("mine", Cell(0.0, 2)), 35.0)
    first = run("out", n=2000, screen=True)
    assert first["n"].tolist() == [2000, 1000]
    evaluations.clear()
    for directory in ("cells/*/S1-*", "screened"):
        shutil.rmtree(next(run.plan.work.glob(directory)))
    assert run("out", 0.06, n=2000, screen=True)["fid"].equals(first["fid"]) and not evaluations
    assert run("out", 0.9, n=2000, screen=True)["n"].tolist() == [2000, 2000]
    assert sum(evaluations) == 2 * 1000


def test_screening_stops_a_cell_at_every_seed(run, monkeypatch, evaluations):
    monkeypatch.setitem(paper.FID, ("mine", Cell(0.0, 2)), 1e-3)
    table = run("out", n=2000, screen=True, seeds=2)
    assert table["n"].tolist() == [2000, 1000] and set(table["seeds"]) == {2}
    assert sum(evaluations) == 2 * (2000 + 2 * 1000)


def test_scores_of_an_earlier_release_gain_estimates_without_sampling(run, evaluations):
    first, work = run("out", n=500), run.plan.work
    evaluations.clear()

    def age():
        (scores,) = (work / "scores").glob("*.json")
        cells = json.loads(scores.read_text())["cells"]
        old = [{key: cell[key] for key in cell if "estimate" not in key} for cell in cells]
        edit_json(scores, revision=None, cells=old)
        shutil.rmtree(work / "scores" / "cells")
        (run.plan.out / "table.csv").unlink()

    age()
    assert run("out", n=500).equals(first) and first["estimate"].notna().all()
    age()
    for shard in (work / "cells").glob("*/*/*.npz"):
        shard.unlink()
    kept = ["fid", "sampling_seconds", "device"]
    assert run("out", n=500)[kept].equals(first[kept]) and not evaluations
