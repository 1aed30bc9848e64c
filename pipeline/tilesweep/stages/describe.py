"""What a result says of its config."""

from typing import Any

from tilesweep.analysis.calibration import calibration_of
from tilesweep.registry import records
from tilesweep.registry.catalog import all_kernels
from tilesweep.registry.versions import code_version
from tilesweep.spec.overrides import nested
from tilesweep.spec.plan import Plan
from tilesweep.spec.settings import KEYS
from tilesweep.spec.target import Gpu
from tilesweep.stages.plan import Placement
from tilesweep.stages.request import Request
from tilesweep.stages.resume import inputs_digest
from tilesweep.tracking.formatting import shortened
from tilesweep.tracking.provenance import provenance
from tilesweep.tracking.result import Result, Status


def new_result(request: Request, placement: Placement, plan: Plan | None) -> Result:
    """An ok result with no metrics yet. Without a plan it has the settings as they were asked for."""
    kernel: dict[str, Any] = request.kernel_config() | ({"name": plan.kernel} if plan else {})
    tensor = request.tensor
    chosen = plan.choices.flat() if plan else {key: request.settings.get(key) for key in KEYS}
    asked = request.problem.to_json()
    if request.problem.config_group == "problem":  # only that group names a model's weights
        asked |= {"file": tensor and str(tensor.path), "tensor": tensor and tensor.name}
    config = {
        request.problem.config_group: asked,
        "kernel": kernel,
        **nested(chosen),
        **placement.to_config(request),
    }
    problem = f"{tensor.name} {request.problem}" if tensor else str(request.problem)
    words = [kernel.get("source") or kernel["name"], problem]
    if (entry := kernel.get("entry")) and entry != words[0].partition(".")[0]:  # a file may have several
        words[0] += f":{entry}"
    if problem.startswith(f"{words[0]} "):  # a kernel named after its op
        del words[0]
    constants = {**kernel.get("defines", {}), **kernel.get("variables", {})}
    words += [f"{name}={value}" for name, value in constants.items()]
    words += [f"{shortened(key)}={str(value).lower()}" for key, value in request.settings.items()]
    origin = {"inputs_digest": inputs_digest(request, placement, plan)}
    if plan:
        origin["code_digest"] = code_version(plan)
    if isinstance(placement.target, Gpu) and (calibration := calibration_of(placement.target)[0]):
        origin["calibration"] = calibration.name
    if plan and request.kernel is None and not request.settings:
        for entry in records.entries(request.problem, placement.target, all_kernels()):
            if entry.plan == plan:
                words.append("(tuned)")
                origin["tuning_record"] = str(entry.record)
    return Result(
        status=Status.OK,
        reason=None,
        kernel=kernel["name"],
        target=placement.target.name,
        executor=placement.executor,
        config=config,
        name=" ".join(words),
        problem=problem,
        overrides=list(request.overrides),
        fingerprint=request.fingerprint(placement.target.name),
        provenance=provenance() | origin,
    )
