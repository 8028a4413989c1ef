"""The FID values of the paper's Table 1, and the protocol that measured them."""

import csv
import re
from pathlib import Path

from repro.core.types import PAPER_SAMPLES, Cell, parse_eta
from repro.diffusion.schedule import PAPER_T

SAMPLES = PAPER_SAMPLES
SPACING = {"cifar10": "quadratic", "celeba": "linear"}
IMAGE_SIDE = {"cifar10": 32, "celeba": 64}
REFERENCE_COUNT = {"cifar10": 50_000, "celeba": 162_770}

# Twelve of thirteen independent reruns of the CIFAR10 checkpoint lie within 3% of the paper,
# and every known mistake deviates by 18% or more. RETRAINED_TOLERANCE is a heuristic.
TOLERANCE, RETRAINED_TOLERANCE = 0.05, 0.10
# The one rerun of the thirteen that disagrees with the paper.
DISPUTED_RERUN = {("cifar10", Cell("hat", 10)): 278.67}
# From issues 7, 17 and 19 of github.com/ermongroup/ddim.
CONTRARY_EVIDENCE = {
    "celeba": "independent reruns contradict the paper's CelebA values, for no known reason: the "
    "authors' checkpoint measured 5.83 (expected 3.51), 10.13 (expected 6.53) and 5.88 "
    "(expected 3.26), and the best retrained model measured 4.5"
}


def _read_paper_fids() -> dict[tuple[str, Cell], float]:
    header, *rows = csv.reader(Path(__file__).with_name("table1.csv").read_text().splitlines())
    return {
        (dataset_name, Cell(parse_eta(eta), int(steps))): float(fid)
        for dataset_name, eta, *fids in rows
        for steps, fid in zip(header[2:], fids, strict=True)
    }


FID = _read_paper_fids()


def is_paper_spacing(dataset_name: str, steps: int, spacing: str) -> bool:
    return spacing == SPACING[dataset_name] or (steps == PAPER_T and not is_timestep_list(spacing))


def is_timestep_list(spacing: str) -> bool:
    """Return whether `spacing` is an explicit list, such as `[0 111 222]`."""
    return bool(re.fullmatch(r"\[\d[\d, ]*\]", spacing))
