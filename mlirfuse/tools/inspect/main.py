"""mlirfuse-inspect: shows what a dump folder holds. See docs/debugging.md."""

import argparse
import signal
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mlirfuse.dumps import read_dumps
from mlirfuse.errors import DumpError, MlirfuseError
from mlirfuse.records import Stage
from mlirfuse.tools.explain.listings import difference
from mlirfuse.tools.explain.report import Report
from mlirfuse.tools.streams import write_stdout


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mlirfuse-inspect",
        description="Summarise the dumps that MLIRFUSE_DUMP_DIR or dump_dir= wrote.",
        epilog="A stage's name may leave out any of its parts, as long as only one stage fits.",
    )
    parser.add_argument("folder", type=Path, metavar="DUMP_DIR")
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--list", action="store_true", help="list the stages and their times")
    action.add_argument("--stage", help="print one stage")
    action.add_argument("--diff", nargs=2, metavar="STAGE", help="compare two stages")
    action.add_argument("-o", dest="page", type=Path, metavar="FILE", help="write an HTML report")
    return parser


def _find(report: Report, wanted: str) -> Stage:
    def fits(name: str) -> bool:
        parts = iter(name.split("/"))
        return all(part in parts for part in wanted.split("/"))

    stages = report.named_stages()
    names = [wanted] if wanted in stages else list(filter(fits, stages))
    if not names:
        raise DumpError(f"there is no stage '{wanted}': --list shows them")
    if len(names) > 1:
        raise DumpError(f"'{wanted}' could be any of:\n  " + "\n  ".join(names))
    return replace(stages[names[0]], name=names[0])


def _output(report: Report, settings: argparse.Namespace) -> str:
    if settings.list:
        stages = report.named_stages().items()
        return "".join(f"{stage.seconds * 1e3:8.1f} ms  {name}\n" for name, stage in stages)
    if settings.stage is not None:
        return _find(report, settings.stage).text
    if settings.diff:
        return difference(*(_find(report, name) for name in settings.diff))
    if settings.page:
        try:
            settings.page.write_text(report.html(), encoding="utf-8", errors="replace")
        except OSError as error:
            raise DumpError(f"cannot write '{settings.page}': {error.strerror}") from None
        return ""
    return f"{report}\n"


def run(arguments: Sequence[str]) -> int:
    """Run the tool in this process, and give its exit status."""
    settings = _parser().parse_args(arguments)
    try:
        write_stdout(_output(Report(read_dumps(settings.folder)), settings))
    except MlirfuseError as error:
        print(f"mlirfuse-inspect: error: {error}", file=sys.stderr)
        return 1
    return 0


def main() -> int:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # end quietly, as other filters do
    return run(sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())
