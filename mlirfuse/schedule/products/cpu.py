"""Plans a matrix product on the CPU: its register tile, its packing and its cache blocks."""

from mlirfuse.schedule.facts import ProductFacts, Sizes, Strides
from mlirfuse.schedule.plan import Choice, Plan, ProductPlan
from mlirfuse.targets import CpuTarget
from mlirfuse.tiling import Packing
from mlirfuse.units import CACHE_LINE, ceil_div, padded

F32_BYTES = 4
# The planner's numbers: a block's rows, columns and depth.
BLOCK_EXTENTS = ("block_rows", "block_columns", "block_depth")
# By the width of a register: rows, and vectors in a row. The accumulators, one row of the right
# operand and one broadcast fill the 32 or 16 registers. Without FMA the products need some too.
_TILES = {64: (8, 3), 32: (6, 2), 16: (4, 2)}
# No accumulator takes more products than this in a row, which keeps the rounding error near
# ATen's. Blocks of 512 measured 1.6 times its error, and deeper ones were no faster.
DEEPEST_BLOCK = 384
# The packed right operand takes this share of a core's cache. The rest is for what streams by.
RIGHT_SHARE_OF_CACHE = 0.5
# With this many rows, packing the right operand is under 2% of a block's time. More would only
# make the partial sums larger.
TALLEST_BLOCK = 1152
# Fetching an element of an operand from far memory takes as long as this many multiply-adds.
FETCH_COST = 24
# Multiply-adds that one core does in the few microseconds that waking the others takes.
LEAST_PARALLEL_WORK = 1 << 18


def panel_widths(target: CpuTarget) -> list[int]:
    """Those of a right operand that needs no packing, the best first. One vector is too few."""
    lanes, vectors = target.vector_bytes // F32_BYTES, _TILES[target.vector_bytes][1]
    return [count * lanes for count in range(vectors, 1, -1)]


def choose(product: ProductFacts, target: CpuTarget) -> Choice:
    def packing(strides: Strides) -> Packing:
        if strides.depth == 1:
            return Packing.ALONG_DEPTH
        return Packing.ALONG_WIDTH if strides.width == 1 else Packing.GATHER

    in_place = product.left_dtype == "f32" and product.left.depth == 1
    left = Packing.IN_PLACE if in_place else packing(product.left)
    tile = *_TILES[target.vector_bytes], target.vector_bytes // F32_BYTES
    plan = Plan(product=ProductPlan(*tile, left, packing(product.right)))
    if product.panel in panel_widths(target):
        rows, _, lanes = tile
        plan = Plan(
            product=ProductPlan(rows, product.panel // lanes, lanes, left, Packing.IN_PLACE)
        )
    return Choice(plan, "a matrix product, in register tiles of packed operands")


def unmet_demand(plan: ProductPlan, product: ProductFacts) -> str | None:
    """Why the plan would misread the operands. A stride that is a symbol proves nothing."""
    if plan.right is Packing.IN_PLACE and product.panel != plan.vectors * plan.lanes:
        return "the right operand cannot be read in place, unless it is dense f32 as wide as a tile"
    if plan.left is Packing.IN_PLACE and product.left_dtype != "f32":
        return f"left=in-place needs an f32 operand, not {product.left_dtype}"
    left, right = ("left", "rows", plan.left), ("right", "columns", plan.right)
    for (side, width, packing), strides in ((left, product.left), (right, product.right)):
        is_panel = side == "right" and packing is Packing.IN_PLACE
        along_width = is_panel or packing is Packing.ALONG_WIDTH
        axis, stride = (width, strides.width) if along_width else ("depth", strides.depth)
        if packing is not Packing.GATHER and stride != 1:
            return f"{side}={packing.value} needs a stride of 1 along the {axis}, not {stride}"
    return None


def blocks_of(plan: ProductPlan, sizes: Sizes, target: CpuTarget) -> tuple[dict[str, int], int]:
    """The extents of a block, cut so that the cores finish together, and the threads to use.

    Only the depth affects the order of summation, and it depends on no other size.
    """
    product = sizes.facts.product
    assert product is not None
    rows, columns, depth = map(sizes.count, (product.rows, product.columns, sizes.reduced))
    batch = sizes.points // (rows * columns * depth)
    is_small = batch * (rows + FETCH_COST) * columns * depth < LEAST_PARALLEL_WORK
    threads, width = 1 if is_small else target.cores, plan.vectors * plan.lanes
    block_depth = padded(ceil_div(depth, ceil_div(depth, DEEPEST_BLOCK)), CACHE_LINE // F32_BYTES)
    most_panels = int(target.cache * RIGHT_SHARE_OF_CACHE) // (block_depth * width * F32_BYTES)

    def extents(extent: int, tile: int, most_tiles: int) -> set[int]:
        fewest = ceil_div(tiles := ceil_div(extent, tile), max(1, most_tiles))
        return {ceil_div(tiles, count) * tile for count in range(fewest, fewest + threads)}

    def slowest_thread(block: tuple[int, int]) -> tuple[int, int]:
        count = batch * ceil_div(rows, block[0]) * ceil_div(columns, block[1])
        return ceil_div(count, threads) * (block[0] * block[1] + FETCH_COST * sum(block)), count

    heights = extents(rows, plan.rows, TALLEST_BLOCK // plan.rows)
    blocks = sorted((h, w) for h in heights for w in extents(columns, width, most_panels))
    block = *min(blocks, key=slowest_thread), block_depth
    return dict(zip(BLOCK_EXTENTS, block, strict=True)), threads
