"""Races in shared and global memory, and missing waits and fences."""

import numpy as np
import pytest

from support.emulation import arrays, check_twins, kernel_of
from tilesweep.emulator import KernelFault

COPY = 'PTX("cp.async.ca.shared.global [%0], [%1], 4;" :: "r"(SHARED(s + {0})), "l"(in + {0}));'
COMMIT = 'PTX("cp.async.commit_group;" ::);'

RACES = {
    "the last of many atomics does not stand for the others": (
        """__shared__ int sum;
        if (T == 0) sum = 0; __syncthreads();
        atomicAdd(&sum, in[T]);  // other
        __syncwarp(); FIX(__syncthreads();)
        if (T == 63) out[0] = sum;  // fault""",
    ),
    "a barrier that counts one warp does not order two": (
        """__shared__ int s[64];
        s[T] = in[T];  // other
        PTX("bar.sync 1, %0;" :: "n"(32 FIX(* 2)));
        out[T] = s[63 - T];  // fault""",
    ),
    "read after write": (
        """__shared__ int s[64];
        s[T] = in[T];  // other
        FIX(__syncthreads();)
        out[T] = s[63 - T];  // fault""",
        "thread (0, 0, 0): its read",
        "at offset 252",
        "thread (63, 0, 0)",
    ),
    "write after read": (
        """__shared__ int s[64]; int sum = 0;
        #pragma unroll 1
        for (int i = 0; i < 3; ++i) {
          s[T] = in[T + i];  // fault
          __syncthreads();
          sum += s[63 - T];  // other
          FIX(__syncthreads();)
        }
        out[T] = sum;""",
    ),
    "the reader runs first": (
        """__shared__ int p[2];
        if (T == 0) FIX(if (0)) out[0] = p[in[0]];  // other
        if (T == 63) p[in[0]] = 1;  // fault""",
    ),
    "one of many readers": (
        """__shared__ int s[1];
        if (T == 0) s[0] = 1;
        __syncthreads();
        out[T] = s[in[0]];  // other
        FIX(__syncthreads();)
        if (T == 0) s[in[0]] = 2;  // fault""",
    ),
    "within a warp": (
        """__shared__ int s[64];
        s[T] = in[T]; __syncwarp();
        int x = s[T ^ 1];  // other
        x += s[T + in[0]];
        FIX(__syncwarp();)
        s[T] = x;  // fault
        __syncwarp(); out[T] = s[T ^ 2];""",
    ),
    "a warp barrier does not order two warps": (
        """__shared__ int s[64];
        s[T] = in[T];  // other
        __syncwarp(); FIX(__syncthreads();)
        out[T] = s[T ^ 32];  // fault""",
    ),
    "two writers in one instruction": (
        "out[T / (2 FIX(-1))] = T;  // fault",
        "thread (1, 0, 0)",
        "thread (0, 0, 0)",
    ),
    "neighbouring bytes": (
        """((char*)out)[T] = T;  // other
        in[T] = ((volatile char*)out)[T + (T == 5) FIX(* 0)];  // fault""",
        "thread (5, 0, 0)",
        "at offset 6",
    ),
    "a plain read of atomic sums": (
        """atomicAdd(in + (T & 1), 1);  // other
        FIX(__syncthreads();)
        out[T] = in[0];  // fault""",
    ),
    "a named barrier that leaves a warp out": (
        """__shared__ int s[64];
        if (T < 32) {
          s[T] = in[T];  // other
          FIX(PTX("bar.arrive 1, 64;" ::);)
        } else {
          PTX("bar.sync 1, %0;" :: "n"(32 FIX(+32)));
          while (atomicAdd(in + 100, 1) < 1000);
          out[T] = s[T - 32];  // fault
        }""",
    ),
    "cp.async without a wait": (
        f"""__shared__ int s[64];
        {COPY.format("T")}  // other
        FIX(PTX("cp.async.wait_all;" ::);) __syncthreads();
        out[T] = s[T];  // fault""",
        "no wait",
    ),
    "cp.async waits for too few groups": (
        f"""__shared__ int s[128];
        {COPY.format("T")} {COMMIT}  // other
        {COPY.format("T + 64")} {COMMIT}
        PTX("cp.async.wait_group %0;" :: "n"(2 FIX(-1)));
        out[T] = s[T];  // fault""",
    ),
    "cp.async never committed": (
        f"""__shared__ int s[64];
        {COPY.format("T")} FIX({COMMIT})  // other
        PTX("cp.async.wait_group 0;" ::);
        out[T] = s[T];  // fault""",
    ),
    "cp.async waited for after the barrier": (
        f"""__shared__ int s[64];
        {COPY.format("T")} __syncthreads();  // other
        PTX("cp.async.wait_all;" ::); FIX(__syncthreads();)
        out[T] = s[63 - T];  // fault""",
    ),
}


