"""Runs a training from its latest checkpoint, in one process or in one process per GPU."""

import math
import os
import sys
import tempfile
import time
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.queues import SimpleQueue
from pathlib import Path

import numpy as np
import torch
from diffusers import UNet2DModel
from torch import distributed, multiprocessing

from repro.acceleration.device import describe_device, get_default_device
from repro.acceleration.memory import retain_freed_memory
from repro.config.schema import Training
from repro.core import progress
from repro.core.errors import InputError, ReproError
from repro.data.image_files import write_image_grid
from repro.data.npz import open_npz
from repro.models.spec import ModelSpec
from repro.models.store import Model, open_saved_model
from repro.storage.files import write_record
from repro.training import history
from repro.training.batches import preload_images
from repro.training.evaluation import PeriodicEvaluation, create_ddim_generator
from repro.training.time_limit import get_stop_time
from repro.training.trainer import Trainer

# Reading a loss waits for the GPU, so the losses are read and checked in groups of this size.
_CUDA_STEPS_PER_CHECK = 100
# The other processes wait while the main process evaluates. NCCL's default is 10 minutes.
_EVALUATION_TIMEOUT = timedelta(days=1)


@dataclass(frozen=True)
class TrainingRun:
    images: Path  # an image .npz
    spec: ModelSpec
    settings: Training
    seed: int
    directory: Path  # specific to the images, network, recipe and seed
    label: str = "train"
    progress_file: Path | None = None  # lets other processes read the progress without torch
    initial_model: Path | None = None  # a directory from `save_model`; None is random weights
    evaluation: PeriodicEvaluation | None = None  # does not affect the weights


def run_training(run: TrainingRun) -> Model:
    """Train up to `run.settings.steps`, and return the EMA network."""
    if run.evaluation:
        run.evaluation.check_settings(run.spec)
        run.evaluation.write_curve(run.directory, run.settings.steps)
    history.rename_corrupt_checkpoints(run.directory, run.settings.steps)
    checkpoint = history.find_latest_checkpoint(run.directory, run.settings.steps)
    if checkpoint is None or history.parse_checkpoint_step(checkpoint) < run.settings.steps:
        _start_processes(run)
        checkpoint = history.find_latest_checkpoint(run.directory, run.settings.steps)
    assert checkpoint is not None
    state = history.read_checkpoint(checkpoint)
    history.write_loss_log(run.directory, state["losses"].tolist())
    unet = UNet2DModel.from_config(run.spec.unet, dropout=run.settings.dropout)
    unet.load_state_dict(state["ema"])
    _evaluate(run, unet, run.settings.steps, get_default_device())
    environment = {key: state[key] for key in ("precision", "device", "torch")}
    return Model(unet, run.spec, {"training": run.settings.get_recipe() | environment})


def _start_processes(run: TrainingRun) -> None:
    device = get_default_device()
    gpu_count = torch.cuda.device_count() if device.type == "cuda" else 0
    process_count = run.settings.processes or max(1, gpu_count)
    if 0 < gpu_count < process_count:
        raise InputError(
            f"training.processes is {process_count}, but there are only {gpu_count} GPUs"
        )
    if process_count == 1:
        _run_training_loop(run, device, is_main_process=True)
        return
    if sys.platform == "linux":  # all processes are on this machine, so use the loopback interface
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    error_queue = multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as rendezvous_directory:
        arguments = (
            process_count,
            run,
            Path(rendezvous_directory),
            error_queue,
            progress.on_stdout,
        )
        try:
            multiprocessing.spawn(_run_worker, arguments, process_count)
        except multiprocessing.ProcessRaisedException:
            if error_queue.empty():
                raise
            raise error_queue.get() from None


