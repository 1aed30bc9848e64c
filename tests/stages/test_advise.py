"""Each decision is derived from a real build and real counters, applied, and built and counted again."""

import json
import re
from dataclasses import replace

import pytest

from support.fake_gpu.plug import fake_gpu
from support.profiles import applied, profile_of, uncounted
from tilesweep.analysis.matmul.advice import advise_gpu
from tilesweep.analysis.metrics import profile_metrics
from tilesweep.analysis.model import predict
from tilesweep.executors.base import TimingOptions
from tilesweep.ops.matmul import Problem
from tilesweep.registry.catalog import kernel_named
from tilesweep.registry.custom.code import custom_kernel
from tilesweep.registry.selection import select
from tilesweep.report.terminal import Terminal
from tilesweep.spec.advice import Advice
from tilesweep.spec.decisions import CodeGenDecision
from tilesweep.spec.hints import OptimizationHint
from tilesweep.spec.settings import Settings
from tilesweep.spec.target import device
from tilesweep.stages.pipeline import evaluate, prepare
from tilesweep.stages.request import Request
from tilesweep.tracking.result import Status

H100 = device("h100")
SHARED = "decisions.switch_to_shared_memory"
PREFETCH = "decisions.prefetch_memory.distance"
PREDICATE = "decisions.predicate_branch"
SLICES = "decisions.enable_split_k.k_slices"
SQUARE = Problem.of(4096, 4096, 4096)
SQUARE_F32 = Problem.of(4096, 4096, 4096, dtype="f32")
LONG_K = Problem.of(16, 512, 16384)


def advise(*arguments, **options):
    """Decisions and hints, as a result stores them."""
    advice = advise_gpu(*arguments, **options)
    return [[each.to_json() for each in advice if each.kind == kind] for kind in ("decision", "hint")]


def sizes(level, *values):
    return {f"tiling.{level}_size.{dimension}": size for dimension, size in zip("mnk", values, strict=False)}


def config(kernel, problem, settings=None):
    return kernel_named(kernel), problem, Settings(settings)


def advice_for(kernel, problem, settings, profile=None):
    """Decisions by name."""
    decisions, _ = advise(kernel, settings, profile or profile_of(kernel, problem, settings), None)
    return {CodeGenDecision.from_json(each["decision"]).name: each for each in decisions}


def hints_for(kernel, problem, settings=None):
    plan = kernel.plan(problem, H100, Settings(settings))
    _, hints = advise(kernel, Settings(settings), uncounted(plan), None)
    assert all(each["evidence"] and each["verdict"] == "untested" for each in hints)
    return plan, [OptimizationHint.from_json(each["hint"]) for each in hints]


def branches(profile, backward):
    sites = profile.main.counters.branches
    return sum(site.executions for site in sites if site.backward == backward) * profile.main.scale


def metric(key):
    return lambda profile: profile_metrics(profile)[key]


ONE_LOAD_A_STEP = config(
    "gemv", Problem.of(1, 1024, 16384), sizes("partition", 1, 1, 1) | {"tiling.tile_size.k": 256}
)
STREAMING = config("gemv", Problem.of(1, 65536, 4096))
SMALL_GUARDED = config(
    "mma", SQUARE, sizes("partition", 1, 2, 2) | {PREDICATE: False, PREFETCH: 1, "load_width": "char4"}
)
UNSTAGED = config("simt", SQUARE_F32, sizes("tile", 2, 2, 4) | sizes("partition", 1, 1, 1) | {SHARED: False})
FEW_BLOCKS = config("mma", LONG_K)
ONE_BLOCK_AN_SM = config(
    "simt",
    SQUARE_F32,
    sizes("partition", 2, 2, 2) | {PREFETCH: 2, "decisions.increase_occupancy.target_blocks": 1},
)
FEW_LARGE_TILES = config("mma", Problem.of(512, 512, 128), sizes("partition", 4, 8, 2))
DEEP_RING = config("mma", Problem.of(4096, 4096, 512), sizes("partition", 2, 4, 4) | {PREFETCH: 7})
MANY_SLICES = config("mma", Problem.of(2048, 2048, 512), {SLICES: 4, "schedule.fuse_reduction": False})
ON_THE_HOST = {"ResizeRegisterTile", "ResizeCacheBlock", "UseThreads"}

