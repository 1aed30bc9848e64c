"""Arrangement: how a graph is to run. Each hint changes it, or is refused with the reason."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from tilesweep.analysis.constants import CONSTANTS
from tilesweep.errors import Rejected
from tilesweep.graph.merge import CacheRequest
from tilesweep.graph.model import MATMUL, in_dependency_order
from tilesweep.graph.tasks import packed_weights
from tilesweep.graph.tensors import Kind, side_by_side
from tilesweep.graph.units import Planner, Unit, fused
from tilesweep.spec import hints
from tilesweep.spec.buffers import BufferSpec, Role
from tilesweep.spec.hints import OptimizationHint
from tilesweep.spec.target import Cpu, Gpu

# Hints are applied in this order, since each kind builds on what those before it have settled.
PHASES: tuple[type[OptimizationHint], ...] = (
    *(hints.FuseNodes, hints.TileOperation, hints.ReorderOps, hints.Parallelize),
    *(hints.InPlaceOp, hints.CacheTensor, hints.Prefetch, hints.PreAllocate),
)
_NOT_ON_THE_HOST: dict[type[OptimizationHint], str] = {
    hints.Parallelize: "the host has no streams: each launch already has all of its threads",
    hints.CacheTensor: "a CPU offers no cache policy",
    hints.Prefetch: "a CPU's L2 belongs to one core, and no core is free to fill it",
}
_MOST_PLACE_BYTES = 2**32  # the largest tensor there can be
Wave = list[int]  # the keys of units that run side by side


class Arrangement:
    def __init__(self, planner: Planner) -> None:
        self.planner, self.graph, self.target = planner, planner.graph, planner.target
        graph = planner.graph
        self.units = {index: Unit(((index,),)) for index in graph.order}  # a unit's key is its first node
        self.unit_of = {index: index for index in graph.order}
        self.rank = {index: place for place, index in enumerate(graph.order)}
        self.slots = {index: side_by_side([each])[0] for index, each in enumerate(graph.tensors)}
        self.carried: dict[int, list[CacheRequest]] = {}  # by the unit whose launch makes the requests
        self.beside: dict[int, list[CacheRequest]] = {}  # by the wave that gains a launch for them
        self.arena: dict[str, int] = {}  # bytes, by buffer
        self._requested: set[str] = set()
        self._kept_bytes = 0
        self._waves: list[Wave] | None = None
        self._wave_of: dict[int, int] = {}

    @property
    def waves(self) -> list[Wave]:
        if self._waves is None:
            needs = {key: self.needs(key) for key in self.units}
            order = in_dependency_order(needs, lambda key: max(self.rank[n] for n in self.units[key].nodes))
            return self._set_waves([[key] for key in order])
        return self._waves

    @property
    def l2_budget(self) -> int:
        return int(self.target.l2_bytes * CONSTANTS.l2_share)

    def wave_of(self, node: int) -> int:
        if self._waves is None:
            self._set_waves(self.waves)
        return self._wave_of[self.unit_of[node]]

    def takes(self, kind: type[OptimizationHint]) -> bool:
        return not (isinstance(self.target, Cpu) and kind in _NOT_ON_THE_HOST)

    def needs(self, key: int) -> list[int]:
        """The units that must have run before this one."""
        inputs = self.units[key].inputs(self.graph)
        return [self.unit_of[node] for tensor in inputs for node in self.graph.sources(tensor)]

    def reading_waves(self, tensor: int) -> list[int]:
        """Of the units that read it, other than the one that makes it."""
        own = self.unit_of.get(self.graph.producer.get(tensor, -1))
        keys = {self.unit_of[node] for node in self.graph.readers[tensor]}
        return sorted(self.wave_of(key) for key in keys if key != own)

    def apply(self, hint: OptimizationHint) -> None:
        """In the order of PHASES. Raises Rejected, and changes nothing, if the hint is illegal."""
        if not self.takes(type(hint)):
            raise Rejected(_NOT_ON_THE_HOST[type(hint)])
        match hint:
            case hints.FuseNodes(nodes):
                self._fuse(self._nodes(nodes, least=2))
            case hints.TileOperation(node, size):
                self._tile(*self._nodes([node]), size=size)
            case hints.ReorderOps(order):
                self._reorder(self._nodes(order, least=2))
            case hints.Parallelize(nodes):
                self._parallelize(self._nodes(nodes, least=2))
            case hints.InPlaceOp(node):
                self._in_place(*self._nodes([node]))
            case hints.CacheTensor(tensor):
                self._keep(self._tensor(tensor))
            case hints.Prefetch(tensor):
                self._prefetch(self._tensor(tensor))
            case hints.PreAllocate(tensor, size):
                self._preallocate(self._tensor(tensor), size)

    def _nodes(self, nodes: Sequence[int], least: int = 1) -> Sequence[int]:
        if len(set(nodes)) < max(len(nodes), least):
            raise Rejected(f"it needs at least {least} nodes, each named once")
        if max(nodes) >= len(self.graph.nodes):
            raise Rejected(f"there is no node {max(nodes)}; the last is {len(self.graph.nodes) - 1}")
        return nodes

    def _tensor(self, tensor: int) -> int:
        if tensor >= len(self.graph.tensors):
            raise Rejected(f"there is no tensor {tensor}; the last is {len(self.graph.tensors) - 1}")
        node = self.graph.producer.get(tensor)
        if node is not None and tensor not in self.units[self.unit_of[node]].results(self.graph):
            raise Rejected(f"{self.graph.tensors[tensor].name} is fused away, and never reaches memory")
        return tensor

    def _set_waves(self, waves: list[Wave]) -> list[Wave]:
        self._waves = waves
        self._wave_of = {key: place for place, wave in enumerate(waves) for key in wave}
        return waves

    def _shares_buffer(self, tensor: int) -> bool:
        return self.graph.tensors[tensor].shape[-1] != self.slots[tensor].buffer.shape[-1]

    def _fuse(self, nodes: Sequence[int]) -> None:
        graph = self.graph
        for node in nodes:
            if len(self.units[self.unit_of[node]].nodes) > 1:
                raise Rejected(f"{graph.nodes[node].name} is already fused")
        unit = fused(graph, sorted(nodes, key=self.rank.__getitem__))
        results = unit.results(graph)
        # A matmul takes whole buffers, so a part of a stack can be read only by the other kinds of launch.
        if unit.op(graph) == MATMUL:
            for tensor in filter(self._shares_buffer, unit.inputs(graph)):
                raise Rejected(f"{graph.tensors[tensor].name} shares a buffer, which an epilogue cannot read")
        if unit.is_stack:
            for reader in (reader for tensor in results for reader in graph.readers[tensor]):
                if self.units[self.unit_of[reader]].op(graph) == MATMUL:
                    raise Rejected(f"{graph.nodes[reader].name} needs its input in a buffer of its own")
        elif len(unit.chains) > 1:
            self._require_no_detour(unit)
        self.planner.plans(unit)

        for node in nodes:
            del self.units[node]
            self.unit_of[node] = unit.nodes[0]
        self.units[unit.nodes[0]] = unit
        if unit.is_stack:
            self.slots |= zip(results, side_by_side([graph.tensors[t] for t in results]), strict=True)
        self._waves = None

    def _require_no_detour(self, unit: Unit) -> None:
        """Its matmuls share their input, so a path could leave it and come back only through an operand."""
        graph, inside = self.graph, set(unit.nodes)
        waiting = [node for tensor in unit.inputs(graph)[1:] for node in graph.sources(tensor)]
        for node in inside.intersection(waiting):
            raise Rejected(f"the caller needs {graph.nodes[node].name} in the middle of them")
        seen = set(waiting)
        while waiting:
            for node in self.units[self.unit_of[waiting.pop()]].nodes:
                if inside.intersection(graph.needs[node]):
                    raise Rejected(f"{graph.nodes[node].name} would have to run in the middle of them")
                waiting += (new := set(graph.needs[node]) - seen)
                seen |= new

    def _tile(self, node: int, *, size: int) -> None:
        key, name = self.unit_of[node], self.graph.nodes[node].name
        if self.graph.nodes[node].op != MATMUL:
            raise Rejected(f"{name} is not a matmul, so it has no tiles")
        if self.units[key].tile_size is not None:
            raise Rejected(f"the launch of {name} already has the tile size {self.units[key].tile_size}")
        self.planner.plans(unit := replace(self.units[key], tile_size=size))
        self.units[key] = unit

    def _reorder(self, order: Sequence[int]) -> None:
        """The nodes that it names swap places among themselves."""
        graph, before = self.graph, (self.rank, self.waves)
        rank = self.rank | dict(zip(order, sorted(self.rank[node] for node in order), strict=True))
        for index, node in enumerate(graph.nodes):
            for needed in graph.needs[index]:
                if rank[needed] > rank[index]:
                    raise Rejected(f"{node.name} would run before {graph.nodes[needed].name}, which it needs")
        self.rank, self._waves = rank, None
        if self.waves == before[1]:
            self.rank = before[0]
            raise Rejected("the launches already run in that order")

    def _parallelize(self, nodes: Sequence[int]) -> None:
        graph, waves = self.graph, self.waves
        places = sorted({self.wave_of(node) for node in nodes})
        if len(places) < len(nodes):
            raise Rejected(f"some of {graph.names(nodes)} already run together")
        span = waves[places[0] : places[-1] + 1]
        together = [key for place in places for key in waves[place]]
        dependent = set(together)
        for wave in span:
            waits = [need for key in wave for need in self.needs(key) if need in dependent]
            if waits and wave[0] in together:
                raise Rejected(
                    f"there is a path between them: {graph.names(wave)} needs {graph.names(waits[:1])}"
                )
            dependent.update(wave if waits else ())
        # What lies between them moves behind, or ahead if one of them needs it.
        needed = set(together)
        for wave in reversed(span):
            if needed.intersection(wave):
                needed.update(wave, *map(self.needs, wave))
        ahead = [wave for wave in span if wave[0] in needed and wave[0] not in together]
        behind = [wave for wave in span if wave[0] not in needed]
        self._set_waves([*waves[: places[0]], *ahead, together, *behind, *waves[places[-1] + 1 :]])

    def _in_place(self, node: int) -> None:
        graph, unit = self.graph, self.units[self.unit_of[node]]
        name, result = graph.nodes[node].name, unit.results(graph)[0]
        if not graph.nodes[unit.nodes[0]].is_elementwise:
            raise Rejected(f"{name} runs in the launch of a {unit.op(graph)}, which is not element-wise")
        if graph.tensors[result].kind is Kind.OUTPUT:
            raise Rejected(f"{graph.tensors[result].name} is an output, so it goes to the caller's buffer")
        if self.slots[result].buffer.name != graph.tensors[result].name:
            raise Rejected(f"{name} already runs in place")
        reasons = []
        for index in unit.inputs(graph):
            tensor = graph.tensors[index]
            if tensor.kind is not Kind.VALUE:
                reasons.append(f"{tensor.name} is the caller's")
            elif tensor.type != graph.tensors[result].type or self._shares_buffer(index):
                reasons.append(f"the buffer of {tensor.name} has another size or type")
            elif sum(wave >= self.wave_of(node) for wave in self.reading_waves(index)) > 1:
                reasons.append(f"{tensor.name} is still needed")
            else:
                # Later nodes may already have taken over the result's buffer.
                for heir in self._heirs(result):
                    self.slots[heir] = self.slots[index]
                return
        raise Rejected(f"no input can be overwritten: {'; '.join(reasons)}")

    def _heirs(self, tensor: int) -> list[int]:
        graph, heirs = self.graph, [tensor]
        for each in heirs:
            units = {self.units[self.unit_of[reader]] for reader in graph.readers[each]}
            results = (result for unit in units for result in unit.results(graph))
            heirs += [r for r in results if r != each and self.slots[r].buffer == self.slots[tensor].buffer]
        return heirs

    def buffers_of(self, tensor: int) -> list[BufferSpec]:
        """As its first reader has it, which for a matmul's weights is packed."""
        for reader in sorted(self.graph.readers[tensor], key=self.wave_of)[:1]:
            for tensors, buffers in packed_weights(self.planner, self.units[self.unit_of[reader]]):
                if tensor in tensors:
                    return list(buffers.values())
        return [self.slots[tensor].buffer]

    def host_unit(self, places: Iterable[int]) -> int | None:
        """The first unit in these waves that is no matmul."""
        keys = (key for place in places for key in self.waves[place])
        return next((key for key in keys if self.units[key].op(self.graph) != MATMUL), None)

    def _keep(self, tensor: int) -> None:
        name, readers = self.graph.tensors[tensor].name, self.reading_waves(tensor)
        if isinstance(self.target, Gpu) and self.target.capability < (8, 0):
            raise Rejected(f"L2 eviction priorities need sm_80, and {self.target.name} is {self.target.arch}")
        if len(set(readers)) < 2:
            raise Rejected(f"{name} is not reused: no launch reads it after its first reader")
        self._kept_bytes += self._request(tensor, range(readers[0], readers[-1]), keep=True)

    def _prefetch(self, tensor: int) -> None:
        readers = self.reading_waves(tensor)
        ready = max((self.wave_of(node) + 1 for node in self.graph.sources(tensor)), default=0)
        if not readers or readers[0] <= ready:
            raise Rejected(
                f"no launch runs between {self.graph.tensors[tensor].name} being ready and being read"
            )
        self._request(tensor, range(readers[0] - 1, readers[0]), keep=False)

    def _request(self, tensor: int, places: range, keep: bool) -> int:
        """By a launch of the first two of these waves if one can carry it, else by one beside the first."""
        name, buffers = self.graph.tensors[tensor].name, self.buffers_of(tensor)
        if (mark := f"{buffers[0].name} {places[0]} {keep}") in self._requested:
            raise Rejected(f"the buffer of {name} is already requested")
        key = self.host_unit(places[:2])
        table, place = (self.beside, places[0]) if key is None else (self.carried, key)
        earlier = table.get(place, [])
        taken = self._kept_bytes + sum(each.buffer.nbytes for each in earlier if not each.keep)
        if (size := sum(buffer.nbytes for buffer in buffers)) > self.l2_budget - taken:
            raise Rejected(
                f"{name} takes {size} bytes, and {self.l2_budget - taken} of the L2 budget are left"
            )
        table[place] = [*earlier, *(CacheRequest(buffer, keep) for buffer in buffers)]
        self._requested.add(mark)
        return size

    def _preallocate(self, tensor: int, size: int) -> None:
        name, buffer = self.graph.tensors[tensor].name, self.slots[tensor].buffer
        if buffer.role is not Role.WORKSPACE:
            raise Rejected(f"the buffer of {name} is the caller's")
        if buffer.name in self.arena:
            raise Rejected(f"the buffer of {name} already has a place")
        if size < buffer.nbytes:
            raise Rejected(f"{name} needs {buffer.nbytes} bytes, not {size}")
        if size > _MOST_PLACE_BYTES:
            raise Rejected(f"a place in the arena has at most {_MOST_PLACE_BYTES} bytes, not {size}")
        self.arena[buffer.name] = size
