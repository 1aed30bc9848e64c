"""`tilesweep init`: what it guesses, what it leaves, and that its files run once they are filled in."""

import shlex
from pathlib import Path

import pytest
import yaml

import tilesweep
from support.custom import EXAMPLE
from tilesweep.cli.main import main
from tilesweep.compiler.nvrtc import compile_cuda
from tilesweep.errors import InputError

LEFT = "???"
SEVERAL = """\
#include <cuda_bf16.h>
typedef __nv_bfloat16 bf16;
struct Pair { int x, y; };
// __global__ void in_a_comment(int n) {}
__global__ void declared(int n);
namespace outer { namespace {
template <typename T, const int BM, int THREADS = 128, bool FAST = true>
__global__ void __launch_bounds__(THREADS * 2, 1)
gemm(int M, int N, size_t K, float alpha, const T* __restrict__ A, /* weights */
     const T *B, float beta, bf16 C[]) {
  C[threadIdx.x] = alpha * A[blockIdx.y * K] * B[BM * N + GAP] + beta;
}
}}
extern "C" __global__ void softmax(float* in, float* y, int rows, int cols, int stride, float eps, Pair p) {
  extern __shared__ float s[];
  y[threadIdx.y] = in[0] + s[0];
}
void run() { softmax<<<rows, 64>>>(); }
"""
SCALE = """\
extern "C" __global__ void __launch_bounds__(64) scale(float* y, const float* x, float by, int n) {
  const int i = blockIdx.x * 64 + threadIdx.x;
  if (i < n) y[i] = by * x[i];
}
"""
TRITON = """\
import triton
import triton.language as tl

@triton.jit
def helper(x):
    return x

@triton.autotune(configs=[triton.Config({"BM": 64}, num_warps=8)], key=["M"])
@triton.jit
def matmul(a_ptr, b_ptr, c_ptr, M, N, K, stride_am, stride_bk, stride_bn, BM: tl.constexpr, BN: tl.constexpr):
    tl.store(c_ptr + tl.program_id(axis=1), helper(tl.load(a_ptr)))

@triton.jit
def double(Y, X, n_elements, BLOCK: tl.constexpr = 128):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    places = Y + at
    tl.store(places, 2 * tl.load(X + at, mask=at < n_elements), mask=at < n_elements)
"""