@pytest.mark.parametrize("name", RACES)
def test_race_is_found_and_its_twin_is_clean(name):
    check_twins("race", *RACES[name])


# With 20 blocks of 1,024 threads, the first and the last run in different batches.
@pytest.mark.parametrize(("grid", "block"), [(2, 32), (20, 1024)])
def test_blocks_race_whatever_their_barriers(grid, block):
    body = """if (B == 0 && T == 0) out[1] = in[0];  // other
        __syncthreads();
        if (B == gridDim.x - 1 && T == 0) in[FIX(1 +) 0] = 7;  // fault"""
    check_twins("race", body, f"block ({grid - 1}, 0, 0)", "block (0, 0, 0)", grid=grid, block=block)


@pytest.mark.parametrize(("grid", "block"), [(4, 64), (20, 1024)])
@pytest.mark.parametrize("missing", ["release", "barrier", "acquire", "scope"])
def test_last_block_pattern_needs_each_of_its_parts(missing, grid, block):
    parts = {"release": "__threadfence();", "barrier": "__syncthreads();", "acquire": "__threadfence();"}
    parts["release" if missing == "scope" else missing] = (
        "__threadfence_block(); FIX(__threadfence();)" if missing == "scope" else f"FIX({parts[missing]})"
    )
    body = """__shared__ bool last;
        if (T < 32) in[1 + B * 32 + T] = B + in[1 + B * 32 + T] / 9999;  // other
        {release} {barrier}
        if (T == 0) last = atomicAdd(in, 1) == gridDim.x - 1;
        __syncthreads();
        if (!last || T >= 32) return;
        {acquire}
        for (int b = 0; b < gridDim.x; ++b) out[T] += in[1 + b * 32 + T];  // fault""".format(**parts)
    check_twins("race", body, "fence", grid=grid, block=block, expected=[sum(range(grid))] * 32)


@pytest.mark.parametrize(("grid", "block"), [(3, 64), (20, 1024)])
def test_the_usual_last_block_reduction_needs_only_its_first_fence(grid, block):
    body = """__shared__ bool last;
        if (T == 0) in[1 + B] = B;  // other
        FIX(__threadfence();)
        if (T == 0) last = atomicInc((unsigned*)in, gridDim.x) == gridDim.x - 1;
        __syncthreads();
        if (last && T < gridDim.x) out[T] = in[1 + T];  // fault
        if (last && T == 0) *in = 0;"""
    check_twins("race", body, "fence", grid=grid, block=block, expected=np.arange(grid))


def test_blocks_in_different_batches_can_wait_for_each_other():
    kernel = kernel_of("""if (T == 0) { out[B] = B; __threadfence(); atomicAdd(in, 1);
          while (*(volatile int*)in < gridDim.x);
          __threadfence(); }
        __syncthreads();
        if (T == 1) out[100 + B] = out[gridDim.x - 1 - B];""")
    values, out = arrays()
    kernel(20, 1024, (values, out))
    np.testing.assert_array_equal(out[100:120], np.arange(20)[::-1])


