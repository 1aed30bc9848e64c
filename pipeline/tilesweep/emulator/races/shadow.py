"""The shadow of one state space: who wrote each byte last, and who has read it since."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from tilesweep.emulator.arrays import Array, as_bytes, every, first, run_starts, some
from tilesweep.emulator.faults import Violation
from tilesweep.emulator.machine.lanes import Lanes
from tilesweep.emulator.memory.regions import BlindRead
from tilesweep.emulator.races.cells import Cells
from tilesweep.emulator.races.clocks import Clocks
from tilesweep.emulator.races.history import (
    AGENT_MASK,
    ASYNC,
    COPIED,
    IN_FLIGHT,
    PROXY,
    STRONG,
    TIME_SHIFT,
    time_of,
)
from tilesweep.emulator.races.reads import Read, ReadLog

ANY_BUFFER = -1


class Access(NamedTuple):
    """One instruction's accesses, apart from their addresses."""

    clocks: Clocks
    lanes: Lanes  # the thread whose knowledge each access is checked against
    width: int
    mode: int
    time: int
    agents: Array  # whom each access is recorded as

    def stamps(self) -> Array:
        return self.agents | (self.time << TIME_SHIFT | (IN_FLIGHT if self.mode & ASYNC else 0))


class _Twins(NamedTuple):
    time: int
    addresses: Array
    width: int
    agents: Array


class Space(Protocol):
    def locate(self, addresses: Array) -> tuple[Array, int]:
        """The offset of each address in the shadow, and the size of the shadow."""

    def describe(self, address: int) -> str:
        """The buffer and the offset in it."""


