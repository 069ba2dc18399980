"""Random programs with effects: updates through views, shared arguments, gradients, deep chains.

Every value is a square of small whole numbers, so eager's answer is exact and is the oracle.
"""

import contextlib
from dataclasses import dataclass, field

import torch
from torch._functorch import config
from torch.utils.checkpoint import checkpoint

from fuzz.cases import NAMESPACE
from fuzz.oracle import LARGEST_VALUE, Unfit

ARGUMENTS = ("a", "b", "c")
VIEWS = (
    "{x}.t()",
    "{x}[None][0]",
    "{x}.detach()",
    "{x}.as_strided({x}.shape, {x}.stride()[::-1])",
    "{x}.view(torch.int32).t().view(torch.float32)",
    "torch.view_as_real(torch.view_as_complex({x}.unflatten(1, (-1, 2)))).flatten(1).t()",
)
VALUES = (
    "{x}.clone()",
    "{x} + 1",
    "{x} - {y}",
    "{x} * {y}",
    "{x} * {y}.clone()",
    "{x} * ({y} + 1)",
    "{x}.flip(0) + {y}",
    "{x} + {y}[0]",
    "{x} + {y}.sum(1, True)",
    "{x} @ {y}.sign()",
    "{x}.slice_scatter({y}[:2], 0, 1, 3)",
    "{x}.index_copy(1, torch.arange(1, 3, device=w.device), {y}[:, :2])",
)
TRAINING = (
    "F.dropout({x}, 0.5)",
    "{x} * torch.randint_like({y}, 3)",
    "checkpoint(lambda x, y: F.dropout(x * y, 0.5), {x} + 0, w + 0, use_reentrant=False)",
)
PARTS = ("", "", "", "[1:]", "[:, ::2]", "[-1]", ".diagonal()", "[1:, :4]", ".t()[2]", "[2:][:, 1]")
# The operand is new memory, since eager's own kernels race on operands that partly overlap.
UPDATES = (
    "{x}{part}.copy_({y}{part} * 2)",
    "{x}{part}.add_({y}{part} + 1)",
    "{x}{part}.neg_()",
    "{x}[0].copy_({y}[1] + 0)",
    "{x}{part}.index_copy_(0, torch.arange(2, device=w.device) * 2, {y}{part}[:2] + 1)",
    "{x}{part}.index_add_(0, torch.arange(3, device=w.device) // 2, {y}{part}[:3].clone())",
    "{x}{part}.index_put_((torch.arange(1, 3, device=w.device),), {y}{part}[:2] * 2)",
    "{x}.scatter_(1, {y}.argmax(1, True), 2.0)",
    "(torch.ops.fuzz.add_row_({x}, {y}.sum(0)), {x})[1]",
)
# Each permutes or mixes elements in a way that doesn't fold into the next one's index.
STAGES = (
    "{x}.t().reshape({k}, -1).t().reshape({x}.shape) + 1",
    "{x}.reshape({k}, -1).t().reshape({x}.shape)",
    "{x}.reshape(-1, {k}, 2).transpose(1, 2).reshape({x}.shape)",
    "{x}.flatten().roll({k}).view({x}.shape).t()",
    "torch.stack([(p := {x}.reshape(-1, 2, {k}))[:, 0] + p[:, 1], p[:, 0] - p[:, 1]], 1)"
    ".view({x}.shape) % 7",
)


@torch.library.custom_op("fuzz::add_row_", mutates_args={"x"})
def add_row_(x: torch.Tensor, row: torch.Tensor) -> None:
    x[1] += row


@dataclass(frozen=True)
class Call:
    """Each of `places` is an argument's buffer, first row and first column."""

    size: int
    places: tuple
    pitch: int = 1  # a buffer's row has so many times `size` elements


