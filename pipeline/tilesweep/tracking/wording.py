"""Parts of a result as text, the same in MLflow, the terminal and reports."""

import shlex
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from tilesweep.tracking.result import Result, Status


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    """Dotted keys, with values spelt as in an override. A key that is null is left out."""
    flat: dict[str, str] = {}
    for key, value in config.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        elif value is not None:
            flat[f"{prefix}{key}"] = _spell(value)
    return flat


def _spell(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_spell(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(_spell, value)) + "]"
    if isinstance(value, bool):
        return str(value).lower()
    return "null" if value is None else str(value)


def to_paste(overrides: Iterable[str]) -> str:
    """Overrides as a shell reads them back."""
    return shlex.join(overrides)


def label(result: Result) -> str:
    return result.name or f"{result.kernel} {result.problem}".strip()


def advice_of(result: Result) -> list[dict[str, Any]]:
    """Decisions, then hints, each with its `kind`, its variant's `name` and its whole `title`."""
    advice = []
    for kind, items in (("decision", result.decisions), ("hint", result.hints)):
        for item in items:
            name, arguments = _variant(item.get(kind))
            title = f"{name}({arguments})" if arguments else name
            advice.append({**item, "kind": kind, "name": name, "title": title})
    return advice


def _variant(value: Any) -> tuple[str, str]:
    if not isinstance(value, Mapping) or len(value) != 1:
        return str(value), ""
    ((name, content),) = value.items()
    if isinstance(content, Mapping):
        return name, ", ".join(f"{key}={_spell(item)}" for key, item in content.items())
    return name, "" if content is None else _spell(content)


def verdict_of(item: Mapping[str, Any]) -> str:
    verdict = str(item.get("verdict") or "untested")
    if not item.get("basis") or verdict == "untested":
        return verdict
    gain, outcome = item.get("actual_gain"), item.get("reason")
    if isinstance(gain, int | float):
        outcome = f"it saved {gain:.1%}" if gain >= 0 else f"it cost {-gain:.1%}"
    return f"{verdict} ({item['basis']})" + (f": {outcome}" if outcome else "")


def tally(results: Iterable[Result]) -> str:
    """Such as "6 configs: 4 ok, 1 rejected, 1 wrong"."""
    counts = Counter(result.status for result in results)
    parts = ", ".join(f"{counts[status]} {status}" for status in Status if counts[status])
    total = counts.total()
    return f"{total} config{'' if total == 1 else 's'}" + (f": {parts}" if parts else "")
