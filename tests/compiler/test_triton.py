"""Triton as a source: what is compiled for a call, how it is launched, and the worked example."""

import sys
from pathlib import Path

import pytest
import yaml

import tilesweep
from support.fake_gpu.plug import fake_gpu
from tilesweep.cli.main import main
from tilesweep.errors import BuildError, InputError, Rejected
from tilesweep.ops.matmul import Problem
from tilesweep.registry.custom import custom_kernel
from tilesweep.spec.buffers import Pointer, Scalar, TensorMapOf
from tilesweep.spec.target import device
from tilesweep.stages.build import build_cuda
from tilesweep.validation.cases import derived_cases

pytest.importorskip("triton")

EXAMPLE = Path(__file__).parents[2] / "examples" / "triton"
SOURCE = """\
import not_installed, triton
import triton.language as tl
from helpers import doubled

x = not_installed.randn(3)
SCALE = tl.constexpr(0.5)


@triton.autotune(configs=not_installed.configs(), key=["n"])
@triton.heuristics({"EVEN": lambda args: args["x"].numel() % args["BLOCK"] == 0})
@triton.jit(do_not_specialize=["k"])
def scale(x, y, n, step, k, BLOCK: tl.constexpr, EVEN: tl.constexpr, OUT: tl.constexpr = tl.float32):
    at = tl.arange(0, BLOCK) * step
    values = tl.load(x + at) if EVEN else tl.load(x + at, at < n + k)
    tl.store(y + at, doubled(values * SCALE).to(OUT))


@triton.jit
def described(a, b, out, m, n, k, SIDE: tl.constexpr):
    row, col = tl.program_id(0) * SIDE, tl.program_id(1) * SIDE
    sums = tl.zeros((SIDE, SIDE), tl.float32)
    for start in range(0, k, SIDE):
        sums = tl.dot(a.load([row, start]), b.load([col, start]).T, sums)
    tl.make_tensor_descriptor(out, [m, n], [n, 1], [SIDE, SIDE]).store([row, col], sums.to(tl.float16))


raise SystemExit(not_installed.benchmark(scale))
"""
HELPERS = "import triton\n\n\n@triton.jit\ndef doubled(x):\n    return x * 2\n"
SCALE = {"entry": "scale", "defines": {"BLOCK": 32}, "grid": 1, "args": ["a", "out", "n", "m", "k"]}
DESCRIBED = {
    "entry": "described",
    "defines": {"SIDE": 64},
    "grid": ["cdiv(m, SIDE)", "cdiv(n, SIDE)"],
    "args": [*({"tensor_map": name, "box": ["SIDE", "SIDE"]} for name in "ab"), "out", "m", "n", "k"],
    "requires": ["n % 8 == 0"],
}


def kernel_in(folder, config, source=SOURCE, helpers=HELPERS):
    (folder / "mine.py").write_text(source)
    (folder / "helpers.py").write_text(helpers)
    return custom_kernel({"source": "mine.py", "compiler": "triton", **config}, lambda key: folder)


def built(kernel, m=1, n=32, k=32, target="h100", dtype="f32"):
    return build_cuda(kernel.plan(Problem.of(m, n, k, dtype=dtype), device(target)))


def test_a_call_is_specialised_as_tritons_launcher_would_and_cached_by_content(tmp_path):
    kernel = kernel_in(tmp_path, SCALE)
    first = built(kernel)
    scalars = Scalar("int32", 32), Scalar("int32", 32)  # `step` is 1, and so no parameter
    assert first.launch.args == (Pointer("a"), Pointer("out"), *scalars, Pointer(None), Pointer(None))
    assert first.launch.block == (128, 1, 1) and first.resources("scale").registers > 0
    assert built(kernel, n=48, k=64).cached
    assert built(kernel, k=33).ptx != first.ptx  # by its heuristic
    assert built(kernel, m=2).launch.args[3] == Scalar("int32", 2)
    assert built(kernel_in(tmp_path, SCALE, helpers=HELPERS.replace("x * 2", "x * 30"))).ptx != first.ptx


