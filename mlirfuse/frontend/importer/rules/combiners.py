"""The combiners of reductions, scans and scatters."""

import math

import torch

from mlirfuse.frontend.importer.terms import ELEMENT_TYPES
from mlirfuse.ir.views.nodes import Combiner, NodeTable, Scalar
from mlirfuse.ir.views.ranking import LAST_RANK, best_of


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


def fused_sum() -> Combiner:
    """Of a thin product, whose terms need not be rounded before they are added."""
    table = NodeTable()
    both = table.argument(0, "f32"), table.argument(1, "f32")
    return Combiner(
        (table.constant(0, "f32"),), (Scalar("f32", both, "arith.addf", contracts=True),)
    )


def overwriting(dtype: torch.dtype) -> Combiner:
    """Of a scatter in which the last value stays."""
    table, element = NodeTable(), ELEMENT_TYPES[dtype]
    return Combiner((table.constant(0, element),), (table.argument(1, element),))


def with_index(kind: str, dtype: torch.dtype, *, first_wins: bool) -> Combiner:
    """The maximum or minimum and its index."""
    table, element = NodeTable(), ELEMENT_TYPES[dtype]
    identity = (
        table.constant(_lowest(dtype, reverse=kind == "min"), element),
        table.constant(LAST_RANK if first_wins else -1, "i64"),
    )
    return best_of(table, identity, largest=kind == "max", first_wins=first_wins)


def sum_of_last_run(dtype: torch.dtype, key_type: torch.dtype) -> Combiner:
    """Of values and their keys: the largest key, and the sum of the values that have it."""
    table, types = NodeTable(), [ELEMENT_TYPES[dtype], ELEMENT_TYPES[key_type]]
    a, a_key, b, b_key = (table.argument(*argument) for argument in enumerate(types * 2))
    later = table.op("arith.select", table.compare("gt", a_key, b_key), a, b)
    total = table.op(
        "arith.select", table.compare("eq", a_key, b_key), table.op("arith.addf", a, b), later
    )
    identity = table.constant(0, types[0]), table.constant(-1, types[1])
    return Combiner(identity, (total, table.op("arith.maxsi", a_key, b_key)))


def sum_of_exponentials(dtype: torch.dtype) -> Combiner:
    """Of pairs `(top, rest)` that stand for `exp(top) * (1 + rest)`, so that it needs no log."""
    table, element = NodeTable(), ELEMENT_TYPES[dtype]
    a, a_rest, b, b_rest = (table.argument(position, element) for position in range(4))
    high, low = table.op("arith.maximumf", a, b), table.op("arith.minimumf", a, b)
    # Equal infinities have no difference.
    gap = table.op(
        "arith.select",
        table.compare("eq", a, b),
        table.constant(0, element),
        table.op("arith.subf", low, high),
    )
    ratio, a_leads = table.op("math.exp", gap), table.compare("gt", a, b)
    kept = table.op("arith.select", a_leads, a_rest, b_rest)
    scaled = table.op("math.fma", ratio, table.op("arith.select", a_leads, b_rest, a_rest), ratio)
    identity = table.constant(-math.inf, element), table.constant(0, element)
    return Combiner(identity, (high, table.op("arith.addf", kept, scaled)))
