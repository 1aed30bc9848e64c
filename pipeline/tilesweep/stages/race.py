"""Timing several plans of one problem in turns, so that drift touches all alike."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from tilesweep.compiler.binary import Binary
from tilesweep.executors.base import HardwareExecutor, Measurement, Method
from tilesweep.executors.opening import open_executor
from tilesweep.spec.plan import Plan
from tilesweep.stages.benchmark import fill_of
from tilesweep.stages.build import build
from tilesweep.stages.failure import StageFailure, in_worker
from tilesweep.stages.request import Request
from tilesweep.stages.validate import timeout_for
from tilesweep.tracking.result import Status
from tilesweep.validation.cases import Case
from tilesweep.validation.inputs import make_inputs, make_job
from tilesweep.validation.run import verdict_on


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
    # What is generated depends on the plan only through its precision.
    inputs = {p: make_inputs(case) for p, case in {case.plan.precision: case for case in cases}.items()}
    pairs = zip(cases, binaries, strict=True)
    jobs = [make_job(case.plan, binary, inputs[case.plan.precision]) for case, binary in pairs]
    measurements = cast(HardwareExecutor, open_executor(executor)).measure_together(jobs, method)
    for job in jobs:
        if failure := verdict_on(job, inputs[job.plan.precision], full=False).failure:
            return f"after repeated launches, {failure}"
    return measurements
