"""`tilesweep tune`, as people and scripts use it."""

import json
import shlex
import subprocess
import sys

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

import tilesweep
from support.custom import EXAMPLE, SMALL_F32, arguments, write_naive
from support.fake_gpu.plug import fake_gpu
from support.stores import runs_in, wait_for
from tilesweep.cli.main import main
from tilesweep.config.compose import Composer
from tilesweep.config.requests import read_job
from tilesweep.config.tune import read_tune
from tilesweep.registry.records import records_root
from tilesweep.stages.pipeline import prepare
from tilesweep.tracking.result import Result, load_results

UNROLL = "decisions.unroll_loop.factor"
DEPTH = "tiling.partition_size.k"
QUICK = ["benchmark.seconds=0.01", "benchmark.cache=hot"]
HOST = ["target=host", "problem.m=48", "problem.n=64", "problem.k=256", *QUICK]
UNTRACKED = ["tracking.enabled=false", "hydra.run.dir=tune"]


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def summary_in(folder):
    return json.loads((folder / "tune.json").read_text())


def assert_reproducible(result, source):
    config = Composer.from_arguments(result.overrides).compose()
    (request,) = read_job(config, config.hydra).requests
    run = prepare(request)
    assert (run.result.config, run.result.fingerprint) == (result.config, result.fingerprint)
    assert run.planned[1].program.source == (result.folder / source).read_text()


@pytest.mark.parametrize(
    "written",
    [
        f"tune.space.{UNROLL}=1,2,3",
        f"+tune.space.{UNROLL}=[1,2,3]",
        f"tune.space={{{UNROLL}:[1,2,3]}}",
        "+tune.space={decisions:{unroll_loop:{factor:[1,2,3]}}}",
        f"{UNROLL}=1,2,3,2",
        "tune.space.unroll_loop=range(1,4)",
    ],
)
def test_a_space_is_written_in_many_ways(written):
    tune = read_tune([written])
    assert tune.options.space == {UNROLL: (1, 2, 3)} and tune.requests[0].overrides == ()


def test_a_config_file_may_hold_the_tune_and_its_trials_still_run_alone(tmp_path):
    (tmp_path / "experiment").mkdir()
    text = "# @package _global_\ntune: {budget: 7, space: {load_width: [char4, auto]}}"
    (tmp_path / "experiment/mine.yaml").write_text(text)
    tune = read_tune(["+experiment=mine"], str(tmp_path))
    assert (tune.options.budget, tune.options.space) == (7, {"load_width": ("char4", None)})
    assert main([*tune.requests[0].overrides, "--dry-run"]) == 0


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("tune.budget=0", "tune.budget"),
        ("tune.seconds=-1", "tune.seconds must be above 0"),
        ("tune.strategy=best", "model, random, grid"),
        ("tune.strategy=grid", "name fewer values"),
        ("tune.space=7", "takes keys with values"),
        ("tune.space.load_width=[]", "has no values"),
        ("tune.space.load_width={}", "has no values"),
        ("tune.space.load_width=int8", "char4"),
        ("tune.space.schedule.ordr=banded", "schedule.order"),
        ("problem.n=1,2", "problem.n cannot be tuned"),
        ("problem.m=1,0", "problem.m must be a whole number"),
        (f"{UNROLL}=range(1,999999999)", "more than 4096 values"),
        (f"{UNROLL}=interval(1,4)", "list the values"),
        (f"{UNROLL}=100,200", "no config in tune.space is legal"),
        (f"{UNROLL}=100", "unroll_loop.factor=100"),
        ("kernel.defines.TILE=8,16", "only a custom kernel has defines"),
        ("tune.space.schedule.threads=all", "lists no values"),
        ("tune.hold=k_slices k_slices=1,2", "also in tune.space"),
        ("tune.shortlist=nowhere", "cannot read"),
        ("+experiment=split_k", "this is a sweep"),
        ("graph=any", "graph"),
    ],
)
def test_bad_input_names_its_cause_and_leaves_nothing(written, message, capsys, tmp_path):
    assert main(["tune", "kernel=mma", *written.split()]) == 2
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


@pytest.mark.parametrize("command", [[], ["check"], ["-m"]], ids=str)
@pytest.mark.parametrize(
    "key", ["tune.budget=5", "tune.seed=0", "+tune.space.load_width=[int4]", "+graph.x=1"]
)
def test_other_commands_refuse_its_keys(command, key, capsys):
    assert main([*command, key]) == 2
    owner = key.lstrip("+").partition(".")[0]
    is_read = (command, owner) == (["check"], "graph")
    assert ("unknown key graph.x" if is_read else f"`tilesweep {owner}`") in capsys.readouterr().err


def test_run_refuses_its_keys():
    with pytest.raises(tilesweep.InputError, match="tilesweep tune"):
        tilesweep.run(["tune.strategy=grid"])


