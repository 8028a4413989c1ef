"""One process's training state, and the step that advances it."""

import copy
import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise

import torch
from diffusers import UNet2DModel
from torch import Tensor, distributed, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from repro.acceleration.device import (
    cpu_has_bfloat16,
    set_float32_mode,
    use_deterministic_algorithms,
)
from repro.acceleration.graphs import capture_graph
from repro.acceleration.training import compile_for_training
from repro.config.schema import Training
from repro.core.architectures import estimate_network_cost, is_wide
from repro.core.errors import InputError, ReproError
from repro.core.types import Record
from repro.diffusion.noise import derive_seed
from repro.models.spec import ModelSpec
from repro.training import recipe
from repro.training.batches import Batch, ImageSource, draw_batch


def resolve_training_precision(setting: str, unet_config: Record, device: torch.device) -> str:
    if setting != "auto":
        return setting
    if device.type != "cuda":
        return "bfloat16" if is_wide(unet_config) and cpu_has_bfloat16() else "float32"
    return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"


class Trainer:
    """`run_step` only queues work on a GPU. `collect_losses` and `state_dict` wait for it."""

    def __init__(
        self,
        spec: ModelSpec,
        settings: Training,
        seed: int,
        device: torch.device,
        initial_weights: Mapping[str, Tensor] | None = None,
    ) -> None:
        self._is_fine_tuning = initial_weights is not None
        self.settings = settings = settings.resolve_warmup(self._is_fine_tuning)
        self.seed, self.device = seed, device
        self.unet = UNet2DModel.from_config(spec.unet, dropout=settings.dropout)
        if initial_weights is None:
            recipe.initialize_weights(self.unet, seed)
        else:
            self.unet.load_state_dict(initial_weights)
        self.unet.to(device, memory_format=torch.channels_last)
        self.ema = copy.deepcopy(self.unet).requires_grad_(False).eval()
        self._weights, self._ema_weights = list(self.unet.parameters()), list(self.ema.parameters())
        needs_buffer = device.type == "cuda" or distributed.is_initialized()
        self._gradients = _allocate_gradients(self._weights) if needs_buffer else None
        self._optimizer = torch.optim.Adam(self._weights, fused=True)
        self._set_precision(resolve_training_precision(settings.precision, spec.unet, device))
        self._alpha_bar = torch.from_numpy(spec.alpha_bar).to(device)
        self._prediction_type = spec.scheduler["prediction_type"]
        self._losses: list[float] = []
        self._pending_losses: list[Tensor] = []

        self._is_parallel = distributed.is_initialized()
        rank, process_count = (
            (distributed.get_rank(), distributed.get_world_size()) if self._is_parallel else (0, 1)
        )
        microbatch_count = process_count * settings.accumulation
        if microbatch_count > settings.batch_size:
            raise InputError(
                f"training.batch_size is {settings.batch_size}, less than the {microbatch_count} "
                "microbatches of training.processes × training.accumulation"
            )
        boundaries = [
            settings.batch_size * index // microbatch_count for index in range(microbatch_count + 1)
        ]
        self._microbatch_rows = [range(*pair) for pair in pairwise(boundaries)][rank::process_count]
        image_count = settings.steps * settings.batch_size / process_count
        total_flop = 3 * estimate_network_cost(spec.unet)[1] * image_count
        self._predict = compile_for_training(self.unet, total_flop, device)

    def _set_precision(self, precision: str) -> None:
        self.precision = precision
        self._scaler = torch.amp.GradScaler(self.device.type, enabled=precision == "float16")
        # By microbatch size. A CUDA graph refers to the scaler that it was captured with.
        self._backward_passes: dict[int, Callable[..., Tensor]] = {}

    @property
    def step(self) -> int:
        return len(self._losses) + len(self._pending_losses)

    def run_step(self, images: ImageSource) -> None:
        # Fused attention's gradient is not deterministic on CUDA, and a resumed run must be.
        with (
            set_float32_mode(self.precision),
            use_deterministic_algorithms(self.device),
            sdpa_kernel(SDPBackend.MATH),
        ):
            loss = self._compute_gradients(images)
        self._scaler.unscale_(self._optimizer)
        gradient_norm = nn.utils.clip_grad_norm_(self._weights, self.settings.gradient_clip)
        # In float16 a gradient overflows occasionally by design, and the scaler skips that step.
        if not self._scaler.is_enabled():
            loss = torch.where(gradient_norm.isfinite(), loss, torch.nan)
        self._optimizer.param_groups[0]["lr"] = recipe.get_learning_rate(self.settings, self.step)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        with torch.no_grad():
            decay = recipe.get_ema_decay(self.settings, self.step, self._is_fine_tuning)
            torch._foreach_lerp_(self._ema_weights, self._weights, 1 - decay)
        self._pending_losses.append(loss)

    def collect_losses(self) -> list[float]:
        """Return the loss of every step. Raise ReproError if a loss or gradient was not finite."""
        new_losses = torch.stack(self._pending_losses).tolist() if self._pending_losses else []
        for step, loss in enumerate(new_losses, len(self._losses) + 1):
            if not math.isfinite(loss):
                raise ReproError(
                    f"the loss or its gradient is not finite at step {step}; the last valid "
                    "checkpoint is kept; lower training.learning_rate to start a new training"
                )
        self._losses += new_losses
        self._pending_losses.clear()
        return self._losses

    def _compute_gradients(self, images: ImageSource) -> Tensor:
        """Compute the gradient of the full batch's mean loss, and return that loss."""
        total_loss, T = torch.zeros((), device=self.device), len(self._alpha_bar)
        batches = [
            draw_batch(images, self.settings, self.seed, self.step, rows, T, self.device)
            for rows in self._microbatch_rows
        ]
        # Before the gradients are zeroed, because the warm-up of a capture adds to them.
        backward_passes = [self._get_backward_pass(batch) for batch in batches]
        if self._gradients is None:
            self._optimizer.zero_grad()
        else:
            self._gradients.zero_()
        for rows, batch, run_backward in zip(
            self._microbatch_rows, batches, backward_passes, strict=True
        ):
            torch.manual_seed(derive_seed(self.seed, "dropout", self.step, rows.start))
            total_loss += run_backward(*batch)
        if self._is_parallel:
            assert self._gradients is not None
            distributed.all_reduce(self._gradients)
            distributed.all_reduce(total_loss)
        return total_loss

    def _get_backward_pass(self, batch: Batch) -> Callable[..., Tensor]:
        if self.device.type != "cuda":
            return self._run_backward
        if (size := len(batch.t)) not in self._backward_passes:
            self._backward_passes[size] = capture_graph(self._run_backward, batch)
        return self._backward_passes[size]

    def _run_backward(self, x_0: Tensor, t: Tensor, eps: Tensor) -> Tensor:
        with self._autocast():
            loss = recipe.compute_loss(
                self._predict, Batch(x_0, t, eps), self._alpha_bar, self._prediction_type
            )
        loss = loss * (len(t) / self.settings.batch_size)
        self._scaler.scale(loss).backward()
        return loss.detach()

    def _autocast(self) -> AbstractContextManager[object]:
        if self.precision in ("float32", "tf32"):
            return nullcontext()
        return torch.autocast(self.device.type, getattr(torch, self.precision))

    def state_dict(self) -> Record:
        return {
            "losses": torch.tensor(self.collect_losses()),
            "unet": self.unet.state_dict(),
            "ema": self.ema.state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "scaler": self._scaler.state_dict(),
            "precision": self.precision,
        }

    def load_state_dict(self, state: Record) -> None:
        self.unet.load_state_dict(state["unet"])
        self.ema.load_state_dict(state["ema"])
        self._optimizer.load_state_dict(state["optimizer"])
        self._set_precision(state["precision"])  # a training keeps its initial precision
        self._scaler.load_state_dict(state["scaler"])
        self._losses, self._pending_losses = state["losses"].tolist(), []


def _allocate_gradients(weights: list[nn.Parameter]) -> Tensor:
    """Make every gradient a view of the returned buffer.

    A CUDA graph needs fixed addresses, and one all-reduce then sums all gradients.
    """
    trainable = [weight for weight in weights if weight.requires_grad]
    # Fused kernels use vector loads only on aligned tensors.
    sizes = [math.ceil(weight.numel() / 64) * 64 for weight in trainable]
    buffer = weights[0].new_zeros(sum(sizes))
    for weight, segment in zip(trainable, buffer.split(sizes), strict=True):
        weight.grad = segment.as_strided(weight.shape, weight.stride())
    return buffer
