"""Content-based filtering by item category, which also retrieves cold-start items."""

from typing import ClassVar

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.simd import LANES, equal_mask, lowest_set_bit
from ripieno.compute.state import ITEM, aligned_zeros, check_range, compact_rows, per_item
from ripieno.compute.vectors import ONE, ZERO, float32, int64, pad_to_lanes
from ripieno.models.event import Event
from ripieno.models.members.member import CONTENT_SUPPORT_WEIGHT, Item, Member
from ripieno.models.tables.candidates import Candidates
from ripieno.models.tables.history import History, Query
from ripieno.models.tables.links import Links
from ripieno.models.tables.proposals import Proposals
from ripieno.settings.model import ModelSettings

_MAX_CATEGORIES = 4096
"""Number of category rows. Row 0 is reserved, and higher category indices wrap around and share rows."""

_MAX_ITEM_CATEGORIES = 6
_TOP_CATEGORY_COUNT = 2


class CategoryModel(Member):
    """Content-based filtering in the vector space model, with an item's categories as a unit vector x.

        profile                 = 0.25 Σ 0.85^k x(a),  over the user's recent items a at position k
        similarity_to_recent(i) = profile · x(i)
        similarity_to_last(i)   = x(last item) · x(i)

    It retrieves the most popular items and the new items of the profile's top two categories.
    """

    NAME = "content"
    SOURCES: ClassVar = {"content": 0.01, "new_items": 0.1}
    FEATURES = ("similarity_to_last", "similarity_to_recent")
    WAITS = True
    USES_TIME = False

    def __init__(self, settings: ModelSettings, history: History) -> None:
        super().__init__(settings, history)
        self.categories = per_item(np.uint16, _MAX_ITEM_CATEGORIES)
        self.inverse_norms = per_item(np.float32)
        """1 / √(the item's category count), or 0 without categories."""
        self.top_items = Links(2 * LANES, _MAX_CATEGORIES)
        self.new_items = aligned_zeros(ITEM, _MAX_CATEGORIES, LANES)
        """Per category, the items without events that last joined it or became available, newest first."""
        self._last_item_profile = aligned_zeros(np.float32, _MAX_CATEGORIES)
        self._recent_profile = aligned_zeros(np.float32, _MAX_CATEGORIES)
        self._ones = np.ones(LANES, np.float32)

    def update_item(self, item: int, described: Item) -> None:
        categories, is_new = described.category_numbers, described.available and not described.taken
        if not (self.active or categories):
            return
        self.activate()
        rows = list(dict.fromkeys(1 + (category - 1) % (_MAX_CATEGORIES - 1) for category in categories))
        rows = rows[:_MAX_ITEM_CATEGORIES]
        has_same_rows = {*rows, 0} == {*self.categories[item].tolist(), 0}
        if has_same_rows and described.available == described.was_available:
            return
        self._remove_from_new_items(item)
        self.categories[item] = rows + [0] * (_MAX_ITEM_CATEGORIES - len(rows))
        self.inverse_norms[item] = len(rows) ** -0.5 if rows else 0
        for row in rows if is_new else ():
            self.new_items[row, 1:] = self.new_items[row, :-1]
            self.new_items[row, 0] = item

    def validate(self, user_capacity: int, item_capacity: int) -> None:
        super().validate(user_capacity, item_capacity)
        check_range(self.categories.max() < _MAX_CATEGORIES, "CategoryModel.categories")

    def drop_items(self, dropped: np.ndarray) -> None:
        compact_rows(dropped, self.new_items)
        super().drop_items(dropped)

    @kernel
    def support(self, causes: np.ndarray, items: np.ndarray, ties: np.ndarray) -> None:
        for row, history_item in enumerate(causes):
            for category in self.categories[history_item]:
                self._last_item_profile[category] = (
                    self.inverse_norms[history_item] * CONTENT_SUPPORT_WEIGHT * (category > 0)
                )
            for column, item in enumerate(items):
                for category in self.categories[item]:
                    ties[row, column] += self._last_item_profile[category] * self.inverse_norms[item]
            for category in self.categories[history_item]:
                self._last_item_profile[category] = 0

    @kernel
    def _remove_from_new_items(self, item: int) -> None:
        for category in self.categories[item]:
            new_items = self.new_items[category]
            match_mask = equal_mask(new_items, 0, item)
            if match_mask:
                for index in range(lowest_set_bit(match_mask), LANES - 1):
                    new_items[index] = new_items[index + 1]
                new_items[-1] = 0

    @kernel
    def _write_profiles(self, query: Query, multiplier: float) -> None:
        """Write both category profiles of `query` if `multiplier` is 1, or reset them if it is 0."""
        weight = multiplier * float32(0.25)
        for position in range(query.size):
            item = query.items[position]
            for category in self.categories[item]:
                self._recent_profile[category] = (
                    multiplier * self._recent_profile[category] + weight * self.inverse_norms[item]
                )
                if not position:
                    self._last_item_profile[category] = multiplier * self.inverse_norms[item]
            weight *= float32(0.85)
        self._last_item_profile[0] = self._recent_profile[0] = 0

    @kernel
    def propose(self, query: Query, proposals: Proposals) -> None:
        self._write_profiles(query, ONE)
        for _ in range(_TOP_CATEGORY_COUNT):
            top_category = 0
            for item in query.items[: query.size]:
                for category in self.categories[item]:
                    if self._recent_profile[category] > self._recent_profile[top_category]:
                        top_category = int64(category)
            affinity, self._recent_profile[top_category] = self._recent_profile[top_category], 0
            self.top_items.propose(top_category, proposals, self.source, affinity)
            proposals.add(self.source + 1, self.new_items[top_category], self._ones, affinity)
        self._write_profiles(query, ZERO)

    @kernel
    def describe(self, query: Query, candidates: Candidates) -> None:
        self._write_profiles(query, ONE)
        for index in range(pad_to_lanes(candidates.size)):
            item, last_similarity, recent_similarity = candidates.items[index], ZERO, ZERO
            for column in range(_MAX_ITEM_CATEGORIES):
                last_similarity += self._last_item_profile[self.categories[item, column]]
                recent_similarity += self._recent_profile[self.categories[item, column]]
            candidates.features[self.feature, index] = last_similarity * self.inverse_norms[item]
            candidates.features[self.feature + 1, index] = recent_similarity * self.inverse_norms[item]
        self._write_profiles(query, ZERO)

    @kernel
    def learn(self, event: Event, query: Query) -> None:
        self._remove_from_new_items(event.item)
        for category in self.categories[event.item]:
            if category and not event.is_backfill:
                self.top_items.fade(category, float32(0.998))
                self.top_items.add(category, event.item, float32(0.02) * event.weight * event.trend)
