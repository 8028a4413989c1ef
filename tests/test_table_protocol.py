"""A cell passes only if every protocol value is recognized, under a tolerance that the user set."""

import csv
import json
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT

from repro.core.errors import InputError
from repro.verification.diagnosis import diagnose_cells
from repro.verification.reader import TableOptions, load_table, read_table
from repro.verification.verdict import judge_row

HEADER = "dataset,eta,steps,n,fid"
# Each protocol column, with a value that passes on CIFAR-10.
PASSING_VALUES = {
    "sampler": "DDIM",
    "sample_type": "generalized",
    "spacing": "quadratic",
    "skip_type": "quad",
    "weights": "authors' EMA",
    "checkpoint": "ema",
    "use_ema": "True",
    "model": "FP32",
    "initial_weights": "google/ddpm-cifar10-32",
    "training_images": "training set",
    "reference": "train",
    "reference_n": "50000",
    "metric": "FID",
    "inception": "inception-2015-12-05",
    "inception_sha256": "6726825d0af5f729cebd5821db510b11b1cfad8faad88a03f1befd49fb9129b2",
    "file_format": "PNG",
    "clip_sample": "False",
    "failure": "none",
    "status": "finished",
    "precision": "bfloat16",
    "resolution": "32x32",
    "beta_schedule": "linear",
    "prediction_type": "epsilon",
    "guidance_scale": "1.0",
    "timesteps": "1000",
    "dynamicThresholding": "off",
    "jpeg quality": "none",
}
STORED_TABLES = sorted(
    [*ROOT.glob("results/*/table.csv"), *ROOT.glob("tests/formats/*/*/table.csv")]
)


@pytest.fixture
def check_csv(cli, tmp_path):
    def run_check(columns, rows, *options):
        (tmp_path / "t.csv").write_text(f"{HEADER},{columns}\n{rows}\n")
        return cli("check", tmp_path / "t.csv", *options)

    return run_check


def judge_cell(column, value, steps=10, fid=13.36):
    with tempfile.TemporaryDirectory() as directory:
        with (path := Path(directory, "t.csv")).open("w", encoding="utf-8", newline="") as file:
            rows = [[*HEADER.split(","), column], ["cifar10", 0, steps, 50_000, fid, value]]
            csv.writer(file, quoting=csv.QUOTE_ALL).writerows(rows)
        return judge_row(*read_table(path))


@pytest.mark.parametrize("column", PASSING_VALUES)
def test_recognized_value_passes_and_an_arbitrary_one_does_not(column):
    assert judge_cell(column, PASSING_VALUES[column]).verdict == "pass"
    for value in ("mine", "7", "?", "unknown"):
        assert judge_cell(column, value).verdict != "pass"


@given(
    st.sampled_from(sorted(PASSING_VALUES)),
    st.text("abcdefXYZ0189 _-.,()/*ση", max_size=6),
    st.sampled_from(["w4", "not", "v9", "?", "!", "花"]),
    st.permutations([0, 1, 2]),
    st.booleans(),
)
def test_unrecognized_value_never_passes_and_is_never_a_known_cause(
    column, noise, marker, order, includes_passing_value
):
    # No recognized value contains a marker, so the text is unrecognized by construction.
    parts = [noise, f" {marker} ", PASSING_VALUES[column] if includes_passing_value else ""]
    value = "".join(parts[index] for index in order)
    for steps, fid in [(10, 13.36), (1000, 4.04), (10, 18.77)]:
        try:
            judgement = judge_cell(column, value, steps, fid)
        except InputError:
            assert column in ("sampler", "sample_type")  # the text contains a second η
            continue
        assert judgement.verdict not in ("pass", "disputed")
        assert not any(finding.is_recorded for finding in diagnose_cells([judgement]).findings)


@given(st.floats() | st.integers(0, 500).map("{}%".format) | st.text("0159.,±%e", max_size=4))
def test_no_tolerance_column_passes_a_value_outside_the_default(tolerance):
    assert judge_cell("tolerance", tolerance, fid=14.1).verdict == "fail"


@pytest.mark.parametrize(
    ("columns", "row", "status", "expected"),
    [
        ("sample_type", "1,100,50000,10.05,ddpm_noisy", 0, "σ̂"),
        ("sampler", "0,10,50000,13.4,Analytic-DDIM", 3, "1 not comparable"),
        ("skip_type", "0,100,50000,4.2,uniform", 3, "linear spacing"),
        ("spacing,skip_type", "0,100,50000,4.2,quad,uniform", 3, "skip_type = 'uniform'"),
        ("file_format", "0,10,50000,13.4,JPEG q75", 3, "saved as JPEG"),
        ("failure", "0,10,50000,13.4,OOM after 300 samples", 1, "1 fail (1 crashed)"),
        ("weights", "0,10,50000,13.4,-EMA", 3, "weights = '-EMA' is not recognized"),
        ("ema", "0,10,50000,22.0,no", 1, "known: raw weights"),
        ("reference,reference_n", "0,10,50000,13.4,train,10000", 3, "reference_n = '10000'"),
        ("reference", "0,10,50000,13.4,13.36", 0, "1 pass"),
        ("tolerance", "0,10,50000,18.77,0.5", 1, "Ignored columns: tolerance"),
        ("tolerance", "0,10,50000,13.6,1%", 1, "tolerance 1%"),
        ("notes,CLIP score", "0,10,50000,13.4,a,9.1", 0, "columns: notes, CLIP score."),
        ("notes", "0,10 (uniform),50000,13.4,", 3, "'(uniform)' on steps is not recognized"),
        ("notes", "0,10,50000,13.4†,", 3, "'†' on fid is not recognized"),
    ],
)
def test_protocol_columns(check_csv, columns, row, status, expected):
    outcome = check_csv(columns, f"cifar10,{row}")
    assert outcome.status == status and expected in outcome.out


