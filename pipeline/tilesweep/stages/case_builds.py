"""Binaries by case. Triton specialises on sizes, and an entry may have one as a template argument."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tilesweep.compiler.binary import Binaries, CudaBinary
from tilesweep.errors import TilesweepError
from tilesweep.spec.case import Case
from tilesweep.spec.plan import Plan
from tilesweep.stages.build import build, build_each
from tilesweep.validation.run import as_built


class CaseBuilds:
    def __init__(self, binaries: Binaries) -> None:
        self._binaries = dict(binaries)

    def buildable(self, cases: Sequence[Case], warnings: list[str]) -> list[Case]:
        """A shape that nobody asked for need not compile, so it is left out, with a warning."""
        plans = [case.plan for case in cases if not self._has(case.plan)]
        failures = []
        for plan, built in zip(plans, build_each(plans), strict=True):
            if isinstance(built, TilesweepError):
                failures.append(f"such as {plan.op.sizes}: {built}")
            else:
                self._binaries |= built
        kept = [case for case in cases if self._has(case.plan)]
        if failures:
            count = len(cases) - len(kept)
            warnings.append(f"{count} shapes were not checked, as they do not build, {failures[0]}")
        return kept

    def grouped(self, cases: Sequence[Case]) -> Iterator[tuple[list[Case], Binaries]]:
        """Those with the same code together, as they are built, and their binaries."""
        groups: dict[object, list[Case]] = {}
        for case in cases:
            if not self._has(case.plan):
                self._binaries |= build(case.plan)
            binaries = (self._binaries[program] for program in case.plan.schedule.programs)
            code = tuple(each.ptx if isinstance(each, CudaBinary) else each.library for each in binaries)
            groups.setdefault(code, []).append(replace(case, plan=as_built(case.plan, self._binaries)))
        for group in groups.values():
            yield group, {x: self._binaries[x] for case in group for x in case.plan.schedule.programs}

    def _has(self, plan: Plan) -> bool:
        return all(program in self._binaries for program in plan.schedule.programs)