class Shadow:
    def __init__(self, space: Space, blind_read: BlindRead | None = None) -> None:
        """A space with `blind_read` is private: it is seen by one cluster only, and starts unwritten."""
        self._space = space
        self._blind_read = blind_read
        self._private = blind_read is not None
        self._writes = Cells(np.int64)
        self._logs: dict[tuple[int, int], ReadLog] = {}  # by mode and set of buffers
        self._written = 0  # the set of buffers, one bit each
        self._twins: deque[_Twins] = deque(maxlen=64)

    def read(self, access: Access, addresses: Array, buffers: int = ANY_BUFFER, log: bool = True) -> None:
        checking = access.clocks.history.check_races
        if self._private or (checking and buffers & self._written):
            stamps = self._last_writes(access, addresses)
            if checking:
                self._check_read(access, addresses, stamps)
        if checking and log:
            key = (access.mode & (STRONG | ASYNC), buffers)
            if key not in self._logs:
                self._logs[key] = ReadLog(self._space.locate)
            self._logs[key].add(Read(access.time, addresses, access.width, access.agents))

    def write(
        self,
        access: Access,
        addresses: Array,
        unchanged: Callable[[], Array],
        data: Array,
        buffers: int,
    ) -> None:
        """Call before memory changes. `unchanged()` is [accesses, bytes]: where `data` is already there."""
        checking = access.clocks.history.check_races
        if not checking and not self._private:
            return
        offsets, size = self._space.locate(addresses)
        self._writes.fit(size, access.width)
        self._written |= buffers
        if checking:
            self._check_overwrite(access, addresses, self._writes.get(offsets, access.width), unchanged)
            self._check_readers(access, addresses, offsets, size, buffers)
        stamps = access.stamps()
        self._writes.set(offsets, access.width, stamps)
        if checking and not access.mode & STRONG:
            survivors = self._writes.get(offsets, self._writes.width)[:, 0]
            if not every(survivors == stamps):
                self._check_collisions(access, addresses, data, stamps)

    def restamp(self, offsets: Array, width: int, stamps: Array) -> None:
        """Record that earlier writes to a private space have now completed."""
        self._writes.set(offsets, width, stamps)

    def forget_reads(self, time: int) -> None:
        """Every thread is ordered after all threads' reads up to `time`."""
        for (mode, _), log in self._logs.items():
            if not mode & ASYNC:
                log.forget(time)

    def _last_writes(self, access: Access, addresses: Array) -> Array:
        offsets, size = self._space.locate(addresses)
        self._writes.fit(size)
        stamps = self._writes.get(offsets, access.width)
        if self._blind_read and not every(stamps):
            at, cell = (stamps == 0).nonzero()
            self._blind_read(
                access.lanes, at, addresses[at] + cell * self._writes.width, self._space.describe
            )
        return stamps

    def _suspects(self, access: Access, stamps: Array) -> tuple[Array, Array]:
        """The access and cell of each earlier write that the present instruction is not ordered after."""
        horizon = access.clocks.horizon(access.lanes) if self._private else 0
        if int(stamps.max()) >> TIME_SHIFT <= horizon:
            return _NONE, _NONE
        cells = stamps.shape[1]
        alike = cells > 1 and every(stamps == stamps[:, :1])
        if alike and not len(access.clocks.unordered(stamps[:, 0], access.lanes.index, access.mode)):
            return _NONE, _NONE
        index = access.lanes.index.repeat(cells) if cells > 1 else access.lanes.index
        return np.divmod(access.clocks.unordered(stamps.reshape(-1), index, access.mode), cells)

    def _check_read(self, access: Access, addresses: Array, stamps: Array) -> None:
        at, cell = self._suspects(access, stamps)
        if len(at):
            racing, where = stamps[at, cell], addresses[at] + cell * self._writes.width
            bad = ~self._wrote_too(where, access.lanes.agent[at], racing)
            if some(bad):
                i = first(bad)
                raise self._race(access, at[i], where[i], "read", "write", racing[i])
        if access.mode & PROXY and self._private and stamps.min() < IN_FLIGHT:
            self._check_proxy(access, addresses, stamps)

    def _check_proxy(self, access: Access, addresses: Array, stamps: Array) -> None:
        clocks = access.clocks
        at, cell = (stamps < IN_FLIGHT).nonzero()
        stores = stamps[at, cell]
        column = stores & (1 << clocks.history.column_bits) - 1
        bad = time_of(stores) > clocks.proxy_fenced[access.lanes.cluster[at], column]
        if some(bad):
            bad &= clocks.history.modes(stores) & COPIED == 0
        if some(bad):
            i = first(bad)
            advice = "no fence.proxy.async comes between them"
            raise self._race(access, at[i], addresses[at[i]], "read", "write", stores[i], advice)

    def _check_overwrite(
        self, access: Access, addresses: Array, stamps: Array, unchanged: Callable[[], Array]
    ) -> None:
        at, cell = self._suspects(access, stamps)
        if not len(at):
            return
        racing, where = stamps[at, cell], addresses[at] + cell * self._writes.width
        harmless = unchanged().reshape(*stamps.shape, -1)[at, cell].min(axis=1)
        if not every(harmless):
            i = first(~harmless)
            raise self._race(access, at[i], where[i], "write", "write", racing[i])
        self._remember_twins(access, where, self._writes.width, racing & AGENT_MASK)
        self._remember_twins(access, where, self._writes.width, access.agents[at])

    def _check_readers(
        self, access: Access, addresses: Array, offsets: Array, size: int, buffers: int
    ) -> None:
        for (mode, read_buffers), log in self._logs.items():
            if not read_buffers & buffers or mode & access.mode & STRONG:
                continue
            horizon = access.clocks.horizon(access.lanes) if self._private and not mode & ASYNC else 0
            if overlap := log.overwritten(offsets, access.width, size, horizon):
                stamps, at = overlap
                if not self._private and not mode & STRONG:
                    access.clocks.history.overwrites.add(access.time)
                stamps = stamps | IN_FLIGHT if mode & ASYNC else stamps
                for i in access.clocks.unordered(stamps, access.lanes.index[at], access.mode)[:1]:
                    raise self._race(access, at[i], addresses[at[i]], "write", "read", stamps[i])

    def _check_collisions(self, access: Access, addresses: Array, data: Array, stamps: Array) -> None:
        """Threads of one instruction may share an address only if they write the same value."""
        order = np.argsort(addresses, kind="stable")
        values = as_bytes(data)[order]
        repeated = ~run_starts(addresses[order])[1:]
        clash = repeated & (values[1:] != values[:-1]).any(axis=1)
        if some(clash):
            earlier, at = order[first(clash) :][:2]
            raise self._race(access, at, addresses[at], "write", "write", stamps[earlier] & ~IN_FLIGHT)
        twins = np.concatenate((order[1:][repeated], order[:-1][repeated]))
        self._remember_twins(access, addresses[twins], access.width, access.agents[twins])

    # Unordered writes of one value are harmless, but the shadow names only one of the writers. The
    # others are remembered here, by warp, so that they may read the value back.

    def _remember_twins(self, access: Access, addresses: Array, width: int, agents: Array) -> None:
        self._twins.append(_Twins(access.time, addresses, width, agents))

    def _wrote_too(self, addresses: Array, agents: Array, stamps: Array) -> Array:
        wrote = np.zeros(len(stamps), np.bool_)
        for _, written, width, writers in self._twins:
            wrote |= np.isin(_twin_keys(addresses & -width, agents), _twin_keys(written, writers))
        # The times never match a write in flight.
        return wrote & np.isin(stamps >> TIME_SHIFT, [twins.time for twins in self._twins])

    def _race(
        self, access: Access, at: int, address: int, verb: str, other: str, stamp: int, advice: str = ""
    ) -> Violation:
        history, stamp = access.clocks.history, int(stamp)
        if not advice:
            clusters = {
                (int(agent) & AGENT_MASK) >> history.column_bits for agent in (stamp, access.agents[at])
            }
            if stamp & IN_FLIGHT:
                advice = "that access is asynchronous, and no wait for it comes first"
            elif len(clusters) > 1:
                advice = "blocks are ordered only by a fence, then an atomic or volatile flag, then a fence"
            else:
                advice = "no barrier orders them"
        where = self._space.describe(int(address))
        detail = f"its {verb} of {where} races with the {other} by {history.describe(stamp)}; {advice}"
        return Violation("race", access.lanes.index[at], detail)


_NONE = np.zeros(0, np.int64)


def _twin_keys(addresses: Array, agents: Array) -> Array:
    return addresses << 26 ^ agents >> 5
