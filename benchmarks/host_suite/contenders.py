"""Our kernels and their peers, each as work for the host's timing harness, all on the same data."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from tilesweep.compiler.cc import compile_c
from tilesweep.executors.base import Job
from tilesweep.executors.host.peers import plain_weights
from tilesweep.executors.host.work import Arrays, Work
from tilesweep.registry.dyn_kernel import DynKernel
from tilesweep.registry.host.code import HostCode
from tilesweep.registry.host.cpu import this_cpu
from tilesweep.spec.arithmetic import ceil_div
from tilesweep.spec.buffers import Pointer, Scalar
from tilesweep.spec.packing import Dense
from tilesweep.spec.plan import Launch
from tilesweep.spec.problem import Problem
from tilesweep.spec.settings import Settings
from tilesweep.stages.build import build
from tilesweep.validation.inputs import Inputs, make_job

_READ_BLOCK_BYTES = 2**19
# Streams, and bytes of prefetch. Which reads fastest depends on the CPU, so all are timed.
_READS = ((1, 0), (1, 4096), (2, 0), (4, 0), (4, 1024))


def our_job(kernel: DynKernel, problem: Problem, inputs: Inputs, threads: int, packed: bool = True) -> Job:
    if not packed:
        kernel = replace(
            kernel, packings=tuple(pair for pair in kernel.packings if isinstance(pair[1], Dense))
        )
    plan = kernel.plan(problem, this_cpu(), Settings({"schedule.threads": threads}))
    return make_job(plan, build(plan), inputs)


def plain_reads(kernel: DynKernel, job: Job) -> list[Work]:
    """Reads of the job's packed weights, with the kernel's instruction set and threads."""
    assert isinstance(kernel.kernel, HostCode)
    isa, size, threads = kernel.kernel.isa, job.arrays["b"].nbytes, job.plan.main_launch.threads
    source = Path(__file__).with_name("plain_read.h").read_text()
    arguments = (Pointer("b"), Pointer("sink"), Scalar("int64", size), Scalar("int64", _READ_BLOCK_BYTES))
    launch = Launch("plain_read", (ceil_div(size, _READ_BLOCK_BYTES), 1, 1), (threads, 1, 1), 0, arguments)
    arrays = {"b": job.arrays["b"], "sink": np.zeros(16 * threads, np.int32)}
    works = []
    for streams, ahead in _READS:
        macros = [f"-DLANES={isa.lanes}", f"-DSTREAMS={streams}", f"-DPREFETCH_BYTES={ahead}"]
        plan = replace(job.plan, kernel=f"read ({streams} streams, {ahead} B ahead)", launches=(launch,))
        works.append(Work.of(Job(plan, compile_c(source, [*isa.options, *macros]), arrays)))
    return works


def onnx_runtime(job: Job) -> Work:
    """One Gemm node, whose constant weights ONNX Runtime packs beforehand. It fuses the bias and the ReLU."""
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    problem = job.plan.problem
    constants = [plain_weights(job)[0], *(job.arrays[name] for name in problem.operands())]
    names = ["b", *problem.operands()]
    nodes = [helper.make_node("Gemm", ["a", *names], ["c" if problem.epilogue else "out"], transB=1)]
    if problem.epilogue:
        assert [str(step) for step in problem.epilogue] == ["bias", "relu"]
        nodes.append(helper.make_node("Relu", ["c"], ["out"]))
    graph = helper.make_graph(
        nodes,
        "product",
        [helper.make_tensor_value_info("a", TensorProto.FLOAT, (problem.m, problem.k))],
        [helper.make_tensor_value_info("out", TensorProto.FLOAT, (problem.m, problem.n))],
        [numpy_helper.from_array(array, name) for name, array in zip(names, constants, strict=True)],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = job.plan.main_launch.threads
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])

    def bind(arrays: Arrays):
        binding, out = session.io_binding(), arrays["out"][0]
        binding.bind_cpu_input("a", arrays["a"][0])
        binding.bind_output("out", "cpu", 0, np.float32, out.shape, out.ctypes.data)
        return lambda: session.run_with_iobinding(binding)

    return Work("ONNX Runtime", {name: job.arrays[name] for name in ("a", "out")}, bind)
