"""The bounds of the built-in ops over rows, held against kernels written in NumPy."""

from types import SimpleNamespace

import numpy as np
import pytest

import tilesweep
from support.custom import write_kernel
from tilesweep.ops.catalog import builtin_ops
from tilesweep.spec.case import Case, Fill
from tilesweep.spec.plan import Precision
from tilesweep.spec.tile_map import Region
from tilesweep.spec.types import DType
from tilesweep.validation.compare import judge

USERS = Precision(rounds_intermediates=True)


def half(values):
    return values.astype(np.float16).astype(np.float32)


def softmax(x, total=np.float32):
    weights = half(np.exp(x - x.max(1, keepdims=True)))
    return weights / np.cumsum(weights, 1, dtype=total)[:, -1:]


ROUNDING_BETWEEN = {
    "softmax": softmax,
    "rmsnorm": lambda x, scale: half(x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-5)) * scale,
    "elementwise": lambda x, gate: half(x / (1 + np.exp(-x))) * gate,
}


def ratio(name, kernel, precision, fill=Fill.NORMAL):
    """The worst error over its bound, in f16."""
    op = builtin_ops()[name].resized((96, 1000))
    plan = SimpleNamespace(op=op, precision=precision)
    inputs = op.make_inputs(plan, Case(plan, fill))
    with np.errstate(all="ignore"):
        y = kernel(*(each.astype(np.float32) for each in inputs.values())).astype(np.float16)
    found = op.reference(plan, inputs, {"y": y}, Region.whole(op.sizes))
    return max(judge(each.found, each.expected, each.region, each.name).error_ratio for each in found)


@pytest.mark.parametrize("name", ROUNDING_BETWEEN)
def test_only_a_users_kernel_may_round_between_the_parts_of_an_op(name):
    kernel = ROUNDING_BETWEEN[name]
    assert ratio(name, kernel, USERS) < 1 < ratio(name, kernel, Precision())
    assert ratio(name, kernel, USERS, Fill.WIDE) < 1
    assert ratio(name, lambda *given: kernel(*given) * 1.003, USERS) > 1


def test_a_narrow_accumulator_must_be_stated():
    def kernel(x):
        return softmax(x, np.float16)

    assert ratio("softmax", kernel, Precision(DType.F16)) < 1 < ratio("softmax", kernel, USERS)


def test_an_element_wise_kernel_may_state_that_it_works_in_f16():
    def kernel(x, gate):
        return half(x * half(1 / half(1 + half(np.exp(-x))))) * gate

    assert ratio("elementwise", kernel, Precision(DType.F16, rounds_intermediates=True)) < 1
    assert ratio("elementwise", kernel, USERS) > 1


LLAMA_NORM = """\
#include <cuda_fp16.h>
extern "C" __global__ void llama(const half* x, const half* scale, half* y, int cols, float epsilon) {
  x += blockIdx.x * cols, y += blockIdx.x * cols;
  float sum = 0;
  for (int i = 0; i < cols; ++i) sum += float(x[i]) * float(x[i]);
  for (int i = threadIdx.x; i < cols; i += 32)
    y[i] = half(float(x[i]) * rsqrtf(sum / cols + epsilon)) * scale[i];
}"""


def test_a_norm_that_rounds_as_llama_does_is_ok_and_is_named_by_its_entry(tmp_path):
    launch = {"entry": "llama", "grid": "rows", "block": 32, "args": ["x", "scale", "y", "cols", "epsilon"]}
    write_kernel(tmp_path, "mine", LLAMA_NORM, **launch)
    words = [f"--config-dir={tmp_path}", f"output_dir={tmp_path / 'out'}", "tracking.enabled=false"]
    words += ["op=rmsnorm", "op.sizes.rows=8", "op.sizes.cols=64", "kernel=mine"]
    result = tilesweep.run(words)
    assert (result.status, result.name) == ("ok", "mine.cu:llama rmsnorm 8x64 f16")
    assert "for a matmul" in tilesweep.run([*words, "kernel.precision.weights=f16"]).reason


GATE = """\
extern "C" __global__ void mine(const float* x, const float* gate, float* y, int rows, int cols) {
  for (size_t row = blockIdx.x; row < rows; row += STRIDE)
    for (size_t at = row * cols + threadIdx.x; at < (row + 1) * cols; at += 32)
      y[at] = x[at] * gate[at] * FACTOR;
}"""


def run_gate(folder, grid, factor, rows, stride="rows"):
    launch = {"entry": "mine", "grid": grid, "block": 32, "args": ["x", "mul_unicast", "y", "rows", "cols"]}
    write_kernel(folder, "mine", GATE.replace("FACTOR", factor).replace("STRIDE", stride), **launch)
    words = [
        f"--config-dir={folder}",
        f"output_dir={folder / 'out'}",
        "tracking.enabled=false",
        "kernel=mine",
    ]
    op = ["op=elementwise", "op.steps=[mul_unicast]", "op.dtype=f32", f"op.sizes={{rows:{rows},cols:1024}}"]
    return tilesweep.run([*words, *op, "validate.strict=true"])


def test_a_near_miss_says_how_to_state_a_lower_precision(tmp_path):
    result = run_gate(tmp_path, "rows", "1.0000005f", 2)
    assert result.status == "wrong" and "times the bound" in result.reason


@pytest.mark.slow
def test_a_grid_that_is_capped_a_little_below_the_rows_does_not_pass(tmp_path):
    result = run_gate(tmp_path, "min(rows, 65535)", "1", 66000)
    assert result.status == "unchecked" and "the grid writes 99% of the output" in result.reason


@pytest.mark.slow
@pytest.mark.parametrize("grid", ["min(rows, 65535)", 1000])
def test_blocks_that_loop_may_share_the_rows_unevenly(tmp_path, grid):
    result = run_gate(tmp_path, grid, "1", 66900, stride="gridDim.x")
    assert result.ok, result.reason
