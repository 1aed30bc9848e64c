"""The GPU suite's export section, where it cannot run."""

from types import SimpleNamespace

from gpu_suite.bench import Bench, Mode
from gpu_suite.sections.export import SECTIONS

from tilesweep.compiler import nvcc


def test_with_no_nvcc_it_is_reported_as_not_run(tmp_path, monkeypatch):
    monkeypatch.setattr(nvcc, "find_nvcc", lambda: None)
    bench = Bench(Mode.DRY_RUN, tmp_path / "out.json")
    bench.mode = Mode.SHORT
    bench.on_cpu = lambda function, *arguments: SimpleNamespace(result=lambda _: function(*arguments))
    bench.run(SECTIONS, 100)
    (row,) = bench.record.sections["export"]["rows"]
    assert row["status"] == "not_run" and "there is no nvcc" in row["reason"]
    assert "there is no nvcc" in bench.record.table() and not bench.record.failed
