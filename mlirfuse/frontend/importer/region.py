"""Imports a region as a function on tensors, with its symbols, strides and source lines."""

from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import fx
from torch_mlir import ir
from torch_mlir.extras.fx_importer import ContextCache, FxImporter, GraphNodeImporter

from mlirfuse.frontend.dynamo.sources import operator_name, user_line
from mlirfuse.frontend.importer.rules.base import Site
from mlirfuse.frontend.importer.rules.table import positional_arguments, rule_for
from mlirfuse.frontend.importer.symbols import SymbolTable, sympy_of
from mlirfuse.frontend.importer.terms import ELEMENT_TYPES, Term, TermBuilder
from mlirfuse.frontend.partition.partitioner import Region
from mlirfuse.frontend.partition.support import fake, is_number
from mlirfuse.ir.affine import SYMBOL, map_attribute
from mlirfuse.ir.builders.tensors import Tensor, tensor_type
from mlirfuse.ir.builders.values import mlir_type, number_attribute
from mlirfuse.ir.functions import (
    DESTINATION,
    DONATED,
    FOREIGN,
    SHAPE,
    STRIDES,
    Attributes,
    Function,
)
from mlirfuse.ir.locations import source_location
from mlirfuse.ir.torch_dialect import STRICT_SHAPES, load_torch_dialects
from mlirfuse.ir.views.nodes import NodeTable, Parameter
from mlirfuse.sizes import Expr
from mlirfuse.torch_private import OpOverload


@dataclass(frozen=True)
class Imported:
    """The function takes the region's inputs and then `numbers`, the values of those nodes."""

    module: ir.Module
    numbers: tuple[fx.Node, ...]
    strides: dict[int, tuple[Expr, ...]]


def import_region(region: Region, name: str, symbols: SymbolTable, *, for_gpu: bool) -> Imported:
    """Call it inside `mlir_context`."""
    load_torch_dialects(ir.Context.current)
    module = ir.Module.create()
    with ir.InsertionPoint(module.body):
        function = Function.create(name, [], [], {STRICT_SHAPES: ir.UnitAttr.get()})
    with ir.InsertionPoint(function.block):
        importer = _Importer(FxImporter(module=module), region, function, symbols, for_gpu=for_gpu)
        results = importer.run()
    importer.builder.declare_symbols(len(symbols.values))
    for argument in importer.arguments:  # the symbols must lead, and arguments can only be appended
        argument.replace_all_uses_with(
            moved := function.block.add_argument(argument.type, argument.location)
        )
        results = [(moved if value == argument else value, a) for value, a in results]
    for argument in reversed(importer.arguments):
        function.block.erase_argument(argument.arg_number)
    attributes = [
        {SYMBOL: symbol.attribute()} for symbol in symbols.symbols()
    ] + importer.argument_attributes
    function.op.attributes["arg_attrs"] = ir.ArrayAttr.get(
        [ir.DictAttr.get(dict(a)) for a in attributes]
    )
    function.finish(results)
    return Imported(module, tuple(importer.numbers.values()), importer.strides)


class _Locations(ContextCache):
    def get_node_location(self, node: fx.Node) -> ir.Location:
        return source_location(operator_name(node), *user_line(node))


@dataclass(frozen=True, eq=False)
class _Call:
    """Stands in for a node, once its operands are promoted, widened and broadcast."""

    name: str
    args: Any
    kwargs: Any
    result_type: ir.Type


