"""The time model's ranking of candidates that have not been built, from which a search starts."""

from collections.abc import Callable
from typing import Any

from tilesweep.analysis.features import ModelFeatures
from tilesweep.analysis.host.model import predict_host
from tilesweep.analysis.matmul.what_if import what_if
from tilesweep.errors import InputError
from tilesweep.ops.matmul import MatmulPlan
from tilesweep.spec.target import Cpu
from tilesweep.stages.advise import host_for
from tilesweep.tuning.candidates import Candidate, CandidatePlanner
from tilesweep.tuning.trials import Trial


def predictor(planner: CandidatePlanner, base: Trial) -> Callable[[Candidate], float | None] | None:
    """None where there is no model: the plan of a user's kernel does not show what its defines do."""
    known = planner.plan(base.candidate.values)
    if planner.is_custom or not isinstance(known, MatmulPlan) or not base.result.ok or not base.result.folder:
        return None

    def on_host(candidate: Candidate) -> float | None:
        plan = planner.plan(candidate.values)
        host = host_for(planner.kernel(candidate.values), planner.request, [])
        return predict_host(plan, host).time_us if host and isinstance(plan, MatmulPlan) else None

    if isinstance(planner.target, Cpu):
        return on_host
    try:
        profile: Any = ModelFeatures.load(base.result.folder).profile(known)
    except InputError:
        return None

    def predict(candidate: Candidate) -> float | None:
        """What was counted of one kernel says nothing of another."""
        plan = planner.plan(candidate.values)
        assert isinstance(plan, MatmulPlan)
        return what_if(profile, plan).time_us if plan.kernel == known.kernel else None

    return predict
