"""`tilesweep [-m] [overrides]`: one run, or a sweep."""

import argparse
import sys
from collections import Counter

from tilesweep.cli.launch import PLAIN, Command, Outcome, launch, terminal
from tilesweep.config.compose import Composer, hydra_parser
from tilesweep.config.messages import short_errors
from tilesweep.errors import InputError

_REASONS_SHOWN = 10


def main(arguments: list[str], command: Command = PLAIN) -> int:
    parser = hydra_parser()
    parser.add_argument("--dry-run", action="store_true")
    flags = parser.parse_intermixed_args(arguments)
    composer = command.composer_of(flags)
    if answer_hydra_flags(composer, flags, parser):
        return 0
    if flags.dry_run:
        return _dry_run(composer, command)
    outcome = launch(composer, flags.multirun, command)
    _summarise(outcome, command)
    return outcome.exit_status


def _summarise(outcome: Outcome, command: Command) -> None:
    if outcome.results:
        command.summary(terminal(), outcome.results)
        for sentence in outcome.coverage():
            terminal().prose(sentence)
        print(f"\nResults are in {outcome.folder}")
    errors = list(outcome.errors)
    if len(outcome.results) == 1 and outcome.exit_status == 2 and outcome.results[0].reason:
        errors.append(outcome.results[0].reason)
    for error in dict.fromkeys(errors):
        print(f"tilesweep: {error}", file=sys.stderr)


def answer_hydra_flags(
    composer: Composer, flags: argparse.Namespace, parser: argparse.ArgumentParser
) -> bool:
    """True if a flag asked only for information."""
    name, overrides = composer.config_name, composer.overrides
    if flags.experimental_rerun:
        raise InputError("--experimental-rerun is not supported; use resume=true, or the result's overrides")
    if flags.resolve and not flags.cfg:
        raise InputError("--resolve goes with --cfg")
    with short_errors():
        if flags.cfg:
            composer.hydra().show_cfg(name, overrides, flags.cfg, flags.package, flags.resolve)
        elif flags.info:
            composer.hydra().show_info(flags.info, name, overrides)
        elif flags.hydra_help:
            composer.hydra().hydra_help(name, parser, flags)
        elif flags.shell_completion:
            composer.hydra().shell_completion(name, flags.overrides)
        else:
            return False
    return True


def _dry_run(composer: Composer, command: Command) -> int:
    """Plans every config. Nothing is built, so a limit that only a binary shows is not seen."""
    reasons: Counter[str | None] = Counter()  # None is legal
    for overrides in composer.expand():
        job = command.job(composer.compose(overrides))
        reasons.update(run.result.reason for run, _ in job.runs())
        for notice in job.notices:
            terminal().notice(notice)
    total, legal = reasons.total(), reasons.pop(None, 0)
    print(f"{total} config{'s' * (total != 1)}: {legal} legal, {reasons.total()} rejected")
    for reason, count in reasons.most_common(_REASONS_SHOWN):
        print(f"  {count:>4} × {reason}")
    return 0 if legal else 2
