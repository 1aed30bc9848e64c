"""Threads of a warp that meet in one collective from different instructions, as in both arms of an `if`."""

import numpy as np

from tilesweep.emulator.arrays import WARP, Array, some
from tilesweep.emulator.machine.batch import Batch
from tilesweep.emulator.machine.lanes import Lanes


def warp_bits(flags: Array) -> Array:
    """A flag for each lane of the batch -> a mask for each warp."""
    return np.packbits(flags, bitorder="little").view(np.uint32)


class Meetings:
    """A lane posts its operand while it waits. Once all its members have, it keeps a copy of theirs."""

    def __init__(self, batch: Batch) -> None:
        self._roster = batch.roster
        self._kinds: dict[str, int] = {}
        self._tickets = np.zeros(
            batch.roster.size, np.int64
        )  # the kind and the member mask; 0 if not waiting
        self._values = np.zeros(batch.roster.size, np.uint64)
        self._kept: dict[int, tuple[int, Array]] = {}  # by lane: who was there, and their operands
        self.met = np.zeros(batch.roster.size, np.bool_)
        self.busy = False

    def attend(self, lanes: Lanes, kind: str, members: Array, values: Array, waiting: Array) -> None:
        """Of `lanes`, those in `waiting` lack members at their own instruction."""
        number = self._kinds.setdefault(kind, len(self._kinds) + 1)
        self._tickets[lanes.index] = np.where(waiting, number << 32 | members.astype(np.int64), 0)
        self._values[lanes.index] = values
        posted = (self._tickets >> 32 == number).nonzero()[0]
        tickets, warps = self._tickets[posted], posted // WARP
        there = warp_bits((self._tickets.reshape(-1, WARP)[warps] == tickets[:, None]).reshape(-1))
        complete = tickets & warp_bits(self._roster.alive)[warps] & ~there == 0
        for lane, mask in zip(posted[complete].tolist(), there[complete].tolist(), strict=True):
            self._kept[lane] = mask, self._values.reshape(-1, WARP)[lane // WARP].copy()
        self._tickets[posted[complete]], self.met[posted[complete]] = 0, True
        self.busy = bool(self._kept) or some(self._tickets)

    def leave(self, lanes: Lanes, present: Array, table: Array) -> None:
        """For lanes that met others elsewhere, overwrite who is `present` and the `table` of operands."""
        for at in self.met[lanes.index].nonzero()[0].tolist():
            present[at], table[at] = self._kept.pop(int(lanes.index[at]))
        self.met[lanes.index] = False
        self.busy = bool(self._kept) or some(self._tickets)
