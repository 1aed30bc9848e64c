"""Barriers of a warp, a block and a cluster. Threads that have exited count as having arrived."""

from dataclasses import dataclass, field

import numpy as np

from tilesweep.emulator.arrays import WARP, Array, distinct, every, first, partition, some
from tilesweep.emulator.faults import Violation
from tilesweep.emulator.instructions.divergence import Arrivals, Divergence
from tilesweep.emulator.instructions.meetings import warp_bits
from tilesweep.emulator.instructions.ordering import fences
from tilesweep.emulator.instructions.warp import FULL_MASK, require_membership
from tilesweep.emulator.machine.batch import Batch
from tilesweep.emulator.machine.decoder import Decoder, Handler
from tilesweep.emulator.machine.group import Group
from tilesweep.emulator.machine.lanes import Lanes
from tilesweep.emulator.machine.steps import OPEN, Gate, Run, nothing
from tilesweep.emulator.races.clocks import Knowledge
from tilesweep.emulator.races.history import CLUSTER_SCOPED

_BARRIERS = 16
_COST = 30


@dataclass
class _Meeting:
    """One use of a block's barrier."""

    expected: int  # threads; 0 for all that are running
    stragglers: Array  # a flag for each thread of the block: arrived, while others of its warp have not
    warps: int = 0
    knowledge: Knowledge = field(default_factory=Knowledge)
    waiters: list[Array] = field(default_factory=list)
    aligned: Arrivals = field(default_factory=dict)
    counted: bool = False  # an instruction gave a thread count


