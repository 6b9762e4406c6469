"""Bounded tables of names from the input: frequent names displace stray ones."""

import random
from typing import ClassVar

import pytest

from ripieno.checks.logs import START_MS
from ripieno.checks.pipeline import InMemoryPipeline, build_settings
from ripieno.pipeline.blocks.entries import AliasUser, Impression, InputEvent, UserUpdate
from ripieno.pipeline.ids.name_table import NameTable


class SmallTable(NameTable):
    CAPACITY: ClassVar[int] = 4


def run_pipeline(entries, **sections):
    return InMemoryPipeline(build_settings(model={"nodes": 1}, **sections), entries)


def make_impression(user, placement, ts=START_MS):
    return InputEvent.from_impression(user, ts, Impression(("a",), placement))


def record_names(table, names):
    """Return the names that `table` evicts while it records `names`."""
    return [evicted for evicted in map(table.record_name, names) if evicted is not None]


def test_unique_names_never_evict_recurring_ones():
    table = SmallTable()
    assert not record_names(table, [*"abcd" * 2, *map(str, range(30_000))])
    assert set(table.counts) == set("abcd") and len(table.candidate_counts) == 1024


def test_equally_frequent_names_stop_evicting_each_other():
    table, rng = SmallTable(), random.Random(0)
    record_names(table, rng.choices("abcdefgh", k=500))
    assert not record_names(table, rng.choices("abcdefgh", k=50_000))


def test_unused_name_is_evicted_however_frequent():
    table = SmallTable(counts=dict.fromkeys("abcd", 1_000_000))
    assert record_names(table, "e" * 100_000) == ["a"]


def test_stray_placements_are_displaced():
    log = [make_impression("tester", f"stray{index}") for index in range(100)]
    for index in range(300):
        log += [make_impression(f"u{index}", "home"), make_impression("tester", f"page{index}")]
    summary = run_pipeline(log).get_summary()
    list_counts = {row["placement"]: row["lists"] for row in summary["placements"]}
    assert (len(list_counts), list_counts["home"]) == (100, 300)
    assert sum(list_counts.values()) + summary["skipped_by"]["too_many_placements"] == len(log)


def test_evicted_attribution_types_are_counted_exactly_as_other():
    log = [make_impression(user, "home") for user in ("ann", "bob", "visitor")]
    log += [InputEvent(("ann", "visitor")[index % 2], "a", START_MS, f"stray{index}") for index in range(8)]
    pipeline = run_pipeline(log).restart()
    real_types = [f"real{index}" for index in range(8)]
    pipeline.feed_entries(
        [AliasUser("bob", "visitor"), *(InputEvent("bob", "a", START_MS, name) for name in real_types * 3)]
    )
    (row,) = pipeline.get_summary()["placements"]
    assert row["events"] == dict.fromkeys(real_types, 3) | {"other": 8}
    (arm,) = pipeline.stages["evaluator"][0].metadata.arms.values()
    assert arm.squared_sums.event_counts == dict.fromkeys(real_types, 3**2) | {"other": 4**2 + 4**2}


def test_stray_event_types_are_displaced_with_their_statistics():
    event_types = [*(f"stray{index}" for index in range(31)), *["view", "view", "buy"] * 20]
    pipeline = run_pipeline(
        [
            InputEvent(f"u{index}", f"i{index}", START_MS + index * 3_600_000, name)
            for index, name in enumerate(event_types)
        ]
    )
    splits, model = pipeline.get_summary()["types"], pipeline.ranker.model
    assert (len(splits), splits["view"]["scored"], splits["buy"]["scored"]) == (31, 40, 20)
    type_stats = model.stack.members.by_name["types"].type_stats
    assert type_stats[1:, 0].tolist() == [splits[name]["scored"] for name in model.metadata.event_types]


def test_most_frequent_skipped_types_are_reported():
    event_types = [*(f"stray{index}" for index in range(300)), *["scroll"] * 5]
    log = [InputEvent("u", "a", START_MS, name) for name in event_types]
    summary = run_pipeline(log, events={"weights": {"buy": 1}}).get_summary()
    assert (len(summary["skipped_types"]), summary["skipped_types"]["scroll"]) == (32, 5)
    assert summary["skipped_by"] == {"type": 305}


def test_evictions_do_not_depend_on_blocks_or_restarts():
    rng, log = random.Random(0), []
    for index in range(1000):
        user, name = f"u{rng.randrange(20)}", f"n{int(rng.expovariate(0.02))}"
        log += [make_impression(user, name, START_MS + index), InputEvent(user, "a", START_MS + index, name)]
        log += [InputEvent(user, "a", START_MS + index, f"skipped{rng.randrange(400)}")]
    events = {"weights": {f"n{index}": 1 for index in range(100)}}
    pipeline = run_pipeline([], events=events).feed_entries(log[:1000], range(0, 1000, 7)).restart()
    assert pipeline.feed_entries(log[1000:]).get_results() == run_pipeline(log, events=events).get_results()


STRAY_ATTRIBUTES = {f"a{index}": 1.0 for index in range(16)}
USERS = [f"u{index}" for index in range(60)]


@pytest.mark.parametrize(
    ("earlier_updates", "stray_attribute_count"),
    [
        pytest.param([UserUpdate("tester", STRAY_ATTRIBUTES)], 0, id="one message"),
        pytest.param(
            [UserUpdate("tester", STRAY_ATTRIBUTES | {"a0": float(index)}) for index in range(200)],
            0,
            id="many messages from one user",
        ),
        pytest.param([UserUpdate("tester", {"country": 0.0})], 0, id="wrong value type"),
        pytest.param([UserUpdate(user, STRAY_ATTRIBUTES) for user in USERS], 0, id="corrected import"),
        pytest.param([], 20, id="unique names in every message"),
    ],
)
def test_stray_attributes_do_not_disable_demographics(earlier_updates, stray_attribute_count):
    updates = [*earlier_updates]
    for index, user in enumerate(USERS):
        stray_attributes = {f"a{user}-{number}": 1.0 for number in range(stray_attribute_count)}
        updates.append(UserUpdate(user, stray_attributes | {"country": f"country{index % 2}"}))
    pipeline = run_pipeline(
        [entry for update in updates for entry in (update, InputEvent("x", "a", START_MS))]
    )
    model = pipeline.ranker.model
    groups = model.stack.members.by_name["demographics"].groups[model.metadata.users.get_rows(USERS[-20:])]
    assert set(groups[::2]).isdisjoint(groups[1::2])
