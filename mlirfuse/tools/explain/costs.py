"""Ranks all that some graphs execute by what it costs."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass

from mlirfuse.records import Fallback, GraphRecord, KernelRecord, Timing

Work = KernelRecord | Fallback

# Without timings, this much arithmetic counts as much as moving a byte. A CPU core does some 10
# operations in that time, a GPU 20 in float32, and its tensor cores 200 in a half type.
_OPERATIONS_PER_BYTE, _HALF_OPERATIONS_PER_BYTE = 20, 200


@dataclass(frozen=True)
class Cost:
    """A row of the table. `kind` is "kernel", "call" or "copy". Figures are for all its `calls`.

    `seconds` and `floor` are None if it was not timed, and its `share` is then an estimate.
    """

    kind: str
    name: str
    graph: str
    shapes: str
    lines: tuple[tuple[str, int], ...]
    code: tuple[str, ...]
    calls: int
    bytes_moved: int
    seconds: float | None
    floor: float | None
    share: float
    anchor: str  # of its details on the page


def likeness(work: Work) -> Hashable:
    """Equal for the same work in each of a model's layers, which is listed and timed once."""
    effort = work.operations if isinstance(work, Fallback) else (work.ops, work.plan)
    return _name(work), shapes_text(work), work.lines, work.bytes_moved, effort


def shapes_text(work: Work) -> str:
    if isinstance(work, Fallback):
        return work.shapes
    return " x ".join(map(str, work.extents)) or "one point"


def ranked(graphs: Mapping[str, GraphRecord], timed: Callable[[Work], Timing | None]) -> list[Cost]:
    first: dict[Hashable, tuple[Work, str, str]] = {}
    calls: Counter[Hashable] = Counter()
    for name, graph in graphs.items():
        for work, count, part in _executed(graph):
            key = likeness(work), graph.name.startswith("backward")
            first.setdefault(key, (work, name, f"{name}-{part}"))
            calls[key] += count
    calls = +calls
    timings = {key: timed(first[key][0]) for key in calls}
    weights = {key: _weight(first[key][0]) * count for key, count in calls.items()}
    # What was not timed is taken to run at the rate of the others' floors.
    floors = {key: timing.floor * calls[key] for key, timing in timings.items() if timing}
    rate = sum(floors.values()) / (sum(map(weights.__getitem__, floors)) or 1) if floors else 1
    spent = {
        key: timing.seconds * calls[key] if timing else weights[key] * rate
        for key, timing in timings.items()
    }
    total = sum(spent.values()) or 1

    def row(key: Hashable) -> Cost:
        work, graph, anchor = first[key]
        kind = "copy" if work.only_copies else "call" if isinstance(work, Fallback) else "kernel"
        return Cost(
            kind=kind,
            name=_name(work),
            graph=graph,
            shapes=shapes_text(work),
            lines=work.lines,
            code=work.code,
            calls=calls[key],
            bytes_moved=work.bytes_moved * calls[key],
            seconds=spent[key] if key in floors else None,
            # A copy computes nothing, however fast it runs.
            floor=0 if key in floors and work.only_copies else floors.get(key),
            share=spent[key] / total,
            anchor=anchor,
        )

    return sorted(map(row, calls), key=lambda cost: -cost.share)


def _executed(graph: GraphRecord) -> Iterator[tuple[Work, int, str]]:
    """How often, and in which part of the graph. A dump has no counts, so it shows one call."""
    for region in graph.regions:
        launches = region.launches
        if launches is None:
            launches = Counter(dict.fromkeys(region.kernels, len(region.uses)))
        yield from ((kernel, count, region.name) for kernel, count in launches.items())
    for call in graph.fallbacks:
        yield call, 1 if graph.calls is None else graph.calls, "aten"


def _name(work: Work) -> str:
    return work.op.removesuffix(".default") if isinstance(work, Fallback) else work.name


def _weight(work: Work) -> float:
    is_half = shapes_text(work).startswith(("f16", "bf16", "f8"))
    per_byte = _HALF_OPERATIONS_PER_BYTE if is_half else _OPERATIONS_PER_BYTE
    return max(work.bytes_moved, work.operations / per_byte)
