"""The reference page of the settings: `python -m repro.config.reference > docs/config.md`."""

import json
from collections.abc import Iterator

from repro.config.schema import Config
from repro.core.types import Record

_HEAD = """# Settings

<!-- Made by `python -m repro.config.reference` from repro/config/schema.py. -->

[Presets, files and `--set`](running.md#settings) overlay [`config.yaml`](../config.yaml), which
adds the paper's two data sets to these defaults. An unknown key is refused.

| setting | default | values | meaning |
|---|---|---|---|
"""
_LIMITS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
_LIMITS |= {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}
_TYPES = {"integer": "whole number", "string": "text", "boolean": "true or false", "array": "list"}


def render_page() -> str:
    schema = Config.model_json_schema()
    return _HEAD + "".join(_rows(schema, schema["$defs"], ""))


def _rows(section: Record, sections: Record, prefix: str) -> Iterator[str]:
    for key, field in section["properties"].items():
        if named := field.get("patternProperties"):
            key, (field,) = f"{key}.NAME", named.values()
        if "$ref" in field:
            inner = sections[field["$ref"].rpartition("/")[2]]
            yield from _rows(inner, sections, f"{prefix}{key}.")
        else:
            default = json.dumps(field["default"]).replace('"', "")
            yield f"| `{prefix}{key}` | `{default}` | {_values(field)} | {field['description']} |\n"


def _values(field: Record) -> str:
    field = field.get("anyOf", [field])[0]
    if "enum" in field:
        return ", ".join(f"`{choice}`" for choice in field["enum"])
    limits = ", ".join(f"{sign} {field[key]:,}" for key, sign in _LIMITS.items() if key in field)
    return f"{_TYPES.get(field['type'], field['type'])} {limits}".strip()


if __name__ == "__main__":
    print(render_page(), end="")
