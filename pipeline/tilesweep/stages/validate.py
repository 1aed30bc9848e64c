"""Stage 3: validate the binary. Nothing is timed or ranked before it passes."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

from tilesweep.analysis.profile import Profile
from tilesweep.compiler.binary import Binaries
from tilesweep.emulator import Counters
from tilesweep.errors import InputError, Rejected
from tilesweep.executors.opening import worker_for
from tilesweep.ops.arrays import Array
from tilesweep.ops.matmul.fp4 import usual_loss
from tilesweep.registry.dyn_kernel import DynKernel
from tilesweep.spec.case import Case, StoredWeights
from tilesweep.spec.joined import JoinedPlan
from tilesweep.spec.plan import Plan
from tilesweep.spec.tile_map import Sizes
from tilesweep.spec.types import WeightFormat
from tilesweep.stages.build import build
from tilesweep.stages.case_builds import CaseBuilds
from tilesweep.stages.failure import StageFailure, in_worker, passed
from tilesweep.stages.plan import Placement
from tilesweep.stages.profile import disassemble_ahead, profile_of
from tilesweep.stages.request import Checks, Request
from tilesweep.tracking.result import Status
from tilesweep.validation.cases import derived_cases, describe, is_too_large, within_budget
from tilesweep.validation.joined import check_joined
from tilesweep.validation.requested import TOO_LARGE_A_REFERENCE, check_requested
from tilesweep.validation.run import Checked, as_built, check_cases, compared_corners, compares_everything

# Seconds. The emulator has its own step limit, which stops an endless kernel long before this.
_EMULATOR_TIMEOUT = 900.0
_HARDWARE_TIMEOUT = 120.0
_FULL_TIMEOUT = 7 * 24 * 3600.0
_LANES = 2


@dataclass
class Validation:
    profile: Profile | None  # None on the host, which has nothing to count or predict from
    metrics: dict[str, float]
    coverage: str
    warnings: list[str] = field(default_factory=list)
    outputs: dict[str, Array] = field(default_factory=dict)  # of a joined plan, if all of it was checked
    requested: Profile | None = None  # from blocks of the problem as asked, if `profile` is of a shrunken one


def start_workers(placement: Placement) -> None:
    """So that their imports overlap the build."""
    for lane in range(_LANES if placement.emulates else 0):
        worker_for("emulator", lane).start(preload=check_requested.__module__)
    worker_for(placement.executor).start(preload=check_requested.__module__)


def timeout_for(executor: str, checks: Checks) -> float:
    usual = _EMULATOR_TIMEOUT if executor == "emulator" else _HARDWARE_TIMEOUT
    return checks.timeout or (_FULL_TIMEOUT if checks.full else usual)


def validate(
    request: Request, placement: Placement, kernel: DynKernel, plan: Plan, binaries: Binaries
) -> Validation:
    """On small shapes that meet the edges of the plan's tiles, and at its own sizes."""
    validator = _ByShapes(request, placement, kernel, as_built(plan, binaries), binaries)
    with ThreadPoolExecutor(1) as beside:
        beside.submit(disassemble_ahead, binaries)
        validation = validator.validate(placement.emulates)
    validation.metrics["validate.shapes"] = validator.shapes + 1
    if placement.emulates:
        validation.profile, warnings = profile_of(
            validator.plan, binaries, validator.counted, validator.own.plan
        )
        validation.warnings += warnings
        if validator.counted and validator.requested:
            validation.requested = validation.profile.recounted(validator.requested)
    return validation


