"""A plan as a function of its arrays: the output, `a`, the weights, and then the epilogue's operands."""

import functools
from collections.abc import Callable
from typing import Any

from tilesweep.compiler.binary import Binaries
from tilesweep.compiler.table import compile_program
from tilesweep.errors import InputError
from tilesweep.executors.base import Arena, ExecutionFault
from tilesweep.executors.completion import completed
from tilesweep.executors.gpu.launch import PreparedSchedule
from tilesweep.executors.gpu.native import NativeError
from tilesweep.executors.host import CallLayout, LoadedSchedule
from tilesweep.numpy_types import numpy_dtype
from tilesweep.ops.matmul import MatmulPlan
from tilesweep.spec.buffers import Role
from tilesweep.stages.build import build

# It takes addresses, or on the host also NumPy's arrays. It gives False, having done nothing, if one is null
# or misaligned, or the output is read-only or overlaps another.
Runner = Callable[..., bool]

CUDA_ALIGNMENT = 16

# Sizes are arguments, so a new number of rows finds its binaries here.
_compiled = functools.lru_cache(maxsize=256)(compile_program)
_checked: dict[object, Binaries] = {}


def host_runner(plan: MatmulPlan, parallel: int) -> Runner:
    loaded = LoadedSchedule(plan.schedule, {each: _compiled(each) for each in plan.schedule.programs})
    return loaded.function(_layout(plan), parallel)


def cuda_runner(
    plan: MatmulPlan, ordinal: int, stream: Callable[[], int], allocate: Callable[[int], tuple[Any, int]]
) -> Runner:
    """`allocate` gives memory of so many bytes, and its address."""
    shapes = plan.target, *((x.program, x.entry, x.block, x.shared_bytes) for x in plan.launches)
    binaries = _checked.get(shapes) or _checked.setdefault(shapes, build(plan))
    prepared = PreparedSchedule(ordinal, completed(plan.schedule, binaries), binaries)
    arrays, places, workspace_bytes = _layout(plan)
    (out_bytes, *sizes), kernel = (size for size, _ in arrays), plan.kernel

    def run(*starts: int) -> bool:
        out, *inputs = starts
        for start, size in zip(inputs, sizes, strict=True):
            if not start or (start | out) % CUDA_ALIGNMENT or -size < start - out < out_bytes:
                return False
        if workspace_bytes:
            # Both libraries reuse freed memory in stream order, so it may go before the kernel has run.
            _memory, workspace = allocate(workspace_bytes)
            starts += (workspace,)
        try:
            prepared({name: starts[number] + offset for name, (number, offset) in places.items()}, stream())
        except NativeError as error:
            raise ExecutionFault("crash", f"{kernel}: {error}") from None
        return True

    return run


def _layout(plan: MatmulPlan) -> CallLayout:
    """All the buffers of packed weights lie in the one array `b`."""
    schedule, names = plan.schedule, ["out", "a", "b", *plan.problem.operands()]
    weights = plan.packings[1].buffers(plan.problem, "b")
    workspaces = Arena.of(spec for spec in schedule.buffers if spec.role is Role.WORKSPACE)
    arrays, places = [], {name: (len(names), offset) for name, offset in workspaces.offsets.items()}
    for number, name in enumerate(names):
        specs = weights if name == "b" else (schedule.by_name[name],)
        arena = Arena.of(specs)
        arrays.append((arena.nbytes, numpy_dtype(specs[0].dtype).itemsize))
        places |= {part: (number, offset) for part, offset in arena.offsets.items()}
    if missing := schedule.by_name.keys() - places.keys():
        raise InputError(f"{plan.problem} also reads {', '.join(missing)}, which matmul has no argument for")
    return CallLayout(tuple(arrays), places, workspaces.nbytes)
