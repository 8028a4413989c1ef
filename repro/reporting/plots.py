"""Plot the charts of one data set. Each function returns None if its chart has no data."""

import math
import textwrap
from collections.abc import Callable
from itertools import cycle
from pathlib import Path
from statistics import NormalDist

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator, StrMethodFormatter

from repro.core.errors import wrap_read_errors
from repro.reporting.datasets import DatasetResults
from repro.reporting.methods import Method
from repro.reporting.metric_tables import get_displayed_distance
from repro.scoring.estimate import COLUMNS as ESTIMATE_COLUMNS
from repro.verification import paper
from repro.verification.run_files import read_csv_frame
from repro.verification.verdict import Judgement, Row, Verdict, is_near_paper_sample_count

_DPI = 128
_Z_SCORE = NormalDist().inv_cdf(0.95)  # of a two-sided 90% confidence interval
_ESTIMATE_LABEL = f"estimate at {paper.SAMPLES:,} samples"
_MAX_PANELS_PER_ROW, _MAX_PANELS, _MAX_METHODS = 5, 15, 40
_MAX_LABEL_LENGTH = 36
_PAPER_STYLE: dict = {"color": "black", "marker": "|", "markersize": 13, "markeredgewidth": 1.5}


def plot_paper_comparison(dataset: DatasetResults) -> Figure | None:
    """Plot a panel per table column with a paper value, and a line per method in each panel."""
    judgements = {judgement.row: judgement for judgement in dataset.judgements}
    compared_rows = {
        row for row in dataset.rows if judgements[row].paper_fid and get_displayed_distance(row)
    }
    columns = [column for column in dataset.columns if compared_rows & {*column.rows.values()}]
    if not (columns := columns[:_MAX_PANELS]):
        return None
    methods = [m for m in dataset.methods if any(m in column.rows for column in columns)]
    methods = methods[:_MAX_METHODS]
    column_count = min(len(columns), _MAX_PANELS_PER_ROW)
    row_count = math.ceil(len(columns) / column_count)
    label_width = 0.08 * min(_MAX_LABEL_LENGTH, max(len(method.label) for method in methods))
    size = max(7, label_width + 2 * column_count), 0.4 + row_count * (0.8 + 0.28 * len(methods))
    figure = Figure(figsize=size, dpi=_DPI, layout="constrained")
    panels = figure.subplots(row_count, column_count, sharey=True, squeeze=False).ravel()
    for axes, column in zip(panels, columns, strict=False):
        for index, method in enumerate(methods):
            if row := column.rows.get(method):
                _plot_cell(axes, index, judgements[row])
        axes.set(title=column.heading, xlabel=dataset.metric.name, xscale="log")
        axes.set_yticks(range(len(methods)), map(_shorten_label, methods))
        axes.set_ylim(len(methods) - 0.5, -0.5)
        axes.margins(x=0.12)
        axes.grid(axis="y", color="0.92")
        axes.tick_params(axis="y", length=0)
        axes.spines[["top", "right", "left"]].set_visible(False)
        _format_log_axis(axes.xaxis)
    for axes in panels[len(columns) :]:
        axes.remove()
    rows = [row for row in dataset.rows if get_displayed_distance(row)]
    handles = {
        label: Line2D([], [], linestyle="", label=label, **style)
        for label, style in [*map(_get_point_style, rows), ("paper", _PAPER_STYLE)]
    }
    figure.legend(handles=[*handles.values()], loc="outside lower center", ncols=3, frameon=False)
    return figure


def plot_distances(dataset: DatasetResults) -> Figure | None:
    return _plot_nfe_curves(dataset, get_displayed_distance, dataset.metric.name, True)


def plot_sampling_times(dataset: DatasetResults) -> Figure | None:
    def get_seconds(row: Row) -> float:
        return 1000 * (row.sampling_seconds or 0) / row.n

    return _plot_nfe_curves(dataset, get_seconds, "seconds per 1,000 images", False)


def plot_training_distances(path: Path, metric_name: str) -> Figure | None:
    """Plot the distance and its estimate in the CSV file `path`, each with a 90% interval."""
    if not path.is_file() or (frame := read_csv_frame(path)).empty:
        return None
    column_names = ["step", "n", "fid", "standard_error", *ESTIMATE_COLUMNS]
    with wrap_read_errors(path):
        if missing_names := [name for name in column_names if name not in frame]:
            raise ValueError(f"missing columns: {', '.join(missing_names)}")
        frame = frame[column_names].replace("", "nan").astype(float).sort_values("step")
    margins = _Z_SCORE * frame["standard_error"]
    sample_counts = " or ".join(f"{n:,.0f}" for n in sorted(frame["n"].dropna().unique()))
    curves = {
        f"{sample_counts} samples": [frame["fid"], frame["fid"] - margins, frame["fid"] + margins],
        _ESTIMATE_LABEL: [frame[name] for name in ESTIMATE_COLUMNS],
    }
    figure = Figure(figsize=(6.5, 3.6), dpi=_DPI)
    axes = figure.subplots()
    for label, (values, low, high) in curves.items():
        if (np.isfinite(values) & (values > 0)).any():
            (line,) = axes.plot(frame["step"], values, ".-", label=label)
            axes.fill_between(frame["step"], low, high, color=line.get_color(), alpha=0.25)
    if not axes.lines:
        return None
    axes.set(xlabel="training step", ylabel=metric_name, yscale="log")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    _format_log_axis(axes.yaxis)
    axes.legend(title="shaded: 90% confidence interval", frameon=False)
    return figure


