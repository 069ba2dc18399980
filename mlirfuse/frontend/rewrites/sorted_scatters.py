"""Chooses the sums by index that a GPU runs in sorted order, and sorts each index once for all.

Atomics have no order, so a sum whose bits must repeat is sorted. Others by the same indices then
share that sort. By themselves they are faster with atomics.
"""

import functools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from mlirfuse.frontend.importer.rules.base import SORTED
from mlirfuse.frontend.importer.rules.scatters import is_masked_fill
from mlirfuse.frontend.importer.rules.table import positional_arguments
from mlirfuse.frontend.importer.symbols import traced_size
from mlirfuse.frontend.partition.support import LEFT_TO_ATEN, fake, objection
from mlirfuse.frontend.rewrites.aliases import updated_inputs, viewed
from mlirfuse.frontend.rewrites.building import traced_for
from mlirfuse.torch_private import statically_known_true, sym_eq

aten = torch.ops.aten

_PUTS = aten.index_put.default, aten._unsafe_index_put.default
_MASKED, _EMBEDDING = aten._unsafe_masked_index_put_accumulate, aten.embedding_dense_backward
_OTHERS = aten.index_add, aten.index_copy, aten.index_reduce, aten.scatter, aten.scatter_add
_SCATTERS = (
    aten.index_put,
    aten._unsafe_index_put,
    _MASKED,
    _EMBEDDING,
    aten.scatter_reduce,
    *_OTHERS,
)


@dataclass(frozen=True)
class _Sum:
    """A call as `index_put` with `accumulate`. `operands` makes its destination and values."""

    indices: Sequence[fx.Node | None]
    operands: Callable[..., tuple[torch.Tensor, torch.Tensor]]  # from the call's arguments
    wraps: bool = False  # negative indices count from the end


def sort_scatters(graph: fx.Graph, is_for_gpu: Callable[[torch.device], bool]) -> None:
    calls = (n for n in graph.nodes if getattr(n.target, "overloadpacket", None) in _SCATTERS)
    nodes = [node for node in calls if not objection(node) and is_for_gpu(fake(node).device)]
    updated = updated_inputs(graph) if nodes else set()
    sums = {node: _as_sum(node) for node in nodes if viewed(node.args[0]) not in updated}
    keys = {node: _key(node, found) for node, found in sums.items() if found}
    wanted = {key for node, key in keys.items() if _must_repeat(node)}
    sorts: dict[Hashable, Sequence[fx.Node]] = {}
    for node in nodes:
        if (found := sums.get(node)) and keys[node] in wanted:
            _rewrite(node, found, sorts, keys[node])
        elif _must_repeat(node):
            node.meta[LEFT_TO_ATEN] = "its bits must repeat, and those of atomics do not"


def _settings(node: fx.Node) -> list[Any]:
    return [*node.args[3:], *node.kwargs.values()]


def _must_repeat(node: fx.Node) -> bool:
    """Eager's own kernels sort for some operators, and for all where the user asks for it."""
    packet, settings = node.target.overloadpacket, _settings(node)
    if node.target in _PUTS and is_masked_fill(*fake(node.args[1:3])):
        return False
    words = {word for word in settings if isinstance(word, str)}
    eager_sorts = packet in (_MASKED, _EMBEDDING) or (node.target in _PUTS and any(settings))
    reduces = eager_sorts or bool(words) or packet in (aten.index_add, aten.scatter_add)
    rounds = fake(node).is_floating_point() and words.isdisjoint(["amax", "amin"])
    must_repeat = eager_sorts or torch.are_deterministic_algorithms_enabled()
    return must_repeat and (rounds or not reduces)


def _as_sum(node: fx.Node) -> _Sum | None:
    packet, arguments = node.target.overloadpacket, node.args
    if not fake(node).is_floating_point():
        return None
    if node.target in _PUTS and any(_settings(node)) and _must_repeat(node):
        return _Sum(arguments[1], lambda x, _, values, *__: (x, values), wraps=True)
    if packet is _EMBEDDING and not arguments[4]:
        return _Sum([arguments[1]], _of_embedding)
    if packet is aten.index_add and fake(arguments[2]).dim():
        place = [None] * (arguments[1] % fake(node).dim())
        return _Sum([*place, arguments[2]], _of_index_add)
    is_plain_sum = packet is aten.scatter_reduce and _settings(node) in (["sum"], ["sum", True])
    if (packet is aten.scatter_add or is_plain_sum) and (index := _repeated_index(node)):
        place = [None] * (arguments[1] % fake(node).dim())
        return _Sum([*place, index], lambda x, _, __, values, *___, **____: (x, values))
    return None


