"""The SIMD video instructions behind `__vadd4`, `__vcmpeq2` and the like, with default selectors."""

import numpy as np

from tilesweep.emulator.alu.compare import ORDER_TESTS
from tilesweep.emulator.alu.table import Opcode, Operation, Table
from tilesweep.emulator.alu.types import Array, Function, integer_dtype, join, raw_dtype, split

TABLE = Table()

_OPERATORS: dict[str, Function] = {
    "vadd": np.add,
    "vsub": np.subtract,
    "vavrg": lambda a, b: (a + b + (a + b >= 0)) >> 1,
    "vabsdiff": lambda a, b: np.abs(a - b),
    "vmin": np.minimum,
    "vmax": np.maximum,
}


@TABLE.define(" ".join(name + count for name in _OPERATORS for count in "24"), *["u32 s32"] * 3)
@TABLE.define("vset2 vset4", "u32 s32", "u32 s32")
def _on_parts(opcode: Opcode) -> Operation:
    name, width = opcode.name[:-1], 32 // int(opcode.name[-1])
    operator = _OPERATORS.get(name) or ORDER_TESTS[opcode.require(*ORDER_TESTS)]
    parts = [integer_dtype(f"{ptx_type[0]}{width}") for ptx_type in opcode.types]
    accumulates = opcode.flag("add")
    saturates = opcode.flag("sat", allowed=not accumulates and name != "vset")

    def apply(a: Array, b: Array, c: Array) -> Array:
        terms = operator(split(a, parts[-2]).astype(np.int32), split(b, parts[-1]).astype(np.int32))
        if accumulates:
            total: Array = c + terms.sum(axis=-1).astype(np.uint32)
            return total
        if saturates:
            terms = terms.clip(np.iinfo(parts[0]).min, np.iinfo(parts[0]).max)
        return join(terms.astype(raw_dtype(f"u{width}")))

    return Operation((*opcode.types[-2:], "b32"), ("b32",), apply)
