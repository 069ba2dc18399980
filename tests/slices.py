"""Chooses the cases of a `sliced` test that `make test` runs, and marks the others `long`."""

import random
from collections import defaultdict

import pytest


def representatives(cases, seed):
    """Few of the cases, among which each value of each parameter still comes."""
    waiting, chosen, seen = random.Random(seed).sample(cases, len(cases)), [], set()
    while new := max((set(enumerate(case)) - seen for case in waiting), key=len, default=None):
        chosen.append(next(case for case in waiting if new <= set(enumerate(case))))
        seen |= new
    return chosen


def mark_the_rest_long(items):
    tests = defaultdict(dict)
    for item in items:
        is_sliced = item.get_closest_marker("sliced") and hasattr(item, "callspec")
        if is_sliced and not item.get_closest_marker("long"):
            # One id for each `parametrize`, however many arguments it sets.
            tests[item.path, item.originalname][tuple(item.callspec._idlist)] = item
    for (_, name), cases in tests.items():
        most = next(iter(cases.values())).get_closest_marker("sliced").kwargs.get("most")
        chosen = representatives(list(cases), name)[:most]
        for case, item in cases.items():
            if case not in chosen:
                item.add_marker(pytest.mark.long)
