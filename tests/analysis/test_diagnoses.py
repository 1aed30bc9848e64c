"""Each diagnosis is given at the right line to a kernel that has the fault, and not to its cured twin."""

import json
from dataclasses import replace

import pytest
from rich.console import Console

import tilesweep
from support.custom import NAIVE, STORE, run_kernel
from tilesweep.analysis.diagnoses import diagnose
from tilesweep.analysis.profile import LaunchProfile, Profile
from tilesweep.ops.matmul import Problem
from tilesweep.registry.custom import custom_kernel
from tilesweep.report.terminal import Terminal
from tilesweep.spec.advice import Advice
from tilesweep.spec.case import Case
from tilesweep.spec.hints import PreAllocate, TileOperation
from tilesweep.spec.settings import Settings
from tilesweep.spec.target import device
from tilesweep.stages.build import build, build_cuda
from tilesweep.tracking.result import Result
from tilesweep.tracking.runs import config_run
from tilesweep.validation.run import check_cases

HEAD = """\
extern "C" __global__ void BOUNDS probe(const float* a, const float* b, float* out, int m, int n, int k) {
  const int t = threadIdx.x; float sum = 0;
"""
FIRST = 3  # the line of a body's first
FULL = 132 * 64


@pytest.fixture
def diagnosed(tmp_path):
    """One block is counted, and stands for all. What it computes does not matter."""

    def run(*body, blocks=FULL, threads=256, bounds="", **config):
        lines = [HEAD.replace("BOUNDS", bounds).rstrip(), *body, "out[t] = sum; }"]
        (tmp_path / "probe.cu").write_text("\n".join(lines))
        config |= {"source": "probe.cu", "entry": "probe", "grid": [blocks], "block": [threads]}
        kernel = custom_kernel({**config, "args": ["a", "b", "out", "m", "n", "k"]}, lambda _: tmp_path)
        plan = kernel.plan(Problem.of(256, 8, 64, dtype="f32"), device("h100"), Settings())
        binary, one = (
            build_cuda(plan),
            plan.rescheduled(launches=(replace(plan.main_launch, grid=(1, 1, 1)),)),
        )
        ((counters,),) = check_cases("emulator", [Case(one)], build(plan)).counters
        launch = LaunchProfile(plan.main_launch, binary.resources("probe"), counters, blocks)
        return diagnose(Profile(plan, (launch,)), {launch.launch.program: binary})

    return run


def places(found):
    return [(each.name, each.line) for each in found]


def loop(statement):
    return f"for (int i = 0; i < k; ++i) {statement};"


@pytest.mark.parametrize(
    "index", ["i * 256 + t", "i * 128 + t + 1", "i"], ids=["aligned", "misaligned", "one"]
)
def test_neighbouring_loads_are_not_told(diagnosed, index):
    assert diagnosed(loop(f"sum += a[{index}]")) == []


def test_strided_loads_and_stores(diagnosed):
    loads, stores = sorted(
        diagnosed(
            loop("sum += a[t * k + i]"), "for (int i = 0; i < n; ++i) out[t * n + i] = sum;", "return;"
        ),
        key=lambda each: each.line,
    )
    assert loads.title == "probe.cu:3: UncoalescedAccess" and stores.line == FIRST + 1
    assert "loads 32.0 sectors a request, and uses 12%" in loads.evidence
    assert "stores 32.0 sectors" in stores.evidence


def shared(*statements):
    fill = "__shared__ float s[2304]; for (int i = t; i < 2304; i += 256) s[i] = i; __syncthreads();"
    return fill, '_Pragma("unroll 1")', *statements


def test_bank_conflicts_and_their_padding(diagnosed):
    (found,) = diagnosed(*shared(loop("sum += s[t % 32 * 32 + i]")))
    assert places([found]) == [("BankConflicts", FIRST + 2)] and "32.0 times" in found.evidence
    assert diagnosed(*shared(loop("sum += s[t % 32 * 33 + i]"))) == []


def test_a_conflict_that_ptxas_cures_by_joining_loads_is_not_told(diagnosed):
    four = "{{ const float* p = s + t % 32 * {} + i * 4; sum += p[0] * p[1] + p[2] * p[3]; }}"
    assert diagnosed(*shared(loop(four.format(4)))) == []
    (found,) = diagnosed(*shared(loop(four.format(8))))
    assert "takes 8.0 times" in found.evidence and "still 2.0 times" in found.evidence


def test_lines_with_one_fault_are_told_together(diagnosed):
    reads = [f"sum += s[t % 32 * 32 + i + {offset}];" for offset in (0, 100, 200)]
    (found,) = diagnosed(*shared("for (int i = 0; i < k; ++i) {", *reads, "}"))
    assert found.line == FIRST + 3 and found.evidence.endswith("So do lines 7, 8.")


