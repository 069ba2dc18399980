"""Reads a tiled kernel into its view."""

from dataclasses import dataclass, field, replace
from typing import TypeVar

from torch_mlir import ir

from mlirfuse.errors import LocatedError
from mlirfuse.ir.fields import read_fields
from mlirfuse.ir.functions import Function
from mlirfuse.ir.tiles.kernel import (
    AccessForm,
    Combine,
    Memory,
    ScanStart,
    Slot,
    Sweep,
    TiledKernel,
)
from mlirfuse.ir.views.kernel_reader import KernelReader
from mlirfuse.ir.views.nodes import Node, Result, Store
from mlirfuse.launch import Launch
from mlirfuse.tiling import Loop

T = TypeVar("T")


def read_tiled_kernel(function: Function) -> TiledKernel:
    return _TileReader(function).read()


def _fields(kind: type[T], op: ir.OpView) -> T:
    return read_fields(kind, op.attributes, op.location)


@dataclass
class _OpenSweep:
    loop: Loop
    accumulated: list[Result] = field(default_factory=list)
    puts: list[Slot] = field(default_factory=list)
    gets: list[Slot] = field(default_factory=list)


class _TileReader(KernelReader):
    def __init__(self, function: Function) -> None:
        super().__init__(function)
        self.launch = Launch()
        self.rows: Loop | None = None
        self.body: list[Sweep] = []
        self.open: list[_OpenSweep] = []
        self.states: dict[ir.Value, list[Result]] = {}
        self.sweep_of: dict[ir.Value, int] = {}  # of each state
        self.slots: dict[ir.Value, Slot] = {}
        self.known: set[Node] = set()
        self.forms: dict[Node, AccessForm] = {}
        self.staged: dict[Node, Memory] = {}
        self.scan_starts: dict[Node, ScanStart] = {}

    def read(self) -> TiledKernel:
        kernel = super().read()
        shapes = {replace(sweep.loop, backwards=False) for sweep in self.body}
        if self.rows is None or len(shapes) != 1:
            message = "a tiled kernel is a fuse.parallel around sweeps of one shape"
            raise LocatedError(message, self.function.op.location)
        swept = {store for sweep in self.body for store in sweep.stores}
        return TiledKernel(
            **kernel.fields,
            rows=self.rows,
            body=tuple(self.body),
            final=tuple(store for store in kernel.stores if store not in swept),
            forms=self.forms,
            staged=self.staged,
            scan_starts=self.scan_starts,
            launch=self.launch,
        )

    def read_op(self, op: ir.OpView) -> None:
        match op.operation.name:
            case "fuse.launch":
                self.launch = _fields(Launch, op)
                self.read_block(op.regions[0].blocks[0])
            case "fuse.parallel":
                self.rows = _fields(Loop, op)
                self.read_block(op.regions[0].blocks[0])
            case "fuse.sweep":
                self._sweep(op)
            case "fuse.accumulate":
                if not isinstance(result := self.values[op.operands[0]], Result):
                    raise LocatedError("only a reduction's result can accumulate", op.location)
                self.open[-1].accumulated.append(result)
            case "fuse.combine":
                self._combine(op)
            case "fuse.result":
                result = self.states[op.operands[0]][op.attributes["position"].value]
                self.values[op.result] = result
                self.known.update([] if self.open else [result])
            case "fuse.alloc":
                pass
            case "fuse.put":
                value, slot = op.operands
                node, memory = self.values[value], _fields(Memory, slot.owner)
                self.slots[slot] = Slot(self.table.sort(node) if memory.sorted else node, memory)
                self.open[-1].puts.append(self.slots[slot])
            case "fuse.get":
                self.open[-1].gets.append(self.slots[op.operands[0]])
                self.values[op.result] = self.slots[op.operands[0]].value
            case "fuse.stage":
                self.values[op.result] = self.values[op.operands[0]]
            case name:
                super().read_op(op)
                self._annotate(name, op)

    def read_reduce(self, op: ir.OpView) -> list[Node]:
        axes = self.open[-1].loop.axes if self.open else ()
        if list(op.attributes["dimensions"]) != sorted(axes):
            raise LocatedError("expected exactly the axes of the sweep around it", op.location)
        return self.reduction_of(op, nested_axes=axes if len(self.open) > 1 else ())

    def _annotate(self, name: str, op: ir.OpView) -> None:
        node: Node
        if name == "fuse.scan":
            self.scan_starts[self.values[op.results[0]].operands[0]] = _fields(ScanStart, op)
            return
        if name in ("fuse.store", "fuse.partial", "fuse.update"):
            node, neighbours = self.stores[-1], [op.operands[0].owner]
        elif name in ("fuse.load", "fuse.random"):
            node, neighbours = self.values[op.result], [use.owner for use in op.result.uses]
        else:
            return
        self.forms[node] = _fields(AccessForm, op)
        for stage in (other for other in neighbours if other.operation.name == "fuse.stage"):
            if (memory := _fields(Memory, stage)).outgoing == isinstance(node, Store):
                self.staged[node] = memory

    def _sweep(self, op: ir.OpView) -> None:
        self.open.append(sweep := _OpenSweep(_fields(Loop, op)))
        first_store = len(self.stores)
        self.read_block(op.regions[0].blocks[0])
        self.open.pop()
        self.states[op.result] = sweep.accumulated
        stores: tuple[Store, ...] = tuple(self.stores[first_store:])
        if self.open:
            if stores or sweep.loop != Loop(sweep.loop.axes):
                raise LocatedError("a sweep inside another is plain, and only reduces", op.location)
            return
        self.sweep_of[op.result] = len(self.body)
        self.body.append(
            Sweep(
                loop=sweep.loop,
                reductions=tuple(dict.fromkeys(r.reduction for r in sweep.accumulated)),
                stores=stores,
                known=frozenset(self.known),
                puts=tuple(sweep.puts),
                gets=tuple(sweep.gets),
                carries=tuple(self.sweep_of[state] for state in op.operands),
            )
        )

    def _combine(self, op: ir.OpView) -> None:
        (state,) = op.operands
        self.states[op.result] = self.states[state]
        number = self.sweep_of[op.result] = self.sweep_of[state]
        combines = (*self.body[number].combines, _fields(Combine, op))
        self.body[number] = replace(self.body[number], combines=combines)
