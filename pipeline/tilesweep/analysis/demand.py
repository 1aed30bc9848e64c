"""Demand: what one launch asks of the device. Counted where the emulator ran, else derived from the plan."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from tilesweep.analysis import traffic
from tilesweep.analysis.constants import LINE_BYTES, SECTOR_BYTES, Constants, fma_lanes, tensor_speed
from tilesweep.analysis.geometry import LONE_BARRIERS, WARP_MMA_PRODUCTS, Geometry, Pipe, barriers_per_warp
from tilesweep.analysis.profile import LaunchProfile, Profile
from tilesweep.spec.arithmetic import ceil_div
from tilesweep.spec.target import WARP, Target
from tilesweep.spec.types import Layout

if TYPE_CHECKING:
    from tilesweep.emulator import Counters

_WIDEST_LOAD = 16


@dataclass(frozen=True)
class Demand:
    """Totals over the launch, then the course of one block."""

    l2_bytes: float
    dram_bytes: float
    l1_cycles: float  # of the data path that shared memory and L1 have in common
    issue_slots: float
    math_cycles: float = 0.0  # of the FMA or dp4a units
    tensor_flops: float = 0.0
    pieces: int = 1  # that the busiest block computes in turn
    steps: float = 0.0  # trips to memory that each piece waits for in turn, beyond its first
    ahead: float = 0.0  # how many of those trips are under way while the block computes
    barriers: bool = False  # whether each step ends in one


def resident_blocks(target: Target, launch: LaunchProfile) -> int:
    return max(
        target.resident_blocks(launch.launch.threads, launch.resources.registers, launch.shared_bytes), 1
    )


def demands(profile: Profile, constants: Constants) -> list[Demand]:
    """One for each launch."""
    return [_demand(profile, launch, constants) for launch in profile.launches]


def planned(profile: Profile, launch: LaunchProfile, constants: Constants) -> Demand:
    """From the plan and the resources alone."""
    plan = profile.plan
    if launch is not profile.main:
        moved = traffic.single_pass(plan, launch.launch, constants)
        lines = moved.l2 / LINE_BYTES
        return Demand(*moved, l1_cycles=lines, issue_slots=lines * (1 + constants.address_slots))

    geometry, choices = Geometry.of(profile), plan.choices
    together = plan.target.sms * resident_blocks(plan.target, launch)
    moved = traffic.product_traffic(geometry, together, constants)
    loads, shared_accesses, l1_cycles = _operand_path(geometry)
    instructions, math_cycles = _arithmetic(geometry)
    warp_steps = geometry.pieces * geometry.steps * launch.warps / launch.launch.blocks
    guards = 2 * constants.branch_slots if choices.predicate is False else 0  # into an arm, and out
    unroll = choices.unroll or 1
    slots = loads * (1 + constants.address_slots + guards) + shared_accesses + instructions
    slots += warp_steps * constants.loop_slots / unroll
    # Without a barrier between them, the loads of an unrolled trip all start before the first is used.
    batched: float = 1 if geometry.stages_weights else unroll
    distance = plan.stages - 1 if choices.tiling else choices.prefetch or 0
    if choices.tiling is None and not geometry.shared:  # the compiler batches a plain loop's loads anyway
        batched = max(batched, constants.loads_in_flight / 2)
    return Demand(
        *moved,
        l1_cycles=l1_cycles + plan.problem.batch * plan.problem.m * plan.problem.n * 4 / LINE_BYTES,
        issue_slots=slots,
        math_cycles=math_cycles,
        tensor_flops=geometry.padded_flops if geometry.pipe is Pipe.TENSOR else 0,
        pieces=ceil_div(geometry.pieces, launch.launch.blocks),
        steps=max(geometry.steps / batched - 1, 0),
        ahead=distance / batched,
        barriers=geometry.stages_weights and not choices.warp_specialized,
    )


def with_spills(demand: Demand, launch: LaunchProfile) -> Demand:
    """Spills come after the PTX, so no counter has them. Each word is taken to be reloaded every step."""
    accesses = launch.resources.spill_bytes / 4 * launch.warps * demand.pieces * (demand.steps + 2)
    return replace(demand, l1_cycles=demand.l1_cycles + accesses, issue_slots=demand.issue_slots + accesses)


def _demand(profile: Profile, launch: LaunchProfile, constants: Constants) -> Demand:
    demand, counters = planned(profile, launch, constants), launch.counters
    if counters is None or not counters.instructions:
        return demand
    mix, scale, target = counters.mix, launch.scale, profile.plan.target
    weights = {
        "integer": constants.integer_slots,
        "move": constants.move_slots,
        "branch": constants.branch_slots,
    }
    math_cycles = (mix["float"] * WARP / fma_lanes(target) + mix["dot"] / 2) * scale
    l1_cycles = (counters.shared_wavefronts + _l1_cycles(counters) + counters.local_accesses) * scale
    geometry = Geometry.of(profile)
    if launch is profile.main and geometry.warpgroup_mma:  # reads shared memory with no load to count
        l1_cycles = max(l1_cycles, demand.l1_cycles)
    demand = replace(
        demand,
        l1_cycles=l1_cycles,
        issue_slots=sum(count * weights.get(kind, 1) for kind, count in mix.items()) * scale,
        math_cycles=math_cycles,
    )
    if launch is profile.main and profile.plan.choices.tiling is not None:
        return demand
    return _with_counted_course(demand, launch, counters, constants)


def _with_counted_course(
    demand: Demand, launch: LaunchProfile, counters: "Counters", constants: Constants
) -> Demand:
    """With no tiling to go by, the counters also give the traffic and the number of steps."""
    barriers = barriers_per_warp(launch)
    staged = barriers > LONE_BARRIERS
    loads = counters.global_load_requests * launch.scale / launch.warps
    copies = counters.mix["async_copy"] > 0
    # A plain tiled loop has two barriers a step; a pipelined one has one.
    steps = barriers / (1 if copies else 2) if staged else loads / constants.loads_in_flight
    sectors = (counters.global_load_unique_sectors + counters.global_store_sectors) * launch.scale
    return replace(
        demand,
        l2_bytes=max(sectors * SECTOR_BYTES, demand.dram_bytes),
        steps=max(steps - 1, 0),
        ahead=max(demand.ahead, float(copies)),
        barriers=staged,
    )


def _l1_cycles(counters: "Counters") -> float:
    """L1 serves one line a cycle. The emptier a request's sectors, the fewer of them share a line."""

    def cycles(requests: int, sectors: int, useful: int) -> float:
        in_line = max((useful / max(sectors * SECTOR_BYTES, 1)) ** 2 * LINE_BYTES / SECTOR_BYTES, 1)
        return max(requests, sectors / in_line)

    loads = cycles(counters.global_load_requests, counters.global_load_sectors, counters.global_load_bytes)
    # An asynchronous copy passes once, as the write to shared memory that is already counted.
    loads *= counters.mix["global_load"] / max(counters.mix["global_load"] + counters.mix["async_copy"], 1)
    return loads + cycles(
        counters.global_store_requests, counters.global_store_sectors, counters.global_store_bytes
    )


