"""The checks themselves: planted hazards and wrong launches are seen, and right schedules pass."""

import contextlib
from dataclasses import replace

import numpy as np
import pytest

from support.graphs import H100, Hinted, checked, in_numpy, preset, random_graph, written
from support.host import CPU
from tilesweep.errors import Rejected
from tilesweep.executors.base import ExecutionFault, TimingOptions
from tilesweep.graph.arrangement import PHASES, Arrangement
from tilesweep.graph.hazards import check_hazards
from tilesweep.graph.parse import parse_graph
from tilesweep.graph.plan import join
from tilesweep.graph.reference import evaluate
from tilesweep.graph.units import Planner
from tilesweep.ops import rows
from tilesweep.ops.matmul import cases
from tilesweep.spec import hints
from tilesweep.spec.case import Case
from tilesweep.spec.types import DType
from tilesweep.stages.build import build
from tilesweep.stages.failure import StageFailure
from tilesweep.validation.joined import measure_joined
from tilesweep.validation.run import make_inputs

MLP = preset("mlp")


def plain(config, target=H100, *applied):
    arrangement = Arrangement(Planner(parse_graph(config, DType.F32), target))
    for hint in applied:
        arrangement.apply(hint)
    return join(arrangement)


def test_the_reference_is_a_llama_block():
    plan = plain(preset("llama_block", tokens=3))
    given = make_inputs(Case(plan))
    v = {name: array.astype(np.float64) for name, array in given.items()}

    def norm(x, scale):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * scale

    h = v["x"] + v["attention"] @ v["w_o"].T
    gate, up = (norm(h, v["w_ffn_norm"]) @ v[name].T for name in ("w_gate", "w_up"))
    found = evaluate(plan, given)
    np.testing.assert_allclose(found["out"], h + (gate / (1 + np.exp(-gate)) * up) @ v["w_down"].T, atol=1e-9)
    np.testing.assert_allclose(found["k"], norm(v["x"], v["w_attn_norm"]) @ v["w_k"].T, atol=1e-9)


def test_before_any_hint_dead_buffers_are_already_freed():
    chain = written({f"n{i}": f"relu {f'n{i - 1}' if i else 'x'}" for i in range(20)}, "n19")
    figures = plain(chain).figures()
    assert figures["peak_bytes"] == 4 * 512 and figures["allocations"] == 2  # x, the output, and two alive
    assert figures["bytes_moved"] == 20 * 2 * 512


def test_a_branch_that_reads_another_is_a_hazard():
    plan = plain(MLP)
    (gate,), (up,), (act,), *rest = plan.waves
    with pytest.raises(StageFailure, match="act reads gate, which nothing before it has written"):
        check_hazards(replace(plan, waves=((up,), (gate, act), *rest)))


def test_an_input_that_comes_after_outputs_is_a_hazard_before_them():
    plan = plain(preset("llama_block"))
    norm, q, k, v, o, *rest = plan.waves
    with pytest.raises(StageFailure, match="o reads v, which nothing before it has written"):
        check_hazards(replace(plan, waves=(norm, q, k, v + o, *rest)))


def test_buffers_that_share_bytes_too_early_are_a_hazard():
    in_turn, side_by_side = plain(MLP), plain(MLP, H100, hints.Parallelize((0, 1)))
    for plan, message in ((in_turn, "after up has overwritten it"), (side_by_side, "parallel branch")):
        check_hazards(plan)
        shared = [replace(x, home=plan.buffer("gate").home) if x.name == "up" else x for x in plan.buffers]
        with pytest.raises(StageFailure, match=message):
            check_hazards(replace(plan, schedule=replace(plan.schedule, buffers=tuple(shared))))


def test_the_whole_schedule_must_give_what_its_tasks_gave():
    plan = plain(MLP, CPU)
    gate, up, act, *rest = plan.schedule.waves
    wrong = replace(plan, schedule=replace(plan.schedule, waves=(act, gate, up, *rest)))
    assert checked("host", wrong).failure.startswith("with the whole schedule run at once, down[0, ")
    timing = TimingOptions(cold=False, seconds=0, baseline=False)
    found = measure_joined("host", [Case(plan), Case(wrong)], build(plan), timing)
    assert found.failure.startswith("after repeated launches, down[0, ")