@pytest.fixture
def init(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(name, text, *options):
        Path(name).write_text(text)
        status, printed = main(["init", name, *options]), capsys.readouterr()
        return status, printed.out + printed.err

    return run


def read(path):
    return yaml.safe_load(Path(f"{path}.yaml").read_text())


def fill(path, **keys):
    first = Path(f"{path}.yaml").read_text().splitlines()[0]
    Path(f"{path}.yaml").write_text(
        f"{first}\n{yaml.safe_dump(read(path) | keys, sort_keys=False)}"
        if first[0] == "#"
        else yaml.safe_dump(read(path) | keys)
    )


def run_as_told(name, *overrides):
    command = Path(f"kernel/{name}.yaml").read_text().splitlines()[0]
    return tilesweep.run([*shlex.split(command)[2:], "tracking.enabled=false", *overrides])


def test_each_kernel_of_a_cuda_file(init):
    status, printed = init("k.cu", SEVERAL)
    assert status == 0 and sorted(path.stem for path in Path("kernel").iterdir()) == ["gemm", "my_softmax"]
    gemm = read("kernel/gemm")
    assert gemm["entry"] == "outer::gemm<float, BM, THREADS, FAST>" and gemm["source"] == "../k.cu"
    assert gemm["variables"] == {"BM": LEFT, "THREADS": 128, "FAST": 1} and gemm["defines"] == {"GAP": LEFT}
    assert gemm["args"] == ["m", "n", {"u64": "k"}, 1.0, "a", "b", 0.0, "out"] and gemm["zero_output"]
    assert (gemm["block"], gemm["grid"]) == (["THREADS * 2"], [LEFT, LEFT])
    assert "problem.dtype=f32 problem.out_dtype=bf16 problem.b_layout=kn" in printed

    kernel, op = read("kernel/my_softmax"), read("op/my_softmax")
    assert kernel["args"] == ["in_", "y", "rows", "cols", LEFT, {"f32": "eps"}, {"struct": [LEFT]}]
    assert (kernel["block"], kernel["shared_bytes"]) == ([LEFT, LEFT], LEFT)
    assert (list(op["sizes"]), list(op["inputs"])) == (["rows", "cols"], ["in_"])
    assert op["outputs"] == {"y": {"shape": [LEFT], "dtype": "f32"}}
    assert "kernel.args: stride, p" in printed and "line 18 launches it with <<<rows, 64>>>" in printed
    assert "op=softmax is built in, with a reference; for it, kernel.args takes x, y, rows, cols" in printed


def test_the_kernels_of_a_triton_file(init):
    assert init("k.py", TRITON)[0] == 0 and not Path("kernel/helper.yaml").exists()
    matmul, op = read("kernel/my_matmul"), read("op/double")
    assert matmul["defines"] == {"BM": 64, "BN": LEFT, "num_warps": 8} and matmul["grid"] == [LEFT, LEFT]
    assert matmul["args"] == ["a", "b", "out", "m", "n", "k", "k", 1, "k"] and "block" not in matmul
    assert list(op["inputs"]) == ["X"] and op["outputs"] == {"Y": {"shape": ["n_elements"], "dtype": "f32"}}


def test_ptx_parameters_are_told_by_their_use(init):
    assert init("k.ptx", compile_cuda(SCALE, ["scale"]).ptx)[0] == 0
    op = read("op/scale")
    assert [list(op[key]) for key in ("outputs", "inputs", "scalars", "sizes")] == [
        [f"arg{i}"] for i in range(4)
    ]
    assert read("kernel/scale")["block"] == [64]


@pytest.mark.parametrize(
    ("name", "text", "options", "message"),
    [
        ("k.txt", "", [], "is not one of .cu"),
        ("k.cu", "__global__ void f(int n", [], "defines no __global__ function"),
        ("k.py", "def (", [], "is not Python"),
        ("k.ptx", ".entry f(", [], "k.ptx"),
        ("k.py", TRITON, ["--entry=triple"], "it has matmul, double"),
        ("k.py", TRITON, ["--matmul"], "double takes 2"),
    ],
    ids=["suffix", "cuda", "python", "ptx", "entry", "matmul"],
)
def test_bad_input_writes_nothing(init, name, text, options, message):
    status, printed = init(name, text, *options)
    assert status == 2 and message in printed and not Path("kernel").exists()


def test_no_file_is_overwritten(init):
    Path("op").mkdir()
    Path("op/double_reference.py").write_text("mine")
    status, printed = init("k.py", TRITON)
    assert status == 2 and "op/double_reference.py exists" in printed
    assert Path("op/double_reference.py").read_text() == "mine" and not Path("kernel").exists()


@pytest.mark.slow
def test_a_matmul_runs_once_it_is_filled_in(init):
    init("sgemm.cu", (EXAMPLE / "kernel" / "sgemm.cu").read_text())
    with pytest.raises(InputError, match="TILE is still"):
        run_as_told("sgemm")
    grid = ["ceil_div(n, TILE)", "ceil_div(m, TILE)"]
    fill("kernel/sgemm", defines={"TILE": 16, "PAD": 1}, grid=grid, block=["TILE", "TILE"])
    assert run_as_told("sgemm", "problem.m=32", "problem.n=32").ok


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["cu", "ptx"])
def test_a_new_op_is_refused_until_each_part_is_filled_in(init, suffix):
    init(f"k.{suffix}", SCALE if suffix == "cu" else compile_cuda(SCALE, ["scale"]).ptx)
    y, x, by, n = ("y", "x", "by", "n") if suffix == "cu" else (f"arg{i}" for i in range(4))
    with pytest.raises(InputError, match="is still"):
        run_as_told("scale")
    tensor = {"shape": [n], "dtype": "f32"}
    fill("kernel/scale", grid=[f"ceil_div({n}, 64)"])
    fill("op/scale", scalars={by: 2}, inputs={x: dict(tensor)}, outputs={y: {**tensor, "shape": [n]}})
    refused = run_as_told("scale")
    assert refused.status == "rejected" and "is still to be written" in refused.reason
    stub = Path("op/scale_reference.py")
    stub.write_text(stub.read_text().partition("raise")[0] + f"return {by} * {x}\n")
    assert run_as_told("scale").ok
