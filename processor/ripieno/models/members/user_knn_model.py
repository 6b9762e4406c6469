"""User-based collaborative filtering: the recent items of users with overlapping recent histories."""

from typing import ClassVar

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.simd import LANES, bit_length, equal_mask, prefetch
from ripieno.compute.state import USER, aligned_zeros, per_item
from ripieno.compute.top_k import select_top_k
from ripieno.compute.user_hooks import replace_user
from ripieno.compute.vectors import MASKED_SCORE, ONE, ZERO, fill_row, float32, uint64
from ripieno.models.event import Event
from ripieno.models.members.member import Member
from ripieno.models.tables.history import HISTORY_DEPTH, MAX_VISIT_ITEMS, TARGET_CART, History, Query
from ripieno.models.tables.interactions import CELL_ITEM
from ripieno.models.tables.proposals import Proposals
from ripieno.settings.model import ModelSettings

_MAX_RECENT_USERS = LANES
"""Size of each item's ring buffer of users."""
_NEIGHBOR_COUNT = 16
_MAX_SEED_ITEMS = 6
_POSITION_DECAY = float32(0.7)


@kernel
def _compute_bucket_count(seed_count: int) -> int:
    """Return the size of the open-addressing table for the users of `seed_count` items: a power of two.

    Its load factor is at most 0.5.
    """
    return 1 << bit_length(2 * _MAX_RECENT_USERS * max(seed_count, _MAX_SEED_ITEMS) - 1)


class UserKnnModel(Member):
    """Session-based k nearest neighbours with position decay, as in V-SKNN (Ludewig and Jannach 2018).

    similarity(v) = Σ 0.7^k,  over the user's items at position k < 6 that have v as a recent user
    score(i)      = Σ similarity(v)²,  over the 16 most similar users v with i among their recent items

    In a cart, every item adds 1 to the similarity.
    """

    NAME = "user_neighbours"
    SOURCES: ClassVar = {"user_neighbours": 0.05}
    FOR_CARTS: ClassVar = {"user_neighbours": 0.15}
    USES_TIME = False

    def __init__(self, settings: ModelSettings, history: History) -> None:
        super().__init__(settings, history)
        self.recent_users = per_item(USER, _MAX_RECENT_USERS)
        self.write_indices = per_item(np.uint8)
        max_bucket_count = _compute_bucket_count(MAX_VISIT_ITEMS)
        self._bucket_users = aligned_zeros(np.uint32, max_bucket_count)
        self._similarities = aligned_zeros(np.float32, max_bucket_count)
        self._top_buckets = aligned_zeros(np.uint32, _NEIGHBOR_COUNT + LANES)
        self._ones = np.ones(HISTORY_DEPTH, np.float32)

    @kernel
    def forget(self, users: np.ndarray) -> None:
        for user in users:
            self.merge_user(0, user)

    @kernel
    def merge_user(self, user: int, visitor: int) -> None:
        for cell in self._history.interactions.get_user_table(visitor).cells:
            replace_user(self.recent_users[cell[CELL_ITEM]], visitor, user)

    @kernel
    def propose(self, query: Query, proposals: Proposals) -> None:
        users, similarities, scale = self._bucket_users, self._similarities, ONE
        is_cart = query.target == TARGET_CART
        seed_count = query.size if is_cart else min(query.size, _MAX_SEED_ITEMS)
        bucket_count = _compute_bucket_count(seed_count)
        bucket_mask = uint64(bucket_count - 1)
        fill_row(similarities, bucket_count, MASKED_SCORE)
        users[:bucket_count] = 0
        for item in query.items[:seed_count]:
            for user in self.recent_users[item]:
                if user and user != query.user:
                    bucket = uint64(user) & bucket_mask
                    while (users[bucket] != user) & (users[bucket] != 0):
                        bucket = (bucket + uint64(1)) & bucket_mask
                    users[bucket], similarities[bucket] = user, max(similarities[bucket], ZERO) + scale
            scale *= ONE if is_cart else _POSITION_DECAY
        neighbor_count = select_top_k(similarities, bucket_count, _NEIGHBOR_COUNT, self._top_buckets)
        top_buckets = self._top_buckets[:neighbor_count]
        for bucket in top_buckets:
            prefetch(self._history.recent_items.get_view(users[bucket]).items)
        for bucket in top_buckets:
            neighbor_items = self._history.recent_items.get_view(users[bucket]).items
            proposals.add(self.source, neighbor_items, self._ones, similarities[bucket] ** 2)

    @kernel
    def learn(self, event: Event, query: Query) -> None:
        recent_users = self.recent_users[event.item]
        if not (event.is_backfill or equal_mask(recent_users, 0, event.user)):
            recent_users[self.write_indices[event.item] % _MAX_RECENT_USERS] = event.user
            self.write_indices[event.item] += 1
