"""The emulator's native code: switching fibres, running warps and checking accesses.

Every function takes and gives i64s, and most take the address of a thread's record first.
"""

import functools
import inspect
import platform

from torch_mlir import ir

from emulator.errors import EmulatorError
from emulator.state import (
    GARBAGE_BYTE,
    MAX_PENDING_COPIES,
    SHARED_STRIDE,
    SHARED_WORDS,
    STACK_BYTES,
    Launch,
    Status,
    Thread,
)
from mlirfuse.backends import machine_code
from mlirfuse.codegen.math.conversions import widen
from mlirfuse.codegen.math.formats import FORMATS
from mlirfuse.ir.builders.control import carrying_loop, loop, retried, when
from mlirfuse.ir.builders.memory import load, store
from mlirfuse.ir.builders.values import Value, as_value, build, constant, mlir_type, select
from mlirfuse.ir.context import mlir_context
from mlirfuse.passes.manager.pipeline import Pipeline
from mlirfuse.runtime.cpu_loader import load_object
from mlirfuse.targets import host_processor
from mlirfuse.units import WARP

# swapcontext would make a system call at every switch. This leaves rdi alone, so a new fibre
# "returns" into its entry function with its record as the argument.
_SAVED_REGISTERS = ("rbx", "rbp", "r12", "r13", "r14", "r15")
_SWITCH = (
    ".text",
    ".globl switch_stacks",
    "switch_stacks:",
    *(f"push %{register}" for register in _SAVED_REGISTERS),
    f"mov {8 * Thread.OTHER_STACK_POINTER}(%rdi), %rax",
    f"mov %rsp, {8 * Thread.OTHER_STACK_POINTER}(%rdi)",
    "mov %rax, %rsp",
    *(f"pop %{register}" for register in reversed(_SAVED_REGISTERS)),
    "ret",
)
_FIRST_FRAME_BYTES = 64  # the registers, the entry's address, and padding to align as a call does
_RECORD_BYTES = 8 * len(Thread)
_COPY_FIELDS = 5  # destination, source, size, the bytes that are read, and the group


def _pointer(address):
    return build("llvm.inttoptr", "ptr", 1, [as_value(address, "i64")])


def _get(record, field):
    return load(_pointer(record + 8 * field), "i64")


def _set(record, field, value):
    store(as_value(value, "i64"), _pointer(record + 8 * field))


def _increment(record, field):
    _set(record, field, _get(record, field) + 1)


def _of_launch(thread, field):
    return _get(_get(thread, Thread.LAUNCH), field)


def _switch(thread):
    attributes = {
        "operandSegmentSizes": ir.DenseI32ArrayAttr.get([2, 0]),
        "op_bundle_sizes": ir.DenseI32ArrayAttr.get([]),
    }
    callee = _pointer(_switch_function().address)
    ir.Operation.create("llvm.call", [], [callee.raw, thread.raw], attributes)


def _fault_if(condition, thread, site, status, address=0):
    with when(condition):
        stop(thread, site, status, address)


def _overruns(offset, size, limit):
    return offset.compare("uge", limit) | (offset + size > limit)


def _check_alignment(thread, site, address, alignment):
    _fault_if((address & (alignment - 1)).ne(0), thread, site, Status.MISALIGNED, address)


# What kernels call.


def stop(thread, site, status, value):
    """Hand over to the scheduler, which resumes the thread once `status` allows."""
    _set(thread, Thread.STATUS, status)
    _set(thread, Thread.SITE, site)
    _set(thread, Thread.VALUE, value)
    _switch(thread)


def shuffle_idx(thread, site, value, lane):
    _set(thread, Thread.SOURCE, lane % WARP)
    stop(thread, site, Status.AT_SHUFFLE, value)
    return _get(thread, Thread.RECEIVED)


def shuffle_bfly(thread, site, value, mask):
    return shuffle_idx(thread, site, value, _get(thread, Thread.ID) ^ mask)


def shuffle_up(thread, site, value, delta):
    lane, delta = _get(thread, Thread.ID) % WARP, delta % WARP
    return shuffle_idx(thread, site, value, select(lane < delta, lane, lane - delta))


