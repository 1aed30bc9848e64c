"""Forms that compilers rarely emit, so that neither the samples nor the oracles reach them."""

import numpy as np
import pytest

from support.emulation import arrays, kernel_of
from tilesweep.emulator import KernelFault, RawKernel

LANE = np.arange(32)


def run(body, before="", block=32):
    """The final `r` of each thread. `t` starts as its index, and `odd` says whether that is odd."""
    ptx = f"""{before} .entry k(.param .u64 out) {{
        .reg .b32 r, t, x, y; .reg .b64 a, b; .reg .pred odd, p; .shared .align 16 .b8 s[512];
        mov.u32 t, %tid.x; and.b32 x, t, 1; setp.eq.u32 odd, x, 1; mov.u32 r, 0;
        ld.param.u64 a, [out]; mad.wide.u32 a, t, 4, a;
        {body}
        st.global.u32 [a], r; }}"""
    out = np.full(block, 9, np.int32)
    RawKernel.from_ptx(ptx, "k")(1, block, (out,))
    return out


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (
            """mov.u32 y, s; setp.eq.u32 p, t, 0; mad.lo.u32 x, t, 4, y; st.shared.u32 [x], 7; bar.sync 0;
            @p st.bulk.weak.shared::cta [y + 8], 40, 0; fence.proxy.alias;
            bar.sync 0; ld.shared.u32 r, [x];""",
            7 * ((LANE < 2) | (LANE >= 12)),
        ),
        # 1 + 2^-10 squared needs 21 bits, and the sum cancels its first.
        (
            """.reg .b16 h; mov.b16 h, 0x3c01; fma.rn.f32.f16 x, h, h, 0fBF800000;
            mul.f32 x, x, 0f49800000; mov.b16 h, 0x4040; sub.f32.bf16 x, h, x; cvt.rni.s32.f32 r, x;""",
            3 - 2049 + 0 * LANE,
        ),
        ("add.cc.u32 x, t, -16; addc.u32 r, 5, 0;", 5 + (LANE >= 16)),
        (
            """T: .branchtargets A, B, C; rem.u32 x, t, 3; brx.idx x, T;
            A: add.u32 r, r, 1; B: add.u32 r, r, 10; C: add.u32 r, r, 100;""",
            np.array([111, 110, 100])[LANE % 3],
        ),
        ("@odd shfl.sync.bfly.b32 r, t, 2, 31, 0xaaaaaaaa;", (LANE ^ 2) * (LANE % 2)),
        (
            "createpolicy.fractional.L2::evict_first.b64 b, 1.0; prefetch.global.L2 [a+4096];"
            "ld.global.nc.L1::no_allocate.L2::cache_hint.L2::128B.u32 r, [a], b;",
            9 + 0 * LANE,
        ),
        (
            "cvta.shared.u64 b, s; selp.b64 b, a, b, odd; isspacep.shared p, b; selp.u32 r, 1, 0, p;"
            "isspacep.global p, b; @p add.u32 r, r, 2;",
            1 + LANE % 2,
        ),
        (
            "mov.u32 y, s; mad.lo.u32 y, t, 4, y; cp.async.ca.shared.global [y], [a], 4, odd;"
            "cp.async.wait_all; ld.shared.u32 r, [y];",
            9 * (1 - LANE % 2),
        ),
        ("mapa.shared::cluster.u32 x, s, t; getctarank.shared::cluster.u32 r, x;", LANE),
        (
            """setp.eq.u32 p, t, 0; @p mbarrier.init.shared.b64 [s], 33; bar.sync 0;
            @p mbarrier.expect_tx.shared.b64 [s], 8; mbarrier.arrive.shared.b64 b, [s];
            @p mbarrier.arrive.noComplete.shared.b64 b, [s], 1; @p mbarrier.pending_count.b64 r, b;
            mbarrier.test_wait.shared.b64 p, [s], b; @p add.u32 r, r, 100; bar.sync 0;
            setp.eq.u32 p, t, 0; @p mbarrier.complete_tx.shared.b64 [s], 8;
            mbarrier.test_wait.shared.b64 p, [s], b; @p add.u32 r, r, 10;""",
            10 + (LANE == 0),
        ),
        # Element (g, 2t + j) is 8g + 2t + j; the transpose puts 8(2t + j) + g there.
        (
            "mad.lo.u32 x, t, 0x20002, 0x10000; movmatrix.sync.aligned.m8n8.trans.b16 r, x;",
            (16 * (LANE % 4) + LANE // 4) * 0x10001 + (8 << 16),
        ),
        # Along k, A alternates 1 and -1, and B alternates 3 and 1.
        (
            "mov.b32 x, 0xf1f1f1f1; mov.b32 y, 0x13131313;"
            "mma.sync.aligned.m8n8k32.row.col.s32.s4.u4.s32 {r, _}, {x}, {y}, {t, t};",
            16 * (3 - 1) + LANE,
        ),
        # A[g, t] = 4g + t, and B[t, g] likewise.
        (
            """{ .reg .f64 v, d, z; cvt.rn.f64.u32 v, t; mov.f64 z, 0.0;
            mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {d, _}, {v}, {v}, {z, z};
            cvt.rzi.s32.f64 r, d; }""",
            (LANE.reshape(8, 4) @ LANE.reshape(8, 4).T)[:, ::2].ravel(),
        ),
    ],
)
def test_instruction(body, expected):
    np.testing.assert_array_equal(run(body), expected)


