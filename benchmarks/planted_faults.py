"""Injects each known bug into a copy of the checkout, and prints the first test that fails.

python benchmarks/planted_faults.py
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
FAULTS = {
    "a wrong previous timestep": (
        "repro/diffusion/schedule.py",
        "list(pairwise([*alpha_bar[descending].tolist(), 1.0]))",
        "[(alpha_bar[t], alpha_bar[t - 1] if t else 1.0) for t in descending]",
    ),
    "linear for quadratic, in the code": (
        "repro/diffusion/schedule.py",
        'if spacing == "linear" or steps == T:',
        "if True:",
    ),
    "linear for quadratic, in the config": ("config.yaml", "spacing: quadratic", "spacing: linear"),
    "a clamp in the η rows": ("repro/diffusion/sampler.py", 'if eta == "hat":', "if True:"),
    "raw for EMA weights, from a training": (
        "repro/training/run.py",
        'load_state_dict(state["ema"])',
        'load_state_dict(state["unet"])',
    ),
    "raw for EMA weights, from a checkpoint": (
        "repro/models/checkpoints.py",
        "candidates = ema_prefixes or prefixes",
        "candidates = prefixes[:1]",
    ),
    "truncation for rounding": ("repro/diffusion/pixels.py", ".round()", ".floor()"),
}
# The test files that are most likely to fail run first, to save time.
PRIORITY_TESTS = ["sampler", "config", "sample_command", "training", "models"]
# These files detect any edit to the hashed source, whether it is a bug or not.
TEST_FILTER = "not test_revisions and not test_cache_keys and not test_formats"


def find_failed_test(tests: list, checkout: Path) -> str | None:
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-x", "-q", "--tb=no", "-k", TEST_FILTER, *tests],
        cwd=checkout,
        env=os.environ | {"PYTHONPATH": str(checkout), "PYTHONDONTWRITEBYTECODE": "1"},
        capture_output=True,
        text=True,
    )
    if result.returncode == 0:
        return None
    failed = re.search(r"^FAILED (\S+::\w+)", result.stdout, re.M)
    assert failed, f"pytest exited without a failed test:\n{result.stdout}"
    return failed[1]


def run_tests_with_fault(file: str, original: str, replacement: str) -> str | None:
    with tempfile.TemporaryDirectory() as directory:
        checkout = Path(directory)
        for name in subprocess.check_output(["git", "ls-files"], cwd=ROOT, text=True).splitlines():
            (checkout / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, checkout / name, follow_symlinks=False)
        text = (checkout / file).read_text()
        assert text.count(original) == 1, f"{file} does not contain exactly one {original!r}"
        (checkout / file).write_text(text.replace(original, replacement))
        tests = [checkout / "tests" / f"test_{name}.py" for name in PRIORITY_TESTS]
        tests += sorted(set(checkout.glob("tests/test_*.py")) - set(tests))
        if failed := find_failed_test(tests, checkout):
            (checkout / file).write_text(text)
            assert not find_failed_test([failed], checkout), (
                f"{failed} also fails without the fault"
            )
    return failed and failed.partition("::")[2]


if __name__ == "__main__":
    print("| planted fault | first test to fail |\n|---|---|")
    failed_tests = []
    for name, edit in FAULTS.items():
        failed_tests.append(run_tests_with_fault(*edit))
        print(f"| {name} | `{failed_tests[-1]}` |", flush=True)
    sys.exit(None in failed_tests)
