"""Wide tables in CSV, Markdown and LaTeX, including the exports of a run."""

import pytest
from support import ROOT

from repro.core.errors import InputError
from repro.reporting import exports
from repro.reporting.layout import build_sections
from repro.verification.reader import TableOptions, load_table, read_table
from repro.verification.verdict import Row, judge_row

OPTIONS = ("--dataset", "cifar10", "--n", "50000")
WIDE_MARKDOWN = (
    "| η | S = 10 | S = 20 |\n|---|---|---|\n"
    "| 0.0 (DDIM) | **13.5** | 6.9 |\n| 1.0 (DDPM) | 41.5 | 18.1 |\n"
)
WIDE_VALUES = {(0.0, 10): 13.5, (0.0, 20): 6.9, (1.0, 10): 41.5, (1.0, 20): 18.1}
TWO_DATASETS_LATEX = r"""
\begin{table}\caption{CIFAR10 and CelebA, measured in FID of 50k samples.}
\begin{tabular}{@{}cc|cc|cc@{}} \toprule
 & & \multicolumn{2}{c|}{CIFAR10 ($32 \times 32$)} & \multicolumn{2}{c}{CelebA ($64 \times 64$)} \\
\multicolumn{2}{c|}{$S$} & 10 & 20 & 10 & 20 \\ \midrule
\multirow{2}{*}{$\eta$} & $0.0$ & \textbf{13.36} & {\bf 6.84} & $\mathbf{17.33}$ & 13.73 \\
% & 0.5 & 1 & 1 & 1 & 1 \\
 & $1.0$ & 41.07 & 18.36 & 33.12 & 26.03 \\[2pt] \cmidrule(lr){1-6}
\multicolumn{2}{c|}{$\hat{\sigma}$} & 367.43 & 133.37 & 299.71 & 183.83 \\ \bottomrule
\end{tabular}\end{table}
"""
TWO_DATASETS_ROWS = (
    "0,13.36,6.84,17.33,13.73\n1,41.07,18.36,33.12,26.03\nσ̂,367.43,133.37,299.71,183.83"
)


@pytest.fixture
def write_table(tmp_path):
    def write_text(text):
        (tmp_path / "table").write_text(text, encoding="utf-8")
        return tmp_path / "table"

    return write_text


def test_wide_table_needs_the_dataset_and_the_sample_count(cli, write_table):
    outcome = cli("check", write_table(WIDE_MARKDOWN), *OPTIONS)
    assert outcome.status == 0 and "4 pass" in outcome.out
    assert cli("check", write_table(WIDE_MARKDOWN)).is_input_error("pass --dataset NAME and --n N")


@pytest.mark.parametrize(
    "text",
    [
        WIDE_MARKDOWN,
        "# Results\n\nMethod | 10 steps | 20 steps\n:-- | --: | --:\n"
        "DDIM ($\\eta = 0$) | 13.5 | 6.9\nDDPM | 41.5 | 18.1\n\nLower is better.",
        "eta,10,20,notes\n0,13.5,6.9,\n1,41.5,18.1,slow",
        "Results, S=10\n\nη \\ S;10;20\n0,0;13,5;6,9\n1,0;41,5;18,1",
        "\tNFE=10\tNFE=20\tNFE=50\nDDIM\t13.5\t6.9\t-\nDDPM\t41.5\t18.1\t",
        "S;1e1;20,0;1.000\n0;13,5;6,9;\n1;41,5;18,1;",
        f"## Table 1: FID of 50,000 samples\n\n{WIDE_MARKDOWN}",
        "Method S = 10 S = 20\nDDIM (η = 0) 13.5 ± 0.1 6.9\nDDPM (η = 1) 41.5 18.1 ±0.2",
        "Our FID results\neta 10 20\n0 13.5 6.9\n1 41.5 18.1",
        "Table 1, all results, second attempt\neta,10,20\n0,13.5,6.9\n1,41.5,18.1",
        "eta  10  20\n0  13.5  6.9\n1  41.5  18.1",
        "steps,η = 0,η = 1\n10,13.5,41.5\n20,6.9,18.1",
        "S,0.0,1.0\n10,13.5,41.5\n20,6.9,18.1",
        "NFE,DDIM,DDPM\n10,13.5,41.5\n20,6.9,18.1",
        "eta,steps,CIFAR-10\n0,10,13.5\n0,20,6.9\n1,10,41.5\n1,20,18.1",
        "Model,10,20\nDDIM,13.5,6.9\nDDPM,41.5,18.1",
        "$\\eta$ & 10 & 20 \\\\ \\hline\n0 & 13.5 & 6.9 \\\\\n1 & 41.5 & $18.1 \\pm 0.1$ \\\\",
    ],
)
def test_wide_layouts_give_the_same_cells(write_table, text):
    rows = load_table(write_table(text), TableOptions("cifar10", 50_000)).rows
    assert {row.cell: row.fid for row in rows} == WIDE_VALUES
    assert {judge_row(row).verdict for row in rows} == {"pass"}


