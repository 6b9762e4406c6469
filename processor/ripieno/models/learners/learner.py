"""The interface between a node and its factor model."""

from typing import ClassVar

import numpy as np

from ripieno.compute.simd import LANES
from ripieno.compute.state import State, per_item
from ripieno.models.event import Event
from ripieno.settings.model import ModelSettings


class Learner(State):
    """Base class of factor models: an item's score is a query vector times its row of `output_vectors`.

    Subclasses implement the three methods below as kernels. `key` seeds the random numbers, and `width` is
    `factors` rounded up to a multiple of `LANES`. `recent_items` holds a user's item indices, newest first,
    padded with 0.
    """

    DERIVED: ClassVar[tuple[str, ...]] = (
        "key",
        "factors",
        "width",
        "iterations",
        "learning_rate",
        "regularization",
        "updates_other_items",
        "uses_full_history",
    )

    def __init__(self, settings: ModelSettings, key: int) -> None:
        self.key = key
        self.factors = settings.factors
        self.width = -(-settings.factors // LANES) * LANES
        self.iterations = settings.iterations
        self.learning_rate = settings.learning_rate
        self.regularization = settings.regularization
        self.output_vectors = per_item(np.float32, self.width)
        self.updates_other_items = False
        """Whether training on an event also changes the output vectors of other items."""
        self.uses_full_history = False
        """Whether `recent_items` should be a sample of the user's full history instead."""

    def learn(self, event: Event, recent_items: np.ndarray) -> None:
        """Train on `event`, given the `recent_items` that preceded it."""
        raise NotImplementedError

    def build_query_vector(self, user: int, recent_items: np.ndarray, out: np.ndarray) -> bool:
        """Write the query vector for `user` and `recent_items` to `out`. Return False if there is none."""
        raise NotImplementedError

    def select_votes(
        self, scores: np.ndarray, size: int, max_count: int, top_indices: np.ndarray, votes: np.ndarray
    ) -> int:
        """Select the top items for one query, and return their number.

        Args:
            scores: Dot product per item, or `MASKED_SCORE` for an excluded item. Overwritten.
            size: Number of valid entries in `scores`.
            max_count: Maximum number of items to select.
            top_indices: Output for the selected indices into `scores`.
            votes: Output for the vote of each selected item.
        """
        raise NotImplementedError
