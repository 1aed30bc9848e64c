"""A matmul on a GPU: what to change next, and why. It plans, and never compiles or emulates."""

import itertools
import math

from tilesweep.analysis.matmul.adviser import Adviser
from tilesweep.analysis.matmul.geometry import MatmulGeometry, MatmulProfile
from tilesweep.analysis.matmul.hints import derive_hints
from tilesweep.analysis.matmul.removals import REMOVALS
from tilesweep.analysis.matmul.rules import RULES, Evidence
from tilesweep.analysis.matmul.trust import is_withheld
from tilesweep.analysis.matmul.what_if import what_if
from tilesweep.analysis.model import predict
from tilesweep.ops.matmul import MatmulPlan
from tilesweep.registry.dyn_kernel import DynKernel
from tilesweep.spec.advice import Advice
from tilesweep.spec.decisions import UseLargerTiles
from tilesweep.spec.hints import TileOperation
from tilesweep.spec.settings import Settings


def advise_gpu(
    kernel: DynKernel,
    settings: Settings,
    profile: MatmulProfile,
    measured_time_us: float | None,
    withhold: bool = True,
) -> list[Advice]:
    """Decisions, best first, and then hints. Only a benchmark asks for withheld decisions too."""

    def time_of(plan: MatmulPlan) -> float:
        """Infinite if the plan would spill more: how much a spill costs is too uncertain to advise on."""
        if withhold and is_withheld(profile, plan):
            return math.inf
        time_us, resources = what_if(profile, plan)
        return math.inf if resources.spill_bytes > profile.main.resources.spill_bytes else time_us

    prediction = predict(profile)
    case = Evidence(profile, MatmulGeometry.of(profile), prediction, measured_time_us or prediction.time_us)
    adviser = Adviser(kernel, settings, profile.plan, prediction.time_us, time_of)
    options = adviser.options(rule(case) for rule in (*RULES, *REMOVALS))

    fused = len(list(itertools.takewhile(kernel.can_fuse, profile.plan.problem.epilogue)))
    hints = derive_hints(case, fused)
    for option in options:
        if isinstance(option.decision, UseLargerTiles) and option.decision.tile_m == option.decision.tile_n:
            hints.append((TileOperation(0, option.decision.tile_m), f"{option.evidence}."))

    bottleneck = str(prediction.classify(case.time_us))
    decisions = [adviser.advice(option, bottleneck, prediction.error) for option in options]
    return decisions + [Advice("hint", hint.to_json(), why) for hint, why in hints]
