"""Running host kernels from a test."""

import pytest

from tilesweep.ops.matmul import Problem
from tilesweep.registry.catalog import kernels_for
from tilesweep.registry.host.cpu import this_cpu
from tilesweep.spec.settings import Settings
from tilesweep.spec.target import Cpu
from tilesweep.stages.build import build
from tilesweep.validation.cases import derived_cases
from tilesweep.validation.run import check_cases

CPU = this_cpu()
HOST_KERNELS = [kernel for kernel in kernels_for("matmul") if kernel.kernel.platform == Cpu.platform]


def runnable(kernel, *values, marks=()):
    """A parameter set that is skipped, with the reason, on a CPU that lacks the kernel's instructions."""
    skip = pytest.mark.skipif(not kernel.is_supported_here(), reason=f"{kernel} needs {kernel.requirement}")
    return pytest.param(kernel, *values, marks=[skip, *marks])


def f32(m, n, k, batch=1, **more):
    return Problem.of(m, n, k, batch, dtype="f32", **more)


def host_plan(kernel, problem, settings=None):
    return kernel.plan(problem, CPU, Settings(settings))


def built_for(cases, plan):
    """A test may have edited the plan's source, which its derived cases still have as it was."""
    binaries = build(plan)
    return binaries | {case.plan.program: binaries[plan.program] for case in cases}


def check_derived_shapes(kernel, plan):
    """Between guard pages, in this process."""
    cases = derived_cases(kernel, plan)
    findings = check_cases("host", cases, built_for(cases, plan))
    assert len(cases) >= 10
    assert not findings.failure, f"{findings.failure} with {plan.choices}"
