"""Runs emitted GPU kernels on an x86-64 CPU, and reports what a GPU would get wrong in silence.

Each GPU thread is a fibre. `translation` turns a kernel into host code, `fibres` is the native code
that it calls, `scheduler` decides who runs next, and `state` is the memory that they all share.

It finds divergent barriers and shuffles, endless waits, misaligned and stray accesses, and failed
assertions. Missing barriers and reads of unwritten shared memory show as wrong results. It does not
model weak memory ordering, nor the error of the approximate instructions.
"""

from emulator.errors import DeadlockError, DeviceAssertionError, EmulatorError, MemoryFaultError
from emulator.kernel import EmulatedKernel, lowered

__all__ = [
    "DeadlockError",
    "DeviceAssertionError",
    "EmulatedKernel",
    "EmulatorError",
    "MemoryFaultError",
    "lowered",
]
