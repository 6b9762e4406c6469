"""Running sums of the prequential ranking metrics."""

from typing import Any

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.state import State, aligned_zeros, allocate_resizable, check_range, per_item, per_user
from ripieno.models.event import MAX_EVENT_TYPES
from ripieno.models.ranking.baseline import HALF_LIVES
from ripieno.models.records import AFTER_EVENT, BEFORE_EVENT, CUTOFF
from ripieno.models.tables.history import GAP_CATEGORIES, RETURNING, SAME_INSTANT
from ripieno.models.tables.user_lists import UserLists

CUTOFFS = (1, 5, 10, CUTOFF)
STORED_LIST_METRICS = ("served_recall", "basket_recall", "visit_recall")
"""Metrics that score an event against an earlier list: the one published after the user's previous event, the
one before their current basket, and the one before their current return visit.
"""
METRICS = (*(f"recall@{cutoff}" for cutoff in CUTOFFS), "ndcg", "mrr", *STORED_LIST_METRICS)
HITS_COLUMN = METRICS.index(f"recall@{CUTOFF}")

SCORED_COLUMN, RETURN_VISIT_COLUMN, COMPARED_COLUMN = range(len(METRICS), len(METRICS) + 3)
"""After `METRICS`, a row of sums counts the scored events, those in a return visit, and those that were also
scored against the stored baseline lists.
"""
FIRST_STORED_BASELINE_COLUMN = COMPARED_COLUMN + 1
"""The baseline's hits for each of `STORED_LIST_METRICS`."""
FIRST_BASELINE_COLUMN = FIRST_STORED_BASELINE_COLUMN + len(STORED_LIST_METRICS)
"""The popularity baseline's hits for each of `HALF_LIVES`."""

BUCKET_COUNT, EVENTS_PER_BUCKET = 10, 1000
"""The recent window is a ring of buckets: the current one, and the full ones before it."""

_USER_GROUP_COUNT = 512
_COLUMN_COUNT = FIRST_BASELINE_COLUMN + len(HALF_LIVES)
_NDCG_COLUMN, _MRR_COLUMN, _FIRST_STORED_LIST_COLUMN = range(len(CUTOFFS), len(CUTOFFS) + 3)
_CURVE_POINT_COUNT = 128


def get_denominator_column(metric: str) -> int:
    """Return the column that counts the events over which `metric` is averaged."""
    return RETURN_VISIT_COLUMN if metric == "visit_recall" else SCORED_COLUMN


