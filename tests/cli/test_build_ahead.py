"""A long sweep's later configs are compiled beside it."""

import os
from types import SimpleNamespace

import pytest

from tilesweep.cli import build_ahead
from tilesweep.cli.build_ahead import BuildAhead
from tilesweep.cli.launch import PLAIN
from tilesweep.config.compose import Composer
from tilesweep.tracking.destination import Destination
from tilesweep.tracking.mlflow_process import _MlflowProcess
from tilesweep.worker import worker

SWEEP = ["kernel=gemv", "executor=emulator", "problem.m=1", "problem.n=16,32,48", "problem.k=64"]


def test_it_builds_backwards_until_it_meets_the_sweep(tmp_path, monkeypatch):
    built = []
    monkeypatch.setattr(build_ahead, "build", lambda plan: built.append(plan.op.n))
    (tmp_path / "0").mkdir()
    BuildAhead(Composer(SWEEP).arguments, PLAIN.job, tmp_path).build_backwards()
    assert built == [48, 32]


def test_a_timed_run_ends_it_for_good(tmp_path):
    ahead = BuildAhead(Composer(SWEEP).arguments, PLAIN.job, tmp_path)
    emulated, timed = (SimpleNamespace(planned=1, placement=SimpleNamespace(measures=x)) for x in (0, 1))
    ahead.beside(emulated)
    process = worker("builder")._process
    ahead.beside(timed)
    ahead.beside(emulated)
    assert process.poll() is not None and worker("builder")._process is None


@pytest.mark.slow
def test_its_process_fills_the_build_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TILESWEEP_CACHE_DIR", str(tmp_path / "cache"))
    ahead = BuildAhead(Composer(SWEEP).arguments, PLAIN.job, tmp_path)
    monkeypatch.setattr(os, "nice", abs)  # or on a busy machine it would wait for minutes
    ahead.beside(SimpleNamespace(planned=1, placement=SimpleNamespace(measures=False)))
    assert worker("builder")._process.wait(120) == 0 and list(tmp_path.glob("cache/builds/*/*"))
    ahead.close()


def test_an_early_mlflow_process_is_kept_and_learns_of_later_variables(tmp_path, monkeypatch):
    """Libraries set some as they are imported, and a restart would cost every command a second."""
    (mlflow := _MlflowProcess()).start_early()
    early = mlflow._worker()._process
    monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", "late")
    mlflow.warm_up(Destination.of(tmp_path))
    assert mlflow._worker().call(os.getenv, "MLFLOW_TRACKING_USERNAME", timeout=120) == "late"
    assert mlflow._worker()._process is early
    mlflow._worker().stop()
