"""Which GPU is present, or why none can be used. CUDA is only ever initialised in the worker."""

import ctypes
import functools
import importlib
from dataclasses import dataclass

from tilesweep.executors.worker import WorkerDied, WorkerTimeout, worker
from tilesweep.spec.target import Target

DRIVER_LIBRARY = "libcuda.so.1"
CUDA_MAJOR = 13  # of the NVRTC and CuPy that tilesweep depends on
_OLDEST_DRIVER = 580
_OLDEST_CAPABILITY = (7, 5)
_TIMEOUT = 120.0


@dataclass(frozen=True)
class Probe:
    target: Target | None = None
    device: str = ""  # the GPU's own name
    reason: str = ""  # why there is no target, as one clause
    fix: str = ""  # what to do about that
    driver: str = ""  # the newest CUDA that the driver runs, such as "13.0"


@functools.cache
def probe() -> Probe:
    try:
        ctypes.CDLL(DRIVER_LIBRARY)
    except OSError:
        fix = f"if this machine has an NVIDIA GPU, install driver {_OLDEST_DRIVER} or later"
        return Probe(reason="no NVIDIA driver is installed", fix=fix)
    try:
        found = worker("gpu").call(_inspect, timeout=_TIMEOUT)
    except (WorkerDied, WorkerTimeout) as error:
        return Probe(reason=f"the NVIDIA driver could not be queried: {error}", fix="check nvidia-smi")
    if found.target is None:
        worker("gpu").stop()
    return found


def _inspect() -> Probe:
    from tilesweep.executors.gpu import driver
    from tilesweep.executors.gpu.native import NativeError

    cuda = ""
    try:
        major, minor = driver.version()
        cuda = f"{major}.{minor}"
        if major < CUDA_MAJOR:
            reason = f"the NVIDIA driver is too old: it runs CUDA {cuda}, and tilesweep needs {CUDA_MAJOR}.0"
            return Probe(reason=reason, fix=f"install driver {_OLDEST_DRIVER} or later", driver=cuda)
        gpu = driver.describe(0)
    except NativeError as error:
        if error.status == driver.NO_DEVICE:
            fix = "check nvidia-smi and CUDA_VISIBLE_DEVICES; start a container with --gpus all"
            return Probe(reason="the NVIDIA driver sees no GPU", fix=fix, driver=cuda)
        return Probe(reason=f"the NVIDIA driver does not start: {error}", fix="check nvidia-smi", driver=cuda)

    if gpu.target.capability < _OLDEST_CAPABILITY:
        reason = f"{gpu.name} is {gpu.target.arch}, and CUDA {CUDA_MAJOR} needs sm_75 or later"
        return Probe(None, gpu.name, reason, "use a newer GPU", cuda)
    try:
        importlib.import_module("cupy")
    except ImportError as error:
        state = "is not installed" if error.name == "cupy" else "does not load"
        fix = f"pip install --force-reinstall cupy-cuda{CUDA_MAJOR}x, and remove any other CuPy"
        return Probe(None, gpu.name, f"CuPy {state}", fix, cuda)
    return Probe(gpu.target, gpu.name, driver=cuda)
