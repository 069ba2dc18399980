"""Random products of halves, as a GPU runs on tensor cores: thin ones, and any attention."""

import contextlib
import math
from dataclasses import dataclass
from unittest import mock

import torch

from fuzz.cases import NAMESPACE

SCORES = (
    "s",
    "s * 0.25",
    "5 * torch.tanh(s / 5)",
    "s + bias",
    "s - (i - j).abs().to(s.dtype) / 8",
    "s * bias[:, :1]",
)
# Each of the last three leaves some rows with no key.
MASKS = (
    "j <= i",
    "(i - j).abs() < 40",
    "i // 32 == j // 32",
    "j < i - 3",
    "bias[0] > 0",
    "i % 5 > 0",
)
READERS = (
    "s.softmax(-1) @ v",
    "s.softmax(-1) @ v",
    "torch.ops.aten._safe_softmax(s, -1) @ v",
    "(s.float().softmax(-1).to(v.dtype) @ v).transpose(0, -2).contiguous()",
    "s.sigmoid() @ v",
    "s.relu() @ v",
    "s.logsumexp(-1)",
    "s.sigmoid().sum(-2)",
    "s.float().log_softmax(-1)[..., 0]",
)
WEIGHTS = (
    "{w}",
    "{w}",
    "{w}.mT.contiguous().mT",
    "{w}.to(x.dtype) * {b}[:, None]",
    "({w} & 15).to(x.dtype) - 8",
    "({w} >> 4).to(x.dtype) * {b}[:, None]",
)
NORMS = (
    "x",
    "x",
    "F.rms_norm(x, x.shape[-1:], gain)",
    "F.layer_norm(x, x.shape[-1:], gain)",
    "x / x.abs().amax(-1, keepdim=True)",
)
EPILOGUES = (
    "y",
    "y + {b}",
    "F.silu(y)",
    "y.float() * {b}",
    "y.flip(-1)",
    "y * {b} + torch.cat(y.chunk(2, -1)[::-1], -1)",
    "y[:, :128] - y[:, :128].unflatten(-1, (-1, 2)).flip(-1).flatten(-2) * 2",
)


@dataclass
class Products:
    """`operands` has each one's shape, and its dtype if that is not the common one."""

    lines: list
    operands: dict
    dtype: str
    gap: int = 0  # after each row
    special: str | None = None  # one element of the first operand
    dynamic: bool = False
    backward: bool = False

    def arguments(self):
        torch.manual_seed(0)
        tensors = []
        for (*shape, length), own in self.operands.values():
            wide = torch.randn(*shape, length + self.gap)
            wide = (wide * 40).int() if own else wide * min(1, 4 * length**-0.5)
            tensors.append(wide.to(getattr(torch, own or self.dtype))[..., :length])
        if self.special:
            tensors[0][(-1,) * tensors[0].dim()] = float(self.special)
        return tensors

    def run(self, device):
        """Raises if it misses the bound. Gives the `Compiled`."""
        import harness  # asks CUDA for its devices, which must follow a fork

        from mlirfuse.frontend.partition import nested_products
        from mlirfuse.frontend.stand_ins import standing_in_for_a_gpu

        torch._dynamo.reset()
        namespace = {**NAMESPACE, "inf": math.inf}
        exec("\n    ".join([f"def fn({', '.join(self.operands)}):", *self.lines]), namespace)
        compiled = harness.Compiled(namespace["fn"], device, dynamic=self.dynamic)
        fns = [compiled, namespace["fn"]]
        ours, eager = map(harness.with_gradients, fns) if self.backward else fns
        arguments = harness.on(device, self.arguments())
        wide = [each.double() if each.is_floating_point() else each for each in arguments]
        with (
            mock.patch.object(nested_products, "FEWEST_ELEMENTS", 1 << 10),
            standing_in_for_a_gpu() if device == "emulator" else contextlib.nullcontext(),
        ):
            results = ours(*arguments), eager(*arguments), eager(*wide)
        for each in zip(*results, strict=True) if type(results[0]) is tuple else [results]:
            harness.assert_as_accurate(*each)
        return compiled

    def script(self, device):
        return f"from fuzz.products import Products\n{self!r}.run({device!r})\n"


def _case(random, lines, operands, *, backward=False):
    special = None if backward else random.choice([None] * 4 + ["inf", "-inf", "nan"])
    dtype, gap = random.choice(["bfloat16", "float16"]), random.choice([0, 0, 0, 1, 8])
    return Products(lines, operands, dtype, gap, special, random.random() < 0.2, backward)


def attention(random):
    choice = random.choice
    rows, keys = choice([3, 16, 49, 70, 130]), choice([33, 64, 100, 192, 257, 600])
    batch, depth = choice([(), (2,), (2, 2)]), choice([8, 16, 19, 32, 40, 64])
    shared = choice([batch, batch, (1,) * len(batch)])
    shapes = {
        "q": (*batch, rows, depth),
        "k": (*shared, keys, depth),
        "v": (*shared, keys, choice([depth, depth, 8, 21, 48])),
        "bias": (rows, keys),
    }
    backward = random.random() < 0.3
    masks = MASKS[:1] + MASKS[4:] if backward else MASKS  # a skipped tile spreads no row's NaN
    lines = [
        "s = q @ k.mT",
        "i, j = (torch.arange(n, device=s.device) for n in s.shape[-2:])",
        "i = i[:, None]",
        f"s = {choice(SCORES)}",
        *[f"s = s.where({choice(masks)}, -inf)"] * choice([0, 1, 1]),
        f"return {choice(READERS)} + 0 * (v.sum() + bias.sum()).nan_to_num()",
    ]
    operands = {name: (shape, None) for name, shape in shapes.items()}
    return _case(random, lines, operands, backward=backward)


def thin(random):
    choice = random.choice
    rows, depth, form = choice([1, 1, 2, 8, 9, 31]), choice([256, 333, 512, 1056]), choice(WEIGHTS)
    stored = choice(["uint8", "int8"]) if "x.dtype" in form else None
    operands = {"x": ((rows, depth), None), "gain": ((depth,), None)}
    lines, count = [f"h = {choice(NORMS)}"], choice([1, 2, 3])
    for number in range(count):
        w, b, width = f"w{number}", f"b{number}", choice([128, 128, 131, 200])
        operands |= {w: ((width, depth), stored), b: ((width,), None)}
        lines.append(f"y = F.linear(h, {form.format(w=w, b=b)})")
        lines.append(f"y{number} = {choice(EPILOGUES).format(b=b)}")
    return _case(random, [*lines, f"return {''.join(f'y{n}, ' for n in range(count))}"], operands)


KINDS = {"attention": attention, "thin": thin}
