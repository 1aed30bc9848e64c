"""Ordinary CUDA kernels, of kinds that users bring, each with a NumPy reference."""

from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np

from support.samples import language_launches, references, synchronisation_launches
from support.samples.case import Launch, assert_equal, integers, mapping, normal, nvrtc_case, product


def _norm(reference, width, **options):
    return mapping((5,), (96,), partial(normal, (5, width)), reference, width, tolerance=1e-5, **options)


def _wmma(dtype, out, tile, b_layout, m=64, n=64, k=48):
    def arguments():
        b = integers((k, n) if b_layout == "kn" else (n, k), dtype, seed=1)
        return integers((m, k), dtype), b, integers((m, n), out, seed=2), np.int32(n), np.int32(k)

    def check(a, b, c, *_):
        assert_equal(c, 2 * product(a, b if b_layout == "kn" else b.T) + arguments()[2])

    return Launch((m // tile[0],), (32, n // tile[1]), arguments, check)


_LAUNCHES = {
    "reductions.cu": {
        "softmax": _norm(references.softmax, 333),
        "layer_norm": _norm(references.layer_norm, 333, shared_bytes=4 * 333),
        "rms_norm": _norm(references.rms_norm, 576),
        "tree_sum": mapping((7,), (256,), partial(integers, (7, 201)), references.row_sums, 201),
        "tree_scan": mapping(
            (3,), (128,), partial(integers, (3, 256)), references.scan, 256, shared_bytes=1024
        ),
        "shuffle_scan": mapping(
            (2,), (32, 3), partial(integers, (6, 77), np.int64, high=2**50), references.scan, 77
        ),
        "bitonic_sort": mapping((3,), (128,), partial(normal, (3, 128)), np.sort, shared_bytes=512),
    },
    "synchronisation.cu": synchronisation_launches.LAUNCHES,
    "language.cu": language_launches.LAUNCHES,
    "wmma.cu": {
        "wmma_f16": _wmma(np.float16, np.float32, (16, 16), "nk"),
        "wmma_f16_sums": _wmma(np.float16, np.float16, (32, 8), "kn"),
        "wmma_bf16": _wmma(ml_dtypes.bfloat16, np.float32, (8, 32), "kn"),
        "wmma_tf32": _wmma(np.float32, np.float32, (16, 16), "nk"),
        "wmma_i8": _wmma(np.int8, np.int32, (16, 16), "nk"),
    },
}

BUILDERS = {
    entry: partial(nvrtc_case, source_file=Path(__file__).with_name(filename), entry=entry, launch=launch)
    for filename, launches in _LAUNCHES.items()
    for entry, launch in launches.items()
}
BUILDERS["softmax_fast_math"] = partial(BUILDERS["softmax"], options=["--use_fast_math"])
BUILDERS["half_pairs_sm90"] = partial(BUILDERS["half_pairs"], arch="sm_90")
BUILDERS["bfloat_pairs_sm90"] = partial(BUILDERS["bfloat_pairs"], arch="sm_90")
BUILDERS["conversions_sm90"] = partial(BUILDERS["conversions"], arch="sm_90")
