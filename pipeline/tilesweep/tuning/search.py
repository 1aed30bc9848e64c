"""Search, which is asked for candidates and told their times, and `minimize`, which drives it."""

import math
from collections.abc import Callable, Hashable, Iterable
from numbers import Real
from typing import Generic, TypeVar

import numpy as np

from tilesweep.errors import InputError
from tilesweep.spec.names import Choice, require_count
from tilesweep.tuning.features import Candidate, frozen
from tilesweep.tuning.surrogate import Surrogate

C = TypeVar("C", bound=Candidate)
_RANDOM_STARTS = 20  # or a fifth of a smaller budget
_LEAST_STARTS = 4


class Strategy(Choice):
    MODEL = "model"
    RANDOM = "random"
    GRID = "grid"  # in the order given


class Search(Generic[C]):
    """No candidate is offered twice, or after it was told. Equal dicts are one candidate.

    It keeps no files. To resume, make it again with the same arguments and tell it what was finished.
    `budget` only sizes the model's random start; the caller decides when to stop.
    """

    def __init__(
        self, candidates: Iterable[C], strategy: str = "model", seed: int = 0, budget: int | None = None
    ) -> None:
        self._strategy = Strategy.parse(strategy, "tune.strategy")
        self._seed = require_count("seed", seed, least=0)
        self._starts = _RANDOM_STARTS
        if budget is not None:
            self._starts = min(
                max(require_count("budget", budget, least=0) // 5, _LEAST_STARTS), _RANDOM_STARTS
            )
        self._candidates: list[C] = []
        self._places: dict[Hashable, int] = {}
        for candidate in candidates:
            self._place(candidate)
        count = len(self._candidates)
        self._untried = np.ones(count, np.bool_)
        shuffled = self._strategy is not Strategy.GRID
        self._order = np.random.default_rng(seed).permutation(count) if shuffled else np.arange(count)
        self._times: dict[int, float | None] = {}
        self._surrogate: Surrogate | None = None

    def extend(self, candidates: Iterable[C]) -> None:
        """More candidates, for a space that is too large to list and is explored as the search goes."""
        known = len(self._candidates)
        for candidate in candidates:
            self._place(candidate)
        fresh = np.arange(known, len(self._candidates))
        self._untried = np.pad(self._untried, (0, len(self._candidates) - len(self._untried)))
        self._untried[fresh] = True
        self._order = np.concatenate([self._order, fresh])
        if len(fresh) and self._strategy is not Strategy.GRID:
            np.random.default_rng([self._seed, known]).shuffle(self._order)

    def ask(self, count: int = 1) -> list[C]:
        """Up to `count` candidates; none once all are used. It may be asked again before they are told."""
        require_count("count", count, least=0)
        untried = self._order[self._untried[self._order]]
        informed = len(self._times) >= self._starts and self.best is not None
        if self._strategy is Strategy.MODEL and informed and len(untried) > count:
            if self._surrogate is None or len(self._surrogate) != len(self._candidates):
                self._surrogate = Surrogate(self._candidates)
            rng = np.random.default_rng([self._seed, len(untried)])
            places = self._surrogate.propose(self._times, untried, count, rng)
        else:
            places = untried[:count].tolist()
        self._untried[places] = False
        return [self._candidates[place] for place in places]

    def tell(self, candidate: C, time: float | None) -> None:
        """None, NaN or infinity is a failure. The candidate need not have been asked for, or be in the list.

        Telling one again replaces its time.
        """
        if time is not None and not isinstance(time, Real):
            raise InputError(f"a time is a number, or None for a failure, not {time!r}")
        place = self._place(candidate)
        self._times[place] = float(time) if time is not None and math.isfinite(time) else None
        if place < len(self._untried):
            self._untried[place] = False

    def ranked(self) -> list[tuple[C, float]]:
        """The successes with their times, fastest first."""
        successes = sorted((time, place) for place, time in self._times.items() if time is not None)
        return [(self._candidates[place], time) for time, place in successes]

    @property
    def best(self) -> C | None:
        return next((candidate for candidate, _ in self.ranked()), None)

    @property
    def remaining(self) -> int:
        """Candidates that have been neither offered nor told."""
        return int(self._untried.sum())

    def _place(self, candidate: C) -> int:
        if not hasattr(candidate, "items"):
            raise InputError(f"a candidate is a flat dict, not {candidate!r}")
        place = self._places.setdefault(frozen(candidate), len(self._candidates))
        if place == len(self._candidates):
            self._candidates.append(candidate)
        return place


def minimize(
    candidates: Iterable[C],
    objective: Callable[[C], float | None],
    budget: int = 100,
    seed: int = 0,
    strategy: str = "model",
) -> C | None:
    """The fastest candidate found, or None if every one that was tried failed.

    `objective` gives a candidate's time, or None for a failure. It is called at most `budget` times, and
    never twice for a candidate.
    """
    search = Search(candidates, strategy, seed, require_count("budget", budget))
    for _ in range(min(budget, search.remaining)):
        (candidate,) = search.ask()
        search.tell(candidate, objective(candidate))
    return search.best
