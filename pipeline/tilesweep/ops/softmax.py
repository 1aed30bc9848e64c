"""`op=softmax`: y = exp(x) / Σ exp(x), over each row."""

from dataclasses import dataclass

import numpy as np

from tilesweep.ops.arrays import Array
from tilesweep.ops.bounds import F32_TINY, stored_as, sum_roundings
from tilesweep.ops.rows import RowOp, WorkingTypes
from tilesweep.spec.case import Expected
from tilesweep.spec.types import DType


@dataclass(frozen=True, kw_only=True)
class Softmax(RowOp):
    name = "softmax"

    @property
    def flops(self) -> int:
        return 5 * self.rows * self.cols

    def expected(self, working: WorkingTypes, x: Array, *operands: Array) -> Expected:
        top, roundoff = x.max(axis=1, keepdims=True), DType.F32.unit_roundoff
        total = (weights := np.exp(x - top)).sum(axis=1, keepdims=True)
        # x may be scaled by log2(e) before or after the maximum is taken off, and exp2 is within 2 ulps.
        own = (4 + 2 * (top - x) + np.abs(x)) * roundoff * weights
        each = stored_as(Expected(weights, own), working.intermediate).bound / total
        of_sum = (
            each.sum(axis=1, keepdims=True) + sum_roundings(self.cols) * working.accumulator.unit_roundoff
        )
        return Expected(weights / total, each + (of_sum + 8 * roundoff) * weights / total + F32_TINY)


OP = Softmax
