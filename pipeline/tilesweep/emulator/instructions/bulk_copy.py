"""TMA and the other bulk copies. Data moves at once, but is in flight until it is waited for."""

from collections.abc import Callable, Iterable

import numpy as np

from tilesweep.emulator.arrays import Array, as_bytes, some
from tilesweep.emulator.faults import Violation
from tilesweep.emulator.instructions import atomics
from tilesweep.emulator.instructions.async_copy import fetch
from tilesweep.emulator.instructions.boxes import UNIT, Units, box_units, range_units
from tilesweep.emulator.instructions.mbarrier import Mbarriers, shared_address
from tilesweep.emulator.instructions.ordering import SHARED_SPACES, skip_cache_hints, take_space
from tilesweep.emulator.machine.batch import Batch
from tilesweep.emulator.machine.decoder import Decoder, Handler
from tilesweep.emulator.machine.group import Group
from tilesweep.emulator.machine.lanes import Lanes
from tilesweep.emulator.machine.steps import Run
from tilesweep.emulator.machine.values import pack
from tilesweep.emulator.memory import spaces
from tilesweep.emulator.memory.layout import RANK_SHIFT, in_block
from tilesweep.emulator.ptx.syntax import TYPE_BITS, Address
from tilesweep.emulator.races.history import ASYNC, PROXY, REDUCTION, STRONG

_COMPLETE_TX = "mbarrier::complete_tx::bytes"
_COST = 200
_NAN = 0x7FF7  # repeated, it is a NaN of every width

Reduction = tuple[str, str]  # the operation and the type of its elements


def _reduce(
    batch: Batch,
    space: str,
    lanes: Lanes,
    addresses: Array,
    data: Array,
    sizes: Array,
    mode: int,
    agents: Array,
    reduction: Reduction,
) -> None:
    """Each element in the first `sizes` bytes is atomic on its own."""
    dtype = atomics.numeric(reduction[1])
    rows, columns = (np.arange(0, data.itemsize, dtype.itemsize) < sizes[:, None]).nonzero()
    update = atomics.updater(reduction[0], [as_bytes(data).view(dtype)[rows, columns]])
    where = addresses[rows] + columns * dtype.itemsize
    spaces.modify(
        batch,
        space,
        lanes.where(rows),
        where,
        dtype.itemsize,
        mode | STRONG | REDUCTION,
        update,
        agents[rows],
    )


def deliver(
    batch: Batch,
    issuers: Lanes,
    barriers: Array,
    owners: Array,
    addresses: Array,
    data: Array,
    mode: int = ASYNC | PROXY,
    reduction: Reduction | None = None,
) -> None:
    """Write or reduce into shared memory, and count the bytes off each issuer's mbarrier."""
    lanes, mbarriers = issuers.where(owners), batch.unit(Mbarriers)
    agents = mbarriers.engines(issuers, barriers)[owners]
    if reduction:
        sizes = np.full(lanes.size, data.itemsize)
        _reduce(batch, "shared", lanes, addresses, data, sizes, mode, agents, reduction)
    else:
        offsets = batch.shared.resolve(lanes, addresses, data.itemsize)
        batch.shared.store(spaces.begin(batch, lanes, data.itemsize, mode, agents), offsets, data)
    mbarriers.transfer(issuers, barriers, np.bincount(owners, minlength=issuers.size) * data.itemsize)


def _multicast(
    batch: Batch, issuers: Lanes, barriers: Array, masks: Array, units: Units, data: Array, paired: bool
) -> None:
    """Deliver to the same offsets in each block that a lane's mask names.

    If `paired`, the bytes count on the block of each one's pair that is as odd or even as the barrier's.
    """
    for rank in range(int(masks.max()).bit_length()):
        chosen = masks >> rank & 1 != 0
        if some(kept := chosen[units.owners]):
            owners, named = (chosen.cumsum() - 1)[units.owners[kept]], barriers[chosen]
            signalled = in_block(rank & ~1 | named >> RANK_SHIFT & 1 if paired else rank, named)
            deliver(
                batch, issuers.where(chosen), signalled, owners, in_block(rank, units.near[kept]), data[kept]
            )


