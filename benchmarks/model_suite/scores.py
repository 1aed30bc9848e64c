"""How well predictions and advice agree with the measured times."""

import itertools
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import yaml
from scipy.stats import spearmanr

from model_suite.stand_ins import StandIn
from model_suite.timings import Source
from tilesweep.analysis.matmul.advice import advise_gpu
from tilesweep.analysis.matmul.trust import is_withheld
from tilesweep.analysis.model import predict
from tilesweep.spec.comparison import Comparison
from tilesweep.spec.overrides import by_key


class Point(NamedTuple):
    measured: float
    predicted: float
    error: float  # as the prediction states it
    kind: str  # the constant that holds that error

    @classmethod
    def of(cls, each: StandIn, timer_us: float) -> "Point":
        prediction = predict(each.profile)
        return cls(
            each.timing.time_us, prediction.time_us + timer_us, prediction.error, prediction.error_name
        )

    @property
    def miss(self) -> float:
        return abs(self.predicted / self.measured - 1)


@dataclass(frozen=True)
class Score:
    count: int
    spearman: float
    faster_half: float  # Spearman, among the configs that measured faster
    median: float
    worst: float
    regret: float  # the time of the predicted best, over the best
    ordered: float  # of the pairs that are not called ties, the share that is in the right order

    @classmethod
    def of(cls, points: Sequence[Point]) -> "Score":
        misses, by_time = [each.miss for each in points], sorted(points)
        called = [
            fast.predicted < slow.predicted
            for fast, slow in itertools.combinations(by_time, 2)
            if abs(fast.predicted - slow.predicted)
            > max(fast.error, slow.error) * max(fast.predicted, slow.predicted)
        ]
        return cls(
            len(points),
            _rank(points),
            _rank(by_time[: (len(points) + 1) // 2]),
            statistics.median(misses),
            max(misses),
            min(points, key=lambda each: each.predicted).measured / by_time[0].measured,
            statistics.fmean(called) if called else float("nan"),
        )


def _rank(points: Sequence[Point]) -> float:
    measured, predicted, *_ = zip(*points, strict=True)
    return float(spearmanr(measured, predicted)[0]) if len(set(predicted)) > 2 else float("nan")


class TriedDecision(NamedTuple):
    name: str
    standing: str  # "", "a tie" or "withheld"
    expected: float  # shares of the time saved
    measured: float


def tried_decisions(source: Source, each: StandIn) -> Iterator[TriedDecision]:
    """Each decision that leads to a config that they timed."""
    timing, plan = each.timing, each.profile.plan
    given, unfiltered = (
        [
            x
            for x in advise_gpu(each.kernel, timing.settings, each.profile, None, withhold)
            if x.kind == "decision"
        ]
        for withhold in (True, False)
    )
    for decision in [*given, *(x for x in unfiltered if x not in given)]:
        changes = {key: yaml.safe_load(value) for key, value in by_key(decision.overrides or ()).items()}
        changed = each.kernel.plan(plan.problem, plan.target, timing.settings | changes)
        after, expected = source.measured(changed), decision.expected_gain or 0
        if after is not None and (decision in given or is_withheld(each.profile, changed)):
            is_tie = Comparison(expected, decision.expected_error or 0).is_tie
            standing = "a tie" * is_tie if decision in given else "withheld"
            yield TriedDecision(decision.name, standing, expected, 1 - after / timing.time_us)
