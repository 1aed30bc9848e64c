"""What every executor takes and gives."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from tilesweep.compiler.binary import Binary, CudaBinary, HostBinary
from tilesweep.spec.plan import Plan
from tilesweep.spec.tile_map import Region

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tilesweep.emulator import Counters


@dataclass
class Job:
    """A plan with an array for each of its buffers. Outputs and workspaces are updated in place."""

    plan: Plan
    binary: Binary
    arrays: "dict[str, NDArray[Any]]"
    regions: tuple[Region, ...] | None = None  # the emulator runs only the blocks of these; None is all

    @property
    def cuda_binary(self) -> CudaBinary:
        assert isinstance(self.binary, CudaBinary)
        return self.binary

    @property
    def host_binary(self) -> HostBinary:
        assert isinstance(self.binary, HostBinary)
        return self.binary


class ExecutionFault(Exception):
    """A kernel did something illegal. `kind` is one of KernelFault's, or "crash" on hardware."""

    def __init__(self, kind: str, message: str, job: int = 0) -> None:
        super().__init__(kind, message, job)
        self.kind, self.message, self.job = kind, message, job

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True)
class Method:
    """How to time."""

    cold: bool = True  # rotate through buffers, so that operands come from memory and not from a cache
    noise: float = 0.005  # stop once the median is known to within this fraction
    seconds: float = 2.0  # or after this long
    baseline: bool = True  # time the peer library too, in turns with the kernel


@dataclass(frozen=True)
class Measurement:
    metrics: dict[str, float]  # every key starts with "measured."
    conditions: dict[str, str] = field(default_factory=dict)  # device, cache, fill, baseline, throttling
    warnings: tuple[str, ...] = ()


class Executor(Protocol):
    def run(self, jobs: Sequence[Job]) -> "list[tuple[Counters, ...]]":
        """Run each job's launches once. Gives a job's counters by launch, or () if it counts nothing."""


class HardwareExecutor(Executor, Protocol):
    def measure(self, job: Job, method: Method) -> Measurement:
        """Time the job. Afterwards its arrays hold what the last timed run left, to be checked again."""

    def measure_together(self, jobs: Sequence[Job], method: Method) -> list[Measurement]:
        """The same for several jobs, in turns, so that drift touches all alike."""
