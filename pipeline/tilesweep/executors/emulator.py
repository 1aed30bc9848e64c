"""Runs schedules on the PTX emulator, with every fault check on."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilesweep.compiler.binary import cuda_binary
from tilesweep.emulator import (
    Buffer,
    Call,
    Counters,
    Footprint,
    KernelFault,
    RawKernel,
    Stream,
    Struct,
    TensorMap,
    Waiver,
)
from tilesweep.executors.base import ExecutionFault, Job
from tilesweep.numpy_types import numpy_dtype
from tilesweep.spec.buffers import Argument, Pointer, Role, Scalar, StructOf
from tilesweep.spec.schedule import Clear, Launch

# Steps that a launch gets for each operation that one thread may do in turn: many times what it needs.
_STEPS_AN_OPERATION = 32
_LARGEST_CLUSTER = 16


@dataclass
class Trace:
    """What one job did."""

    buffers: dict[str, Buffer]
    stream: Stream | None
    counters: tuple[Counters, ...] = ()  # by launch
    variables: dict[str, Any] = field(default_factory=dict)  # the __device__ variables of each module

    @property
    def cut_short(self) -> bool:
        return any(each.cut_short for each in self.counters)

    @property
    def footprints(self) -> list[Footprint]:
        return self.stream.footprints if self.stream else []

    def defined(self, name: str) -> NDArray[Any]:
        return self.buffers[name].defined_elements()


class EmulatorBackend:
    def run(self, jobs: Sequence[Job]) -> list[tuple[Counters, ...]]:
        return [trace.counters for trace in self.trace(jobs)]

    def trace(self, jobs: Sequence[Job], footprints: bool = False) -> list[Trace]:
        """Launches of one kernel run together, across jobs, which costs far less than one by one."""
        traces, variables = [], dict[str, Any]()
        for job in jobs:
            is_ordered = footprints or any(launch.dependent for launch in job.plan.launches)
            # As on a GPU, a run finds what the one before left. Part of a grid leaves nothing of use.
            kept = variables if job.emulation.blocks is None else {}
            buffers = _buffers(job)
            # If the first launch is dependent, it may follow any kernel of the caller's.
            stream = Stream(written=[buffer.array for buffer in buffers.values()]) if is_ordered else None
            traces.append(Trace(buffers, stream, variables=kept))
        has_state = any(_kernel(job, launch).has_variables for job in jobs for launch in job.plan.launches)
        everything = list(enumerate(zip(jobs, traces, strict=True)))
        for together in ([each] for each in everything) if has_state else [everything]:
            _run_together(dict(together))
        for index, (job, trace) in everything:
            for spec in job.plan.buffers:
                if spec.role is Role.INPUT and trace.buffers[spec.name].written_bytes:
                    raise ExecutionFault(
                        "out_of_bounds", f"the kernel writes to its input {spec.name}", index
                    )
        return traces


def _run_together(runs: Mapping[int, tuple[Job, Trace]]) -> None:
    steps = max((_most_steps(job) for job, _ in runs.values()), default=0)
    for turn in itertools.zip_longest(*itertools.starmap(_calls, runs.values())):
        alike: dict[tuple[Any, ...], dict[int, Call]] = defaultdict(dict)
        for index, each in zip(runs, turn, strict=True):
            if each is not None:
                kernel, call = each
                alike[kernel, call.block, call.shared_mem][index] = call
        for (kernel, *_), calls in alike.items():
            try:
                counted = kernel.run_many(list(calls.values()), max_steps=max(steps, kernel.usual_steps))
            except KernelFault as fault:
                message = str(fault).partition("; raise max_steps")[0]
                raise ExecutionFault(fault.kind, message, list(calls)[fault.call or 0]) from None
            for index, found in zip(calls, counted, strict=True):
                runs[index][1].counters += (found,)


@functools.lru_cache(maxsize=8)
def loaded_kernel(ptx: str, symbol: str) -> RawKernel:
    try:
        return RawKernel.from_ptx(ptx, symbol, assembled=True)
    except KernelFault as fault:
        raise ExecutionFault(fault.kind, str(fault)) from None


def _kernel(job: Job, launch: Launch) -> RawKernel:
    binary = cuda_binary(job.binaries, launch)
    return loaded_kernel(binary.ptx, binary.lowered[launch.entry])


def resident_blocks(job: Job, launch: Launch) -> int:
    """How many the whole GPU holds at once."""
    target, used = job.plan.gpu, cuda_binary(job.binaries, launch).resources(launch.entry)
    shared = launch.shared_bytes + used.static_shared_bytes
    sms = max(job.emulation.sms or target.sms, _LARGEST_CLUSTER)  # a cut-down target still holds one
    return target.resident_blocks(launch.threads, used.registers, shared) * sms


def _most_steps(job: Job) -> int:
    """A thread has its share of the work, and may have a whole sum to itself."""
    op, launch = job.plan.op, job.plan.main_launch
    outputs = math.prod(op.sizes.extent)
    threads = launch.blocks * launch.threads
    in_turn = outputs if job.emulation.blocks else min(threads, outputs)
    return _STEPS_AN_OPERATION * max(op.work, outputs) // in_turn


def _buffers(job: Job) -> dict[str, Buffer]:
    """A kernel may read the output, as one that computes `alpha·a·b + beta·out` does; the poison shows it.

    If only some blocks run, the output is like a workspace: what rests on the others' work has no value.
    """
    unwritten = (Role.WORKSPACE,) if job.emulation.blocks is None else (Role.WORKSPACE, Role.OUTPUT)
    return {
        spec.name: Buffer(
            job.view(spec.name),
            spec.name,
            initialized=spec.role not in unwritten or spec.zeroed or spec.in_place,
            workspace=spec.role in unwritten,
        )
        for spec in job.plan.buffers
    }


def _calls(job: Job, trace: Trace) -> Iterator[tuple[RawKernel, Call]]:
    """The branches of a wave take turns. A buffer is cleared when the calls before it have been taken."""
    plan, emulation = job.plan, job.emulation
    chosen = iter(emulation.blocks or itertools.repeat(None))
    for command in plan.schedule.commands:
        if isinstance(command, Clear):
            if (array := trace.buffers[command.buffer].array).any():  # untouched pages stay so
                array[...] = 0
            continue
        blocks: Sequence[Sequence[int]] | None = next(chosen)
        if emulation.blocks is None and job.regions is not None and command.tiles is not None:
            blocks = sorted(
                {block for each in job.regions for block in command.tiles.blocks(plan.op.sizes, each)}
            )
        kernel, resident = _kernel(job, command), resident_blocks(job, command)
        kernel.keep_variables_in(trace.variables.setdefault(kernel.ptx, {}))
        # Any other choice of blocks could fill the GPU with some that wait for an earlier one.
        (x, y, _), count = command.grid, len(blocks or ())
        starts_the_grid = all(i + x * (j + y * k) < count for i, j, k in blocks or ())
        yield (
            kernel,
            Call(
                command.grid,
                command.block,
                tuple(argument_of(argument, trace.buffers) for argument in command.args),
                command.shared_bytes,
                blocks,
                command.cluster,
                trace.stream,
                command.dependent,
                resident=resident if starts_the_grid and command.blocks > resident else None,
                strict=emulation.strict,
                waive=[Waiver(*each) for each in plan.waivers],
                partial=emulation.blocks is not None and blocks is not None,
            ),
        )


def argument_of(argument: Argument, buffers: Mapping[str, Buffer]) -> Any:
    if isinstance(argument, Scalar):
        return numpy_dtype(argument.dtype).type(argument.value)
    if isinstance(argument, Pointer):
        return None if argument.buffer is None else buffers[argument.buffer]
    if isinstance(argument, StructOf):
        fields, size, _ = argument.layout()
        data, addressed = bytearray(size), {}
        for offset, member in fields.items():
            if isinstance(value := argument_of(member, buffers), np.generic):
                data[offset : offset + value.itemsize] = value.tobytes()
            else:
                addressed[offset] = value
        return Struct(bytes(data), addressed, argument.by_pointer)
    buffer = buffers[argument.buffer]
    dtype, shape, strides = argument.over(buffer.array.dtype.name, buffer.array.shape)
    box, swizzle = argument.box, argument.swizzle
    return TensorMap(buffer, box, swizzle, shape=shape, strides=strides, dtype=numpy_dtype(dtype))