def cluster_arrive(thread, site):
    unpaired = _get(thread, Thread.ARRIVALS).ne(_get(thread, Thread.WAITS))
    _fault_if(unpaired, thread, site, Status.UNPAIRED_CLUSTER_BARRIER)
    _increment(thread, Thread.ARRIVALS)


def cluster_wait(thread, site):
    _increment(thread, Thread.WAITS)
    unpaired = _get(thread, Thread.ARRIVALS).ne(_get(thread, Thread.WAITS))
    _fault_if(unpaired, thread, site, Status.UNPAIRED_CLUSTER_BARRIER)
    stop(thread, site, Status.AT_CLUSTER_WAIT, 0)


def peer_address(thread, site, address, rank):
    missing = rank.compare("uge", _of_launch(thread, Launch.CLUSTER))
    _fault_if(missing, thread, site, Status.NO_SUCH_PEER, rank)
    return address + (rank - _get(thread, Thread.RANK)) * SHARED_STRIDE


def check_shared(thread, site, address, size, alignment):
    offset = address - _get(thread, Thread.SHARED)
    outside = _overruns(offset, size, _of_launch(thread, Launch.SHARED_BYTES))
    _fault_if(outside, thread, site, Status.OUTSIDE_SHARED_MEMORY, offset)
    _check_alignment(thread, site, offset, alignment)


def check_peer(thread, site, address, size, alignment):
    first_block = _get(thread, Thread.SHARED) - _get(thread, Thread.RANK) * SHARED_STRIDE
    rank, offset = (address - first_block) // SHARED_STRIDE, (address - first_block) % SHARED_STRIDE
    outside = _overruns(offset, size, _of_launch(thread, Launch.SHARED_BYTES))
    outside |= rank.compare("uge", _of_launch(thread, Launch.CLUSTER))
    _fault_if(outside, thread, site, Status.OUTSIDE_SHARED_MEMORY, offset)
    is_live = _get(_get(thread, Thread.CLUSTER_IS_LIVE), rank)
    _fault_if(is_live.eq(0), thread, site, Status.PEER_NOT_RUNNING, rank)
    _check_alignment(thread, site, offset, alignment)


def check_global_read(thread, site, address, size, alignment):
    _check_alignment(thread, site, address, alignment)
    buffers = _of_launch(thread, Launch.BUFFERS)

    def look_in(index, outside):
        start, end = _get(buffers, index * 2), _get(buffers, index * 2 + 1)
        return [outside[0] & ((address < start) | (address + size > end))]

    count = _of_launch(thread, Launch.BUFFER_COUNT)
    [outside] = carrying_loop(0, count, 1, [constant(1, "i1")], look_in)
    _fault_if(outside, thread, site, Status.OUTSIDE_BUFFERS, address)


def check_global_write(thread, site, address, size, alignment):
    check_global_read(thread, site, address, size, alignment)
    _increment(_get(thread, Thread.LAUNCH), Launch.GLOBAL_WRITES)


def copy_async(thread, site, destination, source, size, read):
    """The destination holds garbage until the thread waits, as it may on a GPU."""
    check_shared(thread, site, destination, size, size)
    check_global_read(thread, site, source, read, size)
    count = _get(thread, Thread.COPIES)
    _fault_if(count >= MAX_PENDING_COPIES, thread, site, Status.TOO_MANY_COPIES)
    for field, value in enumerate((destination, source, size, read, _get(thread, Thread.GROUPS))):
        _set(_copy(thread, count), field, value)
    _increment(thread, Thread.COPIES)
    with loop(0, size) as offset:
        store(constant(GARBAGE_BYTE, "i8"), _pointer(destination + offset))


def _copy(thread, number):
    return _get(thread, Thread.STACK) + number * (8 * _COPY_FIELDS)


def commit_copies(thread, site):
    _increment(thread, Thread.GROUPS)


