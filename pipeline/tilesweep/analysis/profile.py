"""Profile: all that is known about one plan before it is timed."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tilesweep.compiler.binary import Resources
from tilesweep.spec.arithmetic import ceil_div
from tilesweep.spec.plan import Launch, Plan
from tilesweep.spec.target import WARP

if TYPE_CHECKING:
    from tilesweep.emulator import Counters


@dataclass(frozen=True)
class LaunchProfile:
    launch: Launch
    resources: Resources
    counters: "Counters | None"  # of what the emulator ran; None if it could not run the kernel
    scale: float = 1.0  # the whole launch's work over the work that was counted

    @property
    def shared_bytes(self) -> int:
        return self.launch.shared_bytes + self.resources.static_shared_bytes

    @property
    def warps(self) -> int:
        return self.launch.blocks * ceil_div(self.launch.threads, WARP)


@dataclass(frozen=True)
class Profile:
    plan: Plan
    launches: tuple[LaunchProfile, ...]

    @property
    def main(self) -> LaunchProfile:
        return self.launches[self.plan.main]