def test_unrecognized_weights_leave_spacing_as_the_likely_cause(check_csv):
    output = check_csv("weights", "cifar10,0,10,50000,18.77,ema_cifar10").out
    assert "likely: the wrong spacing" in output and "known:" not in output


@pytest.mark.parametrize(
    ("column", "first", "second", "expected"),
    [
        ("sampler", "13.5,DDIM", "14.0,Analytic-DDIM", "1 pass, 1 not comparable"),
        ("model", "13.4,FP32", "15.9,W4A8", "1 pass, 1 fail"),
        ("model", "13.4,FP32", "13.5,W4A8", "1 pass, 1 undecided"),
        ("skip_type", "13.4,quad", "18.77,uniform", "1 pass, 1 fail"),
        ("seed", "13.4,0", "13.5,1", "2 pass. This covers 1 of"),
    ],
)
def test_each_measurement_of_one_cell_gets_a_verdict(check_csv, column, first, second, expected):
    output = check_csv(column, f"cifar10,0,10,50000,{first}\ncifar10,0,10,50000,{second}").out
    assert expected in output and second.split(",")[1] in output


def test_tolerance_option_is_shown_beside_the_verdict(check_csv):
    outcome = check_csv("tolerance", "cifar10,0,10,50000,18.77,0.01", "--tolerance", "50%")
    assert outcome.status == 0 and "1 pass. Judged with tolerance 50%" in outcome.out
    assert "looser" not in check_csv("notes", "cifar10,0,10,50000,13.4,", "--tolerance", "0.02").out
    assert check_csv("notes", "cifar10,0,10,50000,13.4,", "--tolerance", "5").is_input_error(
        "0 and 1"
    )


@pytest.fixture
def run_directory(tmp_path):
    run = {"format": 1, "settings": {"scoring": {"tolerance": 0.5}}}
    (tmp_path / "run.json").write_text(json.dumps(run))
    (tmp_path / "table.csv").write_text(f"{HEADER},tolerance\ncifar10,0,10,50000,18.77,0.5")
    return tmp_path


def test_run_tolerance_applies_only_to_the_table_of_the_run(cli, run_directory):
    for path in (run_directory, run_directory / "table.csv"):
        outcome = cli("check", path)
        assert outcome.status == 0 and "looser than the default 5%" in outcome.out
    assert cli("check", run_directory, "--tolerance", "0.05").status == 1
    copy = shutil.copy(run_directory / "table.csv", run_directory / "copy.csv")
    assert cli("check", copy).status == 1


@pytest.mark.parametrize(
    ("n", "error", "status"), [(10_000, 0.014, 0), (10_000, 0.03, 1), (128, 0.014, 3)]
)
def test_checking_a_run_judges_table_2_again(cli, run_directory, n, error, status):
    (run_directory / "table2.csv").write_text(
        "dataset,steps,n,error,standard_error,images,weights,verdict\n"
        f"cifar10,10,{n},{error},0.0001,test set,authors' EMA,pass"
    )
    outcome = cli("check", run_directory)
    assert outcome.status == status and "Reconstruction error" in outcome.out


@pytest.mark.parametrize("path", STORED_TABLES, ids=lambda path: str(path.relative_to(ROOT)))
def test_stored_table_keeps_its_verdicts_and_has_no_ignored_column(path):
    table = load_table(path, TableOptions())
    with path.open(encoding="utf-8") as file:
        expected = [record["verdict"] for record in csv.DictReader(file)]
    assert [judge_row(row).verdict for row in table.rows] == expected
    assert not table.notes and not any(row.unrecognized or row.model for row in table.rows)


@pytest.mark.parametrize(
    "columns",
    [
        {"weights": "ema", "model": "W4A8"},
        {"variant": "Analytic-DDIM"},
        {"time_schedule": "uniform"},
        {"fid_reference": "test"},
        {"fid_inception": "torchvision"},
        {"failure_reason": "OOM"},
        {"success": "false"},
        {"algorithm": "Analytic-DDIM"},
        {"file_type": "jpeg"},
        {"quality": "75"},
    ],
)
def test_compound_protocol_columns_never_pass(cli, tmp_path, columns):
    header, values = ",".join(columns), ",".join(columns.values())
    text = f"dataset,eta,steps,n,fid,{header}\ncifar10,0,10,50000,13.4,{values}"
    (tmp_path / "table.csv").write_text(text)
    assert cli("check", tmp_path / "table.csv").status in (1, 3)


def test_other_tools_files_beside_a_table_are_ignored(cli, tmp_path):
    (tmp_path / "table.csv").write_text("dataset,eta,steps,n,fid,run\ncifar10,0,10,50000,13.4,a")
    (tmp_path / "run.json").write_text('{"lr": 0.1}')
    (tmp_path / "table2.csv").write_text("a,b\n1,2")
    outcome = cli("check", tmp_path)
    assert outcome.status == 0 and "Ignored columns: run" in outcome.out