# For each decision: where it is derived, and the evidence, which must fall once it is applied.
DERIVED = {
    "UnrollLoop": (ONE_LOAD_A_STEP, lambda profile: branches(profile, backward=True)),
    "PredicateBranch": (SMALL_GUARDED, lambda profile: branches(profile, backward=False)),
    "PrefetchMemory": (ONE_LOAD_A_STEP, lambda profile: predict(profile).main.waiting_us),
    "IncreaseOccupancy": (ONE_BLOCK_AN_SM, lambda profile: 1 / metric("build.occupancy")(profile)),
    "UseLargerTiles": (SMALL_GUARDED, metric("counters.global_load_sectors")),
    "SwitchToSharedMemory": (UNSTAGED, metric("counters.global_load_sectors")),
    "EnableSplitK": (FEW_BLOCKS, metric("plan.tail_waste")),
    "UseSmallerTiles": (FEW_LARGE_TILES, metric("plan.tail_waste")),
    "ShortenPipeline": (DEEP_RING, lambda profile: 1 / metric("build.occupancy")(profile)),
    "ReduceSplitK": (MANY_SLICES, metric("counters.global_store_bytes")),
}
WITHHELD = {
    "UnrollLoop": STREAMING,  # DRAM is already saturated
    "PredicateBranch": (*STREAMING[:2], Settings({PREDICATE: False})),  # no guard in the hot loop
    "PrefetchMemory": STREAMING,
    "IncreaseOccupancy": FEW_BLOCKS,  # no second block to let in
    "UseLargerTiles": FEW_BLOCKS,  # SMs are idle already
    "SwitchToSharedMemory": STREAMING,  # weights are read once, coalesced
    "EnableSplitK": SMALL_GUARDED,  # many waves of blocks
    "UseSmallerTiles": SMALL_GUARDED,
    "ShortenPipeline": FEW_BLOCKS,  # no block waits for its shared memory
    "ReduceSplitK": (*FEW_BLOCKS[:2], Settings({SLICES: 8})),  # SMs are idle even so
}


def test_every_decision_has_both_cases():
    assert set(DERIVED) == set(WITHHELD) == set(CodeGenDecision.variants()) - ON_THE_HOST


@pytest.mark.parametrize("name", DERIVED)
def test_a_decision_is_derived_and_its_evidence_improves(name):
    (kernel, problem, settings), evidence = DERIVED[name]
    decision = advice_for(kernel, problem, settings)[name]
    before, after = (profile_of(kernel, problem, each) for each in (settings, applied(settings, decision)))
    assert evidence(after) < 0.7 * evidence(before)
    assert predict(after).time_us < predict(before).time_us
    assert any(character.isdigit() for character in decision["evidence"])
    assert (decision["verdict"], decision["basis"]) == ("untested", "predicted")


@pytest.mark.parametrize("name", WITHHELD)
def test_a_decision_is_withheld(name):
    assert name not in advice_for(*WITHHELD[name])


def test_evidence_cites_the_source_line():
    evidence = advice_for(*ONE_LOAD_A_STEP)["UnrollLoop"]["evidence"]
    line = int(evidence.split("kernel.cu:")[1].split()[0])
    assert "for (" in profile_of(*ONE_LOAD_A_STEP).plan.program.source.split("\n")[line - 1]


def test_staging_is_withheld_where_measurements_refute_it():
    kernel, _, settings = UNSTAGED
    problem, settings = (
        Problem.of(4096, 4096, 4096, dtype="f32", b_layout="kn"),
        settings | sizes("tile", 8, 2, 4) | {"load_width": "char4"},
    )
    profile = profile_of(kernel, problem, settings)
    for withhold in (True, False):
        decisions, _ = advise(kernel, settings, profile, None, withhold)
        assert any(Advice.from_json(x).name == "SwitchToSharedMemory" for x in decisions) != withhold


def test_a_default_that_would_move_is_pinned():
    assert advice_for(*UNSTAGED)["SwitchToSharedMemory"]["overrides"] == [f"{SHARED}=true", f"{PREFETCH}=0"]


