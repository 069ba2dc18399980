"""Sorts a row that lies in its team's registers, by a bitonic network.

From its lowest bit, a key's position is its lane, its thread and its vector. Each stage compares
the keys whose positions differ in the bits of a mask, and puts the smaller one first.
"""

from collections.abc import Sequence

from mlirfuse.backends.nvidia import hardware
from mlirfuse.backends.nvidia.teams import Block, Team
from mlirfuse.ir.builders.values import Value, from_lanes, select
from mlirfuse.units import power_of_two_below


def sort_row(block: Block, team: Team, vectors: Sequence[Value]) -> list[Value]:
    """The vectors and the team's threads must each be a power of two."""
    lanes = vectors[0].lanes
    keys = [vector[lane] for vector in vectors for lane in range(lanes)]
    for level in range(1, (len(keys) * team.size).bit_length()):
        for mask in ((1 << level) - 1, *(1 << bit for bit in reversed(range(level - 1)))):
            keys = _stage(block, team, keys, lanes, mask)
    return [from_lanes(keys[first : first + lanes]) for first in range(0, len(keys), lanes)]


def _stage(block: Block, team: Team, keys: list[Value], lanes: int, mask: int) -> list[Value]:
    vectors, threads = divmod(mask // lanes, team.size)
    own = vectors * lanes + mask % lanes
    others = _of_partner(block, team, keys, threads) if threads else keys
    results = []
    for number, key in enumerate(keys):
        other = others[number ^ own]
        if threads and not vectors:
            is_second = (team.member & power_of_two_below(threads)).ne(0)
            results.append(select((key < other) ^ is_second, key, other))
        elif number < number ^ own:
            results.append(select(key < other, key, other))
        else:  # the same comparison as the first of the pair makes
            results.append(select(other < key, key, other))
    return results


def _of_partner(block: Block, team: Team, keys: list[Value], mask: int) -> list[Value]:
    if mask < team.in_warp:
        return [hardware.shuffle_xor(key, mask) for key in keys]
    arrays = block.arrays(keys, team.size * team.count)
    arrays.write(block.thread, keys)
    hardware.barrier()
    return arrays.read(block.thread ^ mask)
