"""Lowers the `fuse.stage` of an update: each block scatters to its own copy in shared memory."""

from collections.abc import Iterator
from contextlib import contextmanager

from mlirfuse.backends.nvidia import hardware
from mlirfuse.backends.nvidia.evaluator import GpuEvaluator
from mlirfuse.dtypes import integer_like
from mlirfuse.ir.builders.control import loop, when
from mlirfuse.ir.builders.memory import load, store


@contextmanager
def private_copies(evaluator: GpuEvaluator) -> Iterator[None]:
    """They start as the identity. Afterwards, what has changed is folded into the destination."""
    kernel, thread = evaluator.kernel, hardware.thread_id().to(evaluator.index_type)
    updates = [update for update in kernel.updates if update in kernel.staged]
    identities = {u: evaluator.ops.constant(u.combiner.identity[0]) for u in updates}
    step = kernel.launch.threads, evaluator.index_type
    for update, identity in identities.items():
        with loop(thread, evaluator.size(update.buffer.size), *step) as element:
            store(identity, evaluator.in_private_copy(update, element))
        hardware.barrier()
    yield
    for update, identity in identities.items():
        hardware.barrier()
        with loop(thread, evaluator.size(update.buffer.size), *step) as element:
            value = load(evaluator.in_private_copy(update, element), update.dtype)
            bits = integer_like(update.dtype)
            with when(value.bitcast(bits).ne(identity.bitcast(bits))):
                evaluator.fold(update, evaluator.address(update, element), value)
