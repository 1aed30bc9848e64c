"""Calling a declared op's reference, and deriving an error bound from how far it moves."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tilesweep.errors import InputError
from tilesweep.ops import hooks
from tilesweep.ops.arrays import Array
from tilesweep.ops.bounds import F32_TINY, stored_as
from tilesweep.ops.declared import flashinfer
from tilesweep.ops.declared.declaration import DeclaredTensor, OpDeclaration
from tilesweep.ops.wide import WIDE_MEAN
from tilesweep.spec.case import Expected, Fill
from tilesweep.spec.plan import Precision
from tilesweep.spec.types import DType, RawType

_F32 = DType.F32.unit_roundoff
PERTURBED_RUNS = 12  # the largest of so many normal deviates is near 2, and under 0.3 once in 10^7 times
_NARROW_ROUNDINGS = 5  # that the perturbation of a 16-bit input stands for
_LONGEST_BIASED_SUM = 2**16
_LEAST_BOUND = 2**8 * F32_TINY  # a fast division gives 0 for a divisor over 2^126


@dataclass(frozen=True)
class Evaluation:
    """The reference on one piece of an op."""

    declared: OpDeclaration
    inputs: Mapping[str, Array]  # as stored
    scalars: Mapping[str, int | float]
    sizes: Mapping[str, int]
    shapes: Mapping[str, tuple[int, ...]]  # of the outputs
    terms: int  # of the longest sum that it is likely to have

    def values(self) -> dict[str, Array]:
        with self._function() as function:
            return self._run(function, self._given)

    def expected(self, precision: Precision, fill: Fill, found: Mapping[str, Array]) -> dict[str, Expected]:
        """The costly part of the bound is left out if all that was `found` lies well within the rest."""
        # Roundings: a few for each fast-math function, and a random walk over a sum's terms.
        working = (16 + 4 * math.sqrt(self.terms)) * (1 + precision.truncates)
        working *= precision.accumulator.unit_roundoff or _F32
        narrow = max((_narrow_roundoff(each.dtype) for each in self.declared.inputs), default=0)
        relative = working + 2 * narrow
        if fill is Fill.WIDE:  # its sums have terms so alike that every rounding goes the same way
            relative += min(self.terms, _LONGEST_BIASED_SUM) / 2 * _F32

        def bounded(tensor: DeclaredTensor, values: Array, moved: Array | float) -> Expected:
            sizes = np.where(np.isfinite(values), np.abs(values), 0)
            # An absolute tolerance is meant for values near 1, and grows with a row of wide-range ones.
            scale = np.maximum(sizes.mean(-1, keepdims=True), 1) if fill is Fill.WIDE and sizes.ndim else 1
            given = tensor.tolerance
            stated = given.atol * scale + given.rtol * sizes if given else 0 * sizes
            if not _is_derived(tensor, fill):
                return Expected(values, stated)
            if tensor.dtype.is_integer:
                return Expected(values, np.maximum(stated, moved + 0.5 * (values != np.rint(values))))
            # What cancels against a constant, as in 1 + tanh(x), no change of an input shows.
            typical = min(sizes.mean(), 1) if fill is Fill.NORMAL else 1
            cancelled = (32 * _F32 * (WIDE_MEAN if fill is Fill.WIDE else 1) + 2 * narrow) * typical
            bound = moved + relative * sizes + cancelled + _LEAST_BOUND
            assert isinstance(tensor.dtype, DType)
            return Expected(values, np.maximum(stated, stored_as(Expected(sizes, bound), tensor.dtype).bound))

        outputs = self.declared.outputs
        with self._function() as function, np.errstate(all="ignore"):
            values = self._run(function, self._given)
            cheap = {each.name: bounded(each, values[each.name], 0) for each in outputs}
            if all(_is_well_within(found[x.name], cheap[x.name]) for x in outputs if _is_derived(x, fill)):
                return cheap
            moved = self._movement(function, values, working)
            for name in (x.name for x in outputs if fill is Fill.NORMAL and not x.tolerance):
                if moved[name].size >= 4 and np.median(moved[name]) > np.abs(values[name]).mean() / 2 + 1e-3:
                    raise InputError(
                        f"no bound can be derived for {name}: the reference is random, or a rounding of its "
                        "inputs changes it entirely; give other fills, or a tolerance"
                    )
            return {each.name: bounded(each, values[each.name], moved[each.name]) for each in outputs}

    def _movement(self, function: Callable[..., Any], values: Mapping[str, Array], working: float) -> Any:
        """The furthest that each element goes when the inputs are off by as much as a kernel's roundings."""
        steps = {
            each.name: (working + _NARROW_ROUNDINGS * _narrow_roundoff(each.dtype)) / 2
            for each in self.declared.inputs
            if _is_continuous(each, self._given[each.name])
        }
        rng, moved = np.random.default_rng(0), {name: np.zeros(each.shape) for name, each in values.items()}
        pools = {name: rng.standard_normal(self._given[name].size + 1009 * PERTURBED_RUNS) for name in steps}
        # An integer steps where a value is near a tie, and one run of a mirrored pair is sure to cross it.
        mirrored = any(each.dtype.is_integer for each in self.declared.outputs)
        for run in range(PERTURBED_RUNS):
            given, sign = dict(self._given), (-1) ** run
            first = 1009 * (run - run % 2 if mirrored else run)
            for name, step in steps.items():
                noise = pools[name][first : first + given[name].size].reshape(given[name].shape)
                given[name] = given[name] * (1 + sign * step * noise)
            for name, value in self.scalars.items():  # in a few runs alone, since it may be an exponent
                if isinstance(value, float) and run < 2:
                    given[name] = given[name] * (1 + sign * working)
            for name, other in self._run(function, given).items():
                distance = np.abs(other - values[name])
                np.maximum(moved[name], distance, out=moved[name], where=np.isfinite(distance))
        return moved

    @functools.cached_property
    def _given(self) -> dict[str, Any]:
        given: dict[str, Any] = {}
        for each in self.declared.inputs:
            kind = bool if each.dtype is RawType.BOOL else np.int64 if each.dtype.is_integer else np.float64
            values = self.inputs[each.name].astype(kind)
            given[each.name] = values if each.shape else values.reshape(())
        return given | {
            name: float(np.float32(x)) if isinstance(x, float) else x for name, x in self.scalars.items()
        }

    @contextlib.contextmanager
    def _function(self) -> Iterator[Callable[..., Any]]:
        name = self.declared.reference
        where = ", ".join(f"{key}={size}" for key, size in self.sizes.items())
        loader = (
            flashinfer.reference(Path(name)) if flashinfer.is_definition(name) else hooks.user_function(name)
        )
        try:
            with loader as function:
                yield function
        except InputError as error:
            raise InputError(f"{error} (with {where})") from None

    def _run(self, function: Callable[..., Any], given: Mapping[str, Any]) -> dict[str, Array]:
        # Copies, since a reference may well work in place.
        own = {name: each.copy() if isinstance(each, np.ndarray) else each for name, each in given.items()}
        tensors = {name: own[name] for name in self.inputs}
        with np.errstate(all="ignore"):
            returned = hooks.called(function, tensors, {**self.sizes, **own})
        names, label = self.declared.result_names, Path(self.declared.reference).name
        if not isinstance(returned, Mapping):
            parts = returned if isinstance(returned, tuple) else (returned,)
            returned = dict(zip(names, parts, strict=True)) if len(parts) == len(names) else {}
        if missing := [name for name in names if returned.get(name) is None]:
            raise InputError(
                f"{label} must return {', '.join(missing)}: one array, or a dict of them by name"
            )
        results = {name: np.asarray(returned[name], np.float64) for name in names}
        for name, shape in self.shapes.items():
            if np.squeeze(results[name]).shape != tuple(size for size in shape if size != 1):
                raise InputError(f"{label} returned {name} with the shape {results[name].shape}, not {shape}")
        return {name: results[name].reshape(shape) for name, shape in self.shapes.items()}


def _is_derived(tensor: DeclaredTensor, fill: Fill) -> bool:
    """A stated tolerance is meant for ordinary data, so on other data it is only the least bound."""
    return tensor.tolerance is None or fill is not Fill.NORMAL


def _is_well_within(found: Array, expected: Expected) -> bool:
    return bool((np.abs(found.astype(np.float64) - expected.values) <= expected.bound / 2).all())


def _is_continuous(tensor: DeclaredTensor, values: Array) -> bool:
    """Floats that are all whole numbers may be a mask, which the reference compares for equality."""
    assert tensor.fill
    return not tensor.dtype.is_integer and (tensor.fill.is_data or bool((values != np.rint(values)).any()))


def _narrow_roundoff(dtype: DType | RawType) -> float:
    """Of the intermediates that a kernel for this type may round. Those of an 8-bit float are 16-bit."""
    is_narrow = isinstance(dtype, DType) and dtype.unit_roundoff > _F32
    return min(DType(dtype).unit_roundoff, DType.BF16.unit_roundoff) if is_narrow else 0.0
