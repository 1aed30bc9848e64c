"""The emulator's own test cases on both executors: sample kernels, and PTX from Triton, CUTLASS and CUB."""

import importlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpu_suite.jobs import NOT_RUN, Job, NotOk, Row, Setup
from tilesweep.compiler.binary import CudaBinary
from tilesweep.emulator import RawKernel, Struct, TensorMap
from tilesweep.executors.gpu.memory import place
from tilesweep.executors.opening import open_backend
from tilesweep.executors.timing import device_lock
from tilesweep.spec.buffers import Argument, BufferSpec, Pointer, Role, Scalar, StructOf, TensorMapOf, size_of
from tilesweep.spec.schedule import Launch, Program, Schedule
from tilesweep.stages.failure import StageFailure, in_worker
from tilesweep.tracking.result import Result

Arrays = list[NDArray[Any]]
_CASE_SECONDS = 30.0  # the driver may have to compile its PTX
_FEW = ("tree_sum", "softmax", "wmma_f16", "triton_sm90_tma_f16_bk64")


def _catalogue() -> dict[str, Any]:
    tests = str(Path(__file__).parents[2] / "tests")
    if tests not in sys.path:
        sys.path.append(tests)
    return dict(importlib.import_module("support.oracles.catalogue").all_cases())


def _arrays(argument: Any) -> Iterator[NDArray[Any]]:
    if isinstance(argument, np.ndarray):
        yield argument
    elif isinstance(argument, TensorMap):
        yield from _arrays(argument.array)
    elif isinstance(argument, Struct | tuple):
        for part in argument.fields.values() if isinstance(argument, Struct) else argument:
            yield from _arrays(part)


def _name(array: Any) -> str:
    """By address, so that two views of one array share its memory on the device too."""
    return f"the array at {array.ctypes.data:#x}"


def _run_case(executor: str, name: str) -> Arrays:
    """Every array of the case, as the kernel left it, once the case's own check has passed."""
    try:
        case = _catalogue()[name]()
    except ModuleNotFoundError as error:
        raise NotOk(NOT_RUN, f"{error.name} is not installed") from None
    arguments = case.arguments()
    if executor == "gpu":
        _launch(case, arguments)
    else:
        RawKernel.from_ptx(case.ptx, case.entry)(case.grid, case.block, arguments, case.shared_bytes)
    try:
        case.check(*arguments)
    except AssertionError as error:
        raise NotOk("wrong", f"on the {executor} executor, {error}") from None
    return list(_arrays(arguments))


def _launch(case: Any, arguments: tuple[Any, ...]) -> None:
    executor = open_backend("gpu")
    device, target = executor.device, executor.device.gpu.target
    needed = divmod(int(case.arch.strip("sma_")), 10)
    if needed > target.capability or (case.arch.endswith("a") and needed != target.capability):
        raise NotOk(NOT_RUN, f"it is built for {case.arch}")
    # A cubin runs only on its own generation. On a later one the driver compiles the same PTX.
    code = case.cubin if needed[0] == target.capability[0] else case.ptx.encode()
    arrays = {_name(array): array for array in _arrays(arguments)}
    buffers = [BufferSpec(name, "uint8", (array.nbytes,), Role.OUTPUT) for name, array in arrays.items()]

    program, sizes = (
        Program(case.ptx, (case.entry,), case.arch),
        ((*x, 1, 1)[:3] for x in (case.grid, case.block)),
    )
    launch = Launch(case.entry, *sizes, case.shared_bytes, tuple(map(_argument, arguments)))
    binaries = {program: CudaBinary(case.ptx, code, "", {case.entry: case.entry}, "")}
    with (
        device_lock(device.gpu.bus_id, exclusive=False),
        device.faults(case.entry),
        place(device, buffers, arrays, guard=executor.guard) as placement,
    ):
        device.runner(Schedule.of(program, buffers, [launch]), binaries, placement.addresses())()
        device.synchronize()
        placement.collect()


def _argument(given: Any) -> Argument:
    """As a schedule has it, so that the cases also try the binding that every other launch gets."""
    if given is None or isinstance(given, np.ndarray):
        return Pointer(None if given is None else _name(given))
    if isinstance(given, TensorMap):
        return TensorMapOf(
            _name(given.array), given.box, given.swizzle, shape=given.shape, dtype=given.dtype.name
        )
    if not isinstance(given, Struct):
        return Scalar(given.dtype.name, given.item())
    members, offset = list[Argument](), 0
    while offset < len(given.data):
        members.append(_argument(given.fields.get(offset, np.uint8(given.data[offset]))))
        offset += size_of(members[-1])
    return StructOf(tuple(members), map_alignment=64)


def _differences(emulated: Arrays, real: Arrays) -> dict[str, Any]:
    """Both have passed the check. Approximate instructions and the order of atomics may still differ."""
    pairs = [(a, b) for a, b in zip(emulated, real, strict=True) if a.tobytes() != b.tobytes()]
    if not pairs:
        return {"identical": True}
    with np.errstate(invalid="ignore"):
        gaps = np.concatenate([np.abs(a.astype(np.float64) - b.astype(np.float64)).ravel() for a, b in pairs])
    return {"identical": False, "largest_difference": float(gaps[np.isfinite(gaps)].max(initial=0))}


def jobs(setup: Setup) -> list[Job]:
    names = [name for name in _catalogue() if name in _FEW or not setup.tiny]
    names.sort(key=lambda name: name.startswith("cutlass"))  # by far the slowest to build
    return [Job(name, _compare, (name,)) for name in names]


def _compare(setup: Setup, folder: Path, name: str) -> list[Row]:
    emulated = _run_case("emulator", name)  # which leaves the build in the cache
    try:
        real = in_worker(
            setup.executor, _run_case, name, timeout=setup.seconds_left if setup.tiny else _CASE_SECONDS
        )
    except StageFailure as failure:
        raise NotOk(str(failure.status), str(failure)) from None
    return [{"name": name, "status": "ok", **_differences(emulated, real)}]


def summarise(setup: Setup, results: list[tuple[Result, Row]], rows: list[Row]) -> list[str]:
    compared = [row for row in rows if row["status"] == "ok"]
    apart = [row["name"] for row in compared if not row["identical"]]
    line = (
        f"{len(compared) - len(apart)} bit for bit the same on the emulator and the {setup.executor} executor"
    )
    return [line + (f"; right on both but not the same: {', '.join(apart)}" if apart else "")]
