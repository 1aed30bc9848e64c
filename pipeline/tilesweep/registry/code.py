"""What a kernel's declaration implements: pure functions from a problem and settings to a plan."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilesweep.spec.packing import Packing
from tilesweep.spec.plan import Plan
from tilesweep.spec.problem import Problem
from tilesweep.spec.settings import Choices, Settings, Value
from tilesweep.spec.target import DEFAULT_DEVICE, DEVICES, Target

Space = Mapping[str, Sequence[Value]]


@dataclass(frozen=True)
class Order:
    """A problem with every choice made for it, ready to be turned into launches."""

    kernel: str
    problem: Problem
    target: Target
    choices: Choices
    packings: tuple[Packing, Packing]
    fused: int  # how many of the epilogue's steps, from the first, the kernel takes itself


class KernelCode(ABC):
    platform = Target.platform

    def usual_target(self) -> Target:
        """What "here" means for this code when no target is named."""
        return DEVICES[DEFAULT_DEVICE]

    def reading(self, packings: tuple[Packing, Packing]) -> "KernelCode":
        """The code that chooses for these packings, if its defaults depend on them."""
        return self

    @abstractmethod
    def choose(self, problem: Problem, target: Target, settings: Settings) -> Choices:
        """Fill in what the user left open, or raise Rejected with the numbers and the nearest legal value.

        A setting that does not come back in the choices is rejected by the caller, so none can be ignored.
        """

    @abstractmethod
    def lower(self, order: Order) -> Plan:
        """The same choices must give the same program for every shape that is a multiple of the granule."""

    @abstractmethod
    def space(self, problem: Problem, target: Target) -> Space:
        """Values worth trying for each setting that the kernel offers; tests and searches are made of it."""

    def parameters(self) -> dict[str, Any]:
        """What tells this code from other code of the same name, as JSON. It is part of the fingerprint."""
        return {}

    def preference(self, problem: Problem, target: Target) -> int:
        """Added to the boost: how well the kernel suits this problem. One step in quality is 1000."""
        return 0
