"""Compiles an emitted gpu.module for the host, and launches it."""

import re
import threading

import numpy as np
from torch_mlir import ir

from emulator.errors import EmulatorError
from emulator.scheduler import Scheduler
from emulator.state import Launch
from emulator.translation import ENTRY, Translation
from mlirfuse.backends import machine_code
from mlirfuse.driver import half_conversions
from mlirfuse.ir.context import mlir_context
from mlirfuse.passes.manager.pipeline import Pipeline
from mlirfuse.runtime.cpu_loader import load_object
from mlirfuse.targets import host_processor
from mlirfuse.units import WARP

# An H100's limits.
_MAX_THREADS = 1024
_MAX_CLUSTER = 16
_MAX_SHARED_BYTES = 227 * 1024

# x86's own conversions to bfloat flush subnormals, and a GPU's don't.
_UNWANTED_FEATURES = ",-avx512bf16,-avxneconvert"
_one_launch_at_a_time = threading.Lock()  # launches share their stacks


def lowered(emitted_module_text):
    """The LLVM IR of a module as the emitter leaves it, before lower-gpu."""
    with mlir_context():
        module = ir.Module.parse(emitted_module_text)
        Pipeline.named("lower-gpu").run(module)
        return machine_code.llvm_ir(module)


class EmulatedKernel:
    """The kernel `name` of the LLVM IR that the NVPTX back end gets."""

    def __init__(self, llvm_ir, name):
        bound = re.search(r'"nvvm.maxntid"="(\d+)', llvm_ir)
        self._max_threads = min(int(bound[1]), _MAX_THREADS) if bound else _MAX_THREADS
        self._translation = Translation(llvm_ir, name)
        cpu, features = host_processor()
        code = machine_code.cpu_object(self._translation.text, cpu, features + _UNWANTED_FEATURES)
        self._entry = load_object(code, ENTRY, half_conversions.needed_by(code))
        self._random = np.random.default_rng(0)  # launches differ, and runs repeat

    def launch(self, grid, threads, shared_bytes, cluster, cooperative, arguments, buffers=None):
        """Run to the end. `arguments` has an 8-byte little-endian slot for each parameter.

        Blocks run in order, a cluster's together, and all together if `cooperative`. With
        `buffers`, pairs of address and size, a global access that is in none of them is a fault.
        """
        self._check(grid, threads, shared_bytes, cluster, arguments)
        slots = np.frombuffer(bytes(arguments), np.uint8)
        launch = np.zeros(len(Launch), np.int64)
        launch[Launch.ENTRY], launch[Launch.ARGUMENTS] = self._entry.address, slots.ctypes.data
        launch[Launch.GRID], launch[Launch.CLUSTER] = grid, cluster
        launch[Launch.SHARED_BYTES] = shared_bytes
        resident, sites = grid if cooperative else cluster, self._translation.sites
        with _one_launch_at_a_time:
            Scheduler(launch, resident, threads, buffers, sites, self._random).run()

    def _check(self, grid, threads, shared_bytes, cluster, arguments):
        if not 0 < threads <= self._max_threads or threads % WARP:
            raise EmulatorError(f"{threads} threads: expected whole warps, to {self._max_threads}")
        if not 0 < cluster <= _MAX_CLUSTER or grid <= 0 or grid % cluster:
            raise EmulatorError(f"a grid of {grid} blocks cannot run in clusters of {cluster}")
        if not 0 <= shared_bytes <= _MAX_SHARED_BYTES:
            raise EmulatorError(f"a block cannot have {shared_bytes} bytes of shared memory")
        expected = self._translation.argument_bytes
        if len(arguments) != expected:
            raise EmulatorError(f"expected {expected} bytes of arguments, got {len(arguments)}")
