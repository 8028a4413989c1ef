"""Resolve a record's labels to a row of the paper's table, or to another sampler."""

import re

from repro.core.errors import InputError
from repro.core.types import Eta, RowName, is_sigma_hat, normalize_name, parse_eta
from repro.verification.protocol import normalize_value
from repro.verification.records import Entry

_ETA_ASSIGNMENT = re.compile(r"(?:η|\beta) ?= ?(-?[\d.,]*\d)", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?[\d.,]*\d[.,]?(e[-+]?\d+)?", re.IGNORECASE)
_MISSING_ETA_TEXTS = ("na", "nan", "none")  # in the eta column of a sampler that has no η
# `generalized` and `ddpm_noisy` are the values of --sample_type in the authors' code.
_PAPER_SAMPLER = re.compile(r"(ddim|ddpm)(scheduler|sampler|pipeline)?|generalized|ddpmnoisy")


def split_row_label(text: str, allow_bare_number: bool = True) -> tuple[list[Eta], list[str]]:
    """Split a label such as `0.0 (DDIM)` or `DDIM, η = 0` into η values and sampler names."""
    etas = [parse_eta(value.replace(",", ".")) for value in _ETA_ASSIGNMENT.findall(text)]
    names = []
    for part in re.split(r"[()]|, ", _ETA_ASSIGNMENT.sub("", text)):
        if is_sigma_hat(part := part.strip()):
            etas.append("hat")
        elif allow_bare_number and _NUMBER.fullmatch(part):
            etas.append(parse_eta(part.replace(",", ".")))
        elif part:
            names.append(part)
    return etas, names


def is_paper_sampler(name: str) -> bool:
    return bool(_PAPER_SAMPLER.fullmatch(normalize_value(name)))


def resolve_row_name(entries: list[Entry]) -> tuple[RowName, bool]:
    """Return the row that `entries` name, and whether η = 1 was only inferred from `DDPM`."""
    etas: list[Eta] = []
    names: list[str] = []
    for role, _, text in entries:
        if role not in ("eta", "sampler", "row") or (role == "eta" and not normalize_name(text)):
            continue
        label_etas, label_names = split_row_label(text, allow_bare_number=role != "sampler")
        if role == "eta" and not label_etas and not all(map(is_paper_sampler, label_names)):
            label_names = []
            if normalize_name(text) not in _MISSING_ETA_TEXTS:
                raise InputError(f"eta must be a number or 'hat', not {text!r}")
        etas += label_etas
        names += label_names or ([text] if role == "sampler" and text and not label_etas else [])
    if not all(map(is_paper_sampler, names)):
        suffixes = [f"η = {eta}" for eta in dict.fromkeys(etas) if eta]
        name, *details = [*dict.fromkeys(names), *suffixes]
        return f"{name} ({', '.join(details)})" if details else name, False
    normalized_names = {normalize_value(name) for name in names}
    if "ddpmnoisy" in normalized_names:  # the authors' code then ignores η
        return "hat", False
    is_ddpm = any(name.startswith("ddpm") for name in normalized_names)
    if len(set(etas)) > 1:
        raise InputError(f"the row has two values of eta, {etas[0]} and {etas[-1]}; delete one")
    if etas and is_ddpm and etas[0] not in (1, "hat"):
        raise InputError(f"the sampler is DDPM, but eta is {etas[0]}; set eta to 1 or hat")
    if not etas and not names:
        raise InputError("eta is empty; specify a number, hat, or the name of a sampler")
    return (etas[0], False) if etas else (float(is_ddpm), is_ddpm)
