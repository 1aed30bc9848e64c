"""mma.sync, and the instructions that move its fragments: ldmatrix, stmatrix and movmatrix."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from tilesweep.emulator import layouts
from tilesweep.emulator.arrays import WARP, Array, chunk
from tilesweep.emulator.blackwell.layouts import unpad
from tilesweep.emulator.faults import Unsupported, Violation
from tilesweep.emulator.instructions.ordering import take_space
from tilesweep.emulator.instructions.tensor_math import ACCUMULATORS, ELEMENT_BITS, accumulate, elements
from tilesweep.emulator.instructions.warp import WHOLE_WARP, require_whole_warps
from tilesweep.emulator.machine.batch import Batch
from tilesweep.emulator.machine.decoder import Decoder, Handler
from tilesweep.emulator.machine.group import Group
from tilesweep.emulator.machine.lanes import Lanes
from tilesweep.emulator.machine.steps import Pure, Run, Sink, Source
from tilesweep.emulator.memory import spaces
from tilesweep.emulator.memory.layout import SHARED_WINDOW, window_of
from tilesweep.emulator.ptx.syntax import Operand
from tilesweep.emulator.races.history import COLLECTIVE

_REMEMBERED_FRAGMENTS = 64


def take_shape(decoder: Decoder) -> tuple[int, int, int]:
    for modifier in decoder.modifiers:
        if match := re.fullmatch(r"m([1-9]\d*)n([1-9]\d*)k([1-9]\d*)", modifier):
            decoder.modifiers.remove(modifier)
            return int(match[1]), int(match[2]), int(match[3])
    raise Unsupported


def warp_wide(decoder: Decoder, kind: str, cost: int) -> None:
    decoder.need("sync")
    decoder.allow("aligned")
    decoder.classify(kind, cost)
    decoder.step.gate = WHOLE_WARP


def _reader(sources: list[Source]) -> Callable[[Group], list[Array]]:
    def read(group: Group) -> list[Array]:
        size = group.lanes.size
        return [value if len(value := source(group)) == size else value.repeat(size) for source in sources]

    return read


def _writer(sinks: list[Sink]) -> Callable[[Group, Array], None]:
    def write(group: Group, values: Array) -> None:
        for index, sink in enumerate(sinks):
            sink(group, values[index])

    return write


def fragment_reader(
    decoder: Decoder, operands: Sequence[Operand], type_: str
) -> Callable[[Group], list[Array]]:
    """Reads registers with one element a lane."""
    return _reader(decoder.sources(operands, type_))


def fragment_writer(
    decoder: Decoder, operands: Sequence[Operand], type_: str
) -> Callable[[Group, Array], None]:
    """Writes the rows of [registers, lanes]."""
    return _writer(decoder.sinks(operands, type_))


def _matrix(registers: list[Array], type_: str, rows: int | None) -> Array:
    """A as [warps, rows, k]; or with no `rows`, B as [warps, k, 8]."""
    if rows:
        return elements(layouts.a_rows(registers, rows), type_)
    return elements(layouts.b_columns(registers), type_).swapaxes(1, 2)


def _fragments(batch: Batch) -> dict[tuple[object, ...], tuple[list[Array], Array]]:
    """Decoded operands, by the identity of their registers: a warp tile uses each several times."""
    return {}


def _remembered_matrix(group: Group, registers: list[Array], type_: str, rows: int | None) -> Array:
    known = group.batch.unit(_fragments)
    key = (type_, rows, *map(id, registers))
    if key not in known:
        if len(known) >= _REMEMBERED_FRAGMENTS:
            del known[next(iter(known))]
        # Holding the registers keeps their identities from being reused.
        known[key] = (registers, _matrix(registers, type_, rows))
    return known[key][1]


def _expander(
    decoder: Decoder, read: Callable[[Group], list[Array]], type_: str, metadata: Operand, selector: Operand
) -> Callable[[Group], Array]:
    """Reads a sparse A, and gives it with its zeros as [warps, 16, k]."""
    unit, pair = 2 if ELEMENT_BITS[type_] >= 16 else 1, decoder.constant(selector)
    if not 0 <= pair < unit:
        raise decoder.malformed(f"{pair} is no sparsity selector for this shape")
    words = fragment_reader(decoder, [metadata], "b32")
    allowed = np.zeros((4, 4), np.bool_)  # by the first index of a pair, and the second
    if type_ == "tf32":
        allowed[[0, 2], [1, 3]] = True
    else:
        allowed[np.triu_indices(4, 1)] = True
        allowed |= allowed.T & ("ordered_metadata" not in decoder.instruction.opcode)

    def expand(group: Group) -> Array:
        indices = layouts.sparse_indices(words(group)[0], pair, unit)
        for warp, row, at in np.argwhere(~allowed[indices[..., ::2], indices[..., 1::2]])[:1].tolist():
            low, high = indices[warp, row, 2 * at : 2 * at + 2]
            detail = f"row {row} of its sparse matrix has the invalid metadata 0b{high:02b}{low:02b}"
            raise Violation("illegal", group.lanes.index[warp * WARP], detail)
        kept = layouts.a_rows(read(group), 16).view(f"u{unit}")
        dense = np.zeros((len(kept), 16, 64 // unit), kept.dtype)
        np.put_along_axis(dense, indices + np.arange(32 // unit) // 2 * 4, kept, axis=2)
        return elements(dense.view(np.uint8), type_)

    return expand


def _mma(decoder: Decoder) -> Run:
    warp_wide(decoder, "tensor", cost=8)
    m, n, k = take_shape(decoder)
    decoder.allow("rn")
    sparse = decoder.take("sp", "sp::ordered_metadata")
    saturate = decoder.take("satfinite") is not None
    order = (decoder.need("row", "col"), decoder.need("row", "col"))
    d_type, a_type = decoder.need(*ACCUMULATORS), decoder.need(*ELEMENT_BITS)
    b_type, c_type = decoder.need(*ELEMENT_BITS), decoder.need(*ACCUMULATORS)
    register_bits = 64 if a_type == "f64" else 32
    pieces, remainder = divmod(k * ELEMENT_BITS[a_type], 4 * register_bits)
    if order != ("row", "col") or m not in (8, 16) or n != 8 or remainder or decoder.modifiers:
        raise Unsupported
    if sparse and pieces != 4:
        raise Unsupported("the shorter of the two sparse shapes")
    register, (d, a, b, c, *rest) = f"b{register_bits}", decoder.operands(6 if sparse else 4)
    counts = (pieces * m // (16 if sparse else 8), pieces, m // (8 if c_type == "f16" else 4))
    sources = [
        decoder.sources(decoder.items(*item), register) for item in zip((a, b, c), counts, strict=True)
    ]
    sinks = decoder.sinks(decoder.items(d, m // (8 if d_type == "f16" else 4)), register)
    (read_a, read_b, read_c), write = map(_reader, sources), _writer(sinks)

    def multiply(left: Array, right: Array, addends: list[Array]) -> Array:
        return accumulate(layouts.accumulator_elements(left @ right), addends, c_type, d_type, saturate)

    def apply(*values: Array) -> Array:
        left, right = list(values[: counts[0]]), list(values[counts[0] : -counts[2]])
        return multiply(_matrix(left, a_type, m), _matrix(right, b_type, None), list(values[-counts[2] :]))

    expand = _expander(decoder, read_a, a_type, *rest) if sparse else None

    def run(group: Group) -> None:
        require_whole_warps(group.lanes)
        left = expand(group) if expand else _remembered_matrix(group, read_a(group), a_type, m)
        write(group, multiply(left, _remembered_matrix(group, read_b(group), b_type, None), read_c(group)))

    if not sparse:
        decoder.step.pure = Pure([source for vector in sources for source in vector], apply, sinks)
    return run


def _matrix_rows(
    decoder: Decoder, kind: str, place: Operand, shape: str
) -> tuple[int, Callable[[Group], tuple[Lanes, Array]]]:
    """The number of registers, and a reader of the lanes that address rows with those addresses."""
    warp_wide(decoder, kind, cost=30)
    decoder.need(*(["b16"] if shape == "m8n8" else ["b8", "b8x16"]))
    count, space, address = (
        int(decoder.need("x1", "x2", "x4")[1]) * (2 if shape == "m16n16" else 1),
        take_space(decoder),
        decoder.address(place),
    )

    def rows(group: Group) -> tuple[Lanes, Array]:
        lanes, addresses = group.lanes, address(group)
        require_whole_warps(lanes)
        if count < 4:
            used = lanes.lane_id < 8 * count
            lanes, addresses = lanes.where(used), addresses[used]
        if space != "shared":
            for at in (window_of(addresses) != SHARED_WINDOW).nonzero()[0][:1]:
                raise Violation(
                    "out_of_bounds", lanes.index[at], f"{addresses[at]:#x} is not in shared memory"
                )
            addresses = addresses - SHARED_WINDOW
        return lanes, addresses

    return count, rows


def _load_matrix(decoder: Decoder) -> Run:
    target, place = decoder.operands(2)
    shape, packing = decoder.need("m8n8", "m8n16", "m16n16"), decoder.take("b4x16_p64", "b6x16_p32")
    count, rows = _matrix_rows(decoder, "shared_load", place, shape)
    transposed, write = decoder.take("trans"), fragment_writer(decoder, decoder.items(target, count), "b32")

    def run(group: Group) -> None:
        data = spaces.load(group.batch, "shared", *rows(group), 16, COLLECTIVE)
        if packing:
            data = unpad(data.view(np.uint8), int(packing[1]))
        if transposed:
            data = layouts.transpose_8x8(data) if shape == "m8n8" else layouts.load_transposed_16x16(data)
        write(group, data.view(np.uint32).reshape(-1, count, WARP).swapaxes(0, 1).reshape(count, -1))

    return run


def _store_matrix(decoder: Decoder) -> Run:
    place, origin = decoder.operands(2)
    shape = decoder.need("m8n8", "m16n8")
    count, rows = _matrix_rows(decoder, "shared_store", place, shape)
    transposed, read = decoder.take("trans"), fragment_reader(decoder, decoder.items(origin, count), "b32")

    def run(group: Group) -> None:
        lanes, addresses = rows(group)
        data = np.stack([register.reshape(-1, WARP) for register in read(group)], axis=1)
        if transposed:
            data = layouts.transpose_8x8(data) if shape == "m8n8" else layouts.store_transposed_16x8(data)
        spaces.store(group.batch, "shared", lanes, addresses, data.reshape(-1).view(chunk(16)), COLLECTIVE)

    return run


def _move_matrix(decoder: Decoder) -> Run:
    warp_wide(decoder, "shuffle", cost=5)
    for modifier in ("m8n8", "trans", "b16"):
        decoder.need(modifier)
    target, origin = decoder.operands(2)
    read, sink = fragment_reader(decoder, [origin], "b32"), decoder.sink(target, "b32")

    def run(group: Group) -> None:
        require_whole_warps(group.lanes)
        sink(group, layouts.transpose_8x8(np.ascontiguousarray(read(group)[0])).reshape(-1).view(np.uint32))

    return run


HANDLERS: dict[str, Handler] = {
    "mma": _mma,
    "ldmatrix": _load_matrix,
    "stmatrix": _store_matrix,
    "movmatrix": _move_matrix,
}
