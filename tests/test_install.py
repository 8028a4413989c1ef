"""A wheel contains the complete workflow."""

import os
import subprocess
import sys

from support import ROOT


def test_installed_wheel_plans_demo_for_slurm(tmp_path):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", tmp_path / "site", ROOT], check=True)
    assert not any(path.is_symlink() for path in (tmp_path / "site").rglob("*"))
    result = subprocess.run(
        [tmp_path / "site/bin/ddim-repro", "run", "demo", "--", "--profile", "slurm", "--dry-run"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site")},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert str(tmp_path / "site/repro/workflow/profiles/slurm") in result.stderr
    assert "gpu=1" in result.stdout + result.stderr
