"""Which problems prove a plan right: shapes derived from its tiling, and the user's own within a budget."""

import contextlib
import itertools
import math
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import TYPE_CHECKING

from tilesweep.errors import InputError
from tilesweep.registry.dyn_kernel import DynKernel
from tilesweep.spec.arithmetic import ceil_div, round_up
from tilesweep.spec.plan import Plan
from tilesweep.spec.problem import Shape
from tilesweep.spec.tile_map import Region

if TYPE_CHECKING:
    from tilesweep.formats.tensors import TensorRef

# What the emulator runs of one problem, in multiply-adds. Tensor instructions do many at a time.
_PRODUCTS = 2**26
_TENSOR_PRODUCTS = 2**29
_INPUT_ELEMENTS = 2**23
# With this few SMs, a persistent block takes several tiles even of a small problem.
_SMS_FOR_SMALL_SHAPES = 2


class Fill(StrEnum):
    NORMAL = "normal"
    INTEGERS = "integers"  # small whole numbers: every sum is exact, so one lost product shows at any K


@dataclass(frozen=True)
class Case:
    plan: Plan
    fill: Fill = Fill.NORMAL
    regions: tuple[Region, ...] | None = None  # None: the whole output
    tensor: "TensorRef | None" = None  # real weights, in place of the fill
    seed: int = 0

    def __str__(self) -> str:
        return f"{self.plan.problem.shape} with {'real weights' if self.tensor else f'{self.fill} inputs'}"


def derived_cases(kernel: DynKernel, plan: Plan) -> list[Case]:
    """One element, each side of every tile edge, and K tails for every pipeline depth and slice count."""
    stage, block, granule = plan.stage, _block(plan), plan.granule
    step = round_up(stage.k, granule.k)
    slices = plan.choices.k_slices
    # K = j·step + r. The ring of stages wraps twice; with split-K, slices are empty, uneven and deep.
    whole_steps = {*range(2 * plan.stages + 1), slices - 1, slices, slices + 1, slices * (plan.stages + 1)}
    tails = sorted({j * step + r for j in whole_steps for r in (0, granule.k, step - granule.k)} - {0})
    few_m, few_n = min(stage.m, 3), min(stage.n, 9)
    exact = [Shape(few_m, few_n, k) for k in tails]

    two_steps = step + granule.k
    edges = [Shape(1, 1, 1)]
    for size in _levels(plan):
        edges += [Shape(size.m + d * granule.m, size.n + d * granule.n, two_steps) for d in (-1, 0, 1)]
    # Whole tiles, every slice busy; then batches that end inside a block's group.
    exact.append(Shape(stage.m, stage.n, step * max(slices, plan.stages + 1)))
    edges.append(Shape(few_m, block.n + granule.n, two_steps, block.batch + 1))
    # More than one band of blocks, the last of them narrower.
    exact.append(Shape(block.m + 1, block.n * min(plan.choices.band_width or 2, 16) + granule.n, granule.k))

    wanted = [(shape, Fill.NORMAL) for shape in edges] + [(shape, Fill.INTEGERS) for shape in exact]
    fitted = dict.fromkeys((_fitted(shape, granule), fill) for shape, fill in wanted)
    return [Case(small, fill) for shape, fill in fitted if (small := _reshaped(kernel, plan, shape))]


