"""Takes a model through `torch.export`, and gives one flat graph with its weights and inputs."""

import copy
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from mlirfuse.driver.export.absent_gpu import keep_attention_whole
from mlirfuse.driver.export.dimensions import describe_inputs
from mlirfuse.errors import ExportError
from mlirfuse.frontend.dynamo.untraceable import tracing_objection
from mlirfuse.runtime.artifact import SizeRange
from mlirfuse.runtime.eager_graph import Slot
from mlirfuse.runtime.exported.inputs import Inputs
from mlirfuse.runtime.exported.nests import Nest, nest_of
from mlirfuse.runtime.exported.program import Weight
from mlirfuse.torch_private import is_non_overlapping_and_dense_or_false, tree_map_only

# Gives the device that stands for one of the example's.
Placement = Callable[[torch.device], torch.device]


@dataclass(frozen=True)
class Captured:
    """`module` takes the weights and then the inputs. It may update either in place."""

    module: fx.GraphModule
    weights: Sequence[Weight]
    arguments: Nest
    inputs: Inputs
    ranges: Sequence[SizeRange]  # of the symbols
    results: Any


def exported_program(
    model: Any, args: Any, kwargs: Mapping[str, Any] | None, dynamic_shapes: Any
) -> torch.export.ExportedProgram:
    if isinstance(model, torch.export.ExportedProgram):
        if dynamic_shapes is not None:
            raise ExportError("an ExportedProgram has its own dynamic shapes, and takes no others")
        return model
    if not callable(model):
        raise ExportError(f"a {type(model).__name__} is no module, function or ExportedProgram")
    if not isinstance(args, (tuple, list)):
        raise ExportError(f"args must be a tuple of example inputs, not a {type(args).__name__}")
    seen: set[int] = set()

    def distinct(tensor: torch.Tensor) -> torch.Tensor:
        """Torch would take two uses of one tensor for one input."""
        is_new = id(tensor) not in seen
        seen.add(id(tensor))
        return tensor if is_new else tensor.clone()

    args, kwargs = tree_map_only(torch.Tensor, distinct, (tuple(args), dict(kwargs or {})))
    with torch.no_grad():
        return torch.export.export(_as_module(model), args, kwargs, dynamic_shapes=dynamic_shapes)


def _as_module(model: Callable[..., Any]) -> torch.nn.Module:
    if isinstance(model, torch.nn.Module):
        return getattr(model, "_orig_mod", model)  # of `torch.compile`
    module = _Function()
    module.forward, module.owner = model, getattr(model, "__self__", None)  # with its weights
    return module


class _Function(torch.nn.Module):
    """Its `forward` is the function itself, whose signature `dynamic_shapes` refers to."""


def flattened(program: torch.export.ExportedProgram, place: Placement) -> Captured:
    root = program.module(check_guards=False)
    graph, values = fx.Graph(), dict[fx.Node, Any]()
    weights = _lift_weights(root, graph, values, place)
    given = root.graph.find_nodes(op="placeholder")
    varying = [node for node in given if _varies(node.meta.get("val"))]
    values |= {node: node.meta.get("val") for node in given}
    values |= {node: graph.node_copy(node) for node in varying}
    results = list(graph.graph_copy(root.graph, values))
    graph.output(tuple(result for result in results if isinstance(result, fx.Node)))
    module = copy.deepcopy(fx.GraphModule(root, graph))  # or the bodies would be the program's
    _prepare(module, place)

    slots = map(Slot, itertools.count())
    leaves = (next(slots) if node in varying else values[node] for node in given)
    arguments = nest_of(program.call_spec.in_spec, leaves)
    slots = map(Slot, itertools.count())
    leaves = (next(slots) if isinstance(result, fx.Node) else result for result in results)
    inputs, ranges = describe_inputs(program, given, varying, place)
    nest = nest_of(program.call_spec.out_spec, leaves)
    return Captured(module, weights, arguments, inputs, ranges, nest)


def _varies(value: Any) -> bool:
    return isinstance(value, (torch.Tensor, torch.SymInt))


def _lift_weights(
    root: fx.GraphModule, graph: fx.Graph, values: dict[fx.Node, Any], place: Placement
) -> list[Weight]:
    """Each tensor that the graph reads becomes an argument, once."""
    uses: dict[object, list[fx.Node]] = {}
    for node in root.graph.find_nodes(op="get_attr"):
        tensor = operator.attrgetter(node.target)(root)
        if not node.users:
            root.graph.erase_node(node)
        elif isinstance(tensor, torch.Tensor):
            is_plain = type(tensor.data) is torch.Tensor and tensor.layout == torch.strided
            if not is_plain or tensor.is_meta or tensor.is_quantized:
                raise ExportError(f"{node.target} is not a plain dense tensor with values")
            flags = tensor.is_neg(), tensor.is_conj(), tensor.device, tensor.dtype
            key = tensor.data_ptr(), tensor.shape, tensor.stride(), flags
            uses.setdefault(key, []).append(node)
    weights = []
    for nodes in uses.values():
        argument = graph.placeholder(nodes[0].name)
        argument.meta = dict(nodes[0].meta)
        values |= dict.fromkeys(nodes, argument)
        tensor = operator.attrgetter(nodes[0].target)(root).detach().resolve_conj().resolve_neg()
        tensor = tensor if is_non_overlapping_and_dense_or_false(tensor) else tensor.contiguous()
        weights.append(Weight(tuple(n.target for n in nodes), tensor, place(tensor.device)))
    return weights


def _prepare(module: fx.GraphModule, place: Placement) -> None:
    def placed(value: Any) -> Any:
        return place(value) if isinstance(value, torch.device) else value

    parts = [part for part in module.modules() if isinstance(part, fx.GraphModule)]
    nodes = [node for part in parts for node in part.graph.nodes]
    for node in nodes:
        node.meta["example_value"] = node.meta.get("val")
        if node.target is torch.ops.aten._assert_tensor_metadata.default:
            node.graph.erase_node(node)  # the check of the inputs covers it
        else:
            keep_attention_whole(node, place)
            node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), placed)
    for part in parts:
        part.recompile()
    if reason := tracing_objection(module, ()):
        raise ExportError(f"the model cannot be compiled, as {reason}")
    for node in nodes:  # the rest speaks of the program's own symbols
        node.meta = {"stack_trace": node.meta.get("stack_trace")}
