"""Rewrites a partitioned graph as calls of its compiled regions, of its bodies and of ATen."""

import functools
import logging
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import fx

from mlirfuse.driver.control_flow import Bodies, is_control_flow
from mlirfuse.driver.debugging.library_calls import described
from mlirfuse.driver.listed import PendingCalls
from mlirfuse.driver.products import why_library
from mlirfuse.driver.regions import Compiled, RegionCompiler, numbers_of
from mlirfuse.driver.session import Session
from mlirfuse.errors import CompileError
from mlirfuse.frontend.importer.symbols import evaluator, sympy_of
from mlirfuse.frontend.partition.partitioner import (
    Partitioner,
    Region,
    tensor_inputs,
)
from mlirfuse.frontend.partition.peak import lean_steps
from mlirfuse.frontend.partition.support import (
    is_number,
    is_opaque,
    is_size_query,
    is_update,
    pinned,
    tensors_in,
)
from mlirfuse.frontend.rewrites.aliases import may_leave_graph
from mlirfuse.frontend.rewrites.lists import (
    CALL,
    memory_order,
    outlined,
)
from mlirfuse.records import GraphRecord
from mlirfuse.runtime.device import reinterpreted
from mlirfuse.runtime.lazy_tensors import materialized
from mlirfuse.runtime.program import Program
from mlirfuse.torch_private import OpOverload, ShapeEnv

log = logging.getLogger(__name__)

# Their results are always contiguous.
_MATMULS = torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default
# Dynamo checks the strides of these graphs' arguments.
GUARDED = "forward", "inference"


def _shape_env(module: fx.GraphModule) -> Any:
    tensors = (tensor for node in module.graph.nodes for tensor in tensors_in(node.meta.get("val")))
    modes = (getattr(tensor, "fake_mode", None) for tensor in tensors)
    return next((mode.shape_env for mode in modes if mode and mode.shape_env), None) or ShapeEnv()


