"""`tilesweep graph`, on each executor."""

import html
import json
import re
import shlex
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest

from support.fake_gpu.plug import fake_gpu
from support.graphs import TINY, Hinted, preset
from support.stores import runs_in
from tilesweep.cli.main import main
from tilesweep.executors.base import ExecutionFault, Measurement, TimingOptions
from tilesweep.executors.opening import open_backend
from tilesweep.graph import units
from tilesweep.graph.verdicts import ablations
from tilesweep.spec.advice import Advice
from tilesweep.spec.case import Case
from tilesweep.spec.hints import OptimizationHint
from tilesweep.stages import record
from tilesweep.stages.build import build
from tilesweep.tracking.result import load_results
from tilesweep.tracking.runs import config_run
from tilesweep.validation.joined import measure_joined

SIZES = [f"graph.sizes.{name}={size}" for name, size in TINY.items()]
MLP = ["graph=mlp", "graph.sizes.hidden=64", "graph.sizes.ffn=96"]
UNTRACKED, BRIEF = "tracking.enabled=false", ["benchmark.cache=hot", "benchmark.seconds=0.02"]
FIGURES = ("launches", "bytes_moved", "peak_bytes")


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def results(*arguments, status=0):
    assert main(["graph", *arguments]) == status
    return load_results(Path("outputs"))[0]


def test_with_no_preset_it_runs_the_block_and_predicts_but_measures_nothing(capsys):
    (result,) = results(*SIZES, "graph.dtype=f32", "executor=emulator", UNTRACKED)
    assert result.config["graph"]["name"] == "llama_block" and result.overrides[0] == "graph=llama_block"
    assert all(result.metrics[f"graph.{each}"] < result.metrics[f"graph.before.{each}"] for each in FIGURES)
    assert result.metrics["predicted.time_us"] < result.metrics["graph.before.predicted.time_us"]
    assert "confirmed (predicted)" in config_run("key", result, None).tags["verdict.1"]
    assert "measured" not in json.dumps(result.to_json()).replace(str(Path.cwd()), "")
    verdicts = {(OptimizationHint.from_json(h["hint"]).name, h["verdict"], h["basis"]) for h in result.hints}
    assert {("FuseNodes", "confirmed", "predicted"), ("Prefetch", "untested", "predicted")} <= verdicts
    assert all(hint["evidence"] for hint in result.hints) and "{FuseNodes:[q,k,v]}" in capsys.readouterr().out

    profile = json.loads((result.folder / "profile.json").read_text())
    h = next(tensor for tensor in profile["tensors"] if tensor["name"] == "h")
    assert (h["bytes"], h["accesses"], h["lifetime"]) == (256, 3, [5, 12])
    assert sum(node["bytes"] for node in profile["nodes"]) == result.metrics["graph.before.bytes_moved"]
    words = list(ElementTree.parse(result.folder / "graph.svg").getroot().itertext())
    assert {"gate", "gate+act+up+gated"} <= set(words)


@pytest.mark.slow
def test_the_host_measures_before_and_after_and_a_sweep_resumes():
    sweep = ["-m", *MLP, "graph.tokens=1,3", "target=host", *BRIEF, UNTRACKED, "resume=true"]
    first = results(*sweep)
    assert [each.config["graph"]["tokens"] for each in first] == [1, 3]
    for result in first:
        before, after = (result.metrics[f"{when}measured.time_us"] for when in ("graph.before.", ""))
        assert result.metrics["measured.speedup"] == pytest.approx(before / after)
        assert result.hints[0]["basis"] == "measured" and "predicted.time_us" not in result.metrics
    record._indexes.clear()  # as in a new process
    assert results(*sweep) == first

    assert main(["report", "outputs", "--to", "report.html"]) == 0
    page, hint = html.unescape(Path("report.html").read_text(encoding="utf-8")), first[0].hints[0]
    assert hint["named"] in page and f"{abs(hint['actual_gain']):.1%}" in page
    tracked = config_run("key", first[0], None)
    assert tracked.metrics["verdict.1.actual_gain"] == hint["actual_gain"]
    assert tracked.tags["verdict.1"].startswith(f"{hint['named']}: {hint['verdict']} (measured)")
    program, *pasted = shlex.split(re.search(r'class="paste">(.*?)<', page)[1])
    assert program == "tilesweep" and main([*pasted, UNTRACKED, "output_dir=again"]) == 0
    assert load_results(Path("again"))[0][0].fingerprint in {each.fingerprint for each in first}


