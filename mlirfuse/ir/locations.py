"""Where an op came from: the operator's name around the user's line."""

from collections.abc import Iterable, Iterator

from torch_mlir import ir


def source_location(operator: str, file: str | None, line: int) -> ir.Location:
    return ir.Location.name(operator, ir.Location.file(file, line, 0) if file else None)


def _leaves(locations: Iterable[ir.Location]) -> Iterator[ir.Location]:
    for location in locations:
        if isinstance(location, ir.FusedLoc):
            yield from _leaves(location.locations)
        else:
            yield location


def operators_at(locations: Iterable[ir.Location]) -> list[str]:
    named = (leaf.name_str for leaf in _leaves(locations) if isinstance(leaf, ir.NameLoc))
    return list(dict.fromkeys(named))


def lines_at(locations: Iterable[ir.Location]) -> list[tuple[str, int]]:
    places = (
        leaf.child_loc if isinstance(leaf, ir.NameLoc) else leaf for leaf in _leaves(locations)
    )
    lines = ((p.filename, p.start_line) for p in places if isinstance(p, ir.FileLineColLoc))
    return list(dict.fromkeys(lines))
