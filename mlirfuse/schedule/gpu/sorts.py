"""Chooses the GPU plan of a sort, whose row lies in the registers of one block's threads."""

from dataclasses import replace

from mlirfuse.schedule.facts import Sizes
from mlirfuse.schedule.gpu.threads import (
    BUSY_THREADS_PER_SM,
    LARGE_BLOCK,
    PARTIALS_REGISTERS,
    SMALL_BLOCK,
    in_registers,
    with_registers,
)
from mlirfuse.schedule.plan import Plan
from mlirfuse.targets import GpuTarget
from mlirfuse.units import power_of_two_above

# With more keys to a thread, more comparators need no shuffle. With fewer, a row is done sooner.
MOST_KEYS, FEWEST_KEYS = 16, 4
LONGEST_IN_BLOCK = 4096  # its keys pass between warps through 32 KB of shared memory


def in_one_tile(plan: Plan, sizes: Sizes, target: GpuTarget) -> Plan:
    """`plan` has the widest vectors that the operands allow."""
    length, rows = power_of_two_above(sizes.count(sizes.reduced)), sizes.count(sizes.parallel)
    fills_device = rows * length >= MOST_KEYS * target.sms * BUSY_THREADS_PER_SM // 2
    keys = min(length, max(MOST_KEYS if fills_device else FEWEST_KEYS, length // LARGE_BLOCK))
    plan = replace(plan, vector=min(plan.vector, keys))
    plan = in_registers(plan, SMALL_BLOCK, length // keys, length // plan.vector)
    return with_registers(plan, PARTIALS_REGISTERS)
