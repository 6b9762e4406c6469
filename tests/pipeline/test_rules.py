"""Business rules: item eligibility, event types, deduplication, the watermark and idle users."""

import pytest
from msgspec.structs import replace

from ripieno.checks.logs import MINUTE_MS, START_MS, generate_clustered_log
from ripieno.checks.pipeline import InMemoryPipeline, build_settings
from ripieno.models.event import DAY_MS
from ripieno.pipeline.blocks.entries import AliasUser, InputEvent, ItemUpdate, RulesUpdate
from ripieno.pipeline.ids import deduplicator
from ripieno.pipeline.serving.request import Request

LOG = generate_clustered_log(800)
NOW_MS = LOG[-1].ts
POPULAR_ITEMS = [f"i{index}" for index in (*range(8), *range(10, 50))]
SEED_EVENTS = [InputEvent("seed-user", item, START_MS) for item in "abcd"]


def build_small_pipeline(*entries, **sections):
    return InMemoryPipeline(build_settings(**sections), [*SEED_EVENTS, *entries])


def query_all_endpoints(pipeline, **request):
    ranker, request = pipeline.ranker, Request(**request)
    responses = [
        ranker.service.recommend("guest", request),
        ranker.service.recommend("unknown-user", request),
        ranker.service.recommend_for_history(["i8", "i9"], request),
        ranker.service.recommend_for_cart(["i8", "i9"], request),
        ranker.service.find_similar("i8", request),
    ]
    return [response["items"] for response in responses]


@pytest.fixture(params=["default", "cluster-bagging"])
def pipeline(request):
    pipeline = InMemoryPipeline(build_settings(request.param), [*LOG, InputEvent("guest", "i8", NOW_MS)])
    assert all({*items} & {*POPULAR_ITEMS} for items in query_all_endpoints(pipeline))
    return pipeline


@pytest.mark.parametrize(
    "update", [{"available": False}, {"expires": NOW_MS + 1}], ids=["withdrawn", "expired"]
)
def test_unavailable_item_is_excluded_until_restored(pipeline, update):
    pipeline.feed_entries(
        [*(ItemUpdate(item, **update) for item in POPULAR_ITEMS), InputEvent("guest", "i9", NOW_MS + 1)]
    )
    for items in query_all_endpoints(pipeline):
        assert len(items) == 20 and not {*items} & {*POPULAR_ITEMS}
    assert not {*pipeline.get_published_lists()[-1]["items"]} & {*POPULAR_ITEMS}
    pipeline.feed_entries([ItemUpdate(item, expires=NOW_MS + 2) for item in POPULAR_ITEMS])
    assert all({*items} & {*POPULAR_ITEMS} for items in query_all_endpoints(pipeline))


def test_category_is_excluded_until_rule_is_removed(pipeline):
    updates_before, updates_after = (
        [ItemUpdate(item, categories=("adult",)) for item in POPULAR_ITEMS[index::2]] for index in (0, 1)
    )
    rule = RulesUpdate(20, False, None, None, exclude_categories=("adult",))
    pipeline.feed_entries([*updates_before, rule, *updates_after, InputEvent("guest", "i9", NOW_MS)])
    for items in [*query_all_endpoints(pipeline), pipeline.get_published_lists()[-1]["items"]]:
        assert len(items) == 20 and not {*items} & {*POPULAR_ITEMS}
    assert query_all_endpoints(pipeline, categories=["adult"]) == [[]] * 5
    pipeline.feed_entries([replace(rule, exclude_categories=())])
    assert all({*items} & {*POPULAR_ITEMS} for items in query_all_endpoints(pipeline))


def test_excluded_items_are_absent_from_all_endpoints(pipeline):
    for items in query_all_endpoints(pipeline, exclude=[*POPULAR_ITEMS, "unknown"], n=100):
        assert len({*items}) == 100 and not {*items} & {*POPULAR_ITEMS}


