"""The emulator's time and memory on the `mma` kernel, with every check and counter on.

    python benchmarks/emulator.py

Each load runs in a new process, so its time includes parsing and decoding the PTX, and its peak
memory includes the interpreter and the operands. It exits 1 if the target is missed or a result is wrong.
"""

import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

from threadpoolctl import threadpool_limits

from tilesweep.executors.emulator import EmulatorBackend
from tilesweep.ops.matmul import Problem, Shape
from tilesweep.registry.catalog import kernel_named
from tilesweep.registry.dyn_kernel import DynKernel
from tilesweep.spec.case import Case
from tilesweep.spec.plan import Plan
from tilesweep.spec.settings import Settings
from tilesweep.spec.target import device
from tilesweep.stages.build import build
from tilesweep.validation.cases import derived_cases, sample_regions
from tilesweep.validation.compare import compare
from tilesweep.validation.run import make_inputs, make_job

MOST_SECONDS = 5.0
MOST_BYTES = 10**9
TARGET = "1024³ in full"
LOADS: dict[str, Callable[[DynKernel, Plan], list[Case]]] = {
    TARGET: lambda kernel, plan: [Case(kernel.reshape(plan, Shape(1024, 1024, 1024)))],
    "sample tiles of 4096³": lambda kernel, plan: [Case(plan, regions=sample_regions(plan))],
    "derived shapes, in lockstep": derived_cases,
}


class Outcome(NamedTuple):
    launches: int
    blocks: int
    seconds: float  # of CPU time, on one thread
    peak_bytes: int
    failure: str


def measure(load: str) -> Outcome:
    kernel = kernel_named("mma")
    plan = kernel.plan(Problem.of(4096, 4096, 4096, dtype="f16"), device("a100"), Settings())
    binaries, cases = build(plan), LOADS[load](kernel, plan)
    inputs = [make_inputs(case) for case in cases]
    jobs = [
        make_job(case.plan, binaries, data, case.regions) for case, data in zip(cases, inputs, strict=True)
    ]
    with threadpool_limits(1):
        start = time.process_time()
        counters = EmulatorBackend().run(jobs)
        seconds = time.process_time() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    failures = (compare(job, data, job.regions).failure for job, data in zip(jobs, inputs, strict=True))
    blocks = sum(launch.blocks for job in counters for launch in job)
    return Outcome(len(jobs), blocks, seconds, peak, next(filter(None, failures), ""))


def main() -> int:
    outcomes = {}
    print(f"{'load':30}{'launches':>9}{'blocks':>8}{'CPU s':>8}{'peak MB':>9}  result")
    for load in LOADS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            outcomes[load] = launches, blocks, seconds, peak, failure = pool.submit(measure, load).result()
        print(f"{load:30}{launches:9}{blocks:8}{seconds:8.2f}{peak / 1e6:9.0f}  {failure or 'right'}")
    met = outcomes[TARGET].seconds <= MOST_SECONDS and outcomes[TARGET].peak_bytes <= MOST_BYTES
    print(f"{TARGET} within {MOST_SECONDS:g} s and {MOST_BYTES / 1e9:g} GB: {'met' if met else 'MISSED'}")
    return 0 if met and not any(outcome.failure for outcome in outcomes.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
