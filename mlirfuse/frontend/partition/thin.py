"""The cost model for thin products, whose rows are so few that reading weights is their time."""

import torch
from torch import fx

from mlirfuse.frontend.importer.rules.table import rule_for
from mlirfuse.frontend.importer.symbols import traced_size
from mlirfuse.frontend.partition.partitioner import elements, tensor_inputs
from mlirfuse.frontend.partition.support import fake, objection
from mlirfuse.frontend.rewrites.aliases import is_view
from mlirfuse.schedule.products import gpu
from mlirfuse.schedule.products.thin import MOST_ROWS, MOST_ROWS_ACROSS, TALLEST_TILE
from mlirfuse.torch_private import free_symbols, statically_known_true

# A library call on fewer weights takes no longer than one of ours, and needs no compile.
FEWEST_WEIGHTS = 1 << 15
SHORTEST_LINE = 32  # of the weights in memory; a shorter one is mostly a combine over lanes
COLUMNS_PER_ROW = 4  # or the weights are not most of the traffic
# Without tensor cores, a GPU's kernel reads and unpacks the weights again for each row.
MOST_UNPACKED_ROWS = 4
# Weights along the columns pass through shared memory, at half a library's speed. Up to so many,
# that costs less than an epilogue's launch would.
MOST_STAGED_WEIGHTS = 1 << 22
# In the `meta` of a product whose rows are dynamic: the most that this graph will be called with.
FEW_ROWS = "few_rows"


def sides_of(node: fx.Node) -> tuple[fx.Node, int | torch.SymInt]:
    """The weights, which are the larger operand, and how many rows of the other share them."""
    left, right = node.args[-2:]
    first, second = left.meta["val"], right.meta["val"]
    if FEW_ROWS in node.meta:
        return right, node.meta[FEW_ROWS]
    rows, columns = first.shape[-2], second.shape[-1] if second.dim() > 1 else 1
    return (right, rows) if traced_size(rows) <= traced_size(columns) else (left, columns)


def _is_computed(weights: fx.Node) -> bool:
    """Whether pointwise work or a gather makes them, which a library would need stored first."""
    while is_view(weights) and len(weights.users) == 1:
        weights = tensor_inputs(weights)[0]
    rule = rule_for(weights.target)
    is_map = rule is not None and not rule.is_view and not rule.reduces
    return is_map and objection(weights) is None and len(weights.users) == 1


def _has_long_lines(weights: torch.Tensor) -> bool:
    lines = zip(weights.shape[-2:], weights.stride()[-2:], strict=True)
    return any(traced_size(step) == 1 and traced_size(n) >= SHORTEST_LINE for n, step in lines)


def thin_objection(node: fx.Node, *, on_cpu: bool) -> str | None:
    """Why a library is the better choice at the traced sizes; None if our reduction is."""
    return _objection(node, *sides_of(node), on_cpu=on_cpu)


def _objection(
    node: fx.Node, weights: fx.Node, rows: int | torch.SymInt, *, on_cpu: bool
) -> str | None:
    value, is_computed = weights.meta["val"], isinstance(rows, int) and _is_computed(weights)
    depth_strides = fake(node.args[-2]).stride(-1), fake(node.args[-1]).stride()[-2:][0]
    along_depth = [traced_size(stride) == 1 for stride in depth_strides]
    runs_along_depth = along_depth[weights is node.args[-1]]
    if runs_along_depth and not all(along_depth):
        return "only its weights lie along the summed dimension"
    if on_cpu:
        most = MOST_ROWS if runs_along_depth or is_computed else MOST_ROWS_ACROSS
        # A processor may have instructions for products of halves, which its library uses.
        most = most if is_computed or value.dtype == torch.float32 else TALLEST_TILE
    elif value.dtype != torch.float32 and (runs_along_depth or not is_computed):
        most = gpu.MOST_ROWS
    else:
        most = MOST_UNPACKED_ROWS if is_computed else 1
    is_staged = not (on_cpu or runs_along_depth or is_computed) and value.dtype != torch.float32
    if is_staged and elements(weights) > MOST_STAGED_WEIGHTS:
        return "a library is faster at so many weights that lie along the columns"
    if traced_size(rows) > most:
        return f"with {most + 1} rows or more, a library's matmul is as fast"
    if not isinstance(rows, int) and (value.dtype != torch.float32 or not on_cpu):
        return "its rows may grow, and a library then has the faster matmul"
    columns = value.shape[-1 if weights is node.args[-1] else -2]
    is_lopsided = traced_size(columns) >= COLUMNS_PER_ROW * traced_size(rows)
    if elements(weights) < FEWEST_WEIGHTS or not is_lopsided or not _has_long_lines(value):
        return "its weights are too few, or lie in too short lines, to gain by a kernel"
    return None


def row_limit(node: fx.Node, *, on_cpu: bool) -> int | None:
    """Up to how many rows it would be thin, if only the growth of its rows stands against that.

    None too where few rows are unlikely, and the weights could go to a library as they are.
    """
    left, right = fake(node.args[-2:])
    rows = left.shape[-2]
    if isinstance(rows, int) or right.dim() < 2 or free_symbols(right.shape[-2:]):
        return None
    is_computed = _is_computed(node.args[-1])
    if not is_computed and thin_objection(node, on_cpu=on_cpu) is None:
        return None
    may_be_one = not statically_known_true(rows > 1)
    for most in (MOST_ROWS, MOST_ROWS_ACROSS, TALLEST_TILE, MOST_UNPACKED_ROWS):
        if _objection(node, node.args[-1], most, on_cpu=on_cpu) is None:
            return most if is_computed or may_be_one or traced_size(rows) <= most else None
    return None


def computed_operands(node: fx.Node) -> tuple[fx.Node, ...]:
    """If the rows may grow, the matmul template may run, which reads its operands from memory."""
    weights, rows = sides_of(node)
    addend = node.args[:-2]
    base = weights
    while is_view(base):
        base = tensor_inputs(base)[0]
    is_fused = _is_computed(weights) or objection(base) is not None  # a mere view costs nothing
    return (*addend, weights) if isinstance(rows, int) and is_fused else addend
