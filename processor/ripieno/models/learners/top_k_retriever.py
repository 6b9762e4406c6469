"""Top-k retrieval with a factor model, over a bounded cache of recently popular items."""

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.simd import LANES
from ripieno.compute.state import aligned_zeros
from ripieno.compute.vectors import dot_rows, mask_padding
from ripieno.models.learners.pooled_learner import PooledLearner
from ripieno.models.tables.clock_cache import ClockItemCache
from ripieno.models.tables.history import History, Query
from ripieno.models.tables.proposals import Proposals

_MAX_SCORED_ITEMS = 4096
"""Capacity of the cache, which bounds the cost of a retrieval for any catalogue size."""


class TopKRetriever(ClockItemCache):
    """Retrieves the `top_k` cached items by exhaustive scoring with the output vectors of `learner`.

    The owner fills the cache through `record_access`. `history` supplies the seen items to exclude.
    """

    def __init__(self, learner: PooledLearner, history: History, top_k: int = 4 * LANES) -> None:
        super().__init__(_MAX_SCORED_ITEMS)
        self._learner, self._history = learner, history
        self._scores = aligned_zeros(np.float32, _MAX_SCORED_ITEMS)
        self._top_indices = aligned_zeros(np.uint32, top_k)
        self._probabilities = aligned_zeros(np.float32, top_k)

    @kernel
    def retrieve_top_k(
        self, query_vector: np.ndarray, query: Query, proposals: Proposals, source: int
    ) -> None:
        """Propose the highest-scoring unseen items, with their softmax probabilities as scores.

        Args:
            query_vector: Vector to multiply with the cached items' output vectors.
            query: Identifies the user whose seen items are excluded.
            proposals: Output buffer.
            source: Source index to propose under.
        """
        scores, learner = self._scores, self._learner
        dot_rows(query_vector, learner.output_vectors, learner.average_offset, self.items, self.size, scores)
        mask_padding(scores, self.size)
        self._history.interactions.mask_seen(self._history.get_interactions(query), query.now(), self, scores)
        top_k = len(self._top_indices)
        vote_count = learner.select_votes(scores, self.size, top_k, self._top_indices, self._probabilities)
        for index in range(vote_count):
            proposals.add_one(source, self.items[self._top_indices[index]], self._probabilities[index])
