"""Verdicts, exit statuses, and parsing of long tables in common file formats."""

import math
import subprocess
import sys
from dataclasses import replace

import pytest
from support import ROOT

from repro.verification import paper
from repro.verification.claims import judge_claims
from repro.verification.reader import read_table
from repro.verification.verdict import Row, judge_row

HEADER = "dataset,eta,steps,n,fid\n"
VALID_CSV = HEADER + "cifar10,0.2,10,50000,14.04\nceleba,hat,1000,50000,3.3\n"
VALID_ROWS = [Row("cifar10", 0.2, 10, 50_000, 14.04), Row("celeba", "hat", 1000, 50_000, 3.3)]
DDIM_ROW = Row("cifar10", 0.0, 10, 50_000, 13.36)
SIGMA_HAT = {"eta": "hat"}


@pytest.fixture
def write_table(tmp_path):
    def write(content):
        (tmp_path / "t.csv").write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
        return tmp_path / "t.csv"

    return write


def test_paper_values_satisfy_all_claims():
    assert len(paper.FID) == 50 and paper.FID["celeba", ("hat", 10)] == 299.71
    for dataset_name in paper.SPACING:
        rows = [
            Row(name, *cell, 50_000, fid, 0.0)
            for (name, cell), fid in paper.FID.items()
            if name == dataset_name
        ]
        counts = [(claim.held_count, claim.tie_count) for claim in judge_claims(rows)]
        assert counts == [(20, 0), (15, 0), (16, 0), (4, 0)]


@pytest.mark.parametrize(
    ("overrides", "verdict", "reason"),
    [
        ({"fid": 13.36 * 1.05}, "pass", "5.0% above"),
        ({"fid": 14.04}, "fail", "5.1% above"),
        ({"fid": 12.68}, "fail", "5.1% below"),
        ({"fid": 14.6, "weights": "retrained"}, "pass", "10%"),
        ({"fid": 14.8, "weights": "retrained"}, "fail", "10%"),
        ({"fid": 13.6, "tolerance": 0.01}, "fail", "1%"),
        ({"fid": math.nan}, "fail", "not a finite"),
        ({"fid": math.inf, "n": 100}, "fail", "not a finite"),
        ({"fid": None}, "undecided", "no value"),
        (SIGMA_HAT | {"fid": 360}, "pass", "367.43"),
        (SIGMA_HAT | {"fid": 280}, "disputed", "278.67"),
        (SIGMA_HAT | {"fid": 320}, "fail", "367.43"),
        (SIGMA_HAT | {"fid": 280, "weights": "other"}, "undecided", "weights"),
        (SIGMA_HAT | {"fid": 320, "n": 1024}, "undecided", "1,024 samples"),
        ({"n": 2048}, "undecided", "2,048 samples"),
        ({"n": 2048, "fid": 35.5}, "undecided", "fewer samples raise"),
        ({"n": 2048, "fid": 5}, "fail", "below"),
        ({"n": 49_984}, "undecided", "49,984"),
        ({"n": 49_984, "fid": 18.77}, "fail", "above"),
        ({"n": 100_000, "fid": 12}, "undecided", "more samples lower"),
        ({"n": 100_000, "fid": 15}, "fail", "above"),
        (
            {"weights": "authors' EMA", "spacing": "quadratic", "reference": "training set"},
            "pass",
            "0.0%",
        ),
        ({"weights": "authors' raw"}, "undecided", "raw"),
        ({"weights": "other", "fid": 23.5}, "fail", "weights"),
        ({"spacing": "linear"}, "undecided", "linear spacing"),
        ({"spacing": "linear", "steps": 1000, "fid": 4.04}, "pass", "4.04"),
        ({"inception_sha256": "abc"}, "undecided", "Inception"),
        ({"reference": "unverified"}, "undecided", "verified"),
        ({"reference": "other"}, "not comparable", "reference"),
        ({"metric": "KID"}, "not comparable", "KID"),
        ({"steps": 11}, "not comparable", "no such cell"),
        ({"dataset": "lsun"}, "not comparable", "no such cell"),
    ],
)
def test_verdicts(overrides, verdict, reason):
    judgement = judge_row(replace(DDIM_ROW, **overrides))
    assert judgement.verdict == verdict and reason in judgement.reason


@pytest.mark.parametrize(
    ("fid", "outcome"),
    [(8, "holds"), (9.9, "inconclusive"), (10.2, "inconclusive"), (12, "reversed")],
)
def test_claim_outcome_depends_on_the_difference(fid, outcome):
    (claim,) = judge_claims([Row("x", 0.0, 20, 9, fid, 0.1), Row("x", 0.0, 10, 9, 10, 0.1)])
    assert claim.outcome == outcome


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("cifar10,hat,10,50000,279", 0),
        ("cifar10,0,10,50000,18.77\ncifar10,0,20,100,99", 1),
        ("cifar10,0,10,50000,NaN", 1),
        ("cifar10,0,10,50000,#N/A", 1),
        ("cifar10,0,10,50000,", 3),
        ("cifar10,0,10,2048,13.36", 3),
        ("[bold]mine[/],0,10,50000,1", 3),
    ],
)
def test_exit_statuses(cli, write_table, line, status):
    outcome = cli("check", write_table(VALID_CSV + line))
    assert outcome.status == status and "Taken on trust" in outcome.out
    assert line.split(",")[0] in outcome.out


