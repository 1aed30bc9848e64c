"""Checking an export's files with whatever this machine has, and saying exactly what that was."""

import math
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path

import numpy as np

from tilesweep.compiler.binary import CudaBinary, first_error
from tilesweep.compiler.table import compile_program, installed_version
from tilesweep.errors import BuildError
from tilesweep.executors.probe import probe
from tilesweep.executors.timing import device_lock
from tilesweep.export import cuda
from tilesweep.export.building import selftest_command, user_options
from tilesweep.export.bundle import ExportBundle, Variant
from tilesweep.export.formula import value_at
from tilesweep.export.ranges import rows_of, with_rows
from tilesweep.export.selftest import NOT_RUN
from tilesweep.spec.op import MAX_SIZE
from tilesweep.spec.schedule import Program
from tilesweep.spec.target import Gpu
from tilesweep.stages.failure import StageFailure, in_worker, passed
from tilesweep.stages.request import Checks
from tilesweep.stages.validate import timeout_for
from tilesweep.tracking.result import Status
from tilesweep.validation.cases import within_budget
from tilesweep.validation.run import check_cases

# Making inputs and the reference takes about a second for this many elements.
_ELEMENTS_A_SECOND, _LEAST_SECONDS = 1e6, 300
_FORMULA_SAMPLES = 40


class CheckOutcome(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    NOT_RUN = "not run"


@dataclass(frozen=True)
class Check:
    outcome: CheckOutcome
    what: str
    details: tuple[str, ...] = ()


def verify(bundle: ExportBundle, files: Mapping[str, str]) -> Iterator[Check]:
    """In a folder of its own, so that nothing but the files can help. It stops at the first failure."""
    with tempfile.TemporaryDirectory(prefix="tilesweep-export-") as name:
        for check in _checks(bundle, files, Path(name)):
            yield check
            if check.outcome is CheckOutcome.FAILED:
                return


def build_selftest(bundle: ExportBundle, files: Mapping[str, str], folder: Path) -> Check:
    for name in (name for name in files if "/" not in name):
        (folder / name).write_text(files[name], encoding="utf-8")
    try:
        command = selftest_command(bundle)
    except BuildError as missing:
        return Check(CheckOutcome.NOT_RUN, f"building {bundle.source_name} and its self-test: {missing}")
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=False)
    log, compiler = done.stdout + done.stderr, Path(command[0]).name
    if done.returncode != 0:
        why = next((line for line in log.splitlines() if "undefined reference" in line), first_error(log))
        return Check(
            CheckOutcome.FAILED, f"{compiler} does not build {bundle.source_name}", (why or log.strip(),)
        )
    warnings = tuple(line for line in log.splitlines() if "warning" in line and "Remark" not in line)
    count = f"{len(warnings) or 'no'} warning{'s' * (len(warnings) != 1)}"
    return Check(
        CheckOutcome.PASSED,
        f"{compiler} built and linked {bundle.source_name} and its self-test: {count}",
        warnings,
    )


def run_selftest(folder: Path, device: str, seconds: float) -> Check:
    what = f"the self-test, in a fresh process on {device}"
    try:
        done = subprocess.run(
            [folder / "selftest"], capture_output=True, text=True, timeout=seconds, check=False
        )
    except subprocess.TimeoutExpired:
        return Check(CheckOutcome.FAILED, what, (f"it was still running after {seconds:.0f} s",))
    except OSError as error:
        return Check(
            CheckOutcome.NOT_RUN, what, (f"it does not start: {error.strerror}; TMPDIR must allow execution",)
        )
    lines = (done.stdout + done.stderr).splitlines()
    if done.returncode < 0:
        lines.append(f"it was killed by signal {-done.returncode}")
    return Check(
        {0: CheckOutcome.PASSED, NOT_RUN: CheckOutcome.NOT_RUN}.get(done.returncode, CheckOutcome.FAILED),
        what,
        tuple(lines),
    )


