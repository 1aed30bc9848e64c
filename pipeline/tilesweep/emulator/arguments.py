"""Checks a call's arguments against the kernel's parameters, and gives each array an address."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tilesweep.emulator.arrays import Array
from tilesweep.emulator.buffer import Buffer, require_contiguous
from tilesweep.emulator.memory.global_memory import Allocation
from tilesweep.emulator.memory.layout import ALLOCATION_BITS, FIRST_ALLOCATION, Layout
from tilesweep.emulator.ptx.syntax import Variable
from tilesweep.emulator.tensor_map import TensorMap
from tilesweep.errors import InputError

Argument = Array | Buffer | TensorMap | np.generic | int | float | None


class Binder:
    """Collects the allocations of one launch. The module's own variables come first."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.allocations = [
            Allocation.of(variable.name, data, writable=variable.space == "global")
            for variable, data in layout.module_data.items()
        ]
        self._buffers: dict[Buffer, int] = {}

    def add(self, allocation: Allocation) -> int:
        self.allocations.append(allocation)
        return FIRST_ALLOCATION + len(self.allocations) - 1 << ALLOCATION_BITS

    def bind(self, args: Sequence[Argument], block: Array) -> int:
        """Fill `block`, the call's parameter bytes, and return its address."""
        parameters = self._layout.parameters
        if isinstance(args, np.ndarray) or len(args) != len(parameters):
            given = "an array, not a tuple" if isinstance(args, np.ndarray) else len(args)
            raise InputError(f"the kernel takes {len(parameters)} arguments, but got {given}")
        addresses = self._place_arrays(args)
        for index, (argument, (parameter, offset)) in enumerate(zip(args, parameters.items(), strict=True)):
            data = self._encode(index, argument, parameter, addresses.get(index, 0))
            block[offset : offset + parameter.size] = np.frombuffer(data, np.uint8)
        return self.add(Allocation.of("the kernel's parameters", block, writable=False))

    def _place_arrays(self, args: Sequence[Argument]) -> dict[int, int]:
        """Arrays that overlap share one allocation, so that races between them are seen."""
        pending = []
        for index, argument in enumerate(args):
            holder = argument.array if isinstance(argument, TensorMap) else argument
            if isinstance(argument, np.ndarray):
                require_contiguous(argument, f"argument {index}")
            if isinstance(holder, Buffer | np.ndarray):
                array = holder.array if isinstance(holder, Buffer) else holder
                low, high = byte_bounds(array)
                pending.append((low, -high, not isinstance(holder, Buffer), index, holder, array))
        addresses, start, last = {}, 0, None
        for low, negated_high, _, index, holder, array in sorted(pending, key=lambda item: item[:4]):
            if last is not None and low < last.host + last.size:
                if isinstance(holder, Buffer) and holder is not last.buffer:
                    raise InputError(f"{holder.name} overlaps {last.name}; pass one Buffer for both")
                if -negated_high > last.host + last.size:
                    last.size, last.array = -negated_high - last.host, (last.array, array)
                last.writable &= array.flags.writeable or (low, -negated_high) == (
                    last.host,
                    last.host + last.size,
                )
            elif isinstance(holder, Buffer):
                if holder not in self._buffers:
                    allocation = Allocation(
                        holder.name, array, low, array.nbytes, array.flags.writeable, index, holder
                    )
                    self._buffers[holder] = self.add(allocation)
                start = self._buffers[holder]
                last = self.allocations[(start >> ALLOCATION_BITS) - FIRST_ALLOCATION]
            else:
                last = Allocation(
                    f"argument {index}", array, low, -negated_high - low, array.flags.writeable, index
                )
                start = self.add(last)
            addresses[index] = start + low - last.host
        return addresses

    def _encode(self, index: int, argument: Argument, parameter: Variable, address: int) -> bytes:
        floating = parameter.type in ("f32", "f64")
        if isinstance(argument, TensorMap):
            what, data = "a TensorMap", argument.record(address)
            if parameter.size == 8:  # the kernel takes a pointer to the map
                address = self.add(Allocation.of(f"tensor map {index}", np.frombuffer(data, np.uint8)))
                data = address.to_bytes(8, "little")
        elif argument is None or isinstance(argument, Buffer | np.ndarray):
            what, data = "a pointer", b"" if floating else address.to_bytes(8, "little")
        elif isinstance(argument, np.generic):
            what, data = f"a {argument.dtype.name}", argument.tobytes()
            kind = argument.dtype.kind
            if (floating and kind in "iub") or (kind == "f" and parameter.type[0] in "us" and len(data) > 2):
                data = b""
        elif isinstance(argument, int | float):
            what, data = f"the Python number {argument!r}", _python_number(argument, parameter)
        else:
            raise InputError(f"argument {index} is a {type(argument).__name__}; pass a NumPy array or scalar")
        if len(data) != parameter.size:
            expected = f".{parameter.type} of {parameter.size} bytes"
            raise InputError(f"argument {index} is {what}, but the kernel's parameter is {expected}")
        return data


def _python_number(value: int | float, parameter: Variable) -> bytes:
    """Python numbers have no width, so they take the parameter's. Empty if the value does not suit it."""
    if parameter.type in ("f32", "f64"):
        return np.array(value, f"f{parameter.size}").tobytes()
    bits = 8 * parameter.size
    if isinstance(value, int) and bits <= 64 and -(1 << bits) // 2 <= value < 1 << bits:
        return (value % (1 << bits)).to_bytes(parameter.size, "little")
    return b""
