"""What the emulator raises."""


class EmulatorError(RuntimeError):
    """The kernel or its launch is not valid on a GPU."""


class DeadlockError(EmulatorError):
    """Threads wait for something that cannot happen."""


class MemoryFaultError(EmulatorError):
    """An access is misaligned, or outside the memory that the thread may use."""


class DeviceAssertionError(EmulatorError):
    """The kernel reached `assertion_failed`."""
