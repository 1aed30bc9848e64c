"""Host kernels for ops over rows, in f32. A block is a few whole rows."""

from typing import Any

from tilesweep.errors import Rejected
from tilesweep.ops.rows import RowOp, RowShape
from tilesweep.registry.code import Space
from tilesweep.registry.cuda.rows import ROWS
from tilesweep.registry.dyn_kernel import DynKernel
from tilesweep.registry.host import code
from tilesweep.registry.host.code import InstructionSet, OnHost
from tilesweep.registry.sources import amalgamate
from tilesweep.spec.arithmetic import ceil_div
from tilesweep.spec.buffers import Argument, Pointer, Role, Scalar
from tilesweep.spec.plan import Plan
from tilesweep.spec.schedule import Launch, Program, Schedule
from tilesweep.spec.settings import Choices, Settings
from tilesweep.spec.target import Cpu
from tilesweep.spec.tile_map import TileMap
from tilesweep.spec.types import DType

_LEAST_ELEMENTS_A_THREAD = 2**15  # fewer take less time than waking it
_BLOCK_ELEMENTS, _BLOCK_ROWS = 2**15, 16  # whichever is more, since softmax overlaps a block's rows
_PREFETCH_ELEMENTS, _MOST_PREFETCH_ROWS = 4096, 4


class HostRowCode(OnHost[RowOp]):
    """Its source is kernels/host/rows/OP.h, with the entry `tilesweep_OP`."""

    def __init__(self, op: type[RowOp], isa: InstructionSet) -> None:
        super().__init__(isa)
        self.op = op.name

    @classmethod
    def declared(cls, op: type[RowOp]) -> list[DynKernel]:
        """One for each instruction set."""
        return [
            each.in_family(DynKernel.unpacked(f"host_{op.name}", each, each.isa.quality, (DType.F32,)))
            for each in (cls(op, isa) for isa in (code.AVX512, code.AVX2, code.PORTABLE))
        ]

    def definitions(self, op: Any) -> tuple[str, str]:
        """Generated C, for before the source and after it."""
        return "", ""

    def choose(self, op: RowOp, target: Cpu, settings: Settings) -> Choices:
        for spec in (spec for spec in op.tensors if spec.format is not DType.F32):
            raise Rejected(f"host_{self.op} works in f32, and {spec.name} is {spec.format}")
        threads = code.threads_for(op.rows * op.cols, _LEAST_ELEMENTS_A_THREAD, target, settings)
        most = max(ceil_div(_BLOCK_ELEMENTS, op.cols), _BLOCK_ROWS)
        rows = int(settings.get(ROWS, code.even_part(ceil_div(op.rows, threads), most)))
        prefetch = min(ceil_div(_PREFETCH_ELEMENTS, op.cols), _MOST_PREFETCH_ROWS)
        defaults = {"threads": threads, "unroll": 4, **({"prefetch": prefetch} if op.reduces else {})}
        return Choices(lone_sizes=((ROWS, rows),), **self.picked(settings, defaults))

    def plan(self, kernel: DynKernel, op: RowOp, target: Cpu, choices: Choices) -> Plan:
        rows, unroll = dict(choices.lone_sizes)[ROWS], choices.unroll or 1
        macros = {
            "LANES": self.isa.lanes,
            "UNROLL": unroll,
            "PREFETCH": choices.prefetch or 0,
            "BLOCK_ROWS": rows,
        }
        types = {spec.name: f"{'const ' * (spec.role is Role.INPUT)}float*" for spec in op.tensors}
        members = "".join(f"  {kind} {name};\n" for name, kind in types.items())
        lines = [
            "// ---- generated ----",
            *(f"#define {name} {value}" for name, value in macros.items()),
            f"\ntypedef long long i64;\n\ntypedef struct {{\n{members}  i64 rows, cols;\n}} Arguments;\n",
        ]
        for name, kind in types.items():
            _, before, after = op.view(name)
            start = f"x->{name} + row * (x->cols + {before + after}) + {before}"
            lines.append(
                f"static inline {kind} {name}_row(const Arguments* x, i64 row) {{ return {start}; }}"
            )
        first, last = self.definitions(op)
        source = "\n".join([*lines, first, amalgamate(f"host/rows/{self.op}.h") + last])

        entry, tiles = f"tilesweep_{self.op}", TileMap(rows, None)
        args: tuple[Argument, ...] = (*map(Pointer, types), *(Scalar("int64", size) for size in op.sizes))
        launch = Launch(entry, tiles.grid(op.sizes), (choices.threads or 1, 1, 1), 0, args, tiles)
        program = Program(
            source, (entry,), self.isa.name, self.isa.options, compiler="cc", filename="kernel.c"
        )
        return Plan(
            op=op,
            kernel=kernel.name,
            target=target,
            choices=choices,
            schedule=Schedule.of(program, (spec.buffer for spec in op.tensors), [launch]),
            tile=RowShape(rows, unroll * self.isa.lanes),
            granule=RowShape(1, 1),
        )

    def space(self, op: RowOp, target: Cpu) -> Space:
        space = {
            ROWS: (1, 4, 16, 64),
            "decisions.unroll_loop.factor": (1, 2, 4, 8),
            **code.threads_space(target),
        }
        return {**space, "decisions.prefetch_memory.distance": (0, 1, 2, 4)} if op.reduces else space