def test_selective_filter_returns_full_list(pipeline):
    rare_items = [f"rare{index}" for index in range(25)]
    pipeline.feed_entries(
        [ItemUpdate(item, categories=("ab"[index % 2],)) for index, item in enumerate([*rare_items, "i8"])]
    )
    pipeline.feed_entries([ItemUpdate("rare0", categories=("c",))])
    for items in query_all_endpoints(pipeline, categories=["a", "b"]):
        assert len({*items}) == 20 and {*items} <= {*rare_items[1:], "i8"}
    for items in query_all_endpoints(pipeline, categories=["a"], exclude=["rare2"]):
        assert sorted(items) == sorted(rare_items[4::2])


def test_published_list_is_full_after_mass_withdrawal():
    updates = [ItemUpdate(f"i{index}", available=index >= 275) for index in range(300)]
    pipeline = InMemoryPipeline(build_settings(), [*LOG, *updates, InputEvent("guest", "i0", NOW_MS)])
    last_message = pipeline.get_published_lists()[-1]
    assert len({*last_message["items"]}) == 20 and all(int(item[1:]) >= 275 for item in last_message["items"])
    assert last_message["scores"] == sorted(last_message["scores"], reverse=True)


def test_query_items_are_excluded_and_cart_order_is_ignored(pipeline):
    ranker, request = pipeline.ranker, Request(explain=True)
    cart = ranker.service.recommend_for_cart(["i0", "i1", "i4"], request)
    assert cart == ranker.service.recommend_for_cart(["i4", "i0", "unknown", "i1", "i0"], request)
    assert [explanation["item"] for explanation in cart["explanations"]] == cart["items"]
    for response in (cart, ranker.service.recommend_for_history(["i0", "i1", "i4"], request)):
        assert not {*response["items"]} & {"i0", "i1", "i4"}
    assert "i0" not in ranker.service.find_similar("i0", request)["items"]


def test_seen_items_are_excluded_unless_repeats_enabled():
    repeated_events = [InputEvent("u", "a", START_MS), InputEvent("u", "a", START_MS)]
    without_repeats = build_small_pipeline(*repeated_events)
    with_repeats = build_small_pipeline(*repeated_events, rules={"repeats": True})
    assert sorted(without_repeats.recommend("u")) == ["b", "c", "d"]
    assert without_repeats.get_summary()["scored"] == 5
    assert sorted(with_repeats.recommend("u")) == ["a", "b", "c", "d"]
    assert with_repeats.get_summary()["scored"] == 6


def test_rules_update_applies_mid_stream():
    pipeline = build_small_pipeline(
        InputEvent("u", "a", START_MS),
        RulesUpdate(2, True, None, None),
        InputEvent("seed-user", "a", START_MS),
    )
    assert [len(message["items"]) for message in pipeline.get_published_lists()] == [0, 0, 0, 0, 3, 2]


def test_only_seen_types_mark_item_seen():
    events = [
        InputEvent("u", item, START_MS, event_type)
        for item, event_type in zip("aabc", ["buy", "view", "view", None], strict=True)
    ]
    assert sorted(build_small_pipeline(*events, events={"seen_types": ["buy"]}).recommend("u")) == ["b", "d"]


def test_seen_flag_expires_after_seen_days():
    pipeline = build_small_pipeline(
        InputEvent("u", "a", START_MS), InputEvent("u", "b", START_MS + DAY_MS), rules={"seen_days": 1.5}
    )
    assert sorted(pipeline.recommend("u")) == ["c", "d"]
    pipeline.feed_entries([InputEvent("seed-user", "a", START_MS + 2 * DAY_MS)])
    assert sorted(pipeline.recommend("u")) == ["a", "c", "d"]


