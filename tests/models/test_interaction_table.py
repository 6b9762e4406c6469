"""`InteractionTable`: counts, merging, deletion, and the rules for seen items."""

import random
from collections import defaultdict

import numpy as np
import pytest

from ripieno.compute.kernel import kernel
from ripieno.compute.user_hooks import UserHooks
from ripieno.compute.vectors import MASKED_SCORE
from ripieno.models.event import DAY_MS, EVENT_DTYPE, PROTOTYPE_EVENT
from ripieno.models.tables.interactions import DECAYED_COUNT, InteractionTable
from ripieno.models.tables.slots import SlotMap

CAPACITY = 512


def make_empty_table():
    table = InteractionTable(DECAYED_COUNT)
    table.reserve(CAPACITY, CAPACITY)
    return table


def add_interaction(table, user, item, time_ms=0, marks_seen=True):
    events = np.zeros(1, EVENT_DTYPE)
    events["user"] = user
    if not table.has_capacity(events):
        table.grow_pool()
    table.add_event(
        PROTOTYPE_EVENT._replace(
            user=user, item=item, time=time_ms, now=time_ms, weight=1.0, marks_seen=marks_seen
        )
    )


@kernel
def mask_seen_items(table, user, now_ms, slots, scores):
    table.mask_seen(table.get_user_table(user), now_ms, slots, scores)


def get_masked_items(table, user, items, now_ms=0):
    """Return the subset of `items` that `mask_seen` masks for `user` at `now_ms`."""
    slots, scores = SlotMap(), np.zeros(CAPACITY, np.float32)
    slots.reserve(CAPACITY, CAPACITY)
    for item in items:
        slots.get_or_assign(item)
    mask_seen_items(table, user, now_ms, slots, scores)
    return {item for item in items if scores[slots.slot_by_item[item]] == MASKED_SCORE}


@pytest.mark.parametrize("seed", range(3))
def test_table_matches_reference_dict(seed):
    rng, table, interactions = random.Random(seed), make_empty_table(), defaultdict(list)
    for _ in range(3000):
        user, other_user = rng.sample(range(1, 9), 2)
        if rng.random() > 0.01:
            item, marks_seen = rng.randrange(1, 300), rng.random() < 0.7
            add_interaction(table, user, item, marks_seen=marks_seen)
            interactions[user].append((item, marks_seen))
            continue
        if rng.random() < 0.7:
            table.merge_user(other_user, user)
            interactions[other_user] += interactions[user]
        UserHooks(table).forget_users(np.array([user], np.uint32))
        interactions[user] = []
    for user in range(10):
        counts = [table.get_count(user, item) for item in range(300)]
        assert counts == np.bincount([item for item, _ in interactions[user]], minlength=300).tolist()
        expected_seen = {item for item, marks_seen in interactions[user] if marks_seen}
        assert {item for item in range(300) if table.is_seen(user, item, 0)} == expected_seen
        # Few slots exercise the lookup path of `mask_seen`, and many exercise the table scan.
        for items in (range(1, 6), range(1, 300)):
            assert get_masked_items(table, user, items) == expected_seen & set(items)


def test_deleted_user_storage_is_reused():
    table, used_sizes = make_empty_table(), set()
    for user in range(1, 6):
        for item in range(1, 100):
            add_interaction(table, user, item)
        UserHooks(table).forget_users(np.array([user], np.uint32))
        used_sizes.add(table.used_cell_count)
    assert len(used_sizes) == 1


@pytest.mark.parametrize(
    ("repeats", "seen_days", "expected_seen"),
    [(False, None, {1, 2}), (False, 2, {2}), (False, 1, set()), (True, 9, set())],
)
def test_rules_determine_seen_items(repeats, seen_days, expected_seen):
    table = make_empty_table()
    for item, day in [(1, 10), (2, 11), (2, 3)]:
        add_interaction(table, 1, item, day * DAY_MS)
    table.set_rules(repeats, seen_days)
    assert get_masked_items(table, 1, [1, 2, 3], now_ms=12 * DAY_MS) == expected_seen