class Assembler:
    def __init__(
        self,
        module: fx.GraphModule,
        session: Session,
        record: GraphRecord | None,
        kind: str,
        compile_body: Callable[[fx.GraphModule, Session, str], Program],
    ) -> None:
        self.module, self.record, self.kind = module, record, kind
        self.bodies = Bodies(
            module, lambda body, name: compile_body(body, session, f"{kind}_{name}")
        )
        trains = not kind.startswith("inference")
        self.regions = RegionCompiler(session, _shape_env(module), record, trains=trains)
        self.partitioner = Partitioner(module.graph, functools.partial(why_library, self.regions))
        self.listed = PendingCalls(self.regions)
        self.graph, self.launches = fx.Graph(), 0
        self.values: dict[fx.Node, Any] = {}
        self.called: dict[str, Compiled] = {}
        # What surely has the strides that were traced.
        self.laid_out = set(module.graph.find_nodes(op="placeholder") if kind in GUARDED else ())
        self.sizes: dict[sympy.Expr, fx.Node] = {}

    def _inputs(self) -> list[fx.Node]:
        inputs = self.module.graph.find_nodes(op="placeholder")
        copies = {node: self.graph.node_copy(node) for node in inputs}
        for node in sorted(inputs, key=lambda node: not is_number(node)):
            self._define(node, copies[node])
        return list(copies.values())

    def assemble_choice(
        self, limits: Mapping[sympy.Expr, int], within: Program, beyond: Program
    ) -> fx.Graph:
        """A graph that passes its inputs on to one of the two, by whether the sizes are within."""
        inputs, emit = self._inputs(), self.graph.call_function
        holds = [emit(operator.le, (self._size(size), most)) for size, most in limits.items()]
        all_hold = functools.reduce(lambda a, b: emit(operator.and_, (a, b)), holds)
        chosen = emit(operator.getitem, ((beyond, within), all_hold))
        results = emit(operator.call, (chosen, inputs))
        count = len(self.module.graph.output_node().args[0])
        self.graph.output(tuple(emit(operator.getitem, (results, n)) for n in range(count)))
        self.launches = max(within.artifact.launches, beyond.artifact.launches)
        return self.graph

    def assemble(self) -> fx.Graph:
        self._inputs()
        donates = not self.regions.session.options.check  # which reads the inputs again
        for step in lean_steps(
            self.partitioner,
            self.regions.peak_bytes,
            is_backward=self.kind == "backward",
            donates=donates,
        ):
            if not isinstance(step, Region) and self._waits_in_list(step):
                continue
            self._run_listed()
            if isinstance(step, Region):
                self._run_region(step)
            elif body := self.bodies.named_by(step):
                self.values[step] = body
            elif step.target is outlined:
                self._run_outlined(step)
            elif step.target is pinned:
                self.values[step] = self._value(step.args[0])
            elif step not in self.values and not _is_arithmetic(step):
                self._define(step, self._aten_call(step))
                self._note_fallback(step, self.partitioner.objections[step])
        return self.graph

    def _aten_call(self, node: fx.Node) -> fx.Node:
        if node.target is torch.ops.higher_order.invoke_subgraph:  # with no Python between
            body, operands = self.values[node.args[0]], fx.node.map_arg(node.args[2:], self._value)
            return self.graph.call_function(operator.call, (body.program, list(operands)))
        if is_opaque(node):  # its fake implementation need not say that a result is lazy
            return self.graph.call_function(
                materialized, (self.graph.node_copy(node, self._value),)
            )
        self.laid_out.update([node] * (node.target in _MATMULS))
        return self.graph.node_copy(node, self._value)

    def _define(self, node: fx.Node, value: fx.Node) -> None:
        self.values[node], fake = value, node.meta.get("val")
        if is_number(node):
            self.sizes.setdefault(sympy_of(fake), value)
        elif isinstance(fake, torch.Tensor) and fake.layout == torch.strided:
            for method, numbers in (("size", fake.shape), ("stride", fake.stride())):
                for dim, number in enumerate(numbers):
                    # Asked at once, as a later question would keep the tensor alive.
                    if (size := sympy_of(number)).is_Symbol and size not in self.sizes:
                        self.sizes[size] = self.graph.call_method(method, (value, dim))

    def _size(self, size: sympy.Expr) -> Any:
        if size.is_Integer:
            return int(size)
        if size not in self.sizes:
            if size.is_Symbol:
                raise CompileError(f"nothing in the graph gives the size {size}")
            symbols = sorted(size.free_symbols, key=str)
            evaluate = evaluator([size], symbols)
            values = self.graph.call_function(evaluate, tuple(map(self._size, symbols)))
            self.sizes[size] = self.graph.call_function(operator.getitem, (values, 0))
        return self.sizes[size]

    def _value(self, node: fx.Node) -> Any:
        """Views and size arithmetic are made when something first needs them."""
        if node not in self.values and (base := self._base_with_known_layout(node)):
            self.values[node] = self._laid_out_as(node.meta["val"], self.values[base])
        chain = [node]
        while chain[-1] not in self.values and chain[-1] in self.partitioner.views:
            chain += tensor_inputs(chain[-1])
        for view in reversed(chain):
            if view not in self.values:
                if is_size_query(view) and view.args[0] not in self.values:
                    return self._size(sympy_of(view.meta["val"]))
                self.values[view] = self.graph.node_copy(view, self._value)
        return self.values[node]

    def _base_with_known_layout(self, node: fx.Node) -> fx.Node | None:
        """What `node` views from its start, if one step can make that view."""
        base, view = self.partitioner.base_of(node), node.meta.get("val")
        if base not in self.laid_out or not isinstance(view, torch.Tensor):
            return None
        if may_leave_graph(node):
            return None  # only a true view shares the version counter that autograd checks
        numbers = [sympy_of(number) for number in (*view.shape, *view.stride())]
        is_known = all(self.sizes.keys() >= number.free_symbols for number in numbers)
        starts_alike = (
            sympy_of(view.storage_offset()) == 0 == sympy_of(base.meta["val"].storage_offset())
        )
        return base if is_known and starts_alike and view.dtype == base.meta["val"].dtype else None

    def _waits_in_list(self, node: fx.Node) -> bool:
        if node.target is operator.getitem:
            return node.args[0] in self.listed.pending
        if node.target is not outlined or self.listed.body_of(node) is None:
            return False
        if self.listed.waits_for_pending(node):
            self._run_listed()
        self.listed.add(node)
        return True

    def _run_listed(self) -> None:
        emit = self.graph.call_function
        for body, nodes in self.listed.taken():
            operands = map(self._flat_operands, nodes)
            calls = tuple(tuple(own[position] for position in body.operands) for own in operands)
            results = self._call_region(body.region, (calls,))
            self.launches += len(nodes) - 1  # the host's work for each is like a launch's
            for number, node in enumerate(nodes):
                if node.users:
                    self._define_results(
                        node, emit(operator.getitem, (results, number)), body.results
                    )

    def _run_outlined(self, node: fx.Node) -> None:
        program = self.bodies.outlined(node.meta[CALL].body)
        results = self.graph.call_function(operator.call, (program, self._flat_operands(node)))
        self.launches += program.artifact.launches
        self._define_results(node, results, range(len(node.meta["val"])))

    def _flat_operands(self, node: fx.Node) -> list[Any]:
        call, emit = node.meta[CALL], self.graph.call_function
        length = [] if call.length is None else [self._size(sympy_of(call.length))]

        def flat(source: fx.Node) -> Any:
            value, tensor = self._value(source), source.meta["val"]
            if tensor.dim() <= 1:
                return value
            if source in self.laid_out:
                return emit(reinterpreted, (value, tuple(length), (1,), 0))
            return emit(torch.flatten, (emit(torch.permute, (value, memory_order(tensor))),))

        return [*length, *fx.node.map_arg(node.args, flat)]

    def _define_results(self, node: fx.Node, results: fx.Node, positions: Sequence[int]) -> None:
        for item in node.users:
            value = self.graph.call_function(operator.getitem, (results, positions[item.args[1]]))
            tensor = item.meta["val"]
            if tensor.dim() > 1:
                value = self._laid_out_as(tensor, value)
            self.values[item] = value
            self.laid_out.add(item)

    def _laid_out_as(self, model: torch.Tensor, base: fx.Node) -> fx.Node:
        shape, strides = (
            tuple(self._size(sympy_of(n)) for n in ns) for ns in (model.shape, model.stride())
        )
        return self.graph.call_function(reinterpreted, (base, shape, strides, 0))

    def _run_region(self, region: Region) -> None:
        compiled = self.regions.compile(region)
        try:
            sizes = [] if compiled is None else [self._size(size) for size in compiled.sizes]
        except CompileError as error:
            self.regions.report(region, error)
            compiled = None
        if compiled is None:
            self._run_eagerly(region)
            return
        numbers = numbers_of(region)
        sources = [*region.inputs, *(numbers[position] for position in compiled.by_value)]
        results = self._call_region(compiled, (*sizes, *map(self._value, sources)))
        for number, node in enumerate(region.outputs):
            self.values[node] = self.graph.call_function(operator.getitem, (results, number))
            self.values[node].meta["val"] = node.meta["val"]
        self.laid_out.update(region.outputs)
        self.values.update((node, self._value(node.args[0])) for node in region.updates)

    def _call_region(self, compiled: Compiled, arguments: tuple[Any, ...]) -> fx.Node:
        results = self.graph.call_function(compiled.run, arguments)
        results.meta["callee"] = compiled.artifact.name
        self.called[compiled.artifact.name] = compiled
        self.launches += len(compiled.artifact.kernels)
        return results

    def _run_eagerly(self, region: Region) -> None:
        copies: dict[fx.Node, fx.Node] = {}
        for node in sorted(region.nodes, key=is_update):
            copies[node] = self.graph.node_copy(node, lambda n: copies.get(n) or self._value(n))
            if node not in self.partitioner.views:
                self._note_fallback(node, "its region failed to compile")
        self.values.update((node, copies[node]) for node in (*region.outputs, *region.updates))

    def _note_fallback(self, node: fx.Node, reason: str) -> None:
        if (
            node.op == "call_function"
            and node.target is not operator.getitem
            and not is_number(node)
        ):
            computes = tensors_in(node.meta.get("val")) and not getattr(
                node.target, "is_view", False
            )
            if computes:
                self.launches += 1
            if computes and not is_control_flow(node):
                log.debug("%s stays with ATen: %s", node.target, reason)
                if self.record is not None:
                    session, shape_env = self.regions.session, self.regions.shape_env
                    self.record.fallbacks.append(described(node, reason, session, shape_env))


def _is_arithmetic(node: fx.Node) -> bool:
    """On sizes, with no effect of its own."""
    on_numbers = all(map(is_number, node.all_input_nodes)) and not isinstance(
        node.target, OpOverload
    )
    return node.op == "call_function" and is_number(node) and (on_numbers or is_size_query(node))
