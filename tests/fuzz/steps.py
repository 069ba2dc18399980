"""The ways to grow a graph. Each takes the grower and a value's name, and gives a new name."""

from fuzz.oracle import Unfit

LAYOUTS = {"step": (1, 1, 1, 2, 3), "gap": (0, 0, 1, 3, 4, 8), "offset": (0, 1, 2, 3, 4, 8)}


def _axis(g, x):
    if not g.shape_of(x):
        raise Unfit(x)
    rank = len(g.shape_of(x))
    return rank - 1 if g.random.random() < 0.3 else g.random.randrange(rank)


def _axes(g, x):
    return tuple(sorted({_axis(g, x) for _ in range(g.random.choice([1, 1, 1, 2, 3]))}))


def _floating(g, x):
    return x if g.oracle.values[x].is_floating_point() else g.add(f"{x}.float()", "step")


def permute(g, x):
    order = list(range(len(g.shape_of(x))))
    g.random.shuffle(order)
    return g.add(f"{x}.permute({order}){g.random.choice(['', '', '.contiguous()'])}")


def reshape(g, x):
    axis, shape = _axis(g, x), g.shape_of(x)
    factor = g.random.choice([n for n in (1, 2, 3, 4, 5, 8, 16, 32) if shape[axis] % n == 0])
    split = g.random.choice([(factor, -1), (-1, factor)])
    forms = [
        f"{x}.flatten({max(0, axis - 1)}, {axis})",
        f"{x}.flatten()",
        f"{x}.unflatten({axis}, {split})",
        f"{x}.unflatten({axis}, {split})",
        f"{x}.reshape({split})",
        f"{x}.reshape({x}.shape[::-1])",
        f"{x}.unsqueeze({axis})",
        f"{x}.squeeze({axis})",
    ]
    return g.add(g.random.choice(forms))


def cut(g, x):
    axis, choice = _axis(g, x), g.random.choice
    before = ":, " * axis
    forms = [
        f"{x}[{before}{choice(['', 1, 2, 3, 4, -3])}:{choice(['', '', -1, -2, 5, 64])}]",
        f"{x}[{before}{choice(['', 1])}::{choice([2, 3])}]",
        f"{x}[{before}{choice([0, 1, -1])}]",
        f"{x}.chunk(2, {axis})[{choice([0, 1])}]",
        f"{x}.diagonal({choice([0, 1, -1])}, {axis}, {_axis(g, x)})",
    ]
    return g.add(choice(forms))


def rearrange(g, x):
    axis, rank, choice = _axis(g, x), len(g.shape_of(x)), g.random.choice
    expanded, repeats = [-1] * rank, [1] * rank
    expanded.insert(axis, choice([2, 3, 8, 33]))
    repeats[axis] = choice([2, 3])
    forms = [
        f"{x}.unsqueeze({axis}).expand({expanded})",
        f"{x}.flip({_axes(g, x)})",
        f"{x}.roll({choice([1, -2, 5])}, {axis})",
        f"{x}.repeat({repeats})",
        f"{x}.{choice(['tril', 'triu'])}({choice([0, 1, -2])})",
    ]
    return g.add(choice(forms))


def join(g, x):
    axis, shape, choice = _axis(g, x), g.shape_of(x), g.random.choice
    if g.random.random() < 0.4:
        widths = [choice([0, 0, 1, 2, 4, -1]) for _ in range(2 * (len(shape) - axis))]
        return g.add(f"F.pad({x}, {widths}, value={choice([0, 1])})")
    others = [name for name in g.pool if g.shape_of(name) == shape]
    if g.random.random() < 0.3:
        shape[axis] = choice([0, 1, 3, 4, 16])
        return g.add(f"torch.cat([{g.input(shape)}, {x}], {axis})")
    parts = ", ".join([x, *g.random.choices(others, k=choice([1, 1, 2]))])
    return g.add(f"torch.{choice(['cat', 'cat', 'stack'])}([{parts}], {axis})")


def pieces(g, x):
    """Two pieces that together match `x`, and often meet at the edge of a vector."""
    axis, shape = _axis(g, x), g.shape_of(x)
    unit = g.random.choice([1, 4, 16, 64])
    first = g.random.randint(0, shape[axis]) // unit * unit
    a, b = ([*shape[:axis], n, *shape[axis + 1 :]] for n in (first, shape[axis] - first))
    if g.random.random() < 0.5:
        return binary(g, x, g.add(f"torch.cat([{g.input(a)}, {g.input(b)}], {axis})"))
    widths = [0, 0] * (len(shape) - 1 - axis) + g.random.sample([first, 0], 2)
    return binary(g, x, g.add(f"F.pad({g.input(b)}, {widths})"))


