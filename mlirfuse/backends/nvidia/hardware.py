"""What an NVIDIA GPU offers a kernel, as builders on `Value`.

Grids, blocks and clusters are one-dimensional, blocks are whole warps, and indices are i32.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from torch_mlir import ir

from mlirfuse.codegen.intrinsics import call, call_for_effect, members_of, struct_of
from mlirfuse.dtypes import BITS, size_of
from mlirfuse.fragments import SWIZZLE_BYTES
from mlirfuse.ir.builders.memory import advance, load
from mlirfuse.ir.builders.values import (
    Operand,
    Value,
    as_value,
    build,
    constant,
    from_lanes,
    mlir_type,
    number_attribute,
)
from mlirfuse.launch import TABLE_WORDS
from mlirfuse.units import WARP, WIDEST_ACCESS

SHARED = "ptr<3>"
TABLE = "table"  # the type of an argument that is `TABLE_WORDS` long, and is seen as a pointer
_SHARED_MEMORY = "dynamic_shared_memory"
_WHOLE_WARP = -1
_PAUSE_NANOSECONDS = 32  # well under a round trip to L2, which each poll costs anyway
_MONOTONIC = 2  # the number of this ordering in the LLVM dialect
_APPROXIMATIONS = {op: f"nvvm.{op}.approx.ftz.f" for op in ("lg2", "rcp", "rsqrt", "sqrt")}
_APPROXIMATIONS["ex2"] = "nvvm.ex2.approx.ftz"


@contextmanager
def kernel_function(
    module: ir.Module, name: str, argument_dtypes: Sequence[str], threads: int, blocks_per_sm: int
) -> Iterator[list[Value]]:
    """Add a gpu.module with one kernel for blocks of `threads`, and build inside the kernel."""
    takes_table = list(argument_dtypes) == [TABLE]
    argument_dtypes = ["ptr"] if takes_table else argument_dtypes
    types = [mlir_type(dtype) for dtype in argument_dtypes]
    attributes = {
        "sym_name": ir.StringAttr.get(name),
        "nvvm.maxntid": ir.DenseI32ArrayAttr.get([threads]),
        "nvvm.minctasm": number_attribute(blocks_per_sm, "i32"),
    }
    if takes_table:  # the lowering of a gpu.func would lose `byval`
        dialect, table = "llvm", f"llvm.byval = !llvm.array<{TABLE_WORDS} x i64>, llvm.align = 8"
        attributes["function_type"] = ir.TypeAttr.get(ir.Type.parse("!llvm.func<void (ptr)>"))
        attributes |= {
            "nvvm.kernel": ir.UnitAttr.get(),
            "arg_attrs": ir.Attribute.parse(f"[{{{table}}}]"),
        }
    else:
        dialect, signature = "gpu", ir.TypeAttr.get(ir.FunctionType.get(types, []))
        attributes |= {"kernel": ir.UnitAttr.get(), "function_type": signature}
    with ir.InsertionPoint(module.body):
        module_name = {"sym_name": ir.StringAttr.get(f"{name}_module")}
        gpu_module = ir.Operation.create("gpu.module", attributes=module_name, regions=1)
    with ir.InsertionPoint(gpu_module.regions[0].blocks.append()):
        _declare_shared_memory()
        function = ir.Operation.create(f"{dialect}.func", attributes=attributes, regions=1)
    entry = function.regions[0].blocks.append(*types)
    with ir.InsertionPoint(entry):
        yield [Value(*pair) for pair in zip(entry.arguments, argument_dtypes, strict=True)]
        ir.Operation.create(f"{dialect}.return")


def thread_id() -> Value:
    return build("nvvm.read.ptx.sreg.tid.x", "i32", 1, [])


def block_id() -> Value:
    return build("nvvm.read.ptx.sreg.ctaid.x", "i32", 1, [])


def barrier() -> None:
    """Every thread of the block must reach this same barrier."""
    ir.Operation.create("gpu.barrier")


def shuffle_xor(value: Value, mask: int) -> Value:
    """The value of lane `lane ^ mask`. As for every shuffle, the whole warp must take part."""
    return _shuffle("bfly", value, mask, limit=WARP - 1)


def shuffle_up(value: Value, delta: int) -> Value:
    """The value of lane `lane - delta`. The first `delta` lanes keep their own."""
    return _shuffle("up", value, delta, limit=0)


def shuffle_from(value: Value, lane: Value) -> Value:
    """The value of `lane`, modulo the size of a warp."""
    return _shuffle("idx", value, lane, limit=WARP - 1)


def _shuffle(kind: str, value: Value, source: Operand, limit: int) -> Value:
    members, lane, bound = (as_value(operand, "i32") for operand in (_WHOLE_WARP, source, limit))
    intrinsic = f"nvvm.shfl.sync.{kind}.i32"
    return by_words(value, lambda word: call(intrinsic, "i32", 1, members, word, lane, bound))


def by_words(value: Value, move: Callable[[Value], Value]) -> Value:
    """Pass `value` through `move`, 32 bits at a time. Narrow lanes share a word."""
    if value.dtype == "i1":
        return by_words(value.to("i8"), move).to("i1")
    if BITS[value.dtype] * value.lanes % 32 == 0:
        return _each_lane(value.bitcast("i32"), move).bitcast(value.dtype)
    bits = value.bitcast(f"i{BITS[value.dtype]}")
    return _each_lane(bits.to("i32", signed=False), move).to(bits.dtype).bitcast(value.dtype)


def _each_lane(value: Value, function: Callable[[Value], Value]) -> Value:
    return from_lanes([function(value[lane]) for lane in range(value.lanes)])


def _declare_shared_memory() -> None:
    attributes = {
        "sym_name": ir.StringAttr.get(_SHARED_MEMORY),
        "global_type": ir.TypeAttr.get(ir.Type.parse("!llvm.array<0 x i8>")),
        "linkage": ir.Attribute.parse("#llvm.linkage<external>"),
        "addr_space": number_attribute(3, "i32"),
        "alignment": number_attribute(SWIZZLE_BYTES, "i64"),
    }
    ir.Operation.create("llvm.mlir.global", attributes=attributes, regions=1)


def shared_memory(offset: Operand | None = None) -> Value:
    """`offset` bytes into the block's shared memory, whose start is aligned for a swizzle."""
    name = ir.FlatSymbolRefAttr.get(_SHARED_MEMORY)
    start = build("llvm.mlir.addressof", SHARED, 1, [], global_name=name)
    return start if offset is None else advance(start, offset, "i8")


