"""The tables for a paper, and the report of several models, external samples and training FID."""

import json
import re
import shutil
from contextlib import suppress

import pytest
from support import ROOT

from repro.core.errors import InputError
from repro.reporting import exports, plots, publication
from repro.reporting.datasets import build_dataset_results
from repro.reporting.layout import build_sections
from repro.reporting.report import write_report
from repro.reporting.terminal import print_verdicts
from repro.verification.reader import TableOptions, load_table, read_table
from repro.verification.verdict import Row, Verdict, judge_row

ESTIMATE = {"n": 2048, "fid": 25.0, "estimate": 13.4, "estimate_low": 13.0, "estimate_high": 13.8}
TRAINING_HEADER = "step,n,fid,standard_error,estimate,estimate_low,estimate_high\n"


def create_row(eta=0.0, steps=10, fid=13.4, n=50_000, **fields):
    return Row("cifar10", eta, steps, n, fid, **fields)


def build_datasets(*rows):
    return build_dataset_results([judge_row(row) for row in rows])


def render_table_lines(*rows):
    """Return the header and body lines of the Markdown tables."""
    text = publication.render_markdown(build_datasets(*rows))
    return [line.strip("| ") for line in text.splitlines() if re.match(r"\| (?!---)", line)]


def write_run(directory, csv_text):
    settings = {"datasets": {"cifar10": {"model": "someone/<model>"}}}
    run = {"format": 1, "release": "0.5.1", "settings": settings, "datasets": {"cifar10": {}}}
    (directory / "run.json").write_text(json.dumps(run))
    (directory / "table.csv").write_text(csv_text)


def test_table_has_a_row_per_method_and_a_column_per_step_count():
    assert render_table_lines(
        create_row("hat", fid=367.0),
        create_row(1.0, fid=None, failure="out of memory"),
        create_row(0.2, fid=14.0),
        create_row(),
        create_row(steps=100, fid=4.2, evaluations=96),
        create_row("UniPC", 100, 4.0, evaluations=100),
        create_row(steps=1000, fid=4.0, evaluations=800),
    ) == [
        "Method | S = 10 | S = 100 | S = 1000",
        "DDIM (η = 0) | **13.40** | 4.20 | 4.00",
        "DDIM (η = 0.2) | 14.00 | – | –",
        "DDPM (η = 1) | crashed | – | –",
        "DDPM (σ̂) | 367.00 | – | –",
        "UniPC | – | **4.00** | –",
    ]


def test_second_order_sampler_is_ranked_by_nfe():
    assert render_table_lines(
        create_row(),
        create_row(steps=20, fid=6.8),
        create_row("Heun", fid=9.0, evaluations=19),
        create_row("EDM", fid=2.0, sample_source="edm.npz"),
    ) == [
        "Method | NFE = 10 | NFE = 19–20 | S = 10",
        "DDIM (η = 0) | 13.40 | **6.80** | –",
        "Heun | – | 9.00 | –",
        "EDM† | – | – | 2.00",
    ]


def test_crashed_cell_does_not_select_nfe_columns():
    assert render_table_lines(
        create_row(steps=1000, fid=4.0, evaluations=800),
        create_row(1.0, 1000, None, failure="cannot be imported", evaluations=1000),
    ) == ["Method | S = 1000", "DDIM (η = 0) | 4.00", "DDPM (η = 1) | crashed"]


def test_caption_states_that_external_samples_have_unknown_nfe():
    datasets = build_datasets(create_row(), create_row("Heun", fid=9.0, sample_source="x.npz"))
    assert "x.npz. Their NFE is unknown" in publication.render_markdown(datasets)


def test_cells_of_one_method_with_equal_nfe_are_all_shown():
    rows = [create_row("adaptive", steps, steps, evaluations=30) for steps in (5, 6)]
    assert render_table_lines(*rows)[1] == "adaptive | 5.00 | 6.00"


