"""Tests that a host kernel gets by being declared, and the rules that all of them share."""

import contextlib
import itertools
import platform
import random
from dataclasses import replace

import numpy as np
import pytest

from support.enrolment import (
    CUDA_KERNELS,
    H100,
    example_problem,
    label,
    operand_kinds,
    plans_apart_in,
    steps_for,
)
from support.host import CPU, HOST_KERNELS, check_derived_shapes, f32, host_plan, runnable
from tilesweep.errors import Rejected
from tilesweep.executors.host import HostBackend
from tilesweep.formats.quantised import FORMATS
from tilesweep.ops.matmul import Dense, Problem, Shape
from tilesweep.registry.catalog import kernel_named
from tilesweep.registry.host import code
from tilesweep.registry.selection import select
from tilesweep.spec.buffers import Role
from tilesweep.spec.case import Case
from tilesweep.spec.settings import KEYS, Settings
from tilesweep.spec.types import WeightFormat
from tilesweep.stages.build import build
from tilesweep.validation.compare import compare
from tilesweep.validation.run import check_cases, make_inputs, make_job

EACH_KERNEL = pytest.mark.parametrize("kernel", [runnable(kernel) for kernel in HOST_KERNELS], ids=str)
GEMM, DOT, GEMV = map(kernel_named, ("host_gemm", "host_dot", "host_gemv"))
TWO_THREADS = {"schedule.threads": 2}
CHAINS = 3
ONE_ROW_TILE = {"tiling.tile_size.m": 1}  # quick to compile


def with_one_packing(kernel):
    return [replace(kernel, packings=(pair,)) for pair in kernel.packings]


def problem_for(kernel, m=70, **changes):
    problem = example_problem(kernel, CPU, **changes)
    return problem.resized(Shape(m, 100, max(256, 6 * problem.weights.block_weights)))


def packing_cases():
    """Weights are read in one way for one row, another for a few, and a third for many."""
    for kernel in HOST_KERNELS:
        for (number, one), m in itertools.product(enumerate(with_one_packing(kernel)), (1, 14, 70)):
            is_quick = m == 70 and number == 0 if kernel.kernel.isa.features else m > 1 and number < 3
            yield runnable(one, one.regular_pack_b(), m, marks=[pytest.mark.slow] * (not is_quick))


def step_cases():
    """No step sees the weights' format, so after two kinds of weights each takes one case, in turn."""
    cases = list(itertools.product(range(CHAINS), (1, 3)))
    for kernel in HOST_KERNELS:
        for number, kind in enumerate(
            kind for kind in operand_kinds(kernel) if kind["dtype"] == "f32" != kind["weights"]
        ):
            for case in cases if number < 2 else [cases[number % len(cases)]]:
                yield runnable(kernel, kind, *case)


@pytest.mark.parametrize(("kernel", "b", "m"), list(packing_cases()), ids=str)
def test_every_packing_passes_every_derived_shape(kernel, b, m):
    plan = host_plan(kernel, problem_for(kernel, m), TWO_THREADS)
    assert plan.packings[1] == b
    check_derived_shapes(kernel, plan)


@pytest.mark.slow
@pytest.mark.parametrize(("kernel", "kind", "chain", "slices"), list(step_cases()), ids=label)
def test_every_step_with_every_kind_of_weights(kernel, kind, chain, slices):
    problem = problem_for(kernel, **kind, epilogue=list(steps_for(kind)[chain::CHAINS]))
    settings = {"decisions.enable_split_k.k_slices": slices, "tiling.partition_size.k": 2}
    settings |= ONE_ROW_TILE if problem.is_quantised else {}
    plan = host_plan(kernel, problem.resized(Shape(15, 100, problem.k, 2)), settings)
    assert not check_cases("host", [Case(plan)], build(plan)).failure


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
@EACH_KERNEL
def test_settings_drawn_together_pass_every_derived_shape(kernel, seed):
    draw = random.Random(f"{kernel}{seed}")
    kernel = draw.choice(with_one_packing(kernel))
    problem = problem_for(kernel, draw.choice([5, 70]), epilogue=["bias"])
    space = kernel.kernel.space(problem, CPU)
    for _ in range(500):
        settings = {key: draw.choice(values) for key, values in space.items() if draw.random() < 0.5}
        with contextlib.suppress(Rejected):
            plan = host_plan(kernel, problem, settings)
            break
    check_derived_shapes(kernel, plan)


