"""Timing several plans of one problem in turns, so that drift touches all alike."""

from collections.abc import Sequence
from dataclasses import replace

from tilesweep.compiler.binary import Binary
from tilesweep.executors.base import Job, Measurement, Method
from tilesweep.executors.opening import open_executor
from tilesweep.executors.timing import Conditions, device_lock, measurement, take_turns
from tilesweep.formats.panels import Panels
from tilesweep.registry.host.cpu import this_cpu
from tilesweep.spec.buffers import Role
from tilesweep.spec.plan import Plan
from tilesweep.stages.benchmark import fill_of
from tilesweep.stages.build import build
from tilesweep.stages.failure import StageFailure, in_worker
from tilesweep.stages.request import Request
from tilesweep.stages.validate import timeout_for
from tilesweep.tracking.result import Status
from tilesweep.validation.cases import Case
from tilesweep.validation.inputs import make_inputs, make_job
from tilesweep.validation.run import _verdict


def race(request: Request, executor: str, plans: Sequence[Plan], baseline: bool = False) -> list[Measurement]:
    """Each plan has passed validation, and gets the request's time cap. All are checked again afterwards.

    Raises StageFailure if any of them fails.
    """
    cases = [Case(plan, tensor=request.tensor, seed=request.checks.seed) for plan in plans]
    method = request.method
    method = replace(method, seconds=method.seconds * len(plans), baseline=baseline and method.baseline)
    timeout = timeout_for(executor, request.checks) * len(plans) + method.seconds
    found = in_worker(executor, _race, cases, [build(plan) for plan in plans], method, timeout=timeout)
    if isinstance(found, str):
        raise StageFailure(Status.WRONG, found)
    for each in found:
        each.conditions["fill"] = fill_of(cases[0])
    return found


def _race(
    executor: str, cases: Sequence[Case], binaries: Sequence[Binary], method: Method
) -> list[Measurement] | str:
    """In the worker. Text says what was wrong."""
    from tilesweep.executors.gpu import GpuExecutor

    # What is generated depends on the plan only through its precision.
    inputs = {p: make_inputs(case) for p, case in {case.plan.precision: case for case in cases}.items()}
    pairs = zip(cases, binaries, strict=True)
    jobs = [make_job(case.plan, binary, inputs[case.plan.precision]) for case, binary in pairs]
    opened = open_executor(executor)
    together = opened.measure_together if isinstance(opened, GpuExecutor) else _on_host
    measurements = together(jobs, method)
    for job in jobs:
        if failure := _verdict(job, inputs[job.plan.precision], full=False).failure:
            return f"after repeated launches, {failure}"
    return measurements


def _on_host(jobs: Sequence[Job], method: Method) -> list[Measurement]:
    """The baseline has as many threads as the first job, and stands only beside jobs with that many."""
    from tilesweep.executors.host.peers import blas_threads, numpy_baseline
    from tilesweep.executors.host.work import Sampler, Work

    cpu, threads = this_cpu(), jobs[0].plan.main_launch.threads
    with blas_threads(threads) as blas, device_lock(cpu.name):
        works = [Work.of(job) for job in jobs]
        peer = numpy_baseline(jobs[0], blas) if method.baseline and blas else None
        cache_bytes = cpu.last_cache_bytes if method.cold else None
        samplers = {work: Sampler(work, cache_bytes) for work in (*works, peer) if work}
        timings = take_turns(samplers, method)

    measurements = []
    for job, work in zip(jobs, works, strict=True):
        plan = job.plan
        for spec in plan.buffers:
            if spec.role is not Role.INPUT:
                job.arrays[spec.name][...] = samplers[work].last_arrays[spec.name]
        baseline = (peer.name, timings[peer]) if peer and plan.main_launch.threads == threads else None
        found = measurement(plan.problem, timings[work], Conditions(cpu.model, method.cold), baseline)
        found.conditions["packing"] = "untimed" if isinstance(plan.packings[1], Panels) else "timed"
        measurements.append(found)
    return measurements
