"""Imports the program of a whole graph: its calls of libraries and of regions, in order.

A library call stays opaque, as a `torch.operator` with exactly the operands that were traced.
FxImporter would otherwise turn numbers into tensors, which changes how they promote.
"""

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx
from torch_mlir import ir
from torch_mlir.extras.fx_importer import (
    TORCH_DTYPE_TO_MLIR_TYPE_ASM,
    FxImporter,
    GraphNodeImporter,
)

from mlirfuse.frontend.dynamo.sources import operator_name, user_line
from mlirfuse.ir.builders.values import mlir_type
from mlirfuse.ir.functions import Function, strings_attribute
from mlirfuse.ir.locations import source_location
from mlirfuse.ir.torch_dialect import load_torch_dialects
from mlirfuse.ir.views.graph import GRAPH, KEYWORDS, OBJECT
from mlirfuse.torch_private import OpOverload

_SCALAR_TYPES = {torch.SymInt: "int", int: "int", torch.SymFloat: "float", float: "float"}


def import_graph(
    graph: fx.Graph, owner: fx.GraphModule, module: ir.Module
) -> tuple[Function, dict[str, Any]]:
    """Add its function to `module`. Also gives the Python objects that the function names.

    `owner` has the graph's attributes. Call it inside `mlir_context`.
    """
    load_torch_dialects(module.context)
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.as_strided.default):
        node.target = torch.as_strided  # or FxImporter would make it a gather
    importer = _Importer(module, owner)
    function = Function(importer.import_stateless_graph(graph, func_name="graph").operation)
    function.op.attributes[GRAPH] = ir.UnitAttr.get()
    return function, importer.objects


class _Importer(FxImporter):
    def __init__(self, module: ir.Module, owner: fx.GraphModule) -> None:
        super().__init__(module=module, config_check=False, graph_node_importer_cls=_Calls)
        self.owner, self.objects, self.names = owner, {"list": list}, dict[int, str]()

    def type_of(self, node: fx.Node) -> ir.Type:
        value = node.meta.get("val")
        is_plain = isinstance(value, torch.Tensor) and value.layout == torch.strided
        if is_plain and not value.is_nested and value.dtype in TORCH_DTYPE_TO_MLIR_TYPE_ASM:
            return self._cc.get_vtensor_type(value.shape, value.dtype)
        return mlir_type(f"!torch.{_SCALAR_TYPES.get(type(value), 'any')}")

    def _graph_to_function_meta(self, graph: fx.Graph) -> tuple[ir.FunctionType, ir.Location]:
        inputs = [self.type_of(node) for node in graph.find_nodes(op="placeholder")]
        return ir.FunctionType.get(inputs, []), ir.Location.unknown()

    def name_of(self, thing: Any, name: str = "") -> ir.Attribute:
        if id(thing) not in self.names:
            if isinstance(thing, OpOverload):
                name = f"torch.{thing}".removesuffix(".default")
            elif isinstance(thing, (torch.dtype, torch.device, torch.layout, torch.memory_format)):
                name = str(thing)
            name = name or getattr(thing, "__name__", type(thing).__name__)
            name += f".{len(self.objects)}" * (name in self.objects)
            self.names[id(thing)], self.objects[name] = name, thing
        return ir.StringAttr.get(self.names[id(thing)])


class _Calls(GraphNodeImporter):
    fx_importer: _Importer

    def import_nodes(self, nodes: Iterable[fx.Node], **_: Any) -> None:
        self._literals: dict[str, ir.Value] = {}
        arguments = iter(self._b.arguments)
        with ir.InsertionPoint(self._b):
            for node in nodes:
                if node.op == "placeholder":
                    self.bind_node_value(node, next(arguments))
                elif node.op == "output":
                    self._return(list(map(self._operand, node.args[0])))
                else:
                    with source_location(operator_name(node), *user_line(node)):
                        self.bind_node_value(node, self._import(node))

    def _return(self, results: list[ir.Value]) -> None:
        ir.Operation.create("func.return", [], results)
        signature = ir.FunctionType.get(list(self._b.arguments.types), [r.type for r in results])
        self._b.owner.attributes["function_type"] = ir.TypeAttr.get(signature)

    def _import(self, node: fx.Node) -> ir.Value:
        importer, target = self.fx_importer, node.target
        if node.op == "get_attr":
            return self._operand(operator.attrgetter(target)(importer.owner))
        callee = getattr(torch.Tensor, target) if node.op == "call_method" else target
        attributes = {"name": importer.name_of(callee, node.meta.get("callee", ""))}
        if node.kwargs:
            attributes[KEYWORDS] = strings_attribute(list(node.kwargs))
        operands = list(map(self._operand, (*node.args, *node.kwargs.values())))
        return _create("torch.operator", importer.type_of(node), operands, attributes)

    def _operand(self, value: Any) -> ir.Value:
        name_of, anything = self.fx_importer.name_of, mlir_type("!torch.any")
        if isinstance(value, fx.Node):
            return self.resolve_node_value(value)
        if type(value) in (bool, str, float, type(None)) or (
            type(value) is int and abs(value) < 1 << 63
        ):
            if repr(value) not in self._literals:
                self._literals[repr(value)] = self._import_literal(value)
            return self._literals[repr(value)]
        if isinstance(value, list):
            items = list(map(self._operand, value))
            return _create("torch.prim.ListConstruct", mlir_type("!torch.list<any>"), items)
        if type(value) in (tuple, torch.Size):
            items = list(map(self._operand, value))
            kind = mlir_type(f"!torch.tuple<{', '.join(['any'] * len(items))}>")
            return _create("torch.prim.TupleConstruct", kind, items)
        if isinstance(value, dict):
            pairs = self._operand(tuple(value.items()))
            return _create("torch.operator", anything, [pairs], {"name": name_of(dict)})
        if isinstance(value, slice):
            bounds = list(map(self._operand, (value.start, value.stop, value.step)))
            return _create("torch.operator", anything, bounds, {"name": name_of(slice)})
        attributes = {"name": name_of(value), OBJECT: ir.UnitAttr.get()}
        return _create("torch.operator", anything, [], attributes)


def _create(name: str, kind: ir.Type, operands: list[ir.Value], attributes: Any = None) -> ir.Value:
    return ir.Operation.create(name, [kind], operands, attributes).result
