"""GGUF's quantised formats. `blocks` is always a uint8 array (rows, row bytes), as a file stores them.

The arithmetic is the `gguf` package's. It is imported late, because most runs never need it.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilesweep.errors import InputError
from tilesweep.spec.arithmetic import round_up
from tilesweep.spec.types import WeightFormat

Blocks = NDArray[np.uint8]


def quantise(values: NDArray[Any], fmt: WeightFormat) -> Blocks:
    """`values` is (rows, k)."""
    import gguf

    if fmt not in (WeightFormat.Q8_0, WeightFormat.Q4_0):
        raise InputError(
            f"weights cannot be quantised to {fmt}, only to q8_0 or q4_0; q4_k is read from GGUF"
        )
    rows, k = values.shape
    if k % fmt.block_weights:
        raise InputError(
            f"{fmt} needs rows of a multiple of {fmt.block_weights} weights, and these have {k}; "
            f"the next is {round_up(k, fmt.block_weights)}"
        )
    if rows == 0:
        return np.empty((0, k // fmt.block_weights * fmt.block_bytes), np.uint8)
    with np.errstate(all="ignore"):
        blocks: Blocks = gguf.quantize(np.ascontiguousarray(values, np.float32), _ggml_type(fmt))
    if not np.isfinite(_halves(blocks, fmt)[..., 0]).all():
        raise InputError(f"the weights hold NaN, infinity or values too large for the f16 scale of {fmt}")
    return blocks


def dequantise(blocks: Blocks, fmt: WeightFormat) -> NDArray[np.float64]:
    """The exact weights, (rows, k)."""
    first, *others = _terms(blocks, fmt)
    return sum(others, first)


def magnitudes(blocks: Blocks, fmt: WeightFormat) -> NDArray[np.float64]:
    """The sum of the absolute terms of each weight. Rounding errors scale with this, not with the weight."""
    first, *others = map(np.abs, _terms(blocks, fmt))
    return sum(others, first)


def random_blocks(
    fmt: WeightFormat, rows: int, k: int, rng: np.random.Generator, *, integers: bool = False
) -> Blocks:
    """Weights of about unit size, with scales that differ from block to block.

    With `integers`, every weight and every term of one is a small whole number, so that products are exact.
    """
    count = (rows, k // fmt.block_weights)
    blocks = rng.integers(0, 256, (*count, fmt.block_bytes), np.uint8)
    halves = blocks.view(np.float16)
    if fmt is WeightFormat.Q4_K and integers:
        blocks[..., 4:12] &= 0x03  # scales and minima of 0 to 3, without their high bits
        blocks[..., 12:16] &= 0x33
        halves[..., 0], halves[..., 1] = 1, rng.choice([2, 5], count)
    elif fmt is WeightFormat.Q4_K:
        halves[..., 0] = rng.uniform(0.5, 1.5, count) / 260
        halves[..., 1] = halves[..., 0] * rng.uniform(6.5, 8.5, count)  # centres the weights
    elif integers:
        halves[..., 0] = rng.choice([1, 2, -1], count)
        if fmt is WeightFormat.Q8_0:
            blocks[..., 2:] = rng.integers(-4, 5, (*count, 32), np.int8).view(np.uint8)
    else:
        spread = 74 if fmt is WeightFormat.Q8_0 else 4.6  # of uniform random codes
        halves[..., 0] = rng.uniform(0.5, 1.5, count) * rng.choice([-1, 1], count) / spread
    return blocks.reshape(rows, count[1] * fmt.block_bytes)


class Fields(NamedTuple):
    """Blocks taken apart, for repacking. No bit is lost or rounded."""

    codes: NDArray[np.uint8]  # (rows, k), in K order: a byte, or a nibble as stored
    factors: NDArray[np.float16]  # (rows, blocks, 1) of d; for Q4_K (rows, blocks, 2) of d and dmin
    groups: NDArray[np.uint8] | None  # Q4_K: (rows, blocks, 8, 2) of each group's 6-bit scale and minimum


def fields(blocks: Blocks, fmt: WeightFormat) -> Fields:
    split = _split(blocks, fmt)
    rows, count, _ = split.shape
    k = count * fmt.block_weights
    if fmt is WeightFormat.Q8_0:
        return Fields(split[..., 2:].reshape(rows, k), _halves(blocks, fmt)[..., :1], None)
    # A run of bytes holds that many weights in its low nibbles, and the next as many in its high ones.
    runs = split[..., None, 2:] if fmt is WeightFormat.Q4_0 else split[..., 16:].reshape(rows, count, 4, 32)
    codes = np.stack([runs & 15, runs >> 4], axis=-2).reshape(rows, k)
    if fmt is WeightFormat.Q4_0:
        return Fields(codes, _halves(blocks, fmt)[..., :1], None)
    from gguf.quants import Q4_K

    groups = np.stack(Q4_K.get_scale_min(split[..., 4:16].reshape(-1, 12)), axis=-1)
    return Fields(codes, _halves(blocks, fmt)[..., :2], groups.reshape(rows, count, 8, 2))


def _split(blocks: Blocks, fmt: WeightFormat) -> Blocks:
    """As (rows, blocks in a row, block bytes)."""
    rows, row_bytes = blocks.shape
    return np.ascontiguousarray(blocks).reshape(rows, row_bytes // fmt.block_bytes, fmt.block_bytes)


def _halves(blocks: Blocks, fmt: WeightFormat) -> NDArray[np.float16]:
    """Each block as f16: its scale is the first, and for Q4_K the scale of the minima is the second."""
    return _split(blocks, fmt).view(np.float16)


def _terms(blocks: Blocks, fmt: WeightFormat) -> list[NDArray[np.float64]]:
    """What each weight is the sum of. gguf works in f32, in which each term is exact and their sum is not."""
    import gguf

    if len(blocks) == 0:
        return [np.empty((0, blocks.shape[1] // fmt.block_bytes * fmt.block_weights))]
    parts = [blocks]
    if fmt is WeightFormat.Q4_K:
        parts = [np.array(blocks, order="C"), np.array(blocks, order="C")]
        for silenced, part in enumerate(parts):
            _halves(part, fmt)[..., silenced] = 0
    return [gguf.dequantize(np.ascontiguousarray(part), _ggml_type(fmt)).astype(np.float64) for part in parts]


def _ggml_type(fmt: WeightFormat) -> Any:
    import gguf

    return gguf.GGMLQuantizationType[fmt.name]
