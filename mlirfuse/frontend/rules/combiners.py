"""The combiners of reductions and scans. Each is associative and commutative."""

import math

import torch

from mlirfuse.frontend.terms import ELEMENT_TYPES
from mlirfuse.ir.nodes import Combiner, NodeTable

_LARGEST_INDEX = (1 << 63) - 1


def _lowest(dtype: torch.dtype, *, reverse: bool) -> float:
    if dtype.is_floating_point:
        return math.inf if reverse else -math.inf
    return torch.iinfo(dtype).max if reverse else torch.iinfo(dtype).min


def plain(kind: str, dtype: torch.dtype) -> Combiner:
    """`kind` is add, mul, max or min."""
    floats = dtype.is_floating_point
    if kind in ("add", "mul"):
        name, identity = f"{kind}{'f' if floats else 'i'}", float(kind == "mul")
    else:
        name, identity = (
            f"{kind}{'imumf' if floats else 'si'}",
            _lowest(dtype, reverse=kind == "min"),
        )
    return NodeTable().combiner_of(f"arith.{name}", identity, ELEMENT_TYPES[dtype])


def with_index(kind: str, dtype: torch.dtype, *, first_wins: bool) -> Combiner:
    """The maximum or minimum and its index. NaN beats any number, and the index settles a tie."""
    table, element = NodeTable(), ELEMENT_TYPES[dtype]
    a, i, b, j = (table.argument(n, t) for n, t in enumerate([element, "i64"] * 2))
    beats, ties = table.compare("gt" if kind == "max" else "lt", b, a), table.compare("eq", a, b)
    preferred = table.compare("lt" if first_wins else "gt", j, i)
    takes_b = table.op("arith.ori", beats, table.op("arith.andi", ties, preferred))
    if dtype.is_floating_point:
        a_yields = table.op("arith.ori", table.compare("eq", a, a), preferred)
        takes_b = table.op(
            "arith.ori", takes_b, table.op("arith.andi", table.compare("ne", b, b), a_yields)
        )
    identity = (
        table.constant(_lowest(dtype, reverse=kind == "min"), element),
        table.constant(_LARGEST_INDEX if first_wins else -1, "i64"),
    )
    return Combiner(
        identity, (table.op("arith.select", takes_b, b, a), table.op("arith.select", takes_b, j, i))
    )


def log_add_exp(dtype: torch.dtype) -> Combiner:
    table, element = NodeTable(), ELEMENT_TYPES[dtype]
    a, b = table.argument(0, element), table.argument(1, element)
    high, low = table.op("arith.maximumf", a, b), table.op("arith.minimumf", a, b)
    # Equal infinities have no difference.
    gap = table.op(
        "arith.select",
        table.compare("eq", a, b),
        table.constant(0, element),
        table.op("arith.subf", low, high),
    )
    result = table.op("arith.addf", high, table.op("math.log1p", table.op("math.exp", gap)))
    return Combiner((table.constant(-math.inf, element),), (result,))
