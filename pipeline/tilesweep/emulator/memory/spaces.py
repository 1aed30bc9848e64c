"""Sends an instruction's accesses to the right state space, and counts them."""

from collections.abc import Callable, Iterator

import numpy as np

from tilesweep.emulator.arrays import Array, chunk, every, some
from tilesweep.emulator.faults import Violation
from tilesweep.emulator.machine.batch import Batch
from tilesweep.emulator.machine.lanes import Lanes
from tilesweep.emulator.memory.global_memory import CheckedAddresses
from tilesweep.emulator.memory.layout import LOCAL_WINDOW, RANK_SHIFT, SHARED_WINDOW, window_of
from tilesweep.emulator.races.access import Access
from tilesweep.emulator.races.cells import WIDEST

Part = tuple[str, Lanes, Array, Array | slice]  # space, lanes, addresses, positions among all the lanes


def begin(batch: Batch, lanes: Lanes, width: int, mode: int = 0, agents: Array | None = None) -> Access:
    """Give the running instruction's next accesses a time."""
    mode |= batch.step.mode
    time = batch.launch.history.tick(batch.step.instruction, mode)
    return Access(batch.clocks, lanes, width, mode, time, lanes.agent if agents is None else agents)


def route(space: str, lanes: Lanes, addresses: Array) -> Iterator[Part]:
    """Split generic addresses by the space that they point into."""
    if space == "param":  # a kernel's parameters are in global memory, a function's in local
        yield "const" if addresses[0] >= SHARED_WINDOW else "argument", lanes, addresses, slice(None)
    elif space != "generic":
        yield space, lanes, addresses, slice(None)
    else:
        windows = window_of(addresses)
        shared, local = windows == SHARED_WINDOW, windows == LOCAL_WINDOW
        for name, mask, base in (
            ("global", ~(shared | local), 0),
            ("shared", shared, SHARED_WINDOW),
            ("local", local, LOCAL_WINDOW),
        ):
            if every(mask):
                yield name, lanes, addresses - base, slice(None)
            elif some(mask):
                yield name, lanes.where(mask), addresses[mask] - base, mask


def shared_offsets(batch: Batch, lanes: Lanes, addresses: Array, width: int) -> Array:
    offsets, passes = batch.shared.pattern(lanes, addresses, width)
    batch.tally.shared_access(batch.step, passes)
    return offsets


def _load(batch: Batch, space: str, lanes: Lanes, addresses: Array, width: int, mode: int) -> Array:
    if space == "shared":
        return batch.shared.load(
            begin(batch, lanes, width, mode), shared_offsets(batch, lanes, addresses, width)
        )
    if space in ("local", "argument"):
        if space == "local":
            batch.tally.add(batch.step.site, "local_accesses", lanes.warps_per_call)
        return batch.local.load(lanes, addresses, width)
    memory = batch.launch.memory
    target = memory.resolve(lanes, addresses, width)
    if space == "const":
        return memory.peek(target, width)
    batch.tally.global_access(batch.step.site, "load", lanes, target.packed, width)
    return memory.load(begin(batch, lanes, width, mode), target)


def _halves(batch: Batch, direction: str, lanes: Lanes, addresses: Array) -> tuple[Lanes, CheckedAddresses]:
    """A 32-byte access to global memory is one request, but is carried out as two of 16 bytes."""
    memory = batch.launch.memory
    whole = memory.resolve(lanes, addresses, 2 * WIDEST)
    batch.tally.global_access(batch.step.site, direction, lanes, whole.packed, 2 * WIDEST)
    halves = (addresses[:, None] + [0, WIDEST]).reshape(-1)
    return lanes.repeat(2), memory.resolve(lanes.repeat(2), halves, WIDEST)


