"""Scans a tile: within each vector, among the row's threads, and after the row's earlier tiles."""

import itertools

from mlirfuse.backends.nvidia.exchange import Parts
from mlirfuse.backends.nvidia.layout import BlockTile
from mlirfuse.backends.nvidia.mail import Mailboxes
from mlirfuse.backends.nvidia.teams import Team
from mlirfuse.codegen.accumulators import Accumulators, State
from mlirfuse.ir.builders.control import branch
from mlirfuse.ir.builders.values import Value, from_lanes, select


def scan_tile(parts: Parts, team: Team, scan: Accumulators, tile: BlockTile, carry: State) -> State:
    """Bind the scan's values in the tile, and give the carry for the next one."""
    plan = scan.evaluator.plan
    running: list[list[State]] = []
    for point in tile.points:
        operands = scan.only_if(point.active, scan.operands_at(point))
        lanes = (
            [operands] if plan.across else [[v[i] for v in operands] for i in range(point.lanes)]
        )
        running.append(list(itertools.accumulate(lanes, scan.combine)))
    shares = parts.block.scan(team, scan, [own[-1] for own in running])
    # Starts within the tile come first, so that fewer values wait for the carry.
    starts, total = [shares[0][0]], shares[0][1]
    for before, own_total in shares[1:]:
        starts.append(scan.combine(total, before))
        total = scan.combine(total, own_total)
    if plan.split:
        carry = _look_back(parts, team, tile.row_tile, scan, total)
    for point, own, in_tile in zip(tile.points, running, starts, strict=True):
        start = scan.combine(carry, in_tile)
        values = zip(*(scan.combine(start, state) for state in own), strict=True)
        scan.bind(point, [from_lanes(lanes) for lanes in values])
    return scan.combine(carry, total)


def _look_back(
    parts: Parts, team: Team, row_tile: Value, scan: Accumulators, total: State
) -> State:
    """What the tiles of the row's earlier blocks add up to.

    Parts form groups as large as the team. Each sends its own total, but a group's last sends the
    running one. So the order of a sum is fixed. Blocks start in order, so those waited for are
    under way.
    """
    mail, place = Mailboxes(parts, team, total), parts.part % team.size
    is_last = place.eq(team.size - 1)
    mail.send(row_tile, total, ~is_last)
    source = parts.part - place + select(team.member < place, team.member, -1)
    state = branch(
        (team.member <= place) & (source >= 0),
        lambda: mail.receive(row_tile, [source])[0],
        lambda: scan.identity(total[0].lanes),
    )
    before = parts.block.reduce(team, scan, state)
    mail.send(row_tile, scan.combine(before, total), is_last)
    return before
