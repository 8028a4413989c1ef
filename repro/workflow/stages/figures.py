"""Draws the paper's image figures from the samples and weights that are still stored."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from repro.core.errors import SamplingError
from repro.core.types import Cell, format_row_label, get_row_sort_key
from repro.data.npz import open_npz
from repro.diffusion.schedule import timesteps
from repro.models.spec import has_saved_weights
from repro.reporting.captions import IMAGE_FIGURE_CAPTIONS, get_figure_path
from repro.reporting.charts import write_strips
from repro.revisions import get_revision, list_later_revisions
from repro.storage.files import compute_fingerprint, copy_file
from repro.storage.shards import ShardStore
from repro.verification.reconstruction import TEST_SET
from repro.workflow.planning import paths, stores
from repro.workflow.planning.labels import apply_label, get_row_labels
from repro.workflow.planning.plan import Plan
from repro.workflow.stages.cells import CellPipeline
from repro.workflow.stages.table2 import match_channels, open_table2_images

if TYPE_CHECKING:
    from torch import Tensor

_IMAGES_PER_ROW, _INTERPOLATION_COUNT = 10, 3
_MAX_ROWS = 12  # or columns; a larger grid shows every second, third, …
_MAX_STEPS = 50  # of the figures that evaluate the network, so that a CPU can draw them


def remove_figures(plan: Plan, dataset_name: str) -> None:
    for kind in IMAGE_FIGURE_CAPTIONS:
        get_figure_path(plan.out, dataset_name, kind).unlink(missing_ok=True)


def write_figures(plan: Plan, dataset_name: str) -> None:
    remove_figures(plan, dataset_name)
    if not (plan.config.grid.has_sampled_cells and stores.has_model(plan, dataset_name)):
        return
    if (loss := paths.get_model_path(plan, dataset_name).with_name("loss.png")).exists():
        copy_file(loss, get_figure_path(plan.out, dataset_name, "loss"))
    if first_samples := _read_first_samples(plan, dataset_name):
        _write_sample_figures(plan, dataset_name, first_samples)
    is_custom = plan.inputs[dataset_name].custom_model
    if is_custom or has_saved_weights(paths.get_model_path(plan, dataset_name).parent):
        try:
            originals = _select_originals(plan, dataset_name, first_samples)
            _write_model_figures(plan, dataset_name, originals)
        except SamplingError as error:
            print(f"Figures of {dataset_name} are omitted: {error}", flush=True)


def _get_figure_store(plan: Plan, dataset_name: str, key: object) -> ShardStore:
    directory_key = compute_fingerprint(
        stores.read_model_id(plan, dataset_name),
        get_revision("sampler"),
        key,
        *list_later_revisions("encoder"),
    )
    store = ShardStore(plan.work / "figures" / f"{dataset_name}-{directory_key}", "images")
    store.discard_corrupt(_INTERPOLATION_COUNT * _IMAGES_PER_ROW)
    return store


def _read_first_samples(plan: Plan, dataset_name: str) -> dict[Cell, np.ndarray]:
    """Return each cell's first samples, from a copy that remains if its shards are deleted."""
    count, first_samples = min(_IMAGES_PER_ROW, plan.config.sampling.n), {}
    for cell in plan.config.grid.list_cells():
        store = stores.get_sample_store(plan, dataset_name, cell)
        copy_store = _get_figure_store(plan, dataset_name, store.directory.parts[-2:])
        if copy_store.find_missing(count):
            store.discard_corrupt(count)
        if store.count_stored(count) == count:
            copy_store.extend(count, partial(_read_single_batch, store.create_reader(count)), dict)
        if copy_store.count_stored(count) == count:
            first_samples[cell] = copy_store.create_reader(count)(range(count))
    return first_samples


def _read_single_batch(read: Callable[[range], np.ndarray], rows: range) -> list[np.ndarray]:
    return [read(rows)]


def _subsample_evenly(items: list[Any]) -> list[Any]:
    """Return at most `_MAX_ROWS` evenly spaced items, including the first and the last."""
    indices = np.linspace(0, len(items) - 1, min(len(items), _MAX_ROWS))
    return [items[round(index)] for index in indices]


