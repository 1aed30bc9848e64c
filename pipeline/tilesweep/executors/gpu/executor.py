"""Runs and times plans on the GPU."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from tilesweep.executors.base import ExecutionFault, Job, Measurement, Method
from tilesweep.executors.gpu.device import Device
from tilesweep.executors.gpu.memory import GUARD_BYTES, place
from tilesweep.executors.gpu.monitor import Monitor
from tilesweep.executors.gpu.peers import NoPeer, Peers
from tilesweep.executors.gpu.work import Work, sampler
from tilesweep.executors.timing import Conditions, Roofline, Timing, device_lock, measurement, take_turns
from tilesweep.spec.problem import Problem

if TYPE_CHECKING:
    from tilesweep.emulator import Counters

# Over the rated f16 rate: int8, and f16 sums on some devices, run at twice it, and clocks boost.
_ARITHMETIC_HEADROOM = 2.4


class GpuExecutor:
    """After an ExecutionFault, replace the process: CUDA's errors can outlast the kernel that made them."""

    def __init__(self) -> None:
        self.device = Device()
        self.peers = Peers(self.device)
        self.guard = GUARD_BYTES  # with 0, `run` makes exact buffers, for compute-sanitizer to watch
        self._monitor = Monitor(self.device.gpu.bus_id)

    def run(self, jobs: Sequence[Job]) -> "list[tuple[Counters, ...]]":
        """Every block runs, whatever a job's regions."""
        with device_lock(self.device.gpu.bus_id, exclusive=False):
            for index, job in enumerate(jobs):
                self._run(job, index)
        return [() for _ in jobs]

    def _run(self, job: Job, index: int) -> None:
        device, plan = self.device, job.plan
        with device.faults(job=index), place(device, plan.buffers, job.arrays, 1, self.guard) as placement:
            for name, run in device.steps(plan, job.cuda_binary, placement.addresses()):
                with device.faults(name, index):
                    run()
                    device.synchronize()  # a fault shows only now, and would be blamed on a later launch
            placement.collect(job=index)

    def measure(self, job: Job, method: Method) -> Measurement:
        return self.measure_together([job], method)[0]

    def measure_together(self, jobs: Sequence[Job], method: Method) -> list[Measurement]:
        """Time the jobs in turns, with one baseline for each distinct problem among them."""
        kernels = [Work.of(self.device, job) for job in jobs]
        peers: dict[Problem, Work] = {}
        lacking: dict[Problem, str] = {}
        for problem, job in {job.plan.problem: job for job in jobs if method.baseline}.items():
            try:
                with device_lock(self.device.gpu.bus_id, exclusive=False), self.device.faults("the baseline"):
                    peers[problem] = self.peers.baseline(job)
            except NoPeer as reason:
                lacking[problem] = f"no baseline: {reason}"

        try:
            timings, conditions = self.time([*kernels, *peers.values()], method)
        except ExecutionFault as fault:
            if fault.job < len(jobs):
                raise
            raise ExecutionFault(fault.kind, f"in the baseline, {fault}") from None
        results = []
        for job, kernel in zip(jobs, kernels, strict=True):
            problem, peer = job.plan.problem, peers.get(job.plan.problem)
            baseline = (peer.name, timings[peer]) if peer else None
            result = measurement(problem, timings[kernel], conditions, baseline)
            if problem in lacking:
                result = replace(result, warnings=(*result.warnings, lacking[problem]))
            results.append(result)
        return results

    def time(self, works: Sequence[Work], method: Method) -> tuple[dict[Work, Timing], Conditions]:
        """Time any work in turns. A fault's `job` is the place of its work in the list."""
        gpu = self.device.gpu
        with device_lock(gpu.bus_id), contextlib.ExitStack() as stack:
            samplers = {
                work: stack.enter_context(sampler(self.device, work, method.cold, self._monitor.read, index))
                for index, work in enumerate(works)
            }
            self._monitor.take()
            timings = take_turns(samplers, method)
        roofline = Roofline(gpu.target.gb_per_s, _ARITHMETIC_HEADROOM * gpu.target.tensor_tflops)
        return timings, Conditions(gpu.name, method.cold, *self._monitor.take(), roofline)
