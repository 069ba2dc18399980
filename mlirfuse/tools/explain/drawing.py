"""Lays a graph out in rows, with a box for each input, region and ATen call."""

import graphlib
import itertools
import operator
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from mlirfuse.records import GraphRecord
from mlirfuse.tools.explain.figures import counted

# In pixels, for the page's 12-pixel monospace font.
CHARACTER, LINE, PADDING, GAP = 7.3, 16, 7, 26
_LONGEST_LABEL = 36
# A graph of more steps has its repeated layers drawn once, and its many weights left out.
_MOST_STEPS = 40
_FEWEST_FOLDED = 8


@dataclass(eq=False)
class Box:
    """`kind` is "end", "region", "aten" or "repeat". `x` is the centre, and `y` the top."""

    kind: str
    labels: list[str]
    tooltip: str = ""
    region: str = ""
    sources: list["Box"] = field(default_factory=list)
    row: int = 0
    x: float = 0
    y: float = 0

    def __post_init__(self) -> None:
        self.labels = [_shortened(label) for label in self.labels]
        self.width = CHARACTER * max(map(len, self.labels)) + 2 * PADDING
        self.height = LINE * len(self.labels) + 2 * PADDING


@dataclass(frozen=True)
class Drawing:
    """`edges` are SVG paths."""

    boxes: list[Box]
    edges: list[str]
    left: float
    width: float
    height: float


def _shortened(label: str) -> str:
    return label if len(label) <= _LONGEST_LABEL else f"{label[: _LONGEST_LABEL - 1]}…"


def draw(graph: GraphRecord) -> Drawing:
    boxes = _connected_boxes(graph)
    rows: dict[int, list[Box]] = defaultdict(list)
    for box in _in_rows(boxes):
        rows[box.row].append(box)
    top = 1.0
    for _, row in sorted(rows.items()):
        row.sort(key=lambda box: fmean([source.x for source in box.sources] or [0]))
        left = -(sum(box.width + GAP for box in row) - GAP) / 2
        for box in row:
            box.x, box.y = left + box.width / 2, top
            left += box.width + GAP
        top += max(box.height for box in row) + GAP
    half = max((abs(box.x) + box.width / 2 for box in boxes), default=0) + GAP
    edges = [_edge(source, box, half) for box in boxes for source in box.sources]
    return Drawing(boxes, edges, -half, 2 * half, top)


def _connected_boxes(graph: GraphRecord) -> list[Box]:
    members: dict[Box, tuple[str, ...]] = {}
    for region in graph.regions:
        names = list(dict.fromkeys(kernel.name for kernel in region.kernels)) or [region.name]
        for nodes in region.uses:
            members[Box("region", names, ", ".join(nodes), region.name)] = nodes
    for call in graph.fallbacks:
        members[Box("aten", [call.op.removesuffix(".default")], call.reason)] = (call.node,)
    is_large = len(members) > _MOST_STEPS
    if is_large:
        members = _repeats_folded(members, graph)
    if graph.inputs_of:
        members[Box("end", ["results"])] = (next(reversed(graph.inputs_of)),)
    owners = {node: box for box, nodes in reversed(members.items()) for node in nodes}
    for box, nodes in members.items():
        pending, seen = [s for node in nodes for s in graph.inputs_of.get(node, ())], set(nodes)
        while pending:
            if (node := pending.pop(0)) in seen:
                continue
            seen.add(node)
            if node not in owners and graph.inputs_of.get(node):  # a view or a size
                pending += graph.inputs_of[node]
            elif node not in owners and is_large:
                continue
            elif (source := owners.setdefault(node, Box("end", [node]))) not in box.sources:
                box.sources.append(source)
    return list(dict.fromkeys([*members, *owners.values()]))


def _repeats_folded(
    members: dict[Box, tuple[str, ...]], graph: GraphRecord
) -> dict[Box, tuple[str, ...]]:
    """Of each run of equal layers, the first stays and one box stands for the others."""
    position = {node: number for number, node in enumerate(graph.inputs_of)}
    steps = sorted(
        members.items(), key=lambda step: max(position.get(n, 0) for n in ("", *step[1]))
    )
    while True:
        start, period, more = _longest_repeat([(box.region, *box.labels) for box, _ in steps])
        if more * period < _FEWEST_FOLDED:
            return dict(steps)
        folded = slice(start + period, start + period * (1 + more))
        label = f"the last {counted(period, 'step')}, {more} more times"
        nodes = tuple(node for _, own in steps[folded] for node in own)
        steps[folded] = [(Box("repeat", [label]), nodes)]


def _longest_repeat(items: Sequence[object]) -> tuple[int, int, int]:
    """The start and the length of the run whose repeats cover the most, and how many those are."""
    best = 0, 0, 0
    for period in range(1, len(items) // 3 + 1):
        start = 0
        for is_equal, run in itertools.groupby(map(operator.eq, items, items[period:])):
            more = (length := len(list(run))) // period
            if is_equal and more >= 2 and more * period > best[1] * best[2]:
                best = start, period, more
            start += length
    return best


def _in_rows(boxes: list[Box]) -> list[Box]:
    """A box goes below its sources, and an input just above its first reader."""
    while True:
        try:
            order = list(graphlib.TopologicalSorter({b: b.sources for b in boxes}).static_order())
            break
        except graphlib.CycleError as error:  # a node that two regions compute has one owner here
            source, reader, *_ = error.args[1]
            reader.sources.remove(source)
    first_reader: dict[Box, int] = {}
    for box in order:
        box.row = 1 + max((source.row for source in box.sources), default=-1)
        for source in box.sources:
            first_reader[source] = min(box.row, first_reader.get(source, box.row))
    for box, row in first_reader.items():
        if not box.sources:
            box.row = row - 1
    return order


def _edge(source: Box, reader: Box, margin: float) -> str:
    """One that skips rows goes round them, along the nearer margin."""
    top, bottom = source.y + source.height, reader.y
    if reader.row == source.row + 1:
        middle = (top + bottom) / 2
        bends = f"C{source.x:.0f} {middle:.0f} {reader.x:.0f} {middle:.0f}"
    else:
        side = (margin - GAP / 2) * (1 if source.x + reader.x >= 0 else -1)
        below, above = top + GAP / 2, bottom - GAP / 2
        bends = (
            f"C{source.x:.0f} {below:.0f} {side:.0f} {top:.0f} {side:.0f} {below + GAP / 2:.0f} "
            f"V{above - GAP / 2:.0f} C{side:.0f} {bottom:.0f} {reader.x:.0f} {above - GAP / 2:.0f}"
        )
    return f"M{source.x:.0f} {top:.0f} {bends} {reader.x:.0f} {bottom:.0f}"
