"""Moves between the lanes of vectors."""

from collections.abc import Sequence

from torch_mlir import ir

from mlirfuse.ir.builders.values import Value, build, constants, from_lanes


def iota(lanes: int, dtype: str) -> Value:
    return constants(range(lanes), dtype)


def halves(vector: Value) -> tuple[Value, Value]:
    half = vector.lanes // 2
    return vector.shuffle(range(half)), vector.shuffle(range(half, 2 * half))


def any_lane(mask: Value) -> Value:
    if mask.lanes == 1:
        return mask
    return build("vector.reduction", "i1", 1, [mask], kind=ir.Attribute.parse("#vector.kind<or>"))


def least_lane(vector: Value) -> Value:
    """Of integers."""
    kind = ir.Attribute.parse("#vector.kind<minsi>")
    return build("vector.reduction", vector.dtype, 1, [vector], kind=kind)


def flipped(vector: Value) -> Value:
    return vector if vector.lanes == 1 else vector.shuffle(range(vector.lanes)[::-1])


def concatenated(pieces: Sequence[Value]) -> Value:
    """Of a power of two of pieces, all as long."""
    if pieces[0].lanes == 1:
        return from_lanes(pieces)
    while len(pieces) > 1:
        pairs = zip(pieces[::2], pieces[1::2], strict=True)
        pieces = [low.shuffle(range(2 * low.lanes), high) for low, high in pairs]
    return pieces[0]


def transposed(runs: Sequence[Value]) -> list[Value]:
    """Lane `i` of result `j` is lane `j` of run `i`."""
    lanes, depth = len(runs), runs[0].lanes
    if depth > lanes:
        return [from_lanes([run[j] for run in runs]) for j in range(depth)]
    step = lanes // depth
    vectors = [concatenated(runs[i : i + step]) for i in range(0, lanes, step)]
    # Each round of unzipping moves one bit of an element's number from the bottom to the top.
    for _ in range(depth.bit_length() - 1):
        pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
        vectors = [a.shuffle(range(odd, 2 * lanes, 2), b) for odd in (0, 1) for a, b in pairs]
    return vectors
