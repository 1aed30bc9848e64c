"""mbarriers, TMA, wgmma and clusters. The oracles pin their layouts; these pin their faults."""

import numpy as np
import pytest

from support.emulation import arrays, check_twins, kernel_of
from tilesweep.emulator import Buffer, KernelFault, TensorMap
from tilesweep.errors import InputError

MACROS = r"""
struct __align__(64) Map { char bytes[128]; };
#define INIT(n) PTX("mbarrier.init.shared.b64 [%0], %1;" :: "r"(SHARED(&bar)), "r"(n))
#define ARRIVE() PTX("mbarrier.arrive.shared.b64 _, [%0];" :: "r"(SHARED(&bar)))
#define EXPECT(n) PTX("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" :: "r"(SHARED(&bar)), "r"(n))
#define WAIT(parity) PTX("{ .reg .pred p; L: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra L; }" \
  :: "r"(SHARED(&bar)), "r"(parity))
#define BULK(to, from, n) PTX("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes " \
  "[%0], [%1], %2, [%3];" :: "r"(SHARED(to)), "l"(from), "r"(n), "r"(SHARED(&bar)))
#define STORE(to, from, n) PTX("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" \
  "cp.async.bulk.commit_group;" :: "l"(to), "r"(SHARED(from)), "r"(n))
#define REDUCE(to, n) PTX("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.s32 [%0], [%1], %2;" \
  :: "l"(to), "r"(SHARED(s)), "r"(n))
#define SHARE(name, op, to, at) PTX(name ".shared::cluster.shared::cta.mbarrier::complete_tx::bytes" op \
  " [%0], [%1], 512, [%2];" :: "r"(to), "r"(SHARED(s)), "r"(at))
#define DRAIN() PTX("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::)
#define LOAD_BOX(x, y) PTX("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes " \
  "[%0], [%1, {%2, %3}], [%4];" :: "r"(SHARED(s)), "l"(&map), "r"(x), "r"(y), "r"(SHARED(&bar)))
#define PROXY() PTX("fence.proxy.async;" ::)
#define CLUSTER_SYNC() PTX("barrier.cluster.arrive; barrier.cluster.wait;" ::)
#define WGMMA() PTX("wgmma.mma_async.sync.aligned.m64n8k32.s32.s8.s8 {%0, %1, %2, %3}, %4, %4, 1;" \
  "wgmma.commit_group.sync.aligned;" : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3]) \
  : "l"(SHARED(s) >> 4 | 8 << 16 | 16ull << 32))
#define WGMMA_FENCE() PTX("wgmma.fence.sync.aligned;" ::)
#define WGMMA_WAIT() PTX("wgmma.wait_group.sync.aligned 0;" : "+r"(d[0]) :)
__shared__ __align__(1024) int s[512];
__shared__ long long bar;
"""
HOPPER = {"arch": "sm_90a", "before": MACROS}
READY = "if (T == 0) INIT(1);\n__syncthreads();"
ONES = "int d[4] = {}; for (int i = T; i < 512; i += 128) s[i] = 0x01010101;"
WITH_MAP = "const __grid_constant__ Map map, int* out"

