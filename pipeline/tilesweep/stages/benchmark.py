"""Stage 4: time validated plans on hardware."""

from collections.abc import Sequence
from dataclasses import replace

from tilesweep.executors.base import Measurement, PeerFault
from tilesweep.executors.opening import worker_for
from tilesweep.spec.case import Case
from tilesweep.spec.joined import JoinedPlan
from tilesweep.spec.plan import Plan
from tilesweep.stages.build import build
from tilesweep.stages.failure import in_worker, passed
from tilesweep.stages.request import Request
from tilesweep.stages.validate import timeout_for
from tilesweep.validation.joined import measure_joined
from tilesweep.validation.run import measure_cases


def measure_interleaved(
    request: Request, executor: str, plans: Sequence[Plan], baseline: bool = False
) -> list[Measurement]:
    """Each plan gets the request's time cap, and is checked again afterwards. Raises StageFailure."""
    cases = [Case(plan, tensor=request.tensor, seed=request.checks.seed) for plan in plans]
    options = request.timing
    options = replace(options, seconds=options.seconds * len(plans), baseline=baseline and options.baseline)
    timeout = timeout_for(executor, request.checks) * len(plans) + options.seconds
    measure = measure_joined if isinstance(plans[0], JoinedPlan) else measure_cases
    binaries = {program: binary for plan in plans for program, binary in build(plan).items()}
    found, dropped = None, []
    while found is None:
        try:
            found = passed(in_worker(executor, measure, cases, binaries, options, timeout=timeout))
        except PeerFault as fault:  # it costs its own time alone
            worker_for(executor).stop()
            dropped.append(f"no {fault.peer or 'baseline'}: it failed; {fault.message}")
            peers = tuple(peer for peer in options.peers if peer != fault.peer)
            options = replace(options, peers=peers, baseline=bool(peers))
    for each in found.measurements:  # the data changes the time, so a measurement names it
        each.conditions["fill"] = "normal activations, real weights" if request.tensor else str(cases[0].fill)
    return [replace(each, warnings=(*each.warnings, *dropped)) for each in found.measurements]
