"""Validating a large problem at its own size.

If it is not known which block computes what, some run, and what they wrote is learnt from the emulator.
An element that matches the reference is believed. One that does not is the kernel's fault only if no other
block could have finished it.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tilesweep.compiler.binary import Binaries
from tilesweep.executors.base import ExecutionFault, Job
from tilesweep.executors.emulator import EmulatorBackend, Trace, resident_blocks
from tilesweep.ops.arrays import Array, boxed, lazy_zeros
from tilesweep.spec.buffers import Role
from tilesweep.spec.case import Blocks, Case, Emulation, Inputs
from tilesweep.spec.plan import Plan
from tilesweep.spec.tile_map import Region
from tilesweep.validation import sampling
from tilesweep.validation.cases import corners, describe, sample_regions
from tilesweep.validation.compare import Verdict, compare
from tilesweep.validation.run import (
    Checked,
    check_cases,
    compared_corners,
    compares_everything,
    make_jobs,
    naming_cases,
)

TOO_LARGE_A_REFERENCE = "the reference would take too long, even for the least part that it can compute alone"
_MOST_COST_OF_A_TILE = 32
_QUICK_ELEMENTS = 2**25
_MOST_TILES = 64  # that are compared
_MOST_ELEMENTS, _MOST_FLOPS = 2**27, 2**38  # of a problem that is made in full, as a user's hook needs it
_CHEAP_INSTRUCTIONS, _CHEAP_BYTES = 2**24, 2**28  # the emulator runs and loads so many in seconds
_CHEAP_COST = 8
_FLAG_SHARE = 1 / 16  # a workspace with fewer bytes for each element of the output holds flags, not sums


def check_requested(executor: str, cases: Sequence[Case], binaries: Binaries) -> Checked:
    """The cases differ only in their data. If nothing could be compared, `gap` says why."""
    plan = cases[0].plan
    tile = corners(plan.op.sizes.extent, plan.tile.extent)[0]
    if plan.op.cost(plan, tile) > _MOST_COST_OF_A_TILE:
        return Checked(gap="a single tile would take the emulator too long")
    if plan.op.reference_cost([tile]) > 1:
        return Checked(gap=TOO_LARGE_A_REFERENCE)
    if regions := sample_regions(plan):
        known = [replace(case, regions=regions[-1:] if at else regions) for at, case in enumerate(cases)]
        return replace(check_cases(executor, known, binaries), coverage=describe(known[0]))
    elements = sum(math.prod(tensor.shape) for tensor in plan.op.tensors)
    if (plan.hooks.prepare or plan.hooks.reference) and (
        elements > _MOST_ELEMENTS or plan.op.flops > _MOST_FLOPS
    ):
        return Checked(gap="the kernel's hooks would have to work on the whole problem")
    gap, last = "", None
    for blocks, tiles in sampling.selections(plan):
        try:
            last = _survey(cases[0], binaries, blocks)
            checked = _check_sample(cases, binaries, last, tiles)
        except ExecutionFault as fault:
            if fault.kind != "uninitialized" or len(plan.launches) == 1:
                raise
            gap = gap or f"its blocks need more of an earlier launch than was run ({fault})"
            continue
        if not checked.gap:
            return checked
        gap = gap or checked.gap
    if last and last.trace.cut_short:
        _fill_the_gpu(last, binaries)
        # A thread that walks a whole row is stopped early too, and then only the op can say what is cheap.
        is_cheap = not plan.op.has_tiled_sums and plan.op.cost(plan) <= _CHEAP_COST
    else:
        is_cheap = last is not None and _is_cheap(last, [x.blocks for x in plan.launches])
    can_refer = compares_everything(plan.op, False) or compared_corners(plan.op)
    if is_cheap and elements <= _MOST_ELEMENTS and can_refer:
        return replace(check_cases(executor, cases[:1], binaries), coverage="in full")
    return Checked(gap=gap)


class _Traced(NamedTuple):
    case: Case
    inputs: Inputs
    job: Job
    trace: Trace


def _run(cases: Sequence[Case], binaries: Binaries, footprints: bool = False) -> list[_Traced]:
    inputs, jobs = make_jobs(cases, binaries)
    with naming_cases(cases):
        return list(map(_Traced, cases, inputs, jobs, EmulatorBackend().trace(jobs, footprints)))


def _is_cheap(sample: _Traced, blocks: Sequence[int]) -> bool:
    """To run so many blocks of each launch."""
    scaled = [(each, count / each.blocks) for each, count in zip(sample.trace.counters, blocks, strict=True)]
    return (
        sum(each.instructions * scale for each, scale in scaled) <= _CHEAP_INSTRUCTIONS
        and sum(each.global_load_bytes * scale for each, scale in scaled) <= _CHEAP_BYTES
    )


def _fill_the_gpu(stalled: _Traced, binaries: Binaries) -> None:
    """Raises a deadlock if the blocks that can be resident all wait for one that cannot."""
    plan, blocks = stalled.job.plan, list(stalled.case.emulation.blocks or ())
    count = resident_blocks(stalled.job, stalled.job.plan.main_launch) + 1
    counts = [count if at == plan.main else each.blocks for at, each in enumerate(stalled.trace.counters)]
    if count <= plan.main_launch.blocks and _is_cheap(stalled, counts):
        blocks[plan.main] = sampling.indices(plan.main_launch.grid, range(count))
        _survey(stalled.case, binaries, tuple(blocks))


def _survey(case: Case, binaries: Binaries, blocks: Blocks) -> _Traced:
    """On the case's own data if all of it is quickly made, and else on zeros."""
    case = replace(case, emulation=replace(case.emulation, blocks=blocks))
    inputs = (tensor for tensor in case.plan.op.tensors if tensor.role is Role.INPUT or tensor.in_place)
    if case.tensor or sum(math.prod(tensor.shape) for tensor in inputs) > _QUICK_ELEMENTS:
        case = replace(case, regions=())
    return _run([case], binaries, footprints=True)[0]


