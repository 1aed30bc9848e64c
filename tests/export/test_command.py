"""`tilesweep export`, from real results."""

import json
import shutil

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

import tilesweep
from support import custom
from support.exports import edit
from tilesweep.cli.main import main
from tilesweep.errors import InputError
from tilesweep.export import folder as folders
from tilesweep.export.includes import inline_headers, split_options
from tilesweep.spec.schedule import Program

QUICK = [
    "tracking.enabled=false",
    "benchmark.seconds=0.01",
    "benchmark.baseline=false",
    "benchmark.cache=hot",
]
NAIVE = custom.NAIVE.replace("BODY", custom.STORE)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """Two results on the host. The first took `kernel=auto` and a model file that is now gone."""
    home = tmp_path_factory.mktemp("runs")
    save_file({"w": np.ones((20, 64), np.float32)}, model := home / "model.safetensors")
    for name, overrides in {
        "dense": [f"problem.file={model}", "problem.tensor=w", "problem.epilogue=[bias,{leaky_relu:0.1}]"],
        "q8": ["problem.n=24", "problem.k=64", "problem.weights=q8_0", "kernel=host_gemv_portable"],
    }.items():
        places = [f"hydra.run.dir={home / name}", f"output_dir={home}"]
        assert tilesweep.run(["target=host", "problem.m=1", *overrides, *places, *QUICK]).ok
    model.unlink()
    return home


@pytest.fixture
def runs(originals, tmp_path):
    return shutil.copytree(originals, tmp_path / "runs")


@pytest.fixture
def export(tmp_path, capsys):
    def command(path, *flags, verify=False):
        status = main(
            ["export", str(path), "--to", str(tmp_path / "to"), *flags, *["--no-verify"] * (not verify)]
        )
        printed = capsys.readouterr()
        return status, printed.out + printed.err

    return command


