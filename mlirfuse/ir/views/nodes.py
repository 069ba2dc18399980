"""The values of a kernel as a graph: the view that passes and emitters take of its linalg.

A node stands for one scalar at each point of the kernel's axes. Nodes compare by identity, and a
`NodeTable` makes equal nodes identical.
"""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from mlirfuse.dtypes import is_float
from mlirfuse.ir.builders.values import FLOAT_PREDICATES, INTEGER_PREDICATES
from mlirfuse.sizes import Atom, Expr, Kind

CHECKED_INDEX = "fuse.checked_index"
# After one of these, an error in the last place can become a whole step.
STEP_FUNCTIONS = {"arith.remf", "math.floor", "math.ceil", "math.trunc", "math.roundeven"}
ROOTS_AND_QUOTIENTS = {"arith.divf", "math.sqrt", "math.rsqrt"}
SLOW_FUNCTIONS = {"arith.remf", "math.powf", "math.tan", "math.erfc", "math.cbrt"}
_FUNCTIONS = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf", "sin", "cos"),
    *("asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)
# The ops that take longer than a store and a load.
COSTLY_OPS = ROOTS_AND_QUOTIENTS | SLOW_FUNCTIONS | {f"math.{name}" for name in _FUNCTIONS}


@dataclass(frozen=True, eq=False)
class Buffer:
    """Flat memory of `size` elements."""

    dtype: str
    size: Expr


@dataclass(frozen=True, eq=False)
class Node:
    dtype: str
    operands: tuple[Node, ...]

    def key(self) -> tuple[object, ...]:
        return (type(self), *vars(self).values())

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return ()

    def with_exprs(self, change: Callable[[Expr], Expr]) -> Node:
        return self


@dataclass(frozen=True, eq=False)
class Constant(Node):
    value: float

    def key(self) -> tuple[object, ...]:
        return self.dtype, repr(self.value)  # tells the zeros apart, and finds NaN


@dataclass(frozen=True, eq=False)
class Parameter(Node):
    """A scalar that is passed to the function by value."""

    position: int


@dataclass(frozen=True, eq=False)
class Argument(Node):
    """An argument of a scalar body or of a combiner."""

    position: int


@dataclass(frozen=True, eq=False)
class Scalar(Node):
    """An `arith` or `math` op. `approximate` is the `afn` fast-math flag.

    `contracts` is the `contract` flag, which marks the multiplication of a matrix product. On its
    addition too, it marks a thin one, with few rows, which is scheduled as any other reduction.
    """

    name: str
    predicate: int | None = None
    approximate: bool = False
    contracts: bool = False


@dataclass(frozen=True, eq=False)
class Addressed(Node):
    """A node that depends on the position. Nothing happens where a guard is negative."""

    offset: Expr
    guards: tuple[Expr, ...]

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return self.offset, *self.guards

    def with_exprs(self, change: Callable[[Expr], Expr]) -> Node:
        guards = tuple(map(change, self.guards))
        return dataclasses.replace(self, offset=change(self.offset), guards=guards)


@dataclass(frozen=True, eq=False)
class Index(Addressed):
    """The offset itself."""


@dataclass(frozen=True, eq=False)
class Random(Addressed):
    """Number `offset` of the stream that the one operand seeds."""


@dataclass(frozen=True, eq=False)
class Access(Addressed):
    buffer: Buffer

    @property
    def indices(self) -> tuple[Node, ...]:
        """The values of the offset's data atoms."""
        return self.operands


@dataclass(frozen=True, eq=False)
class Load(Access):
    """Reads an element."""


@dataclass(frozen=True, eq=False)
class Store(Access):
    """Writes its first operand."""

    @property
    def indices(self) -> tuple[Node, ...]:
        return self.operands[1:]


@dataclass(frozen=True, eq=False)
class Update(Store):
    """Folds its first operand into the buffer. If it is `distinct`, no two points meet."""

    combiner: Combiner
    distinct: bool = False

    def collides_along(self, axis: Atom) -> bool:
        """Whether two points that differ along the axis may meet in one element."""
        return not self.distinct and self.offset.stride(axis) in (None, 0)


@dataclass(frozen=True, eq=False)
class Partial(Store):
    """Folds its operand across rows, into `parts` results. Datum 0 of the offset is the part."""

    splits: Expr
    combiner: Combiner
    elementwise: bool  # whether each element of a row takes part, or the row only once

    @property
    def keeps_columns(self) -> bool:
        return bool(self.offset.of_kind(Kind.AXIS))

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return self.offset, self.splits

    def with_exprs(self, change: Callable[[Expr], Expr]) -> Node:
        return dataclasses.replace(self, offset=change(self.offset), splits=change(self.splits))


class ReductionKind(enum.Enum):
    REDUCE = enum.auto()
    SCAN = enum.auto()
    MERGE = enum.auto()
    SORT = enum.auto()

    @property
    def keeps_axis(self) -> bool:
        """Whether it has a value for each element, whose order therefore matters."""
        return self in (ReductionKind.SCAN, ReductionKind.SORT)


@dataclass(frozen=True, eq=False)
class Reduction(Node):
    """Combines its operands along the reduced axes. Its values are taken with `Result`.

    With `splits`, it is a partial level of so many results and their combine.
    """

    kind: ReductionKind
    combiner: Combiner
    splits: Expr | None = None
    nested_axes: tuple[int, ...] = ()  # its own, if it runs inside a sweep of other axes


@dataclass(frozen=True, eq=False)
class Result(Node):
    position: int

    @property
    def reduction(self) -> Reduction:
        assert isinstance(self.operands[0], Reduction)
        return self.operands[0]


@dataclass(frozen=True)
class Combiner:
    """Associative and commutative. The arguments of `results` are one state, then the other."""

    identity: tuple[Constant, ...]
    results: tuple[Node, ...]

    @property
    def single_op(self) -> str | None:
        """The op's name, if the combiner is nothing but one op on its two arguments."""
        match self.results:
            case (Scalar(name=name, operands=(Argument(), Argument())),):
                return name
        return None

    @property
    def contracts(self) -> bool:
        return has_matmul(self.results)

    @property
    def overwrites(self) -> bool:
        """Whether it keeps its second argument, which only a scatter's may."""
        match self.results:
            case (Argument(position=1),):
                return True
        return False


def in_order(roots: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """Every node that the roots need, operands first, leaving out what is behind `known`."""
    ordered: dict[Node, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            ordered[node] = None
        elif node not in ordered and node not in known:
            stack.append((node, True))
            stack += [(operand, False) for operand in reversed(node.operands)]
    return list(ordered)


def loads_chosen_by(node: Node) -> list[Load]:
    """The loads whose value it is, or among which it selects. Empty if it is anything else."""
    if isinstance(node, Scalar) and node.name == "arith.select":
        first, second = map(loads_chosen_by, node.operands[1:])
        return first and second and first + second
    return [node] if isinstance(node, Load) else []


def has_matmul(nodes: Iterable[Node]) -> bool:
    return any(isinstance(node, Scalar) and node.contracts for node in nodes)


def has_thin_product(nodes: Iterable[Node]) -> bool:
    return any(isinstance(node, Reduction) and node.combiner.contracts for node in nodes)


def only_copies(nodes: Sequence[Node]) -> bool:
    """Whether all that is stored was loaded by position, or is a constant between such pieces."""

    def is_moved(node: Node) -> bool:
        if isinstance(node, Scalar) and node.name == "arith.select":
            condition, *pieces = node.operands
            is_by_position = not any(isinstance(n, (Load, Random)) for n in in_order([condition]))
            return is_by_position and all(map(is_moved, pieces))
        return isinstance(node, (Load, Constant)) and not node.operands

    stores = [node for node in nodes if isinstance(node, Store)]
    are_plain = all(type(store) is Store and all(map(is_moved, store.operands)) for store in stores)
    return are_plain and any(isinstance(node, Load) for node in nodes)


N = TypeVar("N", bound=Node)


class NodeTable:
    """Builds nodes, and gives the same node for the same computation."""

    def __init__(self) -> None:
        self._nodes: dict[Hashable, Any] = {}

    def add(self, node: N) -> N:
        found: N = self._nodes.setdefault(node.key(), node)
        return found

    def constant(self, value: float, dtype: str) -> Constant:
        return self.add(Constant(dtype, (), float(value) if is_float(dtype) else int(value)))

    def argument(self, position: int, dtype: str) -> Node:
        return self.add(Argument(dtype, (), position))

    def op(self, name: str, *operands: Node, dtype: str = "", approximate: bool = False) -> Node:
        return self.add(Scalar(dtype or operands[-1].dtype, operands, name, None, approximate))

    def compare(self, predicate: str, a: Node, b: Node) -> Node:
        if is_float(a.dtype):
            return self.add(Scalar("i1", (a, b), "arith.cmpf", FLOAT_PREDICATES[predicate]))
        return self.add(Scalar("i1", (a, b), "arith.cmpi", INTEGER_PREDICATES[predicate]))

    def combiner_of(self, name: str, identity: float, dtype: str) -> Combiner:
        result = self.op(name, self.argument(0, dtype), self.argument(1, dtype))
        return Combiner((self.constant(identity, dtype),), (result,))

    def reduction(
        self, kind: ReductionKind, combiner: Combiner, operands: Sequence[Node], **fields: Any
    ) -> list[Node]:
        reduction = self.add(Reduction("", tuple(operands), kind, combiner, **fields))
        return [self.add(Result(o.dtype, (reduction,), i)) for i, o in enumerate(operands)]

    def ascending(self, dtype: str) -> Combiner:
        """A sort's, which picks the key that comes first."""
        return self.combiner_of("arith.minimumf", math.inf, dtype)

    def sort(self, keys: Node) -> Node:
        return self.reduction(ReductionKind.SORT, self.ascending(keys.dtype), [keys])[0]

    def rebuild(
        self,
        roots: Sequence[Node],
        change: Callable[[Node], Node] = lambda node: node,
        replaced: Mapping[Node, Node] | None = None,
    ) -> list[Node]:
        """Copy a graph. `change` sees each node with its new operands, and may give another."""
        copies = dict(replaced or {})
        for node in in_order(roots, copies):
            operands = tuple(copies[operand] for operand in node.operands)
            same = operands == node.operands
            copy = node if same else dataclasses.replace(node, operands=operands)
            copies[node] = self.add(change(copy))
        return [copies[root] for root in roots]

    def rebuild_stores(
        self,
        stores: Sequence[Store],
        change: Callable[[Node], Node] = lambda node: node,
        replaced: Mapping[Node, Node] | None = None,
    ) -> tuple[Store, ...]:
        return cast(tuple[Store, ...], tuple(self.rebuild(stores, change, replaced)))

    def inline(self, body: Sequence[Node], arguments: Sequence[Node]) -> list[Node]:
        """The results of a scalar body at these arguments."""
        return self.rebuild(body, lambda n: arguments[n.position] if type(n) is Argument else n)

    def substitute(self, roots: Sequence[Node], values: Mapping[Atom, Expr]) -> list[Node]:
        return self.rebuild(roots, lambda node: node.with_exprs(lambda e: e.substitute(values)))
