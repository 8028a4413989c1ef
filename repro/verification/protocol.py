"""Recognize the values of the columns that describe how a cell was measured.

This is an allowlist. A value that matches no pattern here is reported as unrecognized, which
prevents its cell from passing and leaves the corresponding `Row` field unset.
"""

import math
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, get_args

from repro.core.errors import InputError
from repro.core.types import HUB_MODEL, INCEPTION_2015, Cell, Precision, Reference, Weights
from repro.diffusion.schedule import PAPER_T
from repro.verification import paper
from repro.verification.numbers import parse_count
from repro.verification.records import Entry
from repro.verification.verdict import FID_METRIC, PIXEL_METRIC, UnrecognizedValue

_TRUE, _FALSE = r"true|yes|on|1(\.0)?|✓", r"false|no|off|none|0(\.0)?|✗"
_ABSENT = rf"{_FALSE}|[-–—]|n/?an?|null"
_SUCCESS = r"ok|done|success(ful)?|succeeded|finished|completed?|pass(ed)?"
_NUMBER = r"\d+([.,]\d+)?"
_FLOAT_FORMAT = "|".join([r"(torch\.)?(fp|bf|b?float)(16|32|64)", *get_args(Precision)])
_EMA = r"(authors?|official|published)?ema(weights|checkpoint)?"
_RAW = r"(authors?)?(raw|non?ema|withoutema)(weights|checkpoint)?"
_DATASET = r"(cifar10|celeba)"
_TRAINING_SET = r"(<dataset>)?train(ing)?(set|split|images)?(<dataset>)?"


def normalize_value(text: str) -> str:
    """Remove case and word separators. Keep other symbols: `-EMA` and `EMA?` are not `EMA`."""
    return re.sub(r"[\s'’]|(?<=[^\W_])[-_](?=[^\W_])", "", text.casefold())


def _build_literal_patterns(values: Iterable[str]) -> dict[str, str | None]:
    return {re.escape(normalize_value(value)): value for value in values}


# role → {pattern of the normalized text: the value of the `Row` field, or None to set no field}.
# <dataset>, <steps>, <side> and <paper_fid> stand for the cell's expected values.
_PATTERNS: dict[str, dict[str, str | None]] = {
    "metric": {r"fid(50k)?↓?": FID_METRIC} | _build_literal_patterns([PIXEL_METRIC]),
    # The authors' code calls them quad and uniform, and diffusers calls the second leading.
    "spacing": {"quad(ratic)?": "quadratic", "linear|uniform|leading": "linear"},
    "weights": _build_literal_patterns(Weights)
    | {_EMA: Weights.EMA, _RAW: Weights.RAW}
    | dict.fromkeys(_build_literal_patterns([HUB_MODEL]), Weights.OTHER),
    "ema": {rf"{_TRUE}|0\.9999": None, _FALSE: Weights.RAW},
    "model": {rf"(<dataset>)?(ddim|ddpm|unet|baseline|{_EMA})|fullprecision|{_FLOAT_FORMAT}": None},
    "model_source": {},
    "initial_weights": _build_literal_patterns([HUB_MODEL, *Weights]),
    "training_images": _build_literal_patterns(Reference) | {_TRAINING_SET: Reference.TRAINING_SET},
    "reference": _build_literal_patterns(Reference)
    | {
        _TRAINING_SET: Reference.TRAINING_SET,
        r"(<dataset>)?test(set|split|images)?(<dataset>)?": "test set",
        rf"{_DATASET}(train(ing)?|test|val(idation)?)(set|split)?": Reference.OTHER,
        "<paper_fid>": None,  # the column is the published value to compare with
    },
    "reference_n": {},
    "inception": _build_literal_patterns([INCEPTION_2015, "other"])
    | {"torchfidelity": INCEPTION_2015},
    "inception_sha256": {},
    "file_format": {
        r"\.?(png|npz|npy|pth?|bmp|ppm|uint8|tensors?|lossless)": "lossless",
        r"\.?jpe?g\(?(q|quality)?=?\d*\)?": "jpeg",
    },
    "clip_sample": {_TRUE: "true", _FALSE: "false"},
    "failure": {rf"{_ABSENT}|{_SUCCESS}": None},
    "status": {rf"{_SUCCESS}|true|yes": None},
    "error": {rf"{_ABSENT}|±?\d+[.,]\d+": None},
    # A model as code runs `as given`, and a fraction is the precision metric.
    "precision": {rf"{_FLOAT_FORMAT}|asgiven|0[.,]\d+": None},
    "resolution": {r"<side>([x×]<side>)?": None},
    "beta_schedule": {"linear": None},
    "prediction_type": {"eps(ilon)?|ε|noise": None},
    "guidance": {rf"{_ABSENT}|1(\.0)?": None},
    "diffusion_steps": {rf"({PAPER_T}|<steps>)(\.0)?": None},
    "setting": {_ABSENT: None},
    # Text beside a number: a speed-up, a difference, or the published value.
    "annotation": {
        rf"\(({_NUMBER}[x×](faster|speedup)?|[-+−↑↓]{_NUMBER}%?|(paper:?)?<paper_fid>)\)": None
    },
    "exported_verdict": {"pass|disputed": None, "notcomparable": Reference.OTHER},
}
PROTOCOL_ROLES = tuple(_PATTERNS)
_FIELD_OF_ROLE = {"ema": "weights", "exported_verdict": "reference"}


def parse_protocol(entries: list[Entry], dataset_name: str, cell: Cell) -> dict[str, Any]:
    """Return the `Row` fields that the protocol columns among `entries` determine."""
    entries = [entry for entry in entries if entry.role in _PATTERNS and entry.text]
    values: dict[str, Any] = {}
    unrecognized = []
    for role, column, text in entries:
        field = _FIELD_OF_ROLE.get(role, role)
        matches = _find_matches(role, normalize_value(text), dataset_name, cell)
        if role == "spacing" and paper.is_timestep_list(text):
            matches = [text]
        if role in ("failure", "metric") and not matches:
            values[field] = text
        # The second condition catches two columns that disagree on one field.
        if not matches or (matches[0] and values.setdefault(field, matches[0]) != matches[0]):
            unrecognized.append(UnrecognizedValue(role, column, text))
    return values | {"unrecognized": tuple(unrecognized) or None}


def _is_training_set_size(text: str, dataset_name: str) -> bool:
    """A run recognizes the training set by its features, even if a few images are missing."""
    with suppress(InputError):
        count = parse_count(text, "reference_n")
        return math.isclose(count, paper.REFERENCE_COUNT.get(dataset_name, count), rel_tol=0.01)
    return False


def _find_matches(role: str, text: str, dataset_name: str, cell: Cell) -> list[str | None]:
    if role == "inception_sha256":
        return [text] if re.fullmatch(r"[0-9a-f]{64}", text) else []
    if role == "reference_n":
        return [None] if _is_training_set_size(text, dataset_name) else []
    expected_values = {
        "dataset": dataset_name if dataset_name in paper.SPACING else None,
        "steps": cell.steps,
        "side": paper.IMAGE_SIDE.get(dataset_name),
        "paper_fid": paper.FID.get((dataset_name, cell)),
    }

    def substitute_placeholder(match: re.Match[str]) -> str:
        value = expected_values[match[1]]
        return "(?!)" if value is None else str(value).replace(".", "[.,]")

    return [
        value
        for pattern, value in _PATTERNS[role].items()
        if re.fullmatch(re.sub(r"<(\w+)>", substitute_placeholder, pattern), text)
    ]
