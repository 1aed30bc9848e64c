"""The documented install for CUDA 12 drivers, in an environment that borrows the tests' other packages."""

import re
import shlex
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

import pytest

from tilesweep.tracking.result import load_results

PAGE = Path(__file__).parents[1] / "docs" / "install.md"


def packages_of(command):
    line = re.search(rf"^pip {command} (.*)", PAGE.read_text(), re.MULTILINE)[1]
    return [word for word in shlex.split(line) if not word.startswith("-")]


def borrow(packages, left_out):
    """Link the tests' packages in, except those that the new environment has its own of."""
    own = Path(sysconfig.get_path("purelib"))
    dropped = {file.parts[0] for name in left_out for file in metadata.files(name)}
    for entry in own.iterdir():
        if entry.name not in dropped and not (packages / entry.name).exists():
            (packages / entry.name).symlink_to(entry)


@pytest.mark.slow
def test_nvrtc_12_builds_every_kernel_and_each_is_right(tmp_path):
    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    python = tmp_path / "venv" / "bin" / "python"
    wanted = [name for name in packages_of("install") if "cupy" not in name]  # large, and only for a GPU
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", *wanted)
    borrow(next(tmp_path.glob("venv/lib/*/site-packages")), [*packages_of("uninstall"), "cuda-bindings"])

    sweep = [python, "-m", "tilesweep", "-m", "problem=small", "problem.m=8", "tracking.enabled=false"]
    run(*sweep, "kernel=simt,mma,wgmma,gemv", "problem.epilogue=[bias,gelu]")
    run(*sweep, "kernel=mma,gemv", "problem.weights=q8_0", "problem.dtype=bf16")
    results = load_results(tmp_path / "outputs")[0]
    assert [(each.status, each.provenance["compiler"]) for each in results] == [("ok", "NVRTC 12.9")] * 6
