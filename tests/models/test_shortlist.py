"""A node's `Shortlist`: batched scoring of queries, and item eviction."""

import numpy as np
import pytest

from ripieno.compute.vectors import MASKED_SCORE
from ripieno.models.node.shortlist import Shortlist

WIDTH, ITEM_CAPACITY = 32, 256


def make_shortlist(max_size):
    shortlist = Shortlist(WIDTH, max_size)
    shortlist.reserve(1, ITEM_CAPACITY)
    return shortlist


def get_shortlist_items(shortlist):
    return set(shortlist.slots.items[1 : shortlist.slots.size].tolist())


@pytest.mark.parametrize("max_size", [None, 8, 40])
def test_query_is_scored_against_vectors_at_enqueue_time(max_size):
    rng, shortlist, vectors, expected = np.random.default_rng(0), make_shortlist(max_size), {}, []
    queries = shortlist.queries

    def flush_and_verify():
        shortlist.score_queries()
        for row in range(queries.count):
            shortlist.finalize_query(row)
            scores = queries.scores[row, : queries.slot_counts[row]].tolist()
            actual = {
                shortlist.items[slot]: score for slot, score in enumerate(scores) if score > MASKED_SCORE
            }
            assert actual == pytest.approx(expected.pop(0), abs=1e-4)
        shortlist.flush_updates()

    for step in range(900):
        if shortlist.is_full(1):
            flush_and_verify()
        vector = rng.normal(size=WIDTH).astype(np.float32)
        # Early steps fill the query queue, and later steps fill the update queue.
        if rng.random() > (0.3 if step < 300 else 0.03):
            item = int(rng.integers(1, 100))
            vectors[item] = vector
            shortlist.enqueue_update(shortlist.slots.record_access(item), vector)
        else:
            queries.vectors[queries.count] = vector
            shortlist.enqueue_query(0)
            expected.append({item: vector @ vectors[item] for item in get_shortlist_items(shortlist)})
    flush_and_verify()
    assert not expected
    assert len(get_shortlist_items(shortlist)) == (max_size - 1 if max_size else len(vectors))


def test_shortlist_retains_frequent_and_recent_items():
    shortlist = make_shortlist(8)
    for item in range(10, 200):
        for event_item in (1, 2, item):
            shortlist.slots.record_access(event_item)
    assert {1, 2, 199} <= get_shortlist_items(shortlist) <= {1, 2, *range(190, 200)}
    assert set(np.flatnonzero(shortlist.slots.slot_by_item).tolist()) == get_shortlist_items(shortlist)
