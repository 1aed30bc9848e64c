"""Vector clocks: which accesses each thread of a batch is ordered after.

A clock holds, for each agent of a cluster, the time up to which that agent's accesses are known.
Threads that have synchronised have equal clocks, so each thread only points at a row of a pool.
"""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from tilesweep.emulator.arrays import WARP, Array, distinct, every, partition, run_starts, some
from tilesweep.emulator.faults import Violation
from tilesweep.emulator.machine.lanes import Lanes, Roster
from tilesweep.emulator.races.history import (
    AGENT_MASK,
    COLLECTIVE,
    IN_FLIGHT,
    STRONG,
    Hearsay,
    History,
    combine,
    later,
    time_of,
)

_SPARE_COLUMNS = 32
_NOTHING: Hearsay = {}


class Knowledge(NamedTuple):
    """What a thread hands over when it arrives at a barrier. `|` joins two."""

    clock: Array = np.zeros(0, np.int32)
    hearsay: Hearsay = _NOTHING

    def __or__(self, other: "Knowledge") -> "Knowledge":
        clock = later(self.clock, other.clock) if len(self.clock) else other.clock
        return Knowledge(clock, combine(self.hearsay, other.hearsay))


class Clocks:
    def __init__(self, history: History, roster: Roster) -> None:
        self.history = history
        self.roster = roster
        self.threads = roster.geometry.cluster_lanes
        # The last barrier of each whole cluster. Most checks need nothing else.
        self.floor = np.zeros(roster.clusters, np.int64)
        # What each cluster has read from flags, and will acquire at its next fence.
        self.observed: dict[int, Hearsay] = {}
        # The same, as of its last barrier.
        self._announced: dict[int, Hearsay] = {}
        # Accesses that a fence.proxy.async has followed: [clusters, threads].
        self.proxy_fenced = np.zeros((roster.clusters, self.threads), np.int32)
        self._rows = np.zeros((64, self.threads), np.int32)
        self._used = 1
        self._row_of = np.zeros(roster.size, np.int64)
        self._hearsay: dict[int, Hearsay] = {}  # by row

    def engine(self, key: Hashable) -> int:
        """The column of an asynchronous engine; the same in every cluster."""
        engines = self.history.engines
        column = engines.setdefault(key, self.threads + len(engines))
        if column >> self.history.column_bits:
            raise Violation("unsupported", 0, f"more than {len(engines) - 1} mbarriers in a cluster")
        if column >= self._rows.shape[1]:
            self._rows = np.pad(self._rows, ((0, 0), (0, column + _SPARE_COLUMNS - self._rows.shape[1])))
        return column

    def engine_agents(self, lanes: Lanes, columns: Array | int) -> Array:
        return np.asarray(lanes.agent - lanes.column + columns)

    def horizon(self, lanes: Lanes) -> int:
        """A time before which every thread's accesses are known to all of `lanes` in its cluster."""
        return int(min(self.floor[lanes.clusters].tolist()))

    # Synchronisation

    def barrier(self, lanes: Lanes) -> None:
        """`lanes` are all the live threads of their blocks."""
        geometry = self.roster.geometry
        if geometry.cluster_size == 1:
            self.floor[lanes.clusters] = self.history.now
            for cluster in self.observed.keys() & lanes.clusters.tolist() if self.observed else ():
                self._announced[cluster] = self.observed[cluster]
            if self._hearsay or self.history.engines:
                self.synchronize(lanes, lanes.block)
        else:
            # Threads that have exited count as having arrived.
            everyone = self.roster.lanes(np.repeat(lanes.per_block > 0, geometry.stride).nonzero()[0])
            self.synchronize(everyone, everyone.block)

    def synchronize(self, lanes: Lanes, party: Array) -> None:
        """Lanes with the same `party` exchange all that they know. Each party's lanes are adjacent."""
        if not self.history.check_races:
            return
        new_party = run_starts(party)
        number = new_party.cumsum() - 1
        start = self._allocate(int(number[-1]) + 1)
        old = self._row_of[lanes.index]
        runs = (new_party | run_starts(old)).nonzero()[0]
        joined = self._rows[old[runs]]
        if len(runs) > number[-1] + 1:
            joined = np.maximum.reduceat(joined, new_party[runs].nonzero()[0], axis=0)
        joined[number, lanes.column] = self.history.now
        self._rows[start : self._used] = joined
        self._row_of[lanes.index] = start + number
        if self._hearsay:
            for row, new in zip(old[runs].tolist(), (start + number[runs]).tolist(), strict=True):
                self._add_hearsay(new, self._hearsay.get(row, _NOTHING))

    def knowledge(self, index: Array) -> Knowledge:
        """All that these lanes of one cluster know, their own accesses included."""
        rows = list(set(self._row_of[index].tolist()))
        clock = self._rows[rows[0]].copy() if len(rows) == 1 else self._rows[rows].max(axis=0)
        threads = clock[: self.threads]
        np.maximum(threads, int(self.floor[index[0] // self.threads]), out=threads)
        threads[index % self.threads] = self.history.now
        hearsay = _NOTHING
        for row in rows if self._hearsay else ():
            hearsay = combine(hearsay, self._hearsay.get(row, _NOTHING))
        return Knowledge(clock, hearsay)

    def learn(self, index: Array, knowledge: Knowledge) -> None:
        """Teach lanes of one cluster."""
        clock, hearsay = knowledge
        rows, start = self._fork(index)
        known = rows[:, : len(clock)]
        np.maximum(known, clock, out=known)
        for row in range(start, start + len(rows)) if hearsay else ():
            self._add_hearsay(row, hearsay)

    def learn_engines(self, index: Array, columns: Array, times: Array) -> None:
        """Each lane has waited for an engine's work up to a time."""
        self._fork(index, columns << 28 | times)
        rows = self._row_of[index]
        self._rows[rows, columns] = np.maximum(self._rows[rows, columns], times)

    def _fork(self, index: Array, lesson: Array | None = None) -> tuple[Array, int]:
        """Give the lanes new copies of their rows. Neighbours that will stay equal keep sharing one."""
        starts = run_starts(self._row_of[index])
        if lesson is not None:
            starts |= run_starts(lesson) | run_starts(index // self.threads)
        number = starts.cumsum() - 1
        start = self._allocate(int(number[-1]) + 1)
        old = self._row_of[index[starts]]
        self._rows[start : self._used] = self._rows[old]
        self._row_of[index] = start + number
        for new, row in enumerate(old.tolist(), start) if self._hearsay else ():
            self._add_hearsay(new, self._hearsay.get(row, _NOTHING))
        return self._rows[start : self._used], start

    def _add_hearsay(self, row: int, hearsay: Hearsay) -> None:
        if hearsay:
            self._hearsay[row] = combine(self._hearsay.get(row, _NOTHING), hearsay)

    def _allocate(self, count: int) -> int:
        """Reserve rows. This may renumber those in use."""
        if self._used + count > len(self._rows):
            live = distinct(self._row_of)
            rows = np.empty((max(4 * (len(live) + count), 64), self._rows.shape[1]), np.int32)
            rows[: len(live)] = self._rows[live]
            heard = self._hearsay
            self._hearsay = {new: heard[row] for new, row in enumerate(live.tolist()) if row in heard}
            self._rows, self._used, self._row_of = rows, len(live), live.searchsorted(self._row_of)
        self._used += count
        return self._used - count

    # Queries

    def one_of_each_clock(self, index: Array) -> list[int]:
        return list(index[np.unique(self._row_of[index], return_index=True)[1]])

    def unordered(self, stamps: Array, index: Array, mode: int) -> Array:
        """The positions at which the stamped access races with the present one by that lane."""
        time, agent = time_of(stamps), stamps & AGENT_MASK
        column = agent & (1 << self.history.column_bits) - 1
        cluster = (agent >> self.history.column_bits) - self.roster.first_cluster
        own_cluster = index // self.threads
        settled = stamps < IN_FLIGHT
        known = time <= self._rows[self._row_of[index], np.minimum(column, self._rows.shape[1] - 1)]
        known &= settled | (column >= self.threads)
        known |= settled & ((time <= self.floor[own_cluster]) | (cluster * self.threads + column == index))
        known &= cluster == own_cluster
        known |= stamps == 0
        doubtful = (~known).nonzero()[0]
        if len(doubtful):
            excused = self._excused(
                stamps[doubtful], cluster[doubtful], column[doubtful], index[doubtful], mode
            )
            doubtful = doubtful[~excused]
        return np.asarray(doubtful)

    def _excused(self, stamps: Array, cluster: Array, column: Array, index: Array, mode: int) -> Array:
        """The rarer ways to be ordered: atomicity, the warp's collective accesses, and flags in memory."""
        modes, time = self.history.modes(stamps), time_of(stamps)
        excused: Array = modes & mode & STRONG != 0
        if every(excused):
            return excused
        own = cluster == index // self.threads
        collective = modes & COLLECTIVE != 0
        if some(mine := collective & own):
            warp = column[mine] // WARP
            rows = self._rows[self._row_of[index[mine], None], warp[:, None] * WARP + np.arange(WARP)]
            excused[mine] |= (warp == index[mine] % self.threads // WARP) | (time[mine] <= rows.max(axis=1))
        waited_for = (stamps < IN_FLIGHT) | (column >= self.threads)
        rest = (~excused & waited_for).nonzero()[0]
        if not self._hearsay and not self.observed:
            return excused
        source = cluster + self.roster.first_cluster
        readers = self._row_of[index] * self.roster.clusters + index // self.threads
        for _, part in partition(readers[rest] << 28 | source[rest]):
            at = rest[part]
            lane, key = int(index[at[0]]), int(~source[at[0]] if own[at[0]] else source[at[0]])
            # An acquire flushes stale copies from the cache. A volatile access goes past them, and there are
            # none of what nobody read before it was written; a barrier then keeps the compiler from hoisting.
            heard = [(self._hearsay.get(int(self._row_of[lane]), _NOTHING), at)]
            if mode & STRONG:
                heard.append((self.observed.get(lane // self.threads, _NOTHING), at))
            elif announced := self._announced.get(lane // self.threads):
                heard.append((announced, at[~np.isin(time[at], list(self.history.overwrites))]))
            for hearsay, at in heard:
                clock = hearsay.get(key)
                if clock is not None:
                    inside = column[at] < len(clock)
                    excused[at] |= inside & (time[at] <= clock.take(column[at], mode="clip"))
        return excused
