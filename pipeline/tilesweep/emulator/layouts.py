"""Where the tensor-core instructions keep each element, in registers and in shared memory.

Callers reach these through the module, so that a test can replace one rule with a misreading of it.
In a warp, lane 4g + t is thread t of group g.
"""

import numpy as np

from tilesweep.emulator.arrays import WARP, Array, chunk


def _rows(registers: list[Array], halves: int) -> Array:
    """Register `half + halves * q` holds the q-th piece of row `8 * half + g`, spread over group g."""
    piece = chunk(4 * registers[0].itemsize)
    pieces = np.concatenate(registers).view(piece).reshape(len(registers) // halves, halves, -1, 8)
    rows = np.ascontiguousarray(pieces.transpose(2, 1, 3, 0))
    return rows.view(np.uint8).reshape(len(rows), 8 * halves, -1)


def a_rows(registers: list[Array], m: int) -> Array:
    """The bytes of A, from its fragment: [warps, m, bytes of k]."""
    return _rows(registers, m // 8)


def b_columns(registers: list[Array]) -> Array:
    """The bytes of B, from its fragment: [warps, 8, bytes of k]."""
    return _rows(registers, 1)


def accumulator_elements(product: Array) -> Array:
    """[warps, m, n] -> [elements, lanes].

    For each 8 columns in turn, and each 8 rows within them, a lane holds row g, columns 2t and 2t + 1.
    """
    warps, m, n = product.shape
    tiles = product.reshape(warps, m // 8, 8, n // 8, 4, 2)
    return np.ascontiguousarray(tiles.transpose(3, 1, 5, 0, 2, 4)).reshape(-1, warps * WARP)


def transpose_8x8(rows: Array) -> Array:
    """The `.trans` of ldmatrix and stmatrix, on a contiguous run of 8x8 matrices of 16-bit elements."""
    return np.ascontiguousarray(rows.view(np.uint16).reshape(-1, 8, 8).swapaxes(1, 2))


def load_transposed_16x16(rows: Array) -> Array:
    """ldmatrix.m16n16 on bytes: register r of lane 4g + t has rows 4t to 4t + 3 of column 8r + g."""
    return np.ascontiguousarray(rows.view(np.uint8).reshape(-1, 16, 16).swapaxes(1, 2)).reshape(-1)


def store_transposed_16x8(registers: Array) -> Array:
    """stmatrix.m16n8 on bytes: byte 2j + i of lane 4g + t goes to row 2t + i, column 8j + g."""
    return np.ascontiguousarray(registers.view(np.uint8).reshape(-1, 8, 4, 2, 2).transpose(0, 2, 4, 3, 1))


def sparse_indices(metadata: Array, selector: int, unit: int) -> Array:
    """[warps, 16, 32 / unit]: where each `unit` bytes of a sparse A lie among their four in the dense A.

    With units of two bytes, a pair of lanes in group g splits k, and each has rows g and g + 8 in its halves.
    With single bytes, lane t has row g + 8 (t % 2), and half t // 2 of k.
    """
    words = metadata.reshape(-1, 8, 4)[:, :, 2 * selector :][:, :, : 4 // unit]
    fields = words[..., None] >> np.arange(0, 32, 2, dtype=np.uint32) & 3
    return fields.reshape(len(words), 8, 2, 2, -1).transpose(0, 3, 1, 2, 4).reshape(len(words), 16, -1)


def swizzle(addresses: Array, span: int | Array) -> Array:
    """Permute 16-byte units within `span` bytes (16 for no swizzle), keyed on bits 7 to 9 of the address."""
    return np.asarray(addresses ^ addresses >> 3 & span - 16)


def descriptor_fields(descriptors: Array) -> tuple[Array, Array, Array, Array]:
    """A wgmma descriptor's start address, leading byte offset, stride byte offset and swizzle span."""
    start, leading, stride = ((descriptors >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    return start, leading, stride, np.array([16, 128, 64, 32]).take(descriptors >> 62 & 3)


def k_major_units(start: Array, leading: Array, stride: Array, span: Array, rows: int) -> Array:
    """Unswizzled addresses [..., rows, 2] of the two 16-byte units that hold each row's k elements."""
    row, unit = np.arange(rows)[:, None], np.arange(2)
    return start + row // 8 * stride + row % 8 * span + unit * np.where(span == 16, leading, 16)


def mn_major_units(
    start: Array, leading: Array, stride: Array, span: Array, rows: int, itemsize: int = 2
) -> Array:
    """Unswizzled addresses [..., k, units] of the 16-byte units that hold all rows' elements for each k."""
    k, byte = np.arange(32 // itemsize)[:, None], np.arange(0, rows * itemsize, 16)
    along_rows, along_k = np.where(span == 16, stride, leading), np.where(span == 16, leading, stride)
    return start + byte // span * along_rows + byte % span + k // 8 * along_k + k % 8 * span
