"""Compares mlirfuse with eager on PyTorch's operator database. Exits with 1 on any fault."""

import argparse
import dataclasses
import fnmatch
import json
import math
import random
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from operators.database import table
from operators.database.samples import DTYPES, ENTRIES, MODES, Task
from operators.database.verdicts import FAULTS
from operators.database.workers import run_in_workers


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--jobs", type=int, default=1, help="worker processes")
    add("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    add("--modes", nargs="*", choices=MODES, default=list(MODES))
    add("--entries", nargs="+", default=["*"], metavar="GLOB")
    add("--samples", type=int, help="at most this many for each entry, dtype and mode")
    add("--seed", type=int, default=0)
    add("--time-limit", type=float, default=math.inf, help="seconds after which no task starts")
    add("--task-limit", type=float, default=600, help="seconds after which a task has hung")
    add(
        "--records",
        type=Path,
        help="a JSON-lines file, for one run at a time: what passed is skipped",
    )
    add("--table", type=Path, help="write the Markdown page here")
    return parser.parse_args()


def tasks_for(arguments):
    """In the order of their worth, should time run out: the first dtype and the first mode lead.

    Dynamic shapes in the other dtypes come last, as Dynamo takes most of a whole run's time.
    """
    names = [n for n in ENTRIES if any(fnmatch.fnmatchcase(n, glob) for glob in arguments.entries)]
    if not names:
        sys.exit(f"no entry of the database matches {' '.join(arguments.entries)}")
    tasks = [
        Task(name, dtype, mode, arguments.device, arguments.samples, arguments.seed)
        for name in names
        for dtype in arguments.dtypes
        for mode in arguments.modes
    ]
    random.Random(arguments.seed).shuffle(tasks)

    def rank(task):
        other_dtype = task.dtype != arguments.dtypes[0]
        return task.mode != arguments.modes[0], other_dtype, other_dtype and task.is_dynamic

    tasks.sort(key=rank)
    return [task for task in tasks if task.applies]


def key_of(record):
    return tuple(record[field] for field in ("entry", "dtype", "mode", "device"))


def faults_of(record):
    return [result for result in record["verdicts"] if result[1] in FAULTS]


def is_due(task, records):
    """A fault is run again, but never with fewer samples, which could pass and hide it."""
    if (record := records.get(key_of(dataclasses.asdict(task)))) is None:
        return True
    asked, known = task.samples or math.inf, record["samples"] or math.inf
    return asked > known or (asked == known and bool(faults_of(record)))


def replace_records(path, records):
    """Drops those that a later run has outdated. An interruption leaves the old file whole."""
    draft = path.with_name(f"{path.name}.new")
    draft.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    draft.replace(path)


def main():
    arguments, records = parse_arguments(), {}
    if arguments.records and arguments.records.exists():
        lines = arguments.records.read_text().splitlines()
        records = {key_of(record): record for record in map(json.loads, lines)}

    tasks, finished = [task for task in tasks_for(arguments) if is_due(task, records)], 0
    limits = arguments.time_limit, arguments.task_limit
    for task, verdicts in run_in_workers(tasks, arguments.jobs, *limits):
        record = dataclasses.asdict(task) | {"torch": torch.__version__, "verdicts": verdicts}
        records[key_of(record)], finished = record, finished + 1
        if arguments.records:
            with arguments.records.open("a") as file:
                print(json.dumps(record), file=file)
        for fault in faults_of(record)[:2]:
            print(task.entry, task.dtype, task.mode, *fault, flush=True)
    everything = sorted(records.values(), key=key_of)
    if arguments.records:
        replace_records(arguments.records, everything)
    print(f"\n{table.summary(everything)}\n{finished} of {len(tasks)} tasks ran")
    if arguments.table:
        arguments.table.write_text(table.page(everything, arguments.device))
    return int(any(map(faults_of, everything)))


if __name__ == "__main__":
    sys.exit(main())
