"""mbarrier objects, and the addressing of other blocks' shared memory."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tilesweep.emulator.arrays import WARP, Array, every, first, partition, some
from tilesweep.emulator.faults import Violation
from tilesweep.emulator.instructions.async_copy import CopyQueue
from tilesweep.emulator.instructions.ordering import SCOPES, fences, take_scope, take_space
from tilesweep.emulator.machine.batch import Batch
from tilesweep.emulator.machine.decoder import Decoder, Handler
from tilesweep.emulator.machine.group import Group
from tilesweep.emulator.machine.lanes import Lanes
from tilesweep.emulator.machine.steps import Gate, Run, Source
from tilesweep.emulator.memory import spaces
from tilesweep.emulator.memory.layout import FIRST_RANK, RANK_SHIFT, SHARED_WINDOW, in_block
from tilesweep.emulator.ptx.syntax import Operand
from tilesweep.emulator.races.clocks import Knowledge
from tilesweep.emulator.races.history import BLOCK_SCOPED, STRONG

_MAX_COUNT = 2**20 - 1
_MARK = 0xBA221E2BA22 << 20  # what an mbarrier's bytes hold above its count, so that a store to them shows
_COST = 40


@dataclass
class Mbarrier:
    offset: int
    column: int  # the engine that its asynchronous writes are recorded as
    expected: int
    pending: int
    maker: int  # the warp that initialised it
    fence: tuple[int, int] | None = None  # the engine and time of the fence.mbarrier_init that followed
    bytes_pending: int = 0
    phase: int = 0
    arrived: Knowledge = Knowledge()  # noqa: RUF009 - immutable
    completed: Knowledge = Knowledge()  # noqa: RUF009

    def transfer(self, size: int, time: int) -> None:
        """Asynchronous writes made by `time` have landed; they are known once the phase completes."""
        clock = np.zeros(self.column + 1, np.int32)
        clock[self.column] = time
        self.arrived |= Knowledge(clock)
        self.expect(-size)

    def expect(self, size: int) -> None:
        self.bytes_pending += size
        if self.pending == 0 and self.bytes_pending == 0:
            self.phase, self.pending, self.completed = self.phase + 1, self.expected, self.arrived

    def arrive(self, count: int, lane: int) -> None:
        """More arrivals than the phase needs spill into the next, as they would one thread at a time."""
        while count:
            if self.pending == 0:
                raise Violation(
                    "race", lane, "arrives at an mbarrier whose phase already has all its arrivals"
                )
            taken = min(count, self.pending)
            self.pending, count = self.pending - taken, count - taken
            self.expect(0)


class Mbarriers:
    """By offset in the batch's shared memory."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self.objects: dict[int, Mbarrier] = {}
        self.unawaited: dict[int, tuple[int, int]] = {}  # the phase and time of the last copy onto each
        batch.on_exit.append(self._check_exits)

    def _check_exits(self) -> None:
        batch, running = self._batch, self._batch.roster.running
        for offset in [each for each in self.unawaited if not running[each // batch.shared.window]]:
            copy = batch.launch.history.instruction_at(self.unawaited.pop(offset)[1])
            detail = (
                f"its block exits while the {copy.opcode} at {copy.location} writes shared memory; "
                f"nothing waits for it on the mbarrier in {batch.shared.describe(offset)}"
            )
            lane = offset // batch.shared.window * batch.roster.geometry.stride
            batch.report(Violation("race", lane, detail, copy.location), finding=True)

    def initialize(self, lanes: Lanes, addresses: Array, counts: Array) -> None:
        batch = self._batch
        if some(bad := (counts < 1) | (counts > _MAX_COUNT)):
            raise Violation(
                "out_of_bounds", lanes.index[first(bad)], "an mbarrier's count must be 1 to 2^20 - 1"
            )
        offsets = batch.shared.resolve(lanes, addresses, 8)
        batch.shared.store(spaces.begin(batch, lanes, 8), offsets, counts.astype(np.uint64) | _MARK)
        cluster_bytes = batch.shared.window * batch.roster.geometry.cluster_size
        for offset, count, warp in zip(offsets.tolist(), counts.tolist(), lanes.warp.tolist(), strict=True):
            self.objects[offset] = Mbarrier(
                offset, batch.clocks.engine(("mbarrier", offset % cluster_bytes)), count, count, warp
            )

    def fence(self, lanes: Lanes) -> None:
        """Release these warps' initialisations, and nothing else. An engine stands for them in the clocks."""
        clocks, warps = self._batch.clocks, set(lanes.warps.tolist())
        unfenced = [each for each in self.objects.values() if each.fence is None and each.maker in warps]
        makers, time = list({each.maker for each in unfenced}), clocks.history.now
        if makers and self._batch.roster.geometry.cluster_size > 1:
            columns = {
                warp: clocks.engine(("mbarrier.init", warp * WARP % clocks.threads)) for warp in makers
            }
            for barrier in unfenced:
                barrier.fence = columns[barrier.maker], time
            lanes = lanes.where(np.isin(lanes.warp, makers))
            engines = np.array([columns[warp] for warp in lanes.warp.tolist()])
            clocks.learn_engines(lanes.index, engines, np.full(lanes.size, time))

    def each(self, lanes: Lanes, addresses: Array, check: bool = True) -> Iterator[tuple[Mbarrier, Array]]:
        """Each barrier that the lanes address, with their positions."""
        batch = self._batch
        offsets = batch.shared.resolve(lanes, addresses, 8)
        parts = partition(offsets)
        for offset, at in parts:
            if offset not in self.objects:
                detail = f"uses {batch.shared.describe(offset)} as an mbarrier before mbarrier.init"
                raise Violation("uninitialized", lanes.index[at[0]], detail)
        if check:  # that the initialisation is ordered before this use
            access, doubtful = spaces.begin(batch, lanes, 8, STRONG), np.ones(lanes.size, np.bool_)
            for offset, at in parts if batch.clocks.relaxed else ():
                fence = self.objects[offset].fence
                doubtful[at] = not (fence and batch.clocks.knows(lanes.index[at], *fence))
            if every(doubtful):
                batch.shared.shadow.read(access, offsets, log=False)
            elif some(doubtful):
                access = access._replace(lanes=lanes.where(doubtful), agents=access.agents[doubtful])
                batch.shared.shadow.read(access, offsets[doubtful], log=False)
            if some(lost := batch.shared.peek(offsets, 8) ^ _MARK > _MAX_COUNT):
                writes = batch.shared.shadow.last_writes(offsets[lost][:1], 8)
                where, store = (
                    batch.shared.describe(offsets[lost][0]),
                    batch.launch.history.describe(int(writes.max())),
                )
                detail = f"the mbarrier in {where} has been overwritten by {store}"
                raise Violation("uninitialized", lanes.index[first(lost)], detail)
        return ((self.objects[offset], at) for offset, at in parts)

    def engines(self, lanes: Lanes, addresses: Array, check: bool = True) -> Array:
        columns = np.empty(lanes.size, np.int64)
        for barrier, at in self.each(lanes, addresses, check):
            columns[at] = barrier.column
        return self._batch.clocks.engine_agents(lanes, columns)

    def transfer(self, lanes: Lanes, addresses: Array, sizes: Array) -> None:
        self._batch.launch.progress += 1
        history = self._batch.launch.history
        for barrier, at in self.each(lanes, addresses, check=False):
            if (size := int(sizes[at].sum())) and history.check_races:
                self.unawaited[barrier.offset] = barrier.phase, history.now
            barrier.transfer(size, history.now)


def shared_address(decoder: Decoder, operand: Operand, space: str) -> Source:
    address = decoder.address(operand)
    return address if space == "shared" else lambda group: address(group) - SHARED_WINDOW


def _barrier(decoder: Decoder, operand: Operand) -> Source:
    decoder.allow("release", "acquire", "relaxed", *SCOPES)
    decoder.need("b64")
    decoder.classify("barrier", _COST)
    return shared_address(decoder, operand, take_space(decoder))


def _init(decoder: Decoder) -> Run:
    place, count = decoder.operands(2)
    address, counts = _barrier(decoder, place), decoder.source(count, "u32")

    def run(group: Group) -> None:
        group.batch.unit(Mbarriers).initialize(group.lanes, address(group), group.lanes.spread(counts(group)))

    return run


def _invalidate(decoder: Decoder) -> Run:
    address = _barrier(decoder, decoder.operands(1)[0])

    def run(group: Group) -> None:
        for offset in group.batch.shared.resolve(group.lanes, address(group), 8).tolist():
            group.batch.unit(Mbarriers).objects.pop(offset, None)

    return run


def _transaction(decoder: Decoder) -> Run:
    sign = 1 if "expect_tx" in decoder.instruction.opcode else -1
    place, size = decoder.operands(2)
    address, sizes = _barrier(decoder, place), decoder.source(size, "u32")

    def run(group: Group) -> None:
        group.batch.launch.progress += 1
        amounts = group.lanes.spread(sizes(group))
        for barrier, at in group.batch.unit(Mbarriers).each(group.lanes, address(group)):
            barrier.expect(sign * int(amounts[at].sum()))

    return run


def _by_phase(
    parts: Iterator[tuple[Mbarrier, Array]], counts: Array
) -> Iterator[tuple[Mbarrier, Array, int]]:
    """Splits one instruction's arrivals where a phase ends. The caller makes each part's in turn."""
    for barrier, at in parts:
        while (total := int(counts[at].sum())) > barrier.pending and len(at) > 1:
            cut = min(int(counts[at].cumsum().searchsorted(barrier.pending)) + 1, len(at) - 1)
            yield barrier, at[:cut], int(counts[at[:cut]].sum())
            at = at[cut:]
        yield barrier, at, total


def _arrive(decoder: Decoder) -> Run:
    drops, expects = "arrive_drop" in decoder.instruction.opcode, decoder.take("expect_tx")
    decoder.allow("noComplete")
    relaxed, scope = decoder.take("relaxed"), take_scope(decoder, default=BLOCK_SCOPED)
    target, place, *rest = decoder.operands(3 if expects else 2, 3)
    address, sink = _barrier(decoder, place), decoder.sink(target, "b64")
    amount = decoder.source(rest[0], "u32") if rest else None

    def run(group: Group) -> None:
        batch, lanes = group.batch, group.lanes
        batch.launch.progress += 1
        amounts = lanes.spread(amount(group)) if amount else np.ones(lanes.size, np.uint32)
        if amount and some(huge := amounts > _MAX_COUNT):
            raise Violation("out_of_bounds", lanes.index[first(huge)], "an mbarrier counts up to 2^20 - 1")
        states = np.empty(lanes.size, np.uint64)
        counts = np.ones(lanes.size, np.uint32) if expects else amounts
        for barrier, at, count in _by_phase(batch.unit(Mbarriers).each(lanes, address(group)), counts):
            states[at] = barrier.pending << 32 | barrier.phase & 1
            index, state = lanes.index[at], batch.unit(fences)
            barrier.arrived |= state.relaxed(index) if relaxed else state.releasing(index, scope)
            barrier.bytes_pending += int(amounts[at].sum()) if expects else 0
            if drops and count > barrier.expected:
                detail = f"drops {count} arrivals from an mbarrier that expects {barrier.expected}"
                raise Violation("out_of_bounds", index[0], detail)
            barrier.expected -= count if drops else 0
            barrier.arrive(count, lanes.index[at[0]])
        if batch.roster.geometry.cluster_size > 1 and not relaxed:
            offsets = batch.shared.resolve(lanes, address(group), 8)
            batch.shared.visits.note(lanes, offsets, batch.launch.history.now)
        sink(group, states)

    return run


def _pending_count(decoder: Decoder) -> Run:
    target, origin = decoder.operands(2)
    state, sink = decoder.source(origin, decoder.need("b64")), decoder.sink(target, "u32")
    return lambda group: sink(group, (state(group) >> 32).astype(np.uint32))


def _arrive_after_copies(decoder: Decoder) -> Run:
    counted = decoder.take("noinc")
    address = _barrier(decoder, decoder.operands(1)[0])

    def run(group: Group) -> None:
        batch, lanes, addresses = group.batch, group.lanes, address(group)
        barriers = batch.unit(Mbarriers)
        batch.unit(CopyQueue).wait(lanes, -1, barriers.engines(lanes, addresses))
        barriers.transfer(lanes, addresses, np.zeros(lanes.size, np.int64))
        for barrier, at in barriers.each(lanes, addresses, check=False) if counted else ():
            barrier.arrive(len(at), lanes.index[at[0]])

    return run


def _wait(decoder: Decoder) -> Run:
    """A state's lowest bit is the parity of its phase, so one test serves both forms."""
    decoder.allow("parity")
    relaxed, scope = decoder.take("relaxed"), take_scope(decoder, default=BLOCK_SCOPED)
    target, place, phase = decoder.operands(3, 4)[:3]
    address, parity, sink = (
        _barrier(decoder, place),
        decoder.source(phase, "u32"),
        decoder.sink(target, "pred"),
    )

    def ready(group: Group) -> Array:
        phases = np.empty(group.lanes.size, np.uint32)
        for barrier, at in group.batch.unit(Mbarriers).each(group.lanes, address(group), check=False):
            phases[at] = barrier.phase
        return np.asarray((phases ^ parity(group)) & 1 != 0)

    def waits_for(group: Group) -> str:
        lane, addresses = group.lanes.where(np.array([0])), address(group)[:1]
        ((barrier, _),) = group.batch.unit(Mbarriers).each(lane, addresses, check=False)
        where = group.batch.shared.describe(int(addresses[0]) % (1 << RANK_SHIFT))
        missing = f"{barrier.pending} of {barrier.expected} arrivals and {barrier.bytes_pending} bytes"
        return f"phase {barrier.phase} of the mbarrier in {where}, which lacks {missing}"

    def run(group: Group) -> None:
        lanes, parities = group.lanes, group.lanes.spread(parity(group))
        complete = np.empty(lanes.size, np.bool_)
        state, barriers = group.batch.unit(fences), group.batch.unit(Mbarriers)
        learn = state.glimpse if relaxed else group.batch.clocks.learn
        for barrier, at in barriers.each(lanes, address(group)):
            complete[at] = done = parities[at] & 1 != barrier.phase & 1
            if barrier.phase and some(done):
                learn(lanes.index[at[done]], barrier.completed)
                if barriers.unawaited.get(barrier.offset, (barrier.phase,))[0] < barrier.phase:
                    del barriers.unawaited[barrier.offset]
        if not relaxed:
            state.acquiring(lanes, scope)
        sink(group, complete)

    # Both forms wait until nothing else can run, and only then report that the phase is not complete.
    decoder.step.gate = Gate(ready, waits_for, expires=True)
    return run


def _map_address(decoder: Decoder) -> Run:
    window = 0 if decoder.take("shared::cluster") else SHARED_WINDOW
    type_, (target, origin, block) = (
        decoder.need("u64") if window else decoder.need("u32", "u64"),
        decoder.operands(3),
    )
    address, rank, sink = (
        decoder.source(origin, type_),
        decoder.source(block, "u32"),
        decoder.sink(target, type_),
    )
    decoder.classify("move")

    def run(group: Group) -> None:
        addresses = address(group)
        sink(group, in_block(rank(group).astype(addresses.dtype), addresses) + window)

    return run


def _block_rank(decoder: Decoder) -> Run:
    decoder.allow("shared::cluster")
    target, origin = decoder.operands(2)
    decoder.need("u32", "u64")
    address, sink = decoder.source(origin, "u32"), decoder.sink(target, "u32")

    def run(group: Group) -> None:
        named, own = (
            address(group) >> RANK_SHIFT,
            group.lanes.block % group.lanes.roster.geometry.cluster_size,
        )
        sink(group, np.where(named, named - FIRST_RANK, own).astype(np.uint32))

    return run


HANDLERS: dict[str, Handler] = {
    "mbarrier.init": _init,
    "mbarrier.inval": _invalidate,
    "mbarrier.expect_tx": _transaction,
    "mbarrier.complete_tx": _transaction,
    "mbarrier.arrive": _arrive,
    "mbarrier.arrive_drop": _arrive,
    "mbarrier.pending_count": _pending_count,
    "mbarrier.test_wait": _wait,
    "mbarrier.try_wait": _wait,
    "cp.async.mbarrier.arrive": _arrive_after_copies,
    "mapa": _map_address,
    "getctarank": _block_rank,
}
