"""Custom kernels written by a test, as a user would lay them out."""

from pathlib import Path

import yaml

import tilesweep

EXAMPLE = Path(__file__).parents[2] / "examples" / "sgemm"
SMALL_F32 = ["problem.m=24", "problem.n=40", "problem.k=48", "problem.dtype=f32"]

# One thread an element. BODY may use row, col and sum.
NAIVE = """\
extern "C" __global__ void naive(const float* a, const float* b, float* out, int m, int n, int k) {
  const int row = blockIdx.y * 8 + threadIdx.y, col = blockIdx.x * 8 + threadIdx.x;
  if (row >= m || col >= n) return;
  float sum = 0;
  for (int i = 0; i < k; ++i) sum += a[row * k + i] * b[col * k + i];
  BODY
}
"""
STORE = "out[row * n + col] = sum;"
NAIVE_LAUNCH = {"entry": "naive", "grid": ["ceil_div(n, 8)", "ceil_div(m, 8)"], "block": [8, 8]}


def write_kernel(folder, name, source, **config):
    (folder / "kernel").mkdir(parents=True, exist_ok=True)
    (folder / "kernel" / f"{name}.cu").write_text(source)
    config = {"defaults": ["custom"], "source": f"{name}.cu", **NAIVE_LAUNCH, **config}
    (folder / "kernel" / f"{name}.yaml").write_text(yaml.safe_dump(config))


def write_naive(folder, name, body=STORE, **config):
    write_kernel(folder, name, NAIVE.replace("BODY", body), **config)


def arguments(folder, *overrides, config_dir=None):
    places = [f"--config-dir={config_dir or folder}", f"output_dir={folder / 'out'}"]
    return [*places, "tracking.enabled=false", *SMALL_F32, *overrides]


def run_kernel(folder, source, *overrides, **config):
    write_kernel(folder, "mine", source, **config)
    return tilesweep.run(arguments(folder, "kernel=mine", *overrides))