def _of_embedding(
    gradient: torch.Tensor, index: torch.Tensor, rows: Any, padding: Any, _: bool
) -> Any:
    if not statically_known_true(padding < 0):
        gradient = gradient.masked_fill((index == padding)[..., None], 0)
    return gradient.new_zeros(rows, gradient.shape[-1]), gradient


def _of_index_add(x: torch.Tensor, _: int, __: Any, values: torch.Tensor, *, alpha: Any = 1) -> Any:
    return x, values if isinstance(alpha, int) and alpha == 1 else values * alpha


def _repeated_index(node: fx.Node) -> fx.Node | None:
    """The vector that the index repeats across whole slices, as graph networks write it."""
    x, dim, index, values = fake(node.args[:4])
    base, shape = viewed(node.args[2]), [*x.shape]
    shape[dim] = index.shape[dim]
    pairs = zip(index.stride(), shape, strict=True)
    steps = [0 if statically_known_true(extent == 1) else step for step, extent in pairs]
    wanted = [0] * x.dim()
    if (vector := fake(base)).dim() != 1 or vector.dtype != index.dtype:
        return None
    wanted[dim] = vector.stride(0)
    found = [*index.shape, *values.shape, *steps, index.storage_offset(), shape[dim]]
    wanted = [*shape, *shape, *wanted, vector.storage_offset(), vector.shape[0]]
    return base if statically_known_true(sym_eq(found, wanted)) else None


def _extents(x: torch.Tensor, indices: Sequence[Any]) -> list[Any]:
    return [x.shape[dim] for dim, index in enumerate(indices) if index is not None]


def _key(node: fx.Node, found: _Sum) -> Hashable:
    return *filter(None, found.indices), str(_extents(fake(node), found.indices)), found.wraps


def _rewrite(node: fx.Node, found: _Sum, sorts: dict[Hashable, Any], key: Hashable) -> None:
    arguments, keywords = positional_arguments(node.target, node.args, node.kwargs)
    x, values = traced_for(node, found.operands, *arguments, **keywords)
    if key not in sorts:
        sorts[key] = traced_for(node, functools.partial(_sort, wraps=found.wraps), x, found.indices)
    result = traced_for(node, _in_order, x, found.indices, values, *sorts[key])
    result.meta |= {SORTED: True, "val": fake(node)}
    node.replace_all_uses_with(result)
    node.graph.erase_node(node)


def _sort(x: torch.Tensor, indices: Sequence[Any], *, wraps: bool) -> Any:
    """The position of each value's slice, or for a bad index one past the last, and their order."""
    given, extents = [i.long() for i in indices if i is not None], _extents(x, indices)
    if wraps:
        given = [torch.where(i < 0, i + n, i) for i, n in zip(given, extents, strict=True)]
    position, end = given[0], math.prod(extents)
    for index, extent in zip(given[1:], extents[1:], strict=True):
        position = position * extent + index
    are_good = [(i >= 0) & (i < n) for i, n in zip(given, extents, strict=True)]
    position = position.masked_fill(~functools.reduce(operator.and_, are_good), end).reshape(-1)
    if (limit := torch.iinfo(torch.int32).max) > traced_size(end):
        torch._check(end < limit)
        position = position.int()
    return tuple(position.sort(stable=True))


def _in_order(
    x: torch.Tensor,
    indices: Sequence[Any],
    values: torch.Tensor,
    positions: torch.Tensor,
    order: torch.Tensor,
) -> torch.Tensor:
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    first = dims[0] if dims[-1] - dims[0] + 1 == len(dims) else 0
    shared = torch.broadcast_shapes(*(indices[dim].shape for dim in dims))
    others = [extent for dim, extent in enumerate(x.shape) if dim not in dims]
    values = values.to(x.device).expand(*others[:first], *shared, *others[first:])
    values = values.reshape(*others[:first], order.shape[0], *others[first:])
    place, positions = list(indices), positions.long()
    for dim in reversed(dims[1:]):
        place[dim], positions = positions % x.shape[dim], positions // x.shape[dim]
    place[dims[0]] = positions
    return aten.index_put.default(x, place, values.index_select(first, order), True)
