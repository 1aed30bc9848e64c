"""One request through every stage but the last: plan, build, validate, benchmark, advise."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from tilesweep import dependencies
from tilesweep.analysis.excerpts import CitedSource
from tilesweep.errors import BuildError, InputError
from tilesweep.files import write_atomically
from tilesweep.registry.dyn_kernel import DynKernel
from tilesweep.spec.plan import Plan
from tilesweep.stages.advise import advise
from tilesweep.stages.benchmark import measure_interleaved
from tilesweep.stages.build import build
from tilesweep.stages.describe import new_result
from tilesweep.stages.failure import StageFailure
from tilesweep.stages.plan import Placement, make_plan, place
from tilesweep.stages.request import Request
from tilesweep.stages.resume import build_digest, still_holds
from tilesweep.stages.validate import start_workers, validate
from tilesweep.tracking.descriptions import LISTING_NAME
from tilesweep.tracking.result import Result, Status
from tilesweep.validation.hints import precision_hint, type_hint

_SOURCE_FILES = {"triton": "kernel.py", "ptx": "kernel.ptx"}


@dataclass
class Run:
    """A planned request. Its result is `rejected` if there is no plan, and else not yet final."""

    request: Request
    placement: Placement
    result: Result
    planned: tuple[DynKernel, Plan] | None = None
    stages: "Callable[[Run], None] | None" = None  # those after planning; they fill in the result
    files: dict[str, str | bytes] = field(default_factory=dict)

    def repeats(self, earlier: Result) -> bool:
        """Whether running it would only repeat that result."""
        return still_holds(earlier, self.result, self.request, self.planned[1] if self.planned else None)


def prepare(request: Request) -> Run:
    """Plan, which takes milliseconds. Raises InputError only if the request has nowhere to run."""
    placement = place(request.target, request.executor)
    try:
        kernel, plan = make_plan(request, placement.target)
    except InputError as refusal:
        result = new_result(request, placement, None)
        result.status, result.reason = Status.REJECTED, str(refusal)
        return Run(request, placement, result)
    return Run(request, placement, new_result(request, placement, plan), (kernel, plan), _kernel_stages)


def execute(run: Run, folder: Path | None = None) -> Result:
    """Whatever a kernel does is the result's outcome, never an exception. Then it is saved."""
    result = run.result
    try:
        if run.stages is not None:
            start_workers(run.placement)
            if built := build_digest(run.request, run.planned[1] if run.planned else None):
                result.provenance["build_digest"] = built
            with dependencies.recording(result.dependencies):
                run.stages(run)
    except InputError as refusal:
        result.status, result.reason = Status.REJECTED, str(refusal)
    except BuildError as error:
        result.status, result.reason = Status.BUILD_FAILED, str(error)
        run.files["build.log"] = error.log
    except StageFailure as failure:
        result.status, result.reason = failure.status, str(failure)
        result.metrics |= failure.metrics
    if result.status.is_failure and run.planned:
        cited = CitedSource(run.planned[1].schedule.programs, f"{result.status}: {result.reason}")
        result.excerpt, run.files[LISTING_NAME] = cited.excerpt(), cited.listing()
    if folder is not None:
        for name, content in run.files.items():
            write_atomically(folder / name, content)
        result.save(folder)  # last, so that a folder with a result has everything
    return result


def evaluate(request: Request, folder: Path | None = None) -> Result:
    return execute(prepare(request), folder)


def _kernel_stages(run: Run) -> None:
    assert run.planned is not None
    request, placement, result, (kernel, plan) = run.request, run.placement, run.result, run.planned
    name = _SOURCE_FILES.get(plan.program.compiler, "kernel.cu")
    run.files[name if placement.emulates else plan.program.filename] = plan.program.source
    binary = (binaries := build(plan))[plan.program]
    run.files |= binary.files()
    result.provenance["compiler"] = binary.compiler

    try:
        validation = validate(request, placement, kernel, plan, binaries)
    except StageFailure as failure:
        may_be_mistyped = failure.status is Status.WRONG or failure.kind in ("out_of_bounds", "misaligned")
        hint = type_hint(plan, binary) if may_be_mistyped else ""
        if hint := hint or precision_hint(plan, failure.metrics.get("validate.error_ratio", math.inf)):
            failure.args = (f"{failure}. {hint}",)
        raise
    result.coverage, result.warnings = validation.coverage, validation.warnings
    result.metrics |= validation.metrics
    if placement.measures:
        (measurement,) = measure_interleaved(request, placement.executor, [plan], baseline=True)
        result.metrics |= measurement.metrics
        result.conditions = measurement.conditions
        result.warnings += measurement.warnings
    run.files |= advise(request, kernel, plan, binaries, validation, result)
