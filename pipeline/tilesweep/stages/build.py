"""Stage 2: compile a plan, and refuse a binary that its launches could not start."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tilesweep.compiler.binary import Binaries, CudaBinary, cuda_binary
from tilesweep.compiler.table import compile_program
from tilesweep.errors import Rejected, TilesweepError
from tilesweep.executors.completion import check_arguments, completed
from tilesweep.spec.plan import Plan
from tilesweep.spec.schedule import Launch, Program

_MOST_COMPILERS = 8
_Item = TypeVar("_Item")
_Built = TypeVar("_Built")


def build(plan: Plan) -> Binaries:
    binaries = _compiled(plan.schedule.programs, compile_program)
    for launch in dict.fromkeys(completed(plan.schedule, binaries).launches):
        if isinstance(binary := binaries[launch.program], CudaBinary):
            _check_resources(plan, launch, binary)
            check_arguments(launch, binary)
    return binaries


def build_each(plans: Sequence[Plan]) -> list[Binaries | TilesweepError]:
    """Side by side, and once for plans with the same programs. What cannot be built gives the reason."""

    def attempt(programs: tuple[Program, ...]) -> Binaries | TilesweepError:
        try:
            return build(plans[keys.index(programs)])
        except TilesweepError as error:
            return error

    keys = [tuple(plan.schedule.programs) for plan in plans]
    return list(map(_compiled([*dict.fromkeys(keys)], attempt).__getitem__, keys))


def build_cuda(plan: Plan) -> CudaBinary:
    """That of the main launch."""
    return cuda_binary(build(plan), plan.main_launch)


def _compiled(items: Sequence[_Item], compile_: Callable[[_Item], _Built]) -> dict[_Item, _Built]:
    if len(items) < 2:
        return {item: compile_(item) for item in items}
    # Compilers run outside the interpreter's lock. After Ctrl-C, `map` starts none that is still waiting.
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_COMPILERS)) as pool:
        return dict(zip(items, pool.map(compile_, items), strict=True))


def _check_resources(plan: Plan, launch: Launch, binary: CudaBinary) -> None:
    target, resources = plan.gpu, binary.resources(launch.entry)
    shared = launch.shared_bytes + resources.static_shared_bytes
    if shared > target.shared_per_block:
        raise Rejected(
            f"{launch.entry} needs {shared} bytes of shared memory ({launch.shared_bytes} dynamic and "
            f"{resources.static_shared_bytes} static), and {target.name} gives a block at most "
            f"{target.shared_per_block}"
        )
    if target.resident_blocks(launch.threads, resources.registers, shared) == 0:
        raise Rejected(
            f"{launch.threads} threads of {resources.registers} registers do not fit in an SM; "
            f"give {launch.entry} __launch_bounds__({launch.threads}), or use a smaller block"
        )
    # setmaxnreg.inc waits for ever for registers that the block was not launched with.
    asked, given = launch.warpgroup_registers, resources.registers
    if asked and not (sum(asked) <= given * len(asked) and given <= max(asked)):
        raise Rejected(
            f"the warpgroups of {launch.entry} ask setmaxnreg for {list(asked)} registers a thread, "
            f"which they cannot trade for the {given} that ptxas gave each"
        )
