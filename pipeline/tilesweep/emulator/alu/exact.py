"""Arithmetic on float64 arrays that leaves exactly one rounding in the final result.

For a narrower destination, an inexact sum is rounded to odd: its last bit then records that
something was lost, and rounding it again, in any mode, equals rounding the exact sum. Products
of narrower values are exact, and their quotients and roots never fall close enough to a rounding
boundary to be moved across it.
"""

import math
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from tilesweep.emulator.alu.types import Array


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum and its exact error (Knuth)."""
    total = a + b
    b_share = total - a
    return total, (a - (total - b_share)) + (b - b_share)


def _two_product(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded product and its exact error (Dekker), barring overflow and underflow."""

    def halves(x: Array) -> tuple[Array, Array]:
        scaled = x * (2.0**27 + 1)
        high = scaled - (scaled - x)
        return high, x - high

    product, (a_high, a_low), (b_high, b_low) = a * b, halves(a), halves(b)
    return product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low


def sum_to_odd(a: Array, b: Array) -> Array:
    total, error = _two_sum(a, b)
    moves = (np.abs(error) > 0) & (total.view(np.uint64) & 1 == 0)
    return np.where(moves, np.nextafter(total, np.copysign(np.inf, error)), total)


def fma_f32(a: Array, b: Array, c: Array) -> Array:
    """`fma.rn.f32` on raw bits. It is an SGEMM's inner loop, so it rounds to odd only if it must."""
    product = np.multiply(a.view(np.float32), b.view(np.float32), dtype=np.float64)
    addend = c.view(np.float32)
    total: Array = product + addend
    # A second rounding can go wrong only from halfway between two floats, where these bits are zero.
    tail = total.view(np.uint64) & 0x0FFFFFFF
    if not tail.all():
        inexact = (total - product != addend) | (total - addend != product)
        if (inexact & (tail == 0)).any():
            total = sum_to_odd(product, addend.astype(np.float64))
    return total.astype(np.float32).view(np.uint32)


def _nearest_double(exact: Fraction) -> float:
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def fma_f64(a: Array, b: Array, c: Array) -> Array:
    """Rounds to nearest, by Boldo and Melquiond's method; extreme lanes go through fractions."""
    a, b, c = np.broadcast_arrays(a, b, c)
    product, product_error = _two_product(a, b)
    total, total_error = _two_sum(c, product)
    result = total + sum_to_odd(total_error, product_error)
    has_product = np.isfinite(a) & np.isfinite(b) & (a != 0) & (b != 0)
    # With a zero or non-finite operand nothing is rounded; but a finite product must not overflow.
    ordinary = has_product & np.isfinite(c)
    result = np.where(ordinary, result, np.where(has_product, c, product + c))
    extreme = ordinary & ~(np.isfinite(result) & (np.abs(product) > 2.0**-900))
    for lane in zip(*np.nonzero(extreme), strict=True):
        result[lane] = _nearest_double(Fraction(a[lane]) * Fraction(b[lane]) + Fraction(c[lane]))
    return result


def redirect(
    nearest: Array, operands: tuple[Array, ...], excess: Callable[..., Fraction], mode: str
) -> Array:
    """Turns doubles that were rounded to nearest into ones rounded by `mode`, a lane at a time.

    `excess(result, *operands)` has the sign of the result minus the exact value.
    """
    result = nearest.copy()
    operands = tuple(np.broadcast_to(operand, result.shape) for operand in operands)
    rounded = np.isfinite(operands).all(axis=0) & ~np.isnan(result)
    for lane in zip(*np.nonzero(rounded), strict=True):
        value = float(result[lane])
        # An overflow stands for a value beyond any that these operations can reach.
        stand_in = Fraction(value) if math.isfinite(value) else Fraction(2**4096 if value > 0 else -(2**4096))
        try:
            error = excess(stand_in, *(Fraction(operand[lane]) for operand in operands))
        except ZeroDivisionError:
            continue  # the infinity is exact
        downwards = mode == "rm" or (mode == "rz" and value > 0)
        upwards = mode == "rp" or (mode == "rz" and value < 0)
        if (downwards and error > 0) or (upwards and error < 0):
            result[lane] = math.nextafter(value, -math.inf if downwards else math.inf)
    return result
