"""Lowers a region's host function: it looks its sizes up, allocates, launches and frees."""

import itertools

from mlirfuse.backends.host.python import Builtin, builtin
from mlirfuse.host_abi import Region, Torch
from mlirfuse.host_program import Allocation, Call, HostProgram
from mlirfuse.ir.builders.calls import Functions, leave
from mlirfuse.ir.builders.control import branch, when
from mlirfuse.ir.builders.memory import address_of, advance, load, stack_array
from mlirfuse.ir.builders.values import Value, constant
from mlirfuse.units import WIDEST_ACCESS


def lower_region(functions: Functions, name: str, program: HostProgram, *, on_gpu: bool) -> None:
    """The function takes the sizes and then the arguments, and gives a tuple of the results."""
    calls = (len(step.values) for step in program.steps if isinstance(step, Call))
    longest_key = program.convention.sizes + 4 * program.argument_count + 1
    with builtin(functions, name, max(4, longest_key, len(program.results), *calls)) as code:
        _Region(code, program, on_gpu=on_gpu).lower()


class _Region:
    def __init__(self, code: Builtin, program: HostProgram, *, on_gpu: bool) -> None:
        self.code, self.program, self.on_gpu, convention = code, program, on_gpu, program.convention
        self.builtins = code.field(Region, "torch")
        self.values = [code.argument(convention.sizes + n) for n in range(program.argument_count)]
        self.passed: dict[int, Value] = {}  # what a launcher takes for each value, if not itself

    def _torch(self, name: str, *operands: Value) -> Value:
        return self.code.call(self.code.field(Torch, name, self.builtins), *operands)

    def lower(self) -> None:
        code, values, exception = self.code, self.values, stack_array("i64", 3)
        previous = self._torch("enter_device") if self.on_gpu else None
        self.passed = {n: self._torch("data_ptr", values[n]) for n in self.program.tensors}
        self.passed |= {n: self._torch("item", values[n]) for n in self.program.convention.items}
        binding = code.call(code.field(Region, "binding_of"), key := self._key())
        code.release(key)
        (length,) = branch(
            code.is_sound(),
            lambda: [code.c("PyTuple_Size", "i64", binding)],
            lambda: [constant(0, "i64")],
        )
        (results,) = branch(
            length > 0,
            lambda: [self._run(binding)],
            lambda: [code.forward(code.field(Region, "unbound"))],
        )
        code.release(binding, *self.passed.values())
        if previous is not None:
            places = [advance(exception, n, "i64") for n in range(3)]
            with when(address_of(previous).ne(0)):  # also after an exception, which waits
                code.c("PyErr_Fetch", "", *places)
                code.release(self._torch("leave_device", previous), previous)
                code.c("PyErr_Restore", "", *(load(place, "ptr") for place in places))
        leave(results)

    def _key(self) -> Value:
        code, program, fits = self.code, self.program, self.code.field(Region, "fits_i64")
        made = [self._torch("is_profiled")]
        made += [code.call(fits, self.values[number]) for number in program.convention.integers]
        for number in program.tensors:
            made += [self._torch(name, self.values[number]) for name in ("size", "stride", "dtype")]
        flags = []
        for number in program.tensors if self.on_gpu else ():
            is_misaligned = (code.integer(self.passed[number]) % WIDEST_ACCESS).ne(0).to("i64")
            flags.append(
                code.c("PyTuple_GetItem", "ptr", code.field(Region, "flags"), is_misaligned)
            )
        key = code.tuple_of([*map(code.argument, range(program.convention.sizes)), *made, *flags])
        code.release(*made)
        return key

    def _run(self, binding: Value) -> Value:
        code, program, passed = self.code, self.program, dict(self.passed)
        values, first_made = dict(enumerate(self.values)), program.argument_count
        calls = (step for step in program.steps if isinstance(step, Call))
        last_use = {number: call for call in calls for number in call.values}
        bound = (code.item(binding, number) for number in itertools.count())
        for step in program.steps:
            if isinstance(step, Allocation):
                shape, strides, last = next(bound), next(bound), next(bound)
                if step.reuses is None:
                    values[step.value] = self._torch("allocate", shape, strides, last)
                    passed[step.value] = self._torch("data_ptr", values[step.value])
                else:
                    source = values[step.reuses]
                    values[step.value] = self._torch("reinterpreted", source, shape, strides, last)
                continue
            code.release(code.call(next(bound), *(passed.get(n, values[n]) for n in step.values)))
            for number in dict.fromkeys(step.values):
                if number >= first_made and last_use[number] is step:
                    code.release(passed[number])
                    if number not in program.results:
                        code.release(values[number])
        results = code.tuple_of([values[number] for number in program.results])
        code.release(*(values[n] for n in dict.fromkeys(program.results) if n >= first_made))
        if self.on_gpu:
            return results

        def recovered() -> list[Value]:
            code.c("PyErr_Clear", "")
            return [code.forward(code.field(Region, "recover"))]

        is_bad_index = code.c("PyErr_ExceptionMatches", "i32", code.field(Region, "bad_index"))
        return branch(is_bad_index.ne(0), recovered, lambda: [results])[0]
