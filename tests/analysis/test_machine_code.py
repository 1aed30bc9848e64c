"""Counts of the machine code, on kernels whose loops are known."""

from dataclasses import replace

import numpy as np
import pytest

from support.kernels import plan_for
from support.profiles import profile_of
from tilesweep.analysis.machine_code import MachineCounts
from tilesweep.analysis.model import predict
from tilesweep.analysis.resource_usage import _ring
from tilesweep.compiler import nvrtc, ptx, sass
from tilesweep.emulator import RawKernel
from tilesweep.ops.matmul import Problem
from tilesweep.registry.catalog import kernel_named
from tilesweep.spec.schedule import Program
from tilesweep.spec.settings import Settings
from tilesweep.stages import profile as stages
from tilesweep.stages.build import build

STEPS = 32
KERNELS = """
#define KERNEL(name) extern "C" __global__ void name(const float* in, float* out, int steps)
#define EACH_STEP _Pragma("unroll 1") for (int i = 0; i < steps; ++i)
#define T threadIdx.x
__device__ float product(const float* tile, float sum) {
#pragma unroll
  for (int k = 0; k < 32; ++k) sum = sum * sum + tile[k];
  return sum;
}
KERNEL(plain) {
  __shared__ float tile[32];
  float sum = 0;
  EACH_STEP { tile[T] = in[i * 32 + T]; __syncthreads(); sum = product(tile, sum); __syncthreads(); }
  out[T] = sum;
}
KERNEL(prefetched) {
  __shared__ __align__(16) float tile[32];
  float sum = 0, next = in[T];
  EACH_STEP {
    tile[T] = next; next = in[i * 32 + 32 + T];
    __syncthreads(); sum = product(tile, sum); __syncthreads();
  }
  out[T] = sum;
}
__device__ void copy(float* to, const float* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;"
               :: "r"((unsigned)__cvta_generic_to_shared(to)), "l"(from));
  asm volatile("cp.async.commit_group;");
}
KERNEL(ring) {
  __shared__ __align__(16) float tiles[4][32];
  float sum = 0;
  for (int i = 0; i < 3; ++i) copy(&tiles[i][T], in + i * 32 + T);
  EACH_STEP {
    asm volatile("cp.async.wait_group 2;" ::: "memory"); __syncthreads();
    copy(&tiles[(i + 3) % 4][T], in + i * 32 + 96 + T);
    sum = product(tiles[i % 4], sum);
  }
  asm volatile("cp.async.wait_all;");
  out[T] = sum;
}
KERNEL(unrolled) {
  float sum = 0;
  for (int i = 0; i < steps; ++i) sum = sum * sum + in[i * 32 + T];
  out[T] = sum;
}
"""
NAMES = ("plain", "prefetched", "ring", "unrolled")


def counted(name, binary=None):
    binary = binary or nvrtc.compile_cuda(KERNELS, NAMES, "sm_80")
    data = np.zeros(32 * (STEPS + 3), np.float32), np.zeros(32, np.float32), np.int32(STEPS)
    counters = RawKernel.from_ptx(binary.ptx, name)(1, 32, data)
    launch = replace(plan_for("simt", Problem.of(8, 8, 8)).main_launch, entry=name, block=(32, 1, 1))
    return MachineCounts.of(binary, launch, counters), counters


@pytest.mark.parametrize(
    ("name", "barriers", "least", "most"),
    [("plain", 2, 0, 0.2), ("prefetched", 2, 0.7, 1), ("ring", 1, 2.5, 3)],
)
def test_k_iterations_and_depth(name, barriers, least, most):
    machine, _ = counted(name)
    assert (machine.waits, machine.barriers, machine.floats) == (STEPS, barriers * STEPS, 32 * STEPS)
    assert least <= machine.ahead <= most


def test_shared_loads_count_as_ptxas_joins_them():
    machine, counters = counted("plain")
    assert counters.mix["shared_load"] == 32 * STEPS
    # Eight broadcast loads of 16 bytes take two wavefronts each, and the store takes one.
    assert (machine.shared_wavefronts, machine.lone_wavefronts) == (17 * STEPS, STEPS)


def test_a_loop_that_is_unrolled_keeps_its_count_and_waits_less():
    machine, _ = counted("unrolled")
    assert machine.floats == pytest.approx(STEPS) and 0 < machine.waits <= STEPS / 2


def test_ptx_from_a_file_is_counted_alike():
    text = nvrtc.compile_cuda(KERNELS, NAMES, "sm_80").ptx
    assert counted("ring", ptx.compile_program(Program(text, NAMES, "sm_80")))[0] == counted("ring")[0]


@pytest.mark.slow
def test_a_ring_of_tensor_maps_is_read_from_its_boxes():
    profile = profile_of(
        kernel_named("wgmma"), Problem.of(128, 256, 1024), Settings({"schedule.tma_store": False})
    )
    plan = profile.plan
    boxes = plan.tile.k // 64  # of each operand, in a stage
    assert profile.main.machine.bulk_loads
    assert _ring(profile, profile.main, profile.main.counters) == (1024 / 64, plan.stages * boxes - 1)


def test_without_nvdisasm_the_prediction_counts_ptx_and_says_so(monkeypatch, tmp_path):
    known = profile_of(kernel_named("simt"), Problem.of(64, 64, 64, dtype="f32"), Settings())
    plan, binaries = known.plan, build(known.plan)
    sass.disassemble.cache_clear()
    monkeypatch.setenv("TILESWEEP_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(sass, "find_nvdisasm", lambda: None)
    profile, (warning,) = stages.profile_of(plan, binaries, [known.main.counters], plan)
    assert "counts PTX" in warning and sass.INSTALL in warning and profile.main.machine is None
    assert predict(profile).time_us == pytest.approx(predict(known).time_us, rel=0.3)
