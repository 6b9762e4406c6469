"""Item-based collaborative filtering by symmetric co-occurrence in users' histories."""

from typing import ClassVar

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.simd import LANES, load, select_greater, store
from ripieno.compute.state import aligned_zeros, per_item
from ripieno.compute.top_k import select_top_k
from ripieno.compute.vectors import MASKED_SCORE, ONE, float32
from ripieno.models.event import Event
from ripieno.models.members.member import Member
from ripieno.models.tables.history import TARGET_CART, History, Query
from ripieno.models.tables.links import Links
from ripieno.models.tables.proposals import MAX_PROPOSALS, Proposals
from ripieno.settings.model import ModelSettings

_WINDOW_SIZE = 10
_DISTANCE_PENALTY = float32(0.3)
"""A co-occurrence with d items in between has the weight 1 / (1 + d times this value)."""

_MAX_SEED_ITEMS = 12
_POSITION_DECAY = float32(0.9)
_LINK_DECAY = float32(0.997)
"""Decay factor of an item's links and count, applied on each of its events."""


class ItemKnnModel(Member):
    """Item-based k nearest neighbours, by co-occurrence within a sliding window.

        link(a, i) = Σ √weight / (1 + 0.3 d),  over co-occurrences with d < 10 items in between
        score(i)   = Σ 0.9^k link(a, i) / √(1 + count(a)),  over the user's recent items a at position k

    Items with the same timestamp, such as an order's lines, are a set: they are equidistant, and all count as
    the last item. If the last item's row of links is not full, the neighbours of the top proposals are
    retrieved too, as the source `two_steps`.

    The score is not normalized by count(i). The stackers get its logarithm from `PopularityModel`, and so
    learn the degree of normalization.
    """

    NAME = "item_neighbours"
    SOURCES: ClassVar = {"item_neighbours": 0.05, "item_neighbours_last": 0.05, "two_steps": 0.005}
    FOR_CARTS: ClassVar = {"item_neighbours": 0.7}
    USES_TIME = False

    def __init__(self, settings: ModelSettings, history: History) -> None:
        super().__init__(settings, history)
        self.links = Links(3 * LANES)
        self.item_counts = per_item(np.float32)
        self._scores = aligned_zeros(np.float32, MAX_PROPOSALS)
        self._top_slots = aligned_zeros(np.uint32, _MAX_SEED_ITEMS)

    def support(self, causes: np.ndarray, items: np.ndarray, ties: np.ndarray) -> None:
        self.links.accumulate_weights(causes, items, True, ties)

    @kernel
    def propose(self, query: Query, proposals: Proposals) -> None:
        is_cart, scale = query.target == TARGET_CART, ONE
        last_instant_size = query.size if is_cart else max(query.instant_event_count, 1)
        seed_count = min(query.size, max(_MAX_SEED_ITEMS, last_instant_size))
        for position, item in enumerate(query.items[:seed_count]):
            scale *= _POSITION_DECAY if position >= last_instant_size else ONE
            source = self.source + (position < last_instant_size and not is_cart)
            self.links.propose(item, proposals, source, scale / np.sqrt(ONE + self.item_counts[item]))
        if query.size and not is_cart and not self.links.items[query.items[0], -1]:
            self._propose_second_hop(proposals)

    @kernel
    def _propose_second_hop(self, proposals: Proposals) -> None:
        """Add the neighbours of this member's top-scoring items in `proposals` as its third source."""
        size, scores = proposals.slots.size, self._scores
        for offset in range(0, size, LANES):
            last_item_scores = load(proposals.scores[self.source + 1], offset)
            sums = load(proposals.scores[self.source], offset) + last_item_scores
            store(scores, offset, select_greater(sums, 0, sums, MASKED_SCORE))
        for slot in self._top_slots[: select_top_k(scores, size, _MAX_SEED_ITEMS, self._top_slots)]:
            item = proposals.slots.items[slot]
            self.links.propose(
                item, proposals, self.source + 2, scores[slot] / (ONE + self.item_counts[item])
            )

    @kernel
    def learn(self, event: Event, query: Query) -> None:
        self.item_counts[event.item] = self.item_counts[event.item] * _LINK_DECAY + np.sqrt(event.weight)
        self.links.fade(event.item, _LINK_DECAY)
        is_same_instant = self._history.get_gap_ms(event.user, event.time) == 0
        simultaneous_count = query.instant_event_count * is_same_instant
        window_size = min(query.size, max(_WINDOW_SIZE, simultaneous_count))
        for position, item in enumerate(query.items[:window_size]):
            distance = float32(position if position >= simultaneous_count else simultaneous_count / 4)
            weight = np.sqrt(event.weight) / (ONE + _DISTANCE_PENALTY * distance)
            if item != event.item:
                self.links.add(item, event.item, weight)
                self.links.add(event.item, item, weight)

    def nearest(self, item: int) -> list[int]:
        return self.links.items[item][self.links.weights[item] > 0].tolist()

    def similarity(self, item: int, others: np.ndarray) -> np.ndarray:
        """Return the cosines of `item` with `others`: link(a, i) / √((1 + count(a)) (1 + count(i)))."""
        link_weights = self.links.get_weights(np.array([item], np.uint32), others)[0]
        return link_weights / np.sqrt(
            (1 + self.item_counts[item]) * (1 + np.asarray(self.item_counts[others]))
        )
