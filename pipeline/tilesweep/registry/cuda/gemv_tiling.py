"""What a tiling means for GEMV, and which one suits a shape. `gemv_worker.cuh` is the device's side of this.

A worker is a group of lanes that divide K. `tile_size.k` is what they cover with one load each.
"""

import math
from dataclasses import dataclass, replace

from tilesweep.errors import Rejected
from tilesweep.registry.larger_tiles import enlarge
from tilesweep.spec.arithmetic import ceil_div, power_of_two_at_least, round_up
from tilesweep.spec.problem import Problem
from tilesweep.spec.settings import Settings
from tilesweep.spec.target import WARP, Target
from tilesweep.spec.tiling import PartitionSize, StageSize, TileSize, TilingScheme

MOST_ROWS = 8  # of activations that share a load of weights
GROUP = 32  # activations that share a scale
_BLOCK_THREADS = 128
_MOST_THREADS = 512
_LEAST_USE = 0.85  # of the lanes, over a row


@dataclass(frozen=True)
class Load:
    """One lane's load of weights."""

    span: int  # indices of K that it covers
    columns: int  # of the output that it serves
    nbytes: int
    registers: int  # that it holds while in flight, with its scales
    along_k: bool = True  # neighbouring threads read along K; else along N

    def lanes(self, tiling: TilingScheme) -> int:
        return tiling.tile_size.k // self.span

    def threads(self, tiling: TilingScheme) -> int:
        return self.lanes(tiling) * tiling.workers

    def side_by_side(self, tiling: TilingScheme) -> int:
        """How many a lane makes at one place along K."""
        return tiling.elements_in_stage_partition_n() // self.columns

    def meeting_bytes(self, tiling: TilingScheme) -> int:
        """Shared memory for the sums of lanes that shuffles cannot join."""
        stride = 1 if self.along_k else tiling.workers
        joined = math.gcd(self.lanes(tiling), WARP // stride) if WARP % stride == 0 else 1
        sums = tiling.elements_in_stage_partition_mn()
        return (
            0 if joined == self.lanes(tiling) else sums // math.gcd(sums, joined) * self.threads(tiling) * 4
        )


def gemv_tiling(problem: Problem, target: Target, settings: Settings, load: Load) -> TilingScheme:
    """Rows and columns come first; the sizes along K that the user left open are then fitted to them."""
    tiling = settings.tiling(_rows_and_columns(problem, target, settings, load))
    _require_whole_loads(problem, tiling, load)
    tiling = enlarge(tiling, settings, tiling.tile_size.m * max(load.columns, 4))

    depth = ceil_div(problem.k, settings.pick("k_slices", 1))
    if "tiling.tile_size.k" not in settings:
        depth_of_tile = depth // int(settings.get("tiling.partition_size.k", 1))
        lanes = _lanes(problem, target, load, tiling, depth_of_tile)
        tiling = replace(tiling, tile_size=replace(tiling.tile_size, k=lanes * load.span))
    if "tiling.partition_size.k" not in settings:
        deep = _loads_along_k(problem, target, settings, load, tiling)
        tiling = replace(tiling, partition_size=replace(tiling.partition_size, k=deep))
    return tiling


def is_heavy(tiling: TilingScheme) -> bool:
    """With many sums few warps fit an SM, so each must hide its own latency."""
    return tiling.elements_in_stage_partition_m() > 2


def _rows_and_columns(problem: Problem, target: Target, settings: Settings, load: Load) -> TilingScheme:
    rows = ceil_div(problem.m, ceil_div(problem.m, MOST_ROWS))
    rows = ceil_div(rows, int(settings.get("tiling.partition_size.m", 1)))
    tile = TileSize(rows, load.columns, int(settings.get("tiling.tile_size.k", _least_depth(problem, load))))
    tiling = TilingScheme(tile, PartitionSize(1, 1, 1), StageSize(1, 1))

    if load.along_k:
        # A load of activations serves this many columns, where there are columns to spare.
        columns = 4 if is_heavy(tiling) or load.columns > 1 else 2
        while columns > load.columns and problem.batch * problem.n < 4 * columns * target.sms:
            columns //= 2
        across = max(columns // int(settings.get("tiling.tile_size.n", load.columns)), 1)
        tiling = replace(tiling, partition_size=PartitionSize(1, across, 1))
        given = ceil_div(tile.k, load.span) if "tiling.tile_size.k" in settings else 0
        lanes = given or _lanes(problem, target, load, tiling, problem.k // settings.pick("k_slices", 1))
        workers, fewest = max(_BLOCK_THREADS // lanes, 1), ceil_div(WARP, lanes)
    else:
        workers, fewest = min(128 // load.nbytes, WARP), 32 // load.nbytes  # a cache line; a sector
    while workers // 2 >= fewest and _workers(problem, tiling) < 0.9 * workers * target.sms:
        workers //= 2
    return replace(tiling, stage_size=StageSize(1, workers))


def _workers(problem: Problem, tiling: TilingScheme) -> int:
    """Over the whole problem."""
    down = ceil_div(problem.m, tiling.elements_in_stage_partition_m())
    return problem.batch * down * ceil_div(problem.n, tiling.elements_in_stage_partition_n())


def _least_depth(problem: Problem, load: Load) -> int:
    return GROUP if problem.is_quantised else load.span


def _lanes(problem: Problem, target: Target, load: Load, tiling: TilingScheme, depth: int) -> int:
    """A warp's worth; fewer if a short row would leave lanes idle, more if the device would be idle."""
    loads = max(depth // load.span, 1)
    least = _least_depth(problem, load) // load.span
    threads = _MOST_THREADS // 2 if is_heavy(tiling) else _MOST_THREADS
    most = max(min(threads // tiling.workers, loads), least)
    options = [least << i for i in range((most // least).bit_length())]
    options = [lanes for lanes in options if loads >= _LEAST_USE * round_up(loads, lanes)] or [least]

    wanted_threads = target.sms * (384 if is_heavy(tiling) else 960)
    usual = WARP if load.along_k else _BLOCK_THREADS // tiling.workers
    wanted = max(power_of_two_at_least(ceil_div(wanted_threads, _workers(problem, tiling))), usual)
    return next((lanes for lanes in options if lanes >= wanted), options[-1])


def _loads_along_k(
    problem: Problem, target: Target, settings: Settings, load: Load, tiling: TilingScheme
) -> int:
    """Steps of equal length, with four wide loads in each; eight if they are narrow or threads are few."""
    if is_heavy(tiling):
        loads = 2 if problem.is_quantised and load.columns > 1 else 4
    else:
        few = _workers(problem, tiling) * load.lanes(tiling) <= 512 * target.sms
        loads = 8 if few or load.nbytes < 16 else 4
    most = max(loads // load.side_by_side(tiling), 1)
    tiles = max(ceil_div(problem.k, tiling.tile_size.k) // settings.pick("k_slices", 1), 1)
    return ceil_div(tiles, ceil_div(tiles, most))


def _require_whole_loads(problem: Problem, tiling: TilingScheme, load: Load) -> None:
    tile = tiling.tile_size
    for dimension, size, unit in (("k", tile.k, _least_depth(problem, load)), ("n", tile.n, load.columns)):
        if size % unit:
            raise Rejected(
                f"gemv reads {problem.weights} weights {unit} at a time along {dimension}, but "
                f"tile_size.{dimension} is {size}; make it {round_up(size, unit)}"
            )
