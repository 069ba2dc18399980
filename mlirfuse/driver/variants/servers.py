"""Calls a function in another process, since a thread would share the GIL and llvmlite's lock.

That process runs this module and not the user's script, and ends when its standard input closes.
"""

import contextlib
import os
import pickle
import pkgutil
import subprocess
import sys
from collections.abc import Callable
from typing import Any

from mlirfuse.driver.cache.fingerprint import compiler_fingerprint


class ServerError(Exception):
    """The process did not start, or has ended. Any error in the function ends it."""


class Server:
    """It is made once the process is ready."""

    def __init__(self, function: Callable[..., Any]) -> None:
        name = f"{function.__module__}:{function.__name__}"
        if not sys.executable or getattr(sys, "frozen", False):
            raise ServerError("this program has no interpreter to start")
        try:
            self._process: Any = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, name],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            )
        except OSError as error:
            raise ServerError(repr(error)) from error
        if self._exchange(b"") != compiler_fingerprint():
            self.stop()
            raise ServerError("mlirfuse has changed on disk since this process started")

    def call(self, *arguments: Any) -> Any:
        return self._exchange(pickle.dumps(arguments))

    def _exchange(self, message: bytes) -> Any:
        try:
            self._process.stdin.write(message)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except Exception as error:  # unpickling a cut answer can raise nearly anything
            self.stop()
            raise ServerError(repr(error)) from error

    def stop(self) -> None:
        """A forked child may hold its input open, so closing that is not enough."""
        with contextlib.suppress(OSError), self._process:
            self._process.kill()


def _serve(name: str) -> None:
    function, answer = pkgutil.resolve_name(name), compiler_fingerprint()
    while True:
        sys.stdout.buffer.write(pickle.dumps(answer))
        sys.stdout.buffer.flush()
        answer = function(*pickle.load(sys.stdin.buffer))


if __name__ == "__main__":
    _serve(sys.argv[1])
