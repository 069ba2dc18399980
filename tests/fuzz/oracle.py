"""What a graph must give: eager's very values where order cannot matter, and a bound elsewhere."""

import torch

from fuzz.cases import NAMESPACE

# Each value that may be rounded differently is pushed up, down and both ways in float64.
PUSHES = (1, -1, 0)
PUSH_IN_ULP = 4
# The distance that the pushes move a result, times this, is how far it may be from eager.
SAFETY = 8
LARGEST_VALUE = 1 << 22  # whole numbers add exactly in float32 until four times this
MOST_ELEMENTS = 1 << 19


class Unfit(Exception):  # noqa: N818 - an answer, not an error
    """Eager refuses the line, or its result depends too much on rounding to be checked."""


def _finite(tensor):
    return tensor.double().nan_to_num(0, 0, 0)


def _magnitude(tensor):
    """An int64 tensor may be an index."""
    return (tensor if tensor.dtype == torch.int64 else _finite(tensor)).abs()


def _largest(tensor):
    return _finite(tensor).abs().max().item() if tensor.numel() else 0


def _widened(tensor):
    return tensor.double() if tensor.is_floating_point() else tensor


def _same(a, b):
    return (a == b) | ((a != a) & (b != b))


class Oracle:
    def __init__(self):
        self.values, self.pushed, self.tolerances = {}, {}, {}
        self.generator = torch.Generator().manual_seed(0)

    def give(self, name, tensor):
        self.values[name] = tensor

    def add(self, line):
        """The kinds of line:

        exact: continuous, and exact on exact operands.
        sum: the same, if no partial sum is rounded.
        step: not continuous, so its operands must be exact.
        rounded: continuous, and free to differ in the last places.
        """
        code = compile(line.text, "<line>", "eval")
        operands = {name: self.values[name] for name in code.co_names if name in self.values}
        rounded = line.kind == "rounded" or not self.pushed.keys().isdisjoint(operands)
        if rounded and line.kind == "step":
            raise Unfit(line.text)
        try:
            value = eval(code, {**NAMESPACE, **operands})
        except (RuntimeError, IndexError, TypeError, ValueError, ZeroDivisionError) as error:
            raise Unfit(line.text) from error
        if value.numel() > MOST_ELEMENTS or value.dim() > 5 or _largest(value) > LARGEST_VALUE:
            raise Unfit(line.text)
        if rounded:
            self._push(line.name, code, operands, value)
        elif line.kind == "sum" and value.is_floating_point():
            wide = {name: _widened(tensor) for name, tensor in operands.items()}
            magnitudes = {name: _magnitude(tensor) for name, tensor in operands.items()}
            exact, bound = (eval(code, {**NAMESPACE, **given}) for given in (wide, magnitudes))
            if _largest(bound) > LARGEST_VALUE or not _same(exact.to(value.dtype), value).all():
                raise Unfit(line.text)
        self.values[line.name] = value

    def _push(self, name, code, operands, value):
        if not value.is_floating_point():
            raise Unfit(name)
        finite, trials = value.isfinite(), []
        for number, push in enumerate(PUSHES):
            given = {
                n: self.pushed[n][number] if n in self.pushed else _widened(t)
                for n, t in operands.items()
            }
            trial = eval(code, {**NAMESPACE, **given}).double()
            if not torch.where(finite, trial.isfinite(), _same(trial, value)).all():
                raise Unfit(name)
            ulp = torch.finfo(value.dtype).eps * (PUSH_IN_ULP if value.itemsize > 2 else 0.25)
            sign = push or torch.randint(2, trial.shape, generator=self.generator) * 2 - 1
            trials.append(trial + ulp * max(_largest(trial), 2**-6) * sign)
        self.pushed[name] = trials
        self.tolerances[name] = SAFETY * max(_largest(trial - value) for trial in trials)

    def compare(self, name, got):
        expected = self.values[name]
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape), name
        torch.testing.assert_close(
            got.cpu(),
            expected,
            rtol=0,
            atol=self.tolerances.get(name, 0),
            equal_nan=True,
            msg=lambda text: f"{name}: {text}",
        )
