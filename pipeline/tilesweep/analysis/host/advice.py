"""A matmul on the host: a predicted time, and what to change next. It plans, and never compiles."""

import functools

from tilesweep.analysis.host.model import Host, HostPrediction, predict_host
from tilesweep.analysis.host.rules import HOST_RULES, HostEvidence
from tilesweep.analysis.matmul.adviser import Adviser
from tilesweep.ops.matmul import MatmulPlan
from tilesweep.registry.dyn_kernel import DynKernel
from tilesweep.spec.advice import Advice
from tilesweep.spec.decisions import CodeGenDecision
from tilesweep.spec.settings import Settings

_LEAST_GAIN = 0.1  # measurement confirms too few of the smaller ones


def advise_host(
    kernel: DynKernel, settings: Settings, plan: MatmulPlan, host: Host
) -> tuple[dict[str, float], list[Advice]]:
    """The `predicted.*` metrics, and decisions, best first."""
    prediction = predict_host(plan, host)
    adviser = Adviser(kernel, settings, plan, prediction.time_us, lambda x: predict_host(x, host).time_us)

    @functools.cache
    def predict_with(decision: CodeGenDecision) -> HostPrediction | None:
        changed = adviser.plan_with(decision)
        return predict_host(changed, host) if changed else None

    space = kernel.kernel.space(plan.problem, plan.target)
    case = HostEvidence(plan, host, prediction, space, predict_with)
    options = adviser.options((rule(case) for rule in HOST_RULES), _LEAST_GAIN)
    metrics = {"predicted.time_us": prediction.time_us, "predicted.error": prediction.error}
    return metrics, [adviser.advice(each, str(prediction.bottleneck), prediction.error) for each in options]
