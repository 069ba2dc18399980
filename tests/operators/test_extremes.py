"""Every pointwise operator on zeros, denormals, huge numbers, infinities and NaN."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICES, Compiled, on

pytestmark = [pytest.mark.parametrize("device", DEVICES), pytest.mark.sliced]

SIZES = [0, 1e-40, 1e-20, 1e-6, 0.5, 1, 2, 2.5, 3, 19, 89, 200, 1e5, 1e20, 3e38, math.inf]
# Work that ends in a half type may flush denormals, such as 1e-40, exp(-89) and 1 / 3e38.
FLUSHED_FOR_HALVES = [1e-40, 89, 3e38]


def extremes(dtype):
    sizes = [size for size in SIZES if dtype.itemsize > 2 or size not in FLUSHED_FOR_HALVES]
    return torch.tensor([*sizes, *(-size for size in sizes), math.nan]).to(dtype)


def named(module, names):
    return {name: getattr(module, name) for name in names.split()}


UNARY = {
    "elementary": named(
        torch,
        "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt erf erfc sin cos tan asin acos atan "
        "sinh cosh tanh asinh acosh atanh reciprocal sigmoid",
    ),
    "piecewise": named(
        torch,
        "abs sign signbit floor ceil trunc round frac isnan isinf isfinite isposinf isneginf "
        "nan_to_num deg2rad logit logical_not square",
    ),
    "activations": named(
        F,
        "relu relu6 silu leaky_relu elu selu celu softplus softsign mish logsigmoid hardtanh "
        "hardsigmoid hardswish hardshrink softshrink",
    ),
    "with itself": {
        name: lambda x, operator=operator: operator(x, x)
        for name, operator in named(torch, "eq ne lt le gt ge sub div remainder fmax").items()
    },
    "powers": {str(p): lambda x, p=p: x**p for p in (0, 2, 3, 0.5, -0.5, -1, -2, 2.5, 5, -3)},
}
BINARY = named(
    torch,
    "div floor_divide remainder fmod pow atan2 hypot copysign fmax fmin logaddexp "
    "xlogy heaviside logical_xor",
)


def assert_near_eager(operators, operands, device):
    """Within a few ulp of eager's result or of float64's, element by element."""

    def fn(*operands):
        return [operator(*operands) for operator in operators.values()]

    compiled, operands, faults = Compiled(fn, device), on(device, operands), {}
    results = compiled(*operands), fn(*operands), fn(*(x.double() for x in operands))
    for name, got, eager, exact in zip(operators, *results, strict=True):
        limits = torch.finfo(operands[0].dtype)
        rtol = limits.eps * (8 if limits.bits == 32 else 1)
        near = torch.zeros_like(got, dtype=torch.bool)
        for reference in (eager, exact.to(got.dtype)):
            near |= torch.isclose(got.double(), reference.double(), rtol, limits.tiny, True)
        if not near.all():
            faults[name] = [t[~near][:3].tolist() for t in (*operands, got, eager)]
    assert not faults, "\n".join(map(str, faults.items()))
    assert not compiled.fallbacks


@pytest.mark.sliced(most=3)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("group", UNARY)
def test_unary(device, group, dtype):
    assert_near_eager(UNARY[group], [extremes(dtype)], device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_binary(device, dtype):
    a, b = torch.cartesian_prod(extremes(dtype), extremes(dtype)).t().contiguous()
    assert_near_eager(BINARY, [a, b], device)


def test_reductions(device):
    operators = named(torch, "sum amax amin logsumexp nansum count_nonzero any softmax log_softmax")
    operators |= named(torch, "cumsum logcumsumexp argmax")
    rows = torch.cartesian_prod(*[torch.tensor([0, -1, 200, math.inf, -math.inf, math.nan])] * 3)

    def fn(x):
        norms = [torch.linalg.vector_norm(x, order, 1) for order in (0, 1, 2, 3, -1, math.inf)]
        return [operator(x, 1) for operator in operators.values()] + norms + [x.var(1), x.prod(1)]

    (rows,) = on(device, (rows,))
    torch.testing.assert_close(Compiled(fn, device)(rows), fn(rows), equal_nan=True)
