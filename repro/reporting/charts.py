"""Write PNG figures: labelled image grids, and the charts of a data set."""

from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from repro.reporting import plots
from repro.reporting.captions import get_figure_path, get_training_fid_path
from repro.reporting.datasets import DatasetResults
from repro.storage.files import write_atomically

# Labels are users' text, in which `$` must not start a formula.
_PLAIN_TEXT: dict = {"text.parse_math": False}
_IMAGE_INCHES = 0.5


@matplotlib.rc_context(_PLAIN_TEXT)
def write_strips(
    path: Path,
    strips: dict[tuple[str, str], np.ndarray],
    row_labels: list[str],
    column_labels: list[str],
) -> None:
    """Write a grid of image strips. `strips` maps (row label, column label) to N×H×W×C images."""
    image_count, height, width, _ = next(iter(strips.values())).shape
    padding = max(1, height // 8)
    row_stride, column_stride = height + padding, image_count * width + 2 * padding
    canvas_height = len(row_labels) * row_stride - padding
    canvas_width = len(column_labels) * column_stride - 2 * padding
    canvas = np.full((canvas_height, canvas_width, 3), 255, np.uint8)
    for (row, column), images in strips.items():
        top, left = row_labels.index(row) * row_stride, column_labels.index(column) * column_stride
        canvas[top : top + height, left : left + image_count * width] = np.hstack(list(images))
    figure = Figure(figsize=np.array(canvas.shape[1::-1]) * _IMAGE_INCHES / height, dpi=128)
    axes = figure.add_axes((0, 0, 1, 1), frame_on=False)
    axes.imshow(canvas, interpolation="nearest")
    axes.set_yticks(np.arange(len(row_labels)) * row_stride + (height - 1) / 2, row_labels)
    axes.set_xticks(
        np.arange(len(column_labels)) * column_stride + (image_count * width - 1) / 2, column_labels
    )
    axes.tick_params(length=0, labeltop=any(column_labels), labelbottom=False)
    _save_figure(figure, path)


@matplotlib.rc_context(_PLAIN_TEXT)
def write_charts(output_directory: Path, dataset: DatasetResults) -> None:
    """Write each chart that has data, and delete the others."""
    training_fid_path = get_training_fid_path(output_directory, dataset.name)
    figures = {
        "paper": plots.plot_paper_comparison(dataset),
        "distance": plots.plot_distances(dataset),
        "time": plots.plot_sampling_times(dataset),
        "training-fid": plots.plot_training_distances(training_fid_path, dataset.metric.name),
    }
    for figure_name, figure in figures.items():
        path = get_figure_path(output_directory, dataset.name, figure_name)
        path.unlink(missing_ok=True)
        if figure:
            _save_figure(figure, path)


def _save_figure(figure: Figure, path: Path) -> None:
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, bbox_inches="tight", metadata={"Software": None})
