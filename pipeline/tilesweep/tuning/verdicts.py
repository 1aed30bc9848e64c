"""Following the advice: each decision is applied, validated and timed, and gets a verdict."""

from collections.abc import Callable
from typing import Any

import yaml

from tilesweep.tracking.ranking import PREDICTED_TIE
from tilesweep.tuning.finals import Finals, gain_of
from tilesweep.tuning.options import Options
from tilesweep.tuning.points import Planner, Point
from tilesweep.tuning.space import admits
from tilesweep.tuning.trials import Trial

CONFIRMED, REFUTED, INCONCLUSIVE = "confirmed", "refuted", "inconclusive"


def follow_advice(
    planner: Planner,
    options: Options,
    start: Trial,
    finals: Finals | None,
    run: Callable[[Point], Trial | None],
) -> tuple[Trial, list[dict[str, Any]]]:
    """Where the advice leads, and each decision tried. `run` gives None once it may run no more.

    A confirmed decision is kept, and the advice for the config that it made is followed next.
    """
    current, verdicts, seen = start, list[dict[str, Any]](), {start.point}
    waiting = list(start.result.decisions)
    while waiting:
        decision = waiting.pop(0)
        changes = {key: yaml.safe_load(x) for key, _, x in (o.partition("=") for o in decision["overrides"])}
        moved = {key: value for key, value in changes.items() if current.point.chosen[key] != value}
        if any(each["decision"] == decision["decision"] for each in verdicts) or not admits(options, moved):
            continue
        point = planner.legal({**current.point.values, **changes})
        if (
            point is None
            or point in seen
            or any(point.chosen[k] != current.point.chosen[k] for k in options.hold)
        ):
            continue
        if (trial := run(point)) is None:
            break
        seen.add(point)
        verdicts.append(decision | _outcome(decision["expected_gain"], current, trial, finals))
        if verdicts[-1]["verdict"] == CONFIRMED:
            current, waiting = trial, list(trial.result.decisions)
    return current, verdicts


def verdict_for(expected: float, actual: float, doubt: float) -> str:
    """Inconclusive only if the noise could hide both no gain and the gain that was expected."""
    if actual > doubt:
        return CONFIRMED
    return INCONCLUSIVE if actual + doubt >= expected else REFUTED


def _outcome(expected: float, before: Trial, after: Trial, finals: Finals | None) -> dict[str, Any]:
    assert after.result.folder is not None
    found = {"basis": "measured" if finals else "predicted", "trial": int(after.result.folder.name)}
    untimed = {**found, "verdict": REFUTED, "actual_gain": None}
    if not after.result.ok:
        return untimed | {"reason": f"{after.result.status}: {after.result.reason}"}
    if finals is None:
        assert after.result.time_us and before.result.time_us
        gain, doubt = 1 - after.result.time_us / before.result.time_us, PREDICTED_TIE
    elif len(times := finals.heat([before, after])) == 2:
        gain, doubt = gain_of(times[before], times[after])
    elif failure := finals.disqualified.get(after):
        return untimed | {"reason": f"{failure.status}: {failure}"}
    else:
        return untimed | {"verdict": INCONCLUSIVE, "reason": "the config before it failed when timed again"}
    return found | {"verdict": verdict_for(expected, gain, doubt), "actual_gain": round(gain, 4)}
