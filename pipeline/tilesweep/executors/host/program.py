"""A plan's launches, loaded into this process and laid out as `kernels/host/pool.c` reads them."""

import array
import ctypes
import functools
import tempfile
import threading
from collections.abc import Callable, Mapping
from pathlib import Path

from tilesweep.compiler.binary import HostBinary
from tilesweep.compiler.cc import compile_c
from tilesweep.errors import BuildError
from tilesweep.registry.sources import amalgamate
from tilesweep.spec.buffers import Pointer, Scalar
from tilesweep.spec.plan import Plan

_LOADING = threading.RLock()


class Program:
    """It holds no state of a run, so several threads may use one at once."""

    def __init__(self, plan: Plan, binary: HostBinary) -> None:
        with _LOADING:
            library, self._run = load(binary.library), thread_pool()
        self._count = len(plan.launches)
        self._words = array.array("Q")
        self._pointers: list[tuple[int, str]] = []  # a word's place, and the buffer whose address goes there
        for launch in plan.launches:
            entry = ctypes.cast(library[launch.entry], ctypes.c_void_p).value or 0
            self._words.extend([entry, launch.blocks, launch.threads, len(launch.args)])
            for argument in launch.args:
                if isinstance(argument, Pointer) and argument.buffer:
                    self._pointers.append((len(self._words), argument.buffer))
                self._words.append(int(argument.value) if isinstance(argument, Scalar) else 0)

    def bind(self, addresses: Mapping[str, int]) -> Callable[[], None]:
        """One run on the buffers at these addresses, which the caller keeps alive. It releases the GIL."""
        words, run, count = self._words[:], self._run, self._count
        for place, name in self._pointers:
            words[place] = addresses[name]
        return lambda: run(words.buffer_info()[0], count)


@functools.cache
def load(library: bytes) -> ctypes.CDLL:
    """It stays loaded for good: its file may go once it is mapped, but a thread may be in its code."""
    with tempfile.TemporaryDirectory() as folder:
        # The loader knows a library by its path, and the folder's random name keeps each apart.
        path = Path(folder, "kernel.so")
        path.write_bytes(library)
        try:
            return ctypes.CDLL(str(path))
        except OSError as error:
            raise BuildError(f"a host kernel does not load: {error}; TMPDIR must allow execution") from None


@functools.cache
def thread_pool() -> Callable[[int, int], None]:
    run = load(compile_c(amalgamate("host/pool.c"), filename="pool.c").library).tilesweep_run
    run.argtypes, run.restype = (ctypes.c_void_p, ctypes.c_int64), None
    return run
