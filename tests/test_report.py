"""The report, its figures, and the table as Markdown and LaTeX."""

import json
import os
import re
import shutil
import subprocess
from urllib.parse import unquote

import pytest
from markdown_it import MarkdownIt
from matplotlib.figure import Figure
from PIL import Image
from support import run_stages, tiny_plan

from repro.reporting import exports, publication
from repro.reporting.datasets import build_dataset_results
from repro.reporting.layout import build_sections
from repro.verification.reader import TableOptions, load_table
from repro.verification.verdict import Row, judge_row

RUN_NAME_WITH_MARKUP = "<img src=x onerror=alert(1)> $a_b & {{ 7 }}"
HEADER = "dataset,eta,steps,n,fid,estimate,estimate_low,estimate_high\n"


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("run") / RUN_NAME_WITH_MARKUP
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("repro.training.history.Figure", Figure)  # undoes `blank_loss_figure`
        run_stages(tiny_plan(output_directory, {"grid": {"samplers": "unipc"}}), report=True)
    return output_directory


@pytest.fixture
def output_directory(first_run, tmp_path):
    return shutil.copytree(first_run, tmp_path / RUN_NAME_WITH_MARKUP)


def require_program(*names):
    if path := next(filter(None, map(shutil.which, names)), None):
        return path
    pytest.skip(f"{names[0]} is not installed")


def test_report_has_all_figures_and_does_not_label_pixel_distance_as_fid(output_directory):
    figure_names = [
        "samples",
        "consistency",
        "interpolation",
        "reconstruction",
        "distance",
        "time",
        "loss",
    ]
    assert {path.stem for path in output_directory.glob("*.png")} == {
        f"digits-{name}" for name in figure_names
    }
    assert all(
        len(Image.open(path).getcolors(1 << 24)) > 20 for path in output_directory.glob("*.png")
    )
    page = re.sub(r"base64,[^\"]*", "", (output_directory / "report.html").read_text())
    assert page.count("<img alt=") == len(figure_names) and "FID" not in page
    assert "Pixel Fréchet distance vs. NFE" in page
    assert re.findall("<h2>(.*)</h2>", page)[:4] == [
        "Results",
        "Comparison with the paper",
        "Diagnosis",
        "Claims",
    ]


def test_report_regenerates_without_sampling_and_deletes_stale_figures(
    output_directory, evaluations
):
    grid, page = {"grid": {"samplers": "unipc"}}, (output_directory / "report.html").read_bytes()
    assert run_stages(tiny_plan(output_directory, grid), report=True) == []
    (output_directory / "table.tex").unlink()
    assert (
        run_stages(tiny_plan(output_directory, grid), report=True) == ["report"] and not evaluations
    )
    assert (output_directory / "report.html").read_bytes() == page
    shutil.rmtree(output_directory / "work" / "cells")
    run_stages(tiny_plan(output_directory, grid, {"scoring": {"tolerance": 0.1}}), report=True)
    assert (output_directory / "digits-samples.png").exists() and not evaluations
    shutil.rmtree(output_directory / "work" / "trained")
    changed = tiny_plan(output_directory, grid, {"scoring": {"tolerance": 0.2}})
    assert run_stages(changed, report=True) == ["table", "report"]
    assert not (output_directory / "digits-samples.png").exists()


@pytest.mark.parametrize(
    ("rows", "headline", "expected_text"),
    [
        ("0,10,50000,13.4,,,", "✓</span> Pass", "13.36"),
        ("0,10,50000,18.8,,,", "✗</span> Fail", "likely: the wrong spacing"),
        ("0,10,2000,25,13.5,13,14", "?</span> Undecided", "≈13.50 ± 0.50"),
    ],
)
def test_report_starts_with_the_verdict(cli, tmp_path, rows, headline, expected_text):
    run = {"format": 1, "release": "0.3.0", "settings": {}, "datasets": {"cifar10": {}}}
    (tmp_path / "run.json").write_text(json.dumps(run))
    (tmp_path / "table.csv").write_text(f"{HEADER}cifar10,{rows}")
    assert cli("report", tmp_path).status == 0
    header, body = (tmp_path / "report.html").read_text().split("<h2>", 1)
    assert headline in header and expected_text in body
    assert cli("report", tmp_path / "absent").is_input_error("no run.json")


def create_report_header(cli, directory, rows, tolerance=None):
    settings = {"scoring": {"tolerance": tolerance}}
    run = {"format": 1, "release": "0.5.1", "settings": settings, "datasets": {"cifar10": {}}}
    (directory / "run.json").write_text(json.dumps(run))
    (directory / "table.csv").write_text(f"dataset,eta,steps,n,fid,failure\n{rows}")
    assert cli("report", directory).status == 0
    return (directory / "report.html").read_text().split("<h2>")[0]


def test_report_distinguishes_a_crash_from_a_deviation(cli, tmp_path):
    header = create_report_header(cli, tmp_path, "cifar10,0,10,50000,,out of memory")
    assert "1 cell crashed" in header and "deviated" not in header
    assert "| verdict | crashed |" in (tmp_path / "paper-comparison.md").read_text()
    header = create_report_header(cli, tmp_path, "cifar10,0,10,50000,0,")
    assert "1 cell deviated" in header and "crashed" not in header


