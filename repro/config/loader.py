"""Builds a config by merging config.yaml, then presets and files, then `--set` values."""

import difflib
import math
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.events import AliasEvent, CollectionEndEvent, CollectionStartEvent, ScalarEvent

from repro.config.fields import Section
from repro.config.schema import Config
from repro.core.errors import InputError, wrap_read_errors
from repro.core.limits import (
    MAX_CONFIG_BYTES,
    MAX_CONFIG_DEPTH,
    MAX_CONFIG_VALUES,
    read_limited_bytes,
)
from repro.core.types import Record
from repro.storage.files import make_absolute

PRESETS = {
    path.stem: path for path in sorted(Path(__file__).parent.with_name("presets").glob("*.yaml"))
}


def load_config(layers: Sequence[str] = (), settings: Sequence[str] = ()) -> Config:
    """Each layer is a preset's name or a file; each setting is `key.path=value`."""
    overlays = [*map(read_layer, layers), *map(_parse_setting, settings)]
    return apply_overlays(overlays, Path(layers[-1]).stem if layers else "paper")


def load_snakemake_config(
    config: Record, config_files: Sequence[Path], overrides: Mapping[str, Any]
) -> Config:
    """`config` is Snakemake's merge of `config_files` and of `overrides`, its `--config` values.

    Snakemake's parser accepts duplicate keys and reads `1e-3` as text, so the files are parsed
    again. Only `grid` is taken from them, because its `kwargs` have no type to convert to.
    """
    layers = [read_layer(str(Path(file).absolute())) for file in config_files]
    grids = [{"grid": layer["grid"]} for layer in (*layers, overrides) if "grid" in layer]
    return apply_overlays(
        [config, *grids], Path(config_files[-1]).stem if config_files else "paper"
    )


def apply_overlays(overlays: Sequence[Record], run_name: str) -> Config:
    merged = reduce(_merge_mappings, overlays, read_layer("paper"))
    if merged.get("out") is None:
        merged["out"] = f"results/{run_name}"
    try:
        return Config.model_validate(merged)
    except ValidationError as error:
        raise InputError(
            "config: " + "; ".join(map(_format_validation_error, error.errors()[:3]))
        ) from None


def _merge_mappings(base: Any, overlay: Any) -> Any:
    if not (isinstance(base, Mapping) and isinstance(overlay, Mapping)):
        return overlay
    return {
        **base,
        **{key: _merge_mappings(base.get(key), value) for key, value in overlay.items()},
    }


def _parse_yaml(source: bytes | str) -> Any:
    """Parse YAML. The limits are checked first, because loading can take unbounded resources."""
    try:
        _check_yaml_limits(YAML(typ="safe", pure=True).parse(source))
        return YAML(typ="safe", pure=True).load(source)
    except MarkedYAMLError as error:
        raise ValueError(f"line {error.problem_mark.line + 1}: {error.problem}") from None


def _check_yaml_limits(events: Iterable[Any]) -> None:
    """Limit the depth and expanded size. Aliases can expand exponentially or recursively."""
    value_count, anchor_sizes = 0.0, dict[str | None, float]()
    open_collections: list[tuple[str | None, float]] = []
    for event in events:
        value_count += 1
        if isinstance(event, AliasEvent):
            value_count += anchor_sizes.get(event.anchor, 0)
        elif isinstance(event, ScalarEvent):
            # Every 100 characters of a scalar count as one more value.
            anchor_sizes[event.anchor] = len(event.value) // 100
            value_count += anchor_sizes[event.anchor]
        elif isinstance(event, CollectionStartEvent):
            open_collections.append((event.anchor, value_count))
            anchor_sizes[event.anchor] = math.inf
        elif isinstance(event, CollectionEndEvent):
            anchor, start_count = open_collections.pop()
            anchor_sizes[anchor] = value_count - start_count
        if len(open_collections) > MAX_CONFIG_DEPTH:
            raise ValueError(f"it is nested over {MAX_CONFIG_DEPTH} levels deep")
        if value_count > MAX_CONFIG_VALUES:
            raise ValueError(f"it expands to over {MAX_CONFIG_VALUES:,} values")


def read_layer(layer: str) -> Record:
    path = PRESETS.get(layer) or make_absolute(layer)
    if not path.is_file():
        raise InputError(f"{layer} is neither a preset ({', '.join(PRESETS)}) nor a file")
    with wrap_read_errors(layer):
        content = _parse_yaml(read_limited_bytes(path, MAX_CONFIG_BYTES))
    if not isinstance(content, dict):
        raise InputError(f"{layer} contains no settings; write them as `key: value`")
    return content


def _parse_setting(setting: str) -> Record:
    key, separator, text = setting.partition("=")
    if not (key and separator and text.strip()):
        raise InputError(f"--set needs key.path=value, not {setting!r}")
    # Anything but a list, a mapping, null or a quoted string is left for the config model to
    # convert, so that a path such as `run #2` or `007` is not altered.
    is_yaml = text.strip()[0] in "[{'\"" or text.strip() == "null"
    with wrap_read_errors(f"--set {setting[:200]}"):
        value = _parse_yaml(text) if is_yaml else text
    *sections, name = key.strip().split(".", MAX_CONFIG_DEPTH)
    return reduce(lambda inner, section: {section: inner}, reversed(sections), {name: value})


def _format_validation_error(error: Mapping[str, Any]) -> str:
    key_path = ".".join(map(str, error["loc"]))
    if error["type"] == "extra_forbidden":
        known_keys = {key for section in Section.__subclasses__() for key in section.model_fields}
        suggestions = difflib.get_close_matches(
            str(error["loc"][-1]), known_keys - {error["loc"][-1]}, 1
        )
        return f"{key_path} is not a setting" + (
            f" (did you mean {suggestions[0]}?)" if suggestions else ""
        )
    if error["type"] == "model_type" and error["input"] is None:
        hint = "; `only` chooses data sets" if error["loc"][0] == "datasets" else ""
        return f"{key_path} is empty: give it settings or remove the line{hint}"
    if error["type"] == "value_error":
        return f"{key_path}: {error['ctx']['error']}" if key_path else str(error["ctx"]["error"])
    return f"{key_path}: {error['msg'].lower()}, but is {str(error['input'])[:60]}"
