"""The ranker's per-user interaction history, and the query that summarizes it for one list."""

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.state import ITEM, USER, ScratchState, State, aligned_zeros, per_user
from ripieno.models.event import BACKFILL_AGE_MS, SECOND_MS, Event
from ripieno.models.tables.interactions import (
    CELL_ITEM,
    DECAYED_COUNT,
    InteractionTable,
    UserInteractions,
    compute_cell_count,
    encode_timestamp,
    probe_table,
    update_cell,
)
from ripieno.models.tables.recent_items import RecentItems, count_items, move_to_front

HISTORY_DEPTH = 20
"""The number of recent distinct items that are stored per user."""
VISIT_TIMEOUT_MS = 30 * 60 * SECOND_MS
"""A longer gap between a user's events starts a new visit."""

_NEW_USER_SECONDS = 3600
"""A user is new for this long after their first event, and established from then on."""

_BACKFILL_SLOT_COUNT = 1024

MAX_VISIT_ITEMS = 1500
"""A request for an anonymous visit or a cart uses at most this many of its items, the last ones."""

UNKNOWN_GAP = -1
"""The gap of a new user, and of a published list, which is ranked before its time of use is known."""

NEW_USER, SAME_INSTANT, SAME_VISIT, RETURNING = range(4)
GAP_CATEGORIES = ("new_user", "same_instant", "same_visit", "returning")
"""The name of each result of `classify_gap`."""

TARGET_NEXT_ITEM, TARGET_VISIT, TARGET_CART = range(3)
"""What a list predicts: the next item, all items of a visit that is starting, or the rest of a cart."""


@kernel
def classify_gap(gap_ms: int) -> int:
    """Return the gap category for `gap_ms`, the time since the user's last event or `UNKNOWN_GAP`."""
    if gap_ms == UNKNOWN_GAP:
        return NEW_USER
    return SAME_INSTANT if gap_ms == 0 else SAME_VISIT if gap_ms <= VISIT_TIMEOUT_MS else RETURNING


class Query(ScratchState):
    """The user, time and recent history for which a list is ranked.

    It is built before the event that the list is scored against, so it cannot leak that event. `user` is 0
    for an anonymous visit. The counts are the user's values of the same arrays in `History`.
    """

    def __init__(self) -> None:
        self.user = 0
        self.target = TARGET_NEXT_ITEM
        self.is_established = False
        self.event_count = self.visit_count = self.visit_event_count = self.instant_event_count = 0
        self.items = aligned_zeros(np.uint32, HISTORY_DEPTH)
        """The user's `size` most recent distinct items, newest first, zero-padded, or a whole cart."""
        self.size = 0
        self._now = 0
        self._anonymous_cells = aligned_zeros(
            np.uint32, compute_cell_count(MAX_VISIT_ITEMS), DECAYED_COUNT + 1
        )
        """The interaction hash table of an anonymous visit."""
        self._anonymous_cell_count = 1

    @kernel
    def now(self) -> int:
        """Return the query's event time in Unix milliseconds. See `Member.USES_TIME`."""
        return self._now

    @kernel
    def _load_items(self, recent_items: np.ndarray) -> None:
        self.size = count_items(recent_items)
        for index in range(HISTORY_DEPTH):
            self.items[index] = recent_items[index] if index < self.size else 0


class BackfillContext(State):
    """The most recent backfilled items of each user, which are the context for training on the next one.

    It is a direct-mapped cache: a user evicts the previous owner of their row.
    """

    def __init__(self) -> None:
        self.users = aligned_zeros(USER, _BACKFILL_SLOT_COUNT)
        self.items = aligned_zeros(ITEM, _BACKFILL_SLOT_COUNT, HISTORY_DEPTH)

    @kernel
    def forget(self, users: np.ndarray) -> None:
        for user in users:
            if self.users[user % _BACKFILL_SLOT_COUNT] == user:
                self.users[user % _BACKFILL_SLOT_COUNT], self.items[user % _BACKFILL_SLOT_COUNT] = 0, 0

    @kernel
    def acquire_row(self, user: int) -> int:
        """Return the row of `user`, cleared if it belonged to another user."""
        row = user % _BACKFILL_SLOT_COUNT
        if self.users[row] != user:
            self.users[row], self.items[row] = user, 0
        return row


