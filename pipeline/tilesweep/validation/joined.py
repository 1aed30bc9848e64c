"""Validating a joined plan task by task, each against its own op's reference and the inputs that it found.

A bound carried through a whole graph would grow with every matmul, until it let anything pass. Every
kernel sums in a fixed order, so any later run of the whole schedule must give the very same bits.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from tilesweep.compiler.binary import Binaries
from tilesweep.compiler.table import compile_program
from tilesweep.errors import Rejected
from tilesweep.executors.base import ExecutionFault, Job, TimingOptions
from tilesweep.executors.opening import open_backend
from tilesweep.ops.arrays import Array, lazy_zeros, poison
from tilesweep.registry.catalog import kernel_named
from tilesweep.spec.buffers import Role
from tilesweep.spec.case import Case, Inputs
from tilesweep.spec.joined import JoinedPlan, Member, Task
from tilesweep.spec.plan import Plan
from tilesweep.spec.schedule import Launch, Schedule
from tilesweep.spec.tile_map import Region
from tilesweep.validation.cases import corners, within_budget
from tilesweep.validation.compare import Verdict, compare
from tilesweep.validation.requested import check_requested
from tilesweep.validation.run import (
    Checked,
    check_cases,
    compares_everything,
    make_inputs,
    measure_jobs,
    verdict_on,
)

_POISON = 0xFF  # NaN in every float type, whichever buffers share the bytes
_CORNER = (1, 256, 256)
_WHOLE = "in full"


def check_joined(executor: str, case: Case, binaries: Binaries, full: bool = False) -> Checked:
    """Raises ExecutionFault, with the task named, if a kernel does something illegal."""
    trace = _TaskByTask(executor, case, binaries, make_inputs(case), full)
    checked = trace.checked
    if executor != "emulator" and not checked.failure:  # where branches and dependent launches overlap
        checked.counters += open_backend(executor).run([job := trace.poisoned()])
        trace.note(verdict_on(job, trace.inputs, full=True), "with the whole schedule run at once")
    checked.coverage = "launches checked " + ", ".join(f"{n} {how}" for how, n in trace.covered.items())
    checked.outputs = trace.outputs if set(trace.covered) == {_WHOLE} else {}
    return checked


def measure_joined(
    executor: str, cases: Sequence[Case], binaries: Binaries, options: TimingOptions
) -> Checked:
    """Each is first checked at the corners of its tasks, which also gives the outputs that it must keep."""
    given = make_inputs(cases[0])  # they are plans of one op
    traces = [_TaskByTask(executor, case, binaries, given, briefly=True) for case in cases]
    for trace in (each for each in traces if each.checked.failure):
        return trace.checked
    jobs, inputs = [each.poisoned() for each in traces], [each.inputs for each in traces]
    return measure_jobs(executor, jobs, inputs, options)


def member_inputs(member: Member, given: Mapping[str, Array], memory: Mapping[str, Array]) -> Inputs:
    """`given` has the joined op's tensors, and `memory` its buffers. What neither has is zeros."""
    inputs = Inputs()
    for spec in (tensor.buffer for tensor in member.plan.op.tensors if tensor.role is Role.INPUT):
        if stacked := member.packed.get(spec.name):
            inputs[spec.name] = np.concatenate([given[name] for name in stacked]).reshape(spec.shape)
        elif (found := memory.get(member.names[spec.name])) is not None:
            inputs[spec.name] = found.reshape(spec.shape)
        else:
            inputs[spec.name] = lazy_zeros(spec.shape, spec.dtype)
    return inputs


