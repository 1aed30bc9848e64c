"""Following the advice: each decision is applied, validated and timed, and gets a verdict."""

from collections.abc import Callable
from dataclasses import replace

import yaml

from tilesweep.spec.advice import Advice
from tilesweep.spec.comparison import Comparison
from tilesweep.spec.overrides import by_key
from tilesweep.tracking.result import Status
from tilesweep.tuning.candidates import Candidate, CandidatePlanner
from tilesweep.tuning.options import Options
from tilesweep.tuning.retime import Retimer
from tilesweep.tuning.space import admits
from tilesweep.tuning.trials import Trial


def follow_advice(
    planner: CandidatePlanner,
    options: Options,
    start: Trial,
    retimer: Retimer | None,
    run: Callable[[Candidate], Trial | None],
) -> tuple[Trial, list[Advice]]:
    """Where the advice leads, and each decision tried. `run` gives None once it may run no more.

    A confirmed decision is kept, and the advice for the config that it made is followed next.
    """
    current, verdicts, seen = start, list[Advice](), {start.candidate}
    waiting = [each for each in start.result.advice if each.kind == "decision"]
    while waiting:
        decision = waiting.pop(0)
        changes = {key: yaml.safe_load(x) for key, x in by_key(decision.overrides or ()).items()}
        moved = {key: value for key, value in changes.items() if current.candidate.chosen[key] != value}
        if any(each.change == decision.change for each in verdicts) or not admits(options, moved):
            continue
        candidate = planner.legal({**current.candidate.values, **changes})
        if (
            candidate is None
            or candidate in seen
            or any(candidate.chosen[k] != current.candidate.chosen[k] for k in options.hold)
        ):
            continue
        if (trial := run(candidate)) is None:
            break
        seen.add(candidate)
        verdicts.append(_judged(decision, current, trial, retimer))
        if verdicts[-1].verdict == "confirmed":
            current, waiting = trial, [each for each in trial.result.advice if each.kind == "decision"]
    return current, verdicts


def _judged(decision: Advice, before: Trial, after: Trial, retimer: Retimer | None) -> Advice:
    assert after.result.folder is not None
    basis = "measured" if retimer else "predicted"
    tried = replace(decision, basis=basis, trial=int(after.result.folder.name))
    if not after.result.ok:
        return _failed(tried, after.result.status, after.result.reason)
    if retimer is None:
        return tried.judged(Comparison.of_metrics(before.result.metrics, after.result.metrics), basis)
    if len(times := retimer.time_round([before, after])) == 2:
        return tried.judged(Comparison.of_metrics(times[before].metrics, times[after].metrics), basis)
    if failure := retimer.disqualified.get(after):
        return _failed(tried, failure.status, str(failure))
    return replace(tried, verdict="inconclusive", reason="the config before it failed when timed again")


def _failed(tried: Advice, status: Status, reason: str | None) -> Advice:
    """A trial that nothing could run says nothing against the decision."""
    return replace(
        tried,
        verdict="inconclusive" if status is Status.UNCHECKED else "refuted",
        reason=f"{status}: {reason}",
    )
