"""Builds functions on Python objects.

Once an exception is set, each of the routines here does nothing and gives null. So a function needs
no branches for errors: it runs to its end, and releases what it holds on the way.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from mlirfuse.ir.builders.calls import Functions, leave
from mlirfuse.ir.builders.control import branch, loop, when
from mlirfuse.ir.builders.memory import address_of, advance, load, null, stack_array, store
from mlirfuse.ir.builders.values import Value, constant


class Builtin:
    """The body of a builtin function. It is given its `constants`, and `count` `arguments`."""

    def __init__(self, functions: Functions, given: Sequence[Value], widest_call: int) -> None:
        self.c, (self.constants, self.arguments, self.count) = functions.call, given
        operands = stack_array("i64", widest_call)
        self._operands = [advance(operands, number, "i64") for number in range(widest_call)]
        self._null = null()

    def argument(self, number: Value | int) -> Value:
        return load(advance(self.arguments, number, "i64"), "ptr")

    def item(self, items: Value, number: int) -> Value:
        """Of a tuple that surely exists. The reference is borrowed."""
        return self.c("PyTuple_GetItem", "ptr", items, constant(number, "i64"))

    def field(self, kind: type, name: str, record: Value | None = None) -> Value:
        """Of a named tuple, by default the constants."""
        position = kind._fields.index(name)  # type: ignore[attr-defined]
        return self.item(self.constants if record is None else record, position)

    def _passed(self, operands: Sequence[Value]) -> Value:
        for operand, place in zip(operands, self._operands, strict=False):
            store(operand, place)
        assert len(operands) <= len(self._operands)
        return self._operands[0]

    def call(
        self, callee: Value, *operands: Value, names: Value | None = None, named: int = 0
    ) -> Value:
        """A new reference. The last `named` operands have the `names` of that tuple."""
        count, names = (
            constant(len(operands) - named, "i64"),
            self._null if names is None else names,
        )
        return self.c("mlirfuse_call", "ptr", callee, self._passed(operands), count, names)

    def forward(self, callee: Value) -> Value:
        """Call it with this function's own arguments."""
        return self.c("mlirfuse_call", "ptr", callee, self.arguments, self.count, self._null)

    def tuple_of(self, items: Sequence[Value]) -> Value:
        return self.c("mlirfuse_tuple", "ptr", self._passed(items), constant(len(items), "i64"))

    def integer(self, number: Value) -> Value:
        """Of a Python int or bool, or 0 after an exception."""
        return self.c("mlirfuse_integer", "i64", number)

    def consumed(self, number: Value) -> Value:
        """The same of a new reference, which is released."""
        value = self.integer(number)
        self.release(number)
        return value

    def release(self, *references: Value) -> None:
        for reference in references:
            self.c("Py_DecRef", "", reference)

    def is_sound(self) -> Value:
        """Whether no exception is set."""
        return address_of(self.c("PyErr_Occurred", "ptr")).eq(0)


@contextmanager
def builtin(functions: Functions, name: str, widest_call: int = 3) -> Iterator[Builtin]:
    """In the convention METH_FASTCALL. End it with `leave` of a new reference."""
    with functions.define(name, "ptr", "ptr", "ptr", "i64") as given:
        yield Builtin(functions, given, max(1, widest_call))


def define_routines(functions: Functions) -> None:
    """What a `Builtin` calls."""
    c = functions.call

    def unless_failed(work: Callable[[], Value], otherwise: Callable[[], Value] = null) -> None:
        is_sound = address_of(c("PyErr_Occurred", "ptr")).eq(0)
        leave(*branch(is_sound, lambda: [work()], lambda: [otherwise()]))

    with functions.define("mlirfuse_call", "ptr", "ptr", "ptr", "i64", "ptr") as operands:
        unless_failed(lambda: c("PyObject_Vectorcall", "ptr", *operands))

    with functions.define("mlirfuse_integer", "i64", "ptr") as (number,):
        unless_failed(lambda: c("PyLong_AsLongLong", "i64", number), lambda: constant(0, "i64"))

    with functions.define("mlirfuse_tuple", "ptr", "ptr", "i64") as (items, count):

        def packed() -> Value:
            with (
                when(address_of(made := c("PyTuple_New", "ptr", count)).ne(0)),
                loop(0, count) as n,
            ):
                c("Py_IncRef", "", item := load(advance(items, n, "i64"), "ptr"))
                c("PyTuple_SetItem", "i32", made, n, item)
            return made

        unless_failed(packed)
