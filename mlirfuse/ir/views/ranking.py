"""The combiner of argmax and its kin."""

from mlirfuse.dtypes import is_float
from mlirfuse.ir.views.nodes import Combiner, Constant, NodeTable

LAST_RANK = (1 << 63) - 1


def best_of(
    table: NodeTable, identity: tuple[Constant, ...], *, largest: bool, first_wins: bool = True
) -> Combiner:
    """Of states (key, rank, ...). NaN beats any number, and the rank settles a tie."""
    arguments = [table.argument(k, c.dtype) for k, c in enumerate(identity * 2)]
    left, right = arguments[: len(identity)], arguments[len(identity) :]
    (a, i), (b, j) = left[:2], right[:2]
    beats, ties = table.compare("gt" if largest else "lt", b, a), table.compare("eq", a, b)
    preferred = table.compare("lt" if first_wins else "gt", j, i)
    takes = table.op("arith.ori", beats, table.op("arith.andi", ties, preferred))
    if is_float(a.dtype):
        yields = table.op("arith.ori", table.compare("eq", a, a), preferred)
        takes = table.op(
            "arith.ori", takes, table.op("arith.andi", table.compare("ne", b, b), yields)
        )
    pairs = zip(left, right, strict=True)
    return Combiner(identity, tuple(table.op("arith.select", takes, y, x) for x, y in pairs))
