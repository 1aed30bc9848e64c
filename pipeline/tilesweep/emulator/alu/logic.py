"""Boolean logic, shifts and byte permutes.

NumPy clamps a shift count to the width of the value, as PTX does, so no shift needs a mask.
"""

import numpy as np

from tilesweep.emulator.alu.table import Opcode, Operation, Table
from tilesweep.emulator.alu.types import BITS, INTEGERS, Array, Function, integer_dtype, raw_dtype

TABLE = Table()

BOOLEAN_OPERATORS: dict[str, Function] = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}

# Each mode of prmt, as the generic selector that each value of c[1:0] stands for.
_PERMUTE_MODES = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}


@TABLE.define("and or xor", f"pred {BITS}")
def _binary(opcode: Opcode) -> Operation:
    return opcode.uniform(2, BOOLEAN_OPERATORS[opcode.name])


@TABLE.define("not", f"pred {BITS}")
def _not(opcode: Opcode) -> Operation:
    return opcode.uniform(1, np.invert)


@TABLE.define("cnot", BITS)
def _logical_not(opcode: Opcode) -> Operation:
    return opcode.uniform(1, lambda a: (a == 0).astype(a.dtype))


@TABLE.define("lop3", "b32")
def _lookup_table(opcode: Opcode) -> Operation:
    def select(condition: Array, if_set: Array, if_clear: Array) -> Array:
        chosen: Array = if_clear ^ (condition & (if_set ^ if_clear))
        return chosen

    def apply(a: Array, b: Array, c: Array, table: Array) -> Array:
        # Row 4a + 2b + c of the table holds the result; each operand in turn halves the candidates.
        rows = [-(table >> row & 1) for row in range(8)]
        for operand in (c, b, a):
            rows = [select(operand, rows[row + 1], rows[row]) for row in range(0, len(rows), 2)]
        return rows[0]

    return opcode.uniform(4, apply)


@TABLE.define("shl", BITS)
@TABLE.define("shr", f"{BITS} {INTEGERS}")
def _shift(opcode: Opcode) -> Operation:
    shift = np.left_shift if opcode.name == "shl" else np.right_shift
    value, raw = integer_dtype(opcode.type), raw_dtype(opcode.type)

    def through_wider_type(a: Array, count: Array) -> Array:
        shifted: Array = shift(a.view(value), count)
        return shifted.astype(raw)

    keeps_dtype = np.result_type(value, np.uint32) == raw
    return Operation((opcode.type, "u32"), (opcode.type,), shift if keeps_dtype else through_wider_type)


def bit_count_rule(opcode: Opcode) -> Function:
    """What `.clamp` or `.wrap` makes of a bit count or position of 32 or more."""
    if opcode.require("clamp", "wrap") == "clamp":
        return lambda count: np.minimum(count, 32)
    return lambda count: count & 31


@TABLE.define("shf", "b32")
def _funnel_shift(opcode: Opcode) -> Operation:
    is_left, limit = opcode.require("l", "r") == "l", bit_count_rule(opcode)

    def apply(low: Array, high: Array, count: Array) -> Array:
        right = 32 - limit(count) if is_left else limit(count)
        window: Array = high << (32 - right) | low >> right
        return window

    return Operation(("b32", "b32", "u32"), ("b32",), apply)


def _permute(a: Array, b: Array, selector: Array) -> Array:
    source = b.astype(np.uint64) << 32 | a
    result = np.zeros(1, np.uint32)
    for position in range(4):
        choice = selector >> 4 * position
        byte = (source >> (choice & 7) * 8).astype(np.uint8)
        wants_sign = choice & 8
        if wants_sign.any():
            byte = np.where(wants_sign, -(byte >> 7), byte)
        result = result | byte.astype(np.uint32) << 8 * position
    return result


@TABLE.define("prmt", "b32")
def _permute_bytes(opcode: Opcode) -> Operation:
    mode = opcode.take(*_PERMUTE_MODES)
    if mode is None:
        return opcode.uniform(3, _permute)
    selectors = np.array(_PERMUTE_MODES[mode], np.uint32)
    return opcode.uniform(3, lambda a, b, c: _permute(a, b, selectors[c & 3]))
