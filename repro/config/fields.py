"""The field types and the base class of the sections of the settings."""

from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from repro.core.types import normalize_name


def _reject_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("must be a number, not true or false")
    return value


def _convert_to_lower_case(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


def _wrap_in_list(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


def _check_label(text: str) -> str:
    if not (text.isprintable() and normalize_name(text)):
        raise ValueError(f"the label {text!r} must be one line with a letter or a digit")
    if text.lstrip().startswith("/") or "://" in text:
        raise ValueError("a label must not be an absolute path or a URL")
    return " ".join(text.split())


Integer = Annotated[int, BeforeValidator(_reject_boolean)]
Number = Annotated[float, BeforeValidator(_reject_boolean)]
PositiveInteger = Annotated[Integer, Field(ge=1)]
NonEmptyString = Annotated[str, Field(min_length=1)]
Label = Annotated[str, Field(max_length=80), AfterValidator(_check_label)]
OneOrMany = BeforeValidator(_wrap_in_list)
CaseInsensitive = BeforeValidator(_convert_to_lower_case)


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )
