"""Launching a plan by hand on the emulator, to choose its blocks or its stream."""

from tilesweep.emulator import Buffer
from tilesweep.executors.emulator import argument_of, loaded_kernel
from tilesweep.spec.buffers import Role
from tilesweep.stages.build import build_cuda
from tilesweep.validation.cases import Case
from tilesweep.validation.run import make_inputs, make_job, verdict_on


class Launcher:
    """A plan's one launch, on buffers that last from one call to the next."""

    def __init__(self, plan, binary=None):
        self.inputs, self.launch, binary = (
            make_inputs(Case(plan)),
            plan.main_launch,
            binary or build_cuda(plan),
        )
        self.job = make_job(plan, {plan.program: binary}, self.inputs)
        self.arrays, self.kernel = self.job.arrays, loaded_kernel(binary.ptx, self.launch.entry)
        for spec in plan.buffers:
            if spec.zeroed:  # once, where a backend would clear it before every run
                self.arrays[spec.name][...] = 0
        self.buffers = {
            spec.name: Buffer(
                self.arrays[spec.name], spec.name, spec.role is not Role.WORKSPACE or spec.zeroed
            )
            for spec in plan.buffers
        }

    def __call__(self, swapped=(), **options):
        buffers = self.buffers | {a: self.buffers[b] for a, b in zip(swapped, reversed(swapped), strict=True)}
        args = tuple(argument_of(argument, buffers) for argument in self.launch.args)
        self.kernel(self.launch.grid, self.launch.block, args, self.launch.shared_bytes, **options)

    @property
    def failure(self):
        return verdict_on(self.job, self.inputs, full=True).failure
