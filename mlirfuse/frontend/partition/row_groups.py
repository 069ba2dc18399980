"""Finds the work that follows a product row by row, and so can run on any block of its rows.

Each tensor of it is taken as a matrix with the product's rows, whatever its shape.
"""

import enum
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import sympy
import torch
from torch import fx

from mlirfuse.frontend.importer.rules.base import aten
from mlirfuse.frontend.importer.rules.table import rule_for
from mlirfuse.frontend.importer.symbols import sympy_of
from mlirfuse.frontend.partition.partitioner import elements, tensor_inputs
from mlirfuse.frontend.partition.support import fake, objection
from mlirfuse.torch_private import is_contiguous_or_false, statically_known_true, sym_eq

MATMULS = aten.mm.default, aten.addmm.default
WIDE_SHARE = 4  # a tensor of more than a quarter of the product's elements is as good as whole
_RESHAPES = {
    *(aten.view.default, aten._unsafe_view.default, aten.alias.default, aten.detach.default),
    *(aten.squeeze.dim, aten.squeeze.dims, aten.unsqueeze.default),
}
_COPIES = aten._to_copy.default, aten.clone.default, torch.ops.prims.convert_element_type.default
_SUMS = aten.sum.default, aten.sum.dim_IntList


class Role(enum.Enum):
    """How a call treats the rows."""

    RESHAPE = enum.auto()
    TRANSPOSE = enum.auto()
    POINTWISE = enum.auto()
    EXPAND = enum.auto()
    ALONG_ROW = enum.auto()  # by its `dim`, which is the last
    UNCHANGED = enum.auto()  # its arguments do not depend on its rank
    PRODUCT = enum.auto()  # of each row with a matrix
    SUM_OF_ROWS = enum.auto()
    PRODUCT_OF_ROWS = enum.auto()  # the rows are its depth, as in a weight's gradient

    @property
    def is_total(self) -> bool:
        return self in (Role.SUM_OF_ROWS, Role.PRODUCT_OF_ROWS)


def _same(a: Any, b: Any) -> bool:
    return bool(statically_known_true(sym_eq(a, b)))


def argument_position(node: fx.Node, name: str) -> int | None:
    names = [parameter.name for parameter in node.target._schema.arguments]
    return names.index(name) if name in names else None


def dims_of(node: fx.Node) -> set[int]:
    """Those that it works along, counted from the first."""
    rank, position = fake(node.args[0]).dim(), argument_position(node, "dim")
    given = node.args[position] if position and position < len(node.args) else None
    dims = node.kwargs.get("dim") if given is None else given
    return {dim % rank for dim in ([dims] if isinstance(dims, int) else dims or range(rank))}


def _reached(starts: Iterable[fx.Node], step: Callable[[fx.Node], Any]) -> set[fx.Node]:
    found, stack = set[fx.Node](), list(starts)
    while stack:
        new = set(step(stack.pop())) - found
        found |= new
        stack += new
    return found


