"""What a failure may owe to the config rather than to the kernel."""

import re

from tilesweep.compiler.binary import Binary, CudaBinary
from tilesweep.spec.plan import Plan
from tilesweep.spec.types import DType

ZERO_OUTPUT_HINT = (
    "It passes if the output starts as zeros: for a kernel that adds to its output, "
    "or scales it by a beta of 0, set kernel.zero_output=true"
)
_NEAR_MISS = 30  # times the bound
_NARROW = {DType.F16: r"\.f16(x2)?\b", DType.BF16: r"\.bf16(x2)?\b"}


def precision_hint(plan: Plan, error_ratio: float) -> str:
    if plan.op.has_tiled_sums or not plan.precision.rounds_intermediates or error_ratio > _NEAR_MISS:
        return ""
    return (
        f"That is {error_ratio:.2g} times the bound: if the kernel is meant to work less exactly, "
        "state kernel.precision.accumulator, or a declared op's tolerance"
    )


def type_hint(plan: Plan, binary: Binary) -> str:
    """A pointer has no type in PTX, but the instructions show which floats the kernel was written for."""
    stated = {tensor.format for tensor in plan.op.tensors}
    if not isinstance(binary, CudaBinary) or not stated <= {DType.F32, DType.I32, *_NARROW}:
        return ""
    code = re.sub(r"//.*|\".*\"", "", binary.ptx)
    used = [dtype for dtype, pattern in _NARROW.items() if re.search(pattern, code)]
    moves_halves = re.search(r"\b(ld|st)\.global\S*\.[bus]16\b", code)
    narrow = [dtype for dtype in _NARROW if dtype in stated]
    if narrow and not set(narrow) & set(used) and (used or (not moves_halves and ".f32" in code)):
        given, likely = narrow[0], [*used, DType.F32][0]
    elif not narrow and DType.F32 in stated and used and moves_halves:
        given, likely = DType.F32, used[0]
    else:
        return ""
    config, group = plan.op.to_json(), plan.op.config_group
    key = f"{group}.dtype={likely}" if "dtype" in config else f"the dtype of the op's tensors to {likely}"
    return (
        f"The tensors are {given}, but the kernel's code works on {likely}: if its pointers do too, set {key}"
    )
