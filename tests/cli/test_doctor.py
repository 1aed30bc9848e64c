from importlib import metadata

import pytest

from support.fake_gpu.plug import fake_gpu
from tilesweep.cli.commands import doctor
from tilesweep.compiler import nvrtc
from tilesweep.errors import BuildError


def examine(capsys, **options):
    with fake_gpu(**options):
        status = doctor.main([])
    text = capsys.readouterr().out
    return status, text, {line[8:21].strip(): line for line in text.splitlines()}


def test_no_gpu_is_not_a_failure(capsys):
    status, text, lines = examine(capsys, driver=None, cublas=False)
    assert status == 0
    assert lines["emulator"].startswith("ok") and "was right" in lines["emulator"]
    assert lines["GPU"].startswith("absent") and "no NVIDIA driver" in lines["GPU"]
    assert "`cublas` extra" in text


@pytest.mark.slow
def test_an_old_driver_is_told_from_no_gpu(capsys):
    _, text, lines = examine(capsys, driver=12040)
    assert "too old" in lines["GPU"] and "12.4" in lines["GPU"]
    assert "Fix: install driver 580" in text


@pytest.mark.slow
def test_a_gpu_runs_the_kernel_too(capsys):
    status, _, lines = examine(capsys)
    assert status == 0
    assert "NVIDIA H100 80GB HBM3" in lines["GPU"] and "was right" in lines["GPU"]


@pytest.mark.slow
def test_a_gpu_that_computes_nothing_fails(capsys):
    status, _, lines = examine(capsys, execute=False)
    assert status == 1
    assert lines["GPU"].startswith("FAILED") and "wrong" in lines["GPU"]


def test_it_goes_on_past_what_is_broken(capsys, monkeypatch):
    def no_compiler():
        raise BuildError("NVRTC is not installed")

    def all_but_gguf(package):
        if package == "gguf":
            raise metadata.PackageNotFoundError(package)
        return "1"

    monkeypatch.setattr(nvrtc, "version", no_compiler)
    monkeypatch.setattr(metadata, "version", all_but_gguf)
    status, text, lines = examine(capsys, driver=None)
    assert status == 1
    assert lines["NVRTC"].startswith("FAILED") and "Fix: pip install gguf" in text
    assert "C compiler" in lines
