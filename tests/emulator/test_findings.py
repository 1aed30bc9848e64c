"""Hazards that stop a launch only under `strict`, and waivers."""

import numpy as np
import pytest

from support.emulation import arrays, check_twins, kernel_of, line_of, source_of
from tilesweep.emulator import Call, KernelFault, RawKernel
from tilesweep.errors import InputError

MACROS = r"""
#define INIT(bar, count) PTX("mbarrier.init.shared.b64 [%0], %1;" :: "r"(SHARED(&bar)), "r"(count))
#define WAIT(bar, phase) PTX("{ .reg .pred p; L: mbarrier.try_wait.parity.shared.b64 p, [%0], %1;" \
  "@!p bra L; }" :: "r"(SHARED(&bar)), "r"(phase))
#define LOAD(from) PTX("mbarrier.arrive.expect_tx.shared.b64 _, [%2], 512;" \
  "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], 512, [%2];" \
  :: "r"(SHARED(s)), "l"(from), "r"(SHARED(&full)))
#define PROXY PTX("fence.proxy.async;" ::);
#define V(p) ((volatile int*)(p))
__shared__ unsigned long long full, empty;
__shared__ __align__(128) int s[128], tile[512];
"""
HOPPER = {"arch": "sm_90a", "before": MACROS}


@pytest.mark.parametrize("access", ["out[T] = s[T];", "s[T] = T;"])
@pytest.mark.parametrize(
    "fences", ["FIX(PROXY) __syncthreads();", "if (T == 0) PROXY __syncthreads(); FIX(PROXY)"]
)
def test_a_bulk_copy_needs_a_proxy_fence_after_plain_accesses(access, fences):
    body = f"""if (T == 0) {{ INIT(full, 1); PROXY LOAD(in); }} __syncthreads(); WAIT(full, 0);
        {access}  // other
        {fences}
        if (T == 0) LOAD(in + 128);  // fault
        WAIT(full, 1);"""
    check_twins("race", body, "fence.proxy.async", finding=True, **HOPPER)


def test_a_bulk_copy_needs_a_proxy_fence_after_stores_to_its_source():
    body = """if (T == 0) INIT(full, 1);
        out[T] = in[T];  // other
        PTX("fence.proxy.async.shared::cta;" ::); FIX(PTX("fence.proxy.async.global;" ::);) __syncthreads();
        if (T == 0) LOAD(out);  // fault
        WAIT(full, 0); in[T] = s[T];"""
    check_twins("race", body, "fence.proxy.async", finding=True, **HOPPER)


def test_a_block_waits_for_its_last_bulk_copy():
    body = """if (T == 0) { INIT(full, 1); LOAD(in); } __syncthreads(); WAIT(full, 0); __syncthreads();
        if (T == 0) LOAD(in + 128);  // other
        FIX(if (T == 63) WAIT(full, 1);) return;  // fault"""
    check_twins("race", body, "nothing waits", finding=True, **HOPPER)


def test_the_read_only_cache_may_miss_a_write_of_the_same_launch():
    body = """in[T] = __ldg(in + T) + 1;  // other
        __syncthreads();
        out[T] = FIX(1 ? __ldcg(in + 63 - T) :) __ldg(in + 63 - T);  // fault"""
    check_twins("race", body, "ld.global.nc", expected=64 - np.arange(64), finding=True)


def test_one_lane_may_free_what_its_warp_read_before_waiting_for_a_wgmma():
    body = """for (int i = T; i < 512; i += 160) tile[i] = 0;
        if (T < 128) s[T] = T; if (T == 0) INIT(empty, 4); PROXY __syncthreads();
        if (T < 128) {
          int d[4] = {}, scale = 0; FIX(scale = s[T];)
          PTX("wgmma.fence.sync.aligned; wgmma.mma_async.sync.aligned.m64n8k32.s32.s8.s8 {%0, %1, %2, %3},"
              "%4, %4, 1; wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
              : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
              : "l"(SHARED(tile) >> 4 | 8 << 16 | 16ull << 32));
          FIX(if (0)) scale = s[T];  // other
          if (T % 32 == 0) PTX("mbarrier.arrive.shared.b64 _, [%0];" :: "r"(SHARED(&empty)));
          out[T] = scale + d[0];
        } else { WAIT(empty, 0); V(s)[T - 128] = -1; }  // fault"""
    check_twins("race", body, block=160, expected=np.arange(128), **HOPPER)


