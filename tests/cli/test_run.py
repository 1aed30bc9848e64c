"""The command line, as people and scripts use it."""

import json
import subprocess
import sys

import numpy as np
import pytest
from hydra import compose, initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from safetensors.numpy import save_file

import tilesweep
from support.custom import STORE, arguments, write_naive
from support.stores import runs_in
from tilesweep.cli.main import main
from tilesweep.config.compose import Composer
from tilesweep.config.requests import read_job
from tilesweep.tracking.result import load_results

TINY = ["kernel=gemv", "problem.m=1", "problem.n=16", "problem.k=64"]


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    shapes = {"blk.0.up": (24, 64), "blk.0.down": (8, 96), "blk.1.up": (24, 64), "norm": (64,)}
    save_file(
        {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}, "model.safetensors"
    )
    (tmp_path / "cut.safetensors").write_bytes((tmp_path / "model.safetensors").read_bytes()[:-100])


def test_a_run_says_once_that_there_is_no_gpu_and_keeps_its_files(tmp_path):
    command = [sys.executable, "-m", "tilesweep", *TINY, "load_width=char4,int4", "-m"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout.count("No GPU") == 1 and "predicted" in done.stdout and not done.stderr

    stored = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("outputs/**/result.json"))]
    assert [(each["format"], each["status"], each["executor"]) for each in stored] == [
        (1, "ok", "emulator")
    ] * 2
    assert None not in stored[0]["config"]["tiling"]["tile_size"].values()
    for key in ("build.registers", "build.occupancy", "counters.sectors_per_request", "predicted.time_us"):
        assert stored[0]["metrics"][key] > 0
    assert not [key for key in stored[0]["metrics"] if key.startswith("measured.")]

    (parent,), children = (
        runs_in(tmp_path / "outputs/mlflow.db", "sweep"),
        runs_in(tmp_path / "outputs/mlflow.db"),
    )
    assert [(run.params["load_width"], run.tags["mlflow.parentRunId"]) for run in children] == [
        (width, parent.id) for width in ("char4", "int4")
    ]
    assert {"kernel.cu", "kernel.ptx", "kernel.cubin"} <= {
        path.name for path in children[0].artifacts.iterdir()
    }
    assert (parent.artifacts / "report.html").exists()


def test_an_ascii_locale_does_not_stop_a_sweep(tmp_path, monkeypatch):
    for name, value in {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}.items():
        monkeypatch.setenv(name, value)
    write_naive(tmp_path, "good", f"// µ\n{STORE}")
    command = [sys.executable, "-m", "tilesweep", "-m", *arguments(tmp_path, "kernel=good")]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "") and "1 ok" in done.stdout


@pytest.mark.slow
def test_relative_paths_survive_chdir(tmp_path):
    write_naive(tmp_path / "conf", "good")
    sweep = ["-m", "problem.m=1,2,3,4", "hydra.job.chdir=true", "output_dir=out", "--config-dir", "conf"]
    assert main([*sweep, "kernel=good", "problem.file=model.safetensors", "problem.tensor=blk.0.up"]) == 0
    assert [path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*.db")] == ["out/mlflow.db"]
    assert [run.state for run in runs_in(tmp_path / "out/mlflow.db")] == ["FINISHED"] * 4


def test_python_keeps_to_a_sweeps_folders_and_warns_of_what_it_leaves_out():
    given = [
        *TINY,
        "load_width=int4",
        "problem.dtype=f32",
        "tiling.tile_size.m=999",
        "tracking.enabled=false",
    ]
    with pytest.warns(UserWarning, match="only the command line takes a launcher"):
        results = tilesweep.run_all(
            [*given, "validate.seed=1,2", "+launcher=joblib", "hydra.sweep.subdir=s${hydra.job.num}"]
        )
    assert [each.folder.name for each in results] == ["s0", "s1"]
    with pytest.warns(UserWarning, match=r"use run_all\(\)"):
        tilesweep.run([*given, "hydra.mode=MULTIRUN"])


def test_a_pattern_runs_each_distinct_shape_and_quantises_on_request():
    given = ["kernel=gemv", "problem.m=1", "problem.file=model.safetensors", "tracking.enabled=false"]
    results = tilesweep.run_all([*given, "problem.tensor=blk.*", "problem.weights=q8_0"])
    assert [(r.status, r.config["problem"]["n"], r.config["problem"]["k"]) for r in results] == [
        ("ok", 8, 96),
        ("ok", 24, 64),
    ]
    assert all(0 < result.metrics["validate.format_loss"] < 0.01 for result in results)
    with pytest.raises(tilesweep.InputError, match="matches 2 shapes"):
        tilesweep.run([*given, "problem.tensor=blk.*"])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("problem.mm=3", "unknown key problem.mm; did you mean problem.m?"),
        ("k_slices=4", "did you mean decisions.enable_split_k.k_slices?"),
        ("+unroll=4", "unknown key unroll"),
        ("kernel=mma +kernel.defines.X=1", "unknown key kernel.defines"),
        ("problem.m=0", "problem.m must be a whole number of at least 1, not 0"),
        ("-m problem.m=0,-1", "problem.m must be"),
        ("problem.m=many", "problem.m=many: Value 'many'"),
        ("problem.m=1,2", "add -m"),
        ("problem.epilogue=[bias", "cannot read the list"),
        ("problem=null", "a group takes the name of a preset"),
        ("decisions=3", "a group takes the name of a preset"),
        ("decisions.unroll_loop=4", "keys of its own: decisions.unroll_loop.factor"),
        ("tiling.tile_size=[16,8,16]", "keys of its own: tiling.tile_size.m, tiling.tile_size.n"),
        ("graph.model=model.safetensors", "read only by `tilesweep graph`"),
        ("tune.space.k_slices=2", "read only by `tilesweep tune`"),
        ("kernel=mmma", "did you mean mma?"),
        ("load_width=int3", "not one of char4, int4"),
        ("target=h101", "did you mean h100?"),
        ("executor=cpu", "not one of auto"),
        ("kernel=mma tiling.stage_size.m=64", "4096 threads"),
        ("kernel=mma tiling.stage_size.k=2", "k must be 1"),
        ("problem.m=2 problem.n=4 problem.k=3 load_width=int4", "problem.k is 3"),
        (
            "problem.file=model.safetensors problem.tensor=blk.0.upp",
            "no tensor blk.0.upp; did you mean blk.0.up?",
        ),
        ("problem.file=model.safetensors problem.tensor=blk.0.up problem.n=5", "contradicts"),
        ("problem.file=cut.safetensors problem.tensor=blk.0.up", "cut.safetensors"),
        ("problem.file=absent.gguf", "absent.gguf"),
        ("problem.tensor=blk.0.up", "needs problem.file"),
        ("validate.shapes=[[1,2]]", "a shape is [m,n,k]"),
        ("-m problem.m=range(1,1000000000)", "999999999 configs"),
        ("--config-dir nowhere", "not a folder"),
        ("--frobnicate", "unrecognized"),
        ("chek", "neither a command"),
        ("output_dir=model.safetensors/out", "model.safetensors"),
    ],
)
def test_bad_input_gets_a_short_message_and_exit_2(words, message, capsys):
    assert main([*words.split(), "tracking.enabled=false"]) == 2
    error = capsys.readouterr().err
    assert message in error and "Traceback" not in error
    assert all(line.startswith("tilesweep: ") and len(line) < 300 for line in error.splitlines())


