"""Work: anything that the GPU can time, a kernel or a peer, and how one sample of it is taken."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from tilesweep.executors.base import Job
from tilesweep.executors.gpu.device import Device, Run
from tilesweep.executors.gpu.memory import place
from tilesweep.executors.timing import rotation_count
from tilesweep.spec.buffers import BufferSpec, Role

SAMPLE_US = 1000  # events resolve about half a microsecond
MOST_RUNS = 256  # in one graph


@dataclass(frozen=True, eq=False)
class Work:
    name: str
    buffers: tuple[BufferSpec, ...]
    arrays: Mapping[str, NDArray[Any]]  # what buffers start as; outputs and workspaces come back into them
    bind: Callable[[Mapping[str, int]], Run]  # one run, on the buffers at these addresses

    @classmethod
    def of(cls, device: Device, job: Job) -> "Work":
        def bind(addresses: Mapping[str, int]) -> Run:
            return in_order(run for _, run in device.steps(job.plan, job.cuda_binary, addresses))

        return cls(job.plan.kernel, job.plan.buffers, job.arrays, bind)


def in_order(runs: Iterable[Run]) -> Run:
    listed = list(runs)

    def run_all() -> None:
        for run in listed:
            run()

    return run_all


@contextlib.contextmanager
def sampler(
    device: Device, work: Work, cold: bool, meanwhile: Callable[[], None], job: int = 0
) -> Iterator[Callable[[], float]]:
    """Gives a function that times one sample, in microseconds a run. On leaving, collects the last output."""
    l2_bytes = device.gpu.target.l2_bytes
    rotated = sum(spec.nbytes for spec in work.buffers if spec.role is not Role.WORKSPACE)
    needed = rotation_count(rotated, l2_bytes) if cold else 1
    copies = min(needed, MOST_RUNS)
    with contextlib.ExitStack() as stack:
        with device.faults(work.name, job):
            placement = stack.enter_context(place(device, work.buffers, work.arrays, copies))
            rotation = in_order(work.bind(placement.addresses(copy)) for copy in range(copies))
            rotation()  # lazy loading, and a library's first-call set-up, may not happen inside a capture
            if copies == needed:
                turns = min(math.ceil(SAMPLE_US / max(device.elapsed_us(rotation), 1)), MOST_RUNS // copies)
                evict = in_order([])
            else:
                # Too small to fill the cache: each copy runs once a sample, after the cache is overwritten.
                turns, other = 1, stack.enter_context(device.memory(2 * l2_bytes))
                evict = in_order([lambda: device.fill(other, 0, 2 * l2_bytes)])
            graph = device.capture(in_order([rotation] * turns))

        def sample() -> float:
            with device.faults(work.name, job):
                # The untimed replay keeps the GPU busy while the timed one is submitted, and leaves the
                # cache as this work leaves it, whatever took the turn before.
                graph()
                evict()
                return device.elapsed_us(graph, meanwhile) / (turns * copies)

        yield sample
        with device.faults(work.name, job):
            placement.collect(copies - 1, job)