@pytest.mark.parametrize("preset", [[], ["tiling=mma_64x64"]], ids=str)
def test_a_key_that_is_handed_back_to_the_kernel_stays_so_in_the_overrides(preset):
    (planner,), _ = read_tune([*preset, f"{DEPTH}=1", "kernel=mma", "load_width=char4,int4"]).planners()
    request = planner.request_for(planner.candidate({**planner.start.values, DEPTH: None}))
    config = Composer(request.overrides).compose()
    assert read_job(config, config.hydra).requests[0].settings == request.settings
    assert DEPTH not in request.settings and (f"{DEPTH}=null" in request.overrides) == bool(preset)


def test_a_dry_run_counts_the_space(capsys):
    assert main(["tune", "--dry-run", "kernel=mma", f"{UNROLL}=1,2,100", "tune.space.load_width=all"]) == 0
    assert "6 combinations; 4 legal and 2 rejected" in capsys.readouterr().out


def test_a_measured_tune_leaves_its_winner_at_the_top_and_counts_it_once(tmp_path, capsys):
    command = ["tune", *HOST, f"{DEPTH}=1", f"tune.space.{DEPTH}=2,16,64", "tune.remember=false", *UNTRACKED]
    assert main(command) == 0
    folder = tmp_path / "tune"
    winner, (entry,) = Result.load(folder), summary_in(folder)["winners"]
    assert entry["result"] == "result.json" and winner.metrics["tune.evaluations"] == 4
    assert winner.metrics["measured.time_us"] == winner.metrics["tune.best_time_us"]
    assert winner.metrics["tune.best_time_us"] <= winner.metrics["tune.start_time_us"]
    assert_reproducible(winner, "kernel.c")
    results = load_results(tmp_path)[0]
    assert len({each.fingerprint for each in results}) == len(results) == 4 and winner in results
    assert not records_root().exists() and not (folder / "shortlist.txt").exists()

    assert main(command) == 2 and "add resume=true" in capsys.readouterr().err
    assert main([*command, "problem.m=49", "resume=true"]) == 2
    assert "something else" in capsys.readouterr().err and Result.load(folder) == winner


def test_a_model_is_tuned_shape_by_shape(tmp_path, capsys):
    writer = gguf.GGUFWriter("model.gguf", "llama")
    for name, shape in {"blk.0.up": (96, 64), "blk.1.up": (96, 64), "blk.0.down": (64, 96)}.items():
        writer.add_tensor(name, np.random.default_rng(0).standard_normal(shape, np.float32))
    writer.add_tensor("blk.0.odd", np.zeros((4, 292), np.uint8), raw_dtype=gguf.GGMLQuantizationType.Q8_K)
    for write in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file):
        write()
    writer.close()
    model = ["problem.file=model.gguf", "problem.tensor=blk.*", "problem.m=2", "target=host"]
    assert main(["tune", *model, *QUICK, f"{DEPTH}=2,4", "tune.remember=false", *UNTRACKED]) == 0

    folder, printed = tmp_path / "tune", capsys.readouterr().out
    summary = summary_in(folder)
    down, up = winners = [Result.load(folder / each["result"]) for each in summary["winners"]]
    assert [each["tensors"] for each in summary["winners"]] == [["blk.0.down"], ["blk.0.up", "blk.1.up"]]
    assert summary["token_time_us"] == pytest.approx((down.time_us + 2 * up.time_us) / 2)
    assert Result.load(folder).metrics["tune.token_time_us"] == summary["token_time_us"]
    assert "One token" in printed and "q8_k" in printed.lower() and "q8_k" in summary["skipped"][0].lower()
    assert summary["coverage"]["fraction"] == 18 / 19 and "Covered 94.7%" in printed
    assert len(load_results(folder)[0]) == sum(each["evaluations"] for each in summary["winners"]) >= 6
    for winner in winners:
        assert_reproducible(winner, "kernel.c")


@pytest.mark.slow
def test_a_tensor_is_covered_only_with_a_winner_at_each_number_of_rows(tmp_path, capsys):
    weights = {name: np.ones((n, 8), np.float32) for name, n in (("small", 8), ("large", 24))}
    save_file(weights, "model.safetensors")
    write_naive(tmp_path, "mine", requires=["m * n < 50"])
    given = ["--config-dir=.", "kernel=mine", "problem.file=model.safetensors", "problem.tensor=*"]
    assert main(["tune", *given, "problem.m=3,1", *UNTRACKED]) == 2
    summary = summary_in(tmp_path / "tune")
    assert [each["problem"] for each in summary["winners"]] == ["1x24x8 f32", "1x8x8 f32", "3x8x8 f32"]
    assert summary["coverage"]["fraction"] == 0.25 and "Left out large" in capsys.readouterr().out


def test_a_custom_kernels_defines_are_tuned_and_a_wrong_one_cannot_win(tmp_path, capsys):
    write_naive(tmp_path, "mine", "out[row * n + col] = sum * SCALE;", defines={"SCALE": 2})
    assert main(["tune", *arguments(tmp_path, "kernel=mine", "kernel.defines.SCALE=1,2"), UNTRACKED[1]]) == 1
    winner = Result.load(tmp_path / "tune")
    assert winner.config["kernel"]["defines"] == {"SCALE": 1} and "tune.start_time_us" not in winner.metrics
    assert "the start failed" in capsys.readouterr().out
    assert_reproducible(winner, "kernel.cu")


