"""The SM clock and the reasons for throttling, read through NVML. Nothing is ever set."""

import contextlib
import statistics
import time
from ctypes import POINTER, c_char_p, c_int, c_uint, c_ulonglong, c_void_p

from tilesweep.executors.gpu.native import Library, NativeError

_SIGNATURES = {
    "nvmlInit_v2": (),
    "nvmlDeviceGetHandleByPciBusId_v2": (c_char_p, POINTER(c_void_p)),
    "nvmlDeviceGetClockInfo": (c_void_p, c_int, POINTER(c_uint)),
    "nvmlDeviceGetCurrentClocksEventReasons": (c_void_p, POINTER(c_ulonglong)),
}
_SM_CLOCK = 1
_REASONS = {"power cap": 0x4, "hardware slowdown": 0x8, "heat": 0x20 | 0x40, "power brake": 0x80}
_SECONDS_BETWEEN_READINGS = 0.02


class Monitor:
    """Where NVML is missing or refuses, the clock is None and throttling is "unknown"."""

    def __init__(self, bus_id: str) -> None:
        self._nvml: Library | None = None
        self._clocks: list[int] = []
        self._reasons: list[int] = []
        self._due = 0.0
        with contextlib.suppress(OSError, AttributeError, NativeError):
            nvml = Library("libnvidia-ml.so.1", _SIGNATURES)
            nvml.call("nvmlInit_v2")
            self._handle = nvml.get("nvmlDeviceGetHandleByPciBusId_v2", bus_id.encode(), ...)
            self._nvml = nvml

    def read(self) -> None:
        """Call it while the GPU is busy: an idle one lowers its clock."""
        if self._nvml is None or time.monotonic() < self._due:
            return
        with contextlib.suppress(AttributeError, NativeError):
            self._clocks.append(self._nvml.get("nvmlDeviceGetClockInfo", self._handle, _SM_CLOCK, ...))
            self._reasons.append(self._nvml.get("nvmlDeviceGetCurrentClocksEventReasons", self._handle, ...))
        self._due = time.monotonic() + _SECONDS_BETWEEN_READINGS

    def take(self) -> tuple[float | None, str]:
        """The median clock in MHz and every reason seen, since the last call."""
        clocks, reasons, self._clocks, self._reasons, self._due = self._clocks, self._reasons, [], [], 0.0
        seen = [name for name, bits in _REASONS.items() if any(each & bits for each in reasons)]
        throttling = (", ".join(seen) or "none") if reasons else "unknown"
        return statistics.median(clocks) if clocks else None, throttling
