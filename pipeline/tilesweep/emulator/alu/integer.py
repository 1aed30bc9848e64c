"""Integer arithmetic. Unsigned wrap-around gives signed types their low bits too."""

import numpy as np

from tilesweep.emulator.alu.table import Opcode, Operation, Table
from tilesweep.emulator.alu.types import (
    INTEGERS,
    SIGNED,
    WIDTHS,
    Array,
    Function,
    element_of,
    integer_dtype,
    is_signed,
    on_each_element,
    raw_dtype,
    split,
)

TABLE = Table()

_CARRY_TYPES = "u32 s32 u64 s64"


def _saturating(combine: Function) -> Function:
    def apply(a: Array, b: Array) -> Array:
        exact = combine(a.view(np.int32), b.view(np.int32), dtype=np.int64)
        return exact.clip(-(2**31), 2**31 - 1).astype(np.uint32)

    return apply


def _carrying(opcode: Opcode, arity: int, first_term: Function, reads: bool, writes: bool) -> Operation:
    """`first_term(leading sources)` plus or minus the last source and the carry flag."""
    subtracts = opcode.name.startswith("sub")
    combine = np.subtract if subtracts else np.add
    wrapped = np.greater if subtracts else np.less

    def apply(*operands: Array) -> Array | tuple[Array, Array]:
        first = first_term(*operands[: arity - 1])
        partial = combine(first, operands[arity - 1])
        total: Array = combine(partial, operands[arity]) if reads else partial
        return (total, wrapped(partial, first) | wrapped(total, partial)) if writes else total

    return Operation((opcode.type,) * arity, (opcode.type,), apply, reads, writes)


@TABLE.define("add sub", INTEGERS)
@TABLE.define("add", "u16x2 s16x2")
def _add(opcode: Opcode) -> Operation:
    combine = np.add if opcode.name == "add" else np.subtract
    if opcode.flag("cc", allowed=opcode.type in _CARRY_TYPES.split()):
        return _carrying(opcode, 2, np.asarray, reads=False, writes=True)
    if opcode.flag("sat", allowed=opcode.type == "s32"):
        return opcode.uniform(2, _saturating(combine))
    return opcode.uniform(2, on_each_element(opcode.type, combine))


@TABLE.define("addc subc", _CARRY_TYPES)
def _add_with_carry(opcode: Opcode) -> Operation:
    return _carrying(opcode, 2, np.asarray, reads=True, writes=opcode.flag("cc"))


def _doubled(ptx_type: str) -> str:
    return f"{ptx_type[0]}{2 * WIDTHS[ptx_type]}"


def _high_u64(a: Array, b: Array) -> Array:
    a_low, a_high, b_low, b_high = a & 0xFFFFFFFF, a >> 32, b & 0xFFFFFFFF, b >> 32
    middle = a_high * b_low + (a_low * b_low >> 32)
    other_middle = a_low * b_high + (middle & 0xFFFFFFFF)
    high: Array = a_high * b_high + (middle >> 32) + (other_middle >> 32)
    return high


def _high_s64(a: Array, b: Array) -> Array:
    # Read as unsigned, a negative factor is 2**64 too large, which adds the other one to the high word.
    high: Array = _high_u64(a, b) - (a >> 63) * b - (b >> 63) * a
    return high


def _product(ptx_type: str, part: str) -> Function:
    """The `lo` half, the `hi` half or the whole (`wide`) of a product."""
    width = WIDTHS[ptx_type]
    if part == "lo":
        return np.multiply
    if width == 64:
        return _high_s64 if is_signed(ptx_type) else _high_u64
    value, raw = integer_dtype(ptx_type), raw_dtype(ptx_type)
    wide_value, wide_raw = integer_dtype(_doubled(ptx_type)), raw_dtype(_doubled(ptx_type))

    def wide(a: Array, b: Array) -> Array:
        product: Array = np.multiply(a.view(value), b.view(value), dtype=wide_value).view(wide_raw)
        return product

    return wide if part == "wide" else lambda a, b: (wide(a, b) >> width).astype(raw)


def _product24(ptx_type: str, part: str) -> Function:
    value, shift = integer_dtype(ptx_type), 16 if part == "hi" else 0

    def low_24_bits(a: Array) -> Array:
        extended: Array = (a << 8).view(value) >> 8
        return extended.astype(np.int64)

    return lambda a, b: (low_24_bits(a) * low_24_bits(b) >> shift).astype(np.uint32)