def within_budget(kernel: DynKernel, plan: Plan) -> Case:
    """The problem itself if the emulator can afford it, else sample tiles of it, else a shrunken problem."""
    shape, block = plan.problem.shape, _block(plan)
    budget = _TENSOR_PRODUCTS if plan.precision.truncates else _PRODUCTS
    if _cost(plan, shape) <= budget and shape.batch * (shape.m + shape.n) * shape.k <= _INPUT_ELEMENTS:
        return Case(plan)
    regions = sample_regions(plan)
    if regions and sum(_cost(plan, _shape_of(region, shape.k)) for region in regions) <= 2 * budget:
        return Case(plan, regions=regions)

    def cut(size: int, tile: int) -> int:
        """One or two tiles, with the same ragged edge."""
        return min(size, tile + (size % tile or (tile if tile < 64 else 0)))

    m, n, batch = cut(shape.m, block.m), cut(shape.n, block.n), min(shape.batch, 2)
    steps = max(budget // _cost(plan, Shape(m, n, plan.stage.k, batch)), 4 * plan.choices.k_slices)
    k = min(shape.k, steps * plan.stage.k + shape.k % plan.stage.k)
    # A user's kernel may require equal sizes.
    for sizes in ((m, n, k), (max(m, n), max(m, n), k), (max(m, n),) * 3):
        shrunken = _fitted(Shape(*sizes, batch), plan.granule)
        if all(a <= b for a, b in zip(shrunken, shape, strict=True)) and (
            small := _reshaped(kernel, plan, shrunken)
        ):
            return Case(small)
    return Case(plan)


def sample_regions(plan: Plan) -> tuple[Region, ...] | None:
    """Regions that whole blocks of every launch cover exactly; None if the plan does not map its blocks."""
    maps = [launch.tiles for launch in plan.launches if launch.tiles is not None]
    if len(maps) < len(plan.launches):
        return None
    rows, cols = math.lcm(*(each.rows for each in maps)), math.lcm(*(each.cols or 1 for each in maps))
    return corners(plan.problem.shape, Shape(rows, cols, 1, math.lcm(*(each.batches for each in maps))))


def corners(shape: Shape, tile: Shape) -> tuple[Region, ...]:
    """The first and the last tile, and if the output is ragged, one that meets each edge alone."""

    def ends(size: int, step: int) -> tuple[range, range]:
        return range(min(step, size)), range((size - 1) // step * step, size)

    batches, rows, cols = ends(shape.batch, tile.batch), ends(shape.m, tile.m), ends(shape.n, tile.n)
    ragged = shape.m % tile.m or shape.n % tile.n
    places = itertools.product((0, 1), repeat=2) if ragged else ((0, 0), (1, 1))
    return tuple(dict.fromkeys(Region(batches[i & j], rows[i], cols[j]) for i, j in places))


def work_ratio(plan: Plan, smaller: Plan) -> float:
    """How many times the product of `plan` is the work of the same kernel on a smaller problem."""
    return _cost(plan, plan.problem.shape) / _cost(plan, smaller.problem.shape)


def _block(plan: Plan) -> Shape:
    """What one block covers in all."""
    stage, tiling = plan.stage, plan.choices.tiling
    if tiling is None:
        return stage
    many = tiling.global_partition_size
    return Shape(stage.m * many.m, stage.n * many.n, stage.k, many.batches)


def _levels(plan: Plan) -> set[Shape]:
    block, choices = _block(plan), plan.choices
    cluster = block._replace(m=block.m * (choices.cluster_m or 1), n=block.n * (choices.cluster_n or 1))
    levels = {plan.stage, block, cluster}
    if tiling := plan.choices.tiling:
        levels.add(Shape(tiling.elements_in_tile_m(), tiling.elements_in_tile_n(), 1))
        levels.add(Shape(tiling.elements_in_stage_partition_m(), tiling.elements_in_stage_partition_n(), 1))
    return levels


def _cost(plan: Plan, shape: Shape) -> int:
    """Multiply-adds, counting the padding of ragged tiles."""
    return math.prod(round_up(size, tile) for size, tile in zip(shape, plan.stage, strict=True))


def _shape_of(region: Region, k: int) -> Shape:
    return Shape(len(region.rows), len(region.cols), k, len(region.batches))


def _fitted(shape: Shape, granule: Shape) -> Shape:
    return Shape(*(max(ceil_div(size, unit), 1) * unit for size, unit in zip(shape, granule, strict=True)))


def _reshaped(kernel: DynKernel, plan: Plan, shape: Shape) -> Plan | None:
    """None if the kernel does not accept the shape."""
    with contextlib.suppress(InputError):
        return kernel.reshape(plan, shape, replace(plan.target, sms=_SMS_FOR_SMALL_SHAPES))
    return None
