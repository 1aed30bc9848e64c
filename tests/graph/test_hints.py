"""Each hint is derived and changes what runs, with the result still right; each is refused when illegal."""

from dataclasses import replace

import pytest
import yaml

from support.graphs import H100, TINY, Hinted, checked, preset, random_graph, written
from support.host import CPU
from tilesweep.errors import Rejected
from tilesweep.graph.arrangement import PHASES, Arrangement
from tilesweep.graph.hint_overrides import HintOverrides
from tilesweep.graph.parse import parse_graph
from tilesweep.graph.units import Planner
from tilesweep.graph.verdicts import ablations
from tilesweep.ops.catalog import builtin_ops
from tilesweep.registry.catalog import kernel_named
from tilesweep.spec.advice import Advice
from tilesweep.spec.hints import OptimizationHint
from tilesweep.spec.schedule import Clear
from tilesweep.spec.settings import Settings
from tilesweep.spec.target import DEVICES
from tilesweep.spec.types import DType
from tilesweep.stages.build import build

BLOCK = preset("llama_block")
SMALL_L2 = replace(H100, l2_bytes=2**16)
# Two branches that each widen x and narrow it again, written with both wide results alive at once.
WIDE = written(
    {"a": "matmul x up", "b": "matmul x up", "c": "matmul a down", "d": "matmul b down"},
    "c d",
    up=(256, 64),
    down=(32, 256),
)
DETOUR = written({"a": "matmul x w", "b": "matmul x w", "c": "relu a", "d": "mul b c"}, "d", w=(64, 64))
ROUND_TRIP = written({"a": "matmul x w", "b": "matmul x w", "c": "add b y"}, "a c", w=(64, 64))
ROUND_TRIP["inputs"]["y"] = {"shape": [2, 64], "after": "a"}
NORMS = written({"a": "rmsnorm x w", "b": "silu a", "c": "mul b x", "d": "rmsnorm c w"}, "d", w=(64,))


def only(kind):
    return [name for name in OptimizationHint.variants() if name != kind]


def verdicts(hinted):
    return [
        each.judged(Advice("hint", None), hinted.after, None).verdict
        for each in ablations(hinted.planner, hinted.derivation.hints)
    ]


def ptx_of(hinted, task_name):
    (task,) = (task for task in hinted.after.tasks if task.name == task_name)
    return build(hinted.after)[task.commands[0].program].ptx


def test_there_is_a_phase_for_each_hint():
    assert sorted(kind.__name__ for kind in PHASES) == sorted(OptimizationHint.variants())


@pytest.mark.parametrize("target", [H100, CPU], ids=lambda target: target.name)
def test_fuse_nodes_halves_the_launches_of_a_quantised_block(target):
    config = BLOCK | {"weights": "q8_0", "sizes": TINY | {"ffn": 512}}
    hinted = Hinted(config, target, forbid=only("FuseNodes"))
    assert hinted.waves == [
        ["attn_norm"],
        ["q+k+v"],
        ["o+h"],
        ["ffn_norm"],
        ["gate+act+up+gated"],
        ["down+out"],
    ]
    assert hinted.change("launches") == (13, 6)
    assert hinted.change("quantise_launches") == ((7, 4) if target is CPU else (0, 0))  # gemv fuses it
    for figure in ("bytes_moved", "peak_bytes"):
        before, after = hinted.change(figure)
        assert after < before
    assert verdicts(hinted) == ["confirmed"] * 4
    hinted.check(tolerance=0.03)  # the activations are quantised


def test_fuse_nodes_joins_element_wise_nodes_and_keeps_the_order_of_a_subtraction():
    hinted = Hinted(written({"a": "gelu x", "b": "sub x a", "c": "sub b w", "d": "sub c 2"}, "d", w=(64,)))
    assert hinted.waves == [["a+b+c+d"]]
    hinted.check()


def test_a_step_that_the_kernel_cannot_fuse_keeps_its_own_launch():
    picky = kernel_named("gemv").with_can_fuse(lambda step: step.operation != "gelu")
    config = written({"a": "matmul x w", "b": "relu a", "c": "gelu b"}, "c", w=(64, 64))
    assert Hinted(config, kernel=picky).waves == [["a+b"], ["c"]]
    with pytest.raises(Rejected, match="gemv cannot fuse gelu"):
        Hinted(config, kernel=picky, force={"FuseNodes": ["a", "b", "c"]})


