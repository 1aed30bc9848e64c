"""A schedule, loaded into this process and laid out as `kernels/host/python.c` and `pool.c` read it."""

import array
import ctypes
import functools
import itertools
import tempfile
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from tilesweep.compiler.binary import Binaries, HostBinary
from tilesweep.compiler.cc import compile_c
from tilesweep.errors import BuildError
from tilesweep.registry.sources import amalgamate
from tilesweep.spec.buffers import Argument, Pointer, Scalar
from tilesweep.spec.schedule import Clear, Launch, Schedule

_LOADING = threading.RLock()


class CallLayout(NamedTuple):
    """Where a schedule's buffers lie: in a call's arrays, whose first is the output, or in a workspace."""

    arrays: tuple[tuple[int, int], ...]  # each one's bytes and alignment
    # By buffer: an array and an offset. After the last array is the workspace.
    places: Mapping[str, tuple[int, int]]
    workspace_bytes: int


class LoadedSchedule:
    """It holds no state of a run, so several threads may use one at once. Branches run one after another."""

    def __init__(self, schedule: Schedule, binaries: Binaries) -> None:
        self._binaries, self._words = binaries, array.array("Q")
        self._pointers: list[tuple[int, str]] = []  # a word's place, and the buffer whose address goes there
        commands = list(schedule.commands)
        with _LOADING:
            self._make_function, self._count = _function_maker(), len(commands)
            for command in commands:
                if isinstance(command, Clear):
                    size = Scalar("int64", schedule.by_name[command.buffer].nbytes)
                    self._words.extend([_entry_in(_library("clear.c"), "tilesweep_clear"), 1, 1, 2])
                    self._add(Pointer(command.buffer), size)
                else:
                    self._words.extend([self._entry(command), command.blocks, command.threads])
                    self._add_counted(command)

    def _entry(self, launch: Launch) -> int:
        binary = self._binaries[launch.program]
        assert isinstance(binary, HostBinary)
        return _entry_in(binary.library, launch.entry)

    def _add(self, *arguments: Argument) -> None:
        for argument in arguments:
            if isinstance(argument, Pointer) and argument.buffer:
                self._pointers.append((len(self._words), argument.buffer))
            self._words.append(int(argument.value) if isinstance(argument, Scalar) else 0)

    def _add_counted(self, launch: Launch) -> None:
        """The number of its words, then those: its arguments, or its parts as `in_turn.c` reads them."""
        self._words.append(0)
        first = len(self._words)
        for part in launch.parts:
            self._words.append(self._entry(part))
            self._add_counted(part)
        self._add(*([Pointer(None)] if launch.parts else launch.args))
        self._words[first - 1] = len(self._words) - first

    def bind(self, addresses: Mapping[str, int]) -> Callable[[], object]:
        """One run on the buffers at these addresses, which the caller keeps alive. It releases the GIL."""
        words = self._words[:]
        for word, name in self._pointers:
            words[word] = addresses[name]
        return self._function(words, CallLayout((), {}, 0), [], 0)

    def function(self, layout: CallLayout, parallel: int = 0) -> Callable[..., bool]:
        """A run that takes each array as a buffer or an address. `parallel` is the address of GOMP_parallel.

        It gives False, having done nothing, if one is misaligned, or the output is read-only or overlaps one.
        """
        words, pointers = self._words[:], []
        for word, name in self._pointers:
            number, words[word] = layout.places[name]
            pointers += [word, number]
        return self._function(words, layout, pointers, parallel)

    def _function(
        self, words: "array.array[int]", layout: CallLayout, pointers: list[int], parallel: int
    ) -> Callable[..., bool]:
        arrays, _, workspace_bytes = layout
        header = (parallel, self._count, workspace_bytes, len(arrays), len(pointers) // 2, len(words))
        table = array.array("Q", itertools.chain(header, *arrays, pointers)) + words
        return self._make_function(table.tobytes())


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
def _entry_in(library: bytes, name: str) -> int:
    return ctypes.cast(load(library)[name], ctypes.c_void_p).value or 0


@functools.cache
def _function_maker() -> Callable[[bytes], Callable[..., bool]]:
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)
    return prototype(("tilesweep_function", load(_library("python.c"))))


@functools.cache
def _library(filename: str) -> bytes:
    return compile_c(amalgamate(f"host/{filename}"), filename=filename).library
