"""Profile a graph of operations, apply hints to it, and give each a verdict."""

import contextlib
import sys
from collections import Counter
from pathlib import Path

from hydra.types import RunMode

from tilesweep.cli.launch import Outcome, terminal
from tilesweep.cli.run import answer_hydra_flags, count_legal
from tilesweep.config.compose import hydra_parser
from tilesweep.config.graphs import GraphJob, as_typed, graph_composer, read_graph_job
from tilesweep.config.messages import short_errors
from tilesweep.errors import InputError
from tilesweep.graph.run import execute, prepare
from tilesweep.graph.summary import show
from tilesweep.tracking.result import Result

_HELP = f"""\
{__doc__}

usage: tilesweep graph [-m] [--dry-run] [--config-dir DIR] [key=value ...]

  graph=llama_block|mlp|YOUR_OWN  graph.tokens=1  graph.sizes.hidden=576
  graph.dtype=f16|bf16|f32  graph.weights=dense|q8_0|q4_0|q4_k
  graph.model=FILE|FOLDER|hf://owner/repo  graph.layer=0
  'graph.force=[{{FuseNodes:[gate,act]}}]'  'graph.forbid=[Prefetch]'  graph.forbid=all
  target=auto|host|h100|...  kernel=, tiling.* and decisions.* apply to every matmul

example:
  tilesweep graph graph.model=hf://HuggingFaceTB/SmolLM2-135M-Instruct graph.weights=q8_0 target=host"""


def main(arguments: list[str]) -> int:
    if {"-h", "--help"} & set(arguments):
        print(_HELP)
        return 0
    parser = hydra_parser()
    parser.add_argument("--dry-run", action="store_true")
    flags = parser.parse_intermixed_args(arguments)
    composer = graph_composer(flags.overrides, flags.config_dir or flags.config_path, flags.config_name)
    if answer_hydra_flags(composer, flags, parser):
        return 0
    master = composer.compose(mode=RunMode.MULTIRUN)
    if not str(master.hydra.launcher._target_).endswith("BasicLauncher"):
        raise InputError("graph takes no launcher: it runs the configs of a sweep one after another")
    sweeps = flags.multirun or flags.dry_run or master.hydra.mode is RunMode.MULTIRUN
    configs = [composer.compose(each) for each in composer.expand(master)] if sweeps else [composer.compose()]
    jobs = [read_graph_job(config) for config in configs]
    if flags.dry_run:
        return count_legal(Counter(prepare(job.request).result.reason for job in jobs))

    with short_errors():
        folder = Path(configs[0].hydra["sweep" if sweeps else "run"].dir).expanduser().resolve()
    outcome, archive = Outcome(folder=folder), jobs[0].archive
    with contextlib.closing(terminal()), contextlib.ExitStack() as stack:
        if sweeps:
            stack.enter_context(
                archive.sweep(folder, list(map(as_typed, composer.overrides)), outcome.results)
            )
        for number, job in enumerate(jobs):
            own, parent = (folder / str(number), folder) if sweeps else (folder, None)
            outcome.results.append(_run(job, own, parent, (number + 1, len(jobs))))
    if not sweeps:
        archive.catch_up()
    if archive.tracker and archive.tracker.problem:
        terminal().notice(archive.tracker.problem)
    for result in outcome.results:
        if not result.ok:
            print(
                f"tilesweep: {result.name}: {result.reason}" if sweeps else f"tilesweep: {result.reason}",
                file=sys.stderr,
            )
    print(f"\nResults are in {folder if sweeps else outcome.results[0].folder}")
    return outcome.exit_status


def _run(job: GraphJob, folder: Path, sweep: Path | None, place: tuple[int, int]) -> Result:
    run, archive = prepare(job.request), job.archive
    if job.request.placement.notice:
        terminal().notice(job.request.placement.notice)
    terminal().progress(*place, run.result.name)
    if (result := archive.finished(run.result)) is None:
        if archive.tracker:
            archive.tracker.warm_up()
        result = execute(run, folder)
    archive.record(result, sweep)
    terminal().finished(result)
    if result.ok:
        show(terminal(), result)
    return result