def wait_for_groups(thread, site, pending):
    count = _get(thread, Thread.COPIES)
    _set(thread, Thread.COPIES, 0)
    with loop(0, count) as index:
        fields = [_get(_copy(thread, index), field) for field in range(_COPY_FIELDS)]
        destination, source, size, read, group = fields
        lands = group < _get(thread, Thread.GROUPS) - pending
        with when(lands), loop(0, size, 4) as offset:
            store(constant(0, "i32"), _pointer(destination + offset))
            with when(offset < read):
                store(load(_pointer(source + offset), "i32"), _pointer(destination + offset))
        with when(~lands):
            for field, value in enumerate(fields):
                _set(_copy(thread, _get(thread, Thread.COPIES)), field, value)
            _increment(thread, Thread.COPIES)


def wait_for_copies(thread, site):
    commit_copies(thread, site)
    wait_for_groups(thread, site, 0)


def _shared_with_warp(thread, site, words):
    """Gives a reader of any lane's words. No lane can be two turns ahead of another."""
    bank = _get(thread, Thread.TURN) % 2 * SHARED_WORDS + Thread.WORD_0
    for number, word in enumerate(words):
        _set(thread, bank + number, word)
    _increment(thread, Thread.TURN)
    shuffle_idx(thread, site, 0, constant(0, "i64"))
    warp = thread - _get(thread, Thread.ID) % WARP * _RECORD_BYTES
    return lambda lane, number: _get(warp + lane * _RECORD_BYTES, bank + number)


def load_matrices(thread, site, line, transposed):
    check_shared(thread, site, line, 16, 16)
    word_of, lane = _shared_with_warp(thread, site, [line]), _get(thread, Thread.ID) % WARP
    for matrix in range(4):
        word = constant(0, "i64")
        for half in (0, 1):
            across, along = lane // 4, lane % 4 * 2 + half
            number, element = (
                select(transposed.ne(0), along, across),
                select(transposed.ne(0), across, along),
            )
            value = load(_pointer(word_of(number + 8 * matrix, 0) + element * 2), "i16")
            word |= value.to("i64", signed=False) << 16 * half
        _set(thread, Thread.RESULT_0 + matrix, word)