def gather(g, x):
    axis, shape = _axis(g, x), g.shape_of(x)
    if not (below := shape[axis]):
        raise Unfit(x)
    shape[axis] = g.random.choice([1, 3, 8, 33, below])
    if g.random.random() < 0.5 or shape[axis] > below:
        return g.add(f"{x}.index_select({axis}, {g.input([shape[axis]], 'int64', below)})")
    return g.add(f"{x}.gather({axis}, {g.input(shape, 'int64', below)})")


def scatter(g, x):
    """Into `x`, with values that often meet, or into zeros, with `x` as the values."""
    axis, shape, choice = _axis(g, x), g.shape_of(x), g.random.choice
    if not (below := shape[axis]):
        raise Unfit(x)
    if g.random.random() < 0.4:
        below = choice([1, 3, 17])
        values, x = x, f"{x}.new_zeros({[*shape[:axis], below, *shape[axis + 1 :]]})"
    else:
        shape[axis] = choice([1, 3, 33, 2 * below])
        values = f"{g.input(shape)}.to({x}.dtype)"
    slices, elements = (g.input(own, "int64", below) for own in ([shape[axis]], shape))
    reduction = f"'{choice(['amax', 'amin'])}', include_self={choice([True, False])}"
    forms = [
        (f"{x}.index_add({axis}, {slices}, {values})", "sum"),
        (f"{x}.scatter_add({axis}, {elements}, {values})", "sum"),
        (f"torch.ops.aten.index_put({x}, [{'None, ' * axis}{slices}], {values}, True)", "sum"),
        (f"{x}.scatter_reduce({axis}, {elements}, {values}, {reduction})", "exact"),
        (f"{x}.index_fill({axis}, {slices}, 1)", "exact"),
        (f"{x}.scatter({axis}, {elements}, 0)", "exact"),
    ]
    return g.add(*choice(forms))


def segments(g, x):
    if not (shape := g.shape_of(x := _floating(g, x))):
        raise Unfit(x)
    choice = g.random.choice
    offsets = f"{g.input([choice([2, 5, 40])], 'int64', shape[0] + 1)}.sort()[0]"
    reduction, kind = choice([("sum", "sum"), ("max", "exact"), ("min", "exact")])
    settings = f"offsets={offsets}.clamp(max={x}.shape[0]), initial={choice([None, 1])}"
    return g.add(f"torch.segment_reduce({x}, '{reduction}', {settings})", kind)


def through_a_mask(g, x):
    """The mask is a pattern, so that the count of what it chooses follows from the shape."""
    axis, period = _axis(g, x), g.random.choice([2, 3, 40])
    mask = f"torch.arange({x}.shape[{axis}], device={x}.device) % {period} == 0"
    values = f"{x}[{':, ' * axis}::{period}].flip({axis})"
    arguments = f"{x}, [{'None, ' * axis}{mask}], {values}, {g.random.choice([True, False])}"
    return g.add(f"torch.ops.aten.index_put({arguments})")


def histogram(g, x):
    limits = g.random.choice(["", "", ", -2, 3"])
    return g.add(f"{x}.float().histc({g.random.choice([1, 7, 64])}{limits})", "step")


def rank(g, x):
    axis, choice = _axis(g, x), g.random.choice
    forms = [
        f"{x}.sort(dim={axis}, descending={choice([True, False])}, stable=True)[{choice([0, 1])}]",
        f"{x}.topk({choice([1, 2, 8, 9, 40])}, {axis}, {choice([True, False])})[0]",
        f"{x}.median({axis})[{choice([0, 1])}]",
        f"torch.searchsorted({x}.sort(dim=-1, stable=True)[0].contiguous(), {x}.contiguous())",
    ]
    return g.add(choice(forms), "step")


