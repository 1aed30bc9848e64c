"""`host_gemm`: f32 GEMM on the CPU, as a register tile over panels of weights."""

from tilesweep.errors import Rejected
from tilesweep.formats.panels import FloatPanels
from tilesweep.registry.code import Order, Space
from tilesweep.registry.dyn_kernel import DynKernel
from tilesweep.registry.host import code
from tilesweep.registry.host.assemble import Product, assemble
from tilesweep.registry.host.code import HostCode, InstructionSet, even_part
from tilesweep.spec.arithmetic import ceil_div
from tilesweep.spec.buffers import BufferSpec, Role
from tilesweep.spec.packing import Dense
from tilesweep.spec.plan import Plan
from tilesweep.spec.problem import Problem, Shape
from tilesweep.spec.settings import Choices, Settings
from tilesweep.spec.target import Target
from tilesweep.spec.tiling import GlobalPartitionSize, PartitionSize, StageSize, TileSize, TilingScheme
from tilesweep.spec.types import DType, Layout, WeightFormat

_MOST_TILE_DEPTH = 32  # a tile's K indices are unrolled whole
_LEAST_FLOPS_A_THREAD = 2**21
_FEW_ROWS = 48  # up to here, reading the weights from memory takes a good part of the time
_STREAMED_BYTES = 8192  # of a panel in one K step, while the next as many arrive in L1
_DEPTH = 1024
_ROWS = 512
_BLOCKS_A_THREAD = 8


class HostGemm(HostCode):
    def __init__(self, isa: InstructionSet, rows: int, vectors: int) -> None:
        super().__init__(isa)
        self.tile = TileSize(rows, vectors * isa.lanes, 4)

    def choose(self, problem: Problem, target: Target, settings: Settings) -> Choices:
        threads = code.threads_for(problem.flops, _LEAST_FLOPS_A_THREAD, target, settings)
        tile = settings.tiling(TilingScheme(self.tile, PartitionSize(1, 1, 1), StageSize(1, 1))).tile_size
        if tile.k > _MOST_TILE_DEPTH:
            raise Rejected(
                f"tile_size.k={tile.k} is unrolled whole, and the most is {_MOST_TILE_DEPTH}; "
                "deepen a K step with partition_size.k"
            )
        streams = problem.m <= _FEW_ROWS
        arrange = _streaming if streams else _blocked
        tiling = arrange(problem, target, tile, threads, settings.pick("k_slices", 1))
        return self.choices(problem, settings, tiling, unroll=1, prefetch=int(streams), threads=threads)

    def lower(self, order: Order) -> Plan:
        b, choices = order.packings[1], order.choices
        weights, scratch = "IN_PANELS", (1,)
        if isinstance(b, Dense):
            weights = "ALONG_K" if b.layout is Layout.NK else "ALONG_N"
            scratch = ((choices.threads or 1) * choices.scheme.elements_in_stage_nk(),)
        panels = BufferSpec("panels", "float32", scratch, Role.WORKSPACE)
        product = Product("host/gemm.h", Shape(1, 1, 1), {"WEIGHTS": weights}, workspaces=(panels,))
        return assemble(order, self.isa, product)

    def space(self, problem: Problem, target: Target) -> Space:
        return {
            "tiling.tile_size.m": (3, 4, 5, 6, 8, 12),
            "tiling.tile_size.n": [vectors * self.isa.lanes for vectors in (1, 2, 3, 4)],
            "tiling.tile_size.k": (1, 2, 4, 8),
            "tiling.partition_size.m": (1, 2, 4, 8),
            "tiling.partition_size.n": (1, 2, 4, 8, 16),
            "tiling.partition_size.k": (16, 32, 64, 128, 256),
            "tiling.stage_size.m": (1, 4, 16, 64),
            "tiling.stage_size.n": (1, 2),
            "decisions.prefetch_memory.distance": (0, 1, 2),
            **code.COMMON_SPACE,
            **code.threads_space(target),
        }


def _streaming(problem: Problem, target: Target, tile: TileSize, threads: int, slices: int) -> TilingScheme:
    """Every row meets a short piece of one panel, so the weights are read once, in the order of memory."""
    depth = min(_STREAMED_BYTES // (tile.n * DType.F32.itemsize), problem.k // slices)
    partition = PartitionSize(ceil_div(problem.m, tile.m), 1, max(depth // tile.k, 1))
    panels = min(ceil_div(problem.n, tile.n * threads * _BLOCKS_A_THREAD), 4)
    return TilingScheme(tile, partition, StageSize(1, 1), GlobalPartitionSize(1, panels))


def _blocked(problem: Problem, target: Target, tile: TileSize, threads: int, slices: int) -> TilingScheme:
    """The weights of a K step fill half of L2, and a tile's rows of activations sweep across them."""
    deep = even_part(ceil_div(problem.k, tile.k), min(_DEPTH, problem.k // slices) // tile.k)
    panel_bytes = deep * tile.k * tile.n * DType.F32.itemsize
    panels, tiles_down = ceil_div(problem.n, tile.n), ceil_div(problem.m, tile.m)
    wide = even_part(panels, min(target.l2_bytes // 2 // panel_bytes, 512 // tile.n))
    tall = even_part(tiles_down, _ROWS // tile.m)
    if threads > 1:
        columns = problem.batch * slices * ceil_div(panels, wide)
        tall = min(tall, ceil_div(tiles_down, ceil_div(threads * _BLOCKS_A_THREAD, columns)))
    return TilingScheme(tile, PartitionSize(1, wide, deep), StageSize(tall, 1))


def _declare(isa: InstructionSet, rows: int, vectors: int) -> DynKernel:
    """A sweep takes the first packing that fits, the panels. `matmul` takes the others for a plain array."""
    gemm = HostGemm(isa, rows, vectors)
    weights = [FloatPanels(WeightFormat.DENSE, gemm.tile.n), *(Dense(DType.F32, layout) for layout in Layout)]
    return gemm.declare("host_gemm", weights, gemm.tile.m, gemm.tile.n)


# SSE2 has no fused multiply-add, so the portable tile leaves registers for the products.
KERNELS = (_declare(code.AVX512, 6, 4), _declare(code.AVX2, 6, 2), _declare(code.PORTABLE, 4, 2))
