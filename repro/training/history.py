"""The files in a training directory: checkpoints, a loss log and a loss curve."""

import io
import math
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

import pandas as pd
import torch
from matplotlib.figure import Figure

from repro.core.types import Record
from repro.storage.archives import is_corrupt
from repro.storage.files import add_format_version, remove_format_version, write_atomically
from repro.storage.tensors import load_tensors

_MAX_LOG_ROWS = 1000


def parse_checkpoint_step(checkpoint: Path) -> int:
    return int(checkpoint.stem.rpartition("-")[2])


def _list_checkpoints(directory: Path, max_step: int) -> list[Path]:
    """Return the checkpoints up to `max_step`, latest first."""
    paths = [*directory.glob("final-*.pt"), *directory.glob("step-*.pt")]
    return sorted(
        (path for path in paths if parse_checkpoint_step(path) <= max_step),
        key=parse_checkpoint_step,
        reverse=True,
    )


def find_latest_checkpoint(directory: Path, max_step: int) -> Path | None:
    return next(iter(_list_checkpoints(directory, max_step)), None)


def rename_corrupt_checkpoints(directory: Path, max_step: int) -> None:
    """Make training resume from the latest valid checkpoint. torch.load ignores CRC errors."""
    for path in takewhile(is_corrupt, _list_checkpoints(directory, max_step)):
        print(f"{path} is corrupt; resuming from the previous checkpoint, if any", flush=True)
        path.replace(path.with_suffix(".damaged"))


def read_checkpoint(path: Path) -> Record:
    return remove_format_version(load_tensors(path), path)


def write_checkpoint(directory: Path, state: Record, is_final: bool) -> Path:
    """Write `state`. Keep the previous checkpoint until training ends, and every final one."""
    step = len(state["losses"])
    path = directory / f"{'final' if is_final else 'step'}-{step:07}.pt"
    buffer = io.BytesIO()  # torch would report a full disk as an obscure RuntimeError
    torch.save(add_format_version(state), buffer)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(buffer.getbuffer())
    for older_path in _list_checkpoints(directory, step - 1)[0 if is_final else 1 :]:
        if older_path.name.startswith("step-"):
            older_path.unlink()
    return path


def write_loss_log(directory: Path, losses: Sequence[float]) -> None:
    """Write loss.csv and loss.png. Each row is the mean loss since the previous row."""
    step_losses = pd.DataFrame({"step": range(1, len(losses) + 1), "loss": losses})
    steps_per_row = math.ceil(len(losses) / _MAX_LOG_ROWS)
    log = step_losses.groupby(step_losses.index // steps_per_row).agg(
        {"step": "max", "loss": "mean"}
    )
    with write_atomically(directory / "loss.csv") as temporary_path:
        log.to_csv(temporary_path, index=False, float_format="%.6g")
    figure = Figure(figsize=(6, 3), layout="constrained")
    axes = figure.subplots()
    axes.plot(log["step"], log["loss"], linewidth=0.8)
    axes.set(xlabel="step", ylabel="noise-prediction loss", yscale="log")
    with write_atomically(directory / "loss.png") as temporary_path:
        figure.savefig(temporary_path)
