"""Stage 5: the predicted time, and what to change next."""

import functools

from tilesweep.analysis.diagnoses import diagnose
from tilesweep.analysis.features import FEATURES_NAME, ModelFeatures
from tilesweep.analysis.host.advice import advise_host
from tilesweep.analysis.host.constants import HOST_CONSTANTS
from tilesweep.analysis.host.model import Host
from tilesweep.analysis.listing import annotated_source
from tilesweep.analysis.matmul.advice import advise_gpu
from tilesweep.analysis.metrics import plan_metrics, profile_metrics
from tilesweep.analysis.profile import Profile
from tilesweep.compiler.binary import Binaries
from tilesweep.errors import BuildError
from tilesweep.executors.host.peaks import Peaks, measure_peaks, stored_peaks
from tilesweep.ops.matmul import MatmulPlan
from tilesweep.registry.dyn_kernel import DynKernel
from tilesweep.registry.host.code import HostCode, InstructionSet
from tilesweep.spec.plan import Plan
from tilesweep.spec.target import Cpu
from tilesweep.stages.failure import StageFailure, in_worker
from tilesweep.stages.request import Request
from tilesweep.stages.validate import Validation
from tilesweep.tracking.descriptions import LISTING_NAME
from tilesweep.tracking.result import Result

_TIMEOUT = 120


def advise(
    request: Request,
    kernel: DynKernel,
    plan: Plan,
    binaries: Binaries,
    validation: Validation,
    result: Result,
) -> dict[str, str]:
    """Into the result; it gives the files that go beside it. Any CUDA kernel is diagnosed."""
    if (profile := validation.profile) is None:
        result.metrics |= plan_metrics(plan)
        if isinstance(plan, MatmulPlan) and (host := host_for(kernel, request, result.warnings)):
            predicted, result.advice = advise_host(kernel, request.settings, plan, host)
            result.metrics |= predicted
        return {}
    result.metrics |= profile_metrics(profile)
    counted = validation.requested or profile
    result.advice = diagnoses = diagnose(counted, binaries, kernel.kernel.space(plan.op, plan.target))
    if isinstance(profile.plan, MatmulPlan):  # the decisions are about a K loop
        measured = result.metrics.get("measured.time_us")
        result.advice += advise_gpu(
            kernel, request.settings, Profile(profile.plan, profile.launches), measured
        )
    return {
        LISTING_NAME: annotated_source(counted, diagnoses),
        FEATURES_NAME: ModelFeatures.of(profile).to_text(),
    }


def host_for(kernel: DynKernel, request: Request, warnings: list[str]) -> Host | None:
    """None if the model does not cover the kernel, or if the peaks cannot be measured, which it warns of."""
    if not isinstance(kernel.kernel, HostCode):
        return None
    peaks = _peaks(kernel.kernel.isa)
    if isinstance(peaks, str):
        warnings.append(f"no advice, since this CPU's peak rates could not be measured: {peaks}")
        return None
    return Host(kernel.kernel.isa, peaks, HOST_CONSTANTS, request.timing.cold)


@functools.cache
def _peaks(isa: InstructionSet) -> Peaks | str:
    """Or why there are none."""
    try:
        return stored_peaks(isa) or in_worker(Cpu.platform, measure_peaks, isa, timeout=_TIMEOUT)
    except (StageFailure, BuildError) as failure:
        return str(failure)
