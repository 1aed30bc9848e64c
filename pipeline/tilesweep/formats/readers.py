"""What a GGUF or safetensors file holds, and rows of it, through the packages of those names."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilesweep.errors import InputError


@dataclass(frozen=True)
class Stored:
    """One tensor of a file."""

    path: Path
    name: str
    shape: tuple[int, ...]  # outermost first
    format: str  # the file's own name for it, in lower case
    offset: int | None = None  # of a GGUF tensor's bytes; safetensors finds its own


def list_tensors(path: Path) -> tuple[Stored, ...]:
    try:
        status = path.stat()
        return _list_once(path, status.st_size, status.st_mtime_ns)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None


def read_gguf_rows(path: Path, offset: int, row_bytes: int, rows: range) -> NDArray[np.uint8]:
    """The reader gave the offset once; opening it again would parse the whole tokenizer again."""
    size = len(rows) * row_bytes
    try:
        data = np.fromfile(path, np.uint8, size, offset=offset + rows.start * row_bytes)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    if len(data) < size:
        raise InputError(f"{path} is truncated: it has become shorter since it was opened")
    return data.reshape(len(rows), row_bytes)


def read_safetensors_rows(path: Path, name: str, rows: range) -> NDArray[Any]:
    import ml_dtypes  # noqa: F401  (teaches NumPy, and so safetensors, the name bfloat16)
    import safetensors

    try:
        with safetensors.safe_open(path, "numpy") as file:
            return np.asarray(file.get_slice(name)[rows.start : rows.stop])
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"cannot read {name} from {path}: {error}") from None


@functools.lru_cache(maxsize=256)
def _list_once(path: Path, size: int, modified: int) -> tuple[Stored, ...]:
    with path.open("rb") as file:
        start = file.read(16)
    if start.startswith(b"GGUF"):
        return _list_gguf(path)
    if start[8:9] == b"{":
        return _list_safetensors(path)
    if start.startswith(b"version https://"):
        raise InputError(f"{path} is a Git LFS pointer, not the model; run `git lfs pull`")
    raise InputError(f"{path} is {'neither a GGUF nor a safetensors file' if size else 'empty'}")


def _list_gguf(path: Path) -> tuple[Stored, ...]:
    import gguf

    try:
        reader = gguf.GGUFReader(path)
    except (ValueError, IndexError, KeyError, OverflowError) as error:
        raise InputError(f"{path} is a truncated or damaged GGUF file ({str(error)[:120]})") from None
    if reader.endianess is not gguf.GGUFEndian.LITTLE:
        raise InputError(f"{path} is a big-endian GGUF file; only little-endian ones are read")
    return tuple(
        Stored(path, t.name, tuple(t.shape.tolist()[::-1]), t.tensor_type.name.lower(), int(t.data_offset))
        for t in reader.tensors
    )


def _list_safetensors(path: Path) -> tuple[Stored, ...]:
    import safetensors

    try:
        with safetensors.safe_open(path, "numpy") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118  (not a dict)
            return tuple(
                Stored(path, name, tuple(each.get_shape()), each.get_dtype().lower())
                for name, each in slices.items()
            )
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is a truncated or damaged safetensors file ({error})") from None