def _arithmetic(geometry: Geometry) -> tuple[float, float]:
    """Warp instructions that multiply, and cycles of the FMA or dp4a units."""
    products = geometry.padded_flops / 2
    if geometry.warpgroup_mma:
        return 0, 0
    if geometry.pipe is Pipe.TENSOR:
        return products / WARP_MMA_PRODUCTS / tensor_speed(geometry.math_dtype), 0
    if geometry.pipe is Pipe.DOT:
        return products / 4 / WARP, products / 4 / WARP / 2
    return products / WARP, products / fma_lanes(geometry.plan.target)


def _operand_path(geometry: Geometry) -> tuple[float, float, float]:
    """Global load requests, shared-memory instructions and L1 cycles that bring operands to the workers."""
    plan, choices = geometry.plan, geometry.plan.choices
    width = choices.load_width.bytes_per_thread if choices.load_width else plan.problem.dtype.itemsize
    stage = choices.tiling.stage_size if choices.tiling else None
    # How many workers need each element of `a` and of `b`.
    readers = (stage.n, stage.m) if stage else (geometry.cols, geometry.rows)
    elements = geometry.pieces * geometry.steps * geometry.depth
    sizes = geometry.rows * geometry.a_bytes * elements, geometry.cols * geometry.b_bytes * elements
    # Threads that each walk their own row touch one line apiece.
    across = min(stage.n, WARP) if stage and geometry.worker_is_thread else 0
    scattered = (WARP / across, across * (plan.problem.b_layout is Layout.NK)) if across else (0, 0)
    staged = geometry.shared, geometry.stages_weights

    loads = accesses = cycles = 0.0
    for size, shares, lines, is_staged in zip(sizes, readers, scattered, staged, strict=True):
        if not is_staged:
            requests = size * shares / (WARP * width)
            loads += requests
            cycles += requests * (lines or max(WARP * width / LINE_BYTES, 1))
        elif geometry.warpgroup_mma:
            cycles += size * shares / LINE_BYTES
        else:
            loads += size / (WARP * width)
            accesses += size * shares / (WARP * _WIDEST_LOAD)
            cycles += size * (shares + 1) / LINE_BYTES
    return loads, accesses, cycles
