"""Runs a function through our kernels, on the CPU, the GPU emulator or CUDA, and compares it."""

import dataclasses
import functools
import shutil
import subprocess
import tempfile
import types
from pathlib import Path

import torch
from emulator import EmulatedKernel, lowered
from guard_pages import guarded_bytes
from torch.utils._pytree import tree_leaves, tree_map

from mlirfuse.backends import machine_code
from mlirfuse.driver.api import compile_in
from mlirfuse.driver.session import Session
from mlirfuse.driver.variants.lowering import emitted
from mlirfuse.ir.context import mlir_context
from mlirfuse.options import Options
from mlirfuse.records import GraphRecord
from mlirfuse.runtime.cpu_device import CpuDevice
from mlirfuse.runtime.device import saturates_e4m3
from mlirfuse.runtime.devices import device_for
from mlirfuse.runtime.gpu_device import GpuDevice
from mlirfuse.targets import parse_target
from mlirfuse.units import WIDEST_ACCESS

# Few multiprocessors with little shared memory, so that small tensors reach every kind of plan.
SMALL_GPU = "sm_90:sms=4,shared=98304"
DEVICES = ["cpu", "emulator", *(["cuda"] if torch.cuda.is_available() else [])]


def poisoned(shape, strides, dtype, alignment=WIDEST_ACCESS):
    """So that an element which no thread writes shows, and a write past the end faults."""
    last = sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
    if not all(shape):
        return torch.empty_strided(shape, strides, dtype=dtype)
    memory = guarded_bytes((last + 1) * dtype.itemsize, alignment=alignment).fill_(0x7B)
    return torch.empty(0, dtype=dtype).set_(memory.untyped_storage(), 0, shape, strides)


