"""What shows, with no GPU, that the default dense configs are on their fast path."""

import re

import pytest

from support.kernels import check_shapes, plan_for
from tilesweep.compiler.sass import opcodes
from tilesweep.ops.matmul import Problem
from tilesweep.registry.selection import select
from tilesweep.spec.case import Fill
from tilesweep.spec.settings import Settings
from tilesweep.spec.target import DEVICES
from tilesweep.stages.build import build_cuda


@pytest.mark.parametrize(
    ("kernel", "target", "kind", "wanted"),
    [
        ("mma", "h100", {"dtype": "f16"}, ["HMMA.16816.F32", "LDSM.16.M88.4", "LDGSTS.E.BYPASS.LTC128B.128"]),
        ("mma", "a100", {"dtype": "bf16"}, ["HMMA.16816.F32.BF16", "LDGSTS.E.BYPASS.LTC128B.128"]),
        ("mma", "h100", {"dtype": "f16", "b_layout": "kn"}, ["HMMA.16816.F32", "LDSM.16.MT88.4"]),
        ("mma", "h100", {"dtype": "tf32"}, ["HMMA.1688.F32.TF32", "LDSM.16.M88.4"]),
        ("mma", "h100", {"dtype": "i8"}, ["IMMA.16832.S8.S8", "LDSM.16.M88.4"]),
        ("simt", "h100", {"dtype": "f32"}, ["FFMA", "LDG.E.128", "LDS.128", "STG.E.128"]),
        ("simt", "h100", {"dtype": "f32", "b_layout": "kn"}, ["FFMA", "LDG.E.128", "STS.128"]),
    ],
    ids=str,
)
def test_default_config_is_on_its_fast_path(kernel, target, kind, wanted):
    plan = plan_for(kernel, Problem.of(4096, 4096, 4096, **kind), target=target)
    binary, entry = build_cuda(plan), plan.main_launch.entry
    resources, used = binary.resources(entry), opcodes(binary.cubin, entry)
    assert (resources.spill_bytes, resources.local_bytes) == (0, 0)
    assert not [opcode for opcode in used if opcode.startswith(("LDL", "STL"))]
    assert not [want for want in wanted if not any(opcode.startswith(want) for opcode in used)]

    one_block = (plan.tile.m, plan.tile.n, 8 * plan.tile.k)
    counters = check_shapes(plan, [one_block], [Fill.NORMAL]).counters[0][plan.main]
    assert counters.shared_wavefronts <= 1.05 * counters.shared_wavefronts_ideal
    assert counters.global_load_bytes == 32 * counters.global_load_sectors
    assert counters.global_store_bytes == 32 * counters.global_store_sectors


PROMPT, DECODING = [612, 0, 301, 1100, 512, 77, 810, 684], [1, 0, 0, 0] * 8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("groups", "target", "kind", "wanted"),
    [
        (PROMPT, "h100", {"dtype": "bf16"}, ["HGMMA.64x256x16", "UTMALDG.3D.MULTICAST", "UTMASTG"]),
        (PROMPT, "h100", {"dtype": "e4m3", "weights": "fp8_block"}, ["QGMMA", "UTMALDG", "UTMASTG"]),
        (PROMPT, "b200", {"dtype": "bf16"}, ["UTCHMMA", "UTMALDG", "UTMASTG"]),
        (PROMPT, "a100", {"dtype": "bf16"}, ["HMMA.16816.F32.BF16", "LDGSTS.E.BYPASS.LTC128B.128"]),
        (PROMPT, "h100", {"weights": "q4_k"}, ["HMMA.16816.F32", "LDGSTS.E.BYPASS.LTC128B.128"]),
        (PROMPT, "h100", {"dtype": "f32"}, ["FFMA", "LDG.E.128", "LDS.128", "STG.E.128"]),
        (DECODING, "h100", {"weights": "q4_k"}, ["IDP.4A"]),
    ],
    ids=lambda value: f"{sum(value)} rows" if value in (PROMPT, DECODING) else str(value),
)
def test_groups_stay_on_the_fast_path_in_one_launch(groups, target, kind, wanted):
    problem = Problem.of(sum(groups), 4096, 4096, groups=groups, **kind)
    _, plan = select(problem, DEVICES[target], Settings())
    binary, entry = build_cuda(plan), plan.main_launch.entry
    resources, used = binary.resources(entry), opcodes(binary.cubin, entry)
    assert (len(plan.launches), resources.spill_bytes, resources.local_bytes) == (1, 0, 0)
    assert not re.search(r"C75\d\d", binary.log)  # serialised wgmma, or an ignored setmaxnreg
    assert not [want for want in wanted if not any(opcode.startswith(want) for opcode in used)]
