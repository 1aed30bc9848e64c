"""Error bounds that ops share: of a long sum, of each element-wise op, and of the final rounding."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from tilesweep.numpy_types import float_info, numpy_dtype
from tilesweep.ops.arrays import Array
from tilesweep.spec.case import Expected
from tilesweep.spec.epilogue import RoundingPolicy, Step
from tilesweep.spec.types import DType

_F32 = DType.F32.unit_roundoff
F32_TINY = 2.0**-126  # a GPU may flush anything smaller to zero
_I32 = np.iinfo(np.int32)
_BINARY: dict[str, Callable[[Array, Array], Array]] = {
    "min": np.minimum,
    "max": np.maximum,
    "add": np.add,
    "mul": np.multiply,
    "sub": lambda c, v: v - c,
    "sub_flipped": np.subtract,
}


def sum_roundings(terms: int) -> float:
    """The error of a sum in any order, in roundings of the sum of its terms' sizes.

    One for each term is the worst case. With terms of zero mean, partial sums stay near 1/√terms of that
    size, and 8√terms covers them even if every rounding goes the same way. 4 more are for scales.
    """
    return min(terms, 8 * math.sqrt(terms)) + 4


def apply_step(before: Expected, step: Step, operands: Sequence[Array], roundoff: float = _F32) -> Expected:
    """`operands` broadcast against the values."""
    if before.values.dtype.kind == "i":
        exact = _integer_step(before.values, step, [operand.astype(np.int64) for operand in operands])
        return Expected(np.clip(exact, _I32.min, _I32.max), before.bound)

    c, error = before
    given = [x.astype(np.float64) for x in (*operands, *(np.array(x, np.float32) for x in step.constants))]
    if step.operation == "relu":
        return Expected(np.maximum(c, 0), error)
    if step.operation in _BINARY:
        values = _BINARY[step.operation](c, given[0])
        error = error * np.abs(given[0]) if step.operation == "mul" else error
    elif step.operation == "add_row_col_products":
        values = c + given[0] * given[1]
        error = error + roundoff * np.abs(given[0] * given[1])
    elif step.operation == "leaky_relu":
        values = np.where(c > 0, c, given[0] * c)
        error = error * max(1.0, abs(float(given[0])))
    elif step.operation == "gelu":  # its slope is at most 1.13; erff is within 2 ulps
        values = 0.5 * c * np.vectorize(math.erfc, otypes=[np.float64])(-c / math.sqrt(2))
        error = 1.13 * error + 6 * roundoff * np.abs(c)
    else:  # silu's slope is at most 1.1; the fast exp is within 2 + 1.2|c| ulps, the fast division within 2
        values = c * np.exp(-np.logaddexp(0, -c))
        error = (
            1.1 * error
            + 2 * roundoff * (5 + 1.2 * np.abs(c) * (c < 0)) * np.abs(values)
            + F32_TINY * np.abs(c)
        )
    return Expected(values, error + roundoff * (np.abs(values) + error) + F32_TINY)


def stored_as(before: Expected, dtype: DType) -> Expected:
    values, bound = before.values.astype(np.float64), before.bound
    if dtype.is_integer:
        limits = np.iinfo(dtype.storage)
        return Expected(
            np.clip(values, limits.min, limits.max), bound + 0.5 * (before.values.dtype.kind == "f")
        )
    if dtype is DType.F32 and before.values.dtype.kind == "f":
        return Expected(values, bound)
    least = float(float_info(numpy_dtype(dtype.storage)).smallest_subnormal)
    return Expected(values, bound + np.maximum(dtype.unit_roundoff * (np.abs(values) + bound), least / 2))


def _integer_step(c: Array, step: Step, operands: Sequence[Array]) -> Array:
    numbers = [np.array(x, np.int64) for x in step.constants if not isinstance(x, RoundingPolicy)]
    given = [*operands, *numbers]
    if step.operation in _BINARY:
        return _BINARY[step.operation](c, given[0])
    if step.operation == "relu":
        return np.maximum(c, 0)
    result: Array
    if step.operation == "add_row_col_products":
        result = c + given[0] * given[1]
    elif step.operation == "shift_left":
        result = c * 2 ** given[0]
    elif step.operation == "q_scale":
        result = _nearest(c * given[0], 2 ** (31 + int(given[1])), str(step.constants[-1]))
    else:
        result = _nearest(c, 2 ** int(given[0]), str(step.constants[-1]))
    return result


def _nearest(numerator: Array, denominator: int, policy: str) -> Array:
    low, rest = np.divmod(numerator, denominator)
    high = low + 1
    on_a_tie = {
        "minus_inf": low,
        "plus_inf": high,
        "zero": np.where(np.abs(low) < np.abs(high), low, high),
        "away": np.where(np.abs(low) < np.abs(high), high, low),
        "even": np.where(low % 2 == 0, low, high),
        "odd": np.where(low % 2 == 0, high, low),
    }[policy]
    return np.select([rest < denominator - rest, rest > denominator - rest], [low, high], on_a_tie)
