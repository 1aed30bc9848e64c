"""Launches through the driver, each checked and laid out once and then repeated cheaply."""

import ctypes
import functools
import math
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np
from cuda.bindings import driver as cuda

from tilesweep.compiler.binary import Binaries, cuda_binary
from tilesweep.errors import Rejected
from tilesweep.executors.completion import check_arguments
from tilesweep.executors.gpu import driver
from tilesweep.executors.gpu.driver import call
from tilesweep.numpy_types import numpy_dtype
from tilesweep.spec.buffers import Argument, Pointer, Scalar, StructOf, TensorMapOf
from tilesweep.spec.schedule import Clear, Command, Launch, Schedule

_FIRST_WITH_DEPENDENT_EDGES = (12, 3)  # an older driver cannot capture a dependent launch in a graph
_PORTABLE_CLUSTER = 8  # blocks
_STATIC_SHARED = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
_MOST_DYNAMIC_SHARED = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
_LARGE_CLUSTERS = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED


class KernelLaunch:
    """It belongs to one GPU, whose context must be current."""

    def __init__(
        self,
        ordinal: int,
        launch: Launch,
        schedule: Schedule,
        binaries: Binaries,
        addresses: Mapping[str, int],
    ) -> None:
        check_arguments(launch, binary := cuda_binary(binaries, launch))
        symbol = binary.lowered[launch.entry].encode()
        self._function = call(cuda.cuModuleGetFunction, _module(ordinal, binary.cubin), symbol)
        _allow_shared(driver.describe(ordinal), self._function, launch)
        if launch.cluster and math.prod(launch.cluster) > _PORTABLE_CLUSTER:
            call(cuda.cuFuncSetAttribute, self._function, _LARGE_CLUSTERS, 1)
        self._config, self._stream = _config(launch), 0

        self._ordinal, self._buffers = ordinal, schedule.by_name
        self._values = [driver.aligned(self._encoded(each, addresses)) for each in launch.args]
        self._table = (ctypes.c_void_p * len(launch.args))(*map(ctypes.addressof, self._values))
        self._parameters = ctypes.addressof(self._table)
        self._pointers: list[tuple[str, ctypes.c_uint64]] = []
        self._maps: list[list[Any]] = []  # each one's buffer, the map, and the address last put in it
        self._structs: list[tuple[StructOf, ctypes.Array[ctypes.c_char]]] = []
        for argument, value in zip(launch.args, self._values, strict=True):
            if isinstance(argument, Pointer) and argument.buffer:
                self._pointers.append((argument.buffer, ctypes.c_uint64.from_buffer(value)))
            elif isinstance(argument, TensorMapOf):
                self._maps.append([argument.buffer, cuda.CUtensorMap(_ptr=ctypes.addressof(value)), None])
            elif isinstance(argument, StructOf):
                self._structs.append((argument, value))

    def rebind(self, addresses: Mapping[str, int]) -> None:
        for name, pointer in self._pointers:
            pointer.value = addresses[name]
        for known in self._maps:
            if (address := addresses[known[0]]) != known[2]:
                call(cuda.cuTensorMapReplaceAddress, known[1], address)
                known[2] = address
        for struct, value in self._structs:
            value.raw = self._encoded(struct, addresses)

    def __call__(self, stream: int) -> None:
        """The driver copies the parameters before this returns."""
        if stream != self._stream:
            self._config.hStream = self._stream = stream
        call(cuda.cuLaunchKernelEx, self._config, self._function, self._parameters, 0)

    def _encoded(self, argument: Argument, addresses: Mapping[str, int]) -> bytes:
        if isinstance(argument, Scalar):
            return bytes(numpy_dtype(argument.dtype).type(argument.value).tobytes())
        if isinstance(argument, Pointer):
            return np.uint64(0 if argument.buffer is None else addresses[argument.buffer]).tobytes()
        if isinstance(argument, StructOf):
            fields, size, _ = argument.layout()
            data = bytearray(size)
            for offset, field in fields.items():
                value = self._encoded(field, addresses)
                data[offset : offset + len(value)] = value
            if argument.by_pointer:
                return np.uint64(driver.stored(self._ordinal, bytes(data))).tobytes()
            return bytes(data)
        spec = self._buffers[argument.buffer]
        dtype, shape, strides = argument.over(spec.dtype, spec.shape)
        return driver.tensor_map(
            addresses[spec.name], dtype, shape, argument.box, argument.swizzle, argument.l2_promotion, strides
        )


