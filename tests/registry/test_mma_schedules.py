"""mma's reductions of split-K, its streamed weights, and the blocks that its defaults fit on an SM."""

import itertools
import re

import numpy as np
import pytest

from support.kernels import check_shapes, plan_for
from support.launcher import Launcher
from support.quantised import fast_path_counters, run_on
from tilesweep.compiler.sass import disassemble
from tilesweep.errors import Rejected
from tilesweep.ops.matmul import Problem
from tilesweep.stages.build import build_cuda

SLICES, FUSE, EVICT = "decisions.enable_split_k.k_slices", "schedule.fuse_reduction", "schedule.evict_first"
slow = pytest.mark.slow


def test_a_cluster_a_workspace_and_a_launch_give_the_same_bits():
    problem = Problem.of(37, 75, 640, 2, out_dtype="f32", epilogue=["bias", "relu"])
    ways = [("h100", True), ("a100", True), ("a100", False)]
    plans = [plan_for("mma", problem, {SLICES: 5, FUSE: fused}, target) for target, fused in ways]
    assert [len(plan.launches) for plan in plans] == [1, 1, 2]
    assert "__cluster_dims__(1, 1, 5)" in plans[0].program.source
    assert len({run_on(plan)[1]["out"].tobytes() for plan in plans}) == 1


def test_a_workspace_gives_the_same_bits_in_any_order_with_one_block_resident_and_no_clearing():
    run = Launcher(plan_for("mma", Problem.of(9, 40, 384, out_dtype="f32"), {SLICES: 3, FUSE: True}, "a100"))
    run()
    assert not run.failure
    together = run.arrays["out"].copy()
    for order in itertools.permutations(range(3)):
        run.arrays["out"][...] = run.arrays["parts"][...] = np.nan
        for k_slice in order:
            run(blocks=[(0, 0, k_slice)])
        assert run.arrays["out"].tobytes() == together.tobytes()
        assert not run.arrays["arrivals"].any()


@slow
@pytest.mark.parametrize("target", ["h100", "rtx4090"])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ({"dtype": "i8"}, {SLICES: 7, "tiling.partition_size.n": 3, "tiling.partition_size.k": 1}),
        ({"weights": "q4_k"}, {SLICES: 2, "tiling.partition_size.m": 4, "tiling.partition_size.n": 8}),
        ({"b_layout": "kn"}, {SLICES: 9, "tiling.global_partition_size.n": 2}),
        ({}, {SLICES: 8, "tiling.global_partition_size.m": 2, "tiling.global_partition_size.batches": 2}),
    ],
    ids=str,
)
def test_awkward_fused_reductions_are_right(kind, settings, target):
    plan = plan_for("mma", Problem.of(83, 136, 768, 3, **kind), {FUSE: True, **settings}, target)
    check_shapes(plan, [plan.problem.shape, plan.granule])


def test_the_reduction_is_fused_by_default_where_a_cluster_holds_the_slices():
    def fused(target, slices):
        return plan_for("mma", Problem.of(16, 512, 4096), {SLICES: slices}, target).choices.fuse_reduction

    assert [fused("h100", slices) for slices in (1, 2, 8, 9)] == [None, True, True, False]
    assert (fused("rtx4090", 4), fused("rtx5090", 4)) == (False, True)


@pytest.mark.parametrize(
    ("k", "settings", "why"), [(256, {FUSE: True}, "K is whole"), (255, {EVICT: True}, "whole 4-byte units")]
)
def test_a_setting_that_would_do_nothing_is_rejected(k, settings, why):
    with pytest.raises(Rejected, match=why):
        plan_for("mma", Problem.of(16, 64, k), settings)


def test_weights_are_streamed_by_default_where_each_is_read_once():
    shapes = [(16, 4096, 4096), (64, 4096, 4096), (1024, 4096, 4096), (16, 4096, 4095)]
    streamed = [plan_for("mma", Problem.of(*shape)).choices.evict_first for shape in shapes]
    assert streamed == [True, True, False, False]


