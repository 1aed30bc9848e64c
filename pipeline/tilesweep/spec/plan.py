"""Plan: an op with its kernel and every choice resolved, down to a schedule."""

from dataclasses import dataclass, replace
from typing import Any, Self

from tilesweep.spec.buffers import BufferSpec
from tilesweep.spec.op import Op
from tilesweep.spec.schedule import Launch, Program, Schedule
from tilesweep.spec.settings import Choices
from tilesweep.spec.target import Cpu, Gpu, Target
from tilesweep.spec.tile_map import Sizes
from tilesweep.spec.types import DType, WeightFormat


@dataclass(frozen=True)
class Precision:
    """The arithmetic that a kernel works in, from which validation derives its error bound."""

    accumulator: DType = DType.F32
    truncates: bool = False  # tensor cores chop when they add, which doubles the error of each sum
    # The FP8 tensor cores of Hopper and Ada keep 14 bits of a sum. They add at most this many products before
    # the kernel promotes the sum to f32; 0 if they are not used.
    narrow_terms: int = 0
    rounds_weights_to: DType | None = None  # dequantised weights are rounded to this before the product
    # The kernel quantises `a` in groups of 32, into the workspaces `a_values`, int8 (batch, m, k), and
    # `a_scales`, f32 (batch, m, k / 32).
    int8_activations: bool = False
    # With this it has no such workspaces, and its int8 values are exactly those of the reference's quantiser.
    fused_quantiser: bool = False
    # The kernel quantises `a` to this format, that of its weights, with exactly the reference's values.
    fp4_activations: WeightFormat | None = None
    # Between the parts of an op over rows it may round values to the type of `x`, as PyTorch's layers do.
    rounds_intermediates: bool = False


@dataclass(frozen=True)
class Hooks:
    """A user's Python functions, each as `file.py:name` or `module:name`."""

    prepare: str | None = None
    reference: str | None = None


@dataclass(frozen=True, kw_only=True)
class Plan:
    op: Op
    kernel: str
    target: Target
    choices: Choices
    schedule: Schedule
    tile: Sizes  # what a block takes at a time, along each of the op's axes
    granule: Sizes  # the binary is right for sizes that are multiples of these
    held: tuple[str, ...] = ()  # sizes that the kernel is never told, and so was built for
    main: int = 0  # which launch does the bulk of the work
    precision: Precision = Precision()
    hooks: Hooks = Hooks()
    waivers: tuple[tuple[Any, str, str], ...] = ()  # the kind of hazard, its file:line, and the reason

    @property
    def gpu(self) -> Gpu:
        """The target, for code that only a CUDA plan reaches."""
        assert isinstance(self.target, Gpu)
        return self.target

    @property
    def cpu(self) -> Cpu:
        """Likewise for a host plan."""
        assert isinstance(self.target, Cpu)
        return self.target

    @property
    def buffers(self) -> tuple[BufferSpec, ...]:
        return self.schedule.buffers

    @property
    def launches(self) -> tuple[Launch, ...]:
        return self.schedule.launches

    @property
    def main_launch(self) -> Launch:
        return self.launches[self.main]

    @property
    def program(self) -> Program:
        """A built-in kernel's launches all come from this one."""
        return self.main_launch.program

    @property
    def form(self) -> str:
        """Of the inputs in memory. Which choices are best depends on it."""
        return "dense"

    def buffer(self, name: str) -> BufferSpec:
        return self.schedule.by_name[name]

    def rescheduled(
        self,
        program: Program | None = None,
        buffers: tuple[BufferSpec, ...] | None = None,
        launches: tuple[Launch, ...] | None = None,
    ) -> Self:
        shared = self.program if len(self.schedule.programs) == 1 else None
        parts = program or shared, buffers or self.buffers, launches or self.launches
        return replace(self, schedule=Schedule.of(*parts))
