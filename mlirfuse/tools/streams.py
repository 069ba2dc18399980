"""Standard output for the command-line tools, whatever its encoding and wherever it leads."""

import os
import sys

from mlirfuse.errors import OptionError


def write_stdout(data: str | bytes) -> None:
    """Characters that the stream cannot encode are written as escapes."""
    if sys.stdout is None:
        raise OptionError("cannot write the output: standard output is closed")
    try:
        if isinstance(data, bytes):
            sys.stdout.buffer.write(data)
        else:
            _write_text(data)
        sys.stdout.flush()
    except OSError as error:
        # Python flushes again as it exits, and would report the same failure as an exception.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise OptionError(f"cannot write the output: {error.strerror}") from None


def _write_text(text: str) -> None:
    try:
        sys.stdout.write(text)
    except UnicodeEncodeError:
        encoding = sys.stdout.encoding
        sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))
