"""cp.async. Data moves at once, but stays marked as in flight until its thread waits for it."""

from typing import NamedTuple

import numpy as np

from tilesweep.emulator.arrays import Array, as_bytes, chunk, every, first, some
from tilesweep.emulator.faults import Violation
from tilesweep.emulator.instructions.ordering import skip_cache_hints
from tilesweep.emulator.machine.batch import Batch
from tilesweep.emulator.machine.decoder import Decoder, Handler
from tilesweep.emulator.machine.group import Group
from tilesweep.emulator.machine.lanes import Lanes
from tilesweep.emulator.machine.steps import Run, Source
from tilesweep.emulator.memory import spaces
from tilesweep.emulator.ptx.syntax import Instruction, Operand, Register
from tilesweep.emulator.races.history import ASYNC, COPIED, IN_FLIGHT, TIME_SHIFT


class _Copy(NamedTuple):
    instruction: Instruction
    lanes: Lanes
    offsets: Array
    width: int
    groups: Array  # how many groups each lane had committed before it


class CopyQueue:
    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._committed = np.zeros(batch.roster.size, np.int64)
        self._copies: list[_Copy] = []

    def add(self, lanes: Lanes, offsets: Array, width: int) -> None:
        if self._batch.launch.history.check_races:
            instruction = self._batch.step.instruction
            self._copies.append(_Copy(instruction, lanes, offsets, width, self._committed[lanes.index]))

    def commit(self, lanes: Lanes) -> None:
        self._committed[lanes.index] += 1

    def wait(self, lanes: Lanes, pending_groups: int, engines: Array | None = None) -> None:
        """Complete all but each lane's newest groups; -1 takes in its uncommitted copies too.

        A completed copy counts as a write that its thread makes now, or else as one by the lane's engine.
        """
        batch = self._batch
        limit = np.zeros_like(self._committed)
        limit[lanes.index] = self._committed[lanes.index] - pending_groups
        agents = np.zeros_like(limit)
        agents[lanes.index] = lanes.agent if engines is None else engines | IN_FLIGHT
        remaining = []
        for copy in self._copies:
            done = copy.groups < limit[copy.lanes.index]
            if not every(done) and batch.roster.alive[copy.lanes.index].any():
                remaining.append(_select(copy, ~done) if some(done) else copy)
            if some(done):
                copy = copy if every(done) else _select(copy, done)
                time = batch.launch.history.tick(copy.instruction, COPIED)
                batch.shared.shadow.restamp(
                    copy.offsets, copy.width, agents[copy.lanes.index] | time << TIME_SHIFT
                )
        self._copies = remaining


def _select(copy: _Copy, mask: Array) -> _Copy:
    return _Copy(copy.instruction, copy.lanes.where(mask), copy.offsets[mask], copy.width, copy.groups[mask])


def fetch(
    batch: Batch, lanes: Lanes, addresses: Array, width: int, sizes: Array, mode: int, agents: Array
) -> Array:
    """The first `sizes` bytes at each address, padded with zeros to `width`, as read by `agents`."""
    memory = batch.launch.memory
    if every(sizes == width):
        target = memory.resolve(lanes, addresses, width)
        batch.tally.global_access(batch.step.site, "load", lanes, target.packed, width)
        return memory.load(spaces.begin(batch, lanes, width, mode, agents), target)
    sizes = lanes.spread(sizes).astype(np.int64)
    if some(excess := sizes > width):
        at = first(excess)
        raise Violation(
            "out_of_bounds", lanes.index[at], f"src-size {sizes[at]} exceeds the copy's {width} bytes"
        )
    data = np.zeros(lanes.size, chunk(width))
    if not some(reading := sizes != 0):  # such a copy never looks at its source address
        return data
    readers = lanes.where(reading)
    target = memory.resolve(readers, addresses[reading], width, sizes[reading])
    batch.tally.global_access(batch.step.site, "load", readers, target.packed, sizes[reading])
    if some(whole := sizes == width):
        data[whole] = memory.load(
            spaces.begin(batch, lanes.where(whole), width, mode, agents[whole]), target.select(whole[reading])
        )
    if len(partial := (reading & ~whole).nonzero()[0]):
        rows, columns = (np.arange(width) < sizes[partial, None]).nonzero()
        owners = lanes.where(partial[rows])
        target = memory.resolve(owners, addresses[partial[rows]] + columns, 1)
        access = spaces.begin(batch, owners, 1, mode, agents[partial[rows]])
        as_bytes(data)[partial[rows], columns] = memory.load(access, target)
    return data


def _source_size(decoder: Decoder, operands: tuple[Operand, ...], width: int) -> Source:
    """From the optional src-size or ignore-src operand."""
    whole = np.array([width], np.uint32)
    if not operands:
        return lambda group: whole
    found = decoder.find(operands[0])
    if isinstance(found, Register) and found.type == "pred":
        ignored = decoder.source(operands[0], "pred")
        return lambda group: whole * ~ignored(group)
    return decoder.source(operands[0], "u32")


def _copy(decoder: Decoder) -> Run:
    has_policy = "L2::cache_hint" in decoder.modifiers
    widths = (16,) if decoder.need("ca", "cg") == "cg" else (4, 8, 16)
    skip_cache_hints(decoder)
    decoder.need("shared", "shared::cta")
    decoder.need("global")
    decoder.classify("async_copy", cost=50)
    operands = decoder.operands(3 + has_policy, 4 + has_policy)
    target, origin, width = (
        decoder.address(operands[0]),
        decoder.address(operands[1]),
        decoder.constant(operands[2]),
    )
    if width not in widths:
        raise decoder.malformed(f"cannot copy {width} bytes")
    size = _source_size(decoder, operands[3 : len(operands) - has_policy], width)

    def run(group: Group) -> None:
        batch, lanes = group.batch, group.lanes
        data = fetch(batch, lanes, origin(group), width, size(group), 0, lanes.agent)
        offsets = spaces.shared_offsets(batch, lanes, target(group), width)
        batch.shared.store(spaces.begin(batch, lanes, width, ASYNC | COPIED), offsets, data)
        batch.unit(CopyQueue).add(lanes, offsets, width)

    return run


def _commit(decoder: Decoder) -> Run:
    decoder.classify("barrier")
    return lambda group: group.batch.unit(CopyQueue).commit(group.lanes)


def _wait(decoder: Decoder) -> Run:
    decoder.classify("barrier", cost=50)
    pending = -1 if decoder.instruction.opcode.endswith("all") else decoder.constant(decoder.operands(1)[0])
    return lambda group: group.batch.unit(CopyQueue).wait(group.lanes, pending)


HANDLERS: dict[str, Handler] = {
    "cp.async": _copy,
    "cp.async.commit_group": _commit,
    "cp.async.wait_group": _wait,
    "cp.async.wait_all": _wait,
}