TWINS = {
    "an mbarrier counts too few arrivals": (
        "race",
        """if (T == 0) INIT(127 FIX(+ 1)); __syncthreads();
        s[T] = in[T];  // other
        ARRIVE(); WAIT(0);
        out[T] = s[127 - T];  // fault""",
        np.arange(128)[::-1],
    ),
    "a tile lies over an mbarrier": (
        "uninitialized",
        """long long& bar = *(long long*)(s + 126 FIX(+ 2)); if (T == 0) INIT(128); __syncthreads();
        s[T] = in[T];  // other
        __syncthreads();
        ARRIVE();  // fault
        WAIT(0); out[T] = s[127 - T];""",
        np.arange(128)[::-1],
    ),
    "the source of a TMA load is updated in place": (
        "race",
        f"""{READY}
        if (T == 0) {{ EXPECT(512); BULK(s, out, 512); }}  // other
        FIX(WAIT(0); if (0)) __syncthreads();
        out[T] = T + 1;  // fault
        WAIT(0);""",
        1 + np.arange(128),
    ),
    "the source of a copy between shared arrays is reused": (
        "race",
        f"""s[T] = in[T]; PROXY(); {READY}
        if (T == 0) {{ EXPECT(512); SHARE("cp.async.bulk", "", SHARED(s + 128), SHARED(&bar)); }}  // other
        FIX(WAIT(0);) __syncthreads();
        s[T] = 0;  // fault
        WAIT(0); out[T] = s[128 + T];""",
        np.arange(128),
    ),
    "a bulk reduction is read before it lands": (
        "race",
        """s[T] = in[T]; PROXY(); __syncthreads();
        if (T == 0) REDUCE(out, 512);  // other
        DRAIN(); FIX(PTX("cp.async.bulk.wait_group 0;" ::);) __syncthreads();
        in[T] = out[T];  // fault""",
        np.arange(128),
    ),
    "TMA load not waited for": (
        "race",
        f"""{READY}
        if (T == 0) {{ EXPECT(512); BULK(s, in, 512); }}  // other
        FIX(WAIT(0);) __syncthreads();
        out[T] = s[T];  // fault""",
        np.arange(128),
    ),
    "wrong parity": (
        "race",
        f"""{READY}
        if (T == 0) {{ EXPECT(512); BULK(s, in, 512); }} __syncthreads(); WAIT(0); __syncthreads();
        if (T == 0) {{ EXPECT(1024 FIX(-512)); BULK(s, in + 128, 512); }}  // other
        __syncthreads(); WAIT(0 FIX(+1));
        out[T] = s[T];  // fault""",
        np.arange(128, 256),
    ),
    "too few bytes expected": (
        "race",
        f"""{READY}
        if (T == 0) {{ EXPECT(256 FIX(+256)); BULK(s, in, 256); BULK(s + 64, in + 64, 256); }}
        WAIT(0);
        out[T] = s[T];  // fault""",
        np.arange(128),
    ),
    "too many bytes expected": (
        "deadlock",
        f"""{READY}
        if (T == 0) {{ EXPECT(528 FIX(-16)); BULK(s, in, 512); }}
        WAIT(0);  // fault
        out[T] = s[T];""",
        np.arange(128),
    ),
    "stage refilled while it is read": (
        "race",
        f"""{READY}
        if (T == 0) {{ EXPECT(512); BULK(s, in, 512); }}
        WAIT(0); out[T] = s[T]; PROXY(); FIX(__syncthreads();)
        if (T == 0) {{ EXPECT(512); BULK(s, in + 1000 - 128, 512); }}  // fault
        WAIT(1);""",
        np.arange(128),
    ),
    "barrier used before its initialisation is visible": (
        "race",
        """if (T == 0) INIT(128);  // other
        FIX(__syncthreads();)
        ARRIVE();  // fault
        WAIT(0); out[T] = 1;""",
        [1] * 128,
    ),
    "barrier never initialised": (
        "uninitialized",
        """FIX(if (T == 0) INIT(128);) __syncthreads();
        ARRIVE();  // fault
        WAIT(0); out[T] = 1;""",
        [1] * 128,
    ),
    "one thread arrives for its warp": (
        "race",
        """if (T == 0) INIT(4); __syncthreads();
        s[T] = T;  // other
        FIX(__syncwarp();) if (T % 32 == 0) ARRIVE();
        WAIT(0); out[T] = s[127 - T];  // fault""",
        np.arange(128)[::-1],
    ),
    "cp.async tracked by an mbarrier": (
        "race",
        """if (T == 0) INIT(128); __syncthreads();
        PTX("cp.async.ca.shared.global [%0], [%1], 4;" :: "r"(SHARED(s + T)), "l"(in + T));  // other
        PTX("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" :: "r"(SHARED(&bar))); FIX(WAIT(0);)
        out[T] = s[127 - T];  // fault""",
        np.arange(128)[::-1],
    ),
    "TMA store without a proxy fence": (
        "race",
        """s[T] = T;  // other
        FIX(PROXY();) __syncthreads();
        if (T == 0) { STORE(out, s, 512); DRAIN(); }  // fault""",
        np.arange(128),
    ),
    "TMA store's source reused too soon": (
        "race",
        """s[T] = T; PROXY(); __syncthreads();
        if (T == 0) { STORE(out, s, 512); FIX(PTX("cp.async.bulk.wait_group.read 0;" ::);) }  // other
        __syncthreads();
        ((volatile int*)s)[T] = -1;  // fault""",
        np.arange(128),
    ),
    "bulk copy of a ragged size": (
        "misaligned",
        """s[T] = T; PROXY(); __syncthreads();
        if (T == 0) { STORE(out, s, in[504] FIX(+8)); DRAIN(); }  // fault""",
        np.arange(128),
    ),
    "wgmma without a proxy fence": (
        "race",
        f"""{ONES} FIX(PROXY();) __syncthreads(); WGMMA_FENCE();
        WGMMA();  // fault
        WGMMA_WAIT(); out[T] = d[0];""",
        [32] * 128,
    ),
    "wgmma without wgmma.fence": (
        "race",
        f"""{ONES} PROXY(); __syncthreads(); FIX(WGMMA_FENCE();)
        WGMMA();  // fault
        WGMMA_WAIT(); out[T] = d[0];""",
        [32] * 128,
    ),
    "accumulator read before the wait": (
        "race",
        f"""{ONES} PROXY(); __syncthreads(); WGMMA_FENCE();
        WGMMA();  // other
        FIX(WGMMA_WAIT();) out[T] = d[0];  // fault""",
        [32] * 128,
    ),
    "wgmma operand overwritten before the wait": (
        "race",
        f"""{ONES} PROXY(); __syncthreads(); WGMMA_FENCE();
        WGMMA();  // other
        FIX(WGMMA_WAIT();) __syncthreads(); s[T] = 0;  // fault
        WGMMA_WAIT(); out[T] = d[0];""",
        [32] * 128,
    ),
}


