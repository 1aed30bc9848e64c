"""For each packing, the C that turns weights as they are stored into it."""

from typing import NamedTuple

from tilesweep.errors import InputError
from tilesweep.export.bundle import Variant
from tilesweep.formats.packings import FragmentPlanes, Planes, StoredBlocks
from tilesweep.formats.panels import BlockPanels, FloatPanels
from tilesweep.spec.packing import Dense
from tilesweep.spec.types import Layout


class Packer(NamedTuple):
    template: str | None  # None: the kernel reads the weights as they are
    call: str  # sees `weights` and `packed`


def packer(variant: Variant, shape: str) -> Packer:
    """`shape` is a C expression."""
    problem, packing = variant.plan.problem, variant.plan.packings[1]
    parts = [f"packed + {offset}".removesuffix(" + 0") for offset in variant.packed.offsets.values()]

    def calling(name: str, *arguments: object) -> Packer:
        return Packer(f"{name}.h", f"{name}({', '.join(map(str, [shape, 'weights', *arguments]))});")

    match packing:
        case Dense() | StoredBlocks():
            return Packer(None, f"memcpy(packed, weights, {variant.packed.nbytes});")
        case Planes():
            return calling("pack_planes", *parts)
        case FragmentPlanes():
            return calling("pack_fragments", *[*parts, "NULL"][:3])
        case FloatPanels():
            along_n = int(problem.b_layout is Layout.KN)
            return calling("pack_float_panels", *parts, packing.r, packing.panel_stride(problem.k), along_n)
        case BlockPanels():
            return calling("pack_block_panels", *parts, packing.r, packing.panel_stride(problem.k))
    raise InputError(f"{variant.plan.kernel} reads its weights as {packing}, which has no packer in C")
