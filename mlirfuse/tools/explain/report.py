"""What the compiler did to some graphs, for a terminal or a notebook."""

from collections import Counter
from collections.abc import Hashable, Sequence
from html import escape

from mlirfuse import records
from mlirfuse.records import (
    Fallback,
    GraphRecord,
    Interruption,
    KernelRecord,
    RegionRecord,
    Stage,
    Timing,
)
from mlirfuse.tools.explain import terminal
from mlirfuse.tools.explain.costs import Cost, Work, likeness, ranked
from mlirfuse.tools.explain.figures import counted


class Report:
    """`explain` and `mlirfuse-inspect` both give one. `breaks` adds those that ended no graph."""

    def __init__(self, graphs: Sequence[GraphRecord], breaks: Sequence[Interruption] = ()) -> None:
        names = records.distinct([graph.name for graph in graphs])
        self.graphs = dict(zip(names, graphs, strict=True))
        endings = (ending for graph in graphs for ending in graph.graph_breaks)
        self.graph_breaks = list(dict.fromkeys([*endings, *breaks]))
        self.recompiles = [recompile for graph in graphs for recompile in graph.recompiles]
        self._timings: dict[Hashable, Timing | None] = {}

    @property
    def costs(self) -> list[Cost]:
        """The dearest first. What can run here is timed when it is first asked for."""
        return ranked(self.graphs, self._timed)

    @property
    def timings(self) -> dict[KernelRecord, Timing]:
        """Of the kernels that have been timed."""
        timed = ((kernel, self._timings.get(likeness(kernel))) for kernel in self.kernels)
        return {kernel: timing for kernel, timing in timed if timing}

    def _timed(self, work: Work) -> Timing | None:
        if (key := likeness(work)) not in self._timings:
            self._timings[key] = work.measure() if work.measure else None
        return self._timings[key]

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
        """Time afresh each kernel and ATen call that can run here, and its floor."""
        self._timings.clear()
        everything: list[Work] = [*self.kernels, *self.fallbacks]
        for work in everything:
            self._timed(work)
        return self

    @property
    def headline(self) -> str:
        nouns = "graph", "kernel", "ATen call", "refused fusion"
        counts = map(len, (self.graphs, self.kernels, self.fallbacks, self.refusals))
        rare = {"graph break": self.graph_breaks, "recompile": self.recompiles}
        more = (counted(len(found), noun) for noun, found in rare.items() if found)
        return ", ".join([*map(counted, counts, nouns), *more])

    @property
    def interruptions(self) -> list[tuple[str, Interruption, int]]:
        """The breaks, and the first recompile of each function with the count of all of them."""
        counts = Counter((found.file, found.line) for found in self.recompiles)
        first = {(found.file, found.line): found for found in reversed(self.recompiles)}
        return [
            *(("graph break", found, 1) for found in self.graph_breaks),
            *(("recompile", first[place], count) for place, count in counts.items()),
        ]

    def html(self) -> str:
        """One page that needs no other file."""
        from mlirfuse.tools.explain.page import render_page  # which imports this module

        return render_page(self)

    def _repr_html_(self) -> str:
        """In a frame, so that the page's styles and the notebook's stay apart."""
        page = self.html().replace("<head>", '<head><base href="about:srcdoc">', 1)
        return f'<iframe srcdoc="{escape(page)}" style="width:100%;height:40em;border:0"></iframe>'

    def __repr__(self) -> str:
        return "\n".join(terminal.lines(self))
