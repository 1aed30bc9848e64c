"""Joining the files under `kernels/` into one source, which is what gets compiled, logged and exported."""

import functools
import posixpath
import re
from importlib import resources

from tilesweep.spec.epilogue import Constant, RoundingPolicy, Step
from tilesweep.spec.types import DType

_LOCAL_INCLUDE = re.compile(r'^#include "([^"]+)"\n', re.MULTILINE)


@functools.cache
def amalgamate(*paths: str) -> str:
    """These files, with each `#include "..."` replaced by its text the first time and dropped after."""
    seen: set[str] = set()

    def expand(path: str) -> str:
        if path in seen:
            return ""
        seen.add(path)
        text = resources.files("tilesweep.kernels").joinpath(path).read_text(encoding="utf-8")
        folder = posixpath.dirname(path)
        included = [expand(posixpath.normpath(f"{folder or '.'}/{n}")) for n in _LOCAL_INCLUDE.findall(text)]
        body = re.sub(r"\n{3,}", "\n\n", _LOCAL_INCLUDE.sub("", text).replace("#pragma once\n", ""))
        return "".join(included) + f"// ---- {path} ----\n{body}\n"

    return "".join(expand(path) for path in paths)


def step_call(step: Step, accumulator: DType, value: str, operands: list[str]) -> str:
    """The C expression that applies a step to `value`, through its definition in `steps.h`."""

    def literal(constant: Constant) -> str:
        if isinstance(constant, RoundingPolicy):
            return f"TIES_{constant.name}"
        return str(int(constant)) if accumulator.is_integer else f"{float(constant)!r}f"

    return f"{step.operation}_{accumulator}({', '.join([value, *operands, *map(literal, step.constants)])})"
