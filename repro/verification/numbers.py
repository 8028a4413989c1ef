"""Parse numbers in the formats that handwritten and spreadsheet tables use."""

import math
import re

from repro.core.errors import InputError
from repro.core.types import normalize_name

_NOT_A_NUMBER = {"nan", "na", "num", "value", "div0"}  # as pandas and spreadsheets print it


def split_annotation(text: str) -> tuple[str, str]:
    """Split `100 (10x faster)` or `13.4†` into the number and the text around it."""
    match = re.fullmatch(r"([≈~<>]?) ?(\d[^(*†‡^]*+)([(*†‡^].*)?", text)
    return (match[2].strip(), match[1] + (match[3] or "")) if match else (text, "")


def split_spread(text: str) -> tuple[str, str]:
    """Split `4.20 ± 0.03` into the value and the spread."""
    value, *spread = re.split(r"±|\+/?-", text, maxsplit=1)
    return value.strip(), "".join(spread).strip()


def parse_number(text: str, name: str) -> float | None:
    """Parse a non-negative value. Such values are below 1,000, so a comma is a decimal comma."""
    if not normalize_name(text):
        return None
    if normalize_name(text) in _NOT_A_NUMBER:
        return math.nan
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        raise InputError(f"{name} must be a number, not {text!r}") from None
    if number < 0:
        raise InputError(f"{name} must not be negative, but is {text}")
    return number


def parse_fraction(text: str, name: str) -> float | None:
    """Parse `0.05` or `5%`."""
    number = parse_number(text.removesuffix("%"), name)
    return number / 100 if number is not None and text.endswith("%") else number


def parse_number_list(text: str, name: str) -> tuple[float, ...] | None:
    try:
        return tuple(map(float, text.strip("[]").replace(",", ".").split())) or None
    except ValueError:
        raise InputError(f"{name} must be a space-separated list of numbers") from None


def parse_count(text: str, name: str, has_decimal_comma: bool = False) -> int:
    """Parse a positive integer, with optional thousands separators or a `k` suffix."""
    digits = re.sub(r"(?<=\d)[\s'’_](?=\d{3})", "", text.lower())
    decimal, grouping = ",." if has_decimal_comma else ".,"
    if re.fullmatch(rf"[1-9]\d{{0,2}}[{decimal}]\d{{3}}", digits):
        raise InputError(f"{name} is {text}, which is ambiguous; write it without separators")
    digits = re.sub(rf"(?<=\d)[{grouping}](?=\d{{3}}(?!\d))", "", digits).replace(",", ".")
    try:
        number = float(digits.removesuffix("k")) * (1000 if digits.endswith("k") else 1)
    except ValueError:
        number = math.nan
    if not (number >= 1 and number.is_integer()):
        raise InputError(f"{name} must be a positive integer, not {text!r}")
    return int(number)
