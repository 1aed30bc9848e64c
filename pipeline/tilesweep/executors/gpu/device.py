"""Every call into CuPy: memory, graphs, events and streams."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from numpy.typing import NDArray

from tilesweep.compiler.binary import Binaries
from tilesweep.errors import Rejected
from tilesweep.executors.base import ExecutionFault, Runner
from tilesweep.executors.gpu import driver
from tilesweep.executors.gpu.launch import prepare
from tilesweep.executors.gpu.native import NativeError
from tilesweep.spec.schedule import Clear, Command, Schedule, Wave

# The driver and the runtime give these errors the same numbers.
_OUT_OF_MEMORY = 2
_FAULT_KINDS = {700: "out_of_bounds", 716: "misaligned"}


class Device:
    """The current CUDA device, with a stream of its own."""

    def __init__(self) -> None:
        import cupy

        self._cuda = cupy.cuda
        self._runtime = cupy.cuda.runtime
        self._errors = (self._runtime.CUDARuntimeError, NativeError)
        with self.faults():
            self._ordinal = self._runtime.getDevice()
            self.gpu = driver.describe(self._ordinal)
            self._stream = self._cuda.Stream(non_blocking=True)  # this makes the primary context current
        self.stream: int = self._stream.ptr
        self._branches: list[Device] = []

    @contextlib.contextmanager
    def faults(self, during: str = "CUDA", job: int = 0) -> Iterator[None]:
        """Turn CUDA's errors into ours. After an ExecutionFault this process may never use CUDA again."""
        try:
            yield
        except self._errors as error:
            if error.status == _OUT_OF_MEMORY:
                raise Rejected("the GPU has too little free memory for this problem") from None
            raise ExecutionFault(_FAULT_KINDS.get(error.status, "crash"), f"{during}: {error}", job) from None

    @contextlib.contextmanager
    def memory(self, size: int) -> Iterator[int]:
        """An allocation of its own, not part of a pool, so that compute-sanitizer knows its bounds."""
        address = self._runtime.malloc(max(size, 1))
        try:
            yield address
        finally:
            with contextlib.suppress(*self._errors):  # after a fault every call fails, and the first counts
                self._runtime.free(address)

    @contextlib.contextmanager
    def persisting(self, size: int) -> Iterator[None]:
        """Sets L2 aside for evict_last lines, without which they are not kept, and then releases them."""
        if not (size := size and min(size, driver.most_persisting_bytes(self._ordinal))):
            yield
            return
        before = driver.set_aside(size)
        try:
            yield
            self.synchronize()
        finally:
            with contextlib.suppress(*self._errors):  # after a fault every call fails, and the first counts
                driver.release_persisting()
                driver.set_aside(before)

    def fill(self, address: int, byte: int, size: int) -> None:
        self._runtime.memsetAsync(address, byte, size, self.stream)

    def copy(self, address: int, source: int, size: int) -> None:
        self._runtime.memcpyAsync(address, source, size, self._runtime.memcpyDeviceToDevice, self.stream)

    def upload(self, address: int, array: NDArray[Any]) -> None:
        self._transfer(address, _host_address(array), array.nbytes, self._runtime.memcpyHostToDevice)

    def download(self, array: NDArray[Any], address: int) -> None:
        self._transfer(_host_address(array), address, array.nbytes, self._runtime.memcpyDeviceToHost)

    def _transfer(self, to: int, source: int, size: int, kind: int) -> None:
        self._runtime.memcpyAsync(to, source, size, kind, self.stream)
        self.synchronize()

    def synchronize(self) -> None:
        self._stream.synchronize()

    def bind(
        self, schedule: Schedule, binaries: Binaries, allocated: Mapping[str, int]
    ) -> list[tuple[str, Runner]]:
        """What one run of the schedule puts on the stream, in order, each with a name for messages."""
        addresses = schedule.addresses(allocated)

        def bound(command: Command, device: Device) -> tuple[str, Runner]:
            name = f"clearing {command.buffer}" if isinstance(command, Clear) else command.entry
            prepared = prepare(self._ordinal, command, schedule, binaries, addresses)
            return name, functools.partial(prepared, device.stream)

        runs = []
        for wave in schedule.waves:
            if len(wave) == 1:
                runs += [bound(command, self) for command in wave[0]]
            else:
                runs.append(("parallel branches", self._side_by_side(wave, bound)))
        return runs

    def runner(self, schedule: Schedule, binaries: Binaries, allocated: Mapping[str, int]) -> Runner:
        return in_order(run for _, run in self.bind(schedule, binaries, allocated))

    def _side_by_side(self, wave: Wave, bound: Callable[[Command, "Device"], tuple[str, Runner]]) -> Runner:
        """Each branch runs on a Device with a stream of its own. All start after the work that this stream
        has so far, and its later work waits for them. In a capture they become branches of the graph.
        """
        while len(self._branches) < len(wave) - 1:
            self._branches.append(Device())
        placed = zip(wave, (self, *self._branches), strict=False)
        own, *others = (in_order(bound(each, device)[1] for each in branch) for branch, device in placed)
        fork, *joins = (self._cuda.Event(disable_timing=True) for _ in wave)

        def run_all() -> None:
            fork.record(self._stream)
            own()
            for device, run, join in zip(self._branches, others, joins, strict=False):
                device._stream.wait_event(fork)
                run()
                join.record(device._stream)
                self._stream.wait_event(join)

        return run_all

    def capture(self, run: Runner) -> Runner:
        """As a CUDA graph. It does not keep `run`'s memory alive."""
        self._stream.begin_capture()
        try:
            run()
        except BaseException:
            with contextlib.suppress(*self._errors):  # or the stream would stay in capture
                self._stream.end_capture()
            raise
        return functools.partial(self._stream.end_capture().launch, self._stream)

    def elapsed_us(self, run: Runner, meanwhile: Callable[[], None] = lambda: None) -> float:
        start, stop = self._cuda.Event(), self._cuda.Event()
        start.record(self._stream)
        run()
        stop.record(self._stream)
        meanwhile()
        stop.synchronize()
        return 1000 * float(self._cuda.get_elapsed_time(start, stop))


def in_order(runs: Iterable[Runner]) -> Runner:
    listed = list(runs)

    def run_all() -> None:
        for run in listed:
            run()

    return run_all


def _host_address(array: NDArray[Any]) -> int:
    if not (array.flags.c_contiguous or array.flags.f_contiguous):
        raise ValueError("only a contiguous array can be copied to or from the GPU")
    return int(array.ctypes.data)
