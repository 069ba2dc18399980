"""Processes that compile kernels while this one fuses the next region.

They only save time. Whatever none of them has begun, or one has failed at, is compiled here.
"""

import contextlib
import functools
import logging
import os
import threading
from dataclasses import dataclass, field
from typing import Any

from mlirfuse.driver.variants.lowering import compile_kernel
from mlirfuse.driver.variants.servers import Server, ServerError
from mlirfuse.errors import OptionError

log = logging.getLogger(__name__)

# Fusing a kernel takes about as long as compiling it, so one process cannot keep many busy.
MOST_WORKERS = 4
# Starting a worker takes as long as compiling this many kernels.
BACKLOG_PER_WORKER = 4
IDLE_SECONDS = 20.0
# Sizes that were only a guess leave jobs that nobody asks for.
MOST_JOBS = 1024


def most_workers() -> int:
    if not (text := os.environ.get("MLIRFUSE_COMPILE_WORKERS")):
        return min(len(os.sched_getaffinity(0)) - 1, MOST_WORKERS)
    if not text.isdecimal():
        raise OptionError(
            f"MLIRFUSE_COMPILE_WORKERS must be a number of processes, or 0 for none, not {text!r}"
        )
    return int(text)


@dataclass(eq=False)
class Job:
    arguments: tuple[Any, ...]
    result: tuple[bytes, bytes] | None = None
    done: threading.Event = field(default_factory=threading.Event)


class Workers:
    """Each has a thread here, which hands it the jobs."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._jobs: dict[str, Job] = {}
        self._waiting: dict[Job, None] = {}
        self._count, self._can_start = 0, True

    def order(self, key: str, *arguments: Any) -> Job:
        """`arguments` are those of `compile_kernel`."""
        with self._changed:
            if key not in self._jobs:
                if len(self._jobs) >= MOST_JOBS:
                    self._withdrawn(next(iter(self._jobs)))
                self._jobs[key] = Job(arguments)
                self._waiting[self._jobs[key]] = None
                self._changed.notify()
            is_behind = len(self._waiting) > self._count * BACKLOG_PER_WORKER
            if is_behind and self._can_start and self._count < most_workers():
                with contextlib.suppress(RuntimeError):  # no more threads are allowed
                    threading.Thread(target=self._run, name="mlirfuse", daemon=True).start()
                    self._count += 1
            return self._jobs[key]

    def result(self, key: str) -> tuple[bytes, bytes] | None:
        """None if the caller has to compile it. This process works while it waits."""
        if (job := self._withdrawn(key)) is None:
            return None
        while not job.done.is_set() and (other := self._next(patience=0)):
            try:
                with contextlib.suppress(Exception):  # whoever needs it will report that
                    other.result = compile_kernel(*other.arguments)
            finally:
                other.done.set()
        job.done.wait()
        return job.result

    def _withdrawn(self, key: str) -> Job | None:
        """The job, if it has been begun."""
        with self._changed:
            if (job := self._jobs.pop(key, None)) not in self._waiting:
                return job
            del self._waiting[job]
            job.done.set()
            return None

    def _next(self, patience: float) -> Job | None:
        with self._changed:
            if not self._changed.wait_for(lambda: self._waiting, patience):
                return None
            del self._waiting[job := next(iter(self._waiting))]
            return job

    def _run(self) -> None:
        server = None
        try:
            server = Server(compile_kernel)
            while job := self._next(IDLE_SECONDS):
                try:
                    job.result = server.call(*job.arguments)
                finally:
                    job.done.set()
        except ServerError as error:
            log.debug("a worker has ended: %s", error)
        finally:
            if server is not None:
                server.stop()
            with self._changed:
                self._count -= 1
                self._can_start &= server is not None


@functools.cache
def _workers_of(_process: int) -> Workers:
    """A forked process has lost the threads, and so gets its own."""
    return Workers()


def workers() -> Workers:
    return _workers_of(os.getpid())
