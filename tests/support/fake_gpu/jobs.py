"""Small jobs for the GPU executor's tests."""

from dataclasses import replace

import numpy as np

from tilesweep.compiler.nvrtc import compile_cuda
from tilesweep.executors.base import Job
from tilesweep.ops.matmul import Problem
from tilesweep.registry.catalog import kernel_named
from tilesweep.spec.buffers import BufferSpec, Pointer, Role
from tilesweep.spec.case import Case
from tilesweep.spec.schedule import Launch
from tilesweep.spec.settings import Settings
from tilesweep.spec.target import DEVICES
from tilesweep.stages.build import build
from tilesweep.validation.run import make_inputs, make_job

OUT = BufferSpec("out", "float32", (5,), Role.OUTPUT)


def product_job(kernel, problem, settings=None):
    """A registered kernel's job, and the inputs to compare its output with."""
    plan = kernel_named(kernel).plan(problem, DEVICES["h100"], Settings(settings))
    inputs = make_inputs(Case(plan))
    return make_job(plan, build(plan), inputs), inputs


def toy_job(body, parameters="float* out", args=None, buffers=(OUT,), shared_bytes=0, problem=None):
    """One thread that runs `body`. Its buffers start as ones."""
    source = f'struct Map {{ char bytes[128]; }}; extern "C" __global__ void toy({parameters}) {{ {body} }}'
    binary = compile_cuda(source, ["toy"], "sm_90")
    launch = Launch(
        "toy", (1, 1, 1), (1, 1, 1), shared_bytes, args or tuple(Pointer(b.name) for b in buffers)
    )
    plan = kernel_named("simt").plan(Problem.of(1, 5, 1, dtype="f32"), DEVICES["h100"])
    plan = replace(plan, kernel="toy", op=problem or plan.problem).rescheduled(None, buffers, (launch,))
    return Job(plan, {plan.program: binary}, {spec.name: np.ones(spec.shape, spec.dtype) for spec in buffers})
