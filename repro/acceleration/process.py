"""Interpreter and runtime settings for the processes that ddim-repro owns."""

import atexit
import gc
import os

from repro.acceleration.memory import retain_freed_memory


def tune_process() -> None:
    """Call it before torch is imported, because OpenMP reads its settings once."""
    retain_freed_memory()
    # OpenMP's long default spin makes small operations four times slower beside a busy process,
    # and no spin makes them a third slower on an idle machine.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "5000")
    # Full collections of the objects of torch and diffusers take a quarter of a short job, during
    # the imports and at exit.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)
