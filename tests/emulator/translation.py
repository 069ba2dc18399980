"""Rewrites a kernel's LLVM IR for the host, a line at a time.

It starts from the very text that the NVPTX back end would get, so the lowering is tested too.
"""

import ctypes
import itertools
import re

from emulator import fibres
from emulator.errors import EmulatorError
from emulator.float8 import STAND_INS
from emulator.state import Launch, Status, Thread

ENTRY = "emulator.entry"

_FLOAT_BYTES = {"half": 2, "bfloat": 2, "float": 4, "double": 8, "ptr": 8}
_POINTER = r"ptr(?: addrspace\((?P<space>\d)\))? (?P<pointer>[%@][\w.]+)"
_ACCESS = re.compile(
    r"(?P<kind>load|store) (?:atomic |volatile )*(?:<(?P<lanes>\d+) x )?(?P<element>\w+).*?, "
    rf'{_POINTER}(?: syncscope\("\w+"\) \w+)?, align (?P<alignment>\d+)'
)
_ATOMIC = re.compile(rf"= (?:atomicrmw \w+|cmpxchg) {_POINTER}, .*align (?P<alignment>\d+)")
_GPU_CALL = re.compile(
    r"(?:(?P<result>%\w+) = )?call [^@\"]*"
    r'(?:@llvm\.nvvm\.(?P<intrinsic>[\w.]+)|@(?P<library>__assertfail)|"(?P<assembly>[\w.]+).*")'
    r"\((?P<operands>.*)\)(?: #\d+)?$"
)
_CONSTANT_ADDRESS = re.compile(r"(getelementptr[a-z ]*|ptrtoint )\(([^()]*%[^()]*)\)")
_TOP_LEVEL_COMMA = re.compile(r", (?![^()]*\))")
_KERNEL = re.compile(r"define ptx_kernel void @(?P<name>\S+?)\((?P<parameters>.*)\)[^()]*{")
_TABLE = re.compile(r"byval\(\[(\d+) x i64\]\)")
_GROUP_STEP = re.compile(
    r"k16\.f32\.(?P<type>\w+)\.\w+ {(?P<sums>[^}]*)}, {(?P<left>[^}]*)}, (?P<right>\$\d+), "
    r"(?P<adds>\d), 1, 1, (?P<sums_lines>\d);"
)
_ELEVEN_BITS_SHORT = 1 - 2.0**-11  # as far off as the hardware's tanh may be
_SHARED_MEMORY = "@dynamic_shared_memory"
_APPROXIMATIONS = {
    "ex2": "call float @llvm.exp2.f32(float {x})",
    "lg2": "call float @llvm.log2.f32(float {x})",
    "sqrt": "call float @llvm.sqrt.f32(float {x})",
    "rcp": "fdiv float 1.0, {x}",
}
_SMALLEST_NORMAL = "0x3810000000000000"  # of a float, written as a double


