"""Running a plan on given operands, and holding it against the `gguf` package directly."""

import gguf
import numpy as np
import pytest

from support.kernels import check_shapes
from tilesweep.compiler.sass import opcodes
from tilesweep.executors.opening import open_backend
from tilesweep.formats.quantised import FORMATS
from tilesweep.ops.matmul.planes import REPACKED
from tilesweep.spec.case import Case, Fill
from tilesweep.stages.build import build, build_cuda
from tilesweep.validation.run import make_inputs, make_job


def each_format(*quick):
    """The formats of `gemv` and `mma` as parameters. Those not named are slow."""
    return [pytest.param(str(each), marks=[] if each in quick else pytest.mark.slow) for each in REPACKED]


def run_on(plan, a=None, b=None, regions=None):
    """The inputs and every buffer after a run. An operand that is not given is random."""
    inputs = make_inputs(Case(plan, regions=regions))
    for operand, given in ((inputs["a"], a), (inputs["b"], b)):
        if given is not None:
            operand[0] = given
    job = make_job(plan, build(plan), inputs, regions)
    open_backend("emulator").run([job])
    return inputs, job.arrays


def gguf_weights(blocks, fmt):
    """For a format that GGUF does not have, by our own reference."""
    if fmt.name not in gguf.GGMLQuantizationType.__members__:
        return FORMATS[fmt].decode(blocks).astype(np.float32).astype(np.float64)
    return gguf.dequantize(np.array(blocks), gguf.GGMLQuantizationType[fmt.name]).astype(np.float64)


def fast_path_counters(plan, wanted, shape):
    """Asserts that there is no local memory, that each opcode is used, and that banks do not conflict."""
    binary, entry = build_cuda(plan), plan.main_launch.entry
    resources, used = binary.resources(entry), opcodes(binary.cubin, entry)
    assert (resources.spill_bytes, resources.local_bytes) == (0, 0)
    assert [want for want in wanted if not any(opcode.startswith(want) for opcode in used)] == []
    counters = check_shapes(plan, [shape], [Fill.NORMAL]).counters[0][plan.main]
    assert counters.shared_wavefronts <= 1.05 * counters.shared_wavefronts_ideal
    return counters
