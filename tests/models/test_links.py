"""`Links`: weight accumulation, decay and eviction."""

import numpy as np
import pytest

from ripieno.models.tables.links import Links


def get_row_weights(links, row):
    pairs = zip(links.items[row].tolist(), links.weights[row].tolist(), strict=True)
    return {item: weight for item, weight in pairs if item}


def test_weights_accumulate_and_decay_per_row():
    links = Links(64, rows=3)
    for row, item, weight in [(1, 7, 1.0), (1, 9, 4.0), (2, 7, 8.0), (1, 7, 2.0)]:
        links.add(row, item, weight)
    links.fade(1, 0.5)
    assert [get_row_weights(links, row) for row in range(3)] == [{}, {7: 1.5, 9: 2}, {7: 8}]
    assert links.get_weights(np.array([2, 1], np.uint32), [9, 8, 7]).tolist() == [[0, 0, 8], [2, 0, 1.5]]


def test_full_row_evicts_weakest_link_and_inherits_weight():
    links, weights = Links(64, rows=1), {item: 10.0 + abs(item - 50) for item in range(1, 65)}
    for item, weight in weights.items():
        links.add(0, item, weight)
    links.add(0, 99, 1.0)
    del weights[50]
    assert get_row_weights(links, 0) == pytest.approx(weights | {99: 9})


def test_empty_slot_is_used_before_fully_decayed_link():
    links = Links(32, rows=1)
    links.add(0, 5, 1.0)
    for _ in range(10):
        links.fade(0, 1e-10)
    links.add(0, 6, 1.0)
    assert links.items[0, :3].tolist() == [5, 6, 0]
