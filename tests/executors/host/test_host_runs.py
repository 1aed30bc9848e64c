"""The host in the whole pipeline: results, faults in the worker, and how samples are taken."""

from dataclasses import replace

import numpy as np
import pytest
import threadpoolctl

import tilesweep
from support.enrolment import COMMON_STEPS
from support.host import f32, host_plan
from tilesweep.compiler.binary import HostBinary
from tilesweep.errors import InputError
from tilesweep.executors.base import TimingOptions
from tilesweep.executors.hardware import Work
from tilesweep.executors.host import HostBackend, peers
from tilesweep.executors.host.peers import numpy_baseline
from tilesweep.executors.host.sampling import MOST_COPIES, Sampler
from tilesweep.registry.catalog import kernel_named
from tilesweep.registry.host.cpu import _not_disabled
from tilesweep.registry.kernels.host_gemm import HostGemm
from tilesweep.spec.buffers import BufferSpec, Role
from tilesweep.spec.case import Case
from tilesweep.stages.build import build, build_cuda
from tilesweep.stages.pipeline import evaluate
from tilesweep.stages.plan import place
from tilesweep.stages.request import Checks, Request
from tilesweep.validation.compare import compare
from tilesweep.validation.run import make_inputs, make_job

GEMM = kernel_named("host_gemm")
QUICK = TimingOptions(seconds=0, cold=False)
SMALL = ["problem.m=70", "problem.n=100", "problem.k=256", "benchmark.seconds=0.01", "tracking.enabled=false"]


def job_for(kernel, problem, settings=None):
    plan = host_plan(kernel, problem, settings)
    inputs = make_inputs(Case(plan))
    return make_job(plan, build(plan), inputs), inputs


@pytest.mark.parametrize(
    ("overrides", "family"),
    [
        (["kernel=host_gemm"], "host_gemm"),
        pytest.param(["target=host", "problem.weights=q8_0"], "host_gemv", marks=pytest.mark.slow),
        pytest.param(["executor=host", "problem.b_layout=kn"], "host_gemm", marks=pytest.mark.slow),
    ],
)
def test_a_run_is_measured_and_nothing_is_counted(overrides, family, tmp_path):
    result = tilesweep.run([*overrides, *SMALL, "schedule.threads=2", f"output_dir={tmp_path}"])
    assert result.ok, result.reason
    assert (result.kernel, result.target, result.executor) == (kernel_named(family).name, "host", "host")
    metrics = result.metrics
    assert {key.split(".")[0] for key in metrics} == {"validate", "measured", "predicted", "plan", "problem"}
    assert result.time_us == metrics["measured.time_us"]
    assert metrics["measured.speedup"] == metrics["measured.baseline_time_us"] / metrics["measured.time_us"]
    assert result.conditions["baseline"].startswith("NumPy") and result.conditions["packing"] == "untimed"
    assert result.diagnoses == result.hints == []
    assert {"kernel.c", "kernel.so", "result.json"} <= {path.name for path in result.folder.iterdir()}


@pytest.mark.parametrize(("target", "runner"), [("host", "gpu"), ("host", "emulator"), ("h100", "host")])
def test_only_the_host_runs_the_host(target, runner):
    with pytest.raises(InputError, match=f"executor={runner} cannot run target={target}"):
        place(target, runner)


def test_with_no_compiler_the_host_says_so_and_cuda_still_builds(monkeypatch):
    monkeypatch.setenv("CC", "no-such-cc")
    result = evaluate(Request(f32(8, 8, 8), GEMM, target="host"))
    assert result.status == "build_failed" and "need a C compiler" in result.reason
    assert build_cuda(kernel_named("simt").plan(f32(8, 8, 8), place("h100", "emulator").target)).ptx


class Damaged(HostGemm):
    """Runs a statement after the real product of each block."""

    def __init__(self, statement):
        super().__init__(GEMM.kernel.isa)
        self.statement = statement

    def lower(self, order):
        plan = super().lower(order)
        source = plan.program.source.replace("tilesweep_multiply", "sound")
        source += "void tilesweep_multiply(const Arguments* x, i64 block, i64 thread) {"
        source += f"sound(x, block, thread); const i64 size = x->batch * x->m * x->k; {self.statement}; }}"
        return plan.rescheduled(program=replace(plan.program, source=source))