class Validator:
    """The emulator, then the hardware. As it stands, it runs a joined plan at its own sizes, task by task."""

    def __init__(self, request: Request, placement: Placement, plan: Plan) -> None:
        self.request, self.checks, self.placement, self.plan = request, request.checks, placement, plan
        self.runs: list[Checked] = []
        self.warnings: list[str] = []

    def validate(self, emulate: bool) -> Validation:
        covered, gap, placement = [], "", self.placement
        for executor in dict.fromkeys([*["emulator"] * emulate, placement.executor]):
            try:
                coverage, gap = self.on(executor)
                covered.append(f"{executor}: {coverage}")
            except StageFailure as failure:
                if failure.status is not Status.UNCHECKED or executor == placement.executor:
                    raise
                self.warnings.append(f"The emulator's race checks and counters were skipped: {failure}")
        self.note_gap(self.plan, gap)
        metrics = {
            "validate.error_ratio": max(found.error_ratio for found in self.runs),
            "validate.requested_size": int(not gap),
        }
        for loss in (found.format_loss for found in self.runs if found.format_loss is not None):
            metrics["validate.format_loss"] = loss
        for kernel, narrow in _quantising_to_fp4(self.plan):
            loss = usual_loss(narrow)
            metrics["validate.activation_loss"] = max(loss, metrics.get("validate.activation_loss", 0))
            self.warnings.append(
                f"{kernel} quantises activations to {narrow}, which changes normal ones by {loss:.1%} "
                "(relative RMS). Validation allows for that; kernel=mma takes f16 and bf16 as they are"
            )
        if unknown := max(found.unknown for found in self.runs):
            self.warnings.append(
                f"{unknown} elements were not compared, since the inputs make them NaN or infinite"
            )
        # Each finding once, and each waiver, used or not.
        launched = (each for found in self.runs for job in found.counters for each in job)
        hazards = sum((Counters(findings=x.findings, waivers=x.waivers) for x in launched), Counters())
        warnings = self.warnings + hazards.warnings
        return Validation(None, metrics, "; ".join(covered), warnings, self.runs[-1].outputs)

    def on(self, executor: str) -> tuple[str, str]:
        """What it covered, and why the problem was not run at its own size, if it was not."""
        full = self.checks.full and executor == self.placement.executor
        found = self.call(executor, check_joined, self.seeded(Case(self.plan)), build(self.plan), full)
        return found.coverage, found.gap

    def seeded(self, case: Case) -> Case:
        emulation = replace(case.emulation, strict=self.checks.strict)
        return replace(case, seed=self.checks.seed, emulation=emulation)

    def call(self, executor: str, check: Callable[..., Checked], *arguments: Any, lane: int = 0) -> Checked:
        timeout = timeout_for(executor, self.checks)
        self.runs.append(found := passed(in_worker(executor, check, *arguments, timeout=timeout, lane=lane)))
        return found

    def note_gap(self, plan: Plan, gap: str) -> None:
        reason = f"{plan.op.sizes} was not checked at its size: {gap}. validate.full=true runs it whole"
        if gap and self.checks.strict:
            raise StageFailure(Status.UNCHECKED, reason, metrics={"validate.requested_size": 0})
        self.warnings += [reason] * bool(gap)


