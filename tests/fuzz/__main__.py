"""A long run: `PYTHONPATH=tests python -m fuzz --device cuda --graphs 1000 --jobs 16`.

Each graph that fails, crashes or hangs is printed as a script, which runs with the same path.
"""

import argparse
import collections
import faulthandler
import gc
import itertools
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import time
import traceback
import warnings
from random import Random

import torch
import torch._dynamo  # before the workers fork, so that each starts at once

import mlirfuse.driver.api  # noqa: F401
from fuzz import products, programs
from fuzz.graphs import random_case

KINDS = {"values": random_case, **programs.KINDS, **products.KINDS}
FRAMES_SHOWN = 4


def _described(error):
    notes = getattr(error, "__notes__", [])
    while cause := error.__cause__ or getattr(error, "inner_exception", None):
        error = cause
    frames = traceback.format_tb(error.__traceback__)[-FRAMES_SHOWN:]
    frames = [] if "Tensor-likes" in str(error) or "Scalars" in str(error) else frames
    return "\n".join(["".join(frames) + f"{type(error).__name__}: {error}"[:1200], *notes])


def _work(pipe, threads, replan):
    # It asks CUDA for its devices, which must follow the fork.
    from fuzz.runner import RANDOM_ROUNDS, run_case

    faulthandler.enable()
    warnings.simplefilter("ignore")
    torch.set_num_threads(threads)
    gc.freeze()  # or every collection walks all of torch
    while True:
        seed, device, kind = pipe.recv()
        try:
            rounds = 0 if seed % replan else RANDOM_ROUNDS
            case = KINDS[kind](Random(seed))
            compiled = run_case(case, device, rounds) if kind == "values" else case.run(device)
            pipe.send((None, len(compiled.kernels), compiled.fallbacks))
        except Exception as error:
            pipe.send((_described(error), 0, []))


class Worker:
    def __init__(self, threads, replan):
        context = multiprocessing.get_context("fork")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_work, args=(theirs, threads, replan), daemon=True)
        self.process.start()
        theirs.close()
        self.task = self.deadline = None

    def give(self, task, seconds):
        self.task, self.deadline = task, time.monotonic() + seconds
        self.pipe.send(task)

    def outcome(self):
        """The failure, the count of variants and the fallbacks; or None while it still runs."""
        if not self.pipe.poll():
            return ("the graph hangs", 0, []) if time.monotonic() > self.deadline else None
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            return f"the process died with status {self.process.exitcode}", 0, []

    def stop(self):
        self.process.kill()
        self.process.join()


def _arguments():
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument(
        "--device", nargs="+", default=["cpu"], help="taken in turn: cpu, emulator, cuda, a target"
    )
    parser.add_argument("--kind", nargs="+", choices=KINDS, default=list(KINDS), help="in turn")
    parser.add_argument("--graphs", type=int, default=1000)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--threads", type=int, default=1, help="of each job")
    parser.add_argument("--replan", type=int, default=1, help="one in so many gets random plans")
    parser.add_argument("--seed", type=int, default=0, help="graph n has the seed SEED + n")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start none after this")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for one graph")
    return parser.parse_args()


def main():
    options = _arguments()
    torch.set_num_threads(1)  # a pool of threads doesn't survive a fork
    seeds = range(options.seed, options.seed + options.graphs)
    turns = list(itertools.product(options.device, options.kind))
    tasks = collections.deque((n, *turns[n % len(turns)]) for n in seeds)
    end, counts = time.monotonic() + options.seconds, collections.Counter()
    idle, busy, left_to_aten = [], [], collections.Counter()
    while busy or (tasks and time.monotonic() < end):
        while tasks and len(busy) < options.jobs and time.monotonic() < end:
            busy.append(idle.pop() if idle else Worker(options.threads, options.replan))
            busy[-1].give(tasks.popleft(), options.timeout)
        multiprocessing.connection.wait([worker.pipe for worker in busy], timeout=1)
        for worker in list(busy):
            if (outcome := worker.outcome()) is None:
                continue
            (failure, variants, fallbacks), (seed, device, kind) = outcome, worker.task
            counts.update(graphs=1, failed=bool(failure), variants=variants)
            left_to_aten.update(set(fallbacks))
            busy.remove(worker)
            if not failure:
                idle.append(worker)
                continue
            worker.stop()  # its memory or its CUDA context may be spoilt
            lines = [f"---- {kind}, seed {seed} on {device}", *filter(None, failure.splitlines())]
            print(*(f"# {line}" for line in lines), sep="\n")
            print(KINDS[kind](Random(seed)).script(device), flush=True)
    print(f"# {dict(counts)}; graphs that left an operator to ATen: {dict(left_to_aten)}")
    return bool(counts["failed"])


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as cache
    ):  # keeps the user's own cache clear of these kernels
        os.environ["MLIRFUSE_CACHE_DIR"] = cache
        os.environ.setdefault("MLIRFUSE_COMPILE_WORKERS", "0")  # the jobs fill the cores
        sys.exit(main())
