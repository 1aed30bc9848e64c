"""Running cases on an executor and judging them. This is what a worker process does."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, cast

import numpy as np

from tilesweep.compiler.binary import Binary
from tilesweep.executors.base import ExecutionFault, HardwareExecutor, Job, Measurement, Method
from tilesweep.executors.opening import open_executor
from tilesweep.spec.problem import Shape
from tilesweep.validation.cases import Case, corners
from tilesweep.validation.compare import WORST_RATIO, Verdict, compare
from tilesweep.validation.inputs import Inputs, make_inputs, make_job

if TYPE_CHECKING:
    from tilesweep.emulator import Counters

# Hardware runs every problem whole. Beyond this many multiply-adds, the reference covers only corner tiles.
_REFERENCE_PRODUCTS = 2**33
_REFERENCE_TILE = Shape(512, 512, 1, 1)


@dataclass
class Findings:
    error_ratio: float = 0.0
    failure: str = ""  # of the first case that gave a wrong answer
    counters: "list[tuple[Counters, ...]]" = field(default_factory=list)  # by case, then by launch
    format_loss: float | None = None
    measurement: Measurement | None = None


def check_cases(executor: str, cases: Sequence[Case], binary: Binary, full: bool = False) -> Findings:
    """Raises ExecutionFault, with the case named, if a kernel does something illegal."""
    inputs = [make_inputs(case) for case in cases]
    jobs = [make_job(case.plan, binary, data, case.regions) for case, data in zip(cases, inputs, strict=True)]
    try:
        findings = Findings(counters=open_executor(executor).run(jobs))
    except ExecutionFault as fault:
        raise ExecutionFault(fault.kind, f"{fault} (on {cases[fault.job]})", fault.job) from None
    for case, job, data in zip(cases, jobs, inputs, strict=True):
        verdict = verdict_on(job, data, full)
        findings.error_ratio = max(findings.error_ratio, verdict.error_ratio)
        if verdict.failure and not findings.failure:
            findings.failure = f"{verdict.failure} (on {case})"
    if losses := [loss for data in inputs for loss in data.format_losses]:
        findings.format_loss = float(np.mean(losses))
    return findings


def measure_case(executor: str, case: Case, binary: Binary, method: Method) -> Findings:
    """Time a case that has passed, then check it again: state left by one launch can spoil the next."""
    inputs = make_inputs(case)
    job = make_job(case.plan, binary, inputs)
    measurement = cast(HardwareExecutor, open_executor(executor)).measure(job, method)
    verdict = verdict_on(job, inputs, full=False)
    failure = verdict.failure and f"after repeated launches, {verdict.failure}"
    return Findings(verdict.error_ratio, failure, measurement=measurement)


def compares_everything(shape: Shape, full: bool) -> bool:
    return full or math.prod(shape) <= _REFERENCE_PRODUCTS


def verdict_on(job: Job, inputs: Inputs, full: bool) -> Verdict:
    shape = job.plan.problem.shape
    if job.regions is not None or compares_everything(shape, full):
        return compare(job, inputs, job.regions)
    out = job.arrays["out"]
    if out.dtype.kind not in "iu" and (unwritten := np.count_nonzero(np.isnan(out))):
        return Verdict(WORST_RATIO, f"{unwritten} of {out.size} elements of out are NaN")
    return compare(job, inputs, corners(shape, _REFERENCE_TILE))
