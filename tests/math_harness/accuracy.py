"""Samples, reference values and errors in ulp."""

import itertools

import numpy as np
import torch

NUMPY_TYPES = {"f32": np.float32, "f64": np.float64}


def _through_torch(function):
    return lambda x: function(torch.from_numpy(x.astype(np.float64))).numpy()


# For each op: its reference, and the interval where its approximation does the most work.
FUNCTIONS = {
    "math.exp": (np.exp, -105, 90),
    "math.exp2": (np.exp2, -152, 130),
    "math.expm1": (np.expm1, -20, 90),
    "math.log": (np.log, 0.25, 4),
    "math.log2": (np.log2, 0.25, 4),
    "math.log10": (np.log10, 0.25, 4),
    "math.log1p": (np.log1p, -1, 3),
    "math.powf": (np.power, 0, 4),
    "math.tanh": (np.tanh, -10, 10),
    "math.erf": (_through_torch(torch.erf), -4.5, 4.5),
    "math.erfc": (_through_torch(torch.erfc), -4, 11),
    "math.sin": (np.sin, -2e5, 2e5),
    "math.cos": (np.cos, -2e5, 2e5),
    "math.tan": (np.tan, -2e5, 2e5),
    "math.asin": (np.arcsin, -1, 1),
    "math.acos": (np.arccos, -1, 1),
    "math.atan": (np.arctan, -4, 4),
    "math.atan2": (np.arctan2, -4, 4),
    "math.sinh": (np.sinh, -90, 90),
    "math.cosh": (np.cosh, -90, 90),
    "math.asinh": (np.arcsinh, -4, 4),
    "math.acosh": (np.arccosh, 1, 4),
    "math.atanh": (np.arctanh, -1, 1),
    "math.cbrt": (np.cbrt, -8, 8),
    "math.sqrt": (np.sqrt, 0, 4),
    "math.rsqrt": (lambda x: 1 / np.sqrt(x), 0, 4),
    "arith.divf": (np.divide, -4, 4),
    "arith.remf": (np.fmod, -100, 100),
    "arith.maximumf": (np.maximum, -4, 4),
    "arith.minimumf": (np.minimum, -4, 4),
}
BINARY = {op for op in FUNCTIONS if op.startswith("arith.")} | {"math.powf", "math.atan2"}
# A coarse exponential rounds its exponent, so its error grows with it. This far is measured.
COARSE_EXPONENT = 16


def special_values(dtype):
    info = np.finfo(NUMPY_TYPES[dtype])
    edges = [0, info.smallest_subnormal, info.tiny, info.max, np.inf, np.nan]
    sizes = np.array([*edges, 0.5, 1, 2, 2.5, 3, 1000, 2**23 + 1, 2**24, 1e9], NUMPY_TYPES[dtype])
    return np.concatenate([sizes, -sizes])


def special_operands(op, dtype):
    """Every special value, or every pair of them."""
    rows = itertools.product(special_values(dtype), repeat=2 if op in BINARY else 1)
    return [np.array(column) for column in zip(*rows, strict=True)]


def _spread(random, op, dtype, count):
    """A quarter each: any bits, the op's interval, sizes from 2**-12 to 16, and close to 1."""
    kind, share = NUMPY_TYPES[dtype], count // 4
    _, low, high = FUNCTIONS[op]
    stretch = 8 if (op, dtype) == ("math.exp", "f64") else 1
    signs = random.choice([-1, 1], share)
    parts = [
        np.frombuffer(random.bytes(share * kind().nbytes), kind),
        random.uniform(low * stretch, high * stretch, share),
        signs * np.exp2(random.uniform(-12, 4, share)),
        1 + signs * np.exp2(random.uniform(-24, 0, share)),
    ]
    return np.concatenate([part.astype(kind) for part in parts])


@np.errstate(all="ignore")
def samples(op, dtype, count, coarse=False):
    """The op's operands. Coarse ones leave out what a coarse result need not get right."""
    random = np.random.default_rng(0)
    operands = [_spread(random, op, dtype, count)]
    if op in BINARY:
        operands.append(random.permutation(_spread(random, op, dtype, count)))
    if op == "math.powf":  # every other result is aimed at the finite range
        aimed = random.uniform(-150, 128, count // 2) / np.log2(operands[0][::2])
        operands[1][::2] = aimed
    operands = [
        np.concatenate(pair) for pair in zip(operands, special_operands(op, dtype), strict=True)
    ]
    if not coarse:
        return operands
    tiny = np.finfo(NUMPY_TYPES[dtype]).tiny
    wanted = np.all([~((x != 0) & (abs(x) < tiny)) for x in operands], axis=0)
    if op == "arith.divf":  # the divisor's reciprocal would be denormal
        wanted &= ~(np.isfinite(operands[1]) & (abs(operands[1]) > 1 / tiny))
    if op in ("math.exp", "math.powf"):
        exponent = abs(np.log2(abs(reference(op, operands))))
        wanted &= ~((exponent > COARSE_EXPONENT) & (exponent < 160))
    return [x[wanted] for x in operands]


@np.errstate(all="ignore")
def reference(op, operands):
    """In f64 for f32, and in long double for f64."""
    wider = np.float64 if operands[0].dtype == np.float32 else np.longdouble
    return FUNCTIONS[op][0](*(x.astype(wider) for x in operands))


@np.errstate(all="ignore")
def ulp_errors(result, exact, coarse=False):
    """Infinite where a NaN or an infinity is wrong. Coarse results may flush the lowest binade."""
    info = np.finfo(result.dtype)
    rounded = exact.astype(result.dtype)
    _, exponent = np.frexp(np.maximum(abs(exact), info.tiny))
    errors = abs(result - exact) / np.ldexp(np.ones_like(exact), exponent - 1 - info.nmant)
    same = (result == rounded) | (np.isnan(result) & np.isnan(rounded))
    finite = np.isfinite(result) & np.isfinite(rounded)
    errors = np.where(finite, errors, np.where(same, 0, np.inf))
    return np.where(coarse & (result == 0) & (abs(exact) < 2 * info.tiny), 0, errors)
