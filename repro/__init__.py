"""Reproduce Denoising Diffusion Implicit Models (Song, Meng and Ermon, 2021)."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from repro.core.errors import InputError
    from repro.diffusion.latents import encode
    from repro.diffusion.sampler import sample
    from repro.diffusion.schedule import timesteps
    from repro.models.loading import load_model
    from repro.scoring.api import compute_fid
    from repro.scoring.estimate import estimate_fid

__all__ = [
    "InputError",
    "compute_fid",
    "encode",
    "estimate_fid",
    "load_model",
    "sample",
    "timesteps",
]

_MODULES_BY_NAME = {
    "InputError": "repro.core.errors",
    "compute_fid": "repro.scoring.api",
    "encode": "repro.diffusion.latents",
    "estimate_fid": "repro.scoring.estimate",
    "load_model": "repro.models.loading",
    "sample": "repro.diffusion.sampler",
    "timesteps": "repro.diffusion.schedule",
}


def __getattr__(name: str) -> Any:
    # Imported on first use: the command line and the Snakefile must start without torch.
    if name not in _MODULES_BY_NAME:
        raise AttributeError(f"module 'repro' has no attribute {name!r}")
    return getattr(import_module(_MODULES_BY_NAME[name]), name)