class _BlockBarriers:
    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self._alive = batch.roster.alive.reshape(batch.roster.blocks, -1)
        self._running = self._alive.sum(axis=1)
        self._meetings: dict[tuple[int, int], _Meeting] = {}
        self._waiting = np.zeros(batch.roster.size, np.bool_)
        # For bar.red: each lane's vote; afterwards the ayes and the voters of its barrier.
        self.votes = np.zeros(batch.roster.size, np.bool_)
        self.outcome = np.zeros((batch.roster.size, 2), np.uint32)
        batch.on_exit.append(self._after_exit)

    def arrive(self, lanes: Lanes, numbers: Array, counts: Array, action: str, aligned: bool) -> None:
        batch, present, counted = self._batch, lanes.per_block, some(counts)
        batch.launch.progress += 1
        batch.launch.chatter += 1
        if some(wild := numbers >= _BARRIERS):
            raise Violation(
                "out_of_bounds", lanes.index[first(wild)], f"a block has only {_BARRIERS} barriers"
            )
        counts = np.where(counts == self._alive.shape[1], 0, counts)
        simple = action == "sync" and len(numbers) == 1 and not some(counts)
        if simple and every((present == self._running) | (present == 0)):
            if aligned and batch.departures:
                batch.unit(Divergence).check({batch.step: [lanes.index]}, not counted)
            batch.clocks.barrier(lanes)
            # An asynchronous write, which needs an mbarrier, is checked against earlier reads too.
            if batch.roster.geometry.cluster_size == 1 and not batch.launch.history.engines:
                batch.shared.shadow.forget_reads(int(batch.clocks.floor[self._running > 0].min()))
            return
        counts = lanes.spread(counts)
        if some(odd := counts % WARP != 0):
            detail = f"a barrier's thread count must be a multiple of 32, not {counts[odd][0]}"
            raise Violation("illegal", lanes.index[first(odd)], detail)
        self._waiting[lanes.index] = waits = action != "arrive"
        alone = lanes.thread // WARP * (counts == WARP)  # each such warp completes the barrier by itself
        for key, at in partition((lanes.block * _BARRIERS + numbers) * WARP + alone):
            place = divmod(key // WARP, _BARRIERS)
            if place not in self._meetings:
                self._meetings[place] = _Meeting(int(counts[at[0]]), np.zeros(self._alive.shape[1], np.bool_))
            meeting = self._meetings[place]
            for lane in at[counts[at] != meeting.expected][:1]:
                own, others = (count or self._alive.shape[1] for count in (counts[lane], meeting.expected))
                detail = f"gives barrier {place[1]} {own} threads, while others give it {others}"
                batch.report(Violation("race", lanes.index[lane], detail))
            meeting.stragglers[lanes.thread[at]] = True
            meeting.knowledge |= batch.clocks.knowledge(lanes.index[at])
            meeting.counted |= counted
            if aligned:
                meeting.aligned.setdefault(batch.step, []).append(lanes.index[at])
            if waits:
                meeting.waiters.append(lanes.index[at])
            self._try_release(place)
            if WARP < meeting.expected < meeting.warps * WARP:
                crowd = f"{meeting.warps * WARP} threads reach barrier {place[1]} at once"
                detail = f"{crowd}, but it counts {meeting.expected}, so any of their warps may meet"
                batch.report(Violation("race", lanes.index[at[-1]], detail))

    def _try_release(self, place: tuple[int, int]) -> None:
        meeting, alive = self._meetings[place], self._alive[place[0]].reshape(-1, WARP)
        arrived = meeting.stragglers.reshape(-1, WARP)
        complete = arrived.any(axis=1) & (arrived | ~alive).all(axis=1)
        meeting.warps += int(np.count_nonzero(complete))
        arrived[complete] = False
        if meeting.warps < (meeting.expected // WARP or np.count_nonzero(alive.any(axis=1))):
            return
        del self._meetings[place]
        self._batch.unit(Divergence).check(meeting.aligned, not meeting.counted)
        if meeting.waiters:
            index = np.concatenate(meeting.waiters)
            self._batch.clocks.learn(index, meeting.knowledge)
            self._waiting[index] = False
            self.outcome[index] = np.count_nonzero(self.votes[index]), len(index)

    def _after_exit(self) -> None:
        self._running = self._alive.sum(axis=1)
        for place in list(self._meetings):
            self._try_release(place)

    def ready(self, lanes: Lanes) -> Array:
        return ~self._waiting[lanes.index] if self._meetings else OPEN

    def waits_for(self, lanes: Lanes) -> str:
        for (_, number), meeting in self._meetings.items():
            if any(lanes.index[0] in index for index in meeting.waiters):
                arrived = meeting.warps * WARP + np.count_nonzero(meeting.stragglers)
                expected = meeting.expected or self._alive.shape[1]
                return f"barrier {number}, which only {arrived} of {expected} threads reach"
        return "a barrier"


_BLOCK_GATE = Gate(
    lambda group: group.batch.unit(_BlockBarriers).ready(group.lanes),
    lambda group: group.batch.unit(_BlockBarriers).waits_for(group.lanes),
)


def _block_barrier(decoder: Decoder) -> Run:
    decoder.allow("cta")
    aligned = decoder.take("aligned") is not None or decoder.name == "bar"
    decoder.classify("barrier", _COST)
    action = decoder.need("sync", "arrive", "red")
    operands = decoder.operands(3, 4) if action == "red" else decoder.operands(1, 2)
    number, *count = decoder.sources(operands[1:-1] if action == "red" else operands, "u32")
    everyone, vote = np.zeros(1, np.uint32), None
    if action == "red":
        reduction, vote = decoder.need("popc", "and", "or"), decoder.source(operands[-1], "pred")
        sink = decoder.sink(operands[0], decoder.need("u32", "pred"))

        def collect(group: Group) -> None:
            ayes, voters = group.batch.unit(_BlockBarriers).outcome[group.lanes.index].T.copy()
            sink(group, {"popc": ayes, "and": ayes == voters, "or": ayes != 0}[reduction])

        decoder.then(_BLOCK_GATE, collect)
    elif action == "sync":
        decoder.then(_BLOCK_GATE, nothing)

    def run(group: Group) -> None:
        barriers = group.batch.unit(_BlockBarriers)
        if vote:
            barriers.votes[group.lanes.index] = vote(group)
        counts = count[0](group) if count else everyone
        barriers.arrive(group.lanes, number(group), counts, action, aligned)

    return run


class _WarpBarriers:
    """Unlike a shuffle's, the members of a __syncwarp often arrive by different instructions."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self.awaited = np.zeros(batch.roster.size, np.uint32)  # each waiting lane's member mask
        batch.on_exit.append(self._release)

    def arrive(self, lanes: Lanes, members: Array) -> None:
        require_membership(lanes, members)
        if lanes.whole_warps and every(members == FULL_MASK):
            return self._batch.clocks.synchronize(lanes, lanes.warp)
        self.awaited[lanes.index] = members
        return self._release()

    def _release(self) -> None:
        roster = self._batch.roster
        for mask in distinct(self.awaited[self.awaited != 0]):
            waiting = self.awaited == mask
            complete = mask & warp_bits(roster.alive) & ~warp_bits(waiting) == 0
            if some(released := waiting & complete.repeat(WARP)):
                lanes = roster.lanes(released.nonzero()[0])
                self._batch.clocks.synchronize(lanes, lanes.warp)
                self.awaited[released] = 0


_WARP_GATE = Gate(
    lambda group: group.batch.unit(_WarpBarriers).awaited[group.lanes.index] == 0,
    lambda group: (
        f"lanes {group.batch.unit(_WarpBarriers).awaited[group.lanes.index[0]]:#010x} to synchronise"
    ),
)


def _warp_barrier(decoder: Decoder) -> Run:
    members = decoder.source(decoder.operands(1)[0], "b32")
    decoder.classify("barrier", _COST)
    decoder.then(_WARP_GATE, nothing)
    return lambda group: group.batch.unit(_WarpBarriers).arrive(group.lanes, members(group))


class _ClusterBarriers:
    def __init__(self, batch: Batch) -> None:
        roster = batch.roster
        self._batch = batch
        self.pending = np.zeros(roster.size, np.bool_)  # arrived in a phase that is not complete
        self._arriving = [Knowledge() for _ in range(roster.clusters)]
        self._complete = [Knowledge() for _ in range(roster.clusters)]
        self._aligned: dict[int, Arrivals] = {}  # by cluster
        batch.on_exit.append(self._release)

    def arrive(self, lanes: Lanes, relaxed: bool, aligned: bool) -> None:
        batch, state = self._batch, self._batch.unit(fences)
        batch.launch.progress += 1
        self.pending[lanes.index] = True
        for cluster, at in partition(lanes.cluster):
            index = lanes.index[at]
            if aligned:
                self._aligned.setdefault(cluster, {}).setdefault(batch.step, []).append(index)
            self._arriving[cluster] |= (
                state.relaxed(index) if relaxed else state.releasing(index, CLUSTER_SCOPED)
            )
        if relaxed:
            batch.shared.visits.forget_signals(lanes, batch.launch.history)
        self._release()

    def _release(self) -> None:
        roster = self._batch.roster
        pending, alive = self.pending.reshape(roster.clusters, -1), roster.alive.reshape(roster.clusters, -1)
        for cluster in np.flatnonzero(pending.any(axis=1) & (pending | ~alive).all(axis=1)):
            self._complete[cluster], self._arriving[cluster] = self._arriving[cluster], Knowledge()
            pending[cluster] = False
            self._batch.unit(Divergence).check(self._aligned.pop(int(cluster), {}), whole_block=False)

    def depart(self, lanes: Lanes) -> None:
        for cluster, at in partition(lanes.cluster):
            self._batch.clocks.learn(lanes.index[at], self._complete[cluster])
        self._batch.unit(fences).acquiring(lanes, CLUSTER_SCOPED)


def _cluster_barrier(decoder: Decoder) -> Run:
    decoder.allow("release", "acquire")
    aligned = decoder.take("aligned") is not None
    decoder.classify("barrier", _COST)
    if decoder.need("arrive", "wait") == "arrive":
        relaxed = decoder.take("relaxed") is not None
        return lambda group: group.batch.unit(_ClusterBarriers).arrive(group.lanes, relaxed, aligned)
    decoder.step.gate = Gate(
        lambda group: ~group.batch.unit(_ClusterBarriers).pending[group.lanes.index],
        lambda group: "the cluster barrier, which some threads never reach",
    )
    return lambda group: group.batch.unit(_ClusterBarriers).depart(group.lanes)


HANDLERS: dict[str, Handler] = {
    "bar": _block_barrier,
    "barrier": _block_barrier,
    "bar.warp.sync": _warp_barrier,
    "barrier.cluster": _cluster_barrier,
}
