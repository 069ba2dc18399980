"""Each GPU primitive becomes the instruction that it promises, and ptxas accepts it."""

import re
import shutil
import subprocess
import sys

import pytest
from torch_mlir import ir

from mlirfuse.backends import machine_code
from mlirfuse.backends.nvidia import hardware as gpu
from mlirfuse.backends.nvidia import libdevice
from mlirfuse.errors import CompileError
from mlirfuse.ir.builders.control import loop, when
from mlirfuse.ir.builders.memory import advance, load, store
from mlirfuse.ir.builders.values import apply, constant, fma
from mlirfuse.ir.context import mlir_context
from mlirfuse.passes.manager.pipeline import Pipeline


def lowered(*bodies):
    """Each body takes a pointer, and whatever it gives is stored."""
    with mlir_context():
        module = ir.Module.create()
        with gpu.kernel_function(module, "kernel", ["ptr", "ptr"], 128, 2) as (source, out):
            for index, body in enumerate(bodies):
                result = body(advance(source, gpu.thread_id() * 64, "i8"))
                if result is not None:
                    store(result, advance(out, index * 64, "i8"), 16)
        Pipeline.named("lower-gpu").run(module)
        return machine_code.llvm_ir(module)


def ptx(*bodies, arch="sm_90"):
    return machine_code.ptx(lowered(*bodies), arch)


def floats(pointer, lanes=1):
    return load(pointer, "f32", lanes, 16, "invariant")


def assertion(pointer):
    with when(floats(pointer) < 0):
        gpu.assertion_failed("negative")


def shuffles(dtype, lanes):
    def body(pointer):
        stored = "i8" if dtype == "i1" else dtype
        return gpu.shuffle_xor(load(pointer, stored, lanes).to(dtype), 1).to(stored)

    return body


def copy(size):
    return lambda p: gpu.copy_async(gpu.shared_memory(), p, size)


def approximation(name):
    return lambda p: gpu.approximate(name, floats(p, 2))


# The start of an instruction, how many times it must appear, and what builds it.
EVERYWHERE = [
    (".maxntid 128", 1, lambda _: None),
    (".minnctapersm 2", 1, lambda _: None),
    ("%ctaid.x", 1, lambda _: gpu.block_id()),
    ("bar.sync", 1, lambda _: gpu.barrier()),
    *[("shfl.sync.bfly", 1, shuffles(dtype, 1)) for dtype in ("i1", "i8", "i16", "i32", "f32")],
    *[("shfl.sync.bfly", 2, shuffles(dtype, 1)) for dtype in ("i64", "f64")],
    *[("shfl.sync.bfly", 2, shuffles(dtype, 8)) for dtype in ("i1", "i8")],
    ("shfl.sync.bfly", 3, shuffles("i16", 3)),
    ("shfl.sync.bfly", 8, shuffles("f64", 4)),
    ("shfl.sync.up", 1, lambda p: gpu.shuffle_up(floats(p), 2)),
    ("shfl.sync.idx", 1, lambda p: gpu.shuffle_from(floats(p), gpu.block_id())),
    ("ld.shared.v4", 1, lambda _: load(gpu.shared_memory(), "f32", 4, 16)),
    ("atom.acq_rel.gpu.global.add", 1, lambda p: gpu.atomic_add(p, 1)),
    ("ld.relaxed.gpu.global.b64", 1, lambda p: gpu.load_relaxed(p, "i64")),
    ("st.relaxed.gpu.global.b64", 1, lambda p: gpu.store_relaxed(constant(1, "i64"), p)),
    ("ld.volatile.global.v4", 2, lambda p: gpu.load_coherent(p, "f32", 8, 16)),
    ("ld.volatile.global", 1, lambda p: gpu.load_coherent(p, "i8", 1, 1)),
    ("nanosleep", 1, lambda _: gpu.pause()),
    ("call.uni __assertfail", 1, assertion),
    *[(f"{n}.approx.ftz.f32", 2, approximation(n)) for n in ("ex2", "lg2", "rcp", "rsqrt", "sqrt")],
    *[("cp.async.ca.shared.global", 1, copy(size)) for size in (4, 8)],
    ("cp.async.cg.shared.global", 1, copy(16)),
    ("cp.async.wait_all", 1, lambda _: gpu.wait_for_copies()),
    ("prefetch.global.L2", 1, gpu.prefetch_l2),
    ("ld.global.nc.v4", 1, lambda p: load(p, "i32", 4, 16, "invariant")),
    ("ld.global.nc.v4", 1, lambda p: load(p, "bf16", 8, 16, "invariant").to("f32")),
    ("cvt.rn.bf16x2.f32", 4, lambda p: floats(p, 8).to("bf16")),
    ("cvt.rn.f16x2.f32", 4, lambda p: floats(p, 8).to("f16")),
    ("mul.rn.f32", 1, lambda p: floats(p) * 3.0 + 1.0),
    ("add.rn.f64", 1, lambda p: load(p, "f64") * 3.0 + 1.0),
    ("div.rn.f32", 1, lambda p: floats(p) / 3.0),
]
WITHOUT_LIBDEVICE = [
    ("fma.rn.f32", 2, lambda p: fma(floats(p, 2), 3.0, 1.0)),
    ("sqrt.rn.f64", 1, lambda p: apply("math.sqrt", load(p, "f64"))),
    ("abs.f32", 1, lambda p: apply("math.absf", floats(p))),
    ("cvt.rmi.f32", 1, lambda p: apply("math.floor", floats(p))),
    ("cvt.rpi.f32", 1, lambda p: apply("math.ceil", floats(p))),
    ("cvt.rzi.f32", 1, lambda p: apply("math.trunc", floats(p))),
    ("cvt.rni.f32", 1, lambda p: apply("math.roundeven", floats(p))),
    ("copysign.f32", 1, lambda p: apply("math.copysign", *floats_pair(p))),
    ("max.f32", 1, lambda p: apply("arith.maxnumf", *floats_pair(p))),
    ("min.f32", 1, lambda p: apply("arith.minnumf", *floats_pair(p))),
    ("max.NaN.f32", 1, lambda p: apply("arith.maximumf", *floats_pair(p))),
]
WITH_CLUSTERS = [
    ("barrier.cluster.arrive", 1, lambda _: gpu.cluster_arrive()),
    ("barrier.cluster.wait", 1, lambda _: gpu.cluster_wait()),
    ("ld.shared::cluster", 1, lambda _: load(peer(), "f32")),
    ("st.shared::cluster", 1, lambda p: store(floats(p), peer())),
]
PRIMITIVES = EVERYWHERE + WITHOUT_LIBDEVICE + WITH_CLUSTERS


