"""Verdicts, claims and diagnoses of tables with several models, labels and external samples."""

from dataclasses import asdict, replace

import pytest

from repro.reporting.layout import build_sections
from repro.storage.files import write_table
from repro.verification.diagnosis import diagnose_cells
from repro.verification.reader import TableOptions, load_table, read_table
from repro.verification.verdict import Row, judge_row

SAMPLED_ROW = Row(
    "cifar10",
    0.0,
    10,
    50_000,
    13.4,
    0.1,
    metric="FID",
    spacing="quadratic",
    weights="authors' EMA",
    reference="training set",
    inception="inception-2015-12-05",
    model_source="model.ckpt",
    seed=0,
    seeds=1,
)
EXTERNAL_ROW = replace(
    SAMPLED_ROW,
    **dict.fromkeys(["spacing", "weights", "model_source", "seed", "seeds"]),
    sample_source="mine.npz",
)


def test_run_table_with_new_columns_is_read_unchanged(cli, tmp_path):
    metrics = {"inception_score": 8.5, "feature_precision": 0.7, "feature_recall": 0.5}
    rows = [
        replace(SAMPLED_ROW, model="baseline", **metrics),
        replace(EXTERNAL_ROW, model="baseline", steps=20, fid=6.9, sample_source="-v2"),
        replace(SAMPLED_ROW, model="copy (v2), EMA", model_source="google/ddpm@abc123"),
        replace(SAMPLED_ROW, model="-int8", model_source="quantize:load", weights="other"),
        replace(SAMPLED_ROW, model="-int8", steps=20, fid=6.9, spacing="[0 111 222]", seed=7),
        replace(SAMPLED_ROW, dataset="celeba", fid=17.3, spacing="linear", model_source="train"),
        *(
            replace(SAMPLED_ROW, model="baseline", eta=label, spacing=None)
            for label in ("DDPM", "DDIM, η = 0", "Heun, order 2", "+churn", "2")
        ),
    ]
    records = [
        asdict(row)
        | {"sampler": row.cell.sampler or "DDIM", "inception_score_spread": 0.1}
        | {"model_code": "0a1b", "sampler_kwargs": '{"order": 2}'}
        | {"precision": "as given" if row.weights == "other" else "float32"}
        | ({"eta": None} if row.cell.sampler else {})
        for row in rows
    ]
    write_table(tmp_path / "table.csv", records)
    table = load_table(tmp_path, TableOptions())
    assert table.rows == rows and not table.notes
    output = cli("check", tmp_path).out
    assert "3 pass, 3 undecided, 5 not comparable" in output and "cifar10 (-int8): FID" in output
    assert "Taken on trust" not in output


def test_ddim_without_eta_is_the_papers_row_in_a_run_table(tmp_path):
    write_table(tmp_path / "table.csv", [asdict(SAMPLED_ROW) | {"eta": None, "sampler": "DDIM"}])
    assert read_table(tmp_path) == [SAMPLED_ROW]


def test_model_source_in_a_table_from_elsewhere_cannot_pass(tmp_path):
    text = "dataset,eta,steps,n,fid,model_source\ncifar10,0,10,50000,13.4,quantize:load"
    (tmp_path / "table.csv").write_text(text)
    assert judge_row(*read_table(tmp_path)).verdict == "undecided"


def test_exported_heading_names_the_model(tmp_path):
    table = "| | | S = 10 |\n|---|---|--:|\n| η = 0.0 | ours | 18.8 |\n"
    text = "".join(f"## cifar10 ({name}): FID of 50,000 samples\n\n{table}\n" for name in "ab")
    (tmp_path / "table.md").write_text(text)
    rows = read_table(tmp_path / "table.md")
    assert [(row.dataset, row.model) for row in rows] == [("cifar10", "a"), ("cifar10", "b")]


@pytest.mark.parametrize(
    ("overrides", "verdict"),
    [
        ({}, "undecided"),
        ({"eta": "hat", "fid": 280}, "undecided"),
        ({"fid": 18.8}, "fail"),
        ({"fid": None, "failure": "mine.npz is corrupt"}, "fail"),
        ({"metric": "pixel Fréchet distance"}, "not comparable"),
    ],
)
def test_external_samples_never_pass(overrides, verdict):
    judgement = judge_row(replace(EXTERNAL_ROW, **overrides))
    assert judgement.verdict == verdict and "not sampled here (mine.npz)" in judgement.reason


@pytest.mark.parametrize(("steps", "fid"), [(10, 13.4), (1000, 4.04)])
def test_timestep_list_is_another_spacing(steps, fid):
    judgement = judge_row(replace(SAMPLED_ROW, steps=steps, fid=fid, spacing="[0 111 222]"))
    assert judgement.verdict == "undecided" and "explicit spacing" in judgement.reason
    (finding,) = diagnose_cells([judgement]).findings
    assert str(finding).startswith("known: the wrong spacing")


@pytest.mark.parametrize(
    "failed_row",
    [
        replace(EXTERNAL_ROW, fid=18.77),
        replace(SAMPLED_ROW, fid=18.77, spacing=None, model="other"),
    ],
)
def test_passing_cell_of_another_origin_does_not_exclude_a_mistake(failed_row):
    passing_row = replace(SAMPLED_ROW, steps=20, fid=6.84)
    diagnosis = diagnose_cells([judge_row(passing_row), judge_row(failed_row)])
    assert diagnosis.list_causes(failed_row)[0].startswith("likely: the wrong spacing")
    assert not diagnosis.list_causes(passing_row)


def test_ours_in_a_method_column_is_another_sampler(tmp_path):
    (path := tmp_path / "pasted.md").write_text(
        "| Model | Method | 10 | 20 |\n|---|---|---|---|\n"
        "| FP32 | DDIM | – | 6.9 |\n| | Ours | 13.4 | – |"
    )
    rows = load_table(path, TableOptions("cifar10", 50_000)).rows
    assert [(row.eta, judge_row(row).verdict) for row in rows] == [
        (0, "pass"),
        ("Ours", "not comparable"),
    ]


def test_claims_compare_only_cells_of_one_model_and_origin():
    rows = [
        replace(SAMPLED_ROW, model=model, steps=steps, fid=fid)
        for model, fids in {"baseline": (13, 7), "int4": (40, 50)}.items()
        for steps, fid in zip((10, 20), fids, strict=True)
    ]
    rows.append(replace(EXTERNAL_ROW, model="baseline", steps=50, fid=99))
    sections = build_sections([*map(judge_row, rows)])
    assert [str(claim) for section in sections for claim in section.claims] == [
        "holds: the distance decreases as S increases (1 held, 0 tied, 0 reversed)",
        "reversed: the distance decreases as S increases (0 held, 0 tied, 1 reversed)",
    ]
