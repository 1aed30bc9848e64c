"""Sparse mma, and the ldmatrix and stmatrix of bytes, against the index of each element."""

import numpy as np
import pytest

from support.emulation import kernel_of
from tilesweep.emulator import KernelFault

PAIRS = np.array([(0, 1), (0, 2), (0, 3), (1, 2), (1, 3), (2, 3)])
SPARSE = """const int g = T / 4, t = T % 4; int d[4];
    PTX("mma.sp::ordered_metadata.sync.aligned." FORM " {%0, %1, %2, %3}, {%4, %5, %6, %7},"
        "{%8, %9, %10, %11}, {%12, %12, %12, %12}, %13, %14;"
        : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3])
        : "r"(a[g][t]), "r"(a[g + 8][t]), "r"(a[g][t + 4]), "r"(a[g + 8][t + 4]),
          "r"(b[g][t]), "r"(b[g][t + 4]), "r"(b[g][t + 8]), "r"(b[g][t + 12]), "r"(0), "r"(e[T]), "n"(PAIR));
    for (int i = 0; i < 4; ++i) out[g + i / 2 * 8][2 * t + i % 2] = d[i];"""


@pytest.mark.parametrize(
    ("form", "dtype", "result", "pair"),
    [
        ("m16n8k32.row.col.f32.f16.f16.f32", np.float16, np.float32, 1),
        ("m16n8k64.row.col.s32.s8.s8.s32", np.int8, np.int32, 0),
    ],
)
def test_sparse_mma(form, dtype, result, pair):
    rng, k = np.random.default_rng(0), 64 // np.dtype(dtype).itemsize
    a, b = (rng.integers(-4, 5, shape).astype(dtype) for shape in ((16, k // 2), (8, k)))
    kept, dense, metadata = rng.choice(PAIRS, (16, k // 4)), np.zeros((16, k)), np.zeros(32, np.uint32)
    for (row, chunk, i), index in np.ndenumerate(kept):
        dense[row, 4 * chunk + index] = a[row, 2 * chunk + i]
        if k == 32:
            thread, nibble = 2 * pair + chunk // 4, row // 8 * 4 + chunk % 4
        else:
            thread, nibble = chunk // 8 * 2 + row // 8, chunk % 8
        metadata[row % 8 * 4 + thread] |= int(index) << 4 * nibble + 2 * i
    kernel = kernel_of(
        SPARSE,
        before=f'#define FORM "{form}"\n#define PAIR {pair}',
        parameters="int (*a)[8], int (*b)[16], int* e, int (*out)[8]",
    )
    out = np.zeros((16, 8), result)
    kernel(1, 32, (a, b, metadata, out))
    np.testing.assert_array_equal(out, dense @ b.T)
    metadata[4 + 2 * pair] = metadata[4 + 2 * pair] >> 4 << 4 | 0b0001
    with pytest.raises(KernelFault, match=r"illegal.* row 1 .* 0b0001"):
        kernel(1, 32, (a, b, metadata, out))


def moved(instruction):
    """32 rows of 16 bytes in shared memory and two registers a lane, which start random, afterwards."""
    body = f"""__shared__ int4 s[32]; int2 r = registers[T]; s[T] = rows[T]; __syncwarp();
        PTX("{instruction};" : "+r"(r.x), "+r"(r.y) : "r"(SHARED(s + T)));
        __syncwarp(); registers[T] = r; rows[T] = s[T];"""
    rng = np.random.default_rng(0)
    rows, registers = (rng.integers(0, 256, shape, np.uint8) for shape in ((32, 16), (32, 2, 4)))
    kernel_of(body, "sm_100a", parameters="int4* rows, int2* registers")(1, 32, (rows, registers))
    return rows, registers


LANE, REGISTER, BYTE = np.indices((32, 2, 4))


def test_transposing_load_of_bytes():
    rows, registers = moved("ldmatrix.sync.aligned.m16n16.x1.trans.shared.b8 {%0, %1}, [%2]")
    np.testing.assert_array_equal(registers, rows[LANE % 4 * 4 + BYTE, REGISTER * 8 + LANE // 4])


def test_transposing_store_of_bytes():
    rows, registers = moved("stmatrix.sync.aligned.m16n8.x2.trans.shared.b8 [%2], {%0, %1}")
    row, column = REGISTER * 8 + LANE % 4 * 2 + BYTE % 2, BYTE // 2 * 8 + LANE // 4
    np.testing.assert_array_equal(registers, rows[row, column])


@pytest.mark.parametrize(("packing", "bits"), [("b4x16_p64", 4), ("b6x16_p32", 6)])
def test_load_gives_each_narrow_element_a_byte(packing, bits):
    rows, registers = moved(f"ldmatrix.sync.aligned.m8n16.x2.shared.b8x16.{packing} {{%0, %1}}, [%2]")
    codes = np.array(
        [[int.from_bytes(row, "little") >> bits * i & 2**bits - 1 for i in range(16)] for row in rows]
    )
    np.testing.assert_array_equal(registers, codes[REGISTER * 8 + LANE // 4, LANE % 4 * 4 + BYTE])
