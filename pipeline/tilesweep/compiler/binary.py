"""What a compiler hands back."""

import contextlib
import functools
import json
import re
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from tilesweep.compiler import cache
from tilesweep.compiler.includes import state_of_headers
from tilesweep.errors import BuildError
from tilesweep.spec.buffers import BufferSpec
from tilesweep.spec.schedule import Launch, Program

_TENSOR_INSTRUCTION = re.compile(r"(?m)^[^/\n\"]*\b(mma\.(sp|sync)|wmma\.mma|wgmma\.mma_async|tcgen05\.mma)")
_FP8_INSTRUCTION = re.compile(r"(?m)^[^/\n\"]*\b(wgmma|mma)\.[\w.:]*\.e(?:4m3|5m2)\b")


@dataclass(frozen=True)
class Resources:
    """What ptxas gave one entry."""

    registers: int
    spill_bytes: int
    local_bytes: int
    static_shared_bytes: int


@dataclass(frozen=True)
class CudaBinary:
    """The PTX and the cubin of one compile. `lowered` maps each entry, as asked for, to its symbol."""

    ptx: str
    cubin: bytes
    log: str
    lowered: Mapping[str, str]
    compiler: str
    cached: bool = False
    without_host_code: bool = False  # the source had some, and did not compile with it
    launch: Launch | None = None  # of a JitProgram, whole: only the compiler knows its block and parameters
    scratch: tuple[BufferSpec, ...] = ()  # that this launch needs beyond the plan's buffers
    ptx_offset: int = 0  # what the cubin's line numbers are over those of `ptx`

    def files(self) -> dict[str, str | bytes]:
        """What a run's folder keeps of it."""
        return {"kernel.ptx": self.ptx, "kernel.cubin": self.cubin, "build.log": self.log}

    @functools.cached_property
    def uses_tensor_cores(self) -> bool:
        return bool(_TENSOR_INSTRUCTION.search(self.ptx))

    @functools.cached_property
    def has_narrow_sums(self) -> bool:
        """Whether it has FP8 wgmma, or Ada's FP8 mma. On other GPUs that mma adds in f32."""
        found = set(_FP8_INSTRUCTION.findall(self.ptx)) if self.uses_tensor_cores else set()
        return "wgmma" in found or ("mma" in found and bool(re.search(r"(?m)^\s*\.target\s+sm_89", self.ptx)))

    def resources(self, entry: str) -> Resources:
        symbol = re.escape(self.lowered[entry])
        section = re.search(
            rf"Function properties for {symbol}\s(.*?Used \d+ registers[^\n]*)", self.log, re.DOTALL
        )
        if section is None:
            raise BuildError(f"ptxas compiled no __global__ function {entry}", self.log)

        def number(label: str) -> int:
            found = re.search(rf"(\d+) {label}", section[1])
            return int(found[1]) if found else 0

        return Resources(
            registers=number("registers"),
            spill_bytes=number("bytes spill stores"),
            local_bytes=number("bytes stack frame"),
            static_shared_bytes=number("bytes smem"),
        )


@dataclass(frozen=True)
class HostBinary:
    """A shared library."""

    library: bytes
    log: str
    compiler: str
    cached: bool = False

    def files(self) -> dict[str, str | bytes]:
        return {"kernel.so": self.library, "build.log": self.log}


Binary = CudaBinary | HostBinary
Binaries = Mapping[Program, Binary]  # what building a plan gives


def cuda_binary(binaries: Binaries, launch: Launch) -> CudaBinary:
    binary = binaries[launch.program]
    assert isinstance(binary, CudaBinary)
    return binary


class Compiled(NamedTuple):
    ptx: str
    cubin: bytes
    log: str
    lowered: dict[str, str]
    headers: Sequence[str] = ()  # that the compiler says it read


def cached_binary(
    key: str, compiler: str, make: Callable[[], Compiled], folders: Sequence[Path] = ()
) -> CudaBinary:
    """From the cache if its headers, found in `folders`, are as they were; or else from `make`."""

    def state(headers: Sequence[str]) -> bytes:
        return cache.digest(state_of_headers(headers, folders)).encode()

    parts = cache.load(key)
    if parts and "headers" in parts and parts["state"] == state(json.loads(parts["headers"])):
        ptx, log, lowered = parts["ptx"].decode(), parts["log"].decode(), json.loads(parts["lowered"])
        return CudaBinary(ptx, parts["cubin"], log, lowered, compiler, cached=True)
    began = time.time()
    ptx, cubin, log, lowered, headers = Compiled(*make())
    parts = {"ptx": ptx.encode(), "cubin": cubin, "log": log.encode(), "state": state(headers)}
    parts |= {"lowered": json.dumps(lowered).encode(), "headers": json.dumps(headers).encode()}
    with contextlib.suppress(OSError):  # a header that was saved meanwhile may not be what was read
        if not any(began <= Path(header).stat().st_mtime <= time.time() for header in headers):
            cache.store(key, parts)
    return CudaBinary(ptx, cubin, log, lowered, compiler)


def first_error(log: str) -> str:
    if missing := re.search(r'Input name expression was: " ?(.*)"', log):
        earlier = first_error(log[: log.index("__nv_name_map")])
        return earlier or f"the source has no kernel {missing[1]}"
    found = re.search(r"^.*\b(error|fatal)\b.*$", log, re.MULTILINE)
    return found[0].strip() if found else ""


def run_compiler(command: Sequence[str], folder: str | Path | None = None) -> str:
    """Its log."""
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, errors="replace", check=False)
    except OSError as error:
        raise BuildError(f"the compiler {command[0]} does not start: {error.strerror}") from None
    log = done.stdout + done.stderr
    if done.returncode != 0:
        raise BuildError(first_error(log) or f"{command[0]} ended with status {done.returncode}", log)
    return log