def window(g, x):
    if len(g.shape_of(x := _floating(g, x))) < 2:
        raise Unfit(x)
    image, choice = f"{x}.reshape(1, -1, *{x}.shape[-2:])", g.random.choice
    size, stride, padding, ceils = choice([2, 3]), choice([1, 2]), choice([0, 1]), choice([0, 1])
    geometry = f"{size}, {stride}, {padding}, ceil_mode={bool(ceils)}"
    patches = f"{size}, {choice([1, 2])}, {padding}, {stride}"
    forms = [
        (f"F.max_pool2d({image}, {geometry})", "exact"),
        (f"F.max_pool2d({image}, {size}, {stride}, {padding}, 2, {bool(ceils)})", "exact"),
        (f"F.adaptive_max_pool2d({image}, {(choice([1, 2, 5]), choice([1, 4, 7]))})", "exact"),
        (f"F.avg_pool2d({image}, {geometry})", "rounded"),
        (f"F.fold(F.unfold({image}, {patches}), {x}.shape[-2:], {patches})", "sum"),
    ]
    return g.add(*choice(forms))


def _matrix(g, rows, columns, batch=()):
    return g.input([*batch, rows, columns], "float32")


def product(g, x):
    if not (shape := g.shape_of(x)):
        raise Unfit(x)
    x, other = g.add(f"{x}.float()", "step"), g.random.choice([1, 3, 17, 64, 130])
    batch = shape[:-2] if g.random.random() < 0.5 else ()
    g.pool.append(y := g.add(f"{x} @ {_matrix(g, shape[-1], other, batch)}", "sum"))
    return g.random.choice([reduce, dependent, unary, binary])(g, y)


def attention(g, x):
    """A mask may leave a row nothing. The values are finite, as what it rules out is not read."""
    if len(shape := g.shape_of(x)) < 2:
        raise Unfit(x)
    x, length, choice = (
        g.add(f"{x}.float()", "step"),
        g.random.choice([5, 64, 130]),
        g.random.choice,
    )
    scores = g.add(f"{x} @ {_matrix(g, shape[-1], length, shape[:-2])}", "sum")
    ones = f"{scores}.new_ones({scores}.shape[-2:], dtype=torch.bool)"
    band = choice(
        [f".tril({choice([0, -2, 7])})", f".triu({choice([0, -9, 3])})", ".tril().triu(-20)"]
    )
    masked = f"({scores} / 64).masked_fill(~{ones}{band}, -torch.inf)"
    weights = g.add(choice([f"{masked}.softmax(-1)", f"{masked}.clamp(max=2).exp()"]), "rounded")
    values = _matrix(g, length, choice([3, 32]), shape[:-2])
    return g.add(f"{weights} @ {values}.nan_to_num(0, 1, 1)", "rounded")


def unary(g, x):
    dtype = g.random.choice(["float()", "float()", "double()", "half()", "bfloat16()"])
    exact = [f"-{x}", f"{x}.abs()", f"{x} * 2", f"{x} + 1", f"{x}.relu()", f"{x}.clamp(-2, 3)"]
    stepped = [f"{x} > 0", f"{x}.{dtype}", f"{x}.nan_to_num(0, 3, -3).long()", f"{x}.isnan()"]
    if g.random.random() < 0.25:
        return g.add(g.random.choice(stepped), "step")
    return g.add(g.random.choice([*exact, f"{x} * {x}"]))


def smooth(g, x):
    x = _floating(g, x)
    forms = [
        "{}.tanh()",
        "{}.sigmoid()",
        "{}.clamp(max=4).exp()",
        "({}.abs() + 1).rsqrt()",
        "{} / 3",
    ]
    return g.add(g.random.choice(forms).format(x), "rounded")


def binary(g, x, y=None):
    x, y = g.random.sample([x, y or g.operand_for(x)], 2)
    if g.random.random() < 0.15:
        forms = [f"torch.where({x} > {y}, {x}, {y} + 1)", f"{x} == {y}"]
        return g.add(g.random.choice(forms), "step")
    forms = [f"{x} + {y}", f"{x} - {y}", f"{x} * {y}", f"torch.maximum({x}, {y})"]
    return g.add(g.random.choice(forms))


def position(g, x):
    axis = _axis(g, x)
    spread = ", None" * (len(g.shape_of(x)) - 1 - axis)
    return g.add(f"{x} + (torch.arange({x}.shape[{axis}], device={x}.device) % 5)[:{spread}]")


