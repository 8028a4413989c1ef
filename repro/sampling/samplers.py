"""Resolves the sampler of a cell. Planning imports this module, so it imports torch lazily."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from repro.core.types import Cell, Record, parse_eta
from repro.diffusion.schedule import compute_trajectory, timesteps
from repro.models.custom_code import CustomFunction

if TYPE_CHECKING:
    from repro.diffusion.solvers import Sampler


def count_evaluations(cell: Cell, spacing: str | list[int], alpha_bar: np.ndarray) -> int:
    """Validate the cell, and return its NFE. For another sampler, this is the requested NFE."""
    if cell.sampler:
        return len(timesteps(cell.steps, "linear", len(alpha_bar)))
    tau = timesteps(cell.steps, spacing, len(alpha_bar))
    return len(compute_trajectory(tau, parse_eta(cell.eta), alpha_bar))


def load_sampler(
    name: str,
    function: CustomFunction | None,
    kwargs: Record | None = None,
    work_directory: Path | None = None,
) -> "Sampler":
    """Return `function`, or else the solver `name`, with `kwargs` bound."""
    from repro.diffusion.solvers import SOLVERS

    sampler = function.load(work_directory) if function else SOLVERS[name]
    return partial(sampler, **kwargs or {})
