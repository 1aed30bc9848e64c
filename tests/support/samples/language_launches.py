"""Inputs and references for language.cu."""

import math
from functools import partial

import ml_dtypes
import numpy as np

from support.samples.case import integers, mapping, normal

ROWS = 128
_per_thread = partial(mapping, (ROWS // 64,), (64,))


def _pair_arithmetic(x):
    a, b = x.astype(np.float64).swapaxes(0, 1)
    return np.stack([a + b, a * b + a, np.maximum(a, b), a > b, abs(a)[:, ::-1]], axis=1).astype(x.dtype)


def _conversions(x):
    narrowed = [x.astype(dtype) for dtype in (np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn)]
    whole = [np.floor(x), np.trunc(x + np.copysign(0.5, x)), np.rint(x), np.trunc(x)]
    return np.stack([each.astype(np.float32) for each in (*narrowed, *whole, x.clip(0, 1))], axis=1)


def _library_functions(v):
    powers = [math.exp(v), math.log(abs(v)), math.sin(v * 2**20), math.tanh(v), math.erf(v), abs(v) ** v]
    return [*powers, math.cbrt(v), math.atan2(v, 0.5), math.fmod(v, 0.375), 1 / v]


def _bit_tricks(pair):
    a, b = pair
    wide, turn = a << 32 | b, b % 32
    a_bytes, b_bytes = (np.uint32([x]).view(np.uint8).astype(int) for x in pair)

    def word(parts):
        return int(np.asarray(parts).astype(np.uint8).view(np.uint32)[0])

    results = [
        a.bit_count(),
        32 - (a >> turn).bit_length(),
        (a & -a).bit_length(),
        int(f"{a:032b}"[::-1], 2),
        word([a_bytes[0], b_bytes[0], a_bytes[2], b_bytes[2]]),
        a << turn | a >> 32 - turn,
        a * b >> 32,
        math.trunc((a - (a >> 31 << 32)) / 7),
        wide % (b | 1),
        wide**3 >> 80,
        int(a_bytes @ b_bytes) + 1,
        word((a_bytes.astype(np.int8).astype(int) - b_bytes.astype(np.int8)).clip(-128, 127)),
        word(255 * (a_bytes > b_bytes)),
        int(abs(a_bytes - b_bytes).sum()),
    ]
    return [result % 2**32 for result in results]


def _fibonacci(n):
    return n if n < 2 else _fibonacci(n - 1) + _fibonacci(n - 2)


def _collatz(n):
    return 0 if n == 1 else 1 + _collatz(3 * n + 1 if n % 2 else n // 2)


def _by_row(function):
    return lambda x: np.array([function(row) for row in x.tolist()], x.dtype)


_naturals = partial(integers, ROWS, low=1)
_PRIMES, _OFFSETS = (2, 3, 5, 7, 11, 13, 17, 19), (-100, 200)

LAUNCHES = {
    "half_pairs": _per_thread(partial(normal, (ROWS, 2, 2), np.float16), _pair_arithmetic),
    "bfloat_pairs": _per_thread(partial(normal, (ROWS, 2, 2), ml_dtypes.bfloat16), _pair_arithmetic),
    "conversions": _per_thread(
        lambda: np.append(20 * normal(ROWS - 3), np.float32([0.5, 2.5, -3.5])), _conversions
    ),
    "float_library": _per_thread(partial(normal, ROWS), _by_row(_library_functions), tolerance=1e-6),
    "double_library": _per_thread(
        partial(normal, ROWS, np.float64), _by_row(_library_functions), tolerance=2e-15
    ),
    "bit_tricks": _per_thread(partial(integers, (ROWS, 2), np.uint32, 0, 2**32), _by_row(_bit_tricks)),
    "insertion_sort": _per_thread(partial(integers, (ROWS, 19), high=999), np.sort, 19),
    "generic_pointers": _per_thread(
        partial(integers, (ROWS, 4), high=999), _by_row(lambda x: [min(x), max(x)])
    ),
    "recursion": _per_thread(partial(_naturals, high=9), _by_row(_fibonacci)),
    "function_pointers": _per_thread(partial(_naturals, high=99), _by_row(lambda x: x * x if x % 2 else -x)),
    "module_variables": _per_thread(
        partial(_naturals, high=99), _by_row(lambda x: _PRIMES[x % 8] + _OFFSETS[x // 8 % 2])
    ),
    "collatz": _per_thread(partial(_naturals, high=99), _by_row(_collatz)),
    "transpose": mapping((3, 2), (32, 8), partial(normal, (45, 70)), np.transpose, 45, 70),
}
