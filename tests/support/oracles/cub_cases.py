"""Oracles from CUB's headers, which come with tilesweep's own dependencies."""

from functools import partial
from pathlib import Path

import numpy as np

from support.samples import references
from support.samples.case import integers, mapping, normal, nvrtc_case

_launch = partial(mapping, (3,), (128,))


def _rows(dtype, high=1000):
    return partial(integers, (3, 512), dtype, -high, high)


def _stable_ranks(keys):
    return keys.argsort(stable=True).argsort().astype(np.int32)


_LAUNCHES = {
    "scan_raking": _launch(_rows(np.int32), references.scan),
    "scan_warps": _launch(_rows(np.int64, 2**50), references.scan),
    "scan_part_warps": _launch(partial(integers, (48, 8), np.float32), references.scan),
    "radix_sort": _launch(partial(normal, (3, 512)), np.sort),
    "merge_sort": _launch(_rows(np.int32), np.sort),
    "radix_rank": _launch(partial(integers, (3, 128), np.uint32, 0, 32), _stable_ranks),
    "sum_redux": _launch(_rows(np.int32), references.row_sums),
    "sum_shuffles": _launch(_rows(np.float64, 2**40), references.row_sums),
    "sum_raking": _launch(_rows(np.float32), references.row_sums),
    "histogram": mapping((1,), (128,), partial(integers, 512, np.uint8, 0, 256), references.byte_histogram),
}

BUILDERS = {
    f"cub_{entry}": partial(
        nvrtc_case, source_file=Path(__file__).with_name("cub.cu"), entry=entry, launch=launch
    )
    for entry, launch in _LAUNCHES.items()
}
