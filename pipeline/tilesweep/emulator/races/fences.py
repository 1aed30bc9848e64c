"""Release and acquire: ordering through fences and flags in memory.

A fence publishes what its thread knows. A later strong write from the same cluster attaches to its
address whatever the writer knows that has been published. A strong read of that address observes it,
and the cluster's next fence acquires it.
"""

import numpy as np

from tilesweep.emulator.arrays import Array, partition
from tilesweep.emulator.machine.lanes import Lanes
from tilesweep.emulator.races.clocks import Clocks, Knowledge
from tilesweep.emulator.races.history import Hearsay, combine, later


class Fences:
    def __init__(self, clocks: Clocks) -> None:
        self._clocks = clocks
        self._first = clocks.roster.first_cluster
        self._published: dict[int, Hearsay] = {}  # by cluster

    def release(self, lanes: Lanes, device_wide: bool) -> None:
        for cluster, at in partition(lanes.cluster):
            clock, _ = self._clocks.knowledge(lanes.index[at])
            key = cluster + self._first
            news = {key: clock, ~key: clock} if device_wide else {~key: clock}
            self._published[cluster] = combine(self._published.get(cluster, {}), news)

    def acquire(self, lanes: Lanes, device_wide: bool) -> None:
        if not self._clocks.observed:
            return
        for cluster, at in partition(lanes.cluster):
            observed = self._clocks.observed.get(cluster, {})
            key = ~(cluster + self._first)
            if not device_wide:
                observed = {key: observed[key]} if key in observed else {}
            if observed:
                self._clocks.learn(lanes.index[at], Knowledge(hearsay=observed))

    def communicate(self, lanes: Lanes, flags: Array, reads: bool, writes: bool) -> None:
        """Strong accesses to `flags`, in lane order. A flag is any integer that names its location."""
        clocks = self._clocks
        released = clocks.history.released
        if not released and not (writes and self._published):
            return
        for cluster, at in partition(lanes.cluster):
            carried = self._carried(cluster, lanes.index[at]) if writes else {}
            for flag in set(flags[at].tolist()):
                if writes and (carried or flag in released):
                    released[flag] = combine(released.get(flag, {}) if reads else {}, carried)
                # After the write, because lanes of one cluster that meet at a flag see one another.
                if reads and released.get(flag):
                    clocks.observed[cluster] = combine(clocks.observed.get(cluster, {}), released[flag])

    def _carried(self, cluster: int, index: Array) -> Hearsay:
        if cluster not in self._published:
            return {}
        clock, hearsay = self._clocks.knowledge(index)
        own = {
            key: np.minimum(clock[: len(fenced)], fenced) for key, fenced in self._published[cluster].items()
        }
        return combine(hearsay, own)

    def proxy(self, lanes: Lanes) -> None:
        """fence.proxy.async: the stores that these threads know of may now be read by TMA and wgmma."""
        clocks = self._clocks
        for cluster, at in partition(lanes.cluster):
            clock, _ = clocks.knowledge(lanes.index[at])
            clocks.proxy_fenced[cluster] = later(clocks.proxy_fenced[cluster], clock[: clocks.threads])
