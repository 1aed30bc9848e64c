"""Running a command line's configs as Hydra jobs, under whichever launcher it names."""

import argparse
import contextlib
import os
import platform
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from tilesweep.cli import cluster
from tilesweep.cli.build_ahead import LEAST_JOBS, BuildAhead
from tilesweep.cli.pool import VISIBLE, Pool
from tilesweep.cli.progress import Board, Mailbox
from tilesweep.config.arguments import as_typed, quote
from tilesweep.config.compose import Composer
from tilesweep.config.messages import short_errors
from tilesweep.config.requests import HydraJob, plain_values, read_archive, read_job
from tilesweep.errors import InputError
from tilesweep.formats.coverage import Coverage, Share
from tilesweep.report.terminal import Terminal
from tilesweep.stages.pipeline import Run
from tilesweep.stages.record import Progress
from tilesweep.tracking.result import Result

_BASIC, _JOBLIB, _SLURM, _LOCAL = "BasicLauncher", "JoblibLauncher", "SlurmLauncher", "LocalLauncher"
_GO_ON = "finished results are kept, and resume=true goes on from them"


@dataclass(frozen=True)
class Command:
    """How a command reads its configs and shows their results. Sweeping is the same for all."""

    name: str = ""  # and that of the group of keys which only it reads
    composer: Callable[[Sequence[str], str | None, str | None], Composer] = Composer
    read: Callable[[DictConfig, Any], HydraJob] = read_job
    summary: Callable[[Terminal, Sequence[Result]], None] = Terminal.summary

    def composer_of(self, flags: argparse.Namespace) -> Composer:
        return self.composer(flags.overrides, flags.config_dir or flags.config_path, flags.config_name)

    def job(self, config: DictConfig) -> HydraJob:
        return self.read(config, config.hydra)


PLAIN = Command()


@dataclass
class Outcome:
    results: list[Result] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)  # why jobs have no result: bad input, or as in `lost`
    folder: Path | None = None
    lost: list[str] = field(default_factory=list)  # the errors of jobs that were killed or ran out of time
    cut_short: bool = False  # `resume` has something left to do
    shares: list[Share] = field(default_factory=list)  # how the tensors of a model fared
    notices: list[str] = field(default_factory=list)  # of the tensors that each job could not take

    def coverage(self) -> list[str]:
        """A tensor that one config covers may still be left out of another, such as one for the host."""
        whole = Coverage(self.shares).sentences()
        return [*whole, *(f"In some configs: {x}" for x in dict.fromkeys(self.notices) if x not in whole)]

    @property
    def exit_status(self) -> int:
        if self.lost or any(result.status.is_failure for result in self.results):
            return 1
        return 2 if self.errors or not any(result.ok for result in self.results) else 0

    def lose(self, message: str) -> None:
        self.lost.append(message)
        self.stop(message)

    def stop(self, message: str) -> None:
        self.errors.append(message)
        self.cut_short = True


@cache
def terminal() -> Terminal:
    return Terminal()


def launch(composer: Composer, multirun: bool, command: Command = PLAIN) -> Outcome:
    master = composer.compose(mode=RunMode.MULTIRUN)
    plain_values(master, command.name)
    multirun = multirun or master.hydra.mode is RunMode.MULTIRUN
    jobs = len(composer.expand(master)) if multirun else 1
    archive = read_archive(master, Path.cwd())
    key = "sweep" if multirun else "run"
    with short_errors():
        folder = Path(master.hydra[key].dir).expanduser().resolve()
    overrides = [*composer.overrides, f"hydra.mode={'MULTIRUN' if multirun else 'RUN'}"]
    overrides.append(f"hydra.{key}.dir={quote(str(folder))}")

    launcher = str(master.hydra.launcher._target_).rpartition(".")[2] if multirun else _BASIC
    board, pool = Board(terminal(), folder / ".progress"), None
    if launcher == _JOBLIB:
        pool = Pool.here(board.folder, uses_gpus=master.executor.lower() != "emulator")
        if master.hydra.launcher.n_jobs == 0:
            overrides.append(f"hydra.launcher.n_jobs={min(pool.usual_size, jobs)}")
    if launcher == _SLURM and archive.tracker and archive.tracker.destination.file:
        board.notice("SQLite is not safe on a network file system; set tracking.uri to an MLflow server.")

    outcome = Outcome(folder=folder)
    # The shapes of one tensor pattern are compared with each other, so they also share a parent run.
    has_parent = multirun or len(command.job(master).requests) > 1
    is_long = launcher == _BASIC and jobs >= LEAST_JOBS
    ahead = BuildAhead(composer.arguments, command.job, folder) if is_long else None
    task = _HydraTask(command, jobs, folder if has_parent else None, board, pool, ahead)
    if has_parent:
        with archive.sweep(folder, list(map(as_typed, composer.overrides)), outcome.results) as sweep:
            _run_jobs(composer, overrides, multirun, launcher, task, outcome)
            sweep.cut_short = outcome.cut_short
    else:
        _run_jobs(composer, overrides, multirun, launcher, task, outcome)
        archive.catch_up()
    archive.report_problem(board.notice)
    if outcome.cut_short and jobs > 1:
        outcome.errors.append(_GO_ON)
    return outcome


