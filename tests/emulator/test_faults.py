"""Bounds, alignment, initialisation and liveness. Each faulty kernel has a right twin."""

import numpy as np
import pytest

from support.emulation import arrays, check_twins, kernel_of
from tilesweep.emulator import Buffer, KernelFault, RawKernel

TWINS = {
    "global read past the end": (
        "out_of_bounds",
        "out[T] = in[961 FIX(-1) + T];  // fault",
        "block (0, 0, 0), thread (63, 0, 0)",
        "argument 0 (4096 bytes) at offset 4096",
    ),
    "global write before the start": (
        "out_of_bounds",
        "out[T - 1 FIX(+1)] = 1;  // fault",
        "thread (0, 0, 0)",
        "argument 1 (4096 bytes) at offset -4",
    ),
    "a read that is then discarded": (
        "out_of_bounds",
        """int x = ((volatile int*)in)[FIX(T == 63 ? 0 :) T + 961];  // fault
        if (T < 63) out[T] = x;""",
        "thread (63, 0, 0)",
    ),
    "one shared array into the next": (
        "out_of_bounds",
        """__shared__ int a[64], b[64];
        a[T] = b[T] = T; __syncthreads();
        out[T] = a[T + 1 FIX(-1)] + b[63 - T];  // fault""",
        "thread (63, 0, 0)",
        "(256 bytes) at offset 256",
    ),
    "local array": (
        "out_of_bounds",
        """int a[64];
        for (int i = 0; i < 64; ++i) a[i] = in[i];
        out[T] = a[in[T] + 1 FIX(-1)];  // fault""",
        "thread (63, 0, 0)",
        "local",
    ),
    "wide global load": (
        "misaligned",
        """int4 v = *(int4*)(in + T * (2 FIX(+2)));  // fault
        out[T] = v.x + v.y + v.z + v.w;""",
        "thread (1, 0, 0)",
        "at offset 8 is not 16-byte aligned",
    ),
    "wide shared store": (
        "misaligned",
        """__shared__ long long s[65];
        *(long long*)((int*)s + 2 * T + 1 FIX(-1)) = T;  // fault
        __syncthreads(); out[T] = s[63 - T];""",
        "8-byte",
    ),
    "shared memory never written": (
        "uninitialized",
        """__shared__ int s[64];
        if (T < 63 FIX(+1)) s[T] = T;
        __syncthreads();
        out[T] = s[63 - T];  // fault""",
        "thread (0, 0, 0)",
        "at offset 252",
        "argument 1 (4096 bytes) at offset 0 depends",
    ),
    "one byte of a word": (
        "uninitialized",
        """__shared__ int s[64];
        for (int i = 0; i < 3 FIX(+1); ++i) ((volatile char*)s)[4 * T + i] = 1;
        __syncthreads();
        out[T] = s[63 - T];  // fault""",
        "at offset 255",
    ),
    "garbage times zero": (
        "uninitialized",
        """__shared__ float s[64];
        if (T < 63 FIX(+1)) s[T] = T;
        __syncthreads();
        ((float*)out)[T] = s[63 - T] * in[0];  // fault""",
    ),
    "garbage as an index": (
        "uninitialized",
        """__shared__ int s[64];
        if (T < 63 FIX(+1)) s[T] = T;
        __syncthreads();
        int i = s[63 - T];  // fault
        out[T] = in[i];""",
        "out_of_bounds",
    ),
    "histogram never zeroed": (
        "uninitialized",
        """__shared__ int s[64];
        FIX(s[T] = 0; __syncthreads();)
        atomicAdd(s + in[T], 1);  // fault
        __syncthreads(); out[T] = s[T];""",
    ),
    "local memory never written": (
        "uninitialized",
        """int a[64];
        for (int i = 0; i < in[63] FIX(+1); ++i) a[i] = in[i];
        out[T] = a[in[T]];  // fault""",
        "thread (63, 0, 0)",
    ),
    "barrier that waits for too many": (
        "deadlock",
        'asm volatile("bar.sync 1, %0;" :: "n"(96 FIX(-32)));  // fault',
        "barrier 1, which only 64 of 96 threads reach",
    ),
    "shuffle without its members": (
        "deadlock",
        """int x = in[T];
        if (T < 16) x = __shfl_xor_sync(FIX(0xffff &) ~0u, x, 1);  // fault
        __syncthreads(); out[T] = x;""",
        "lanes 0xffff0000",
    ),
    "lane outside its own mask": (
        "deadlock",
        "out[T] = __shfl_sync(FIX(~0u |) 0xffff, T, 0);  // fault",
        "thread (16, 0, 0)",
    ),
    "endless loop": (
        "timeout",
        "for (int i = T; in[i & 63] != 1 || T < 9; i += 2 FIX(-1)) FIX(break); // fault",
    ),
    "flag that is never set": (
        "timeout",
        """FIX(if (T == 63) atomicExch(out, 1);)
        if (T == 0) while (!*(volatile int*)out);  // fault""",
        "thread (0, 0, 0)",
    ),
    "trap": ("trap", "if (in[T] == 5 FIX(+99)) __trap();  // fault", "thread (5, 0, 0)"),
    "assertion": ("trap", "assert(in[T] != 7 FIX(+99));  // fault", "thread (7, 0, 0)", "] != 7"),
}


