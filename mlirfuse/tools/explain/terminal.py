"""Renders a report as lines of text."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING

from mlirfuse.records import KernelRecord, Timing
from mlirfuse.tools.explain import figures
from mlirfuse.tools.explain.costs import Cost, likeness, shapes_text
from mlirfuse.tools.explain.figures import times_text

if TYPE_CHECKING:
    from mlirfuse.tools.explain.report import Report

_WIDEST_COLUMN = 50  # a longer name pushes only its own row to the right


def lines(report: "Report") -> Iterator[str]:
    yield f"mlirfuse: {report.headline}"
    if costs := report.costs:
        yield from ("", *_table(costs), figures.legend(costs))
    if report.interruptions:
        yield ""
    for kind, found, count in report.interruptions:
        yield f"{kind} at {found.file}:{found.line}{times_text(count)}: {found.reason}"
    timings, shown = report.timings, set[Hashable]()
    for name, graph in report.graphs.items():
        details: list[str] = []
        for region in graph.regions:
            for kernel in region.kernels:
                if likeness(kernel) not in shown:
                    shown.add(likeness(kernel))
                    details += _kernel_lines(kernel, len(region.uses), timings.get(kernel))
            details += [f"  not fused: {refusal}" for refusal in dict.fromkeys(region.refusals)]
        calls = Counter((fallback.op, fallback.reason) for fallback in graph.fallbacks)
        details += [f"  ATen {op}{times_text(n)}: {reason}" for (op, reason), n in calls.items()]
        # A layer that is compiled again and again gives the same lines each time.
        if details and tuple(details) not in shown:
            shown.add(tuple(details))
            yield from ("", name, *details)


def _table(costs: Sequence[Cost]) -> Iterator[str]:
    rows = [figures.COLUMNS, *map(figures.cells, costs)]
    widths = [min(_WIDEST_COLUMN, max(map(len, column))) for column in zip(*rows, strict=True)]
    for row in rows:
        padded = (
            cell.rjust(width) if number < figures.NUMERIC_COLUMNS else cell.ljust(width)
            for number, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        yield "  ".join(padded).rstrip()


def _kernel_lines(kernel: KernelRecord, uses: int, timing: Timing | None) -> Iterator[str]:
    yield f"  kernel {kernel.name} over {shapes_text(kernel)}{times_text(uses)}"
    yield f"    ops     {', '.join(kernel.ops)}"
    for file in dict(kernel.lines):
        numbers = (str(line) for other, line in kernel.lines if other == file)
        yield f"    source  {file}:{', '.join(numbers)}"
    yield f"    plan    {kernel.plan}"
    yield f"    reason  {kernel.reason}"
    yield f"    memory  {figures.traffic_text(kernel)}"
    if timing is not None:
        yield f"    time    {figures.timing_text(timing)}"