def test_report_shows_the_loose_tolerance_of_its_run(cli, tmp_path):
    header = create_report_header(cli, tmp_path, "cifar10,0,10,50000,18.77,", tolerance=0.5)
    assert "Pass" in header and "tolerance 50%, which is looser than the default 5%" in header
    assert "| tolerance | 50% |" in (tmp_path / "paper-comparison.md").read_text()


def test_every_column_of_a_run_is_recognized(first_run):
    table = load_table(first_run, TableOptions())
    assert not table.notes and not any(row.unrecognized or row.model for row in table.rows)


@pytest.mark.parametrize("width", [360, 1200])
def test_chromium_renders_report_without_overflow_or_injected_markup(
    output_directory, tmp_path, width
):
    report_uri = (output_directory / "report.html").as_uri()
    (tmp_path / "frame.html").write_text(f"""
        <iframe src="{report_uri}" width="{width}"></iframe><pre></pre>
        <script>onload = () => {{
          const page = frames[0].document;
          document.querySelector("pre").textContent = encodeURIComponent(JSON.stringify({{
            title: page.querySelector("h1").textContent,
            loaded: [...page.images].map(image => image.naturalWidth > 0),
            overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
            links: page.querySelectorAll("script, link, [src]:not([src^='data:'])").length,
          }}));
        }}</script>""")
    flags = "headless disable-gpu no-first-run disable-background-networking "
    flags += "disable-component-update disable-sync allow-file-access-from-files dump-dom"
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags += " no-sandbox"  # Chromium does not start as root without it
    command = [require_program("chromium", "chromium-browser", "google-chrome")]
    command += [*(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
    dom = subprocess.check_output(
        [*command, (tmp_path / "frame.html").as_uri()], text=True, timeout=120
    )
    page_state = json.loads(unquote(re.search("<pre>(.*)</pre>", dom)[1]))
    assert page_state.pop("title").startswith(RUN_NAME_WITH_MARKUP)
    assert page_state == {"loaded": [True] * 7, "overflow": 0, "links": 0}


@pytest.fixture
def judgements_with_markup():
    estimate = {"estimate": 280, "estimate_low": 270, "estimate_high": 290, "kid": 0.01}
    rows = [
        Row("cifar10", "hat", 10, 2000, 300.0, **estimate),
        Row("cifar10", "*my_own*:f|g", 10, 2000, 20.0, fid_spread=0.1),
        Row("cifar10", "[a_b & 100%]--λü\x01", 10, 2000, 9.0, sample_source="{x}\n\n.npz"),
        Row(r"花_\input{x} 5% #1 ~^$&<b>", 0.0, 5, 9, 1.0, metric="pixel Fréchet distance"),
    ]
    return [judge_row(row) for row in rows]


def test_markdown_escapes_names(judgements_with_markup):
    comparison = exports.render_markdown(build_sections(judgements_with_markup))
    table = publication.render_markdown(build_dataset_results(judgements_with_markup))
    comparison_page, table_page = map(MarkdownIt().enable("table").render, (comparison, table))
    assert "<em>≈280.00 ± 10.00</em>" in comparison_page
    for page in (comparison_page, table_page):
        assert "<td>*my_own*:f|g</td>" in page
        assert r"花_\input{x} 5% #1 ~^$&amp;&lt;b&gt;" in page


@pytest.mark.parametrize("main_file", ["table", "comparison", "paper"])
def test_latex_compiles_alone_and_inside_a_document(judgements_with_markup, tmp_path, main_file):
    datasets = build_dataset_results(judgements_with_markup)
    sources = {
        "table": publication.render_latex(datasets, RUN_NAME_WITH_MARKUP),
        "comparison": exports.render_latex(build_sections(judgements_with_markup)),
        "paper": r"\documentclass{article}\begin{document}\input{table}\input{comparison}"
        r"\typeout{after input}\end{document}",
    }
    for name, source in sources.items():
        (tmp_path / f"{name}.tex").write_text(source)
    log = compile_latex(tmp_path, main_file)
    assert ("after input" in log) == (main_file == "paper")
    labels = re.findall(r"newlabel{(tab:.*?)}", (tmp_path / f"{main_file}.aux").read_text())
    assert len(set(labels)) == (0 if main_file == "comparison" else 3)


def test_latex_of_twelve_methods_and_nine_step_counts_fits_the_page(tmp_path):
    estimate = {"estimate": 280, "estimate_low": 270, "estimate_high": 290}
    judgements = [
        judge_row(Row("cifar10", f"sampler {index}", steps, 2000, 300.0, **estimate))
        for index in range(12)
        for steps in range(1, 10)
    ]
    source = publication.render_latex(build_dataset_results(judgements), "run")
    assert source.count("280.00") == len(judgements)
    # A box of the text width plus 1 cm on each side reports an overfull table, unlike \makebox.
    source = source.replace(r"\makebox[\linewidth]{", r"\makebox[0pt]{\hbox to 402pt{\hfil")
    (tmp_path / "table.tex").write_text(source.replace(r"\end{tabular}", r"\end{tabular}}"))
    assert not re.search("Overfull|too large", compile_latex(tmp_path, "table"))


def compile_latex(directory, main_file):
    command = [require_program("pdflatex"), "-halt-on-error", "-interaction=nonstopmode", main_file]
    log = subprocess.check_output(command, cwd=directory, text=True)
    assert (directory / f"{main_file}.pdf").exists()
    return log
