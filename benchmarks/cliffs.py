"""Lists the operators and random graphs that take over 1.1 times eager's time at large sizes.

Each entry of the operator database that compiles is enlarged from one of its samples.
"""

import argparse
import dataclasses
import fnmatch
import math
import random
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import torch
from measurement import OURS
from timing import Stopwatch
from torch.utils._pytree import tree_leaves, tree_unflatten

TESTS = Path(__file__).resolve().parents[1] / "tests"
sys.path.insert(0, str(TESTS))

from fuzz.graphs import random_case  # noqa: E402
from operators.database.samples import DTYPES, ENTRIES, Task, calls  # noqa: E402
from operators.database.verdicts import verdicts  # noqa: E402

SLOWEST_ALLOWED = 1.1
# Of eager. A shorter call only shows torch.compile's own cost, and a longer one is all arithmetic.
MICROSECONDS = {"cpu": (1000, 300_000), "cuda": (50, 30_000)}
POINTS = {"cpu": 1 << 22, "cuda": 1 << 26}
SAMPLES_TRIED = 12


def permuted(x):
    """The second dimension is the fastest, as in channels-last. A matrix is transposed."""
    fastest = 1 if x.dim() > 2 else 0
    return x.movedim(fastest, -1).contiguous().movedim(-1, fastest) if x.dim() > 1 else x


def strided(x):
    return torch.stack([x, x], -1)[..., 0]


LAYOUTS = {"dense": torch.Tensor.contiguous, "permuted": permuted, "strided": strided}


def enlargements(shapes, points):
    """Maps from sizes to multiples of them, so that equal sizes stay equal. All grow, or one."""
    largest = [n for n in max(shapes, key=math.prod) if n > 1]
    for grown in (set(largest), *({n} for n in dict.fromkeys(largest))) if largest else ():
        factor = (points / math.prod(largest)) ** (1 / sum(n in grown for n in largest))
        yield {n: n * max(1, round(factor)) for n in grown}


def fits(function, tensors, points):
    """Whether the call is valid, and nothing in it is far larger than was asked for."""
    try:
        results = tree_leaves(function(*tensors))
    except Exception:  # a size is tied to some other argument
        return False
    return all(x.numel() <= 4 * points for x in (*tensors, *results) if torch.is_tensor(x))


def with_tensors(call, tensors):
    """The function with its arguments bound, and their description."""
    placed, large = dict(zip(call.places, tensors, strict=True)), call.to(call.op)
    large.leaves = [placed.get(number, leaf) for number, leaf in enumerate(call.leaves)]
    arguments, keywords = tree_unflatten(large.leaves, call.structure)
    return partial(call.op, *arguments, **keywords), str(large)


