"""`op=elementwise`: y = steps(x), where the steps are those of a matmul's epilogue."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tilesweep.ops.arrays import Array
from tilesweep.ops.bounds import apply_step, stored_as
from tilesweep.ops.rows import RowOp, WorkingTypes
from tilesweep.spec.case import Expected
from tilesweep.spec.epilogue import Extent, Step, operands_of, parse_epilogue


@dataclass(frozen=True, kw_only=True)
class Elementwise(RowOp):
    name = "elementwise"
    reduces = False

    steps: tuple[Step, ...] = parse_epilogue(["silu", "mul_unicast"])

    def __post_init__(self) -> None:
        super().__post_init__()
        for step in self.steps:
            step.check_accumulator(integer=False)

    @classmethod
    def from_json(cls, config: Mapping[str, Any]) -> Self:
        return super().from_json({**config, "steps": parse_epilogue(config["steps"])})

    def to_json(self) -> dict[str, Any]:
        return {**super().to_json(), "steps": [step.to_json() for step in self.steps]}

    @property
    def operands(self) -> dict[str, Extent]:
        return operands_of(self.steps)

    def expected(self, working: WorkingTypes, x: Array, *operands: Array) -> Expected:
        expected, rest = Expected(x, np.zeros_like(x)), iter(operands)
        for number, step in enumerate(self.steps):
            expected = stored_as(expected, working.intermediate) if number else expected
            given = [next(rest) for _ in step.operands]
            expected = apply_step(expected, step, given, working.accumulator.unit_roundoff)
        return expected

    def __str__(self) -> str:
        return super().__str__() + "".join(f"+{step}" for step in self.steps)


OP = Elementwise
