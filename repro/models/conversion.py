"""`ddim-repro convert`: saves any model source as a diffusers directory."""

from pathlib import Path

from repro.core.errors import InputError
from repro.models.store import open_model, save_model


def convert_model(
    source: str,
    output_directory: Path,
    key: str | None = None,
    config_directory: Path | None = None,
    variant: str | None = None,
) -> None:
    if output_directory.exists():
        raise InputError(f"{output_directory} exists; choose another --out")
    save_model(open_model(source, key, config_directory, variant), output_directory)