def test_smaller_tiles_undo_larger_ones():
    larger = {f"decisions.use_larger_tiles.tile_{d}": size for d, size in zip("mn", (128, 256), strict=True)}
    kernel, problem, settings = config("mma", Problem.of(512, 512, 128), larger)
    profile = uncounted(kernel.plan(problem, H100, settings), registers=200)
    advice = advice_for(kernel, problem, settings, profile)["UseSmallerTiles"]
    tile = kernel.plan(problem, H100, applied(settings, advice)).tile
    assert CodeGenDecision.from_json(advice["decision"]) == CodeGenDecision.UseSmallerTiles(tile.m, tile.n)


def test_a_gain_within_the_models_error_says_so():
    small, large = (Advice("decision", "X", expected_gain=gain, expected_error=0.2) for gain in (0.1, 0.3))
    assert "within the model's error of ±20%" in small.standing
    assert "within" not in large.standing and "±20%" in large.standing


def test_advice_with_nothing_to_act_on_stays_off_the_terminal(capsys):
    result = prepare(
        Request(Problem.of(1, 64, 64, weights="q8_0"), target="h100", executor="emulator")
    ).result
    result.status, result.metrics = Status.OK, {"predicted.time_us": 1.0}
    hints = (("PreAllocate", 2, 72), ("TileOperation", 0, 128), ("PreAllocate", 3, 2**21))
    result.hints = [{"hint": getattr(OptimizationHint, name)(*values).to_json()} for name, *values in hints]
    Terminal().summary([result])
    assert re.findall(r"(?:PreAllocate|TileOperation)\(.*\)", capsys.readouterr().out) == [
        "PreAllocate(tensor=3, size=2097152)"
    ]


@pytest.mark.parametrize("target", ["t4", "a100", "h100"])
@pytest.mark.parametrize(
    "problem",
    [
        *(SQUARE, SQUARE_F32, LONG_K, Problem.of(1, 1, 1), Problem.of(200, 136, 8200, 3, b_layout="kn")),
        *(Problem.of(2, 576, 1536, weights="q8_0"), Problem.of(256, 256, 4096, dtype="i8")),
    ],
    ids=str,
)
def test_advice_is_legal_ranked_consistent_and_moves_nothing_else(problem, target):
    for settings in (Settings(), Settings({SLICES: 1})):
        kernel, plan = select(problem, device(target), settings)
        decisions, hints = advise(kernel, settings, uncounted(plan, registers=128), None)
        json.dumps([decisions, hints], allow_nan=False)
        gains = [each["expected_gain"] for each in decisions]
        assert gains == sorted(gains, reverse=True) and all(0 < gain < 1 for gain in gains)
        for some in [*([each] for each in decisions), decisions]:
            chosen = kernel.plan(problem, plan.target, applied(settings, *some)).choices.flat()
            meant = {}
            for each in some:
                meant |= CodeGenDecision.from_json(each["decision"]).settings(plan.choices.tiling)
            moved = {key for key, was in plan.choices.flat().items() if was not in (None, chosen[key])}
            if "decisions.use_larger_tiles.tile_m" in meant:
                moved -= {*sizes("partition", 1, 1), *sizes("stage", 1, 1)}
            assert meant.items() <= chosen.items() and moved <= meant.keys()


def test_a_measurement_decides_the_bottleneck():
    kernel, _, settings = UNSTAGED
    profile = profile_of(*UNSTAGED)
    named = [advise(kernel, settings, profile, time_us)[0][0]["bottleneck"] for time_us in (None, 1e6)]
    assert named == ["memory-bound", "latency-bound"]


def test_no_advice_leads_to_a_spill():
    kernel, problem, settings = config("simt", SQUARE_F32, sizes("partition", 2, 4, 2) | {PREFETCH: 0})
    profile = uncounted(kernel.plan(problem, H100, settings), registers=200)  # 128 are accumulators
    assert "IncreaseOccupancy" not in advice_for(kernel, problem, settings, profile)


NAIVE = """\
extern "C" __global__ void sgemm(const float* a, const float* b, float* out, int m, int n, int k) {
  const int row = blockIdx.y * 16 + threadIdx.y, col = blockIdx.x * 16 + threadIdx.x;
  float sum = 0;
  for (int i = 0; i < k; ++i) sum += a[row * k + i] * b[col * k + i];
  out[row * n + col] = sum;
}
"""


