import pickle
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tilesweep.emulator import KernelFault, Parameter, PtxError, RawKernel, parameters
from tilesweep.errors import InputError

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)

PTX = """\
.version 8.0
.target sm_80
.address_size 64
.const .align 4 .b32 table[2] = {7, 0x10};
.visible .entry k(.param .u64 .ptr .global .align 16 out, .param .align 4 .b8 pair[8]) .maxntid 32, 1, 1
{
  .reg .b32 %r<4>; .reg .b64 %rd<3>; .reg .pred p, q;
  .shared .align 4 .b8 s[128];
  ld.param.u64 %rd1, [out];
  ld.param.u32 %r1, [ pair + 4 ];
  ld.const.u32 %r2, [table+4];
  { .reg .b32 %r1; mov.u32 %r1, 3; again: add.u32 %r2, %r2, %r1; setp.lt.u32 p|q, %r2, 20; @!q bra again; }
  { again: add.u32 %r2, %r2, %r1; setp.lt.u32 p, %r2, 300; @p bra again; }
  st.shared::cta.v2.u32 [s+8], {%r2, %r1};
  bar.sync 0;
  ld.shared.u32 %r3, [s+8];
  shfl.sync.idx.b32 %r3, %r3, 0, 31, -1;
  add.s64 %rd2, %rd1, 8;
  st.global.u32 [%rd2+-8], %r3;
  ret;
}
"""
HEADER, BODY = PTX.split(".const")[0], PTX[PTX.index(".const") :]
TOKENS = re.findall(r"[\w.%:]*[\w%]|\S", BODY)


def result(ptx):
    out = np.zeros(2, np.uint32)
    RawKernel.from_ptx(ptx, "k")(1, 1, (out, np.uint64(100 << 32)), max_steps=2000)
    return out[0]


def stored(type_, literal):
    out = np.zeros(1, np.uint64)
    ptx = f""".entry k(.param .u64 out) {{ .reg .b64 a; .reg .{type_} x; ld.param.u64 a, [out];
        mov.{type_} x, {literal}; st.global.{type_} [a], x; }}"""
    RawKernel.from_ptx(ptx, "k")(1, 1, (out,))
    return out


def test_scopes_shadow_registers_and_repeat_labels():
    assert result(PTX) == 322


@seeded
@given(
    st.lists(st.sampled_from([" ", "\t", "\n", "\r\n", " /* ; } */ ", ' // " {\n']), min_size=1, max_size=9)
)
def test_spacing_and_comments_do_not_matter(gaps):
    assert result(HEADER + "".join(token + gaps[i % len(gaps)] for i, token in enumerate(TOKENS))) == 322


@seeded
@given(
    st.integers(0, 2**64 - 1), st.sampled_from(["{}", "{}U", "{:#x}", "0X{:X}", "0{:o}", "{:#b}", "-(-{})"])
)
def test_integer_literals(value, form):
    assert stored("u64", form.format(value))[0] == value


@seeded
@given(st.floats(width=32, allow_nan=False, allow_infinity=False))
def test_float_literals(value):
    single, double = np.float32(value).view(np.uint32), np.float64(value).view(np.uint64)
    for literal in (f"0f{single:08X}", f"0d{double:016x}", f"{value:.17e}"):
        assert stored("f32", literal)[0] == single


@seeded
@given(
    st.recursive(
        st.integers(0, 99).map(str),
        lambda inner: st.tuples(
            st.sampled_from(["{} {} {}", "({} {} {})", "~{} {} -{}"]), inner, st.sampled_from("+-*&|^"), inner
        ).map(lambda parts: parts[0].format(*parts[1:])),
        max_leaves=6,
    )
)
def test_constant_expressions(text):
    assert stored("s64", text)[0] == eval(text) % 2**64


@settings(seeded, max_examples=400)
@given(
    st.integers(0, len(TOKENS) - 1),
    st.integers(0, 3),
    st.lists(st.sampled_from(sorted({*TOKENS, "1.5", "é", "_"})), max_size=2),
)
def test_damaged_ptx_runs_or_gets_a_clear_error(position, removed, inserted):
    damaged = HEADER + " ".join([*TOKENS[:position], *inserted, *TOKENS[position + removed :]])
    try:
        result(damaged)
    except (InputError, KernelFault) as error:
        assert 0 < len(str(error)) < 400


@pytest.mark.parametrize(
    ("old", "new", "line", "text"),
    [
        ("[out];", "[out]", 10, "expected ';'"),
        ("%rd2, %rd1", "%rd3, %rd1", 18, "%rd3 is not a declared register"),
        ("@p bra again", "@p bra nowhere", 13, "label nowhere is not defined"),
        ("{%r2, %r1}", "{%r2}", 14, "expected a vector of 2"),
        ("pair + 4", "pair + 8", 10, "reads outside pair"),
        ("0x10", "0xZZ", 4, "expected a number"),
        (".b64 %rd", ".b65 %rd", 7, "unknown type"),
        ("ret;\n}", "ret;", 20, "the end of the text"),
        (".address_size 64", ".address_size 32", 3, "64-bit"),
        ("ret;", "{" * 5000, 20, "nested too deeply"),
    ],
)
def test_malformed_ptx_names_its_line(old, new, line, text):
    with pytest.raises(PtxError, match=f"PTX line {line}: .*{text}") as caught:
        RawKernel.from_ptx(PTX.replace(old, new), "k")
    assert pickle.loads(pickle.dumps(caught.value)).line == line


def test_parameters_ignore_the_body():
    found = parameters(PTX.replace("ret;", "?? nonsense"), "k")
    assert found == (Parameter("out", 8, 8, "u64"), Parameter("pair", 8, 4, "b8"))


@pytest.mark.parametrize("load", [parameters, RawKernel.from_ptx])
def test_missing_kernel_lists_those_present(load):
    with pytest.raises(InputError, match="no kernel named 'other'; it has k"):
        load(PTX, "other")


@pytest.mark.parametrize(
    "folder", ["/env/nvidia/cu13/include", "/env/nvidia/cu13/bin/..//include", "/usr/local/cuda-13.0/include"]
)
def test_a_line_of_a_cuda_header_is_reported_where_it_was_inlined(folder):
    ptx = f""".entry k() {{
        .loc 1 7 1
        .loc 2 900 1, function_name $L__info_string0, inlined_at 1 7 1
        trap; }}
        .file 1 "mine.cu"
        .file 2 "{folder}/cooperative_groups.h"
    """
    with pytest.raises(KernelFault, match=r"trap at mine\.cu:7: "):
        RawKernel.from_ptx(ptx, "k")(1, 1, ())
