"""The items that the members retrieve for one list, with their scores."""

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.simd import LANES
from ripieno.compute.state import ScratchState, aligned_zeros
from ripieno.compute.vectors import ZERO, fill_row, float32, zero_out_of_range
from ripieno.models.tables.slots import SlotMap

MAX_PROPOSALS = 95 * LANES
"""An odd multiple of `LANES`, so that the sources' rows do not map to the same CPU cache sets."""

VOTES_SOURCE = 0
"""The index of the source that holds the nodes' votes."""

_EPSILON = float32(1e-20)
_MAX_SCORE = float32(1e30)
"""Low enough that the sum of `MAX_PROPOSALS` scores is finite."""


class Proposals(ScratchState):
    """A slot for each retrieved item, and a row of non-negative scores for each of `source_count` sources."""

    def __init__(self, source_count: int) -> None:
        self.slots = SlotMap(MAX_PROPOSALS)
        self.scores = aligned_zeros(np.float32, source_count, MAX_PROPOSALS)
        self.is_source_used = aligned_zeros(np.bool_, source_count)
        self.mixture_weights = aligned_zeros(np.float32, source_count)
        """Set by pre-ranking: the factor of each source's `scores` in `prerank_scores`."""
        self.prerank_scores = aligned_zeros(np.float32, MAX_PROPOSALS)
        """Set by pre-ranking: each slot's score, or `MASKED_SCORE` if its item is filtered out."""

    def set_capacity(self, slot_count: int) -> None:
        """Clear the proposals, and allow `slot_count` slots, an odd multiple of `LANES`."""
        self.clear()
        self.slots.max_size = slot_count
        width = min(slot_count, len(self.slots.items) | LANES)
        if width > len(self.prerank_scores):
            self.scores = aligned_zeros(np.float32, len(self.scores), width)
            self.prerank_scores = aligned_zeros(np.float32, width)

    @kernel
    def add(self, source: int, items: np.ndarray, scores: np.ndarray, scale: float) -> None:
        """Add `scores` times `scale` to the row of `source`, for `items` up to the first that is 0."""
        self.is_source_used[source] = True
        self.slots.add_scores(items, scores, scale, self.scores[source])

    @kernel
    def add_one(self, source: int, item: int, score: float) -> None:
        """Add `score` for `item` to the row of `source`. Item 0 is ignored."""
        self.is_source_used[source] = True
        self.scores[source, self.slots.get_or_assign(item) if item else 0] += score

    @kernel
    def zero_invalid_scores(self, sources: np.ndarray) -> None:
        """Replace each score of `sources` that is NaN, negative or at least `_MAX_SCORE` by 0."""
        for source in sources:
            zero_out_of_range(self.scores[source], self.slots.size, ZERO, _MAX_SCORE)

    @kernel
    def get_contribution(self, source: int, slot: int) -> float:
        """Return the fraction, from 0 to 1, of the pre-ranking score of `slot` that comes from `source`."""
        weighted_score = self.mixture_weights[source] * self.scores[source, slot]
        return weighted_score / max(self.prerank_scores[slot], _EPSILON)

    @kernel
    def clear(self) -> None:
        for source in range(len(self.scores)):
            fill_row(self.scores[source], self.slots.size * self.is_source_used[source], ZERO)
            self.is_source_used[source] = False
        self.slots.clear()