def test_gate_and_up_share_a_launch_when_a_cluster_adds_their_slices():
    nodes = {"gate": "matmul x w", "act": "silu gate", "up": "matmul x v", "gated": "mul act up"}
    config = written(nodes, "gated", rows=12, cols=1024, w=(64, 1024), v=(64, 1024))
    hinted = Hinted(config | {"weights": "q8_0", "dtype": "f16"}, forbid=only("FuseNodes"))
    assert hinted.change("launches") == (4, 1)
    assert ".reqnctapercluster 1, 1, 2" in ptx_of(hinted, "gate+act+up+gated")
    hinted.check(tolerance=0.03)


@pytest.mark.parametrize("target", [H100, CPU], ids=lambda target: target.name)
def test_any_op_of_the_catalog_is_a_node_and_reads_its_part_of_a_stack(target):
    nodes = {"a": "matmul x u", "b": "matmul x v", "p": "softmax a", "n": "rmsnorm b s"}
    hinted = Hinted(written(nodes, "p n", rows=3, u=(36, 64), v=(64, 64), s=(64,)), target)
    ops = {task.name: task.members[0].plan.op.name for task in hinted.after.tasks}
    assert ops == {"a+b": "matmul", "p": "softmax", "n": "rmsnorm"}
    hinted.check()
    for name, op in builtin_ops().items():
        operands = {key: (64,) if extent == "per_col" else (2, 64) for key, extent in op.operands.items()}
        plan = Hinted(written({"y": " ".join([name, "x", *operands])}, "y", **operands), target).after
        assert not checked(hinted.executor, plan).failure


def test_a_node_may_have_a_type_of_its_own():
    config = written({"a": "softmax x", "b": "add a x"}, "b") | {"dtype": "bf16"}
    config["nodes"]["a"]["dtype"] = "f32"
    Hinted(config).check()


def test_a_zeroed_workspace_is_cleared_before_each_launch_that_counts_in_it():
    split = Settings({"decisions.enable_split_k.k_slices": 2, "schedule.fuse_reduction": True})
    config = written({"a": "matmul x w", "b": "matmul a w"}, "b", rows=12, cols=256, w=(256, 256))
    hinted = Hinted(config | {"dtype": "f16"}, DEVICES["rtx4090"], kernel=kernel_named("mma"), settings=split)
    assert [isinstance(each, Clear) for each in hinted.after.schedule.commands] == [True, False] * 2
    hinted.check(tolerance=0.002)


def test_launches_stay_dependent():
    hinted = Hinted(preset("mlp", weights="q8_0"), settings=Settings({"schedule.dependent_launch": True}))
    assert hinted.waves[0] == ["gate+act+up+gated"] and all(each.dependent for each in hinted.after.launches)
    hinted.check(tolerance=0.03)


def test_no_hint_overlaps_attention_with_what_it_needs():
    for forbid in (None, "FuseNodes"):
        hinted = Hinted(BLOCK, forbid=forbid)
        wave = {node: place for place, x in enumerate(hinted.waves) for node in "+".join(x).split("+")}
        assert max(wave["q"], wave["k"], wave["v"]) < wave["o"]


def test_parallelize_puts_independent_launches_in_one_wave():
    hinted = Hinted(BLOCK, forbid=only("Parallelize"))
    assert ["gate", "up"] in hinted.waves and "{Parallelize:[gate,up]}" in hinted.named
    before, after = hinted.change("peak_bytes")
    assert after <= before and set(verdicts(hinted)) == {"untested"}
    hinted.check()


def test_cache_tensor_marks_a_tensor_that_traffic_would_evict():
    assert Hinted(BLOCK, forbid=only("CacheTensor")).named == []
    hinted = Hinted(BLOCK, SMALL_L2, forbid=only("CacheTensor"))
    assert hinted.named == ["{CacheTensor:x}", "{CacheTensor:h}"]
    assert hinted.after.schedule.persisting == ("x", "h")
    assert "prefetch.global.L2::evict_last" in ptx_of(hinted, "ffn_norm")
    assert hinted.change("launches") == (13, 13) and set(verdicts(hinted)) == {"untested"}
    hinted.check()


@pytest.mark.parametrize("target", [H100, CPU], ids=lambda target: target.name)
def test_in_place_op_reuses_a_dead_input(target):
    hinted = Hinted(NORMS, target, forbid=only("InPlaceOp"))
    assert hinted.named == ["{InPlaceOp:b}", "{InPlaceOp:c}"]
    assert {hinted.after.slots[node.output].buffer.name for node in hinted.graph.nodes[:3]} == {"a"}
    before, after = hinted.change("peak_bytes")
    assert before - after == 2 * 64 * 4 and verdicts(hinted) == ["confirmed"] * 2
    hinted.check()