def emulate(bundle: ExportBundle, source: str) -> Check:
    """The kernels as they stand in the exported source. Launches and packing are tilesweep's own here."""
    entries = [
        cuda.entry_name(bundle, program, entry) for program in bundle.programs for entry in program.entries
    ]
    # The file is meant for nvcc. Where there is none, the compiler that built the kernels stands in.
    compiler = next(filter(installed_version, ("nvcc", bundle.programs[0].compiler)), None)
    if compiler is None:
        return Check(CheckOutcome.NOT_RUN, "the exported kernels on the emulator: there is no nvcc")
    options = tuple(user_options(bundle))
    try:
        binary = compile_program(
            Program(source, tuple(entries), bundle.arch, options, (), compiler, bundle.source_name)
        )
        assert isinstance(binary, CudaBinary)
    except BuildError as error:
        return Check(CheckOutcome.FAILED, f"{bundle.source_name} does not compile", (str(error),))
    what = f"the PTX that {binary.compiler} makes of {bundle.source_name}, on the emulator in a fresh process"
    lines = []
    for _, variant in bundle.cases:
        try:
            lines.append(_emulate_one(bundle, variant, binary))
        except StageFailure as failure:
            outcome = CheckOutcome.NOT_RUN if failure.status is Status.UNCHECKED else CheckOutcome.FAILED
            return Check(outcome, what, (*lines, f"{variant.plan.op}: {failure}"))
    return Check(CheckOutcome.PASSED, what, tuple(lines))


def compare_formulas(bundle: ExportBundle) -> Check:
    """The launcher's grids, workspaces and arguments against the planner's, also where no test could run."""
    drawn, count = np.geomspace(1, MAX_SIZE, _FORMULA_SAMPLES).astype(int).tolist(), 0
    what = "the launcher's formulas, against the planner"
    for number, variant in enumerate(bundle.variants):
        checked = (rows_of(each.plan.op) for served_by, each in bundle.cases if served_by == number)
        for rows in (each for each in {*drawn, *checked} if value_at(variant.traced.takes, each)):
            op, count = with_rows(variant.plan.op, rows), count + 1
            if variant.traced.at(rows) != variant.kernel.kernel.reschedule(variant.kernel, variant.plan, op):
                return Check(CheckOutcome.FAILED, what, (f"{variant.plan.kernel} differs for {op}",))
    return Check(CheckOutcome.PASSED, f"{what}: {count} schedules are the same")


def _checks(bundle: ExportBundle, files: Mapping[str, str], folder: Path) -> Iterator[Check]:
    if bundle.any_rows:
        yield compare_formulas(bundle)
    yield (built := build_selftest(bundle, files, folder))
    target = bundle.variants[0].plan.target
    present = probe().target if isinstance(target, Gpu) else None
    if built.outcome is not CheckOutcome.PASSED:
        ran = Check(CheckOutcome.NOT_RUN, "the self-test: it was not built")
    elif isinstance(target, Gpu) and (present is None or present.capability != target.capability):
        why = "there is no GPU" if present is None else f"the GPU here is {probe().device}"
        ran = Check(CheckOutcome.NOT_RUN, f"the self-test, and so the launcher and any packing: {why}")
    else:
        elements = sum(math.prod(x.shape) for _, each in bundle.cases for x in each.plan.op.tensors)
        with device_lock(_lock_name(bundle), exclusive=False):
            device = "this CPU" if bundle.on_host else str(probe().device)
            ran = run_selftest(folder, device, _LEAST_SECONDS + elements / _ELEMENTS_A_SECOND)
    if ran.outcome is CheckOutcome.NOT_RUN and not bundle.on_host:
        yield emulate(bundle, files[bundle.source_name])
    yield ran


def _lock_name(bundle: ExportBundle) -> str:
    """That under which the executors time."""
    if bundle.on_host:
        return bundle.variants[0].plan.target.name
    return in_worker("gpu", _bus_id, timeout=timeout_for("gpu", Checks()))


def _bus_id(executor: str) -> str:
    from tilesweep.executors.gpu import driver

    return driver.describe(0).bus_id


def _emulate_one(bundle: ExportBundle, variant: Variant, binary: CudaBinary) -> str:
    plan = variant.plan
    lowered = {
        entry: binary.lowered[cuda.entry_name(bundle, plan.program, entry)] for entry in plan.program.entries
    }
    case = within_budget(variant.kernel, plan)
    own, timeout = {plan.program: replace(binary, lowered=lowered)}, timeout_for("emulator", Checks())
    found = passed(in_worker("emulator", check_cases, [case], own, timeout=timeout))
    shape = case.plan.op.sizes
    covered = "in full" if shape == plan.op.sizes else f"shrunk to {shape}"
    covered = f"{len(case.regions)} sample tiles" if case.regions else covered
    return f"ok: {plan.kernel} {plan.op}: {covered}; worst error {found.error_ratio:.2f} of its bound"
