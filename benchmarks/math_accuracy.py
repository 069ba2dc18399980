"""The worst error of each math function, in ulp, as a Markdown table.

python benchmarks/math_accuracy.py [--coarse] [--dtype f64] [--samples N] [--target T] [OP...]
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from math_harness import accuracy, kernels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "ops", nargs="*", metavar="OP", help="such as math.exp; by default the inline ones"
    )
    parser.add_argument("--coarse", action="store_true")
    parser.add_argument("--dtype", choices=["f32", "f64"], default="f32")
    parser.add_argument("--samples", type=int, default=1 << 22)
    parser.add_argument("--target", action="append", choices=kernels.TARGETS)
    args = parser.parse_args()
    if unknown := set(args.ops) - set(accuracy.FUNCTIONS):
        parser.error(f"unknown ops {sorted(unknown)}; choose from {', '.join(accuracy.FUNCTIONS)}")
    targets = args.target or [name for name in kernels.TARGETS if kernels.runs_here(name)]

    print("| Op |", " | ".join(targets), "|")
    print("|---|" + "---:|" * len(targets))
    for op in args.ops or [op for op in accuracy.FUNCTIONS if kernels.is_inline(op, args.dtype)]:
        operands = accuracy.samples(op, args.dtype, args.samples, args.coarse)
        exact = accuracy.reference(op, operands)
        results = (kernels.evaluate(target, op, operands, args.coarse) for target in targets)
        worst = (accuracy.ulp_errors(result, exact, args.coarse).max() for result in results)
        print(f"| `{op}` |", " | ".join(f"{error:.2f}" for error in worst), "|", flush=True)


if __name__ == "__main__":
    main()