def test_prefetch_rides_in_the_launch_before():
    hinted = Hinted(BLOCK, forbid=only("Prefetch"))
    assert hinted.named == ["{Prefetch:w_q}", "{Prefetch:w_gate}", "{Prefetch:w_down}"]
    assert "prefetch.global.L2 " in ptx_of(hinted, "attn_norm") and "prefetch" not in ptx_of(hinted, "act")
    carrier, matmul = list(hinted.after.tasks)[:2]
    assert carrier.commands[0].buffers[-1] == matmul.members[0].names["b"]
    assert set(verdicts(hinted)) == {"untested"}
    hinted.check()


def test_a_forced_prefetch_behind_a_matmul_gets_a_branch_of_its_own():
    hinted = Hinted(BLOCK, force={"Prefetch": "w_up"}, forbid="all")
    assert ["gate", "L2 requests at step 7"] in hinted.waves and hinted.change("launches") == (13, 14)
    hinted.check()


def test_tile_operation_gives_an_idle_gpu_more_blocks():
    config = written({"a": "matmul x w"}, "a", rows=64, cols=256, w=(256, 256)) | {"weights": "q4_0"}
    hinted = Hinted(config | {"dtype": "f16"}, DEVICES["rtx3060"])
    (hint,) = hinted.derivation.hints
    old, new = (next(each.tasks).members[0].plan for each in (hinted.before, hinted.after))
    assert new.tile.n == hint.tile_size < old.tile.n and new.main_launch.blocks > old.main_launch.blocks
    hinted.check(tolerance=0.002)


def test_a_forced_tile_operation_acts_on_the_host():
    config = written({"a": "matmul x w"}, "a", rows=40, w=(300, 64))
    hinted = Hinted(config, CPU, force={"TileOperation": {"node": "a", "tile_size": 128}})
    assert next(hinted.after.tasks).members[0].plan.tile.n == 128
    hinted.check()


@pytest.mark.parametrize("target", [H100, CPU], ids=lambda target: target.name)
def test_reorder_ops_finishes_one_branch_first(target):
    hinted = Hinted(WIDE, target)
    assert "{ReorderOps:[c,b]}" in hinted.named and hinted.waves == [["a"], ["c"], ["b"], ["d"]]
    before, after = hinted.change("peak_bytes")
    assert before - after == 2 * 256 * 4 and verdicts(hinted)[0] == "confirmed"
    hinted.check()


def test_pre_allocate_lets_tensors_share_one_arena():
    hinted = Hinted(BLOCK, forbid=only("PreAllocate"))
    assert len(hinted.named) == 9 and hinted.change("allocations") == (5, 1)
    homes = [spec.home for spec in hinted.after.buffers if spec.home and spec.home.allocation == "<arena>"]
    assert len(set(homes)) < len(homes) == 9 and verdicts(hinted) == ["confirmed"]
    hinted.check()


