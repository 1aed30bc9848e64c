"""The results to export, and the plan that each of them ran."""

import contextlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tilesweep.compiler.includes import header_digests
from tilesweep.errors import BuildError, InputError, Rejected
from tilesweep.executors.probe import probe
from tilesweep.export.bundle import Variant
from tilesweep.ops.catalog import op_of
from tilesweep.registry.catalog import kernel_named
from tilesweep.registry.dyn_kernel import DynKernel
from tilesweep.registry.host.cpu import this_cpu
from tilesweep.registry.versions import code_version
from tilesweep.spec.op import Op
from tilesweep.spec.plan import Plan
from tilesweep.spec.settings import KEY_OF, KEYS, Settings
from tilesweep.spec.target import DEVICES, Cpu, Gpu, Target
from tilesweep.stages.build import build_cuda
from tilesweep.stages.request import Request
from tilesweep.tracking.finalists import SUMMARY_NAME, reading_summary
from tilesweep.tracking.result import FILE_NAME, Result

# The request that a result's overrides make. Only Hydra can read them.
Recall = Callable[[Result], Request]


def load_winners(path: Path) -> list[Result]:
    """From a result file, a run's folder, a tune's folder or its `tune.json`."""
    if index := _tune_index(path):
        with reading_summary(index.parent) as tune:
            files = [winner["result"] for winner in tune["winners"]]
        if not files or not all(isinstance(file, str) for file in files):
            raise InputError(f"{index} does not name a winner for every shape; finish the tune first")
        return [Result.load(index.parent / file) for file in files]
    if path.is_dir() and not (path / FILE_NAME).exists():
        raise InputError(
            f"{path} has neither {FILE_NAME} nor {SUMMARY_NAME}; of a sweep, name one job's folder"
        )
    return [Result.load(path)]


def left_out(path: Path) -> list[str]:
    """What a tune was asked for and has no winner of, in sentences."""
    if not (index := _tune_index(path)):
        return []
    with reading_summary(index.parent) as tune:
        lost = [f"{problem}: no config of it won" for problem in tune.get("without_winner", ())]
        return [f"Not exported: {x.removeprefix('Left out ')}" for x in (*tune.get("skipped", ()), *lost)]


def replan(result: Result, recall: Recall, target: Target | None = None) -> Variant:
    """From the resolved config, so neither a model file nor what `kernel=auto` means today matters."""
    where = f"the result in {result.folder}"
    if not result.ok:
        raise InputError(f"{where} is {result.status}, and only an ok one is exported: {result.reason}")
    if "graph" in result.config:
        raise InputError(f"{where} is of a graph, and an export holds one op")
    try:
        chosen = {key: _at(result.config, key) for key in KEYS}
        if "source" in result.config["kernel"]:
            request = recall(result)
            kernel, op = request.kernel, request.problem
        else:
            op, kernel = op_of(result.config), kernel_named(result.kernel)
        then, now = result.config[op.config_group], op.to_json()
        has_same_op = all(now[key] == then[key] for key in now.keys() & then.keys())
    except (KeyError, TypeError, AttributeError):
        raise InputError(f"{where} is not of a single op: its config is incomplete") from None

    if kernel is None or not kernel.kernel.parameters().items() <= result.config["kernel"].items():
        raise InputError(f"the kernel's config has changed since {where} was made; run it again")
    if not has_same_op:
        raise InputError(f"the op's config has changed since {where} was made; run it again")
    settings, plan = _same_choices(kernel, op, target or _target(result), chosen)
    if not _has_same_code(result, plan):
        raise InputError(
            f"the source of {result.config['kernel'].get('source', result.kernel)} has changed since {where} "
            "was made, or the files beside it that would show otherwise are gone; run it again"
        )
    return Variant(kernel, plan, settings, result)


def _tune_index(path: Path) -> Path | None:
    index = path / SUMMARY_NAME if path.is_dir() else path
    return index if index.name == SUMMARY_NAME and index.is_file() else None


def _at(config: Any, key: str) -> Any:
    """None for a setting that is newer than the result."""
    for part in key.split("."):
        config = (config or {}).get(part)
    return config


def _target(result: Result) -> Target:
    if result.target == Cpu.platform:
        return this_cpu()
    if "device" in result.config:
        try:
            return Gpu.described(result.target, result.config["device"])
        except (AttributeError, KeyError, TypeError, ValueError):
            raise InputError(f"the result in {result.folder} has a damaged `device`") from None
    if result.executor == "gpu" and (present := probe().target) and present.name == result.target:
        return present
    if result.target not in DEVICES:
        raise InputError(f"the limits of {result.target} are known only where it is present; export there")
    return DEVICES[result.target]


def _same_choices(kernel: DynKernel, op: Op, target: Target, chosen: dict[str, Any]) -> tuple[Settings, Plan]:
    refusals = []
    # A kernel that does not split K still reports one slice.
    for settings in (Settings(chosen), Settings(chosen) | {KEY_OF["k_slices"]: None}):
        try:
            plan = kernel.plan(op, target, settings)
        except Rejected as refusal:
            refusals.append(str(refusal))
        else:
            if plan.choices.flat() == chosen:
                return settings, plan
    why = refusals[0] if refusals else "it now makes other choices"
    raise InputError(f"the result's config cannot be planned again: {why}")


def _has_same_code(result: Result, plan: Plan) -> bool:
    """By its digest; or, since that also covers the paths of a user's headers, by the files that it kept."""
    program = plan.program

    def kept(name: str) -> str | None:
        with contextlib.suppress(OSError, UnicodeError):
            return Path(result.folder or "", name).read_text(encoding="utf-8")
        return None

    source = kept(program.filename if isinstance(plan.target, Cpu) else "kernel.cu")
    if source is not None and source != program.source:
        return False
    if result.provenance.get("code_digest") == code_version(plan):
        return True
    if source is not None and not header_digests(program.source, program.include_dirs, program.options):
        return True
    with contextlib.suppress(BuildError):
        return (ptx := kept("kernel.ptx")) is not None and _instructions(ptx) == _instructions(
            build_cuda(plan).ptx
        )
    return False


def _instructions(ptx: str) -> str:
    return re.sub(r"^\s*(\.file|\.loc|//).*\n", "", ptx, flags=re.MULTILINE)
