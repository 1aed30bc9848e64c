"""wgmma on the emulator, with its race checks: right as it stands, and caught if a wait or a fence goes."""

from dataclasses import replace

import pytest

from support.kernels import validated
from support.wgmma import label, wgmma_plan
from tilesweep.executors.base import ExecutionFault
from tilesweep.ops.matmul import Problem
from tilesweep.registry.catalog import kernel_named
from tilesweep.spec.case import Case, Fill
from tilesweep.stages.build import build, build_cuda
from tilesweep.validation.run import check_cases

SMALL = {"tile_n": 32, "workers_m": 1, "prefetch": 2, "persistent": True}
MATRICES = ["mul_unicast", "residual"]


def on_two_sms(plan, shape=None):
    """So that a persistent block takes several tiles."""
    return kernel_named("wgmma").reshape(plan, shape or plan.problem.shape, replace(plan.target, sms=2))


@pytest.mark.parametrize(
    "values",
    [
        {"tile_n": 256, "workers_m": 2, "prefetch": 3, "cluster_m": 2, "dtype": "bf16"},
        # Clusters that do not divide the grid, with each way of sharing.
        {"cluster_n": 2, "persistent": False},
        {"cluster_m": 2, "cluster_n": 2, "b_layout": "kn", "tile_n": 128},
        pytest.param(
            {"cluster_m": 4, "warp_specialized": False, "workers_m": 2, "global_n": 2, "global_batches": 2},
            marks=pytest.mark.slow,
        ),
        # Each swizzle, along K and along N, and more than one panel.
        {"tiles_k": 1, "tile_n": 24, "tiles_m": 2},
        {"tiles_k": 6, "tile_n": 48, "b_layout": "kn", "workers_n": 2},
        pytest.param({"tiles_k": 8, "tiles_n": 2, "b_layout": "kn", "unroll": 2}, marks=pytest.mark.slow),
        # The shallowest rings.
        {"prefetch": 0, "warp_specialized": False, "cluster_m": 2},
        {"prefetch": 1, "tma_store": False, "epilogue": ["bias", "relu"]},
        # Each size of stored element.
        {"out_dtype": "f32", "epilogue": ["add_row_col_products", "residual"]},
        pytest.param({"out_dtype": "i32", "tile_n": 16}, marks=pytest.mark.slow),
        pytest.param(
            {"out_dtype": "i8", "tile_n": 128, "epilogue": [{"mul": 0.25}, "mul_unicast"]},
            marks=pytest.mark.slow,
        ),
        {"k_slices": 3, "cluster_n": 2, "epilogue": ["bias"]},
        # Ping-pong, with operands of every extent; the first matrix comes by TMA.
        {"pingpong": True, "tiles_m": 2, "cluster_m": 2, "epilogue": ["add_row_col_products", *MATRICES]},
        pytest.param(
            {"pingpong": True, "workers_n": 2, "prefetch": 0, "k_slices": 2}, marks=pytest.mark.slow
        ),
        pytest.param(
            {"pingpong": True, "global_m": 2, "tma_store": False, "blocks": 1}, marks=pytest.mark.slow
        ),
        pytest.param(
            {"tile_n": 128, "warp_specialized": False, "epilogue": MATRICES}, marks=pytest.mark.slow
        ),
        # A matrix that the boxes are too few for.
        pytest.param(
            {"tile_n": 256, "workers_m": 2, "prefetch": 3, "epilogue": ["bias", "residual"]},
            marks=pytest.mark.slow,
        ),
    ],
    ids=label,
)
def test_ragged_batches_are_exact_and_free_of_races_and_bank_conflicts(values):
    columns = 2 * wgmma_plan(64, 64, 256, **SMALL | values).tile.n + 16
    plan = wgmma_plan(133, columns, 264, 2, **SMALL | values)
    # The second shape has one K iteration, which leaves slices empty.
    shapes = (plan.problem.shape, plan.problem.shape._replace(m=260, n=16, k=8, batch=1))
    findings = check_cases(
        "emulator", [Case(on_two_sms(plan, s), Fill.INTEGERS) for s in shapes], build(plan)
    )
    assert not findings.failure
    counters = findings.counters[0][plan.main]
    assert counters.shared_wavefronts <= 1.05 * counters.shared_wavefronts_ideal
    assert (counters.shared_wavefronts > 0) == plan.choices.tma_store


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["nk", "kn"])
@pytest.mark.parametrize("shape", [(4096, 4096, 4096), (4096, 4096, 1024), (64, 4096, 4096)], ids=str)
def test_the_defaults_pass_the_whole_pipeline(shape, layout):
    problem = Problem.of(*shape, dtype="bf16", b_layout=layout, epilogue=["bias", "silu", "mul_unicast"])
    assert validated("wgmma", problem).metrics["counters.bank_conflict_ratio"] <= 1.05


# What goes wrong: (text of the kernel, what takes its place, the faults that may report it).
DAMAGE = {
    "no wait for the load": ("ring.wait_until_full();", "", {"race", "uninitialized", "deadlock"}),
    "no wait for a free stage": ("ring.wait_until_empty();\n    if", "if", {"race"}),
    "stage freed while in use": ("wait_for_products<kInFlight>();", "", {"race"}),
    "no last wait for the products": ("wait_for_products<0>();", "", {"race"}),
    "no wgmma fence": ("    begin_products();", "", {"race"}),
    "a peer is not told": ("if (lane < kBlocks)", "if (lane < 1)", {"deadlock"}),
    "barriers unknown to the cluster": (
        "publish_barriers<Ring<C>::kBlocks>();",
        "publish_barriers<1>();",
        {"race", "uninitialized"},
    ),
    "no proxy fence": ("      show_writes_to_tma();", "", {"race"}),
    "box reused while being sent": ("wait_for_stores<C::kBoxes - 1>();", "", {"race"}),
    "block leaves during its store": ("{ wait_for_stores<0>(); }", "{}", {"race"}),
    "block leaves before its peers' releases": ("    });\n    finish();", "});", {"race"}),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_missing_wait_or_fence_is_caught(damage):
    text, replacement, kinds = DAMAGE[damage]
    plan = on_two_sms(wgmma_plan(128, 64, 320, cluster_m=2, **SMALL))
    assert plan.program.source.count(text) == 1
    program = replace(plan.program, source=plan.program.source.replace(text, replacement))
    with pytest.raises(ExecutionFault) as caught:
        check_cases("emulator", [Case(plan)], {plan.program: build_cuda(plan.rescheduled(program=program))})
    assert caught.value.kind in kinds, caught.value


def test_the_config_that_is_damaged_passes_undamaged():
    plan = on_two_sms(wgmma_plan(128, 64, 320, cluster_m=2, **SMALL))
    assert not check_cases("emulator", [Case(plan)], build(plan)).failure
