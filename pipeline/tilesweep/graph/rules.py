"""When each hint other than FuseNodes is worth trying, and the evidence for it."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from tilesweep.analysis.listing import size_text
from tilesweep.analysis.matmul.hints import Finding
from tilesweep.analysis.matmul.what_if import what_if
from tilesweep.errors import Rejected
from tilesweep.graph.arrangement import Arrangement, Wave
from tilesweep.graph.plan import Life, live_bytes
from tilesweep.graph.profile import GraphProfile, kernel_profile
from tilesweep.graph.tensors import Kind
from tilesweep.graph.units import Unit
from tilesweep.ops.matmul import MatmulPlan
from tilesweep.registry.catalog import kernel_named
from tilesweep.spec import hints
from tilesweep.spec.buffers import Role
from tilesweep.spec.hints import OptimizationHint
from tilesweep.spec.target import Cpu

_TILE_SIZES = (32, 64, 128, 256)
_LEAST_TILE_GAIN = 0.1  # of the predicted time; the model is too coarse for less
_WINDOW, _MOST_BRANCHES = 8, 4  # launches looked through for company, and the most in one wave
_USUAL_REGISTERS = 64  # of a thread, in a launch that is not compiled yet


def tile_operation(arrangement: Arrangement, profile: GraphProfile) -> Iterator[Finding]:
    """It needs the time model of a GPU, and it leaves a tiling that the user gave alone."""
    graph, planner = arrangement.graph, arrangement.planner
    is_set = any(key.startswith(("tiling.", "decisions.use_larger_tiles.")) for key in planner.settings)
    if is_set or isinstance(arrangement.target, Cpu):
        return
    tasks = {task.nodes[0]: task for task in profile.plan.tasks}

    def best(unit: Unit, plan: MatmulPlan) -> tuple[int, str] | None:
        if (
            plan.choices
            != kernel_named(plan.kernel).plan(plan.problem, plan.target, planner.settings).choices
        ):
            return None  # a tune chose them, and a measurement outranks the model
        alone = planner.plans(Unit((unit.nodes[:1],)))[0]
        known = kernel_profile(profile.binaries, tasks[unit.nodes[0]], alone)
        now, options = what_if(known, plan), []
        for size in _TILE_SIZES:
            try:
                tiled = planner.plans(replace(unit, tile_size=size))[0]
            except Rejected:
                continue
            then = what_if(known, tiled)
            if then.resources.spill_bytes <= now.resources.spill_bytes:
                options.append((then.time_us, size, tiled.main_launch.blocks))
        if not options or min(options)[0] > now.time_us * (1 - _LEAST_TILE_GAIN):
            return None
        time_us, size, blocks = min(options)
        return size, (
            f"has {plan.main_launch.blocks} blocks of {plan.tile.m}x{plan.tile.n} for "
            f"{plan.gpu.sms} SMs, and a predicted {now.time_us:.1f} µs; this size gives {blocks} blocks "
            f"and {time_us:.1f} µs."
        )

    found: dict[tuple[MatmulPlan, ...], tuple[int, str] | None] = {}
    for key, unit in list(arrangement.units.items()):
        plans = tuple(planner.plans(unit))
        if plans and plans[0].problem.m >= _TILE_SIZES[0] and plans[0].kernel == tasks[key].kernel:
            if plans not in found:
                found[plans] = best(unit, plans[0])
            if choice := found[plans]:
                yield hints.TileOperation(key, choice[0]), f"{graph.nodes[key].name} {choice[1]}"


def reorder_ops(arrangement: Arrangement, profile: GraphProfile) -> Iterator[Finding]:
    """Depth first from the outputs, so that a result is used up before the next branch begins."""
    present = [wave[0] for wave in arrangement.waves]
    needed = {need for key in present for need in arrangement.needs(key)}
    order: dict[int, None] = {}
    stack = [key for key in reversed(present) if key not in needed]
    while stack:
        if waiting := [need for need in arrangement.needs(stack[-1]) if need not in order]:
            stack.append(min(waiting, key=arrangement.wave_of))
        else:
            order[stack.pop()] = None
    old, new = (max(_live(arrangement, [[key] for key in each])) for each in (present, order))
    if new < old:
        nodes = [node for key in order for node in arrangement.units[key].nodes]
        moved = tuple(node for place, node in enumerate(nodes) if arrangement.rank[node] != place)
        yield (
            hints.ReorderOps(moved),
            f"The order as written keeps {old} bytes alive at once, and this one {new}.",
        )


def parallelize(arrangement: Arrangement, profile: GraphProfile) -> Iterator[Finding]:
    """Launches that are ready together, and fit on the GPU together without raising the peak of memory."""
    graph, waves = arrangement.graph, arrangement.waves
    live = dict(zip((wave[0] for wave in waves), _live(arrangement, waves), strict=True))
    peak, place = max(live.values()), -1
    while (place := place + 1) < len(arrangement.waves):
        first, *later = arrangement.waves[place : place + _WINDOW]
        group, share = first[:1], _share(arrangement, first[0])
        for count, (key, *company) in enumerate(later):
            if company or len(first) > 1 or len(group) == _MOST_BRANCHES:
                continue
            if any(arrangement.wave_of(need) >= place for need in arrangement.needs(key)):
                continue
            overtaken, size = [wave[0] for wave in (first, *later[:count])], _made_bytes(arrangement, key)
            if share + _share(arrangement, key) <= 1 and max(map(live.__getitem__, overtaken)) + size <= peak:
                group, share = [*group, key], share + _share(arrangement, key)
                live |= {each: live[each] + size for each in overtaken}
        if len(group) > 1:
            times = ", ".join(f"{profile.time_us(arrangement.units[key].nodes):.1f}" for key in group)
            yield (
                hints.Parallelize(tuple(sorted(group))),
                f"The launches of {graph.names(group)} ({times} µs, {profile.basis}) have no path "
                f"between them, and together take {share:.1%} of the GPU's room for blocks.",
            )


def in_place_op(arrangement: Arrangement, profile: GraphProfile) -> Iterator[Finding]:
    graph = arrangement.graph
    for key in itertools.chain(*arrangement.waves):
        result = graph.tensors[arrangement.units[key].results(graph)[0]]
        if graph.nodes[key].is_elementwise and result.kind is Kind.VALUE:
            size = size_text(result.nbytes)
            yield hints.InPlaceOp(key), f"{result.name} takes {size} just as an input of that size dies."


def cache_tensor(arrangement: Arrangement, profile: GraphProfile) -> Iterator[Finding]:
    """A tensor that the traffic between its readers would push out of L2, if a launch can carry it."""
    graph = arrangement.graph
    read = ({t for key in wave for t in arrangement.units[key].inputs(graph)} for wave in arrangement.waves)
    traffic = [0, *itertools.accumulate(sum(graph.tensors[t].nbytes for t in each) for each in read)]
    for index, tensor in enumerate(graph.tensors):
        readers = arrangement.reading_waves(index)
        between = traffic[readers[-1]] - traffic[readers[0]] - tensor.nbytes if readers else 0
        if (
            between > arrangement.l2_budget
            and arrangement.host_unit(range(readers[0], readers[-1])[:2]) is not None
        ):
            yield (
                hints.CacheTensor(index),
                f"{tensor.name} ({size_text(tensor.nbytes)}) is read by {len(readers)} launches, while "
                f"{size_text(between)} of other operands pass through an L2 of "
                f"{size_text(arrangement.target.l2_bytes)}.",
            )


def prefetch(arrangement: Arrangement, profile: GraphProfile) -> Iterator[Finding]:
    """The weights of a matmul that waits on memory, if the launch before it can ask for them."""
    graph = arrangement.graph
    for place, wave in enumerate(arrangement.waves[1:], start=1):
        if (host := arrangement.host_unit([place - 1])) is None:
            continue
        for unit in (arrangement.units[key] for key in wave):
            for plan, chain in zip(arrangement.planner.plans(unit), unit.chains, strict=False):
                problem, weights = plan.problem, graph.nodes[chain[0]].inputs[1]
                size = problem.n * problem.weight_row_bytes
                read_us = size / (plan.gpu.gb_per_s * 1e3)
                waits = read_us > problem.flops / (plan.gpu.tensor_tflops * 1e6)
                if waits and arrangement.reading_waves(weights)[0] == place:
                    names = graph.names(unit.nodes if unit.is_stack else chain[:1])
                    yield (
                        hints.Prefetch(weights),
                        f"The weights of {names} ({size_text(size)}) take at least {read_us:.2f} µs from "
                        f"DRAM, and {graph.nodes[host].name} runs just before.",
                    )


def pre_allocate(arrangement: Arrangement, profile: GraphProfile) -> Iterator[Finding]:
    graph = arrangement.graph
    for key in itertools.chain(*arrangement.waves):
        for tensor in arrangement.units[key].results(graph):
            buffer, first = arrangement.slots[tensor].buffer, arrangement.wave_of(key)
            if buffer.role is Role.WORKSPACE and buffer.name not in arrangement.arena:
                last = max([first, *arrangement.reading_waves(tensor)])
                yield (
                    hints.PreAllocate(tensor, buffer.nbytes),
                    f"{graph.tensors[tensor].name} lives only from step {first} to step {last} of "
                    f"{len(arrangement.waves)}, and its size is fixed.",
                )


RULES: dict[type[OptimizationHint], Callable[[Arrangement, GraphProfile], Iterator[Finding]]] = {
    hints.TileOperation: tile_operation,
    hints.ReorderOps: reorder_ops,
    hints.Parallelize: parallelize,
    hints.InPlaceOp: in_place_op,
    hints.CacheTensor: cache_tensor,
    hints.Prefetch: prefetch,
    hints.PreAllocate: pre_allocate,
}


def _workspace_bytes(arrangement: Arrangement, key: int) -> int:
    plans = arrangement.planner.plans(arrangement.units[key])[:1]
    return sum(buffer.nbytes for plan in plans for buffer in plan.buffers if buffer.role is Role.WORKSPACE)


def _made_bytes(arrangement: Arrangement, key: int) -> int:
    buffers = {arrangement.slots[t].buffer for t in arrangement.units[key].results(arrangement.graph)}
    return _workspace_bytes(arrangement, key) + sum(b.nbytes for b in buffers if b.role is Role.WORKSPACE)


def _live(arrangement: Arrangement, waves: Sequence[Wave]) -> Sequence[int]:
    """The bytes of intermediates and workspaces in each wave, were the units to run in these."""
    graph, lives = arrangement.graph, dict[str | int, Life]()
    for place, wave in enumerate(waves):
        for key in wave:
            lives[key], unit = Life(place, place, _workspace_bytes(arrangement, key)), arrangement.units[key]
            for buffer in (arrangement.slots[t].buffer for t in (*unit.inputs(graph), *unit.results(graph))):
                if buffer.role is Role.WORKSPACE:
                    first = lives[buffer.name].first if buffer.name in lives else place
                    lives[buffer.name] = Life(first, place, buffer.nbytes)
    return live_bytes(lives.values(), len(waves))[:-1]


def _share(arrangement: Arrangement, key: int) -> float:
    """Of the blocks that the GPU holds at once."""
    plan = arrangement.planner.all_plans(arrangement.units[key], arrangement.slots)[0]
    target, launch = plan.gpu, plan.main_launch
    resident = target.resident_blocks(launch.threads, _USUAL_REGISTERS, launch.shared_bytes)
    return launch.blocks / (target.sms * max(resident, 1))