class RowGroup:
    """The `wide` tensors around a product, what reads them, and all that lies between those."""

    def __init__(self, product: fx.Node) -> None:
        self.product, self.rows = product, fake(product).shape[0]
        self.wide, self.transposed = {product}, set[fx.Node]()
        self.roles: dict[fx.Node, Role] = {}

    @staticmethod
    def of(product: fx.Node) -> "RowGroup | None":
        """None if some wide tensor is needed whole."""
        group = RowGroup(product)
        return group if group._grow() and group._is_closed() else None

    @property
    def results(self) -> list[fx.Node]:
        return [n for n in self.roles if any(user not in self.roles for user in n.users)]

    @functools.cached_property
    def sizes(self) -> dict[sympy.Expr, tuple[fx.Node, int]]:
        """For each size, the first tensor ahead of the group's end that has it, and where."""
        *_, last = self.roles
        earlier = itertools.takewhile(lambda node: node is not last, self.product.graph.nodes)
        later = _reached(self.roles, lambda node: node.users).union(self.roles)
        tensors = [n for n in earlier if n not in later and isinstance(fake(n), torch.Tensor)]
        return {
            sympy_of(size): (node, dim)
            for node in reversed(tensors)
            for dim, size in enumerate(fake(node).shape)
        }

    def leading(self, tensor: torch.Tensor) -> int | None:
        """How many of its dimensions count the rows: all but the last, or all."""
        ranks = (tensor.dim() - 1, tensor.dim())
        return next((n for n in ranks if _same(math.prod(tensor.shape[:n]), self.rows)), None)

    def is_shared(self, operand: torch.Tensor, result: torch.Tensor) -> bool:
        """Whether each row of the result reads the same elements of the operand."""
        shape = [1] * (result.dim() - operand.dim()) + list(operand.shape)
        return all(_same(extent, 1) for extent in shape[: self.leading(result)])

    def _grow(self) -> bool:
        members, stack = {self.product}, [self.product]
        while stack:
            node = stack.pop()
            sources = tensor_inputs(node) if node.target not in MATMULS else []
            for other in (*filter(self._is_computed_wide, sources), *node.users):
                if other.op == "output":
                    return False
                members.add(other)
                is_map = other.target not in (*MATMULS, *_SUMS) or other in sources
                if other not in self.wide and is_map and self.is_wide(other):
                    self.wide.add(other)
                    stack.append(other)
                members.update(u for u in other.users if u.target is operator.getitem)
        later = _reached(members, lambda node: node.users)
        members |= later & _reached(members, lambda node: later.intersection(node.all_input_nodes))
        for node in sorted(members):
            if (role := self._role(node)) is None:
                return False
            self.roles[node] = role
        return True

    def _is_closed(self) -> bool:
        totals = (node for node, role in self.roles.items() if role.is_total)
        if any(user in self.roles for node in totals for user in node.users):
            return False
        return all(
            isinstance(fake(node), torch.Tensor)
            and is_contiguous_or_false(fake(node))
            and all(n.is_Integer or n in self.sizes for n in map(sympy_of, fake(node).shape))
            and node not in self.transposed
            and (self.roles[node].is_total or not self.is_wide(node))
            for node in self.results
        )

    def is_wide(self, node: fx.Node) -> bool:
        is_tensor = isinstance(fake(node), torch.Tensor)
        return is_tensor and elements(node) * WIDE_SHARE > elements(self.product)

    def _is_computed_wide(self, node: fx.Node) -> bool:
        """Whether it would be stored whole for our sake, though it can be made by blocks."""
        if not self.is_wide(node) or self.leading(fake(node)) is None:
            return False
        role = self._role(node)
        if role is Role.RESHAPE:
            return self._is_computed_wide(node.args[0])
        return role in (Role.POINTWISE, Role.PRODUCT, Role.ALONG_ROW)

    def _role(self, node: fx.Node) -> Role | None:
        if node.target is operator.getitem:
            return Role.UNCHANGED if node.args[0] in self.roles else None
        if node.target in MATMULS:
            return self._role_of_product(node)
        if objection(node) is not None or not tensor_inputs(node):
            return None
        source = tensor_inputs(node)[0]
        swaps = node.target is aten.permute.default and list(node.args[1]) == [1, 0]
        if (node.target is aten.t.default or swaps) and source in self.roles:
            self.transposed.update([node] * (source not in self.transposed))
            is_matrix = fake(node).dim() == 2 and self.leading(fake(source)) == 1
            return Role.TRANSPOSE if is_matrix or source in self.transposed else None
        if not self.transposed.isdisjoint(node.all_input_nodes):
            return None
        if torch.Tag.pointwise in node.target.tags or node.target in _COPIES:
            return Role.POINTWISE if self._broadcasts_by_rows(node) else None
        if node.target is aten.expand.default:
            return Role.EXPAND if source in self.roles and self._broadcasts_by_rows(node) else None
        return self._role_by_dimension(node, fake(source))

    def _role_of_product(self, node: fx.Node) -> Role | None:
        *addend, left, right = node.args
        if right in self.transposed or not self.transposed.isdisjoint(addend):
            return None
        if left in self.transposed or right in self.roles:
            is_aligned = left in self.transposed or left not in self.roles
            is_plain = not addend and _same(fake(right).shape[0], self.rows)
            return Role.PRODUCT_OF_ROWS if is_aligned and is_plain else None
        has_rows = self.leading(fake(node)) == 1
        return Role.PRODUCT if has_rows and self._broadcasts_by_rows(node, addend) else None

    def _role_by_dimension(self, node: fx.Node, source: torch.Tensor) -> Role | None:
        if (leading := self.leading(source)) is None:
            return None
        if node.target in _RESHAPES:
            return None if self.leading(fake(node)) is None else Role.RESHAPE
        if node.target in _SUMS and dims_of(node).issuperset(range(leading)):
            return Role.SUM_OF_ROWS if fake(node).is_floating_point() else None
        if leading == source.dim():
            return None
        if node.target is aten.constant_pad_nd.default:
            return None if any(node.args[1][2:]) else Role.UNCHANGED
        rule = rule_for(node.target)
        is_known = (rule and rule.reduces) or node.target in (
            aten.gather.default,
            aten.slice.Tensor,
        )
        if not is_known or argument_position(node, "dim") is None or dims_of(node) != {leading}:
            return None
        are_aligned = (_same(t.shape[:-1], source.shape[:-1]) for t in fake(tensor_inputs(node)))
        return Role.ALONG_ROW if all(are_aligned) else None

    def _broadcasts_by_rows(self, node: fx.Node, operands: list[fx.Node] | None = None) -> bool:
        """Whether each operand has the result's rows, or is the same for them all."""
        result = fake(node)
        if not isinstance(result, torch.Tensor) or (leading := self.leading(result)) is None:
            return False

        def fits(operand: fx.Node) -> bool:
            value = fake(operand)
            shape = (*[1] * (result.dim() - value.dim()), *value.shape)
            if _same(shape[:leading], tuple(result.shape[:leading])):
                return True
            return operand not in self.roles and self.is_shared(value, result)

        return all(map(fits, tensor_inputs(node) if operands is None else operands))
