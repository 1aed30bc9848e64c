"""What only a binary can say of its launches."""

import functools
from dataclasses import replace

from tilesweep.compiler.binary import Binaries, CudaBinary
from tilesweep.emulator import Parameter, parameters
from tilesweep.errors import Rejected
from tilesweep.spec.arithmetic import round_up
from tilesweep.spec.buffers import POINTER_BYTES, Argument, Pointer, Scalar, StructOf, TensorMapOf, size_of
from tilesweep.spec.schedule import Command, Launch, Schedule

_parameters = functools.lru_cache(maxsize=64)(parameters)


def completed(schedule: Schedule, binaries: Binaries) -> Schedule:
    """As it is launched. A schedule that is complete stays as it is."""
    buffers = dict(schedule.by_name)

    def complete(command: Command) -> Command:
        if not isinstance(command, Launch) or not isinstance(binary := binaries[command.program], CudaBinary):
            return command
        if launch := binary.launch:
            buffers.update({spec.name: spec for spec in binary.scratch})
            return replace(launch, program=command.program, dependent=launch.dependent or command.dependent)
        if all(isinstance(argument, Pointer | Scalar) for argument in command.args):
            return command
        declared = _parameters(binary.ptx, binary.lowered[command.entry])
        if len(declared) != len(command.args):  # `check_arguments` says so
            return command
        return replace(command, args=tuple(map(_as_asked, command.args, declared)))

    waves = tuple(tuple(tuple(map(complete, branch)) for branch in wave) for wave in schedule.waves)
    return replace(schedule, buffers=tuple(buffers.values()), waves=waves)


def _as_asked(argument: Argument, parameter: Parameter) -> Argument:
    if isinstance(argument, TensorMapOf) and parameter.size == POINTER_BYTES:
        return StructOf((argument,), by_pointer=True)
    if isinstance(argument, StructOf) and not argument.by_pointer:
        # The parameter's alignment shows which headers were used, and pads the end as an alignas would.
        fitted = replace(argument, map_alignment=64 if parameter.alignment == 64 else 128)
        if round_up(fitted.layout().size, parameter.alignment) == parameter.size:
            return replace(fitted, alignment=max(fitted.alignment, parameter.alignment))
    return argument


def check_arguments(launch: Launch, binary: CudaBinary) -> None:
    """Nothing checks a launch's arguments on a GPU, where a mismatch reads as garbage."""
    declared = _parameters(binary.ptx, binary.lowered[launch.entry])
    if len(declared) != len(launch.args):
        raise Rejected(f"{launch.entry} takes {len(declared)} arguments, but args has {len(launch.args)}")
    for place, (parameter, argument) in enumerate(zip(declared, launch.args, strict=True), start=1):
        (what, is_float), size = _describe(argument), size_of(argument)
        kind = parameter.type.lstrip(".")[0]
        if size != parameter.size or (kind in "fus" and is_float != (kind == "f")):
            raise Rejected(
                f"argument {place} of {launch.entry} is {what}, but its parameter is "
                f"{parameter.size} bytes of {parameter.type.lstrip('.')}"
            )


def _describe(argument: Argument) -> tuple[str, bool]:
    if isinstance(argument, Scalar):
        return f"the {argument.dtype} {argument.value}", argument.dtype.startswith("float")
    if isinstance(argument, Pointer):
        return f"a pointer ({argument.buffer or 'null'})", False
    if isinstance(argument, StructOf):
        return "a pointer" if argument.by_pointer else f"a struct of {size_of(argument)} bytes", False
    return "a tensor map", False
