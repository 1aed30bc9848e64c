"""The state of the blocks that run together."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from tilesweep.emulator.arrays import Array
from tilesweep.emulator.machine.lanes import Geometry, Roster
from tilesweep.emulator.machine.program import Program
from tilesweep.emulator.machine.tally import BatchTally, Tally
from tilesweep.emulator.memory.global_memory import GlobalMemory
from tilesweep.emulator.memory.local import LocalMemory
from tilesweep.emulator.memory.shared import SharedMemory
from tilesweep.emulator.races.clocks import Clocks
from tilesweep.emulator.races.history import History

Unit = TypeVar("Unit")


@dataclass
class Launch:
    """What all the batches of one `run_many` share."""

    program: Program
    geometry: Geometry
    shared_bytes: int
    memory: GlobalMemory
    parameters: Array  # [calls, bytes]
    parameter_blocks: Array  # [calls]: the address of each row of `parameters`
    history: History
    tally: Tally
    max_steps: int
    progress: int = field(default=0, init=False)  # counts events that another thread could be waiting for


class Batch:
    def __init__(self, launch: Launch, first_block: int, blocks: int) -> None:
        self.launch = launch
        self.program = launch.program
        self.roster = Roster(launch.geometry, first_block, blocks)
        self.step = launch.program.start.steps[0]  # the one that is running
        self.steps = 0
        self.tally = BatchTally(launch.tally, self.roster)
        self.clocks = Clocks(launch.history, self.roster)
        self.shared = SharedMemory(launch.program.layout, launch.shared_bytes, self.roster)
        self.local = LocalMemory(launch.program, self.roster)
        self.on_exit: list[Callable[[], None]] = []  # called after threads end
        self._units: dict[Any, Any] = {}

    def unit(self, kind: Callable[[Batch], Unit]) -> Unit:
        """The state of one family of instructions, made on first use."""
        if kind not in self._units:
            self._units[kind] = kind(self)
        return self._units[kind]  # type: ignore[no-any-return]

    def close(self) -> None:
        """Free the memory now; the references form cycles, which the collector would find much later."""
        self.tally.close()
        self.roster.forget()
        vars(self).clear()