@pytest.mark.parametrize("kernel", [GEMM, DOT, GEMV], ids=str)
def test_every_level_of_blocking_with_split_k_and_steps(kernel):
    levels = ("partition_size.m", "partition_size.n", "partition_size.k", "stage_size.m", "stage_size.n")
    settings = {f"tiling.{key}": 2 for key in levels} | TWO_THREADS | {"schedule.band_width": 2}
    settings |= {f"tiling.global_partition_size.{key}": 2 for key in ("m", "n", "batches")}
    problem = problem_for(kernel, epilogue=[{"mul": "per_row"}, "bias", "relu", "residual"])
    for slices in (1, 3):
        plan = host_plan(kernel, problem, settings | {"decisions.enable_split_k.k_slices": slices})
        check_derived_shapes(kernel, plan)


@pytest.mark.parametrize("n", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_tile_narrower_than_a_vector(n):
    check_derived_shapes(DOT, host_plan(DOT, f32(20, n, 300, epilogue=["bias"])))


@pytest.mark.parametrize(
    "kind",
    [
        {"dtype": "bf16"},
        *(
            pytest.param(kind, marks=pytest.mark.slow)
            for kind in (
                {"dtype": "f16", "out_dtype": "f32"},
                {"dtype": "f16", "weights": "f32"},
                {"dtype": "f32", "out_dtype": "bf16"},
                {"dtype": "bf16", "weights": "q8_0"},
            )
        ),
    ],
    ids=label,
)
def test_16_bit_activations_operands_and_outputs(kind):
    kernel = kernel_named("host_gemv_portable" if kind.get("weights") == "q8_0" else "host_gemm_portable")
    check_derived_shapes(
        kernel, host_plan(kernel, Problem.of(5, 40, 64, **kind, epilogue=["bias", "residual"]))
    )


def test_a_refused_step_runs_in_a_separate_launch():
    fussy = GEMM.with_can_fuse(lambda step: step.operation != "relu")
    plan = host_plan(fussy, problem_for(GEMM, epilogue=[{"mul": "per_row"}, "bias", "relu", "residual"]))
    assert len(plan.launches) == 2
    assert not check_cases("host", [Case(plan)], build(plan)).failure


@pytest.mark.parametrize("kernel", [GEMM, DOT, GEMV], ids=str)
def test_every_setting_in_the_space_changes_the_code_or_its_launch(kernel):
    problem = problem_for(kernel).resized(Shape(600, 2048, 2048))
    for key in kernel.kernel.space(problem, CPU):
        base = {"schedule.order": "banded"} if key == "schedule.band_width" else None
        if base:
            low, high = (host_plan(kernel, problem, base | {key: width}) for width in (2, 4))
        else:
            low, high = plans_apart_in(kernel, problem, key, CPU)
        assert (low.program, low.launches) != (high.program, high.launches), key


@pytest.mark.slow
@pytest.mark.parametrize("key", ["decisions.unroll_loop.factor", "decisions.prefetch_memory.distance"])
@pytest.mark.parametrize("kernel", [GEMM, DOT, GEMV], ids=str)
def test_unrolling_and_prefetching_reach_the_machine_code(kernel, key):
    low, high = plans_apart_in(kernel, problem_for(kernel), key, CPU)
    assert build(low)[low.program].library != build(high)[high.program].library


@pytest.mark.parametrize("kernel", [GEMM, DOT, GEMV], ids=str)
def test_a_setting_outside_the_space_is_refused_with_its_reason(kernel):
    problem = problem_for(kernel)
    offered = {*kernel.kernel.space(problem, CPU), "tiling.stage_size.k"}
    refused = [key for key in KEYS if key not in offered and "use_larger_tiles" not in key]
    assert "load_width" in refused
    for key in refused:
        value = "int4" if key == "load_width" else 2 if "cluster" in key or "blocks" in key else True
        with pytest.raises(Rejected, match=f"{key} has no meaning on the host: "):
            host_plan(kernel, problem, {key: value})


@pytest.mark.parametrize(
    ("kernel", "settings", "message"),
    [
        ("host_gemm_portable", {"tiling.tile_size.n": 6}, "vectors of 4; the next is 8"),
        ("host_gemm_portable", {"tiling.tile_size.m": 8}, "keeps 16 vectors of accumulators"),
        ("host_gemm_portable", {"tiling.tile_size.m": 17}, "the most is 16"),
        ("host_gemm_portable", {"tiling.tile_size.k": 64}, "the most is 32"),
        ("host_gemm_portable", {"tiling.stage_size.n": 60000}, "one K iteration of a stage would read"),
        ("host_gemm_portable", {"schedule.threads": 5000}, "the most is 1024"),
        ("host_gemv_portable", {"tiling.tile_size.k": 48}, "the next is 64"),
        ("host_gemv_portable", {"decisions.enable_split_k.k_slices": 9}, "the most is 8"),
    ],
)
def test_limits_come_with_their_numbers(kernel, settings, message):
    with pytest.raises(Rejected, match=message):
        host_plan(kernel_named(kernel), problem_for(kernel_named(kernel)), settings)


def test_a_tile_is_whole_blocks_deep():
    with pytest.raises(Rejected, match="blocks of 256 weights; the next is 256"):
        host_plan(GEMV, f32(1, 64, 512, weights="q6_k"), {"tiling.tile_size.k": 32})


def test_rows_share_decoded_weights_unless_the_user_shapes_the_tile():
    def tile(m, settings=None):
        plan = host_plan(kernel_named("host_gemv_portable"), f32(m, 64, 512, weights="q4_k"), settings)
        return plan.choices.scheme.tile_size.m, plan.choices.scheme.tile_size.n

    assert [tile(1), tile(40), tile(40, {"tiling.tile_size.n": 32})] == [(1, 16), (2, 16), (1, 32)]


@pytest.mark.parametrize(
    ("shape", "plain", "family", "width"),
    [
        ((1024, 12, 768), None, "host_dot", 16),
        ((1024, 1, 768), None, "host_dot", 1),
        ((1024, 16, 768), None, "host_gemm", 16),
        ((1024, 40, 768), None, "host_gemm", 48),
        ((1024, 4096, 768), None, "host_gemm", 64),
        ((1, 4096, 768), None, "host_gemm", 128),
        ((4, 4096, 768), "nk", "host_dot", 16),
        ((64, 4096, 768), "nk", "host_gemm", 64),
        ((4, 4096, 768), "kn", "host_gemm", 64),
    ],
)
def test_the_shape_chooses_the_kernel_and_its_tile(shape, plain, family, width):
    kernels = HOST_KERNELS
    if plain:
        kernels = [
            one
            for each in kernels
            for one in with_one_packing(each)
            if isinstance(one.regular_pack_b(), Dense)
        ]
    cpu = replace(CPU, features=("avx512f", "fma3"))
    kernel, plan = select(f32(*shape, b_layout=plain or "nk"), cpu, Settings(), kernels)
    assert (kernel.family, plan.choices.scheme.tile_size.n) == (family, width)


@pytest.mark.parametrize(("n", "k", "tile"), [(40, 2048, (6, 16)), (8, 2048, (6, 8)), (8, 768, (12, 8))])
def test_a_narrow_avx2_tile_is_low_where_its_rows_share_a_set_of_l1(n, k, tile):
    chosen = select(f32(512, n, k), replace(CPU, features=("avx2", "fma3")), Settings())[1].choices.scheme
    assert (chosen.tile_size.m, chosen.tile_size.n) == tile


@pytest.mark.parametrize("layout", ["nk", "kn"])
def test_few_rows_read_plain_weights_where_they_lie(layout):
    kernels = [
        one
        for each in HOST_KERNELS
        for one in with_one_packing(each)
        if isinstance(one.regular_pack_b(), Dense)
    ]
    plan = select(f32(2, 4096, 4096, weights="bf16", b_layout=layout), CPU, Settings(TWO_THREADS), kernels)[1]
    assert plan.buffer("b").dtype == "bfloat16"
    assert sum(spec.nbytes for spec in plan.buffers if spec.role is Role.WORKSPACE) < 2**19


def test_larger_tiles_grow_the_stage():
    wanted = {"decisions.use_larger_tiles.tile_m": 768, "decisions.use_larger_tiles.tile_n": 1536}
    assert host_plan(GEMM, f32(100, 100, 100), wanted).tile[:2] == (768, 1536)


def test_each_platform_refuses_the_other():
    for kernel in CUDA_KERNELS:
        with pytest.raises(Rejected, match="does not run on host: it is a cuda kernel"):
            kernel.plan(example_problem(kernel), CPU)
    for kernel in HOST_KERNELS:
        with pytest.raises(Rejected, match="does not run on h100: it is a host kernel; try target=host"):
            kernel.plan(problem_for(kernel), H100)


@pytest.mark.parametrize(
    ("features", "gemm", "gemv"),
    [
        (("asimd",), "portable", "portable"),
        (("avx2", "fma3", "f16c"), "avx2", "avx2"),
        (("avx2", "fma3", "f16c", "avx512f"), "avx512", "avx2"),
        (("avx2", "fma3", "f16c", "avx512f", "avx512bw", "avx512vnni"), "avx512", "avx512"),
    ],
)
def test_the_cpu_features_choose_the_variant(features, gemm, gemv, monkeypatch):
    cpu = replace(CPU, features=features)
    monkeypatch.setattr(code, "this_cpu", lambda: cpu)
    for family, weights, variant in (("host_gemm", "dense", gemm), ("host_gemv", "q4_0", gemv)):
        assert kernel_named(family).name == f"{family}_{variant}"
        assert select(f32(1, 64, 64, weights=weights), cpu, Settings())[0].name == f"{family}_{variant}"


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the x86 variants need an x86 compiler")
@pytest.mark.parametrize("kernel", HOST_KERNELS, ids=str)
def test_every_variant_compiles_without_warnings(kernel):
    cpu = replace(CPU, features=kernel.kernel.isa.features)
    for one in with_one_packing(kernel):
        plan = one.plan(problem_for(one, 1, epilogue=["bias", "gelu"]), cpu)
        strict = replace(
            plan.program, options=(*plan.program.options, "-Wall", "-Wno-unused-function", "-Werror")
        )
        assert build(plan.rescheduled(program=strict))[strict].library


@pytest.mark.slow
@pytest.mark.parametrize("family", ["host_gemm", "host_dot", "host_gemv"])
def test_the_templates_are_right_at_the_width_of_avx512(family):
    """With the portable primitives, so that it runs anywhere. It does not prove the VNNI instructions."""
    kernel = kernel_named(f"{family}_avx512")
    cpu = replace(CPU, features=kernel.kernel.isa.features)
    for number, one in enumerate(with_one_packing(kernel)):
        narrow = {"tiling.tile_size.n": 32} if number >= 2 else {}  # quick to compile
        plan = one.plan(problem_for(one, epilogue=["bias"]), cpu, Settings(narrow))
        source = plan.program.source.replace("#define ISA_AVX512 1", "")
        check_derived_shapes(one, plan.rescheduled(program=replace(plan.program, source=source, options=())))


@pytest.mark.parametrize(
    "kernel", [runnable(kernel) for kernel in HOST_KERNELS if "gemv" in kernel.family], ids=str
)
def test_extreme_codes_scales_and_activations(kernel):
    plan = host_plan(kernel, f32(5, 6, 64, weights="q8_0"))
    inputs = make_inputs(Case(plan))
    inputs["a"][0, :4] = np.array([3000, -3000, 0, 1e-3])[:, None]
    blocks = inputs["b"].reshape(6, 2, 34)
    blocks[0, :, 2:], blocks[1, :, 2:] = 0x80, 0x7F
    blocks.view(np.float16)[2:5, :, 0] = np.array([6e-8, -65504, 0])[:, None]
    job = make_job(plan, build(plan), inputs)
    HostBackend().run([job])
    assert not compare(job, inputs).failure

    inputs["a"][0, 4, 7] = blocks.view(np.float16)[5, 0, 0] = np.nan
    job = make_job(plan, build(plan), inputs)
    HostBackend().run([job])
    rows, cols = np.indices((5, 6))
    assert np.array_equal(np.isnan(job.arrays["out"][0]), (rows == 4) | (cols == 5))


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [runnable(k) for k in HOST_KERNELS if k.family == "host_gemv"], ids=str)
def test_the_largest_codes_and_group_scales_saturate_nothing(kernel):
    for one in with_one_packing(kernel):
        plan = host_plan(one, problem_for(one))
        inputs, weights = make_inputs(Case(plan)), FORMATS[plan.problem.weights]
        inputs["a"][0, :2] = np.array([3000, -3000])[:, None]
        rows = inputs["b"][0, :4]
        factors = weights.fields(rows).factors.copy()
        rows[...] = np.array([0, 0x7F, 0x80, 0xFF])[:, None]
        weights.fields(rows).factors[...] = factors
        job = make_job(plan, build(plan), inputs)
        HostBackend().run([job])
        assert not compare(job, inputs).failure, weights.name


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [runnable(k) for k in HOST_KERNELS if k.family == "host_gemv"], ids=str)
@pytest.mark.parametrize(("weights", "codes_at"), [(WeightFormat.MXFP4, 1), (WeightFormat.NVFP4, 4)])
def test_every_scale_of_fp4_is_exact(kernel, weights, codes_at):
    plan = host_plan(kernel, f32(4, 256, weights.block_weights, weights=weights))
    inputs = make_inputs(Case(plan))
    inputs["a"][...] = 0
    inputs["a"][..., :2] = 1, 127
    inputs["b"][...] = 0
    inputs["b"][0, :, 0], inputs["b"][0, :, codes_at] = np.arange(256), 1
    job = make_job(plan, build(plan), inputs)
    HostBackend().run([job])
    assert np.array_equal(job.arrays["out"][0, 0], FORMATS[weights].decode(inputs["b"][0])[:, 0])
