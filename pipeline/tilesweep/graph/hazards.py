"""Checks a schedule's bytes, knowing nothing of the hints that made it."""

import itertools
from collections import defaultdict

from tilesweep.executors.base import ExecutionFault
from tilesweep.graph.model import Kind
from tilesweep.graph.schedule import Schedule
from tilesweep.graph.tasks import Task
from tilesweep.spec.buffers import BufferSpec


def check_hazards(schedule: Schedule) -> None:
    """Raises ExecutionFault if branches meet in memory, or a task reads what is unwritten or overwritten."""
    graph = schedule.graph
    intact: dict[str, set[int]] = defaultdict(set)  # by allocation: the results whose bytes are as written
    spoiler: dict[int, str] = {}

    def require_intact(tensor: int, reader: str) -> None:
        home, name = schedule.homes[schedule.slots[tensor].buffer.name], graph.tensors[tensor].name
        if tensor in spoiler:
            raise ExecutionFault("race", f"{reader} reads {name} after {spoiler[tensor]} has overwritten it")
        if tensor in graph.producer and tensor not in intact[home.allocation]:
            raise ExecutionFault("race", f"{reader} reads {name}, which nothing before it has written")

    for wave in schedule.waves:
        for task in wave:
            _check_alone(schedule, task)
            for tensor in task.inputs:
                require_intact(tensor, task.name)
        for writer, other in itertools.permutations(wave, 2):
            touched = [*_read(schedule, other), *schedule.written(other)]
            for written, buffer in itertools.product(schedule.written(writer), touched):
                if _overlap(schedule, written, buffer):
                    clash = f"{writer.name} writes {written.name} over {buffer.name}"
                    raise ExecutionFault("race", f"{clash}, which the parallel branch {other.name} uses")
        for task in wave:
            for written in schedule.written(task):
                alive = intact[schedule.homes[written.name].allocation]
                lost = {t for t in alive if _overlap(schedule, written, schedule.slots[t].buffer)}
                spoiler |= dict.fromkeys(lost, task.name)
                alive -= lost
            for tensor in task.results:
                intact[schedule.homes[schedule.slots[tensor].buffer.name].allocation].add(tensor)
    for index, output in enumerate(graph.tensors):
        if output.kind is Kind.OUTPUT:
            require_intact(index, "the caller")


def _check_alone(schedule: Schedule, task: Task) -> None:
    """Only an element-wise launch may write what it reads, and then only element for element."""
    written = schedule.written(task)
    pairs = [*itertools.combinations(written, 2), *itertools.product(written, _read(schedule, task))]
    for first, second in pairs:
        if _overlap(schedule, first, second) and not (task.kernel == "elementwise" and first == second):
            raise ExecutionFault("race", f"{task.name} writes {first.name} over {second.name}, which it uses")


def _read(schedule: Schedule, task: Task) -> list[BufferSpec]:
    return [schedule.slots[tensor].buffer for tensor in task.inputs]


def _overlap(schedule: Schedule, first: BufferSpec, second: BufferSpec) -> bool:
    (a, a_start, a_end), (b, b_start, b_end) = schedule.spans[first.name], schedule.spans[second.name]
    return a == b and a_start < b_end and b_start < a_end
