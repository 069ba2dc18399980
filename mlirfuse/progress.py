"""Tells a terminal what a long compilation is busy with."""

import contextlib
import shutil
import sys
import threading
import time
from collections.abc import Iterator

# A shorter wait needs no explaining.
PATIENCE_SECONDS = 2.0
# Steps with less than this between them are one wait to the user.
PAUSE_SECONDS = 1.0
_ERASE_LINE = "\r\x1b[K"


class _Wait(threading.local):
    start = last_step = float("-inf")
    steps = 0


_wait = _Wait()


@contextlib.contextmanager
def compiling(what: str) -> Iterator[None]:
    """Once the wait is long, show one line on standard error for as long as this step lasts."""
    stream, now = sys.stderr, time.monotonic()
    if stream is None or stream.closed or not stream.isatty():
        yield
        return
    if now - _wait.last_step > PAUSE_SECONDS:
        _wait.start, _wait.steps = now, 0
    _wait.last_step, _wait.steps = now, _wait.steps + 1
    start, step, shown = _wait.start, _wait.steps, threading.Event()

    def show() -> None:
        line = f"mlirfuse: step {step}, {time.monotonic() - start:.0f} s: compiling {what}"
        shown.set()
        print(
            _ERASE_LINE + line[: shutil.get_terminal_size().columns - 1],
            end="",
            file=stream,
            flush=True,
        )

    timer = threading.Timer(start + PATIENCE_SECONDS - now, show)
    timer.start()
    if timer.interval <= 0:
        timer.join()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        _wait.last_step = time.monotonic()
        if shown.is_set():
            print(_ERASE_LINE, end="", file=stream, flush=True)
