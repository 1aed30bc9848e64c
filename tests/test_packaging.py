"""The package works outside the checkout. Its dependencies are borrowed from the tests' own environment."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tilesweep.tracking.result import load_results

ROOT = Path(__file__).parents[1]


def run(*command, cwd):
    done = subprocess.run(
        [str(word) for word in command], cwd=cwd, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("form", ["wheel", "git"])
def test_an_installed_copy_runs_a_sweep(tmp_path, form):
    source, python = tmp_path / "source", tmp_path / "venv" / "bin" / "python"
    for name in ("pipeline", "kernels", "conf"):
        shutil.copytree(
            ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__", "*.egg-info")
        )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    if form == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, cwd=source)  # by way of the sdist
        (requirement,) = tmp_path.glob("*.whl")
    else:
        run("git", "init", cwd=source)
        run("git", "add", ".", cwd=source)
        run(
            "git",
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@example.invalid",
            "commit",
            "-m",
            "all",
            cwd=source,
        )
        requirement = f"git+{source.as_uri()}"

    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=tmp_path)
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement, cwd=tmp_path)
    shutil.rmtree(source)
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    assert str(packages) in run(
        python, "-c", "import tilesweep.kernels as k; print(k.__file__)", cwd=tmp_path
    )
    run(
        python.with_name("tilesweep"),
        "-m",
        "kernel=mma,simt,gemv",
        "problem=small",
        "problem.m=8",
        cwd=tmp_path,
    )
    assert [result.status for result in load_results(tmp_path / "outputs")[0]] == ["ok"] * 3