def operator_case(task, layout, points):
    """A sample, repeated along its dimensions so that its values stay in the operator's domain."""
    if all(v[1] != "compiled" for v in verdicts(dataclasses.replace(task, samples=2))):
        return None
    found = [call for _, call in calls(task) if call.tensors]
    found = [c for c in found if all(x.layout == torch.strided and x.numel() for x in c.tensors)]
    for call in sorted(found, key=lambda call: -call.tensors[0].numel()):
        for sizes in enlargements([x.shape for x in call.tensors], points):
            repeats = [[sizes.get(n, n) // n for n in x.shape] for x in call.tensors]
            pairs = list(zip(call.tensors, repeats, strict=True))
            if any(x.numel() * math.prod(counts) > 4 * points for x, counts in pairs):
                continue
            if fits(call, [x.to("meta").repeat(counts) for x, counts in pairs], points):
                return with_tensors(call, [LAYOUTS[layout](x.repeat(n)) for x, n in pairs])
    return None


def graph_case(seed, device, points):
    case = random_case(random.Random(seed))
    function, given = case.function(), case.inputs
    for sizes in enlargements([x.shape for x in given], points):
        shapes = [[sizes.get(n, n) for n in x.shape] for x in given]
        blanks = [
            torch.empty(shape, dtype=getattr(torch, x.dtype), device="meta")
            for x, shape in zip(given, shapes, strict=True)
        ]
        if fits(function, blanks, points):
            plain = (dataclasses.replace(x, specials=()).make(case.seed, sizes) for x in given)
            tensors = [
                torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device).copy_(x)
                for x in plain
            ]
            words = [f"{str(x.dtype)[6:]}{list(x.shape)}{x.stride()}" for x in tensors]
            words += [line.text for line in case.lines]
            return partial(function, *tensors), "; ".join(words)
    return None


def cases(arguments):
    """In a seeded order, so that any first part is a fair slice."""
    device, points, found = arguments.device, arguments.points or POINTS[arguments.device], []
    for entry in ENTRIES:
        if any(fnmatch.fnmatchcase(entry, glob) for glob in arguments.entries):
            tasks = (Task(entry, d, "forward", device, SAMPLES_TRIED) for d in arguments.dtypes)
            found += [
                (f"{entry} {task.dtype} {layout}", partial(operator_case, task, layout, points))
                for task in tasks
                for layout in arguments.layouts
                if task.applies
            ]
    seeds = range(arguments.seed, arguments.seed + arguments.graphs)
    found += [(f"graph {seed}", partial(graph_case, seed, device, points)) for seed in seeds]
    random.Random(arguments.seed).shuffle(found)
    return found[: arguments.cases]


def microseconds(stopwatch, eager):
    """Eager's and ours. None if eager refuses the call, or memory is not what limits it."""
    shortest, longest = MICROSECONDS[stopwatch.device]
    try:
        eager()
        if not shortest < 1e6 * stopwatch.host_seconds(eager, 1) < longest:
            return None
    except (RuntimeError, IndexError, ValueError):
        return None
    torch.compiler.reset()
    options = {"strict": True, "cuda_graphs": False}
    both = {"eager": eager, "ours": torch.compile(lambda: eager(), backend=OURS, options=options)}
    both["ours"]()
    times = stopwatch.median_microseconds(both, rounds=1)
    if times["ours"] > times["eager"] * 0.9:
        times = stopwatch.median_microseconds(both, rounds=5)
    return times["eager"], times["ours"]


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", choices=list(POINTS), default="cpu")
    add("--entries", nargs="*", default=["*"], metavar="GLOB")
    add("--dtypes", nargs="+", choices=DTYPES, default=["f32", "bf16", "f64", "i64", "u8"])
    add("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    add("--graphs", type=int, default=400, help="how many random graphs")
    add("--cases", type=int, help="run only a slice of this many")
    add("--seed", type=int, default=0)
    add("--points", type=int, help="about how many elements the largest input has")
    add("--cpu-time", action="store_true", help="for a busy machine: one thread, and its own time")
    return parser.parse_args()


def main():
    arguments, ratios, failures = parse_arguments(), [], 0
    if arguments.cpu_time:
        torch.set_num_threads(1)
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    stopwatch = Stopwatch(arguments.device, clock)
    if not (chosen := cases(arguments)):
        sys.exit("no entry of the database matches, and there are no graphs")
    print("| Case | eager, µs | ours | ratio | Call |\n|---|--:|--:|--:|---|")
    for name, make in chosen:
        try:
            times = (case := make()) and microseconds(stopwatch, case[0])
        except Exception as error:
            print(f"| {name} | | | | failed: {str(error)[:200]!r} |", flush=True)
            failures += 1
            continue
        if times:
            ratios.append(ratio := times[1] / times[0])
            if ratio > SLOWEST_ALLOWED:
                cells = f"{times[0]:,.0f} | {times[1]:,.0f} | {ratio:.2f}"
                print(f"| {name} | {cells} | `{case[1]}` |", flush=True)
    slow = sum(ratio > SLOWEST_ALLOWED for ratio in ratios)
    print(f"\n{len(chosen)} cases: {failures} failed, {len(ratios)} were timed, {slow} are slow.")
    if ratios:
        print(f"The geometric mean is {statistics.geometric_mean(ratios):.2f} of eager's time.")
    return int(bool(slow or failures))


if __name__ == "__main__":
    sys.exit(main())