SHUFFLES = {
    "outside the mask": "if (T >= 11) return; const int other = __shfl_down_sync(0x7ff, in[T], 4);",
    "exited": "if (T >= 11) return; const int other = __shfl_down_sync(~0u, in[T], 4);",
    "the other half's": "const int other = __shfl_down_sync(T < 11 ? 0x7ff : ~0x7ffu, in[T], 4);",
}


@pytest.mark.parametrize("name", SHUFFLES)
def test_a_value_from_an_absent_lane_counts_only_if_it_is_used(name):
    body = f"""{SHUFFLES[name]}  // fault
        if (T < 11 FIX(- 4)) out[T] = other;"""
    check_twins("uninitialized", body, "lane 11", block=32, expected=4 + np.arange(7), finding=True)


VOLATILE = {
    "update": "if (T == 0 FIX(&& B == 0)) *V(out) += 1 + B;  // fault",
    "in shared memory": """V(s)[T] = T; __syncthreads();
        const int other = V(s)[T ^ 1];  // other
        FIX(__syncwarp();) V(s)[T] += other;  // fault""",
    "beside an atomic": """if (B == 0) atomicAdd(out, 1);  // other
        FIX(if (0)) if (B == 1 && T == 0) *V(out) = 100;  // fault""",
    "after an atomic": """if (B == 0) atomicAdd(out, 1);  // other
        __syncthreads(); FIX(if (0)) if (B == 1 && T == 0) *V(out) += 100;  // fault""",
    "under a lock without its fence": """if (T) return; while (atomicCAS(in, 0, 1)); FIX(__threadfence();)
        *V(out) = B + 1;  // fault
        __threadfence(); atomicExch(in, 0);""",
}


@pytest.mark.parametrize("name", VOLATILE)
def test_unordered_updates_of_volatile_data_are_a_finding(name):
    check_twins("race", VOLATILE[name], "volatile", grid=2, finding=True, **HOPPER)


FLAGS = {
    "raised and awaited": """if (B == 0) { if (T == 0) { out[0] = 7; __threadfence(); *V(in) = 1; } }
        else { while (!*V(in)); __threadfence(); out[1 + T] = out[0]; }""",
    "a full counter is reset": """if (B == 0) atomicAdd(in, 1);
        __syncthreads(); if (B == 1 && T == 0 && *V(in) == 64) *V(in) = 0;""",
    "tested once": "if (!*V(in) && T == 9 * B) *V(in) = 1;",
    "raised by many": "if (in[T] % 3) *V(out) = 1;",
    "a chain": """if (T) return; while (*V(in) != B);
        __threadfence(); ++*out; __threadfence(); *V(in) = B + 1;""",
    "awaited by a whole block": """if (B == 0) { if (T == 0) *V(in) = 1; }
        else while (__syncthreads_and(*V(in) == 0));""",
}


@pytest.mark.parametrize("name", FLAGS)
def test_a_volatile_flag_is_no_finding(name):
    assert kernel_of(FLAGS[name], **HOPPER)(2, 64, arrays()).findings == ()


TWO_RACES = source_of("""__shared__ int s[64];
    s[T] = in[T];  // write
    out[T] = s[63 - T];  // read
    if (in[0]) out[64 + T] = s[T ^ 1];  // second read""")


