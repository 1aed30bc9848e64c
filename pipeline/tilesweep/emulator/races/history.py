"""Names every memory access of a launch.

An access is recorded as a stamp: one int64 with its time and the agent that made it. Time advances
once for each executed memory instruction. An agent is a column of a cluster: one of its threads, or
one of its asynchronous engines (an mbarrier, a warpgroup's wgmma queue, a thread's bulk stores).
"""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from tilesweep.emulator.arrays import Array
from tilesweep.emulator.machine.lanes import LaneGeometry, column_bits
from tilesweep.emulator.ptx.syntax import Instruction
from tilesweep.emulator.races.turns import Turns

TIME_SHIFT = 34
AGENT_MASK = (1 << TIME_SHIFT) - 1
TIME_MASK = (1 << 28) - 1
IN_FLIGHT = 1 << 62  # in a stamp: no barrier orders this access until somebody has waited for it

# The mode of an access is a union of these.
STRONG = 1  # volatile or atomic: it does not race with another strong access
COLLECTIVE = 2  # made by a warp as a whole, as ldmatrix's are
ASYNC = 4  # made by an engine, and complete only after a wait
PROXY = 8  # through the async proxy (TMA and wgmma)
COPIED = 16  # by cp.async, which needs no proxy fence
VOLATILE = 32  # strong, by .volatile
AWAITED = 64  # a strong read that is waited on or only tested, so its location is a flag or a lock
BLOCK_SCOPED = 128  # strong only towards its own block
CLUSTER_SCOPED = 256  # strong only towards its own cluster
UPDATE = 512  # a volatile store that is computed from a strong read
REDUCTION = 1024  # an atomic whose result is not used, so its thread learns nothing of the others
NARROW = BLOCK_SCOPED | CLUSTER_SCOPED
NONCOHERENT = 1 << 16  # by ld.global.nc, which takes its data to be constant while the kernel runs

# What a thread has learnt through global memory: cluster -> clock. Under the key ~cluster is the
# clock that was released to that cluster alone. Never changed once made.
News = dict[int, Array]


def time_of(stamps: Array) -> Array:
    return stamps >> TIME_SHIFT & TIME_MASK


def later(left: Array, right: Array) -> Array:
    """The join of two clocks. The older may lack the columns of newer engines."""
    if len(left) < len(right):
        left, right = right, left
    joined = left.copy()
    np.maximum(joined[: len(right)], right, out=joined[: len(right)])
    return joined


def combine(left: News, right: News) -> News:
    if len(left) < len(right):
        left, right = right, left
    if left is right or not right:
        return left
    news = {key: clock for key, clock in right.items() if left.get(key) is not clock}
    if not news:
        return left
    return left | {key: later(left[key], clock) if key in left else clock for key, clock in news.items()}


class Hearsay(NamedTuple):
    """The news that a thread has. `|` joins two."""

    acquired: News = {}  # noqa: RUF012 - never changed
    seen: News = {}  # noqa: RUF012 - read from a flag, and acquired at the next fence

    def __or__(self, other: "Hearsay") -> "Hearsay":
        if other is NO_HEARSAY or other is self:
            return self
        if self is NO_HEARSAY:
            return other
        return Hearsay(combine(self.acquired, other.acquired), combine(self.seen, other.seen))


NO_HEARSAY = Hearsay()


class MapRelease(NamedTuple):
    """A warp's release to the tensormap proxy."""

    time: int
    stamps: Array  # of its threads
    scope: int
    known: News  # what they were ordered after

    def follows(self, cluster: int, column: int, time: int) -> bool:
        clock = self.known.get(cluster, ())
        return column < len(clock) and bool(clock[column] >= time)


class History:
    def __init__(self, geometry: LaneGeometry, check_races: bool, turns: Turns) -> None:
        self.turns = turns
        self.geometry = geometry
        self.check_races = check_races
        self.column_bits = column_bits(geometry)
        self.now = 0
        self.engines: dict[Hashable, int] = {}
        self.released: dict[int, News] = {}  # by the address of the flag that carries it
        self.overwrites: set[int] = set()  # the times of writes to global memory that plain loads had read
        # When each cluster last fenced the async proxy for global memory.
        self.proxy_fences = np.zeros(len(geometry.calls) // geometry.cluster_size, np.int32)
        self.map_releases: dict[int, list[MapRelease]] = {}  # by cluster
        self._events: list[tuple[Instruction, int]] = []

    def tick(self, instruction: Instruction, mode: int) -> int:
        self._events.append((instruction, mode))
        self.now += 1
        return self.now

    def modes(self, stamps: Array) -> Array:
        times, inverse = np.unique(time_of(stamps), return_inverse=True)
        return np.array([self._events[time - 1][1] if time else 0 for time in times.tolist()], np.int64)[
            inverse
        ]

    def instruction_at(self, time: int) -> Instruction:
        return self._events[time - 1][0]

    def describe(self, stamp: int) -> str:
        instruction = self.instruction_at(stamp >> TIME_SHIFT & TIME_MASK)
        cluster, column = divmod(stamp & AGENT_MASK, 1 << self.column_bits)
        geometry = self.geometry
        if column < geometry.cluster_lanes:
            who = geometry.describe_thread(cluster * geometry.cluster_lanes + column)
        else:
            who = geometry.describe_block(cluster * geometry.cluster_size)
            who = who if geometry.cluster_size == 1 else f"the cluster of {who}"
        return f"{instruction.opcode} at {instruction.location} by {who}"
