"""Progress on the terminal where the sweep was typed, wherever its jobs run.

A job in another process leaves a small file for each event in the sweep's folder, which is the only
thing that a cluster's nodes are sure to share.
"""

import contextlib
import shutil
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilesweep.errors import InputError
from tilesweep.report.terminal import Terminal
from tilesweep.tracking.outbox import read_note, write_note
from tilesweep.tracking.result import Result

_POLL_S = 0.2
_RESUMED = "Configs that are already finished are not run again (resume=true)."


@dataclass(frozen=True)
class Mailbox:
    """What a `Board` becomes in another process."""

    folder: Path

    def notice(self, text: str) -> None:
        self._post(notice=text)

    def started(self, total: int, name: str) -> None:
        """Not shown, since many jobs run at once."""

    def finished(self, job: int, total: int, result: Result, resumed: bool) -> None:
        self._post(job=job, total=total, result=str(result.folder), resumed=resumed)

    def _post(self, **event: Any) -> None:
        with contextlib.suppress(OSError):  # the job's return value says the same, later
            write_note(self.folder / f"{time.time_ns()}-{uuid.uuid4().hex}.json", event)


class Board:
    """Shows each config as it finishes, and keeps its result in case its job never returns."""

    def __init__(self, terminal: Terminal, folder: Path) -> None:
        self.folder = folder
        self.results: dict[int, list[Result]] = defaultdict(list)  # by job
        self._terminal = terminal
        self._done = 0

    def __reduce__(self) -> tuple[type[Mailbox], tuple[Path]]:
        return Mailbox, (self.folder,)

    def notice(self, text: str) -> None:
        self._terminal.notice(text)

    def started(self, total: int, name: str) -> None:
        self._terminal.progress(self._done + 1, max(total, self._done + 1), name)

    def finished(self, job: int, total: int, result: Result, resumed: bool) -> None:
        self.results[job].append(result)
        self._done += 1
        if resumed:
            self.notice(_RESUMED)
        else:
            self._terminal.finished(result)

    @contextlib.contextmanager
    def following(self, jobs: int) -> Iterator[None]:
        """Read the mail of jobs in other processes while the body waits for them."""
        ended = threading.Event()

        def follow() -> None:
            while not ended.wait(_POLL_S):
                self._read_mail()

        self.started(jobs, "waiting for jobs")
        follower = threading.Thread(target=follow, daemon=True)
        follower.start()
        try:
            yield
        finally:
            ended.set()
            follower.join()
            self._read_mail()
            shutil.rmtree(self.folder, ignore_errors=True)

    def _read_mail(self) -> None:
        for file in sorted(self.folder.glob("*.json")):
            event = read_note(file)
            # On a network file system, a result may come into view after its event. It is read next time.
            with contextlib.suppress(OSError, InputError):
                result = Result.load(event["result"]) if "result" in event else None
                file.unlink()
                if result:
                    self.started(event["total"], result.name)
                    self.finished(event["job"], event["total"], result, event["resumed"])
                    if self._done < event["total"]:
                        self.started(event["total"], "waiting for jobs")
                elif event:
                    self.notice(event["notice"])