@pytest.mark.parametrize("reads_macro", [False, True])
def test_a_users_kernel_gets_only_the_decisions_that_it_reads(tmp_path, reads_macro):
    (tmp_path / "mine.cu").write_text(NAIVE + "#ifdef TS_SWITCH_TO_SHARED_MEMORY\n#endif\n" * reads_macro)
    declared = {"source": "mine.cu", "entry": "sgemm", "args": ["a", "b", "out", "m", "n", "k"]}
    declared |= {"grid": ["ceil_div(n, 16)", "ceil_div(m, 16)"], "block": [16, 16]}
    kernel = custom_kernel(declared, lambda key: tmp_path)
    profile = profile_of.__wrapped__(kernel, SQUARE_F32, Settings())  # all users' kernels have one name
    advice = advice_for(kernel, SQUARE_F32, Settings(), profile)
    assert list(advice) == ["SwitchToSharedMemory"] * reads_macro
    assert all("mine.cu:4 `for (int i" in each["evidence"] for each in advice.values())


def test_a_step_in_a_separate_launch_is_to_be_fused():
    problem, kernel = Problem.of(512, 512, 512, epilogue=["bias", "gelu"]), kernel_named("mma")
    fuse = OptimizationHint.FuseNodes((0, 1, 2))
    assert fuse in hints_for(kernel.with_can_fuse(lambda step: step.operation != "gelu"), problem)[1]
    assert fuse not in hints_for(kernel, problem)[1]
    assert fuse not in hints_for(kernel, problem, {SLICES: 2})[1]


def test_a_workspace_is_to_be_preallocated():
    plan, hints = hints_for(kernel_named("mma"), LONG_K, {SLICES: 4, "schedule.fuse_reduction": False})
    assert (
        OptimizationHint.PreAllocate(plan.buffers.index(plan.buffer("partials")), 4 * 16 * 512 * 4) in hints
    )


def test_weights_are_to_be_prefetched_only_if_they_fit_in_l2():
    for n, fits in ((2048, True), (65536, False)):
        _, hints = hints_for(kernel_named("gemv"), Problem.of(1, n, 4096))
        assert (OptimizationHint.Prefetch(1) in hints) == fits


def test_an_operand_that_is_evicted_between_uses_is_to_be_cached():
    problem = Problem.of(3072, 32768, 4096)
    assert OptimizationHint.CacheTensor(0) in hints_for(kernel_named("mma"), problem)[1]
    assert OptimizationHint.CacheTensor(0) not in hints_for(kernel_named("mma"), replace(problem, m=128))[1]


def test_a_square_larger_tile_is_also_a_hint():
    kernel, problem, settings = config("mma", Problem.of(2048, 2048, 2048), sizes("partition", 1, 2, 2))
    plan, hints = hints_for(kernel, problem, settings)
    advice = advice_for(kernel, problem, settings, uncounted(plan))
    larger = CodeGenDecision.from_json(advice["UseLargerTiles"]["decision"])
    assert larger.tile_m == larger.tile_n > plan.tile.m
    assert OptimizationHint.TileOperation(0, larger.tile_m) in hints


@pytest.mark.slow
def test_a_gpu_that_denies_its_counters_still_gets_advice():
    """The pretend GPU has no profiling interface at all, so asking it for a counter would fail the run."""
    problem = Problem.of(16, 64, 4096)
    with fake_gpu():
        result = evaluate(
            Request(problem, kernel_named("mma"), executor="gpu", timing=TimingOptions(seconds=0))
        )
    assert result.ok and result.basis == "measured", result.reason
    assert "SMs idle" in result.decisions[0]["evidence"]


def test_without_any_counters_advice_names_its_other_evidence():
    kernel, problem, settings = FEW_BLOCKS
    profile = uncounted(kernel.plan(problem, H100, settings))
    decisions, _ = advise(kernel, settings, profile, measured_time_us=60.0)
    assert "EnableSplitK" in decisions[0]["decision"]
    assert "8 blocks leaves 124 of 132 SMs idle" in decisions[0]["evidence"]
