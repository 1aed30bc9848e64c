"""What an MLflow run holds, for a config and for a sweep. Pure: nothing here imports MLflow."""

import math
import re
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from types import MappingProxyType
from typing import Any, TypeVar

from tilesweep.spec.advice import Advice
from tilesweep.tracking.descriptions import RunIds, config_description, config_summary, sweep_description
from tilesweep.tracking.destination import STORE_NAME, without_secrets
from tilesweep.tracking.formatting import as_text, tally, to_paste
from tilesweep.tracking.names import distinct_part, run_name, run_names
from tilesweep.tracking.ranking import rankings
from tilesweep.tracking.result import FILE_NAME, Result, Status

_T = TypeVar("_T")
_MAX_KEY = 250
_MAX_VALUE = 5000  # under the limit of every MLflow 3 store
_MAX_NAME = 250
_MAX_BEST_TAGS = 20
_GAINS = ("expected_gain", "actual_gain")
_MAX_RENAMED = 300  # each is a request, and all of them must end within the limit of one call
# A tick would say that it passed, and FAILED that the kernel is at fault.
_STATES = {Status.OK: "FINISHED", Status.REJECTED: "KILLED", Status.UNCHECKED: "KILLED"}


@dataclass
class MlflowRun:
    key: str  # stored as a tag, by which a run that was cut short is found again
    name: str
    state: str  # RUNNING, FINISHED, FAILED or KILLED
    started_ms: int
    ended_ms: int | None = None
    params: dict[str, str] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    tables: dict[str, dict[str, Any]] = field(default_factory=dict)  # file name: columns and data
    files: list[str] = field(default_factory=list)
    description: str = ""  # Markdown
    child_names: dict[str, str] = field(default_factory=dict)  # by run id

    def __post_init__(self) -> None:
        # One key or value that MLflow refuses would lose the whole batch.
        self.name = _clip(self.name, _MAX_NAME)
        self.description = _clip(self.description, _MAX_VALUE - 100)  # the ids in its links grow
        self.child_names = {run_id: _clip(name, _MAX_NAME) for run_id, name in self.child_names.items()}
        self.params = {key: _clip(value, _MAX_VALUE) for key, value in _legal(self.params).items()}
        self.tags = {key: _clip(value, _MAX_VALUE) for key, value in _legal(self.tags).items() if value}
        self.metrics = {key: float(x) for key, x in _legal(self.metrics).items() if math.isfinite(x)}


def now_ms() -> int:
    return int(time.time() * 1000)


def config_run(key: str, result: Result, parent: str | None) -> MlflowRun:
    assert result.folder is not None
    advice = result.advice
    tags = {
        "kind": "config",
        "status": str(result.status),
        "reason": result.reason or "",
        "caveat": result.caveat,
        "summary": config_summary(result),
        "problem": result.problem,
        "basis": result.basis or "",
        "overrides": to_paste(result.overrides),
        "fingerprint": result.fingerprint,
        "coverage": result.coverage,
        "warnings": "\n".join(result.warnings),
        "folder": str(result.folder),
        **as_text({"conditions": result.conditions, "provenance": result.provenance}),
        **_advice_tags(advice),
        "mlflow.parentRunId": parent or "",
        "mlflow.source.name": "tilesweep",
        "mlflow.source.git.commit": result.provenance.get("git_commit", ""),
    }
    rows = [[x.kind, x.title, x.explanation, to_paste(x.overrides or []), x.standing] for x in advice]
    columns = ["kind", "advice", "evidence", "overrides", "verdict"]
    # MLflow's comparison starts by plotting the first metric.
    metrics = dict(sorted(result.metrics.items(), key=lambda item: item[0] != f"{result.basis}.time_us"))
    tables = {"advice.json": {"columns": columns, "data": rows}} if rows else {}
    _add_verdicts([result], metrics, tags, tables)
    ran = {"kernel": result.kernel, "target": result.target, "executor": result.executor}
    # The same on every attempt, so that MLflow sees a metric sent twice as one.
    started, ended = _span_ms(result, result.folder)
    return MlflowRun(
        key,
        run_name(result),
        _STATES.get(result.status, "FAILED"),
        started_ms=started,
        ended_ms=ended,
        params={**as_text(result.config), **ran},
        metrics=metrics,
        tags=tags,
        tables=tables,
        files=_files(result.folder),
        description=config_description(result),
    )


