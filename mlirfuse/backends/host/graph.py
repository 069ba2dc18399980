"""Lowers a graph's host function: its calls in order, each value released at its last use."""

from mlirfuse.backends.host.python import builtin
from mlirfuse.ir.builders.calls import Functions, leave
from mlirfuse.ir.builders.memory import null
from mlirfuse.ir.builders.values import Value, constant
from mlirfuse.ir.views.graph import GraphProgram


def lower_graph(functions: Functions, name: str, program: GraphProgram) -> None:
    """The function takes a list of the arguments, and empties it, so that it can free them.

    It gives a tuple of the results.
    """
    last_use = {value: n for n, step in enumerate(program.steps) for value in step.operands}
    last_use |= dict.fromkeys(program.results, len(program.steps))
    widest = max((len(step.operands) for step in program.steps), default=0)
    with builtin(functions, name, max(widest, len(program.results))) as code:
        given, values = code.argument(0), dict[int, Value]()
        for number in filter(last_use.__contains__, range(program.argument_count)):
            values[number] = code.c("PySequence_GetItem", "ptr", given, constant(number, "i64"))
        everything = constant(0, "i64"), constant(program.argument_count, "i64")
        code.c("PyList_SetSlice", "i32", given, *everything, null())

        def value(number: int) -> Value:
            return values[number] if number >= 0 else code.item(code.constants, ~number)

        for position, step in enumerate(program.steps):
            operands, own = list(map(value, step.operands)), program.argument_count + position
            if step.callee is None:
                values[own] = code.tuple_of(operands)
            else:
                names = None if step.names is None else value(step.names)
                values[own] = code.call(
                    value(step.callee), *operands, names=names, named=step.named
                )
            for number in dict.fromkeys([*step.operands, own]):
                if number >= 0 and last_use.get(number, position) == position:
                    code.release(values.pop(number))
        results = code.tuple_of(list(map(value, program.results)))
        code.release(*values.values())
        leave(results)
