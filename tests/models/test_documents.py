import itertools

import numpy as np
import pytest

from coda_jax.models.layers import documents
from tests.models.helpers import runs

# Padding on either side, an id that comes back, one whole document, and single tokens.
ROWS = [
    [(0, 2), (7, 3), (2, 1), (7, 2)],
    [(1, 5), (0, 3)],
    [(3, 8)],
    [(i, 1) for i in range(8)],
]


def blocks(lengths, window=None):
    """The mask of consecutive documents, one entry at a time."""
    expected = np.zeros((sum(lengths), sum(lengths)), bool)
    for start, end in itertools.pairwise(itertools.accumulate(lengths, initial=0)):
        for key, query in itertools.combinations_with_replacement(range(start, end), 2):
            expected[query, key] = window is None or query - key < window
    return expected


def test_positions_restart_in_each_run():
    expected = [[i for _, length in row for i in range(length)] for row in ROWS]
    assert documents.positions(runs(*ROWS)).tolist() == expected
    assert documents.count(runs(*ROWS)).tolist() == [4, 2, 1, 8]


@pytest.mark.parametrize("window", [None, 1, 3])
def test_the_mask_is_causal_within_each_run(window):
    expected = [[blocks([length for _, length in row], window)] for row in ROWS]
    np.testing.assert_array_equal(documents.mask(runs(*ROWS), window), expected)


def test_spans_cover_every_row_even_when_there_are_too_few():
    lengths, starts = documents.spans(runs(*ROWS), 4)
    assert lengths.tolist() == [[2, 3, 1, 2], [5, 3, -1, -1], [8, -1, -1, -1], [1, 1, 1, 5]]
    assert starts.tolist() == [
        [0, 2, 5, 6, -1],
        [0, 5, -1, -1, -1],
        [0, -1, -1, -1, -1],
        [0, 1, 2, 3, -1],
    ]
