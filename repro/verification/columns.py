"""Assign a role to each column of a table, based on the column's name."""

import re
from collections import Counter
from dataclasses import fields

from repro.core.errors import InputError
from repro.core.types import normalize_name
from repro.storage.files import FORMAT_COLUMN
from repro.verification.protocol import PROTOCOL_ROLES
from repro.verification.verdict import Row

# Columns that a run writes and no verdict depends on. They are not reported as ignored.
_PROVENANCE_COLUMNS = (
    "paper_fid verdict reason course kid_spread inception_score_spread weights_sha256 "
    "tensors_sha256 sampler_code sampler_kwargs model_code "
    "backend inception_backend device versions unrecognized"
)
_SYNONYMS = {
    "provenance": _PROVENANCE_COLUMNS,
    "label": "seed run run_name experiment name label config source",
    "eta": "η",
    "steps": "s",
    "n": "samples n_samples num_samples",
    "sampler": "sampler sample_type sampler_name sampling_method sample_method algorithm "
    "method solver scheduler",
    "model": "model_name model_id network architecture arch variant",
    "spacing": "skip_type skip timestep_spacing time_spacing ddim_discretize discretization tau τ",
    "weights": "checkpoint ckpt",
    "ema": "use_ema",
    "reference": "ref split reference_set reference_split ref_set ref_split fid_stats",
    "reference_n": "reference_size ref_n ref_size",
    "file_format": "format image_format img_format save_format extension file_type",
    "clip_sample": "clip clip_denoised clip_x0 clipping clamp",
    "inception": "fid_tool fid_library fid_implementation fid_backend feature_extractor evaluator",
    "failure": "failed crashed exception failure_reason error_message",
    "status": "state success succeeded",
    "precision": "dtype",
    "resolution": "image_size img_size",
    "beta_schedule": "noise_schedule",
    "prediction_type": "parameterization",
    "guidance": "guidance_scale cfg cfg_scale",
    "diffusion_steps": "num_train_timesteps num_diffusion_timesteps",
}
_ROLES = {
    normalize_name(role): role
    for role in (*(field.name for field in fields(Row)), *PROTOCOL_ROLES, FORMAT_COLUMN)
    if role not in ("annotation", "exported_verdict")
} | {normalize_name(name): role for role, names in _SYNONYMS.items() for name in names.split()}
# (pattern, role, secondary role if another column already has `role`), in priority order.
_FALLBACK_ROLES = (
    (r"(n|num)?(ddim|sampling|sample|inference|time)?steps?s?", "steps", "diffusion_steps"),
    (r"nfes?", "steps", "evaluations"),
    (r"(n|num)(images|imgs|generated)|sample(count|size)", "n", ""),
    (r"fid(score|\d+k)|frechetinceptiondistance", "fid", ""),
    (r"ddimeta", "eta", "setting"),
    (r"data|datasetname", "dataset", ""),
)
# Any other column with one of these words in its name is a setting that may change the result.
_SETTING_WORD = re.compile(
    r"sampler|solver|schedul.*|(re)?spacing|skip|weights?|checkpoint|ckpt|ema|clip.*|threshold.*"
    r"|guidance|cfg|quant.*|w?bits?|jpe?g|compress.*|resiz.*|interpolation|crop.*|inception"
    r"|ref(erence)?|split|variance|var|order|truncation|temperature|distill.*|prun.*|conditional"
    r"|quality|fail.*|crash.*|algorithm|method"
)
_MEASUREMENT_WORD = re.compile(r"score|time|seconds|fid|kid|sha256|md5|hash")
_REPEATABLE_ROLES = {*PROTOCOL_ROLES, "provenance", "label", "sampler", "row", ""}


def assign_roles(header: list[str]) -> list[str]:
    """Return the role of each column in `header`, or "" for a column that is ignored."""
    names = [normalize_name(name) for name in header]
    roles = [_ROLES.get(name, "") for name in names]
    unassigned_indices = [index for index, role in enumerate(roles) if not role and names[index]]
    for index in unassigned_indices:
        words = re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", header[index]).lower())
        if any(map(_SETTING_WORD.fullmatch, words)):
            roles[index] = "" if _MEASUREMENT_WORD.fullmatch(words[-1]) else "setting"
    for pattern, role, secondary_role in _FALLBACK_ROLES:
        is_role_assigned = role in roles
        for index in unassigned_indices:
            if re.fullmatch(pattern, names[index]):
                roles[index] = secondary_role if is_role_assigned else role
    return roles


def require_unique_roles(roles: list[str]) -> None:
    for role, count in Counter(roles).items():
        if count > 1 and role not in _REPEATABLE_ROLES:
            raise InputError(f"the header has two columns for {role}; delete or rename one")
