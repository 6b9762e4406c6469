"""A backfill is old relative to the bulk of the events, so a few recent events cannot make history one."""

import pytest
from msgspec.structs import replace

from ripieno.checks.logs import generate_clustered_log
from ripieno.checks.pipeline import build_settings
from ripieno.models.event import DAY_MS
from ripieno.pipeline.blocks.entries import InputEvent
from ripieno.pipeline.runner import Runner
from ripieno.pipeline.stages.stage import StageMode

LOG = generate_clustered_log(4000, user_count=400, item_count=300)
TODAY_MS = LOG[-1].ts + 1000 * DAY_MS


def evaluate(events):
    runner = Runner(build_settings(), StageMode.EVALUATE)
    runner.feed_entries(events)
    return runner.get_summary()


@pytest.fixture(scope="module")
def expected_summary():
    return evaluate(LOG)


@pytest.mark.parametrize("start_index", [0, 2000], ids=["before-history", "during-history"])
@pytest.mark.parametrize(("click_count", "user_count"), [(16, 16), (40, 40), (40, 3), (40, 1)])
def test_recent_test_clicks_do_not_turn_history_into_backfill(
    expected_summary, start_index, click_count, user_count
):
    clicks = [
        InputEvent(f"tester{index % user_count}", f"i{index}", TODAY_MS + index)
        for index in range(click_count)
    ]
    summary = evaluate([*LOG[:start_index], *clicks, *LOG[start_index:]])
    assert summary["backfilled"] <= click_count + 16
    assert summary["scored"] >= expected_summary["scored"] - click_count - 16
    assert summary["recall"] == pytest.approx(expected_summary["recall"], abs=0.03)


def test_smaller_history_after_live_traffic_is_backfill():
    live_events = [replace(event, ts=event.ts + 1000 * DAY_MS) for event in LOG[1000:]]
    assert evaluate([*live_events, *LOG[:1000]])["backfilled"] == 1000


def test_live_traffic_is_scored_after_larger_history():
    live_events = [replace(event, ts=event.ts + 1000 * DAY_MS) for event in LOG[3000:]]
    events = [*live_events[:500], *LOG[:3000]]
    initial_summary, summary = evaluate(events), evaluate([*events, *live_events[500:]])
    assert summary["backfilled"] == initial_summary["backfilled"] <= 500 + 16
    assert summary["scored"] > initial_summary["scored"] + 300
