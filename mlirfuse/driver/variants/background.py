"""Compiles variants in a second process, since a thread would hold the GIL that calls need.

That process runs this module, and ends when its standard input closes.
"""

import functools
import logging
import os
import pickle
import queue
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any

from mlirfuse.driver.variants.binaries import cached_binary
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


def _start() -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
    )


def _dispatch(jobs: queue.Queue[_Job]) -> None:
    worker: Any = None
    while True:
        arguments, listener = jobs.get()
        try:
            worker = worker or _start()
            worker.stdin.write(pickle.dumps(arguments))
            worker.stdin.flush()
            binary = pickle.load(worker.stdout)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            log.debug("%s could not be compiled in the background: %r", arguments[0], error)
            worker = binary = None
        listener(binary)
        jobs.task_done()


def _serve() -> None:
    """Until any error. The call that then compiles that variant itself reports the error."""
    while True:
        pickle.dump(cached_binary(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