@pytest.mark.parametrize("seed", range(3))
def test_the_reference_agrees_with_numpy_on_any_graph(seed):
    plan = plain(random_graph(seed, 30))
    given = make_inputs(Case(plan))
    found, wanted = evaluate(plan, given), in_numpy(plan.op, given)
    for node in plan.op.nodes:
        np.testing.assert_allclose(found[node.name], wanted[node.name], rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("seed", range(40))
def test_whatever_hints_are_accepted_leave_no_hazard(seed):
    graph, rng = parse_graph(random_graph(seed, 14), DType.F32), np.random.default_rng(seed)
    arrangement, accepted = Arrangement(Planner(graph, H100)), set()
    for kind in (kind for kind in PHASES if kind is not hints.TileOperation):
        for _ in range(40):
            near = int(rng.integers(11))
            nodes = [graph.order[near + i] for i in rng.choice(4, rng.integers(2, 5), replace=False)]
            tensor = int(rng.integers(len(graph.tensors)))
            arguments = {hints.InPlaceOp: nodes[:1], hints.PreAllocate: [tensor, 2048]}
            arguments |= dict.fromkeys((hints.CacheTensor, hints.Prefetch), (tensor,))
            with contextlib.suppress(Rejected):
                arrangement.apply(kind(*arguments.get(kind, [nodes])))
                accepted.add(kind)
    plan = join(arrangement)
    check_hazards(plan)
    assert sorted(node for task in plan.tasks for node in task.nodes) == list(range(14))
    assert len(accepted) >= 3


def with_source(plan, old, new):
    def changed(launch):
        program = replace(launch.program, source=launch.program.source.replace(old, new))
        return replace(launch, program=program, parts=tuple(map(changed, launch.parts)))

    assert any(old in program.source for program in plan.schedule.programs)
    waves = [[replace(x, commands=tuple(map(changed, x.commands))) for x in wave] for wave in plan.waves]
    schedule = replace(plan.schedule, waves=[[task.commands for task in wave] for wave in waves])
    return replace(plan, waves=waves, schedule=schedule)


@pytest.mark.parametrize(
    ("old", "new", "where"),
    [
        ("c = silu_f32(c)", "c = gelu_f32(c)", "gate+act+up+gated"),
        ("c = mul_f32(", "c = add_f32(", "gate+act+up+gated"),
        ("#define EPSILON 1e-05f", "#define EPSILON 1e-02f", "attn_norm"),
    ],
)
def test_a_wrong_launch_is_seen_and_named(old, new, where):
    hinted = Hinted(preset("llama_block", weights="q8_0"), CPU)
    found = checked("host", with_source(hinted.after, old, new))
    assert found.failure.startswith(f"in the launch of {where}, ") and found.error_ratio > 1


def test_products_in_turn_race_without_their_barrier():
    config = written(
        {"a": "matmul x u", "b": "matmul x v", "c": "mul a b"}, "c", rows=40, u=(64, 64), v=(64, 64)
    )
    hinted = Hinted(config | {"dtype": "f16"}, replace(H100, capability=(8, 0)))
    assert hinted.waves == [["a+b+c"]]
    hinted.check(tolerance=0.002)
    with pytest.raises(ExecutionFault, match=r"race.*\(in a\+b\+c\)"):
        checked("emulator", with_source(hinted.after, "  __syncthreads();\n  part1", "  part1"))


def test_the_emulator_samples_a_graph_over_its_budget(monkeypatch):
    monkeypatch.setattr(cases, "_PRODUCTS", 2**14)
    monkeypatch.setattr(rows, "_EMULATED_ELEMENTS", 512)
    plan = plain(preset("mlp", tokens=7))
    found = checked("emulator", plan)
    assert "in full" not in found.coverage and not found.outputs and 0 < found.error_ratio <= 1
    assert checked("emulator", plan, full=True).coverage == "launches checked 5 in full"
    assert "in the launch of act" in checked("emulator", with_source(plan, "= silu_f32(c", "= (c")).failure


def test_a_graph_that_overflows_its_type_is_rejected_and_not_called_wrong():
    with pytest.raises(Rejected, match="a overflows f32"):
        checked("host", plain(written({"a": "mul x 3e38", "b": "sub a a"}, "b"), CPU))
