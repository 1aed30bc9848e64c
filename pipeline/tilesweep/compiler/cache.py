"""Build products on disk, named by a digest of everything that went into them."""

import contextlib
import hashlib
import io
import json
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path

from tilesweep.files import write_atomically

FORMAT = 1


def cache_root() -> Path:
    if chosen := os.environ.get("TILESWEEP_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tilesweep"


def digest(*ingredients: object) -> str:
    return hashlib.sha256(json.dumps([FORMAT, *ingredients], sort_keys=True).encode()).hexdigest()


def load(key: str) -> dict[str, bytes] | None:
    """The stored parts, or None if the entry is absent or fails its checksum."""
    try:
        stored = _path(key).read_bytes()
    except OSError:
        return None
    checksum, archive = stored[:32], stored[32:]
    if hashlib.sha256(archive).digest() != checksum:
        return None
    with zipfile.ZipFile(io.BytesIO(archive)) as parts:
        return {name: parts.read(name) for name in parts.namelist()}


def store(key: str, parts: Mapping[str, bytes]) -> None:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    # A full or read-only cache costs a rebuild next time, and nothing else.
    with contextlib.suppress(OSError):
        write_atomically(_path(key), hashlib.sha256(buffer.getvalue()).digest() + buffer.getvalue())


def _path(key: str) -> Path:
    return cache_root() / "builds" / key[:2] / key
