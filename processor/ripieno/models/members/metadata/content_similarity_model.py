"""The base class of members that compare items by content alone, which works for cold-start items."""

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.simd import LANES
from ripieno.compute.state import aligned_zeros, per_item
from ripieno.compute.top_k import select_top_k
from ripieno.compute.vectors import MASKED_SCORE, float32
from ripieno.models.members.member import CONTENT_SUPPORT_WEIGHT, Member
from ripieno.models.tables.history import History
from ripieno.models.tables.inverted_index import InvertedIndex
from ripieno.models.tables.proposals import Proposals
from ripieno.settings.model import ModelSettings
from ripieno.settings.rules import MAX_LIST_LENGTH

PROFILE_ITEM_COUNT, POSITION_DECAY = 5, float32(0.7)
"""Number of recent items in a user's profile, and the decay of their weight per position."""

_COLD_START_EVENT_COUNT = 10
"""Event count at which an item's `similarity` is halved. Above ten times this, `nearest` is empty."""


class ContentSimilarityModel(Member):
    """A member with an inverted index of `token_count` tokens, and a cosine similarity between items.

    Subclasses index each item under a few tokens in `postings`, increment `event_counts`, and implement
    `find_candidates` and `_compute_cosines`.
    """

    FEATURES = ("similarity_to_last", "similarity_to_recent")
    WAITS = True
    USES_TIME = False

    def __init__(self, settings: ModelSettings, history: History, token_count: int) -> None:
        super().__init__(settings, history)
        self.postings = InvertedIndex(token_count)
        self.event_counts = per_item(np.uint32)
        self._newest_items = aligned_zeros(np.uint32, LANES // 4)
        self._cosines = aligned_zeros(np.float32, LANES)

    def find_candidates(self, item: int) -> np.ndarray:
        """Return the items that `nearest` compares with `item`."""
        raise NotImplementedError

    def nearest(self, item: int) -> list[int]:
        if not self.postings.tokens[item, 0] or self.event_counts[item] > 10 * _COLD_START_EVENT_COUNT:
            return []
        candidates, top_indices = self.find_candidates(item), np.empty(2 * MAX_LIST_LENGTH, np.uint32)
        cosines = np.full(len(candidates) + LANES, MASKED_SCORE)
        self._compute_cosines(item, candidates, cosines)
        top_indices = top_indices[: select_top_k(cosines, len(candidates), len(top_indices), top_indices)]
        return candidates[top_indices[cosines[top_indices] > 0]].tolist()

    def similarity(self, item: int, others: np.ndarray) -> np.ndarray:
        """Return the cosines of `item` with `others`, clipped at 0 and discounted by its event count."""
        cosines = np.empty(len(others), np.float32)
        self._compute_cosines(item, others, cosines)
        return np.maximum(cosines, 0) / (1 + self.event_counts.item(item) / _COLD_START_EVENT_COUNT)

    @kernel
    def support(self, causes: np.ndarray, items: np.ndarray, ties: np.ndarray) -> None:
        for row, history_item in enumerate(causes):
            for offset in range(0, len(items), LANES):
                batch = items[offset : offset + LANES]
                self._compute_cosines(history_item, batch, self._cosines)
                for index in range(len(batch)):
                    ties[row, offset + index] += max(self._cosines[index], 0) * CONTENT_SUPPORT_WEIGHT

    def _compute_cosines(self, item: int, others: np.ndarray, out: np.ndarray) -> None:
        """Write the cosine of `item` with each of `others` to `out`. Implementations must be kernels."""
        raise NotImplementedError

    @kernel
    def _propose_newest_items(self, token: int, score: float, proposals: Proposals) -> None:
        """Add the items most recently indexed under `token` to `proposals`, each with `score`."""
        for item in self._newest_items[: self.postings.read_postings(token, self._newest_items)]:
            proposals.add_one(self.source, item, score)