class Translation:
    """`text` is the host's module, and `sites` the original lines, by their numbers."""

    def __init__(self, llvm_ir, name):
        self.sites = llvm_ir.split("\n")
        self.parameter_types = None
        self._name, self._names = name, itertools.count()
        self._lines, self._prologue, self._body_start = [], [], 0
        for number, line in enumerate(self.sites):
            self._site = number
            self._translate(line.strip())
        if self.parameter_types is None:
            raise EmulatorError(f"the module has no kernel named {name!r}")
        self._lines[self._body_start : self._body_start] = self._prologue
        self._add_entry()
        self._lines += [text for name, text in STAND_INS.items() if name in llvm_ir]
        self.text = _without_address_spaces("\n".join(self._lines))

    def _translate(self, line):
        if line.startswith(("@", "declare")):
            return self._declare(line)
        line = self._with_own_shared_memory(line).replace("@__nv_", "@")
        if kernel := _KERNEL.match(line):
            return self._begin_kernel(kernel)
        if (call := _GPU_CALL.match(line)) and call["intrinsic"] in STAND_INS:
            return self._lines.append(line.replace("@llvm.nvvm.", "@emulator."))
        if call:
            return self._replace_call(call)
        if re.match(r"(%\w+ = load|store) ", line):
            self._check_access(line)
        if atomic := _ATOMIC.search(line):
            size = atomic["alignment"]
            check = fibres.check_shared if atomic["space"] == "3" else fibres.check_global_write
            self._call(check, self._integer(f"ptr {atomic['pointer']}"), size, size)
        return self._lines.append(re.sub(r' syncscope\("\w+"\)', "", line))

    def _with_own_shared_memory(self, line):
        """The symbol becomes an argument, so constant expressions over it become instructions."""
        if _SHARED_MEMORY not in line:
            return line
        line = line.replace(_SHARED_MEMORY, "%shared").replace("addrspace(3)", "addrspace<3>")
        while constant := _CONSTANT_ADDRESS.search(line):
            name = f"%emulator.{next(self._names)}"
            self._prologue.append(f"{name} = {constant[1]}{constant[2]}")
            line = line.replace(constant[0], name)
        return line.replace("addrspace<3>", "addrspace(3)")

    def _declare(self, line):
        if library_function := re.search(r"@__nv_(\w+)", line):
            if not hasattr(ctypes.CDLL("libm.so.6"), library_function[1]):
                raise EmulatorError(f"libm has nothing to stand in for {library_function[0]}")
            self._lines.append(line.replace("@__nv_", "@"))
        elif not line.startswith(_SHARED_MEMORY) and "@llvm.nvvm." not in line:
            self._lines.append(line)

    def _begin_kernel(self, kernel):
        parameters = [text for text in _TOP_LEVEL_COMMA.split(kernel["parameters"]) if text]
        if kernel["name"].strip('"') == self._name:
            self.parameter_types = [parameter.split()[0] for parameter in parameters]
            self.argument_bytes = 8 * len(parameters)
            if table := _TABLE.search(kernel["parameters"]):
                self.parameter_types, self.argument_bytes = ["table"], 8 * int(table[1])
        parameters = [_TABLE.sub("", parameter) for parameter in parameters]
        signature = ", ".join(["i64 %thread", "ptr %shared", *parameters])
        self._lines.append(f"define internal void @{kernel['name']}({signature}) {{")
        self._body_start = len(self._lines)

    def _add_entry(self):
        self._lines.append(f"define void @{ENTRY}(i64 %thread) {{")
        slots = self._launch_field(Launch.ARGUMENTS)
        arguments = [
            f"{type_name} {self._field(slots, index, type_name)}"
            for index, type_name in enumerate(self.parameter_types)
            if type_name != "table"
        ]
        if self.parameter_types == ["table"]:
            arguments = [f"ptr {self._emit(f'inttoptr i64 {slots} to ptr')}"]
        shared = self._field("%thread", Thread.SHARED, "ptr")
        signature = ", ".join(["i64 %thread", f"ptr {shared}", *arguments])
        self._lines.append(f'call void @"{self._name}"({signature})')
        self._call(fibres.stop, Status.EXITED, 0)
        self._lines += ["unreachable", "}"]

    def _check_access(self, line):
        access = _ACCESS.search(line)
        if access is None:
            raise EmulatorError(f"the emulator cannot check `{line}`")
        element = access["element"]
        bits = 8 * _FLOAT_BYTES[element] if element in _FLOAT_BYTES else int(element[1:])
        size = -(-bits * int(access["lanes"] or 1) // 8)
        in_global = (
            fibres.check_global_read if access["kind"] == "load" else fibres.check_global_write
        )
        check = {"3": fibres.check_shared, "7": fibres.check_peer}.get(access["space"], in_global)
        self._call(check, self._integer(f"ptr {access['pointer']}"), size, access["alignment"])

    def _replace_call(self, call):
        name = call["intrinsic"] or call["assembly"] or call["library"]
        operands, result = _TOP_LEVEL_COMMA.split(call["operands"]), call["result"]
        match name.split("."):
            case ["read", "ptx", "sreg", "tid", "x"]:
                self._emit(f"trunc i64 {self._field('%thread', Thread.ID)} to i32", result)
            case ["read", "ptx", "sreg", "ctaid", "x"]:
                self._emit(f"trunc i64 {self._field('%thread', Thread.BLOCK_ID)} to i32", result)
            case ["read", "ptx", "sreg", "nctaid", "x"]:
                self._emit(f"trunc i64 {self._launch_field(Launch.GRID)} to i32", result)
            case ["barrier", "cta", "sync", "aligned", "all"]:
                self._call(fibres.stop, Status.AT_BARRIER, 0)
            case ["barrier", "cluster", "arrive" | "wait" as step, *_]:
                self._call(getattr(fibres, f"cluster_{step}"))
            case ["shfl", "sync", "bfly" | "up" | "idx" as kind, "i32"]:
                shuffle = getattr(fibres, f"shuffle_{kind}")
                received = self._call(shuffle, *map(self._integer, operands[1:3]))
                self._emit(f"trunc i64 {received} to i32", result)
            case ["mapa", "shared", "cluster"]:
                address = self._call(fibres.peer_address, *map(self._integer, operands))
                self._emit(f"inttoptr i64 {address} to ptr", result)
            case ["atom", _, "gpu", "global", "add", "u32"]:
                self._call(fibres.check_global_write, self._integer(operands[0]), 4, 4)
                self._emit(f"atomicrmw add {operands[0]}, {operands[1]} monotonic", result)
            case ["red", _, "gpu", "global", "add", _, "f32"]:
                address, *lanes = operands
                self._call(fibres.check_global_write, self._integer(address), *[4 * len(lanes)] * 2)
                for number, lane in enumerate(lanes):
                    pointer = self._emit(f"getelementptr float, {address}, i64 {number}")
                    self._emit(f"atomicrmw fadd ptr {pointer}, {lane} monotonic")
            case ["cp", "async", _, "shared", "global", size]:
                self._call(fibres.copy_async, *map(self._integer, operands), size, size)
            case ["cp", "async", _, "shared", "global", size, "s"]:
                destination, source, read = map(self._integer, operands)
                self._call(fibres.copy_async, destination, source, size, read)
            case ["cp", "async", "commit", "group"]:
                self._call(fibres.commit_copies)
            case ["cp", "async", "wait", "group"]:
                self._call(fibres.wait_for_groups, self._integer(operands[0]))
            case ["ldmatrix", *forms]:
                self._call(fibres.load_matrices, self._integer(operands[0]), int("trans" in forms))
                self._struct("i32", self._results("i32"), result)
            case ["mma", "m16n8k16", "row", "col", kind, *_]:
                self._multiply(operands, kind == "bf16", result)
            case ["cp", "async", "wait", "all"]:
                self._call(fibres.wait_for_copies)
            case ["nanosleep"]:
                self._call(fibres.stop, Status.PAUSED, 0)
            case ["__assertfail"]:
                self._call(fibres.stop, Status.ASSERTION_FAILED, self._integer(operands[0]))
            case [function, "approx", "ftz", _]:
                self._flushed(self._approximate(function, operands[0].split()[-1]), result)
            case ["ld", "global", *_]:
                load = f"load <4 x i32>, {operands[0]}, align 16"
                self._check_access(load)
                words = self._emit(load)
                picks = (f"extractelement <4 x i32> {words}, i32 {lane}" for lane in range(4))
                self._struct("i32", list(map(self._emit, picks)), result)
            case ["tanh", "approx", "f32"]:
                exact = self._emit(f"call float @llvm.tanh.f32({operands[0]})")
                self._emit(f"fmul float {exact}, {_ELEVEN_BITS_SHORT}", result)
            case ["wgmma", "fence", *_]:
                self._multiply_by_group(call.string, operands, result)
            case ["prefetch" | "griddepcontrol" | "fence", *_]:
                pass
            case _:
                raise EmulatorError(f"the emulator does not know {name}")

    def _multiply(self, operands, is_bf16, result):
        words = (f"i32 {self._emit(f'bitcast {operand} to i32')}" for operand in operands[:6])
        self._call(fibres.multiply, int(is_bf16), *map(self._integer, words))
        sums = []
        for start, products in zip(operands[6:], self._results("double"), strict=True):
            total = self._emit(f"fadd double {self._emit(f'fpext {start} to double')}, {products}")
            sums.append(self._emit(f"fptrunc double {total} to float"))
        self._struct("float", sums, result)

    def _multiply_by_group(self, line, operands, result):
        """The assembly's `$n` are its results, and then its operands."""
        constraints = re.findall(r'"([^"]*)"', line)[1].split(",")
        count = sum(constraint.startswith("=") for constraint in constraints)
        sums, words = (f"%emulator.{next(self._names)}" for _ in range(2))
        self._prologue += [f"{sums} = alloca float, i32 {count}", f"{words} = alloca i64, i32 4"]
        places = [self._emit(f"getelementptr float, ptr {sums}, i32 {n}") for n in range(count)]
        for constraint, operand in zip(constraints[count:], operands, strict=False):
            if constraint.isdigit():
                self._lines.append(f"store {operand}, ptr {places[int(constraint)]}")
        for step in _GROUP_STEP.finditer(line):
            own, left, right = (
                re.findall(r"\d+", step[part]) for part in ("sums", "left", "right")
            )
            *left, right = (self._integer(operands[int(n) - count]) for n in (*left, *right))
            for number, word in enumerate(left):
                place = self._emit(f"getelementptr i64, ptr {words}, i32 {number}")
                self._lines.append(f"store i64 {word}, ptr {place}")
            first, fragment = (self._integer(f"ptr {p}") for p in (places[int(own[0])], words))
            given = int(step["type"] == "bf16"), fragment, right, step["sums_lines"]
            self._call(fibres.multiply_by_group, *given, first, len(own), step["adds"])
        self._struct("float", [self._emit(f"load float, ptr {p}") for p in places], result)

    def _results(self, type_name):
        return [self._field("%thread", Thread.RESULT_0 + number, type_name) for number in range(4)]

    def _struct(self, type_name, values, result):
        kind, whole = f"{{ {', '.join([type_name] * len(values))} }}", "poison"
        for number, value in enumerate(values):
            name = result if number == len(values) - 1 else None
            whole = self._emit(f"insertvalue {kind} {whole}, {type_name} {value}, {number}", name)

    def _approximate(self, function, x):
        x = self._flushed(x)
        for step in ("sqrt", "rcp") if function == "rsqrt" else (function,):
            x = self._emit(_APPROXIMATIONS[step].format(x=x))
        return x

    def _flushed(self, x, result=None):
        magnitude = self._emit(f"call float @llvm.fabs.f32(float {x})")
        is_tiny = self._emit(f"fcmp olt float {magnitude}, {_SMALLEST_NORMAL}")
        zero = self._emit(f"call float @llvm.copysign.f32(float 0.0, float {x})")
        return self._emit(f"select i1 {is_tiny}, float {zero}, float {x}", result)

    def _emit(self, instruction, result=None):
        result = result or f"%emulator.{next(self._names)}"
        self._lines.append(f"{result} = {instruction}")
        return result

    def _call(self, function, *integers):
        operands = ", ".join(f"i64 {value}" for value in ("%thread", self._site, *integers))
        address = fibres.compiled(function).address
        return self._emit(f"call i64 inttoptr (i64 {address} to ptr)({operands})")

    def _integer(self, operand):
        if operand.startswith("i64 "):
            return operand.split()[-1]
        return self._emit(f"{'ptrtoint' if operand.startswith('ptr') else 'zext'} {operand} to i64")

    def _field(self, record, index, type_name="i64"):
        base = self._emit(f"inttoptr i64 {record} to ptr")
        pointer = self._emit(f"getelementptr i64, ptr {base}, i64 {index}")
        return self._emit(f"load {type_name}, ptr {pointer}, align 1")

    def _launch_field(self, field):
        return self._field(self._field("%thread", Thread.LAUNCH), field)


def _without_address_spaces(text):
    return re.sub(r" addrspace[(<]\d[)>]", "", text).replace("addrspacecast", "bitcast")
