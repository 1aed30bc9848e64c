"""A tune's folder: claiming it, finding it again after a kill, and what is left in it at the end.

    tune.json  result.json  kernel.cu ...   the summary, and the winner with its files
    trials/N/                               an ordinary run's folder

With several shapes, `shapes/N/` holds each one's winner and trials.
"""

import contextlib
import copy
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tilesweep.errors import InputError
from tilesweep.files import write_atomically
from tilesweep.tracking.destination import ARTIFACTS_NAME
from tilesweep.tracking.finalists import SUMMARY_NAME, reading_summary
from tilesweep.tracking.outbox import claimed, read_note, write_note
from tilesweep.tracking.result import FILE_NAME, Result
from tilesweep.tuning.options import Values
from tilesweep.tuning.tuner import Tuned

SHORTLIST_NAME = "shortlist.txt"
_NOTE, _LOCK = ".tune.json", ".tune.lock"
_OWN = ("trials", "shapes")


@contextlib.contextmanager
def opened(folder: Path, identity: str, search: Path | None, resume: bool) -> Iterator[Path]:
    """The latest folder of this same tune under `search` that no process is using, or else `folder`."""
    for earlier in _earlier(search, identity) if search and resume else ():
        with claimed(earlier / _LOCK, wait=False) as free:
            if free:
                yield earlier
                return
    with claimed(folder / _LOCK, wait=False) as free:
        if not free:
            raise InputError(f"another tune is running in {folder}")
        if any((folder / name).exists() for name in (_NOTE, FILE_NAME, *_OWN)):
            if read_note(folder / _NOTE).get("identity") != identity:
                raise InputError(f"{folder} holds the results of something else; choose another folder")
            if not resume and (folder / SUMMARY_NAME).exists():
                raise InputError(f"{folder} holds this tune already; add resume=true to go on from it")
        write_note(folder / _NOTE, {"identity": identity})
        yield folder


def _earlier(root: Path, identity: str) -> list[Path]:
    found = []
    for parent, children, names in os.walk(root):
        children[:] = [name for name in children if name not in (ARTIFACTS_NAME, *_OWN) and name[0] != "."]
        if _NOTE in names and read_note(Path(parent, _NOTE)).get("identity") == identity:
            found.append(Path(parent))
    return sorted(found, key=lambda folder: -(folder / _NOTE).stat().st_mtime_ns)


def winning_result(tuned: Tuned) -> Result:
    """The winning trial's, with the closing measurement, the verdicts and the tune's own metrics."""
    assert tuned.winner is not None and tuned.best_us is not None
    result = copy.deepcopy(tuned.winner.result)
    if closing := tuned.closing.get(tuned.winner):
        kept = {key: value for key, value in result.metrics.items() if not key.startswith("measured.")}
        result.metrics, result.conditions = kept | closing.metrics, closing.conditions
        result.warnings = list(dict.fromkeys((*result.warnings, *closing.warnings)))
    else:
        result.warnings.append("The tune's times and ranking are predicted by a model, not measured.")
    result.metrics |= {"tune.best_time_us": tuned.best_us, "tune.evaluations": len(tuned.trials)}
    if tuned.start_us is not None:
        result.metrics["tune.start_time_us"] = tuned.start_us
        result.metrics["tune.speedup"] = tuned.start_us / tuned.best_us
    tried = [each.change for each in tuned.verdicts]
    result.advice = [*tuned.verdicts, *(each for each in result.advice if each.change not in tried)]
    return result


def save_copy(result: Result, folder: Path) -> Result:
    """With its trial's files beside it. It names that trial, so that the two count as one."""
    trial = result.original
    assert trial is not None
    for stale in (*folder.glob("kernel.*"), folder / "build.log"):
        stale.unlink(missing_ok=True)
    for file in trial.iterdir():
        if file.is_file() and file.name != FILE_NAME and not file.name.startswith("."):
            write_atomically(folder / file.name, file.read_bytes())
    saved = replace(result, copy_of=str(trial.relative_to(folder)))
    saved.save(folder)
    return saved


def load_shortlist(path: Path) -> dict[str, tuple[Values, ...]]:
    """The finalists of an earlier tune, by problem. `path` is its folder, or a file in it."""
    with reading_summary(path.parent if path.is_file() else path) as summary:
        return {
            winner["problem"]: tuple({"kernel": None, **each["values"]} for each in winner["finalists"])
            for winner in summary["winners"]
        }
