"""From a build and the emulator's counts to the profile that the time model reads."""

import contextlib
from collections.abc import Sequence

from tilesweep.analysis.calibration import calibration_of
from tilesweep.analysis.machine_code import MachineCounts
from tilesweep.analysis.profile import LaunchProfile, Profile
from tilesweep.compiler import sass
from tilesweep.compiler.binary import Binaries, CudaBinary, cuda_binary
from tilesweep.emulator import Counters
from tilesweep.errors import BuildError
from tilesweep.spec.plan import Plan


def disassemble_ahead(binaries: Binaries) -> None:
    """Into the cache, while the emulator runs. `profile_of` reports any failure."""
    for binary in (each for each in binaries.values() if isinstance(each, CudaBinary)):
        with contextlib.suppress(BuildError):
            sass.disassemble(binary.cubin)


def profile_of(
    plan: Plan, binaries: Binaries, counted: Sequence[Counters] | None, run: Plan
) -> tuple[Profile, list[str]]:
    """With warnings about its prediction. `run` is the plan that was counted, perhaps a smaller one."""
    launches, warnings = [], [calibration_of(plan.gpu)[1]]
    for index, launch in enumerate(plan.launches):
        counters, built, machine = counted[index] if counted else None, cuda_binary(binaries, launch), None
        scale = max(launch.busy_blocks / counters.blocks, 1.0) if counters else 1.0
        if index == plan.main and run.op != plan.op:
            scale = plan.op.cost(plan) / run.op.cost(run)
        try:
            machine = MachineCounts.of(built, launch, counters) if counters else None
        except BuildError as error:
            warnings.append(
                f"The prediction counts PTX, and may be off by more than its stated error: {error}"
            )
        launches.append(LaunchProfile(launch, built.resources(launch.entry), counters, scale, machine))
    return Profile(plan, tuple(launches)), list(filter(None, dict.fromkeys(warnings)))
