"""A declaration at some sizes: its shapes and its work, and its inputs and reference piece by piece."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from tilesweep.errors import InputError, Rejected
from tilesweep.ops.arrays import Array, lazy_zeros, rounded
from tilesweep.ops.declared import shapes
from tilesweep.ops.declared.declaration import DeclaredTensor, OpDeclaration
from tilesweep.ops.declared.fills import exact, widened
from tilesweep.ops.declared.pieces import Piece, covering, index_of, region_of
from tilesweep.ops.declared.reference import Evaluation
from tilesweep.ops.declared.sizes import sizes_of
from tilesweep.ops.wide import wide
from tilesweep.spec.arithmetic import Symbolic
from tilesweep.spec.case import Fill, Inputs
from tilesweep.spec.op import MAX_TENSOR_ELEMENTS, require_sizes
from tilesweep.spec.tile_map import Region
from tilesweep.spec.types import DType

# The reference's work is in elements, each worth so many flops.
_FLOPS_AN_ELEMENT, REFERENCE_WORK, _PIECE_WORK, _UNSPLIT_WORK = 128, 2**26, 2**21, 2**18


@dataclass(frozen=True)
class SizedDeclaration:
    declared: OpDeclaration
    values: tuple[int, ...]  # of its sizes

    def __post_init__(self) -> None:
        require_sizes("op.sizes", self._named)
        for each in (each for each in self.declared.requires if not each.value(self._named)):
            raise Rejected(f"the op requires `{each.text}`, which fails{each.given(self._named)}")
        for name, shape in self._shapes.items():
            if min(shape) < 1 or math.prod(shape) > MAX_TENSOR_ELEMENTS:
                raise Rejected(f"{name} would have the shape {list(shape)}; it takes 1 to 2^36 elements")
        self.scalars(self.sizes)
        if not isinstance(self.values[0], Symbolic) and self.flops < 0:
            raise Rejected(f"op.flops is {self.flops}")

    @property
    def sizes(self) -> Any:
        return sizes_of(self.declared.size_names, self.declared.outputs[0].shape, self.values)

    def resized(self, sizes: Iterable[int]) -> Self:
        return replace(self, values=tuple(sizes))

    def scalars(self, sizes: Any) -> dict[str, int | float]:
        return {name: each.value(sizes._asdict()) for name, each in self.declared.scalars}

    @property
    def flops(self) -> int:
        return round(self.declared.flops.value(self._named)) if self.declared.flops else 0

    @property
    def work(self) -> int:
        """With no flops stated: the largest product of two tensors, and more if rows read other rows."""
        if self.flops:
            return self.flops
        fills = [each.fill for each in self.declared.inputs if each.fill]
        indexed = {name for fill in fills for name in fill.indexed}
        walked = {name: size for name, size in self._named.items() if name not in indexed}
        used = [{name for axis in each.shape for name in axis.names} for each in self.declared.tensors]
        product = max(
            math.prod(walked.get(name, 1) for name in one | other) for one in used for other in used
        )
        main, small = self.declared.outputs[0], self._small({})
        # A ragged batch cannot be cut either, though its rows do not mix.
        rows = [] if any(fill.kind == "offsets" for fill in fills) else main.axes[:-1]
        mixed = [walked[x] for x in rows if x in walked and not _can_be_cut(small, x, (main,))]
        return 2 * product * max(mixed, default=1)

    @functools.cached_property
    def _named(self) -> dict[str, int]:
        return dict(zip(self.declared.size_names, self.values, strict=True))

    @functools.cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return {
            x.name: tuple(axis.whole(self._named) for axis in x.shape) or (1,) for x in self.declared.tensors
        }

    @property
    def _widened(self) -> list[str]:
        fills = {x.name: x.fill for x in self.declared.inputs if x.fill and not x.dtype.is_integer}
        return widened(fills, {name: math.prod(self._shapes[name]) for name in fills})

    def _at(self, sizes: Mapping[str, int] | None) -> Self | None:
        try:
            return self.resized(sizes[name] for name in self._named) if sizes else None
        except InputError:
            return None

    def _small(self, kept: Mapping[str, int]) -> Self:
        sizes = {name: 4 + 2 * at for at, name in enumerate(self._named)} | dict(kept)
        found = shapes.mended(sizes, self.declared.requires, self._named, dict.fromkeys(sizes, 1), kept)
        return self._at(found) or self

    def _spans(self, tensor: DeclaredTensor, piece: Piece) -> tuple[range, ...]:
        """A tensor with no axes is stored with one."""
        axes = zip(tensor.axes or [""], self._shapes[tensor.name], strict=True)
        return tuple(piece.get(axis, range(size)) for axis, size in axes)

    def _region(self, tensor: DeclaredTensor, piece: Piece) -> Region:
        return region_of(self._spans(tensor, piece), self._shapes[tensor.name])

    def _elements(self, piece: Piece) -> int:
        return sum(math.prod(map(len, self._spans(each, piece))) for each in self.declared.tensors)

    def _reference_work(self, piece: Piece) -> float:
        share = math.prod(len(span) / self._named[name] for name, span in piece.items())
        return self._elements(piece) + share * self.work / _FLOPS_AN_ELEMENT

    def _pieces(self, regions: Sequence[Region] | None) -> list[Piece]:
        whole = self._reference_work({})
        axes = {name: self._named[name] for name in (_independent(self) if whole > _UNSPLIT_WORK else ())}
        one = self._reference_work(dict.fromkeys(axes, range(1)))
        each = max(whole - one, 1) / max(math.prod(axes.values()) - 1, 1)
        most = max(int(max(_PIECE_WORK, one) / each), 1)
        return covering(
            [Region.whole(self.sizes)] if regions is None else regions, self.sizes.extent, axes, most
        )

    def _filled(self, tensor: DeclaredTensor, pieces: Sequence[Piece]) -> Iterable[tuple[range, ...]]:
        """Indices and masks are always whole, since they decide what any block touches."""
        assert tensor.fill
        return dict.fromkeys(
            self._spans(tensor, piece) for piece in (pieces if tensor.fill.is_data else [{}])
        )

    def _inputs(self, fill: Fill, seed: int, pieces: Sequence[Piece]) -> Inputs:
        inputs = Inputs()
        inputs.fill = fill
        for number, each in enumerate(self.declared.inputs):
            assert each.fill
            rng = np.random.default_rng([seed, number, *self.values])
            array = inputs[each.name] = lazy_zeros(self._shapes[each.name], each.dtype.storage)
            for spans in self._filled(each, pieces):
                values = each.fill.drawn(rng, tuple(map(len, spans)), each.dtype, self._named)
                if isinstance(each.dtype, DType) and not each.dtype.is_integer:
                    if each.fill.is_data and not each.fill.values:
                        values = self._varied(each, values, fill, spans)
                    values = rounded(values, each.dtype)
                array[index_of(spans)] = values
        return inputs

    def _varied(self, tensor: DeclaredTensor, normal: Array, fill: Fill, spans: Sequence[range]) -> Array:
        """What may be added to a wide input shares its tiny rows, or it would hide them."""
        if fill is Fill.INTEGERS:
            return exact(normal)
        shape, is_widened = self._shapes[tensor.name], tensor.name in self._widened
        is_alike = tensor.fill and tensor.fill.is_unstated and shape in map(self._shapes.get, self._widened)
        if (
            fill is Fill.WIDE and (is_widened or is_alike) and tensor.dtype.itemsize > 1
        ):  # FP8 cannot hold them
            return wide(normal, spans, (1, *shape)[-1], only_tiny=not is_widened)
        return normal

    def _evaluation(self, inputs: Inputs, piece: Piece) -> Evaluation:
        spans = {each.name: self._spans(each, piece) for each in self.declared.tensors}
        own = {name: array[index_of(spans[name])] for name, array in inputs.items()}
        outputs = {each.name: tuple(map(len, spans[each.name])) for each in self.declared.outputs}
        axes = (pair for x in self.declared.inputs for pair in zip(x.axes, spans[x.name], strict=False))
        terms = [len(span) for axis, span in axes if axis not in piece]
        terms += [each.size // min(map(math.prod, outputs.values())) for each in own.values()]
        sizes = self._named | {name: len(span) for name, span in piece.items()}
        return Evaluation(self.declared, own, self.scalars(self.sizes), sizes, outputs, max([1, *terms]))


@functools.lru_cache(maxsize=256)
def _independent(op: SizedDeclaration) -> tuple[str, ...]:
    """The sizes that lead every output, as far as the reference gives a slice's result from the slice alone.

    That is tried with every size small, and then with each of them at its own length.
    """
    outputs, found = tuple(op.declared.outputs), list[str]()
    leading = outputs[0].axes[:-1] or outputs[0].axes
    for at, name in enumerate(leading):
        if name not in op._named or any(each.axes[at : at + 1] != (name,) for each in outputs):
            break
        if not _can_be_cut(op._small({}), name, outputs):
            break
        long = op._small({name: op._named[name]})
        if long._reference_work({}) <= REFERENCE_WORK and not _can_be_cut(long, name, outputs):
            break
        found.append(name)
    return tuple(found)


@functools.lru_cache(maxsize=256)
def _can_be_cut(op: SizedDeclaration, name: str, outputs: tuple[DeclaredTensor, ...]) -> bool:
    size = op._named[name]
    if size == 1 or op._elements({}) > REFERENCE_WORK:
        return size == 1
    try:
        inputs = op._inputs(Fill.NORMAL, 0, [{}])
        whole = op._evaluation(inputs, {}).values()
        for span in (range(1), range(size // 2, min(size // 2 + 2, size)), range(size - 1, size)):
            part = op._evaluation(inputs, {name: span}).values()
            for each in outputs:
                wanted = whole[each.name][index_of(op._spans(each, {name: span}))]
                slack = 1e-6 * np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
                ulp = 2 * each.dtype.unit_roundoff if isinstance(each.dtype, DType) else 0  # it may round
                if not np.allclose(part[each.name], wanted, ulp, slack, equal_nan=True):
                    return False
    except InputError:  # a reference that fails at any size is reported when a case runs it
        return False
    return True
