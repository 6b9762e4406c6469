"""A dislike holds until an event with a later time marks its item as seen, in any order of arrival."""

from itertools import permutations

import pytest

from ripieno.checks.logs import START_MS
from ripieno.checks.pipeline import InMemoryPipeline, build_settings
from ripieno.models.event import DAY_MS
from ripieno.pipeline.blocks.entries import AliasUser, ForgetUser, InputEvent

SETTINGS = build_settings(
    model={"nodes": 2}, rules={"repeats": True}, events={"seen_types": ["buy"], "dislike_types": ["return"]}
)


@pytest.fixture(scope="module")
def pipeline():
    return InMemoryPipeline(SETTINGS, [InputEvent(f"seed{index}", "a", START_MS) for index in range(3)])


def make_event(user, event_type, offset_ms):
    return InputEvent(user, "a", START_MS + offset_ms, event_type)


def is_disliked(pipeline, user):
    """Return whether the item is hidden from `user`, after checking that all interaction tables agree."""
    model = pipeline.ranker.model
    tables = [
        model.stack.history.interactions,
        *(node.model.interactions for node in pipeline.stages["nodes"]),
    ]
    row, item = model.metadata.users.rows[user], model.metadata.items.rows["a"]
    is_hidden = "a" not in pipeline.recommend(user)
    assert [table.is_seen(row, item, START_MS) for table in tables] == [is_hidden] * 3
    return is_hidden


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([("return", 0), ("buy", 1000)], False),
        ([("buy", 0), ("return", 1000), ("buy", 2000)], False),
        ([("buy", 0), ("return", 1)], True),
        ([("buy", -9 * DAY_MS), ("return", 0)], True),
        ([("return", -9 * DAY_MS), ("buy", -8 * DAY_MS)], False),
        ([("return", 0), ("view", 1000)], True),
        ([("return", 0), ("buy", 1000), ("return", 2000)], True),
    ],
    ids=str,
)
def test_latest_event_time_decides_in_any_order_and_across_aliases(pipeline, events, expected):
    for ordered_events in permutations(events):
        for account_event_count in range(len(events) + 1):
            user = f"{ordered_events}{account_event_count}"
            visitor = f"visitor{user}"
            log = [
                make_event(user if index < account_event_count else visitor, *event)
                for index, event in enumerate(ordered_events)
            ]
            assert is_disliked(pipeline.feed_entries([*log, AliasUser(user, visitor)]), user) == expected, (
                user
            )


def test_log_order_decides_between_equal_times(pipeline):
    for event_type in ("buy", "return", "buy"):
        pipeline.feed_entries([make_event("ann", event_type, 0)])
        assert is_disliked(pipeline, "ann") == (event_type == "return")
        assert pipeline.recommend("ann", repeats="only") == ["a"] * (event_type == "buy")


def test_dislike_times_survive_restart_and_are_erased_with_user():
    users = [f"u{index}" for index in range(400)]
    pipeline = InMemoryPipeline(SETTINGS, [make_event(user, "return", 5000) for user in users])
    pipeline.feed_entries([*map(ForgetUser, users[2:])]).restart()
    pipeline.feed_entries([make_event("u0", "buy", 4999), make_event("u1", "buy", 5001)])
    assert (is_disliked(pipeline, "u0"), is_disliked(pipeline, "u1")) == (True, False)
    assert (pipeline.ranker.model.stack.history.interactions.dislike_times.times > START_MS).sum() == 1
