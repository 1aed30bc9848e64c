"""Numbers and labels as every report shows them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from tilesweep.tracking.ranking import Contest, Place
from tilesweep.tracking.result import Result
from tilesweep.tracking.wording import verdict_of


def figure(value: float) -> str:
    """Three or four significant digits, never with an exponent unless it is tiny."""
    if value == 0 or not math.isfinite(value) or abs(value) < 1e-3:
        return f"{value:.2g}"
    if abs(value) >= 1000 or value == int(value):
        return f"{value:,.0f}"
    return f"{value:.{3 - max(math.floor(math.log10(abs(value))), -3) - (abs(value) < 10)}f}"


def time_of(result: Result) -> str:
    """Always with its basis."""
    if result.time_us is None:
        return "not timed"
    noise = result.metrics.get("measured.noise")
    return f"{figure(result.time_us)} µs{'' if noise is None else f' ±{noise:.1%}'} {result.basis}"


def rank_of(place: Place) -> str:
    if place.result.time_us is None:
        return "-"
    return f"={place.rank}" if place.tied else str(place.rank)


def basis_of(contest: Contest) -> str:
    if contest.basis == "measured":
        return ", ".join(("measured", *contest.conditions))
    return "predicted by a model, not measured" if contest.basis else "validated, not timed"


def block_tile(result: Result) -> str:
    sizes = [result.metrics.get(f"plan.block_{dimension}") for dimension in "mnk"]
    return "×".join(f"{size:.0f}" for size in sizes if size is not None)


def distinctions(results: Sequence[Result]) -> list[list[str]]:
    """For each result, the overrides that not all of them share."""
    shared = set.intersection(*(set(result.overrides) for result in results)) if results else set()
    return [[each for each in result.overrides if each not in shared] for result in results]


def standing_of(item: Mapping[str, Any]) -> str:
    """The verdict of a piece of advice, and the gain that it is expected to bring."""
    gain = item.get("expected_gain")
    expected = f"expected {gain:.2f}× faster, " if isinstance(gain, int | float) and gain > 0 else ""
    return expected + verdict_of(item)
