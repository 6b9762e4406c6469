"""Item popularity, as exponentially decayed counts at several half-lives."""

from typing import ClassVar

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.simd import LANES, equal_mask, exp, gather, load, log, lowest_set_bit, maximum, store
from ripieno.compute.state import ITEM, USER, aligned_zeros, per_item
from ripieno.compute.user_hooks import replace_user
from ripieno.compute.vectors import ONE, float32, pad_to_lanes
from ripieno.models.event import Event
from ripieno.models.members.member import Member
from ripieno.models.tables.audience import AudienceCounts
from ripieno.models.tables.candidates import Candidates
from ripieno.models.tables.history import History, Query
from ripieno.models.tables.interactions import INTERACTION_COUNT, get_cell_value
from ripieno.models.tables.links import Links
from ripieno.models.tables.proposals import Proposals
from ripieno.settings.model import ModelSettings

HALF_LIVES = (30, 200, 2000, 20_000)
"""In events rather than time, so they are independent of the traffic rate and of outlier timestamps."""

LONGEST_HALF_LIFE_INDEX = len(HALF_LIVES) - 1

_HALF_LIFE_COUNT = len(HALF_LIVES)
_DECAY_RATES = np.log(2) / np.array(HALF_LIVES)
_TOTAL_COUNT, _LAST_SEQ, _FIRST_SEQ, _POPULARITY_GAP = range(_HALF_LIFE_COUNT, _HALF_LIFE_COUNT + 4)
"""Columns of `item_stats` and rows of the features, after the decayed counts."""
_UPDATED_SEQ = _POPULARITY_GAP
"""The last column of `item_stats`. In `describe`, this row first holds the events since the update."""
_ESTABLISHED_COUNT = _POPULARITY_GAP + 1

_COUNT_SMOOTHING, _TOTAL_SMOOTHING = 0.02, 0.3
_UNDO_LOG_SIZE = 8 * LANES
"""Number of recent events that `retract_events` can undo."""
_REPEAT_WEIGHT = float32(0.2)
"""Weight factor of an event on an already seen item, which is weak evidence of other users' interest."""


