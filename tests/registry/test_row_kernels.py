"""Every kernel for an op over rows is enrolled here by its declaration."""

from dataclasses import replace

import numpy as np
import pytest

import tilesweep
from support.host import built_for
from tilesweep.cli.main import main
from tilesweep.compiler.sass import disassemble
from tilesweep.errors import InputError, Rejected
from tilesweep.executors.base import ExecutionFault
from tilesweep.executors.host import HostBackend
from tilesweep.ops.catalog import builtin_ops, op_of
from tilesweep.ops.rows import View
from tilesweep.registry.catalog import all_kernels, kernel_named
from tilesweep.registry.host.cpu import this_cpu
from tilesweep.spec.case import Case
from tilesweep.spec.settings import Settings
from tilesweep.spec.target import device
from tilesweep.spec.types import DType
from tilesweep.stages.build import build, build_cuda
from tilesweep.tracking.result import load_results
from tilesweep.validation.cases import derived_cases
from tilesweep.validation.run import check_cases, make_inputs, make_job

H100, OPS = device("h100"), builtin_ops()
KERNELS = [kernel for kernel in all_kernels() if kernel.kernel.op in OPS and kernel.is_supported_here()]
ON_HOST = [kernel for kernel in KERNELS if kernel.kernel.platform == "host"]
# Rows start at every place in a line. Some end before the next, and some are too long for softmax's scratch.
STREAMED = [(4200, 1001), (600_000, 7), (510, 8259)]
UNTRACKED = ["tracking.enabled=false", "executor=emulator"]


def planned(kernel, settings=(), rows=70, cols=520, dtype=DType.F32, **more):
    target = this_cpu() if kernel.kernel.platform == "host" else H100
    op = replace(OPS[kernel.kernel.op], rows=rows, cols=cols, dtype=dtype, **more)
    return kernel.plan(op, target, Settings(dict(settings)))


def failure_of(kernel, plan):
    executor = "emulator" if plan.target is H100 else "host"
    cases = [Case(plan), *derived_cases(kernel, plan)]
    return check_cases(executor, cases, built_for(cases, plan)).failure


@pytest.mark.parametrize("kernel", KERNELS, ids=str)
def test_results_are_right_inside_wider_buffers(kernel):
    narrow = DType.F32 if kernel.kernel.platform == "host" else DType.BF16
    views = (("x", View(narrow, 8, 16)), ("y", View(DType.F32, 16, 0)))
    assert not failure_of(kernel, planned(kernel, views=views))


@pytest.mark.slow
@pytest.mark.parametrize("kernel", KERNELS, ids=str)
def test_every_setting_acts_and_the_result_stays_right(kernel):
    usual = planned(kernel)
    for key, values in kernel.kernel.space(usual.op, usual.target).items():
        plans = [planned(kernel, {key: value}) for value in (values[0], values[-1])]
        assert (plans[0].schedule != plans[1].schedule) == (values[0] != values[-1]), key
        assert not any(failure_of(kernel, plan) for plan in plans), key


@pytest.mark.slow
@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize(("dtype", "cols"), [(DType.F16, 1001), (DType.BF16, 70), (DType.F16, 40_000)])
def test_odd_and_long_rows_are_right(name, dtype, cols):
    kernel = kernel_named(name)
    assert not failure_of(kernel, planned(kernel, rows=3, cols=cols, dtype=dtype))


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ON_HOST, ids=str)
@pytest.mark.parametrize(("rows", "cols"), STREAMED)
def test_an_output_that_is_streamed_is_right(kernel, rows, cols):
    plan = planned(kernel, rows=rows, cols=cols, views=(("y", View(DType.F32, 3, 1)),))
    assert not check_cases("host", [Case(plan)], build(plan)).failure


@pytest.mark.slow
@pytest.mark.parametrize("name", OPS)
def test_the_templates_are_right_at_the_width_of_avx512(name):
    """With the portable primitives and plain stores, so that it runs anywhere."""
    kernel = kernel_named(f"host_{name}_avx512")
    cpu = replace(this_cpu(), features=kernel.kernel.isa.features)
    never = "is_streamed(const Arguments* x) { return 0; }"
    for (rows, cols), streamed in [((70, 520), 0), *(((19, cols), 1) for _, cols in STREAMED)]:
        plan = kernel.plan(replace(OPS[name], rows=rows, cols=cols, dtype=DType.F32), cpu)
        assert never in plan.program.source
        source = plan.program.source.replace(never, never.replace("0", str(streamed)))
        plan = plan.rescheduled(replace(plan.program, source=source, options=()))
        assert not failure_of(kernel, plan)


