"""Op: an operation with its sizes and types. The stages know a problem only through this."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self

from typing_extensions import TypeVar

from tilesweep.errors import InputError
from tilesweep.spec.buffers import BufferSpec, Role
from tilesweep.spec.case import Case, Expectation, Fill, Inputs
from tilesweep.spec.names import require_count
from tilesweep.spec.tile_map import Region, Sizes
from tilesweep.spec.types import DType, RawType, WeightFormat

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from tilesweep.spec.plan import Plan

# Kernels hold a size, plus a few tiles, in an int. Offsets are 64-bit.
MAX_SIZE = 2**30
MAX_TENSOR_ELEMENTS = 2**36
_REFERENCE_FLOPS = 2**34

PlanT = TypeVar("PlanT", bound="Plan", default=Any)


def require_sizes(group: str, sizes: Mapping[str, int]) -> None:
    for name, size in sizes.items():
        if require_count(f"{group}.{name}", size) > MAX_SIZE:
            raise InputError(f"{group}.{name}={size} is over the limit of {MAX_SIZE}")


@dataclass(frozen=True)
class TensorSpec:
    """As the user has it. A kernel may want it packed into other buffers."""

    name: str
    shape: tuple[int, ...]
    format: DType | RawType | WeightFormat
    role: Role = Role.INPUT
    in_place: bool = False  # an output that starts as an input

    @property
    def nbytes(self) -> int:
        if not isinstance(self.format, WeightFormat):
            return math.prod(self.shape) * self.format.itemsize
        return math.prod(self.shape) // self.format.block_weights * self.format.block_bytes

    @property
    def buffer(self) -> BufferSpec:
        """The tensor as it is. Quantised rows are their stored bytes."""
        if not isinstance(self.format, WeightFormat):
            return BufferSpec(self.name, self.format.storage, self.shape, self.role, in_place=self.in_place)
        rows = self.shape[:-1]
        return BufferSpec(self.name, "uint8", (*rows, self.nbytes // math.prod(rows)), self.role)


class Op(ABC, Generic[PlanT]):
    """A frozen value. `PlanT` is the kind of plan that its kernels make."""

    name: str
    config_group: ClassVar[str] = "op"  # under which `to_json` stands in a config and in a result
    # Whether each long sum belongs to a tile of the output. Another op's may be a few, or lie anywhere.
    has_tiled_sums: ClassVar[bool] = False

    @property
    @abstractmethod
    def sizes(self) -> Sizes: ...

    @property
    @abstractmethod
    def tensors(self) -> tuple[TensorSpec, ...]: ...

    @abstractmethod
    def resized(self, sizes: Iterable[int]) -> Self:
        """Raises InputError if the op cannot have these sizes."""

    @abstractmethod
    def to_json(self) -> dict[str, Any]: ...

    def to_config(self) -> dict[str, Any]:
        """As a config that gives this op from any folder."""
        return self.to_json()

    @classmethod
    def from_json(cls, config: Mapping[str, Any]) -> Self:
        """The inverse, for an op that its config describes in full."""
        raise NotImplementedError

    def scalars(self, sizes: Sizes) -> dict[str, int | float]:
        """What a user's kernel may be given besides sizes and tensors, at these sizes."""
        return {}

    @property
    def implied_sizes(self) -> set[str]:
        """Those that a kernel learns from indices or offsets among the inputs, and so need not be told."""
        return set()

    @property
    def flops(self) -> int:
        """0 if they are not counted; no rate is then shown."""
        return 0

    @property
    def work(self) -> int:
        """Its flops, or a guess at them that is never shown."""
        return self.flops

    @property
    def least_bytes(self) -> int:
        """Every tensor read or written once; one that is updated in place is both."""
        return sum(self.used(x.name, x.nbytes) * (1 + x.in_place) for x in self.tensors)

    def used(self, buffer: str, nbytes: int) -> int:
        """How many of a buffer's bytes a launch touches."""
        return nbytes

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """Regions are boxes of the first."""
        return tuple(tensor for tensor in self.tensors if tensor.role is Role.OUTPUT)

    @abstractmethod
    def cases(self, plan: PlanT) -> Iterable[tuple[Sequence[int], Fill]]:
        """Small sizes that meet the edges of the plan's tiles. They are rounded up to its granule."""

    def variants(self, plan: PlanT) -> Iterable[Self]:
        """What a small case runs in its place: the same sizes and launches, with the work laid out anew."""
        return (self,)

    @property
    def row_spans(self) -> Sequence[range]:
        """Runs of the output's rows that no tile crosses."""
        return (range(self.sizes.extent[1]),)

    @property
    def label(self) -> str:
        """What tells one case of this op from another."""
        return str(self.sizes)

    def fills(self, plan: PlanT) -> tuple[Fill, ...]:
        """Those that the op's own sizes need. The first is the one that is counted and timed."""
        return (Fill.NORMAL,)

    @abstractmethod
    def cost(self, plan: PlanT, region: Region | None = None) -> float:
        """Of emulating the region, or everything, as a share of what one case may take."""

    @abstractmethod
    def shrunk(self, plan: PlanT) -> Iterable[Sequence[int]]:
        """Affordable sizes with the same ragged edges, the likest first."""

    def reference_cost(self, regions: Sequence[Region] | None) -> float:
        """Of the reference for these regions, or for everything, as a share of what one case may take."""
        return self.flops / _REFERENCE_FLOPS if regions is None else 0

    def enclosing(self, regions: Sequence[Region]) -> Sequence[Region]:
        """What `reference` covers for them, if it cannot compute less than some larger part."""
        return regions

    @abstractmethod
    def make_inputs(self, plan: PlanT, case: Case) -> Inputs:
        """Only what the case's regions need is made, so that a huge problem costs little."""

    def packed(self, plan: PlanT, inputs: Inputs, regions: Sequence[Region]) -> "dict[str, NDArray[Any]]":
        """The plan's input buffers, by name."""
        return dict(inputs)

    @abstractmethod
    def reference(
        self, plan: PlanT, inputs: Inputs, arrays: "Mapping[str, NDArray[Any]]", region: Region
    ) -> Iterator[Expectation]:
        """What the buffers in `arrays` must hold for this region of the output, after a run."""
