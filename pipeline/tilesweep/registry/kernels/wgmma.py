"""`wgmma`: GEMM on Hopper, with TMA, warpgroup instructions, persistent blocks and clusters."""

import math
from dataclasses import replace

from tilesweep.errors import Rejected
from tilesweep.registry.code import KernelCode, Order, Space
from tilesweep.registry.cuda import rules
from tilesweep.registry.cuda.assemble import Product, assemble, destination, tile_map
from tilesweep.registry.cuda.codegen import maps
from tilesweep.registry.cuda.wgmma_block import (
    PRODUCER_REGISTERS,
    TMA_UNIT,
    Block,
    box_row_bytes,
    instruction_struct,
    panels,
)
from tilesweep.registry.dyn_kernel import DynKernel, ImplementationQuality
from tilesweep.registry.larger_tiles import enlarge
from tilesweep.spec.arithmetic import ceil_div, round_up
from tilesweep.spec.packing import Dense
from tilesweep.spec.plan import Plan, Precision
from tilesweep.spec.problem import Problem, Shape
from tilesweep.spec.settings import KEY_OF, Choices, Settings
from tilesweep.spec.target import Target
from tilesweep.spec.tiling import PartitionSize, StageSize, TileSize, TilingScheme
from tilesweep.spec.types import DType, Layout

_INSTRUCTION_M, _INSTRUCTION_K, _MOST_N = 64, 16, 256
_MOST_SUMS = _INSTRUCTION_M * _MOST_N  # of a warpgroup
_DEFAULT_WIDTHS = (256, 192, 128, 64, 32, 16)
_MOST_DEFAULT_STAGES = 8
_CLUSTER_SIZES = (1, 2, 4, 8)  # the largest that every Hopper GPU can run is 8
# Of one SM in one clock. They only rank the default tilings.
_PRODUCTS_A_CLOCK, _ELEMENTS_A_CLOCK = 2048, 24
# With no more K steps than this, storing is a large part of a tile's time.
_FEW_STEPS = 32


class Wgmma(KernelCode):
    def choose(self, problem: Problem, target: Target, settings: Settings) -> Choices:
        _check_rows(problem)
        tiling = _tiling(problem, target, settings)
        _check_tile(problem, tiling.tile_size)
        element = problem.accumulator if settings.pick("k_slices", 1) > 1 else problem.out_dtype
        cluster_m, cluster_n = _cluster(problem, target, settings, tiling)
        choices = rules.choices_from(settings, problem, tiling, unroll=1, prefetch=0, warp_specialized=True)
        choices = replace(
            choices,
            shared=True,
            cluster_m=cluster_m,
            cluster_n=cluster_n,
            tma_store=_stores_by_tma(problem, settings, tiling, element),
        )
        block = Block(problem, target, choices, element)
        blocks = math.prod(tile_map(choices).grid(problem.shape))
        several_waves = blocks > target.sms * (choices.target_blocks or 1)
        choices = replace(
            choices,
            persistent=settings.pick("persistent", several_waves),
            prefetch=settings.pick("prefetch", _default_stages(block, several_waves) - 1),
        )
        block = replace(block, choices=choices)
        rules.check_block(target, choices, block.threads, 0, block.shared_bytes)
        if block.register_refusal:
            raise Rejected(block.register_refusal)
        return choices

    def lower(self, order: Order) -> Plan:
        problem, choices = order.problem, order.choices
        element, written = destination(order)
        block = Block(problem, order.target, choices, element)
        a, b = block.operands
        tensors = [a.tensor_map, b.tensor_map, *([block.output_map(written)] if choices.tma_store else [])]
        in_unit = TMA_UNIT // problem.dtype.itemsize
        columns = max(
            in_unit if problem.b_layout is Layout.KN else 1,
            TMA_UNIT // element.itemsize if choices.tma_store else 1,
        )
        out_map = f"&{written}_map" if choices.tma_store else "nullptr"
        product = Product(
            header="cuda/wgmma.cuh",
            call=f"wgmma_kernel<Config>(a_map, b_map, {out_map}, output);",
            parameters=tuple(maps(tensor) for tensor in tensors),
            threads=block.threads,
            shared_bytes=block.shared_bytes,
            granule=Shape(1, columns, in_unit),
            stages=block.stages,
            members={
                "Instruction": "Wgmma",
                "TileA": a.cpp_type,
                "TileB": b.cpp_type,
                "kAlongN": problem.b_layout is Layout.KN,
                "kPersistent": bool(choices.persistent),
                "kSpecialized": bool(choices.warp_specialized),
                "kClusterM": b.sharers,
                "kClusterN": a.sharers,
                "kTmaStore": bool(choices.tma_store),
                "kBoxRowBytes": box_row_bytes(choices.scheme, element),
                "kBoxes": block.boxes,
                "kStagingBytes": block.staging_bytes(block.boxes),
                "kTradesRegisters": block.consumer_registers > block.launch_registers,
                "kProducerRegisters": PRODUCER_REGISTERS,
                "kConsumerRegisters": block.consumer_registers,
                "kSpareRegisters": block.spare_registers,
            },
            precision=Precision(problem.accumulator, truncates=True),
            definitions=instruction_struct(
                "Wgmma", choices.scheme.tile_size, problem.dtype, problem.b_layout
            ),
            arch="sm_90a",
            most_blocks=block.resident_blocks if choices.persistent else None,
        )
        return assemble(order, product)

    def space(self, problem: Problem, target: Target) -> Space:
        return {
            "tiling.tile_size.n": (16, 32, 48, 64, 96, 128, 192, 256),
            "tiling.partition_size.m": (1, 2),
            "tiling.partition_size.n": (1, 2),
            "tiling.partition_size.k": (2, 4, 8),
            "tiling.stage_size.m": (1, 2, 3),
            "tiling.stage_size.n": (1, 2),
            "decisions.unroll_loop.factor": (1, 2),
            "decisions.prefetch_memory.distance": (0, 1, 2, 3, 4, 5, 7),
            "decisions.increase_occupancy.target_blocks": (1, 2),
            "schedule.persistent": (False, True),
            "schedule.warp_specialized": (False, True),
            "schedule.cluster_m": (1, 2),
            "schedule.cluster_n": (1, 2, 4),
            "schedule.tma_store": (False, True),
            **rules.COMMON_SPACE,
        }

    def preference(self, problem: Problem, target: Target) -> int:
        return 100  # over mma, whose instructions reach about two thirds of Hopper's rate


