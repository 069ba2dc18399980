"""Philox4x32-10 against the known answers published with Random123."""

import numpy as np
import pytest
from math_harness import kernels

from mlirfuse.codegen.philox import philox, uniform
from mlirfuse.ir.builders.values import constant

TARGETS = [target for target in kernels.TARGETS if kernels.runs_here(target)]
# Each row: four words of counter, two of key and four of result.
KNOWN_ANSWERS = np.array(
    [
        [0] * 6 + [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8],
        [0xFFFFFFFF] * 6 + [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD],
        [
            *(0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344, 0xA4093822, 0x299F31D0),
            *(0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1),
        ],
    ],
    np.uint32,
)


def word(target, index, columns):
    return kernels.run(target, lambda _, *words: philox(words[4:], words[:4])[index], columns)


@pytest.mark.parametrize("index", range(4))
@pytest.mark.parametrize("target", TARGETS)
def test_known_answers(target, index):
    columns = list(KNOWN_ANSWERS.T)
    np.testing.assert_array_equal(word(target, index, columns[:6]), columns[6 + index])


@pytest.mark.parametrize(("index", "lanes"), [(0, 1), (1, 2), (2, 8), (3, 16)])
def test_uniform_is_the_top_24_bits_at_that_seed_and_counter(index, lanes):
    counter = np.random.default_rng(0).integers(0, 2**64, 1000, np.uint64)

    def function(_, counter):
        return uniform(constant(0xA4093822_299F31D0, "i64"), counter)[index]

    result = kernels.run("portable", function, [counter], np.float32, lanes)
    words = np.broadcast_arrays(counter, counter >> 32, 0, 0, 0x299F31D0, 0xA4093822)
    expected = word("portable", index, [column.astype(np.uint32) for column in words])
    np.testing.assert_array_equal(result, (expected >> 8) / 2**24)
