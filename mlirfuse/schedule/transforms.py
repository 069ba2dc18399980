"""The loop transforms that a plan is made of, and its text form.

`reorder(0, 1) merge(rows=1) vectorize(swept, 8) unroll(4) bind(lanes=128) compute_at(registers)`
sets the fields of a `Plan` one transform at a time. The passes of the tile level carry it out.
"""

import functools
import re
from collections.abc import Callable
from dataclasses import replace

from mlirfuse.errors import OptionError
from mlirfuse.fragments import WARPGROUP
from mlirfuse.schedule.plan import MmaPlan, Plan, ProductPlan, Promotion
from mlirfuse.tiling import Packing

LARGEST_VECTOR = 64
LARGEST_UNROLL = 32
LARGEST_TILE = 1024  # CUDA's limit on a block's threads; on the CPU, what the stack should hold
MOST_LEVELS = 4
_TILE = r"([1-9]\d?)x([1-8])x(4|8|16)"


def _number(name: str, value: object, largest: int, *, power_of_two: bool = True) -> int:
    if not isinstance(value, int) or not 1 <= value <= largest:
        raise OptionError(f"{name} must be a number from 1 to {largest}, not {value}")
    if power_of_two and value & (value - 1):
        raise OptionError(f"{name} must be a power of two, not {value}")
    return value


def reorder(plan: Plan, *axes: int) -> Plan:
    """Put the kernel's axes in this order, outermost first."""
    if set(axes) != set(range(len(axes))):
        raise OptionError(f"{axes} is not an order of the axes 0 to {len(axes) - 1}")
    return replace(plan, outer=axes[: len(plan.outer)], inner=axes[len(plan.outer) :])


def merge(plan: Plan, rows: int) -> Plan:
    """Merge the first `rows` axes into the loop over rows, and the others into the swept loop."""
    axes = plan.outer + plan.inner
    if rows not in range(len(axes) + 1):
        raise OptionError(f"cannot merge {rows} of {len(axes)} axes; reorder names the axes")
    return replace(plan, outer=axes[:rows], inner=axes[rows:])


def vectorize(plan: Plan, loop: str, lanes: int, stores: str = "cached") -> Plan:
    """Take `lanes` neighbours of the loop `rows` or `swept`. CPU stores can be `streaming`."""
    if stores not in ("cached", "streaming"):
        raise OptionError(f"stores are 'cached' or 'streaming', not '{stores}'")
    if loop not in ("rows", "swept"):
        raise OptionError(f"the loops are 'rows' and 'swept', not '{loop}'")
    lanes = _number("a vector", lanes, LARGEST_VECTOR)
    return replace(plan, across=loop == "rows", vector=lanes, streaming=stores == "streaming")


def unroll(plan: Plan, times: int, layout: str = "spread") -> Plan:
    """Take `times` vectors of the swept loop at once: `spread`, `transposed`, `staged`, `apart`."""
    if layout not in ("spread", "transposed", "staged", "apart"):
        raise OptionError(f"a tile is 'spread', 'transposed', 'staged' or 'apart', not '{layout}'")
    transposed = layout == "transposed"
    times = _number("the count", times, LARGEST_UNROLL, power_of_two=transposed)
    staged, apart = layout == "staged", layout == "apart"
    return replace(plan, unroll=times, transposed=transposed, staged=staged, apart=apart)


def split(plan: Plan, rows: int) -> Plan:
    """Cut the loop over rows into tiles of `rows`, one tile to a GPU block or a CPU thread."""
    return replace(plan, rows_per_tile=_number("a tile of rows", rows, LARGEST_TILE))


def jam(plan: Plan, *factors: int) -> Plan:
    """CPU: so many rows along each parallel axis share a sweep, and what they have in common."""
    counts = (_number("a factor", factor, LARGEST_UNROLL, power_of_two=False) for factor in factors)
    return replace(plan, jam=tuple(counts))


def bind(plan: Plan, lanes: int = 1, cluster: int = 1, blocks: int = 1) -> Plan:
    """GPU threads per row (`lanes`), blocks per row (`cluster`) and `blocks` per SM."""
    lanes, cluster = _number("lanes", lanes, LARGEST_TILE), _number("cluster", cluster, 8)
    blocks = _number("blocks", blocks, 32, power_of_two=False)
    return replace(plan, threads_per_row=lanes, cluster=cluster, blocks=blocks)


def rfactor(plan: Plan, *ways: str, levels: int = 1) -> Plan:
    """Split a row (`parts`), reduce it `online` or in `levels`, or peel by alignment (`phases`)."""
    for way in ways:
        if way not in ("parts", "online", "phases"):
            raise OptionError(f"the ways are 'parts', 'online' and 'phases', not '{way}'")
    levels = _number("levels", levels, MOST_LEVELS, power_of_two=False)
    split, online, peeled = "parts" in ways, "online" in ways, "phases" in ways
    return replace(plan, split=split, online=online, peeled=peeled, levels=levels)


