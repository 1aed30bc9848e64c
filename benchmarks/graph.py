"""Graph hints: a real layer's figures, their measured gain on this CPU, and the time to derive them.

    python benchmarks/graph.py [--model MODEL] [--seconds 5] [--only layer|host|derive]

Run it on an idle machine. The model, 270 MB, is downloaded once. It exits 1 if a target is missed.
"""

import argparse
import sys
import time
from collections.abc import Iterator
from typing import Any

from tilesweep.config.graphs import graph_composer, read_graph_job
from tilesweep.graph.arrangement import Arrangement
from tilesweep.graph.derive import derive
from tilesweep.graph.hazards import check_hazards
from tilesweep.graph.parse import parse_graph
from tilesweep.graph.plan import join
from tilesweep.graph.profile import GraphProfile
from tilesweep.graph.units import Planner
from tilesweep.spec.target import DEVICES
from tilesweep.stages.build import build
from tilesweep.stages.pipeline import execute
from tilesweep.tracking.result import Result

SMOLLM2 = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
NODES, MOST_SECONDS = 2000, 5
Line = tuple[str, bool | None]  # and whether it meets its target, if it has one


def layer_zero(options: argparse.Namespace, *overrides: str) -> Result:
    chosen = [f"graph.model={options.model}", "graph.weights=q8_0", *overrides]
    config = graph_composer(chosen).compose()
    ((run, _),) = read_graph_job(config, config.hydra).runs()
    result = execute(run)
    if not result.ok:
        sys.exit(f"{result.status}: {result.reason}")
    return result


def layer(options: argparse.Namespace) -> Iterator[Line]:
    for where in (["target=h100", "executor=emulator"], ["target=host", "benchmark.seconds=0.01"]):
        result = layer_zero(options, *where)
        for name, most in (
            ("launches", 0.5),
            ("quantise_launches", None),
            ("bytes_moved", 1),
            ("peak_bytes", 1),
        ):
            before, after = result.metrics[f"graph.before.{name}"], result.metrics[f"graph.{name}"]
            met = None if most is None else after < before and after <= most * before
            yield f"{result.target}, counted: {name} {before:,} -> {after:,}", met


def host(options: argparse.Namespace) -> Iterator[Line]:
    for tokens, cache in ((1, "cold"), (1, "hot"), (16, "cold"), (128, "cold")):
        timing = [f"benchmark.cache={cache}", f"benchmark.seconds={options.seconds}", "benchmark.noise=0.002"]
        result = layer_zero(options, "target=host", f"graph.tokens={tokens}", *timing)
        before, after, speedup, noise = (
            result.metrics[f"measured.{name}"]
            for name in ("baseline_time_us", "time_us", "speedup", "speedup_noise")
        )
        where = f"{result.conditions['device']}, {tokens} tokens, {cache}"
        tie = ", a tie" if abs(speedup - 1) <= noise else ""
        yield f"{where}, measured: {before:.1f} -> {after:.1f} us, {speedup:.3f}x +-{noise:.1%}{tie}", None


def deep_model(tokens: int, weights: str) -> dict[str, Any]:
    """Layers of 14 nodes, one after another. An element-wise product stands in for attention."""
    parameters, nodes, outputs, x = {}, {}, [], "x"
    for i in range(-(-NODES // 14)):
        rows = {"q": 576, "k": 576, "v": 192, "o": 576, "gate": 1536, "up": 1536}
        parameters |= {f"w_{name}{i}": {"shape": [n, 576]} for name, n in rows.items()}
        parameters |= {f"w_down{i}": {"shape": [576, 1536]}, f"s{i}": {"shape": [576]}}
        written = f"""
            norm{i} rmsnorm {x} s{i}; q{i} matmul norm{i} w_q{i}; k{i} matmul norm{i} w_k{i};
            v{i} matmul norm{i} w_v{i}; mixed{i} mul q{i} k{i}; o{i} matmul mixed{i} w_o{i};
            h{i} add {x} o{i}; f{i} rmsnorm h{i} s{i}; gate{i} matmul f{i} w_gate{i};
            up{i} matmul f{i} w_up{i}; act{i} silu gate{i}; gated{i} mul act{i} up{i};
            down{i} matmul gated{i} w_down{i}; out{i} add h{i} down{i}"""
        for name, op, *inputs in map(str.split, written.split(";")):
            nodes[name] = {"op": op, "inputs": inputs}
        outputs, x = [*outputs, f"v{i}"], f"out{i}"
    given = {"inputs": {"x": {"shape": [tokens, 576]}}, "parameters": parameters, "weights": weights}
    return {**given, "nodes": nodes, "outputs": [*outputs, x]}


def wide_model() -> dict[str, Any]:
    """Independent branches of four nodes on one input, as in a mixture of experts with every expert on."""
    branches, nodes = range(NODES // 4), {}
    for stage, op, read in (("a", "matmul", "x w{}"), ("b", "gelu", "a{}"), ("c", "rmsnorm", "b{} s")):
        nodes |= {f"{stage}{i}": {"op": op, "inputs": read.format(i).split()} for i in branches}
    nodes |= {f"d{i}": {"op": "add", "inputs": [f"c{i}", f"d{i - 1}" if i else "x"]} for i in branches}
    parameters = {"s": {"shape": [576]}} | {f"w{i}": {"shape": [576, 576]} for i in branches}
    given = {"inputs": {"x": {"shape": [1, 576]}}, "parameters": parameters}
    return {**given, "nodes": nodes, "outputs": [f"d{branches[-1]}"]}


def deriving(options: argparse.Namespace) -> Iterator[Line]:
    """From the config to the schedule with its hints applied. Only the compiler is left out."""
    graphs = {
        "deep, 1 token": deep_model(1, "q8_0"),
        "deep, 128 tokens": deep_model(128, "dense"),
        "wide": wide_model(),
    }
    for name, config in graphs.items():
        started = time.perf_counter()
        planner = Planner(parse_graph(config), DEVICES["h100"])
        before = join(Arrangement(planner))
        paused = time.perf_counter()
        build(before)
        started += time.perf_counter() - paused
        derivation = derive(planner, GraphProfile.predicted(before))
        after = join(derivation.arrangement)
        seconds = time.perf_counter() - started
        check_hazards(after)
        counts = f"{len(planner.graph.nodes)} nodes, {len(derivation.hints)} hints"
        yield f"{name}: {counts} in {seconds:.2f} s (target: under {MOST_SECONDS})", seconds < MOST_SECONDS


def main() -> int:
    parts = {"layer": layer, "host": host, "derive": deriving}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM2, help="a GGUF or safetensors model of the Llama family")
    parser.add_argument("--seconds", type=float, default=5, help="for each timing")
    parser.add_argument("--only", action="append", choices=parts)
    options, missed = parser.parse_args(), False
    for name in options.only or parts:
        for line, met in parts[name](options):
            print(f"{name:7}{line}{'' if met is None else '  met' if met else '  MISSED'}", flush=True)
            missed |= met is False
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
