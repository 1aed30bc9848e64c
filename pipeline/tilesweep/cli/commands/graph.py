"""Profile a graph of operations, apply hints to it, and give each a verdict."""

from tilesweep.cli import run
from tilesweep.cli.launch import Command
from tilesweep.config.graphs import graph_composer, read_graph_job
from tilesweep.graph.summary import summary

GRAPH = Command("graph", graph_composer, read_graph_job, summary)
_HELP = f"""\
{__doc__}

usage: tilesweep graph [-m] [--dry-run] [--config-dir DIR] [key=value ...]

  graph=llama_block|mlp|YOUR_OWN  graph.tokens=1  graph.sizes.hidden=576
  graph.dtype=f16|bf16|f32  graph.weights=dense|q8_0|q4_k|...
  graph.model=FILE|FOLDER|hf://owner/repo  graph.layer=0
  'graph.force=[{{FuseNodes:[gate,act]}}]'  'graph.forbid=[Prefetch]'  graph.forbid=all
  target=auto|host|h100|...  kernel=, tiling.* and decisions.* apply to every matmul

example:
  tilesweep graph graph.model=hf://HuggingFaceTB/SmolLM2-135M-Instruct graph.weights=q8_0 target=host"""


def main(arguments: list[str]) -> int:
    if {"-h", "--help"} & set(arguments):
        print(_HELP)
        return 0
    return run.main(arguments, GRAPH)
