import itertools

import pytest

from support.kernels import plan_for
from support.quantised import each_format, fast_path_counters
from tilesweep.compiler.sass import opcodes
from tilesweep.errors import Rejected
from tilesweep.ops.matmul import Problem
from tilesweep.ops.matmul.planes import REPACKED
from tilesweep.registry.selection import select
from tilesweep.spec.arithmetic import round_up
from tilesweep.spec.settings import Settings
from tilesweep.spec.target import DEVICES
from tilesweep.spec.types import WeightFormat
from tilesweep.stages.build import build_cuda

FORMATS = ("q8_0", "q4_0", "q4_k")


@pytest.mark.parametrize(
    ("m", "weights", "layout"),
    [
        *(pytest.param(1, *each.values, "nk", marks=each.marks) for each in each_format(*FORMATS)),
        (8, "q8_0", "nk"),
        (1, "dense", "nk"),
        (1, "dense", "kn"),
    ],
)
def test_default_config_is_on_its_fast_path(m, weights, layout):
    plan = plan_for("gemv", Problem.of(m, 14336, 4096, weights=weights, b_layout=layout))
    wanted = ["LDG.E.EF.128", {"dense": "FFMA", "fp8_block": "F2FP.F16.E4M3"}.get(weights, "IDP.4A")]
    counters = fast_path_counters(plan, wanted, (m, plan.tile.n, 4096))
    # The block fetches what its inputs hold, and no sector more.
    activations = m * 4096 * 2 if len(plan.launches) == 1 else m * (4096 + 4096 // 32 * 4)
    assert (
        32 * counters.global_load_unique_sectors == plan.tile.n * plan.problem.weight_row_bytes + activations
    )
    # With long blocks, several requests share a sector of scales through L1.
    if plan.problem.weights.block_weights < 128 and layout == "nk":
        assert counters.global_load_bytes == 32 * counters.global_load_sectors


@pytest.mark.parametrize("weights", each_format(*FORMATS))
def test_codes_and_scales_take_the_same_cache_policy(weights):
    """With the quantiser fused, the only other loads are the 16-byte ones of activations."""
    plan = plan_for("gemv", Problem.of(1, 14336, 4096, weights=weights))
    loads = {
        name for name in opcodes(build_cuda(plan).cubin, plan.main_launch.entry) if name.startswith("LDG")
    }
    assert {name for name in loads if ".EF." not in name} == {"LDG.E.128.CONSTANT"}
    assert len(loads) >= 3


@pytest.mark.parametrize("target", DEVICES)
def test_by_default_the_product_never_waits_for_a_quantiser_to_end_before_it_starts(target):
    for m in range(1, 9):
        plan = plan_for("gemv", Problem.of(m, 4096, 4096, weights="q8_0"), target=target)
        assert len(plan.launches) == 1 or plan.main_launch.dependent
        assert DEVICES[target].capability >= (9, 0) or not plan.main_launch.dependent


def test_settings_that_the_fused_quantiser_cannot_serve_get_the_separate_one():
    problem = Problem.of(1, 4096, 4096, weights="q8_0")
    part_of_a_warp = {"tiling.tile_size.k": 576, "tiling.stage_size.n": 3}
    for settings in ({"decisions.switch_to_shared_memory": False}, part_of_a_warp):
        assert len(plan_for("gemv", problem, settings).launches) == 2
        with pytest.raises(Rejected, match=r"fuse_quantiser=true .*(switch_to_shared_memory|108 threads)"):
            plan_for("gemv", problem, {**settings, "schedule.fuse_quantiser": True})
    with pytest.raises(Rejected, match="needs sm_90, and a100 is sm_80"):
        plan_for("gemv", problem, {"schedule.dependent_launch": True}, "a100")


def waves(plan):
    """Asserts that the launch bound causes no spill."""
    launch, target = plan.main_launch, plan.target
    resources = build_cuda(plan).resources(launch.entry)
    assert resources.spill_bytes == 0
    return (
        launch.blocks
        / target.sms
        / target.resident_blocks(launch.threads, resources.registers, launch.shared_bytes)
    )


@pytest.mark.parametrize(
    "m", [1, 2, pytest.param(4, marks=pytest.mark.slow), pytest.param(8, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("weights", [*FORMATS, "dense"])
def test_a_4096_square_matrix_takes_one_wave(weights, m):
    assert 0.6 < waves(plan_for("gemv", Problem.of(m, 4096, 4096, weights=weights))) <= 1


@pytest.mark.slow
@pytest.mark.parametrize("target", ["t4", "a100", "rtx4090", "h100", "b200", "rtx5090"])
@pytest.mark.parametrize("weights", [*FORMATS, "dense"])
def test_no_default_spills_or_leaves_a_thin_second_wave(weights, target):
    for m, n, k in ((1, 9000, 4096), (1, 14336, 4096), (2, 14336, 4096), (2, 4096, 14336)):
        assert not 1 < waves(plan_for("gemv", Problem.of(m, n, k, weights=weights), target=target)) < 1.25


@pytest.mark.slow
@pytest.mark.parametrize("weights", [str(each) for each in REPACKED if each not in FORMATS])
def test_nor_does_that_of_another_format(weights):
    for m, n, target in ((1, 14336, "h100"), (2, 4096, "h100"), (8, 4096, "h100"), (2, 14336, "b200")):
        assert not 1 < waves(plan_for("gemv", Problem.of(m, n, 4096, weights=weights), target=target)) < 1.25


def test_epilogue_operands_are_asked_for_before_the_weights():
    plan = plan_for("gemv", Problem.of(1, 64, 512, epilogue=["bias", "residual"]))
    assert build_cuda(plan).ptx.split("ld.global.cs")[0].count("prefetch.global.L2") == 2


@pytest.mark.parametrize("target", DEVICES)
def test_auto_takes_gemv_up_to_8_rows_and_then_tensor_cores_where_it_can(target):
    def chosen(m, **kind):
        return select(Problem.of(m, 4096, 4096, **kind), DEVICES[target], Settings())[0].name

    for weights in (*FORMATS, "dense"):
        assert chosen(1, weights=weights) == chosen(8, weights=weights) == "gemv"
    for weights in FORMATS:
        assert chosen(9, weights=weights) == ("gemv" if DEVICES[target].capability < (8, 0) else "mma")
        assert chosen(100, weights=weights, dtype="f32") == "gemv"
    assert chosen(9, dtype="f32") == "simt"


@pytest.mark.parametrize("weights", [*each_format(*FORMATS), "dense"])
def test_any_shape_has_a_legal_default_at_both_widths(weights):
    shapes = itertools.product((1, 3, 8, 100), (1, 577, 128256), (32, 576, 1536, 11008, 32 * 131))
    for (m, n, k), width, target in itertools.product(shapes, ("char4", "int4"), ("t4", "h100")):
        problem = Problem.of(m, n, round_up(k, WeightFormat(weights).block_weights), weights=weights)
        plan = plan_for("gemv", problem, {"load_width": width}, target)
        assert plan.main_launch.threads % 32 == 0
        assert problem.k >= 0.85 * round_up(problem.k, plan.choices.scheme.tile_size.k), "idle lanes"


def test_few_columns_are_given_more_lanes_and_still_reach_every_sm():
    few, many = (plan_for("gemv", Problem.of(1, n, 4096, weights="q8_0")) for n in (256, 65536))
    assert few.choices.scheme.tile_size.k > many.choices.scheme.tile_size.k == 32 * 16
    assert few.main_launch.blocks >= few.target.sms


@pytest.mark.parametrize(
    ("kernel", "weights", "settings", "message"),
    [
        ("gemv", "q8_0", {"tiling.tile_size.k": 48}, "make it 64"),
        ("gemv", "q4_0", {"tiling.tile_size.n": 1}, "make it 2"),
        ("gemv", "q8_0", {"tiling.partition_size.k": 64}, "loads of weights in its registers"),
        ("gemv", "q8_0", {"tiling.tile_size.k": 4096, "tiling.stage_size.n": 8}, "2048 threads"),
        ("gemv", "dense", {"tiling.tile_size.k": 4, "load_width": "int4"}, "make it 8"),
        ("gemv_stored", "q8_0", {"load_width": "int4"}, "misaligned"),
    ],
)
def test_an_illegal_config_is_rejected_with_the_numbers(kernel, weights, settings, message):
    with pytest.raises(Rejected, match=message):
        plan_for(kernel, Problem.of(1, 4096, 4096, weights=weights), settings)
