"""Stage 4: time a validated plan on hardware."""

from tilesweep.compiler.binary import Binary
from tilesweep.executors.base import Measurement
from tilesweep.spec.plan import Plan
from tilesweep.stages.failure import StageFailure, in_worker
from tilesweep.stages.request import Request
from tilesweep.stages.validate import timeout_for
from tilesweep.tracking.result import Status
from tilesweep.validation.cases import Case
from tilesweep.validation.run import measure_case


def benchmark(request: Request, executor: str, plan: Plan, binary: Binary) -> Measurement:
    case = Case(plan, tensor=request.tensor, seed=request.checks.seed)
    timeout = timeout_for(executor, request.checks) + request.method.seconds
    found = in_worker(executor, measure_case, case, binary, request.method, timeout=timeout)
    if found.failure:
        raise StageFailure(Status.WRONG, found.failure, error_ratio=found.error_ratio)
    assert found.measurement is not None
    found.measurement.conditions["fill"] = fill_of(case)
    return found.measurement


def fill_of(case: Case) -> str:
    """The data changes the time, so a measurement names it."""
    return "normal activations, real weights" if case.tensor else str(case.fill)