@dataclass(frozen=True)
class _HydraTask:
    """One Hydra job. It never raises for bad input or a full disk: that would end the sweep."""

    command: Command
    jobs: int
    sweep: Path | None
    board: Board | Mailbox
    pool: Pool | None = None
    ahead: BuildAhead | None = None

    def __call__(self, config: DictConfig) -> Outcome:
        hydra, outcome, board = HydraConfig.get(), Outcome(), self.board
        number = hydra.job.num if hydra.mode is RunMode.MULTIRUN else 0
        try:
            if self.pool:
                self.pool.enter()
            job = self.command.read(config, hydra)
            outcome.notices += job.notices
            tensors = [request.tensor for request in job.requests if request.tensor]
            outcome.shares += [*job.skipped, *(each.share("its job ended early") for each in tensors)]
            total = self.jobs * len(job.requests)
            started, finished = partial(board.started, total), partial(board.finished, number, total)
            progress = Progress(board.notice, started, finished)
            for run, folder in job.runs(Path(hydra.runtime.output_dir).resolve()):
                self._situate(run)
                outcome.results.append(result := job.archive.complete(run, folder, self.sweep, progress))
                if tensor := run.request.tensor:
                    outcome.shares.insert(
                        0, tensor.share(None if result.ok else f"its status is {result.status}")
                    )
        except InputError as error:
            outcome.errors.append(str(error))
        except OSError as error:
            outcome.stop(_cause(error, self.sweep or Path(hydra.runtime.output_dir)))
        return outcome

    def _situate(self, run: Run) -> None:
        if self.ahead:
            self.ahead.beside(run)
        if isinstance(self.board, Mailbox):
            run.result.provenance["node"] = platform.node()
            if run.placement.executor == "gpu" and VISIBLE in os.environ:
                run.result.provenance["gpu"] = os.environ[VISIBLE]
            if run.placement.executor == "host" and self.pool:
                self.board.notice("Jobs that share this CPU disturb each other's times; leave out joblib.")


def _run_jobs(
    composer: Composer,
    overrides: list[str],
    multirun: bool,
    launcher: str,
    task: _HydraTask,
    outcome: Outcome,
) -> None:
    board = task.board
    assert isinstance(board, Board) and outcome.folder is not None
    returned: list[Any] = []
    try:
        with short_errors(), contextlib.closing(terminal()), contextlib.ExitStack() as stack:
            if launcher in (_SLURM, _LOCAL):
                stack.enter_context(cluster.supervised(on_slurm=launcher == _SLURM))
            if task.ahead:
                stack.callback(task.ahead.close)
            if launcher != _BASIC:
                stack.enter_context(board.following(task.jobs))
            if multirun:
                batches = composer.hydra().multirun(composer.config_name, task, overrides)
            else:
                batches = [[composer.hydra().run(composer.config_name, task, overrides)]]
        returned = [job.return_value for batch in batches for job in batch]
    except BrokenExecutor:
        outcome.lose("a joblib worker was killed, which ends the others; if memory ran out, lower n_jobs")
    except OSError as error:  # Hydra writes files of its own for each job
        outcome.stop(_cause(error, outcome.folder))

    for number in range(len(returned) or task.jobs):
        job = returned[number] if returned else None
        if isinstance(job, Outcome):
            outcome.results += job.results
            outcome.errors += job.errors
            outcome.shares += job.shares
            outcome.notices += job.notices
            outcome.cut_short |= job.cut_short
            continue
        outcome.results += board.results[number]
        if isinstance(job, cluster.Lost):
            outcome.lose(f"job {number} {job.why}")


def _cause(error: OSError, folder: Path) -> str:
    return f"{error.strerror}: {error.filename or folder}" if error.strerror else str(error)