def change(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def write_tune(folder, *winners, version=1):
    tune = {"format": version, "winners": [{"result": f"{each}/result.json"} for each in winners]}
    (folder / "tune.json").write_text(json.dumps(tune))
    return folder


def test_a_tune_is_exported_verified_and_runs_again_from_its_config(runs, export, tmp_path):
    status, printed = export(write_tune(runs, "dense", "q8"), verify=True)
    assert status == 0 and "no warnings" in printed and printed.count("elements compared") == 2, printed
    manifest = json.loads((tmp_path / "to" / "export.json").read_text())
    assert [check["outcome"] for check in manifest["checks"]] == ["passed", "passed"]
    assert [list(shape["metrics"]) for shape in manifest["shapes"]] == [["measured.time_us"]] * 2

    places = [f"--config-dir={tmp_path / 'to' / 'conf'}", f"output_dir={tmp_path}"]
    again = tilesweep.run([*places, "+export=matmul_1x20x64_f32", *QUICK])
    first = json.loads((runs / "dense" / "result.json").read_text())["config"]
    first["problem"] |= {"file": None, "tensor": None}
    assert again.ok and again.config == first
    assert (again.folder / "kernel.c").read_text() == (runs / "dense" / "kernel.c").read_text()


def test_a_predicted_time_is_never_called_measured(export, tmp_path):
    result = custom.run_kernel(tmp_path, NAIVE, "executor=emulator")
    status, printed = export(result.folder / "result.json")
    texts = [printed, *(path.read_text() for path in (tmp_path / "to").rglob("*") if path.is_file())]
    assert status == 0 and "predicted for h100" in printed and "because of --no-verify" in printed
    assert "predicted for h100" in (tmp_path / "to" / "matmul.h").read_text()
    assert not any("measured" in text.replace(str(tmp_path), "") for text in texts)


def test_further_rows_share_the_code_and_not_the_time(runs, export, tmp_path):
    status, printed = export(runs / "q8", "--rows=1,5,5,33", verify=True)
    assert status == 0 and printed.count("elements compared") == 3, printed
    assert (printed.count("measured"), printed.count("never timed")) == (1, 2)
    assert "matmul_code1" not in (tmp_path / "to" / "matmul.c").read_text()
    assert "--rows has 0" in export(runs / "q8", "--rows=0")[1]


def test_what_a_tune_left_out_is_named_again(runs, export):
    change(
        write_tune(runs, "q8") / "tune.json", skipped=["Left out odd: q8_k."], without_winner=["4x8x8 f32"]
    )
    printed = export(runs)[1]
    assert "Not exported: odd: q8_k." in printed and "Not exported: 4x8x8 f32: no config" in printed


def test_a_result_alone_is_known_by_its_digest(runs, export):
    (runs / "q8" / "kernel.c").unlink()
    assert export(runs / "q8")[0] == 0
    change(runs / "q8" / "result.json", provenance={"code_digest": "of other code"})
    assert "has changed" in export(runs / "q8")[1]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda runs: change(runs / "q8/result.json", status="wrong", reason="off"),
            "is wrong, and only an ok",
        ),
        (lambda runs: change(runs / "q8/result.json", format=2), "has format 2"),
        (lambda runs: change(runs / "q8/result.json", config={}), "config is incomplete"),
        (lambda runs: change(runs / "q8/result.json", config={"graph": {}}), "is of a graph"),
        (lambda runs: change(runs / "q8/result.json", target="h100pcie"), "only where it is present"),
        (lambda runs: edit(runs / "q8/kernel.c", "GROUP = 32", "GROUP = 16"), "has changed since"),
        (lambda runs: write_tune(runs, "q8", version=2), "has format 2"),
        (lambda runs: write_tune(runs), "does not name a winner"),
        (lambda runs: write_tune(runs, "q8", "q8"), "two winners are 1x24x64_q8_0"),
        (lambda runs: write_tune(runs, "gone"), "cannot read"),
        (lambda runs: (runs / "tune.json").write_text("[]"), "is not a tune's summary"),
        (lambda runs: (runs / "tune.json").unlink(), "has neither result.json nor tune.json"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(runs, export, tmp_path, spoil, message):
    spoil(write_tune(runs, "q8"))
    status, printed = export(runs)
    assert status == 2 and message in printed and not (tmp_path / "to").exists(), printed


@pytest.mark.parametrize("name", ["Mat", "1st", "a-b", "../up", "selftest", ""])
def test_a_name_must_suit_c(runs, export, name):
    status, printed = export(runs / "q8", f"--name={name}")
    assert status == 2 and "--name" in printed


def test_only_an_earlier_exports_untouched_files_are_replaced(runs, export, tmp_path):
    (to := tmp_path / "to").mkdir()
    for name in ("notes.txt", "Makefile"):
        (to / name).write_text("mine")
    assert "Makefile is not from an earlier export" in export(runs / "q8")[1]
    assert {path.name: path.read_text() for path in to.iterdir()} == {"notes.txt": "mine", "Makefile": "mine"}

    (to / "Makefile").unlink()
    assert export(write_tune(runs, "dense", "q8"))[0] == 0
    (to / "conf/export/matmul_1x24x64_q8_0.yaml").write_text("mine")
    assert export(runs / "q8")[0] == 0
    assert {path.name for path in (to / "conf/export").iterdir()} == {
        "matmul.yaml",
        "matmul_1x24x64_q8_0.yaml",
    }
    assert "a folder of its own" in export(runs / "q8", "--name=other")[1]

    edit(to / "matmul.c", "GROUP = 32", "GROUP = 32 /* mine */")
    assert "matmul.c was edited" in export(runs / "dense")[1]
    assert "mine" in (to / "matmul.c").read_text() and (to / "notes.txt").read_text() == "mine"


def test_a_file_in_the_folders_place_is_kept(runs, export, tmp_path):
    (tmp_path / "to").write_text("mine")
    assert "is not a folder" in export(runs / "q8")[1] and (tmp_path / "to").read_text() == "mine"


def test_an_export_that_fails_its_check_is_not_written(runs, export, tmp_path, monkeypatch):
    right = folders.source
    monkeypatch.setattr(
        folders, "source", lambda bundle: right(bundle).replace("largest / 127", "largest / 100")
    )
    status, printed = export(runs / "q8", verify=True)
    assert status == 1 and "FAILED" in printed and not (tmp_path / "to").exists(), printed


@pytest.mark.slow
def test_a_users_kernel_is_refused_once_any_part_of_it_changes(export, tmp_path):
    (home := tmp_path / "kernel").mkdir()
    (home / "one.h").write_text("#define ONE 1\n")
    source = '#include "one.h"\n' + custom.NAIVE.replace("BODY", "out[row * n + col] = ONE * sum;")
    result = custom.run_kernel(tmp_path, source)
    for file, old, new in [
        ("one.h", "1", "2"),
        ("mine.cu", "ONE *", "2 *"),
        ("mine.yaml", "(n, 8)", "(n, 9)"),
    ]:
        edit(home / file, old, new)
        status, printed = export(result.folder)
        assert status == 2 and "has changed" in printed, file
        edit(home / file, new, old)
    change(result.folder / "result.json", provenance={})  # as from another machine: the PTX then decides
    assert export(result.folder)[0] == 0


@pytest.mark.slow
@pytest.mark.parametrize(("hook", "returned"), [("prepare", "{}"), ("reference", "x['a'] @ x['b'].mT")])
def test_a_kernel_with_a_python_hook_is_refused(export, tmp_path, hook, returned):
    (tmp_path / "hooks.py").write_text(f"def hook(x, problem):\n    return {returned}\n")
    result = custom.run_kernel(tmp_path, NAIVE, **{hook: f"{tmp_path}/hooks.py:hook"})
    assert result.ok, result.reason
    status, printed = export(result.folder)
    assert status == 2 and f"`{hook}` hook" in printed


def test_headers_go_in_behind_their_guards_and_the_systems_stay(tmp_path):
    (tmp_path / "deep").mkdir()
    (tmp_path / "deep/a.h").write_text('#pragma once\n#include "b.h"\nint a;\n')
    (tmp_path / "deep/b.h").write_text('#include "a.h"\nint b;\n')
    source = '/*\n#include "deep/b.h"\n*/\n#include <cstdint>\n  # include <deep/a.h>\n'
    text = inline_headers(Program(source, (), "sm_80", ("-I", str(tmp_path))))
    lines = [line for line in text.splitlines() if line and not line.startswith("//")]
    guarded = ["#ifndef TS_INCLUDED_0", "#define TS_INCLUDED_0", "int b;", "int a;", "#endif"]
    assert lines == ["/*", '#include "deep/b.h"', "*/", "#include <cstdint>", *guarded]


def test_options_are_split_and_those_that_one_file_cannot_repeat_are_refused():
    program = Program("#include NAME\n", (), "sm_80", ("-DA=2", "-D", "B", "--use_fast_math", "-I=x"))
    assert split_options(program) == (["x"], {"A": "2", "B": "1"}, ["--use_fast_math"])
    with pytest.raises(InputError, match="name the header itself"):
        inline_headers(program)
    with pytest.raises(InputError, match="-default-device"):
        split_options(Program("", (), "sm_80", ("-default-device",)))


@pytest.mark.slow
def test_a_real_tune_of_a_model_dispatches_on_shape_and_format(export, tmp_path, monkeypatch):
    monkeypatch.setenv("TILESWEEP_RECORDS_DIR", str(tmp_path / "records"))
    writer = gguf.GGUFWriter(model := tmp_path / "model.gguf", "llama")
    values = np.random.default_rng(0).standard_normal((40, 64), np.float32)
    for kind in (gguf.GGMLQuantizationType.Q8_0, gguf.GGMLQuantizationType.Q4_0):
        writer.add_tensor(f"blk.{kind.name}", gguf.quantize(values, kind), raw_dtype=kind)
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file):
        step()
    writer.close()
    problem = ["target=host", f"problem.file={model}", "problem.tensor=blk.*", "problem.m=1"]
    space = ["decisions.unroll_loop.factor=1,2", "tune.budget=2", f"output_dir={tmp_path / 'out'}"]
    assert main(["tune", *problem, *space, *QUICK]) == 0
    model.unlink()

    (index,) = (tmp_path / "out").rglob("tune.json")
    status, printed = export(index.parent, verify=True)
    assert status == 0 and printed.count("elements compared") == 2, printed
    header = (tmp_path / "to" / "matmul.h").read_text()
    assert "{1, 40, 64, 1, MATMUL_Q8_0}" in header and "{1, 40, 64, 1, MATMUL_Q4_0}" in header
    assert export(index.parent / "result.json")[0] == 0
