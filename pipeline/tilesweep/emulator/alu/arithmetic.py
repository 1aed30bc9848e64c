"""Floating-point arithmetic in every format."""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce

import numpy as np

from tilesweep.emulator.alu import exact
from tilesweep.emulator.alu.formats import FORMATS, ROUNDING_MODES, FloatFormat, flushing_inputs, then
from tilesweep.emulator.alu.table import Opcode, Operation, Table, UnknownFormError
from tilesweep.emulator.alu.types import (
    FLOATS,
    HALF_PAIRS,
    HALVES,
    Array,
    Function,
    element_of,
    on_each_element,
)

TABLE = Table()

_ALL_FLOATS = f"{FLOATS} {HALF_PAIRS}"


@dataclass(frozen=True)
class _Rule:
    """An IEEE operation on doubles, in the three guises that `exact` calls for."""

    arity: int
    nearest: Function
    for_narrowing: Function
    excess: Callable[..., Fraction]
    # For sums: the operands that give the opposite result.
    mirror: Callable[..., tuple[Array, ...]] | None = None


_RULES = {
    "add": _Rule(2, np.add, exact.sum_to_odd, lambda d, a, b: d - a - b, lambda a, b: (-a, -b)),
    "sub": _Rule(
        2, np.subtract, lambda a, b: exact.sum_to_odd(a, -b), lambda d, a, b: d - a + b, lambda a, b: (-a, -b)
    ),
    "mul": _Rule(2, np.multiply, np.multiply, lambda d, a, b: d - a * b),
    "fma": _Rule(
        3,
        exact.fma_f64,
        lambda a, b, c: exact.sum_to_odd(a * b, c),
        lambda d, a, b, c: d - a * b - c,
        lambda a, b, c: (-a, b, -c),
    ),
    "div": _Rule(2, np.divide, np.divide, lambda d, a, b: d - a / b),
    "rcp": _Rule(1, np.reciprocal, np.reciprocal, lambda d, a: d - 1 / a),
    "sqrt": _Rule(1, np.sqrt, np.sqrt, lambda d, a: d * d - a),
}

_APPROXIMATIONS: dict[str, Function] = {
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "sin": np.sin,
    "cos": np.cos,
    "lg2": np.log2,
    "ex2": np.exp2,
    "tanh": np.tanh,
}


def rounded(name: str, ptx_type: str, mode: str) -> Function:
    """The correctly rounded operation `name`, on raw bits."""
    rule, form = _RULES[name], FORMATS[ptx_type]
    nearest, dtype, raw = rule.nearest, form.dtype, form.raw
    if mode == "rn" and rule.arity == 2:
        # NumPy computes the 16-bit formats in float32, which has the 2p + 2 bits that make it harmless.
        return lambda a, b: nearest(a.view(dtype), b.view(dtype)).view(raw)
    if (name, ptx_type, mode) == ("fma", "f32", "rn"):
        return exact.fma_f32
    if mode == "rm" and (mirror := rule.mirror):
        # A sum that cancels is -0 in this mode alone, which the mirror image of `rp` gets right.
        upwards = rounded(name, ptx_type, "rp")
        return lambda *operands: (
            upwards(*(x.view(raw) for x in mirror(*(x.view(dtype) for x in operands)))) ^ form.sign_bit
        )

    def apply(*operands: Array) -> Array:
        values = tuple(map(form.widen, operands))
        if ptx_type != "f64":
            return form.round(rule.for_narrowing(*values), mode)
        result = nearest(*values)
        return (result if mode == "rn" else exact.redirect(result, values, rule.excess, mode)).view(raw)

    return apply


def _format(opcode: Opcode) -> FloatFormat:
    return FORMATS[element_of(opcode.type)]


def _has_single_or_half(opcode: Opcode) -> bool:
    """Whether the type is one of those that take `.ftz` and `.sat`."""
    return element_of(opcode.type) in ("f32", "f16")


def _finish(opcode: Opcode, arity: int, function: Function, *, flushes: bool = False) -> Operation:
    """Applies `.ftz`, and extends the function to pairs."""
    if flushes or opcode.flag("ftz", allowed=_has_single_or_half(opcode)):
        form = _format(opcode)
        function = then(flushing_inputs(function, form), form.flush)
    return opcode.uniform(arity, on_each_element(opcode.type, function))


@TABLE.define("add sub mul fma", f"{_ALL_FLOATS} f32x2")
@TABLE.define("mad", "f32 f64")
def _basic(opcode: Opcode) -> Operation:
    name, element = "fma" if opcode.name == "mad" else opcode.name, element_of(opcode.type)
    is_half = element in HALVES.split()
    modes = ("rn",) if is_half else ROUNDING_MODES
    mode = opcode.require(*modes) if name == "fma" else opcode.take(*modes) or "rn"
    function = rounded(name, element, mode)
    if opcode.flag("sat", allowed=_has_single_or_half(opcode)):
        function = then(function, _format(opcode).saturate)
    elif opcode.flag("relu", allowed=is_half and name == "fma"):
        function = then(function, _format(opcode).relu)
    return _finish(opcode, _RULES[name].arity, function)


