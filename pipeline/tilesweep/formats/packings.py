"""Quantised weights as GEMV reads them: the stored blocks, or planes that allow aligned 16-byte loads.

`gemv_weights.cuh` is the device's side of this.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tilesweep.spec.arithmetic import ceil_div
from tilesweep.spec.buffers import BufferSpec
from tilesweep.spec.packing import Packing
from tilesweep.spec.problem import Problem
from tilesweep.spec.types import WeightFormat

if TYPE_CHECKING:
    from numpy.typing import NDArray


@dataclass(frozen=True)
class QuantisedPacking(Packing):
    weights: WeightFormat

    def accepts(self, problem: Problem, operand: str) -> bool:
        return operand == "b" and problem.weights is self.weights

    def __str__(self) -> str:
        return str(self.weights)


@dataclass(frozen=True)
class StoredBlocks(QuantisedPacking):
    """The bytes of the GGUF file."""

    def buffers(self, problem: Problem, operand: str) -> tuple[BufferSpec, ...]:
        return (BufferSpec(operand, "uint8", (problem.batch, problem.n, problem.weight_row_bytes)),)

    def pack(self, rows: "NDArray[Any]", batch: int, first: int, buffers: "list[NDArray[Any]]") -> None:
        buffers[0][batch, first : first + len(rows)] = rows

    def __str__(self) -> str:
        return f"{self.weights} as stored"


@dataclass(frozen=True)
class Planes(QuantisedPacking):
    """A plane of codes with a byte for each K index, and a plane of scales; as many bytes as are stored.

    The 4-bit formats put rows 2i and 2i + 1 in the low and high nibbles of the same bytes. A load then meets
    as many bytes of activations as it has itself, so those loads are contiguous too, and serve both rows.
    """

    @property
    def rows_in_byte(self) -> int:
        return 1 if self.weights is WeightFormat.Q8_0 else 2

    def buffers(self, problem: Problem, operand: str) -> tuple[BufferSpec, ...]:
        rows = (problem.batch, ceil_div(problem.n, self.rows_in_byte))
        scale_bytes = problem.weight_row_bytes * self.rows_in_byte - problem.k
        return (
            BufferSpec(operand, "uint8", (*rows, problem.k)),
            BufferSpec(f"{operand}_scales", "uint8", (*rows, scale_bytes)),
        )

    def pack(self, rows: "NDArray[Any]", batch: int, first: int, buffers: "list[NDArray[Any]]") -> None:
        from tilesweep.formats.quantised import fields

        for half in range(self.rows_in_byte):
            skipped = (half - first) % self.rows_in_byte
            mine = rows[skipped :: self.rows_in_byte]
            if len(mine) == 0:
                continue
            start = (first + skipped) // self.rows_in_byte
            codes, scales = (buffer[batch, start : start + len(mine)] for buffer in buffers)
            values, factors, groups = fields(mine, self.weights)

            records = scales.reshape(len(mine), factors.shape[1], -1)
            width = factors.shape[2]
            records.view("float16")[..., half * width : (half + 1) * width] = factors
            if self.weights is WeightFormat.Q8_0:
                codes[:] = values
            else:
                # Q4_0's q - 8, in two's complement, is q with its top bit flipped.
                _set_bits(codes, values ^ 8 if groups is None else values, 4 * half, 4)
            if groups is not None:
                _place_groups(records, groups, half)


def _place_groups(records: "NDArray[Any]", groups: "NDArray[Any]", half: int) -> None:
    """After d and dmin of both rows, a record has 24 bits for each group: 8 low halves, then 8 high bytes."""
    low, high = records[..., 8:24].view("uint16"), records[..., 24:]
    both = groups[..., 0] | groups[..., 1].astype("uint16") << 6
    if half == 0:
        _set_bits(low, both, 0, 12)
    else:
        _set_bits(low, both & 15, 12, 4)
        high[:] = both >> 4


def _set_bits(words: "NDArray[Any]", values: "NDArray[Any]", shift: int, bits: int) -> None:
    """The other bits belong to the other row of the pair, which may be packed before or after."""
    words &= ~words.dtype.type((1 << bits) - 1 << shift)
    words |= values << shift
