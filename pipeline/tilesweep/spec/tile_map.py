"""Which block of a launch computes which part of the output. `schedule.cuh` is the device's side of this."""

from dataclasses import dataclass
from typing import NamedTuple

from tilesweep.spec.arithmetic import ceil_div
from tilesweep.spec.problem import Shape

Dim3 = tuple[int, int, int]


class Region(NamedTuple):
    """A box of the output."""

    batches: range
    rows: range
    cols: range

    @classmethod
    def whole(cls, shape: Shape) -> "Region":
        return cls(range(shape.batch), range(shape.m), range(shape.n))

    @property
    def size(self) -> int:
        return len(self.batches) * len(self.rows) * len(self.cols)

    @property
    def slices(self) -> tuple[slice, slice, slice]:
        batches, rows, cols = (slice(span.start, span.stop) for span in self)
        return batches, rows, cols


@dataclass(frozen=True)
class TileMap:
    """Grid x counts output tiles, y groups of batches, and z slices of K.

    Tiles are numbered in vertical bands `band` tiles wide, each walked row by row; the last band may be
    narrower. A band of 1 is column-major order, and None is row-major.
    """

    rows: int
    cols: int | None  # None: a block serves every column, as a pass over `a` does
    batches: int = 1
    slices: int = 1
    band: int | None = None

    def tiles(self, shape: Shape) -> tuple[int, int]:
        return ceil_div(shape.m, self.rows), ceil_div(shape.n, self.cols or shape.n)

    def grid(self, shape: Shape) -> Dim3:
        down, across = self.tiles(shape)
        return down * across, ceil_div(shape.batch, self.batches), self.slices

    def number(self, shape: Shape, tile_row: int, tile_col: int) -> int:
        down, across = self.tiles(shape)
        band = self.band or across
        first = tile_col // band * band
        return first * down + tile_row * min(band, across - first) + tile_col - first

    def blocks(self, shape: Shape, region: Region) -> list[Dim3]:
        """Every block that touches the region."""

        def touching(span: range, size: int) -> range:
            return range(span.start // size, ceil_div(span.stop, size))

        return [
            (self.number(shape, tile_row, tile_col), group, k_slice)
            for k_slice in range(self.slices)
            for group in touching(region.batches, self.batches)
            for tile_row in touching(region.rows, self.rows)
            for tile_col in touching(region.cols, self.cols or shape.n)
        ]
