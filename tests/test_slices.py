"""The choice of the cases that `make test` runs."""

import itertools

from slices import representatives


def test_each_value_comes_in_as_few_cases_as_the_longest_list_has():
    parameters = "abcde", "xy", "123"
    cases = list(itertools.product(*parameters))
    chosen = representatives(cases, "seed")
    assert [set(values) for values in zip(*chosen, strict=True)] == list(map(set, parameters))
    assert len(chosen) == 5
    assert chosen == representatives(cases, "seed")
