"""List the kernels; with overrides, rank them for that problem and explain each refusal."""

import argparse
import textwrap

from tilesweep.config.compose import Composer
from tilesweep.config.requests import read_job
from tilesweep.registry.catalog import all_kernels, kernels_for
from tilesweep.registry.records import entries
from tilesweep.registry.selection import RECORD_BOOST, rank
from tilesweep.spec.settings import as_overrides
from tilesweep.stages.plan import place
from tilesweep.stages.request import Request


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="tilesweep kernels", description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--config-dir", metavar="DIR", help="your own presets and kernels")
    flags = parser.parse_intermixed_args(arguments)
    if not flags.overrides:
        _list()
        return 0
    job = read_job(Composer(flags.overrides, flags.config_dir).compose())
    taken = [_explain(request) for request in job.requests]
    return 0 if all(taken) else 2


def _list() -> None:
    for kernel in all_kernels():
        what = f"register tile {kernel.mr}x{kernel.nr}" if kernel.packings else f"for op={kernel.kernel.op}"
        print(f"{kernel.name}: {kernel.quality}, {what}")
        _detail(f"runs on: {kernel.requirement or 'any GPU'}")
        if kernel.packings:
            _detail("activations: " + ", ".join(dict.fromkeys(str(a) for a, _ in kernel.packings)))
            _detail("weights: " + ", ".join(dict.fromkeys(str(b) for _, b in kernel.packings)))
        _detail("stores: " + ", ".join(kernel.stores))
    print(
        "custom: your own CUDA source\n\n"
        "Add overrides, such as problem.m=1, to see what kernel=auto takes and why."
    )


def _explain(request: Request) -> bool:
    target = place(request.target, request.executor).target
    kernels = {*kernels_for(request.problem.name), *([request.kernel] if request.kernel else [])}
    candidates = rank(request.problem, target, request.settings, sorted(kernels))
    print(f"{request.problem} on {target.name}; the score is boost - 1000 × the cost of the quality")
    for position, candidate in enumerate(candidates, start=1):
        kernel, plan = candidate.kernel, candidate.plan
        if plan is None:
            print(f"- {kernel.name}: refused")
            _detail(candidate.refusal)
        else:
            print(f"{position} {kernel.name}: score {candidate.score}" + " (chosen)" * (position == 1))
            _detail(
                f"{kernel.quality} (cost {kernel.quality.cost}), boost {candidate.boost} for this problem"
            )
            _detail(
                f"tile {plan.tile}, {plan.main_launch.blocks} blocks of {plan.main_launch.threads} threads"
            )
        if record := candidate.record:
            _detail(f"{RECORD_BOOST} of the boost is for winning a tune: {record}")
            _detail(" ".join(as_overrides(record.settings)) or "with the kernel's own choices")
    for entry in entries(request.problem, target, kernels):
        if entry.unused or request.settings:
            print(f"The tuning record {entry.path} is not used")
            _detail(entry.unused or "a record counts only when no tiling, decision or other setting is given")
    return candidates[0].plan is not None


def _detail(text: str) -> None:
    print(textwrap.fill(text, 100, initial_indent="    ", subsequent_indent="      "))