def cluster_arrive(*, publishes: bool = True) -> None:
    """Each arrival needs one `cluster_wait`. Publishing this thread's writes costs a fence."""
    ir.Operation.create("nvvm.cluster.arrive" if publishes else "nvvm.cluster.arrive.relaxed")


def cluster_wait() -> None:
    """Wait until every thread of the cluster has arrived."""
    ir.Operation.create("nvvm.cluster.wait")


def peer_address(shared_pointer: Value, rank: Value) -> Value:
    """The same place in the shared memory of the cluster's block `rank`.

    That block must have started, and not have exited, when the address is used.
    """
    return build("nvvm.mapa", "ptr<7>", 1, [shared_pointer, rank])


def atomic_add(pointer: Value, value: Operand) -> Value:
    """Add to an i32 in global memory, acquiring and releasing. Gives the earlier value."""
    # LLVM 22 drops the ordering and the scope of an atomicrmw.
    operands = [_in_global_memory(pointer), as_value(value, "i32")]
    text = "atom.acq_rel.gpu.global.add.u32 $0, [$1], $2;"
    return Value(assembly(text, "=r,l,r,~{memory}", operands, "i32").result, "i32")


def atomic_add_vector(pointer: Value, value: Value) -> None:
    """Add 2 or 4 f32 to global memory, each of them atomically. It needs sm_90."""
    lanes = range(value.lanes)
    registers = ", ".join(f"${1 + lane}" for lane in lanes)
    text = f"red.relaxed.gpu.global.add.v{value.lanes}.f32 [$0], {{{registers}}};"
    assembly(
        text, "l" + ",f" * value.lanes, [_in_global_memory(pointer), *(value[n] for n in lanes)]
    )


def load_relaxed(pointer: Value, dtype: str) -> Value:
    """A scalar that another block may be writing. It is never torn, and orders nothing else."""
    return build("llvm.load", dtype, 1, [pointer], **relaxed(dtype))


def store_relaxed(value: Value, pointer: Value) -> None:
    ir.Operation.create("llvm.store", [], [value.raw, pointer.raw], relaxed(value.dtype))


def relaxed(dtype: str) -> dict[str, ir.Attribute]:
    """The attributes of such an access."""
    return {
        "ordering": number_attribute(_MONOTONIC, "i64"),
        "syncscope": ir.StringAttr.get("device"),
        "alignment": number_attribute(size_of(dtype), "i64"),
    }


def load_coherent(pointer: Value, dtype: str, lanes: int, alignment: int) -> Value:
    """Read past L1, which may be stale about what other blocks of this launch wrote."""
    return load(pointer, dtype, lanes, alignment, "volatile_")