def test_the_costliest_comes_first(diagnosed):
    found = diagnosed(*shared(loop("sum += s[t % 32 * 8 + i]"), loop("sum += a[t * k + i]")))
    assert [each.name for each in found] == ["UncoalescedAccess", "BankConflicts"]
    assert 1 >= found[0].at_stake > found[1].at_stake


def test_divergence(diagnosed):
    work = loop("sum = sum * sum + t"), "else", loop("sum = __sinf(sum) + t")
    (found,) = diagnosed("if (t % 2)", *work)
    assert places([found]) == [("Divergence", FIRST)] and "in 100% of its branches" in found.evidence
    assert diagnosed("if (t / 32 % 2)", *work) == []
    assert diagnosed("if (t < 225)", *work) == []  # a ragged edge


def test_an_array_with_a_run_time_index(diagnosed):
    body = "float v[32] = {};", "", "for (int i = 0; i < 32; ++i) sum += v[i];"
    assert ("LocalMemory", FIRST + 1) in places(diagnosed(body[0], loop("v[i * n % 32] += t"), body[2]))
    assert diagnosed(body[0], loop("v[3] += t"), body[2]) == []


def test_spills(diagnosed):
    each = '_Pragma("unroll") for (int j = 0; j < 48; ++j)'
    body = "float v[48] = {};", loop(f"{{ {each} v[j] = v[j] * a[i] + j; }}"), f"{each} sum += v[j];"
    (found,) = diagnosed(*body, bounds="__launch_bounds__(256, 8)")
    assert places([found]) == [("RegisterSpills", 1)] and "32 registers" in found.evidence
    assert diagnosed(*body) == []


def test_low_occupancy_names_its_limit(diagnosed):
    body = loop("sum += a[i * 256 + t]")
    (found,) = diagnosed(body, threads=64, shared_bytes=120 * 1024)
    assert found.name == "LowOccupancy" and "1 block, 3% occupancy, by shared memory (120.0" in found.evidence
    assert "at most 113.0 KiB" in found.remedy


def test_the_shape_of_a_launch(diagnosed):
    body = "for (int i = 0; i < 32 * k; ++i) sum = sum * sum + t;"
    (few,), (uneven,) = diagnosed(body, blocks=4), diagnosed(body, blocks=133, threads=1024)
    assert few.name == uneven.name == "IdleSMs" and "leaves 128 of 132 SMs idle" in few.evidence
    assert diagnosed(body, blocks=132) == []
    assert "PartialWarps" in [each.name for each in diagnosed(body, threads=8)]


@pytest.mark.slow
def test_a_large_problem_is_diagnosed_at_its_own_strides_and_everything_shows_it(tmp_path):
    """The kernel is coalesced only on the narrow problems that validation shrinks to."""
    source = NAIVE.replace("BODY", STORE).replace("* 8", "* 32").replace("b[col * k + i]", "b[i * n + col]")
    source = source.replace(
        "  if (row >=", "  if (n > 1000) { int r = row; row = col; col = r; }\n  if (row >="
    )
    launch = {"grid": ["ceil_div(n, 32)", "ceil_div(m, 32)"], "block": [32, 32]}
    sizes = "problem.m=2048", "problem.n=2048", "problem.k=64", "problem.b_layout=kn"
    result = run_kernel(tmp_path, source.replace("const int row", "int row"), *sizes, **launch)
    assert result.metrics["counters.sectors_per_request"] < 3 and result.decisions == []

    first = Result.load(result.folder).advice[0]
    assert first.title == "mine.cu:6: UncoalescedAccess" and "16.5 sectors a request" in first.evidence
    listing = (result.folder / "kernel.annotated.txt").read_text().splitlines()
    assert "^ UncoalescedAccess" in listing[1 + next(i for i, x in enumerate(listing) if "sum +=" in x)]
    assert first.title in config_run("key", result, None).tags["diagnoses"]
    assert first.title in printed(result) and "threadIdx.x" in printed(result)

    stored = json.loads((result.folder / "result.json").read_text())
    del stored["diagnoses"]
    (result.folder / "result.json").write_text(json.dumps(stored))
    assert Result.load(result.folder).diagnoses == []

    hints = PreAllocate(3, 72), PreAllocate(4, 2**24), TileOperation(0, 64)
    result.hints = [Advice("hint", each.to_json()).to_json() for each in hints]
    assert printed(result).count("PreAllocate") == 1 and "TileOperation" not in printed(result)


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    ["problem=decode", "problem=ragged", "op=rmsnorm", "op=softmax op.sizes.rows=8 op.sizes.cols=131072"],
)
def test_our_own_defaults_are_told_nothing(tmp_path, overrides):
    result = tilesweep.run([*overrides.split(), "tracking.enabled=false", f"output_dir={tmp_path}"])
    assert result.ok and result.diagnoses == []


def printed(result):
    console = Console(width=200)
    with console.capture() as captured:
        Terminal(console).summary([result])
    return captured.get()
