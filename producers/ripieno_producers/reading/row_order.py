"""Detection of a log whose row order, where times do not determine it, reveals each event's item."""

import numpy as np
import polars as pl

from ripieno_common.errors import SourceError, quote_value

ROW_ORDERS = ("keep", "shuffle")
MIN_EXCESS_REPEATS, MIN_EXCESS_FRACTION = 50, 0.03
"""How many more events than in a random order must repeat the previous item, as a count and a fraction."""
MIN_CONTIGUITY = 0.75
"""The fraction of an item's nearby recurrences that must be immediate. A popular item is interleaved with
others, and a grouped one is not."""
NEARBY_RUN_COUNT = 10
"""An item recurs nearby if it does so within this many runs of equal items."""


def check_row_order_option(row_order: str | None) -> None:
    """Raise `SourceError` unless `row_order` is None or in `ROW_ORDERS`."""
    if row_order not in (None, *ROW_ORDERS):
        raise SourceError(f"--row-order must be keep or shuffle, got {quote_value(str(row_order))}.")


def shuffle_ties(events: pl.DataFrame, is_timed: bool) -> pl.DataFrame:
    """Return the time-sorted `events` with ties in a seeded random order. Unless `is_timed`, all are ties."""
    shuffled = events[np.random.default_rng(0).permutation(len(events))]
    return shuffled.sort("ts", maintain_order=True) if is_timed else shuffled.with_columns(events["ts"])


def reject_item_grouping(events: pl.DataFrame, time_column: str | None) -> None:
    """Raise `SourceError` if the ties among the time-sorted `events` are grouped by item.

    A model would learn to predict the previous row's item, and report a recall that it cannot achieve.
    `time_column` is the name of the source's time column. If it is None, all events are ties.
    """
    excess_fraction, contiguity = measure_item_grouping(events, time_column is not None)
    if (
        excess_fraction < MIN_EXCESS_FRACTION
        or excess_fraction * len(events) < MIN_EXCESS_REPEATS
        or contiguity < MIN_CONTIGUITY
    ):
        return
    cause = (
        "The log has no time column, and its rows are"
        if time_column is None
        else f"Rows with equal times in the column {quote_value(time_column)} are"
    )
    raise SourceError(
        f"{cause} sorted or grouped by item: {excess_fraction:.0%} more of the events than in a random order "
        "have the item of the previous row. The model would learn that order, and its recall would be "
        "inflated. Name a column of exact times with --time-col, or export the rows in the order in which "
        "they happened. If that order is lost, pass --row-order shuffle. If this is that order, pass "
        "--row-order keep."
    )


def measure_item_grouping(events: pl.DataFrame, is_timed: bool) -> tuple[float, float]:
    """Return (excess fraction, contiguity) of the time-sorted `events`. Unless `is_timed`, all are ties.

    A repeat is an event with the time and item of the previous one, and another user. Both results count the
    repeats beyond those expected if ties were in random order: as a fraction of the events, and as a fraction
    of all nearby recurrences. Both are 0 if even all repeats are too few to reject the log.
    """
    ts, user, item = pl.col("ts"), pl.col("user"), pl.col("item")
    rows = events.select(user, item, ts=ts if is_timed else pl.lit(0)).with_columns(
        continues_run=((ts == ts.shift()) & (item == item.shift())).fill_null(False)
    )
    # One user's consecutive events on an item, such as a view and a purchase, count as one.
    is_distinct = ~pl.col("continues_run") | (user != user.shift())
    repeat_count = rows.select((is_distinct & pl.col("continues_run")).sum()).item()
    if repeat_count < max(MIN_EXCESS_REPEATS, MIN_EXCESS_FRACTION * len(events)):
        return 0.0, 0.0
    rows = rows.filter(is_distinct)
    count = pl.col("len").cast(pl.Float64)
    expected_count = (
        rows.group_by(ts, item).len().select((count * (count - 1) / count.sum().over(ts)).sum()).item()
    )
    is_recurrence = pl.any_horizontal(
        (ts == ts.shift(lag)) & (item == item.shift(lag)) for lag in range(2, NEARBY_RUN_COUNT + 1)
    )
    recurrence_count = rows.filter(~pl.col("continues_run")).select(is_recurrence.sum()).item()
    excess_count = max(0.0, repeat_count - expected_count)
    return excess_count / len(events), excess_count / max(1.0, excess_count + recurrence_count)