@pytest.mark.parametrize("fields", [{"n": 1000}, {"reference": "other"}, {"inception": "other"}])
def test_incomparable_value_is_marked_and_never_bold(fields):
    rows = [create_row(), create_row(0.2, fid=14.0), create_row("UniPC", fid=1.0, **fields)]
    values = [line.split(" | ")[1] for line in render_table_lines(*rows)[1:]]
    assert values == ["**13.40**", "14.00", "1.00‡"]


def test_estimate_is_ranked_by_its_value_at_50000_samples():
    rows = [create_row(**ESTIMATE), create_row(0.2, fid=14.0), create_row(0.5, fid=float("nan"))]
    values = [line.split(" | ")[1] for line in render_table_lines(*rows)[1:]]
    assert values == ["**≈13.40** ± 0.40", "14.00", "no value"]
    assert "estimate from 2,048 samples" in publication.render_latex(build_datasets(*rows), "run")


@pytest.mark.parametrize(
    ("field", "expected_values"),
    [
        ("kid", ["**250.00**", "500.00"]),
        ("inception_score", ["0.25", "**0.50**"]),
        ("feature_precision", ["0.250", "**0.500**"]),
        ("feature_recall", ["0.250", "**0.500**"]),
    ],
)
def test_optional_metric_has_a_table_and_keeps_the_comparison_readable(
    tmp_path, field, expected_values
):
    rows = [create_row(**{field: 0.25}), create_row(0.2, fid=14.0, **{field: 0.5})]
    assert [line.split(" | ")[1] for line in render_table_lines(*rows)[4:]] == expected_values
    path = tmp_path / "paper-comparison.md"
    path.write_text(exports.render_markdown(build_sections([*map(judge_row, rows)])))
    assert [row.fid for row in read_table(path)] == [13.4, 14.0]


def test_several_models_share_a_table_and_their_notes(capsys):
    rows = [
        create_row(**ESTIMATE, model="baseline", model_source="org/net", weights="other"),
        create_row(**ESTIMATE, model="int8", model_source="quantize:load", weights="other"),
        create_row(fid=20.0, model="baseline", steps=20, sample_source="x.npz"),
    ]
    labels = [line.split(" | ")[0] for line in render_table_lines(*rows)[1:]]
    assert labels == ["baseline + DDIM (η = 0)", "int8 + DDIM (η = 0)", "DDIM (η = 0)†"]
    (dataset,) = build_datasets(*rows)
    assert dataset.model_notes == ["Models: baseline = org/net; int8 = quantize:load."]
    assert sum("weights" in caveat for caveat in dataset.caveats) == 1
    print_verdicts(dataset.judgements)
    output = capsys.readouterr().out
    assert "Model: org/net" in output and "Model: quantize:load" in output
    assert "20.00†" in output and output.count("marks an estimate") == 1


