"""Accesses to another block's shared memory, which must be ordered before that block's exit."""

import numpy as np

from tilesweep.emulator.arrays import Array, some
from tilesweep.emulator.faults import Violation
from tilesweep.emulator.machine.lanes import Lanes, Roster
from tilesweep.emulator.races.clocks import Clocks
from tilesweep.emulator.races.history import TIME_SHIFT


class Visits:
    def __init__(self, roster: Roster, window: int) -> None:
        self._roster, self._window = roster, window
        self._latest: Array | None = None  # stamps: [block visited, visitor's column]

    def note(self, lanes: Lanes, offsets: Array, time: int) -> None:
        geometry = self._roster.geometry
        if geometry.cluster_size == 1:
            return
        hosts = offsets // self._window
        if some(away := hosts != lanes.block):
            if self._latest is None:
                self._latest = np.zeros((self._roster.blocks, geometry.cluster_lanes), np.int64)
            self._latest[hosts[away], lanes.column[away]] = lanes.agent[away] | time << TIME_SHIFT

    def check_exits(self, clocks: Clocks) -> None:
        """A block lasts as long as any of its threads, so one of them must have waited for each visit."""
        if self._latest is None or not clocks.history.check_races:
            return
        stride = self._roster.geometry.stride
        for block in (~self._roster.running & self._latest.any(axis=1)).nonzero()[0].tolist():
            stamps = self._latest[block][self._latest[block] != 0]
            self._latest[block] = 0
            for lane in clocks.one_of_each_clock(np.arange(block * stride, (block + 1) * stride)):
                stamps = stamps[clocks.unordered(stamps, np.full(len(stamps), lane), 0)]
                if not len(stamps):
                    break
            else:
                visit = clocks.history.describe(int(stamps[0]))
                detail = f"its block can exit before the {visit} reaches its shared memory"
                raise Violation("race", block * stride, f"{detail}; a cluster barrier is missing")
