"""Spells complex arithmetic as arithmetic on real and imaginary parts, which fuses.

The formulas are eager's own, down to the products with zero that turn an infinity into NaN. Each
result is packed into a complex tensor again, which is dropped if only such arithmetic reads it.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import fx

from mlirfuse.frontend.partition.support import (
    HIGHEST_RANK,
    fake,
    is_statically_empty,
    objection,
    tensors_in,
)
from mlirfuse.frontend.rewrites.building import call_for
from mlirfuse.frontend.rewrites.lists import memory_order
from mlirfuse.frontend.rewrites.lone import is_lone
from mlirfuse.torch_private import (
    free_unbacked_symbols,
    is_non_overlapping_and_dense_or_false,
    statically_known_true,
    sym_eq,
)

aten = torch.ops.aten

_DTYPES = torch.complex64, torch.complex128
_RESHAPES = aten.view.default, aten._unsafe_view.default
# These act on each part as they do on the whole.
_VIEWS = {
    *_RESHAPES,
    *(aten.alias.default, aten.detach.default, aten.expand.default, aten.unsqueeze.default),
    *(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.select.int),
    *(aten.slice.Tensor, aten.permute.default, aten.transpose.int, aten.t.default),
}

_ADDED = "complex_part"  # in the `meta` of the nodes that this rewrite adds

Part: TypeAlias = fx.Node | float


class Pair(NamedTuple):
    real: Part
    imag: Part


def with_complex_as_pairs(module: fx.GraphModule) -> fx.GraphModule:
    """A rewritten copy."""
    chosen = {node.name for node in module.graph.nodes if _applies(node) and _pays(node)}
    if not chosen:
        return module
    graph, known = copy.deepcopy(module.graph), dict[fx.Node, Pair]()
    for node in [node for node in graph.nodes if node.name in chosen]:
        _Rewriter(node, known).run()
    graph.eliminate_dead_code(lambda node: not _is_droppable(node))
    return fx.GraphModule(module, graph)


def _applies(node: fx.Node) -> bool:
    if node.target not in _FORMULAS or node.kwargs.get("dtype") is not None:
        return False
    values = fake([node, *node.all_input_nodes])
    if len(tensors_in(values)) < len(values):
        return False  # a symbolic number
    is_plain = len({x.device for x in values}) == 1 and all(
        x.layout == torch.strided and not x.is_nested and x.dim() < HIGHEST_RANK for x in values
    )
    kinds = {x.dtype for x in values if x.is_complex()}
    if (
        not is_plain
        or not kinds
        or not kinds <= {*_DTYPES}
        or any(map(is_statically_empty, values))
    ):
        return False
    shapes = (sym_eq(x.shape, values[0].shape) for x in values)
    if node.target is aten.complex.default and not all(map(statically_known_true, shapes)):
        return False
    return not free_unbacked_symbols(values) and is_non_overlapping_and_dense_or_false(values[0])


def _pays(node: fx.Node) -> bool:
    """ATen's own sums and products already run at the speed of memory."""
    is_costly = node.target in (aten.abs.default, aten.angle.default, aten.polar.default)
    return is_costly or not is_lone(node, lambda other: _applies(other) or not objection(other))


def _is_droppable(node: fx.Node) -> bool:
    """Only what this rewrite may have left unused: the rest of a graph is there for a reason."""
    of_ours = aten.view_as_complex.default, aten.view_as_real.default, aten._conj.default
    return node.target in (*_VIEWS, *of_ours) or _ADDED in node.meta