def _check_rows(problem: Problem) -> None:
    count = TMA_UNIT // problem.dtype.itemsize
    for name, size in {"k": problem.k, **({"n": problem.n} if problem.b_layout is Layout.KN else {})}.items():
        if size % count:
            raise Rejected(
                f"wgmma loads through TMA, which needs rows of whole {TMA_UNIT}-byte units: "
                f"problem.{name}={size} must be a multiple of {count}; the next is {round_up(size, count)}"
            )


def _check_tile(problem: Problem, tile: TileSize) -> None:
    # With kn weights the narrowest swizzle is 16 columns.
    step = 16 if problem.b_layout is Layout.KN else 8
    nearest = TileSize(_INSTRUCTION_M, min(round_up(tile.n, step), _MOST_N), _INSTRUCTION_K)
    if tile != nearest:
        raise Rejected(
            f"wgmma has no {tile} tile for {problem.b_layout} weights; tile_size is {_INSTRUCTION_M} x n x "
            f"{_INSTRUCTION_K}, with n a multiple of {step} up to {_MOST_N}, so the nearest is {nearest}"
        )


def _blocks(problem: Problem, settings: Settings, tiling: TilingScheme) -> tuple[int, int, int]:
    """Down, across, and in all."""
    down = ceil_div(problem.m, tiling.elements_in_global_partition_m())
    across = ceil_div(problem.n, tiling.elements_in_global_partition_n())
    planes = ceil_div(problem.batch, tiling.global_partition_size.batches) * settings.pick("k_slices", 1)
    return down, across, down * across * planes


