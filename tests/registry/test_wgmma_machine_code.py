"""What ptxas made of wgmma: the signs of its fast path, and hazards that no emulator of PTX can see."""

import re
from dataclasses import replace

import pytest

from support.wgmma import label, wgmma_plan
from tilesweep.compiler import sass
from tilesweep.errors import Rejected
from tilesweep.stages.build import build, build_cuda

LARGE = (4096, 4096, 4096)
GATED = {"dtype": "bf16", "epilogue": ["bias", "silu", "mul_unicast"]}
ENTRY = "tilesweep_wgmma"


def count(opcodes, prefix):
    return sum(times for opcode, times in opcodes.items() if opcode.startswith(prefix))


@pytest.mark.parametrize(
    ("shape", "values"),
    [
        (LARGE, {"dtype": "bf16"}),
        pytest.param(LARGE, {"b_layout": "kn", "out_dtype": "f32"}, marks=pytest.mark.slow),
        pytest.param(LARGE, {"warp_specialized": False}, marks=pytest.mark.slow),
        pytest.param(LARGE, {"unroll": 2}, marks=pytest.mark.slow),
        ((64, 4096, 4096), {"dtype": "bf16"}),
        pytest.param((128, 4096, 4096), {"k_slices": 4}, marks=pytest.mark.slow),
        ((4096, 4096, 1024), GATED),
        pytest.param((4096, 4096, 1024), GATED | {"pingpong": False}, marks=pytest.mark.slow),
        pytest.param(LARGE, GATED | {"pingpong": False}, marks=pytest.mark.slow),
        pytest.param(LARGE, GATED | {"stream_k": True}, marks=pytest.mark.slow),
        pytest.param(LARGE, {"stream_k": True}, marks=pytest.mark.slow),
        pytest.param((16, 1024, 4096), {}, marks=pytest.mark.slow),
    ],
    ids=lambda value: label(value) if isinstance(value, dict) else "x".join(map(str, value)),
)
def test_the_fast_path(shape, values):
    plan = wgmma_plan(*shape, **values)
    binary, tiling = build_cuda(plan), plan.choices.scheme
    resources, opcodes = binary.resources(ENTRY), sass.opcodes(binary.cubin, ENTRY)
    assert (resources.spill_bytes, resources.local_bytes) == (0, 0)
    # Serialised wgmma, an inserted wait and an ignored setmaxnreg are all messages C75xx.
    assert not re.search(r"C75\d\d|warning|Performance Loss", binary.log)
    # An unrolled loop has a copy of the iteration for its remainder.
    copies = 1 if plan.choices.unroll == 1 else plan.choices.unroll + 1
    instructions = tiling.partition_size.m * tiling.partition_size.k
    assert count(opcodes, f"HGMMA.64x{tiling.tile_size.n}x16") == instructions * copies
    # One wait a K iteration and one at the end, with none between the instructions.
    assert count(opcodes, "WARPGROUP.DEPBAR") == copies + 1
    assert count(opcodes, "UTMALDG.3D.MULTICAST") > 0
    assert count(opcodes, "UTMASTG") > 0
    assert count(opcodes, "HMMA") == 0
    assert count(opcodes, "STG") == 0 or plan.choices.stream_k
    assert count(opcodes, "CS2R") < 4  # which is how accumulators would be zeroed
    assert count(opcodes, "I2F") == 0  # which is how an integer division starts
    assert count(opcodes, "ACQBULK") == count(opcodes, "PREEXIT") == plan.main_launch.dependent


def test_the_gate_comes_by_tma_and_the_bias_in_whole_lines():
    opcodes = sass.opcodes(build_cuda(wgmma_plan(4096, 4096, 1024, **GATED)).cubin, ENTRY)
    assert count(opcodes, "LDSM") == count(opcodes, "STSM") == 16
    assert count(opcodes, "LDG") == 2  # of 64 columns each
    assert count(opcodes, "FSETP") == 0  # SiLU checks no range


def test_the_build_refuses_a_setmaxnreg_that_would_wait_for_ever():
    plan = wgmma_plan(*LARGE, dtype="bf16")
    assert plan.main_launch.warpgroup_registers == (232, 232, 40)
    greedy = replace(plan.main_launch, warpgroup_registers=(240, 240, 40))
    with pytest.raises(Rejected, match=r"for \[240, 240, 40\] registers a thread.* the 168 that ptxas gave"):
        build(plan.rescheduled(launches=(greedy,)))


@pytest.mark.parametrize(
    "values",
    [
        {"dtype": "bf16"},
        {"tile_n": 16, "workers_m": 2},  # needs far fewer registers than it is launched with
        pytest.param({"tile_n": 192, "workers_m": 3}, marks=pytest.mark.slow),
        {"tile_n": 32, "workers_m": 2, "workers_n": 2},
        pytest.param({"tile_n": 128, "workers_m": 1, "target_blocks": 2}, marks=pytest.mark.slow),
        {"tile_n": 32, "workers_m": 2, "target_blocks": 2},
        pytest.param({"tile_n": 64, "workers_m": 2, "pingpong": True}, marks=pytest.mark.slow),
        {"tile_n": 16, "workers_m": 1, "target_blocks": 3},
    ],
    ids=label,
)
def test_setmaxnreg_asks_for_no_more_than_the_block_is_launched_with(values):
    """Otherwise it waits for ever."""
    plan = wgmma_plan(*LARGE, **values)
    binary, launch = build_cuda(plan), plan.main_launch
    consumers = launch.threads // 128 - 1
    registers = binary.resources(ENTRY).registers
    (kept,), (taken,) = (re.findall(rf"setmaxnreg\.{way}\S+ (\d+)", binary.ptx) for way in ("dec", "inc"))
    assert int(kept) <= registers < int(taken)
    assert int(kept) + consumers * int(taken) <= (consumers + 1) * registers
    assert launch.warpgroup_registers == (*[int(taken)] * consumers, int(kept))
    assert "C75" not in binary.log
    resident = plan.target.resident_blocks(launch.threads, registers, launch.shared_bytes)
    assert resident >= plan.choices.target_blocks


def test_a_block_waits_for_its_stores_and_its_peers_before_it_leaves():
    alone, paired = (build_cuda(wgmma_plan(*LARGE, dtype="bf16", cluster_m=blocks)).ptx for blocks in (1, 2))
    # A full stage and an empty one; in a cluster, the last releases too.
    assert (alone.count("mbarrier.try_wait"), paired.count("mbarrier.try_wait")) == (2, 3)
    assert paired.rindex("cp.async.bulk.wait_group.read 0") > paired.rindex("cp.async.bulk.commit_group")