def test_threads_may_all_write_one_value_and_read_it_back():
    kernel = kernel_of("__shared__ int s[2]; s[in[0]] = 9; out[T] = s[in[1] - 1]; in[99] = 4;")
    values, out = arrays()
    kernel(2, 64, (values, out), blocks=[(1, 0, 0)])
    assert (out[:64] == 9).all()


def test_aliased_arguments_race_and_the_check_can_be_turned_off():
    shift, (values, _) = kernel_of("out[T] = in[T];"), arrays()
    with pytest.raises(KernelFault, match="race"):
        shift(1, 64, (values[1:], values))
    shift(1, 64, (values[1:], values), check_races=False)
    assert values[63] == 64


def test_two_instructions_may_write_one_value_but_not_two():
    body = """if (T == 0) out[0] = 5;  // other
        __syncwarp();
        if (T == 40) out[in[0]] = 4 FIX(+1);  // fault"""
    check_twins("race", body, "its write", expected=[5])


CAS_LOOPS = {
    "the programming guide's": """int old = *top, assumed;
        do { assumed = old; old = atomicCAS(top, assumed, assumed + 1); } while (assumed != old);""",
    "through a float": """float old = *(float*)top;
        for (int guess = __float_as_int(old), seen; (seen = atomicCAS(top, guess, guess + 1)) != guess;)
          guess = seen;""",
}


@pytest.mark.parametrize("loop", CAS_LOOPS)
def test_the_load_that_starts_a_cas_loop_is_no_race(loop):
    values = arrays()
    kernel_of(f"int* top = out; {CAS_LOOPS[loop]}")(2, 40, values)
    assert values[1][0] == 80


def test_cudas_own_cas_loop_for_bf16_is_no_race():
    values, add = arrays(), "atomicAdd((__nv_bfloat162*)out, __floats2bfloat162_rn(0, 1));"
    kernel_of(add, before="#include <cuda_bf16.h>")(2, 64, values)
    assert values[1].view(np.float32)[0] == 128


def test_a_cas_loop_still_races_with_a_plain_store_and_other_loads_with_it():
    loop = "int* top = out;" + CAS_LOOPS["the programming guide's"]
    for rival in ("if (T == 0) *out = 7;", "in[T] = *out; __threadfence_block();"):
        with pytest.raises(KernelFault, match="race"):
            kernel_of(f"{rival} {loop}")(1, 64, arrays())


@pytest.mark.parametrize(
    ("kind", "operands", "text"),
    [
        ("race", '"r"(1 FIX(+ T / 64)), "r"(64)', "128 threads reach barrier 1 at once"),
        ("race", '"r"(1), "r"(T < 64 FIX(|| 1) ? 128 : 96)', "96 threads, while others give it 128"),
        ("illegal", '"r"(1), "r"(in[120] FIX(+ 8))', "multiple of 32, not 120"),
    ],
)
def test_a_named_barrier_counts_the_threads_that_use_it(kind, operands, text):
    check_twins(kind, f'PTX("bar.sync %0, %1;" :: {operands});  // fault', text, block=128)


def test_the_last_block_needs_a_fence_to_read_what_atomics_summed():
    body = """__shared__ bool last;
        atomicAdd(out + T, B);  // other
        FIX(__threadfence();) __syncthreads();
        if (T == 0) last = atomicAdd(in, 1) == 3;
        __syncthreads();
        if (last) out[T] *= 2;  // fault
        if (last && T == 0) *in = 0;"""
    check_twins("race", body, grid=4, expected=np.full(64, 12))


def test_a_warp_learns_from_the_flags_that_its_lanes_read_and_from_no_others():
    body = """volatile int* flags = in + 64;
        if (B < 4) { if (T == 0) {
          out[8 + B] = B + 1;  // other
          __threadfence(); flags[B] = -1;
        } return; }
        while (flags[T / 32 * 2 + T % 2] >= 0);
        __threadfence(); __syncwarp();
        if (T % 32 == 0) out[T / 32] = out[9 + (T / 32 ^ 1 FIX(^ 1)) * 2];  // fault"""
    check_twins("race", body, grid=5, expected=[2, 4])
