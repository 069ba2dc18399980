"""The loops of a tiled kernel, for the passes that edit them in place."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch_mlir import ir

from mlirfuse.errors import LocatedError
from mlirfuse.ir.affine import read_map
from mlirfuse.ir.fields import attributes_of, read_fields, update_fields
from mlirfuse.ir.functions import Function
from mlirfuse.ir.tiles.kernel import Combine, Scope
from mlirfuse.ir.views.kernel import AXES
from mlirfuse.sizes import Expr
from mlirfuse.tiling import Loop


def children(op: ir.Operation, *names: str) -> list[ir.Operation]:
    """The ops of these names that stand directly in its body."""
    ops = (child.operation for child in op.regions[0].blocks[0].operations)
    return [child for child in ops if child.name in names]


def edit(op: ir.Operation, kind: type, **changes: Any) -> None:
    """Change some fields of the op's attributes, which are a `kind`."""
    update_fields(op, replace(read_fields(kind, op.attributes, op.location), **changes))


class LoopOp:
    def __init__(self, op: ir.Operation) -> None:
        self.op, self.shape = op, read_fields(Loop, op.attributes, op.location)

    def update(self, **changes: Any) -> None:
        self.shape = replace(self.shape, **changes)
        update_fields(self.op, self.shape)

    @property
    def accumulated(self) -> list[ir.Value]:
        return [op.operands[0] for op in children(self.op, "fuse.accumulate")]

    def combines(self) -> Iterator[tuple[ir.Operation, Combine]]:
        """Those of a sweep's state, in their order."""
        users = [use.owner for use in self.op.result.uses]
        while users and users[0].operation.name == "fuse.combine":
            op = users[0].operation
            yield op, read_fields(Combine, op.attributes, op.location)
            users = [use.owner for use in op.result.uses]

    def combine_first(self, scope: Scope) -> None:
        """Combine a sweep's state over `scope`, ahead of the combines that it has."""
        if self.accumulated and all(combine.scope is not scope for _, combine in self.combines()):
            state, attributes = self.op.result, attributes_of(Combine(scope))
            with ir.InsertionPoint.after(self.op), self.op.location:
                op = ir.Operation.create("fuse.combine", [state.type], [state], attributes)
            state.replace_all_uses_except(op.result, op)


@dataclass(frozen=True)
class LoopNest:
    function: Function
    rows: LoopOp
    sweeps: tuple[LoopOp, ...]
    is_launched: bool

    @staticmethod
    def of(function: Function) -> LoopNest | None:
        """None if the kernel has not been tiled."""
        launches = children(function.op, "fuse.launch")
        loops = children(launches[0] if launches else function.op, "fuse.parallel")
        if not loops:
            return None
        if not (sweeps := children(loops[0], "fuse.sweep")):
            raise LocatedError("a tiled kernel needs a fuse.sweep", loops[0].location)
        return LoopNest(function, LoopOp(loops[0]), tuple(map(LoopOp, sweeps)), bool(launches))

    @property
    def inner(self) -> Loop:
        """The shape that all sweeps have in common."""
        return self.sweeps[0].shape

    @property
    def extents(self) -> list[Expr]:
        return read_map(self.function.op.attributes[AXES])

    def ops(self, *names: str) -> list[ir.Operation]:
        """Those of these names in the sweeps and between them."""
        return [op for loop in (*self.sweeps, self.rows) for op in children(loop.op, *names)]