@pytest.mark.parametrize(
    ("line_above", "options", "expected"),
    [
        ("Table 2: results,10k samples,today", ("cifar10", None), [("cifar10", 10_000)] * 2),
        ("Results,10k samples", ("cifar10", None), [("cifar10", 10_000)] * 2),
        ("x,10k samples,5k samples", ("cifar10", None), [("cifar10", 10_000), ("cifar10", 5000)]),
        ("x,CIFAR10,CelebA", (None, 500), [("cifar10", 500), ("celeba", 500)]),
    ],
)
def test_line_above_the_header_sets_dataset_and_count(write_table, line_above, options, expected):
    table = load_table(write_table(f"{line_above}\neta,10,20\n0,13.5,6.9"), TableOptions(*options))
    assert [(row.dataset, row.n) for row in table.rows] == expected


@pytest.mark.parametrize("delimiter", [",", ";", "\t", " "])
def test_line_that_may_be_a_title_or_model_names_is_rejected(write_table, delimiter):
    def load(line_above):
        text = f"{line_above}\neta,10,20\n0,13.5,6.9".replace(",", delimiter)
        return load_table(write_table(text), TableOptions("cifar10", 50_000)).rows

    with pytest.raises(InputError, match="may be a title or may name the model"):
        load("x,raw,mine")
    assert {judge_row(row).verdict for row in load("model,raw,mine")} == {"undecided"}


@pytest.mark.parametrize(
    "text",
    [
        TWO_DATASETS_LATEX,
        f",CIFAR-10,,CelebA,\nS,10,20,10,20\n{TWO_DATASETS_ROWS}",
        f"η,CIFAR10 S=10,20,CelebA S=10,20\n{TWO_DATASETS_ROWS}",
        "CIFAR-10\neta,10,20\n0,13.36,6.84\n1,41.07,18.36\nhat,367.43,133.37\n"
        "CelebA,,\neta,10,20\n0,17.33,13.73\n1,33.12,26.03\nhat,299.71,183.83",
    ],
)
def test_layout_of_the_paper_with_both_datasets(cli, write_table, text):
    outcome = cli("check", write_table(text), "--n", "50000")
    assert outcome.status == 0 and "12 pass" in outcome.out