def _check_sample(cases: Sequence[Case], binaries: Binaries, first: _Traced, tiles: int) -> Checked:
    survey, trace = first.job, first.trace
    plan = survey.plan
    written = _results(survey, trace)
    if not (regions := _tiles_with(plan, written[plan.op.outputs[0].name])):
        why = "wait for the whole grid, or take too long" if trace.cut_short else "finish no element"
        return Checked(gap=f"the blocks that were run {why}")
    doubt = _doubt(survey, trace, tiles)
    # The corner tiles are the likeliest to have had all their blocks.
    if doubt or plan.op.reference_cost(regions) > 1:
        regions = tuple(dict.fromkeys((regions[0], regions[-1])))
    if plan.op.reference_cost(regions) > 1:
        regions = regions[-1:]

    runs = [first] if first.case.regions is None else []
    emulations = [survey.emulation, *[_thinned(survey, tiles)] * (len(cases) - 1)]
    pending = [replace(c, regions=regions, emulation=e) for c, e in zip(cases, emulations, strict=True)]
    runs += _run(pending[len(runs) :], binaries)
    checked, compared = Checked(counters=[each.trace.counters for each in runs]), Verdict(0)
    for case, data, job, each in runs:
        final = {
            name: np.intersect1d(at, each.defined(name), assume_unique=True) for name, at in written.items()
        }
        verdict = compare(job, data, regions, {name: _mask(job.view(name), at) for name, at in final.items()})
        if verdict.failure and doubt:
            return Checked(gap=f"{doubt}, and with the blocks that were run {verdict.failure}")
        checked.add(verdict, case)
        compared = max(compared, verdict, key=lambda verdict: verdict.compared)
    if checked.failure:
        return checked
    if gap := _shortfall(survey, trace, written) or "the blocks wrote nothing" * (not compared.compared):
        return Checked(gap=gap)
    blocks = trace.counters[plan.main].blocks
    early = ", stopped early" * trace.cut_short
    checked.coverage = (
        f"in {blocks} of its {plan.main_launch.blocks} blocks{early} ({compared.compared} elements)"
    )
    return checked


def _thinned(job: Job, tiles: int) -> Emulation:
    """Where each block finishes a tile alone, the last of them is enough for the other fills."""
    (blocks, *others), emulation = job.emulation.blocks or (None,), job.emulation
    is_alone = blocks and len(blocks) == tiles and not others
    return replace(emulation, blocks=(blocks[-1:],)) if blocks and is_alone else emulation


