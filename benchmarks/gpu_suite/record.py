"""The JSON file, which is whole after every row, and the table that is printed last."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from tilesweep.files import write_atomically

FORMAT = 1
NOT_RUN = "not_run"
_HARMLESS = ("ok", "rejected", NOT_RUN)
_MOST_FAILURES_SHOWN = 12

Row = dict[str, Any]  # name and status; reason unless it is ok; then whatever the section found


class Record:
    def __init__(self, path: Path, about: dict[str, Any]) -> None:
        self._path = path
        self.sections: dict[str, dict[str, Any]] = {}
        self.data = {"format": FORMAT, **about, "finished": False, "sections": self.sections}
        self._current: dict[str, Any] = {}
        self.save()

    def open(self, section: str) -> None:
        self._current = self.sections[section] = {"seconds": None, "summary": [], "rows": []}

    def close(self, seconds: float) -> None:
        self._current["seconds"] = round(seconds, 1)
        self.save()

    def add(self, name: str, **found: Any) -> Row:
        """A row counts as not run until its status is set. Whoever changes it later calls `save`."""
        row = {"name": name, "status": NOT_RUN, **found}
        self._current["rows"].append(row)
        self.save()
        return row

    def count(self, **fields: Any) -> int:
        """Of the open section's rows with these values."""
        return sum(fields.items() <= row.items() for row in self._current["rows"])

    def summarise(self, line: str) -> None:
        self._current["summary"].append(line)
        self.save()

    def save(self) -> None:
        write_atomically(self._path, json.dumps(self.data, indent=1, ensure_ascii=False) + "\n")

    @property
    def failed(self) -> bool:
        return bool(self._failures())

    def _failures(self) -> list[str]:
        return [
            f"{row['status']}: {name}: {row['name']}: {row.get('reason', '')}"
            for name, section in self.sections.items()
            for row in section["rows"]
            if row["status"] not in _HARMLESS
        ]

    def lines(self, name: str) -> list[str]:
        section = self.sections[name]
        counts = Counter(row["status"].replace("_", " ") for row in section["rows"])
        tally = ", ".join(f"{count} {status}" for status, count in counts.most_common())
        took = "stopped" if section["seconds"] is None else f"{section['seconds']:.0f} s"
        return [f"{name:9}{took:>7}  {tally}", *(f"    {line}" for line in section["summary"])]

    def table(self) -> str:
        lines = ["", f"{self.data['hardware']['device']}, {self.data['mode']}"]
        lines += [line for name in self.sections for line in self.lines(name)]
        failures = self._failures()
        lines += [" ".join(failure.split())[:300] for failure in failures[:_MOST_FAILURES_SHOWN]]
        if len(failures) > _MOST_FAILURES_SHOWN:
            lines.append(f"and {len(failures) - _MOST_FAILURES_SHOWN} more failures")
        return "\n".join([*lines, f"Every row is in {self._path}"])
