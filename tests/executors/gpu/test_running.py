from dataclasses import replace

import numpy as np
import pytest

from support.fake_gpu.jobs import OUT, product_job, toy_job
from support.fake_gpu.machine import SHARED_PER_BLOCK
from support.fake_gpu.plug import fake_gpu
from tilesweep.errors import Rejected
from tilesweep.executors.base import ExecutionFault, TimingOptions
from tilesweep.executors.emulator import EmulatorBackend
from tilesweep.executors.gpu import CudaBackend, Device, driver
from tilesweep.executors.gpu.launch import PreparedSchedule
from tilesweep.executors.gpu.memory import place
from tilesweep.ops.matmul import Problem
from tilesweep.spec.buffers import BufferSpec, Pointer, Role, Scalar, TensorMapOf
from tilesweep.validation.compare import compare

SPLIT = {"decisions.enable_split_k.k_slices": 2, "schedule.fuse_reduction": False}


@pytest.fixture(autouse=True)
def machine():
    with fake_gpu() as machine:
        yield machine


def test_a_plan_of_several_launches_is_right_and_leaves_nothing_allocated(machine):
    job, inputs = product_job("mma", Problem.of(17, 24, 128, dtype="bf16", epilogue=["bias"]), SPLIT)
    assert compare(job, inputs, None).failure
    assert CudaBackend().run([job]) == [()]
    assert not compare(job, inputs, None).failure
    assert machine.calls["launch"] == 2 and not machine.allocations


def test_scalars_and_null_arrive_as_typed():
    args = Pointer("out"), Scalar("int32", -3), Scalar("int64", 2**40), Scalar("float32", 0.5), Pointer(None)
    body = "out[0] = i; out[1] = wide >> 38; out[2] = x; out[3] = none == nullptr ? 7 : 8;"
    job = toy_job(body, "float* out, int i, long long wide, float x, float* none", args)
    CudaBackend().run([job])
    assert job.arrays["out"].tolist() == [-3, 4, 0.5, 7, 1]


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ((), "takes 2 arguments, but args has 1"),
        ((Scalar("int64", 1),), "argument 2 of toy is the int64 1, but its parameter is 4 bytes of u32"),
        ((Scalar("float32", 1),), "is the float32 1"),
        ((Pointer("out"),), "is a pointer"),
    ],
)
def test_arguments_are_checked_before_any_launch(machine, rest, message):
    with pytest.raises(Rejected, match=message):
        CudaBackend().run([toy_job("out[0] = n;", "float* out, int n", (Pointer("out"), *rest))])
    assert not machine.calls["launch"] and not machine.allocations


@pytest.mark.parametrize("guarded", [True, False])
def test_one_element_too_far_is_out_of_bounds(guarded):
    executor = CudaBackend()
    executor.guard *= guarded
    with pytest.raises(
        ExecutionFault, match="at byte 20 of out" if guarded else "toy: CUDA error 700"
    ) as caught:
        executor.run([toy_job("out[4] = 0;"), toy_job("out[5] = 0;")])
    assert (caught.value.kind, caught.value.job) == ("out_of_bounds", 1)


def test_the_band_before_a_buffer_is_checked_too():
    device = Device()
    with place(device, [OUT], {}) as placement, pytest.raises(ExecutionFault, match="at byte -2 of out"):
        device.fill(placement.addresses()["out"] - 2, 0, 1)
        placement.collect()


def test_a_stray_read_gives_nan():
    job = toy_job("out[0] = out[5];")
    CudaBackend().run([job])
    assert np.isnan(job.arrays["out"][0])


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        ("out[1 << 28] = 0;", "out_of_bounds"),
        ("*(float2*)(out + 1) = {};", "misaligned"),
        ("__trap();", "crash"),
    ],
)
def test_a_cuda_error_is_a_fault_of_the_launch_that_made_it(machine, body, kind):
    job = toy_job(body)
    job.plan = job.plan.rescheduled(launches=job.plan.launches * 2)
    with pytest.raises(ExecutionFault) as caught:
        CudaBackend().run([job])
    assert caught.value.kind == kind and machine.calls["launch"] == 1