class _TaskByTask:
    """One run, a task at a time, on buffers that share bytes just as the schedule has them."""

    def __init__(
        self,
        executor: str,
        case: Case,
        binaries: Binaries,
        given: Inputs,
        full: bool = False,
        briefly: bool = False,
    ) -> None:
        plan = case.plan
        assert isinstance(plan, JoinedPlan)
        self._executor, self._seed, self._full, self._briefly = executor, case.seed, full, briefly
        self.inputs, self.checked, self.covered = Inputs(given), Checked(), Counter[str]()
        self._emulation = case.emulation
        self._job = Job(plan, binaries, _packed(plan, self.inputs))
        self.poisoned()
        for task in plan.tasks:
            if not self.checked.failure:
                self._check(task)
        outputs = (spec.name for spec in plan.buffers if spec.role is Role.OUTPUT)
        self.outputs = {name: self._job.view(name).copy() for name in outputs}
        self.inputs.update(self.outputs)  # the joined op's reference holds later runs to these

    def poisoned(self) -> Job:
        for spec in (each for each in self._job.plan.schedule.allocations if each.role is not Role.INPUT):
            array = self._job.arrays[spec.name] = lazy_zeros(spec.shape, spec.dtype)
            array.view(np.uint8)[...] = _POISON
        return self._job

    def note(self, verdict: Verdict, where: str) -> None:
        self.checked.error_ratio = max(self.checked.error_ratio, verdict.error_ratio)
        if verdict.failure and not self.checked.failure:
            self.checked.failure = f"{where}, {verdict.failure}"

    def _check(self, task: Task) -> None:
        job, written, regions = self._job, task.written, self._regions(task)
        launched = (name for each in task.commands if isinstance(each, Launch) for name in each.buffers)
        named = (name for member in task.members for name in member.names.values())
        arrays = {name: job.view(name) for name in (*launched, *named)}
        read = {m.names[b.name] for m in task.members for b in m.plan.buffers if b.role is Role.INPUT}
        memory = arrays | {name: arrays[name].copy() for name in read & written.keys()}  # in place
        for name in written.keys() - read:
            poison(arrays[name])
        if regions != ():
            self._run(task, arrays, regions)
        for member in task.members:
            plan, (output,) = member.plan, member.plan.op.outputs
            own = {spec.name: arrays[member.names[spec.name]].reshape(spec.shape) for spec in plan.buffers}
            if regions != ():
                inputs, done = member_inputs(member, self.inputs, memory), Job(plan, {}, own, regions)
                if self._briefly:
                    verdict = compare(done, inputs, corners(plan.op.sizes.extent, _CORNER))
                else:
                    verdict = verdict_on(done, inputs, self._full)
                self.note(verdict, f"in the launch of {task.name}")
            memory[member.names[output.name]] = result = own[output.name]
            if regions is None and not self.checked.failure and np.isinf(result.astype(np.float32)).any():
                raise Rejected(
                    f"{task.name} overflows {output.format} on normal inputs, and cannot be checked"
                )
        rng = np.random.default_rng([self._seed, self.covered.total()])
        for name in (name for name in written if written[name] is Role.OUTPUT and regions is not None):
            # Most of it was not computed, so its readers get random values in its place.
            arrays[name][...] = rng.standard_normal(arrays[name].shape, np.float32)

    def _run(self, task: Task, arrays: dict[str, Array], regions: tuple[Region, ...] | None) -> None:
        """Each buffer is its own allocation here, so that the backend guards its edges."""
        plan, written = self._job.plan, task.written
        specs = (replace(plan.buffer(name), role=written.get(name, Role.INPUT), home=None) for name in arrays)
        schedule = Schedule(tuple(specs), ((task.commands,),))
        alone = replace(task.members[0].plan if task.members else plan, schedule=schedule)
        try:
            self.checked.counters += open_backend(self._executor).run(
                [Job(alone, self._job.binaries, arrays, regions, self._emulation)]
            )
        except ExecutionFault as fault:
            raise ExecutionFault(fault.kind, f"{fault} (in {task.name})") from None

    def _regions(self, task: Task) -> tuple[Region, ...] | None:
        """What the emulator runs of the task; None is all of it."""
        plans, how = [member.plan for member in task.members], _WHOLE
        regions: tuple[Region, ...] | None = None
        if not plans:
            return None
        if self._executor != "emulator":
            how = _WHOLE if compares_everything(plans[0].op, self._full) else "compared at their corners"
        elif not self._full:
            cases = [within_budget(kernel_named(plan.kernel), plan) for plan in plans]
            regions = cases[0].regions
            how = "at sample tiles" if regions else _WHOLE
            if cases[0].plan.op != plans[0].op:
                regions, how = (), "in some of their blocks, apart from the graph"
                for plan in plans:
                    self._check_apart(task, plan)
        self.covered[how] += 1
        return regions

    def _check_apart(self, task: Task, plan: Plan) -> None:
        case = Case(plan, seed=self._seed, emulation=self._emulation)
        binaries = {plan.program: compile_program(plan.program)}
        found = check_requested(self._executor, [case], binaries)
        if found.gap:
            self.checked.gap = f"{task.name} was shrunk, as {found.gap}"
            small = replace(case, plan=within_budget(kernel_named(plan.kernel), plan).plan)
            found = check_cases(self._executor, [small], binaries)
        self.checked.counters += found.counters
        self.note(Verdict(found.error_ratio, found.failure), f"in the launch of {task.name}")


def _packed(plan: JoinedPlan, inputs: Inputs) -> dict[str, Array]:
    """The schedule's input buffers. Members that take a tensor in the same form share it."""
    arrays = {
        spec.name: inputs[spec.name].reshape(spec.shape) for spec in plan.buffers if spec.name in inputs
    }
    for member in (member for task in plan.tasks for member in task.members):
        names = member.names.items()
        if lacking := [
            own for own, name in names if plan.buffer(name).role is Role.INPUT and name not in arrays
        ]:
            op = member.plan.op
            packed = op.packed(member.plan, member_inputs(member, inputs, {}), [Region.whole(op.sizes)])
            arrays |= {member.names[own]: packed[own] for own in lacking}
    return arrays
