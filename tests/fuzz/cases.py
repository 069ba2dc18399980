"""A graph and its inputs as plain data, whose `repr` runs it again."""

import math
from dataclasses import dataclass, field

import torch
from guard_pages import guarded

NAMESPACE = {"torch": torch, "F": torch.nn.functional, "inf": math.inf, "nan": math.nan}


@dataclass(frozen=True)
class Input:
    """Small whole numbers and some `specials`. `order` names the axes from the outermost."""

    name: str
    shape: tuple
    dtype: str = "float32"
    order: tuple = ()
    step: int = 1
    gap: int = 0  # elements between rows
    offset: int = 0
    specials: tuple = ()
    below: int = 0  # for indices

    def make(self, seed, resized=None):
        resized = resized or {}
        shape, dtype = [resized.get(n, n) for n in self.shape], getattr(torch, self.dtype)
        strides, span = [0] * len(shape), self.step
        for number, axis in enumerate(reversed(self.order or range(len(shape)))):
            strides[axis] = span
            span = span * max(1, shape[axis]) + self.gap * (number == 0)
        last = sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
        count = self.offset + (last + 1 if all(shape) else 0)
        generator = torch.Generator().manual_seed(seed + sum(self.name.encode()))
        low, high = (0, max(1, resized.get(self.below, self.below))) if self.below else (-4, 5)
        low, high = {"bool": (0, 2), "uint8": (0, 5)}.get(self.dtype, (low, high))
        values = torch.randint(low, high, (count,), generator=generator).to(dtype)
        for special in self.specials if count else ():
            share = (1, 1, 2, count // 50 + 1, 3 * count)[(seed + count) % 5]
            values[torch.randint(count, (share,), generator=generator)] = special
        return guarded(values.as_strided(shape, strides, self.offset), at_end=seed % 4 > 0)


@dataclass(frozen=True)
class Line:
    """`kind` tells the oracle what may be expected of the result: see `Oracle.add`."""

    name: str
    text: str
    kind: str = "exact"


@dataclass
class Case:
    """`resized` maps sizes to those of a second call, and makes the graph dynamic.

    With `unbacked`, the graph is told nothing of those sizes, so it serves 0 and 1 too.
    """

    seed: int
    inputs: list = field(default_factory=list)
    lines: list = field(default_factory=list)
    outputs: list = field(default_factory=list)
    resized: dict | None = None
    hints: dict | None = None
    unbacked: bool = False

    def function(self):
        body = [f"{line.name} = {line.text}" for line in self.lines]
        body.append(f"return {', '.join(self.outputs)},")
        head = f"def graph({', '.join(given.name for given in self.inputs)}):"
        namespace = dict(NAMESPACE)
        exec("\n    ".join([head, *body]), namespace)
        return namespace["graph"]

    def script(self, device):
        def listed(items):
            return "[\n" + "".join(f"    {item!r},\n" for item in items) + "]"

        return (
            "from math import inf, nan\n"
            "from fuzz.cases import Case, Input, Line\n"
            "from fuzz.runner import run_case\n"
            f"run_case(Case({self.seed}, {listed(self.inputs)}, {listed(self.lines)}, "
            f"{self.outputs}, {self.resized}, {self.hints}, {self.unbacked}), {device!r})\n"
        )
