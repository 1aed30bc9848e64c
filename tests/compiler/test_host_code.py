"""A CUDA file that also holds host code, and PTX as a source."""

import pytest

from support.custom import NAIVE, STORE, run_kernel
from tilesweep.compiler.nvcc import find_nvcc
from tilesweep.compiler.nvrtc import compile_cuda
from tilesweep.compiler.table import compile_program
from tilesweep.errors import BuildError
from tilesweep.spec.schedule import Program

RIGHT = NAIVE.replace("BODY", STORE)
EXTENSION = """\
#include <torch/extension.h>
#include <ATen/cuda/CUDAContext.h>
#include <unistd.h>
#include <random>
#include "shared.cuh"
#define CHECK(x) TORCH_CHECK(x.is_cuda(), #x " is not on a GPU; }")
using namespace torch::indexing;
namespace py = pybind11;
typedef std::vector<torch::Tensor> Tensors;
std::default_random_engine generator(69);
static const char* usage = R"(scale { )";
constexpr int twice(int x) { return 2 * x; }
const int kFactor = twice(1), kOther = 3;
static_assert(kFactor == EXPECTED, "a factor");
namespace {
template <class T, bool = (sizeof(T) > 2)>
static __global__ void __launch_bounds__(32) scale(T* x, Index count) {
  x[std::move(count.value)] *= kFactor * FLT_MAX * half_of(x[ONE]);  // LINE
}
__global__ void other(torch::PackedTensorAccessor32<float, 1> x) {
#pragma unroll
  for (int i = 0; i < 4; ++i) x[i] = 0;
}
}  // namespace
struct Timer { cudaEvent_t start; Timer() : start{} { cudaEventCreate(&start); } };
#if 1
torch::Tensor scale(torch::Tensor x) {
#else
torch::Tensor scale(torch::Tensor x, int) {
#endif
  CHECK(x);
  AT_DISPATCH_FLOATING_TYPES(x.type(), "scale", [&] { scale<<<1, 32>>>(x.data_ptr<scalar_t>(), {1}); });
  return x;
}
#define LAUNCHER(name) void name(torch::Tensor x) { scale<<<1, 32>>>(x.data_ptr<float>(), {1}); }
LAUNCHER(scale_f32)
TORCH_LIBRARY(mine, m) { m.def("scale", &scale); }
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("scale", &scale, "{"); }
"""
HEADER = """\
#pragma once
#include <cublas_v2.h>
#define INLINE __device__ __forceinline__
enum Numbers { ZERO, ONE };
struct Index {
 public:
  int value;
  __host__ void print() const { std::cout << value; }
};
INLINE float half_of(float x) { return x / 2; }
inline cublasHandle_t handle() { return at::cuda::getCurrentCUDABlasHandle(); }
"""


def build(folder, source=EXTENSION, compiler="nvrtc", expected=2):
    (folder / "shared.cuh").write_text(HEADER)
    options, folders = (f"-DEXPECTED={expected}",), (str(folder),)
    return compile_program(Program(source, ("scale<float>",), "sm_80", options, folders, compiler, "ext.cu"))


@pytest.mark.parametrize("compiler", ["nvrtc", pytest.param("nvcc", marks=pytest.mark.slow)])
def test_a_pytorch_extension_builds_with_no_pytorch_and_keeps_its_lines(tmp_path, compiler):
    if compiler == "nvcc" and not find_nvcc():
        pytest.skip("there is no nvcc")
    binary = build(tmp_path, compiler=compiler)
    line = EXTENSION[: EXTENSION.index("// LINE")].count("\n") + 1
    assert binary.without_host_code and binary.resources("scale<float>").registers
    assert f".loc\t1 {line} " in binary.ptx and f'"{tmp_path}/shared.cuh"' in binary.ptx
    assert build(tmp_path, compiler=compiler).cached


def test_an_error_in_the_device_code_is_the_one_reported(tmp_path):
    with pytest.raises(BuildError, match=r"ext.cu\(14\).*a factor"):
        build(tmp_path, expected=3)


def test_a_missing_header_of_the_users_own_is_not_left_out(tmp_path):
    with pytest.raises(BuildError, match=r"config\.h"):
        build(tmp_path, f"#include <config.h>\n{EXTENSION}")


def run_ptx(folder, ptx, *overrides, **config):
    (folder / "k.ptx").write_text(ptx)
    return run_kernel(folder, "", f"kernel.source={folder / 'k.ptx'}", *overrides, **config)


def test_ptx_runs_under_its_plain_name_and_its_faults_name_the_first_source(tmp_path):
    source = RIGHT.replace('extern "C" ', "")
    result = run_ptx(tmp_path, compile_cuda(source).ptx)
    assert result.ok and result.metrics["build.registers"] > 0
    unguarded = compile_cuda(source.replace("row >= m || ", ""), filename="first.cu").ptx
    assert "out_of_bounds at first.cu:" in run_ptx(tmp_path, unguarded).reason


def test_ptx_that_cannot_be_built_says_where_and_why(tmp_path):
    ptx = compile_cuda(RIGHT).ptx
    line = ptx[: ptx.index("fma.rn")].count("\n") + 1
    assert f"k.ptx:{line}: error" in run_ptx(tmp_path, ptx.replace("fma.rn", "fmb.rn", 1)).reason
    assert "k.ptx has no kernel naiv; did you mean naive" in run_ptx(tmp_path, ptx, entry="naiv").reason
    assert "cannot be built for sm_75" in run_ptx(tmp_path, ptx, "target=t4").reason
    assert "is not PTX" in run_ptx(tmp_path, RIGHT).reason
