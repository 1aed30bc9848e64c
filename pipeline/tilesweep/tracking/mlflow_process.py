"""A worker that does all the talking to MLflow.

Importing MLflow takes seconds of CPU, changes logging and reads the environment, and a call to it can
hang. In a process of its own it loads while the kernel is validated, and can be killed.
"""

import contextlib
import gc
import os
import sys
import time
from pathlib import Path
from typing import Any

from tilesweep.errors import TilesweepError
from tilesweep.tracking.destination import Destination, mlflow_environment, without_secrets
from tilesweep.worker import Worker, WorkerDied, WorkerTimeout, worker

LOCK_PATIENCE_S = 10.0  # for another writer of a SQLite store
CALL_LIMIT_S = 120.0  # for one request, MLflow's import included


class Undelivered(TilesweepError):
    """The store could not be written."""

    def __init__(self, reason: str, wasted_s: float = 0) -> None:
        super().__init__(reason)
        self.wasted_s = wasted_s


class _MlflowProcess:
    def __init__(self) -> None:
        self._inodes: dict[Path | None, int | None] = {}  # of the SQLite files that it has open

    def start_early(self) -> None:
        """Before it is known where results go, or whether they go anywhere."""
        self._worker().post(_load)

    def warm_up(self, to: Destination) -> None:
        self._worker_for(to).post(_open, to, mlflow_environment())

    def call(self, to: Destination, method: str, *arguments: Any) -> Any:
        """Of a `Store`."""
        try:
            return self._worker_for(to).call(
                _call, to, LOCK_PATIENCE_S, method, arguments, timeout=CALL_LIMIT_S
            )
        except WorkerTimeout as silence:
            raise Undelivered(str(silence), CALL_LIMIT_S) from None
        except WorkerDied:
            raise Undelivered("the process that writes to MLflow died") from None
        finally:
            if inode := _inode(to.file):
                self._inodes[to.file] = inode

    def _worker(self) -> Worker:
        # Without our own search path, on which a user's files could stand in for MLflow's.
        return worker("mlflow", {"PYTHONPATH": "", **mlflow_environment()}, background=True)

    def _worker_for(self, to: Destination) -> Worker:
        # MLflow keeps its connections, even to a file that has since been deleted or replaced.
        if to.file in self._inodes and self._inodes[to.file] != _inode(to.file):
            self._worker().stop()
            self._inodes.clear()
        return self._worker()


def _inode(file: Path | None) -> int | None:
    with contextlib.suppress(OSError):
        return file.stat().st_ino if file else None
    return None


mlflow_process = _MlflowProcess()
_stores: dict[Destination, Any] = {}  # this and the rest are in the worker


def _load() -> Any:
    # MLflow loads these if it can, and tracks without them. That and the collector are half its import.
    sys.modules.update(dict.fromkeys(("numpy", "pandas", "scipy", "polars", "pyarrow")))  # type: ignore[arg-type]
    if "mlflow" not in sys.modules:
        gc.disable()
    from tilesweep.tracking import store

    if not gc.isenabled():
        gc.freeze()
        gc.enable()
    return store


def _open(to: Destination, environment: dict[str, str] | None = None) -> Any:
    os.environ.update(environment or {})  # hydra.job.env_set may have added credentials since it started
    if to not in _stores:
        _stores[to] = _load().Store(to)
    return _stores[to]


def _call(to: Destination, patience: float, method: str, arguments: tuple[Any, ...]) -> Any:
    started = time.monotonic()
    try:
        store, started = _load(), time.monotonic()
        if to.file:
            store.wait_until_free(to.file, patience)
        return getattr(_open(to), method)(*arguments)
    except Exception as error:
        _stores.pop(to, None)
        raise Undelivered(_reason(error), time.monotonic() - started) from None


def _reason(error: BaseException) -> str:
    """The innermost cause, which is the short one: "Connection refused", "database is locked"."""
    while cause := error.__cause__ or (None if error.__suppress_context__ else error.__context__):
        error = cause
    text = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
    return without_secrets(text.splitlines()[0])[:200]
