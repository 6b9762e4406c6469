"""A log whose row order reveals the items is rejected, and one in a natural order is not."""

import numpy as np
import polars as pl
import pytest

from ripieno_common.errors import SourceError
from ripieno_common.protocol.limits import DAY_MS
from ripieno_producers.logs import LogOptions, events_of
from ripieno_producers.synthetic import generate

EVENTS = generate(5000, 300, 200).events.select("user", "item", "ts")
TIME_COLUMNS = {"none": [], "equal": [pl.col("ts").first()], "days": [pl.col("ts") // DAY_MS * DAY_MS]}
BY_ITEM = EVENTS.sort("item", maintain_order=True)
GROUPED_FRAMES = {
    "sorted": BY_ITEM,
    "descending": BY_ITEM.reverse(),
    "grouped": EVENTS.sort(pl.col("item").hash(0), "user"),
    "sorted shards": EVENTS.sort(pl.int_range(pl.len()) // 1000, "item"),
}


@pytest.mark.parametrize("times", TIME_COLUMNS)
@pytest.mark.parametrize("order", GROUPED_FRAMES)
def test_ties_grouped_by_item_are_rejected(order, times):
    with pytest.raises(SourceError, match=r"grouped by item.*--time-col.*--row-order shuffle"):
        events_of(GROUPED_FRAMES[order].select("user", "item", *TIME_COLUMNS[times]), LogOptions(limit=100))


@pytest.mark.parametrize("times", TIME_COLUMNS)
def test_natural_orders_are_accepted(times):
    is_top_story = pl.Series(np.random.default_rng(0).random(len(EVENTS)) < 0.9)
    top_story = pl.when(is_top_story).then(pl.format("story-{}", pl.int_range(pl.len()) // 500))
    for frame in (
        EVENTS,
        EVENTS.sort("user", "item"),
        EVENTS.select(pl.all().repeat_by(3).explode(empty_as_null=False)),
        EVENTS.with_columns(item=top_story.otherwise("item")),
    ):
        assert len(events_of(frame.select("user", "item", *TIME_COLUMNS[times])).events) == len(frame)


def test_exact_times_override_row_order():
    assert events_of(BY_ITEM).events["ts"].equals(EVENTS["ts"])


@pytest.mark.parametrize("times", TIME_COLUMNS)
def test_row_order_option_keeps_or_shuffles_ties(times):
    frame = BY_ITEM.select("user", "item", *TIME_COLUMNS[times])
    kept, shuffled = (events_of(frame, LogOptions(row_order=order)).events for order in ("keep", "shuffle"))
    assert shuffled["ts"].equals(kept["ts"])
    assert sorted(shuffled.select("user", "item").rows()) == sorted(frame.select("user", "item").rows())
    events_of(shuffled.select(frame.columns))
    with pytest.raises(SourceError, match="must be keep or shuffle"):
        events_of(frame, LogOptions(row_order="random"))
