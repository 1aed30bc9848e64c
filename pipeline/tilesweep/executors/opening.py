"""Executors by name: the worker that each runs in, and the executor itself once inside."""

import functools

from tilesweep.executors.base import Executor
from tilesweep.executors.worker import Worker, worker

# The emulator's matrices are small, and two workers run side by side, so BLAS threads only get in the way.
_ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}


def worker_for(executor: str, lane: int = 0) -> Worker:
    """A device has one worker. The emulator has one for each lane."""
    return worker(f"emulator{lane}", _ONE_THREAD) if executor == "emulator" else worker(executor)


@functools.cache
def open_executor(name: str) -> Executor:
    if name == "gpu":
        from tilesweep.executors.gpu import GpuExecutor

        return GpuExecutor()
    if name == "host":
        from tilesweep.executors.host import HostExecutor

        return HostExecutor()
    from tilesweep.executors.emulator import EmulatorExecutor

    return EmulatorExecutor()
