"""Lists this machine's GPUs without importing torch."""

import os
import shutil
import subprocess
from itertools import takewhile

VISIBLE_DEVICES_VARIABLE = "CUDA_VISIBLE_DEVICES"


def list_visible_gpus() -> list[str]:
    """Return the IDs in `CUDA_VISIBLE_DEVICES` up to the first invalid one, as CUDA does.

    If the variable is unset, return the UUIDs of all GPUs.
    """
    installed = _list_installed_gpus()
    if VISIBLE_DEVICES_VARIABLE not in os.environ:
        return installed

    def is_valid_id(entry: str) -> bool:
        if entry.isdecimal():
            return not installed or int(entry) < len(installed)
        return entry.startswith(("GPU-", "MIG-"))

    entries = (entry.strip() for entry in os.environ[VISIBLE_DEVICES_VARIABLE].split(","))
    return list(dict.fromkeys(takewhile(is_valid_id, entries)))


def _list_installed_gpus() -> list[str]:
    return [value for value in _query_gpus("uuid") if value.startswith("GPU-")]


def query_driver_version() -> str:
    versions = (value for value in _query_gpus("driver_version") if value[0].isdecimal())
    return next(versions, "not found")


def _query_gpus(field: str) -> list[str]:
    if not (executable := shutil.which("nvidia-smi")):
        return []
    command = [executable, f"--query-gpu={field}", "--format=csv,noheader"]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.split()
