"""Instructions that count, find, extract and insert bits."""

import numpy as np

from tilesweep.emulator.alu.logic import bit_count_rule
from tilesweep.emulator.alu.table import Opcode, Operation, Table
from tilesweep.emulator.alu.types import WIDTHS, Array, integer_dtype, is_signed, join, raw_dtype, split

TABLE = Table()

_NOT_FOUND = np.uint32(0xFFFFFFFF)
_REVERSED_BYTES = np.packbits(np.unpackbits(np.arange(256, dtype=np.uint8)), bitorder="little")


def _low_mask(length: Array, ptx_type: str) -> Array:
    """The lowest `length` bits, or all of them if the type has fewer."""
    mask: Array = (raw_dtype(ptx_type).type(1) << length) - 1
    return mask


def _bit_length(a: Array) -> Array:
    for step in range((8 * a.itemsize).bit_length() - 1):
        a = a | a >> (1 << step)
    length: Array = np.bitwise_count(a).astype(np.uint32)
    return length


def _extract(a: Array, position: Array, length: Array, ptx_type: str) -> Array:
    mask = _low_mask(length, ptx_type)
    shifted: Array = (a.view(integer_dtype(ptx_type)) >> position).astype(a.dtype)
    if not is_signed(ptx_type):
        return shifted & mask
    sign_bit = mask ^ mask >> 1
    extended: Array = ((shifted & mask) ^ sign_bit) - sign_bit
    return extended


@TABLE.define("popc", "b32 b64")
def _population_count(opcode: Opcode) -> Operation:
    return Operation((opcode.type,), ("u32",), lambda a: np.bitwise_count(a).astype(np.uint32))


@TABLE.define("clz", "b32 b64")
def _leading_zeros(opcode: Opcode) -> Operation:
    width = WIDTHS[opcode.type]
    return Operation((opcode.type,), ("u32",), lambda a: width - _bit_length(a))


@TABLE.define("bfind", "u32 s32 u64 s64")
def _find_top_bit(opcode: Opcode) -> Operation:
    width, value, as_shift = WIDTHS[opcode.type], integer_dtype(opcode.type), opcode.flag("shiftamt")

    def apply(a: Array) -> Array:
        length = _bit_length(np.where(a.view(value) < 0, ~a, a))
        return np.where(length == 0, _NOT_FOUND, width - length if as_shift else length - 1)

    return Operation((opcode.type,), ("u32",), apply)


@TABLE.define("fns", "b32")
def _find_nth_set_bit(opcode: Opcode) -> Operation:
    positions = np.arange(32, dtype=np.uint32)

    def apply(mask: Array, base: Array, offset: Array) -> Array:
        # (..., 32): a set bit is the answer if |offset| set bits lie from the base to it, inclusive.
        mask, base, offset = mask[..., None], base[..., None], offset.view(np.int32)[..., None]
        first, last = np.minimum(base, positions), np.maximum(base, positions)
        rank = np.bitwise_count((mask & _low_mask(last + 1, "b32")) >> first)
        on_side = np.where(offset > 0, positions >= base, positions <= base)
        wanted = np.where(offset == 0, positions == base, on_side & (rank == np.abs(offset)))
        found = wanted & (mask >> positions & 1 == 1)
        nth: Array = np.where(found, positions, _NOT_FOUND).min(axis=-1)
        return nth

    return Operation(("b32", "u32", "s32"), ("b32",), apply)


@TABLE.define("brev", "b32 b64")
def _reverse_bits(opcode: Opcode) -> Operation:
    return opcode.uniform(1, lambda a: join(_REVERSED_BYTES[split(a, np.uint8)[..., ::-1]]))


@TABLE.define("bfe", "u32 s32 u64 s64")
def _extract_field(opcode: Opcode) -> Operation:
    def apply(a: Array, position: Array, length: Array) -> Array:
        return _extract(a, position & 0xFF, length & 0xFF, opcode.type)

    return Operation((opcode.type, "u32", "u32"), (opcode.type,), apply)


@TABLE.define("bfi", "b32 b64")
def _insert_field(opcode: Opcode) -> Operation:
    def apply(field: Array, into: Array, position: Array, length: Array) -> Array:
        position = position & 0xFF
        mask = _low_mask(length & 0xFF, opcode.type) << position
        merged: Array = into & ~mask | field << position & mask
        return merged

    return Operation((opcode.type, opcode.type, "u32", "u32"), (opcode.type,), apply)


@TABLE.define("szext", "u32 s32")
def _extend(opcode: Opcode) -> Operation:
    limit, start = bit_count_rule(opcode), np.zeros(1, np.uint32)
    return Operation(
        (opcode.type, "u32"), (opcode.type,), lambda a, length: _extract(a, start, limit(length), opcode.type)
    )


@TABLE.define("bmsk", "b32")
def _field_mask(opcode: Opcode) -> Operation:
    limit = bit_count_rule(opcode)
    return opcode.uniform(2, lambda position, length: _low_mask(limit(length), "b32") << limit(position))