@pytest.mark.parametrize("name", TWINS)
def test_fault_is_found_and_its_twin_is_clean(name):
    kind, body, expected = TWINS[name]
    check_twins(kind, body, block=128, expected=expected, **HOPPER)


@pytest.mark.parametrize(
    ("body", "text"),
    [
        (
            """PROXY(); __syncthreads();
            if (T == 0) { STORE(out + 64 * B, s, 256); FIX(DRAIN();) }""",
            "its block exits while the cp.async.bulk",
        ),
        (
            """CLUSTER_SYNC(); out[64 * B + T] = *(int*)__cluster_map_shared_rank(s + T, 1 - B);
            FIX(CLUSTER_SYNC();)""",
            "its block can exit before the ld",
        ),
    ],
    ids=["a TMA store", "a peer's load"],
)
def test_a_block_must_outlast_every_use_of_its_shared_memory(body, text):
    def run(fix):
        kernel = kernel_of(f"s[T] = T; {body}", options=[fix], attributes="__cluster_dims__(2)", **HOPPER)
        kernel(2, 64, values := arrays())
        return values[1][:128]

    np.testing.assert_array_equal(run("-DFIX(...)=__VA_ARGS__"), np.arange(128) % 64)
    with pytest.raises(KernelFault, match=text):
        run("-DFIX(...)=")


@pytest.mark.parametrize("missing", ["before", "after"])
def test_another_blocks_shared_memory_needs_cluster_barriers(missing):
    syncs = dict.fromkeys(("before", "after"), "CLUSTER_SYNC();") | {missing: "FIX(CLUSTER_SYNC();)"}
    body = """s[T] = in[64 * B + T]; __syncthreads(); {before}
        if (B == 0) while (atomicAdd(in + 999, 1) < 3000);
        if (B == 0) out[T] = *(int*)__cluster_map_shared_rank(s + T, 1);  // fault
        {after}""".format(**syncs)
    check_twins("race", body, grid=2, expected=np.arange(64, 128), attributes="__cluster_dims__(2)", **HOPPER)


@pytest.mark.parametrize(("x", "y"), [(0, 0), (8, 3), (-4, -2), (16, 9)])
def test_box_is_padded_with_zeros_and_clipped_when_stored(x, y):
    body = f"""{READY} if (T == 0) {{ EXPECT(128); LOAD_BOX({x}, {y}); }} WAIT(0);
        out[T] = s[T]; s[T] = -1; PROXY(); __syncthreads();
        if (T == 0) PTX("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {{{x}, {y}}}], [%1];"
          :: "l"(&map), "r"(SHARED(s)));
        DRAIN();"""
    storage, out = np.arange(1, 61, dtype=np.int32).reshape(5, 12), np.zeros((4, 8), np.int32)
    padded, window = np.pad(storage[:, :11], 16), np.s_[16 + y : 20 + y, 16 + x : 24 + x]
    last_column = storage[:, 11].copy()
    kernel_of(body, parameters=WITH_MAP, **HOPPER)(1, 32, (TensorMap(storage[:, :11], (4, 8)), out))
    np.testing.assert_array_equal(out, padded[window])
    padded[window] = -1
    np.testing.assert_array_equal(storage, np.c_[padded[16:-16, 16:-16], last_column])