def sweep_run(
    folder: Path,
    sweep: Mapping[str, Any],
    results: Sequence[Result] | None = None,
    run_ids: RunIds = MappingProxyType({}),
) -> MlflowRun:
    """The parent run: open, or with `results` in its final state."""
    tags = {"kind": "sweep", "overrides": to_paste(sweep["overrides"]), "folder": str(folder)}
    tags["mlflow.source.name"] = "tilesweep"
    if results is None:
        return MlflowRun(sweep["key"], sweep["name"], "RUNNING", sweep["started_ms"], tags=tags)

    counts = Counter(result.status for result in results)
    metrics = {"configs.total": float(len(results))} | {f"configs.{each}": counts[each] for each in Status}
    ranked = [ranking for ranking in rankings(results) if ranking.group.basis]
    names = dict(zip(map(id, results), run_names(results), strict=True))
    # A tune's best is the winner of its retiming, whatever the times of its trials.
    winners = [result for result in results if result.copy_of]
    bests = winners or [ranking.best for ranking in ranked]
    for number, best in enumerate(bests[:_MAX_BEST_TAGS], 1):
        prefix = "best" if len(bests) == 1 else f"best.{number}"
        tags |= {f"{prefix}.run": names[id(best)], f"{prefix}.overrides": to_paste(best.overrides)}
        if winners or len(bests) == 1:
            metrics[f"{prefix}.{best.basis}.time_us"] = best.time_us or 0
    tags["outcome"] = tags["summary"] = tally(results)
    if len(bests) == 1:
        which = distinct_part(names[id(bests[0])], list(names.values()))
        tags["summary"] = f"best {config_summary(bests[0])}: {which}"
    elif bests:
        tags["summary"] = f"{len(bests)} rankings, best " + "; ".join(map(config_summary, bests))
    rows = [
        [
            str(ranking.group),
            place.rank,
            ranking.group.basis,
            round(place.result.time_us or 0, 3),
            to_paste(place.result.overrides),
            place.result.caveat,
        ]
        for ranking in ranked
        for place in ranking.places
    ]
    columns = ["problem", "rank", "basis", "time_us", "overrides", "caveat"]
    tables = {"ranking.json": {"columns": columns, "data": rows}} if rows else {}
    if winners:
        top = max(winners, key=lambda winner: len(winner.copy_of))
        metrics |= {key: value for key, value in top.metrics.items() if key.startswith("tune.")}
        tags["basis"] = top.basis or ""
        _add_verdicts(winners, metrics, tags, tables)
    # A result that was resumed from another sweep keeps the name that it has there.
    own = [x for x in (*bests, *results) if x.original and x.original.resolve().is_relative_to(folder)]
    renamed = [
        (run_ids[x.original], names[id(x)])
        for x in own
        if x.original in run_ids and names[id(x)] != run_name(x)
    ]
    failed = any(status.is_failure for status in counts) or not counts[Status.OK]
    return MlflowRun(
        sweep["key"],
        sweep["name"],
        ("FAILED" if failed else "FINISHED") if sweep["complete"] else "KILLED",
        sweep["started_ms"],
        sweep["ended_ms"],
        metrics=metrics,
        tags=tags,
        tables=tables,
        files=_files(folder),
        description=sweep_description(folder, results, ranked, run_ids),
        child_names=dict(renamed[:_MAX_RENAMED]),
    )


def _add_verdicts(
    results: Sequence[Result], metrics: dict[str, float], tags: dict[str, str], tables: dict[str, Any]
) -> None:
    """Each decision or hint that was judged is numbered from 1."""
    tried = [
        (result.problem, item) for result in results for item in result.advice if item.verdict != "untested"
    ]
    for number, (_, item) in enumerate(tried, 1):
        tags[f"verdict.{number}"] = f"{item.title}: {item.outcome}"
        metrics |= {f"verdict.{number}.{key}": x for key in _GAINS if (x := getattr(item, key)) is not None}
    if tried:
        columns = [*_GAINS, "verdict", "basis", "evidence"]
        rows = [[problem, item.title, *(getattr(item, key) for key in columns)] for problem, item in tried]
        tables["verdicts.json"] = {"columns": ["problem", tried[0][1].kind, *columns], "data": rows}


def _advice_tags(advice: list[Advice]) -> dict[str, str]:
    """A list of each kind, to show as a column, and a tag for each variant, to filter on."""
    tags = {
        key: ", ".join(each.title for each in advice if each.kind == kind)
        for key, kind in (("decisions", "decision"), ("diagnoses", "diagnosis"), ("hints", "hint"))
    }
    for each in advice:
        key = f"{each.kind}.{each.name}"
        tags[key] = f"{tags.get(key, '')} {each.evidence or each.title}".strip()
    return tags


def _span_ms(result: Result, folder: Path) -> tuple[int, int]:
    """From when the result was begun to when it was saved."""
    saved = int((folder / FILE_NAME).stat().st_mtime * 1000)
    try:
        return min(saved, int(datetime.fromisoformat(result.provenance["time"]).timestamp() * 1000)), saved
    except (KeyError, ValueError):
        return saved, saved


def _files(folder: Path) -> list[str]:
    """Hydra's own records are left out, since the tracking URI in them may hold a password.

    So is the result, whose fields the run has: a search of `output_dir` must find each result only once.
    """
    return [
        str(path)
        for path in sorted(folder.iterdir())
        if path.is_file() and not path.name.startswith((".", STORE_NAME, FILE_NAME, "multirun.yaml"))
    ]


def _legal(values: Mapping[str, _T]) -> dict[str, _T]:
    return {re.sub(r"[^\w.\- ]|^\.", "_", key)[:_MAX_KEY]: value for key, value in values.items()}


def _clip(text: str, limit: int) -> str:
    text = without_secrets(text).encode(errors="replace").decode().replace("\0", "")
    return text if len(text) <= limit else text[: limit - 1] + "…"