def _write_sample_figures(
    plan: Plan, dataset_name: str, first_samples: dict[Cell, np.ndarray]
) -> None:
    row_labels = get_row_labels(plan.config.grid)
    first_samples = {apply_label(row_labels, c): images for c, images in first_samples.items()}
    rows = _subsample_evenly(sorted({cell.eta for cell in first_samples}, key=get_row_sort_key))
    columns = _subsample_evenly(sorted({cell.steps for cell in first_samples}))
    first_samples = {
        c: images for c, images in first_samples.items() if c.eta in rows and c.steps in columns
    }
    images_per_cell = max(2, 20 // len(columns))
    strips = {
        (format_row_label(c.eta), f"S = {c.steps}"): images[:images_per_cell]
        for c, images in first_samples.items()
    }
    labels = [*map(format_row_label, rows)], [f"S = {steps}" for steps in columns]
    write_strips(get_figure_path(plan.out, dataset_name, "samples"), strips, *labels)
    if ddim := {f"S = {c.steps}": images for c, images in first_samples.items() if c.eta == 0}:
        _write_rows(get_figure_path(plan.out, dataset_name, "consistency"), ddim)


def _write_model_figures(
    plan: Plan, dataset_name: str, images_by_label: dict[str, np.ndarray]
) -> None:
    config = plan.config
    step_counts = sorted({min(cell.steps, _MAX_STEPS) for cell in config.grid.list_cells()})
    nfe = _INTERPOLATION_COUNT * step_counts[-1] + 2 * sum(step_counts)
    pipeline = CellPipeline(plan, dataset_name, exact_evaluations=_IMAGES_PER_ROW * nfe)

    def memoize_images(
        key: object, count: int, generate: Callable[[range], Iterator[np.ndarray]]
    ) -> np.ndarray:
        store = _get_figure_store(plan, dataset_name, key)
        store.extend(count, generate, dict)
        return store.create_reader(count)(range(count))

    tau = config.datasets[dataset_name].spacing
    if isinstance(tau, str):
        tau = timesteps(step_counts[-1], tau, plan.inputs[dataset_name].T)

    def interpolate_latents(rows: range) -> Iterator[np.ndarray]:
        from repro.sampling.reconstruct import sample_interpolation

        for latent_index in range(2 * rows.start // _IMAGES_PER_ROW, 2 * _INTERPOLATION_COUNT, 2):
            yield _convert_to_array(
                sample_interpolation(
                    pipeline.model, tau, config.seed, latent_index, _IMAGES_PER_ROW
                )
            )

    images = np.split(
        memoize_images(
            ("arcs", tau, config.seed), _INTERPOLATION_COUNT * _IMAGES_PER_ROW, interpolate_latents
        ),
        _INTERPOLATION_COUNT,
    )
    labels = (f"{2 * index} to {2 * index + 1}" for index in range(_INTERPOLATION_COUNT))
    _write_rows(
        get_figure_path(plan.out, dataset_name, "interpolation"),
        dict(zip(labels, images, strict=True)),
    )

    if images_by_label:
        (originals,) = images_by_label.values()
        for steps in step_counts:

            def reconstruct_originals(_: range, steps: int = steps) -> Iterator[np.ndarray]:
                from repro.sampling.reconstruct import reconstruct_images

                x_0 = match_channels(originals, pipeline.model.image_shape)
                yield _convert_to_array(reconstruct_images(pipeline.model, x_0, steps)[1])

            images_by_label[f"S = {steps}"] = memoize_images(
                (originals.tolist(), steps), len(originals), reconstruct_originals
            )
        _write_rows(get_figure_path(plan.out, dataset_name, "reconstruction"), images_by_label)


def _select_originals(
    plan: Plan, dataset_name: str, first_samples: dict[Cell, np.ndarray]
) -> dict[str, np.ndarray]:
    """Return the images to reconstruct, by their label.

    Reports are shared, so the only real images are CIFAR-10's test set and the built-in digits.
    """
    config, dataset, images = plan.config, plan.config.datasets[dataset_name], None
    if dataset_name == "digits" and not dataset.images and config.needs_images(dataset_name):
        path = paths.get_images_path(plan, dataset_name)
        images = open_npz(path) if path.exists() else None
    elif config.table2.n and dataset_name == config.table2_dataset and plan.table2_source:
        table2_images, kind = open_table2_images(plan)
        images = table2_images if kind == TEST_SET else None
    if images:
        return {"original": images.read(range(min(_IMAGES_PER_ROW, images.count)))}
    best_cell = min(
        first_samples, key=lambda cell: (-cell.steps, get_row_sort_key(cell.eta)), default=None
    )
    return {"sample": first_samples[best_cell]} if best_cell else {}


def _convert_to_array(x: "Tensor") -> np.ndarray:
    from repro.diffusion.pixels import convert_to_pixels

    return convert_to_pixels(x).nan_to_num().byte().cpu().numpy()


def _write_rows(path: Path, rows: dict[str, np.ndarray]) -> None:
    write_strips(path, {(label, ""): images for label, images in rows.items()}, [*rows], [""])
