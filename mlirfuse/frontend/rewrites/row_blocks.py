"""Runs a large product that is only reduced, as logits are, on one block of rows at a time.

Each block's product stays a library call. What is summed over the rows, such as the gradient of the
weights, accumulates in float32.
"""

import contextlib
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx

from mlirfuse.frontend.importer.rules.base import aten
from mlirfuse.frontend.importer.symbols import sympy_of, traced_size
from mlirfuse.frontend.partition.nested_products import scores_of
from mlirfuse.frontend.partition.partitioner import elements, tensor_inputs
from mlirfuse.frontend.partition.reduced_products import feeds_reduction
from mlirfuse.frontend.partition.row_groups import (
    MATMULS,
    Role,
    RowGroup,
    dims_of,
)
from mlirfuse.frontend.partition.support import NESTED, fake, is_opaque, mutates, pinned
from mlirfuse.frontend.rewrites.building import call_for, origin_of, traced_for
from mlirfuse.frontend.rewrites.saved import is_random
from mlirfuse.torch_private import _functorch
from mlirfuse.units import ceil_div, padded

# Each block reads the weights again, which with so many rows is a small part of its time.
FEWEST_ROWS, FEWEST_ROWS_ON_A_BUDGET = 1024, 128
FEWEST_ELEMENTS = 1 << 22  # of a block, whose launches then cost nothing beside its work
ROWS_PER_TILE = 64  # of a library's kernel, so that only the last block has a partial one
MOST_BLOCKS = 16  # each is a copy in the graph
COLUMNS_PER_DEPTH = 4  # with no more, the result is about as large as the tensors around it


