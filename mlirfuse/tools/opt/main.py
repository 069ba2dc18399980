"""mlirfuse-opt: mlir-opt with our dialect, passes and pipelines. See docs/mlirfuse-opt.md."""

import os
import signal
import sys
from collections.abc import Sequence

from mlirfuse.errors import MlirfuseError
from mlirfuse.tools.opt.arguments import parse_arguments

_CRASHES = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)
_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def run(arguments: Sequence[str]) -> int:
    """Run the tool in this process, and give its exit status."""
    try:
        settings = parse_arguments(arguments)
    except MlirfuseError as error:
        return _fail(str(error))
    if settings.version:
        from importlib.metadata import version

        print(f"mlirfuse-opt {version('mlirfuse')} (torch-mlir {version('torch-mlir')})")
        return 0
    from mlirfuse.tools.opt.driver import drive  # loads MLIR, which --help does without

    try:
        return drive(settings)
    except MlirfuseError as error:
        return _fail(str(error))
    except Exception as error:
        if settings.traceback:
            raise
        where = "".join(f" {note}" for note in getattr(error, "__notes__", []))
        return _fail(f"internal error{where}: {error!r} (--traceback shows where)")


def main() -> int:
    """Run the tool in a child process, so that a crash in native code still gets a message.

    MLIR's passes and parser trust their input further than its verifier checks it.
    """
    for number in (signal.SIGINT, signal.SIGPIPE):
        signal.signal(number, signal.SIG_DFL)  # end quietly, as other filters do
    child = os.fork()
    if child == 0:
        return run(sys.argv[1:])
    for number in _STOPS:
        signal.signal(number, lambda received, _: os.kill(child, received))
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if -status in _CRASHES:
        return _fail(
            f"MLIR or LLVM crashed on this input ({signal.Signals(-status).name}); "
            "--mlir-print-ir-before-all shows how far it got"
        )
    return status if status >= 0 else 128 - status


def _fail(message: str) -> int:
    print(f"mlirfuse-opt: error: {message}", file=sys.stderr)
    return 1


if __name__ == "__main__":
    sys.exit(main())
