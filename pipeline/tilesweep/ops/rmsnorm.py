"""`op=rmsnorm`: y = x / sqrt(mean(x²) + epsilon) · scale, over each row."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tilesweep.errors import InputError
from tilesweep.ops.arrays import Array
from tilesweep.ops.bounds import F32_TINY, stored_as, sum_roundings
from tilesweep.ops.rows import RowOp, WorkingTypes
from tilesweep.spec.case import Expected
from tilesweep.spec.epilogue import Extent
from tilesweep.spec.tile_map import Sizes
from tilesweep.spec.types import DType


@dataclass(frozen=True, kw_only=True)
class RmsNorm(RowOp):
    name = "rmsnorm"

    epsilon: float = 1e-5

    def __post_init__(self) -> None:
        super().__post_init__()
        if type(self.epsilon) not in (int, float) or not 0 <= self.epsilon < 1e38:
            raise InputError(f"op.epsilon must be a finite number of at least 0, not {self.epsilon!r}")

    def to_json(self) -> dict[str, Any]:
        return {**super().to_json(), "epsilon": self.epsilon}

    @property
    def operands(self) -> dict[str, Extent]:
        return {"scale": Extent.COL}

    @property
    def flops(self) -> int:
        return 4 * self.rows * self.cols

    def scalars(self, sizes: Sizes) -> dict[str, int | float]:
        return {"epsilon": float(self.epsilon)}

    def expected(self, working: WorkingTypes, x: Array, *operands: Array) -> Expected:
        normed = x / np.sqrt(np.mean(x * x, axis=1, keepdims=True) + float(np.float32(self.epsilon)))
        # The root halves the error of the sum. 8 more roundings are for the root itself and two products.
        share = sum_roundings(self.cols) / 2 * working.accumulator.unit_roundoff + 8 * DType.F32.unit_roundoff
        bound = stored_as(Expected(normed, share * np.abs(normed)), working.intermediate).bound
        return Expected(normed * operands[0], bound * np.abs(operands[0]) + F32_TINY)


OP = RmsNorm