@pytest.mark.parametrize("name", TWINS)
def test_fault_is_found_and_its_twin_is_clean(name):
    check_twins(*TWINS[name])


def test_garbage_that_is_discarded_is_no_fault_and_the_launch_takes_effect_once(capsys):
    kernel = kernel_of("""__shared__ int s[64];
        if (T < 32) s[T] = T;
        __syncthreads();
        int x = ((volatile int*)s)[T];
        out[T] += T < 32 ? x : -1;
        if (T == 0) printf("once");""")
    values, out = arrays(64)
    assert kernel(1, 64, (values, out)).blocks == 1
    np.testing.assert_array_equal(out, np.where(values < 32, values, -1))
    assert capsys.readouterr().out == "once"


@pytest.mark.parametrize(
    ("pointer", "text"),
    [(None, "null pointer"), (np.frombuffer(bytes(256), np.int32), "read-only"), (np.zeros(0), "0 bytes")],
)
def test_store_through_a_bad_pointer(pointer, text):
    with pytest.raises(KernelFault, match=text) as caught:
        kernel_of("out[T] = 1;")(1, 32, (None, pointer))
    assert caught.value.kind == "out_of_bounds"


def test_buffer_remembers_what_earlier_launches_wrote():
    copy = kernel_of("out[T] = in[T];")
    values, out = arrays()
    workspace = Buffer(np.zeros(1024, np.int32), "workspace", initialized=False)
    copy(1, 300, (values, workspace))
    copy(1, 20, (values, workspace))
    assert workspace.written_bytes == 1200
    copy(1, 300, (workspace, out))
    with pytest.raises(KernelFault, match=r"thread \(300, 0, 0\).*workspace .* at offset 1200") as caught:
        copy(1, 301, (workspace, out))
    assert caught.value.kind == "uninitialized"


@pytest.mark.parametrize(
    "opcode", ["frobnicate.u32 r, r", "ld.global.magic.u32 r, [0]", "add.odd.u32 r, r, r"]
)
def test_unknown_instruction_is_named_once_it_is_reached(opcode):
    ptx = f".entry k() {{ .reg .b32 r; .reg .pred p;\nsetp.eq.u32 p, %tid.x, 40;\n@p {opcode};\n}}"
    kernel = RawKernel.from_ptx(ptx, "k")
    kernel(1, 40, ())
    with pytest.raises(KernelFault, match=rf"thread \(40, 0, 0\).*{opcode.split()[0]}") as caught:
        kernel(1, 41, ())
    assert (caught.value.kind, caught.value.file, caught.value.line) == ("unsupported", "<ptx>", 3)


def test_endless_recursion_overflows_the_stack():
    recurse = "__device__ __noinline__ int f(int* p, int n) { return n == *p ? 1 : p[f(p, n + 1) & 1] * 3; }"
    with pytest.raises(KernelFault, match="stack overflows"):
        kernel_of("out[T] = f(in, 1);", before=recurse)(1, 1, arrays())


@pytest.mark.slow
def test_default_step_limit_stops_an_endless_kernel():
    with pytest.raises(KernelFault) as caught:
        kernel_of("for (unsigned i = 0; i != in[1]; i += 2) out[T] = i;")(1, 32, arrays())
    assert caught.value.kind == "timeout"