@dataclass
class Program:
    """With a `budget` for activation memory, it has a weight `w`, whose gradient is checked."""

    lines: list = field(default_factory=list)
    outputs: list = field(default_factory=list)
    calls: list = field(default_factory=list)
    dynamic: bool = False
    budget: float | None = None

    def function(self):
        head = f"def program({', '.join(ARGUMENTS)}, w):"
        namespace = {**NAMESPACE, "checkpoint": checkpoint}
        exec("\n    ".join([head, *self.lines, f"return [{', '.join(self.outputs)}]"]), namespace)
        return namespace["program"]

    def effects(self, fn, call, device="cpu"):
        """The results, all of the buffers afterwards, and the gradient."""
        torch.manual_seed(call.size)
        n, place = call.size, "cuda" if device == "cuda" else "cpu"
        *buffers, w = (
            torch.randint(-3, 4, (3 * n, call.pitch * n)).float().to(place) for _ in range(4)
        )
        w = w[:n, :n].clone().requires_grad_(self.budget is not None)
        results = fn(*(buffers[b][r : r + n, c : c + n] for b, r, c in call.places), w)
        if differentiable := [result for result in results if result.requires_grad]:
            sum(result.sum() for result in differentiable).backward()
        return [*results, *buffers, torch.zeros_like(w) if w.grad is None else w.grad]

    def expected(self, call, device="cpu"):
        try:
            effects = self.effects(self.function(), call, device)
        except RuntimeError as error:
            raise Unfit(self.lines) from error
        if any(effect.abs().max() > LARGEST_VALUE >> 6 for effect in effects):
            raise Unfit(self.lines)
        return effects

    def run(self, device):
        """Raises if any effect differs. Gives the `Compiled`."""
        from harness import Compiled  # asks CUDA for its devices, which must follow a fork

        torch._dynamo.reset()
        compiled = Compiled(self.function(), device, dynamic=self.dynamic, eager_random=True)
        with config.patch(activation_memory_budget=1.0 if self.budget is None else self.budget):
            for call in self.calls:
                with contextlib.suppress(Unfit):
                    expected = self.expected(call, device)
                    torch.testing.assert_close(
                        self.effects(compiled, call, device),
                        expected,
                        rtol=0,
                        atol=0,
                        msg=lambda text, call=call: f"{call}: {text}",
                    )
        return compiled

    def script(self, device):
        return f"from fuzz.programs import Call, Program\n{self!r}.run({device!r})\n"


def _random_call(random, size, pitch, shared):
    def place(own):
        if not shared:
            return own, 0, 0
        column = random.choice([0, 2, size]) if pitch > 1 else 0
        return random.choice([0, 0, own]), random.choice([0, 1, 2, size, 2 * size]), column

    return Call(size, tuple(map(place, range(len(ARGUMENTS)))), pitch)


def _grown(random, program, weights, length):
    """Adds lines of the forms in `weights`, and keeps those that eager accepts."""
    names = [*ARGUMENTS, *["w"] * 2 * (program.budget is not None)]
    separate = _random_call(random, program.calls[0].size, program.calls[0].pitch, shared=False)
    for number, forms in enumerate(random.choices(list(weights), weights.values(), k=length)):
        x, y = (random.choice(names[-3:] if random.random() < 0.4 else names) for _ in range(2))
        x = random.choice(ARGUMENTS) if forms is UPDATES and random.random() < 0.5 else x
        text = random.choice(forms).format(x=x, y=y, part=random.choice(PARTS))
        program.lines.append(f"v{number} = {text}")
        program.outputs.append(f"v{number} * 1")  # eager may not drop a draw, so nor may we
        try:
            program.expected(separate)
        except Unfit:
            del program.lines[-1], program.outputs[-1]
            continue
        names += [f"v{number}"] * (forms is not UPDATES)
        if forms is not TRAINING and random.random() < 0.6:
            del program.outputs[-1]
    program.outputs.append(f"{names[-1]} * 1")
    return program


def with_updates(random):
    """Its arguments share memory in some calls and not in others."""
    dynamic, size, pitch = random.random() < 0.3, random.choice([6, 20, 48]), random.choice([1, 2])
    sizes = [size + 2 * dynamic * number for number in range(4)]
    calls = [_random_call(random, n, pitch, shared=random.random() < 0.6) for n in sizes]
    weights = {VIEWS: 3, VALUES: 4, UPDATES: 3}
    return _grown(random, Program(calls=calls, dynamic=dynamic), weights, random.choice([3, 6, 10]))


def with_gradients(random):
    size, pitch = random.choice([6, 20]), random.choice([1, 1, 2])
    calls = [_random_call(random, size, pitch, shared) for shared in (False, True)]
    budget = random.choice([1.0, 1.0, 0.3, 0.0])
    program = Program(calls=calls, dynamic=random.random() < 0.2, budget=budget)
    weights = {VIEWS: 2, VALUES: 6, TRAINING: 1, UPDATES: 3}
    return _grown(random, program, weights, random.choice([5, 8, 12]))


def with_deep_views(random):
    size, depth = random.choice([12, 30, 32]), random.choice([8, 16, 40])
    stages = random.sample(STAGES, random.choice([1, 1, 2, len(STAGES)]))
    factors = [k for k in range(2, 17) if size * size % (2 * k) == 0]
    lines = [
        f"a = {random.choice(stages).format(x='a', k=random.choice(factors))}" for _ in range(depth)
    ]
    return Program(lines, ["a * 1"], [_random_call(random, size, 1, shared=False)])


KINDS = {"updates": with_updates, "gradients": with_gradients, "views": with_deep_views}
