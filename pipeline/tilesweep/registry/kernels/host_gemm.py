"""`host_gemm`: f32 products on the CPU, as a register tile of outer products."""

from tilesweep.errors import Rejected
from tilesweep.ops.matmul import MatmulPlan, Problem, Shape
from tilesweep.registry.code import Space
from tilesweep.registry.dyn_kernel import DynKernel
from tilesweep.registry.host import code
from tilesweep.registry.host.assemble import HostProduct, assemble
from tilesweep.registry.host.blocking import Blocking
from tilesweep.registry.host.floats import (
    FloatCode,
    float_macros,
    float_packings,
    plain_layout,
    threads_wanted,
)
from tilesweep.registry.matmul import LoweringInput
from tilesweep.spec.settings import Choices, Settings
from tilesweep.spec.target import Cpu
from tilesweep.spec.types import DType, Layout

_TILE_DEPTH, _MOST_TILE_DEPTH = 4, 32  # a tile's K indices are unrolled whole
# By the layout of plain weights. Up to so many rows, reading the weights from memory takes much of the time.
_FEW_ROWS = {None: 48, Layout.NK: 48, Layout.KN: 16}
# Rows and vectors, the best first. SSE2 has no fused multiply-add, so it needs registers for the products.
_TILES = {
    "avx512": ((6, 4), (8, 3), (5, 5), (12, 2), (12, 1)),
    "avx2": ((6, 2), (4, 3)),
    "portable": ((4, 2), (8, 1)),
}
# With one or two rows, a wide tile draws more from memory.
_LOW_TILES = {"avx512": (2, 8), "avx2": (2, 4), "portable": (2, 4)}

_UNPREFETCHED_ROWS = 512  # from so many, with AVX2, prefetching panels costs more than it saves
_L1_WAY_FLOATS = 1024  # rows so far apart share their sets in L1, which may have only 8 ways


class HostGemm(FloatCode):
    def choose(self, problem: Problem, target: Cpu, settings: Settings) -> Choices:
        problem = problem.as_batch()
        tiles, low = _TILES[self.isa.name], _LOW_TILES[self.isa.name]
        suited = self.fitting(problem.n, (low, *tiles) if problem.m <= low[0] else tiles)
        is_avx2 = self.isa.name == "avx2"
        if is_avx2 and problem.n <= self.isa.lanes:  # if N is wider, this tile's loads cost more than padding
            suited = (12 if problem.k % _L1_WAY_FLOATS else 6, 1)
        tile = self.tile_for(settings, self.tile(*suited, _TILE_DEPTH), self.tile(*tiles[0], _TILE_DEPTH))
        if tile.k > _MOST_TILE_DEPTH:
            raise Rejected(
                f"tile_size.k={tile.k} is unrolled whole, and the most is {_MOST_TILE_DEPTH}; "
                "deepen a K iteration with partition_size.k"
            )
        threads = code.threads_for(*threads_wanted(problem), target, settings)
        blocking = Blocking(problem, tile, threads, settings.pick("k_slices", 1))
        if problem.m <= _FEW_ROWS[self.plain]:
            columns, depth, prefetch = self._streamed(problem.m, tile.m)
            tiling = blocking.streaming(problem.m + tile.m, columns, depth)
        else:
            stages = self.plain is not None or problem.b_dtype is not DType.F32
            prefetch = int(stages or not is_avx2 or problem.m < _UNPREFETCHED_ROWS)
            shallow = self.plain is Layout.KN and problem.m < 256  # for longer runs along its rows
            tiling = blocking.blocked(256 if shallow else 1024, target.l2_bytes // 8, stages)
        return self.choices(problem, settings, tiling, unroll=1, prefetch=prefetch, threads=threads)

    def _streamed(self, rows: int, tile_rows: int) -> tuple[int, int, int]:
        """The columns and depth of a K iteration, for long runs of memory, and the prefetch distance."""
        if self.plain is Layout.NK:
            return 1, 2048, 1
        if self.plain is Layout.KN:
            return (4096, 16, 0) if rows <= 2 else (4096, 8, 2)
        if rows <= tile_rows:  # memory is never idle, so the hardware's prefetcher is enough
            return 1, 4096, 0
        return 1, 128 if rows <= 16 else 512, 2

    def lower(self, order: LoweringInput) -> MatmulPlan:
        problem, tiling, plain = order.problem, order.choices.scheme, plain_layout(order.packings)
        many_rows = _FEW_ROWS[plain] + tiling.tile_size.m  # more than whole tiles over few rows
        widens = problem.b_dtype is not DType.F32 and tiling.elements_in_stage_m() >= many_rows
        panels = tiling.elements_in_stage_n() * (tiling.elements_in_stage_k() + 1) * DType.F32.itemsize
        scratch = panels if plain or widens else 0
        macros = float_macros(order)
        product = HostProduct(("host/gemm.h",), Shape(1, 1, 1), self.isa.lanes, macros, many_rows, scratch)
        return assemble(order, self.isa, product)

    def space(self, problem: Problem, target: Cpu) -> Space:
        return {
            "tiling.tile_size.m": (2, 3, 4, 5, 6, 8, 12),
            "tiling.tile_size.n": [vectors * self.isa.lanes for vectors in (1, 2, 3, 4, 5, 8)],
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


def _declare(gemm: HostGemm) -> DynKernel:
    tile = gemm.tile(*_TILES[gemm.isa.name][0], _TILE_DEPTH)
    return gemm.declare("host_gemm", float_packings(gemm.isa.lanes), tile)


KERNELS = tuple(_declare(HostGemm(isa)) for isa in (code.AVX512, code.AVX2, code.PORTABLE))
