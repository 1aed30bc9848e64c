import pytest

from tilesweep.compiler import nvrtc
from tilesweep.errors import BuildError

SOURCE = '#include "outer.cuh"\nextern "C" __global__ void fill(int* out) { *out = VALUE + EXTRA; }\n'


@pytest.fixture
def compile_it(tmp_path, monkeypatch):
    monkeypatch.setenv("TILESWEEP_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "outer.cuh").write_text('#include "inner.cuh"\n')
    (tmp_path / "inner.cuh").write_text("#define VALUE 1200\n")

    def compile_it(arch="sm_80", extra=34):
        return nvrtc.compile_cuda(SOURCE, ["fill"], arch, [f"-DEXTRA={extra}"], [str(tmp_path)])

    assert not compile_it().cached
    return compile_it


def test_the_same_build_comes_from_the_cache(compile_it):
    binary = compile_it()
    assert binary.cached and "1234" in binary.ptx and binary.resources("fill").registers > 0


def test_a_change_to_only_a_header_a_flag_or_the_architecture_rebuilds(compile_it, tmp_path):
    assert "1256" in compile_it(extra=56).ptx
    assert ".target sm_90" in compile_it(arch="sm_90").ptx
    (tmp_path / "inner.cuh").write_text("#define VALUE 7700\n")
    assert "7734" in compile_it().ptx


def test_another_compiler_rebuilds(compile_it, monkeypatch):
    monkeypatch.setattr(nvrtc, "_library_identity", lambda: ("NVRTC 99.0", 1))
    assert not compile_it().cached


@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b[:-9] + b"x" + b[-8:]]
)
def test_a_damaged_cache_file_is_rebuilt(compile_it, tmp_path, damage):
    good = compile_it()
    (entry,) = (path for path in (tmp_path / "cache" / "builds").rglob("*") if path.is_file())
    entry.write_bytes(damage(entry.read_bytes()))
    rebuilt = compile_it()
    assert not rebuilt.cached and rebuilt.ptx == good.ptx
    assert compile_it().cached


def test_a_cache_that_cannot_be_written_only_costs_time(compile_it, tmp_path, monkeypatch):
    monkeypatch.setenv("TILESWEEP_CACHE_DIR", str(tmp_path / "inner.cuh"))
    assert [compile_it().cached, compile_it().cached] == [False, False]


def test_errors_name_the_line_or_the_missing_kernel():
    with pytest.raises(BuildError, match=r'kernel.cu\(2\): error: identifier "nothing"'):
        nvrtc.compile_cuda("__global__ void k(int* p) {\n*p = nothing; }", ["k"])
    with pytest.raises(BuildError, match="has no kernel other"):
        nvrtc.compile_cuda("__global__ void k() {}", ["other"])


def test_inline_ptx_is_checked_by_ptxas():
    with pytest.raises(BuildError, match="bogus"):
        nvrtc.compile_cuda('__global__ void k() { asm volatile("bogus;"); }', ["k"])


def test_common_host_headers_are_supplied():
    headers = ("cstdint", "stdio.h", "cuda.h", "cuda_runtime.h", "cmath", "cfloat", "cassert", "type_traits")
    headers += ("algorithm",)
    source = "".join(f"#include <{header}>\n" for header in (*headers, "cuda_fp16.h", "cuda_bf16.h", "mma.h"))
    source += """
    __global__ void k(std::uint32_t* p, const __grid_constant__ CUtensorMap map, float* f, int64_t i, uint) {
      static_assert(std::is_same_v<uint8_t, unsigned char>);
      static_assert(FLT_EPSILON == 1.0f / (1 << 23) && FLT_MAX > 3.4e38f && DBL_MIN < 2.3e-308);
      assert(i >= 0);
      f[1] = std::max(std::exp(f[1]), std::fabs(f[2]));
      *f = fmaxf(-INFINITY, FLT_MAX * p[i]);
    }"""
    assert nvrtc.compile_cuda(source, ["k"]).resources("k").registers > 0
