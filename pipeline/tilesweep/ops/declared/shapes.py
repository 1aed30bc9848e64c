"""Other sizes for a declared op: at the edges of a plan's tiles, and small enough to emulate."""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence

from tilesweep.errors import Rejected
from tilesweep.ops.wide import SPIKED_ROWS
from tilesweep.spec.arithmetic import round_up
from tilesweep.spec.case import Fill
from tilesweep.spec.expressions import Expression
from tilesweep.spec.plan import Plan
from tilesweep.spec.target import WARP

NamedSizes = dict[str, int]
_FURTHEST_MEND = 1024


def edges(plan: Plan, requires: Sequence[Expression]) -> Iterator[tuple[NamedSizes, Fill]]:
    """The least sizes; then each size in turn around a warp, a block and a tile, with the others small."""
    own, tile, unit = (each._asdict() for each in (plan.op.sizes, plan.tile, plan.granule))
    free = [name for name in own if name not in plan.held]
    tiled = [name for name in free if tile[name] < own[name]]
    # No two are equal, so that one taken for another shows.
    small = {
        name: (2 if tile[name] == 1 else 1) * tile[name] + 1 + at if name in tiled else WARP + 5 + 2 * at
        for at, name in enumerate(free)
    }
    small = {name: min(size, max(own[name], 3 + at)) for at, (name, size) in enumerate(small.items())}
    wanted = [(dict.fromkeys(free, 1), "", Fill.INTEGERS), (small, "", Fill.NORMAL), (small, "", Fill.WIDE)]
    for name in free:
        steps = {tile[name]} if name in tiled else {WARP, plan.main_launch.threads}
        sizes = {step + side * unit[name] for step in steps - {1} for side in (-1, 0, 1)}
        sizes |= {7, 3 * max(steps) + unit[name], 4 * max(steps) * unit[name]} if max(steps) > 1 else {1}
        wanted += [(small | {name: size}, name, Fill.NORMAL) for size in sorted(sizes)]
        wanted.append((small | {name: 3 * max(steps) + unit[name]}, name, Fill.WIDE))
        if [name] == free[1:]:  # with more sizes than rows and columns, so many rows would cost too much
            rows = {free[0]: max(small[free[0]], SPIKED_ROWS)}
            wanted.append((small | rows | {name: max(steps) * unit[name]}, name, Fill.WIDE))
    for sizes_wanted, varied, fill in wanted:
        fitted = own | {name: round_up(max(size, 1), unit[name]) for name, size in sizes_wanted.items()}
        if found := mended(fitted, requires, own, {name: unit[name] for name in free}, [varied]):
            yield found, fill


def halved(plan: Plan, requires: Sequence[Expression]) -> Iterator[NamedSizes]:
    """Ever smaller. The grid shrinks first, since then a block still does the work that it is counted for."""
    own, tile, unit = (each._asdict() for each in (plan.op.sizes, plan.tile, plan.granule))
    free, sizes = {name: unit[name] for name in own if name not in plan.held}, dict(own)
    for least in ({name: 2 * tile[name] for name in free}, free):
        while larger := [name for name in free if sizes[name] > least[name]]:
            name = max(larger, key=lambda each: sizes[each] / least[each])
            step = tile[name] if sizes[name] > 2 * tile[name] else unit[name]
            sizes[name] = max(sizes[name] // step // 2, 1) * step + sizes[name] % step
            if found := mended(sizes, requires, own, free, [name]):
                yield found


def mended(
    sizes: NamedSizes,
    requires: Sequence[Expression],
    own: NamedSizes,
    units: Mapping[str, int],
    wanted: Collection[str] = (),
) -> NamedSizes | None:
    """Near sizes that meet `requires`, as `own` does. Those in `units` may move, and `wanted` ones last."""
    for _ in range(2 * len(requires) + 1):
        failed = next((each for each in requires if not _holds(each, sizes)), None)
        if failed is None:
            return dict(sizes)
        movable = sorted(failed.names & units.keys(), key=lambda name: (name in wanted, -own[name], name))
        trials = (
            sizes | {name: value}
            for name in movable
            for value in _nearest(sizes[name], units[name], own[name])
        )
        kept = [failed, *(each for each in requires if len(each.names) == 1 and _holds(each, sizes))]
        fallback = sizes | {name: own[name] for name in failed.names}
        sizes = next((trial for trial in trials if all(_holds(each, trial) for each in kept)), fallback)
    return None


def _nearest(size: int, unit: int, own: int) -> Iterator[int]:
    for distance in range(unit, _FURTHEST_MEND + 1, unit):
        yield from (value for value in (size + distance, size - distance) if value > 0)
    yield own


def _holds(requirement: Expression, sizes: NamedSizes) -> bool:
    with contextlib.suppress(Rejected):
        return bool(requirement.value(sizes))
    return False