@pytest.mark.parametrize(
    ("first_label", "second_label", "sigma_hat"),
    [("η\n0.0", "1.0", "σˆ"), ("η 0.0", "1.0", "ˆσ"), ("0.0", "η 1.0", "ˆ σ")],
)
def test_text_copied_from_a_pdf_equals_the_latex(write_table, first_label, second_label, sigma_hat):
    text = (
        "Table 1: CIFAR10 and CelebA measured in FID. η = 1.0 and σˆ are cases of DDPM (although\n"
        "only T = 1000 steps were considered), and η = 0.0 indicates DDIM.\n"
        "CIFAR10 (32 × 32) CelebA (64 × 64)\nS 10 20 10 20\n"
        f"{first_label} 13.36 6.84 17.33 13.73\n{second_label} 41.07 18.36 33.12 26.03\n"
        f"{sigma_hat} 367.43 133.37 299.71 183.83\n"
    )
    expected_rows = read_table(write_table(TWO_DATASETS_LATEX))
    for line_ending in ("\n", " \n"):
        path = write_table(text.replace("\n", line_ending))
        assert load_table(path, TableOptions(n=50_000)).rows == expected_rows


@pytest.mark.parametrize(
    "text",
    [
        "dataset,eta,timesteps,n,fid\ncifar10,0,100 (10x faster),50000,4.20 ± 0.03",
        "dataset,sampler,NFE,n,fid\ncifar10,DDIM,100,50000,4.2",
        "dataset,eta,num_inference_steps,FID-50k\ncifar10,0,100,4.2",
    ],
)
def test_long_table_with_other_column_names_passes(cli, write_table, text):
    assert cli("check", write_table(text)).status == 0


@pytest.mark.parametrize(
    "text",
    [
        "dataset eta steps n std fid kid\ncifar10 0 10 50000 (0.2) 13.4 0.01",
        "dataset model eta steps n fid\ncifar10 (base) 0 10 50000 13.4",
        "dataset eta steps fid ± n\ncifar10 0 10 13.4 0.2 50000",
        "dataset sampler steps n fid\ncifar10 DDIM (η = 0) 10 50000 13.4 ± 0.2",
    ],
)
def test_space_separated_long_table_keeps_its_columns(write_table, text):
    (row,) = read_table(write_table(text))
    assert (row.eta, row.steps, row.n, row.fid) == (0, 10, 50_000, 13.4)


@pytest.mark.parametrize(
    "text",
    [
        "eta,10\n0 (Analytic-DDIM),13.5",
        "eta,S = 10 (uniform)\n0,13.5",
        "eta,10\n0,≈13.5",
        "eta 10\n0 13.5 (uniform spacing)",
        "CIFAR10 (W4A8) CIFAR10 (W8A8)\nS 10 10\n0 13.5 13.5",
        "eta,skip_type,10\n0,uniform,13.5",
        "## Inception score\n\n| η | 10 |\n|---|---|\n| 0 | 13.5 |",
        ",W4A8\neta,10\n0,13.5",
        "eta,CIFAR-10 uniform S=10\n0,13.5",
        "eta,10\nCIFAR-10 (quantized),\n0,13.5",
        "eta,10\nQuantized,\n0,13.5",
    ],
)
def test_unrecognized_text_in_a_wide_table_never_passes(cli, write_table, text):
    assert cli("check", write_table(text), *OPTIONS).status in (2, 3)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"FID of 10,000 samples\n\n{WIDE_MARKDOWN}", "n is 10000, but --n is 50000"),
        (f"## CelebA\n\n{WIDE_MARKDOWN}", "dataset is celeba, but --dataset is cifar10"),
        ("sampler,steps,fid\nDDPM,1000,3.2", "DDPM may mean η = 1 or σ̂"),
        ("sampler,eta,steps,fid\nDDPM,0,10,13.4", "DDPM, but eta is 0.0"),
        ("eta,10,about 20\n0,13.5,9.9", "column 'about 20' may contain FID values"),
        ("eta,10,20\n0,13.4,6.8\neta,50,100\n1,8,5.8", "line 3 is a second header"),
        ("method,10,20\nDDIM,13.4,6.8\nS,50,100\nUniPC,4,4", "line 3 is a second header"),
        ("eta,10,20\n0,13,5,6,9", "more values than the header"),
        ("CIFAR10 CelebA\nS 10 20 10 20\n0 13.4 17.3 13.7 ", "line 3 has 4 cells"),
        ("eta 10 20 50\n0 13.4 (crashed) 4.7", "write - for each empty cell"),
        ("CIFAR10 CelebA\nS 10 20 10\n0 13.4 6.8 17.3", "line 3 has two values for cifar10"),
    ],
)
def test_ambiguous_table_is_rejected(cli, write_table, text, cause):
    assert cli("check", write_table(text), *OPTIONS).is_input_error(cause)


