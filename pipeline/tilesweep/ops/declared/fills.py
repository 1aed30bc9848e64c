"""How a declared op's inputs get their values."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilesweep.errors import InputError
from tilesweep.ops import hooks
from tilesweep.ops.arrays import Array
from tilesweep.spec.expressions import Expression
from tilesweep.spec.names import listed
from tilesweep.spec.types import DType, RawType

# Each kind, as it is written with its values.
_FORMS = {
    "normal": ("mean", "deviation"),
    "range": ("low", "high"),
    "indices": ("count",),
    "distinct": ("count",),
    "offsets": ("total",),
    "mask": ("share",),
    "constant": ("value",),
}
_AUTO, _WIDE, _FUNCTION = "auto", "wide", "function"


@dataclass(frozen=True)
class InputFill:
    kind: str
    values: tuple[Expression, ...] = ()
    function: str = ""

    @property
    def is_data(self) -> bool:
        """Whether zeros may stand for the parts that no comparison needs."""
        return self.kind in (_AUTO, _WIDE, "normal")

    @property
    def is_unstated(self) -> bool:
        return self.kind == _AUTO

    @property
    def indexed(self) -> set[str]:
        """The sizes that its values pick from."""
        return self.values[0].names if self.kind in ("indices", "distinct") else set()

    def requirements(self, shape: Sequence[Expression]) -> Iterator[Expression]:
        """Of the sizes, for such values to exist."""
        lengths = [f"({each.text})" for each in shape] or ["1"]
        if self.kind == "distinct":
            yield Expression(f"{' * '.join(lengths)} <= ({self.values[0].text})")
        if self.kind == "offsets":
            yield Expression(f"2 <= {lengths[-1]} <= ({self.values[0].text}) + 1")

    def drawn(
        self,
        rng: np.random.Generator,
        shape: tuple[int, ...],
        dtype: DType | RawType,
        sizes: Mapping[str, int],
    ) -> Array:
        given = [each.value(sizes) for each in self.values]
        if self.kind == _FUNCTION:
            with hooks.user_function(self.function) as function:
                values = np.asarray(hooks.called(function, {}, {**sizes, "rng": rng, "shape": shape}))
            if values.shape != shape:
                raise InputError(f"{self.function} returned the shape {values.shape}, not {shape}")
            return values
        try:
            return np.asarray(_drawn(self.kind, rng, shape, dtype, *given))
        except (ValueError, TypeError, OverflowError) as error:
            raise InputError(f"the fill {{{self.kind}: {given}}} has no {dtype} values: {error}") from None


def read_fill(written: Any, dtype: DType | RawType, key: str) -> InputFill:
    forms = ", ".join(f"{{{kind}: [{', '.join(parts)}]}}" for kind, parts in _FORMS.items())
    forms = f"normal, wide, {forms} or file.py:function"
    if written is None:
        if dtype.is_integer and dtype.itemsize > 1:
            raise InputError(
                f"{key} is needed for {dtype}: say {{indices: N}}, {{offsets: N}} or {{range: [a, b]}}"
            )
        return InputFill(_AUTO)
    if isinstance(written, str) and ":" in written:
        return InputFill(_FUNCTION, function=written)
    if written in ("normal", _WIDE) and not dtype.is_integer:
        return InputFill(written)
    if isinstance(written, Mapping) and len(written) == 1:
        ((kind, values),) = written.items()
        if kind in _FORMS and len(listed(values)) == len(_FORMS[kind]):
            return InputFill(kind, tuple(Expression(str(each)) for each in listed(values)))
    raise InputError(f"{key} is one of {forms}; {written!r} is not, for {dtype}")


def widened(fills: Mapping[str, InputFill], elements: Mapping[str, int]) -> list[str]:
    """Those that ask for it, or else the largest: a product of two wide inputs is ill-conditioned."""
    unstated = [name for name in elements if fills[name].is_unstated]
    asking = [name for name in elements if fills[name].kind == _WIDE]
    return asking or sorted(unstated, key=lambda name: -elements[name])[:1]


def exact(normal: Array) -> Array:
    """Powers of two, whose products are exact too."""
    return np.asarray(np.copysign(2.0 ** np.minimum(np.floor(2 * np.abs(normal)), 2), normal))


def _drawn(kind: str, rng: Any, shape: tuple[int, ...], dtype: DType | RawType, *given: Any) -> Any:
    if kind == _AUTO and dtype.is_integer:
        limits = np.iinfo(dtype.storage)
        return rng.integers(
            limits.min, 1 if dtype is RawType.BOOL else limits.max, shape, dtype.storage, True
        )
    if kind in (_AUTO, _WIDE, "normal"):
        values = rng.standard_normal(shape, np.float32)
        return values * given[1] + given[0] if given else values
    if kind == "range":
        return rng.integers(*given, shape, dtype.storage) if dtype.is_integer else rng.uniform(*given, shape)
    if kind == "constant":
        return np.full(shape, given[0])
    if kind == "mask":
        mask = rng.random(shape, np.float32) < given[0]
        # A row with nothing kept has no softmax.
        np.put_along_axis(mask, rng.integers(shape[-1], size=(*shape[:-1], 1)), True, -1)
        return mask
    if kind == "offsets":
        rows = (
            rng.choice(given[0] - 1, shape[-1] - 2, replace=False) + 1 for _ in range(math.prod(shape[:-1]))
        )
        return np.reshape([[0, *np.sort(cuts), given[0]] for cuts in rows], shape)
    values = rng.choice(given[0], math.prod(shape), replace=kind == "indices")
    for at, end in zip(rng.permutation(len(values))[:2], (given[0] - 1, 0), strict=False):
        values[values == end] = values[at]
        values[at] = end  # the first and the last index are always there
    return values.reshape(shape)
