"""An array with one entry for each cell of memory."""

from typing import Any

import numpy as np

from tilesweep.emulator.arrays import Array, chunk, grown

WIDEST = 16


class Cells:
    """A cell starts at 16 bytes and splits when a narrower write comes, so wide traffic stays cheap.

    Accesses are aligned to their width, a power of two. One that is narrower than a cell stands for
    the whole cell.
    """

    def __init__(self, dtype: Any) -> None:
        self.width = WIDEST
        self._values = np.zeros(0, dtype)

    def fit(self, size: int, width: int = WIDEST) -> None:
        """Cover `size` bytes with cells no wider than `width`."""
        if width < self.width:
            self._values = self._values.repeat(self.width // width)
            self.width = width
        if size > len(self._values) * self.width:
            self._values = grown(self._values, -(-size // 32) * 32 // self.width)

    def get(self, offsets: Array, width: int) -> Array:
        """[accesses, cells of each]"""
        width = max(width, self.width)
        return self._values.reshape(-1, width // self.width).take(offsets >> width.bit_length() - 1, axis=0)

    def set(self, offsets: Array, width: int, values: Array | int) -> None:
        """`values` is a scalar, or has one element an access."""
        if width <= self.width:
            self._values[offsets >> self.width.bit_length() - 1] = values
            return
        # Whole rows move as single elements, which is several times faster than a 2-D assignment.
        count = width // self.width
        row = chunk(count * self._values.itemsize)
        rows = np.asarray(values, self._values.dtype).repeat(count).view(row)
        self._values.view(row)[offsets >> width.bit_length() - 1] = rows

    def fill_zeros(self, offsets: Array, width: int, value: Array | int) -> None:
        """Like `set`, but only for cells that hold zero. An array of values is [accesses, 1]."""
        values = self.get(offsets, width)
        np.copyto(values, value, where=values == 0)
        width = max(width, self.width)
        row = chunk(values.shape[1] * values.itemsize)
        self._values.view(row)[offsets >> width.bit_length() - 1] = values.view(row)[:, 0]