@pytest.mark.slow
def test_check_holds_a_graph_to_a_baseline(capsys):
    words = ["check", *MLP, "target=host", *BRIEF, UNTRACKED, "--baseline", "baseline.json"]
    assert main([*words, "--update"]) == 0
    stored = json.loads(Path("baseline.json").read_text())
    (entry,) = stored["configs"].values()
    assert entry["metrics"]["measured.time_us"] > 0 and main([*words, "--no-timing"]) == 0
    entry["metrics"]["graph.launches"] -= 1
    Path("baseline.json").write_text(json.dumps(stored))
    assert main([*words, "--no-timing"]) == 1 and "graph.launches went from" in capsys.readouterr().out


@pytest.mark.slow
def test_a_sweep_takes_a_launcher():
    sweep = [*MLP, "graph.tokens=1,3", "executor=emulator", "+launcher=joblib", "hydra.launcher.n_jobs=2"]
    found = results("-m", *sweep, UNTRACKED)
    assert [(each.config["graph"]["tokens"], "node" in each.provenance) for each in found] == [(1, 1), (3, 1)]


def test_your_own_graph_needs_only_its_own_keys(tmp_path):
    (tmp_path / "mine" / "graph").mkdir(parents=True)
    text = "inputs: {x: {shape: [tokens, 8]}}\nnodes: {y: {op: relu, inputs: x}}\noutputs: y\n"
    (tmp_path / "mine" / "graph" / "tiny.yaml").write_text(text)
    (result,) = results(
        "--config-dir", "mine", "graph=tiny", "graph.tokens=5", "target=host", *BRIEF, UNTRACKED
    )
    assert result.problem.startswith("tiny 5x8 f32") and result.hints == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["problem.m=4"], "a graph has no problem.m; use graph.tokens"),
        (["problem=decode"], "a graph has no problem"),
        (["op=softmax"], "a graph has no op=softmax"),
        (["tune.budget=3"], "read only by `tilesweep tune`"),
        (["validate.shapes=[1,2,3]"], "a graph has no validate.shapes"),
        (["benchmark.baseline=false"], "cannot be honoured"),
        (["benchmark.peers=[cublas]"], "benchmark.peers cannot be honoured"),
        (["graph=null"], "a group takes the name of a preset"),
        (["graph.modle=x"], "did you mean graph.model"),
        (["graph.tokens=1,2"], "add -m"),
        (["target=host", "graph.dtype=f16"], "the host works in f32"),
        (["target=host", "load_width=int4"], "no meaning on the host"),
        (["target=host", "graph.force=[{InPlaceOp:up}]"], "{InPlaceOp:up} is refused: up runs in the launch"),
    ],
)
def test_what_cannot_be_honoured_is_refused(arguments, message, capsys):
    results(*MLP, *arguments, UNTRACKED, status=2)
    assert message in capsys.readouterr().err


def test_a_fusion_that_computes_another_op_is_wrong(monkeypatch):
    steps_of = units.steps_of

    def swapped(graph, chain):
        for step, operands in steps_of(graph, chain):
            yield replace(step, operation="add") if len(chain) > 1 and operands else step, operands

    monkeypatch.setattr(units, "steps_of", swapped)
    (result,) = results(*MLP, "target=host", *BRIEF, UNTRACKED, status=1)
    assert result.status == "wrong" and "the hints raise the relative error" in result.reason


