"""Repeat consumption: items from the user's own history, if the rules allow repeats."""

from typing import ClassVar

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.simd import LANES, exp, load, log, maximum, select_greater, store
from ripieno.compute.state import aligned_zeros, per_item
from ripieno.compute.top_k import select_top_k
from ripieno.compute.vectors import MASKED_SCORE, ONE, float32, pad_to_lanes
from ripieno.models.event import Event
from ripieno.models.members.member import Member
from ripieno.models.tables.candidates import Candidates
from ripieno.models.tables.history import HISTORY_DEPTH, History, Query
from ripieno.models.tables.interactions import (
    CELL_ITEM,
    DECAY_RATE_PER_SECOND,
    DECAYED_COUNT,
    DECAYED_COUNT_SCALE,
    INTERACTED_AT,
    INTERACTION_COUNT,
    encode_timestamp,
    probe_table,
)
from ripieno.models.tables.proposals import Proposals
from ripieno.settings.model import ModelSettings

_MAX_SCANNED_CELLS = 4096
"""Maximum number of hash table cells to scan, an unbiased sample of a larger table.

The user's most recent items are proposed regardless.
"""

_WEEK_SECONDS = 7 * 86_400
(
    _COUNT_FEATURE,
    _RECENCY_FEATURE,
    _DECAYED_COUNT_FEATURE,
    _PER_VISIT_FEATURE,
    _REPEAT_RATE_FEATURE,
    _SEEN_REPEAT_RATE_FEATURE,
    _WEEK_DECAY_FEATURE,
) = range(7)


class RepeatModel(Member):
    """Personal frequency and recency, the standard baselines for repeat consumption.

        often(i)         = interactions / (1 + time since the last / 8 weeks)
        lately(i)        = 1 / k,  for the user's kth most recent item
        decayed_count(i) = Σ 2^(-time since / 90 days),  over the user's interactions with i
        repeat_rate(i)   = (repeat interactions + 1) / (first interactions + 3),  over all users

    The first two are retrieval sources, and the logarithms of the others are among the features.
    """

    NAME = "repeats"
    SOURCES: ClassVar = {"often": 0.3, "lately": 0.05}
    FEATURES = (
        "count",
        "recency",
        "decayed_count",
        "count_per_visit",
        "repeat_rate",
        "seen_repeat_rate",
        "week_decay",
    )
    WAITS = True

    def __init__(self, settings: ModelSettings, history: History) -> None:
        super().__init__(settings, history)
        self.repeat_counts = per_item(np.float32, 2)
        """Each item's number of first interactions (column 0) and of repeat interactions (column 1)."""
        self._items = aligned_zeros(np.uint32, _MAX_SCANNED_CELLS)
        self._frequency_scores = aligned_zeros(np.float32, _MAX_SCANNED_CELLS + LANES)
        self._top_indices = aligned_zeros(np.uint32, 4 * LANES)
        self._recency_weights = 1 / np.arange(1, HISTORY_DEPTH + 1, dtype=np.float32)

    def allow_repeats(self) -> None:
        self.activate()

    @kernel
    def propose(self, query: Query, proposals: Proposals) -> None:
        table, now = self._history.get_interactions(query).cells, encode_timestamp(query.now())
        size = min(len(table), _MAX_SCANNED_CELLS)
        store(self._frequency_scores, 0, MASKED_SCORE)
        for index in range(size):
            cell = table[index]
            frequency_score = float32(cell[INTERACTION_COUNT]) / (
                ONE + float32(abs(now - cell[INTERACTED_AT])) / float32(8 * _WEEK_SECONDS)
            )
            self._items[index] = cell[CELL_ITEM]
            self._frequency_scores[index] = frequency_score if cell[CELL_ITEM] else MASKED_SCORE
        top_count = select_top_k(self._frequency_scores, size, len(self._top_indices), self._top_indices)
        for index in self._top_indices[:top_count]:
            proposals.add_one(self.source, self._items[index], self._frequency_scores[index])
        proposals.add(self.source + 1, query.items, self._recency_weights, ONE)

    @kernel
    def describe(self, query: Query, candidates: Candidates) -> None:
        table = self._history.get_interactions(query).cells
        now = encode_timestamp(query.now())
        features = candidates.features[self.feature :]
        for index in range(pad_to_lanes(candidates.size)):
            item = candidates.items[index]
            cell = table[probe_table(table, item)]
            features[_COUNT_FEATURE, index] = cell[INTERACTION_COUNT]
            features[_RECENCY_FEATURE, index] = abs(now - cell[INTERACTED_AT])
            features[_DECAYED_COUNT_FEATURE, index] = cell[DECAYED_COUNT]
            features[_REPEAT_RATE_FEATURE, index] = (self.repeat_counts[item, 1] + ONE) / (
                self.repeat_counts[item, 0] + float32(3)
            )
        for index in range(0, candidates.size, LANES):
            count = load(features[_COUNT_FEATURE], index)
            elapsed_seconds = load(features[_RECENCY_FEATURE], index)
            log_repeat_rate = log(load(features[_REPEAT_RATE_FEATURE], index))
            decayed_count = (
                load(features[_DECAYED_COUNT_FEATURE], index)
                * (1 / DECAYED_COUNT_SCALE)
                * exp(maximum(elapsed_seconds * -DECAY_RATE_PER_SECOND, -20))
            )
            store(features[_COUNT_FEATURE], index, log(count + 1))
            store(
                features[_RECENCY_FEATURE],
                index,
                select_greater(count, 0, 4 - log(elapsed_seconds + 1) * 0.2, 0),
            )
            store(features[_DECAYED_COUNT_FEATURE], index, log(decayed_count + 1))
            store(
                features[_PER_VISIT_FEATURE],
                index,
                select_greater(count, 0, log(count / (query.visit_count + 2) + 0.01) * 0.5 + 2, 0),
            )
            store(features[_REPEAT_RATE_FEATURE], index, log_repeat_rate + 1)
            store(
                features[_SEEN_REPEAT_RATE_FEATURE], index, select_greater(count, 0, log_repeat_rate + 1, 0)
            )
            store(
                features[_WEEK_DECAY_FEATURE],
                index,
                select_greater(count, 0, exp(maximum(elapsed_seconds * (-1 / _WEEK_SECONDS), -20)), 0),
            )

    @kernel
    def learn(self, event: Event, query: Query) -> None:
        previous_count = self._history.interactions.get_count(event.user, event.item)
        self.repeat_counts[event.item, min(previous_count, 1)] += 1