def test_type_weights_apply_and_unweighted_types_are_skipped():
    types_by_item = {"viewed": ["view"] * 3, "bought": ["buy"], "scrolled": ["scroll"] * 4}
    log = [
        (item, event_type) for _ in range(30) for item in types_by_item for event_type in types_by_item[item]
    ]
    log = [InputEvent(f"u{user}", item, START_MS, event_type) for user, (item, event_type) in enumerate(log)]
    model = {"ranking": "screen", "members": ["trending"]}
    baseline = InMemoryPipeline(build_settings(model=model), log)
    weighted = InMemoryPipeline(build_settings(model=model, events={"weights": {"view": 1, "buy": 10}}), log)
    assert baseline.recommend("unknown-user") == ["scrolled", "viewed", "bought"]
    assert weighted.recommend("unknown-user") == ["bought", "viewed"]
    assert weighted.get_summary()["skipped_by"] == {"type": 120}


def test_event_ids_are_deduplicated_within_window(monkeypatch):
    monkeypatch.setattr(deduplicator, "WINDOW_SIZE", 2)
    events = [InputEvent("u", event_id or "a", START_MS, id=event_id) for event_id in [*"xxyxzx", None, None]]
    pipeline = InMemoryPipeline(build_settings(), events[:3]).restart().feed_entries(events[3:])
    assert pipeline.get_summary()["events"] == 6
    assert pipeline.get_summary()["skipped_by"] == {"duplicate": 2}


@pytest.mark.parametrize("outlier_ms", [0, NOW_MS + 9000 * DAY_MS])
def test_outlier_timestamp_does_not_affect_other_users(outlier_ms):
    log = [ItemUpdate("i0", categories=("fresh",), expires=NOW_MS + DAY_MS), *generate_clustered_log(1100)]
    settings = build_settings(rules={"seen_days": 5, "idle_days": 5})
    # The outlier is event 1023, the last before the periodic scan for idle users.
    baseline, with_outlier = (
        InMemoryPipeline(settings, [*log[:1024], InputEvent("outlier-user", "i1", time_ms), *log[1024:]])
        for time_ms in (log[1023].ts, outlier_ms)
    )
    assert with_outlier.get_tombstones() == []
    assert with_outlier.get_summary()["scored"] == baseline.get_summary()["scored"] - (outlier_ms == 0)
    assert with_outlier.recommend("unknown-user", categories=["fresh"]) == ["i0"]
    for actual, expected in zip(
        with_outlier.get_published_lists()[1024:], baseline.get_published_lists()[1024:], strict=True
    ):
        assert len({*actual["items"]} & {*expected["items"]}) >= 15


@pytest.mark.parametrize(("idle_days", "expected_deleted"), [(None, []), (1, []), (0.5, ["seed-user"])])
def test_idle_users_are_deleted(idle_days, expected_deleted):
    pipeline = build_small_pipeline(*generate_clustered_log(1030), rules={"idle_days": idle_days})
    assert pipeline.get_tombstones() == expected_deleted
    assert pipeline.ranker.service.get_history("seed-user") == (
        [] if expected_deleted else ["d", "c", "b", "a"]
    )


def test_watermark_jumps_when_confirmed_by_multiple_users():
    log = generate_clustered_log(1030)
    shifted_events = [
        replace(event, user=f"new{event.ts % 7}", ts=event.ts + 30 * DAY_MS + MINUTE_MS)
        for event in log[1000:]
    ]
    pipeline = InMemoryPipeline(build_settings(rules={"idle_days": 7}), log[:1000] + shifted_events)
    assert (len(pipeline.get_tombstones()), pipeline.get_summary()["users"]) == (60, 7)


def test_single_client_time_zone_skew_does_not_expire_items():
    skewed_event = InputEvent("skewed-user", "i1", NOW_MS + 60 * MINUTE_MS)
    expiring_item = ItemUpdate("news", categories=("fresh",), expires=NOW_MS + 30 * MINUTE_MS)
    pipeline = InMemoryPipeline(
        build_settings(), [*LOG, expiring_item, skewed_event, InputEvent("u1", "i2", NOW_MS)]
    )
    assert pipeline.recommend("u1", categories=["fresh"]) == ["news"]


