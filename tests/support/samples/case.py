"""A compiled kernel with its launch, inputs and right answer, fit to run on any executor."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

import tilesweep.emulator as emulator
from tilesweep.compiler.nvrtc import compile_cuda


@dataclass(frozen=True)
class Launch:
    """What a kernel is given, and what it must make of it.

    `arguments()` makes the same new values at each call: NumPy arrays and scalars, and the
    emulator's `TensorMap` and `Struct`. `check(*arguments)`, after the launch, raises an
    AssertionError if an output is wrong.
    """

    grid: tuple[int, ...]
    block: tuple[int, ...]
    arguments: Callable[[], tuple]
    check: Callable[..., None]
    shared_bytes: int = 0  # dynamic


@dataclass(frozen=True, kw_only=True)
class Case(Launch):
    name: str
    entry: str
    arch: str
    ptx: str = field(repr=False)
    cubin: bytes = field(repr=False)


def nvrtc_case(name, source_file, entry, launch, options=(), arch="sm_80"):
    options = ["--device-int128", "--device-as-default-execution-space", *options]
    binary = compile_cuda(source_file.read_text(), arch=arch, options=options, filename=source_file.name)
    return Case(name=name, entry=entry, arch=arch, ptx=binary.ptx, cubin=binary.cubin, **vars(launch))


def emulate(case):
    """Runs the case with every check on, and returns its arguments as the kernel left them."""
    arguments = case.arguments()
    kernel = emulator.RawKernel.from_ptx(case.ptx, case.entry)
    kernel(case.grid, case.block, arguments, shared_mem=case.shared_bytes)
    return arguments


def normal(shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def integers(shape, dtype=np.int32, low=-4, high=5, seed=0):
    """By default small enough that any order of summation gives exactly the same products."""
    return np.random.default_rng(seed).integers(low, high, shape).astype(dtype)


def unwritten(shape, dtype=np.float32):
    """An output whose bits are all set: NaN for a float, so that a missed element shows."""
    output = np.empty(shape, dtype)
    output.view(np.uint8).fill(0xFF)
    return output


def assert_equal(actual, expected):
    np.testing.assert_array_equal(actual, np.asarray(expected).astype(actual.dtype), strict=True)


def assert_close(actual, expected, tolerance=1e-5):
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance / 10, equal_nan=False)


def product(a, b):
    return a.astype(np.float64) @ b.astype(np.float64)


def mapping(grid, block, make_input, reference, *scalars, tolerance=None, shared_bytes=0):
    """The launch of a kernel `(input, output, int scalars...)`. The output is like `reference(input)`."""
    expected = reference(make_input())

    def arguments():
        dtype = make_input().dtype if tolerance else expected.dtype
        return make_input(), unwritten(expected.shape, dtype), *map(np.int32, scalars)

    def check(_, output, *__):
        if tolerance:
            assert_close(output, expected, tolerance)
        else:
            assert_equal(output, expected)

    return Launch(grid, block, arguments, check, shared_bytes)
