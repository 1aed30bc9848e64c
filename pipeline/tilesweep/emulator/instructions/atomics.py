"""atom, red and fences. Lanes that share an address take their turns in lane order."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tilesweep.emulator.arrays import Array, run_starts
from tilesweep.emulator.instructions.mbarrier import Mbarriers
from tilesweep.emulator.instructions.ordering import (
    RELAXED,
    SHARED_SPACES,
    Order,
    fences,
    skip_cache_hints,
    take_scope,
    take_space,
)
from tilesweep.emulator.machine.decoder import Decoder, Handler
from tilesweep.emulator.machine.group import Group
from tilesweep.emulator.machine.steps import OPEN, Gate, Run, Source, nothing
from tilesweep.emulator.machine.values import FLOATS, pack, storage, unpack
from tilesweep.emulator.memory import spaces
from tilesweep.emulator.races.history import AWAITED, REDUCTION, STRONG
from tilesweep.numpy_types import numpy_dtype

OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "min": np.fmin,
    "max": np.fmax,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
}
_LOOKAHEAD = 256


def numeric(type_: str) -> np.dtype[Any]:
    if type_ == "b128":  # it is only compared and exchanged
        return storage(type_)
    return numpy_dtype(FLOATS.get(type_) or f"{'i' if type_[0] == 's' else 'u'}{storage(type_).itemsize}")


def _queue(operation: Callable[..., Any], start: Array, operands: list[Array]) -> Array:
    """The successive values of one location: one more than there are operands."""
    if isinstance(operation, np.ufunc):
        return operation.accumulate(np.concatenate((start, operands[0])), dtype=start.dtype)
    count = len(operands[0])
    values = start.repeat(count + 1)
    done = 0
    while done < count:  # most contended compare-and-swaps fail, so skip to the next that has an effect
        current = values[done : done + 1]
        results = operation(current, *(operand[done : done + _LOOKAHEAD] for operand in operands))
        changes = (results != current).nonzero()[0]
        length = int(changes[0]) + 1 if len(changes) else len(results)
        values[done + 1 : done + 1 + length] = results[:length]
        done += length
    return values


def serialize(
    operation: Callable[..., Any], locations: Array, before: Array, operands: list[Array]
) -> tuple[Array, Array]:
    """What each lane reads, and what its location holds once all lanes are done. All are raw bits."""
    raw, dtype = before.dtype, operands[0].dtype
    order = np.argsort(locations, kind="stable")
    starts = run_starts(locations[order]).nonzero()[0]
    lengths = np.diff(starts, append=len(order))
    held = before.view(dtype)[order[starts]]
    seen, after = np.empty(len(order), dtype), np.empty(len(order), dtype)
    if len(starts) < lengths.max():
        for place, lanes in enumerate(np.split(order, starts[1:])):
            values = _queue(operation, held[place : place + 1], [operand[lanes] for operand in operands])
            seen[lanes], held[place] = values[:-1], values[-1]
    else:
        for turn in range(lengths.max()):
            places = (lengths > turn).nonzero()[0]
            lanes = order[starts[places] + turn]
            seen[lanes] = held[places]
            held[places] = operation(held[places], *(operand[lanes] for operand in operands))
    after[order] = held.repeat(lengths)
    return seen.view(raw), after.view(raw)


def updater(name: str, operands: list[Array]) -> spaces.Update:
    return lambda locations, before, at: serialize(
        OPERATIONS[name], locations, before, [o[at] for o in operands]
    )


def _backwards(update: spaces.Update, count: int) -> spaces.Update:
    def reverse(locations: Array, before: Array, at: Array | slice) -> tuple[Array, Array]:
        seen, after = update(locations[::-1], before[::-1].copy(), np.arange(count)[at][::-1])
        return seen[::-1], after[::-1].copy()

    return reverse


def _turn_gate(space: str, address: Source) -> Gate:
    """In a run that reverses the turns, holds each thread until those that came after it have had theirs."""

    def ready(group: Group) -> Array:
        batch, lanes = group.batch, group.lanes
        if not batch.launch.history.turns.reversed:
            return OPEN
        return batch.launch.history.turns.due(
            spaces.flag_names(batch, space, lanes, address(group)), lanes.agent
        )

    return Gate(ready, lambda group: "its turn", expires=True)


def _note_turns(group: Group, space: str, addresses: Array, name: str, seen: Array, operand: Array) -> None:
    """A swap has had its turn once it succeeds. A compare-and-swap, or an exchange of zero, takes a lock."""
    batch, lanes, operand = group.batch, group.lanes, operand.view(seen.dtype)
    won = {"cas": seen == operand, "exch": seen != operand}.get(name, np.ones(lanes.size, np.bool_))
    batch.launch.history.turns.note(spaces.flag_names(batch, space, lanes, addresses)[won], lanes.agent[won])
    if name in ("cas", "exch"):
        batch.clocks.locking[
            lanes.index[won & (seen == np.zeros(1, seen.dtype)) if name == "exch" else won]
        ] = True


def _atomic(decoder: Decoder) -> Run:
    returns = decoder.name == "atom"
    order = Order.take(decoder) or RELAXED
    skip_cache_hints(decoder)
    decoder.allow("noftz")
    space, name, type_ = take_space(decoder), decoder.need(*OPERATIONS), decoder.type()
    count = int((decoder.take("v2", "v4", "v8") or "v1")[1:])
    dtype = numeric(type_.removesuffix("x2"))  # each element of a vector is atomic on its own
    total, arity = count * storage(type_).itemsize, 2 if name == "cas" else 1
    operands = decoder.operands(returns + 1 + arity, returns + 2 + arity)
    sinks = decoder.sinks(decoder.items(operands[0], count), type_) if returns else []
    address = decoder.address(operands[returns])
    vectors = [decoder.sources(decoder.items(item, count), type_) for item in operands[returns + 1 :][:arity]]
    decoder.classify("atomic", cost=120)
    step = decoder.step
    step.polls, step.gate = returns, _turn_gate(space, address) if returns else None
    step.mode |= AWAITED if name == "cas" else 0

    def run(group: Group) -> None:
        batch, lanes, addresses = group.batch, group.lanes, address(group)
        spaces.check_alignment(batch, space, lanes, addresses, total)
        inputs = [unpack(pack([source(group) for source in vector], lanes.size), dtype) for vector in vectors]
        seen, history, heeded = [], batch.launch.history, returns and step.heeded
        for element, values in enumerate(zip(*inputs, strict=True)):
            where = addresses + element * dtype.itemsize
            update = updater(name, list(values))
            if heeded and history.turns.reversed:
                update = _backwards(update, lanes.size)
            mode = STRONG if heeded else STRONG | REDUCTION
            seen.append(spaces.modify(batch, space, lanes, where, dtype.itemsize, mode, update))
        if heeded and history.check_races:
            _note_turns(group, space, addresses, name, seen[0], inputs[0][0])
        order.apply(group, space, addresses, reads=True, writes=True)
        for sink, value in zip(sinks, unpack(pack(seen, lanes.size), storage(type_)), strict=False):
            sink(group, value)

    return run


def _fence(decoder: Decoder) -> Run:
    decoder.classify("barrier", cost=20)
    if decoder.take("mbarrier_init"):
        decoder.allow("release", "cluster")
        return lambda group: group.batch.unit(Mbarriers).fence(group.lanes)
    if decoder.take("proxy"):
        decoder.need("async::generic")
        decoder.take_all()
        return partial(_proxy_fence, None)
    # A fence that is restricted to shared memory is taken to cover global memory too.
    decoder.allow("sync_restrict::shared::cta", "sync_restrict::shared::cluster")
    semantics, scope = decoder.take("sc", "acq_rel", "acquire", "release"), take_scope(decoder)

    def run(group: Group) -> None:
        if group.batch.launch.history.check_races:
            state = group.batch.unit(fences)
            if semantics != "release":
                state.acquire(group.lanes, scope)
            if semantics != "acquire":
                state.release(group.lanes, scope)

    return run


def _proxy_fence(space: str | None, group: Group) -> None:
    batch, history = group.batch, group.batch.launch.history
    if space != "global":
        batch.unit(fences).proxy(group.lanes)
    if space not in SHARED_SPACES:
        history.proxy_fences[group.lanes.clusters + batch.roster.first_cluster] = history.now


def _async_proxy_fence(decoder: Decoder) -> Run:
    decoder.classify("barrier", cost=20)
    return partial(_proxy_fence, decoder.take("global", *SHARED_SPACES))


HANDLERS: dict[str, Handler] = {
    "atom": _atomic,
    "red": _atomic,
    "fence": _fence,
    "membar": _fence,
    "fence.proxy.async": _async_proxy_fence,
    "fence.proxy.alias": lambda decoder: nothing,  # no two addresses name one byte here
}
