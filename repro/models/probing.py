"""Identifies what a custom model computes, by evaluating it on fixed inputs.

The tensors that it reads are hashed exactly, so the smallest change to a weight is detected on any
device. Its outputs cover all other state, but they depend on the device's rounding.
"""

import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from repro.core.errors import SamplingError
from repro.core.types import Record
from repro.diffusion.noise import generate_noise
from repro.models.custom_denoiser import CustomDenoiser

_TIMESTEP_COUNT, _IMAGE_COUNT = 5, 2
_PROJECTION_COUNT = 16  # of each output, which is too large to store


class _TensorRecorder(TorchDispatchMode):
    """Hashes each tensor that an operator reads and that no recorded operator has created.

    This finds the weights of a closure or a global variable, which have no state dict.
    """

    def __init__(self) -> None:
        super().__init__()
        self.digests: set[bytes] = set()
        self.known_tensors = WeakIdKeyDictionary()

    def add_tensors(self, values: Any, is_hashed: bool = True) -> None:
        for value in tree_leaves(values):
            if isinstance(value, Tensor) and value not in self.known_tensors:
                self.known_tensors[value] = True
                if is_hashed:
                    self.digests.add(_hash_tensor(value))

    def __torch_dispatch__(
        self, operator: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # `lift_fresh` wraps data from Python or NumPy, which may be a rounded intermediate value.
        self.add_tensors((args, kwargs), operator is not torch.ops.aten.lift_fresh.default)
        result = operator(*args, **kwargs or {})
        self.add_tensors(result, is_hashed=False)
        return result


def probe_model(model: CustomDenoiser) -> Record:
    """Return the hash of the model's tensors and schedule, and projections of its outputs."""
    height, width, channels = model.image_shape
    shape, cpu = (channels, height, width), torch.device("cpu")
    x = generate_noise(0, "probe", range(_IMAGE_COUNT), shape, cpu)
    recorder = _TensorRecorder()
    recorder.add_tensors(x, is_hashed=False)
    if isinstance(model.network, torch.nn.Module):  # includes weights that no probe reaches
        recorder.add_tensors(model.network.state_dict(keep_vars=True))
    probe_timesteps = np.linspace(0, len(model.alpha_bar) - 1, _TIMESTEP_COUNT).astype(int).tolist()
    with torch.random.fork_rng([model.device] if model.device.type == "cuda" else []):
        torch.manual_seed(0)
        with torch.compiler.set_stance("force_eager"), recorder:
            outputs = torch.cat([model(x, torch.full((1,), t)) for t in probe_timesteps])
    if not outputs.isfinite().all():
        raise SamplingError(f"the model of {model.name} returned NaN or infinity")
    directions = generate_noise(0, "projection", range(_PROJECTION_COUNT), shape, cpu)
    projections = outputs.flatten(1).double() @ directions.flatten(1).double().T
    # The rounding of a computed schedule depends on the machine, but not at this precision.
    schedule = model.alpha_bar.astype("<f4").tobytes()
    return {
        "state": hashlib.sha256(b"".join([*sorted(recorder.digests), schedule])).hexdigest(),
        "image_shape": list(model.image_shape),
        "outputs": projections.flatten().tolist(),
        "hardware": torch.cuda.get_device_name()
        if model.device.type == "cuda"
        else torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
    }


def _hash_tensor(tensor: Tensor) -> bytes:
    if hasattr(tensor, "__tensor_flatten__"):  # a subclass, such as a packed quantized weight
        names, _ = tensor.__tensor_flatten__()
        return b"".join(_hash_tensor(getattr(tensor, name)) for name in names)
    dense = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    values = torch.empty(dense.numel(), dtype=dense.dtype).copy_(dense.flatten())
    digest = hashlib.sha256(f"{tensor.dtype}{list(tensor.shape)}".encode())
    digest.update(values.view(torch.uint8).numpy().data)
    return digest.digest()
