"""Finals: the leading trials timed again, in turns, so that a lucky sample cannot win."""

from collections.abc import Sequence

from tilesweep.executors.base import Measurement
from tilesweep.stages.failure import StageFailure
from tilesweep.stages.race import race
from tilesweep.tuning.points import Planner
from tilesweep.tuning.trials import Trial

_LANES = 5  # each holds twice the cache in buffers
_ADVANCING = 2


class Finals:
    def __init__(self, planner: Planner, executor: str) -> None:
        self._planner, self._executor = planner, executor
        self.disqualified: dict[Trial, StageFailure] = {}

    def heat(self, trials: Sequence[Trial], baseline: bool = False) -> dict[Trial, Measurement]:
        """Fastest first. A trial that now fails is left out, here and from then on."""
        entered = [trial for trial in dict.fromkeys(trials) if trial not in self.disqualified]
        if not entered:
            return {}
        plans = [self._planner.plan(trial.point.values) for trial in entered]
        try:
            measurements = race(self._planner.request, self._executor, plans, baseline)
        except StageFailure as failure:
            if len(entered) == 1:
                self.disqualified[entered[0]] = failure
                return {}
            alone = {key: found for trial in entered for key, found in self.heat([trial], baseline).items()}
            if len(alone) < len(entered):
                return self.heat(entered, baseline)
            for found in alone.values():  # as when they do not fit in memory together
                found.conditions["turns"] = f"none: {failure}"
            measurements = list(alone.values())
        return dict(sorted(zip(entered, measurements, strict=True), key=lambda pair: time_of(pair[1])))

    def knock_out(self, trials: Sequence[Trial]) -> dict[Trial, Measurement]:
        """The last heat. `trials` come best first, and are dealt out so that the heats are evenly matched."""
        field = list(trials)
        while len(field) > _LANES:
            count = -(-len(field) // _LANES)
            heats = [list(self.heat(field[first::count])) for first in range(count)]
            field = [heat[place] for place in range(_ADVANCING) for heat in heats if place < len(heat)]
        return self.heat(field)


def time_of(measurement: Measurement) -> float:
    return measurement.metrics["measured.time_us"]


def gain_of(before: Measurement, after: Measurement) -> tuple[float, float]:
    """The share of the time saved, and how much of that could be noise."""
    ratio = time_of(after) / time_of(before)
    return 1 - ratio, before.metrics["measured.noise"] + ratio * after.metrics["measured.noise"]
