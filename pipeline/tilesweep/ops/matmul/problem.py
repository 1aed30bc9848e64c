"""Problem: `out[batch, m, n] = epilogue(a[batch, m, k] · b)`, row-major, where `b` holds the weights.

With groups there is one batch, and each run of the rows of `a` meets its own expert's matrix of `b`.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilesweep.errors import InputError
from tilesweep.formats.grouped import Int4Group
from tilesweep.formats.quantised import FORMATS, Format
from tilesweep.ops.matmul import cases
from tilesweep.ops.matmul.groups import Groups, parse_groups, scaled, spans, spelled
from tilesweep.ops.matmul.inputs import make_inputs, packed
from tilesweep.ops.matmul.packing import Packing
from tilesweep.ops.matmul.plan import MatmulPlan
from tilesweep.ops.matmul.reference import expectations
from tilesweep.ops.matmul.scaled import SIDE, scales_shape
from tilesweep.ops.matmul.shape import Shape
from tilesweep.spec.arithmetic import ceil_div, round_up
from tilesweep.spec.buffers import BufferSpec, Role
from tilesweep.spec.case import Fill
from tilesweep.spec.epilogue import Extent, Step, operands_of, parse_epilogue
from tilesweep.spec.names import require_count
from tilesweep.spec.op import MAX_TENSOR_ELEMENTS, Op, TensorSpec, require_sizes
from tilesweep.spec.tile_map import Region
from tilesweep.spec.types import USUAL_GROUP_SIZE, DType, Layout, WeightFormat

# Beyond this a sum of int8 products could overflow its int32 accumulator.
MAX_INT8_K = 2**17 - 1
_USUAL_OUT = {DType.I8: DType.I32, DType.TF32: DType.F32, DType.E4M3: DType.BF16}


@dataclass(frozen=True)
class Problem(Op[MatmulPlan]):
    """Unless the weights are `dense`, `dtype` is the type of the activations `a` alone."""

    name = "matmul"
    config_group = "problem"
    has_tiled_sums = True

    m: int
    n: int
    k: int
    batch: int
    dtype: DType
    out_dtype: DType
    weights: WeightFormat
    b_layout: Layout
    epilogue: tuple[Step, ...]
    group_size: int = USUAL_GROUP_SIZE  # int4_group's alone
    groups: Groups = ()

    @classmethod
    def of(
        cls,
        m: int,
        n: int,
        k: int,
        batch: int = 1,
        *,
        dtype: str = "f16",
        out_dtype: str | None = None,
        weights: str = "dense",
        b_layout: str = "nk",
        epilogue: Any = (),
        group_size: int | None = None,
        groups: Sequence[int] | None = None,
    ) -> "Problem":
        """From values as a config spells them. `Problem.of(**problem.to_json())` gives it back."""
        element = DType.parse(dtype, "problem.dtype")
        out = DType.parse(out_dtype or _USUAL_OUT.get(element, element), "problem.out_dtype")
        stored = WeightFormat.parse(weights, "problem.weights")
        if group_size is not None and stored is not WeightFormat.INT4_GROUP:
            raise InputError(f"problem.group_size is for problem.weights=int4_group, not {stored}")
        return cls(
            *(m, n, k, batch),
            dtype=element,
            out_dtype=DType.F32 if out is DType.TF32 else out,
            weights=WeightFormat.DENSE if stored.dtype is element else stored,
            b_layout=Layout.parse(b_layout, "problem.b_layout"),
            epilogue=parse_epilogue(epilogue),
            group_size=USUAL_GROUP_SIZE if group_size is None else group_size,
            groups=parse_groups(groups),
        )

    @classmethod
    def from_json(cls, config: Mapping[str, Any]) -> "Problem":
        return cls.of(**{key: value for key, value in config.items() if key not in ("file", "tensor")})

    def __post_init__(self) -> None:
        require_sizes("problem", self.shape._asdict())
        if self.groups:
            self._check_groups()
        largest = max(self.batch * self.m * max(self.n, self.k), self.planes("b") * self.n * self.k)
        if largest > MAX_TENSOR_ELEMENTS:
            raise InputError(f"{self.shape} has an operand of {largest} elements; the limit is 2^36")
        if self.dtype is DType.I32:
            raise InputError("problem.dtype=i32 is an output type; the integer input type is i8")
        if self.out_dtype is DType.E4M3:
            raise InputError(
                "problem.out_dtype=e4m3 is an input type; its products are stored as bf16, f16 or f32"
            )
        if self.dtype is DType.I8 and self.k > MAX_INT8_K:
            raise InputError(f"problem.k={self.k} could overflow an i32 sum; the limit is {MAX_INT8_K}")
        if self.is_quantised:
            self._check_quantised()
        for step in self.epilogue:
            step.check_accumulator(self.dtype.is_integer)

    def _check_groups(self) -> None:
        if sum(self.groups) != self.m:
            raise InputError(f"problem.m={self.m} is not the sum of problem.groups, {sum(self.groups)}")
        if self.batch > 1:
            raise InputError(f"problem.batch={self.batch} must be 1 with problem.groups")

    def _check_quantised(self) -> None:
        block = self.weights.block_weights
        if self.k % block:
            raise InputError(
                f"problem.k={self.k} must be a multiple of {block} for {self.weights}; "
                f"the next is {round_up(self.k, block)}"
            )
        if require_count("problem.group_size", self.group_size) % 32:
            raise InputError(f"problem.group_size={self.group_size} must be a multiple of 32")
        if self.b_layout is not Layout.NK:
            raise InputError(f"{self.weights} blocks run along k, so problem.b_layout must be nk")
        if self.dtype in (DType.I8, DType.TF32, DType.E4M3) and not self.is_block_scaled:
            taken = "f32, f16, bf16 or e4m3" if self.weights is WeightFormat.FP8_BLOCK else "f32, f16 or bf16"
            raise InputError(f"{self.weights} weights take {taken} activations, not {self.dtype}")

    @property
    def shape(self) -> Shape:
        return Shape(self.m, self.n, self.k, self.batch)

    @property
    def sizes(self) -> Shape:
        return self.shape

    def resized(self, sizes: Iterable[int]) -> "Problem":
        """Groups keep their proportions."""
        shape = Shape(*sizes)
        return replace(self, **shape._asdict(), groups=self.groups and scaled(self.groups, shape.m))

    def planes(self, operand: str) -> int:
        """How many matrices "a" or "b" has."""
        return len(self.groups) if self.groups and operand == "b" else self.batch

    @property
    def used_matrices(self) -> int:
        """Of `b`. That of an expert with no rows is never read."""
        return len(self.row_spans) * self.batch

    @property
    def row_spans(self) -> list[range]:
        return [rows for _, rows in spans(self.groups or (self.m,), range(self.m))]

    @property
    def usual_rows(self) -> int:
        """That share a matrix of `b`, on average over the rows. A kernel's defaults suit so many."""
        return ceil_div(sum(count * count for count in self.groups or (self.m,)), self.m)

    def as_batch(self, rows: int | None = None) -> "Problem":
        """With a batch for each expert that has rows: so many rows each, or else as many as the largest."""
        if not self.groups:
            return self
        return replace(self, m=rows or max(self.groups), batch=self.used_matrices, groups=())

    def tiles_down(self, rows: int) -> int:
        """Of so many rows each, in one batch."""
        return sum(ceil_div(count, rows) for count in self.groups or (self.m,))

    @property
    def tensors(self) -> tuple[TensorSpec, ...]:
        m, n, k, batch = self.shape
        b = (self.planes("b"), *((k, n) if self.b_layout is Layout.KN else (n, k)))
        operands = self.operands().items()
        return (
            TensorSpec("a", (batch, m, k), self.dtype),
            TensorSpec("b", b, self.weights if self.is_quantised else self.b_dtype),
            *[TensorSpec("groups", (len(self.groups),), DType.I32)] * bool(self.groups),
            *[TensorSpec("a_scales", scales_shape(self.shape), DType.F32)] * self.is_block_scaled,
            *(TensorSpec(name, self.operand_shape(extent), self.operand_dtype) for name, extent in operands),
            TensorSpec("out", (batch, m, n), self.out_dtype, Role.OUTPUT),
        )

    def buffers(self, packings: tuple[Packing, Packing]) -> list[BufferSpec]:
        """The packed inputs, the epilogue's operands and the output."""
        a, b = packings
        return [*a.buffers(self, "a"), *b.buffers(self, "b"), *(each.buffer for each in self.tensors[2:])]

    @property
    def is_quantised(self) -> bool:
        return self.weights.is_quantised

    @property
    def b_dtype(self) -> DType:
        """Of weights that are not quantised."""
        return self.weights.dtype or self.dtype

    @property
    def is_block_scaled(self) -> bool:
        """Both operands are FP8, and the input `a_scales` has a scale for each 128 of a row of `a`."""
        return self.dtype is DType.E4M3 and self.weights is WeightFormat.FP8_BLOCK

    @property
    def format(self) -> Format:
        """Of quantised weights."""
        return Int4Group(self.group_size) if self._has_group_size else FORMATS[self.weights]

    @property
    def _has_group_size(self) -> bool:
        return self.weights is WeightFormat.INT4_GROUP

    @property
    def accumulator(self) -> DType:
        return DType.I32 if self.dtype.is_integer else DType.F32

    @property
    def operand_dtype(self) -> DType:
        """Of bias and other epilogue operands: the output's type if all is float, else the accumulator's."""
        return self.accumulator if self.dtype.is_integer or self.out_dtype.is_integer else self.out_dtype

    def operands(self) -> dict[str, Extent]:
        return operands_of(self.epilogue)

    def operand_shape(self, extent: Extent) -> tuple[int, ...]:
        """Each expert has its own value for a column, as it has its own bias."""
        cols = (len(self.groups), self.n) if self.groups else (self.n,)
        return {Extent.ROW: (self.m,), Extent.COL: cols}.get(extent, (self.batch, self.m, self.n))

    @property
    def least_bytes(self) -> int:
        """Stored blocks repeat their scale in each row, but a block-scaled kernel reads it once."""
        repeats = (self.n - ceil_div(self.n, SIDE)) * (self.k // SIDE) * self.used_matrices
        return super().least_bytes - DType.F32.itemsize * repeats * self.is_block_scaled

    def used(self, buffer: str, nbytes: int) -> int:
        of_experts = buffer.partition("_")[0] == "b" or self.operands().get(buffer) is Extent.COL
        return nbytes * self.used_matrices // self.planes("b") if of_experts else nbytes

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.shape)

    @property
    def weight_row_bytes(self) -> int:
        if self.is_quantised:
            return self.k // self.weights.block_weights * self.weights.block_bytes
        return self.k * self.b_dtype.itemsize

    # These work from the plan, which holds the problem.
    shrunk = staticmethod(cases.shrunk)
    cases = staticmethod(cases.edge_cases)
    make_inputs = staticmethod(make_inputs)
    packed = staticmethod(packed)
    reference = staticmethod(expectations)

    def variants(self, plan: MatmulPlan) -> Iterable["Problem"]:
        return [replace(self, groups=each) for each in cases.other_groups(plan)] if self.groups else (self,)

    def fills(self, plan: MatmulPlan) -> tuple[Fill, ...]:
        """Beyond the K that the cases reach, a bound could hide a lost product, or lost mantissa bits."""
        is_long = self.k > 2 * plan.stages * plan.tile.k
        is_whole = self.dtype.is_integer or plan.precision.int8_activations
        return (Fill.NORMAL, *[Fill.INTEGERS] * (is_long or is_whole), *[Fill.WIDE] * (not is_whole))

    def cost(self, plan: MatmulPlan, region: Region | None = None) -> float:
        batches, rows, cols = region or Region.whole(self.shape)
        parts = (part for _, part in spans(self.groups or (self.m,), rows))
        return sum(cases.cost(plan, Shape(len(part), len(cols), self.k, len(batches))) for part in parts)

    def to_json(self) -> dict[str, Any]:
        names = {name: str(getattr(self, name)) for name in ("dtype", "out_dtype", "weights", "b_layout")}
        return {
            **self.shape._asdict(),
            **names,
            **({"group_size": self.group_size} if self._has_group_size else {}),
            **({"groups": list(self.groups)} if self.groups else {}),
            "epilogue": [step.to_json() for step in self.epilogue],
        }

    @property
    def label(self) -> str:
        return f"{self.shape} in {spelled(self.groups)}" if self.groups else str(self.shape)

    def __str__(self) -> str:
        weights = "" if self.weights is WeightFormat.DENSE else f" {self.weights}"
        weights += f"/{self.group_size}" * self._has_group_size
        layout = " kn" if self.b_layout is Layout.KN else ""
        usual = _USUAL_OUT.get(self.dtype, self.dtype)
        out = f" to {self.out_dtype}" if self.out_dtype is not usual else ""
        return f"{self.label} {self.dtype}{weights}{layout}{out}" + "".join(
            f"+{step}" for step in self.epilogue
        )
