"""The types and constants that configs, tables and commands share, and their parsers."""

import math
import re
from enum import StrEnum
from typing import Any, Literal, NamedTuple, cast, get_args

from repro.core.errors import InputError

Record = dict[str, Any]  # a JSON object
Eta = float | Literal["hat"]
RowName = Eta | str  # a row of the table: η, "hat", or the name of another sampler
Spacing = Literal["linear", "quadratic"]
SpacingOrTimesteps = Spacing | list[int]
Precision = Literal["auto", "float32", "tf32", "bfloat16", "float16"]
InceptionPrecision = Literal["auto", "float32", "tf32", "float16"]
Implementation = Literal["auto", "triton", "compiled", "eager"]

PAPER_SAMPLES = 50_000
# The sample count at each screening round.
SCREENING_ROUNDS = (1000, 2000, 5000, 10_000)
MAX_SEED = 2**32 - 1
# Text copied from a PDF has the modifier letter U+02C6 instead of a combining accent.
_HAT_SPELLINGS = {"hat", "sigmahat", "hatsigma", "σhat", "hatσ", "σ", "sigma", "σˆ", "ˆσ"}
DDIM, DPM_SOLVER, UNIPC = "DDIM", "DPM-Solver++", "UniPC"
BASELINE = "baseline"  # the label of `datasets.NAME.model` among several models
AS_GIVEN = "as given"  # the precision and the backend of a model as code
HUB_MODEL = "google/ddpm-cifar10-32"  # public raw weights, which the finetune preset starts from
INCEPTION_2015 = "inception-2015-12-05"  # the network that defines FID
INCEPTION_FEATURES = 2048  # the dimension of its pool features
MODEL_RECORD = "provenance.json"  # beside a saved model's diffusers files


class Weights(StrEnum):
    """The origin of the weights that generated a cell's samples."""

    EMA = "authors' EMA"
    RAW = "authors' raw"
    UNAVERAGED = "raw"  # a training checkpoint's weights without an EMA, whoever trained them
    RETRAINED = "retrained"  # the paper's network, data and recipe
    FINE_TUNED = "fine-tuned"  # trained from existing weights
    OTHER = "other"


class Reference(StrEnum):
    """The kind of reference set that a cell was scored against."""

    TRAINING_SET = "training set"
    OTHER_RESIZE = "training set, another resize"  # such as pytorch-fid's
    UNVERIFIED = "unverified"  # possibly the paper's reference, but not verifiable
    OTHER = "other"


class Cell(NamedTuple):
    eta: RowName
    steps: int

    @property
    def sampler(self) -> str | None:
        """The sampler's name, or None for the paper's η and σ̂ rows."""
        return self.eta if isinstance(self.eta, str) and self.eta != "hat" else None

    def __str__(self) -> str:
        return f"{format_row_label(self.eta)}, S = {self.steps}"


def normalize_name(text: str) -> str:
    """Return `text` in lower case, without spaces, combining accents or punctuation."""
    return re.sub(r"[\W_]", "", text.casefold())


def normalize_dataset_name(name: str) -> str:
    """Map spellings such as `CIFAR-10` and `CelebA 64` to built-in names. Keep other names."""
    match = re.fullmatch(
        r"(cifar10)(?:32(?:[x×]?32)?)?|(celeba)(?:64(?:[x×]?64)?)?", normalize_name(name)
    )
    return (match[1] or match[2]) if match else name


def is_sigma_hat(text: str) -> bool:
    return normalize_name(text) in _HAT_SPELLINGS


def parse_eta(value: object) -> Eta:
    if isinstance(value, str) and is_sigma_hat(value):
        return "hat"
    try:
        eta = float(str(value))
    except ValueError:
        raise InputError(f"eta must be a number or 'hat', not {value!r}") from None
    if not 0 <= eta < math.inf:
        raise InputError(f"eta must be finite and not negative, but is {value}")
    return abs(eta)  # -0.0 would have a different cache key from 0.0


def parse_spacing(value: object, setting_name: str = "spacing") -> SpacingOrTimesteps:
    """Accept a spacing's name, or timesteps as a list or as text such as `0,500` or `[0 500]`."""
    text = " ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    for name in get_args(Spacing):
        if text.lower() == name:
            return cast(Spacing, name)
    numbers = text.strip().strip("[]").replace(",", " ").split()
    if not (numbers and all(re.fullmatch("[0-9]{1,9}", number) for number in numbers)):
        raise InputError(
            f"{setting_name} must be 'linear', 'quadratic' or a list of timesteps, "
            f"not {text[:60]!r}"
        )
    return sorted(map(int, numbers))


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def format_spacing(spacing: SpacingOrTimesteps) -> str:
    return spacing if isinstance(spacing, str) else f"[{' '.join(map(str, spacing))}]"


def is_function_name(text: str) -> bool:
    """Return whether `text` has the form `module:function`."""
    module, _, function = text.partition(":")
    return all(part.isidentifier() for part in [*module.split("."), function])


def reject_python_path(text: str) -> None:
    """Raise if `text` is a path such as `net.py` or `net.py:load`, instead of `module:function`."""
    if match := re.fullmatch(r"(?:.*/)?([^/]+)\.py(?::+(\w+))?", text):
        raise InputError(
            f"{text} names a Python file; write {match[1]}:{match[2] or 'FUNCTION'}, "
            "with that file in the current directory or on PYTHONPATH"
        )


def parse_sampler(value: object) -> str:
    if is_function_name(text := str(value).strip()):
        return text  # stored plans may contain `net.py:f`, which `CustomFunction.find` rejects
    reject_python_path(text)
    solver_names = {"dpmsolver++": DPM_SOLVER, "dpmsolverpp": DPM_SOLVER, "unipc": UNIPC}
    if name := solver_names.get(re.sub(r"[-_ ]", "", text.lower())):
        return name
    raise InputError(f"sampler must be {DPM_SOLVER}, {UNIPC} or module:function, not {value!r}")


def format_row_label(row: RowName) -> str:
    if row == "hat":
        return "σ̂"
    return row if isinstance(row, str) else f"η = {row}"


def get_row_sort_key(row: RowName) -> tuple[float, str]:
    """Sort rows as the paper does: by η, then σ̂. Other samplers follow by name."""
    return (math.inf, "" if row == "hat" else row) if isinstance(row, str) else (row, "")