@pytest.mark.parametrize("kernel", [each for each in ON_HOST if each.kernel.op == "softmax"], ids=str)
def test_a_mask_gives_zeros_and_a_nan_stays_in_its_row(kernel):
    plan = planned(kernel)
    inputs = make_inputs(Case(plan))
    masked = np.arange(520) > 7 * np.arange(70)[:, None]
    inputs["x"][masked], inputs["x"][5, 3] = -np.inf, np.nan
    job = make_job(plan, build(plan), inputs)
    HostBackend().run([job])
    others = np.arange(70) != 5
    assert np.isnan(job.arrays["y"][5]).all()
    assert np.array_equal(job.arrays["y"][others] == 0, masked[others])
    assert np.allclose(job.arrays["y"][others].sum(axis=1), 1)


@pytest.mark.parametrize("name", OPS)
def test_defaults_move_16_bytes_at_a_time_and_do_not_spill(name):
    plan = kernel_named(name).plan(OPS[name], H100)
    binary = build_cuda(plan)
    accesses = [line for line in disassemble(binary.cubin).splitlines() if " LDG" in line or " STG" in line]
    assert accesses and all(".128" in line for line in accesses)
    assert binary.resources(plan.main_launch.entry).local_bytes == 0


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("softmax", "streamed_top = -3.40282347e38f", "streamed_top = 0"),
        ("softmax", "sum *= exp_flushed(before - streamed_top);", ""),
        ("softmax", "for (const f32 value : held[slot].at) top", "const f32 value = held[slot].at[3]; top"),
        ("softmax", "tile.reduce(top, [", "tile.reduce(threadIdx.x % 32 < 16 ? top : -3e38f, ["),
        ("rmsnorm", " + kEpsilon", ""),
        ("rmsnorm", "__syncthreads();", ""),
    ],
)
def test_a_planted_fault_is_caught(name, old, new):
    kernel = kernel_named(name)
    plan = planned(kernel)
    assert plan.program.source.count(old) == 1
    plan = plan.rescheduled(replace(plan.program, source=plan.program.source.replace(old, new)))
    try:
        assert failure_of(kernel, plan)
    except ExecutionFault as fault:
        assert fault.kind in ("race", "uninitialized")


def test_a_sweep_takes_the_sizes_and_a_result_gives_the_op_back(tmp_path):
    overrides = [
        "op=rmsnorm",
        "op.sizes.rows=4",
        "op.sizes.cols=32,40",
        "op.epsilon=0.5",
        "validate.shapes=[3,8]",
    ]
    results = tilesweep.run_all([*overrides, *UNTRACKED, f"output_dir={tmp_path}"])
    assert [each.status for each in results] == ["ok", "ok"]
    assert op_of(results[1].config) == replace(OPS["rmsnorm"], rows=4, cols=40, epsilon=0.5)
    assert results[1].metrics["problem.bytes"] == 2 * (2 * 4 * 40 + 40)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["op=softmax", "problem.m=4"], "problem.m is for a matmul; softmax has op.sizes.rows"),
        (["op=softmax", "+op.epsilon=1"], "unknown key op.epsilon"),
        (["op=softmax", "op.sizes.cols=0"], "op.sizes.cols must be a whole number"),
        (["op=softmax", "op.dtype=i8"], "op.dtype=i8 is not one of"),
        (["op=softmax", "validate.shapes=[1,2,3]"], r"a shape is \[rows,cols\]"),
        (["op=rmsnorm", "op.epsilon=-1"], "op.epsilon must be"),
        (["op=sofmax"], "did you mean softmax"),
    ],
)
def test_bad_input_names_its_cause(overrides, cause):
    with pytest.raises(InputError, match=cause):
        tilesweep.run([*overrides, *UNTRACKED])


def test_a_width_that_does_not_divide_a_row_is_rejected():
    with pytest.raises(Rejected, match="4 elements, which does not divide 521 columns"):
        planned(kernel_named("softmax"), {"load_width": "int4"}, cols=521)


def test_a_sweep_over_ops_takes_the_keys_that_they_share(tmp_path):
    swept = ["op=softmax,rmsnorm", "op.sizes.rows=2", "op.sizes.cols=8", *UNTRACKED, f"output_dir={tmp_path}"]
    assert main(["-m", *swept]) == 0
    assert [each.problem for each in load_results(tmp_path)[0]] == ["softmax 2x8 f16", "rmsnorm 2x8 f16"]
    with pytest.raises(InputError, match=r"unknown key op\.size\b"):
        tilesweep.run_all([*swept, "op.size=4"])
