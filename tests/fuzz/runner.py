"""Compiles one case, and runs it under the usual plans and under random ones."""

import contextlib
import dataclasses
from random import Random
from unittest import mock

import harness
import torch

from fuzz.cases import NAMESPACE
from fuzz.oracle import Oracle, Unfit
from fuzz.plans import replanning
from mlirfuse.frontend.partition import donation

RANDOM_ROUNDS = 2
# So that small tensors take the ways that large ones do.
LOW_THRESHOLDS = {
    "frontend.importer.scattering.FEWEST_VALUES_FOR_COPIES": 1,
    "frontend.importer.scattering.VALUES_PER_ELEMENT": 1,
    "frontend.partition.thin.FEWEST_WEIGHTS": 1,
    "frontend.partition.thin.SHORTEST_LINE": 2,
    "frontend.partition.reduced_products.FEWEST_ELEMENTS": 1,
    "schedule.chains.FEWEST_BLOCKS": 1,
    "schedule.chains.MOST_ROWS": 24,
}


def _oracle_for(case, resized):
    oracle = Oracle()
    for given in case.inputs:
        oracle.give(given.name, given.make(case.seed, resized))
    for line in case.lines:
        if line.kind != "update":
            oracle.add(line)
            continue
        try:
            eval(line.text, {**NAMESPACE, **oracle.values})
        except RuntimeError as error:
            raise Unfit(line.text) from error
    return oracle


def _arguments(case, device, resized):
    tensors = harness.on(device, [given.make(case.seed, resized) for given in case.inputs])
    for given, tensor in zip(case.inputs, tensors, strict=True):
        for axis, size in enumerate(given.shape):
            if case.unbacked and size in case.resized:
                torch._dynamo.decorators.mark_unbacked(tensor, axis)
    return tensors


def _run(case, compiled, device, resized, oracle, random):
    arguments = _arguments(case, device, resized)
    names, plans = [*case.outputs, *(given.name for given in case.inputs)], []
    try:
        with replanning(random, plans):
            results = compiled(*arguments)
        for name, got in zip(names, [*results, *arguments], strict=True):
            oracle.compare(name, got)
    except Exception as error:
        error.add_note("\n".join([f"resized: {resized}, random plans: {bool(random)}", *plans]))
        raise


def _torch_can_trace(case, device):
    """Many operators need to know a size, or assume that an unbacked one is not 1."""
    traced = torch.compile(case.function(), backend="aot_eager", fullgraph=True)
    try:
        for resized in (None, case.resized):
            _run(case, traced, device, resized, _oracle_for(case, resized), None)
    except Exception:
        return False
    return True


def run_case(case, device, rounds=RANDOM_ROUNDS):
    """Raises if any result differs. Gives the `Compiled`."""
    torch._dynamo.reset()
    if case.unbacked and not _torch_can_trace(case, device):
        case = dataclasses.replace(case, unbacked=False)
    dynamic = None if case.unbacked else case.resized is not None
    random = Random(case.seed)
    compiled = harness.Compiled(case.function(), device, dynamic=dynamic, hints=case.hints)
    with contextlib.ExitStack() as stack:
        # A sort is one more call whose result may be overwritten.
        trusted = {*donation._TRUSTED, torch.ops.aten.sort.default}
        stack.enter_context(mock.patch.object(donation, "_TRUSTED", trusted))
        for name, value in LOW_THRESHOLDS.items() if case.seed % 4 else ():
            stack.enter_context(mock.patch(f"mlirfuse.{name}", value))
        oracle = _oracle_for(case, None)
        for planner in [None] + [random] * rounds:
            _run(case, compiled, device, None, oracle, planner)
        if case.resized:
            with contextlib.suppress(Unfit):
                oracle = _oracle_for(case, case.resized)
                _run(
                    case,
                    compiled,
                    device,
                    case.resized,
                    oracle,
                    random.choice([None, random]) if rounds else None,
                )
    return compiled