def test_alias_only_user_is_deleted_when_idle():
    log = generate_clustered_log(1030)
    pipeline = InMemoryPipeline(
        build_settings(rules={"idle_days": 0.5}), [*log[:20], AliasUser("u", "cookie"), *log[20:]]
    )
    assert pipeline.get_tombstones() == ["u"]
    assert b"cookie" not in pipeline.create_snapshots()["clusterer", 0]["metadata"].tobytes()


@pytest.mark.parametrize("step_ms", [0, 10 * MINUTE_MS], ids=["single-jump", "incremental"])
def test_single_client_clock_skew_does_not_expire_items_or_users(step_ms):
    log = generate_clustered_log(700)
    now_ms = log[-1].ts
    future_events = [
        InputEvent("skewed-user", f"i{index}", now_ms + (index * step_ms or 23 * 60 * MINUTE_MS))
        for index in range(1, 400)
    ]
    expiring_item = ItemUpdate("offer", categories=("fresh",), expires=now_ms + 60 * MINUTE_MS)
    pipeline = InMemoryPipeline(
        build_settings(rules={"idle_days": 0.5}), [*log, expiring_item, *future_events]
    )
    assert (pipeline.recommend("u1", categories=["fresh"]), pipeline.get_tombstones()) == (["offer"], [])


def test_item_expires_by_wall_clock_without_events(monkeypatch):
    pipeline = InMemoryPipeline(
        build_settings(), [*LOG, *(ItemUpdate(item, expires=NOW_MS + DAY_MS) for item in POPULAR_ITEMS)]
    )
    for wall_clock_ms, is_recommended in (
        (NOW_MS + DAY_MS - 1, True),
        (NOW_MS + DAY_MS, False),
        (NOW_MS + 400 * DAY_MS, True),
    ):
        monkeypatch.setattr("time.time_ns", lambda wall_clock_ms=wall_clock_ms: wall_clock_ms * 1_000_000)
        actual = [bool({*items} & {*POPULAR_ITEMS}) for items in query_all_endpoints(pipeline)]
        assert actual == [is_recommended] * 5


@pytest.mark.parametrize("rules", [{}, {"repeats": True}, {"seen_days": 1}])
@pytest.mark.parametrize("event_type", ["dislike", "Dislike", "RETURN"])
def test_disliked_item_is_excluded_under_every_rule(event_type, rules):
    events = [
        InputEvent("u", "a", START_MS + 1, event_type),
        InputEvent("u", "a", START_MS),
        InputEvent("u", "z", START_MS + 9 * DAY_MS),
    ]
    pipeline = build_small_pipeline(
        *events, rules=rules, events={"weights": {"view": 1}, "dislike_types": ["return"]}
    )
    for items in (
        pipeline.recommend("u"),
        *(response["items"] for response in pipeline.get_published_lists()[4:]),
    ):
        assert {*items} - {"z"} == {*"bcd"}


@pytest.mark.parametrize("preset", ["default", "isgd"])
def test_dislike_does_not_train_model(preset):
    baseline = InMemoryPipeline(build_settings(preset), LOG)
    dislikes = [
        InputEvent(f"u{user}", item, NOW_MS, "dislike") for user in range(50) for item in ("i299", "bad")
    ]
    with_dislikes = InMemoryPipeline(build_settings(preset), [*LOG, *dislikes])
    assert with_dislikes.ranker.service.get_history("u1") == baseline.ranker.service.get_history("u1")
    assert with_dislikes.recommend("u55", n=100) == baseline.recommend("u55", n=100)
    assert with_dislikes.get_summary()["scored"] == baseline.get_summary()["scored"]


def test_types_are_case_insensitive_and_skipped_types_reported():
    events = [
        InputEvent("u", item, START_MS, event_type)
        for item, event_type in zip("abc", ["Buy", "Hover", "Hover"], strict=True)
    ]
    pipeline = build_small_pipeline(*events, events={"weights": {"buy": 2}})
    assert pipeline.ranker.service.get_history("u") == ["a"]
    assert pipeline.get_summary()["skipped_types"] == {"Hover": 2}
