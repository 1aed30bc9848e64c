"""Wide-range inputs for an op over rows, built in or declared."""

from collections.abc import Sequence

import numpy as np

from tilesweep.ops.arrays import Array

# Row after row: exponentials and f16 squares overflow, exponentials all underflow, and an epsilon matters.
# The mean is only 8 deviations from zero, so that a variance taken as E[x²] − E[x]² still passes.
WIDE_MEAN = 256
_SCALES, _OFFSETS = np.array([[32, 32, 2**-10], [WIDE_MEAN, -WIDE_MEAN, 0]], np.float32)
_SPIKE = 8.5  # deviations
SPIKED_ROWS = 50  # so many have a spike in the last column, the first, and each 32nd of a row
_PARTS, _GOLDEN = 32, 0.6180339887


def wide(normal: Array, spans: Sequence[range], cols: int, only_tiny: bool = False) -> Array:
    """From standard normal values. `spans` says where they lie in a tensor whose last axis has `cols`.

    Any value near a row's maximum serves a softmax as well, so a maximum that skips some elements would pass.
    Most rows therefore have a spike, whose exponential overflows unless it is the one taken off.
    """
    *leading, col = np.ix_(*map(np.array, spans))
    row = np.asarray(sum(leading or [col]))
    kind = row % len(_SCALES)
    if only_tiny:
        return np.where(kind == 2, normal * _SCALES[2], normal)
    if leading:
        spike = (
            row - row // 3 - 2
        )  # counted from row 3. Multiples of 13 and of the golden ratio spread evenly
        place = np.where(row, (13 * spike % _PARTS + spike * _GOLDEN % 1) * cols // _PARTS, cols - 1)
        normal = np.where((col == place) & (kind < 2) & (row != 1), _SPIKE, normal)
    return np.asarray(normal * _SCALES[kind] + _OFFSETS[kind])