class _Importer(GraphNodeImporter):
    """The methods that start with `_import` or `_unpack` are torch-mlir's hooks."""

    def __init__(
        self,
        owner: FxImporter,
        region: Region,
        function: Function,
        symbols: SymbolTable,
        *,
        for_gpu: bool,
    ) -> None:
        context = ir.Context.current
        super().__init__(owner, context, _Locations(context), function.block)
        self.region, self.function, self.symbols = region, function, symbols
        self.builder, self.for_gpu = TermBuilder(function, self._call), for_gpu
        self.arguments: list[ir.Value] = []
        self.argument_attributes: list[Attributes] = []
        self.strides: dict[int, tuple[Expr, ...]] = {}
        self.numbers: dict[sympy.Expr, fx.Node] = {}
        self._number_terms: dict[sympy.Expr, Term] = {}
        self.values: dict[fx.Node, Any] = {}

    def run(self) -> list[tuple[ir.Value, Attributes]]:
        for node in self.region.inputs:
            self.values[node] = self._input(node.meta["val"])
        self.import_nodes(self.region.nodes)
        results: list[tuple[ir.Value, Attributes]] = [
            (
                self.values[node].tensor.raw,
                {STRIDES: map_attribute(self.symbols.strides(node.meta["val"]))},
            )
            for node in self.region.outputs
        ]
        for node in self.region.updates:
            position = number_attribute(self.region.inputs.index(node.args[0]), "i64")
            results.append((self.values[node].tensor.raw, {DESTINATION: position}))
        return results

    def _argument(self, kind: ir.Type, attributes: Attributes) -> ir.Value:
        self.argument_attributes.append(attributes)
        self.arguments.append(self.function.block.add_argument(kind, ir.Location.current))
        return self.arguments[-1]

    def _input(self, value: torch.Tensor) -> Term:
        if value.device != self.region.device:
            return self._scalar(floats=value.is_floating_point()).to(value.dtype)
        shape, element = self.symbols.shape(value), ELEMENT_TYPES[value.dtype]
        strides = self.strides[len(self.argument_attributes)] = self.symbols.strides(value)
        attributes = {SHAPE: map_attribute(shape), STRIDES: map_attribute(strides)}
        if len(self.argument_attributes) in self.region.donated:
            attributes[DONATED] = ir.UnitAttr.get()
        raw = self._argument(tensor_type(shape, element), attributes)
        return Term(self.builder, Tensor(raw, shape, element), value.dtype)

    def _scalar(self, *, floats: bool) -> Term:
        """A new argument that is passed by value, in full precision."""
        dtype = torch.float64 if floats else torch.int64
        raw = self._argument(mlir_type(ELEMENT_TYPES[dtype]), {})
        parameter = NodeTable().add(Parameter(ELEMENT_TYPES[dtype], (), 0))
        return Term(
            self.builder, self.builder.generic((), [], [], [parameter], lambda _: raw)[0], dtype
        )

    def _import_getitem(self, _: ir.Location, node: fx.Node) -> None:
        self.values[node] = self.values[node.args[0]][node.args[1]]

    def _import_torch_op_overload(self, location: ir.Location, node: fx.Node) -> None:
        with location:
            self.values[node] = self._operator(node)

    def _import_argument(self, location: ir.Location, argument: Any, expected: Any = None) -> Any:
        if isinstance(argument, Term):
            return argument.as_torch
        if isinstance(argument, ir.Value):
            return argument
        return super()._import_argument(location, argument, expected)

    def _unpack_node_result_types(self, call: _Call, _: Any) -> list[ir.Type]:
        return [call.result_type]

    def _call(self, operator: OpOverload, arguments: Any, keywords: Any, kind: ir.Type) -> Any:
        call = _Call(operator.__name__, arguments, keywords, kind)
        super()._import_torch_op_overload(ir.Location.current, call, operator)
        return self.resolve_node_value(call)

    def _operator(self, node: fx.Node) -> Any:
        rule = rule_for(node.target)
        assert rule is not None and isinstance(node.target, OpOverload)

        def passed_by_value(number: Any) -> Term:
            value = sympy_of(number)
            if value not in self.numbers:
                numbers = (n for n in node.all_input_nodes if is_number(n))
                self.numbers[value] = next(n for n in numbers if sympy_of(n.meta["val"]) == value)
                self._number_terms[value] = self._scalar(floats=isinstance(number, torch.SymFloat))
            return self._number_terms[value]

        given = positional_arguments(node.target, node.args, node.kwargs)
        arguments, keywords = fx.node.map_arg(
            given, lambda n: n.meta["val"] if is_number(n) else self.values[n]
        )
        result = node.meta["val"]
        operands = fake(given[0]), passed_by_value
        site = Site(self.builder, self.symbols, result, *operands, node.meta, self.for_gpu)
        if rule.is_foreign:
            self.function.op.attributes[FOREIGN] = ir.UnitAttr.get()
        built = rule.build(site, *arguments, **keywords)
        if isinstance(built, Term):
            return self._conformed(built, result)
        return [self._conformed(term, model) for term, model in zip(built, result, strict=True)]

    def _conformed(self, term: Term, model: torch.Tensor) -> Term:
        return term.to(model.dtype).expand(self.symbols.shape(model))