def waiver(marker, source=TWO_RACES, kind="race"):
    return {"kind": kind, "at": f"gemm.cu:{line_of(source, marker)}", "reason": "it is known"}


@pytest.fixture(scope="module")
def racy():
    return RawKernel(TWO_RACES, "k", filename="kernels/gemm.cu")


@pytest.mark.parametrize("marker", ["// write", "// read"])
def test_a_waiver_matches_either_access_and_is_named_used_or_not(racy, marker):
    values, waive = arrays(), [waiver(marker), waiver("// second read")]
    used, unused = racy(1, 64, values, waive=waive, strict=True).warnings
    assert used.startswith(f"waived: race at {waive[0]['at']} (it is known)")
    assert unused.startswith(f"unused waiver: race at {waive[1]['at']}")
    assert values[1][0] == 63


@pytest.mark.parametrize(
    ("waive", "line"),
    [
        (waiver("// read"), "// second read"),
        (waiver("// read", kind="uninitialized"), "// read"),
        (waiver("// read") | {"at": waiver("// read")["at"][1:]}, "// read"),
    ],
)
def test_all_else_is_still_checked(racy, waive, line):
    with pytest.raises(KernelFault) as caught:
        racy(1, 64, (np.ones(64, np.int32), arrays()[1]), waive=[waive])
    assert caught.value.line == line_of(TWO_RACES, line)


def test_a_waived_write_does_not_hide_the_one_that_it_replaced():
    source = source_of("""if (T == 0) *out = 1;  // first
        __syncwarp(); if (T == 32) out[in[0]] = 2;  // second
        __syncwarp(); if (T == 33) in[1] = out[in[0]];  // read""")
    with pytest.raises(KernelFault, match=f"gemm.cu:{line_of(source, '// first')} "):
        RawKernel(source, "k", filename="gemm.cu")(1, 64, arrays(), waive=[waiver("// second", source)])


def test_each_call_has_its_own_waivers_and_sums_merge_them(racy):
    waive = [waiver("// write")]
    with pytest.raises(KernelFault) as caught:
        racy.run_many([Call(1, 64, arrays(), waive=waive), Call(1, 64, arrays())])
    assert caught.value.call == 1
    unused = kernel_of("out[T] = 1;")(1, 64, arrays(), waive=waive)
    (warning,) = (unused + racy(1, 64, arrays(), waive=waive)).warnings
    assert warning.startswith("waived")


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("uninitialized", "__shared__ int s[64]; if (T) s[T] = 1; __syncthreads(); out[T] = s[in[T]];"),
        ("deadlock", "if (T < 16) __syncthreads(); out[T] = 1;"),
    ],
)
def test_other_kinds_can_be_waived(kind, body):
    source = source_of(body + "  // here")
    counters = RawKernel(source, "k", filename="gemm.cu")(
        1, 64, arrays(), waive=[waiver("// here", source, kind)]
    )
    assert counters.warnings[0].startswith(f"waived: {kind}")


def test_a_fault_that_the_kernel_cannot_run_on_from_says_that_its_waiver_does_not_apply():
    source = source_of("out[T + 1024] = 1;  // here")
    with pytest.raises(KernelFault, match="waiver does not apply"):
        RawKernel(source, "k", filename="gemm.cu")(
            1, 1, arrays(), waive=[waiver("// here", source, "out_of_bounds")]
        )


@pytest.mark.parametrize(
    ("waive", "text"),
    [
        (waiver("// read"), "must be a list"),
        ([{"kind": "race", "at": "gemm.cu:4"}], "has the keys"),
        ([waiver("// read", kind="races")], "kind is one of"),
        ([waiver("// read") | {"at": "gemm.cu"}], "a file and a line"),
        ([waiver("// read") | {"reason": " "}], "needs a reason"),
    ],
)
def test_a_malformed_waiver_is_refused(racy, waive, text):
    with pytest.raises(InputError, match=text):
        racy(1, 64, arrays(), waive=waive)
