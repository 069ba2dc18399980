"""Worker processes. One that dies or hangs costs its task and is replaced."""

import gc
import logging
import multiprocessing
import time
from multiprocessing.connection import wait

import torch._dynamo.guards
from operators.database.verdicts import verdicts

# Tracing leaves gigabytes behind in an hour, and slows down with them.
_SECONDS_OF_SERVICE = 300


def _serve(connection):
    logging.disable(logging.CRITICAL)  # torch logs a traceback for each error input
    torch.set_num_threads(1)
    gc.freeze()  # or every collection walks the database
    gc.set_threshold(100_000)  # tracing makes many objects, and few of them are garbage yet
    # For a line of its log, Dynamo would empty the processor's caches after each compile.
    torch._dynamo.guards.profile_guard_manager = lambda *_: 0.0
    retirement = time.monotonic() + _SECONDS_OF_SERVICE
    while (task := connection.recv()) is not None:
        results = verdicts(task)
        if task.device == "cuda":
            try:
                torch.cuda.synchronize()
            except Exception as error:  # the context is lost, and every later call would fail
                connection.send(([(-1, "crashed", str(error)[:200], "")], False))
                return
        connection.send((results, time.monotonic() < retirement))


# CPython maps and unmaps 16 KiB of stack each time a call crosses the end of a chunk, which took a
# tenth of the time. A frame this large gets a chunk with room for all the calls below it.
_serve.__code__ = _serve.__code__.replace(co_stacksize=2**18)


class _Worker:
    def __init__(self, context):
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs,), daemon=True)
        self.process.start()
        theirs.close()

    def start(self, task):
        self.task, self.since = task, time.monotonic()
        self.connection.send(task)

    def collect(self):
        """The task's verdicts, and whether the worker can take another."""
        if not self.connection.poll():
            return [(-1, "crashed", "no answer in time", "")], False
        try:
            return self.connection.recv()
        except (EOFError, OSError):
            self.process.join()
            return [(-1, "crashed", f"exit code {self.process.exitcode}", "")], False

    def stop(self):
        self.process.kill()
        self.process.join()


def run_in_workers(tasks, jobs, time_limit, task_limit):
    """Gives each task with its verdicts. No task starts after `time_limit` seconds."""
    forks = all(task.device == "cpu" for task in tasks)  # CUDA does not survive a fork
    context = multiprocessing.get_context("fork" if forks else "spawn")
    waiting, idle, busy, end = tasks[::-1], [], [], time.monotonic() + time_limit
    try:
        while True:
            while waiting and len(busy) < jobs and time.monotonic() < end:
                busy.append(idle.pop() if idle else _Worker(context))
                busy[-1].start(waiting.pop())
            if not busy:
                return
            ready = wait([worker.connection for worker in busy], timeout=1)
            for worker in list(busy):
                if worker.connection in ready or time.monotonic() - worker.since > task_limit:
                    results, healthy = worker.collect()
                    busy.remove(worker)
                    if healthy:
                        idle.append(worker)
                    else:
                        worker.stop()
                    yield worker.task, results
    finally:
        for worker in (*idle, *busy):
            worker.stop()