def pause() -> None:
    """Give way to other warps. Call it in every loop that waits for another block."""
    call_for_effect("nvvm.nanosleep", constant(_PAUSE_NANOSECONDS, "i32"))


def assertion_failed(message: str) -> None:
    """Print `message` and stop the kernel. The next synchronisation raises, as in eager."""
    text = {"msg": ir.StringAttr.get(message)}
    ir.Operation.create("cf.assert", [], [constant(0, "i1").raw], text)


def approximate(name: str, value: Value) -> Value:
    """The special function unit's, of f32 lanes. Subnormal inputs and results are flushed."""
    if (name, value.dtype) == ("tanh", "f32"):  # which is good to 11 bits
        text = "tanh.approx.f32 $0, $1;"
        return _each_lane(value, lambda x: Value(assembly(text, "=f,f", [x], "f32").result, "f32"))
    if name not in _APPROXIMATIONS or value.dtype != "f32":
        raise ValueError(f"the GPU has no approximate {name} of {value.dtype}")
    intrinsic, flags = _APPROXIMATIONS[name], ir.Attribute.parse("#llvm.fastmath<afn>")
    return _each_lane(value, lambda x: call(intrinsic, "f32", 1, x, fastmathFlags=flags))


def copy_async(shared_pointer: Value, global_pointer: Value, bytes: int) -> None:
    """Start a copy that uses no registers. Both addresses must be aligned to `bytes`."""
    if bytes not in (4, 8, 16):
        raise ValueError(f"an asynchronous copy moves 4, 8 or 16 bytes, not {bytes}")
    cache = "cg" if bytes == WIDEST_ACCESS else "ca"  # only the widest can bypass L1
    operands = [shared_pointer, _in_global_memory(global_pointer)]
    call_for_effect(f"nvvm.cp.async.{cache}.shared.global.{bytes}", *operands)


def wait_for_copies() -> None:
    """Wait for this thread's copies. Other threads see them after a barrier."""
    call_for_effect("nvvm.cp.async.wait.all")


def copy_async_or_clear(
    shared_pointer: Value, global_pointer: Value, is_real: Value | None
) -> None:
    """Of 16 bytes. Where they are not real, nothing is read and zeros are written."""
    if is_real is None:
        copy_async(shared_pointer, global_pointer, WIDEST_ACCESS)
        return
    operands = shared_pointer, _in_global_memory(global_pointer), is_real.to("i32") * WIDEST_ACCESS
    call_for_effect("nvvm.cp.async.cg.shared.global.16.s", *operands)


def commit_copies() -> None:
    """This thread's copies since the last commit become a group."""
    call_for_effect("nvvm.cp.async.commit.group")


def wait_for_groups(pending: int) -> None:
    """Wait for all but so many of the latest groups."""
    call_for_effect("nvvm.cp.async.wait.group", constant(pending, "i32"))


def publish_to_warpgroups() -> None:
    """Ahead of the barrier after which `wgmma` reads what this thread wrote to shared memory."""
    assembly("fence.proxy.async.shared::cta;", "~{memory}")


def let_next_kernel_start() -> None:
    """It does once every block of this one has come here. It needs sm_90."""
    assembly("griddepcontrol.launch_dependents;", "")


def wait_for_previous_kernel() -> None:
    """Until it has ended, and its writes can be seen. No access may come before this."""
    assembly("griddepcontrol.wait;", "~{memory}")


def prefetch_l2(pointer: Value) -> None:
    # LLVM's intrinsic needs sm_90, although the instruction doesn't.
    assembly("prefetch.global.L2 [$0];", "l", [_in_global_memory(pointer)])


def load_with_neighbours(pointer: Value) -> Value:
    """Four words. L2 fetches the 256 bytes around them, which memory serves faster than 64."""
    text = "ld.global.L2::256B.v4.b32 {$0, $1, $2, $3}, [$4];"
    loaded = assembly(text, "=r,=r,=r,=r,l", [_in_global_memory(pointer)], struct_of("i32", 4))
    return from_lanes(members_of(loaded.result, "i32", 4))


def _in_global_memory(pointer: Value) -> Value:
    return build("llvm.addrspacecast", "ptr<1>", 1, [pointer])


def assembly(
    text: str, constraints: str, operands: Sequence[Value] = (), *result_dtypes: str
) -> ir.Operation:
    attributes = {
        "asm_string": ir.StringAttr.get(text),
        "constraints": ir.StringAttr.get(constraints),
        "has_side_effects": ir.UnitAttr.get(),
    }
    results = [mlir_type(dtype) for dtype in result_dtypes]
    return ir.Operation.create("llvm.inline_asm", results, [v.raw for v in operands], attributes)
