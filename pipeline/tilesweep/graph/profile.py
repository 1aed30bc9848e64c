"""GraphProfile: what each node costs and how each tensor is used, before any hint."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tilesweep.analysis.calibration import constants_for
from tilesweep.analysis.model import predict
from tilesweep.analysis.profile import LaunchProfile, Profile
from tilesweep.compiler.binary import Binaries, cuda_binary
from tilesweep.executors.base import TimingOptions
from tilesweep.graph.plan import GraphPlan
from tilesweep.spec.joined import Task
from tilesweep.spec.op import PlanT
from tilesweep.spec.plan import Plan
from tilesweep.spec.schedule import Launch
from tilesweep.stages.benchmark import measure_interleaved
from tilesweep.stages.build import build
from tilesweep.stages.request import Request

FORMAT = 1  # of profile.json
_ALONE = TimingOptions(cold=False, noise=0.02, seconds=0.03)


@dataclass(frozen=True)
class GraphProfile:
    plan: GraphPlan
    binaries: Binaries
    times_us: Mapping[str, float]  # of each task alone, by its name. Before any hint, that is a node's
    basis: str

    @classmethod
    def measured(cls, plan: GraphPlan, request: Request, executor: str) -> "GraphProfile":
        """Of a plan with no hints. Nodes with the same plan are timed once."""
        own = {task.name: task.members[0].plan for task in plan.tasks}
        distinct = list(dict.fromkeys(own.values()))
        found = measure_interleaved(replace(request, timing=_ALONE), executor, distinct)
        times = {x: each.metrics["measured.time_us"] for x, each in zip(distinct, found, strict=True)}
        return cls(plan, build(plan), {name: times[each] for name, each in own.items()}, "measured")

    @classmethod
    def predicted(cls, plan: GraphPlan) -> "GraphProfile":
        """With operands in DRAM. No credit is given for branches or L2 requests."""
        binaries, times, constants = build(plan), {}, constants_for(plan.gpu)
        known: dict[tuple[Plan, ...], float] = {(): constants.launch_us + constants.dram_latency_us}
        for task in plan.tasks:
            if (plans := tuple(member.plan for member in task.members)) not in known:
                first, *later = (predict(kernel_profile(binaries, task, each)) for each in plans)
                known[plans] = first.time_us + sum(each.main.time_us - constants.launch_us for each in later)
            times[task.name] = known[plans]
        return cls(plan, binaries, times, "predicted")

    def time_us(self, nodes: Iterable[int]) -> float:
        return sum(self.times_us[self.plan.op.nodes[node].name] for node in nodes)

    def to_json(self) -> dict[str, Any]:
        graph, step = self.plan.op, {node: place for place, node in enumerate(self.plan.op.order)}
        nodes = [
            {
                "index": task.nodes[0],
                "name": task.name,
                "op": graph.nodes[task.nodes[0]].op,
                "inputs": list(graph.nodes[task.nodes[0]].inputs),
                "output": task.results[0],
                "kernel": task.kernel,
                "calls": len(task.members[0].plan.launches),
                f"{self.basis}_time_us": self.times_us[task.name],
                "bytes": task.bytes_moved,
                "flops": task.members[0].plan.op.flops or math.prod(graph.tensors[task.results[0]].shape),
            }
            for task in sorted(self.plan.tasks, key=lambda task: task.nodes)
        ]
        tensors = []
        for index, tensor in enumerate(graph.tensors):
            users = [*([graph.producer[index]] if index in graph.producer else []), *graph.readers[index]]
            about = {"index": index, "name": tensor.name, "kind": str(tensor.kind), "type": tensor.type}
            life = [step[users[0]], step[users[-1]]]
            tensors.append({**about, "bytes": tensor.nbytes, "accesses": len(users), "lifetime": life})
        return {"format": FORMAT, "basis": self.basis, "nodes": nodes, "tensors": tensors}


def kernel_profile(binaries: Binaries, task: Task, plan: PlanT) -> Profile[PlanT]:
    """One of a task's plans, with the resources of what really runs it."""
    resources = (cuda_binary(binaries, x).resources(x.entry) for x in task.commands if isinstance(x, Launch))
    return Profile(plan, tuple(LaunchProfile(*x, None) for x in zip(plan.launches, resources, strict=True)))