def _run_worker(
    rank: int,
    process_count: int,
    run: TrainingRun,
    rendezvous_directory: Path,
    error_queue: "SimpleQueue[ReproError]",
    progress_on_stdout: bool,
) -> None:
    progress.on_stdout = progress_on_stdout
    retain_freed_memory()
    torch.set_num_threads(max(1, torch.get_num_threads() // process_count))
    device = get_default_device()
    if device.type == "cuda":
        device = torch.device("cuda", rank)
        torch.cuda.set_device(device)
    store = distributed.FileStore(str(rendezvous_directory / "store"), process_count)
    backend = "nccl" if device.type == "cuda" else "gloo"
    timeout = _EVALUATION_TIMEOUT if run.evaluation else None
    distributed.init_process_group(
        backend, store=store, rank=rank, world_size=process_count, timeout=timeout
    )
    try:
        _run_training_loop(run, device, is_main_process=rank == 0)
    except ReproError as error:
        error_queue.put(error)
        raise
    distributed.barrier()
    distributed.destroy_process_group()


def _run_training_loop(run: TrainingRun, device: torch.device, is_main_process: bool) -> None:
    """Run the training steps in this process. Only the main process writes files."""
    settings = run.settings
    stop_time = get_stop_time() if is_main_process else math.inf
    images = preload_images(open_npz(run.images), device)
    initial_weights = (
        open_saved_model(run.initial_model).unet.state_dict() if run.initial_model else None
    )
    trainer = Trainer(run.spec, settings, run.seed, device, initial_weights)
    if checkpoint := history.find_latest_checkpoint(run.directory, settings.steps):
        trainer.load_state_dict(history.read_checkpoint(checkpoint))
    last_save_time, last_save_step = time.monotonic(), trainer.step
    bar = progress.create_progress_bar(
        run.label, settings.steps, "step", initial=trainer.step, disable=not is_main_process
    )
    with bar:
        while trainer.step < settings.steps:
            # At the start of the loop, so that an interrupted evaluation resumes too.
            if is_main_process and _is_evaluation_due(run, trainer.step):
                _evaluate(run, trainer.ema, trainer.step, device)
            trainer.run_step(images)
            if device.type != "cuda" or trainer.step % _CUDA_STEPS_PER_CHECK == 0:
                recent_loss = np.mean(trainer.collect_losses()[-50:])
                bar.set_postfix(loss=f"{recent_loss:.4f}", refresh=False)
            bar.update()
            if not is_main_process:
                continue
            is_final = trainer.step == settings.steps
            must_stop = not is_final and time.time() >= stop_time
            elapsed_seconds = time.monotonic() - last_save_time
            is_checkpoint_due = elapsed_seconds >= 60 * settings.checkpoint_minutes
            if is_final or must_stop or is_checkpoint_due or _is_evaluation_due(run, trainer.step):
                _save_checkpoint(run, trainer, elapsed_seconds / (trainer.step - last_save_step))
                last_save_time, last_save_step = time.monotonic(), trainer.step
            if trainer.step % settings.preview_every == 0:
                _write_preview(run, trainer)
            if must_stop:  # `multiprocessing.spawn` then terminates the other processes
                raise ReproError(
                    f"training saved a checkpoint at step {trainer.step} of {settings.steps} "
                    "before the Slurm job's time limit; the next attempt resumes from it"
                )


def _is_evaluation_due(run: TrainingRun, step: int) -> bool:
    return run.evaluation is not None and step > 0 and step % run.evaluation.every == 0


def _evaluate(run: TrainingRun, ema: UNet2DModel, step: int, device: torch.device) -> None:
    if run.evaluation:
        run.evaluation.evaluate(Model(ema, run.spec, {}), step, run.seed, device, run.directory)
        run.evaluation.write_curve(run.directory, run.settings.steps)


def _save_checkpoint(run: TrainingRun, trainer: Trainer, seconds_per_step: float) -> None:
    state = trainer.state_dict() | describe_device(trainer.device)
    path = history.write_checkpoint(run.directory, state, trainer.step == run.settings.steps)
    if run.progress_file:
        relative_path = os.path.relpath(path, run.progress_file.parent)
        progress_record = {
            "checkpoint": relative_path,
            "step": trainer.step,
            "seconds_a_step": seconds_per_step,
        }
        write_record(run.progress_file, progress_record)
    history.write_loss_log(run.directory, trainer.collect_losses())


def _write_preview(run: TrainingRun, trainer: Trainer) -> None:
    trainer.collect_losses()  # report a non-finite loss, not the non-finite images that follow it
    ema = Model(trainer.ema, run.spec, {})
    generator = create_ddim_generator(ema, trainer.device, run.seed, 16, 20, "linear")
    images = generator.images(range(16))
    write_image_grid(run.directory / f"samples-{trainer.step:07}.png", np.split(images, 2))
