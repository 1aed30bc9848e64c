"""wgmma's tile order, stream-K, ping-pong and dependent launch, on the emulator with its race checks."""

import random
from dataclasses import replace

import numpy as np
import pytest

from support.launcher import Launcher
from support.wgmma import label, wgmma_plan
from tilesweep.emulator import KernelFault, RawKernel, Stream
from tilesweep.registry.catalog import kernel_named
from tilesweep.registry.cuda.tile_scheduler import reciprocal
from tilesweep.registry.sources import amalgamate
from tilesweep.spec.case import Case, Fill
from tilesweep.stages.build import build, build_cuda
from tilesweep.validation.run import check_cases

SMALL = {"tile_n": 32, "workers_m": 1, "tiles_k": 1, "prefetch": 2}
slow = pytest.mark.slow


def damaged(plan, text, replacement):
    assert plan.program.source.count(text) == 1
    source = plan.program.source.replace(text, replacement)
    return build_cuda(plan.rescheduled(replace(plan.program, source=source)))


def test_a_reciprocal_divides_exactly():
    source = amalgamate("cuda/tile_scheduler.cuh")
    source += """extern "C" __global__ void divide(const tilesweep::Divisor* by, unsigned* x) {
      x[threadIdx.x] = by[threadIdx.x].divide(x[threadIdx.x]);
    }"""
    draw, top = random.Random(0), 2**31 - 1
    divisors = [
        1,
        2,
        3,
        top,
        top - 1,
        2**40,
        *(draw.randrange(1, 2 ** draw.randint(1, 31)) for _ in range(250)),
    ]
    pairs = [
        (x, d) for d in divisors for x in (top, top // d * d, max(top // d * d - 1, 0), draw.randint(0, top))
    ]
    by, x = np.array([reciprocal(d) for _, d in pairs], np.uint64), np.array([x for x, _ in pairs], np.uint32)
    RawKernel(source, "divide", ("-std=c++17",))(1, len(pairs), (by, x))
    assert x.tolist() == [x // d for x, d in pairs]


@pytest.mark.parametrize(
    "values",
    [
        {"blocks": 5},
        {"blocks": 10, "cluster_m": 2, "pingpong": True, "epilogue": ["bias", "mul_unicast"]},
        pytest.param({"blocks": 5, "warp_specialized": False, "tma_store": False}, marks=slow),
        pytest.param(
            {"blocks": 7, "workers_m": 2, "tiles_m": 2, "b_layout": "kn", "band_width": 2}, marks=slow
        ),
    ],
    ids=label,
)
def test_stream_k_is_exact_however_the_shares_fall(values):
    plan = wgmma_plan(64, 64, 256, stream_k=True, **SMALL | values)
    draw, shape = random.Random(1), plan.problem.shape
    shapes = [shape._replace(m=1, n=8, k=8), shape._replace(m=64, n=32, k=400)]
    shapes += [
        shape._replace(
            m=draw.randint(1, 200), n=8 * draw.randint(1, 12), k=8 * draw.randint(1, 24), batch=batch
        )
        for batch in (1, 1, 1, 2, 2, 3)
    ]
    cases = [Case(kernel_named("wgmma").reshape(plan, each), Fill.INTEGERS) for each in shapes]
    assert not check_cases("emulator", cases, build(plan)).failure


def split_in_three():
    """Two tiles of nine iterations, in shares of four."""
    return wgmma_plan(64, 64, 144, stream_k=True, blocks=5, out_dtype="f32", **SMALL)


def test_stream_k_gives_the_same_bits_in_any_order_with_one_block_resident_and_no_clearing():
    run = Launcher(split_in_three())
    run()
    assert not run.failure
    together = run.arrays["out"].copy()
    for order in ((0, 1, 2, 3, 4), (4, 3, 2, 1, 0), (2, 0, 4, 3, 1)):
        run.arrays["out"][...] = run.arrays["tile_partials"][...] = np.nan
        for block in order:
            run(blocks=[(block, 0, 0)])
        assert run.arrays["out"].tobytes() == together.tobytes()
        assert not run.arrays["tile_arrivals"].any()


def chained(plan, binary=None):
    """The second launch multiplies what the first stored, and overwrites what it read."""
    run, stream = Launcher(plan, binary), Stream()
    run(stream=stream)
    run(swapped=("a", "out"), stream=stream, dependent=True)


def test_a_dependent_launch_touches_nothing_before_its_wait():
    plan = wgmma_plan(64, 64, 64, epilogue=["bias", "residual"], **SMALL)
    binary = build_cuda(plan)
    assert plan.main_launch.dependent and "ld.global.nc" not in binary.ptx
    chained(plan)
    with pytest.raises(KernelFault, match="race"):
        chained(plan, damaged(plan, "    wait_for_prerequisites();\n", ""))