def test_map_that_claims_more_than_its_buffer_faults():
    body = f"{READY} if (T == 0) {{ EXPECT(128); LOAD_BOX(0, 0); }} WAIT(0);"
    short = TensorMap(Buffer(np.zeros(24, np.int32), "a"), (4, 8), shape=(4, 8), strides=(32, 4))
    with pytest.raises(KernelFault, match=r"out_of_bounds.* a \(96 bytes\) at offset 96"):
        kernel_of(body, parameters=WITH_MAP, **HOPPER)(1, 32, (short, None))


def test_bulk_reduction_adds_into_global_memory():
    body = """s[T] = T; PROXY(); __syncthreads();
        if (T == 0) REDUCE(out, 128);
        DRAIN();"""
    values, out = arrays(32)
    kernel_of(body, **HOPPER)(3, 32, (values, out))
    np.testing.assert_array_equal(out, 3 * values)


@pytest.mark.parametrize(
    "send",
    [
        'if (T == 0) SHARE("cp.reduce.async.bulk", ".add.s32", to, at);',
        """PTX("red.async.relaxed.cluster.shared::cluster.mbarrier::complete_tx::bytes.add.s32 "
          "[%0], %1, [%2];" :: "r"(to), "r"(s[T]), "r"(at));""",
    ],
)
def test_blocks_reduce_into_the_shared_memory_of_the_first(send):
    body = f"""s[T] = in[B * 128 + T]; PROXY(); {READY} if (T == 0 && B == 0) EXPECT(1024); CLUSTER_SYNC();
        unsigned to, at;
        PTX("mapa.shared::cluster.u32 %0, %2, 0; mapa.shared::cluster.u32 %1, %3, 0;"
          : "=r"(to), "=r"(at) : "r"(SHARED(s + T)), "r"(SHARED(&bar)));
        if (B) {{ {" ".join(send.split())} }}  // other
        CLUSTER_SYNC();
        if (!B) {{ FIX(WAIT(0);) out[T] = s[T]; }}  // fault
        CLUSTER_SYNC();"""
    expected, cluster = 3 * np.arange(128) + 384, "__cluster_dims__(3)"
    check_twins("race", body, grid=3, block=128, expected=expected, attributes=cluster, **HOPPER)


def test_async_store_reaches_the_next_block_of_a_launch_time_cluster():
    body = f"""{READY} if (T == 0) EXPECT(128); CLUSTER_SYNC();
        PTX("{{ .reg .b32 a, m; mapa.shared::cluster.u32 a, %0, %3; mapa.shared::cluster.u32 m, %2, %3;"
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [a], %1, [m]; }}"
          :: "r"(SHARED(s + T)), "r"(B), "r"(SHARED(&bar)), "r"((B + 1) % 2));
        WAIT(0); out[B * 32 + T] = s[31 - T]; CLUSTER_SYNC();"""
    values, out = arrays(128)
    assert kernel_of(body, **HOPPER)(4, 32, (values, out), cluster=2, blocks=[(3, 0, 0)]).blocks == 2
    np.testing.assert_array_equal(out, np.repeat([0, 0, 3, 2], 32))


@pytest.mark.parametrize(
    ("shape", "box", "swizzle", "text"),
    [
        ((8, 7), (8, 8), 0, "multiples of 16 bytes"),
        ((8, 8), (8, 4), 0, "not a multiple of 16"),
        ((512, 8), (257, 8), 0, "from 1 to 256"),
        ((8, 64), (8, 64), 64, "more than the swizzle"),
        ((8, 8), (8, 8), 16, "swizzle must be"),
        ((8, 8), (8,), 0, "same number of axes"),
        ((0, 8), (8, 8), 0, "each size"),
    ],
)
def test_tensor_map_enforces_the_drivers_limits(shape, box, swizzle, text):
    with pytest.raises(InputError, match=text):
        TensorMap(np.zeros(shape, np.float16), box, swizzle)