def _blocks_for(product: fx.Node) -> int:
    """At the traced sizes."""
    (rows, depth), columns = map(traced_size, fake(product.args[-2]).shape), fake(product).shape[1]
    if traced_size(columns) <= COLUMNS_PER_DEPTH * depth:
        return 1
    fewest = FEWEST_ROWS_ON_A_BUDGET if _is_on_a_budget() else FEWEST_ROWS
    return min(MOST_BLOCKS, rows // fewest, elements(product) // FEWEST_ELEMENTS)


def _is_on_a_budget() -> bool:
    return bool(_functorch.config.activation_memory_budget < 1)


def _group_of(product: fx.Node) -> RowGroup | None:
    """None unless it is large enough for blocks."""
    if product.target not in MATMULS or NESTED in product.meta or _blocks_for(product) < 2:
        return None
    return RowGroup.of(product)


def recomputed_logits(joint: fx.Graph) -> list[fx.Node]:
    """What a backward pass should compute again. A product takes time, so that needs a budget."""
    products = (n for n in joint.nodes if n.meta.get("partitioner_tag") != "is_backward")
    found: list[fx.Node] = []
    for group in filter(_reduces_rows, filter(None, map(_group_of, products))):
        if _is_on_a_budget() and _saves_memory(group):
            found += group.wide
        elif _is_best_saved(group):
            found += group.wide - {group.product}
    return found


def _saves_memory(group: RowGroup) -> bool:
    """A total of a half type needs a float32 one beside it, which may outweigh the logits."""
    totals = (node for node, role in group.roles.items() if role.is_total)
    wider = (elements(n) * _wide_type(n).itemsize for n in totals if _wide_type(n) != fake(n).dtype)
    return sum(wider) < elements(group.product) * fake(group.product).itemsize


def _is_best_saved(group: RowGroup) -> bool:
    """Whether the product alone gives the rest, and is as small as any. Its gradient can then
    overwrite it, where the cut would store a copy that lacks only a few columns of padding.
    """
    sources = (s for node in group.wide - {group.product} for s in tensor_inputs(node))
    sizes = (fake(node).itemsize for node in group.wide if fake(node).is_floating_point())
    is_alone = sum(node.target in MATMULS for node in group.wide) == 1
    is_closed = all(s in group.wide or not group.is_wide(s) for s in sources)
    return is_alone and is_closed and fake(group.product).itemsize == min(sizes)


def _reduces_rows(group: RowGroup) -> bool:
    """Unlike a hidden layer, which is only multiplied again."""
    along = (node for node, role in group.roles.items() if role is Role.ALONG_ROW)
    return any(node not in group.wide for node in along)


def run_by_blocks(graph: fx.Graph, nests_products: Callable[[torch.device], bool]) -> None:
    for product in [node for node in graph.nodes if node.target in MATMULS]:
        if not product.users or (group := _group_of(product)) is None:
            continue
        has_totals = any(role is Role.PRODUCT_OF_ROWS for role in group.roles.values())
        if nests_products(fake(product).device):
            is_fused = scores_of(product) is not None
        else:
            is_fused = fake(product).is_cpu and feeds_reduction(product) and not has_totals
        pays = not is_fused and (has_totals or _reduces_rows(group)) and _saves_memory(group)
        if pays and _gather(group):
            with _without_guards(fake(product).fake_mode):
                _Blocks(group, _blocks_for(product)).write()


@contextlib.contextmanager
def _without_guards(mode: Any) -> Iterator[None]:
    """A dynamic block may have any number of rows, even none."""
    with mode, mode.shape_env.suppress_guards() if mode.shape_env else contextlib.nullcontext():
        yield


def _gather(group: RowGroup) -> bool:
    """Move the early readers of its results behind its last call, unless their order matters."""
    node, *_, last = group.roles
    late: dict[fx.Node, None] = {}
    while (node := node.next) is not last:
        if mutates(node):
            return False
        if node not in group.roles and any(
            source in late or source in group.roles for source in node.all_input_nodes
        ):
            late[node] = None
    if any(is_random(node) or is_opaque(node) for node in late):
        return False
    for node in reversed(late):
        last.append(node)
    return True


class _Blocks:
    """Writes the group's calls once for each block, in its place."""

    def __init__(self, group: RowGroup, count: int) -> None:
        self.group, self.count = group, count
        *_, self.last = group.roles
        self.origin = group.product  # the call that is being copied
        self.span: tuple[Any, Any] = 0, 0  # of the block that is being written
        self.values: dict[fx.Node, fx.Node] = {}  # its part of each tensor
        self.totals: dict[fx.Node, fx.Node] = {}

    def write(self) -> None:
        group, results = self.group, self.group.results
        pieces: dict[fx.Node, list[fx.Node]] = {node: [] for node in results}
        for span in itertools.pairwise(self._bounds()):
            self.span, self.values = span, {}
            for node, role in group.roles.items():
                self.origin = node
                self.values[node] = self._block_of(node, role)
            for node in results:  # each is stored before the next block starts
                pieces[node].append(self._call(pinned, self.values[node]))
        for node in results:
            node.replace_all_uses_with(self._whole(node, pieces[node]))
        for node in reversed(group.roles):
            node.graph.erase_node(node)

    def _call(self, target: Any, *arguments: Any, **keywords: Any) -> fx.Node:
        node = call_for(self.last, target, *arguments, **keywords)
        node.meta |= origin_of(self.origin)
        return node

    def _bounds(self) -> list[Any]:
        rows, count = self.group.rows, self.count
        if isinstance(rows, int):
            return [*range(0, rows, padded(ceil_div(rows, count), ROWS_PER_TILE)), rows]
        left = self.group.product.args[-2]
        whole = self._call(aten.sym_size.int, left, 0)
        each = self._call(operator.floordiv, whole, count)
        return [0, *(self._call(operator.mul, each, number) for number in range(1, count)), whole]

    def _rows_of(self, node: fx.Node) -> fx.Node:
        """The block of a tensor that has the rows."""
        if node not in self.values:
            whole, is_matrix = node, self.group.leading(fake(node)) != fake(node).dim()
            if fake(node).dim() != 2 or not is_matrix:
                flatten = (
                    (lambda t: t.flatten(0, -2)) if is_matrix else (lambda t: t.reshape(-1, 1))
                )
                whole = traced_for(self.last, flatten, node)
            self.values[node] = self._slice(whole, 0)
        return self.values[node]

    def _slice(self, matrix: fx.Node, dim: int) -> fx.Node:
        """Pinned, or each block's kernels would differ by their offset, and compile anew."""
        return self._call(pinned, self._call(aten.slice.Tensor, matrix, dim, *self.span))

    def _broadcast(self, operand: fx.Node, result: fx.Node) -> fx.Node:
        if operand not in tensor_inputs(result):
            return operand
        if not self.group.is_shared(value := fake(operand), fake(result)):
            return self._rows_of(operand)
        extra = list(range(value.dim() - 2))
        return self._call(aten.squeeze.dims, operand, extra) if extra else operand

    def _block_of(self, node: fx.Node, role: Role) -> fx.Node:
        first, *rest = node.args
        match role:
            case Role.RESHAPE:
                return self._rows_of(first)
            case Role.TRANSPOSE:
                return self._call(aten.t.default, self.values[first])
            case Role.POINTWISE:
                given = fx.node.map_arg(
                    (node.args, node.kwargs), lambda n: self._broadcast(n, node)
                )
                return self._call(node.target, *given[0], **given[1])
            case Role.EXPAND:
                is_matrix = self.group.leading(fake(node)) != fake(node).dim()
                return self._call(
                    node.target, self.values[first], [-1, rest[0][-1] if is_matrix else 1]
                )
            case Role.UNCHANGED:
                rest = [rest[0][:2], *rest[1:]] if node.target is not operator.getitem else rest
                return self._call(node.target, self._rows_of(first), *rest, **node.kwargs)
            case Role.ALONG_ROW:
                return self._along_row(node)
            case Role.PRODUCT:
                *addend, left, right = node.args
                addend = [self._broadcast(operand, node) for operand in addend]
                return self._call(node.target, *addend, self._rows_of(left), right, **node.kwargs)
            case Role.SUM_OF_ROWS:
                return self._add_sum(node)
            case Role.PRODUCT_OF_ROWS:
                return self._add_product(node)

    def _along_row(self, node: fx.Node) -> fx.Node:
        operands = tensor_inputs(node)
        given = fx.node.map_arg(node.args, lambda n: self._rows_of(n) if n in operands else n)
        parameters = node.target._schema.arguments
        named = dict(zip((p.name for p in parameters), given, strict=False)) | node.kwargs
        arguments, keywords = [], {}
        for parameter in parameters:
            last = [1] if "List" in str(parameter.type) else 1
            value = (named | {"dim": last, "keepdim": True}).get(
                parameter.name, parameter.default_value
            )
            if not parameter.kwarg_only:
                arguments.append(value)
            elif parameter.name in named or parameter.name in ("dim", "keepdim"):
                keywords[parameter.name] = value
        return self._call(node.target, *arguments, **keywords)

    def _add_sum(self, node: fx.Node) -> fx.Node:
        source = node.args[0]
        dims = [0, 1] if fake(source).dim() - 1 in dims_of(node) else [0]
        total = self._call(
            aten.sum.dim_IntList, self._rows_of(source), dims, dtype=_wide_type(node)
        )
        if node in self.totals:
            total = self._call(aten.add.Tensor, self.totals[node], total)
        self.totals[node] = total
        return total

    def _add_product(self, node: fx.Node) -> fx.Node:
        """In place, as the total may be as large as several blocks."""
        left, right = node.args
        left = self.values[left] if left in self.group.transposed else self._slice(left, 1)
        operands, wide, total = (
            [left, self._rows_of(right)],
            _wide_type(node),
            self.totals.get(node),
        )
        if (
            fake(node).dtype != wide and fake(node).is_cuda
        ):  # only cuBLAS gives halves' sums unrounded
            if total is None:
                total = self._call(aten.mm.dtype, *operands, wide)
            else:
                total = self._call(aten.addmm.dtype_out, total, *operands, wide, out=total)
        else:
            operands = [self._cast(operand, wide) for operand in operands]
            if total is None:
                total = self._call(aten.mm.default, *operands)
            else:
                total = self._call(aten.addmm_.default, total, *operands)
        self.totals[node] = total
        return total

    def _cast(self, node: fx.Node, dtype: torch.dtype) -> fx.Node:
        is_due = fake(node).dtype != dtype
        return self._call(aten._to_copy.default, node, dtype=dtype) if is_due else node

    def _whole(self, node: fx.Node, pieces: list[fx.Node]) -> fx.Node:
        self.origin = node
        if self.group.roles[node].is_total:
            whole = self._cast(self.totals[node], fake(node).dtype)
        else:
            whole = self._call(aten.cat.default, pieces)
        shape = [self._size(node, dim) for dim in range(fake(node).dim())]
        return self._call(aten.view.default, whole, shape)

    def _size(self, node: fx.Node, dim: int) -> Any:
        size = fake(node).shape[dim]
        if (known := sympy_of(size)).is_Integer:
            return int(known)
        return self._call(aten.sym_size.int, *self.group.sizes[known])


def _wide_type(node: fx.Node) -> torch.dtype:
    return torch.promote_types(fake(node).dtype, torch.float32)