REFUSALS = [
    (BLOCK, H100, "FuseNodes: [o, h, out]", "h is also read by ffn_norm"),
    (BLOCK, H100, "FuseNodes: [attn_norm, q]", "rmsnorm runs by itself"),
    (BLOCK, H100, "FuseNodes: [q, o]", "neither one chain nor matmuls of one input"),
    (BLOCK, H100, "FuseNodes: [gated, down]", "needs all of gated first"),
    (BLOCK, H100, "FuseNodes: [q]", "at least 2 nodes"),
    (BLOCK, H100, "FuseNodes: [1, 99]", "there is no node 99"),
    (BLOCK | {"tokens": 256, "dtype": "bf16"}, H100, "FuseNodes: [gate, up, act, gated]", "one product only"),
    (DETOUR, H100, "FuseNodes: [a, b, d]", "c would have to run in the middle of them"),
    (WIDE, H100, "FuseNodes: [a, b]", "c needs its input in a buffer of its own"),
    (BLOCK, H100, "Parallelize: [gate, down]", "there is a path between them"),
    (BLOCK, H100, "Parallelize: [k, o]", "there is a path between them"),
    (BLOCK, H100, "ReorderOps: [o, v]", "o would run before v"),
    (BLOCK, H100, "Prefetch: attention", "no launch runs between"),
    (ROUND_TRIP, H100, "FuseNodes: [a, b, c]", "the caller needs a in the middle"),
    (BLOCK, CPU, "Parallelize: [gate, up]", "the host has no streams"),
    (BLOCK, H100, "CacheTensor: gated", "is not reused"),
    (BLOCK, replace(H100, l2_bytes=256), "CacheTensor: h", "256 bytes, and 128 of the L2 budget"),
    (BLOCK, DEVICES["t4"], "CacheTensor: h", "need sm_80"),
    (BLOCK, H100, "InPlaceOp: gate", "not element-wise"),
    (BLOCK, H100, "InPlaceOp: out", "goes to the caller's buffer"),
    (written({"a": "relu x", "b": "gelu a"}, "b"), H100, "InPlaceOp: a", "x is the caller's"),
    (written({"a": "relu x", "b": "gelu a", "c": "add a b"}, "c"), H100, "InPlaceOp: b", "a is still needed"),
    (BLOCK, H100, "Prefetch: gated", "no launch runs between"),
    (BLOCK, replace(H100, l2_bytes=4096), "Prefetch: w_gate", "24576 bytes, and 2048 of the L2 budget"),
    (BLOCK, H100, "TileOperation: {node: act, tile_size: 64}", "is not a matmul"),
    (BLOCK, H100, "TileOperation: {node: gate, tile_size: 100000}", "takes no tile"),
    (BLOCK, H100, "ReorderOps: [act, gate]", "act would run before gate"),
    (BLOCK, H100, "PreAllocate: {tensor: gate, size: 8}", "needs 384 bytes"),
    (BLOCK, H100, "PreAllocate: {tensor: x, size: 4096}", "is the caller's"),
    (BLOCK, H100, f"PreAllocate: {{tensor: gate, size: {10**30}}}", "at most"),
]


@pytest.mark.parametrize(("config", "target", "hint", "reason"), REFUSALS, ids=[each[2] for each in REFUSALS])
def test_an_illegal_hint_is_refused_and_changes_nothing(config, target, hint, reason):
    graph = parse_graph(config, DType.F32)
    arrangement = Arrangement(Planner(graph, target))

    def state():
        parts = ("units", "slots", "rank", "carried", "beside", "arena")
        return repr([arrangement.waves, *(getattr(arrangement, part) for part in parts)])

    before = state()
    with pytest.raises(Rejected, match=reason):
        arrangement.apply(HintOverrides.parse(graph, yaml.safe_load(hint)).forced[0])
    assert state() == before


def test_a_forced_hint_wins_over_derived_ones_and_a_forbidden_one_makes_way():
    force = [{"Parallelize": ["k", "q"]}, {"InPlaceOp": "act"}]
    hinted = Hinted(BLOCK, force=force, forbid=[{"FuseNodes": ["out", "down"]}, "prefetch"])
    assert {"{Parallelize:[q,k]}", "{InPlaceOp:act}", "{FuseNodes:[o,h]}"} <= set(hinted.named)
    assert not [name for name in hinted.named if name.startswith(("{Prefetch", "{FuseNodes:[down"))]
    hinted.check()


def test_leaving_a_fusion_out_adds_no_launch_for_a_request():
    hinted = Hinted(BLOCK, force={"FuseNodes": ["gate", "act"]}, forbid={"FuseNodes": ["q", "k", "v"]})
    tried = ablations(hinted.planner, hinted.derivation.hints)
    assert max(each.without.figures()["launches"] for each in tried) == hinted.change("launches")[1] + 1


def test_derived_hints_are_given_up_if_they_stand_in_the_way():
    # Stacked with q, the weights of k would be read by the very next launch, and asked for twice.
    hinted = Hinted(BLOCK, force=[{"Prefetch": "w_q"}, {"Prefetch": "w_k"}], forbid="PreAllocate")
    assert {"{Prefetch:w_q}", "{Prefetch:w_k}"} <= set(hinted.named) and "q+k+v" not in str(hinted.waves)


@pytest.mark.parametrize(
    ("target", "seed"),
    [
        (CPU, 0),
        (SMALL_L2, 1),
        *(pytest.param(CPU, seed, marks=pytest.mark.slow) for seed in range(2, 6)),
        *(pytest.param(SMALL_L2, seed, marks=pytest.mark.slow) for seed in range(6, 10)),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_a_random_graph_keeps_its_results_under_all_derived_hints(target, seed):
    hinted = Hinted(random_graph(seed, 18), target)
    assert len({type(hint) for hint in hinted.derivation.hints}) >= 2
    hinted.check(tolerance=1e-4)