class MetricAccumulator(State):
    """Accumulates the metrics overall, in a recent window, and along a learning curve.

    Sums are kept per group of users. That gives clustered standard errors in bounded memory, and the sums
    hold no per-user data that a deletion would have to erase.
    """

    def __init__(self) -> None:
        self.event_count = self.rate_limited_count = self.backfill_count = 0
        self.sums = aligned_zeros(np.float64, _USER_GROUP_COUNT, _COLUMN_COUNT)
        self.recent_sums = aligned_zeros(np.float32, BUCKET_COUNT, _USER_GROUP_COUNT, _COLUMN_COUNT)
        self.gap_category_counts = aligned_zeros(np.int64, len(GAP_CATEGORIES), 2)
        self.event_type_counts = aligned_zeros(np.int64, 1 + MAX_EVENT_TYPES, 2)
        """Like `gap_category_counts`, it has the columns (scored events, hits)."""
        self.gap_category_baseline_counts = aligned_zeros(np.int64, len(GAP_CATEGORIES), 1 + len(HALF_LIVES))
        """The events on which the baseline was scored, and then its hits for each of `HALF_LIVES`."""
        self.curve = aligned_zeros(np.float64, _CURVE_POINT_COUNT, _COLUMN_COUNT)
        self.curve_stride = 64
        """The number of events per point of `curve`. It doubles whenever the curve is full."""
        self.is_active_user = per_user(np.bool_)
        self.served_lists = UserLists(2 * CUTOFF)
        self.basket_lists = UserLists(2 * CUTOFF, is_persistent=False)
        self.visit_lists = UserLists(2 * CUTOFF)
        """For each of `STORED_LIST_METRICS`, a row holds the model's list followed by the baseline's."""
        self.scorer_counts = allocate_resizable(np.int64, 0, 2)
        """For each source, member and stacker: its hits, and the events scored since it was added."""
        self.has_interaction = per_item(np.bool_)
        self.last_recommended_at = per_item(np.int64)
        """The `event_count` at which the item was last in a list."""
        self._row = aligned_zeros(np.float64, _COLUMN_COUNT)

    def validate(self, user_capacity: int, item_capacity: int) -> None:
        super().validate(user_capacity, item_capacity)
        count, stride = self.event_count, self.curve_stride
        max_count, stride_limit = stride * _CURVE_POINT_COUNT, 2**62 // _CURVE_POINT_COUNT
        check_range(
            0 < stride < stride_limit, "MetricAccumulator.curve_stride", f"1 to {stride_limit - 1}", stride
        )
        check_range(0 <= count <= max_count, "MetricAccumulator.event_count", f"0 to {max_count}", count)

    @kernel
    def merge_user(self, user: int, visitor: int) -> None:
        if self.is_active_user[visitor]:
            self.is_active_user[user] = True
            self.basket_lists.transfer_row(user, visitor)
            self.visit_lists.transfer_row(user, visitor)

    @kernel
    def try_add_results(self, test_events: np.ndarray, lists: np.ndarray, hits: np.ndarray) -> bool:
        """Score a batch of events. Return False, with no change, if `reserve` must be called first.

        Args:
            test_events: A `TEST_DTYPE` array, in log order.
            lists: By event and `BEFORE_EVENT` or `AFTER_EVENT`: `CUTOFF` items from the model, followed by
                `CUTOFF` from the baseline.
            hits: By event and scorer: whether the scorer's list contained the event's item.
        """
        max_user = max_item = 0
        for test_event in test_events:
            max_user, max_item = max(max_user, test_event.user), max(max_item, test_event.item)
        for item in lists.reshape(-1):
            max_item = max(max_item, item)
        if max_user + 1 >= len(self.is_active_user) or max_item + 1 >= len(self.has_interaction):
            return False
        for index, test_event in enumerate(test_events):
            self._advance_windows()
            user = test_event.user
            lists_before = lists[index, BEFORE_EVENT]
            lists_after = lists[index, AFTER_EVENT]
            if test_event.gap_category != SAME_INSTANT:
                _store_lists(lists_before, self.basket_lists, user)
            if test_event.gap_category == RETURNING:
                _store_lists(lists_before, self.visit_lists, user)
            if test_event.is_scored:
                self._score_event(test_event, lists_before, hits[index])
            if lists_after[0] or lists_after[CUTOFF] or self.served_lists.row_by_user[user]:
                _store_lists(lists_after, self.served_lists, user)
            self.event_count += 1
            self.rate_limited_count += test_event.is_rate_limited
            self.backfill_count += test_event.is_backfill
            self.is_active_user[user] = self.has_interaction[test_event.item] = True
            for item in lists_before[:CUTOFF]:
                self.last_recommended_at[item] = self.event_count
        return True

    @kernel
    def _advance_windows(self) -> None:
        """Clear a recent bucket when it starts, and halve the resolution of a full curve."""
        if self.event_count % EVENTS_PER_BUCKET == 0:
            self.recent_sums[self.event_count // EVENTS_PER_BUCKET % BUCKET_COUNT] = 0
        if self.event_count == self.curve_stride * _CURVE_POINT_COUNT:
            self.curve_stride *= 2
            for point in range(_CURVE_POINT_COUNT):
                for column in range(_COLUMN_COUNT):
                    pair = self.curve[2 * point : 2 * point + 2, column]
                    self.curve[point, column] = sum(pair)

    @kernel
    def _score_event(self, test_event: Any, lists_before: np.ndarray, hits: np.ndarray) -> None:
        """Compute the metrics of `test_event`, and add them to all sums."""
        row, user, position = self._row, test_event.user, _find_position(lists_before, test_event.item)
        is_hit = position < CUTOFF
        for column, cutoff in enumerate(CUTOFFS):
            row[column] = position < cutoff
        row[_NDCG_COLUMN], row[_MRR_COLUMN] = is_hit / np.log2(position + 2), is_hit / (position + 1)
        for metric_index, stored_lists in enumerate((self.served_lists, self.basket_lists, self.visit_lists)):
            lists = stored_lists.items[stored_lists.row_by_user[user]]
            row[_FIRST_STORED_LIST_COLUMN + metric_index] = _find_position(lists, test_event.item) < CUTOFF
            row[FIRST_STORED_BASELINE_COLUMN + metric_index] = (
                _find_position(lists[CUTOFF:], test_event.item) < CUTOFF
            )
        row[SCORED_COLUMN] = 1
        row[RETURN_VISIT_COLUMN] = self.visit_lists.row_by_user[user] > 0
        row[COMPARED_COLUMN] = 1
        baseline_counts = self.gap_category_baseline_counts[test_event.gap_category]
        baseline_counts[0] += 1
        for half_life_index in range(len(HALF_LIVES)):
            baseline_hit = test_event.baseline_hit_mask >> half_life_index & 1
            row[FIRST_BASELINE_COLUMN + half_life_index] = baseline_hit
            baseline_counts[1 + half_life_index] += baseline_hit
        for scorer, counts in enumerate(self.scorer_counts):
            counts[0], counts[1] = counts[0] + hits[scorer], counts[1] + 1
        user_group = user % _USER_GROUP_COUNT
        bucket = self.event_count // EVENTS_PER_BUCKET % BUCKET_COUNT
        for column in range(_COLUMN_COUNT):
            self.sums[user_group, column] += row[column]
            self.recent_sums[bucket, user_group, column] += row[column]
            self.curve[self.event_count // self.curve_stride, column] += row[column]
        for column, count in enumerate((True, is_hit)):
            self.gap_category_counts[test_event.gap_category, column] += count
            self.event_type_counts[test_event.type, column] += count


@kernel
def _find_position(items: np.ndarray, item: int) -> int:
    """Return the position of `item` among the first `CUTOFF` of `items`, or `CUTOFF` if it is absent."""
    for position in range(CUTOFF):
        if items[position] == item:
            return position
    return CUTOFF


@kernel
def _store_lists(lists: np.ndarray, stored_lists: UserLists, user: int) -> None:
    row = stored_lists.items[stored_lists.acquire_row(user)]
    for position in range(len(row)):
        row[position] = lists[position]