def _tiling(problem: Problem, target: Target, settings: Settings) -> TilingScheme:
    """Of the usual shapes, each with the user's sizes in place, the one whose waves of blocks end first."""

    def usual(workers: int, width: int) -> TilingScheme:
        # A small stage is made deeper, so that a step's barriers are paid for by as many bytes.
        deep = workers * _INSTRUCTION_M + width <= 128 and problem.k >= 1024
        tile = TileSize(_INSTRUCTION_M, width, _INSTRUCTION_K)
        return settings.tiling(
            TilingScheme(tile, PartitionSize(1, 1, 8 if deep else 4), StageSize(workers, 1))
        )

    def badness(tiling: TilingScheme) -> tuple[bool, float]:
        rows, cols = tiling.elements_in_stage_m(), tiling.elements_in_stage_n()
        clocks = max(rows * cols / _PRODUCTS_A_CLOCK, (rows + cols) / _ELEMENTS_A_CLOCK)
        block = Block(problem, target, Choices(tiling, warp_specialized=True), problem.out_dtype)
        waves = ceil_div(_blocks(problem, settings, tiling)[2], target.sms)
        return bool(block.register_refusal), clocks * waves

    tiling = min((usual(workers, width) for width in _DEFAULT_WIDTHS for workers in (2, 1)), key=badness)
    # One wide instruction reads `a` once, where several narrow ones would each read it.
    wider, rest = divmod(settings.pick("larger_n", 0), tiling.tiles_in_stage_n())
    if "tiling.tile_size.n" not in settings and not rest and wider % 16 == 0:
        widths = (n for n in range(_MOST_N, tiling.tile_size.n, -16) if wider and wider % n == 0)
        tiling = replace(tiling, tile_size=replace(tiling.tile_size, n=next(widths, tiling.tile_size.n)))
    return enlarge(tiling, settings, _MOST_SUMS)


def _cluster(problem: Problem, target: Target, settings: Settings, tiling: TilingScheme) -> tuple[int, int]:
    """The user's; else, on a busy device, pairs that leave none over and share the larger operand."""
    if KEY_OF["cluster_m"] not in settings and KEY_OF["cluster_n"] not in settings:
        down, across, blocks = _blocks(problem, settings, tiling)
        pairs = [(2, 1), (1, 2)]
        if tiling.elements_in_stage_m() > tiling.elements_in_stage_n():
            pairs.reverse()
        for m, n in pairs if 2 * blocks >= target.sms else []:
            if down % m == across % n == 0 and all(p.splits_evenly for p in panels(problem, tiling, m, n)):
                return m, n
    m, n = settings.pick("cluster_m", 1), settings.pick("cluster_n", 1)
    if m * n not in _CLUSTER_SIZES:
        raise Rejected(f"a cluster of {m}x{n} has {m * n} blocks; it can have 1, 2, 4 or 8")
    for operand, key in zip(panels(problem, tiling, m, n), ("cluster_n", "cluster_m"), strict=True):
        if not operand.splits_evenly:
            raise Rejected(
                f"{key}={operand.sharers} cannot share out a stage's {operand.rows} rows of {operand.buffer} "
                f"in eights; the most is {math.gcd(operand.rows // 8, operand.sharers)}"
            )
    return m, n


def _stores_by_tma(problem: Problem, settings: Settings, tiling: TilingScheme, element: DType) -> bool:
    count = TMA_UNIT // element.itemsize
    widths = {"problem.n": problem.n, "a partition's width": tiling.elements_in_stage_partition_n()}
    for name, size in widths.items():
        if size % count and settings.pick("tma_store", False):
            raise Rejected(
                f"a TMA store needs rows of whole {TMA_UNIT}-byte units, which is {count} {element}, but "
                f"{name} is {size}; make it {round_up(size, count)}, or leave tma_store to the kernel"
            )
    return settings.pick("tma_store", all(size % count == 0 for size in widths.values()))


def _default_stages(block: Block, several_waves: bool) -> int:
    """As many as fit beside two boxes a warp; with a short K, beside the whole tile, if three still do."""
    choices = block.choices
    steps = ceil_div(block.problem.k, choices.scheme.elements_in_stage_k() * choices.k_slices)
    stages = block.most_stages(block.boxes_in_partition)
    if stages < 3 or steps > _FEW_STEPS or not several_waves:
        stages = block.most_stages(min(block.boxes_in_partition, 2))
    return max(min(stages, _MOST_DEFAULT_STAGES), 1)


def _declare() -> DynKernel:
    dtypes = (DType.F16, DType.BF16)
    regular, *others = [(Dense(dtype), Dense(dtype, layout)) for layout in Layout for dtype in dtypes]
    quality = ImplementationQuality.MANUALLY_OPTIMIZED
    kernel = DynKernel.new("wgmma", Wgmma(), *regular, quality, mr=_INSTRUCTION_M, nr=_MOST_N)
    for packings in others:
        kernel = kernel.with_packing(*packings)
    return kernel.with_store(*rules.STORES).with_platform_condition(
        lambda target: target.capability == (9, 0), "compute capability 9.0 (Hopper), the only one with wgmma"
    )


KERNELS = (_declare(),)
