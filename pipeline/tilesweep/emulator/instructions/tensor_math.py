"""The arithmetic of the tensor cores.

Products are exact, and are summed in float32 (float64 for f64) with rounding to nearest. Hardware
sums in an unspecified order and truncates, so its last bits can differ.
"""

from functools import cache
from typing import Any

import numpy as np

from tilesweep.emulator.arrays import Array
from tilesweep.numpy_types import numpy_dtype

ELEMENT_BITS = {
    "f16": 16,
    "bf16": 16,
    "tf32": 32,
    "f64": 64,
    "s8": 8,
    "u8": 8,
    "s4": 4,
    "u4": 4,
    "e4m3": 8,
    "e5m2": 8,
}
ACCUMULATORS: dict[str, Any] = {"f16": np.float16, "f32": np.float32, "f64": np.float64, "s32": np.int32}

_TABULATED = {"f16": "float16", "e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}
_TF32_BITS = np.uint32(0xFFFFE000)


@cache
def _table(type_: str) -> Array:
    bits = ELEMENT_BITS[type_]
    return np.asarray(
        np.arange(1 << bits, dtype=f"u{bits // 8}").view(numpy_dtype(_TABULATED[type_])).astype(np.float32)
    )


def elements(raw: Array, type_: str) -> Array:
    """Bytes to numbers, along the last axis. One instruction's integer sums are exact in float32."""
    if type_ in _TABULATED:
        return _table(type_).take(raw.view(f"u{ELEMENT_BITS[type_] // 8}"), mode="wrap")
    if type_ == "bf16":
        return np.asarray(raw.view(numpy_dtype("bfloat16")).astype(np.float32))
    if type_ == "tf32":
        return (raw.view(np.uint32) & _TF32_BITS).view(np.float32)
    if type_ == "f64":
        return raw.view(np.float64)
    values = raw.view(np.int8 if type_[0] == "s" else np.uint8)
    if ELEMENT_BITS[type_] == 4:
        values = np.stack((values << 4 >> 4, values >> 4), axis=-1).reshape(*raw.shape[:-1], -1)
    return values.astype(np.float32)


def accumulate(product: Array, registers: list[Array], source: str, result: str, saturate: bool) -> Array:
    """Add the accumulator's registers to `product` [elements, lanes], which is consumed.

    Returns the new registers, [registers, lanes]. An f16 register holds two elements.
    """
    lanes = product.shape[1]
    addend = np.concatenate(registers).view(ACCUMULATORS[source])
    if source == "f16":
        addend = addend.reshape(-1, lanes, 2).swapaxes(1, 2)
    addend = addend.reshape(product.shape)
    if result == "s32":
        total = product.astype(np.int64) + addend
        return np.asarray((total.clip(-(2**31), 2**31 - 1) if saturate else total).astype(np.uint32))
    product += addend
    if result == "f16":
        pairs = np.ascontiguousarray(product.reshape(-1, 2, lanes).swapaxes(1, 2), np.float16)
        return pairs.view(np.uint32)[:, :, 0]
    return product.view(np.uint64 if result == "f64" else np.uint32)
