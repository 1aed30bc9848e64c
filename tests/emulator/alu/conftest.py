"""Checks an instruction against a reference that works on one lane, in Python integers."""

import random

import numpy as np
import pytest

from tilesweep.emulator.alu import lookup
from tilesweep.emulator.alu.types import WIDTHS

LANES = 200


def interesting_bits(rng, ptx_type):
    width = WIDTHS[ptx_type]
    power = 1 << rng.randrange(width)
    candidates = [0, -1, 1 << width - 1, (1 << width - 1) - 1, power, power - 1, -power, rng.randrange(70)]
    return rng.choice(candidates + [rng.getrandbits(width)] * 6) % (1 << width)


def as_register(values, ptx_type):
    register = np.array(values, bool if ptx_type == "pred" else f"u{WIDTHS[ptx_type] // 8}")
    register.flags.writeable = False  # an operation that modifies an input fails
    return register


def assert_agrees(opcode, arity, reference, *, draw=None, same=None, find=lookup):
    """`draw(rng, types)` makes one lane's operands; `same(got, expected)` may excuse a difference."""
    operation = find(opcode, arity)
    assert operation is not None, f"{opcode} is not implemented"
    sources = operation.sources + ("pred",) * operation.reads_carry
    results = operation.results + ("pred",) * operation.writes_carry
    rng = random.Random(opcode)
    draw = draw or (lambda rng, types: [interesting_bits(rng, each) for each in types])
    columns = list(zip(*(draw(rng, sources) for _ in range(LANES)), strict=True))

    # Every operand varies; then each in turn is uniform, as a register of length 1.
    for uniform in (None, *range(len(sources))):
        lanes = LANES if uniform is None else 8
        registers = [
            as_register(column[: 1 if index == uniform else lanes], sources[index])
            for index, column in enumerate(columns)
        ]
        with np.errstate(all="ignore"):
            outputs = operation.apply(*registers)
        outputs = outputs if len(results) > 1 else (outputs,)
        assert [output.dtype for output in outputs] == [as_register([], each).dtype for each in results]
        for lane in zip(*(each.tolist() for each in np.broadcast_arrays(*registers, *outputs)), strict=True):
            operands = [int(each) for each in lane[: len(sources)]]
            expected = reference(*operands) if len(results) > 1 else (reference(*operands),)
            for got, wanted, result in zip(lane[len(sources) :], expected, results, strict=True):
                wanted %= 1 << WIDTHS[result]
                assert got == wanted or (same and same(got, wanted)), (
                    f"{opcode} {', '.join(map(hex, operands))} gave {got:#x}, not {wanted:#x}"
                )


@pytest.fixture
def agrees():
    return assert_agrees
