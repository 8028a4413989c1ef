"""Finds the weight files that diffusers' `save_pretrained` wrote, without importing torch."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from repro.core.errors import InputError, wrap_read_errors
from repro.core.limits import read_limited_bytes

_FILE_NAME = re.compile(
    r"diffusion_pytorch_model(?:\.(?P<variant>[\w-]+))?(?<!\d-of-\d{5})\.(?:safetensors|bin)"
)
_INDEX_NAME = re.compile(
    r"diffusion_pytorch_model\.(?:safetensors|bin)\.index(?:\.(?P<variant>[\w-]+))?\.json"
)
_PREFERRED_VARIANTS = ("ema", None, "fp32")


@dataclass(frozen=True)
class WeightFiles:
    paths: list[Path]  # one file, or an index followed by its shards
    variant: str | None

    @property
    def is_safetensors(self) -> bool:
        return _is_safetensors(self.paths[0])


def find_weight_files(directory: Path, variant: str | None = None) -> WeightFiles:
    """Return the files of `variant`. The default is the EMA, the plain files or the only one."""
    variants = _list_variants(directory)
    if not variants:
        raise InputError(f"{directory} has no diffusion_pytorch_model.safetensors or .bin file")
    if variant is None:
        candidates = [name for name in _PREFERRED_VARIANTS if name in variants][:1]
        candidates = candidates or [name for name in variants if name != "non_ema"] or [*variants]
    else:
        candidates = [name for name in variants if name == variant]
    if len(candidates) != 1:
        raise InputError(
            f"{directory} has weights in the variants {[name for name in variants if name]}; "
            "select one with `ddim-repro convert --variant`"
        )
    path = variants[candidates[0]]
    return WeightFiles([path, *(_list_shards(path) if _is_index(path) else [])], candidates[0])


def _list_variants(directory: Path) -> dict[str | None, Path]:
    """Rank the files of one variant as diffusers does: safetensors first, then an index first."""
    paths = filter(Path.is_file, directory.glob("diffusion_pytorch_model.*"))
    variants: dict[str | None, Path] = {}
    for path in sorted(paths, key=lambda p: (not _is_safetensors(p), not _is_index(p), p.name)):
        if match := _FILE_NAME.fullmatch(path.name) or _INDEX_NAME.fullmatch(path.name):
            variants.setdefault(match["variant"], path)
    return variants


def _is_safetensors(path: Path) -> bool:
    return ".safetensors" in path.suffixes


def _is_index(path: Path) -> bool:
    return path.suffix == ".json"


def _list_shards(index_path: Path) -> list[Path]:
    with wrap_read_errors(index_path):
        names = sorted(set(json.loads(read_limited_bytes(index_path))["weight_map"].values()))
        for name in names:
            if Path(name).name != name or not index_path.with_name(name).is_file():
                raise ValueError(f"its shard {name} is not a file in the same directory")
        return [index_path.with_name(name) for name in names]
