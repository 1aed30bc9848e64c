"""The finalists of a tune, read back from its summary."""

import contextlib
from pathlib import Path
from typing import Any, NamedTuple

from tilesweep.errors import InputError
from tilesweep.files import reading_json
from tilesweep.tracking.result import Result

SUMMARY_NAME = "tune.json"
SUMMARY_FORMAT = 1


class Finalist(NamedTuple):
    overrides: list[str]
    time_us: float | None = None  # in the last round; None if it left before
    noise: float | None = None
    failure: str = ""  # if it failed when timed again


def reading_summary(folder: Path) -> contextlib.AbstractContextManager[Any]:
    return reading_json(folder / SUMMARY_NAME, "a tune's summary", SUMMARY_FORMAT)


def finalists_of(winner: Result) -> list[Finalist]:
    """Best first. None for a result that won no measured tune, or that was moved out of the tune's folder."""
    if not (winner.copy_of and winner.folder and winner.basis == "measured"):
        return []
    folder = winner.folder.resolve()
    home = folder.parents[1] if folder.parent.name == "shapes" else folder
    with contextlib.suppress(InputError), reading_summary(home) as summary:
        for shape in (each for each in summary["winners"] if each["overrides"] == winner.overrides):
            timed = [Finalist(x["overrides"], x["time_us"], x.get("noise")) for x in shape["finalists"]]
            return timed + [
                Finalist(x["overrides"], failure=f"{x['status']}: {x['reason']}")
                for x in shape["disqualified"]
            ]
    return []
