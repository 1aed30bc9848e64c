"""Runs and times schedules on the GPU."""

import contextlib
from collections.abc import Callable, Mapping

from tilesweep.executors.base import Job, Peer, Runner
from tilesweep.executors.gpu.device import Device
from tilesweep.executors.gpu.memory import GUARD_BYTES, place
from tilesweep.executors.gpu.monitor import Monitor
from tilesweep.executors.gpu.peers import Peers
from tilesweep.executors.gpu.sampling import sampler
from tilesweep.executors.hardware import Hardware, Work
from tilesweep.executors.timing import Conditions, Roofline, device_lock

# Over the rated f16 rate: int8, and f16 sums on some devices, run at twice it, and clocks boost.
_ARITHMETIC_HEADROOM = 2.4


class CudaBackend(Hardware[int]):
    """After an ExecutionFault, replace the process: CUDA's errors can outlast the kernel that made them."""

    def __init__(self) -> None:
        self.device = Device()
        self.lock = self.device.gpu.bus_id
        self.peers = Peers(self.device)
        self.guard = GUARD_BYTES  # with 0, `run` makes exact buffers, for compute-sanitizer to watch
        self._monitor = Monitor(self.device.gpu.bus_id)

    def run_guarded(self, job: Job, index: int) -> None:
        device, schedule = self.device, job.plan.schedule
        with (
            device.faults(job=index),
            device.persisting(self.work(job).persisting_bytes),
            place(device, schedule.allocations, job.arrays, 1, self.guard) as placement,
        ):
            for name, run in device.bind(schedule, job.binaries, placement.addresses()):
                with device.faults(name, index):
                    run()
                    device.synchronize()  # a fault shows only now, and would be blamed on a later launch
            placement.collect(job=index)

    def bind(self, job: Job, memory: Mapping[str, int]) -> Runner:
        return self.device.runner(job.plan.schedule, job.binaries, memory)

    def sampler(
        self, work: Work[int], cold: bool, index: int
    ) -> contextlib.AbstractContextManager[Callable[[], float]]:
        return sampler(self.device, work, cold, self._monitor.read, index)

    def baselines(self, job: Job, peer: Peer | None) -> list[Work[int]]:
        with device_lock(self.lock), self.device.faults("the baseline"):  # autotuning takes times too
            return self.peers.baselines(job, peer)

    def conditions(self, cold: bool) -> Conditions:
        gpu = self.device.gpu
        roofline = Roofline(gpu.target.gb_per_s, _ARITHMETIC_HEADROOM * gpu.target.tensor_tflops)
        return Conditions(gpu.name, cold, *self._monitor.take(), roofline)
