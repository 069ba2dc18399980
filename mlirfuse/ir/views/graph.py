"""A view of a graph's host function, in the torch dialect: calls of libraries and of regions."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from mlirfuse.errors import LocatedError
from mlirfuse.host_abi import Named
from mlirfuse.ir.functions import Function

GRAPH = "fuse.graph"  # marks the function
OBJECT = "fuse.object"  # of a torch.operator that stands for the Python object of its name
KEYWORDS = "fuse.keywords"  # of a torch.operator: the names of its last operands


class Step(NamedTuple):
    """A call, or with no `callee` a tuple. Its last `named` operands have those `names`."""

    callee: int | None
    operands: tuple[int, ...]
    names: int | None = None
    named: int = 0


@dataclass(frozen=True)
class GraphProgram:
    """Values are numbered: the arguments, then the steps. Constant `n` is value `~n`."""

    argument_count: int
    constants: tuple[Any, ...]
    steps: tuple[Step, ...]
    results: tuple[int, ...]

    @property
    def outline(self) -> object:
        """All that its machine code depends on."""
        return self.argument_count, self.steps, self.results


def read_graph(function: Function) -> GraphProgram:
    numbers = {value: number for number, value in enumerate(function.block.arguments)}
    count, constants, places, steps = len(numbers), list[Any](), dict[str, int](), list[Step]()

    def constant(value: Any) -> int:
        if repr(value) not in places:
            places[repr(value)] = ~len(constants)
            constants.append(value)
        return places[repr(value)]

    def step(*fields: Any) -> int:
        steps.append(Step(*fields))
        return count + len(steps) - 1

    *body, end = (op.operation for op in function.block.operations)
    for op in body:
        name, attributes, operands = op.name, op.attributes, tuple(numbers[o] for o in op.operands)
        if name in ("torch.prim.ListConstruct", "torch.prim.TupleConstruct"):
            kind = list if "List" in name else tuple
            if all(operand < 0 for operand in operands):
                number = constant(kind(constants[~operand] for operand in operands))
            else:
                number = step(None, operands)
                number = step(constant(Named("list")), (number,)) if kind is list else number
        elif name.startswith("torch.constant."):
            number = constant(attributes["value"].value if "value" in attributes else None)
        elif name != "torch.operator":
            raise LocatedError(f"'{name}' is not supported in a graph's function", op.location)
        elif OBJECT in attributes:
            number = constant(Named(attributes["name"].value))
        else:
            keywords = (
                tuple(k.value for k in attributes[KEYWORDS]) if KEYWORDS in attributes else ()
            )
            names = constant(keywords) if keywords else None
            callee = constant(Named(attributes["name"].value, is_called=True))
            number = step(callee, operands, names, len(keywords))
        numbers[op.result] = number
    results = tuple(numbers[value] for value in end.operands)
    return GraphProgram(count, tuple(constants), tuple(steps), results)
