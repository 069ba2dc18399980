"""mlirfuse-opt's command line, in mlir-opt's spellings."""

import argparse
from collections.abc import Sequence
from typing import NoReturn

from mlirfuse.errors import OptionError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise OptionError(message)


def parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    """The options, and under `pass_flags` every flag that is not one, in order."""
    parser = _parser()
    known, pass_flags = [], []
    for argument in arguments:
        # Like LLVM's tools, we take one dash for two.
        spellings = (argument, f"-{argument}") if argument.startswith("-") else ()
        options = [s for s in spellings if s.partition("=")[0] in parser._option_string_actions]
        if options:
            known.append(options[0])
        elif argument.startswith("-") and argument.strip("-"):
            pass_flags.append(argument)
        else:
            known.append(argument)
    settings = parser.parse_args(known, argparse.Namespace(pass_flags=pass_flags))
    if pass_flags and settings.pass_pipeline is not None:
        parser.error(f"'{pass_flags[0]}' is no option, and passes cannot follow --pass-pipeline")
    return settings


def _names(text: str) -> list[str]:
    return text.split(",")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="mlirfuse-opt",
        usage="%(prog)s [FILE] [--PASS[=OPTIONS] ... | --pass-pipeline=TEXT] [options]",
        description="Run mlirfuse's passes and MLIR's own on a module.",
        epilog="Any other flag names a pass or a pipeline: --canonicalize='max-iterations=1'.",
        allow_abbrev=False,
    )

    def switch(group: argparse._ActionsContainer, name: str, text: str) -> None:
        group.add_argument(name, action="store_true", help=text)

    switch(parser, "--version", "show the version and exit")
    switch(parser, "--list-passes", "list our passes and the named pipelines, and exit")

    reading = parser.add_argument_group("input")
    text = "text or bytecode (default: stdin)"
    reading.add_argument("input", nargs="?", default="-", metavar="FILE", help=text)
    reading.add_argument("-p", "--pass-pipeline", metavar="TEXT", help="the passes to run")
    switch(reading, "--split-input-file", "treat the parts between '// -----' lines separately")
    switch(reading, "--verify-diagnostics", "check diagnostics against expected-* comments")
    switch(reading, "--allow-unregistered-dialect", "accept operations of unknown dialects")

    writing = parser.add_argument_group("output")
    writing.add_argument("-o", dest="output", default="-", metavar="FILE", help="default: stdout")
    forms = writing.add_mutually_exclusive_group()
    kinds = ["mlir", "bytecode", "llvm", "ptx", "asm"]
    text = "what to write; llvm, ptx and asm need a lowered module"
    forms.add_argument("--emit", choices=kinds, default="mlir", help=text)
    text = "the same as --emit=bytecode"
    forms.add_argument(
        "--emit-bytecode", dest="emit", action="store_const", const="bytecode", help=text
    )
    switch(writing, "--mlir-print-debuginfo", "print locations")
    switch(writing, "--mlir-print-op-generic", "print operations in their generic form")
    switch(writing, "--mlir-print-local-scope", "print maps and locations in place, not by alias")

    watching = parser.add_argument_group("watching the passes, on stderr")
    for when in ("before", "after"):
        switch(watching, f"--mlir-print-ir-{when}-all", f"print the IR {when} each pass")
        flag, text = f"--mlir-print-ir-{when}", f"print the IR {when} these passes"
        watching.add_argument(
            flag, action="extend", type=_names, default=[], metavar="PASS,...", help=text
        )
    switch(watching, "--mlir-print-ir-after-change", "print after a pass only if it changed the IR")
    switch(watching, "--mlir-print-ir-after-failure", "print the IR that a failed pass left")
    switch(watching, "--mlir-timing", "report the time of each pass")
    switch(watching, "--traceback", "show Python's traceback if a pass has a bug")
    return parser
