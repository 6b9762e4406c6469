"""The effect of invalid item ids, event bursts and backfills on other users' lists."""

import pytest
from msgspec.structs import replace

from ripieno.checks.logs import MINUTE_MS, generate_clustered_log
from ripieno.checks.pipeline import build_settings
from ripieno.models.event import DAY_MS
from ripieno.pipeline import persistence
from ripieno.pipeline.blocks.entries import InputEvent, ItemUpdate, RulesUpdate
from ripieno.pipeline.runner import Runner
from ripieno.pipeline.serving.request import Request
from ripieno.pipeline.stages.stage import StageMode

USERS = [f"u{user}" for user in range(200)]
RARE_ITEMS = [f"rare{item_index}" for item_index in range(20)]
# The set of popular items drifts, as with news, so the stack learns a high weight for `trending`.
LOG = [
    replace(event, item=f"i{int(event.item[1:]) + index // 20}")
    for index, event in enumerate(
        generate_clustered_log(10_000, user_count=200, item_count=40, cluster_count=1)
    )
]
NOW_MS = LOG[-1].ts


@pytest.fixture(scope="module")
def trained_snapshot():
    runner = Runner(build_settings(), StageMode.READ)
    runner.feed_entries(InputEvent(user, item, LOG[0].ts) for item in RARE_ITEMS for user in USERS[:5])
    runner.feed_entries(LOG)
    return persistence.snapshot_runner(runner)


@pytest.fixture
def runner(trained_snapshot):
    return persistence.restore_runner(trained_snapshot)


def compute_exposure_fraction(runner, items, users=USERS, **request):
    """Return the fraction of positions in the lists for `users` that hold one of `items`."""
    recommended_items = [
        item for user in users for item in runner.ranker.service.recommend(user, Request(**request))["items"]
    ]
    return sum(item in items for item in recommended_items) / len(recommended_items)


@pytest.mark.parametrize(
    "items", [RARE_ITEMS, [f"new{item_index}" for item_index in range(20)]], ids=["rare", "new"]
)
@pytest.mark.parametrize("burst_size", [3000, 20_000])
@pytest.mark.parametrize(
    ("get_user_id", "max_fraction"),
    [(lambda _: "bot", 0.02), (lambda _: "u9", 0.02), (str, 0.1), (lambda index: str(index // 5), 0.1)],
    ids=["new-user", "established-user", "unique-ids", "short-visits"],
)
def test_burst_has_bounded_exposure(runner, get_user_id, max_fraction, burst_size, items):
    runner.feed_entries(
        InputEvent(get_user_id(index), items[index % 20], NOW_MS + 10 * index) for index in range(burst_size)
    )
    assert compute_exposure_fraction(runner, items) <= max_fraction
    assert runner.ranker.service.get_history(get_user_id(burst_size - 1))[0] == items[-1]


def test_repeats_from_one_id_are_limited_in_new_app():
    runner = Runner(build_settings(), StageMode.READ)
    runner.feed_entries(LOG[:1000])
    runner.feed_entries(InputEvent("bot", RARE_ITEMS[index % 20], LOG[1000].ts) for index in range(3000))
    assert compute_exposure_fraction(runner, RARE_ITEMS) <= 0.02


def test_established_users_can_make_new_item_trend(runner):
    runner.feed_entries(InputEvent(user, "hit", NOW_MS) for user in USERS[:20])
    # The item is in at least 95% of the 20-item lists. The remainder depends on the random seed.
    assert 20 * compute_exposure_fraction(runner, ["hit"], USERS[20:]) >= 0.95


def test_repeats_from_one_user_do_not_promote_item(runner):
    runner.feed_entries([RulesUpdate(20, True, None, None), *[InputEvent("u1", "own", NOW_MS)] * 50])
    assert compute_exposure_fraction(runner, ["own"], ["u1"]) == 0.05
    assert compute_exposure_fraction(runner, ["own"], USERS[2:]) <= 0.02


@pytest.mark.parametrize(
    ("catalog_size", "catalog_only", "is_recommended"),
    [(600, None, False), (100, None, True), (600, False, True), (100, True, False)],
    ids=["complete", "partial", "forced-off", "forced-on"],
)
def test_id_outside_complete_catalog_is_not_recommended(runner, catalog_size, catalog_only, is_recommended):
    runner.feed_entries([RulesUpdate(20, False, None, None, catalogue_only=catalog_only)])
    runner.feed_entries(ItemUpdate(f"i{item_index}", "A title") for item_index in range(catalog_size))
    runner.feed_entries(InputEvent(f"cookie{index}", f"junk{index}", NOW_MS) for index in range(3000))
    runner.feed_entries(InputEvent(user, "junk", NOW_MS) for user in USERS[:100])
    assert (compute_exposure_fraction(runner, ["junk"], [*USERS[100:], "unknown-user"]) > 0) == is_recommended
    runner.feed_entries([ItemUpdate("junk")])
    assert compute_exposure_fraction(runner, ["junk"], [*USERS[100:], "unknown-user"], n=100) > 0


def test_catalog_without_best_sellers_is_incomplete(runner):
    best_sellers = runner.ranker.service.recommend("unknown-user", Request())["items"]
    catalog = dict.fromkeys(event.item for event in LOG if event.item not in best_sellers)
    runner.feed_entries(ItemUpdate(item, "A title") for item in catalog)
    assert compute_exposure_fraction(runner, best_sellers, ["unknown-user"]) >= 0.8


def test_withdrawals_do_not_complete_catalog(runner):
    runner.feed_entries(ItemUpdate(f"i{item_index}", available=False) for item_index in range(500))
    assert len(runner.ranker.service.recommend("unknown-user", Request())["items"]) == 20


def test_backfill_trains_without_trending(runner):
    old_items = [f"old{item_index}" for item_index in range(40)]
    initial_state = runner.ranker.service.get_history("u1"), runner.get_summary()["scored"]
    runner.feed_entries(
        InputEvent(
            user, old_items[(index + step) % 40], NOW_MS - 730 * DAY_MS + (5 * index + step) * MINUTE_MS
        )
        for index, user in enumerate([*USERS, "inactive-user"])
        for step in range(5)
    )
    assert compute_exposure_fraction(runner, old_items, ["unknown-user", *USERS]) < 0.01
    assert (runner.ranker.service.get_history("u1"), runner.get_summary()["scored"]) == initial_state
    assert runner.ranker.service.get_history("inactive-user") == old_items[4::-1]
    assert {*runner.ranker.service.find_similar("old10", Request(n=2))["items"]} == {"old9", "old11"}