def compute_at(plan: Plan, place: str) -> Plan:
    """Between sweeps, a row is held in `registers`, `shared` memory, `cache` or `memory`."""
    places = [promotion.value for promotion in Promotion]
    if place not in places:
        raise OptionError(f"the places are {', '.join(places)}, not '{place}'")
    return replace(plan, promotion=Promotion(place))


def gemm(plan: Plan, tile: str, left: str, right: str) -> Plan:
    """Run a product in register tiles of rows x vectors x lanes, from operands packed so."""
    shape, packings = re.fullmatch(_TILE, str(tile)), [packing.value for packing in Packing]
    if shape is None or left not in packings or right not in packings:
        raise OptionError(f"a tile is such as 8x3x16, and a packing one of {', '.join(packings)}")
    rows, vectors, lanes = map(int, shape.groups())
    return Plan(product=ProductPlan(rows, vectors, lanes, Packing(left), Packing(right)))


def mma(
    plan: Plan, rows: int = 1, columns: int = 1, depth: int = 1, stages: int = 1, warps: int = 1
) -> Plan:
    """GPU: multiply on tensor cores, with so many fragments to a warp and tiles in flight.

    With `warps=4`, Hopper's warpgroups multiply.
    """
    if warps not in (1, WARPGROUP):
        raise OptionError(f"warps must be 1 or {WARPGROUP}, not {warps!r}")
    counts = {
        "rows": (rows, 4),
        "columns": (columns, 32),
        "depth": (depth, 16),
        "stages": (stages, 8),
    }
    numbers = (_number(name, *limits, power_of_two=False) for name, limits in counts.items())
    return replace(plan, mma=replace(MmaPlan(*numbers), warps=warps))


def launch(plan: Plan, *ways: str) -> Plan:
    """GPU: start `early`, while the last kernel ends, or for a `listed` number of calls at once."""
    for way in ways:
        if way not in ("early", "listed"):
            raise OptionError(f"the ways are 'early' and 'listed', not '{way}'")
    return replace(plan, early="early" in ways, listed="listed" in ways)


_ALL = reorder, merge, split, jam, vectorize, unroll, bind, rfactor, compute_at, gemm, mma, launch
TRANSFORMS: dict[str, Callable[..., Plan]] = {each.__name__: each for each in _ALL}
_STEP = re.compile(r"\s*(\w+)\(([\w\s,=-]*)\)\s*", re.ASCII)


@functools.lru_cache(maxsize=256)  # each pass reads the plan again
def parse_plan(text: str) -> Plan:
    plan, position = Plan(), 0
    while position < len(text):
        step = _STEP.match(text, position)
        if step is None or step[1] not in TRANSFORMS:
            known = ", ".join(TRANSFORMS)
            raise OptionError(f"expected one of {known} in the plan, at '{text[position:]}'")
        pairs = [word.rpartition("=") for word in "".join(step[2].split()).split(",") if word]
        values = [(key, int(value) if value.isdecimal() else value) for key, _, value in pairs]
        try:
            positional = [value for key, value in values if not key]
            plan = TRANSFORMS[step[1]](plan, *positional, **{k: v for k, v in values if k})
        except (OptionError, TypeError) as error:
            raise OptionError(f"in the plan's step {step[0].strip()}: {error}") from None
        position = step.end()
    return plan


def format_plan(plan: Plan) -> str:
    def step(name: str, *words: object, **numbers: int) -> str:
        shown = [str(word) for word in words if word != ""]
        shown += [f"{key}={number}" for key, number in numbers.items() if number != 1]
        return f"{name}({', '.join(shown)})" if shown else ""

    if (product := plan.product) is not None:
        tile = f"{product.rows}x{product.vectors}x{product.lanes}"
        return f"gemm(tile={tile}, left={product.left.value}, right={product.right.value})"
    loop = "rows" if plan.across else "swept"
    layouts = "transposed" * plan.transposed, "staged" * plan.staged, "apart" * plan.apart
    ways = "parts" * plan.split, "online" * plan.online, "phases" * plan.peeled
    steps = [
        step("reorder", *plan.outer, *plan.inner),
        f"merge(rows={len(plan.outer)})",
        step("split", rows=plan.rows_per_tile),
        step("jam", *plan.jam),
        step("vectorize", loop, plan.vector, "streaming" * plan.streaming),
        step("unroll", plan.unroll, *layouts),
        step("bind", lanes=plan.threads_per_row, cluster=plan.cluster, blocks=plan.blocks),
        step("rfactor", *ways, levels=plan.levels),
        step("compute_at", plan.promotion.value),
        "" if plan.mma is None else step("mma", **vars(plan.mma)) or "mma()",
        step("launch", "early" * plan.early, "listed" * plan.listed),
    ]
    return " ".join(filter(None, steps))
