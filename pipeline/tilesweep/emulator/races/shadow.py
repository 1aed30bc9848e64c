"""The shadow of one state space: who wrote each byte last, and who has read it since."""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np

from tilesweep.emulator.arrays import Array, as_bytes, every, run_starts, some
from tilesweep.emulator.memory.regions import BlindRead
from tilesweep.emulator.races import visibility
from tilesweep.emulator.races.access import NO_CONFLICTS, Access, Conflicts, Space, violations
from tilesweep.emulator.races.cells import Cells
from tilesweep.emulator.races.excuses import Twins, unobserved
from tilesweep.emulator.races.history import (
    AGENT_MASK,
    ASYNC,
    IN_FLIGHT,
    NARROW,
    NONCOHERENT,
    PROXY,
    REDUCTION,
    STRONG,
    TIME_SHIFT,
)
from tilesweep.emulator.races.reads import Read, ReadLog
from tilesweep.emulator.races.volatile import VolatileData

ANY_BUFFER = -1


class Shadow:
    def __init__(self, space: Space, blind_read: BlindRead | None = None) -> None:
        """A space with `blind_read` is private: it is seen by one cluster only, and starts unwritten."""
        self._space = space
        self._blind_read = blind_read
        self._private = blind_read is not None
        self._writes = Cells(np.int64)
        # Writes that the next write does not stand for: it was waived, or has a wider scope.
        self._displaced: Cells | None = None
        # `_writes` has the last of a run of reductions, and this the first. A plain access follows both.
        self._first_reductions: Cells | None = None
        self._logs: dict[tuple[int, int], ReadLog] = {}  # by mode and set of buffers
        self._written = 0  # the set of buffers, one bit each
        self._twins = Twins()

    @cached_property
    def _volatile(self) -> VolatileData:
        return VolatileData(self._space, self._polls)

    def read(
        self, access: Access, addresses: Array, buffers: int = ANY_BUFFER, log: bool = True
    ) -> Array | None:
        """Returns None, or as [accesses, cells of each] the unwritten cells whose reading is waived."""
        checking, waived = access.clocks.history.check_races, None
        if self._private or (checking and buffers & self._written):
            offsets, size = self._space.locate(addresses)
            self._writes.fit(size)
            stamps = self._writes.get(offsets, access.width)
            if self._blind_read and not every(stamps):
                waived = stamps == 0
                at, cell = waived.nonzero()
                where = addresses[at] + cell * self._writes.width
                waived[at, cell] = self._blind_read(access.lanes, at, where, self._space.describe)
            if checking:
                self._check_read(access, addresses, stamps)
                for older in self._older_writes(access, offsets, size):
                    self._check_read(access, addresses, older)
        if checking and access.mode & STRONG:
            self._volatile.read(access, addresses)
        if checking and log:
            key = (access.mode & (STRONG | ASYNC | NARROW), buffers)
            if key not in self._logs:
                self._logs[key] = ReadLog(self._space.locate)
            self._logs[key].add(Read(access.time, addresses, access.width, access.agents))
        return waived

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
        stamps = access.stamps()
        if checking:
            for older in self._older_writes(access, offsets, size):
                self._check_overwrite(access, addresses, older, unchanged)
            earlier = self._writes.get(offsets, access.width)
            self._displace(self._check_overwrite(access, addresses, earlier, unchanged))
            self._check_readers(access, addresses, offsets, size, buffers)
            if access.mode & PROXY and self._private:
                late = visibility.unfenced_writes(access, addresses, earlier, self._writes.width)
                self._report(access, late, ("write", "write"), visibility.NO_PROXY_FENCE, finding=True)
            if access.mode & STRONG:
                self._volatile.write(access, addresses, earlier, self._writes.width, unchanged, data)
        # Of threads that share an address, the last to have its turn is the one remembered.
        turn = -1 if access.mode & STRONG and access.clocks.history.turns.reversed else 1
        self._writes.set(offsets[::turn], access.width, stamps[::turn])
        if checking and access.mode & REDUCTION:
            self._first_reductions = self._first_reductions or Cells(np.int64)
            self._first_reductions.fit(size, self._writes.width)
            self._first_reductions.fill_zeros(offsets[::-turn], access.width, stamps[::-turn, None])
        elif self._first_reductions:
            self._first_reductions.fit(size, self._writes.width)
            self._first_reductions.set(offsets, access.width, 0)
        if checking and access.mode & NARROW:
            self._displace(Conflicts(addresses, addresses, stamps), access.width)
            self._report(access, visibility.out_of_scope(access, addresses), ("write", "write"))
        elif checking and not access.mode & STRONG:
            survivors = self._writes.get(offsets, self._writes.width)[:, 0]
            if not every(survivors == stamps):
                self._check_collisions(access, addresses, data, stamps)

    def last_writes(self, addresses: Array, width: int) -> Array:
        """[accesses, cells of each]: their stamps, or 0 where this launch has not written."""
        offsets, size = self._space.locate(addresses)
        self._writes.fit(size)
        return self._writes.get(offsets, width)

    def restamp(self, offsets: Array, width: int, stamps: Array) -> None:
        """Record that earlier writes to a private space have now completed."""
        self._writes.set(offsets, width, stamps)

    def forget_reads(self, time: int) -> None:
        """Every thread is ordered after all threads' reads up to `time`."""
        for (mode, _), log in self._logs.items():
            if not mode & ASYNC:
                log.forget(time)

    def _older_writes(self, access: Access, offsets: Array, size: int) -> Iterator[Array]:
        """The stamps that an access must follow besides those of the last writes."""
        for cells in (self._displaced, None if access.mode & STRONG else self._first_reductions):
            if cells:
                cells.fit(size, self._writes.width)
                yield cells.get(offsets, access.width)

    def _displace(self, conflicts: Conflicts, width: int = 0) -> None:
        # A write in flight is left out, because the wait for it could not find it again.
        if conflicts.size and (kept := conflicts.where(conflicts.stamps < IN_FLIGHT)).size:
            self._displaced = self._displaced or Cells(np.int64)
            offsets, size = self._space.locate(kept.addresses)
            self._displaced.fit(size, self._writes.width)
            self._displaced.set(offsets, width or self._writes.width, kept.stamps)

    def _report(
        self,
        access: Access,
        conflicts: Conflicts,
        verbs: tuple[str, str],
        advice: str = "",
        finding: bool = False,
    ) -> None:
        if conflicts.size:
            for _, violation in violations(access, conflicts, self._space.describe, verbs, advice):
                access.clocks.reporter.report(violation, finding)

    def _unordered(self, access: Access, addresses: Array, stamps: Array) -> Conflicts:
        """The earlier writes that the present instruction is not ordered after."""
        horizon = access.clocks.horizon(access.lanes) if self._private else 0
        if int(stamps.max()) >> TIME_SHIFT <= horizon:
            return NO_CONFLICTS
        cells = stamps.shape[1]
        alike = cells > 1 and every(stamps == stamps[:, :1])
        if alike and not len(access.clocks.unordered(stamps[:, 0], access.lanes.index, access.mode)):
            return NO_CONFLICTS
        index = access.lanes.index.repeat(cells) if cells > 1 else access.lanes.index
        if not len(chosen := access.clocks.unordered(stamps.reshape(-1), index, access.mode)):
            return NO_CONFLICTS
        racing = Conflicts.of_cells(addresses, stamps, chosen, self._writes.width)
        return racing if access.mode & STRONG else unobserved(access, racing, self._polls())

    def _polls(self) -> list[ReadLog]:
        return [log for (mode, _), log in self._logs.items() if mode & STRONG]

    def _check_read(self, access: Access, addresses: Array, stamps: Array) -> None:
        verbs, cell_bytes = ("read", "write"), self._writes.width
        if (racing := self._unordered(access, addresses, stamps)).size:
            self._report(access, racing.where(~self._twins.wrote_too(access, racing)), verbs)
        if access.mode & PROXY and self._private:
            late = visibility.unfenced_writes(access, addresses, stamps, cell_bytes)
            self._report(access, late, verbs, visibility.NO_PROXY_FENCE)
        elif access.mode & PROXY and not access.mode & STRONG:
            late = visibility.unfenced_global_writes(access, addresses, stamps, cell_bytes)
            self._report(access, late, verbs, visibility.NO_PROXY_FENCE, finding=True)
        if access.mode & NONCOHERENT:
            stale = Conflicts.of_cells(addresses, stamps, np.flatnonzero(stamps), cell_bytes)
            self._report(access, stale, verbs, visibility.READ_ONLY_CACHE, finding=True)
        if access.clocks.narrow and not access.mode & (STRONG | ASYNC):
            hidden = visibility.unreleased_writes(access, addresses, stamps, cell_bytes)
            self._report(access, hidden, verbs, visibility.BLOCK_SCOPE)

    def _check_overwrite(
        self, access: Access, addresses: Array, stamps: Array, unchanged: Callable[[], Array]
    ) -> Conflicts:
        """Returns the races that were waived."""
        if not (racing := self._unordered(access, addresses, stamps)).size:
            return NO_CONFLICTS
        cell = (racing.addresses - addresses[racing.at]) // self._writes.width
        harmless = unchanged().reshape(*stamps.shape, -1)[racing.at, cell].min(axis=1)
        self._report(access, racing.where(~harmless), ("write", "write"))
        if (twins := racing.where(harmless)).size:
            for agents in (twins.stamps & AGENT_MASK, access.agents[twins.at]):
                self._twins.add(access.time, twins.addresses, self._writes.width, agents)
        return racing.where(~harmless)

    def _check_readers(
        self, access: Access, addresses: Array, offsets: Array, size: int, buffers: int
    ) -> None:
        clocks, verbs = access.clocks, ("write", "read")
        for (mode, read_buffers), log in self._logs.items():
            atomic = mode & access.mode & STRONG
            if not read_buffers & buffers or (atomic and not (mode | access.mode) & NARROW):
                continue
            crosses_proxies = self._private and access.mode & PROXY and not mode & ASYNC
            settled = self._private and not mode & ASYNC and not crosses_proxies
            overlap = log.overwritten(
                offsets, access.width, size, clocks.horizon(access.lanes) if settled else 0
            )
            if overlap is None:
                continue
            stamps, at = overlap
            if not self._private and not mode & STRONG:
                clocks.history.overwrites.add(access.time)
            reads = Conflicts(at, addresses[at], stamps | IN_FLIGHT if mode & ASYNC else stamps)
            racing = reads.where(
                clocks.unordered(reads.stamps, access.lanes.index[at], access.mode, reads=True)
            )
            self._report(access, racing, verbs)
            if atomic or racing.size:  # the next write is not ordered after them through this one
                log.keep(offsets, access.width, (reads if atomic else racing).stamps)
            if crosses_proxies:
                late = visibility.unfenced_reads(access, reads)
                self._report(access, late, verbs, visibility.NO_PROXY_FENCE, finding=True)

    def _check_collisions(self, access: Access, addresses: Array, data: Array, stamps: Array) -> None:
        """Threads of one instruction may share an address only if they write the same value."""
        order = np.argsort(addresses, kind="stable")
        values = as_bytes(data)[order]
        repeated = ~run_starts(addresses[order])[1:]
        if some(clash := repeated & (values[1:] != values[:-1]).any(axis=1)):
            earlier, at = order[:-1][clash], order[1:][clash]
            racing = Conflicts(at, addresses[at], stamps[earlier] & ~IN_FLIGHT)
            self._report(access, racing, ("write", "write"))
            self._displace(racing._replace(stamps=stamps[earlier]), access.width)
        twins = np.concatenate((order[1:][repeated & ~clash], order[:-1][repeated & ~clash]))
        self._twins.add(access.time, addresses[twins], access.width, access.agents[twins])
