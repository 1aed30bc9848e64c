"""Small NumPy helpers, chosen for their low cost on short arrays."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

WARP = 32


@cache
def chunk(width: int) -> np.dtype[Any]:
    """The dtype that moves `width` raw bytes as one element."""
    return np.dtype(f"u{width}" if width in (1, 2, 4, 8) else f"V{width}")


def as_bytes(data: Array) -> Array:
    """[n] of any dtype -> [n, itemsize] of uint8."""
    return np.ascontiguousarray(data).view(np.uint8).reshape(len(data), -1)


def every(mask: Array) -> bool:
    return bool(np.count_nonzero(mask) == mask.size)


def some(mask: Array) -> bool:
    return bool(np.count_nonzero(mask))


def first(mask: Array) -> int:
    """The index, along axis 0, of the first true element."""
    return int(np.nonzero(mask)[0][0])


def run_starts(values: Array) -> Array:
    """True where an element differs from the one before it."""
    starts = np.empty(len(values), np.bool_)
    starts[:1] = True
    np.not_equal(values[1:], values[:-1], out=starts[1:])
    return starts


def distinct(values: Array) -> Array:
    ordered = np.sort(values, axis=None)
    return ordered[run_starts(ordered)]


def partition(keys: Array) -> list[tuple[int, Array]]:
    """Each distinct key, in ascending order, with the positions that hold it."""
    order = np.argsort(keys, kind="stable")
    ordered = keys[order]
    starts = run_starts(ordered).nonzero()[0].tolist()
    ends = [*starts[1:], len(keys)]
    return [(int(ordered[start]), order[start:end]) for start, end in zip(starts, ends, strict=False)]


def grown(array: Array, length: int) -> Array:
    """`array`, extended with zeros along axis 0 to hold at least `length` rows."""
    if length <= len(array):
        return array
    larger = np.zeros((max(length, 2 * len(array)), *array.shape[1:]), array.dtype)
    larger[: len(array)] = array
    return larger


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