def multiply(thread, site, is_bf16, a0, a1, a2, a3, b0, b1):
    """The results are the bits of four f64."""
    word_of = _shared_with_warp(thread, site, [a0, a1, a2, a3, b0, b1])
    lane = _get(thread, Thread.ID) % WARP

    def element(quad, depth, number):
        word = word_of(quad * 4 + depth % 8 // 2, number)
        return _widened((word >> depth % 2 * 16).to("i16"), is_bf16)

    with loop(0, 4) as result:

        def add(depth, total):
            left = element(lane // 4, depth, depth // 8 * 2 + result // 2)
            return [total[0] + left * element(lane % 4 * 2 + result % 2, depth, depth // 8 + 4)]

        [total] = carrying_loop(0, 16, 1, [constant(0, "f64")], add)
        _set(thread, result + Thread.RESULT_0, total.bitcast("i64"))


def multiply_by_group(thread, site, is_bf16, words, descriptor, sums_lines, sums, count, adds):
    """One `wgmma` with a 128-byte swizzle, done at once. `words` and `sums` are addresses."""
    word_of = _shared_with_warp(thread, site, [_get(words, number) for number in range(4)])
    lane, shared = _get(thread, Thread.ID) % WARP, _get(thread, Thread.SHARED)
    start, leading, stride = ((descriptor >> bit & 0x3FFF) * 16 for bit in (0, 16, 32))
    _fault_if((descriptor >> 62).ne(1), thread, site, Status.MISALIGNED, descriptor)

    def right(column, depth):
        along_lines = column // 8 * stride + column % 8 * 128 + depth * 2
        across = column // 64 * leading + column % 64 * 2 + depth // 8 * stride + depth % 8 * 128
        plain = start + select(sums_lines.ne(0), across, along_lines)
        address = shared + ((plain ^ (plain >> 7 & 7) << 4) - shared & 0x3FFFF)
        check_shared(thread, site, address, 2, 2)
        return load(_pointer(address), "i16")

    with loop(0, count) as number:
        place, column = _pointer(sums + number * 4), number // 4 * 8 + lane % 4 * 2 + number % 2

        def add(depth, total):
            word = word_of(lane // 4 * 4 + depth % 8 // 2, depth // 8 * 2 + number // 2 % 2)
            left = _widened((word >> depth % 2 * 16).to("i16"), is_bf16)
            return [total[0] + left * _widened(right(column, depth), is_bf16)]

        before = select(adds.ne(0), load(place, "f32").to("f64"), 0.0)
        store(carrying_loop(0, 16, 1, [before], add)[0].to("f32"), place)


def _widened(bits, is_bf16):
    as_bf16 = (bits.to("i32") << 16).bitcast("f32")
    return select(is_bf16.ne(0), as_bf16, widen(bits, FORMATS["f16"])).to("f64")


# What the scheduler calls.


def run_warps(first_thread, order, count, lane_mask):
    """Run each warp in `order` as far as it can go alone. `lane_mask` permutes its lanes."""
    with loop(0, count) as turn:
        warp = first_thread + _get(order, turn) * (WARP * _RECORD_BYTES)

        def run_to_next_shuffle():
            with loop(0, WARP) as lane:
                _resume(warp + (lane ^ lane_mask) * _RECORD_BYTES)
            exchanged = _exchange_if_converged(warp)
            return exchanged, exchanged

        retried(run_to_next_shuffle, "i1")


def _resume(thread):
    status = _get(thread, Thread.STATUS)
    with when(status.eq(Status.NEW)):
        frame = _get(thread, Thread.STACK) + (STACK_BYTES - _FIRST_FRAME_BYTES)
        _set(frame, len(_SAVED_REGISTERS), _of_launch(thread, Launch.ENTRY))
        _set(thread, Thread.OTHER_STACK_POINTER, frame)
    with when(status <= Status.PAUSED):
        _switch(thread)


def _exchange_if_converged(warp):
    def agrees(lane, so_far):
        thread = warp + lane * _RECORD_BYTES
        same_site = _get(thread, Thread.SITE).eq(_get(warp, Thread.SITE))
        return [so_far[0] & same_site & _get(thread, Thread.STATUS).eq(Status.AT_SHUFFLE)]

    [converged] = carrying_loop(0, WARP, 1, [constant(1, "i1")], agrees)
    with when(converged), loop(0, WARP) as lane:
        thread = warp + lane * _RECORD_BYTES
        source = warp + _get(thread, Thread.SOURCE) * _RECORD_BYTES
        _set(thread, Thread.RECEIVED, _get(source, Thread.VALUE))
        _set(thread, Thread.STATUS, Status.READY)
    return converged


# Compiling them.


@functools.cache
def compiled(body):
    """One of the functions above as machine code."""
    with mlir_context():
        module = _module(body)
        Pipeline.named("lower-cpu").run(module)
        llvm_ir = machine_code.llvm_ir(module)
    return _loaded(llvm_ir, body.__name__)


def _module(body):
    i64 = mlir_type("i64")
    inputs = [i64] * len(inspect.signature(body).parameters)
    attributes = {
        "sym_name": ir.StringAttr.get(body.__name__),
        "function_type": ir.TypeAttr.get(ir.FunctionType.get(inputs, [i64])),
    }
    module = ir.Module.create()
    with ir.InsertionPoint(module.body):
        function = ir.Operation.create("func.func", attributes=attributes, regions=1)
    entry = function.regions[0].blocks.append(*inputs)
    with ir.InsertionPoint(entry):
        result = body(*(Value(argument, "i64") for argument in entry.arguments))
        result = constant(0, "i64") if result is None else result
        ir.Operation.create("func.return", [], [result.raw])
    return module


@functools.cache
def _switch_function():
    if platform.machine() != "x86_64":
        raise EmulatorError(f"the emulator switches fibres on x86_64, not {platform.machine()}")
    return _loaded("\n".join(f'module asm "{line}"' for line in _SWITCH), "switch_stacks")


def _loaded(llvm_ir, symbol):
    return load_object(machine_code.cpu_object(llvm_ir, *host_processor()), symbol)