def _results(job: Job, trace: Trace) -> dict[str, Array]:
    """Of each output, the positions that have a value from the last launch that wrote any of it."""
    results = {}
    for name in (tensor.name for tensor in job.plan.op.outputs):
        written = [each.elements(job.view(name), "stored", "updated") for each in trace.footprints]
        last = next((each for each in reversed(written) if len(each)), written[0])
        results[name] = np.intersect1d(last, trace.defined(name), assume_unique=True)
    return results


def _doubt(job: Job, trace: Trace, tiles: int) -> str:
    """Why a result may be unfinished, or nothing. `tiles` is what the blocks make with every slice."""
    plan = job.plan
    outputs, tile = math.prod(plan.op.sizes.extent), math.prod(plan.tile.extent)
    has_tiled_sums = plan.op.has_tiled_sums
    for spec in plan.buffers:
        holds_flags = has_tiled_sums and spec.role is Role.WORKSPACE and spec.nbytes < _FLAG_SHARE * outputs
        if spec.role is Role.INPUT or holds_flags:
            continue
        read, stored, updated = (
            [int(np.diff(each.ranges(job.view(spec.name), use)).sum()) for each in trace.footprints]
            for use in ("read", "stored", "updated")
        )
        for index, (took, put, added) in enumerate(zip(read, stored, updated, strict=True)):
            revised = added or (put and took)
            if (revised or (put and spec.zeroed)) and any(read[index + 1 :]):
                return f"a later launch reads {spec.name}, of which it is not known what was finished"
            if revised and spec.role is Role.OUTPUT and trace.cut_short:
                return f"the blocks add to {spec.name}, and were stopped early"
            # Blocks that add to the same tiles touch no more than those tiles between them.
            shared = added or (revised and spec.role is Role.OUTPUT and sampling.slices(plan) != 1)
            is_wider = max(put, added) > tiles * tile * job.view(spec.name).itemsize
            is_main = index == plan.main
            if (shared and is_main and is_wider) or (added and not (is_main and has_tiled_sums)):
                return f"other blocks may add to the same part of {spec.name}"
    return ""


def _shortfall(job: Job, trace: Trace, written: dict[str, Array]) -> str:
    """Blocks that are right may still be too few for an output. One updated in place may keep any part."""
    plan = job.plan
    blocks, run = plan.main_launch.blocks, trace.counters[plan.main].blocks
    tiles = math.prod(sampling.tile_counts(plan))
    for tensor in plan.op.outputs:
        positions, size = written[tensor.name], math.prod(tensor.shape)
        if not len(positions):
            return f"the blocks that were run finish no element of {tensor.name}"
        has_ends = (positions[0], positions[-1]) == (0, size - 1)
        is_uneven = trace.cut_short or len(plan.launches) > 1 or plan.choices.stream_k
        if is_uneven or tensor.in_place or has_ends:
            continue
        share = len(positions) / size * blocks / run
        # Blocks that loop may share the tiles unevenly. With one tile each, no tile may be left over.
        if share <= 0.9 or (blocks < tiles and len(positions) * tiles <= size * run):
            what = tensor.name if len(written) > 1 else "the output"
            return f"at the rate of the blocks that were run, the grid writes {int(100 * share)}% of {what}"
    return ""


def _tiles_with(plan: Plan, positions: Array) -> tuple[Region, ...]:
    """Those that have any of these elements; if there are many, an even sample from the first to the last."""
    extent, tile, counts = plan.op.sizes.extent, plan.tile.extent, sampling.tile_counts(plan)
    places = [index // size for index, size in zip(np.unravel_index(positions, extent), tile, strict=True)]
    numbers = np.sort(np.ravel_multi_index(places, counts))
    numbers = numbers[np.diff(numbers, prepend=-1) > 0]
    numbers = numbers[np.linspace(0, len(numbers) - 1, min(len(numbers), _MOST_TILES)).astype(int)]
    return tuple(
        Region(
            *(range(whole)[at * size :][:size] for at, size, whole in zip(place, tile, extent, strict=True))
        )
        for place in np.transpose(np.unravel_index(numbers, counts)).tolist()
    )


def _mask(array: Array, positions: Array) -> Array:
    mask = lazy_zeros(array.shape, "bool")
    mask.reshape(-1)[positions] = True
    return boxed(mask)