def _plot_cell(axes: Axes, index: int, judgement: Judgement) -> None:
    row, paper_fid = judgement.row, judgement.paper_fid
    if not (value := get_displayed_distance(row)):
        return
    _plot_interval(axes.hlines, index, row)
    axes.plot(value, index, **_get_point_style(row)[1])
    if not paper_fid:
        return
    axes.plot(paper_fid, index, **_PAPER_STYLE)
    # A FID of another sample count or reference has no meaningful deviation.
    if row.get_full_sample_range() and judgement.verdict != Verdict.NOT_COMPARABLE:
        axes.annotate(
            f"{value / paper_fid - 1:+.1%}",
            (1.03, index),
            xycoords=axes.get_yaxis_transform(),
            va="center",
            fontsize="small",
        )


def _get_point_style(row: Row) -> tuple[str, dict]:
    """Return the legend label and the marker style for the kind of value that `row` has."""
    if row.full_sample_estimate:
        style = {"color": "C0", "marker": "o", "markerfacecolor": "white"}
        return f"{_ESTIMATE_LABEL}, 90% interval", style
    if is_near_paper_sample_count(row.n):
        return "measured", {"color": "C0", "marker": "o"}
    return "measured with another sample count", {"color": "C1", "marker": "s"}


def _plot_interval(plot_line: Callable, position: float, row: Row, color: str = "C0") -> None:
    if estimate := row.full_sample_estimate:
        plot_line(position, estimate.low, estimate.high, color=color, linewidth=1.5)


def _plot_nfe_curves(
    dataset: DatasetResults,
    get_value: Callable[[Row], float | None],
    axis_label: str,
    mark_estimates: bool,
) -> Figure | None:
    """Plot a curve per method. A cell of unknown NFE is omitted."""
    figure = Figure(figsize=(5.5, 4), dpi=_DPI)
    axes = figure.subplots()
    handles, has_estimate = [], False
    markers = cycle("osD^vPX*<>h")  # 11 markers and 10 colors give distinct pairs
    for index, (method, marker) in enumerate(
        zip(dataset.methods[:_MAX_METHODS], markers, strict=False)
    ):
        rows = [row for row in method.rows if row.nfe and 0 < (get_value(row) or 0) < math.inf]
        points = sorted((row.nfe or 0, get_value(row) or 0) for row in rows)
        if not points:
            continue
        style: dict = {"color": f"C{index}", "marker": marker, "markersize": 5}
        # The leading space stops Matplotlib from hiding a label that starts with "_".
        label = f" {_shorten_label(method)}"
        handles += axes.plot(
            *np.transpose(points), linestyle="-" if index < 10 else "--", label=label, **style
        )
        for row in rows:
            if mark_estimates and (estimate := row.full_sample_estimate):
                has_estimate = True
                _plot_interval(axes.vlines, row.nfe or 0, row, style["color"])
                axes.plot(row.nfe or 0, estimate.value, markerfacecolor="white", **style)
    if not handles:
        return None
    axes.set(xscale="log", yscale="log", ylabel=axis_label)
    axes.set_xlabel("NFE (network evaluations per image)")
    _format_log_axis(axes.xaxis)
    _format_log_axis(axes.yaxis)
    title = f"hollow: {_ESTIMATE_LABEL}" if has_estimate else None
    axes.legend(
        handles=handles,
        title=title,
        loc="upper left",
        bbox_to_anchor=(1.01, 1),
        frameon=False,
        alignment="left",
    )
    return figure


def _format_log_axis(axis: Axis) -> None:
    """Label a logarithmic axis with plain numbers, at a density that suits its range and length."""
    low, high = axis.get_view_interval()
    decade_count = math.log10(high / low)
    tick_count = max(2, min(axis.get_tick_space(), 10))
    if decade_count < 0.9:
        axis.set_major_locator(MaxNLocator(min(tick_count, 5), steps=[1, 2, 5, 10]))
    else:
        multiples = next(
            (subs for subs in [(1, 2, 5), (1, 3)] if len(subs) * decade_count <= tick_count + 1),
            (1,),
        )
        axis.set_major_locator(LogLocator(subs=multiples, numticks=100))
    axis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axis.set_minor_locator(NullLocator())


def _shorten_label(method: Method) -> str:
    return textwrap.fill(method.label, _MAX_LABEL_LENGTH, max_lines=2, placeholder="…")
