"""Reading an MLflow SQLite store without importing MLflow, which would cost each test process seconds."""

import contextlib
import http.client
import os
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote, urlparse

import psutil

from tilesweep.tracking.destination import mlflow_environment


def runs_in(file, kind="config"):
    with contextlib.closing(sqlite3.connect(file)) as store:
        runs = []
        query = "SELECT run_uuid, name, status, artifact_uri FROM runs ORDER BY start_time, name"
        for run_id, name, state, artifacts in store.execute(query).fetchall():
            rows = {
                table: store.execute(
                    f"SELECT key, value FROM {table} WHERE run_uuid = ?", [run_id]
                ).fetchall()
                for table in ("params", "metrics", "tags")
            }
            values = {table: dict(pairs) for table, pairs in rows.items()}
            if values["tags"]["kind"] == "config":
                assert len(values["metrics"]) == len(rows["metrics"]), "a metric was logged twice"
            folder = Path(unquote(urlparse(artifacts).path))
            runs.append(SimpleNamespace(id=run_id, name=name, state=state, artifacts=folder, **values))
    return [run for run in runs if run.tags["kind"] == kind]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)


def is_healthy(port):
    with (
        contextlib.suppress(OSError),
        contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as link,
    ):
        link.request("GET", "/health")
        return link.getresponse().status == 200
    return False


@contextlib.contextmanager
def mlflow_server(folder, port):
    """A real one on loopback, with its store at `folder/mlflow.db`."""
    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--workers", "1", "--backend-store-uri", f"sqlite:///{folder}/mlflow.db"]
    environment = {**mlflow_environment(), "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with subprocess.Popen(command, cwd=folder, env=environment, start_new_session=True) as server:
        try:
            wait_for(lambda: is_healthy(port))
            yield f"http://127.0.0.1:{port}"
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False
