"""What the compiler did to a graph, as plain data for reports and dumps."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Stage:
    """The text after one step. `suffix` is the file type: py, mlir, ll, ptx or s."""

    name: str
    text: str
    suffix: str = "mlir"
    seconds: float = 0.0


@dataclass(frozen=True)
class Timing:
    """`floor` is the seconds of a plain copy of as many bytes, or of as large a square product."""

    seconds: float
    floor: float


@dataclass(frozen=True)
class KernelRecord:
    """One variant of a kernel. The byte counts are for the sizes that it was first chosen for.

    `measure` times it at those sizes. It is None if the kernel cannot run here on made-up data.
    """

    name: str
    ops: tuple[str, ...]
    plan: str
    reason: str
    extents: tuple[int, ...]
    lines: tuple[tuple[str, int], ...]
    bytes_moved: int
    bytes_saved: int
    stages: tuple[Stage, ...]
    code: tuple[str, ...] = ()  # the text of `lines`
    operations: int = 0  # of a matrix product
    only_copies: bool = False
    measure: Callable[[], Timing] | None = field(default=None, repr=False, compare=False)

    @property
    def asm(self) -> str:
        return self.stages[-1].text


@dataclass(frozen=True)
class Fallback:
    """An operator that runs as an ATen call. `node` is its name in the FX graph.

    The figures are for the sizes that were traced, and 0 where data decides those.
    """

    op: str
    reason: str
    node: str
    shapes: str = ""
    lines: tuple[tuple[str, int], ...] = ()
    code: tuple[str, ...] = ()
    bytes_moved: int = 0
    operations: int = 0  # of a matrix product, a convolution or attention
    only_copies: bool = False
    measure: Callable[[], Timing | None] | None = field(default=None, repr=False, compare=False)


@dataclass(frozen=True)
class Interruption:
    """Why Dynamo ended a graph there, or compiled the function there again."""

    reason: str
    file: str
    line: int


@dataclass
class RegionRecord:
    """`uses` has the FX nodes of each place where the region runs, as equal ones compile once."""

    name: str
    uses: list[tuple[str, ...]] = field(default_factory=list)
    stages: list[Stage] = field(default_factory=list)
    kernels: list[KernelRecord] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)
    # Of each kernel at each size, if the run was profiled.
    launches: Counter[KernelRecord] | None = field(default=None, repr=False, compare=False)


@dataclass
class GraphRecord:
    """Kernels join later, as calls need them. `changed` is called after each addition."""

    name: str
    inputs_of: dict[str, tuple[str, ...]] = field(default_factory=dict)  # for each FX node
    stages: list[Stage] = field(default_factory=list)
    regions: list[RegionRecord] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)
    graph_breaks: list[Interruption] = field(default_factory=list)
    recompiles: list[Interruption] = field(default_factory=list)
    calls: int | None = field(default=None, compare=False)  # if the run was profiled
    changed: Callable[["GraphRecord"], None] = field(
        default=lambda _: None, repr=False, compare=False
    )


def distinct(names: Iterable[str]) -> list[str]:
    """The names, with ".2", ".3" and so on after those that repeat."""
    seen: Counter[str] = Counter()
    numbered = []
    for name in names:
        seen[name] += 1
        numbered.append(name if seen[name] == 1 else f"{name}.{seen[name]}")
    return numbered


def stages_of(graph: GraphRecord) -> Iterator[tuple[tuple[str, ...], Stage]]:
    """Each stage, after the names of the region and the kernel that it belongs to, if any."""
    yield from (((), stage) for stage in graph.stages)
    for region in graph.regions:
        yield from (((region.name,), stage) for stage in region.stages)
        names = distinct(kernel.name for kernel in region.kernels)
        for name, kernel in zip(names, region.kernels, strict=True):
            yield from (((region.name, name), stage) for stage in kernel.stages)