@pytest.mark.slow
def test_with_no_gpu_advice_is_judged_by_prediction_and_all_goes_to_mlflow(tmp_path, capsys):
    problem = ["kernel=mma", "problem.m=16", "problem.n=64", "problem.k=4096"]
    assert main(["tune", *problem, "tune.budget=2", "hydra.run.dir=outputs/tune"]) == 0
    folder = tmp_path / "outputs/tune"
    winner, printed = Result.load(folder), capsys.readouterr().out
    verdict = winner.decisions[0]
    assert (verdict["verdict"], verdict["basis"]) == ("confirmed", "predicted") and verdict[
        "actual_gain"
    ] > 0.1
    assert not [key for key in winner.metrics if key.startswith("measured")] and not records_root().exists()
    assert summary_in(folder)["basis"] == "predicted" and "Ranked by prediction" in printed
    assert_reproducible(winner, "kernel.cu")
    shortlist = [
        shlex.split(line, comments=True) for line in (folder / "shortlist.txt").read_text().splitlines()
    ]
    assert next(filter(None, shortlist)) == ["tilesweep", *winner.overrides, "executor=gpu"]

    (parent,), children = (runs_in(tmp_path / "outputs/mlflow.db", kind) for kind in ("sweep", "config"))
    assert [run.tags["mlflow.parentRunId"] for run in children] == [parent.id] * 2
    assert parent.metrics["verdict.1.actual_gain"] == verdict["actual_gain"]
    assert parent.metrics["verdict.1.expected_gain"] == verdict["expected_gain"]
    assert parent.metrics["tune.evaluations"] == 2 and "confirmed (predicted)" in parent.tags["verdict.1"]
    assert (parent.artifacts / "verdicts.json").exists() and parent.state == "FINISHED"


@pytest.mark.slow
def test_a_shortlist_is_measured_later(tmp_path):
    kernel = [f"--config-dir={EXAMPLE}", "kernel=sgemm", *SMALL_F32, "tracking.enabled=false"]
    listing = ["kernel.defines.TILE=4,8,16", "tune.finalists=2", "hydra.run.dir=listed"]
    assert main(["tune", *kernel, *listing]) == 0
    measuring = ["executor=gpu", "benchmark.seconds=1e-6", "benchmark.baseline=false", "benchmark.cache=hot"]
    with fake_gpu():
        assert main(["tune", *kernel, *measuring, "tune.shortlist=listed", "hydra.run.dir=timed"]) == 0
    (listed,), timed = summary_in(tmp_path / "listed")["winners"], load_results(tmp_path / "timed")[0]
    tiles = {each["values"]["kernel.defines.TILE"] for each in listed["finalists"]}
    assert {each.config["kernel"]["defines"]["TILE"] for each in timed} == tiles | {16}
    assert {each.basis for each in timed} == {"measured"}


@pytest.mark.slow
def test_a_killed_tune_resumes_under_the_same_parent_run(tmp_path):
    space = [f"tune.space.{DEPTH}=range(1,30)", "tune.budget=14", "tune.remember=false", "resume=true"]
    command = [sys.executable, "-m", "tilesweep", "tune", *HOST, *space]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        wait_for(lambda: len(list(tmp_path.glob("outputs/*/*/trials/*/result.json"))) >= 3)
        process.kill()
    kept = {path: path.read_bytes() for path in tmp_path.glob("outputs/*/*/trials/*/result.json")}
    assert len(kept) < 14
    subprocess.run(command, capture_output=True, check=True)

    results = load_results(tmp_path)[0]
    assert len({each.fingerprint for each in results}) == len(results) == 14
    assert all(path.read_bytes() == content for path, content in kept.items())
    (parent,), children = (runs_in(tmp_path / "outputs/mlflow.db", kind) for kind in ("sweep", "config"))
    assert len(children) == 14 and {run.state for run in (parent, *children)} == {"FINISHED"}


@pytest.mark.slow
def test_a_host_tunes_measured_verdicts_reach_every_output(tmp_path, capsys):
    poor = ["tiling.tile_size.m=1", f"{DEPTH}=1"]
    assert main(["tune", *HOST, *poor, "tune.budget=4", "hydra.run.dir=tune"]) == 0
    verdicts = summary_in(tmp_path / "tune")["winners"][0]["verdicts"]
    assert verdicts and all(each["basis"] == "measured" and each["expected_error"] for each in verdicts)
    outcome = f"{verdicts[0]['verdict']} (measured)"
    assert outcome in " ".join(capsys.readouterr().out.split())
    assert outcome in (tmp_path / "tune/report.html").read_text()
    (parent,) = runs_in(tmp_path / "outputs/mlflow.db", "sweep")
    assert outcome in parent.tags["verdict.1"]
    assert parent.metrics["verdict.1.actual_gain"] == verdicts[0]["actual_gain"]
