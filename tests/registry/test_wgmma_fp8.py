"""FP8 in wgmma: its plans, its results on the emulator, and what ptxas made of it."""

import re
from dataclasses import replace

import pytest

from support.kernels import validated
from support.wgmma import label, wgmma_plan
from tilesweep.compiler import sass
from tilesweep.errors import Rejected
from tilesweep.ops.matmul import Problem
from tilesweep.registry.catalog import kernel_named
from tilesweep.registry.selection import select
from tilesweep.spec.case import Case, Emulation, Fill
from tilesweep.spec.settings import Settings
from tilesweep.spec.target import DEVICES
from tilesweep.stages.build import build, build_cuda
from tilesweep.validation.run import as_built, check_cases

slow = pytest.mark.slow
DENSE, SCALED = {"dtype": "e4m3"}, {"dtype": "e4m3", "weights": "fp8_block"}
GATED = {"epilogue": ["bias", "silu", "mul_unicast"]}
SMALL = {"tile_n": 32, "tiles_m": 1, "tiles_k": 4, "workers_m": 1, "prefetch": 2, "persistent": True}
LARGE = (4096, 4096, 4096)
ENTRY = "tilesweep_wgmma"


@pytest.mark.parametrize("kind", [DENSE, SCALED], ids=label)
@pytest.mark.parametrize(("target", "kernel"), [("h100", "wgmma"), ("h200", "wgmma"), ("a100", "simt")])
def test_auto_takes_it_on_hopper_for_any_rows(target, kernel, kind):
    for m, n, k in [(1, 1, 128), (1, 4096, 4096), (7, 130, 384), (4096, 2112, 7168)]:
        assert select(Problem.of(m, n, k, **kind), DEVICES[target], Settings())[0].name == kernel


@pytest.mark.parametrize(
    ("values", "text"),
    [
        (DENSE | {"b_layout": "kn"}, "does not take e4m3 with dense kn weights"),
        (DENSE | {"tile_k": 16}, "the nearest is 64x128x32"),
        (SCALED | {"tile_n": 256}, "FP8 sums take 132 registers until they are promoted, beside 128"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(values, text):
    with pytest.raises(Rejected, match=text):
        wgmma_plan(*LARGE, **values)


@pytest.mark.parametrize(
    "values",
    [
        # A tile across two blocks of weights; then two steps that overlap, the second of them beyond K.
        SCALED | {"tile_n": 48, "workers_m": 2, "cluster_m": 2},
        SCALED | {"tiles_k": 8, "cluster_n": 2, "epilogue": ["bias", "residual"]},
        *(
            pytest.param(each, marks=slow)
            for each in (
                SCALED | {"tile_n": 128, "tiles_m": 2, "workers_m": 2, "cluster_n": 2},
                SCALED | {"tile_n": 24, "tiles_n": 2, "workers_n": 2, "tiles_k": 3, "unroll": 2},
                SCALED | {"tiles_m": 2, "warp_specialized": False, "prefetch": 1, "cluster_m": 2},
                SCALED | {"tiles_m": 2, "warp_specialized": False, "prefetch": 0, "tma_store": False},
                SCALED | {"tiles_m": 2, "pingpong": True, "epilogue": ["mul_unicast"]},
                SCALED | {"tiles_k": 2, "stream_k": True, "tiles_n": 2, "out_dtype": "f32"},
                SCALED | {"k_slices": 3, "persistent": False, "global_n": 2, "global_batches": 2},
                DENSE | {"tiles_k": 8, "epilogue": [{"mul": "per_row"}, {"mul": "per_col"}]},
                DENSE | {"pingpong": True, "cluster_m": 2},
            )
        ),
    ],
    ids=label,
)
def test_ragged_batches_are_exact_and_free_of_races_and_bank_conflicts(values):
    k, least_k = (384, 128) if "weights" in values else (272, 16)
    plan = wgmma_plan(133, 152, k, 2, **{"out_dtype": "f32"} | SMALL | values)
    two_sms = replace(plan.target, sms=2)  # so that a persistent block takes several tiles
    plans = [
        kernel_named("wgmma").reshape(plan, s, two_sms) for s in (plan.problem.shape, (1, 8, least_k, 1))
    ]
    cases = [Case(each, Fill.INTEGERS, emulation=Emulation(strict=True)) for each in plans]
    findings = check_cases("emulator", cases, build(plan))
    assert (findings.failure or None, findings.error_ratio < 1e-3) == (None, True)
    counters = findings.counters[0][plan.main]
    assert counters.shared_wavefronts <= 1.05 * counters.shared_wavefronts_ideal


@slow
def test_the_default_passes_the_whole_pipeline():
    result = validated("wgmma", Problem.of(4096, 4096, 512, **SCALED, **GATED))
    assert result.metrics["validate.requested_size"] == 1
    assert not result.warnings


@pytest.mark.parametrize(
    ("shape", "values", "steps", "overlaps"),
    [
        (LARGE, SCALED, 2, False),
        pytest.param((16, 4096, 4096), SCALED, 2, True, marks=slow),
        pytest.param(LARGE, DENSE, 2, False, marks=slow),
        pytest.param(LARGE, SCALED | GATED, 2, False, marks=slow),
        pytest.param(LARGE, SCALED | {"stream_k": True}, 2, False, marks=slow),
        pytest.param(LARGE, SCALED | {"pingpong": True}, 4, True, marks=slow),
        pytest.param((4096, 2112, 7168), SCALED, 1, False, marks=slow),
        pytest.param((64, 14336, 4096), SCALED, 2, True, marks=slow),
    ],
    ids=lambda value: label(value) if isinstance(value, dict) else str(value),
)
def test_the_fast_path(shape, values, steps, overlaps):
    plan = wgmma_plan(*shape, **values)
    binary = build_cuda(plan)
    resources, opcodes = binary.resources(ENTRY), sass.opcodes(binary.cubin, ENTRY)

    def count(prefix):
        return sum(times for opcode, times in opcodes.items() if opcode.startswith(prefix))

    assert (resources.spill_bytes, resources.local_bytes) == (0, 0)
    assert not re.search(r"C75\d\d|warning|Performance Loss", binary.log)
    assert count(f"QGMMA.64x{plan.choices.scheme.tile_size.n}x32.F32.E4M3.E4M3") == 4 * steps
    assert count("WARPGROUP.DEPBAR") == steps + overlaps
    assert overlaps or plan.choices.scheme.workers == 2  # so something multiplies during a promotion
    assert count("UTMALDG.3D.MULTICAST") > 0
    assert (count("LDGSTS") > 0) == plan.problem.is_block_scaled
    assert count("LDG.") == 0 or plan.problem.epilogue or plan.choices.stream_k  # no consumer loads a scale
    assert binary.has_narrow_sums
    assert as_built(plan, build(plan)).precision.narrow_terms == 128