def load(batch: Batch, space: str, lanes: Lanes, addresses: Array, width: int, mode: int = 0) -> Array:
    """One element of `width` bytes for each lane."""
    if width > WIDEST:
        lanes, target = _halves(batch, "load", lanes, addresses)
        return batch.launch.memory.load(begin(batch, lanes, WIDEST, mode), target).view(chunk(width))
    if space not in ("generic", "param"):
        return _load(batch, space, lanes, addresses, width, mode)
    data = np.empty(lanes.size, chunk(width))
    for name, part, where, positions in route(space, lanes, addresses):
        data[positions] = _load(batch, name, part, where, width, mode)
    return data


def store(batch: Batch, space: str, lanes: Lanes, addresses: Array, data: Array, mode: int = 0) -> None:
    width, site = data.itemsize, batch.step.site
    if width > WIDEST:
        lanes, target = _halves(batch, "store", lanes, addresses)
        batch.launch.memory.store(begin(batch, lanes, WIDEST, mode), target, data.view(chunk(WIDEST)))
        batch.launch.progress += 1
        return
    for name, part, where, positions in route(space, lanes, addresses):
        if name == "shared":
            offsets = shared_offsets(batch, part, where, width)
            batch.shared.store(begin(batch, part, width, mode), offsets, data[positions])
        elif name in ("local", "argument"):
            if name == "local":
                batch.tally.add(site, "local_accesses", part.warps_per_call)
            batch.local.store(part, where, data[positions])
        else:
            target = batch.launch.memory.resolve(part, where, width)
            batch.tally.global_access(site, "store", part, target.packed, width)
            batch.launch.memory.store(begin(batch, part, width, mode), target, data[positions])
        batch.launch.progress += 1
        batch.launch.chatter += name != "global"


# Given each lane's location, the values there before the instruction, and the lanes' positions, returns
# what each lane reads and what its location finally holds.
Update = Callable[[Array, Array, Array | slice], tuple[Array, Array]]


def modify(
    batch: Batch,
    space: str,
    lanes: Lanes,
    addresses: Array,
    width: int,
    mode: int,
    update: Update,
    agents: Array | None = None,
) -> Array:
    """An atomic read-modify-write. Returns what each lane read."""
    seen = np.empty(lanes.size, chunk(width))
    memory = batch.launch.memory
    for name, part, where, positions in route(space, lanes, addresses):
        access = begin(batch, part, width, mode, None if agents is None else agents[positions])
        if name == "shared":
            offsets = shared_offsets(batch, part, where, width)
            before = batch.shared.current(access, offsets, log=False)
            seen[positions], after = update(offsets, before, positions)
            batch.shared.store(access, offsets, after)
        else:
            target = memory.resolve(part, addresses[positions], width)
            memory.shadow.read(access, target.packed, log=False)
            before = memory.current(part, target, width)
            seen[positions], after = update(target.packed, before, positions)
            memory.store(access, target, after, "updated")
        batch.launch.progress += before.tobytes() != after.tobytes()
    return seen


def flag_names(batch: Batch, space: str, lanes: Lanes, addresses: Array) -> Array:
    """A number for each location that is the same for every thread of the launch that can reach it."""
    names = addresses.copy()
    for name, part, where, positions in route(space, lanes, addresses):
        if name == "shared":
            before = batch.roster.first_block * batch.shared.window
            names[positions] = -(batch.shared.resolve(part, where, 1) + before)
    return names


def check_alignment(batch: Batch, space: str, lanes: Lanes, addresses: Array, alignment: int) -> None:
    """For an access that is carried out in smaller pieces."""
    if not np.bitwise_or.reduce(addresses) & alignment - 1:
        return
    crooked = (addresses & alignment - 1).nonzero()[0][:1]
    ((name, lane, address, _),) = route(space, lanes.where(crooked), addresses[crooked])
    if name == "shared":
        where = batch.shared.describe(int(address[0]) % (1 << RANK_SHIFT))
    elif name == "local":
        where = f"local address {address[0]:#x}"
    else:
        where = batch.launch.memory.describe(int(batch.launch.memory.resolve(lane, address, 1).packed[0]))
    raise Violation("misaligned", lane.index[0], f"{where} is not {alignment}-byte aligned")
