"""Times CPU workloads on growing numbers of threads. Prints eager's microseconds, then ours."""

import argparse
import os

import torch
from measurement import OURS, Call, compiled, make_inputs
from timing import Stopwatch
from workloads import CORE

NAMES = ["sum_all", "column_sum", "softmax", "softmax_long", "layer_norm_train", "batch_norm_nhwc"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=[1, os.cpu_count()])
    counts, stopwatch = parser.parse_args().threads, Stopwatch("cpu")
    print(f"{torch.backends.cpu.get_cpu_capability()}, torch {torch.__version__}\n")
    print(f"| threads | {' | '.join(map(str, counts))} |\n|---|{'--:|' * len(counts)}")
    for name in NAMES:
        workload, cells = CORE[name], []
        inputs = make_inputs(workload, workload.cpu, "cpu")
        calls = {
            b: Call(compiled(workload, b, "cpu"), inputs, workload.trains) for b in ("eager", OURS)
        }
        calls[OURS]()
        for count in counts:
            torch.set_num_threads(count)
            times = stopwatch.median_microseconds(calls)
            cells.append(f"{times['eager']:,.0f} / {times[OURS]:,.0f}")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
