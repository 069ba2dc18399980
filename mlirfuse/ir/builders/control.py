"""Loops and branches over `Value`s, which add their own terminators."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from torch_mlir import ir

from mlirfuse.ir.builders.values import Operand, Value, as_value, mlir_type


def _yield(values: Sequence[Value] = ()) -> None:
    ir.Operation.create("scf.yield", [], [value.raw for value in values])


def _types(values: Sequence[Value]) -> list[ir.Type]:
    return [mlir_type(value.dtype, value.lanes) for value in values]


def _rewrapped(models: Sequence[Value], raws: Sequence[ir.Value]) -> list[Value]:
    return [model.like(raw) for model, raw in zip(models, raws, strict=True)]


def carrying_loop(
    start: Operand,
    stop: Operand,
    step: Operand,
    state: Sequence[Value],
    body: Callable[[Value, list[Value]], Sequence[Value]],
    index_type: str = "i64",
    *,
    may_unroll: bool = True,
) -> list[Value]:
    """`for i in range(start, stop, step): state = body(i, state)`; gives the last state."""
    bounds = [as_value(bound, index_type) for bound in (start, stop, step)]
    op = ir.Operation.create(
        "scf.for", _types(state), [v.raw for v in (*bounds, *state)], regions=1
    )
    if not may_unroll:
        rolled = "#llvm.loop_annotation<unroll = <disable = true>>"
        op.attributes["loop_annotation"] = ir.Attribute.parse(rolled)
    block = op.regions[0].blocks.append(*_types([bounds[0], *state]))
    index, *carried = _rewrapped([bounds[0], *state], list(block.arguments))
    with ir.InsertionPoint(block):
        _yield(body(index, carried))
    return _rewrapped(state, list(op.results))


@contextmanager
def loop(
    start: Operand, stop: Operand, step: Operand = 1, index_type: str = "i64"
) -> Iterator[Value]:
    """`with loop(start, stop, step) as i:` for a body that carries no state."""
    bounds = [as_value(bound, index_type).raw for bound in (start, stop, step)]
    op = ir.Operation.create("scf.for", [], bounds, regions=1)
    block = op.regions[0].blocks.append(mlir_type(index_type))
    with ir.InsertionPoint(block):
        yield Value(block.arguments[0], index_type)
        _yield()


@contextmanager
def when(condition: Value | None) -> Iterator[None]:
    """Run the body if the scalar `condition` holds. None always holds."""
    if condition is None:
        yield
        return
    op = ir.Operation.create("scf.if", [], [condition.raw], regions=2)
    with ir.InsertionPoint(op.regions[0].blocks.append()):
        yield
        _yield()


def branch(
    condition: Value,
    if_true: Callable[[], Sequence[Value]],
    if_false: Callable[[], Sequence[Value]],
) -> list[Value]:
    """The values of one side or the other. Only that side runs."""
    # The result types are known only once a side is built, so build both in a placeholder.
    draft = ir.Operation.create("scf.if", [], [condition.raw], regions=2)
    for region, side in zip(draft.regions, (if_true, if_false), strict=True):
        with ir.InsertionPoint(region.blocks.append()):
            values = side()
            _yield(values)
    op = ir.Operation.create("scf.if", _types(values), [condition.raw], regions=2)
    for source, target in zip(draft.regions, op.regions, strict=True):
        source.blocks[0].append_to(target)
    draft.erase()
    return _rewrapped(values, list(op.results))


def retried(attempt: Callable[[], tuple[Value, Value]], dtype: str, lanes: int = 1) -> Value:
    """Attempt until it no longer asks for another turn. Gives the value of the last."""
    kind = mlir_type(dtype, lanes)
    op = ir.Operation.create("scf.while", [kind], [], regions=2)
    with ir.InsertionPoint(op.regions[0].blocks.append()):
        again, value = attempt()
        ir.Operation.create("scf.condition", [], [again.raw, value.raw])
    with ir.InsertionPoint(op.regions[1].blocks.append(kind)):
        _yield()
    return value.like(op.result)
