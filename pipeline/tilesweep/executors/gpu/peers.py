"""What a kernel is timed beside: cuBLAS, or a plain read or copy of as many bytes."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from importlib import resources
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilesweep.compiler.table import compile_program
from tilesweep.executors.base import Job, Peer, Runner
from tilesweep.executors.gpu import cublas, cublaslt
from tilesweep.executors.gpu.device import Device, in_order
from tilesweep.executors.gpu.memory import place
from tilesweep.executors.gpu.native import NativeError
from tilesweep.executors.hardware import NoPeer, Work, idle_bytes
from tilesweep.ops.matmul import Dense, MatmulPlan, Problem
from tilesweep.ops.matmul.scaled import ScaledCodes
from tilesweep.spec.arithmetic import ceil_div
from tilesweep.spec.buffers import BufferSpec, Pointer, Role, Scalar
from tilesweep.spec.epilogue import parse_epilogue
from tilesweep.spec.schedule import Launch, Program, Schedule
from tilesweep.spec.tile_map import Dim3
from tilesweep.spec.types import DType

Arrays = Mapping[str, NDArray[Any]]
Binder = Callable[[Mapping[str, int]], Runner]

_THREADS, _LOADS, _VECTOR_BYTES = 256, 4, 16  # threads a block, loads a thread, bytes a load
_CACHES_IN_A_LONG_READ = 20
_SINK = BufferSpec("sink", "uint32", (1,), Role.WORKSPACE)  # of a plain read
_GATED = parse_epilogue(["bias", "silu", "mul_unicast"])


class Peers:
    def __init__(self, device: Device) -> None:
        self._device = device

    def baselines(self, job: Job, peer: Peer | None) -> list[Work[int]]:
        op = job.plan.op
        problem = op if isinstance(op, Problem) else None
        only_weights = problem and problem.is_quantised and not problem.is_block_scaled
        usual = Peer.PLAIN_COPY if not problem else Peer.PLAIN_READ if only_weights else Peer.CUBLAS
        match peer or usual:
            case Peer.PLAIN_COPY:
                return [self.plain_copy(op.least_bytes)]
            case Peer.READ_CEILING:
                return [self.read_ceiling(op.least_bytes)]
            case Peer.PLAIN_READ if problem:
                return [self.plain_read(problem.used_matrices * problem.n * problem.weight_row_bytes)]
            case Peer.PLAIN_READ:
                return [self.plain_read(op.least_bytes, "as many bytes")]
            case Peer.CUBLAS_F16 if problem:
                return self.product_in_f16(problem)
        if not problem or not isinstance(job.plan, MatmulPlan):
            raise NoPeer(f"cuBLAS has no {op.name}")
        if not all(isinstance(packing, Dense | ScaledCodes) for packing in job.plan.packings):
            raise NoPeer("cuBLAS cannot read this kernel's packed operands")
        scales = ("a_scales", "b_scales") * problem.is_block_scaled
        arrays = {name: job.arrays[name] for name in ("a", "b", *scales, *problem.operands())}
        return (self.product_then_gate if peer is Peer.CUBLAS_THEN_GATE else self.product)(problem, arrays)

    @functools.cached_property
    def cublas(self) -> cublas.Cublas:
        path = cublas.library_path()
        if path is None:
            raise NoPeer("cuBLAS is not installed; install tilesweep's `cublas` extra")
        try:
            return cublas.Cublas(self._device, path)
        except NativeError as error:
            raise NoPeer(str(error)) from None

    def product(self, problem: Problem, arrays: Arrays) -> list[Work[int]]:
        """cuBLAS on arrays "a" and "b": by its heuristic, and autotuned if it can be.

        The name says where it does other work than the problem asks for.
        """
        if problem.dtype is DType.E4M3:
            return self.product_in_fp8(problem, arrays)
        library, name, buffers = self.cublas, _named("cuBLAS", problem), _matrices(problem)

        def bind(autotuned: bool, at: Mapping[str, int]) -> Runner:
            return functools.partial(library.gemm, problem, at["a"], at["b"], at["out"], autotuned)

        works: list[Work[int]] = []
        with place(self._device, buffers, arrays) as trial:
            for autotuned in (False, True)[: 1 + library.autotunes]:
                try:
                    bind(autotuned, trial.addresses())()
                except NativeError as error:  # it takes int8 only in some layouts and sizes
                    if not works:
                        raise NoPeer(f"cuBLAS refuses this problem: {error}") from None
                    continue
                version = f"{library.version}, {'autotuned' if autotuned else 'by its heuristic'}"
                bound, idle = functools.partial(bind, autotuned), idle_bytes(problem, buffers)
                works.append(Work(name, buffers, arrays, bound, version=version, idle_bytes=idle))
            self._device.synchronize()
        return works

    def product_in_fp8(self, problem: Problem, arrays: Arrays) -> list[Work[int]]:
        """cuBLASLt, with each of the first algorithms that its heuristic offers."""
        owner, path, buffers = self.cublas, cublas.library_path("cublasLt"), _matrices(problem)
        if reason := cublaslt.refusal(problem) or "it is not installed" * (not path):
            raise NoPeer(f"cuBLASLt cannot run this problem: {reason}")
        library = cublaslt.CublasLt(owner, self._device.stream, str(path))
        if problem.is_block_scaled:
            arrays = {**arrays, "b_scales": cublaslt.padded_scales(arrays["b_scales"])}
            buffers += tuple(BufferSpec(x, "float32", arrays[x].shape) for x in ("a_scales", "b_scales"))

        def bind(algorithm: cublaslt.Algorithm, at: Mapping[str, int]) -> Runner:
            return functools.partial(library.matmul, problem, algorithm, at)

        works, failure = list[Work[int]](), "its heuristic offers no algorithm"
        with place(self._device, buffers, arrays) as trial:
            try:
                for number, algorithm in enumerate(library.algorithms(problem, trial.addresses()), 1):
                    bind(algorithm, trial.addresses())()
                    bound = functools.partial(bind, algorithm)
                    version = f"{owner.version}, choice {number} of its heuristic"
                    works.append(Work(_named("cuBLASLt", problem), buffers, arrays, bound, version=version))
            except NativeError as error:
                failure = str(error)
            self._device.synchronize()
        if not works:
            raise NoPeer(f"cuBLASLt refuses this problem: {failure}")
        return works

    def product_then_gate(self, problem: Problem, arrays: Arrays) -> list[Work[int]]:
        cols, spare = divmod(problem.n * DType.BF16.itemsize, _VECTOR_BYTES)
        if spare or problem.epilogue != _GATED or {problem.dtype, problem.out_dtype} != {DType.BF16}:
            raise NoPeer("it is for bf16 with the epilogue [bias,silu,mul_unicast], and n a multiple of 8")
        if problem.groups:
            raise NoPeer("its element-wise kernel has one bias, and each expert has its own")
        operands = [BufferSpec(name, DType.BF16.storage, arrays[name].shape) for name in problem.operands()]
        grid = problem.batch * problem.m, ceil_div(cols, _THREADS), 1
        gate = self._kernel(f"bias_silu_gate<{_THREADS}>", grid, (_matrices(problem)[-1], *operands), cols)

        def bind(product: Binder, at: Mapping[str, int]) -> Runner:
            return in_order([product(at), gate(at)])

        name = "cuBLAS, then one element-wise kernel"
        return [
            replace(
                each, name=name, buffers=(*each.buffers, *operands), bind=functools.partial(bind, each.bind)
            )
            for each in self.product(problem, arrays)
        ]

    def product_in_f16(self, problem: Problem) -> list[Work[int]]:
        """The same shape, with weights that are not quantised."""
        m, n, k, batch = problem.shape
        normal = np.random.default_rng(0).standard_normal(1 << 20).astype(np.float16)
        arrays = {"a": np.resize(normal, (batch, m, k)), "b": np.resize(normal, (problem.planes("b"), n, k))}
        works = self.product(replace(Problem.of(m, n, k, batch, dtype="f16"), groups=problem.groups), arrays)
        return [replace(each, name=each.name.replace("cuBLAS", "cuBLAS f16")) for each in works]

    def plain_read(self, size: int, what: str = "the weights") -> Work[int]:
        return _random(self._streaming("plain_read", f"plain read of {what}", _vectors(size), _SINK))

    def plain_copy(self, size: int) -> Work[int]:
        """It reads half of the bytes, and writes half."""
        data = _vectors(size // 2)
        sink = replace(data, name="sink", role=Role.OUTPUT)
        return _random(self._streaming("plain_copy", "plain copy of as many bytes", data, sink))

    def read_ceiling(self, size: int) -> Work[int]:
        """These bytes, at the rate of a read so long that starting it costs nothing."""
        data = _vectors(max(_CACHES_IN_A_LONG_READ * self._device.gpu.target.l2_bytes, size))
        return replace(self._streaming("plain_read", "read ceiling", data, _SINK), scale=size / data.nbytes)

    def _streaming(self, kernel: str, name: str, data: BufferSpec, sink: BufferSpec) -> Work[int]:
        count, entry = data.shape[0], f"{kernel}<{_THREADS}, {_LOADS}>"
        bind = self._kernel(entry, (ceil_div(count, _THREADS * _LOADS), 1, 1), (data, sink), count)
        return Work(name, (data, sink), {}, bind)

    def _kernel(self, name: str, grid: Dim3, buffers: Sequence[BufferSpec], size: int) -> Binder:
        """One of peers.cuh. Each takes buffers, and then a size."""
        entry, pointers = f"tilesweep::{name}", (Pointer(each.name) for each in buffers)
        source = resources.files("tilesweep.kernels").joinpath("cuda/peers.cuh").read_text()
        program = Program(source, (entry,), self._device.gpu.target.arch)
        launch = Launch(entry, grid, (_THREADS, 1, 1), 0, (*pointers, Scalar("int64", size)))
        schedule = Schedule.of(program, buffers, [launch])
        return functools.partial(self._device.runner, schedule, {program: compile_program(program)})


def _matrices(problem: Problem) -> tuple[BufferSpec, ...]:
    return (
        *Dense(problem.dtype).buffers(problem, "a"),
        *Dense(problem.dtype, problem.b_layout).buffers(problem, "b"),
        BufferSpec("out", cublas.stores(problem).storage, (problem.batch, problem.m, problem.n), Role.OUTPUT),
    )


def _named(library: str, problem: Problem) -> str:
    stored = cublas.stores(problem)
    name = library if stored is problem.out_dtype else f"{library} with {stored} output"
    name += ", a call for each expert" * bool(problem.groups)
    return name + ", without the epilogue" * bool(problem.epilogue)


def _vectors(size: int) -> BufferSpec:
    return BufferSpec("data", "uint64", (ceil_div(size, _VECTOR_BYTES), 2))


def _random(work: Work[int]) -> Work[int]:
    data = np.random.default_rng(0).integers(0, 2**64, work.buffers[0].shape, np.uint64)
    return replace(work, arrays={"data": data})
