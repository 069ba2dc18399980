"""Sorts rows that are too long for a GPU's block: each run by a block, and then merges by rank.

A key's place among several sorted runs is the sum of its places in each, found by bisection.
"""

import math

import torch

from mlirfuse.frontend.importer.rules import combiners
from mlirfuse.frontend.importer.rules.base import Site
from mlirfuse.frontend.importer.scattering import Scattering
from mlirfuse.frontend.importer.terms import Term
from mlirfuse.ir.views.nodes import Node, NodeTable
from mlirfuse.schedule.gpu.sorts import LONGEST_IN_BLOCK
from mlirfuse.sizes import ONE, Expr, expr, indices_of, indirect
from mlirfuse.units import ceil_div, power_of_two_above

RUN = 2048  # a longer one leaves multiprocessors idle, and gains less than a step of each search
# Each key searches every run of its merge, so many runs take several levels.
MOST_RUNS, WIDEST_MERGE = 16, 8


def sorted_keys(site: Site, keys: Term, last: float) -> Term:
    """Along the last dimension. Keys are f64 that all differ, but for the largest, `last`."""
    *rows, length = keys.shape
    if not site.for_gpu or (length.constant or math.inf) <= LONGEST_IN_BLOCK:
        return _each_row(keys)
    run, merges = min(RUN, power_of_two_above(max(2, site.expected(length)))), list[int]()
    while (runs := ceil_div(site.expected(length), run * math.prod(merges))) > MOST_RUNS:
        merges.append(min(WIDEST_MERGE, 2 * power_of_two_above(ceil_div(runs, MOST_RUNS))))
    longest = ceil_div(length, run * math.prod(merges))
    shape = (*rows, longest * math.prod(merges), expr(run))
    *place, number, within = indices_of(shape)
    room = length - 1 - (position := number * run + within)
    inside = site.index(room, shape) >= 0
    ordered = _each_row(inside.where(keys.view(shape, [*place, position], [room]), last))
    for count in merges:
        ordered = _merged(site, ordered, expr(count), ordered.shape[-2] // count, last)
    ordered = _merged(site, ordered, longest, ONE, last)
    *place, position = indices_of(keys.shape)
    return ordered.view(keys.shape, [*place, expr(0), position])


def _each_row(keys: Term) -> Term:
    return keys.like(keys.builder.sort(keys.tensor, len(keys.shape) - 1))


def _merged(site: Site, runs: Term, count: Expr, groups: Expr, last: float) -> Term:
    """Each `count` neighbouring runs as one."""
    *rows, _, run = runs.shape
    shape = (*rows, groups, count, run, count)
    *place, group, own, within, other = indices_of(shape)
    key = runs.view(shape, [*place, group * count + own, within])
    below, length = site.term(0, torch.int64).expand(shape), run.evaluate(())
    for step in (*(length >> n for n in range(1, length.bit_length())), 1):

        def advanced(t: NodeTable, below: Node, probe: Node, key: Node, step: int = step) -> Node:
            further = t.op("arith.addi", below, t.constant(step, "i64"))
            return t.op("arith.select", t.compare("lt", probe, key), further, below)

        probed = [*place, group * count + other, indirect(0).expr + (step - 1)]
        below = below.mapped(advanced, runs.view(shape, probed, data=[below]), key)
    below, add = below.to(torch.int32), combiners.plain("add", torch.int32)
    rank = below.like(site.builder.reduce([below.tensor], [len(shape) - 1], add)[0])
    *place, group, own, within = indices_of(rank.shape)
    where = Scattering(site, rank.shape, [*place, group, indirect(0).expr], [rank.to(torch.int64)])
    merged = site.term(last, runs.dtype).expand((*rows, groups, count * run))
    return where.written(merged, runs.view(rank.shape, [*place, group * count + own, within]))
