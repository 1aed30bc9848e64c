"""The GPU suite's tune section."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from support.fake_gpu.plug import fake_gpu

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
sys.path.append(str(BENCHMARKS))

from gpu_suite.sections.tune import agreement  # noqa: E402


def test_agreement_is_of_ranks():
    assert agreement([(1, 2), (2, 40), (3, 50)]) == pytest.approx(
        {"configs": 3, "spearman": 1, "regret": 1, "error": 50 / 3}
    )
    backwards = agreement([(1, 30), (2, 20), (3, 10)])
    assert (backwards["spearman"], backwards["regret"]) == pytest.approx((-1, 3))
    assert agreement([(1, 3), (1, 2), (1, 1)])["spearman"] == 0


@pytest.mark.slow
def test_it_pairs_predictions_with_measurements_on_the_pretend_gpu(tmp_path):
    only = ["--short", "--only", "tune", "--seconds", "3000", "--out", tmp_path / "out.json"]
    with fake_gpu():
        subprocess.run([sys.executable, BENCHMARKS / "gpu.py", *only], capture_output=True, check=True)
    rows = json.loads((tmp_path / "out.json").read_text())["sections"]["tune"]["rows"]
    both = [row for row in rows if {"predicted.time_us", "measured.time_us"} <= row.get("metrics", {}).keys()]
    assert len(both) == 3 and rows[-1]["configs"] == 3
