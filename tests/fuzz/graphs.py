"""Grows a random graph, line by line, keeping each line that the oracle can check."""

import contextlib
import math

from fuzz import steps
from fuzz.cases import Case, Input, Line
from fuzz.oracle import Oracle, Unfit

SMALL = (1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 9, 12, 13, 15, 16, 17)
MEDIUM = (24, 31, 32, 33, 48, 63, 64, 65, 96, 127, 128, 129, 197, 255, 256, 257, 512, 768)
LARGE = (1023, 1024, 1025, 2047, 2048, 2049, 4096, 4099, 8192, 16385, 32768, 32771, 70001, 131072)
MOST_POINTS = 140_000
DTYPES = ["float32"] * 8 + ["float64", "float16", "bfloat16", "bfloat16"]
DTYPES += ["int64", "int32", "int16", "int8", "uint8", "bool"]
SPECIALS = [(-math.inf,), (-math.inf,), (math.inf,), (math.nan,), (math.inf, -math.inf)]


class Grower:
    def __init__(self, random):
        self.random, self.oracle = random, Oracle()
        self.case = Case(random.randrange(1 << 20))
        self.dtype, self.special = random.choice(DTYPES), random.random() < 0.25
        self.pool, self.reads, self.updated = [], {}, set()

    def extent(self):
        return self.random.choice(
            self.random.choices([SMALL, MEDIUM, LARGE, [0]], [100, 60, 30, 1])[0]
        )

    def shape(self):
        shape = [self.extent() for _ in range(self.random.choice([1, 2, 2, 2, 2, 3, 3, 3, 4]))]
        while math.prod(max(1, n) for n in shape) > MOST_POINTS:
            shape[self.random.randrange(len(shape))] = self.random.choice(SMALL)
        return shape

    def input(self, shape, dtype=None, below=0):
        random, order, layout = self.random, list(range(len(shape))), {}
        dtype = dtype or (self.dtype if random.random() < 0.85 else random.choice(DTYPES))
        if random.random() < 0.3:
            random.shuffle(order)
        if random.random() < 0.25:
            layout = {name: random.choice(values) for name, values in steps.LAYOUTS.items()}
        if self.special and "float" in dtype and random.random() < 0.7:
            layout["specials"] = random.choice(SPECIALS)
        name = f"x{len(self.case.inputs)}"
        given = Input(name, tuple(shape), dtype, tuple(order), below=below, **layout)
        self.case.inputs.append(given)
        self.oracle.give(name, given.make(self.case.seed))
        return name

    def add(self, text, kind="exact"):
        line = Line(f"v{len(self.case.lines)}", text, kind)
        self.oracle.add(line)
        self.case.lines.append(line)
        self.reads[line.name] = set(compile(text, "<line>", "eval").co_names)
        return line.name

    def shape_of(self, name):
        return list(self.oracle.values[name].shape)

    def operand_for(self, name):
        """An earlier value or a new input, which broadcasts with `name`."""
        random, shape = self.random, self.shape_of(name)

        def fits(other):
            pairs = zip(reversed(shape), reversed(self.shape_of(other)), strict=False)
            return other != name and all(a == b or 1 in (a, b) for a, b in pairs)

        if (earlier := list(filter(fits, self.pool))) and random.random() < 0.65:
            return random.choice(earlier)
        if random.random() < 0.5:
            shape = [n if random.random() < 0.6 else 1 for n in shape]
            shape = shape[random.randrange(len(shape) + 1) :]
        self.pool.insert(0, self.input(shape))
        return self.pool[0]

    def grow(self):
        random, case = self.random, self.case
        self.pool.append(self.input(self.shape()))
        kinds, weights = zip(*steps.WEIGHTS.items(), strict=True)
        weights = [weight * random.choice([0.2, 1, 1, 3]) for weight in weights]
        for step in random.choices(kinds, weights, k=random.choice([2, 3, 4, 5, 6, 8, 12])):
            source = self.pool[-1] if random.random() < 0.65 else random.choice(self.pool)
            with contextlib.suppress(Unfit):
                self.pool.append(step(self, source))
        read = set().union(*self.reads.values())
        names = [line.name for line in case.lines]
        case.outputs = [n for n in names if n not in read or random.random() < 0.12]
        case.outputs = case.outputs or [self.add("x0.clone()")]
        if random.random() < 0.2:
            self._update_an_input()
        case.inputs = [given for given in case.inputs if given.name in read | {"x0"} | self.updated]
        if random.random() < 0.3:
            self._make_dynamic()
        return case

    def _update_an_input(self):
        target = self.random.choice([given for given in self.case.inputs if not given.below])
        exact = [line.name for line in self.case.lines if line.name not in self.oracle.pushed]
        dtype = self.oracle.values[target.name].dtype
        same_type = [name for name in exact if self.oracle.values[name].dtype == dtype]
        sources = [name for name in same_type if self.shape_of(name) == list(target.shape)]
        sources += [name for name in same_type if self.oracle.values[name].numel() == 1]
        if sources:
            source = self.random.choice(sources)
            if self.shape_of(source) != list(target.shape):
                source = f"{source}.reshape(())"
            method = self.random.choice(["copy_", "add_"])
            self.case.lines.append(Line("_", f"{target.name}.{method}({source}.clone())", "update"))
            self.updated = {target.name}

    def _make_dynamic(self):
        random, case = self.random, self.case
        first = case.inputs[0].shape
        others = [max(2, self.extent()) for _ in first]
        while math.prod(others) > MOST_POINTS:
            others[random.randrange(len(others))] = random.choice(SMALL[1:])
        case.resized = {old: new for old, new in zip(first, others, strict=True) if old > 1}
        if first and random.random() < 0.3:
            case.hints = {
                "x0": {random.randrange(len(first)): random.choice([1, 2, 1 << 20, 1 << 40])}
            }
        elif case.resized and random.random() < 0.4:
            size = random.choice(list(case.resized))
            case.resized, case.unbacked = {size: random.choice([0, 0, 1])}, True


def random_case(random):
    return Grower(random).grow()
