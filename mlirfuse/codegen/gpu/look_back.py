"""Tells a tile of a scan what the row's earlier tiles add up to, within the same launch.

Parts form groups as large as the team. Each sends its own total, but a group's last sends the
running one. So the order of a sum is fixed. Blocks start in order, so those waited for are under
way.
"""

from mlirfuse.codegen.folding import Accumulators, State
from mlirfuse.codegen.gpu.exchange import Parts
from mlirfuse.codegen.gpu.mail import Mailboxes
from mlirfuse.codegen.gpu.teams import Team
from mlirfuse.ir.control import branch
from mlirfuse.ir.values import Value, select


def look_back(
    parts: Parts, team: Team, row_tile: Value, folds: Accumulators, total: State
) -> State:
    mail, place = Mailboxes(parts, team, row_tile, total), parts.part % team.size
    is_last = place.eq(team.size - 1)
    mail.send(total, ~is_last)
    source = parts.part - place + select(team.member < place, team.member, -1)
    state = branch(
        (team.member <= place) & (source >= 0),
        lambda: mail.receive([source])[0],
        lambda: folds.identity(total[0].lanes),
    )
    before = parts.block.reduce(team, folds, state)
    mail.send(folds.combine(before, total), is_last)
    return before