class Memset:
    def __init__(self, buffer: str, size: int, address: int) -> None:
        self._buffer, self._size, self._address = buffer, size, address

    def rebind(self, addresses: Mapping[str, int]) -> None:
        self._address = addresses[self._buffer]

    def __call__(self, stream: int) -> None:
        call(cuda.cuMemsetD8Async, self._address, 0, self._size, stream)


def prepare(
    ordinal: int, command: Command, schedule: Schedule, binaries: Binaries, addresses: Mapping[str, int]
) -> KernelLaunch | Memset:
    if isinstance(command, Clear):
        return Memset(command.buffer, schedule.by_name[command.buffer].nbytes, addresses[command.buffer])
    return KernelLaunch(ordinal, command, schedule, binaries, addresses)


class PreparedSchedule:
    """A schedule's commands in order, on the caller's memory and stream, from any thread."""

    def __init__(self, ordinal: int, schedule: Schedule, binaries: Binaries) -> None:
        self._ordinal, self._schedule, self._binaries = ordinal, schedule, binaries
        self._context = driver.primary_context(ordinal)
        self._commands: list[KernelLaunch | Memset] = []
        self._lock = threading.Lock()  # the commands hold one call's addresses at a time

    def __call__(self, addresses: Mapping[str, int], stream: int) -> None:
        """Takes the address of every buffer, and does not wait."""
        with self._lock:
            call(cuda.cuCtxPushCurrent, self._context)  # a new thread has none, and another may be current
            try:
                if not self._commands:
                    rest = self._schedule, self._binaries, addresses
                    self._commands = [prepare(self._ordinal, each, *rest) for each in self._schedule.commands]
                for command in self._commands:
                    command.rebind(addresses)
                    command(stream)
            finally:
                cuda.cuCtxPopCurrent()


def _config(launch: Launch) -> Any:
    config, attributes = cuda.CUlaunchConfig(), []
    config.gridDimX, config.gridDimY, config.gridDimZ = launch.grid
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.block
    config.sharedMemBytes = launch.shared_bytes
    if launch.dependent and driver.version() >= _FIRST_WITH_DEPENDENT_EDGES:
        attributes.append(overlap := cuda.CUlaunchAttribute())
        overlap.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
    if launch.cluster:
        attributes.append(cluster := cuda.CUlaunchAttribute())
        cluster.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        shape = cluster.value.clusterDim
        shape.x, shape.y, shape.z = launch.cluster
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


@functools.cache
def _module(ordinal: int, cubin: bytes) -> Any:
    """It stays loaded for good: a graph that someone has captured may still run its kernels."""
    return call(cuda.cuModuleLoadData, cubin)


def _allow_shared(gpu: driver.GpuInfo, function: Any, launch: Launch) -> None:
    static, dynamic = call(cuda.cuFuncGetAttribute, _STATIC_SHARED, function), launch.shared_bytes
    if static + dynamic > (limit := gpu.target.shared_per_block):
        raise Rejected(
            f"{launch.entry} needs {dynamic} dynamic and {static} static bytes of shared memory; "
            f"{gpu.name} allows {limit} a block"
        )
    # It is only ever raised: a launch made earlier may need more than this one.
    if dynamic > call(cuda.cuFuncGetAttribute, _MOST_DYNAMIC_SHARED, function):
        call(cuda.cuFuncSetAttribute, function, _MOST_DYNAMIC_SHARED, dynamic)