def test_a_measured_verdict_follows_the_clock():
    hinted = Hinted(preset("mlp"))
    ablation = ablations(hinted.planner, hinted.derivation.hints)[0]
    cases = (8, 0.01, "confirmed"), (12, 0.01, "refuted"), (10, 0.002, "refuted"), (9, 0.2, "inconclusive")
    for own, noise, verdict in cases:
        timings = [Measurement({"measured.time_us": time, "measured.noise": noise}) for time in (own, 10)]
        found = ablation.judged(Advice("hint", None), hinted.after, timings)
        assert (found.verdict, found.basis) == (verdict, "measured")


def test_on_a_gpu_it_is_one_cuda_graph_with_a_branch_for_each_task_of_a_wave():
    hinted, timing = (
        Hinted(preset("mlp"), forbid="FuseNodes"),
        TimingOptions(False, seconds=0, baseline=False),
    )
    with fake_gpu() as machine:
        hinted.check(executor="gpu")
        assert not measure_joined("gpu", [Case(hinted.after)], build(hinted.after), timing).failure
        assert not machine.allocations
    (graph,) = machine.graphs
    assert (
        [len(level) for level in graph.levels()][:4] == [len(wave) for wave in hinted.waves] == [2, 1, 1, 1]
    )


def test_the_pretend_gpu_refuses_a_branch_that_never_joins():
    plan = Hinted(preset("mlp"), forbid="FuseNodes").after
    with fake_gpu(), pytest.MonkeyPatch.context() as patch:
        import cupy

        wait, own = cupy.cuda.Stream.wait_event, open_backend("gpu").device.stream
        patch.setattr(
            cupy.cuda.Stream, "wait_event", lambda self, event: self.ptr == own or wait(self, event)
        )
        with pytest.raises(ExecutionFault, match="904"):
            measure_joined("gpu", [Case(plan)], build(plan), TimingOptions(False, baseline=False))


@pytest.mark.slow
def test_on_a_gpu_the_clock_judges_the_hints_and_mlflow_gets_everything():
    with fake_gpu():
        (result,) = results(*SIZES, "graph.dtype=f32", "executor=gpu", *BRIEF)
    assert result.metrics["measured.speedup"] == pytest.approx(13 / 6, rel=0.01)  # its clock counts waves
    verdicts = {(next(iter(hint["hint"])), hint["verdict"], hint["basis"]) for hint in result.hints}
    assert {("CacheTensor", "refuted", "measured"), ("FuseNodes", "confirmed", "measured")} <= verdicts
    assert "after, emulator" in result.coverage

    (run,) = runs_in("outputs/mlflow.db")
    wanted = {f"graph.{when}{each}" for when in ("", "before.") for each in FIGURES}
    assert wanted | {"measured.time_us", "graph.before.measured.time_us"} <= run.metrics.keys()
    assert "hint.FuseNodes" in run.tags and run.params["graph.name"] == "llama_block"
    assert run.tags["verdict.1"].startswith("{FuseNodes:[") and run.metrics["verdict.1.actual_gain"] > 0
    assert {"graph.svg", "profile.json", "advice.json"} <= {path.name for path in run.artifacts.iterdir()}


@pytest.mark.slow
@pytest.mark.parametrize("where", [["target=h100", "executor=emulator"], ["target=host", *BRIEF]], ids=str)
def test_layer_0_of_smollm2_in_q8_0(where):
    model = "graph.model=hf://HuggingFaceTB/SmolLM2-135M-Instruct"
    (result,) = results(model, "graph.weights=q8_0", *where, UNTRACKED)
    launches, moved, peak = (
        result.metrics[f"graph.{n}"] / result.metrics[f"graph.before.{n}"] for n in FIGURES
    )
    assert launches <= 0.5 and moved < 1 and peak < 1
    assert result.metrics["graph.output_error"] < 0.02 and "sample" not in result.coverage
