"""The builtins that launch a kernel. They take its scalars and its buffers' addresses."""

from mlirfuse import host_abi
from mlirfuse.backends.host.python import Builtin, builtin
from mlirfuse.host_abi import CpuLaunch, GpuLaunch, Torch
from mlirfuse.ir.builders.calls import Functions, leave
from mlirfuse.ir.builders.control import branch, loop, when
from mlirfuse.ir.builders.memory import (
    address_of,
    advance,
    load,
    null,
    pointer_to,
    stack_array,
    store,
)
from mlirfuse.ir.builders.values import Value, constant, select

_CONFIG_WORDS = 8  # room for a CUlaunchConfig


class _Launcher:
    """Lays a kernel's arguments out in `slots`, after `leading` ones of the target's own."""

    def __init__(self, code: Builtin, record: type, leading: int) -> None:
        self.code, self.record, c = code, record, code.c
        first = c("PyBytes_Size", "i64", self.field("fixed")) // 8 + leading
        self.count = first + code.count + 2
        self.slots = stack_array("i64", self.count)
        self.given = advance(self.slots, first, "i64")
        self.copy("fixed", advance(self.slots, leading, "i64"))
        kinds = c("PyBytes_AsString", "ptr", self.field("kinds"))
        with loop(0, code.count) as number:
            argument = code.argument(number)
            (bits,) = branch(
                load(advance(kinds, number, "i8"), "i8").eq(ord("d")),
                lambda: [c("PyFloat_AsDouble", "f64", argument).bitcast("i64")],
                lambda: [code.integer(argument)],
            )
            store(bits, advance(self.given, number, "i64"))

    def field(self, name: str) -> Value:
        return self.code.field(self.record, name)

    def number(self, name: str) -> Value:
        return self.code.integer(self.field(name))

    def copy(self, name: str, destination: Value) -> None:
        c, source = self.code.c, self.field(name)
        data, size = c("PyBytes_AsString", "ptr", source), c("PyBytes_Size", "i64", source)
        c("memcpy", "ptr", destination, data, size)

    def _torch(self, name: str) -> Value:
        return self.code.field(Torch, name, self.field("torch"))

    def pass_tensor(self, tensor: Value, position: int) -> Value:
        """Give its address, or null's, as the workspace (0) or the counters (1)."""
        (address,) = branch(
            address_of(tensor).ne(0),
            lambda: [self.code.consumed(self.code.call(self._torch("data_ptr"), tensor))],
            lambda: [constant(0, "i64")],
        )
        store(address, advance(self.given, self.code.count + position, "i64"))
        return address

    def workspace(self, size: Value) -> Value:
        """A tensor of so many bytes, or null for none."""
        code = self.code

        def allocated() -> list[Value]:
            shape = code.tuple_of([length := code.c("PyLong_FromLongLong", "ptr", size)])
            allocate, strides, dtype = map(self._torch, ("allocate", "unit_strides", "byte"))
            tensor = code.call(allocate, shape, strides, dtype)
            code.release(length, shape)
            return [tensor]

        return branch(size > 0, allocated, lambda: [null()])[0]

    def without_gil(self, address: Value, result: str, *operands: Value) -> Value:
        """Call the function at that address, unless an exception is set."""
        c = self.code.c

        def run() -> list[Value]:
            thread = c("PyEval_SaveThread", "ptr")
            status = c(pointer_to(address), result, *operands)
            c("PyEval_RestoreThread", "", thread)
            return [status]

        return branch(self.code.is_sound(), run, lambda: [constant(0, result)])[0]

    def finish(self, *held: Value) -> None:
        self.code.release(*held)
        leave(self.code.tuple_of([]))  # which is null after an exception


def define_launchers(functions: Functions) -> None:
    with builtin(functions, host_abi.LAUNCH_ON_CPU) as code:
        _on_cpu(_Launcher(code, CpuLaunch, leading=1))
    with builtin(functions, host_abi.LAUNCH_ON_GPU) as code:
        _on_gpu(_Launcher(code, GpuLaunch, leading=0))


def _on_cpu(launcher: _Launcher) -> None:
    code, c, number = launcher.code, launcher.code.c, launcher.number
    store(threads := code.consumed(code.call(launcher.field("threads"))), launcher.slots)
    workspace = launcher.workspace(number("workspace_bytes") + threads * number("thread_bytes"))
    launcher.pass_tensor(workspace, 0)
    huge, page = c("PyBytes_AsString", "ptr", launcher.field("huge")), number("page")
    with (
        when(code.is_sound()),
        loop(0, c("PyBytes_Size", "i64", launcher.field("huge")), 16) as pair,
    ):
        position, size = (load(advance(huge, pair + offset, "i8"), "i64") for offset in (0, 8))
        start = (load(advance(launcher.given, position, "i64"), "i64") + page - 1) // page * page
        c("madvise", "i32", start, size - page * 2, number("advice").to("i32"))
    with when(launcher.without_gil(number("entry"), "i64", launcher.slots).ne(0)):
        c("PyErr_SetNone", "", launcher.field("bad_index"))
    launcher.finish(workspace)


def _on_gpu(launcher: _Launcher) -> None:
    code, c, number = launcher.code, launcher.code.c, launcher.number
    config, current = stack_array("i64", _CONFIG_WORDS), stack_array("i64", 1)
    parameters = stack_array("i64", launcher.count)
    with loop(0, launcher.count) as position:
        store(advance(launcher.slots, position, "i64"), advance(parameters, position, "i64"))

    def driver(name: str, *operands: Value) -> None:
        with when((status := launcher.without_gil(number(name), "i32", *operands)).ne(0)):
            boxed = c("PyLong_FromLongLong", "ptr", status.to("i64"))
            code.release(code.call(launcher.field("refuse"), boxed), boxed)

    stream = code.consumed(code.call(launcher.field("stream")))
    store(number("context"), current)
    driver("get_context", current)
    with when(load(current, "i64").eq(0)):  # a new thread has none until torch launches something
        store(number("context"), current)
        driver("set_context", number("context"))

    def counters_of_stream() -> list[Value]:
        key = c("PyLong_FromLongLong", "ptr", select(stream.ne(0), stream, load(current, "i64")))
        is_plain = code.consumed(code.call(launcher.field("is_capturing"))).eq(0) & code.is_sound()
        (known,) = branch(
            is_plain,
            lambda: [c("PyDict_GetItem", "ptr", launcher.field("counters"), key)],
            lambda: [null()],
        )
        c("Py_IncRef", "", known)
        found = branch(
            address_of(known).ne(0),
            lambda: [known],
            lambda: [code.call(launcher.field("new_counters"), key)],
        )
        code.release(key)
        return found

    workspace = launcher.workspace(size := number("workspace_bytes"))
    (counters,) = branch(number("has_counters").ne(0), counters_of_stream, lambda: [null()])
    address, _ = launcher.pass_tensor(workspace, 0), launcher.pass_tensor(counters, 1)
    with when(number("clears_workspace").ne(0)):
        driver("clear", address, constant(0, "i32"), size // 4, stream)
    launcher.copy("config", config)
    store(stream, advance(config, number("stream_offset"), "i8"))
    driver("launch", config, number("function"), parameters, null())
    launcher.finish(workspace, counters)
