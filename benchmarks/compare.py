"""Time mlirfuse beside eager PyTorch and Inductor, after checking each against float64.

Times are medians in microseconds; on CUDA they are the device's, with a cold L2. `floor` is the
time to read each input and write each output once, at the speed of a copy measured in the same
run. `ratio` is the faster peer's time over mlirfuse's. `tuned` is Inductor with max-autotune.
"""

import argparse
import dataclasses
import json
import os
import statistics
import sys
from pathlib import Path

import torch
from measurement import BACKENDS, OURS, measure
from timing import Stopwatch
from workloads import SUITES


def names_from(known):
    def parse(text):
        names = text.split(",")
        if unknown := [name for name in names if name not in known]:
            raise argparse.ArgumentTypeError(f"'{unknown[0]}' is none of {', '.join(known)}")
        return names

    return parse


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--suite", choices=SUITES, default="core")
    parser.add_argument("--only", type=names_from(SUITES["all"]), help="workloads, with commas")
    parser.add_argument(
        "--backends",
        type=names_from(BACKENDS),
        default=f"eager,inductor,{OURS}",
        help=f"any of {', '.join(BACKENDS)} (default: %(default)s)",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every figure here")
    parser.add_argument("--markdown", type=Path, metavar="FILE", help="write the table here")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device")
    return arguments


def headings(backends):
    return ["workload", *backends, "floor", "ratio", "notes"]


def cells(name, row, backends):
    times = [f"{row.microseconds[b]:,.1f}" if b in row.microseconds else "failed" for b in backends]
    notes = [f"{backend}: {failure}" for backend, failure in row.failures.items()]
    if row.left_to_aten:
        notes.append(f"left to ATen: {', '.join(row.left_to_aten)}")
    ratio = f"{row.ratio:.2f}" if row.ratio else ""
    return [name, *times, f"{row.floor_us:,.1f}", ratio, "; ".join(notes)]


def aligned(line):
    name, *figures, notes = line
    return f"{name:24}{''.join(figure.rjust(11) for figure in figures)}  {notes}".rstrip()


def verdict(rows):
    ratios = {name: row.ratio for name, row in rows.items() if row.ratio}
    if not ratios:
        return ""
    mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.get)
    return (
        f"Geometric mean ratio {mean:.2f} over {len(ratios)} of {len(rows)} workloads; "
        f"lowest {ratios[worst]:.2f} ({worst}).\n"
    )


def markdown(setting, rows, backends):
    rule = ["---", *["--:"] * (len(backends) + 2), "---"]
    lines = [headings(backends), rule, *(cells(name, row, backends) for name, row in rows.items())]
    table = "".join(f"| {' | '.join(c.replace('|', '/') for c in line)} |\n" for line in lines)
    return f"{setting}\n\n{table}\n{verdict(rows)}".rstrip() + "\n"


def main():
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # keeps the profiler's log out of the table
    arguments = parse_arguments()
    device, backends = arguments.device, arguments.backends
    stopwatch = Stopwatch(device)
    bandwidth = stopwatch.copy_bytes_per_microsecond()
    threads = f"CPU, {torch.get_num_threads()} threads"
    hardware = torch.cuda.get_device_name() if device == "cuda" else threads
    setting = (
        f"Microseconds. {hardware}, torch {torch.__version__}, "
        f"a copy moves {bandwidth / 1e3:,.0f} GB/s."
    )
    print(setting, aligned(headings(backends)), sep="\n")

    rows = {}
    for name in arguments.only or SUITES[arguments.suite]:
        workload = SUITES["all"][name]
        if getattr(workload, device) is None:
            continue
        rows[name] = measure(workload, backends, stopwatch, bandwidth)
        print(aligned(cells(name, rows[name], backends)), flush=True)
        # Written after each row, so that a run cut short keeps what it has.
        if arguments.json:
            figures = {name: dataclasses.asdict(row) for name, row in rows.items()}
            arguments.json.write_text(json.dumps({"setting": setting, "rows": figures}, indent=2))
        if arguments.markdown:
            arguments.markdown.write_text(markdown(setting, rows, backends))
    print(verdict(rows), end="")
    return int(any(OURS in row.failures for row in rows.values()))


if __name__ == "__main__":
    sys.exit(main())
