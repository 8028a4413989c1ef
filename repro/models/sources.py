"""Resolves a model source: a directory, a checkpoint file, a URL, a hub name or a function."""

import re
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from repro.core.errors import InputError
from repro.core.redaction import strip_url
from repro.core.types import is_function_name, reject_python_path
from repro.models.spec import WEIGHT_FILES, get_unet_directory
from repro.storage.downloads import Download
from repro.storage.files import make_absolute

CIFAR10_EMA_MD5 = "1fa350b952534ae442b1d5235cce5cd3"
CIFAR10_RAW_MD5 = "82ed3067fd1002f5cf4c339fb80c4669"  # published under the same file name
_TORCH_MAGIC_BYTES = (b"PK\x03\x04", b"\x80")  # a zip file, or the legacy pickle format
PUBLISHED_CHECKPOINTS = {
    "cifar10": Download(
        "https://heibox.uni-heidelberg.de/f/2e4f01e2d9ee49bab1d5/?dl=1",
        "model-790000.ckpt",
        f"md5:{CIFAR10_EMA_MD5}",
    ),
    # The authors published no checksum for the CelebA checkpoint.
    "celeba": Download(
        "https://drive.google.com/uc?id=1R_H-fJYXSH79wfSKs9D-fuKQVan5L-GR",
        "ckpt.pth",
        None,
        _TORCH_MAGIC_BYTES,
    ),
}

_DRIVE_HOSTS = ("drive.google.com", "docs.google.com", "drive.usercontent.google.com")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@\w[\w.-]*(/\w[\w.-]*)*)?")
_CHECKPOINT_SUFFIXES = (".ckpt", ".pt", ".pth", ".bin", ".safetensors")


def classify_source(source: str) -> Literal["url", "directory", "file", "hub", "function"]:
    if re.match(r"https?://", source, re.IGNORECASE):
        return "url"
    path = make_absolute(source)
    if path.is_dir():
        return "directory"
    if "://" not in source:
        reject_python_path(source)
    if path.exists():
        return "file"
    if _HUB_NAME.fullmatch(source) and not source.endswith(_CHECKPOINT_SUFFIXES):
        return "hub"
    if is_function_name(source):
        return "function"
    if "://" in source:
        raise InputError(f"the model URL {strip_url(source)} must begin with http:// or https://")
    raise InputError(
        f"the model {source} does not exist, and is not a hub name like owner/name "
        "or a function like module:function"
    )


def split_hub_name(source: str) -> tuple[str, str | None]:
    """Return the repository of `owner/name@revision`, and its revision if it has one."""
    repository, _, revision = source.partition("@")
    return repository, revision or None


def get_model_download(url: str) -> Download:
    """Return the download for `url`. All forms of a published URL give the same download."""
    file_id = _parse_file_id(url)
    published_matches = (
        item for item in PUBLISHED_CHECKPOINTS.values() if file_id == _parse_file_id(item.url)
    )
    return next(
        published_matches,
        Download(url, "checkpoint.pt", None, _TORCH_MAGIC_BYTES, is_user_url=True),
    )


def _parse_file_id(url: str) -> str | None:
    """Return the host and file ID of a Google Drive or heiBOX link, or None for other hosts."""
    try:
        parts = urlsplit(url)
    except ValueError:  # its message can quote the password
        raise InputError(
            "cannot read the model's URL: its host or credentials are invalid"
        ) from None
    host = (parts.hostname or "").removeprefix("www.")
    if host in _DRIVE_HOSTS:
        match = re.search(r"(?:/d/|[?&]id=)([\w-]+)", f"{parts.path}?{parts.query}")
        return match and f"drive/{match[1]}"
    match = re.fullmatch(r"/f/(\w+)/?", parts.path)
    return f"heibox/{match[1]}" if match and host == "heibox.uni-heidelberg.de" else None


def locate_model(source: str, weights: bool = True) -> Path:
    """Return the model's local directory or checkpoint file, and download it if necessary.

    If `weights` is false, download only the JSON files of a hub model.
    """
    source_type = classify_source(source)
    if source_type == "function":
        raise InputError(f"{source} is a function, but this command needs saved weights")
    if source_type == "url":
        return get_model_download(source).fetch()
    return _download_from_hub(source, weights) if source_type == "hub" else make_absolute(source)


def _download_from_hub(name: str, include_weights: bool) -> Path:
    from huggingface_hub import snapshot_download

    repository, revision = split_hub_name(name)
    try:
        directory = Path(
            snapshot_download(
                repository,
                revision=revision,
                allow_patterns="*.json",
                tqdm_class=_create_silent_bar_class(),
            )
        )
        if include_weights:
            _download_hub_weights(repository, directory)
    except Exception as error:  # the hub's client raises its own errors and its HTTP library's
        raise InputError(
            f"the model {name} is not a local directory, and its download from the Hugging Face "
            f"hub failed ({type(error).__name__}); check the name and the network connection"
        ) from error
    return directory


def _download_hub_weights(name: str, snapshot_directory: Path) -> None:
    from huggingface_hub import snapshot_download

    unet_directory = get_unet_directory(snapshot_directory)
    prefix, revision = unet_directory.relative_to(snapshot_directory), snapshot_directory.name
    # An EMA variant takes precedence. Without a match, the hub's client would print a warning.
    patterns = [str(prefix / "diffusion_pytorch_model*.ema*"), str(prefix / "config.json")]
    snapshot_download(
        name, revision=revision, allow_patterns=patterns, tqdm_class=_create_silent_bar_class()
    )
    for file_name in WEIGHT_FILES:
        if not (unet_directory / file_name).exists():
            snapshot_download(name, revision=revision, allow_patterns=str(prefix / file_name))
        if (unet_directory / file_name).exists():
            return
    # The model has only variants or shards.
    pattern = str(prefix / "diffusion_pytorch_model*")
    snapshot_download(name, revision=revision, allow_patterns=pattern)


def _create_silent_bar_class() -> type:
    from huggingface_hub.utils import tqdm

    class SilentBar(tqdm):
        def __init__(self, *arguments: object, **options: object) -> None:
            super().__init__(*arguments, **options | {"disable": True})

    return SilentBar