def test_a_rejected_config_is_an_outcome_not_a_failure(tmp_path):
    assert main(["-m", *TINY, "decisions.enable_split_k.k_slices=1,64", "tracking.enabled=false"]) == 0
    assert sorted(result.status for result in load_results(tmp_path)[0]) == ["ok", "rejected"]


def test_a_dry_run_counts_and_runs_nothing(tmp_path, capsys):
    assert main(["-m", "kernel=mma", "--dry-run", "tiling.stage_size.m=1,2,64", "load_width=char4,int4"]) == 0
    assert "6 configs: 4 legal, 2 rejected" in capsys.readouterr().out
    assert not (tmp_path / "outputs").exists()


def test_hydras_flags_work_in_any_position(capsys):
    assert main(["problem.m=7", "--cfg", "job", "kernel=MMA", "tiling=null"]) == 0
    printed = capsys.readouterr().out
    assert "m: 7" in printed and "name: mma" in printed


@pytest.mark.parametrize("folder", ["mes modèles (v2)", "a=b [1]", "it's"])
def test_paths_need_no_quoting(tmp_path, folder):
    (tmp_path / folder).mkdir()
    (tmp_path / "model.safetensors").rename(tmp_path / folder / "m.safetensors")
    tensor = [f"problem.file={folder}/m.safetensors", "problem.tensor=blk.0.up"]
    assert main(["-m", *TINY[:2], *tensor, f"output_dir={folder}", "tracking.enabled=false"]) == 0
    assert len(load_results(tmp_path / folder)[0]) == 1


def test_yaml_with_a_bom_and_crlf(tmp_path):
    (tmp_path / "problem").mkdir()
    (tmp_path / "problem" / "mine.yaml").write_bytes(
        b"\xef\xbb\xbf# @package problem\r\nm: 5\r\ndtype: Float16\r\n"
    )
    config = Composer(["problem=mine"], str(tmp_path)).compose()
    assert str(read_job(config, config.hydra).requests[0].problem) == "5x4096x4096 f16"


@pytest.mark.slow
def test_resume_skips_only_what_is_finished_on_the_same_code(tmp_path):
    write_naive(tmp_path, "good")

    def results_after(*overrides):
        command = [
            sys.executable,
            "-m",
            "tilesweep",
            "-m",
            *arguments(tmp_path, "kernel=good", "resume=true", *overrides),
        ]
        subprocess.run(command, capture_output=True, check=True)
        return len(load_results(tmp_path / "out")[0])

    assert results_after("problem.m=1") == 1
    assert results_after("problem.m=1,2") == 2
    write_naive(tmp_path, "good", "out[row * n + col] = sum + 0;")
    assert results_after("problem.m=1") == 3


def test_run_works_inside_another_hydra_application(tmp_path):
    (tmp_path / "theirs.yaml").write_text("rate: 3")
    with initialize_config_dir(str(tmp_path), version_base="1.3"):
        theirs = GlobalHydra.instance().hydra
        assert tilesweep.run([*TINY, "tracking.enabled=false"]).ok
        assert GlobalHydra.instance().hydra is theirs and compose("theirs").rate == 3


def test_kernels_lists_the_registry_and_explains_a_choice(capsys):
    assert main(["kernels"]) == 0
    assert {"mma:", "gemv:", "simt:"} <= set(capsys.readouterr().out.split())
    assert main(["kernels", "problem.m=1", "problem.weights=q8_0", "target=t4"]) == 0
    printed = capsys.readouterr().out
    assert "1 gemv" in printed and "mma does not run on t4: it needs compute capability 8.0" in printed


def test_help_and_import_load_nothing_heavy():
    code = "from tilesweep.cli.main import main; import sys; main(['--help']); print(sorted(sys.modules))"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "doctor" in printed and not [
        name for name in ("numpy", "hydra", "mlflow") if f"'{name}'" in printed
    ]
