"""Accesses that follow one another, but through a fence or barrier that does not reach far enough."""

import numpy as np

from tilesweep.emulator.arrays import Array, run_starts, some
from tilesweep.emulator.races.access import NO_CONFLICTS, Access, Conflicts
from tilesweep.emulator.races.history import AGENT_MASK, COLLECTIVE, COPIED, IN_FLIGHT, time_of

NO_PROXY_FENCE = "no fence.proxy.async comes between them"
READ_ONLY_CACHE = (
    "ld.global.nc, which __ldg and const __restrict__ give, need not see its own launch's writes"
)
BLOCK_SCOPE = "they are in different blocks, and the release or the acquire between them has the scope .cta"


def _by_threads(addresses: Array, stamps: Array, cell_bytes: int) -> Conflicts:
    """Those of the earlier writes that no engine made."""
    if stamps.min() >= IN_FLIGHT:
        return NO_CONFLICTS
    chosen = ((stamps < IN_FLIGHT) & (stamps != 0)).reshape(-1).nonzero()[0]
    return Conflicts.of_cells(addresses, stamps, chosen, cell_bytes)


def _unfenced(access: Access, earlier: Conflicts) -> Conflicts:
    clocks = access.clocks
    column = earlier.stamps & (1 << clocks.history.column_bits) - 1
    return earlier.where(
        time_of(earlier.stamps) > clocks.proxy_fenced[access.lanes.cluster[earlier.at], column]
    )


def unfenced_writes(access: Access, addresses: Array, stamps: Array, cell_bytes: int) -> Conflicts:
    """The plain stores to shared memory that no proxy fence separates from this asynchronous access."""
    late = _by_threads(addresses, stamps, cell_bytes)
    if late.size and (late := _unfenced(access, late)).size:
        return late.where(access.clocks.history.modes(late.stamps) & COPIED == 0)
    return late


def unfenced_global_writes(access: Access, addresses: Array, stamps: Array, cell_bytes: int) -> Conflicts:
    """The same for global memory. Any later fence in the writer's cluster or the reader's will do."""
    history, late = access.clocks.history, _by_threads(addresses, stamps, cell_bytes)
    agents = np.stack((late.stamps & AGENT_MASK, access.lanes.agent[late.at]))
    return late.where(time_of(late.stamps) > history.proxy_fences[agents >> history.column_bits].max(axis=0))


def unfenced_reads(access: Access, reads: Conflicts) -> Conflicts:
    """The same for loads. One thread's fence serves for the loads that its warp made as a whole."""
    clocks = access.clocks
    if not (late := _unfenced(access, reads)).size:
        return late
    cluster, column = access.lanes.cluster[late.at], late.stamps & (1 << clocks.history.column_bits) - 1
    fenced = clocks.proxy_fenced.reshape(len(clocks.proxy_fenced), -1, 32).max(axis=2)[cluster, column >> 5]
    time, collective = time_of(late.stamps), clocks.history.modes(late.stamps) & COLLECTIVE != 0
    covered = collective & (time <= fenced) | clocks.converged(
        cluster * clocks.threads + column, time, fenced
    )
    return late.where(~covered)


def unreleased_writes(access: Access, addresses: Array, stamps: Array, cell_bytes: int) -> Conflicts:
    """The writes by other blocks of the cluster that were not both released and acquired at its scope."""
    clocks, lanes = access.clocks, access.lanes
    if not (writes := _by_threads(addresses, stamps, cell_bytes)).size:
        return writes
    bits, stride = clocks.history.column_bits, clocks.roster.geometry.stride
    writer, reader = writes.stamps & AGENT_MASK, lanes.agent[writes.at]
    column = writer & (1 << bits) - 1
    if not some(
        remote := ((writer ^ reader) >> bits == 0) & (column // stride != lanes.column[writes.at] // stride)
    ):
        return NO_CONFLICTS
    writes = writes.where(remote)
    released = clocks.cluster_released[lanes.cluster[writes.at], column[remote]]
    acquired = clocks.cluster_acquired[lanes.block[writes.at]]
    return writes.where(time_of(writes.stamps) > np.minimum(released, acquired))


def out_of_scope(access: Access, addresses: Array) -> Conflicts:
    """Threads of one strong write that share an address, but are not in each other's scope."""
    order = np.argsort(addresses, kind="stable")
    repeated = ~run_starts(addresses[order])[1:]
    earlier, at = order[:-1][repeated], order[1:][repeated]
    pairs = Conflicts(at, addresses[at], access.stamps()[earlier])
    return pairs.where(~access.clocks.in_scope(pairs.stamps, access.lanes.index[at], access.mode))
