"""Calls dynamic functions at 200 shapes with an empty cache, and counts the calls that stall."""

import argparse
import os
import random
import tempfile
import time

import torch
import torch.nn.functional as F

FUNCTIONS = {
    "column softmax": lambda x: x.softmax(0),
    "layer norm": lambda x: F.layer_norm(x, x.shape[1:]),
}
SHAPES, FIRST_SHAPE = 200, (33, 65)
# A call has stalled if it took this much longer than the next one at the same shape.
STALL_SECONDS = 0.1


def seconds(function, x):
    start = time.perf_counter()
    function(x)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--background", action="store_true", help="set `background_compile`")
    options = {"background_compile": True} if parser.parse_args().background else {}
    chooser = random.Random(0)
    shapes = [[int(2 ** chooser.uniform(1, 12)) for _ in FIRST_SHAPE] for _ in range(SHAPES)]
    print("| Function | Stalls | Their seconds | The longest wait, s |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as os.environ["MLIRFUSE_CACHE_DIR"]:
        for name, function in FUNCTIONS.items():
            compiled = torch.compile(function, backend="mlirfuse", dynamic=True, options=options)
            compiled(torch.randn(FIRST_SHAPE))
            waits = [seconds(compiled, x) - seconds(compiled, x) for x in map(torch.randn, shapes)]
            stalls = [wait for wait in waits if wait > STALL_SECONDS]
            print(f"| {name} | {len(stalls)} | {sum(stalls):.1f} | {max(waits):.3f} |")


if __name__ == "__main__":
    main()