@TABLE.define("mul mad", INTEGERS)
@TABLE.define("mul24 mad24", "u32 s32")
def _multiply(opcode: Opcode) -> Operation:
    source, is_24_bit = opcode.type, opcode.name.endswith("24")
    widens = opcode.flag("wide", allowed=WIDTHS[source] < 64 and not is_24_bit)
    part = "wide" if widens else opcode.require("lo", "hi")
    product = _product24(source, part) if is_24_bit else _product(source, part)
    result = _doubled(source) if widens else source
    if opcode.name.startswith("mul"):
        return Operation((source, source), (result,), product)
    if opcode.flag("cc", allowed=source in _CARRY_TYPES.split() and not (widens or is_24_bit)):
        return _carrying(opcode, 3, product, reads=False, writes=True)
    add = _saturating(np.add) if opcode.flag("sat", allowed=(part, source) == ("hi", "s32")) else np.add
    return Operation((source, source, result), (result,), lambda a, b, c: add(product(a, b), c))


@TABLE.define("madc", _CARRY_TYPES)
def _multiply_with_carry(opcode: Opcode) -> Operation:
    product = _product(opcode.type, opcode.require("lo", "hi"))
    return _carrying(opcode, 3, product, reads=True, writes=opcode.flag("cc"))


@TABLE.define("div rem", INTEGERS)
def _divide(opcode: Opcode) -> Operation:
    """Truncates, as C does. The ISA leaves division by zero open; here it gives zero."""
    divide = np.floor_divide if opcode.name == "div" else np.remainder
    if not is_signed(opcode.type):
        return opcode.uniform(2, divide)
    value, raw, is_quotient = integer_dtype(opcode.type), raw_dtype(opcode.type), opcode.name == "div"

    def apply(a: Array, b: Array) -> Array:
        a, b = a.view(value), b.view(value)
        magnitude = divide(np.abs(a).view(raw), np.abs(b).view(raw))
        signed: Array = np.where((a ^ b if is_quotient else a) < 0, -magnitude, magnitude)
        return signed

    return opcode.uniform(2, apply)


@TABLE.define("abs neg", SIGNED)
def _sign(opcode: Opcode) -> Operation:
    value, raw = integer_dtype(opcode.type), raw_dtype(opcode.type)
    return opcode.uniform(1, np.negative if opcode.name == "neg" else lambda a: abs(a.view(value)).view(raw))


@TABLE.define("min max", f"{INTEGERS} u16x2 s16x2")
def _extreme(opcode: Opcode) -> Operation:
    pick = np.minimum if opcode.name == "min" else np.maximum
    value, raw = integer_dtype(element_of(opcode.type)), raw_dtype(element_of(opcode.type))
    relu = opcode.flag("relu", allowed=opcode.type in ("s32", "s16x2"))

    def apply(a: Array, b: Array) -> Array:
        picked: Array = pick(a.view(value), b.view(value))
        return (picked.clip(0) if relu else picked).view(raw)

    return opcode.uniform(2, on_each_element(opcode.type, apply))


@TABLE.define("sad", INTEGERS)
def _sum_of_absolute_differences(opcode: Opcode) -> Operation:
    value = integer_dtype(opcode.type)
    return opcode.uniform(3, lambda a, b, c: c + np.where(a.view(value) < b.view(value), b - a, a - b))


@TABLE.define("dp4a dp2a", "u32 s32", "u32 s32")
def _dot_product(opcode: Opcode) -> Operation:
    a_type, b_type = opcode.types
    a_part = integer_dtype(a_type[0] + ("8" if opcode.name == "dp4a" else "16"))
    b_part = integer_dtype(b_type[0] + "8")
    b_bytes = slice(4)
    if opcode.name == "dp2a":
        b_bytes = slice(2) if opcode.require("lo", "hi") == "lo" else slice(2, 4)

    def apply(a: Array, b: Array, c: Array) -> Array:
        terms = np.multiply(split(a, a_part), split(b, b_part)[..., b_bytes], dtype=np.int32).view(np.uint32)
        for index in range(terms.shape[-1]):  # several times faster than a sum over so short an axis
            c = c + terms[..., index]
        return c

    result = "u32" if a_type == b_type == "u32" else "s32"
    return Operation((a_type, b_type, result), (result,), apply)
