import json
import math
from pathlib import Path

import pytest

from support.results import made_up
from support.stores import runs_in
from tilesweep.errors import InputError
from tilesweep.tracking.destination import Destination, mlflow_environment
from tilesweep.tracking.provenance import provenance
from tilesweep.tracking.result import Status, load_results
from tilesweep.tracking.tracker import Tracker


def test_a_run_holds_the_whole_result(tmp_path):
    output = tmp_path / "mes résultats 100%"
    tracker = Tracker(output)
    tracker.warm_up()
    result = made_up(folder=output / "run", basis="measured", conditions={"device": "H100 PCIe"})
    run_id = tracker.record(result)

    (run,) = runs_in(output / "mlflow.db")
    assert (run.id, run.name, run.state, tracker.problem) == (run_id, "mma unroll=1", "FINISHED", None)
    assert run.params == {
        "kernel": "mma",
        "target": "h100",
        "executor": "emulator",
        "problem.m": "64",
        "problem.epilogue": "[bias,{leaky_relu:0.1}]",
        "decisions.unroll_loop.factor": "1",
        "decisions.predicate_branch": "true",
    }
    assert run.metrics == {"measured.time_us": 10, "build.registers": 96}
    assert run.tags["decisions"] == "EnableSplitK(k_slices=4)"
    assert run.tags["hint.FuseNodes"] == "The output is read again."
    assert run.tags["conditions.device"] == "H100 PCIe"
    assert run.tags["provenance.python"] == provenance()["python"]
    assert json.loads(run.tags["mlflow.loggedArtifacts"]) == [{"path": "advice.json", "type": "table"}]
    assert run.artifacts.is_relative_to(output)
    assert {each.name for each in run.artifacts.iterdir()} == {"kernel.ptx", "advice.json"}
    table = json.loads((run.artifacts / "advice.json").read_text())
    assert table["data"][0][table["columns"].index("overrides")] == "decisions.enable_split_k.k_slices=4"
    assert load_results(output) == ([result], [])


def test_a_sweep_is_one_parent_with_its_children(tmp_path):
    sweep = tmp_path / "sweep"
    Tracker(tmp_path).open_sweep(sweep, "unrolling", ["decisions.unroll_loop.factor=1,2,3"])
    results = [
        made_up(12, unroll=1, folder=sweep / "0"),
        made_up(9, unroll=2, folder=sweep / "1"),
        made_up(unroll=3, folder=sweep / "2", status=Status.REJECTED, reason="too many registers"),
    ]
    for result in results[1:]:
        Tracker(tmp_path).record(result, sweep)
    assert runs_in(tmp_path / "mlflow.db", "sweep")[0].state == "RUNNING"
    (sweep / "report.html").write_text("<p>")
    (sweep / "multirun.yaml").write_text("uri: http://me:secret@localhost")
    parent_id = Tracker(tmp_path).close_sweep(sweep, results)

    (parent,) = runs_in(tmp_path / "mlflow.db", "sweep")
    children = runs_in(tmp_path / "mlflow.db")
    assert (parent.id, parent.name, parent.state) == (parent_id, "unrolling", "FINISHED")
    assert [child.tags["mlflow.parentRunId"] for child in children] == [parent_id] * 3
    assert children[2].tags["reason"] == "too many registers"
    assert (parent.metrics["configs.ok"], parent.metrics["configs.rejected"]) == (2, 1)
    assert parent.metrics["best.predicted.time_us"] == 9
    assert parent.tags["best.overrides"] == "kernel=mma decisions.unroll_loop.factor=2"
    assert {each.name for each in parent.artifacts.iterdir()} == {"report.html", "ranking.json"}
    assert not [path for path in (tmp_path / ".unsent").rglob("*") if path.is_file()]


def test_the_final_state_of_each_sweep_in_a_reused_folder(tmp_path):
    tracker, sweep = Tracker(tmp_path), tmp_path / "sweep"
    for name, status, interrupted in [("a", Status.WRONG, False), ("b", Status.OK, True)]:
        tracker.open_sweep(sweep, name, [])
        tracker.close_sweep(sweep, [made_up(folder=sweep / "0", status=status)], interrupted)
    assert [run.state for run in runs_in(tmp_path / "mlflow.db", "sweep")] == ["FAILED", "KILLED"]
    assert [run.state for run in runs_in(tmp_path / "mlflow.db")] == ["FAILED", "FINISHED"]


def test_a_result_is_sent_once_and_odd_content_loses_nothing(tmp_path):
    config = {"kernel": {"defines": {"T<é>*": "x" * 9000}}, "tracking": {"uri": "http://me:secret@localhost"}}
    metrics = {"a(b)": 1, "bad": math.nan, "worse": math.inf}
    result = made_up(folder=tmp_path / "run", config=config, metrics=metrics, name="n" * 900)
    tracker = Tracker(tmp_path)
    assert tracker.record(result) == Tracker(tmp_path).record(result)
    (run,) = runs_in(tmp_path / "mlflow.db")
    assert set(run.metrics) == {"predicted.time_us", "build.registers", "a_b_"}
    assert run.params["kernel.defines.T_é__"].endswith("x…")
    assert run.params["tracking.uri"] == "http://localhost"


def test_a_relative_store_stays_put_when_the_job_changes_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///team é/runs.db")
    tracker = Tracker(Path("outputs"))
    result = made_up(folder=tmp_path / "outputs/run")
    monkeypatch.chdir(result.folder)
    tracker.record(result)
    (run,) = runs_in(tmp_path / "team é/runs.db")
    assert run.artifacts.is_relative_to(tmp_path / "team é")
    assert Destination.of(tmp_path, "sqlite:///mine.db").file == result.folder / "mine.db"


@pytest.mark.parametrize("uri", ["./mlruns", "file:///tmp/mlruns", "localhost:5000", "sqlite:///:memory:"])
def test_a_uri_that_cannot_keep_runs_is_refused(tmp_path, uri):
    with pytest.raises(InputError, match="sqlite:///PATH"):
        Tracker(tmp_path, uri)


def test_telemetry_is_off_unless_the_user_chose(monkeypatch):
    monkeypatch.delenv("MLFLOW_DISABLE_TELEMETRY", raising=False)
    assert mlflow_environment()["MLFLOW_DISABLE_TELEMETRY"] == "true"
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "1")
    assert mlflow_environment()["MLFLOW_DISABLE_TELEMETRY"] == "1"