def test_table_without_a_header_is_reported(cli, write_table):
    text = f"{WIDE_MARKDOWN}\n| GPU | hours |\n|---|---|\n| A100 | 3 |"
    assert "Ignored the table at line 6" in cli("check", write_table(text), *OPTIONS).out


@pytest.mark.parametrize("line_name", ["NFE", "evaluations"])
def test_nfe_line_of_an_export_is_read_under_both_names(write_table, line_name):
    row = Row("cifar10", "UniPC", 10, 50_000, 9.0, metric="FID", evaluations=11)
    text = exports.render_markdown(build_sections([judge_row(row)]))
    assert "| NFE | 11 |" in text
    assert read_table(write_table(text.replace("NFE", line_name))) == [row]


def collect_verdicts(rows):
    return {(row.dataset, row.cell): (row.n, judge_row(row).verdict) for row in rows}


@pytest.mark.parametrize("suffix", ["md", "tex"])
def test_stored_exports_have_the_verdicts_of_their_csv(suffix):
    paths = [*ROOT.glob(f"results/*/paper-comparison.{suffix}")]
    paths += ROOT.glob(f"tests/formats/*/run/table.{suffix}")
    assert paths
    for path in paths:
        assert collect_verdicts(read_table(path)) == collect_verdicts(read_table(path.parent)), path


@pytest.mark.parametrize("export", [exports.render_markdown, exports.render_latex])
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"weights": "authors' EMA", "spacing": "quadratic", "reference": "training set"},
        {"weights": "retrained", "fid": 14.5},
        {
            "weights": "fine-tuned",
            "initial_weights": "google/ddpm-cifar10-32",
            "training_images": "training set",
            "fid": 14.5,
        },
        {"weights": "other"},
        {"reference": "other"},
        {"inception_sha256": "0" * 64},
        {"n": 2048},
        {"n": 2048, "fid": 25.0, "estimate": 13.4, "estimate_low": 13.0, "estimate_high": 13.8},
        {"n": 2048, "fid": 35.0, "estimate": 23.4, "estimate_low": 23.0, "estimate_high": 23.8},
        {"fid": None, "failure": "out of memory"},
        {"metric": "pixel Fréchet distance"},
        {"eta": "my_module:sample"},
    ],
)
def test_export_has_the_verdicts_of_its_rows(write_table, export, fields):
    cell = {"dataset": "cifar10", "eta": 0.0, "steps": 10, "n": 50_000, "fid": 13.4}
    shared_fields = {key: fields[key] for key in fields.keys() & {"metric", "weights", "reference"}}
    rows = [
        Row(**cell | fields),
        Row(**cell | shared_fields | {"eta": "hat", "steps": 20, "fid": 133.0}),
        Row("celeba", 0.0, 10, 50_000, 17.3),
    ]
    text = export(build_sections([judge_row(row) for row in rows]))
    assert collect_verdicts(read_table(write_table(text))) == collect_verdicts(rows)


@pytest.mark.parametrize("export", [exports.render_markdown, exports.render_latex])
@pytest.mark.parametrize(("fid", "tolerance"), [(18.77, 0.5), (13.6, 0.01)])
def test_export_passes_neither_a_loosely_passed_nor_a_failed_cell(
    cli, write_table, export, fid, tolerance
):
    row = Row("cifar10", 0.0, 10, 50_000, fid, tolerance=tolerance)
    assert cli("check", write_table(export(build_sections([judge_row(row)])))).status in (1, 3)