def test_the_problems_own_binary_gets_edge_shapes_too(tmp_path):
    kernel = kernel_in(tmp_path, SCALE | {"grid": ["cdiv(m, 64)", "cdiv(n, 64)"]})
    plan = kernel.plan(Problem.of(4096, 4096, 4096, dtype="f32"), device("h100"))
    shapes = [case.plan.op.sizes[:3] for case in derived_cases(kernel, plan)]
    assert {(1, 1, 1), (65, 65, 33), (80, 80, 48)} <= set(shapes)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"defines": {}}, Rejected, "these constexprs of scale: BLOCK"),
        ({"defines": {"BLOCK": 32, "BLOK": 1}}, Rejected, "BLOK would do nothing.*did you mean BLOCK"),
        ({"args": ["a"]}, Rejected, r"takes 5 arguments \(x, y, n, step, k\), but args has 1"),
        ({"block": 64}, Rejected, "leave kernel.block out"),
        ({"shared_bytes": 64}, InputError, "Triton chooses kernel.shared_bytes"),
        ({"entry": "scal"}, BuildError, "mine.py has no kernel scal; did you mean scale"),
        ({"entry": "SCALE"}, BuildError, "SCALE is not a @triton.jit function"),
        ({"entry": "x"}, BuildError, "mine.py:1: ModuleNotFoundError: No module named 'not_installed'"),
        ({"defines": {"BLOCK": 33}}, BuildError, "mine.py:13: .*power of 2"),
    ],
)
def test_a_mistake_is_named(tmp_path, change, error, message):
    with pytest.raises(error, match=message):
        built(kernel_in(tmp_path, SCALE | change))


def run_example(folder, *overrides, command=()):
    places = [f"--config-dir={EXAMPLE}", f"output_dir={folder}", "tracking.enabled=false"]
    return [*command, *places, "problem.m=80", "problem.n=96", "problem.k=112", *overrides]


def test_with_no_triton_the_extra_is_named(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert main(run_example(tmp_path, "kernel=matmul")) == 2
    assert "tilesweep[triton]" in capsys.readouterr().err


@pytest.mark.slow
def test_descriptors_and_clusters_are_passed_as_tritons_launcher_does(tmp_path):
    kernel = kernel_in(tmp_path, DESCRIBED | {"defines": {"SIDE": 64, "num_ctas": 2}})
    hopper = built(kernel, 128, 64, 80, dtype="f16")
    extent = Scalar("int32", 128), Scalar("int32", 80), Scalar("int64", 80), Scalar("int64", 1)
    assert hopper.launch.args[:5] == (TensorMapOf("a", hopper.launch.args[0].box, 128), *extent)
    assert (hopper.launch.grid, hopper.launch.cluster) == ((4, 1, 1), (2, 1, 1))
    assert hopper.scratch[0].nbytes == 4 * 128 and hopper.launch.args[-2] == Pointer(hopper.scratch[0].name)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["a100", "h100"])
def test_descriptors_from_the_host_and_the_device_validate(tmp_path, target):
    kernel_in(tmp_path, DESCRIBED)
    (tmp_path / "kernel").mkdir()
    config = {"defaults": ["custom"], "source": "../mine.py", **DESCRIBED}
    (tmp_path / "kernel" / "mine.yaml").write_text(yaml.safe_dump(config))
    result = tilesweep.run(
        [f"--config-dir={tmp_path}", *run_example(tmp_path, "kernel=mine", f"target={target}")[1:]]
    )
    assert result.ok and result.metrics["validate.shapes"] > 20


@pytest.mark.slow
def test_the_example_sweeps_its_constexprs_and_its_twin_fails_the_gate(tmp_path, capsys):
    results = tilesweep.run_all(run_example(tmp_path, "kernel=matmul", "kernel.defines.BLOCK_K=32,64"))
    assert [each.status for each in results] == ["ok", "ok"]
    assert results[0].metrics["build.shared_bytes"] < results[1].metrics["build.shared_bytes"]
    assert "tl.dot" in (results[0].folder / "kernel.annotated.txt").read_text()
    gate = ["check", "--baseline", str(tmp_path / "baseline.json")]
    assert main(run_example(tmp_path, "kernel=matmul", command=[*gate, "--update"])) == 0
    assert main(run_example(tmp_path, "kernel=matmul_buggy", command=gate)) == 1
    assert "matmul_buggy.py:15" in capsys.readouterr().out


@pytest.mark.slow
def test_the_example_runs_and_is_timed_on_the_cuda_backend(tmp_path):
    with fake_gpu():
        options = "executor=gpu", "benchmark.baseline=false", "benchmark.seconds=0.01"
        result = tilesweep.run(run_example(tmp_path, "kernel=matmul", *options))
    assert result.ok and result.metrics["measured.time_us"] > 0
