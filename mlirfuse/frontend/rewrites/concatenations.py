"""Has the pieces of a concatenation computed straight into their places.

A `cat` that fuses computes every piece at every element, and keeps one. ATen's stores each piece
and then copies it. Both are left as they are where that costs little.
"""

import itertools
import math
import operator
from typing import Any

import torch
from torch import fx

from mlirfuse.frontend.importer.rules.table import PRODUCTS, rule_for
from mlirfuse.frontend.importer.rules.views import MOST_CONCATENATED
from mlirfuse.frontend.importer.symbols import traced_size
from mlirfuse.frontend.partition.partitioner import elements, tensor_inputs
from mlirfuse.frontend.partition.support import OVERWRITES, fake, objection, pinned
from mlirfuse.frontend.rewrites.aliases import is_view
from mlirfuse.frontend.rewrites.building import call_for
from mlirfuse.frontend.stand_ins import is_for_gpu
from mlirfuse.ir.views.nodes import COSTLY_OPS
from mlirfuse.passes.fusion.materialize import RECOMPUTE_OPS
from mlirfuse.torch_private import free_unbacked_symbols, suggest_memory_format
from mlirfuse.units import CACHE_LINE

aten = torch.ops.aten

_FUNCTIONS = {name.partition(".")[2] for name in COSTLY_OPS} | {"gelu", "sigmoid", "silu"}
OPS_IN_A_FUNCTION = 20  # about as many as exp or erf takes
# Each piece gets a launch, which takes a GPU about as long as copying so many elements.
SHORTEST_GPU_PIECE = 1 << 20


def with_pieces_in_place(module: fx.GraphModule) -> fx.GraphModule:
    """A rewritten copy."""
    chosen = {node.name for node in module.graph.nodes if _pays(node)}
    if not chosen:
        return module
    # A deep copy would leave the nodes under `OVERWRITES` in the old graph.
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in module.graph.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    for node in graph.nodes:
        if OVERWRITES in node.meta:
            node.meta[OVERWRITES] = {copies[n] for n in node.meta[OVERWRITES] if n in copies}
    for node in [node for node in graph.nodes if node.name in chosen]:
        _write_pieces(node, *node.args, **node.kwargs)
    return fx.GraphModule(module, graph)


def _pays(node: fx.Node) -> bool:
    if node.target is not aten.cat.default:
        return False
    pieces, result = node.args[0], fake(node)
    dim = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", 0)
    if free_unbacked_symbols(result) or not all(_fills_lines(fake(p), result, dim) for p in pieces):
        return False
    if is_for_gpu(result) and elements(node) < len(pieces) * SHORTEST_GPU_PIECE:
        return False
    ops = [_own_ops(piece) for piece in pieces]
    if len(pieces) > MOST_CONCATENATED:
        return 2 * sum(map(bool, ops)) >= len(pieces)
    return objection(node) is None and sum(ops) - max(ops) >= RECOMPUTE_OPS


def _fills_lines(piece: torch.Tensor, result: torch.Tensor, dim: int) -> bool:
    """Shorter runs would have each kernel write a part of every cache line."""
    if piece.dim() != result.dim() or piece.dtype != result.dtype:
        return False
    numbers = piece.shape[dim], result.stride(dim), result.itemsize
    return math.prod(map(traced_size, numbers)) >= CACHE_LINE


def _own_ops(piece: fx.Node) -> int:
    """The work for one of its elements that nothing but the concatenation needs."""
    own, stack, ops = set[fx.Node](), [piece] if len(piece.users) == 1 else [], 0
    while stack:
        node = stack.pop()
        rule = rule_for(node.target)
        if (
            node in own
            or rule is None
            or rule.reduces
            or node.target in PRODUCTS
            or objection(node)
        ):
            continue
        own.add(node)
        is_function = node.target.overloadpacket.__name__ in _FUNCTIONS
        ops += OPS_IN_A_FUNCTION if is_function else not is_view(node)
        stack += [source for source in tensor_inputs(node) if own.issuperset(source.users)]
    return ops


def _write_pieces(cat: fx.Node, pieces: list[fx.Node], dim: int = 0) -> None:
    def extent(piece: fx.Node, along: int) -> Any:
        size = fake(piece).shape[along]
        return size if isinstance(size, int) else call_for(cat, aten.sym_size.int, piece, along)

    result, bounds = fake(cat), list[Any]([0])
    dim %= result.dim()
    for piece in pieces:
        sizes = bounds[-1], extent(piece, dim)
        is_static = all(isinstance(size, int) for size in sizes)
        bounds.append(sum(sizes) if is_static else call_for(cat, operator.add, *sizes))
    shape = [bounds[-1] if d == dim else extent(pieces[0], d) for d in range(result.dim())]
    layout = {"dtype": result.dtype, "memory_format": suggest_memory_format(result)}
    with result.fake_mode:
        buffer = call_for(cat, aten.empty.memory_format, shape, device=result.device, **layout)
    ends = itertools.pairwise(bounds)
    places = [
        call_for(cat, pinned, call_for(cat, aten.slice.Tensor, buffer, dim, *e)) for e in ends
    ]
    writes = [call_for(cat, aten.copy_.default, *pair) for pair in zip(places, pieces, strict=True)]
    for write, place in zip(writes, places, strict=True):
        write.meta[OVERWRITES] = {place}
    cat.replace_all_uses_with(call_for(cat, pinned, buffer, *writes))
    cat.graph.erase_node(cat)
