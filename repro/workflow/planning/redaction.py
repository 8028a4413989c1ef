"""Removes credentials and local directories from settings before they are stored."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from repro.config.schema import Config
from repro.core.redaction import strip_url
from repro.core.types import Record


def strip_urls(record: Record) -> Record:
    return dict(_map_strings(strip_url, record))


def redact_source(source: str) -> str:
    """Return a path, URL or name as results record it."""
    return _strip_directory(strip_url(source))


def redact_record(record: Record) -> Record:
    return dict(_map_strings(redact_source, record))


def redact_settings(config: Config) -> Record:
    """Return the settings as `run.json` records them. Hashes identify the input files."""
    return redact_record(config.model_dump(mode="json", exclude={"out"}))


def _strip_directory(text: str) -> str:
    return Path(text).name if text.startswith("/") else text


def _map_strings(function: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _map_strings(function, item) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_strings(function, item) for item in value]
    return function(value) if isinstance(value, str) else value
