"""How the report words its figures, in the terminal and on the page."""

from collections.abc import Sequence

from mlirfuse.records import KernelRecord, Timing
from mlirfuse.tools.explain.costs import Cost

COLUMNS = "share", "time", "floor", "calls", "bytes", "kind", "name", "source", "shapes"
NUMERIC_COLUMNS = 5


def cells(cost: Cost) -> list[str]:
    """Under `COLUMNS`."""
    is_unmarked = cost.graph.startswith("backward") and "backward" not in cost.name
    return [
        f"{'~' * (cost.seconds is None)}{cost.share:.1%}",
        _seconds(cost.seconds),
        _seconds(cost.floor),
        str(cost.calls),
        bytes_text(cost.bytes_moved) if cost.bytes_moved else "?",
        cost.kind,
        cost.name + " (backward)" * is_unmarked,
        lines_text(cost.lines),
        cost.shapes,
    ]


def legend(costs: Sequence[Cost]) -> str:
    sentences = ["Each row adds up its calls."]
    if total := sum(cost.seconds or 0 for cost in costs):
        sentences.append(f"Timed one by one on made-up data, they take {_seconds(total)} in all.")
    if any(cost.seconds is None for cost in costs):
        sentences.append("~ marks an estimate from bytes and arithmetic.")
    return " ".join(sentences)


def lines_text(lines: Sequence[tuple[str, int]]) -> str:
    """Such as "model.py:12,14 +3", with a count of those that are left out."""
    if not lines:
        return ""
    file = lines[0][0]
    shown = [str(line) for other, line in lines if other == file][:2]
    more = f" +{len(lines) - len(shown)}" if len(lines) > len(shown) else ""
    return f"{file.rpartition('/')[2]}:{','.join(shown)}{more}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def times_text(count: int) -> str:
    return f" ({count} times)" if count > 1 else ""


def traffic_text(kernel: KernelRecord) -> str:
    moved, saved = bytes_text(kernel.bytes_moved), bytes_text(kernel.bytes_saved)
    return f"{moved} moved, {saved} saved by fusion{', and it only copies' * kernel.only_copies}"


def timing_text(timing: Timing) -> str:
    ratio = timing.seconds / timing.floor
    return f"{_seconds(timing.seconds)}, {ratio:.2f} times its floor of {_seconds(timing.floor)}"


def bytes_text(count: int) -> str:
    for unit, size in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"


def _seconds(seconds: float | None) -> str:
    if not seconds:
        return "-" if seconds is None else "0"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"