@functools.cache
def assemble(ptx, arch):
    """What ptxas says of the kernel; None where there is no ptxas."""
    if not shutil.which("ptxas"):
        return None
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_bytes(ptx)
        arch += "a" * (b".target sm_90a" in ptx)
        command = ["ptxas", f"-arch={arch}", "-v", "kernel.ptx", "-o", "kernel.cubin"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stderr


def _noting_its_source(to_ptx):
    def noted(llvm_ir, arch):
        _latest_source.clear()
        _latest_source[(ptx := to_ptx(llvm_ir, arch)).encode()] = llvm_ir
        return ptx

    return noted


# The LLVM IR of the last PTX, so that the emulator need not schedule and lower that kernel again.
_latest_source = {}
machine_code.ptx = _noting_its_source(machine_code.ptx)


class PoisoningCpu(CpuDevice):
    # Its kernels need no alignment, so the very next byte can fault.
    allocate = staticmethod(functools.partial(poisoned, alignment=1))


class EmulatedGpu(GpuDevice):
    """Runs GPU kernels on CPU tensors, and has ptxas check each one."""

    allocate = staticmethod(poisoned)

    def __init__(self, target=SMALL_GPU):
        self.target = dataclasses.replace(parse_target(target), saturate_e4m3=saturates_e4m3("cpu"))
        self.kernels = {}

    def load(self, binary):
        if binary not in self.kernels:
            assemble(binary.code, self.target.arch_name)
            if (llvm_ir := _latest_source.get(binary.code)) is None:
                with mlir_context():
                    llvm_ir = lowered(str(emitted(*binary.origin, self.target)[0]))
            self.kernels[binary] = EmulatedKernel(llvm_ir, binary.name)

    def launcher_for(self, request, sized):
        launch, target = request.binary.launch, self.available()
        assert sized.shared_bytes <= target.shared
        assert launch.cluster <= target.largest_cluster
        resident = target.cooperative * target.sms * target.threads
        assert not sized.cooperative or sized.blocks * launch.threads <= resident

        def run(*arguments):
            workspace = poisoned((sized.workspace_bytes,), (1,), torch.uint8)
            if launch.clears_workspace:
                workspace.zero_()
            counters = torch.zeros(sized.counters, dtype=torch.int32)
            changing = request.changing.pack(*arguments, workspace.data_ptr(), counters.data_ptr())
            shape = sized.blocks, launch.threads, sized.shared_bytes, launch.cluster
            self.kernels[request.binary].launch(*shape, sized.cooperative, sized.fixed + changing)
            assert not counters.any(), "the next launch needs its counters at zero"

        return run

    def launch_listed(self, binary, sized):
        shape = sized.blocks, binary.launch.threads, sized.shared_bytes, 1, False
        self.kernels[binary].launch(*shape, sized.fixed)

    def time(self, run):
        return CpuDevice.time(self, run)


@functools.cache
def device_named(name):
    """`cuda`, `emulator`, or a target such as `cpu`, `cpu:isa=avx2` or `sm_80:sms=4`."""
    if name == "cuda":
        return device_for(torch.device("cuda", 0))
    if name.startswith("cpu"):
        return PoisoningCpu(parse_target(name))
    return EmulatedGpu(SMALL_GPU if name == "emulator" else name)


def on(device, values):
    """Move tensors to where `device` wants them, keeping their strides and offsets."""

    def move(t):
        if not isinstance(t, torch.Tensor) or device != "cuda" or t.is_cuda:
            return t
        flat = torch.empty(0, dtype=t.dtype).set_(t.untyped_storage()).cuda()
        return flat.as_strided(t.shape, t.stride(), t.storage_offset()).requires_grad_(
            t.requires_grad
        )

    return tree_map(move, values)


class Compiled:
    """A function compiled under `strict`, with the records of what its graphs became."""

    def __init__(
        self,
        fn,
        device="cpu",
        *,
        dynamic=False,
        fullgraph=True,
        mode=None,
        keeps_stages=False,
        **options,
    ):
        self.graphs = []
        if isinstance(fn, types.FunctionType):  # Dynamo keeps its graphs on the code object
            copy = types.FunctionType(
                fn.__code__.replace(), fn.__globals__, None, fn.__defaults__, fn.__closure__
            )
            copy.__kwdefaults__, fn = fn.__kwdefaults__, copy

        def place(where):
            if not isinstance(device, str):
                return device
            return device_named("cpu" if device == "cuda" and where.type == "cpu" else device)

        def new_record(kind):
            self.graphs.append(GraphRecord(kind))
            return self.graphs[-1]

        session = Session(
            Options.of(mode, {"strict": True, **options}), place, new_record, keeps_stages
        )
        self.call = compile_in(session, fn, dynamic=dynamic, fullgraph=fullgraph)

    def __call__(self, *arguments, **keywords):
        return self.call(*arguments, **keywords)

    @property
    def kernels(self):
        """Each variant is compiled by the call that first launches it."""
        return [
            kernel for graph in self.graphs for region in graph.regions for kernel in region.kernels
        ]

    @property
    def plans(self):
        return [kernel.plan for kernel in self.kernels]

    @property
    def fallbacks(self):
        return [fallback.op for graph in self.graphs for fallback in graph.fallbacks]

    @property
    def refusals(self):
        return [
            text for graph in self.graphs for region in graph.regions for text in region.refusals
        ]


def numbers(*shape):
    """Small whole numbers, whose sums are exact in any order."""
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randint(-4, 5, shape, generator=generator).float()


def _widened(value):
    return (
        value.double() if isinstance(value, torch.Tensor) and value.is_floating_point() else value
    )


def strides_that_matter(tensor):
    return [
        stride for stride, extent in zip(tensor.stride(), tensor.shape, strict=True) if extent > 1
    ]


def assert_as_accurate(got, eager, exact):
    """Against float64, at most twice eager's error, or a few ulp of the largest value."""
    assert (got.dtype, got.shape) == (eager.dtype, eager.shape)
    assert not got.numel() or strides_that_matter(got) == strides_that_matter(eager)
    if not got.is_floating_point():
        assert torch.equal(got, eager)
        return
    ulp = torch.finfo(got.dtype).eps * (1 if got.dtype.itemsize < 4 else 8)
    got, eager, exact = (t.detach().double() for t in (got, eager, exact))
    finite = eager.isfinite()
    torch.testing.assert_close(got[~finite], eager[~finite], equal_nan=True)
    if finite.any():
        exact = torch.where(exact.isfinite(), exact, eager)[finite]
        allowed = max(2 * (eager[finite] - exact).abs().max(), ulp * exact.abs().max())
        error = (got[finite] - exact).abs().max()
        assert error <= allowed, f"an error of {error:.3e}, where {allowed:.3e} is allowed"


def check(fn, *arguments, device="cpu", kernels=None, left_to_aten=(), compiled=None, **options):
    """Compare with eager and float64, and see that our kernels ran. Gives the `Compiled`."""
    compiled = compiled or Compiled(fn, device, **options)
    arguments = on(device, arguments)
    results = [
        tree_leaves(r)
        for r in (compiled(*arguments), fn(*arguments), fn(*tree_map(_widened, arguments)))
    ]
    for got, eager, exact in zip(*results, strict=True):
        assert_as_accurate(got, eager, exact)
    assert set(compiled.fallbacks) == set(left_to_aten), compiled.fallbacks
    names = {(id(r), k.name) for g in compiled.graphs for r in g.regions for k in r.kernels}
    assert names, "no kernel ran"
    assert kernels in (None, len(names)), [
        kernel.name for kernel in compiled.kernels
    ] + compiled.refusals
    return compiled


def with_gradients(fn):
    """`fn`, giving its result and then its gradients for a fixed, uneven seed."""

    def run(*arguments):
        leaves = [a.detach().requires_grad_(a.is_floating_point()) for a in arguments]
        result = fn(*leaves)
        seed = torch.arange(result.numel(), device=result.device).view(result.shape) % 7 / 4 - 0.5
        seed = torch.empty_like(result).copy_(seed)
        return result, *torch.autograd.grad(result, [a for a in leaves if a.requires_grad], seed)

    return run


def check_backward(
    fn, *arguments, device="cpu", kernels=None, left_to_aten=(), compiled=None, **options
):
    compiled = compiled or Compiled(fn, device, **options)
    inner, compiled.call = compiled.call, with_gradients(compiled.call)
    try:
        return check(
            with_gradients(fn),
            *arguments,
            device=device,
            kernels=kernels,
            left_to_aten=left_to_aten,
            compiled=compiled,
        )
    finally:
        compiled.call = inner
