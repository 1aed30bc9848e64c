"""What the items of `kernel.args` mean."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilesweep.errors import InputError, Rejected
from tilesweep.numpy_types import numpy_dtype
from tilesweep.ops.elementwise import Elementwise
from tilesweep.ops.matmul import Problem
from tilesweep.spec.arithmetic import ceil_div
from tilesweep.spec.buffers import Argument, BufferSpec, Pointer, Role, Scalar, StructOf, TensorMapOf
from tilesweep.spec.epilogue import operand_names
from tilesweep.spec.expressions import Expression, Number
from tilesweep.spec.names import listed, require_keys
from tilesweep.spec.op import Op

_SCALARS = {
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "bf16": "bfloat16",
    "bool": "bool",
}
_ELEMENTS = {**_SCALARS, "e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}
# Each form of argument, by the key that starts it, with the keys that may follow.
_FORMS = {
    "buffer": ("dtype",),
    "workspace": ("zero", "name", "dtype"),
    "tensor_map": ("box", "swizzle", "shape", "strides", "dtype", "by_pointer"),
    "struct": ("align", "by_pointer"),
}
_MOST_AXES, _MAP_UNIT = 5, 16


def _element(written: Mapping[str, Any]) -> str | None:
    if (name := written.get("dtype")) is not None and str(name) not in _ELEMENTS:
        raise InputError(f"kernel.args has the dtype {name}, which is not one of {', '.join(_ELEMENTS)}")
    return name and _ELEMENTS[name]


class Binder:
    """Turns written arguments into launch arguments, and gathers the workspaces that they declare."""

    def __init__(self, op: Op, buffers: list[BufferSpec], prepared: bool, python: bool = False) -> None:
        """With `python`, a plain number has the type that Python would give it."""
        self._python = python
        self.buffers = {buffer.name: buffer for buffer in buffers}
        self._names: Mapping[str, Number] = {}
        self._prepared = prepared
        # An operand also answers to its step's name, such as `bias`, if no earlier step has taken that.
        self._aliases = {"c": "out"} if isinstance(op, Problem) else {}
        steps = op.epilogue if isinstance(op, Problem) else op.steps if isinstance(op, Elementwise) else ()
        for index, step in enumerate(steps):
            if len(step.operands) == 1:
                self._aliases.setdefault(
                    str(step) if str(step).isidentifier() else step.operation, *operand_names(index, step)
                )

    def bind_all(self, written: Sequence[Any], names: Mapping[str, Number]) -> tuple[Argument, ...]:
        """Those of one launch, whose expressions have these names."""
        self._names = names
        return tuple(map(self._bind, written))

    def _bind(self, written: Any) -> Argument:
        if written is None or written == "null":
            return Pointer(None)
        if not isinstance(written, Mapping):
            return self._plain(written)
        if form := next((key for key in _FORMS if key in written), None):
            require_keys(written, (form, *_FORMS[form]), "kernel.args")
        elif len(require_keys(written, (*_SCALARS, *_FORMS), "kernel.args")) != 1:
            raise InputError(f"kernel.args has {dict(written)}; a typed value has one key, as in {{i64: k}}")
        match form:
            case "buffer":
                return Pointer(self._buffer(written[form]), _element(written))
            case "workspace":
                return self._workspace(written)
            case "struct":
                return self._struct(written)
            case "tensor_map":
                mapped = self._tensor_map(written)
                return StructOf((mapped,), by_pointer=True) if written.get("by_pointer") else mapped
        ((kind, value),) = written.items()
        return self._scalar(_SCALARS[kind], value)

    def _plain(self, written: Any) -> Argument:
        """A buffer by name, or else an expression: a float goes as f32, and anything else as int."""
        name = str(written)
        if name in self.buffers or name in self._aliases:
            return Pointer(self._buffer(name))
        if name.isidentifier() and name not in self._names:
            return Pointer(self._buffer(name))
        if not self._python:
            is_float = isinstance(self._names.get(name, written), float)
            return self._scalar("float32" if is_float else "int32", written)
        value = Expression(name).value(self._names)
        return self._scalar({bool: "bool", int: "int64", float: "float64"}[type(value)], written)

    def _buffer(self, written: Any) -> str:
        name = str(written) if written in self.buffers else self._aliases.get(str(written), str(written))
        if name not in self.buffers and not self._prepared:
            known = ", ".join([*self.buffers, *(name for name in self._aliases if name != "c")])
            raise InputError(f"kernel.args names {name}, which is not a size, a define or one of {known}")
        return name

    def _scalar(self, dtype: str, written: Any) -> Scalar:
        if "float" in dtype:
            return Scalar(dtype, float(Expression(str(written)).value(self._names)))
        if dtype == "bool":
            return Scalar(dtype, bool(Expression(str(written)).value(self._names)))
        value, limits = self._whole(written), np.iinfo(dtype)
        if not limits.min <= value <= limits.max:
            raise Rejected(
                f"the argument {written} is {value}, which does not fit {dtype}; use {{i64: {written}}}"
            )
        return Scalar(dtype, value)

    def _workspace(self, written: Mapping[str, Any]) -> Pointer:
        size = self._whole(written["workspace"])
        if size < 1:
            raise Rejected(f"the workspace `{written['workspace']}` has {size} bytes")
        name = str(
            written.get("name") or f"workspace{sum(b.role is Role.WORKSPACE for b in self.buffers.values())}"
        )
        dtype = _element(written) or "uint8"
        elements = ceil_div(size, numpy_dtype(dtype).itemsize)
        spec = BufferSpec(name, dtype, (elements,), Role.WORKSPACE, zeroed=bool(written.get("zero")))
        if self.buffers.setdefault(name, spec) != spec:
            raise InputError(f"kernel.args declares {name} twice; after the first time, give only its name")
        return Pointer(name)

    def _struct(self, written: Mapping[str, Any]) -> StructOf:
        def member(each: Any) -> Argument:
            """A list is an array, or a struct within."""
            if isinstance(each, list | tuple):
                return self._struct({"struct": each})
            return self._bind({"bool": each} if isinstance(each, bool) else each)

        alignment = self._whole(written.get("align", 1))
        if alignment < 1 or alignment.bit_count() > 1:
            raise InputError(f"kernel.args has align: {alignment}, which is not a power of two")
        members = tuple(map(member, listed(written["struct"])))
        return StructOf(members, alignment, by_pointer=bool(written.get("by_pointer")))

    def _tensor_map(self, written: Mapping[str, Any]) -> TensorMapOf:
        """With no shape, a box of two sizes makes a 2-D map, over which the batches lie one below another."""
        name, swizzle = self._buffer(written["tensor_map"]), self._whole(written.get("swizzle", 0))
        box, shape, strides = (
            tuple(map(self._whole, listed(written.get(key)))) for key in ("box", "shape", "strides")
        )
        if (
            not 1 <= len(box) <= _MOST_AXES
            or min(box) < 1
            or max(box) > 256
            or swizzle not in (0, 32, 64, 128)
        ):
            raise Rejected(
                f"a tensor map needs a box of sizes from 1 to 256, at most {_MOST_AXES} of them, "
                f"and a swizzle of 0, 32, 64 or 128, not {list(box)} and {swizzle}"
            )
        if shape and (len(shape) != len(box) or min(shape) < 1):
            raise Rejected(f"the tensor map of {name} has the box {list(box)}, but the shape {list(shape)}")
        mapped = TensorMapOf(name, box, swizzle, shape=shape or None, dtype=_element(written))
        spec = self.buffers.get(name)
        if strides:
            if not (dtype := mapped.dtype or (spec.dtype if spec else None)):
                raise InputError(f"`prepare` makes {name}, so a tensor map of it with strides needs a dtype")
            mapped = replace(mapped, strides=_in_bytes(strides, len(box), numpy_dtype(dtype).itemsize))
        if spec:
            *outer, _ = mapped.over(spec.dtype, spec.shape).strides
            for stride in (stride for stride in reversed(outer) if stride % _MAP_UNIT or stride < 0):
                raise Rejected(
                    f"a tensor map needs rows in units of {_MAP_UNIT} bytes, and those of {name} are {stride}"
                )
        return mapped

    def _whole(self, written: Any) -> int:
        return Expression(str(written)).whole(self._names)


def _in_bytes(strides: tuple[int, ...], rank: int, itemsize: int) -> tuple[int, ...]:
    """The last axis is contiguous, so its stride shows the unit. The driver's form leaves it out."""
    if len(strides) == rank - 1:
        return (*strides, itemsize)
    if len(strides) != rank or strides[-1] not in (1, itemsize):
        raise Rejected(
            f"a tensor map has the strides {list(strides)}; it needs {rank}, from the outermost axis, "
            f"and the last is 1 if they count elements or {itemsize} if they count bytes"
        )
    return tuple(stride * itemsize // strides[-1] for stride in strides)
