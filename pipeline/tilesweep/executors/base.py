"""What every backend takes and gives."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from tilesweep.compiler.binary import Binaries
from tilesweep.numpy_types import numpy_dtype
from tilesweep.spec.arithmetic import round_up
from tilesweep.spec.buffers import BufferSpec
from tilesweep.spec.case import Emulation
from tilesweep.spec.names import Choice
from tilesweep.spec.plan import Plan
from tilesweep.spec.tile_map import Region

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tilesweep.emulator import Counters

Runner = Callable[[], object]  # runs what it was bound to, once; on a GPU it does not wait
# What cudaMalloc gives, and so what a user's kernel was validated on. Parts of a buffer start on it too.
ALLOCATION_ALIGNMENT = 256


@dataclass
class Job:
    """A plan with an array for each allocation. Outputs and workspaces are updated in place."""

    plan: Plan
    binaries: Binaries
    arrays: "dict[str, NDArray[Any]]"
    regions: tuple[Region, ...] | None = None  # the emulator runs only the blocks of these; None is all
    emulation: Emulation = field(default_factory=Emulation)

    def view(self, name: str) -> "NDArray[Any]":
        """A buffer, wherever it lies."""
        spec = self.plan.buffer(name)
        if spec.home is None:
            return self.arrays[name]
        memory = self.arrays[spec.home.allocation].reshape(-1).view("uint8")[spec.home.offset :]
        return memory[: spec.nbytes].view(numpy_dtype(spec.dtype)).reshape(spec.shape)


@dataclass(frozen=True)
class Arena:
    """Several buffers, one after another in one allocation."""

    offsets: dict[str, int]
    nbytes: int  # to the end of the last

    @classmethod
    def of(cls, buffers: Iterable[BufferSpec], start: int = 0) -> "Arena":
        offsets, end = {}, start
        for spec in buffers:
            offsets[spec.name] = round_up(end, ALLOCATION_ALIGNMENT)
            end = offsets[spec.name] + spec.nbytes
        return cls(offsets, end)


class ExecutionFault(Exception):
    """A kernel did something illegal. `kind` is one of KernelFault's, or "crash" on hardware."""

    def __init__(self, kind: str, message: str, job: int = 0) -> None:
        super().__init__(kind, message, job)
        self.kind, self.message, self.job = kind, message, job

    def __str__(self) -> str:
        return self.message


class Peer(Choice):
    """What a kernel on a GPU can be timed beside."""

    CUBLAS = "cublas"
    CUBLAS_THEN_GATE = "cublas_then_gate"
    CUBLAS_F16 = "cublas_f16"
    PLAIN_READ = "plain_read"
    PLAIN_COPY = "plain_copy"
    READ_CEILING = "read_ceiling"


class PeerFault(Exception):
    """A peer failed, and not the kernel; the process is as unusable as after an ExecutionFault."""

    def __init__(self, peer: Peer | None, message: str) -> None:
        super().__init__(peer, message)
        self.peer, self.message = peer, message


@dataclass(frozen=True)
class TimingOptions:
    cold: bool = True  # rotate through buffers, so that operands come from memory and not from a cache
    noise: float = 0.005  # stop once the median is known to within this fraction
    seconds: float = 2.0  # or after this long
    baseline: bool = True  # time the peer library too, in turns with the kernel
    peers: tuple[Peer, ...] = ()  # in the place of the op's usual one; the first that runs is the baseline


@dataclass(frozen=True)
class Measurement:
    metrics: dict[str, float]  # every key starts with "measured."
    conditions: dict[str, str] = field(default_factory=dict)  # device, cache, fill, baseline, throttling
    warnings: tuple[str, ...] = ()

    @property
    def doubts(self) -> list[str]:
        """The warnings that are about the time itself."""
        return [warning for warning in self.warnings if "do not trust" in warning]


class Backend(Protocol):
    def run(self, jobs: Sequence[Job]) -> "list[tuple[Counters, ...]]":
        """Run each job's schedule once, guarded. Gives its counters by launch, or () if it counts nothing."""
