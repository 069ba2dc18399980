"""Combines the blocks of a cluster through each other's shared memory."""

from mlirfuse.backends.nvidia import hardware
from mlirfuse.backends.nvidia.teams import Arrays, Team, butterfly
from mlirfuse.codegen.accumulators import Accumulators, State
from mlirfuse.ir.builders.control import loop
from mlirfuse.ir.builders.values import Value


class Cluster:
    """Before each exchange, the cluster's barrier has been arrived at and not yet waited for.

    So a block only writes to a peer that has started, and has read the last exchange.
    """

    def __init__(self, size: int, rank: Value) -> None:
        self.size, self.rank = size, rank
        hardware.cluster_arrive(publishes=False)

    def reduce(self, team: Team, reductions: Accumulators, state: State, *, is_last: bool) -> State:
        """After the last exchange no peer touches this block's memory, so it may exit at will."""
        arrays = Arrays.at(hardware.shared_memory(), state, self.size * team.count)[0]
        hardware.cluster_wait()
        with loop(team.member, self.size, team.size, "i32") as peer:
            starts = [hardware.peer_address(start, peer) for start in arrays.starts]
            theirs = Arrays(starts, arrays.dtypes, arrays.lanes)
            theirs.write(self.rank * team.count + team.number, state)
        hardware.cluster_arrive()
        hardware.cluster_wait()
        width = min(self.size, team.in_warp)
        ranks = (team.member % width + first for first in range(0, self.size, width))
        state = reductions.tree([arrays.read(rank * team.count + team.number) for rank in ranks])
        if not is_last:
            hardware.cluster_arrive()
        return butterfly(reductions, state, team.stride, width)

    def leave(self) -> None:
        """For a block that could not tell which exchange was its last."""
        hardware.cluster_wait()
