"""The plain loads that start compare-and-swap loops, as in CUDA's own atomicAdd of bf16 before sm_90.

Such a load only guesses what the swap will find, and a stale guess costs another trip round the loop.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from tilesweep.emulator.ptx.syntax import Bundle, Instruction, Name, Operand, Register


def guessing_loads(body: Sequence[Instruction]) -> set[Instruction]:
    """Those whose value can reach the comparand of an `atom.cas` through moves alone."""
    swaps = [each for each in body if ".cas." in each.opcode]
    wanted = [register for each in swaps for register in _registers(each, each.operands[2:3])]
    if not wanted:
        return set()
    writers: dict[Register, list[Instruction]] = defaultdict(list)
    for each in body:
        if each.opcode.startswith(("mov.", "ld.")):
            for register in _registers(each, each.operands[:1]):
                writers[register].append(each)
    loads = set()
    while wanted:
        for writer in writers.pop(wanted.pop(), ()):
            if writer.opcode.startswith("ld."):
                loads.add(writer)
            else:
                wanted += _registers(writer, writer.operands[1:])
    return loads


def _registers(instruction: Instruction, operands: Sequence[Operand]) -> Iterator[Register]:
    for operand in operands:
        if isinstance(operand, Bundle):
            yield from _registers(instruction, operand.items)
        elif isinstance(operand, Name) and isinstance(
            found := instruction.scope.find(operand.text), Register
        ):
            yield found
