"""Loads PyTorch and safetensors files without running code from them."""

import argparse
import pickle
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from repro.core.errors import wrap_read_errors
from repro.storage.archives import open_zip
from repro.storage.downloads import reject_web_page


def load_tensors(path: Path) -> Any:
    """Return the content of `path`: tensors, plain containers and `argparse.Namespace` only."""
    reject_web_page(path)
    with wrap_read_errors(path, "it must be a complete PyTorch or safetensors file"):
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"  # a 64-bit length, then a JSON header
        if is_safetensors:
            return load_file(path)
        if zipfile.is_zipfile(path):
            open_zip(path).close()
        with warnings.catch_warnings(), torch.serialization.safe_globals([argparse.Namespace]):
            warnings.simplefilter("ignore")  # torch warns about pickle protocols that it rejects
            try:
                return torch.load(path, map_location="cpu", weights_only=True)
            except pickle.UnpicklingError:  # torch's message recommends an unsafe load
                raise ValueError("it contains objects other than tensors") from None