@TABLE.define("add sub fma", "f32", HALVES)
def _mixed(opcode: Opcode) -> Operation:
    """All sources but the last are halves, which are widened first."""
    single, half = _basic(opcode), opcode.types[1]

    def apply(*operands: Array) -> Array:
        widened = (x.view(FORMATS[half].dtype).astype(np.float32).view(np.uint32) for x in operands[:-1])
        result: Array = single.apply(*widened, operands[-1])
        return result

    return Operation((*[half] * (len(single.sources) - 1), "f32"), ("f32",), apply)


def _fast_divide(a: Array, b: Array) -> Array:
    """`div.approx` multiplies by a reciprocal, which is flushed for a divisor above 2**126."""
    dividend, divisor = a.view(np.float32), b.view(np.float32)
    quotient = np.where(np.abs(divisor) > 2.0**126, dividend * np.copysign(0, divisor), dividend / divisor)
    return quotient.view(np.uint32)


@TABLE.define("div rcp sqrt", "f32 f64")
def _quotient_or_root(opcode: Opcode) -> Operation:
    is_single_division = (opcode.name, opcode.type) == ("div", "f32")
    if opcode.flag("approx", allowed=is_single_division):
        return _finish(opcode, 2, _fast_divide)
    if opcode.name != "div" and "approx" in opcode.unread:
        return _approximation(opcode)
    mode = "rn" if opcode.flag("full", allowed=is_single_division) else opcode.require(*ROUNDING_MODES)
    return _finish(opcode, _RULES[opcode.name].arity, rounded(opcode.name, opcode.type, mode))


@TABLE.define("sin cos lg2", "f32")
@TABLE.define("rsqrt", "f32 f64")
@TABLE.define("ex2 tanh", f"f32 {HALVES} {HALF_PAIRS}")
def _approximation(opcode: Opcode) -> Operation:
    opcode.require("approx")
    form, function = _format(opcode), _APPROXIMATIONS[opcode.name]

    def apply(a: Array) -> Array:
        return form.round(function(form.widen(a)), "rn")

    def on_upper_word(a: Array) -> Array:
        upper = 0xFFFFFFFF00000000
        result = apply(a & upper)
        return np.where(form.is_nan(a) | form.is_nan(result), form.canonical_nan, result) & upper

    if opcode.type == "f64" and opcode.name != "sqrt" and opcode.flag("ftz"):
        return _finish(opcode, 1, on_upper_word, flushes=True)
    if opcode.type == "f64" and opcode.name != "rsqrt":
        raise UnknownFormError
    return _finish(opcode, 1, apply, flushes=opcode.flag("ftz", allowed=opcode.name == "ex2"))


@TABLE.define("abs neg", _ALL_FLOATS)
def _sign(opcode: Opcode) -> Operation:
    sign = _format(opcode).sign_bit
    return _finish(opcode, 1, (lambda a: a ^ sign) if opcode.name == "neg" else (lambda a: a & sign - 1))


@TABLE.define("copysign", "f32 f64")
def _copy_sign(opcode: Opcode) -> Operation:
    sign = _format(opcode).sign_bit
    return opcode.uniform(2, lambda a, b: a & sign | b & sign - 1)


@TABLE.define("min max", _ALL_FLOATS)
def _extreme(opcode: Opcode) -> Operation:
    form, is_double = _format(opcode), opcode.type == "f64"
    arity = 3 if (opcode.type, opcode.source_count) == ("f32", 3) else 2
    spreads_nan = opcode.flag("NaN", allowed=not is_double)
    of_magnitudes = opcode.flag("abs", allowed=not is_double)
    xors_signs = of_magnitudes and arity == 2 and bool(opcode.require("xorsign"))
    is_min = opcode.name == "min"
    beats = np.less if is_min else np.greater
    # Equal values differ at most in the sign of zero, and -0 is the smaller.
    break_tie = np.bitwise_or if is_min else np.bitwise_and

    def pick(a: Array, b: Array) -> Array:
        x, y = a.view(form.dtype), b.view(form.dtype)
        first_wins = beats(x, y) | np.isnan(x if spreads_nan else y)
        return np.where(x == y, break_tie(a, b), np.where(first_wins, a, b))

    def apply(*operands: Array) -> Array:
        result = reduce(pick, [x & form.sign_bit - 1 for x in operands] if of_magnitudes else operands)
        if xors_signs:
            result = result | (operands[0] ^ operands[1]) & form.sign_bit
        return np.where(form.is_nan(result), form.canonical_nan, result)

    return _finish(opcode, arity, apply)
