"""`ddim-repro sample`: one cell's images as an `.npz` file or a directory of PNG files."""

from pathlib import Path

import numpy as np

from repro.core.errors import InputError, SamplingError
from repro.core.progress import create_progress_bar
from repro.core.types import Cell, Record, is_function_name
from repro.data.image_files import require_empty_directory, write_pngs
from repro.diffusion.schedule import compute_alpha_bar
from repro.models import sources
from repro.models.custom_code import CustomFunction
from repro.models.spec import find_run_model_spec, read_model_spec
from repro.sampling.samplers import count_evaluations, load_sampler
from repro.storage.files import make_absolute
from repro.storage.npz import require_replaceable, write_array


def export_samples(
    source: str,
    cell: Cell,
    spacing: str | list[int],
    image_count: int,
    output_path: Path,
    seed: int = 0,
    batch_size: int | None = None,
    precision: str = "auto",
    backend: str = "auto",
) -> Record:
    """Write the images to `output_path`, and return the record of the model."""
    as_npz = output_path.suffix.lower() == ".npz"
    # Validate the arguments before downloading the weights and importing torch.
    if as_npz:
        require_replaceable(output_path)
    else:
        require_empty_directory(output_path)
    is_function = sources.classify_source(source) == "function"
    nfe = 0 if is_function else count_evaluations(cell, spacing, _read_alpha_bar(source))

    from repro.models.loading import load_model
    from repro.sampling.generate import SampleGenerator

    custom_sampler = CustomFunction.find(name) if is_function_name(name := str(cell.eta)) else None
    try:
        sampler = load_sampler(name, custom_sampler) if cell.sampler else None
    except SamplingError as error:
        raise InputError(str(error)) from None
    model = load_model(source, precision, image_count * nfe, backend)
    nfe = count_evaluations(cell, spacing, model.alpha_bar)
    model.batch_size = batch_size or model.batch_size
    generator = SampleGenerator(model, cell, spacing, seed, sampler=sampler)
    batches = generator.generate_batches(range(image_count))
    with create_progress_bar(f"sample {cell}", image_count * nfe, "eval") as bar:
        model.on_evaluations = bar.update
        if as_npz:
            write_array(
                output_path,
                "images",
                image_count,
                batches,
                generator.build_record() | {"weights": model.record["weights"]},
            )
        else:
            write_pngs(output_path, image_count, batches)
    return model.record


def _read_alpha_bar(source: str) -> np.ndarray:
    if sources.classify_source(source) in ("directory", "hub"):
        return read_model_spec(sources.locate_model(source, weights=False), source).alpha_bar
    spec = find_run_model_spec(make_absolute(source))
    return spec.alpha_bar if spec else compute_alpha_bar()
