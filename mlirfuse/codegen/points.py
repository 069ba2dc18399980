"""Where a kernel is being evaluated: a row, a tile of it, or one vector of that tile."""

from __future__ import annotations

from dataclasses import dataclass, field

from mlirfuse.ir.builders.values import Value
from mlirfuse.ir.views.nodes import Node


@dataclass(eq=False)
class Point:
    """Values are remembered here, and looked up through the enclosing points.

    In a tile, `indices` name a real element even where the point is not `active`, so loading is
    safe. Along the vector's axis they give the first lane, which may lie outside the row, even
    before it. `mask` then has the real lanes.
    """

    indices: dict[int, Value]
    parent: Point | None = None
    axis: int | None = None
    lanes: int = 1
    active: Value | None = None
    mask: Value | None = None
    whole: Value | None = None  # whether all of `mask` is set, where that is cheap to know
    values: dict[Node, Value] = field(default_factory=dict)

    def __contains__(self, node: object) -> bool:
        return node in self.values or (self.parent is not None and node in self.parent)

    def __getitem__(self, node: Node) -> Value:
        if node in self.values or self.parent is None:
            return self.values[node]
        return self.parent[node]

    def inside(self, indices: dict[int, Value] | None = None) -> Point:
        """A point that sees this one's values, and whose own values end with it."""
        indices = self.indices | (indices or {})
        return Point(indices, self, self.axis, self.lanes, self.active, self.mask, self.whole)


@dataclass(frozen=True)
class Tile:
    """The vectors that a thread takes in one iteration. `scope` is their parent, inside the row."""

    scope: Point
    points: list[Point]


def both(a: Value | None, b: Value | None) -> Value | None:
    """Conditions, of which None always holds."""
    return b if a is None else a if b is None else a & b