class _BulkGroups:
    """Each thread's bulk stores are two engines: one has read the source, the other has also written."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._commits = dict[int, list[int]]()  # the times of each issuing lane's commits
        self._unread = dict[int, int]()  # the time of each lane's last store, until it is waited for
        batch.on_exit.append(self._check_exits)

    def issued(self, lanes: Lanes, time: int) -> None:
        if self._batch.launch.history.check_races:
            self._unread |= dict.fromkeys(lanes.index.tolist(), time)

    def _check_exits(self) -> None:
        roster, history = self._batch.roster, self._batch.launch.history
        running = roster.running
        for lane, time in list(self._unread.items()):
            if not running[lane // roster.geometry.stride]:
                store = history.instruction_at(time)
                detail = (
                    f"its block exits while the {store.opcode} at {store.location} reads its shared memory"
                )
                advice = "a cp.async.bulk.wait_group is missing"
                # CUTLASS waits on every other architecture, but its sm_100 GEMMs do not.
                usual = self._batch.program.module.target.startswith("sm_10")
                self._batch.report(Violation("race", lane, f"{detail}; {advice}", store.location), usual)
                del self._unread[lane]

    def agents(self, lanes: Lanes, stage: str) -> Array:
        for lane in lanes.index.tolist():
            self._commits.setdefault(lane, [])
        return self._batch.clocks.engine_agents(lanes, self._columns(lanes.column, stage))

    def _columns(self, threads: Array, stage: str) -> Array:
        return np.array([self._batch.clocks.engine((stage, thread)) for thread in threads.tolist()])

    def commit(self, lanes: Lanes) -> None:
        for lane in self._commits.keys() & lanes.index.tolist():
            self._commits[lane].append(self._batch.launch.history.now)

    def wait(self, lanes: Lanes, pending_groups: int, stages: tuple[str, ...]) -> None:
        waiting = sorted(self._commits.keys() & lanes.index.tolist())
        index = np.array([lane for lane in waiting if len(self._commits[lane]) > pending_groups], np.int64)
        times = np.array([self._commits[lane][-1 - pending_groups] for lane in index.tolist()])
        for lane, time in zip(index.tolist(), times.tolist(), strict=True):
            if self._unread.get(lane, time) <= time:
                self._unread.pop(lane, None)
        for stage in stages if len(index) else ():
            columns = self._columns(index % self._batch.clocks.threads, stage)
            self._batch.clocks.learn_engines(index, columns, times)


def _write_out(batch: Batch, issuers: Lanes, units: Units, reduction: str | None, type_: str) -> None:
    """From shared to global memory. Units beyond the tensor are dropped."""
    if units.width != UNIT:
        raise Violation(
            "unsupported", issuers.index[0], "a store through a tensor map that pads its elements"
        )
    groups, memory = batch.unit(_BulkGroups), batch.launch.memory
    lanes = issuers.where(units.owners)
    offsets = batch.shared.resolve(lanes, units.near, UNIT)
    reading = spaces.begin(batch, lanes, UNIT, ASYNC | PROXY, groups.agents(issuers, "read")[units.owners])
    data, writers = batch.shared.load(reading, offsets), groups.agents(issuers, "written")
    groups.issued(issuers, reading.time)
    if not some(used := units.sizes > 0):
        return
    target = memory.resolve(lanes.where(used), units.far[used], UNIT, units.sizes[used])
    batch.tally.global_access(batch.step.site, "store", lanes.where(used), target.packed, units.sizes[used])
    if reduction:
        agents = writers[units.owners]
        _reduce(
            batch, "global", lanes, units.far, data, units.sizes, ASYNC | PROXY, agents, (reduction, type_)
        )
        return
    whole = (units.sizes == UNIT).nonzero()[0]
    rows, columns = (np.arange(UNIT) < units.sizes[:, None] % UNIT).nonzero()
    for at, offset, values in ((whole, 0, data[whole]), (rows, columns, as_bytes(data)[rows, columns])):
        if len(at):
            part, width = lanes.where(at), values.itemsize
            access = spaces.begin(batch, part, width, ASYNC | PROXY, writers[units.owners[at]])
            memory.store(access, memory.resolve(part, units.far[at] + offset, width), values)


def _cutter(decoder: Decoder, tensor: bool, inbound: bool) -> Callable[[Group], Iterable[Units]]:
    """Reads the operands that say what to copy."""
    target, origin, *rest = decoder.operands(2 if tensor else 3, 7)
    near_operand, far_operand = (target, origin) if inbound else (origin, target)
    near, far = decoder.address(near_operand), decoder.address(far_operand)
    if not tensor:
        size = decoder.source(rest[0], "u32")
        return lambda g: [range_units(g.lanes, near(g), far(g), g.lanes.spread(size(g)))]
    rank = int(decoder.need("1d", "2d", "3d", "4d", "5d")[0])
    decoder.allow("tile")
    if not isinstance(far_operand, Address) or len(far_operand.coordinates) != rank:
        raise decoder.malformed(f"expected a tensor map with {rank} coordinates")
    coordinates = decoder.sources(far_operand.coordinates, "s32")

    def cut(group: Group) -> Iterable[Units]:
        corners = np.stack([group.lanes.spread(source(group)) for source in coordinates], axis=1)
        return box_units(
            group.batch, group.lanes, near(group), far(group), corners.view(np.int32).astype(np.int64)
        )

    return cut


def _bulk_copy(decoder: Decoder) -> Run:
    skip_cache_hints(decoder)
    decoder.classify("async_copy", _COST)
    tensor = decoder.take("tensor") is not None
    target, origin = decoder.need("global", *SHARED_SPACES), decoder.need("global", *SHARED_SPACES)
    reduction = decoder.need(*atomics.OPERATIONS) if ".reduce." in decoder.instruction.opcode else None
    cut = _cutter(decoder, tensor, inbound=target != "global")
    type_ = decoder.type() if reduction and not tensor else ""
    if target == "global":
        decoder.need("bulk_group")
        decoder.allow("noftz")

        def store(group: Group) -> None:
            for units in cut(group):
                if len(units.owners):
                    _write_out(group.batch, group.lanes, units, reduction, type_ or units.type)

        return store
    decoder.need(_COMPLETE_TX)
    paired = decoder.take("cta_group::1", "cta_group::2") == "cta_group::2"
    multicast, position = decoder.take("multicast::cluster") is not None, 2 if tensor else 3
    operands = decoder.operands(position + 1 + multicast, 7)
    barrier = decoder.address(operands[position])
    mask = decoder.source(operands[position + 1], "u32") if multicast else None

    def load(group: Group) -> None:
        batch, issuers = group.batch, group.lanes
        for units in cut(group):
            if not len(units.owners):
                continue
            lanes, barriers = issuers.where(units.owners), barrier(group)
            # The source is read until the mbarrier completes. A multicast has several, so its issuer reads.
            mode = PROXY if mask else ASYNC | PROXY
            agents = (
                lanes.agent
                if mask
                else batch.unit(Mbarriers).engines(issuers, barriers, check=False)[units.owners]
            )
            if origin == "global":
                data = fetch(batch, lanes, units.far, units.width, units.sizes, mode, agents)
                if units.fills_nan:
                    as_bytes(data).view(np.uint16)[np.arange(0, UNIT, 2) >= units.sizes[:, None]] = _NAN
            else:
                offsets = batch.shared.resolve(lanes, units.far, UNIT)
                data = batch.shared.load(spaces.begin(batch, lanes, UNIT, mode, agents), offsets)
            if mask:
                _multicast(batch, issuers, barriers, issuers.spread(mask(group)), units, data, paired)
            else:
                how = (reduction, type_) if reduction else None
                deliver(batch, issuers, barriers, units.owners, units.near, data, reduction=how)

    return load


def _commit(decoder: Decoder) -> Run:
    decoder.classify("barrier", cost=10)
    return lambda group: group.batch.unit(_BulkGroups).commit(group.lanes)


def _wait(decoder: Decoder) -> Run:
    decoder.classify("barrier", cost=30)
    stages = ("read",) if decoder.take("read") else ("read", "written")
    pending = decoder.constant(decoder.operands(1)[0])
    return lambda group: group.batch.unit(_BulkGroups).wait(group.lanes, pending, stages)


def _async_store(decoder: Decoder) -> Run:
    decoder.need(_COMPLETE_TX)
    decoder.allow("weak", "relaxed", "cluster")
    decoder.classify("async_copy", _COST)
    space, count = take_space(decoder), int((decoder.take("v2", "v4") or "v1")[1])
    type_, (place, origin, mbarrier) = decoder.need(*TYPE_BITS), decoder.operands(3)
    reduction = (decoder.need(*atomics.OPERATIONS), type_) if decoder.name == "red" else None
    address, barrier = shared_address(decoder, place, space), shared_address(decoder, mbarrier, space)
    sources = decoder.sources(decoder.items(origin, count), type_)

    def run(group: Group) -> None:
        lanes = group.lanes
        data = pack([source(group) for source in sources], lanes.size)
        deliver(
            group.batch, lanes, barrier(group), np.arange(lanes.size), address(group), data, ASYNC, reduction
        )

    return run


def _zero_range(decoder: Decoder) -> Run:
    decoder.allow("weak")
    decoder.classify("shared_store", _COST)
    place, length, _ = decoder.operands(3)
    address, size = shared_address(decoder, place, take_space(decoder)), decoder.source(length, "u32")

    def run(group: Group) -> None:
        batch, sizes = group.batch, group.lanes.spread(size(group))
        if some(odd := sizes % 8 != 0):
            raise Violation("misaligned", group.lanes.index[odd][0], "its size is not a multiple of 8")
        owners, words = (np.arange(0, min(sizes.max(), batch.shared.window), 8) < sizes[:, None]).nonzero()
        if len(owners):
            lanes = group.lanes.where(owners)
            offsets = batch.shared.resolve(lanes, address(group)[owners] + 8 * words, 8)
            batch.shared.store(spaces.begin(batch, lanes, 8), offsets, np.zeros(lanes.size, np.uint64))

    return run


HANDLERS: dict[str, Handler] = {
    "cp.async.bulk": _bulk_copy,
    "cp.reduce.async.bulk": _bulk_copy,
    "cp.async.bulk.commit_group": _commit,
    "cp.async.bulk.wait_group": _wait,
    "st.async": _async_store,
    "red.async": _async_store,
    "st.bulk": _zero_range,
}
