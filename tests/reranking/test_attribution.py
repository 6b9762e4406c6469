"""Attribution of events to impressions, and the limits on its state."""

import json

import msgspec
import pytest

from ripieno import Recommender
from ripieno.checks.logs import MINUTE_MS, START_MS
from ripieno.checks.pipeline import InMemoryPipeline, build_settings
from ripieno.errors import UserError
from ripieno.pipeline.attribution import state
from ripieno.pipeline.blocks.entries import Impression, InputEvent
from ripieno.pipeline.input.messages import InvalidMessageError, decode_event

HOUR_MS = 60 * MINUTE_MS


@pytest.fixture
def recommender():
    return Recommender(settings={"model.nodes": 1})


def get_arm_metrics(recommender, *keys):
    rows = recommender.summary()["placements"]
    return {(row["placement"], row["variant"]): tuple(row[key] for key in keys) for row in rows}


def test_event_is_attributed_to_last_matching_impression(recommender):
    recommender.shown("ann", ["tea", "jam"], START_MS, "home")
    recommender.shown("ann", ["tea", "pot"], START_MS + 2 * HOUR_MS, "cart", "b")
    recommender.shown("ann", ["tea"], START_MS + HOUR_MS)
    recommender.shown("bob", ["mug"], START_MS, "home")
    for item, hours, event_type, value in [
        ("tea", 0.5, "view", None),
        ("tea", 3, "Purchase", 4.25),
        ("pot", 26, "purchase", "10"),
        ("jam", 24.01, "purchase", 100),
        ("jam", -0.01, "purchase", 100),
        ("mug", 1, "purchase", 100),
    ]:
        recommender.learn("ann", item, START_MS + round(hours * HOUR_MS), event_type, value=value)
    assert get_arm_metrics(recommender, "users", "lists", "click_rate", "value", "events") == {
        (None, None): (1, 1, 0, 0, {}),
        ("cart", "b"): (1, 1, 1, 14.25, {"purchase": 2}),
        ("home", None): (2, 2, 0.5, 0, {"view": 1}),
    }


def test_impression_does_not_train_or_register_ids(recommender):
    recommender.shown("ann", ["tea"])
    recommender.learn("ann", "tea", type="shown")
    summary = recommender.summary()
    assert (summary["events"], summary["users"], summary["skipped_types"]) == (0, 0, {"shown": 1})
    assert (recommender.similar("tea"), recommender.recommend("ann")["known"]) == (None, False)


def test_dislike_is_not_click_and_window_is_configurable():
    recommender = Recommender(settings={"events.attribution_hours": 1, "events.dislike_types": ["return"]})
    recommender.shown("ann", ["tea", "jam"], START_MS)
    recommender.learn("ann", "tea", START_MS + HOUR_MS, "return", value=-3)
    recommender.learn("ann", "jam", START_MS + HOUR_MS + 1)
    assert get_arm_metrics(recommender, "clicked", "value", "events") == {
        (None, None): (0, -3, {"return": 1})
    }


def test_duplicate_messages_count_once():
    messages = [
        {"user": 1, "type": "Shown", "items": [7], "id": "a", "list": "9f"},
        {"user": 1, "item": 7, "id": "b", "value": 2},
    ]
    entries = [
        entry
        for message in messages * 2
        for entry in decode_event(None, json.dumps(message).encode(), START_MS)
    ]
    (row,) = InMemoryPipeline(build_settings(model={"nodes": 1}), entries).get_summary()["placements"]
    assert (row["lists"], row["value"], row["events"]) == (1, 2, {"untyped": 1})


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"type": "shown"}, "items must be a list"),
        ({"type": "shown", "items": ["a"] * 1001}, "at most 1000 ids"),
        ({"type": "shown", "items": ["a", None]}, "an item is missing"),
        ({"type": "shown", "items": [], "variant": "x" * 129}, "variant is over 128"),
        *(
            ({"item": "a", "value": value}, "value must be a number")
            for value in ("a lot", "nan", True, 1e31, [1])
        ),
    ],
)
def test_invalid_impression_or_value_is_rejected(fields, reason):
    with pytest.raises(InvalidMessageError, match=reason):
        decode_event(None, json.dumps({"user": "u"} | fields).encode(), START_MS)


