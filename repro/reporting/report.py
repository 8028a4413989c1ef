"""Write a run's report, charts and exports from its output directory, without reading work/."""

import base64
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import pandas as pd
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from repro.core.errors import InputError, wrap_read_errors
from repro.core.types import Record, format_count
from repro.reporting import exports, publication
from repro.reporting.captions import CHART_CAPTIONS, IMAGE_FIGURE_CAPTIONS, get_figure_path
from repro.reporting.charts import write_charts
from repro.reporting.datasets import DatasetResults, build_dataset_results
from repro.reporting.layout import Section
from repro.reporting.summary import summarize_verdicts
from repro.storage.files import read_record, write_text
from repro.verification.reader import read_table
from repro.verification.run_files import judge_table2, read_csv_frame
from repro.verification.verdict import Judgement, Verdict, judge_row

_PROVENANCE_COLUMNS = (
    "model_source sample_source "
    "weights initial_weights training_images training_steps training_batch_size weights_sha256 "
    "tensors_sha256 reference reference_n reference_sha256 inception inception_sha256 "
    "sampler_code spacing seed precision backend inception_backend device versions"
)


def write_report(output_directory: Path) -> Path:
    if not (output_directory / "run.json").is_file():
        raise InputError(f"{output_directory} is not a run directory: it has no run.json")
    with wrap_read_errors(output_directory / "run.json"):
        run = read_record(output_directory / "run.json")
        settings = dict(_flatten_settings(run["settings"]))
        configured_models = {
            name: dataset.get("model")
            for name, dataset in run["settings"].get("datasets", {}).items()
        }
    if "release" not in run:
        raise InputError(
            f"{output_directory} was written by a release without reports; rerun its `run` command"
        )
    judgements = [judge_row(row) for row in read_table(output_directory / "table.csv")]
    datasets = build_dataset_results(judgements, configured_models)
    sections = [section for dataset in datasets for section in dataset.sections]
    csv_frame = read_csv_frame(output_directory / "table.csv")
    for dataset in datasets:
        if dataset.name not in run["datasets"]:
            raise InputError(
                f"{output_directory / 'table.csv'} has the data set {dataset.name}, "
                "which is not in run.json"
            )
    table2 = judge_table2(output_directory)
    for dataset in datasets:
        write_charts(output_directory, dataset)
    run_name = output_directory.resolve().name
    for file_name, text in {
        "table.md": publication.render_markdown(datasets),
        "table.tex": publication.render_latex(datasets, run_name),
        "paper-comparison.md": exports.render_markdown(sections),
        "paper-comparison.tex": exports.render_latex(sections),
    }.items():
        write_text(output_directory / file_name, text)
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = templates.get_template("report.html").render(
        name=run_name,
        verdict=_judge_run(judgements, sections, table2),
        summary=summarize_verdicts(judgements),
        datasets=datasets,
        table2=table2,
        table2_counts=Counter(row["verdict"] for row in table2),
        figures={dataset.name: _encode_figures(output_directory, dataset) for dataset in datasets},
        provenance={
            dataset.name: _collect_provenance(csv_frame, dataset.name) for dataset in datasets
        },
        settings=settings,
    )
    write_text(output_directory / "report.html", page)
    return output_directory / "report.html"


def _judge_run(
    judgements: Sequence[Judgement], sections: list[Section], table2: list[Record]
) -> tuple[Verdict, str]:
    """Return the run's verdict and headline. A cell the paper lacks counts only if it fails."""
    verdicts = {cell.verdict for cell in judgements} | {row["verdict"] for row in table2}
    if Verdict.FAIL in verdicts:
        return Verdict.FAIL, f"Fail: {_describe_failures(judgements, table2)}."
    if Verdict.UNDECIDED in verdicts:
        return Verdict.UNDECIDED, "Undecided: no cell fails, but at least one is undecided."
    if Verdict.NOT_COMPARABLE not in verdicts or verdicts & {Verdict.PASS, Verdict.DISPUTED}:
        headline = "Pass: every comparable cell agrees with the paper"
        if Verdict.DISPUTED in verdicts:
            headline += ", or with an independent rerun for the disputed cell"
        return Verdict.PASS, f"{headline}."
    outcomes = Counter(claim.outcome for section in sections for claim in section.claims)
    headline = "Not comparable with the paper's numbers."
    if outcomes:
        headline += f" Of its claims, {outcomes['holds']} of {outcomes.total()} hold"
        if outcomes["inconclusive"]:
            headline += f", with {outcomes['inconclusive']} inconclusive"
        headline += "."
    return Verdict.NOT_COMPARABLE, headline


def _describe_failures(judgements: Sequence[Judgement], table2: list[Record]) -> str:
    crash_count = sum(bool(cell.row.failure) for cell in judgements)
    verdicts = [cell.verdict for cell in judgements] + [row["verdict"] for row in table2]
    counts = {
        "deviated from the paper's value": verdicts.count(Verdict.FAIL) - crash_count,
        "crashed before a value was measured": crash_count,
    }
    return ", and ".join(
        f"{format_count(count, 'cell')} {outcome}" for outcome, count in counts.items() if count
    )


def _encode_figures(output_directory: Path, dataset: DatasetResults) -> dict[str, tuple[str, str]]:
    """Return the caption and the base64-encoded PNG of each figure file that exists, by name."""
    metric = dataset.metric.capitalized_name
    return {
        figure_name: (caption.format(metric=metric), base64.b64encode(path.read_bytes()).decode())
        for figure_name, caption in (CHART_CAPTIONS | IMAGE_FIGURE_CAPTIONS).items()
        if (path := get_figure_path(output_directory, dataset.name, figure_name)).exists()
    }


def _collect_provenance(csv_frame: pd.DataFrame, dataset_name: str) -> dict[str, str]:
    """Return the distinct values of each non-empty provenance column for one data set."""
    frame = csv_frame.reindex(columns=["dataset", *_PROVENANCE_COLUMNS.split()], fill_value="")
    frame = frame[frame["dataset"] == dataset_name].drop(columns="dataset")
    return {
        column.replace("_", " "): "; ".join(values)
        for column in frame.columns
        if (values := sorted(filter(None, frame[column].unique())))
    }


def _flatten_settings(settings: Record, prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _flatten_settings(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + key, value
