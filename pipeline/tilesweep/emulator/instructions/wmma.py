"""wmma. Its fragment layout is unspecified, so a matrix is simply dealt out to the lanes row by row."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tilesweep.emulator.arrays import WARP, Array, chunk
from tilesweep.emulator.faults import Unsupported
from tilesweep.emulator.instructions.mma import fragment_reader, fragment_writer, take_shape, warp_wide
from tilesweep.emulator.instructions.ordering import take_space
from tilesweep.emulator.instructions.tensor_math import ACCUMULATORS, accumulate, elements
from tilesweep.emulator.instructions.warp import require_whole_warps
from tilesweep.emulator.machine.decoder import Decoder, Handler
from tilesweep.emulator.machine.group import Group
from tilesweep.emulator.machine.lanes import Lanes
from tilesweep.emulator.machine.steps import Run
from tilesweep.emulator.machine.values import storage
from tilesweep.emulator.memory import spaces
from tilesweep.emulator.ptx.syntax import Operand
from tilesweep.emulator.races.history import COLLECTIVE

_TYPES = ("f16", "bf16", "tf32", "f32", "f64", "s8", "u8", "s32")


class _Fragment(NamedTuple):
    rows: int
    columns: int
    type: str

    @property
    def register(self) -> str:
        return "b64" if self.type == "f64" else "b32"

    @property
    def size(self) -> int:
        return self.rows * self.columns * storage(self.type).itemsize

    def registers(self, decoder: Decoder, operand: Operand) -> tuple[Operand, ...]:
        """An f16 operand has more registers than it needs; they hold copies."""
        items = decoder.items(operand)
        if not items or len(items) * WARP * storage(self.register).itemsize % self.size:
            raise decoder.malformed("a fragment has the wrong number of registers")
        return items

    def reader(self, decoder: Decoder, operand: Operand) -> Callable[[Group], Array]:
        """Reads raw elements: [warps, rows, columns]."""
        read = fragment_reader(decoder, self.registers(decoder, operand), self.register)

        def matrix(group: Group) -> Array:
            require_whole_warps(group.lanes)
            raw = np.stack(read(group), axis=1).view(storage(self.type)).reshape(len(group.lanes.warps), -1)
            return np.ascontiguousarray(raw[:, : self.rows * self.columns]).reshape(
                -1, self.rows, self.columns
            )

        return matrix


class _Transfer:
    """The memory side of a load or store. Units are dealt to lanes as ldmatrix would: a column at a time."""

    def __init__(self, decoder: Decoder, direction: str, place: Operand, stride: tuple[Operand, ...]) -> None:
        m, n, k = take_shape(decoder)
        shapes = {"a": (m, k), "b": (k, n), "c": (m, n), "d": (m, n)}
        self.fragment = _Fragment(*shapes[decoder.need(*shapes)], decoder.need(*_TYPES))
        self.by_column, self.space = decoder.need("row", "col") == "col", take_space(decoder)
        warp_wide(decoder, f"{'shared' if self.space == 'shared' else 'global'}_{direction}", cost=80)
        self.itemsize = storage(self.fragment.type).itemsize
        self.lines, self.length = self.fragment[1::-1] if self.by_column else self.fragment[:2]
        self.width = min(16, self.length * self.itemsize)
        self._address = decoder.address(place)
        self._stride = decoder.source(stride[0], "s32") if stride else None

    def passes(self, group: Group) -> Iterator[tuple[slice, Lanes, Array]]:
        """The units that each pass moves, with the lanes that move them and their addresses."""
        lanes = group.lanes
        require_whole_warps(lanes)
        stride = self._stride(group).view(np.int32)[::WARP, None] if self._stride else self.length
        piece, line = np.divmod(np.arange(self.fragment.size // self.width), self.lines)
        addresses = self._address(group)[::WARP, None] + line * stride * self.itemsize + piece * self.width
        for start in range(0, len(line), WARP):
            units = slice(start, start + WARP)
            yield units, lanes.where(lanes.lane_id < len(line) - start), addresses[:, units].reshape(-1)


def _load(decoder: Decoder) -> Run:
    target, place, *stride = decoder.operands(2, 3)
    transfer = _Transfer(decoder, "load", place, tuple(stride))
    fragment, width = transfer.fragment, transfer.width
    registers = fragment.registers(decoder, target)
    write, register = fragment_writer(decoder, registers, fragment.register), storage(fragment.register)
    copies = len(registers) * WARP * register.itemsize // fragment.size

    def run(group: Group) -> None:
        warps = len(group.lanes.warps)
        data = np.empty((warps, fragment.size // width), chunk(width))
        for units, lanes, addresses in transfer.passes(group):
            loaded = spaces.load(group.batch, transfer.space, lanes, addresses, width, COLLECTIVE)
            data[:, units] = loaded.reshape(warps, -1)
        matrix = data.reshape(warps, -1, transfer.lines).swapaxes(1, 2).copy().view(storage(fragment.type))
        flat = (matrix.swapaxes(1, 2) if transfer.by_column else matrix).reshape(warps, -1)
        write(group, np.tile(flat, copies).view(register).reshape(-1, len(registers)).T.copy())

    return run


def _store(decoder: Decoder) -> Run:
    place, origin, *stride = decoder.operands(2, 3)
    transfer = _Transfer(decoder, "store", place, tuple(stride))
    read = transfer.fragment.reader(decoder, origin)

    def run(group: Group) -> None:
        matrix = read(group).swapaxes(1, 2).copy() if transfer.by_column else read(group)
        data = matrix.view(chunk(transfer.width)).swapaxes(1, 2).reshape(len(matrix), -1)
        for units, lanes, addresses in transfer.passes(group):
            spaces.store(group.batch, transfer.space, lanes, addresses, data[:, units].flatten(), COLLECTIVE)

    return run


def _multiply(decoder: Decoder) -> Run:
    warp_wide(decoder, "tensor", cost=30)
    m, n, k = take_shape(decoder)
    saturate = decoder.take("satfinite") is not None
    decoder.allow("row", "col", "rn")
    types = decoder.take_all()
    if len(types) == 2:
        types[1:1] = ["f16", "f16"]
    if len(types) != 4 or not set(types) <= set(_TYPES) or not {types[0], types[3]} <= set(ACCUMULATORS):
        raise Unsupported
    (d_type, a_type, b_type, c_type), (d, a, b, c) = types, decoder.operands(4)
    read_a, read_b = _Fragment(m, k, a_type).reader(decoder, a), _Fragment(k, n, b_type).reader(decoder, b)
    addend, result = _Fragment(m, n, c_type), _Fragment(m, n, d_type)
    read_c = fragment_reader(decoder, addend.registers(decoder, c), addend.register)
    write = fragment_writer(decoder, result.registers(decoder, d), result.register)

    def run(group: Group) -> None:
        product = elements(read_a(group), a_type) @ elements(read_b(group), b_type)
        by_lane = product.reshape(group.lanes.size, -1).T.copy()
        write(group, accumulate(by_lane, read_c(group), c_type, d_type, saturate))

    return run


HANDLERS: dict[str, Handler] = {"wmma.load": _load, "wmma.store": _store, "wmma.mma": _multiply}
