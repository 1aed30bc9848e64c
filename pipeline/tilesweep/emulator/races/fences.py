"""Release and acquire: ordering through fences and flags in memory.

A fence publishes what its thread knows. A later strong write from the same cluster attaches to its
address whatever the writer knows that has been published. A warp that reads that address has seen it,
and the next fence of a thread that has heard from the warp acquires it.
"""

from collections import defaultdict
from functools import reduce

import numpy as np

from tilesweep.emulator.arrays import WARP, Array, distinct, partition
from tilesweep.emulator.machine.lanes import Lanes
from tilesweep.emulator.races.clocks import Clocks, Knowledge
from tilesweep.emulator.races.history import BLOCK_SCOPED, NARROW, Hearsay, News, combine, later


class Fences:
    """A `scope` is BLOCK_SCOPED, CLUSTER_SCOPED or, for the device, 0."""

    def __init__(self, clocks: Clocks) -> None:
        self._clocks = clocks
        self._first = clocks.roster.first_cluster
        self._clustered = clocks.roster.geometry.cluster_size > 1
        self._published: dict[int, News] = {}  # by cluster
        self._last_seen: dict[int, News] = {}  # by warp; a spin-wait sees the same again and again
        self._acquirers: dict[int, int] = {}  # the scope at which only some lanes of a warp have acquired

    def release(self, lanes: Lanes, scope: int) -> None:
        for cluster, at in partition(lanes.cluster):
            clock, _ = self.releasing(lanes.index[at], scope)
            key = cluster + self._first
            news = {~key: clock} if scope & NARROW else {key: clock, ~key: clock}
            self._published[cluster] = combine(self._published.get(cluster, {}), news)

    def releasing(self, index: Array, scope: int) -> Knowledge:
        """What lanes of one cluster hand over in an operation that releases."""
        clocks = self._clocks
        knowledge = clocks.knowledge(index)
        if self._clustered and scope == BLOCK_SCOPED:
            clocks.narrow = True
        elif self._clustered:
            released = clocks.cluster_released[index[0] // clocks.threads]
            np.maximum(released, knowledge.clock[: clocks.threads], out=released)
        return knowledge

    def relaxed(self, index: Array) -> Knowledge:
        """What they hand over in a relaxed arrival: what a fence released, and the work they waited for."""
        clocks, cluster = self._clocks, int(index[0]) // self._clocks.threads
        clocks.relaxed = True
        clock, hearsay = clocks.knowledge(index)
        threads = clock[: clocks.threads]
        if cluster not in self._published:
            threads[:] = 0
            return Knowledge(clock)
        np.minimum(threads, self._published[cluster][~(cluster + self._first)][: clocks.threads], out=threads)
        return Knowledge(clock, hearsay)

    def glimpse(self, index: Array, knowledge: Knowledge) -> None:
        """A relaxed wait: what threads did is only seen, until a fence acquires it."""
        clocks, (clock, hearsay) = self._clocks, knowledge
        clocks.relaxed = True
        engines = clock.copy()
        engines[: clocks.threads] = 0
        own = {~(int(index[0]) // clocks.threads + self._first): clock}
        clocks.learn(index, Knowledge(engines, Hearsay(seen=combine(combine(*hearsay), own))))

    def acquire(self, lanes: Lanes, scope: int) -> None:
        self.acquiring(lanes, scope)
        self._clocks.acquire(lanes.index, device_wide=not scope & NARROW)
        if not lanes.whole_warps:
            self._acquirers |= dict.fromkeys(self._last_seen.keys() & lanes.warps.tolist(), scope)

    def share(self, lanes: Lanes) -> None:
        """A shuffle or a vote: one lane's acquire now serves its warp, as cooperative groups expect."""
        for warp in self._acquirers.keys() & lanes.warps.tolist() if self._acquirers else ():
            self._clocks.acquire(lanes.index[lanes.warp == warp], not self._acquirers.pop(warp) & NARROW)

    def acquiring(self, lanes: Lanes, scope: int) -> None:
        """Note the scope of an operation that acquires."""
        if self._clustered and scope == BLOCK_SCOPED:
            self._clocks.narrow = True
        elif self._clustered:
            self._clocks.cluster_acquired[lanes.block] = self._clocks.history.now

    def communicate(self, lanes: Lanes, flags: Array, reads: bool, writes: bool, observes: bool) -> None:
        """Strong accesses to `flags`, in turn. A flag is any integer that names its location."""
        history = self._clocks.history
        released = history.released
        if not released and not (writes and self._published):
            return
        for cluster, at in partition(lanes.cluster)[:: -1 if history.turns.reversed else 1]:
            carried = self._carried(cluster, lanes.index[at]) if writes else {}
            # Many flags usually carry the same news, so each distinct one is worked on once.
            outcomes: dict[int, tuple[News, News]] = {}
            held: dict[int, int] = {}  # each flag's key in `outcomes`
            for flag in set(flags[at].tolist()):
                before = released.get(flag, _NO_NEWS) if reads else _NO_NEWS
                if id(before) not in outcomes:
                    outcomes[id(before)] = before, combine(before, carried)
                held[flag], after = id(before), outcomes[id(before)][1]
                if writes and (after or flag in released):
                    released[flag] = after
            # After the write, because lanes of one cluster that meet at a flag see one another.
            if observes and len(outcomes) == 1:
                self._see(distinct(lanes.warp[at]).tolist(), after)
            elif observes:  # a look-back reads a flag in each lane; its warp learns them all at once
                readers = defaultdict(list)
                for warp, part in partition(lanes.warp[at]):
                    readers[frozenset(held[flag] for flag in flags[at[part]].tolist())].append(warp)
                for keys, warps in readers.items():
                    self._see(warps, reduce(combine, (outcomes[key][1] for key in keys)))

    def _see(self, warps: list[int], news: News) -> None:
        """The whole warp sees it, because one lane often polls and then shuffles the answer to the others."""
        if news and (warps := [warp for warp in warps if self._last_seen.get(warp) is not news]):
            self._last_seen |= dict.fromkeys(warps, news)
            index = (np.array(warps)[:, None] * WARP + np.arange(WARP)).reshape(-1)
            self._clocks.learn(index, Knowledge(hearsay=Hearsay(seen=news)))

    def _carried(self, cluster: int, index: Array) -> News:
        if cluster not in self._published:
            return {}
        clock, hearsay = self._clocks.knowledge(index)
        own = {
            key: np.minimum(clock[: len(fenced)], fenced) for key, fenced in self._published[cluster].items()
        }
        return combine(hearsay.acquired, own)

    def proxy(self, lanes: Lanes) -> None:
        """fence.proxy.async: TMA and wgmma now follow the plain accesses that these threads know of."""
        clocks = self._clocks
        for cluster, at in partition(lanes.cluster):
            clock, _ = clocks.knowledge(lanes.index[at])
            clocks.proxy_fenced[cluster] = later(clocks.proxy_fenced[cluster], clock[: clocks.threads])


_NO_NEWS: News = {}
