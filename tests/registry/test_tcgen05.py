"""The tcgen05 kernel's plans, results and machine code. What it shares with wgmma is tested there."""

import contextlib
import itertools
import re
from dataclasses import replace

import pytest

from support.kernels import validated
from support.oracles.catalogue import all_cases
from support.wgmma import label, tcgen05_plan
from tilesweep.compiler import sass
from tilesweep.errors import Rejected
from tilesweep.ops.matmul import Problem
from tilesweep.registry.catalog import kernel_named
from tilesweep.registry.selection import select
from tilesweep.spec.case import Case, Fill
from tilesweep.spec.settings import Settings
from tilesweep.spec.target import DEVICES
from tilesweep.stages.build import build, build_cuda
from tilesweep.validation.run import check_cases

LARGE = (4096, 4096, 4096)
GATED = {"dtype": "bf16", "epilogue": ["bias", "silu", "mul_unicast"]}
SMALL = {"tile_n": 32, "prefetch": 2, "persistent": True}
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("target", "k", "kernel"), [("b200", 4096, "tcgen05"), ("b200", 4097, "mma"), ("rtx5090", 4096, "mma")]
)
def test_auto_takes_it_where_it_runs(target, k, kernel):
    assert select(Problem.of(4096, 4096, k), DEVICES[target], Settings())[0].name == kernel


def test_a_large_problem_gets_overlapped_pairs_and_a_short_one_no_pairs():
    large, short = tcgen05_plan(*LARGE), tcgen05_plan(128, 4096, 4096)
    assert (large.tile.m, large.tile.n, large.choices.cluster_m, large.program.arch) == (
        128,
        256,
        2,
        "sm_100a",
    )
    assert large.choices.two_sm and large.choices.overlap_epilogue
    assert not short.choices.two_sm


@pytest.mark.parametrize(
    ("values", "text"),
    [
        ({"tile_m": 64}, "the nearest is 128x"),
        ({"tile_n": 24}, "the nearest is 128x32x16"),
        ({"two_sm": True, "cluster_m": 1}, "cluster_m=1 must be even"),
        ({"two_sm": True, "tile_n": 64, "tiles_n": 2}, "a stage is 2 tiles wide"),
        ({"two_sm": True, "tile_n": 48, "b_layout": "kn"}, "the next is 64"),
        ({"tile_n": 16, "cluster_m": 4}, "cluster_m=4 cannot share out a stage's 8 rows of b .* most is 2"),
        ({"dtype": "e4m3", "tile_n": 48, "b_layout": "kn"}, "the nearest is 128x64x32"),
        ({"overlap_epilogue": True, "persistent": False}, "needs schedule.persistent=true"),
        ({"overlap_epilogue": True, "warp_specialized": False}, "warp_specialized=true"),
        ({"tile_n": 256, "tiles_m": 2}, "keeps 256 accumulators"),
        ({"pingpong": True}, "no such setting"),
    ],
    ids=lambda value: label(value) if isinstance(value, dict) else "",
)
def test_a_refusal_gives_the_way_out(values, text):
    with pytest.raises(Rejected, match=text):
        tcgen05_plan(*LARGE, **values)


def test_the_blocks_of_an_sm_never_ask_for_more_tensor_memory_than_it_has():
    """The emulator gives each block its own, so it would not see them wait for each other."""
    sets = set()
    for n, down, blocks, producer in itertools.product(
        range(16, 257, 16), (1, 2, 3), (1, 2, 3), (False, True)
    ):
        with contextlib.suppress(Rejected):
            plan = tcgen05_plan(
                *LARGE, tile_n=n, tiles_m=down, target_blocks=blocks, warp_specialized=producer
            )
            count, columns = map(
                int, re.findall(r"k(?:AccumulatorSets|TensorColumns) = (\d+)", plan.program.source)
            )
            assert count * n * down <= columns <= 512 // blocks and columns.bit_count() == 1
            sets.add((plan.choices.overlap_epilogue, count))
    assert sets == {(False, 1), (True, 1), (True, 2)}


