"""Finds a U-Net's state dict in a checkpoint, under any wrapper key or prefix."""

import re
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from repro.core.errors import InputError, wrap_read_errors
from repro.core.limits import MAX_CHECKPOINT_KEY_CHARACTERS, MAX_CHECKPOINT_NETWORKS
from repro.models.layer_names import convert_layer_names
from repro.storage.tensors import load_tensors

# The first tensor of the timestep embedding, in the DDIM authors' names and in diffusers'.
_AUTHORS_ANCHOR, _DIFFUSERS_ANCHOR = "temb.dense.0.weight", "time_embedding.linear_1.weight"
_EMA_KEY = re.compile(r"(?<![a-zA-Z])ema|Ema|EMA|shadow")
_NON_EMA_KEY = re.compile(r"(?<![a-z])(no|non|without)[_-]?ema|online", re.IGNORECASE)
_TRAINER_KEYS = {"losses", "unet", "ema"}

StateDict = dict[str, Tensor]


@dataclass(frozen=True)
class Checkpoint:
    state: StateDict  # in diffusers' names
    has_authors_names: bool
    is_ema: bool
    is_raw: bool  # if neither flag is set, the kind of weights is unknown
    is_from_trainer: bool  # `repro.training` wrote it


def read_checkpoint(path: Path, key: str | None = None) -> Checkpoint:
    """Return the state dict under the dotted `key`. The default is the EMA or the only one."""
    content = load_tensors(path)
    with wrap_read_errors(path):
        tensors = _flatten(content)
        states = _find_state_dicts(tensors)
        states |= _find_shadow_copies(tensors, next(iter(states.values()))) if states else {}
    if not states:
        raise InputError(
            f"{path} is not a DDIM checkpoint: none of its {len(tensors):,} tensors is named "
            f"{_AUTHORS_ANCHOR} or {_DIFFUSERS_ANCHOR}, under any key or prefix"
        )
    is_list = isinstance(content, list | tuple)
    ema_prefixes = list(filter(_is_ema_key, states))
    if is_list and len(content) > 1 and not ema_prefixes:
        # The authors' trainer saves [network, optimizer, epoch, step] and appends the EMA.
        ema_prefixes = [prefix for prefix in states if prefix.startswith(f"{len(content) - 1}.")]
    prefix = _select_prefix(path, list(states), ema_prefixes, key)
    if key is None and not ema_prefixes and (name := next(filter(_is_ema_key, tensors), None)):
        raise InputError(
            f"{path} has EMA tensors in an unknown layout, such as {name}; to use its other "
            f"weights, run `ddim-repro convert --key '{prefix.rstrip('.')}'`"
        )
    names = [str(name) for name in content] if isinstance(content, dict) else []
    has_optimizer = (is_list and len(content) >= 4) or any("optim" in name for name in names)
    is_ema = prefix in ema_prefixes
    return Checkpoint(
        state=convert_layer_names(states[prefix]),
        has_authors_names=_AUTHORS_ANCHOR in states[prefix],
        is_ema=is_ema,
        is_raw=not is_ema and (has_optimizer or bool(ema_prefixes)),
        is_from_trainer=_TRAINER_KEYS.issubset(names),
    )


def _is_ema_key(name: str) -> bool:
    return bool(_EMA_KEY.search(name)) and not _NON_EMA_KEY.search(name)


def _select_prefix(
    path: Path, prefixes: list[str], ema_prefixes: list[str], key: str | None
) -> str:
    if key is None:
        candidates = ema_prefixes or prefixes
    else:
        exact_matches = [prefix for prefix in prefixes if prefix.rstrip(".") == key]
        candidates = exact_matches or [p for p in prefixes if p.startswith(f"{key}.")]
    if len(candidates) != 1:
        raise InputError(
            f"{path} has state dicts under {[prefix.rstrip('.') for prefix in prefixes[:8]]}; "
            "select one with `ddim-repro convert --key`"
        )
    return candidates[0]


def _flatten(content: object) -> StateDict:
    """Return every tensor by its dotted path. The limit also ends a cycle of references."""
    tensors: StateDict = {}
    character_count, pending = 0, [("", content)]
    for prefix, container in pending:
        if not isinstance(container, dict | list | tuple):
            continue
        for key, value in (
            container.items() if isinstance(container, dict) else enumerate(container)
        ):
            character_count += 1
            if isinstance(value, Tensor | dict | list | tuple) and isinstance(key, str | int):
                name = f"{prefix}{key}"
                character_count += len(name)
                if isinstance(value, Tensor):
                    tensors[name.replace("_orig_mod.", "")] = value  # torch.compile's wrapper
                else:
                    pending.append((f"{name}.", value))
            if character_count > MAX_CHECKPOINT_KEY_CHARACTERS:
                raise ValueError(
                    f"its keys are over the limit of {MAX_CHECKPOINT_KEY_CHARACTERS:,} characters"
                )
    return tensors


def _list_prefixes(tensors: StateDict, suffixes: tuple[str, ...]) -> list[str]:
    prefixes = [n.removesuffix(s) for n in tensors for s in suffixes if n.endswith(s)]
    if len(prefixes) > MAX_CHECKPOINT_NETWORKS:
        raise ValueError(f"it is over the limit of {MAX_CHECKPOINT_NETWORKS} networks")
    return prefixes


def _find_state_dicts(tensors: StateDict) -> dict[str, StateDict]:
    """Group the parameters by the longest prefix under which a U-Net starts."""
    prefixes = _list_prefixes(tensors, (_AUTHORS_ANCHOR, _DIFFUSERS_ANCHOR))
    states: dict[str, StateDict] = {prefix: {} for prefix in prefixes}
    for name, tensor in tensors.items():
        prefix = max(filter(name.startswith, prefixes), key=len, default=None)
        # The other tensors are schedules, counters and optimizer state.
        if prefix is not None and name.endswith((".weight", ".bias")):
            states[prefix][name.removeprefix(prefix)] = tensor
    return states


def _find_shadow_copies(tensors: StateDict, network: StateDict) -> dict[str, StateDict]:
    """Return the EMA copies of `network` that were saved without its parameter names."""
    # diffusers' EMAModel and torch-ema keep a list, and latent-diffusion's LitEma removes dots.
    layouts = [
        [f"shadow_params.{index}" for index in range(len(network))],
        [name.replace(".", "") for name in network],
    ]
    states = {}
    for stored_names in layouts:
        for prefix in _list_prefixes(tensors, (stored_names[0],)):
            if all(prefix + name in tensors for name in stored_names):
                values = (tensors[prefix + name] for name in stored_names)
                is_list = stored_names is layouts[0]
                label = f"{prefix}shadow_params." if is_list else prefix
                states[label] = dict(zip(network, values, strict=True))
    return states