class History(State):
    """Each user's recent items, interactions, and event and visit counters."""

    def __init__(self) -> None:
        self.recent_items = RecentItems(HISTORY_DEPTH)
        self.backfill = BackfillContext()
        self.interactions = InteractionTable(DECAYED_COUNT)
        self.last_event_times = per_user(np.int64)
        """In Unix milliseconds."""
        self.first_event_times = per_user(np.uint32)
        """From `encode_timestamp`."""
        self.event_counts = per_user(np.uint32)
        self.visit_counts = per_user(np.uint32)
        self.visit_event_counts = per_user(np.uint32)
        """The number of events in the user's latest visit."""
        self.instant_event_counts = per_user(np.uint32)
        """The number of consecutive events with the timestamp of the user's last event."""
        self.mean_log_gap = 0.0
        """The moving average of `log(1 + gap_ms)` between consecutive events of a user, over all users."""

    @kernel
    def merge_user(self, user: int, visitor: int) -> None:
        if self.event_counts[visitor]:
            self._record_first_event(user, self.first_event_times[visitor])
            self.event_counts[user] += self.event_counts[visitor]
            self.visit_counts[user] += self.visit_counts[visitor]
            self.last_event_times[user] = self.last_event_times[visitor]
            self.visit_event_counts[user] = self.visit_event_counts[visitor]
            self.instant_event_counts[user] = self.instant_event_counts[visitor]

    @kernel
    def get_gap_ms(self, user: int, time: int) -> int:
        """Return the absolute difference of `time` from the last event of `user`, or `UNKNOWN_GAP`."""
        return abs(time - self.last_event_times[user]) if self.event_counts[user] else UNKNOWN_GAP

    @kernel
    def build_query(self, query: Query, user: int, now: int, gap_ms: int) -> None:
        """Fill `query` for `user` at `now`, in Unix milliseconds. `gap_ms` determines its target."""
        query.user, query._now = user, now
        query.is_established = 0 < self.first_event_times[user] < encode_timestamp(now) - _NEW_USER_SECONDS
        query.target = TARGET_VISIT if classify_gap(gap_ms) == RETURNING else TARGET_NEXT_ITEM
        query.event_count, query.visit_count = self.event_counts[user], self.visit_counts[user]
        query._anonymous_cells[0], query._anonymous_cell_count = 0, 1
        query.visit_event_count = self.visit_event_counts[user]
        query.instant_event_count = self.instant_event_counts[user]
        query._load_items(self.recent_items.get_view(user).items)

    @kernel
    def build_serving_query(self, query: Query, user: int, watermark: int) -> int:
        """Fill `query` for a request by `user`, and return the user's gap in milliseconds.

        Its time is `watermark`, or that of the user's last event if that is later.
        """
        now = max(watermark, self.last_event_times[user])
        gap_ms = self.get_gap_ms(user, now)
        self.build_query(query, user, now, gap_ms)
        return gap_ms

    @kernel
    def build_anonymous_query(self, query: Query, items: np.ndarray, now: int, target: int) -> None:
        """Fill `query` for an anonymous visit with `items`, oldest first.

        The interactions are assumed to precede `now`, in Unix milliseconds, at intervals of the typical gap
        between events. `target` is one of the `TARGET_` constants.
        """
        items, gap_ms = items[-MAX_VISIT_ITEMS:], round(np.expm1(self.mean_log_gap) / SECOND_MS) * SECOND_MS
        self.build_query(query, 0, now, UNKNOWN_GAP)
        query.target = target
        query.event_count = len(items)
        query._anonymous_cell_count = compute_cell_count(len(items))
        query.visit_event_count = len(items) if gap_ms <= VISIT_TIMEOUT_MS else min(len(items), 1)
        query.instant_event_count = len(items) if gap_ms == 0 else min(len(items), 1)
        query.visit_count = len(items) // max(query.visit_event_count, 1)
        cells = self.get_interactions(query).cells
        cells[:] = 0
        for index, item in enumerate(items):
            cell = cells[probe_table(cells, item)]
            cell[CELL_ITEM] = item
            update_cell(cell, max(now - gap_ms * (len(items) - index), 0), True)
            move_to_front(query.items, item)
        query.size = count_items(query.items)

    @kernel
    def get_interactions(self, query: Query) -> UserInteractions:
        """Return the interaction hash table of the user or anonymous visit of `query`."""
        return (
            self.interactions.get_user_table(query.user)
            if query.user
            else UserInteractions(query._anonymous_cells[: query._anonymous_cell_count])
        )

    @kernel
    def build_training_query(self, query: Query, event: Event) -> None:
        """Fill `query` for the user of `event`, just before it.

        The context of a backfilled event is the user's earlier backfilled items, not their most recent ones.
        """
        self.build_query(query, event.user, event.now, UNKNOWN_GAP)
        if self._is_user_backfill(event):
            query._load_items(self.backfill.items[self.backfill.acquire_row(event.user)])

    @kernel
    def _is_user_backfill(self, event: Event) -> bool:
        """Return whether `event` is a backfill relative to both the watermark and its user's last event."""
        return event.is_backfill and event.time < self.last_event_times[event.user] - BACKFILL_AGE_MS

    @kernel
    def record_event(self, event: Event) -> None:
        """Add `event` to its user's history. A dislike is recorded only in `interactions`."""
        user = event.user
        self.interactions.add_event(event)
        if event.weight < 0:
            return
        self.event_counts[user] += 1
        self._record_first_event(user, encode_timestamp(event.time if event.is_backfill else event.now))
        if self._is_user_backfill(event):
            move_to_front(self.backfill.items[self.backfill.acquire_row(user)], event.item)
            self.recent_items.push_back(user, event.item)
            return
        gap_ms = abs(event.time - self.last_event_times[user])
        self.recent_items.push_front(user, event.item)
        if self.last_event_times[user]:
            self.mean_log_gap += (np.log1p(gap_ms) - self.mean_log_gap) * 0.001
        self.last_event_times[user] = event.time
        self.visit_counts[user] += gap_ms > VISIT_TIMEOUT_MS
        self.visit_event_counts[user] = self.visit_event_counts[user] * (gap_ms <= VISIT_TIMEOUT_MS) + 1
        self.instant_event_counts[user] = self.instant_event_counts[user] * (gap_ms == 0) + 1

    @kernel
    def _record_first_event(self, user: int, timestamp: int) -> None:
        if not self.first_event_times[user] or timestamp < self.first_event_times[user]:
            self.first_event_times[user] = timestamp
