"""A found kernel as files, with what is left to fill in and the command that runs it."""

import os
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from tilesweep.errors import InputError
from tilesweep.files import read_source
from tilesweep.ops.catalog import builtin_ops
from tilesweep.registry.catalog import kernel_names
from tilesweep.starter import arguments, cuda, ptx, triton
from tilesweep.starter.found import MISSING, FoundKernel

_READERS: Mapping[str, tuple[Callable[[Path, str], list[FoundKernel]], str]] = {
    **dict.fromkeys((".cu", ".cuh"), (cuda.read_kernels, "__global__ function")),
    ".ptx": (ptx.read_kernels, ".entry"),
    ".py": (triton.read_kernels, "@triton.jit function"),
}
_REFERENCE = '''\
"""What {kernel} should compute."""


def reference({parameters}):
    """Takes NumPy arrays, floats as float64, and returns {returned}."""
    raise NotImplementedError("the reference in {file} is still to be written")
'''


@dataclass(frozen=True)
class Draft:
    files: dict[Path, str]
    to_fill: list[str]
    to_check: list[str]
    command: str


def find_kernels(path: Path) -> list[FoundKernel]:
    if path.suffix not in _READERS:
        raise InputError(f"{path} is not one of {', '.join(_READERS)}")
    read, what = _READERS[path.suffix]
    if not (kernels := read(path, read_source(path))):
        raise InputError(f"{path} defines no {what}")
    return kernels


def option_names(kernels: list[FoundKernel]) -> list[str]:
    """For `kernel=` and `op=`: distinct, and none that is built in."""
    reserved, names = {"auto", "custom", "matmul", *kernel_names(), *builtin_ops()}, list[str]()
    for index, kernel in enumerate(kernels, 1):
        name = "my_" * (kernel.name in reserved) + re.sub(r"\W", "_", kernel.name)
        names.append(name + f"_{index}" * (name in names))
    return names


def draft(kernel: FoundKernel, name: str, source: Path, folder: Path, matmul: bool | None) -> Draft:
    """With `matmul` None, the parameters decide."""
    is_matmul = arguments.is_matmul(kernel) if matmul is None else matmul
    guess = arguments.as_matmul(kernel) if is_matmul else arguments.as_new_op(kernel)
    chosen = [f"op={name}"] * (guess.op is not None) + [f"kernel={name}"]
    command = shlex.join(["tilesweep", "--config-dir", str(folder), *chosen, *guess.overrides])

    path = folder / "kernel" / f"{name}.yaml"
    config = {"defaults": ["custom"], "source": os.path.relpath(source.resolve(), path.parent.resolve())}
    keys = {"entry": kernel.entry, **kernel.keys, "grid": [MISSING] * kernel.grid_axes, "args": guess.args}
    passed = [(each.name, value) for each, value in zip(kernel.parameters, guess.args, strict=True)]
    blocks = f"blocks along {', '.join('xyz'[: kernel.grid_axes])}"
    notes = kernel.notes | {
        "grid": "; ".join(
            filter(None, (f'{blocks}, such as "ceil_div(SIZE, 128)"', kernel.notes.get("grid")))
        ),
        "args": ", ".join(name for name, value in passed if MISSING in str(value)),
        "zero_output": "it reads its output, which must then start as zeros",
    }
    tail = '# requires: ["SIZE % 128 == 0"]  # if it has no bounds checks: the sizes that it accepts\n'
    text = _yaml({**config, **keys, **guess.keys}, notes, [each.name for each in kernel.parameters])
    files = {path: f"# {command}\n{text}{tail}"}
    to_fill = [f"kernel.{key}: {notes[key]}" for key, value in keys.items() if MISSING in str(value)]
    guessed = [key for key in ("entry", "block") if key in notes and MISSING not in str(keys[key])]
    to_check = [*(f"kernel.{key}: {notes[key]}" for key in guessed), *guess.remarks]
    to_check.append("kernel.requires: the sizes that it accepts, if it has no bounds checks")

    if op := guess.op:
        stub = folder / "op" / f"{name}_reference.py"
        outputs = list(op["outputs"])
        files[stub.with_name(f"{name}.yaml")] = _yaml({**op, "reference": f"{stub.name}:reference"}, {})
        files[stub] = _REFERENCE.format(
            kernel=kernel.name,
            parameters=", ".join([*op["inputs"], *op.get("scalars", ())]),
            returned=outputs[0] if len(outputs) == 1 else f"a dict with {', '.join(outputs)}",
            file=stub.name,
        )
        for group in ("scalars", "inputs", "outputs"):
            if left := [key for key, value in op.get(group, {}).items() if MISSING in str(value)]:
                to_fill.append(f"op.{group}: {', '.join(left)}")
        to_fill.append(f"the reference, in {stub}")
        to_check.append(f"op.sizes, the shapes and types, and that the outputs are {', '.join(outputs)}")
        for known in (x for x in builtin_ops().values() if x.name in kernel.name.lower().replace("_", "")):
            names = ", ".join([*(each.name for each in known.tensors), *known.sizes._asdict()])
            to_check.append(
                f"op={known.name} is built in, with a reference; for it, kernel.args takes {names}"
            )
    return Draft(files, to_fill, to_check, command)


def _yaml(config: Mapping[str, Any], notes: Mapping[str, str], parameters: Sequence[str] = ()) -> str:
    """A key a line, but each tensor and each argument has its own."""

    def flow(value: Any) -> str:
        return yaml.safe_dump([value], default_flow_style=True, sort_keys=False, width=2**20).strip()[1:-1]

    lines = []
    for key, value in config.items():
        if key in ("inputs", "outputs") and value:
            lines += [f"{key}:", *(f"  {flow(name)}: {flow(each)}" for name, each in value.items())]
        elif key == "args" and value:
            lines += [
                "args:",
                *(f"  - {flow(x)}  # {name}" for x, name in zip(value, parameters, strict=True)),
            ]
        else:
            lines.append(f"{key}: {flow(value)}" + (f"  # {notes[key]}" if notes.get(key) else ""))
    return "\n".join([*lines, ""])
