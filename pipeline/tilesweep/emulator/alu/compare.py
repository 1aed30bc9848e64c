"""Comparison and selection."""

import numpy as np

from tilesweep.emulator.alu.formats import FORMATS, flushing_inputs
from tilesweep.emulator.alu.logic import BOOLEAN_OPERATORS
from tilesweep.emulator.alu.table import Opcode, Operation, Table
from tilesweep.emulator.alu.types import (
    BITS,
    FLOATS,
    HALF_PAIRS,
    HALVES,
    INTEGERS,
    Array,
    Function,
    element_of,
    integer_dtype,
    is_pair,
    join,
    raw_dtype,
    split,
)

TABLE = Table()
PAIR_TABLE = Table()  # setp with the destinations p|q

_SELECTABLE = f"{BITS} {INTEGERS} f32 f64"
_COMPARABLE = f"{BITS} {INTEGERS} {FLOATS}"

_BIT_TESTS: dict[str, Function] = {"eq": np.equal, "ne": np.not_equal}
ORDER_TESTS: dict[str, Function] = {
    **_BIT_TESTS,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_UNSIGNED_TESTS: dict[str, Function] = {
    **ORDER_TESTS,
    "lo": np.less,
    "ls": np.less_equal,
    "hi": np.greater,
    "hs": np.greater_equal,
}
_FLOAT_TESTS: dict[str, Function] = {
    **ORDER_TESTS,
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
}


def _comparison(opcode: Opcode) -> Function:
    """Compares the raw bits of two elements of the opcode's last type."""
    element = element_of(opcode.types[-1])
    form = FORMATS.get(element)
    tests = _FLOAT_TESTS if form else {"b": _BIT_TESTS, "s": ORDER_TESTS, "u": _UNSIGNED_TESTS}[element[0]]
    test = tests[opcode.require(*tests)]
    dtype = form.dtype if form else integer_dtype(element)
    if dtype == raw_dtype(element):
        return test

    def compare(a: Array, b: Array) -> Array:
        return test(a.view(dtype), b.view(dtype))

    flushes = opcode.flag("ftz", allowed=element in ("f16", "f32"))
    return flushing_inputs(compare, FORMATS[element]) if flushes else compare


def _combination(opcode: Opcode) -> tuple[tuple[str, ...], Function]:
    """The source types, and the function that merges an outcome with the predicate, if there is one."""
    compared = (opcode.types[-1],) * 2
    operator = opcode.take(*BOOLEAN_OPERATORS)
    return ((*compared, "pred"), BOOLEAN_OPERATORS[operator]) if operator else (compared, np.asarray)


@TABLE.define("setp", _COMPARABLE)
def _set_predicate(opcode: Opcode) -> Operation:
    compare, (sources, combine) = _comparison(opcode), _combination(opcode)
    apply = compare if len(sources) == 2 else lambda a, b, c: combine(compare(a, b), c)
    return Operation(sources, ("pred",), apply)


@PAIR_TABLE.define("setp", f"{_SELECTABLE} {HALF_PAIRS}")
def _set_two_predicates(opcode: Opcode) -> Operation:
    compare, (sources, combine) = _comparison(opcode), _combination(opcode)

    def and_complement(a: Array, b: Array, *predicate: Array) -> tuple[Array, Array]:
        outcome = compare(a, b)
        return combine(outcome, *predicate), combine(~outcome, *predicate)

    def of_both_halves(a: Array, b: Array, *predicate: Array) -> tuple[Array, Array]:
        outcome = compare(split(a, np.uint16), split(b, np.uint16))
        return combine(outcome[..., 0], *predicate), combine(outcome[..., 1], *predicate)

    return Operation(sources, ("pred", "pred"), of_both_halves if is_pair(opcode.type) else and_complement)


@TABLE.define("set", f"u32 s32 f32 {HALVES}", _COMPARABLE)
@TABLE.define("set", "u16 s16", HALVES)
@TABLE.define("set", "u32 s32 f16x2", "f16x2")
@TABLE.define("set", "u32 s32 bf16x2", "bf16x2")
def _set_value(opcode: Opcode) -> Operation:
    compare, (sources, combine) = _comparison(opcode), _combination(opcode)
    in_pairs = is_pair(sources[0])
    if form := FORMATS.get(element_of(opcode.type)):
        true = np.ones(1, form.dtype).view(form.raw)
    else:
        true = ~np.zeros(1, np.uint16 if in_pairs else raw_dtype(opcode.type))

    def single(a: Array, b: Array, *predicate: Array) -> Array:
        value: Array = combine(compare(a, b), *predicate) * true
        return value

    def paired(a: Array, b: Array, *predicate: Array) -> Array:
        return join(single(split(a, np.uint16), split(b, np.uint16), *(p[..., None] for p in predicate)))

    return Operation(sources, (opcode.type,), paired if in_pairs else single)


@TABLE.define("selp", _SELECTABLE)
def _select(opcode: Opcode) -> Operation:
    return Operation((opcode.type, opcode.type, "pred"), (opcode.type,), lambda a, b, c: np.where(c, a, b))


@TABLE.define("slct", _SELECTABLE, "s32 f32")
def _select_by_sign(opcode: Opcode) -> Operation:
    result, selector = opcode.types
    dtype = np.float32 if selector == "f32" else np.int32
    prepare: Function = FORMATS["f32"].flush if opcode.flag("ftz", allowed=selector == "f32") else np.asarray
    return Operation(
        (result, result, selector), (result,), lambda a, b, c: np.where(prepare(c).view(dtype) >= 0, a, b)
    )


@TABLE.define("testp", "f32 f64")
def _classify(opcode: Opcode) -> Operation:
    form = FORMATS[opcode.type]

    def is_subnormal(x: Array) -> Array:
        tiny: Array = (x != 0) & (np.abs(x) < 2.0**form.min_exponent)
        return tiny

    tests: dict[str, Function] = {
        "finite": np.isfinite,
        "infinite": np.isinf,
        "number": lambda x: ~np.isnan(x),
        "notanumber": np.isnan,
        "normal": lambda x: np.isfinite(x) & ~is_subnormal(x),  # zeros count as normal
        "subnormal": is_subnormal,
    }
    test = tests[opcode.require(*tests)]
    return Operation((opcode.type,), ("pred",), lambda a: test(a.view(form.dtype)))
