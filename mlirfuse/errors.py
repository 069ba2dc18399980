"""The errors that mlirfuse raises on purpose."""


class MlirfuseError(Exception):
    """Base of every error that mlirfuse raises on purpose."""


class OptionError(MlirfuseError, ValueError):
    """An option, a hint, a pipeline or a pinned plan is not valid."""


class CompileError(MlirfuseError):
    """A graph or a module could not be compiled."""


class LocatedError(CompileError):
    """The IR is not what a pass needs. `location` is the offender's MLIR location, as text."""

    def __init__(self, message: str, location: object) -> None:
        super().__init__(message)
        self.location = str(location)


class MismatchError(MlirfuseError):
    """Under the `check` option, a region's result differs from eager's."""


class ExportError(MlirfuseError):
    """A model cannot be written to a file."""


class LoadError(MlirfuseError):
    """An exported file is damaged, too new or too large, or cannot run on this machine."""


class InputError(MlirfuseError, ValueError):
    """An exported model was called with other inputs than it was exported for."""


class DumpError(MlirfuseError):
    """A dump folder cannot be read, or lacks what was asked for."""


class FallbackWarning(UserWarning):
    """A region could not be compiled, and runs eagerly."""