@pytest.mark.parametrize(
    ("statement", "status", "reason"),
    [
        ("((volatile float*)x->a)[size]", "fault", "SIG"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("((volatile float*)x->a)[-1]", "fault", "SIG"),
                ("((volatile float*)x->a)[0] = x->a[0]", "fault", "SIG"),
                ("x->out[x->batch * x->m * x->n] = 0", "fault", "wrote out of bounds, at byte"),
                ("x->out[0] += 1", "wrong", "out[0, 0]"),
                ("for (;;) {}", "timeout", "still running"),
            ]
        ),
    ],
)
def test_a_bad_kernel_is_recorded_and_the_next_run_is_clean(statement, status, reason):
    checks = Checks(timeout=3 if status == "timeout" else None)
    good = Request(f32(70, 100, 256), GEMM, target="host", timing=QUICK)
    result = evaluate(replace(good, kernel=replace(GEMM, kernel=Damaged(statement)), checks=checks))
    assert result.status == status and reason in result.reason
    assert not any(key.startswith("measured.") for key in result.metrics)
    assert evaluate(good).ok


@pytest.mark.parametrize("threads", [1, 2])
def test_the_baseline_runs_on_as_many_threads(threads, monkeypatch):
    seen = set()

    def watched(*arguments):
        seen.update(
            each["num_threads"] for each in threadpoolctl.threadpool_info() if each["user_api"] == "blas"
        )
        return numpy_baseline(*arguments)

    monkeypatch.setattr(peers, "numpy_baseline", watched)
    job, inputs = job_for(GEMM, f32(70, 100, 256), {"schedule.threads": threads})
    assert HostBackend().measure([job], QUICK)[0].metrics["measured.speedup"] > 0
    assert seen == {threads}
    assert not compare(job, inputs).failure


@pytest.mark.parametrize("step", [*COMMON_STEPS, "silu", {"leaky_relu": 0.25}], ids=str)
def test_the_baseline_computes_the_same_thing(step):
    plan = host_plan(GEMM, f32(5, 21, 32, 2, b_layout="kn" if "relu" in step else "nk", epilogue=[step]))
    inputs = make_inputs(Case(plan))
    job = make_job(plan, {plan.program: HostBinary(b"", "", "none")}, inputs)
    baseline = numpy_baseline(plan, job.arrays, "any")
    baseline.bind(baseline.arrays)()
    assert not compare(job, inputs).failure


@pytest.mark.parametrize(("cache_bytes", "copies"), [(None, 1), (20_000, 10), (2**20, MOST_COPIES)])
def test_cold_samples_rotate_through_twice_the_cache(cache_bytes, copies):
    order = []

    def bind(arrays):
        return lambda: order.append((arrays["x"].ctypes.data, arrays["scratch"].ctypes.data))

    arrays = {"x": np.zeros(4000, np.uint8), "scratch": np.zeros(10**6, np.uint8)}
    sampler = Sampler(
        Work("probe", (BufferSpec("scratch", "uint8", (10**6,), Role.WORKSPACE),), arrays, bind), cache_bytes
    )
    while len(order) < 2 * copies:
        before = len(order)
        assert sampler() > 0
        assert copies != MOST_COPIES or len(order) - before <= copies  # none twice after one eviction
    assert len(set(order[:copies])) == copies and order[:copies] == order[copies : 2 * copies]
    assert len({scratch for _, scratch in order}) == 1
    assert sampler.last_arrays["x"].ctypes.data == order[-1][0]


@pytest.mark.parametrize(
    ("disabled", "left"),
    [
        ("", "avx2 avx512f avx512vnni"),
        ("X86_V4", "avx2"),
        ("AVX512VNNI", "avx2 avx512f"),
        ("X86_V3,AVX512F", ""),
    ],
)
def test_numpys_variable_takes_instructions_away(monkeypatch, disabled, left):
    monkeypatch.setenv("NPY_DISABLE_CPU_FEATURES", disabled)
    assert _not_disabled(["avx2", "avx512f", "avx512vnni"]) == tuple(left.split())
