"""Inject each known mistake into a table, and check that the diagnosis names it."""

import math
from dataclasses import replace

import pandas as pd
import pytest
from support import run_stages, tiny_plan

from repro.verification import paper
from repro.verification.diagnosis import diagnose_cells
from repro.verification.verdict import Row, judge_row

PAPER_PROTOCOL = {
    "weights": "authors' EMA",
    "reference": "training set",
    "spacing": "quadratic",
    "file_format": "npz",
    "clip_sample": "False",
}


def build_rows(dataset_name="cifar10", transform_fid=lambda cell, fid: fid, n=50_000, **fields):
    cells = {cell: fid for (name, cell), fid in paper.FID.items() if name == dataset_name}
    return [
        Row(dataset_name, *cell, n, transform_fid(cell, fid), **fields)
        for cell, fid in cells.items()
    ]


def list_causes(rows):
    diagnosis = diagnose_cells([judge_row(row) for row in rows])
    causes = [
        ("known" if finding.is_recorded else "likely", finding.mistake.name)
        for finding in diagnosis.findings
    ]
    if diagnosis.unexplained_rows:
        causes.append(("unexplained", len(diagnosis.unexplained_rows)))
    return causes


def apply_linear_spacing(cell, fid):
    return fid if cell.steps == 1000 or cell.eta == "hat" else 1.39 * fid


@pytest.mark.parametrize("dataset_name", ["cifar10", "celeba"])
@pytest.mark.parametrize("scale", [0.96, 1, 1.04])
def test_table_within_tolerance_has_no_findings(dataset_name, scale):
    assert list_causes(build_rows(dataset_name, lambda _, fid: scale * fid)) == []


def test_independent_reruns_have_no_findings():
    values = {(0.0, 10): 13.58, (0.0, 20): 6.94, (0.0, 1000): 3.95, ("hat", 10): 278.67}
    assert list_causes([Row("cifar10", *cell, 50_000, fid) for cell, fid in values.items()]) == []


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"spacing": "Linear"}, "the wrong spacing"),
        ({"weights": "authors' raw"}, "raw weights instead of the EMA"),
        ({"weights": "my own"}, "weights that are not the paper's"),
        ({"reference": "Test set"}, "the test set as the reference"),
        ({"reference": "other"}, "a reference other than the training set"),
        ({"file_format": "JPG"}, "images saved as JPEG"),
        ({"clip_sample": "TRUE"}, "diffusers' clip_sample"),
        ({"n": 10_000}, "fewer than 50,000 samples"),
    ],
)
def test_recorded_mistake_is_a_known_cause(fields, name):
    row = replace(Row("cifar10", 0.0, 10, 50_000, 40.0), **fields)
    assert list_causes([row]) == [("known", name)]
    assert judge_row(replace(row, fid=13.36)).verdict != "pass"


@pytest.mark.parametrize(
    ("dataset_name", "transform_fid", "name"),
    [
        ("cifar10", apply_linear_spacing, "the wrong spacing"),
        ("cifar10", lambda _, fid: fid + 12.14 - 3.21, "raw weights instead of the EMA"),
        ("cifar10", lambda _, fid: fid + 5.27 - 3.21, "the test set as the reference"),
        ("cifar10", lambda _, fid: fid + 5.80 - 2.5, "images saved as JPEG"),
        ("celeba", lambda _, fid: fid + 28, "a CelebA reference with a different crop"),
        (
            "cifar10",
            lambda cell, fid: fid if cell.eta == "hat" else fid + 3,
            "diffusers' clip_sample",
        ),
    ],
)
def test_inferred_mistake_is_likely_unless_a_column_excludes_it(dataset_name, transform_fid, name):
    assert list_causes(build_rows(dataset_name, transform_fid)) == [("likely", name)]
    ((kind, _),) = list_causes(
        build_rows(
            dataset_name, transform_fid, **PAPER_PROTOCOL | {"spacing": paper.SPACING[dataset_name]}
        )
    )
    assert kind == "unexplained"


@pytest.mark.parametrize(
    ("values", "name"),
    [
        ({(0.0, 10): 18.77, (0.0, 100): 5.68}, "the wrong spacing"),
        (
            {
                (0.0, 10): 18.96,
                (0.0, 20): 11.65,
                (0.0, 50): 7.7,
                (0.0, 100): 6.05,
                (0.0, 1000): 4.19,
            },
            "the wrong spacing",
        ),
        ({("hat", 1000): 12.14}, "raw weights instead of the EMA"),
        ({(0.0, 10): 23.5, (0.0, 50): 9.79}, "raw weights instead of the EMA"),
        ({("hat", 1000): 5.27}, "the test set as the reference"),
    ],
)
def test_published_values_match_their_mistake(values, name):
    rows = [Row("cifar10", *cell, 50_000, fid) for cell, fid in values.items()]
    assert list_causes(rows) == [("likely", name)]


