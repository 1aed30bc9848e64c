"""Oracles from CUTLASS's headers, compiled by the nvcc of NVIDIA's wheels."""

import json
import subprocess
import tempfile
from functools import partial
from importlib import metadata
from pathlib import Path

import numpy as np

import tilesweep.emulator as emulator
from support.samples.case import Case, assert_equal, integers, product, unwritten
from tilesweep.compiler import cache

_PACKAGES = ("nvidia-cuda-nvcc", "nvidia-nvvm", "nvidia-cutlass")


def _run(command, folder):
    done = subprocess.run(list(map(str, command)), cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{command[0]} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


def _build(filename, arch, defines, host_arguments=None):
    """The `ptx`, the `cubin` and, given arguments for the file's `main`, what it `printed`."""
    source = Path(__file__).with_name(filename)
    flags = [
        f"-gencode=arch={arch.replace('sm', 'compute')},code={arch}",
        "-std=c++17",
        "-lineinfo",
        "-DNDEBUG",
    ]
    flags += ["--expt-relaxed-constexpr", "-DCUTLASS_ENABLE_DIRECT_CUDA_DRIVER_CALL"]
    flags += [f"-D{name}={value}" for name, value in defines.items()]
    key = cache.digest(source.read_text(), flags, host_arguments, list(map(metadata.version, _PACKAGES)))
    if (parts := cache.load(key)) is not None:
        return parts

    toolkit = metadata.distribution("nvidia-cuda-nvcc").locate_file("nvidia/cu13")
    cutlass = metadata.distribution("nvidia-cutlass").locate_file("cutlass_library/source")
    flags += [f"-I{cutlass}/include", f"-I{cutlass}/tools/util/include", f"-L{toolkit}/lib"]
    with tempfile.TemporaryDirectory() as folder:
        goal = ["-o", "host"] if host_arguments else ["-cubin"]
        _run([toolkit / "bin/nvcc", "--keep", *flags, *goal, source], folder)
        parts = {
            kind: next(Path(folder).glob(f"{source.stem}*.{kind}")).read_bytes() for kind in ("ptx", "cubin")
        }
        if host_arguments:
            parts["printed"] = _run(["./host", *host_arguments], folder).encode()
    cache.store(key, parts)
    return parts


def _operands(shape, b_layout, dtype, out):
    m, n, k = shape
    b = integers((k, n) if b_layout == "RowMajor" else (n, k), dtype, seed=1)
    return integers((m, k), dtype), b, unwritten((m, n), out)


def _check(b_layout, a, b, c, *_):
    assert_equal(c, product(a, b if b_layout == "RowMajor" else b.T))


def _case(name, arch, parts, **launch):
    return Case(name=name, entry="gemm", arch=arch, ptx=parts["ptx"].decode(), cubin=parts["cubin"], **launch)


def _ampere(name, element, dtype, b_layout, shape=(136, 80, 208)):
    size = np.dtype(dtype).itemsize
    accumulator, out = ("int", np.int32) if size == 1 else ("float", np.float32)
    defines = {"ELEMENT": element, "ACCUMULATOR": accumulator, "B_LAYOUT": b_layout}
    return _case(
        name,
        "sm_80",
        _build("cutlass_sm80.cu", "sm_80", defines | {"TILE_K": 64 // size, "MMA_K": 32 // size}),
        grid=(-(-shape[0] // 64), -(-shape[1] // 64)),
        block=(128,),
        arguments=lambda: (*_operands(shape, b_layout, dtype, out), *map(np.int32, shape)),
        check=partial(_check, b_layout),
    )


def _hopper(name, shape=(392, 232, 328), **defines):
    parts = _build("cutlass_sm90.cu", "sm_90a", defines, shape)
    *maps, launch = map(json.loads, parts["printed"].splitlines())
    params = bytes.fromhex(launch["params"])
    offsets = [params.index(f"tensor{operand}".encode()) for operand in range(3)]

    def arguments():
        operands = _operands(shape, defines["B_LAYOUT"], np.float16, np.float16)
        fields = {
            offsets[each["operand"]]: emulator.TensorMap(
                operands[each["operand"]].reshape(each["shape"]), tuple(each["box"]), swizzle=each["swizzle"]
            )
            for each in maps
        }
        return (emulator.Struct(params, fields),)

    def check(struct):
        _check(defines["B_LAYOUT"], *(struct.fields[offset].array[0] for offset in offsets))

    return _case(
        name,
        "sm_90a",
        parts,
        grid=tuple(launch["grid"]),
        block=(launch["threads"],),
        shared_bytes=launch["shared_bytes"],
        arguments=arguments,
        check=check,
    )


BUILDERS = {
    "cutlass_sm80_f16_nk": partial(
        _ampere, element="cutlass::half_t", dtype=np.float16, b_layout="ColumnMajor"
    ),
    "cutlass_sm80_f16_kn": partial(_ampere, element="cutlass::half_t", dtype=np.float16, b_layout="RowMajor"),
    "cutlass_sm80_tf32": partial(_ampere, element="float", dtype=np.float32, b_layout="ColumnMajor"),
    "cutlass_sm80_i8": partial(_ampere, element="int8_t", dtype=np.int8, b_layout="ColumnMajor"),
    # Two consumer warpgroups share each tile; B is multicast to a pair of blocks.
    "cutlass_sm90_cooperative": partial(
        _hopper,
        B_LAYOUT="ColumnMajor",
        TILE_M=128,
        CLUSTER_M=2,
        CLUSTER_N=1,
        MAINLOOP="KernelTmaWarpSpecializedCooperative",
        EPILOGUE="TmaWarpSpecializedCooperative",
    ),
    # Two consumer warpgroups take turns; A and B are both multicast, in a cluster of four.
    "cutlass_sm90_pingpong": partial(
        _hopper,
        B_LAYOUT="RowMajor",
        TILE_M=64,
        CLUSTER_M=2,
        CLUSTER_N=2,
        MAINLOOP="KernelTmaWarpSpecializedPingpong",
        EPILOGUE="TmaWarpSpecialized",
    ),
}