def test_codes_and_scales_share_a_cache_policy_and_activations_do_not():
    plan = plan_for("mma", Problem.of(16, 64, 256, weights="q4_k"), {SLICES: 1})
    copies = re.findall(r"cp\.async\.cg\S*", build_cuda(plan).ptx)
    # For each stage a thread copies two vectors of `a`, two of codes, one of scales and one of factors.
    assert sum("cache_hint" in copy for copy in copies) == 4 * (plan.stages) == 2 * len(copies) // 3


@pytest.mark.parametrize(
    ("target", "kind", "settings"),
    [
        ("h100", {"weights": "q8_0"}, {}),
        ("rtx5090", {}, {}),
        *(
            pytest.param(target, kind, settings, marks=slow)
            for target in ("a100", "h100", "b200")
            for kind, settings in (
                ({"b_layout": "kn"}, {"decisions.predicate_branch": False}),
                ({"weights": "q4_k"}, {"load_width": "char4", "decisions.prefetch_memory.distance": 0}),
            )
        ),
    ],
    ids=str,
)
def test_no_hinted_copy_has_the_form_that_ptxas_miscompiles(target, kind, settings):
    """With a uniform register in its shared address, a copy's descriptor is an odd register that is unset."""
    plan = plan_for("mma", Problem.of(16, 4096, 4096, **kind), {EVICT: True, **settings}, target)
    hinted = re.findall(r"LDGSTS\S* \[([^\]]*)\], desc\[UR(\d+)\]", disassemble(build_cuda(plan).cubin))
    assert hinted and not [copy for copy in hinted if "UR" in copy[0] or int(copy[1]) % 2]


@pytest.mark.parametrize(
    ("target", "m", "kind", "wanted"),
    [
        ("h100", 16, {"weights": "q8_0"}, ["UCGABAR_ARV", "UCGABAR_WAIT"]),
        ("rtx4090", 16, {}, ["ATOMG", "STG.E.128", "LDG.E.128"]),
        pytest.param("h100", 128, {}, ["UCGABAR_ARV"], marks=slow),
        pytest.param("rtx4090", 128, {}, ["ATOMG"], marks=slow),
    ],
    ids=str,
)
def test_a_fused_reduction_is_on_its_fast_path(target, m, kind, wanted):
    plan = plan_for("mma", Problem.of(m, 4096, 4096, **kind), {SLICES: 4, FUSE: True}, target)
    counters = fast_path_counters(plan, ["HMMA.16816.F32", *wanted], (plan.tile.m, plan.tile.n, 1024))
    assert counters.global_load_bytes == 32 * counters.global_load_sectors


@pytest.mark.parametrize(
    ("target", "m", "kind"),
    [
        ("rtx4090", 4096, {}),
        *(
            pytest.param(target, m, kind, marks=slow)
            for target in ("rtx4090", "rtx5090")
            for m, kind in (
                (16, {"weights": "q8_0"}),
                (32, {"weights": "q8_0"}),
                (4096, {"weights": "q8_0"}),
                (4096, {"weights": "q4_k"}),
                (4096, {"dtype": "tf32"}),
                (4096, {"dtype": "i8", "b_layout": "kn"}),
            )
        ),
    ],
    ids=str,
)
def test_defaults_fit_two_blocks_on_a_geforce_card(target, m, kind):
    plan = plan_for("mma", Problem.of(m, 14336, 4096, **kind), target=target)
    launch = plan.main_launch
    resources = build_cuda(plan).resources(launch.entry)
    assert plan.stages >= 2 and resources.spill_bytes == 0
    assert plan.target.resident_blocks(launch.threads, resources.registers, launch.shared_bytes) >= 2


def test_the_ring_stays_deep_where_no_second_block_would_come():
    wide = {"tiling.stage_size.n": 4}  # its registers allow one block
    cases = [("rtx4090", 4096, {}), ("h100", 4096, {}), ("rtx4090", 256, {}), ("rtx4090", 4096, wide)]
    stages = [
        plan_for("mma", Problem.of(m, m, 4096), settings, target).stages for target, m, settings in cases
    ]
    assert stages == [3, 4, 4, 4]
