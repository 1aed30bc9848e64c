"""Peaks are measured once, a host run gives advice, and a host tune gives it measured verdicts."""

import json
from dataclasses import replace

from support.host import f32
from tilesweep.executors.base import TimingOptions
from tilesweep.executors.host import peaks
from tilesweep.registry.host.code import PORTABLE
from tilesweep.spec.settings import Settings
from tilesweep.stages import advise
from tilesweep.stages.failure import StageFailure
from tilesweep.stages.pipeline import evaluate
from tilesweep.stages.request import Request
from tilesweep.tracking.result import Status

QUICK = TimingOptions(cold=False, seconds=0, baseline=False)
POOR = Request(f32(64, 64, 64), settings=Settings({"tiling.tile_size.m": 1}), target="host", timing=QUICK)


def test_peaks_are_kept_and_measured_again_if_the_file_is_unsound(tmp_path, monkeypatch):
    monkeypatch.setattr(peaks, "_path", lambda isa: tmp_path / "peaks.json")
    monkeypatch.setattr(peaks, "load_warnings", lambda: ["busy"])
    assert peaks.stored_peaks(PORTABLE) is None
    measured = peaks.measure_peaks("host", PORTABLE)
    assert measured.disturbed and peaks.stored_peaks(PORTABLE) == measured

    monkeypatch.setattr(peaks, "load_warnings", list)  # the machine is now idle
    stored = json.loads((tmp_path / "peaks.json").read_text()) | {"disturbed": False, "time": 0}
    for damage in (
        {},
        {"disturbed": True},
        {"format": 2},
        {"cycle": 0},
        {"cycle": "fast"},
        {"wake": float("nan")},
    ):
        (tmp_path / "peaks.json").write_text(json.dumps(stored | damage))
        assert peaks.stored_peaks(PORTABLE) == (None if damage else replace(measured, disturbed=False))


def test_a_run_is_measured_and_its_advice_is_predicted():
    result = evaluate(POOR)
    assert result.basis == "measured" and result.time_us == result.metrics["measured.time_us"]
    assert result.metrics["predicted.time_us"] > 0
    assert {(each.basis, each.verdict, each.expected_error) for each in result.advice} == {
        ("predicted", "untested", result.metrics["predicted.error"])
    }


def test_a_run_stands_without_peaks(monkeypatch):
    def fail(*arguments, timeout):
        raise StageFailure(Status.UNCHECKED, "out of memory")

    monkeypatch.setattr(advise, "_peaks", advise._peaks.__wrapped__)
    monkeypatch.setattr(advise, "stored_peaks", lambda isa: None)
    monkeypatch.setattr(advise, "in_worker", fail)
    result = evaluate(POOR)
    assert result.ok and not result.advice and "predicted.time_us" not in result.metrics
    assert any("could not be measured: out of memory" in each for each in result.warnings)
