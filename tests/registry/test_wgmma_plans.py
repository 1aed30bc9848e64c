"""What wgmma chooses and refuses. Nothing here compiles."""

import math
from dataclasses import replace

import pytest

from support.wgmma import label, wgmma_plan
from tilesweep.errors import Rejected
from tilesweep.registry.catalog import kernel_named
from tilesweep.registry.selection import select
from tilesweep.spec.problem import Problem, Shape
from tilesweep.spec.settings import Settings
from tilesweep.spec.target import device
from tilesweep.spec.tile_map import Region

LARGE = (4096, 4096, 4096)


@pytest.mark.parametrize("size", [4096, 8192])
def test_a_large_problem_gets_every_step(size):
    plan = wgmma_plan(size, size, size, dtype="bf16")
    choices, launch = plan.choices, plan.main_launch
    assert (plan.stage[:3], plan.stages, choices.scheme.workers) == ((128, 256, 64), 4, 2)
    assert (choices.persistent, choices.warp_specialized, choices.tma_store) == (True, True, True)
    assert (choices.cluster_m, choices.cluster_n) == (2, 1)
    assert (launch.grid, launch.threads, launch.tiles) == ((132, 1, 1), 384, None)


def test_a_short_k_trades_a_stage_for_room_to_store_the_whole_tile():
    plan = wgmma_plan(4096, 4096, 1024)
    assert plan.stages == 3
    assert plan.main_launch.shared_bytes > 3 * (128 + 256) * 64 * 2 + 128 * 256 * 2


@pytest.mark.parametrize("m", [9, 64, 128])
@pytest.mark.parametrize("n", [4096, 8192, 14336])
def test_few_rows_get_narrow_tiles_that_fill_most_sms_in_one_wave(m, n):
    assert 112 <= wgmma_plan(m, n, 4096).main_launch.blocks <= 132


@pytest.mark.parametrize(
    ("problem", "target", "expected"),
    [
        (Problem.of(*LARGE), "h100", "wgmma"),
        (Problem.of(9, 4095, 4096, dtype="bf16"), "h200", "wgmma"),
        (Problem.of(8, 4096, 4096), "h100", "gemv"),
        (Problem.of(512, 512, 516), "h100", "mma"),
        (Problem.of(512, 516, 512, b_layout="kn"), "h100", "mma"),
        (Problem.of(*LARGE, dtype="tf32"), "h100", "mma"),
        (Problem.of(*LARGE), "a100", "mma"),
        (Problem.of(*LARGE), "b200", "mma"),
    ],
    ids=str,
)
def test_auto_takes_it_where_it_applies(problem, target, expected):
    assert select(problem, device(target), Settings())[0].name == expected


@pytest.mark.parametrize(
    ("shape", "values", "reason"),
    [
        ((64, 64, 60), {}, "problem.k=60 must be a multiple of 8; the next is 64"),
        ((64, 60, 64), {"b_layout": "kn"}, "problem.n=60 must be a multiple of 8"),
        ((64, 60, 64), {"tma_store": True}, "8 f16, but problem.n is 60; make it 64"),
        (LARGE, {"tma_store": True, "out_dtype": "i8", "tile_n": 24}, "partition's width is 24; make it 32"),
        (LARGE, {"tile_m": 16}, "the nearest is 64x"),
        (LARGE, {"tile_n": 264}, "the nearest is 64x256x16"),
        (LARGE, {"tile_n": 24, "b_layout": "kn"}, "the nearest is 64x32x16"),
        (LARGE, {"cluster_m": 3}, "it can have 1, 2, 4 or 8"),
        (LARGE, {"cluster_m": 4, "cluster_n": 4}, "has 16 blocks"),
        (LARGE, {"cluster_m": 4, "tile_n": 48}, "48 rows of b in eights; the most is 2"),
        (LARGE, {"prefetch": 4}, "bytes of shared memory"),
        (LARGE, {"tile_n": 256, "tiles_m": 2}, "keeps 256 sums"),
        (LARGE, {"tile_n": 224, "workers_m": 3}, "tile_size.n can be at most 192"),
        (LARGE, {"workers_m": 8}, "1152 threads"),
        (LARGE, {"load_width": "int4"}, "cannot honour load_width"),
        (LARGE, {"predicate": True}, "cannot honour decisions.predicate_branch"),
        (LARGE, {"shared": False}, "it needs decisions.switch_to_shared_memory=true"),
        (LARGE, {"target": "rtx5090"}, "compute capability 9.0"),
    ],
    ids=lambda value: label(value) if isinstance(value, dict) else "",
)
def test_refusals_give_the_numbers(shape, values, reason):
    with pytest.raises(Rejected, match=reason):
        wgmma_plan(*shape, **values)


@pytest.mark.parametrize(
    ("n", "values", "tma_store", "granule"),
    [
        (64, {}, True, 8),
        (60, {}, False, 1),
        (60, {"out_dtype": "f32"}, True, 4),
        (60, {"k_slices": 2}, True, 4),  # the product stores f32 partial sums
        (72, {"out_dtype": "i8"}, False, 1),
        (72, {"out_dtype": "i8", "b_layout": "kn"}, False, 8),
    ],
)
def test_the_store_follows_the_outputs_rows_and_the_granule_says_so(n, values, tma_store, granule):
    plan = wgmma_plan(64, n, 256, **values)
    assert (plan.choices.tma_store, plan.granule) == (tma_store, Shape(1, granule, 8))


def test_larger_tiles_widen_the_instruction():
    tiling = wgmma_plan(64, 4096, 4096, larger_n=128).choices.scheme
    assert (tiling.tile_size.n, tiling.tiles_in_stage_n()) == (128, 1)


@pytest.mark.parametrize(
    ("cluster", "blocks"), [((1, 1), 132), ((2, 1), 132), ((2, 2), 116), ((2, 4), 112)], ids=str
)
def test_a_persistent_grid_is_only_the_clusters_sure_to_be_resident(cluster, blocks):
    assert wgmma_plan(*LARGE, cluster_m=cluster[0], cluster_n=cluster[1]).main_launch.grid == (blocks, 1, 1)


def test_clusters_that_might_all_be_resident_are_not_made_to_loop():
    plan = wgmma_plan(16, 4096, 4096, cluster_n=4)
    assert (plan.choices.persistent, plan.main_launch.blocks) == (False, 128)


def test_sample_tiles_are_whole_clusters():
    plan = wgmma_plan(300, 200, 64, tile_n=64, workers_m=1, cluster_m=2, cluster_n=2, persistent=False)
    launch, shape = plan.main_launch, plan.problem.shape
    assert launch.grid == (3 * 2 * 4, 1, 1)
    last = launch.tiles.blocks(shape, Region(range(1), range(299, 300), range(199, 200)))
    assert last == [(x, 0, 0) for x in range(20, 24)]
    assert len(set(launch.tiles.blocks(shape, Region.whole(shape)))) == math.prod(launch.grid)


def test_the_program_depends_on_neither_the_sizes_nor_the_number_of_sms():
    plan = wgmma_plan(*LARGE)
    small = kernel_named("wgmma").reshape(plan, Shape(1, 8, 8, 3), replace(plan.target, sms=2))
    assert small.program == plan.program
    assert small.main_launch.grid == (2, 1, 1)
