"""The pipeline from Python. It works inside another Hydra application, and leaves that one's state alone."""

import warnings
from collections.abc import Sequence
from pathlib import Path

from hydra.types import RunMode

from tilesweep.config.compose import Composer
from tilesweep.config.requests import HydraJob, read_job
from tilesweep.errors import InputError
from tilesweep.tracking.result import Result


def run(overrides: Sequence[str] = ()) -> Result:
    """Run one config, given as on the command line, and record it.

    Whatever the kernel does is in the result's `status`. Bad input raises InputError.
    """
    config = _composer(overrides).compose()
    job = read_job(config)
    if config.hydra.mode is RunMode.MULTIRUN:
        warnings.warn(
            "these overrides make a sweep, of which run() takes no values; use run_all()", stacklevel=2
        )
    if len(job.requests) > 1:
        raise InputError(f"problem.tensor matches {len(job.requests)} shapes; name one, or use run_all()")
    return _run_job(job, Path(config.hydra.run.dir).expanduser().resolve())[0]


def run_all(overrides: Sequence[str] = ()) -> list[Result]:
    """Run every config of a sweep, an experiment or a tensor pattern, one after another in this process."""
    composer = _composer(overrides)
    master = composer.compose(mode=RunMode.MULTIRUN)
    if not master.hydra.launcher._target_.endswith("BasicLauncher"):
        warnings.warn("run_all() runs in this process; only the command line takes a launcher", stacklevel=2)
    configs = [composer.compose(each) for each in composer.expand(master)]
    jobs = [read_job(config) for config in configs]
    sweep = Path(configs[0].hydra.sweep.dir).expanduser().resolve()
    results: list[Result] = []
    with jobs[0].archive.sweep(sweep, composer.overrides, results):
        for number, (config, job) in enumerate(zip(configs, jobs, strict=True)):
            config.hydra.job.num, config.hydra.job.id = number, str(number)
            results += _run_job(job, sweep / str(config.hydra.sweep.subdir), sweep)
    return results


def _run_job(job: HydraJob, folder: Path, sweep: Path | None = None) -> list[Result]:
    for notice in job.notices:
        warnings.warn(notice, stacklevel=3)
    return [job.archive.complete(each, place, sweep) for each, place in job.runs(folder)]


def _composer(overrides: Sequence[str]) -> Composer:
    if isinstance(overrides, str):
        raise InputError('overrides are a list, such as ["kernel=mma", "problem.m=512"], not one string')
    return Composer.from_arguments([str(override) for override in overrides])
