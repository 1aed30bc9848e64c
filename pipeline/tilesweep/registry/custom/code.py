"""Planning a user's kernel, for any op."""

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tilesweep.compiler.defines import TOOLKIT_NAME
from tilesweep.compiler.includes import header_digests
from tilesweep.errors import InputError, Rejected
from tilesweep.files import read_source
from tilesweep.ops.matmul import Dense, Packing, Problem
from tilesweep.ops.matmul.planes import StoredBlocks
from tilesweep.ops.matmul.scaled import ScaledCodes
from tilesweep.registry.code import KernelCode, Space
from tilesweep.registry.cuda.rules import STORES
from tilesweep.registry.custom.arguments import Binder
from tilesweep.registry.custom.declaration import Declaration, read_declaration
from tilesweep.registry.custom.launches import LaunchPlanner, as_text, with_constants
from tilesweep.registry.custom.macros import MACROS, macro_values
from tilesweep.registry.custom.probing import Probe
from tilesweep.registry.custom.signatures import Signature, signature_of
from tilesweep.registry.dyn_kernel import DynKernel, ImplementationQuality
from tilesweep.registry.matmul import accepted_packings
from tilesweep.spec.buffers import Role
from tilesweep.spec.expressions import Number
from tilesweep.spec.load_width import LoadWidth
from tilesweep.spec.op import Op
from tilesweep.spec.plan import Plan, Precision
from tilesweep.spec.schedule import Schedule
from tilesweep.spec.settings import KEY_OF, TILING_KEYS, Choices, Settings
from tilesweep.spec.target import Gpu
from tilesweep.spec.tile_map import Sizes
from tilesweep.spec.types import DType, Layout, WeightFormat

_SPACE: Space = {
    "load_width": tuple(LoadWidth),
    "decisions.unroll_loop.factor": (1, 2, 4, 8),
    "decisions.predicate_branch": (False, True),
    "decisions.prefetch_memory.distance": (0, 1, 2, 3),
    "decisions.increase_occupancy.target_blocks": (1, 2, 3, 4),
    "decisions.switch_to_shared_memory": (False, True),
    "decisions.enable_split_k.k_slices": (1, 2, 4, 8),
}


def custom_kernel(config: Mapping[str, Any], home: Callable[[str], Path]) -> DynKernel:
    code = CustomCode(read_declaration(config, home))
    inputs = [dtype for dtype in DType if dtype is not DType.I32]
    pairs: list[tuple[Packing, Packing]] = [(Dense(t), Dense(t, layout)) for t in inputs for layout in Layout]
    pairs.append((Dense(DType.E4M3), ScaledCodes()))
    pairs += [(Dense(t), StoredBlocks(w)) for t in inputs for w in WeightFormat if w.is_quantised]
    kernel = DynKernel.new("custom", code, *pairs[0], ImplementationQuality.GENERIC)
    return kernel.with_packings(pairs).with_store(*STORES)