class PopularityModel(Member):
    """Popularity with exponential decay, at several half-lives h.

        count(i, h) = Σ weight · trend · 2^(-events since / h),  over the events of item i

    It retrieves the top items at each half-life. Its features are the logarithms of these counts, of the
    undecayed total, and of the events since the item's last and first event. `popularity_gap` is the absolute
    difference in log total between the candidate and the user's last item. `established_count` is the
    recent popularity among established users alone.
    """

    NAME = "trending"
    SOURCES: ClassVar = {f"trending_{half_life}": None for half_life in HALF_LIVES}
    FEATURES = (
        *(f"count_{half_life}" for half_life in HALF_LIVES),
        "total",
        "events_since_last",
        "age",
        "popularity_gap",
        "established_count",
    )
    USES_TIME = False

    def __init__(self, settings: ModelSettings, history: History) -> None:
        super().__init__(settings, history)
        self.seq = aligned_zeros(np.float64, 1)
        """The logical clock: the sum of `Event.trend` over all events so far."""
        self.item_stats = per_item(np.float64, 8)
        """One cache line per item: the decayed counts, the total, and three values of `seq`.

        The counts are as of `_UPDATED_SEQ`. An event advances `_LAST_SEQ` fully only if its `trend` is 1.
        """
        self.undo_index = 0
        self.undo_users = aligned_zeros(USER, _UNDO_LOG_SIZE)
        self.undo_items = aligned_zeros(ITEM, _UNDO_LOG_SIZE)
        self.undo_deltas = aligned_zeros(np.float64, _UNDO_LOG_SIZE, 3)
        """Ring buffer of recent events: the weight, the `seq` and the change in `_LAST_SEQ` of each."""
        self.mean_log_gap = 0.0
        """Moving average of log(1 + events since any user interacted with the current user's last item)."""
        self.top_items = Links(3 * LANES, _HALF_LIFE_COUNT)
        self.audience = AudienceCounts()

    def repair_values(self, prefix: str = "") -> list[str]:
        """A lost `seq` is recovered from the items' statistics, which must not be ahead of it."""
        if repaired_keys := super().repair_values(prefix):
            self.seq[0] = max(self.seq[0], self.item_stats[:, [_LAST_SEQ, _FIRST_SEQ, _UPDATED_SEQ]].max())
        return repaired_keys

    @kernel
    def forget(self, users: np.ndarray) -> None:
        for user in users:
            replace_user(self.undo_users, user, 0)

    @kernel
    def merge_user(self, user: int, visitor: int) -> None:
        replace_user(self.undo_users, visitor, user)

    def has_events(self, item: int) -> bool:
        """Return whether any event has counted towards the popularity of `item`."""
        return self.item_stats[item, _TOTAL_COUNT] > 0

    @kernel
    def get_decayed_count(self, item: int, half_life_index: int) -> float:
        """Return the current count of `item` at the half-life `HALF_LIVES[half_life_index]`."""
        stats = self.item_stats[item]
        return stats[half_life_index] * np.exp(
            _DECAY_RATES[half_life_index] * (stats[_UPDATED_SEQ] - self.seq[0])
        )

    @kernel
    def propose(self, query: Query, proposals: Proposals) -> None:
        for half_life_index in range(_HALF_LIFE_COUNT):
            self.top_items.propose(half_life_index, proposals, self.source + half_life_index, ONE)

    @kernel
    def describe(self, query: Query, candidates: Candidates) -> None:
        features, seq = candidates.features[self.feature :], self.seq[0]
        for index in range(pad_to_lanes(candidates.size)):
            stats = self.item_stats[candidates.items[index]]
            for column in range(_LAST_SEQ):
                features[column, index] = stats[column]
            features[_LAST_SEQ, index] = seq - stats[_LAST_SEQ]
            features[_POPULARITY_GAP, index] = seq - stats[_UPDATED_SEQ]
            features[_FIRST_SEQ, index] = (seq - stats[_FIRST_SEQ]) * (stats[_TOTAL_COUNT] > 0)
        if not query.user:
            self._add_anonymous_events(query, candidates)
        last_log_total = log(self.item_stats[query.items[0], _TOTAL_COUNT] + _TOTAL_SMOOTHING)
        established = self.audience.recent_established
        for index in range(0, candidates.size, LANES):
            established_count = gather(established.values, candidates.items, index) * (
                ONE / established.increment
            )
            store(features[_ESTABLISHED_COUNT], index, log(established_count + _COUNT_SMOOTHING) * 0.4)
            elapsed_events = load(features[_POPULARITY_GAP], index)
            log_total = log(load(features[_TOTAL_COUNT], index) + _TOTAL_SMOOTHING)
            for half_life_index in range(_HALF_LIFE_COUNT):
                decay = exp(elapsed_events * -_DECAY_RATES[half_life_index])
                count = load(features[half_life_index], index) * decay
                store(features[half_life_index], index, log(count + _COUNT_SMOOTHING) * 0.4)
            store(features[_TOTAL_COUNT], index, log_total * 0.4 - 1)
            store(features[_LAST_SEQ], index, log(load(features[_LAST_SEQ], index) + 1) * 0.4 - 2)
            store(features[_FIRST_SEQ], index, log(load(features[_FIRST_SEQ], index) + 1) * 0.4 - 3)
            store(
                features[_POPULARITY_GAP],
                index,
                maximum(log_total - last_log_total, last_log_total - log_total) * min(query.size, 1),
            )

    @kernel
    def _add_anonymous_events(self, query: Query, candidates: Candidates) -> None:
        """Add the events of the anonymous `query` to the raw features of `candidates`.

        In training, a user's recent items include that user's own events in their counts and recency. An
        anonymous history was never counted, so its features would otherwise be skewed.
        """
        features, table = candidates.features[self.feature :], self._history.get_interactions(query)
        for position in range(query.size):
            index = candidates.find_index(query.items[position])
            event_gap = np.expm1(self.mean_log_gap) * (1 + position) + position
            if index >= 0:
                user_event_count = get_cell_value(table, query.items[position], INTERACTION_COUNT)
                for half_life_index in range(_HALF_LIFE_COUNT):
                    rate = _DECAY_RATES[half_life_index]
                    decay = np.exp(-rate * features[_POPULARITY_GAP, index])
                    count = features[half_life_index, index] * decay
                    features[half_life_index, index] = count + user_event_count * np.exp(-rate * event_gap)
                features[_TOTAL_COUNT, index] += user_event_count
                features[_LAST_SEQ, index] = min(features[_LAST_SEQ, index], event_gap)
                features[_POPULARITY_GAP, index] = 0

    @kernel
    def learn(self, event: Event, query: Query) -> None:
        stats, top_items, weight = self.item_stats[event.item], self.top_items, event.weight * event.trend
        repeat_factor = (
            _REPEAT_WEIGHT if self._history.interactions.is_seen(event.user, event.item, event.now) else ONE
        )
        if event.is_backfill:
            stats[_TOTAL_COUNT] += event.weight * repeat_factor
            return
        weight *= repeat_factor
        if not self._history.interactions.get_count(event.user, event.item):
            self.audience.record_interaction(event.item, query.is_established, event.trend)
        if query.size:
            log_gap = np.log1p(self.seq[0] - self.item_stats[query.items[0], _UPDATED_SEQ])
            self.mean_log_gap += (log_gap - self.mean_log_gap) * 0.001
        seq = self.seq[0] = self.seq[0] + event.trend
        for half_life_index in range(_HALF_LIFE_COUNT):
            stats[half_life_index] = self.get_decayed_count(event.item, half_life_index) + weight
            top_items.fade(half_life_index, float32(np.exp(-_DECAY_RATES[half_life_index] * event.trend)))
            index = top_items.find_slot(half_life_index, event.item)
            if stats[half_life_index] > top_items.weights[half_life_index, index]:
                top_items.items[half_life_index, index] = event.item
                top_items.weights[half_life_index, index] = stats[half_life_index]
        if not stats[_TOTAL_COUNT]:
            stats[_FIRST_SEQ] = seq
        stats[_TOTAL_COUNT] += weight
        last_seq_delta = seq + 1 - (seq + 1 - stats[_LAST_SEQ]) ** (1 - event.trend) - stats[_LAST_SEQ]
        stats[_LAST_SEQ] += last_seq_delta
        stats[_UPDATED_SEQ] = seq
        index = self.undo_index = (self.undo_index + 1) % _UNDO_LOG_SIZE
        self.undo_users[index], self.undo_items[index] = event.user, event.item
        self.undo_deltas[index, 0] = weight
        self.undo_deltas[index, 1] = seq
        self.undo_deltas[index, 2] = last_seq_delta

    @kernel
    def retract_events(self, event: Event) -> None:
        """Undo the recent events with the same user and item as the rate-limited `event`.

        They belong to the same burst. The undecayed total is not reverted.
        """
        stats, top_items = self.item_stats[event.item], self.top_items
        for offset in range(0, _UNDO_LOG_SIZE, LANES):
            user_mask = equal_mask(self.undo_users, offset, event.user)
            match_mask = user_mask & equal_mask(self.undo_items, offset, event.item)
            while match_mask:
                index, match_mask = offset + lowest_set_bit(match_mask), match_mask & match_mask - 1
                self.undo_users[index] = 0
                stats[_LAST_SEQ] -= self.undo_deltas[index, 2]
                for half_life_index in range(_HALF_LIFE_COUNT):
                    decayed_weight = self.undo_deltas[index, 0] * np.exp(
                        _DECAY_RATES[half_life_index] * (self.undo_deltas[index, 1] - stats[_UPDATED_SEQ])
                    )
                    stats[half_life_index] = max(stats[half_life_index] - decayed_weight, 0)
                    slot = top_items.find_slot(half_life_index, event.item)
                    if top_items.items[half_life_index, slot] == event.item:
                        top_items.weights[half_life_index, slot] = max(
                            self.get_decayed_count(event.item, half_life_index), 1e-12
                        )
