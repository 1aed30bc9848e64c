"""Destination: the MLflow store and experiment that results go to."""

import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

from tilesweep.errors import InputError

STORE_NAME = "mlflow.db"
ARTIFACTS_NAME = "mlartifacts"
_SQLITE = "sqlite:///"
_SERVERS = ("http", "https", "databricks")


@dataclass(frozen=True)
class Destination:
    uri: str  # may hold a password: show `str(self)`, and store `key`
    experiment: str
    file: Path | None  # of a SQLite store, absolute
    artifacts: Path | None  # None where a server chooses the place
    key: str

    @classmethod
    def of(cls, output_dir: Path, uri: str | None = None, experiment: str = "tilesweep") -> "Destination":
        """`output_dir` is absolute. A relative SQLite path is taken from the working directory."""
        uri = (uri or os.environ.get("MLFLOW_TRACKING_URI") or "").strip()
        if not experiment.strip():
            raise InputError("tracking.experiment is empty")
        file = _sqlite_file(uri) if uri else output_dir / STORE_NAME
        if file:
            uri = f"{_SQLITE}{file}"
        scheme = uri.partition(":")[0].lower()
        artifacts = None if scheme in _SERVERS else (file.parent if file else output_dir) / ARTIFACTS_NAME
        # The default store keeps its key when the folder moves, and a server when its password changes.
        place = "" if file == output_dir / STORE_NAME else without_secrets(uri).rstrip("/")
        key = hashlib.sha256(os.fsencode(f"{place}\n{experiment}")).hexdigest()[:12]
        return cls(uri, experiment, file, artifacts, key)

    @property
    def is_server(self) -> bool:
        return self.artifacts is None

    def __str__(self) -> str:
        return str(self.file) if self.file else without_secrets(self.uri)


def _sqlite_file(uri: str) -> Path | None:
    if "://" in uri and not uri.startswith(("sqlite:", "file:")):
        return None
    if uri == "databricks":
        return None
    path = uri.removeprefix(_SQLITE)
    if uri.startswith(_SQLITE) and path not in ("", ":memory:"):
        return Path(path).expanduser().resolve()
    raise InputError(
        f"the tracking URI {without_secrets(uri)} is neither a database nor a server; "
        "write sqlite:///PATH/mlflow.db or http://HOST:PORT"
    )


def without_secrets(text: str) -> str:
    """With the user, password and query of each URL in it left out."""
    text = re.sub(r"(?<=://)[^/\s]*@", "", text)
    return re.sub(r"(://[^\s?]*)\?\S*", r"\1", text)


def mlflow_environment() -> dict[str, str]:
    """For a process that imports MLflow. What the user has set stands."""
    return {
        "MLFLOW_DISABLE_TELEMETRY": "true",
        # MLflow's own retries wait minutes for a dead server, and can create a run twice.
        "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
        "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",
        **os.environ,
    }
