"""Gathers the calls for the tensors of a list, so that on a GPU many share a launch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from mlirfuse.driver.regions import Compiled, RegionCompiler, numbers_of
from mlirfuse.frontend.partition.partitioner import Constraints, Partitioner, Region
from mlirfuse.frontend.partition.support import OVERWRITES, tensors_in
from mlirfuse.frontend.rewrites.aliases import viewed
from mlirfuse.frontend.rewrites.divisors import keep_divisors_wide
from mlirfuse.frontend.rewrites.lists import CALL


@dataclass(frozen=True)
class ListedBody:
    """A body that is one region. Both lists hold positions: among its operands, and results."""

    region: Compiled
    operands: Sequence[int]
    results: Sequence[int]


class PendingCalls:
    """`pending` calls of `outlined` are independent, so they may run in any order."""

    def __init__(self, regions: RegionCompiler) -> None:
        self.regions, self.pending = regions, dict[fx.Node, None]()
        self._bodies: dict[fx.GraphModule, ListedBody | None] = {}
        self._read: set[fx.Node] = set()
        self._written: set[fx.Node] = set()

    def body_of(self, call: fx.Node) -> ListedBody | None:
        """None if each of its calls has to launch for itself."""
        if (body := call.meta[CALL].body) not in self._bodies:
            self._bodies[body] = self._compiled(body)
        return self._bodies[body]

    def waits_for_pending(self, call: fx.Node) -> bool:
        read = {*call.all_input_nodes, *map(viewed, call.all_input_nodes)}
        return bool(read & self._written or call.meta[OVERWRITES] & self._read)

    def add(self, call: fx.Node) -> None:
        self.pending[call] = None
        self._read.update(call.all_input_nodes, map(viewed, call.all_input_nodes))
        self._written.update(call.meta[OVERWRITES], call.users)

    def taken(self) -> Iterator[tuple[ListedBody, list[fx.Node]]]:
        """The pending calls, by their bodies."""
        calls, self.pending, self._read, self._written = self.pending, {}, set(), set()
        for module, body in self._bodies.items():
            if body and (own := [call for call in calls if call.meta[CALL].body is module]):
                yield body, own

    def _compiled(self, body: fx.GraphModule) -> ListedBody | None:
        session, graph = self.regions.session, body.graph
        if session.options.check or session.profiles or session.is_export:
            return None
        keep_divisors_wide(graph)
        steps = Partitioner(graph, lambda _: None).steps(Constraints())
        match [step for step in steps if isinstance(step, Region) or step.op == "call_function"]:
            case [Region() as region] if session.is_for_gpu(region.device):
                pass
            case _:
                return None
        if not session.device_for(region.device).runs_kernels:
            return None
        shape_env: Any = tensors_in(region.nodes[0].meta["val"])[0].fake_mode.shape_env
        compiler = RegionCompiler(
            session, shape_env, self.regions.record, f"list_{len(self._bodies)}"
        )
        if (compiled := compiler.compile(region)) is None:
            self.regions.has_failures = True
            return None
        operands, numbers = graph.find_nodes(op="placeholder"), numbers_of(region)
        passed = [*region.inputs, *(numbers[position] for position in compiled.by_value)]
        positions = [0] * len(compiled.sizes) + list(map(operands.index, passed))
        return ListedBody(
            compiled, positions, list(map(region.outputs.index, graph.output_node().args[0]))
        )
