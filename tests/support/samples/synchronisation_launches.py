"""Inputs and references for synchronisation.cu."""

from functools import partial

import numpy as np

from support.samples import references
from support.samples.case import Launch, assert_equal, integers, mapping, unwritten

BLOCKS, THREADS = 6, 64
_launch = partial(Launch, (BLOCKS,), (THREADS,))
_values = partial(integers, (BLOCKS, THREADS), low=-20, high=21)


def _zeros(size=1, dtype=np.int32):
    return np.zeros(size, dtype)


def _histogram(size):
    return _launch(
        lambda: (integers(size, np.uint8, 200, 256), _zeros(256), np.int32(size)),
        lambda x, counts, _: assert_equal(counts, references.byte_histogram(x)),
    )


def _check_atomic_kinds(x, ints, floats, total, halves):
    assert_equal(ints, [x.min(), x.max(), np.bitwise_xor.reduce(x, axis=None), -x.sum(), x.size % 100])
    assert_equal(floats, [x.sum(), x.max()])
    assert_equal(total, [x.sum()])
    assert_equal(halves, x.reshape(-1, 2).sum(axis=0))


def _check_compact(x, kept, count):
    assert_equal(np.sort(kept[: count[0]]), np.sort(x[x > 0]))


def _mirrored_plus_odd_count(x):
    return np.fliplr(x) + (x & 1).sum(axis=1, keepdims=True, dtype=np.uint8)


def _scan_minus_maximum(x):
    return references.scan(x) - x.max(axis=1, keepdims=True)


_LOCKED_SUM = _launch(
    lambda: (_values(), _zeros(), _zeros()), lambda x, total, _: assert_equal(total, [x[:, ::8].sum()])
)

LAUNCHES = {
    "histogram": _histogram(5000),
    "histogram_by_match": _histogram(BLOCKS * THREADS - 41),
    "atomic_kinds": _launch(
        lambda: (_values(), _zeros(5), _zeros(2, np.float32), _zeros(1, np.float64), _zeros(2, np.float16)),
        _check_atomic_kinds,
    ),
    "compact": _launch(lambda: (_values(), _zeros(BLOCKS * THREADS), _zeros()), _check_compact),
    "last_block": _launch(
        lambda: (_values(), unwritten(THREADS, np.int32), _zeros((BLOCKS, THREADS)), _zeros()),
        lambda x, out, *_: assert_equal(out, 2 * x.sum(axis=0)),
    ),
    "chained_blocks": _launch(
        lambda: (_values(), unwritten((BLOCKS, THREADS), np.int32), _zeros(BLOCKS), _zeros()),
        lambda x, out, *_: assert_equal(out, x.cumsum(axis=0)),
    ),
    "volatile_flag": mapping((BLOCKS,), (64,), lambda: _values()[:, :32].copy(), np.fliplr),
    "spin_lock": _LOCKED_SUM,
    "spin_lock_with_call": _LOCKED_SUM,
    "named_barriers": mapping((1,), (64,), lambda: _values().reshape(-1, 32), np.fliplr, 2 * BLOCKS),
    "half_warps": mapping((BLOCKS,), (64,), lambda: _values().reshape(-1, 16), np.fliplr),
    "adjacent_bytes": mapping(
        (2,), (128,), partial(integers, (2, 128), np.uint8, 0, 256), _mirrored_plus_odd_count
    ),
    "double_buffer": mapping((1,), (64,), _values, np.fliplr, BLOCKS),
    "tile_groups": mapping((BLOCKS,), (64,), lambda: _values().reshape(-1, 16), _scan_minus_maximum),
    "wide_tile_sum": mapping((BLOCKS // 2,), (128,), _values, references.row_sums),
}
