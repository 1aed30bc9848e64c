"""Real profiles, cheaply: the plan is compiled, and the emulator counts one block's share of a short K."""

import functools

from omegaconf import OmegaConf

from tilesweep.analysis.profile import LaunchProfile, Profile
from tilesweep.compiler.binary import Resources
from tilesweep.ops.matmul import Shape
from tilesweep.spec.case import Case
from tilesweep.spec.target import device
from tilesweep.stages import profile as stages
from tilesweep.stages.build import build
from tilesweep.validation.run import check_cases

_STEPS = 16


@functools.cache
def profile_of(kernel, problem, settings, target="h100"):
    plan = kernel.plan(problem, device(target), settings)
    binaries, stage = build(plan), plan.tile
    k = min(problem.k, stage.k * max(_STEPS, 2 * plan.choices.k_slices))
    small = kernel.reshape(plan, Shape(min(problem.m, stage.m), min(problem.n, stage.n), k))
    findings = check_cases("emulator", [Case(small)], binaries)
    assert not findings.failure, findings.failure
    profile, warnings = stages.profile_of(plan, binaries, findings.counters[0], small)
    assert not warnings, warnings
    return profile


def uncounted(plan, registers=64, spill_bytes=0):
    """A profile with no build and no counters behind it."""
    resources = Resources(registers, spill_bytes, spill_bytes, 0)
    return Profile(plan, tuple(LaunchProfile(launch, resources, None) for launch in plan.launches))


def applied(settings, *decisions):
    """The settings with these decisions' overrides, read as Hydra reads them."""
    for decision in decisions:
        overrides = OmegaConf.from_dotlist(decision["overrides"])
        keys = [override.split("=")[0] for override in decision["overrides"]]
        settings |= {key: OmegaConf.select(overrides, key) for key in keys}
    return settings