@pytest.mark.parametrize(("sigma_hat_fid", "is_raw"), [(183.58, True), (131, False), (290, False)])
def test_raw_weights_may_add_more_to_sigma_hat_than_to_the_other_rows(sigma_hat_fid, is_raw):
    values = {(0.0, 20): 13.61, (1.0, 20): 25.72, ("hat", 20): sigma_hat_fid}
    rows = [Row("cifar10", *cell, 50_000, fid) for cell, fid in values.items()]
    assert (("likely", "raw weights instead of the EMA") in list_causes(rows)) == is_raw


@pytest.mark.parametrize(
    ("eta", "steps", "fid"), [(0.0, 1000, 5.83), (0.0, 100, 10.13), ("hat", 1000, 5.88)]
)
def test_reported_celeba_values_are_not_attributed_to_jpeg(eta, steps, fid):
    row = Row("celeba", eta, steps, 50_000, fid)
    ((kind, name),) = list_causes([row])
    assert kind == "likely" and "independent CelebA reruns" in name
    assert ("known", "images saved as JPEG") in list_causes([replace(row, file_format="jpeg")])


@pytest.mark.parametrize("command", ["check", "diagnose"])
@pytest.mark.parametrize("fid", [3.51, 5.83])
def test_celeba_verdicts_state_the_contrary_evidence_once(cli, tmp_path, command, fid):
    (tmp_path / "t.csv").write_text(f"dataset,eta,steps,n,fid\nceleba,0,1000,50000,{fid}")
    assert cli(command, tmp_path / "t.csv").out.count("10.13 (expected 6.53)") == 1
    assert "10.13 (expected 6.53)" in judge_row(Row("celeba", 0.0, 1000, 50_000, fid)).reason


def test_inferred_mistake_refines_a_recorded_parent():
    rows = build_rows(transform_fid=lambda _, fid: fid + 8, weights="other")
    assert [kind for kind, _ in list_causes(rows)] == ["known", "likely"] and "raw" in list_causes(
        rows
    )[1][1]


def test_dropped_batch_is_reported_but_explains_no_failure():
    dropped = ("known", "the last partial batch dropped")
    assert list_causes(build_rows(n=49_984)) == [dropped]
    assert list_causes(build_rows(transform_fid=apply_linear_spacing, n=49_984)) == [
        dropped,
        ("likely", "the wrong spacing"),
    ]


@pytest.mark.parametrize("transform_fid", [lambda _, fid: fid / 2, lambda _, fid: math.nan])
def test_unmatched_failures_are_unexplained(transform_fid):
    assert list_causes(build_rows(transform_fid=transform_fid)) == [("unexplained", 25)]


def test_small_sample_count_does_not_explain_a_low_fid():
    assert list_causes([Row("cifar10", 0.0, 10, 2048, 5.0)])[-1] == ("unexplained", 1)


def test_check_and_diagnose_print_the_findings(cli, tmp_path):
    path = tmp_path / "table.csv"
    path.write_text(
        "Dataset;eta;S;n;FID;Clip sample\n"
        "CIFAR-10;0;10;50000;18,77;0\nCIFAR-10;0;100;50000;5,68;0\n"
        "CelebA;0;10;50000;17,3;0\nCelebA;0;20;50000;13,7;1\nmine;0;10;5;1;"
    )
    outcome = cli("diagnose", tmp_path)
    assert outcome == cli("diagnose", path) and outcome.status == 0
    cifar10, celeba, custom = outcome.out.strip().split("\n\n")
    assert "likely: the wrong spacing" in cifar10 and "quadratic" in cifar10
    assert "known: diffusers' clip_sample" in celeba and "S = 20" in celeba
    assert "no value in the paper" in custom
    assert "likely: the wrong spacing" in cli("check", path).out
    assert cli("diagnose", tmp_path / "absent").is_input_error("absent")


def test_failed_cell_reason_includes_cause_and_fix(tmp_path, monkeypatch):
    monkeypatch.setitem(paper.FID, ("digits", (0.0, 2)), 1e-3)
    monkeypatch.setitem(paper.SPACING, "digits", "quadratic")
    monkeypatch.setattr(paper, "SAMPLES", 20)
    monkeypatch.setattr("repro.workflow.stages.rows.PIXEL_METRIC", "FID")
    monkeypatch.setattr(
        "repro.workflow.stages.reference.identify_reference", lambda *_: "training set"
    )
    run_stages(tiny_plan(tmp_path))
    cell = pd.read_csv(tmp_path / "table.csv").iloc[0]
    assert cell["verdict"] == "fail" and "known: the wrong spacing; use quadratic" in cell["reason"]
