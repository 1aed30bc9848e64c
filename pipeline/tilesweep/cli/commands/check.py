"""For CI: fail on any config that is not ok, or that is worse than a baseline file."""

import argparse
import os
import platform
import sys
from collections.abc import Callable
from pathlib import Path

from tilesweep.cli.commands.graph import GRAPH
from tilesweep.cli.launch import PLAIN, launch
from tilesweep.config.compose import hydra_parser
from tilesweep.errors import InputError
from tilesweep.files import write_atomically
from tilesweep.gate import summaries
from tilesweep.gate.baseline import Baseline, load_baseline, save_baseline
from tilesweep.gate.verdicts import GateVerdict, Tolerances, judge, slowdown
from tilesweep.spec.overrides import key_of
from tilesweep.stages.pipeline import execute
from tilesweep.tracking.result import Result
from tilesweep.worker import stop_workers

# A time differs more between processes than within one, so the gate trusts no single process.
_FURTHER_TIMINGS = 2
# These would print something and check nothing, which CI would take for a pass.
_NOT_TAKEN = ("cfg", "info", "resolve", "hydra_help", "shell_completion", "experimental_rerun")


def main(arguments: list[str]) -> int:
    own = _own_flags()
    if {"-h", "--help"} & set(arguments):
        own.print_help()
        return 0
    flags = hydra_parser(own).parse_intermixed_args(arguments)
    for name in (name for name in _NOT_TAKEN if getattr(flags, name)):
        raise InputError(f"check does not take --{name.replace('_', '-')}")
    if flags.update and not flags.baseline:
        raise InputError("--update needs --baseline FILE")
    tolerances = Tolerances(flags.tolerance / 100, None if flags.no_timing else flags.time_tolerance / 100)
    baseline = load_baseline(flags.baseline) if flags.baseline and not flags.update else None

    command = (
        GRAPH if any(key_of(each).partition(".")[0] == GRAPH.name for each in flags.overrides) else PLAIN
    )
    outcome = launch(command.composer_of(flags), True, command)
    if outcome.errors and not outcome.lost:
        raise InputError(outcome.errors[0])
    results = outcome.results
    if tolerances.time is not None:
        results = [
            _typical(each) if flags.update else _confirmed(each, baseline, tolerances) for each in results
        ]
    verdicts = judge(results, baseline, tolerances)
    verdicts += [GateVerdict("a job with no result", [why]) for why in outcome.lost]

    coverage = outcome.coverage()
    markdown = summaries.as_markdown(verdicts, coverage)
    assert outcome.folder is not None
    write_atomically(flags.summary or outcome.folder / "check.md", markdown)
    write_atomically(flags.junit or outcome.folder / "check.xml", summaries.as_junit(verdicts, coverage))
    if job_summary := os.environ.get("GITHUB_STEP_SUMMARY"):
        with Path(job_summary).open("a", encoding="utf-8") as file:
            file.write(markdown)
    print(f"\n{summaries.as_text(verdicts, coverage)}\nResults are in {outcome.folder}")

    failed = any(verdict.failures for verdict in verdicts)
    if flags.update and failed:
        print(f"tilesweep: {flags.baseline} is unchanged, since not every config is ok", file=sys.stderr)
    elif flags.update:
        save_baseline(flags.baseline, results)
        print(f"Wrote {flags.baseline}")
    return int(failed)


def _own_flags() -> argparse.ArgumentParser:
    usage = "tilesweep check [options] [--config-dir DIR] [key=value ..., sweeps allowed]"
    parser = argparse.ArgumentParser(usage=usage, description=__doc__, add_help=False)
    add: Callable[..., object] = parser.add_argument
    add("--baseline", type=Path, metavar="FILE", help="compare with this file")
    add("--update", action="store_true", help="write the baseline instead, if every config is ok")
    add("--junit", type=Path, metavar="FILE", help="JUnit XML (default: check.xml in the sweep's folder)")
    add("--summary", type=Path, metavar="FILE", help="Markdown (default: check.md in the sweep's folder)")
    add("--tolerance", type=_percent, default=1, metavar="PERCENT", help="for counters (default: 1)")
    add(
        "--time-tolerance", type=_percent, default=5, metavar="PERCENT", help="for measured time (default: 5)"
    )
    add("--no-timing", action="store_true", help="do not compare measured times")
    return parser


def _percent(text: str) -> float:
    try:
        if 0 <= (value := float(text.removesuffix("%"))) <= 1000:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text} is not a percentage from 0 to 1000")


def _timed_afresh(result: Result) -> Result:
    if result.provenance.get("node", platform.node()) != platform.node():
        return result  # its GPU is on another node of the cluster
    stop_workers()
    command = GRAPH if GRAPH.name in result.config else PLAIN
    job = command.job(command.composer_of(hydra_parser().parse_intermixed_args(result.overrides)).compose())
    return execute(job.prepare(job.requests[0]))


def _typical(result: Result) -> Result:
    """The middle one of several timings, for a baseline."""
    if result.basis != "measured":
        return result
    runs = [result, *(_timed_afresh(result) for _ in range(_FURTHER_TIMINGS))]
    failed = [run for run in runs if not run.ok]
    return failed[0] if failed else sorted(runs, key=lambda run: run.time_us or 0)[len(runs) // 2]


def _confirmed(result: Result, baseline: Baseline | None, tolerances: Tolerances) -> Result:
    """A slowdown stands only if it shows every time."""
    before = baseline.get(result.fingerprint) if baseline else None
    for _ in range(_FURTHER_TIMINGS):
        if before and result.ok and slowdown(result, before, tolerances):
            result = _timed_afresh(result)
    return result