def reduce(g, x, keep=None):
    keep = g.random.random() < 0.4 if keep is None else keep
    axes, axis, choice = f"{_axes(g, x)}, keepdim={keep}", f"{_axis(g, x)}, {keep}", g.random.choice
    forms = [
        *[(f"{x}.sum({axes})", "sum")] * 5,
        (f"{x}.sum()", "sum"),
        (f"{x}.{choice(['amax', 'amin'])}({axes})", "exact"),
        (f"{x}.amax({axes})", "exact"),
        (f"{x}.{choice(['max', 'min'])}()", "exact"),
        (f"{x}.{choice(['argmax', 'argmin'])}({choice([axis, axis, ''])})", "step"),
        (f"{x}.{choice(['max', 'min'])}({axis})[{choice([0, 1])}]", "step"),
        (f"({x} > 3).{choice(['any', 'all'])}({axes})", "step"),
        (f"torch.where({x} > 0, 1, -1).prod({axis})", "step"),
    ]
    if g.random.random() < 0.75:
        return g.add(*choice(forms))
    x = _floating(g, x)
    forms = [f"mean({axes})", f"var({axes}, correction=0)", f"logsumexp({axes})"]
    return g.add(f"{x}.{choice(forms)}", "rounded")


def dependent(g, x):
    """A reduction that is broadcast back, and often reduced again."""
    y = binary(g, x, reduce(g, x, keep=True))
    g.pool.append(y)
    return reduce(g, y) if g.random.random() < 0.5 else y


def normalise(g, x):
    x, axis = _floating(g, x), _axis(g, x)
    forms = [
        f"{x}.softmax({axis})",
        f"{x}.log_softmax({axis})",
        f"({x} - {x}.amax({axis}, True)).exp().sum({axis})",
        f"({x} - {x}.mean({axis}, True)).square().mean({axis})",
        f"({x}.softmax({axis}) * {x}).sum({axis})",
        f"F.layer_norm({x}, {x}.shape[{axis}:], eps=1.0)",
    ]
    return g.add(g.random.choice(forms), "rounded")


def weighted(g, x):
    """An online form with a second operand, and results from before and after its sum."""
    x, axis = _floating(g, x), _axis(g, x)
    forms = [f"({x} - {x}.amax({axis}, True)).exp()", f"({x} - {x}.mean({axis}, True)).square()"]
    terms = g.add(f"{g.random.choice(forms)} * {g.operand_for(x)}", "rounded")
    g.pool.append(terms)
    return g.add(f"{x} - {terms}.sum({axis}, True)", "rounded")


def pairs(g, x):
    """Each row against each of another tensor's, as in distances between points."""
    if not (shape := g.shape_of(x)):
        raise Unfit(x)
    others = g.input([g.random.choice([2, 7, 33]), shape[-1]])
    y = binary(g, g.add(f"{x}.unsqueeze(-2)"), others)
    form, kind = g.random.choice([("sum", "sum"), ("amax", "exact"), ("argmin", "step")])
    return g.add(f"{y}.{form}(-1)", kind)


def both_ways(g, x):
    """As in a layer norm's backward pass: along the rows, and across them."""
    axis = _axis(g, x)
    others = tuple(n for n in range(len(g.shape_of(x))) if n != axis)
    y = binary(g, x, g.add(f"{x}.amax({axis}, True)"))
    g.pool.append(y)
    across = g.random.choice([f"{y}.sum({others})", f"{y}.sum()", f"({y} * {x}).sum({others})"])
    return g.add(across, "sum")


def scan(g, x):
    axis, choice = _axis(g, x), g.random.choice
    if g.random.random() < 0.12:
        return g.add(f"{_floating(g, x)}.logcumsumexp({axis})", "rounded")
    forms = [
        *[(f"{x}.cumsum({axis})", "sum")] * 3,
        (f"{x}.{choice(['cummax', 'cummin'])}({axis})[{choice([0, 1])}]", "step"),
        (f"torch.where({x} > 0, 1.0, -1.0).cumprod({axis})", "step"),
    ]
    return g.add(*choice(forms))


def left_to_aten(g, x):
    """Cuts the graph into regions."""
    return g.add(f"{x}.double().sort({_axis(g, x)})[0].to({x}.dtype)", "step")


WEIGHTS = {
    left_to_aten: 4,
    permute: 6,
    reshape: 7,
    cut: 5,
    rearrange: 4,
    join: 3,
    pieces: 3,
    gather: 2,
    scatter: 4,
    segments: 1,
    through_a_mask: 1,
    histogram: 1,
    rank: 3,
    window: 2,
    product: 4,
    attention: 2,
    unary: 5,
    smooth: 1,
    binary: 12,
    position: 1,
    reduce: 10,
    dependent: 6,
    normalise: 3,
    weighted: 2,
    pairs: 2,
    both_ways: 3,
    scan: 5,
}
