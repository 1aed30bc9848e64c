"""Running a command line's configs as Hydra jobs, under whichever launcher it names."""

import contextlib
import functools
from dataclasses import dataclass, field
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from tilesweep.config.arguments import quote
from tilesweep.config.compose import Composer
from tilesweep.config.messages import short_errors
from tilesweep.config.requests import Job, plain_values, read_archive, read_job
from tilesweep.errors import InputError
from tilesweep.report.terminal import Terminal
from tilesweep.stages.pipeline import prepare
from tilesweep.stages.record import Archive
from tilesweep.tracking.result import Result


@dataclass
class Outcome:
    results: list[Result] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)  # bad input, of jobs that could not start
    folder: Path | None = None

    @property
    def exit_status(self) -> int:
        if any(result.status.is_failure for result in self.results):
            return 1
        return 2 if self.errors or not any(result.ok for result in self.results) else 0


@functools.cache
def terminal() -> Terminal:
    return Terminal()


def launch(composer: Composer, multirun: bool) -> Outcome:
    master = composer.compose(mode=RunMode.MULTIRUN)
    plain_values(master)
    multirun = multirun or master.hydra.mode is RunMode.MULTIRUN
    jobs = len(composer.expand(master)) if multirun else 1
    archive = read_archive(master, Path.cwd())
    key = "sweep" if multirun else "run"
    with short_errors():
        folder = Path(master.hydra[key].dir).expanduser().resolve()
    overrides = [*composer.overrides, f"hydra.mode={'MULTIRUN' if multirun else 'RUN'}"]
    overrides.append(f"hydra.{key}.dir={quote(str(folder))}")

    outcome = Outcome(folder=folder)
    # The shapes of one tensor pattern are compared with each other, so they also share a parent run.
    if multirun or len(_single_job(composer).requests) > 1:
        with archive.sweep(folder, composer.overrides, outcome.results):
            _run_jobs(composer, overrides, multirun, _Task(jobs, folder), outcome)
    else:
        _run_jobs(composer, overrides, multirun, _Task(jobs, None), outcome)
        archive.catch_up()
    _report_tracking(archive)
    return outcome


def _single_job(composer: Composer) -> Job:
    config = composer.compose()
    return read_job(config, config.hydra)


@dataclass(frozen=True)
class _Task:
    """One Hydra job. It never raises for bad input: that would end the sweep."""

    jobs: int
    sweep: Path | None

    def __call__(self, config: DictConfig) -> Outcome:
        hydra, outcome = HydraConfig.get(), Outcome()
        try:
            job = read_job(config, hydra)
            for notice in job.notices:
                terminal().notice(notice)
            placed = job.placed(Path(hydra.runtime.output_dir))
            first = (hydra.job.num if hydra.mode is RunMode.MULTIRUN else 0) * len(placed)
            for index, (request, folder) in enumerate(placed, start=first):
                run = prepare(request)
                if run.placement.notice:
                    terminal().notice(run.placement.notice)
                if result := job.archive.finished(run):
                    terminal().notice("Configs that are already finished are not run again (resume=true).")
                else:
                    terminal().progress(index + 1, self.jobs * len(placed), run.result.name)
                    result = job.archive.execute(run, folder, self.sweep)
                    terminal().finished(result)
                    _report_tracking(job.archive)
                outcome.results.append(result)
        except InputError as error:
            outcome.errors.append(str(error))
        return outcome


def _run_jobs(
    composer: Composer, overrides: list[str], multirun: bool, task: _Task, outcome: Outcome
) -> None:
    with short_errors(), contextlib.closing(terminal()):
        if multirun:
            batches = composer.hydra().multirun(composer.config_name, task, overrides)
        else:
            batches = [[composer.hydra().run(composer.config_name, task, overrides)]]
    for returned in (job.return_value for batch in batches for job in batch):
        outcome.results += returned.results
        outcome.errors += returned.errors


def _report_tracking(archive: Archive) -> None:
    if archive.tracker and archive.tracker.problem:
        terminal().notice(archive.tracker.problem)
