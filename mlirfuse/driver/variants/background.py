"""Compiles variants in a second process, while calls go on with those that they have."""

import functools
import logging
import os
import queue
import threading
from collections.abc import Callable
from typing import Any

from mlirfuse.driver.variants.binaries import cached_binary
from mlirfuse.driver.variants.servers import Server, ServerError
from mlirfuse.runtime.device import Binary

log = logging.getLogger(__name__)

# Hears of the binary, or None if there is none. It is called on another thread.
Listener = Callable[[Binary | None], None]
_Job = tuple[tuple[Any, ...], Listener]


def compile_later(arguments: tuple[Any, ...], listener: Listener) -> None:
    """`arguments` are those of `cached_binary`."""
    _jobs(os.getpid()).put((arguments, listener))


@functools.cache
def _jobs(_process: int) -> queue.Queue[_Job]:
    """A forked process has lost the thread, and so gets its own."""
    jobs = queue.Queue[_Job]()
    threading.Thread(target=_dispatch, args=(jobs,), name="mlirfuse", daemon=True).start()
    return jobs


def _dispatch(jobs: queue.Queue[_Job]) -> None:
    server: Server | None = None
    while True:
        arguments, listener = jobs.get()
        try:
            server = server or Server(cached_binary)
            binary = server.call(*arguments)
        except ServerError as error:  # the call that then compiles it reports the cause
            log.debug("%s could not be compiled in the background: %s", arguments[0], error)
            server = binary = None
        listener(binary)
        jobs.task_done()