def test_guarded_call_and_guarded_return():
    function = """.func (.param .b32 y) f(.param .b32 x) { .reg .b32 v; .reg .pred p;
        ld.param.b32 v, [x]; st.param.b32 [y], v; setp.lt.u32 p, v, 8; @p ret;
        st.param.b32 [y], -1; ret; }"""
    body = """{ .param .b32 i; .param .b32 o; st.param.b32 [i], t;
        @odd call (o), f, (i); @odd ld.param.b32 r, [o]; }"""
    np.testing.assert_array_equal(run(body, function), np.where(LANE < 8, LANE, -1) * (LANE % 2))


@pytest.mark.parametrize(
    ("kind", "body", "block"),
    [
        ("misaligned", "red.global.add.noftz.f16x2 [a+2], r;", 31),
        ("misaligned", "red.shared.add.noftz.f16x2 [s+2], r;", 32),
        ("out_of_bounds", "cp.async.ca.shared.global [s], [a], 4, 5;", 1),
        ("out_of_bounds", "ldmatrix.sync.aligned.m8n8.x1.b16 {r}, [a];", 32),
        ("out_of_bounds", "T: .branchtargets A; brx.idx t, T; A:", 2),
        ("out_of_bounds", "bar.sync 16;", 32),
        ("deadlock", "ldmatrix.sync.aligned.m8n8.x1.shared.b16 {r}, [s];", 31),
        ("deadlock", "wgmma.fence.sync.aligned;", 96),
        ("unsupported", "mov.u32 r, %envreg2;", 1),
    ],
)
def test_illegal_use(kind, body, block):
    with pytest.raises(KernelFault) as caught:
        run(body, block=block)
    assert caught.value.kind == kind


def test_generic_ldmatrix_is_covered_by_one_lanes_arrival():
    kernel = kernel_of(
        """__shared__ __align__(16) int s[32]; __shared__ long long bar; int x;
        if (T == 0) PTX("mbarrier.init.shared.b64 [%0], 1;" :: "r"(SHARED(&bar)));
        if (T < 32) s[T] = T;
        __syncthreads();
        if (T < 32) {
          PTX("ldmatrix.sync.aligned.m8n8.x1.b16 {%0}, [%1];" : "=r"(x) : "l"(s + 4 * T));
          if (T == 0) PTX("mbarrier.arrive.shared.b64 _, [%0];" :: "r"(SHARED(&bar)));
          out[T] = x;
        } else {
          PTX("{ .reg .pred p; L: mbarrier.test_wait.parity.shared.b64 p, [%0], 0; @!p bra L; }"
              :: "r"(SHARED(&bar)));
          s[T - 32] = -1;
        }"""
    )
    values, out = arrays(32)
    kernel(1, 64, (values, out))
    np.testing.assert_array_equal(out, values)
