"""Market basket model: items that occur in the same visit or order."""

from typing import ClassVar

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.random import draw_integer, splitmix
from ripieno.compute.simd import LANES, equal_mask, lowest_set_bit
from ripieno.compute.state import ITEM, USER, aligned_zeros, check_range
from ripieno.compute.user_hooks import replace_user
from ripieno.compute.vectors import ONE
from ripieno.models.event import Event
from ripieno.models.members.set_member import SetMember
from ripieno.models.tables.history import TARGET_CART, VISIT_TIMEOUT_MS, History, Query
from ripieno.models.tables.proposals import Proposals
from ripieno.settings.model import ModelSettings

_MAX_OPEN_BASKETS, _MAX_BASKET_SIZE = LANES, 2 * LANES


class BasketModel(SetMember):
    """A low-rank item-item model of baskets, trained by `SetLearner`. It retrieves only for carts.

        P(i) = softmax(query(items in the basket) · output(i))

    A basket is a user's distinct items with no gap above `VISIT_TIMEOUT_MS`. It is trained on when its user
    starts another, when it is full, or when it is evicted as the least recently used. Each item is predicted
    from a random subset of the others, so the order of the items has no effect.
    """

    NAME = "together"
    SOURCES: ClassVar = {"together": None}
    FOR_CARTS: ClassVar = {"together": 0.15}

    def __init__(self, settings: ModelSettings, history: History) -> None:
        super().__init__(settings, history, 2)
        self.basket_users = aligned_zeros(USER, _MAX_OPEN_BASKETS)
        self.baskets = aligned_zeros(ITEM, _MAX_OPEN_BASKETS, _MAX_BASKET_SIZE)
        self.basket_sizes = aligned_zeros(np.uint8, _MAX_OPEN_BASKETS)
        self.last_seqs = aligned_zeros(np.int64, _MAX_OPEN_BASKETS)
        """1 + the `seq` of each open basket's last event, for LRU eviction."""

    def validate(self, user_capacity: int, item_capacity: int) -> None:
        super().validate(user_capacity, item_capacity)
        check_range(self.basket_sizes.max() < _MAX_BASKET_SIZE, "BasketModel.basket_sizes")

    @kernel
    def forget(self, users: np.ndarray) -> None:
        for user in users:
            for basket, basket_user in enumerate(self.basket_users):
                if basket_user == user:
                    self.basket_users[basket], self.baskets[basket], self.basket_sizes[basket] = 0, 0, 0

    @kernel
    def merge_user(self, user: int, visitor: int) -> None:
        replace_user(self.basket_users, visitor, user)

    @kernel
    def propose(self, query: Query, proposals: Proposals) -> None:
        size = query.size if query.target == TARGET_CART else min(query.size, query.visit_event_count)
        self.learner.build_query_vector(query.user, query.items[:size], self._query_vector)
        if query.target == TARGET_CART:
            self.retriever.retrieve_top_k(self._query_vector, query, proposals, self.source)

    @kernel
    def learn(self, event: Event, query: Query) -> None:
        if not event.is_backfill:
            self.retriever.record_access(event.item)
        match_mask = equal_mask(self.basket_users, 0, event.user)
        basket = lowest_set_bit(match_mask) if match_mask else int(self.last_seqs.argmin())
        if not match_mask or self._history.get_gap_ms(event.user, event.time) > VISIT_TIMEOUT_MS:
            self._train_and_clear_basket(basket, event.seq)
        self.basket_users[basket], self.last_seqs[basket] = event.user, event.seq + 1
        items = self.baskets[basket]
        if not (equal_mask(items, 0, event.item) or equal_mask(items, LANES, event.item)):
            items[self.basket_sizes[basket]] = event.item
            self.basket_sizes[basket] += 1
        if self.basket_sizes[basket] == _MAX_BASKET_SIZE:
            self._train_and_clear_basket(basket, event.seq)

    @kernel
    def _train_and_clear_basket(self, basket: int, seq: int) -> None:
        """Add one example per item in slot `basket`, if it has at least two. `seq` seeds the sampling."""
        items, size, key = self.baskets[basket], self.basket_sizes[basket], splitmix(self.learner.key, seq)
        for index in range(size):
            swap_index = draw_integer(splitmix(key, index), index + 1)
            items[index], items[swap_index] = items[swap_index], items[index]
        for index in range(size if size > 1 else 0):
            sample_size = min(1 + draw_integer(splitmix(key, -1 - index), size - 1), len(self._sampled_items))
            for offset in range(sample_size):
                self._sampled_items[offset] = items[(index + 1 + offset) % size]
            self.learner.add_example(
                self.basket_users[basket], items[index], self._sampled_items[:sample_size], ONE
            )
        items[:], self.basket_sizes[basket] = 0, 0