def test_too_little_memory_is_a_rejection():
    job = toy_job("", buffers=(replace(OUT, shape=(1 << 10,)),))
    with fake_gpu(free_bytes=1 << 10), pytest.raises(Rejected, match="too little free memory"):
        CudaBackend().run([job])


@pytest.mark.parametrize(("zeroed", "expected"), [(True, 0), (False, 1)])
def test_only_a_zeroed_workspace_is_cleared(zeroed, expected):
    buffers = OUT, BufferSpec("sums", "float32", (1,), Role.WORKSPACE, zeroed)
    job = toy_job("out[0] = *sums; *sums = 9;", "float* out, float* sums", buffers=buffers)
    CudaBackend().run([job])
    assert (job.arrays["out"][0], job.arrays["sums"][0]) == (expected, 9)


STATIC_AND_DYNAMIC = """
  __shared__ volatile float fixed; extern __shared__ volatile float rest[];
  fixed = 2; rest[0] = 3; out[0] = fixed * rest[0];
"""


@pytest.mark.parametrize(("dynamic", "opts_in"), [(49148, 0), (49152, 1), (SHARED_PER_BLOCK - 4, 1)])
def test_shared_memory_opts_in_counting_static_bytes(machine, dynamic, opts_in):
    job = toy_job(STATIC_AND_DYNAMIC, shared_bytes=dynamic)
    CudaBackend().run([job])
    assert job.arrays["out"][0] == 6 and machine.calls["cuFuncSetAttribute"] == opts_in


def test_one_shared_byte_over_the_limit_is_rejected_before_launch(machine):
    with pytest.raises(Rejected, match=f"4 static bytes of shared memory.*{SHARED_PER_BLOCK}"):
        CudaBackend().run([toy_job(STATIC_AND_DYNAMIC, shared_bytes=SHARED_PER_BLOCK - 3)])
    assert not machine.calls["launch"]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "int32", "int8"])
@pytest.mark.parametrize("swizzle", [0, 32, 64, 128])
def test_a_tensor_map_describes_its_buffer(machine, dtype, swizzle):
    Device()
    address, element, *rest = machine.tensor_maps[
        driver.tensor_map(4096, dtype, (2, 5, 48), (1, 4, 16), swizzle)
    ]
    assert (address, element.name, rest) == (
        4096,
        dtype.replace("int8", "uint8"),
        [[2, 5, 48], [1, 4, 16], swizzle, [each * element.itemsize for each in (240, 48, 1)]],
    )


def test_a_tensor_map_that_the_driver_refuses_is_a_rejection():
    with pytest.raises(Rejected, match="multiples of 16 bytes"):
        CudaBackend().run([toy_job("", "const __grid_constant__ Map map", (TensorMapOf("out", (1,)),))])


def test_a_plan_runs_on_the_callers_memory_and_stream_without_waiting(machine):
    job = toy_job("out[2] = 8;")
    address = machine.allocate(OUT.nbytes)
    PreparedSchedule(0, job.plan.schedule, job.binaries)({"out": address}, 77)
    assert machine.streams == {77}
    assert machine.view(address).view(np.float32)[2] == 8
    assert not machine.calls["synchronize"] and not machine.calls["malloc"]


@pytest.mark.parametrize(("version", "overlaps"), [(13000, True), (12020, False)])
def test_a_dependent_launch_keeps_its_attribute_in_a_captured_graph(version, overlaps):
    job = toy_job("")
    launch = job.plan.main_launch
    job.plan = job.plan.rescheduled(launches=(launch, replace(launch, dependent=True)))
    with fake_gpu(driver=version) as machine:
        CudaBackend().measure([job], TimingOptions(cold=False, seconds=0, baseline=False))
    assert [each.dependent for each in machine.graphs[0].operations] == [False, overlaps]


@pytest.mark.parametrize("backend", [CudaBackend, EmulatorBackend])
@pytest.mark.parametrize("blocks", [2, 16])
def test_a_launch_gives_its_kernel_a_cluster(backend, blocks):
    job = toy_job('int n; asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(n)); if (!blockIdx.x) out[0] = n;')
    launch = replace(job.plan.main_launch, grid=(16, 1, 1), cluster=(blocks, 1, 1))
    job.plan = job.plan.rescheduled(launches=(launch,))
    backend().run([job])
    assert job.arrays["out"][0] == blocks