def test_python_api_rejects_non_numeric_value(recommender):
    with pytest.raises(UserError, match="value must be a number"):
        recommender.learn("ann", "tea", value="a lot")


def test_alias_merges_impressions(recommender):
    for user in ("ann", "cookie"):
        recommender.shown(user, [f"for-{user}"], START_MS, "home")
    recommender.alias("ann", "cookie")
    recommender.learn("ann", "for-cookie", START_MS + 1, value=8)
    assert get_arm_metrics(recommender, "users", "lists", "value_per_user") == {("home", None): (1, 2, 8)}


def test_user_deletion_retains_only_aggregates(recommender, tmp_path):
    recommender.shown("secret", ["tea"], START_MS, "home")
    recommender.forget("secret", START_MS + 1)
    recommender.shown("secret", ["tea"], START_MS, "home")
    recommender.save(tmp_path / "model")
    assert b"secret" not in (tmp_path / "model").read_bytes()
    recommender.learn("secret", "tea", START_MS + 2)
    assert get_arm_metrics(recommender, "lists", "clicked") == {("home", None): (1, 0)}


def test_impression_only_user_is_deleted_when_idle():
    log = [InputEvent.from_impression("impression-only", START_MS, Impression(("a",)))]
    log += [InputEvent(f"u{index % 9}", "a", START_MS + index * 3 * MINUTE_MS) for index in range(1024)]
    pipeline = InMemoryPipeline(build_settings(model={"nodes": 1}, rules={"idle_days": 1}), log)
    assert b"impression-only" not in pipeline.create_snapshots()["clusterer", 0]["metadata"].tobytes()


def record_impression(attribution, user, ts, placement="home"):
    impression = Impression(tuple(map(str, range(20))), placement, None, 24 * HOUR_MS)
    return attribution.process_rows(iter([(user, "", None, ts, 1, 0, impression)]), None)


def test_impression_expiry_bounds_memory_and_ignores_outlier():
    attribution, sizes = state.AttributionState(), []
    for index in range(6000):
        record_impression(
            attribution,
            f"u{index % 2000}",
            START_MS + index * 10 * MINUTE_MS + (index == 5990) * 10**6 * HOUR_MS,
        )
        sizes.append(attribution.impression_bytes)
    assert max(sizes[4000:]) <= max(sizes[:4000]) < 1500 * sizes[0]
    assert all(attribution.users[f"u{user}"].impressions for user in range(1900, 2000))
    assert attribution.arms[0].evicted_count == 0


@pytest.mark.parametrize(
    "limit", [{"MAX_USERS": 100}, {"MAX_IMPRESSION_BYTES": 30_000}, {"MAX_IMPRESSIONS_PER_USER": 2}], ids=str
)
def test_oldest_impressions_are_evicted_and_counted_at_limit(limit, monkeypatch):
    monkeypatch.setattr(state, *next(iter(limit.items())))
    attribution = state.AttributionState()
    for index in range(2000):
        record_impression(attribution, f"u{index % 200}", START_MS + index)
    open_count = sum(len(user_state.impressions) for user_state in attribution.users.values())
    assert open_count <= 400 and attribution.users["u199"].impressions
    assert (attribution.arms[0].sums.impression_count, attribution.arms[0].evicted_count) == (
        2000,
        2000 - open_count,
    )


def test_arm_count_and_summary_size_are_bounded(recommender):
    for index in range(150):
        names = "\x01" * 128, f"{index:\x01>128}"
        for user in range(31 if index < 2 else 1):
            recommender.shown(user, ["tea"], START_MS, *names)
            recommender.learn(user, "tea", START_MS, f'{index:">512}'[::-1], value=1e30 / (user + 1))
    summary = recommender.summary()
    assert (len(summary["placements"]), summary["skipped_by"]) == (100, {"too_many_placements": 50})
    assert len(msgspec.json.encode(summary["placements"])) < 600_000
    recommender.shown("ann", ["tea"], START_MS + 31 * 24 * HOUR_MS, "new")
    assert len(rows := get_arm_metrics(recommender, "lists")) == 100 and rows["new", None] == (1,)