def test_wrapped_terminal_value_stays_beside_its_line_name(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    rows = [create_row(steps=steps, kid=0.007, **ESTIMATE) for steps in (10, 20, 50, 100, 1000)]
    print_verdicts([judge_row(row) for row in rows])
    output = capsys.readouterr().out
    assert "≈13.40 ± 0.40  " not in output  # the estimates are wrapped
    assert re.search(r"paper +13.36 +6.84", output) and re.search(r"KID.* 7.00 +7.00", output)


@pytest.mark.parametrize(
    "render",
    [
        lambda datasets: publication.render_markdown(datasets),
        lambda datasets: publication.render_latex(datasets, "run"),
        lambda datasets: exports.render_markdown(datasets[0].sections),
        lambda datasets: exports.render_latex(datasets[0].sections),
    ],
    ids=["table.md", "table.tex", "paper-comparison.md", "paper-comparison.tex"],
)
@pytest.mark.parametrize("fields", [{}, ESTIMATE, {"model": "fp16"}, {"sample_source": "x.npz"}])
def test_only_a_measured_baseline_cell_passes_when_an_export_is_parsed(tmp_path, render, fields):
    (path := tmp_path / "export.txt").write_text(render(build_datasets(create_row(**fields))))
    rows = []
    for n in (None, 50_000):
        with suppress(InputError):  # the caption may state no sample count, or another one
            rows += load_table(path, TableOptions(n=n)).rows
    assert any(judge_row(row).verdict == Verdict.PASS for row in rows) == (not fields)


@pytest.mark.parametrize(("weights", "status"), [("ema", 0), ("raw", 3)])
def test_check_judges_a_table_for_a_paper_by_its_csv(cli, tmp_path, weights, status):
    write_run(tmp_path, f"dataset,eta,steps,n,fid,weights\ncifar10,0,10,50000,13.4,{weights}")
    write_report(tmp_path)
    for suffix in ("md", "tex"):
        outcome = cli("check", tmp_path / f"table.{suffix}")
        assert outcome.status == status and "omits the protocol" in outcome.out
        assert cli("check", tmp_path / f"paper-comparison.{suffix}").status == status
    copy_path = shutil.copy(tmp_path / "table.tex", tmp_path / "submission.tex")
    assert cli("check", copy_path).is_input_error("paper-comparison.tex")
    (tmp_path / "table.csv").unlink()
    assert cli("check", tmp_path / "table.md").is_input_error("paper-comparison.md")


def test_report_of_an_earlier_release_names_the_model_and_states_each_caveat_once(tmp_path):
    for name in ("table.csv", "run.json"):
        shutil.copy(ROOT / "results" / "cifar10-hub" / name, tmp_path)
    page = write_report(tmp_path).read_text()
    assert "google/ddpm-cifar10-32" in page.split('id="verdict"')[0]
    assert page.count("the weights are not known to be") == page.count("marks an estimate") == 1
    assert (tmp_path / "cifar10-paper.png").exists()


def test_paper_chart_shows_each_value_beside_the_value_of_the_paper():
    (dataset,) = build_datasets(
        create_row(**ESTIMATE), create_row(1.0, fid=82.14), create_row(steps=20, n=100, fid=90.0)
    )
    panels = plots.plot_paper_comparison(dataset).axes
    assert [[tuple(*line.get_xydata()) for line in axes.lines] for axes in panels] == [
        [(13.4, 0), (13.36, 0), (82.14, 1), (41.07, 1)],
        [(90.0, 0), (6.84, 0)],
    ]
    assert [text.get_text() for axes in panels for text in axes.texts] == ["+0.3%", "+100.0%"]


def test_paper_chart_has_no_deviation_for_another_reference():
    (dataset,) = build_datasets(create_row(reference="other"))
    (axes,) = plots.plot_paper_comparison(dataset).axes
    assert axes.lines and not axes.texts


def test_training_curve_has_the_intervals_of_its_file(tmp_path):
    path = tmp_path / "cifar10-training-fid.csv"
    path.write_text(f"{TRAINING_HEADER}200,500,50,2,20,18,23\n100,500,90,1,60,55,66\n")
    (axes,) = plots.plot_training_distances(path, "FID").axes
    assert [line.get_xydata().tolist() for line in axes.lines] == [
        [[100, 90], [200, 50]],
        [[100, 60], [200, 20]],
    ]
    bounds = [sorted({*band.get_paths()[0].vertices[:, 1]}) for band in axes.collections]
    assert bounds[0] == pytest.approx([46.710, 53.290, 88.355, 91.645], abs=1e-3)
    assert bounds[1] == [18, 23, 55, 66]


def test_report_has_a_training_curve_only_while_its_file_exists(cli, tmp_path):
    write_run(tmp_path, "dataset,eta,steps,n,fid,sampler\ncifar10,,10,500,40,$\\frac$")
    path = tmp_path / "cifar10-training-fid.csv"
    path.write_text(f"{TRAINING_HEADER}100,100,90,1,,,\n")
    page = write_report(tmp_path).read_text()
    assert "FID during training" in page and "someone/&lt;model&gt;" in page
    path.write_text("step,fid\n100,90\n")
    assert cli("report", tmp_path).is_input_error("missing columns: n, standard_error")
    path.unlink()
    assert "during training" not in write_report(tmp_path).read_text()