def floats_pair(pointer):
    pair = floats(pointer, 2)
    return pair[0], pair[1]


def peer():
    return advance(gpu.peer_address(gpu.shared_memory(), gpu.block_id()), gpu.thread_id(), "f32")


def erf(pointer):
    return apply("math.erf", floats(pointer))


@pytest.mark.parametrize(("text", "count", "body"), PRIMITIVES, ids=[p[0] for p in PRIMITIVES])
def test_instruction(text, count, body):
    llvm_ir = lowered(body)
    assert not libdevice.is_needed_by(llvm_ir)
    assert machine_code.ptx(llvm_ir, "sm_90").count(text) == count


@pytest.mark.skipif(shutil.which("ptxas") is None, reason="needs the CUDA toolkit's ptxas")
@pytest.mark.parametrize(
    ("arch", "primitives"), [("sm_80", EVERYWHERE + WITHOUT_LIBDEVICE), ("sm_90", PRIMITIVES)]
)
def test_ptxas_accepts_every_primitive(arch, primitives, tmp_path):
    (tmp_path / "kernel.ptx").write_text(ptx(*(body for _, _, body in primitives), arch=arch))
    command = ["ptxas", f"-arch={arch}", "kernel.ptx"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("name", ["ex2", "lg2", "rcp", "rsqrt", "sqrt"])
def test_approximations_are_shared_and_hoisted(name):
    def body(pointer):
        x = floats(pointer)
        with loop(0, gpu.block_id(), 1, "i32") as index:
            twice = gpu.approximate(name, x) * gpu.approximate(name, x)
            store(twice, advance(pointer, index, "f32"))

    text = ptx(body)
    loop_label = re.findall(r"bra\s+(\$\w+);", text)[-1]
    assert text.count(".approx") == 1
    assert text.index(".approx") < text.index(f"{loop_label}:") < text.index("st.global")


def test_libdevice_is_linked_and_pruned():
    pytest.importorskip("cuda.pathfinder")
    assert libdevice.is_needed_by(lowered(erf))
    assert ".func" not in ptx(erf)


def test_missing_libdevice_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.pathfinder", None)
    libdevice.bitcode.cache_clear()
    with pytest.raises(CompileError, match=r"mlirfuse\[cuda\]"):
        ptx(erf)


def test_what_the_hardware_lacks_is_refused():
    with pytest.raises(ValueError, match="no approximate ex2 of f64"):
        lowered(lambda p: gpu.approximate("ex2", load(p, "f64")))
    with pytest.raises(ValueError, match="4, 8 or 16 bytes"):
        lowered(copy(2))
