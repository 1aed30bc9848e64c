"""Running cases on a backend and judging them. This is what a worker process does."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from tilesweep.compiler.binary import Binaries, CudaBinary
from tilesweep.emulator import Counters
from tilesweep.errors import InputError
from tilesweep.executors.base import ExecutionFault, Job, Measurement, TimingOptions
from tilesweep.executors.completion import completed
from tilesweep.executors.opening import open_backend, open_hardware
from tilesweep.ops import hooks
from tilesweep.ops.arrays import Array, boxed, lazy_zeros, poison
from tilesweep.spec.buffers import Role
from tilesweep.spec.case import Case, Emulation, Inputs
from tilesweep.spec.op import MAX_SIZE, Op, PlanT
from tilesweep.spec.plan import Plan
from tilesweep.spec.tile_map import Region
from tilesweep.validation.cases import corners
from tilesweep.validation.compare import WORST_RATIO, Verdict, compare
from tilesweep.validation.hints import ZERO_OUTPUT_HINT

# Hardware runs every problem whole. If the reference cannot afford that, it covers only corner tiles.
_REFERENCE_TILE = (1, 512, 512)
_SUSPECTS = 256  # and so many of the elements that are NaN


@dataclass
class Checked:
    error_ratio: float = 0.0
    failure: str = ""  # of the first case that gave a wrong answer
    counters: list[tuple[Counters, ...]] = field(default_factory=list)  # by case, then by launch
    format_loss: float | None = None
    measurements: list[Measurement] = field(default_factory=list)
    outputs: dict[str, Array] = field(default_factory=dict)  # of a joined plan, if all of it was checked
    unknown: int = 0  # the most elements of one case that had no finite reference
    coverage: str = ""  # what was run, if only the worker knows
    gap: str = ""  # why nothing was compared

    def add(self, verdict: Verdict, case: Case) -> None:
        if verdict.unknown and not verdict.compared and not case.tensor:
            raise InputError(f"the reference has no finite value on {case}")
        self.error_ratio = max(self.error_ratio, verdict.error_ratio)
        self.unknown = max(self.unknown, verdict.unknown)
        if verdict.failure and not self.failure:
            self.failure = f"{verdict.failure} (on {case})"


def as_built(plan: PlanT, binaries: Binaries) -> PlanT:
    """With what only the compiled code can tell."""
    built = [x for launch in plan.launches if isinstance(x := binaries[launch.program], CudaBinary)]
    if any(each.uses_tensor_cores for each in built):
        plan = replace(plan, precision=replace(plan.precision, truncates=True))
    if any(each.has_narrow_sums for each in built):
        terms = plan.precision.narrow_terms or MAX_SIZE  # the code does not show how often it promotes
        plan = replace(plan, precision=replace(plan.precision, narrow_terms=terms))
    return replace(plan, schedule=completed(plan.schedule, binaries))


def make_inputs(case: Case) -> Inputs:
    return case.plan.op.make_inputs(case.plan, case)


def make_job(
    plan: Plan,
    binaries: Binaries,
    inputs: Inputs,
    regions: tuple[Region, ...] | None = None,
    emulation: Emulation | None = None,
) -> Job:
    """Pack the inputs into buffers of exact size, and poison whatever the kernel must write."""
    plan, covered = as_built(plan, binaries), Case(plan, regions=regions).covered
    arrays = plan.op.packed(plan, inputs, covered)
    for spec in (spec for spec in plan.buffers if spec.name not in arrays):
        array = arrays[spec.name] = lazy_zeros(spec.shape, spec.dtype)
        if regions is None and not (emulation and emulation.blocks):
            poison(array)
        # Sample tiles run only on the emulator, which knows what is unwritten elsewhere without poison.
        for region in covered if regions and spec.name == plan.op.outputs[0].name and not spec.zeroed else ():
            poison(boxed(array)[region.slices])
    if plan.hooks.prepare:
        plan = plan.rescheduled(buffers=hooks.prepare(plan, arrays))
    return Job(plan, binaries, arrays, regions, emulation or Emulation())


def make_jobs(cases: Sequence[Case], binaries: Binaries) -> tuple[list[Inputs], list[Job]]:
    inputs = list(map(make_inputs, cases))
    return inputs, [
        make_job(c.plan, binaries, x, c.regions, c.emulation) for c, x in zip(cases, inputs, strict=True)
    ]


@contextlib.contextmanager
def naming_cases(cases: Sequence[object]) -> Iterator[None]:
    """A fault in the body says which case its job ran."""
    try:
        yield
    except ExecutionFault as fault:
        raise ExecutionFault(fault.kind, f"{fault} (on {cases[fault.job]})", fault.job) from None


def check_cases(executor: str, cases: Sequence[Case], binaries: Binaries, full: bool = False) -> Checked:
    """Raises ExecutionFault if a kernel does something illegal."""
    inputs, jobs = make_jobs(cases, binaries)
    with naming_cases(cases):
        checked = Checked(counters=open_backend(executor).run(jobs))
    for case, job, data in zip(cases, jobs, inputs, strict=True):
        verdict, had_failed = verdict_on(job, data, full), bool(checked.failure)
        checked.add(verdict, case)
        if (
            not had_failed
            and verdict.error_ratio == WORST_RATIO
            and _passes_on_zeros(executor, case, binaries)
        ):
            checked.failure += f". {ZERO_OUTPUT_HINT}"
    checked.format_loss = next((data.format_loss for data in inputs if data.format_loss is not None), None)
    return checked


def _passes_on_zeros(executor: str, case: Case, binaries: Binaries) -> bool:
    """Whether it was the poison in the outputs that spoilt them."""
    plan = case.plan
    fresh = [each.name for each in plan.op.outputs if not (each.in_place or plan.buffer(each.name).zeroed)]
    if not fresh or case.regions is not None:
        return False
    (inputs,), (job,) = make_jobs([case], binaries)
    for name in fresh:
        job.view(name)[...] = 0
    open_backend(executor).run([job])
    return not verdict_on(job, inputs).failure


def measure_cases(
    executor: str, cases: Sequence[Case], binaries: Binaries, options: TimingOptions
) -> Checked:
    """Time cases that have passed."""

    def data_key(plan: Plan) -> object:
        """All that generated inputs depend on, of a plan."""
        workspaces = frozenset(spec.name for spec in plan.buffers if spec.role is Role.WORKSPACE)
        return plan.op, plan.precision, workspaces

    made = {key: make_inputs(case) for key, case in {data_key(case.plan): case for case in cases}.items()}
    inputs = [made[data_key(case.plan)] for case in cases]
    jobs = [make_job(case.plan, binaries, data) for case, data in zip(cases, inputs, strict=True)]
    return measure_jobs(executor, jobs, inputs, options)


def measure_jobs(
    executor: str, jobs: Sequence[Job], inputs: Sequence[Inputs], options: TimingOptions
) -> Checked:
    """Time them, then check them again: one launch's state can spoil the next."""
    measurements = open_hardware(executor).measure(jobs, options)
    if any(tensor.in_place for job in jobs for tensor in job.plan.op.outputs):
        return Checked(measurements=measurements)  # each launch has changed the inputs of the next
    worst = max(map(verdict_on, jobs, inputs), key=lambda verdict: verdict.error_ratio)
    failure = worst.failure and f"after repeated launches, {worst.failure}"
    return Checked(worst.error_ratio, failure, measurements=measurements)


def compares_everything(op: Op, full: bool) -> bool:
    return full or op.reference_cost(None) <= 1


def compared_corners(op: Op) -> tuple[Region, ...]:
    """None at all if the reference cannot afford even the last."""
    regions = corners(op.sizes.extent, _REFERENCE_TILE)
    return next((each for each in (regions, regions[-1:]) if op.reference_cost(each) <= 1), ())


def verdict_on(job: Job, inputs: Inputs, full: bool = False) -> Verdict:
    op = job.plan.op
    if job.regions is not None or compares_everything(op, full):
        return compare(job, inputs, job.regions)
    if not (regions := compared_corners(op)):
        return Verdict(0)
    out = boxed(job.arrays[op.outputs[0].name])
    if out.dtype.kind not in "iu" and len(unwritten := np.flatnonzero(np.isnan(out))):
        chosen = unwritten[np.linspace(0, len(unwritten) - 1, _SUSPECTS).astype(int)]
        places = np.transpose(np.unravel_index(np.unique(chosen), out.shape)).tolist()
        regions += tuple(Region(*(range(at, at + 1) for at in place)) for place in places)
    return compare(job, inputs, regions)
