"""Eviction of withdrawn items that are in no user's history, and the reuse of their rows."""

import numpy as np
import pytest

from ripieno.checks.invariants import MIXED_LOG
from ripieno.checks.logs import MINUTE_MS, MIXED_EVENT_SETTINGS, START_MS, generate_clustered_log
from ripieno.checks.pipeline import InMemoryPipeline, build_settings
from ripieno.compute.state import PerItemArray, State, get_index_domain
from ripieno.pipeline.blocks.entries import ForgetUser, InputEvent, ItemUpdate

LOG = generate_clustered_log(600)
NOW_MS = START_MS + 600 * MINUTE_MS
OLD_ITEMS = [f"old{index}" for index in range(64)]
WITHDRAWALS = [ItemUpdate(item, available=False) for item in OLD_ITEMS]


def iter_active_arrays(state):
    for name, value in state.iter_saved_fields():
        if isinstance(value, State):
            yield from iter_active_arrays(value) if value.is_active else ()
        else:
            yield f"{type(state).__name__}.{name}", value


def build_pipeline_with_old_items(preset="default"):
    item_updates = [ItemUpdate(item, "An old hat", ("hats",), embedding=(1.0, 2.0)) for item in OLD_ITEMS]
    events = [InputEvent(user, item, NOW_MS) for user in "ab" for item in (*OLD_ITEMS[:20], "i0", "i1")]
    settings = build_settings(preset, rules={"catalogue_only": False})
    return InMemoryPipeline(
        settings, [*LOG[:300], *item_updates, *events, *LOG[300:], InputEvent("u1", "i1", NOW_MS)]
    )


def test_catalog_churn_does_not_grow_row_count():
    pipeline, row_counts = InMemoryPipeline(build_settings(), LOG), []
    for generation in range(8):
        items = [f"s{generation}-{index}" for index in range(200)]
        pipeline.feed_entries(
            [*map(ItemUpdate, items), *(ItemUpdate(item, available=False) for item in items)]
        )
        row_counts.append(len(pipeline.ranker.model.metadata.items.names))
    assert max(row_counts) < row_counts[0] + 64


@pytest.mark.parametrize("preset", ["default", "cluster-bagging"])
def test_evicted_item_row_is_cleared_before_reuse(preset):
    pipeline = build_pipeline_with_old_items(preset)
    rows = pipeline.ranker.model.metadata.items.get_known_rows(OLD_ITEMS)
    pipeline.feed_entries([ForgetUser("a"), ForgetUser("b"), *WITHDRAWALS]).restart()
    assert not pipeline.ranker.model.metadata.items.get_known_rows(OLD_ITEMS)
    for _, stateful in pipeline.iter_models():
        for key, array in iter_active_arrays(stateful.model):
            assert get_index_domain(array) != "items" or not np.isin(array, rows).any(), key
            is_indexed_by_slot = key in (
                "ClockItemCache.items",
                "ClockItemCache.reference_counts",
                "TopKRetriever.items",
                "TopKRetriever.reference_counts",
            )
            assert is_indexed_by_slot or not isinstance(array, PerItemArray) or not array[rows].any(), key
    pipeline.feed_entries([InputEvent("u1", "new", NOW_MS)])
    assert pipeline.ranker.model.metadata.items.rows["new"] in rows
    assert pipeline.ranker.service.get_title("new") is None


def test_eviction_does_not_affect_other_items():
    evicting, retaining = (
        build_pipeline_with_old_items().feed_entries([ForgetUser("a"), ForgetUser("b"), *WITHDRAWALS[1:]])
        for _ in "ab"
    )
    evicting.feed_entries(WITHDRAWALS[:1])
    retaining.ranker.model.stack.item_filter.update_item(
        retaining.ranker.model.metadata.items.rows[OLD_ITEMS[0]], False, None
    )
    assert (
        evicting.ranker.model.metadata.items.free_rows and not retaining.ranker.model.metadata.items.free_rows
    )
    for user in (f"u{index}" for index in range(10)):
        assert len({*evicting.recommend(user)} & {*retaining.recommend(user)}) >= 18

    def get_shortlist_vectors(node):
        shortlist = node.model.shortlist
        columns = shortlist.tiles.transpose(0, 2, 1).reshape(len(shortlist.items), -1)
        return {item: columns[slot].tolist() for slot, item in enumerate(shortlist.items.tolist()) if item}

    pairs = [
        tuple(map(get_shortlist_vectors, nodes))
        for nodes in zip(evicting.stages["nodes"], retaining.stages["nodes"], strict=True)
    ]
    assert all(
        evicting_vectors.items() <= retaining_vectors.items() for evicting_vectors, retaining_vectors in pairs
    )
    assert any(evicting_vectors != retaining_vectors for evicting_vectors, retaining_vectors in pairs)


def test_item_in_user_history_is_not_evicted():
    extra_withdrawals = [ItemUpdate(f"extra{index}", available=False) for index in range(64)]
    pipeline = build_pipeline_with_old_items().feed_entries([*WITHDRAWALS, *extra_withdrawals])
    items = pipeline.ranker.model.metadata.items
    assert [item for item in OLD_ITEMS if item in items.rows] == OLD_ITEMS[:20]
    pipeline.feed_entries([ItemUpdate(OLD_ITEMS[0], categories=("hats",))])
    assert pipeline.recommend("a", categories=["hats"]) == []
    assert pipeline.recommend("u1", categories=["hats"]) == OLD_ITEMS[:1]


def test_evicted_item_stays_withdrawn_until_catalog_update():
    pipeline = build_pipeline_with_old_items()
    pipeline.feed_entries([ForgetUser("a"), ForgetUser("b"), *WITHDRAWALS]).restart()
    assert pipeline.recommend("u1", candidates=[OLD_ITEMS[0], "unknown"]) == ["unknown"]
    pipeline.feed_entries([InputEvent(f"u{user}", OLD_ITEMS[0], NOW_MS) for user in range(2, 30)])
    assert OLD_ITEMS[0] not in pipeline.recommend("u1", n=100)
    pipeline.feed_entries([ItemUpdate(OLD_ITEMS[0])])
    assert OLD_ITEMS[0] in pipeline.recommend("u1")


def test_mixed_log_triggers_item_eviction():
    pipeline = InMemoryPipeline(build_settings(events=MIXED_EVENT_SETTINGS), MIXED_LOG)
    assert pipeline.ranker.model.metadata.items.dropped_hashes