def test_fid_spread_is_not_printed_without_fid(cli, write_table):
    outcome = cli(
        "check", write_table("dataset,eta,steps,n,fid,fid_spread\ncifar10,0,10,50000,,0.77")
    )
    assert outcome.status == 3 and "0.77" not in outcome.out


def test_demo_claim_with_12_ties_in_15_comparisons_is_inconclusive(cli):
    output = cli("check", ROOT / "results" / "demo-recorded").out
    assert "inconclusive: the distance increases with η (3 held, 12 tied, 0 reversed)" in output


def test_check_prints_verdicts_with_cp1252_stdout(write_table, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    assert b"2 pass" in subprocess.check_output(
        [sys.executable, "-m", "repro", "check", write_table(VALID_CSV)]
    )


def test_stored_verdict_is_recomputed(cli, write_table):
    content = (
        "dataset,eta,steps,n,fid,paper_fid,reference,verdict\ncifar10,0,10,50000,20.0,20,20,pass"
    )
    outcome = cli("check", write_table(content))
    assert outcome.status == 1 and "13.36" in outcome.out


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + VALID_CSV.replace("\n", "\r\n"),
        VALID_CSV.replace("\n", "\r"),
        VALID_CSV.replace(",", "\t").encode("utf-16"),
        ("Résultats, révisés\n\n" + VALID_CSV).encode("cp1252"),
        VALID_CSV.replace(",", "   "),
        VALID_CSV.replace("\n", "\n,,,,\n\n") + HEADER,
        "sep=;\nDataSet;Eta;Steps;N;FID\nCIFAR-10;0,2;10;50.000;14,04\nCelebA;HAT;1.000;50 000;3,3",
        ' FID , η, S, samples, Data set,note\n14.04,.2,10.0,"50,000",Cifar 10,\n'
        "3.30,σ̂,1e3,50k,celeba,ok",
        "|dataset|eta|steps|n|fid|\n|---|---|---|---|--:|\n|cifar10|0.2|10|50000|14.04|\n"
        "| celeba | $\\hat\\sigma$ | 1000 | 50,000 | 3.3 |",
    ],
)
def test_encodings_and_delimiters_give_the_same_rows(write_table, content):
    assert read_table(write_table(content)) == VALID_ROWS


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "needs a header"),
        (HEADER + ",,,,\n", "no rows"),
        ("dataset,eta,steps,fid\ncifar10,0,10,13.36", "does not specify n"),
        ("dataset,eta,steps,n,fid,FID\n", "two columns for fid"),
        (VALID_CSV + "CIFAR-10,0.20,10,50000,14", "lines 2 and 4"),
        (HEADER + "cifar10,0,10,50000,13,36", "more values"),
        ("dataset,eta,steps,n,fid,notes\ncifar10,0,20,50000,7,90", "one number or two"),
        (HEADER + "cifar10,0,10,50.000,13.36", "which is ambiguous"),
        (HEADER + "cifar10,0,10,50000,good", "line 2: fid must be a number"),
        (HEADER + "cifar10,0,10,50000,-3", "fid must not be negative, but is -3"),
        (HEADER + "cifar10,-1,10,50000,3", "negative"),
        (HEADER + "cifar10,0,10.5,50000,3", "positive integer"),
        (HEADER + ",0,10,50000,3", "dataset is empty"),
        (b"PK\x03\x04\x14\x00\x00\x00\x08\x00\xff", "save the table as CSV"),
    ],
)
def test_invalid_table_is_rejected_with_its_cause(cli, write_table, content, cause):
    assert cli("check", write_table(content)).is_input_error(cause)


@pytest.mark.parametrize(
    ("cell", "column", "value", "verdict"),
    [
        ("cifar10,0,10,50000,13.4", "spacing", "Quad", "pass"),
        ("cifar10,0,10,50000,13.4", "spacing", "uniform", "undecided"),
        ("celeba,0,10,50000,17.3", "spacing", "uniform", "pass"),
        ("celeba,0,10,50000,17.3", "spacing", "leading", "pass"),
        ("cifar10,0,10,50000,13.4", "weights", "EMA", "pass"),
        ("cifar10,0,10,50000,13.4", "weights", "non-EMA", "undecided"),
        ("cifar10,0,10,50000,13.4", "reference", "train", "pass"),
        ("cifar10,0,10,50000,40.0", "reference", "CIFAR-10 train", "fail"),
        ("cifar10,0,10,50000,13.4", "reference", "celeba-train", "not comparable"),
        ("cifar10,0,10,50000,13.4", "reference", "train+test", "not comparable"),
    ],
)
def test_protocol_value_synonyms(write_table, cell, column, value, verdict):
    (row,) = read_table(write_table(f"dataset,eta,steps,n,fid,{column}\n{cell},{value}"))
    assert judge_row(row).verdict == verdict


def test_markdown_with_bold_values_and_text_below(write_table):
    text = "".join(f"| {line.replace(',', ' | ')} |\n" for line in VALID_CSV.splitlines())
    assert (
        read_table(write_table(text.replace("14.04", "**14.04**") + "\nThe best is bold."))
        == VALID_ROWS
    )


def test_run_directory_resolves_to_table_csv(cli, tmp_path):
    assert cli("check", tmp_path).is_input_error("table.csv")
    (tmp_path / "table.csv").write_text(VALID_CSV)
    assert cli("check", tmp_path).status == 0
