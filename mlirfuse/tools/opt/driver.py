"""mlirfuse-opt from its settings to its exit status: read, run the passes, report, write."""

import sys
from argparse import Namespace

from torch_mlir import ir

from mlirfuse.errors import MlirfuseError
from mlirfuse.ir.context import mlir_context
from mlirfuse.ir.torch_dialect import load_torch_dialects
from mlirfuse.tools.opt.diagnostics import Diagnostic, from_error, from_mlir, mismatches
from mlirfuse.tools.opt.input import Source, display_name, read_source
from mlirfuse.tools.opt.output import render, write_output
from mlirfuse.tools.opt.passes import PassRunner, pass_listing, requested_pipeline
from mlirfuse.tools.streams import write_stdout

_PART_SEPARATOR = b"// -----\n"


def drive(settings: Namespace) -> int:
    if settings.list_passes:
        write_stdout(f"{pass_listing()}\n")
        return 0
    runner = PassRunner(requested_pipeline(settings), settings)
    try:
        source = read_source(settings.input)
    except MlirfuseError as error:
        unread = Source(display_name(settings.input), "")
        _report(from_error(error, unread), unread)
        return 1
    outputs, failed = [], False
    for part in source.parts() if settings.split_input_file else [source]:
        output, diagnostics = _process(part, runner, settings)
        if settings.verify_diagnostics:
            diagnostics = mismatches(diagnostics, part)
        _report(diagnostics, part)
        failed |= any(diagnostic.severity == "error" for diagnostic in diagnostics)
        outputs.append(output)
    if settings.mlir_timing:
        print(runner.timing_report(), file=sys.stderr)
    if not failed or (settings.output == "-" and any(outputs)):
        write_output(settings.output, _PART_SEPARATOR.join(outputs))
    return int(failed)


def _process(
    source: Source, runner: PassRunner, settings: Namespace
) -> tuple[bytes, list[Diagnostic]]:
    """One module's output, which is empty after an error, and its diagnostics."""
    diagnostics: list[Diagnostic] = []

    def collect(diagnostic: ir.Diagnostic) -> bool:
        diagnostics.extend(from_mlir(diagnostic, source))
        return True

    with mlir_context() as context, context.attach_diagnostic_handler(collect):
        load_torch_dialects(context)
        context.allow_unregistered_dialects = settings.allow_unregistered_dialect
        try:
            module = source.parse()
            runner.run(module)
            return render(module, settings), diagnostics
        except MlirfuseError as error:
            return b"", diagnostics + from_error(error, source)
        finally:
            context.allow_unregistered_dialects = False


def _report(diagnostics: list[Diagnostic], source: Source) -> None:
    for diagnostic in diagnostics:
        print(diagnostic.render(source), file=sys.stderr)