@pytest.mark.parametrize(
    "values",
    [
        pytest.param(
            {"tile_n": 256, "two_sm": True, **GATED, "epilogue": ["bias", "mul_unicast"]}, marks=slow
        ),
        # Pairs that share by multicast, in each direction.
        {"two_sm": True, "cluster_m": 4, "cluster_n": 2, "b_layout": "kn", "tile_n": 64, "blocks": 8},
        {"two_sm": True, "warp_specialized": False, "prefetch": 0, "tile_n": 48},
        pytest.param(
            {"two_sm": True, "tiles_m": 2, "overlap_epilogue": False, "tma_store": False}, marks=slow
        ),
        pytest.param({"two_sm": True, "stream_k": True, "blocks": 10, "epilogue": ["residual"]}, marks=slow),
        pytest.param({"two_sm": False, "cluster_m": 2, "warp_specialized": False}, marks=slow),
        # Several partitions and tiles, with each swizzle.
        {"workers_n": 2, "tiles_m": 2, "tiles_k": 2, "tile_n": 16, "b_layout": "kn", "out_dtype": "f32"},
        pytest.param({"workers_m": 2, "tiles_n": 2, "tiles_k": 1, "k_slices": 3}, marks=slow),
        pytest.param({"dtype": "e4m3", "two_sm": True, "cluster_n": 2, "tiles_k": 2}, marks=slow),
        pytest.param({"dtype": "e4m3", "two_sm": True, "b_layout": "kn", "tile_n": 192}, marks=slow),
        # Too large for a second set of accumulators.
        pytest.param({"tile_n": 144, "tiles_m": 2, "epilogue": ["add_row_col_products"]}, marks=slow),
    ],
    ids=label,
)
def test_ragged_batches_are_exact_and_free_of_races_and_bank_conflicts(values):
    columns = 2 * tcgen05_plan(256, 64, 256, **SMALL | values).tile.n + 16
    plan = tcgen05_plan(261, columns, 272, 2, **SMALL | values)
    # On few SMs a block takes several tiles. The second shape has one K iteration.
    target = replace(plan.target, sms=plan.choices.blocks or 2)
    shapes = (plan.problem.shape, plan.problem.shape._replace(m=520, n=16, k=16, batch=1))
    cases = [Case(kernel_named("tcgen05").reshape(plan, shape, target), Fill.INTEGERS) for shape in shapes]
    findings = check_cases("emulator", cases, build(plan))
    assert not findings.failure
    counters = findings.counters[0][plan.main]
    assert not counters.findings
    assert counters.shared_wavefronts <= 1.05 * counters.shared_wavefronts_ideal


@slow
def test_the_default_passes_the_whole_pipeline():
    result = validated("tcgen05", Problem.of(4096, 4096, 1024, **GATED), target="b200")
    assert not result.warnings


@pytest.mark.parametrize(
    ("shape", "values"),
    [
        (LARGE, {"dtype": "bf16"}),
        pytest.param((4096, 4096, 1024), GATED, marks=slow),
        pytest.param(LARGE, {"b_layout": "kn", "out_dtype": "f32"}, marks=slow),
        pytest.param(LARGE, {"warp_specialized": False}, marks=slow),
        pytest.param(LARGE, {"dtype": "e4m3"}, marks=slow),
        pytest.param(LARGE, {"stream_k": True}, marks=slow),
        pytest.param((64, 4096, 4096), {}, marks=slow),
    ],
    ids=lambda value: label(value) if isinstance(value, dict) else "x".join(map(str, value)),
)
def test_the_fast_path(shape, values):
    plan = tcgen05_plan(*shape, **values)
    binary, entry = build_cuda(plan), plan.main_launch.entry
    resources, opcodes = binary.resources(entry), sass.opcodes(binary.cubin, entry)

    def count(pattern):
        return sum(times for opcode, times in opcodes.items() if re.match(pattern, opcode))

    assert (resources.spill_bytes, resources.local_bytes) == (0, 0)
    assert not re.search(r"C75\d\d|warning|Performance Loss", binary.log)
    pair = r"\.2CTA" if plan.choices.two_sm else "$"
    product = "UTCQMMA" if plan.problem.dtype == "e4m3" else "UTCHMMA"
    assert count(product + pair) == count("UTC.MMA") == plan.choices.scheme.partition_size.k
    assert count("UTCBAR") == 2  # for a stage, and for a tile
    assert 8 * count(r"LDTM\.16dp256bit\.x8") + 2 * count(r"LDTM\.16dp256bit\.x2") == plan.tile.n // 8
    assert count(rf"UTMALDG\.3D{pair}") > 0 and count("UTMASTG") > 0
    assert count("USETMAXREG") == 2 * plan.choices.warp_specialized
    assert count("HMMA|I2F") == 0
    assert count("STG") == 0 or plan.choices.stream_k


@pytest.mark.oracle
def test_it_uses_only_forms_that_an_oracle_has():
    def forms(ptx):
        """Whatever their counts of repeats, and their ranks. No oracle has a fence, which moves no data."""
        opcodes = re.findall(r"\btcgen05\.(?!fence)[\w.:]+|\bcp\.async\.bulk\.tensor\S*cta_group\S*", ptx)
        return {frozenset(re.sub(r"\.(x\d+|\dd|L2::cache_hint)\b", "", each).split(".")) for each in opcodes}

    pinned = set().union(*(forms(make().ptx) for name, make in all_cases().items() if "_sm100_" in name))
    for two_sm, across, dtype in itertools.product((False, True), (1, 2), ("f16", "e4m3")):
        ours = forms(
            build_cuda(tcgen05_plan(*LARGE, **SMALL, two_sm=two_sm, cluster_n=across, dtype=dtype)).ptx
        )
        assert len(ours) >= 7 and not ours - pinned
