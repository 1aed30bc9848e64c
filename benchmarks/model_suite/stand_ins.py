"""The profile of each stand-in: one build and one short run of the emulator, with no further validation."""

from dataclasses import dataclass, replace
from pathlib import Path

from model_suite.timings import Timing
from tilesweep.analysis.features import FEATURES_NAME, ModelFeatures
from tilesweep.analysis.profile import Profile
from tilesweep.compiler import cache
from tilesweep.errors import BuildError, Rejected
from tilesweep.files import write_atomically
from tilesweep.ops.matmul import MatmulPlan, Shape
from tilesweep.registry.catalog import kernel_named
from tilesweep.registry.dyn_kernel import DynKernel
from tilesweep.registry.selection import select
from tilesweep.spec.case import Case
from tilesweep.spec.target import device
from tilesweep.stages.build import build
from tilesweep.stages.profile import profile_of
from tilesweep.validation.cases import within_budget
from tilesweep.validation.run import as_built, check_cases


@dataclass(frozen=True)
class StandIn:
    timing: Timing
    kernel: DynKernel
    profile: Profile[MatmulPlan]


def stand_in(timing: Timing, kept: Path | None) -> StandIn | None:
    """None if our kernel refuses the config. Features in `kept` are used as they are."""
    target = device(timing.target)
    key = cache.digest(timing.kernel, timing.problem.to_json(), timing.target, dict(timing.settings))[:24]
    try:
        if timing.kernel is None:
            kernel, plan = select(timing.problem, target, timing.settings)
        else:
            kernel = kernel_named(timing.kernel)
            plan = kernel.plan(timing.problem, target, timing.settings)
        if kept and (kept / key / FEATURES_NAME).exists():
            return StandIn(timing, kernel, ModelFeatures.load(kept / key).profile(plan))
        profile = _counted(kernel, plan, timing.counted_k)
    except Rejected:
        return None
    if kept:
        write_atomically(kept / key / FEATURES_NAME, ModelFeatures.of(profile).to_text())
    return StandIn(timing, kernel, profile)


def _counted(kernel: DynKernel, plan: MatmulPlan, k: int | None) -> Profile[MatmulPlan]:
    binaries = build(plan)
    plan = as_built(plan, binaries)
    case = Case(kernel.reshape(plan, Shape(*plan.tile[:2], k))) if k else within_budget(kernel, plan)
    checked = check_cases("emulator", [replace(case, regions=case.regions and case.regions[:1])], binaries)
    profile, warnings = profile_of(plan, binaries, checked.counters[0], case.plan)
    if checked.failure or warnings:
        raise BuildError(checked.failure or warnings[0])
    return profile
