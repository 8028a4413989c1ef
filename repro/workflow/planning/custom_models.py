"""Identifies a model as code before the job graph is built, because its keys depend on it.

The model runs in a child process, so the launcher imports no torch and survives a crash.
"""

import os
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from repro.acceleration.gpus import VISIBLE_DEVICES_VARIABLE
from repro.core.architectures import PAPER_CHANNELS, PAPER_SHAPES, build_unet_config
from repro.core.errors import SamplingError, wrap_custom_errors
from repro.core.types import Record
from repro.models.custom_code import CustomFunction
from repro.models.spec import PAPER_SCHEDULER, ModelSpec
from repro.storage.files import compute_fingerprint, read_optional_record

PROBE_RECORD = "probe.json"  # beside the model's record
_PROBE_TIMEOUT_SECONDS = 3600
# Limits on the relative difference of two probes' outputs. The first two decide whether samples are
# reused, so they admit only float32 rounding. The last admits the rounding of 16-bit formats.
_SAME_ENVIRONMENT_TOLERANCE, _OTHER_ENVIRONMENT_TOLERANCE, _JOB_TOLERANCE = 1e-6, 1e-4, 0.05


class CustomModel(BaseModel):
    function: CustomFunction
    probe: Record  # the result of `probe_model`, or only a `failure`

    @property
    def failure(self) -> str | None:
        return self.probe.get("failure")

    def is_same_model(self, probe: Record) -> bool:
        """Compare a job's probe. On other hardware, computed weights may be rounded differently."""
        if probe["hardware"] == self.probe["hardware"] and probe["state"] != self.probe["state"]:
            return False
        return _compute_difference(probe, self.probe) <= _JOB_TOLERANCE


def inspect_custom_model(
    source: str, shape: tuple[int, ...] | None, work: Path, uses_cpu: bool
) -> tuple[str, ModelSpec, CustomModel]:
    """Return the model's key, a spec for the cost estimate, and what its jobs need."""
    function = CustomFunction.find(source, work)
    probe = _probe_in_child_process(function, shape, uses_cpu)
    network_shape = probe.get("image_shape") or shape or PAPER_SHAPES["cifar10"]
    unet = build_unet_config(network_shape, PAPER_CHANNELS["cifar10"]) | probe.pop("unet", {})
    spec = ModelSpec(unet, PAPER_SCHEDULER | {"trained_betas": probe.pop("betas", None)})
    if "failure" in probe:
        key = compute_fingerprint(function.key, probe)
    else:
        probe["exact_key"] = compute_fingerprint(function.key, probe["state"], network_shape)
        probe = _find_stored_probe(work, probe) or probe
        key = compute_fingerprint(probe["exact_key"], probe["outputs"])
    return key, spec, CustomModel(function=function, probe=probe)


def _probe_in_child_process(
    function: CustomFunction, shape: tuple[int, ...] | None, uses_cpu: bool
) -> Record:
    from repro.acceleration.isolation import Worker, WorkerError

    try:
        with Worker() as worker:
            return worker.call(
                _run_probe, function, shape, uses_cpu, timeout=_PROBE_TIMEOUT_SECONDS
            )
    except WorkerError as error:
        return {"failure": f"{function.name} cannot be loaded: {error}"}


def _run_probe(function: CustomFunction, shape: tuple[int, ...] | None, uses_cpu: bool) -> Record:
    if uses_cpu:
        os.environ[VISIBLE_DEVICES_VARIABLE] = ""
    from repro.models.custom_denoiser import load_custom_model
    from repro.models.probing import probe_model

    try:
        with wrap_custom_errors(function.name, "cannot be loaded"):
            model = load_custom_model(function, shape)
            probe = probe_model(model)
    except SamplingError as error:
        return {"failure": str(error)}
    betas = 1 - model.alpha_bar / np.append(1, model.alpha_bar[:-1])
    cost_keys = model.unet_config.keys() & {"block_out_channels", "layers_per_block"}
    unet = {key: model.unet_config[key] for key in cost_keys}
    return probe | {"betas": betas.tolist(), "unet": unet}


def _find_stored_probe(work: Path, probe: Record) -> Record | None:
    """Return the probe of an earlier run that differs from `probe` only by rounding."""
    for path in sorted(work.glob(f"loaded/*/{PROBE_RECORD}")):
        if (stored := read_optional_record(path)).get("exact_key") == probe["exact_key"]:
            is_same = all(stored[key] == probe[key] for key in ("hardware", "threads", "torch"))
            tolerance = _SAME_ENVIRONMENT_TOLERANCE if is_same else _OTHER_ENVIRONMENT_TOLERANCE
            if _compute_difference(probe, stored) <= tolerance:
                return stored
    return None


def _compute_difference(probe: Record, expected_probe: Record) -> float:
    outputs, expected = np.array(probe["outputs"]), np.array(expected_probe["outputs"])
    return float(np.linalg.norm(outputs - expected) / max(1e-30, float(np.linalg.norm(expected))))