@dataclass(frozen=True, eq=False)
class CustomCode(KernelCode[Op]):
    declared: Declaration

    def computes(self, op: Op) -> bool:
        return True

    def taking(self, kernel: DynKernel, op: Op) -> "CustomCode":
        if isinstance(op, Problem):
            accepted_packings(kernel, op)
        elif self.declared.rounds_weights_to or self.declared.int8_activations:
            raise Rejected(f"kernel.precision.weights and .activations are for a matmul, not for {op.name}")
        return self

    def parameters(self) -> dict[str, Any]:
        declared = self.declared
        return {
            "source": declared.path.name,
            "entry": ",".join(launch.entry for launch in declared.launches),
            "defines": dict(declared.defines),
            "options": list(declared.options),
            "compiler": declared.compiler,
            "zero_output": declared.zero_output,
            "launch": "; ".join(as_text(launch) for launch in declared.launches),
            # Fingerprints hold all of this, so a key that is not used stays out.
            **({"variables": dict(declared.variables)} if declared.variables else {}),
            **({"arch": declared.arch} if declared.arch else {}),
        }

    def choose(self, op: Op, target: Gpu, settings: Settings) -> Choices:
        for key in (key for key in settings if MACROS[key] not in self._words):
            raise Rejected(
                f"{self.declared.path.name} cannot honour {key}: it never reads the macro {MACROS[key]}"
            )
        declared = self.declared
        defines = [*declared.defines, *(name for launch in declared.launches for name in launch.defines)]
        for name in (name for name in defines if name not in self._words):
            raise Rejected(f"kernel.defines.{name} would do nothing: {declared.path.name} never reads {name}")
        for name in (name for name in declared.variables if name not in self._config_words):
            raise Rejected(f"kernel.variables.{name} would do nothing: no expression or entry reads {name}")
        fields: dict[str, Any] = {name: settings[key] for name, key in KEY_OF.items() if key in settings}
        sizes = tuple((key, int(settings[key])) for key in TILING_KEYS if key in settings)
        return Choices(lone_sizes=sizes, **fields)

    def plan(self, kernel: DynKernel, op: Op, target: Gpu, choices: Choices) -> Plan:
        declared, signature = self.declared, signature_of(kernel, op)
        macros = self._macros(choices)
        for name in sorted(declared.variables.keys() & {"sms", *signature.names(op.sizes), *macros}):
            raise InputError(f"kernel.variables.{name} has the name of one of the op's sizes or scalars")

        def names_at(sizes: Sizes) -> dict[str, Number]:
            return self._names(signature, sizes, target, macros)

        def schedule_at(sizes: Sizes) -> Schedule:
            at = signature if sizes == op.sizes else signature_of(kernel, op.resized(sizes))
            return self._schedule(at, target, macros)

        # A tensor map takes only some sizes, as if `requires` said so.
        check = schedule_at if "tensor_map" in self._config_words else None
        probe = Probe(op.sizes, names_at, declared.requires, check)
        self._require(names_at(op.sizes))
        signature.require_used(self.parameters()["launch"])
        schedule = schedule_at(op.sizes)
        main = max(range(len(schedule.launches)), key=lambda at: signature.weight(schedule.launches[at]))
        precision = Precision(
            declared.accumulator or signature.accumulator,
            rounds_weights_to=declared.rounds_weights_to,
            int8_activations=declared.int8_activations,
            rounds_intermediates=True,
        )
        return signature.plan(
            probe,
            declared.launches[main].grid,
            f"{self.parameters()['launch']} {[*declared.defines.values(), *declared.variables.values()]}",
            kernel=kernel.name,
            target=target,
            choices=choices,
            schedule=schedule,
            main=main,
            precision=precision,
            hooks=declared.hooks,
            waivers=declared.waivers,
        )

    def reschedule(self, kernel: DynKernel, plan: Plan, op: Op) -> Schedule:
        """It takes whatever `requires` allows."""
        signature, macros = signature_of(kernel, op), self._macros(plan.choices)
        self._require(self._names(signature, op.sizes, plan.gpu, macros))
        return self._schedule(signature, plan.gpu, macros)

    def _require(self, names: Mapping[str, Number]) -> None:
        for failed in (each for each in self.declared.requires if not each.value(names)):
            raise Rejected(f"the kernel requires `{failed.text}`, which fails{failed.given(names)}")

    def _names(
        self, signature: Signature[Any], sizes: Sizes, target: Gpu, macros: Mapping[str, int]
    ) -> dict[str, Number]:
        return with_constants({"sms": target.sms, **signature.names(sizes), **macros}, self.declared)

    def _schedule(self, at: Signature[Any], target: Gpu, macros: Mapping[str, int]) -> Schedule:
        declared, names = self.declared, self._names(at, at.op.sizes, target, macros)
        buffers = [
            replace(x, zeroed=declared.zero_output) if x.role is Role.OUTPUT and not x.in_place else x
            for x in at.buffers()
        ]
        binder = Binder(at.op, buffers, bool(declared.hooks.prepare), python=declared.compiler == "triton")
        planner = LaunchPlanner(declared, target, names, macros, binder, self._config_words)
        launches = planner.launches([replace(x, args=at.arguments(x.args)) for x in declared.launches])
        return Schedule.of(None, binder.buffers.values(), launches)

    def space(self, op: Op, target: Gpu) -> Space:
        return {key: values for key, values in _SPACE.items() if MACROS[key] in self._words}

    @functools.cached_property
    def _text(self) -> str:
        declared = self.declared
        sources = [declared.source, *(each.source for each in declared.launches if each.source)]
        folders = [*declared.include_dirs, *(str(x.path.parent) for x in declared.launches if x.path)]
        headers = header_digests("\n".join(sources), folders, declared.options)
        texts = [read_source(Path(header)) for header, state in headers.items() if state]
        return "\n".join([*sources, *texts])

    @functools.cached_property
    def _words(self) -> set[str]:
        """Every name that the source, its headers or the config could read."""
        declared = self.declared
        if declared.compiler == "ptx":  # it has no macros
            return set(self._config_words)
        # A header that the toolkit supplies may read a define too, as assert.h reads NDEBUG.
        toolkit = [name for name in declared.defines if TOOLKIT_NAME.match(name)]
        # The function may be imported, so only Triton can say whether it takes a define.
        if declared.compiler == "triton":
            toolkit = [*declared.defines, *(name for launch in declared.launches for name in launch.defines)]
        return {*re.findall(r"\w+", self._text), *self._config_words, *toolkit}

    @functools.cached_property
    def _config_words(self) -> frozenset[str]:
        declared = self.declared
        constants = [declared.defines, declared.variables, *(each.defines for each in declared.launches)]
        texts = [
            *(as_text(replace(launch, defines={}, path=None)) for launch in declared.launches),
            *(str(value) for each in constants for value in each.values()),
            *(each.text for each in declared.requires),
        ]
        return frozenset(re.findall(r"\w+", " ".join(texts)))

    def _macros(self, choices: Choices) -> dict[str, int]:
        """Of the settings that the source reads. `k_slices` has a value even when it is not set."""
        return {name: v for name, v in macro_values(choices.flat()).items() if name in self._words}
