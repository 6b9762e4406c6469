"""An item or user update that repeats the previous one has no effect."""

import random

from msgspec.structs import replace

from ripieno.checks.logs import MIXED_EVENT_SETTINGS, generate_mixed_log
from ripieno.checks.pipeline import InMemoryPipeline, build_settings
from ripieno.pipeline.blocks.entries import AliasUser, ForgetUser, ItemUpdate, RulesUpdate, UserUpdate
from ripieno.settings.model import MEMBERS


def get_model_bytes(pipeline):
    return {
        (stage, key): array.tobytes()
        for stage, arrays in pipeline.create_snapshots().items()
        for key, array in arrays.items()
        if key != "metadata"
    }


def test_repeated_updates_change_neither_results_nor_state():
    log = [
        replace(entry, idle_days=None) if isinstance(entry, RulesUpdate) else entry
        for entry in generate_mixed_log()
        if not isinstance(entry, AliasUser | ForgetUser) or entry.user == "passer"
    ]
    # Eviction deletes a withdrawn item's metadata, so sending that again would be a change.
    log = [
        ItemUpdate(entry.item, available=False)
        if isinstance(entry, ItemUpdate) and not entry.available
        else entry
        for entry in log
    ]
    rng, latest_updates, repeating_log = random.Random(0), {}, []
    for index, entry in enumerate(log):
        repeating_log.append(entry)
        if isinstance(entry, ItemUpdate | UserUpdate):
            latest_updates[entry.item if isinstance(entry, ItemUpdate) else entry.user] = entry
        if index % 100 == 99:
            repeating_log += rng.sample(list(latest_updates.values()), len(latest_updates))
    settings = build_settings(model={"members": [*MEMBERS], "nodes": 2}, events=MIXED_EVENT_SETTINGS)
    expected, actual = InMemoryPipeline(settings, log), InMemoryPipeline(settings, repeating_log)
    assert actual.get_results() == expected.get_results()
    expected_bytes = get_model_bytes(expected)
    assert [key for key, data in get_model_bytes(actual).items() if data != expected_bytes[key]] == []


def test_item_is_new_again_only_in_a_new_category_or_after_a_withdrawal():
    items = [ItemUpdate(f"i{index}", f"Mug {index}", ("mugs", "kitchen")) for index in range(100)]
    pipeline = InMemoryPipeline(build_settings(model={"nodes": 1}), items)
    model = pipeline.ranker.model

    def get_newest_item(*updates):
        pipeline.feed_entries(updates)
        return model.metadata.items.names[model.stack.members.by_name["content"].new_items[1, 0]]

    assert get_newest_item(replace(items[0], title="Sale", attributes={"price": 1.0})) == "i99"
    assert get_newest_item(replace(items[1], categories=("kitchen", "mugs"))) == "i99"
    assert get_newest_item(replace(items[2], available=False), items[2]) == "i2"
    assert get_newest_item(replace(items[3], categories=("cups",)), items[3]) == "i3"
