"""Finds which axes of two nests are the same axes, from how both walk the buffers they share."""

from dataclasses import dataclass

from mlirfuse.passes.fusion.nest import Nest
from mlirfuse.sizes import Atom, Expr, Kind


@dataclass
class _Side:
    """One nest's axes that have no partner yet, and what became of its original axes."""

    free: list[Atom]
    reduced: set[Atom]
    values: dict[Atom, Expr]

    def replace(self, atom: Atom, value: Expr) -> None:
        self.values = {old: new.substitute({atom: value}) for old, new in self.values.items()}
        self.values[atom] = value


def align(host: Nest, guest: Nest) -> tuple[Nest, Nest] | None:
    """Both nests over the host's axes, split as needed; None if the guest has axes left over.

    This only proposes. Whether the nests may then merge is checked on the result.
    """
    ours, theirs = (_Side(list(nest.axes), set(nest.reduced), {}) for nest in (host, guest))
    space = host.space

    def split(side: _Side, atom: Atom, inner: Expr) -> Atom | None:
        outer = atom.bound.divided_exactly(inner)
        if outer is None:
            return None
        high, low = space.new_axis(outer), space.new_axis(inner)
        side.replace(atom, high.expr * inner + low.expr)
        position = side.free.index(atom)
        side.free[position : position + 1] = high, low
        if atom in side.reduced:
            side.reduced |= {high, low}
        return low

    def pair(our_axis: Atom, their_axis: Atom) -> bool:
        if our_axis.bound != their_axis.bound:
            if low := split(ours, our_axis, their_axis.bound):
                our_axis = low
            elif low := split(theirs, their_axis, our_axis.bound):
                their_axis = low
            else:
                return False
        ours.free.remove(our_axis)
        theirs.free.remove(their_axis)
        theirs.replace(their_axis, our_axis.expr)
        return True

    def pair_by_stride(our_offset: Expr, their_offset: Expr) -> bool:
        our_offset = our_offset.substitute(ours.values)
        their_offset = their_offset.substitute(theirs.values)
        for our_axis in ours.free:
            step = our_offset.stride(our_axis)
            for their_axis in theirs.free if step is not None and step != 0 else ():
                if their_offset.stride(their_axis) == step and pair(our_axis, their_axis):
                    return True
        return False

    for our_offset, their_offset in _shared_walks(host, guest):
        while pair_by_stride(our_offset, their_offset):
            pass
    while theirs.free:
        atom = theirs.free[-1]
        kind = atom in theirs.reduced
        innermost_first = ours.free[::-1]
        ranked = sorted(
            innermost_first,
            key=lambda a: (
                bool(guest.reduced) and (a in ours.reduced) != kind,
                a.bound != atom.bound,
            ),
        )
        if not any(pair(candidate, atom) for candidate in ranked):
            return None
    return host.substituted(ours.values), guest.substituted(theirs.values)


def _shared_walks(host: Nest, guest: Nest) -> list[tuple[Expr, Expr]]:
    """Pairs of offsets into one buffer. Dependences must match, so they come first."""
    written = {store.buffer for store in (*host.stores, *guest.stores)}
    shared = [buffer for buffer in guest.accesses if buffer in host.accesses]
    shared.sort(key=lambda b: (b not in written, -b.size.evaluate(host.space.hints)))

    def widest(nest: Nest, offsets: list[Expr]) -> Expr:
        return max(offsets, key=lambda offset: nest.space.count(offset.of_kind(Kind.AXIS)))

    return [
        (
            widest(host, [access.offset for access in host.accesses[buffer]]),
            widest(guest, [access.offset for access in guest.accesses[buffer]]),
        )
        for buffer in shared
    ]
