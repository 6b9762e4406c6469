"""Incremental stochastic gradient descent on positive feedback (Vinagre, Jorge and Gama 2014)."""

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.random import fill_normal, splitmix
from ripieno.compute.simd import LANES, fma, load, minimum, store
from ripieno.compute.state import per_item, per_user
from ripieno.compute.top_k import select_top_k
from ripieno.compute.vectors import dot
from ripieno.models.event import Event
from ripieno.models.learners.learner import Learner
from ripieno.settings.model import ModelSettings

INITIAL_STD = 0.1

_MAX_SQUARED_NORM = 1e6
"""An update is discarded as divergent if it would take |p|² + |q|² to about this value or above."""


class IsgdLearner(Learner):
    """Matrix factorization that fits p·q = 1 for each event's user vector p and item vector q.

        error = 1 - p·q;   p += rate (error q - λ p);   q += rate (error p - λ q)
        score = 1 - |1 - p·q|

    The update is repeated `iterations` times the event's weight, rounded, and at least once.
    """

    def __init__(self, settings: ModelSettings, key: int) -> None:
        super().__init__(settings, key)
        self.user_vectors = per_user(np.float32, self.width)
        self.is_user_initialized = per_user(np.bool_)
        self.is_item_initialized = per_item(np.bool_)

    @kernel
    def merge_user(self, user: int, visitor: int) -> None:
        """Copy the vector of `visitor` to `user`, unless `user` already has one."""
        if not self.is_user_initialized[user]:
            self.is_user_initialized[user] = self.is_user_initialized[visitor]
            for offset in range(0, self.width, LANES):
                store(self.user_vectors[user], offset, load(self.user_vectors[visitor], offset))

    @kernel
    def learn(self, event: Event, recent_items: np.ndarray) -> None:
        p, q = self.user_vectors[event.user], self.output_vectors[event.item]
        if not self.is_user_initialized[event.user]:
            self.initialize_user(event.user, p)
        if not self.is_item_initialized[event.item]:
            self.initialize_item(event.item, q)
        self.is_user_initialized[event.user] = self.is_item_initialized[event.item] = True
        self._apply_sgd_steps(p, q, max(1, round(self.iterations * event.weight)))

    @kernel
    def initialize_user(self, user: int, out: np.ndarray) -> None:
        """Write the initial vector of `user` to `out`. It depends only on `key` and the user index."""
        fill_normal(out[: self.factors], splitmix(self.key, 2 * user), INITIAL_STD)

    @kernel
    def initialize_item(self, item: int, out: np.ndarray) -> None:
        """Write the initial vector of `item` to `out`. It depends only on `key` and the item index."""
        fill_normal(out[: self.factors], splitmix(self.key, 2 * item + 1), INITIAL_STD)

    @kernel
    def _apply_sgd_steps(self, p: np.ndarray, q: np.ndarray, iterations: int) -> None:
        """Update the user vector `p` and the item vector `q` in place by `iterations` SGD steps.

        Both stay in the span of their initial values, so the loop updates only four coefficients: the results
        are ap + bq and cp + dq.
        """
        pp, pq, qq = dot(p, p, self.width), dot(p, q, self.width), dot(q, q, self.width)
        shrinkage = 1.0 - self.learning_rate * self.regularization
        a, b, c, d = 1.0, 0.0, 0.0, 1.0
        for _ in range(iterations):
            step = self.learning_rate * (1 - (a * c * pp + (a * d + b * c) * pq + b * d * qq))
            a, b = shrinkage * a + step * c, shrinkage * b + step * d
            c, d = shrinkage * c + step * a, shrinkage * d + step * b
        if not (a * a + c * c) * pp + (b * b + d * d) * qq < _MAX_SQUARED_NORM:
            return  # Diverged: an excessive learning rate must not propagate NaN through the model.
        for offset in range(0, self.width, LANES):
            user_block, item_block = load(p, offset), load(q, offset)
            store(p, offset, fma(a, user_block, b * item_block))
            store(q, offset, fma(c, user_block, d * item_block))

    @kernel
    def build_query_vector(self, user: int, recent_items: np.ndarray, out: np.ndarray) -> bool:
        for offset in range(0, self.width, LANES):
            store(out, offset, load(self.user_vectors[user], offset))
        return self.is_user_initialized[user]

    @kernel
    def select_votes(
        self, scores: np.ndarray, size: int, max_count: int, top_indices: np.ndarray, votes: np.ndarray
    ) -> int:
        """Select the top items by 1 - |1 - p·q|, which is also the vote."""
        for index in range(0, size, LANES):
            dot_products = load(scores, index)
            store(scores, index, minimum(dot_products, 2 - dot_products))
        vote_count = select_top_k(scores, size, max_count, top_indices)
        for index in range(vote_count):
            votes[index] = scores[top_indices[index]]
        return vote_count