class _ByShapes(Validator):
    def __init__(
        self, request: Request, placement: Placement, kernel: DynKernel, plan: Plan, binaries: Binaries
    ) -> None:
        super().__init__(request, placement, plan)
        self.kernel, self.builds = kernel, CaseBuilds(binaries)
        self.derived = self.builds.buildable(derived_cases(kernel, plan), self.warnings)
        self.further = [_plan_for(request, kernel, plan, shape) for shape in self.checks.shapes]
        self.shapes = len(self.derived) + len(self.further)
        self.own = replace(self._affordable(plan), tensor=request.tensor)
        self.counted: Sequence[Counters] = ()  # by launch, of `own`
        self.requested: Sequence[Counters] = ()  # of the problem's own blocks, if it had to be shrunk
        self._has_failed = False  # on a small shape, after which the longest run is spared

    def on(self, executor: str) -> tuple[str, str]:
        how, gap = self._emulate() if executor == "emulator" else self._run_whole(executor)
        return f"{self.shapes} other shapes, and {self.plan.op.sizes} {how}", gap

    def _emulate(self) -> tuple[str, str]:
        # Both lanes finish before either failure is raised, and a small shape's is the easier to read.
        with ThreadPoolExecutor(1) as beside:
            large = beside.submit(self._emulate_own)
            try:
                self._run("emulator", self.derived)
            except KeyboardInterrupt:
                worker_for("emulator", 1).stop()
                raise
            except StageFailure:
                self._has_failed = True
                raise
        counted, how, gap = large.result()
        for each in self.further:
            self._run("emulator", [case := self._affordable(each)])
            if case.plan.op != each.op and not self.placement.measures:
                self.note_gap(each, self._sample(each).gap)
        self.counted = counted
        return how, gap

    def _emulate_own(self) -> tuple[Sequence[Counters], str, str]:
        plan, own, tensor = self.plan, self.own, self.request.tensor
        if is_too_large(own) and not self.checks.full and not (found := self._sample(plan, tensor)).gap:
            self.own, counters = Case(plan), found.counters[0]
            return () if any(each.cut_short for each in counters) else counters, found.coverage, ""
        counters = self._run("emulator", _with_other_fills(own), 1)[0].counters[0]
        if own.plan.op == plan.op or self._has_failed:
            return counters, describe(own), ""
        # A GPU will run it whole, but only the emulator sees races and stray accesses.
        if (found := self._sample(plan, tensor)).gap:
            return counters, f"shrunk to {own.plan.op.sizes}", found.gap
        self.requested = found.counters[0]
        return counters, found.coverage, ""

    def _run_whole(self, executor: str) -> tuple[str, str]:
        self._run(executor, self.derived)
        own = _with_other_fills(Case(self.plan, tensor=self.request.tensor))
        for case in (*own, *map(Case, self.further)):
            self._run(executor, [case])
        if compares_everything(self.plan.op, self.checks.full):
            return "in full", ""
        if compared_corners(self.plan.op):
            return "compared at its corners", ""
        return "run but not compared", TOO_LARGE_A_REFERENCE

    def _affordable(self, plan: Plan) -> Case:
        is_whole = self.checks.full and not self.placement.measures
        return Case(plan) if is_whole else within_budget(self.kernel, plan)

    def _sample(self, plan: Plan, tensor: StoredWeights | None = None) -> Checked:
        """Of a problem that had to be shrunk."""
        cases = _with_other_fills(Case(plan, tensor=tensor))
        # With a tiling of ours the arithmetic is the same at every size, and the shrunken runs saw it.
        (found,) = self._run("emulator", cases[: 1 if plan.choices.tiling else None], 1, sampled=True)
        return found

    def _run(
        self, executor: str, cases: Sequence[Case], lane: int = 0, sampled: bool = False
    ) -> list[Checked]:
        check = check_requested if sampled else functools.partial(check_cases, full=self.checks.full)
        groups = self.builds.grouped([*map(self.seeded, cases)])
        try:
            return [self.call(executor, check, *each, lane=lane) for each in groups]
        except StageFailure as failure:
            # Only on the small shapes does a spent budget mean an endless loop.
            if failure.status is Status.TIMEOUT and executor == "emulator" and cases is not self.derived:
                failure.status = Status.UNCHECKED
            raise


def _quantising_to_fp4(plan: Plan) -> list[tuple[str, WeightFormat]]:
    """Each such kernel of the plan, with its format."""
    plans = [x.plan for task in plan.tasks for x in task.members] if isinstance(plan, JoinedPlan) else [plan]
    return sorted({(x.kernel, x.precision.fp4_activations) for x in plans if x.precision.fp4_activations})


def _with_other_fills(case: Case) -> list[Case]:
    """The case, and then it or one of its tiles on the data that shows what the first fill hides."""
    fills, regions = case.plan.op.fills(case.plan)[1:], case.regions and case.regions[-1:]
    return [case, *(replace(case, fill=fill, tensor=None, regions=regions) for fill in fills)]


def _plan_for(request: Request, kernel: DynKernel, plan: Plan, shape: Sizes) -> Plan:
    """The same binary if it takes the shape; else the user's settings, planned anew for that shape."""
    try:
        if all(size % unit == 0 for size, unit in zip(shape, plan.granule, strict=True)):
            return kernel.reshape(plan, shape)
        other: Plan = kernel.plan(plan.op.resized(shape), plan.target, request.settings)
        return other
    except InputError as error:
        raise Rejected(f"validate.shapes has {shape}, but {error}") from None
