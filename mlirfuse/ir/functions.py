"""Functions whose leading arguments are symbols, and the attributes on their signatures."""

import itertools
from collections.abc import Mapping, Sequence

from torch_mlir import ir

from mlirfuse.ir.affine import SYMBOL, Symbol
from mlirfuse.ir.builders.values import mlir_type
from mlirfuse.sizes import Expr, symbol

SHAPE = "fuse.shape"  # of a tensor argument, or of an allocation
STRIDES = "fuse.strides"  # of a tensor argument or result, or of an allocation
DESTINATION = "fuse.destination"  # of a result: the argument that it overwrites
DONATED = "fuse.donated"  # of a tensor argument: the caller has no more use for it
FOREIGN = "fuse.foreign"  # of a function of ours: some of its linalg is not in the normal form
SIZE = "fuse.size"  # of a flat buffer
TARGET = "fuse.target"  # of the module

_PARAMETER = "fuse.parameter"

Attributes = Mapping[str, ir.Attribute]


def functions_in(module: ir.Module) -> list["Function"]:
    ops = (op.operation for op in module.body.operations)
    return [Function(op) for op in ops if op.name == "func.func" and len(op.regions[0].blocks)]


class Function:
    """A `func.func` with one block."""

    def __init__(self, op: ir.Operation) -> None:
        self.op = op
        self.block = op.regions[0].blocks[0]

    @staticmethod
    def create(
        name: str,
        symbols: Sequence[Symbol],
        arguments: Sequence[tuple[ir.Type, Attributes]],
        attributes: Attributes | None = None,
    ) -> "Function":
        """An empty function at the insertion point. `finish` ends it."""
        typed = [*((mlir_type("index"), {SYMBOL: s.attribute()}) for s in symbols), *arguments]
        types = [kind for kind, _ in typed]
        signature = {
            "sym_name": ir.StringAttr.get(name),
            "function_type": ir.TypeAttr.get(ir.FunctionType.get(types, [])),
            "arg_attrs": ir.ArrayAttr.get([ir.DictAttr.get(dict(a)) for _, a in typed]),
        }
        op = ir.Operation.create(
            "func.func", [], [], {**signature, **(attributes or {})}, regions=1
        )
        op.regions[0].blocks.append(*types)
        return Function(op)

    def finish(self, results: Sequence[tuple[ir.Value, Attributes]] = ()) -> None:
        with ir.InsertionPoint(self.block):
            ir.Operation.create("func.return", [], [value for value, _ in results])
        signature = ir.FunctionType.get(
            list(self.block.arguments.types), [v.type for v, _ in results]
        )
        self.op.attributes["function_type"] = ir.TypeAttr.get(signature)
        if results:
            attributes = [ir.DictAttr.get(dict(a)) for _, a in results]
            self.op.attributes["res_attrs"] = ir.ArrayAttr.get(attributes)

    @property
    def name(self) -> str:
        return str(self.op.attributes["sym_name"].value)

    def _attributes(self, name: str, count: int) -> list[Attributes]:
        if name not in self.op.attributes:
            return [{}] * count
        return [{entry.name: entry.attr for entry in d} for d in self.op.attributes[name]]

    @property
    def argument_attributes(self) -> list[Attributes]:
        return self._attributes("arg_attrs", len(self.block.arguments))

    @property
    def symbols(self) -> list[Symbol]:
        return [Symbol.read(a[SYMBOL]) for a in self.argument_attributes if SYMBOL in a]

    @property
    def parameters(self) -> dict[str, ir.Value]:
        """The planner's numbers. In maps they follow the symbols, and they lead the body."""
        ops = itertools.takewhile(lambda op: op.operation.name == _PARAMETER, self.block)
        return {op.attributes["name"].value: op.result for op in ops}

    def parameter(self, name: str) -> Expr:
        """The planner's number of this name, which is declared on first use."""
        known = self.parameters
        if name not in known:
            last = next(reversed(known.values()), None)
            place = ir.InsertionPoint.after(last.owner) if last else None
            with place or ir.InsertionPoint.at_block_begin(self.block), self.op.location:
                named = {"name": ir.StringAttr.get(name)}
                known[name] = ir.Operation.create(_PARAMETER, [mlir_type("index")], [], named)
        return symbol(len(self.symbols) + list(known).index(name)).expr

    @property
    def arguments(self) -> list[tuple[ir.Value, Attributes]]:
        """Those after the symbols."""
        pairs = zip(self.block.arguments, self.argument_attributes, strict=True)
        return [(value, attributes) for value, attributes in pairs if SYMBOL not in attributes]

    @property
    def results(self) -> list[tuple[ir.Value, Attributes]]:
        values = list(self.block.operations[len(self.block.operations) - 1].operands)
        return list(zip(values, self._attributes("res_attrs", len(values)), strict=True))

    def strings(self, name: str) -> list[str]:
        """An attribute that is an array of strings; empty if it is missing."""
        return [s.value for s in self.op.attributes[name]] if name in self.op.attributes else []


def strings_attribute(strings: Sequence[str]) -> ir.Attribute:
    return ir.ArrayAttr.get([ir.StringAttr.get(string) for string in strings])
