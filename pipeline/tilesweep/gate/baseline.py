"""The baseline file. It is sorted and holds no date or path, so it changes only when a figure does."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from tilesweep.errors import InputError
from tilesweep.files import reading_json, write_json
from tilesweep.tracking.ranking import LIKE_CONDITIONS
from tilesweep.tracking.result import Result

FORMAT = 1
_KEPT_PREFIXES = ("build.", "counters.", "graph.launches", "graph.bytes_moved", "graph.peak_bytes")
_KEPT_TIMES = ("measured.time_us", "measured.baseline_time_us", "measured.noise")


@dataclass(frozen=True)
class BaselineEntry:
    name: str
    target: str
    metrics: dict[str, float]
    compiler: str = ""
    conditions: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, result: Result) -> "BaselineEntry":
        kept = (key for key in result.metrics if key.startswith(_KEPT_PREFIXES) or key in _KEPT_TIMES)
        return cls(
            result.name,
            result.target,
            {key: _rounded(result.metrics[key]) for key in kept},
            result.provenance.get("compiler", ""),
            {
                key: result.conditions[key]
                for key in (*LIKE_CONDITIONS, "baseline")
                if key in result.conditions
            },
        )


Baseline = Mapping[str, BaselineEntry]  # by fingerprint


def save_baseline(path: Path, results: Sequence[Result]) -> None:
    configs = {result.fingerprint: asdict(BaselineEntry.of(result)) for result in results}
    write_json(path, {"format": FORMAT, "configs": configs}, sort_keys=True)


def load_baseline(path: Path) -> Baseline:
    if not path.is_file():
        raise InputError(f"there is no baseline {path}; add --update to write it")
    with reading_json(path, "a tilesweep baseline", FORMAT) as data:
        entries = {key: BaselineEntry(**entry) for key, entry in data["configs"].items()}
        for entry in entries.values():
            entry.metrics.update({key: float(value) for key, value in entry.metrics.items()})
        return entries


def _rounded(value: float) -> float:
    return int(value) if value == int(value) else float(f"{value:.6g}")
