"""torch-fidelity's Inception network, loaded safely and optimized for inference."""

import io
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3

from repro.acceleration.device import (
    copy_to_device,
    describe_device,
    get_default_device,
    set_float32_mode,
    stream_to_host,
)
from repro.acceleration.inception import optimize_inception
from repro.acceleration.microbatches import MicrobatchExecutor, get_images_per_thread
from repro.acceleration.selection import EXACT_BACKEND, Backend
from repro.core.errors import InputError
from repro.core.types import Record
from repro.scoring.identity import create_probe_images
from repro.storage.tensors import load_tensors


def load_stock_network(weights: Path) -> FeatureExtractorInceptionV3:
    # torch-fidelity unpickles whatever it is given, so pass it a safely loaded copy.
    buffer = io.BytesIO()
    torch.save(load_tensors(weights), buffer)
    buffer.seek(0)
    try:
        return FeatureExtractorInceptionV3("inception-v3-compat", ["2048"], buffer).eval()
    except (RuntimeError, TypeError, AttributeError) as error:
        raise InputError(
            f"{weights} does not contain the weights of torch-fidelity's Inception network"
        ) from error


def compute_stock_features(weights: Path, images: np.ndarray, device: torch.device) -> np.ndarray:
    network, x = load_stock_network(weights).to(device), torch.tensor(images).permute(0, 3, 1, 2)
    with set_float32_mode():
        features = MicrobatchExecutor(device, 64).map(
            lambda rows: network(x[rows].to(device))[0], len(x)
        )
    return features.cpu().numpy()


def compute_probe_features(weights: Path) -> np.ndarray:
    """Run the stock network on the CPU, so that no backend affects the identification."""
    return compute_stock_features(weights, create_probe_images(), torch.device("cpu"))


class Inception:
    """Maps uint8 images to their 2048 float32 pool features."""

    def __init__(self, weights: Path, backend: Backend = EXACT_BACKEND) -> None:
        self._device, self._backend = get_default_device(), backend
        self._network = optimize_inception(load_stock_network(weights), self._device, backend)
        microbatch_size = 256 if self._device.type == "cuda" else get_images_per_thread(4)
        self._executor = MicrobatchExecutor(self._device, microbatch_size)
        self.batch_size = self._executor.batch_size

    def record(self) -> Record:
        settings = {"batch_size": self._executor.batch_size, "backend": str(self._backend)}
        return settings | describe_device(self._device)

    def features(self, batches: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        return stream_to_host(map(self._compute_features, batches))

    def _compute_features(self, images: np.ndarray) -> Tensor:
        x = copy_to_device(torch.tensor(images), self._device)
        with set_float32_mode(self._backend.precision):
            return self._executor.map(lambda rows: self._network(x[rows]).float(), len(x))
