"""From a kernel's own parts to a whole plan: the output, the epilogue, split-K and the generated source."""

from dataclasses import dataclass, field, replace

from tilesweep.errors import Rejected
from tilesweep.registry.code import Order
from tilesweep.registry.cuda import codegen
from tilesweep.registry.cuda.codegen import Members, Parameter
from tilesweep.registry.sources import amalgamate
from tilesweep.spec.buffers import BufferSpec, Role, Scalar
from tilesweep.spec.plan import Launch, Plan, Precision, Program
from tilesweep.spec.problem import Problem, Shape
from tilesweep.spec.settings import BlockOrder, Choices
from tilesweep.spec.target import MAX_GRID
from tilesweep.spec.tile_map import TileMap

_FINISH_SPAN = 4  # columns that a thread of the finishing launch takes
_FINISH_THREADS = 128


@dataclass(frozen=True)
class Pass:
    """One entry and its launch. `call` is a C++ statement that sees the parameters, `Config` and `shape`."""

    name: str
    header: str
    call: str
    parameters: tuple[Parameter, ...]
    threads: int
    tiles: TileMap
    shared_bytes: int = 0
    target_blocks: int = 1


@dataclass(frozen=True)
class Product:
    """A kernel's own parts. Its `call` also sees `output`, the Sink."""

    header: str
    call: str
    parameters: tuple[Parameter, ...]
    threads: int
    shared_bytes: int
    granule: Shape
    stages: int
    members: Members = field(default_factory=dict)  # of Config, beyond those that every kernel gets
    precision: Precision | None = None  # None: sums in the accumulator's type, rounded to nearest
    before: tuple[Pass, ...] = ()
    workspaces: tuple[BufferSpec, ...] = ()


def assemble(order: Order, product: Product) -> Plan:
    problem, choices = order.problem, order.choices
    # Steps apply to a whole sum, so with split-K they all wait for the finishing launch.
    fused = range(order.fused if choices.k_slices == 1 else 0)
    later = range(len(fused), len(problem.epilogue))
    finishes = choices.k_slices > 1 or len(later) > 0

    main = Pass(
        order.kernel,
        product.header,
        product.call,
        product.parameters,
        product.threads,
        _tile_map(choices),
        product.shared_bytes,
        choices.target_blocks or 1,
    )
    destination = (problem.accumulator, "partials") if finishes else (problem.out_dtype, "out")
    passes = [*product.before, _with_sink(main, problem, destination, "FusedSteps", fused)]
    generated = [codegen.config_struct(_members(order, product))]
    generated.append(codegen.steps_struct("FusedSteps", problem, fused))
    buffers = [*problem_buffers(order), *product.workspaces]
    if finishes:
        passes.append(_with_sink(_finish(order), problem, (problem.out_dtype, "out"), "LaterSteps", later))
        generated.append(codegen.steps_struct("LaterSteps", problem, later))
        sums = (choices.k_slices, problem.batch, problem.m, problem.n)
        buffers.append(BufferSpec("partials", problem.accumulator.storage, sums, Role.WORKSPACE))

    entries, launches = zip(*(_entry_and_launch(each, problem.shape) for each in passes), strict=True)
    source = amalgamate(*(each.header for each in passes)) + "\n".join(
        ["// ---- generated ----\nusing namespace tilesweep;\n", *generated, *entries]
    )
    return Plan(
        kernel=order.kernel,
        problem=problem,
        target=order.target,
        choices=choices,
        packings=order.packings,
        program=Program(source, tuple(launch.entry for launch in launches), order.target.arch),
        buffers=tuple(buffers),
        launches=launches,
        main=len(product.before),
        precision=product.precision or Precision(problem.accumulator),
        granule=product.granule,
        stages=product.stages,
    )


def problem_buffers(order: Order) -> list[BufferSpec]:
    """The packed inputs, the epilogue's operands and the output."""
    problem, (a, b) = order.problem, order.packings
    operands = [
        BufferSpec(name, problem.operand_dtype.storage, problem.operand_shape(extent))
        for name, extent in problem.operands().items()
    ]
    out = BufferSpec("out", problem.out_dtype.storage, (problem.batch, problem.m, problem.n), Role.OUTPUT)
    return [*a.buffers(problem, "a"), *b.buffers(problem, "b"), *operands, out]


def _tile_map(choices: Choices) -> TileMap:
    tiling = choices.scheme
    return TileMap(
        rows=tiling.elements_in_global_partition_m(),
        cols=tiling.elements_in_global_partition_n(),
        batches=tiling.global_partition_size.batches,
        slices=choices.k_slices,
        band=1 if choices.order is BlockOrder.COLUMN_MAJOR else choices.band_width,
    )


def _members(order: Order, product: Product) -> Members:
    choices, width = order.choices, order.choices.load_width
    decided = {
        "kUnroll": choices.unroll,
        "kPredicate": choices.predicate,
        "kPrefetch": choices.prefetch,
        "kShared": choices.shared,
    }
    return {
        "In": order.problem.dtype,
        "Acc": order.problem.accumulator,
        "Tiles": codegen.tiling_type(choices.scheme),
        "kThreads": product.threads,
        "kSharedBytes": product.shared_bytes,
        "kLoadBytes": width.bytes_per_thread if width else order.problem.dtype.itemsize,
        **{name: value for name, value in decided.items() if value is not None},
        "kSlices": choices.k_slices,
        "kBand": _tile_map(choices).band or 0,
        **product.members,
    }


def _finish(order: Order) -> Pass:
    rows = min(8, order.choices.scheme.elements_in_stage_m())
    rows = 1 << (rows.bit_length() - 1)
    cols = _FINISH_THREADS * _FINISH_SPAN // rows
    return Pass(
        "finish",
        "cuda/finish.cuh",
        f"finish_kernel<Config::kSlices, {rows}, {cols}>(partials, shape, output);",
        (codegen.reads(order.problem.accumulator, "partials"),),
        _FINISH_THREADS,
        TileMap(rows, cols),
    )


def _with_sink(
    plain: Pass, problem: Problem, destination: tuple[str, str], struct: str, steps: range
) -> Pass:
    element, buffer = destination
    operands = codegen.step_operands(problem, steps)
    sink = f"const Sink<{element}, {struct}> output{{{buffer}, shape, {{{', '.join(operands)}}}}};"
    parameters = (
        *plain.parameters,
        codegen.writes(element, buffer),
        *(codegen.reads(problem.operand_dtype, operand) for operand in operands),
    )
    return replace(plain, call=f"{sink}\n  {plain.call}", parameters=parameters)


def _entry_and_launch(each: Pass, shape: Shape) -> tuple[str, Launch]:
    name = f"tilesweep_{each.name}"
    sizes = [Parameter(f"int {size}", Scalar("int32", value)) for size, value in shape._asdict().items()]
    parameters = [*each.parameters, *sizes]
    bounds = f"__launch_bounds__({each.threads}, {each.target_blocks})"
    source = codegen.entry(name, bounds, parameters, ["const Shape shape{m, n, k, batch};", each.call])
    grid = each.tiles.grid(shape)
    for counted, size, limit in zip(("output tiles", "batches", "K slices"), grid, MAX_GRID, strict=True):
        if size > limit:
            raise Rejected(f"{each.name} needs a grid of {size} {counted}; CUDA allows {limit}")
    args = tuple(parameter.argument for parameter in parameters)
    return source, Launch(name, grid, (each.threads, 1, 1), each.shared_bytes, args, each.tiles)
