"""RowOp: `y[rows, cols]` from `x[rows, cols]` and a few operands, each row by itself, in f32 arithmetic."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from tilesweep.errors import InputError
from tilesweep.ops.arrays import Array, lazy_zeros, rounded
from tilesweep.ops.bounds import stored_as
from tilesweep.ops.wide import SPIKED_ROWS, wide
from tilesweep.spec.arithmetic import round_up
from tilesweep.spec.buffers import Role
from tilesweep.spec.case import Case, Expectation, Expected, Fill, Inputs
from tilesweep.spec.epilogue import Extent
from tilesweep.spec.op import MAX_TENSOR_ELEMENTS, Op, TensorSpec, require_sizes
from tilesweep.spec.plan import Plan
from tilesweep.spec.tile_map import Dim3, Region
from tilesweep.spec.types import DType

FLOATS = (DType.F32, DType.F16, DType.BF16)
_EMULATED_ELEMENTS = 2**20  # of one case


class RowShape(NamedTuple):
    rows: int
    cols: int

    @property
    def extent(self) -> Dim3:
        return 1, self.rows, self.cols

    def __str__(self) -> str:
        return f"{self.rows}x{self.cols}"


class View(NamedTuple):
    """A tensor's type, and the columns that its buffer has on each side of it."""

    dtype: DType
    before: int = 0
    after: int = 0


class WorkingTypes(NamedTuple):
    accumulator: DType
    intermediate: DType  # to which a value may be rounded between the parts of the op


@dataclass(frozen=True, kw_only=True)
class RowOp(Op[Plan]):
    rows: int = 4096
    cols: int = 4096
    dtype: DType = DType.F16
    views: tuple[tuple[str, View], ...] = ()  # of the tensors that a graph keeps in a wider buffer or type

    reduces: ClassVar[bool] = True  # whether an element depends on its whole row

    def __post_init__(self) -> None:
        require_sizes("op.sizes", self.sizes._asdict())
        if self.rows * self.cols > MAX_TENSOR_ELEMENTS:
            raise InputError(f"{self.sizes} has {self.rows * self.cols} elements; the limit is 2^36")
        if self.dtype not in FLOATS:
            raise InputError(f"op.dtype={self.dtype} is not one of {', '.join(FLOATS)}")

    @classmethod
    def from_json(cls, config: Mapping[str, Any]) -> Self:
        own = {key: value for key, value in config.items() if key not in ("name", "sizes", "dtype")}
        return cls(**config["sizes"], dtype=DType.parse(config["dtype"], "op.dtype"), **own)

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, "sizes": self.sizes._asdict(), "dtype": str(self.dtype)}

    @property
    def operands(self) -> dict[str, Extent]:
        """What it reads besides `x`."""
        return {}

    @abstractmethod
    def expected(self, working: WorkingTypes, x: Array, *operands: Array) -> Expected:
        """Before the result is stored. All are float64, and the operands broadcast against `x`."""

    @property
    def sizes(self) -> RowShape:
        return RowShape(self.rows, self.cols)

    def resized(self, sizes: Iterable[int]) -> Self:
        rows, cols = sizes
        return replace(self, rows=rows, cols=cols)

    @property
    def extents(self) -> dict[str, Extent]:
        return {"x": Extent.MATRIX, **self.operands, "y": Extent.MATRIX}

    def view(self, name: str) -> View:
        return dict(self.views).get(name, View(self.dtype))

    @property
    def tensors(self) -> tuple[TensorSpec, ...]:
        def spec(name: str, extent: Extent) -> TensorSpec:
            dtype, before, after = self.view(name)
            width = before + self.cols + after
            shape = {Extent.ROW: (self.rows,), Extent.COL: (width,)}.get(extent, (self.rows, width))
            return TensorSpec(name, shape, dtype, Role.OUTPUT if name == "y" else Role.INPUT)

        return tuple(spec(*each) for each in self.extents.items())

    def cases(self, plan: Plan) -> Iterator[tuple[RowShape, Fill]]:
        """One element, each side of a warp, a block and a tile, and a row of several tiles."""
        (rows, cols), (_, unit) = plan.tile, plan.granule
        yield RowShape(1, 1), Fill.NORMAL
        for edge in sorted({32 * unit, plan.main_launch.threads * unit, cols}):
            yield from ((RowShape(rows + 1, edge + side * unit), Fill.NORMAL) for side in (-1, 0, 1))
        yield from ((RowShape(2 * rows + 1, size), Fill.WIDE) for size in (3 * unit, 3 * cols + unit))
        if self.reduces:
            yield RowShape(SPIKED_ROWS, plan.main_launch.threads * unit), Fill.WIDE
            yield RowShape(SPIKED_ROWS // 2, cols + unit), Fill.WIDE

    def fills(self, plan: Plan) -> tuple[Fill, ...]:
        return Fill.NORMAL, Fill.WIDE

    def cost(self, plan: Plan, region: Region | None = None) -> float:
        _, rows, cols = map(len, region or Region.whole(self.sizes))
        tile_rows, tile_cols = plan.tile
        return round_up(rows, tile_rows) * round_up(cols, tile_cols) / _EMULATED_ELEMENTS

    def shrunk(self, plan: Plan) -> Iterator[RowShape]:
        rows, cols = plan.tile
        few = min(self.rows, rows + (self.rows % rows or rows))
        yield RowShape(few, min(self.cols, round_up(_EMULATED_ELEMENTS // few, cols) + self.cols % cols))

    def make_inputs(self, plan: Plan, case: Case) -> Inputs:
        rng, inputs = np.random.default_rng([case.seed, *self.sizes]), Inputs()
        for spec in (spec for spec in self.tensors if spec.role is Role.INPUT):
            dtype = self.view(spec.name).dtype
            array = inputs[spec.name] = lazy_zeros(spec.shape, dtype.storage)
            for region in case.covered:
                part = self._part(spec.name, array, region)
                values: Array = rng.standard_normal(part.shape, np.float32)
                if case.fill is Fill.WIDE and spec.name == "x":
                    cols = range(self.cols) if self.reduces else region.cols
                    values = wide(values, (region.rows, cols), self.cols)
                part[...] = rounded(values, dtype)
        return inputs

    def reference(
        self, plan: Plan, inputs: Inputs, arrays: Mapping[str, Array], region: Region
    ) -> Iterator[Expectation]:
        intermediate = self.view("x").dtype if plan.precision.rounds_intermediates else DType.F32
        working = WorkingTypes(plan.precision.accumulator, intermediate)
        step = max(_EMULATED_ELEMENTS // (self.cols if self.reduces else len(region.cols)), 1)
        for first in range(0, len(region.rows), step):
            box = region._replace(rows=region.rows[first : first + step])
            given = (self._part(name, inputs[name], box).astype(np.float64) for name in ("x", *self.operands))
            cols = box.slices[2] if self.reduces else slice(None)
            expected = Expected(*(part[None, :, cols] for part in self.expected(working, *given)))
            found = self._part("y", arrays["y"], box)[None, :, cols]
            yield Expectation("y", found, stored_as(expected, self.view("y").dtype), box)

    def _part(self, name: str, array: Array, region: Region) -> Array:
        """What the region depends on, with two axes."""
        rows, cols = region.slices[1], range(self.cols) if self.reduces else region.cols
        if (extent := self.extents[name]) is Extent.ROW:
            return array[rows, None]
        before = self.view(name).before
        return array[None if extent is Extent.COL else rows, before + cols.start : before + cols.stop]

    def __str__(self) -> str:
        return f"{self.name} {self.sizes} {self.dtype}"