class _Rewriter:
    """Of one node. `known` has the parts of what has been rewritten."""

    def __init__(self, node: fx.Node, known: dict[fx.Node, Pair]) -> None:
        self.node, self.known, self.dtype = node, known, fake(node).dtype.to_real()

    def run(self) -> None:
        node = self.node
        result = _FORMULAS[node.target](self, *node.args, **node.kwargs)
        if isinstance(result, Pair):
            parts, packed = result, self._laid_out(result)
            for user in [u for u in node.users if u.target is aten.view_as_real.default]:
                user.replace_all_uses_with(packed)
            # Detached, since autograd forbids an update of a view that a compiled graph returns.
            result = self.call(aten.detach.default, self.call(aten.view_as_complex.default, packed))
            self.known[result] = parts
        else:
            result = self.call(aten.detach.default, self._laid_out([result]))
        node.replace_all_uses_with(result)
        node.graph.erase_node(node)

    def call(self, target: Any, *arguments: Any, **keywords: Any) -> fx.Node:
        added = call_for(self.node, target, *arguments, **keywords)
        added.meta[_ADDED] = True
        return added

    def _laid_out(self, parts: Any) -> fx.Node:
        """In the result's layout. Two parts lie side by side, along one more dimension."""
        order, is_pair = list(memory_order(fake(self.node))), len(parts) > 1
        dense, *rest = (self.call(aten.permute.default, part, order) for part in parts)
        if is_pair:
            columns = [self.call(aten.unsqueeze.default, part, -1) for part in (dense, *rest)]
            dense, order = self.call(aten.cat.default, columns, -1), [*order, len(order)]
        dense = self.call(aten.clone.default, dense, memory_format=torch.contiguous_format)
        if order == sorted(order):
            return dense
        return self.call(aten.permute.default, dense, [order.index(d) for d in sorted(order)])

    # Operands

    def parts(self, operand: Any) -> Pair:
        """In the result's precision. Eager gives a real operand an imaginary zero."""
        if not isinstance(operand, fx.Node):
            return Pair(complex(operand).real, complex(operand).imag)
        if fake(operand).is_complex():
            return Pair(*map(self._converted, self._parts_of(operand)))
        real = self._converted(operand)
        return Pair(real, self.call(aten.full_like.default, real, 0.0))

    def _converted(self, part: Part) -> Part:
        if not isinstance(part, fx.Node) or fake(part).dtype == self.dtype:
            return part
        return self.call(aten._to_copy.default, part, dtype=self.dtype)

    def _parts_of(self, node: fx.Node) -> Pair:
        if node in self.known:
            return self.known[node]
        if node.target is aten._conj.default:
            real, imag = self._parts_of(node.args[0])
            return Pair(real, self.call(aten.neg.default, imag))
        if node.target in _VIEWS:
            return Pair(*(self._viewed(part, node) for part in self._parts_of(node.args[0])))
        if node.target is aten.view_as_complex.default:
            packed = node.args[0]
        else:  # whose conjugate bit only the call will show
            packed = self.call(
                aten.view_as_real.default, self.call(aten.resolve_conj.default, node)
            )
        self.known[node] = Pair(*(self.call(aten.select.int, packed, -1, n) for n in (0, 1)))
        return self.known[node]

    def _viewed(self, part: Part, view: fx.Node) -> fx.Node:
        if view.target in _RESHAPES:  # a part may lie otherwise than the whole
            part = self.call(aten.clone.default, part, memory_format=torch.contiguous_format)
        return self.call(view.target, part, *view.args[1:], **view.kwargs)

    # Real arithmetic, on nodes and numbers

    def times(self, a: Part, b: Part) -> Part:
        a, b = (a, b) if isinstance(a, fx.Node) else (b, a)
        return self.call(aten.mul.Tensor, a, b) if isinstance(a, fx.Node) else a * b

    def plus(self, a: Part, b: Part) -> Part:
        a, b = (a, b) if isinstance(a, fx.Node) else (b, a)
        return self.call(aten.add.Tensor, a, b) if isinstance(a, fx.Node) else a + b

    def minus(self, a: Part, b: Part) -> Part:
        return self.plus(a, self.call(aten.neg.default, b) if isinstance(b, fx.Node) else -b)

    def product(self, a: Pair, b: Pair) -> Pair:
        real = self.minus(self.times(a.real, b.real), self.times(a.imag, b.imag))
        return Pair(real, self.plus(self.times(a.real, b.imag), self.times(a.imag, b.real)))

    # The operators

    def mul(self, a: Any, b: Any) -> Pair:
        return self.product(self.parts(a), self.parts(b))

    def add(self, a: Any, b: Any, alpha: Any = 1, *, sign: int = 1) -> Pair:
        scaled = self.product(self.parts(b), self.parts(sign * alpha))
        return Pair(*map(self.plus, self.parts(a), scaled))

    def neg(self, x: fx.Node) -> Pair:
        """Eager's vector loop subtracts from zero, which gives no negative zero."""
        return Pair(*(self.minus(0.0, part) for part in self.parts(x)))

    def sum(self, x: fx.Node, *settings: Any, **keywords: Any) -> Pair:
        return Pair(*(self.call(self.node.target, p, *settings, **keywords) for p in self.parts(x)))

    def conj(self, x: fx.Node) -> Pair:
        real, imag = self.parts(x)
        return Pair(real, self.call(aten.neg.default, imag))

    def polar(self, size: fx.Node, angle: fx.Node) -> Pair:
        units = (self.call(function, angle) for function in (aten.cos.default, aten.sin.default))
        return Pair(*(self.times(size, unit) for unit in units))

    def abs(self, x: fx.Node) -> fx.Node:
        return self.call(aten.hypot.default, *self.parts(x))

    def angle(self, x: fx.Node) -> fx.Node:
        return self.call(aten.atan2.default, *reversed(self.parts(x)))


_FORMULAS: dict[Any, Callable[..., Pair | fx.Node]] = {
    aten.mul.Tensor: _Rewriter.mul,
    aten.mul.Scalar: _Rewriter.mul,
    aten.add.Tensor: _Rewriter.add,
    aten.sub.Tensor: functools.partial(_Rewriter.add, sign=-1),
    aten.neg.default: _Rewriter.neg,
    aten.sum.default: _Rewriter.sum,
    aten.sum.dim_IntList: _Rewriter.sum,
    aten.clone.default: lambda rewriter, x, **_: rewriter.parts(x),
    aten.conj_physical.default: _Rewriter.conj,
    aten._conj_physical.default: _Rewriter.conj,
    aten.complex.default: lambda r, *parts: Pair(*parts),
    aten.polar.default: _Rewriter.polar,
    aten.abs.default: _Rewriter.abs,
    aten.angle.default: _Rewriter.angle,
}
