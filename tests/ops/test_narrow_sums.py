"""The bound for FP8 tensor cores that keep 14 bits, held against a stand-in for their adder."""

from dataclasses import replace

import numpy as np
import pytest

from support.kernels import plan_for
from support.narrow_sums import narrow_dot
from tilesweep.compiler.binary import CudaBinary
from tilesweep.ops.matmul import Problem
from tilesweep.ops.matmul.reference import product
from tilesweep.spec.case import Case, Fill
from tilesweep.spec.op import MAX_SIZE
from tilesweep.spec.plan import Precision
from tilesweep.spec.tile_map import Region
from tilesweep.validation.compare import judge
from tilesweep.validation.run import as_built

NEVER = MAX_SIZE


def worst_ratio(kernel, k, fill, narrow_terms, weights="dense"):
    """`kernel` takes the plan's buffers, and gives `out`."""
    plan = plan_for("simt", Problem.of(8, 8, k, dtype="e4m3", out_dtype="f32", weights=weights))
    plan = replace(plan, precision=Precision(truncates=True, narrow_terms=narrow_terms))
    problem, whole = plan.problem, Region.whole(plan.problem.shape)
    inputs = problem.make_inputs(plan, Case(plan, fill))
    buffers = {name: x[0].astype(float) for name, x in problem.packed(plan, inputs, [whole]).items()}
    (found,) = problem.reference(plan, inputs, {"out": kernel(**buffers)[None].astype(np.float32)}, whole)
    return judge(found.found, found.expected, found.region, found.name).error_ratio


def unpromoted(a, b):
    return narrow_dot(a[:, None], b[None])


def promoted(a, b, a_scales=None, b_scales=None):
    sums = narrow_dot(a.reshape(8, 1, -1, 128), b.reshape(1, 8, -1, 128))
    return (sums if a_scales is None else sums * a_scales.T[:, None] * b_scales).sum(axis=-1)


def rescaled(a, b, a_scales, b_scales):
    """It never promotes: its sums are multiplied by the ratio of one block's scale to the next one's."""
    total, last = 0, 1
    for block in range(len(a_scales)):
        scale, here = a_scales[block, :, None] * b_scales[0, block], slice(128 * block, 128 * block + 128)
        total, last = narrow_dot(a[:, None, here], b[None, :, here], total * last / scale), scale
    return total * last


@pytest.mark.parametrize("fill", Fill)
@pytest.mark.parametrize(
    ("kernel", "terms", "weights"),
    [
        (unpromoted, NEVER, "dense"),
        (promoted, 128, "dense"),
        (promoted, 128, "fp8_block"),
        (rescaled, NEVER, "fp8_block"),
    ],
)
def test_the_hardware_passes_with_room_to_spare(kernel, terms, weights, fill):
    for k in (128, 8192):
        assert worst_ratio(kernel, k, fill, terms, weights) <= (0 if fill is Fill.INTEGERS else 0.3)


def test_the_bound_for_f32_sums_would_fail_it():
    assert worst_ratio(unpromoted, 128, Fill.NORMAL, 0) > 1


def test_promotion_keeps_the_bound_near_1_percent_of_a_long_sum():
    a, b = np.random.default_rng(0).standard_normal((2, 8, 8192))
    values, bound = product(a, b, np.abs(b), Precision(narrow_terms=128))
    assert np.median(bound) < 0.02 * values.std()


@pytest.mark.parametrize("fill", [Fill.NORMAL, Fill.INTEGERS])
def test_a_lost_instruction_shows_even_with_no_promotion(fill):
    assert worst_ratio(lambda a, b: unpromoted(a[:, 32:], b[:, 32:]), 8192, fill, NEVER) > 1


def test_whole_numbers_beyond_14_bits_are_not_taken_to_be_exact():
    a, b = np.full((1, 1024), 5.0), np.full((1, 1024), 7.0)
    found, (exact, bound) = unpromoted(a, b), product(a, b, b, Precision(narrow_terms=NEVER))
    assert found != exact
    assert bound > 0
    assert product(a, b, b, Precision(narrow_terms=128)).bound == 0


@pytest.mark.parametrize(
    ("arch", "line", "terms"),
    [
        ("sm_90a", "wgmma.mma_async.sync.aligned.m64n8k32.f32.e4m3.e4m3 {", NEVER),
        ("sm_90a", "wgmma.mma_async.sp.sync.aligned.m64n8k64.f32.e5m2.e5m2 {", NEVER),
        ("sm_90a", "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%r1}; // not .e4m3", 0),
        ("sm_90a", "// wgmma.mma_async.sync.aligned.m64n8k32.f32.e4m3.e4m3", 0),
        ("sm_89", "mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {", NEVER),
        ("sm_120a", "mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {", 0),
    ],
)
def test_the_ptx_says_whether_sums_are_narrow(arch, line, terms):
    plan = plan_for("simt", Problem.of(8, 8, 128, dtype="e4m3"))
    binary = CudaBinary(f".target {arch}\n  {line}\n", b"", "", {}, "nvrtc")
    assert as_built(plan, {plan.program: binary}).precision.narrow_terms == terms
