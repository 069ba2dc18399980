"""What the compiler did to some graphs, for a terminal or a notebook."""

import collections
from collections.abc import Iterator, Sequence
from html import escape

from mlirfuse import records
from mlirfuse.records import Fallback, GraphRecord, KernelRecord, RegionRecord, Stage, Timing


class Report:
    """`explain` and `mlirfuse-inspect` both give one."""

    def __init__(self, graphs: Sequence[GraphRecord]) -> None:
        names = records.distinct([graph.name for graph in graphs])
        self.graphs = dict(zip(names, graphs, strict=True))
        self.timings: dict[KernelRecord, Timing] = {}

    @property
    def regions(self) -> list[RegionRecord]:
        return [region for graph in self.graphs.values() for region in graph.regions]

    @property
    def kernels(self) -> list[KernelRecord]:
        return [kernel for region in self.regions for kernel in region.kernels]

    @property
    def fallbacks(self) -> list[Fallback]:
        return [fallback for graph in self.graphs.values() for fallback in graph.fallbacks]

    @property
    def refusals(self) -> list[str]:
        return [refusal for region in self.regions for refusal in region.refusals]

    @property
    def stages(self) -> dict[str, str]:
        """The text of each stage, under a name such as "forward/region_0/linalg"."""
        return {name: stage.text for name, stage in self.named_stages().items()}

    def named_stages(self) -> dict[str, Stage]:
        return {
            "/".join((name, *owners, stage.name)): stage
            for name, graph in self.graphs.items()
            for owners, stage in records.stages_of(graph)
        }

    def measure(self) -> "Report":
        """Time each kernel that can run here against the memory floor, into `timings`."""
        self.timings = {kernel: kernel.measure() for kernel in self.kernels if kernel.measure}
        return self

    @property
    def headline(self) -> str:
        nouns = "graph", "kernel", "ATen call", "refused fusion"
        counts = map(len, (self.graphs, self.kernels, self.fallbacks, self.refusals))
        return ", ".join(map(counted, counts, nouns))

    def html(self) -> str:
        """One page that needs no other file."""
        from mlirfuse.tools.explain.page import render_page  # which imports this module

        return render_page(self)

    def _repr_html_(self) -> str:
        """In a frame, so that the page's styles and the notebook's stay apart."""
        page = self.html().replace("<head>", '<head><base href="about:srcdoc">', 1)
        return f'<iframe srcdoc="{escape(page)}" style="width:100%;height:40em;border:0"></iframe>'

    def __repr__(self) -> str:
        lines = [f"mlirfuse: {self.headline}"]
        for name, graph in self.graphs.items():
            lines += ["", name]
            for region in graph.regions:
                for kernel in region.kernels:
                    lines += self._kernel_lines(kernel, len(region.uses))
                lines += [f"  not fused: {refusal}" for refusal in region.refusals]
            calls = collections.Counter((f.op, f.reason) for f in graph.fallbacks)
            lines += [f"  ATen {op}{_times(n)}: {reason}" for (op, reason), n in calls.items()]
        return "\n".join(lines)

    def _kernel_lines(self, kernel: KernelRecord, uses: int) -> Iterator[str]:
        yield f"  kernel {kernel.name} over {extents_text(kernel)}{_times(uses)}"
        yield f"    ops     {', '.join(kernel.ops)}"
        yield from (f"    source  {file}:{line}" for file, line in kernel.lines)
        yield f"    plan    {kernel.plan}"
        yield f"    reason  {kernel.reason}"
        yield f"    memory  {traffic_text(kernel)}"
        if kernel in self.timings:
            yield f"    time    {timing_text(self.timings[kernel])}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def extents_text(kernel: KernelRecord) -> str:
    return " x ".join(map(str, kernel.extents)) or "one point"


def traffic_text(kernel: KernelRecord) -> str:
    return f"{_bytes(kernel.bytes_moved)} moved, {_bytes(kernel.bytes_saved)} saved by fusion"


def timing_text(timing: Timing) -> str:
    ratio = timing.seconds / timing.floor
    return f"{timing.seconds * 1e6:.1f} us, {ratio:.2f} times a copy's {timing.floor * 1e6:.1f} us"


def _times(count: int) -> str:
    return f" ({count} times)" if count > 1 else ""


def _bytes(count: int) -> str:
    for unit, size in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"
