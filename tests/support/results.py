"""Made-up results, for tests of what stores and shows them."""

from tilesweep.tracking.provenance import provenance
from tilesweep.tracking.result import Result, Status


def made_up(time_us=10.0, *, basis="predicted", unroll=1, folder=None, metrics=None, **fields):
    overrides = ["kernel=mma", f"decisions.unroll_loop.factor={unroll}"]
    values = {
        "status": Status.OK,
        "reason": None,
        "kernel": "mma",
        "target": "h100",
        "executor": "emulator",
        "config": {
            "problem": {"m": 64, "epilogue": ["bias", {"leaky_relu": 0.1}]},
            "decisions": {"unroll_loop": {"factor": unroll}, "predicate_branch": True},
            "schedule": {"order": None},
        },
        "metrics": {f"{basis}.time_us": time_us, "build.registers": 96, **(metrics or {})},
        "decisions": [
            {
                "decision": {"EnableSplitK": {"k_slices": 4}},
                "evidence": "8 blocks leave 124 of 132 SMs idle.",
                "overrides": ["decisions.enable_split_k.k_slices=4"],
                "verdict": "untested",
                "basis": basis,
            }
        ],
        "hints": [
            {"hint": {"FuseNodes": [0, 1]}, "evidence": "The output is read again.", "verdict": "untested"}
        ],
        "name": f"mma unroll={unroll}",
        "problem": "64x64x64 f16",
        "overrides": overrides,
        "provenance": provenance(),
    }
    result = Result(**{**values, **fields})
    if folder:
        result.save(folder)
        (folder / "kernel.ptx").write_text(".version 9.0\n")
    return result
