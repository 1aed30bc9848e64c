"""Small graphs, and running them in this process."""

import math
from importlib import resources

import numpy as np
import yaml

from tilesweep.formats.quantised import FORMATS
from tilesweep.graph.arrangement import Arrangement
from tilesweep.graph.derive import derive
from tilesweep.graph.hazards import check_hazards
from tilesweep.graph.hint_overrides import HintOverrides, spelt
from tilesweep.graph.model import BINARY, UNARY
from tilesweep.graph.parse import parse_graph
from tilesweep.graph.plan import join
from tilesweep.graph.profile import GraphProfile
from tilesweep.graph.reference import output_error
from tilesweep.graph.units import Planner
from tilesweep.spec.case import Case
from tilesweep.spec.target import DEVICES, Cpu
from tilesweep.spec.types import DType
from tilesweep.stages.build import build
from tilesweep.validation.joined import check_joined
from tilesweep.validation.run import make_inputs

H100 = DEVICES["h100"]
TINY = {"hidden": 64, "q": 64, "kv": 32, "ffn": 96}


def preset(name, **changes):
    config = yaml.safe_load((resources.files("tilesweep.conf") / "graph" / f"{name}.yaml").read_text())
    return config | {"sizes": {size: TINY[size] for size in config["sizes"]}} | changes


def written(nodes, outputs, rows=2, cols=64, **parameters):
    """The input is `x`. Each node is "op input ...", and may end in a number."""

    def node(text):
        op, *words = text.split()
        value = float(words.pop()) if words[-1][0] in "-0123456789" else None
        return {"op": op, "inputs": words, "value": value}

    return {
        "inputs": {"x": {"shape": [rows, cols]}},
        "parameters": {name: {"shape": list(shape)} for name, shape in parameters.items()},
        "nodes": {name: node(text) for name, text in nodes.items()},
        "outputs": outputs.split(),
    }


NUMPY = {
    "matmul": lambda a, b: a @ b.T,
    "rmsnorm": lambda x, scale, epsilon: x / np.sqrt((x**2).mean(-1, keepdims=True) + epsilon) * scale,
    "softmax": lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True),
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "relu": lambda x: np.maximum(x, 0),
    "leaky_relu": lambda x, slope: np.where(x > 0, x, slope * x),
    "gelu": lambda x: x / 2 * np.vectorize(math.erfc)(-x / math.sqrt(2)),
    "silu": lambda x: x / (1 + np.exp(-x)),
}


def in_numpy(graph, given):
    """Every tensor by name, in float64. It shares nothing with how nodes become ops."""
    values = {
        each.name: FORMATS[each.format].decode(given[each.name])
        if each.format in FORMATS
        else given[each.name].astype(float)
        for each in graph.tensors
        if each.name in given
    }
    for node in (graph.nodes[index] for index in graph.order):
        inputs = [values[graph.tensors[index].name] for index in node.inputs]
        values[node.name] = NUMPY[node.op](*inputs, *([] if node.value is None else [node.value]))
    return values


def checked(executor, plan, full=False):
    return check_joined(executor, Case(plan), build(plan), full)


class Hinted:
    """A graph in f32, unless it names a type, with its hints derived and applied."""

    def __init__(self, config, target=H100, force=None, forbid=None, kernel=None, settings=None):
        self.graph = parse_graph(config, DType.F32)
        self.executor = "host" if isinstance(target, Cpu) else "emulator"
        self.planner = Planner(self.graph, target, kernel, settings)
        self.before = join(Arrangement(self.planner))
        if self.executor == "host":  # times are only evidence
            profile = GraphProfile(self.before, {}, {node.name: 1 for node in self.graph.nodes}, "measured")
        else:
            profile = GraphProfile.predicted(self.before)
        self.derivation = derive(self.planner, profile, HintOverrides.parse(self.graph, force, forbid))
        self.after = join(self.derivation.arrangement)
        self.named = [spelt(self.graph, hint) for hint in self.derivation.hints]

    @property
    def waves(self):
        return [[task.name for task in wave] for wave in self.after.waves]

    def change(self, figure):
        return self.before.figures()[figure], self.after.figures()[figure]

    def check(self, tolerance=1e-5, executor=None):
        """Launch by launch within its bounds, and from end to end within this relative error."""
        check_hazards(self.after)
        found = checked(executor or self.executor, self.after)
        assert not found.failure and found.error_ratio <= 1
        exact = in_numpy(self.graph, make_inputs(Case(self.after)))
        assert output_error(self.after, found.outputs, exact) < tolerance


def random_graph(seed, count, **more):
    """Nodes mostly read recent results, so that there are chains and siblings as well as long edges."""
    rng = np.random.default_rng(seed)
    widths, nodes, parameters, read = {"x": 64}, {}, {}, set()

    def pick(names):
        return names[max(len(names) - int(rng.geometric(0.45)), 0)]

    for name in (f"n{number}" for number in range(count)):
        inputs, choice = [pick(list(widths))], rng.random()
        width = widths[inputs[0]]
        if choice < 0.35:
            op, parameters[f"w_{name}"] = "matmul", (int(rng.choice([32, 64])), width)
            width = parameters[f"w_{name}"][0]
        elif choice < 0.42:
            op, parameters[f"w_{name}"] = "rmsnorm", (width,)
        elif choice < 0.62:
            op = rng.choice(UNARY)
            inputs += ["0.25"] if op == "leaky_relu" else []
        else:
            op = rng.choice(BINARY)
            if choice < 0.69:
                parameters[f"w_{name}"] = (width,)
            else:
                inputs.append("-0.5" if choice < 0.74 else pick([n for n in widths if widths[n] == width]))
        nodes[name] = " ".join([op, *inputs, *([f"w_{name}"] if f"w_{name}" in parameters else [])])
        read.update(inputs)
        widths[name] = width
    outputs = [name for name in nodes if name not in read or rng.random() < 0.1]
    shuffled = {name: nodes[name] for name in rng.permutation(list(nodes)).tolist()}
    return written(shuffled, " ".join(outputs), rows=int(rng.choice([1, 3])), **parameters) | more
