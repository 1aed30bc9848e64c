"""Puts the pretend GPU in the place of CuPy and NVIDIA's libraries.

    with fake_gpu() as machine:             # here, and in every Python process started meanwhile
        tilesweep.run(["executor=gpu"])

Each process has a machine of its own. The keywords are those of `machine.Options`.
"""

import contextlib
import ctypes
import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from cuda import pathfinder
from cuda.bindings._internal import driver as driver_loader
from cuda.bindings._internal import nvml as nvml_loader

from support.fake_gpu import forwarder, libraries
from support.fake_gpu.cublaslt import CublasLt
from support.fake_gpu.cupy_api import make_cupy
from support.fake_gpu.driver_api import Driver
from support.fake_gpu.machine import Machine, Options
from tilesweep.executors import opening
from tilesweep.executors.gpu import driver, launch
from tilesweep.executors.probe import probe

_VARIABLE = "TILESWEEP_FAKE_GPU"
_HERE = Path(__file__).parent


@contextlib.contextmanager
def fake_gpu(**options):
    forwarder.library()  # now, so that with no C compiler the test is skipped
    with pytest.MonkeyPatch.context() as patch:
        paths = [str(_HERE / "site"), str(_HERE.parents[1])]
        patch.setattr(sys, "path", [*paths, *sys.path])  # workers inherit it
        patch.setenv("PYTHONPATH", os.pathsep.join(paths), prepend=os.pathsep)
        patch.setenv(_VARIABLE, json.dumps(options))
        _forget()
        try:
            yield install(patch)
        finally:
            _forget()


def install(patch=None):
    patch = patch or pytest.MonkeyPatch()
    machine = Machine(options := Options(**json.loads(os.environ[_VARIABLE])))
    stand_ins = {
        "libcuda.so.1": options.driver,
        "fake-cublas": libraries.Cublas(machine),
        "fake-cublasLt": CublasLt(machine),
    }
    find, prepare = pathfinder.load_nvidia_dynamic_lib, launch.KernelLaunch.__init__

    class CDLL(ctypes.CDLL):
        def __new__(cls, name, *arguments, **keywords):
            if name in stand_ins and not stand_ins[name]:
                raise OSError(f"{name}: cannot open shared object file")
            return stand_ins.get(name) or super().__new__(cls)

    def find_cublas(name):
        if name.startswith("cublas") and not options.cublas:
            raise pathfinder.DynamicLibNotFoundError(name)
        return SimpleNamespace(abs_path=f"fake-{name}") if name.startswith("cublas") else find(name)

    def find_driver(name):
        return SimpleNamespace(_handle_uint=forwarder.library()._handle)

    def note_ptx(self, ordinal, command, schedule, binaries, addresses):
        """The driver is given only the cubin, and the emulator needs the PTX of the same compile."""
        binary = binaries[command.program]
        machine.ptx_of[ctypes.cast(binary.cubin, ctypes.c_void_p).value] = binary.ptx
        prepare(self, ordinal, command, schedule, binaries, addresses)

    patch.setitem(sys.modules, "cupy", make_cupy(machine) if options.cupy else None)
    patch.setattr(forwarder, "answering", [Driver(machine), libraries.Nvml(machine)])
    for module in (driver_loader, nvml_loader):
        patch.setattr(module, "load_nvidia_dynamic_lib", find_driver)
    patch.setattr(ctypes, "CDLL", CDLL)
    patch.setattr(pathfinder, "load_nvidia_dynamic_lib", find_cublas)
    patch.setattr(launch.KernelLaunch, "__init__", note_ptx)
    return machine


def _forget():
    opening.worker_for("gpu").stop()
    for cached in (probe, opening.open_backend, driver.describe, driver.stored, launch._module):
        cached.cache_clear()
