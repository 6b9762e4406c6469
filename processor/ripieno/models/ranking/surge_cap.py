"""Limits the positions that a surge of new user ids alone can win in established users' lists."""

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.state import ScratchState, aligned_zeros
from ripieno.compute.top_k import sort_top_k
from ripieno.compute.vectors import float32, pad_to_lanes
from ripieno.models.tables.audience import AudienceCounts
from ripieno.models.tables.candidates import Candidates
from ripieno.models.tables.history import Query
from ripieno.models.tables.proposals import MAX_PROPOSALS, Proposals

_POSITIONS_PER_SURGING_ITEM = 10
MAX_SURGING_CANDIDATE_FRACTION = 0.25
"""If more of the candidates are surging, they are selected again from penalized scores."""
_SELECTION_PENALTY = float32(1e-9)


class SurgeCap(ScratchState):
    """Demotes the items that are surging in `audience`, and never removes one. It ranks `max_candidates`."""

    def __init__(self, audience: AudienceCounts, max_candidates: int, is_enabled: bool) -> None:
        self._audience, self._is_enabled = audience, is_enabled
        self.penalized_scores = aligned_zeros(np.float32, MAX_PROPOSALS)
        self._deferred = aligned_zeros(np.uint32, max_candidates)

    @kernel
    def count_surging(self, query: Query, items: np.ndarray, indices: np.ndarray) -> int:
        """Return how many of `items[indices]` are surging, or 0 if the cap does not apply to `query`."""
        if not (self._is_enabled and query.is_established):
            return 0
        count = 0
        for index in indices:
            count += self._audience.is_surging(items[index])
        return count

    @kernel
    def penalize_proposals(self, proposals: Proposals) -> None:
        """Copy the pre-ranking scores to `penalized_scores`, with surging items below all others."""
        for slot in range(pad_to_lanes(proposals.slots.size)):
            score = proposals.prerank_scores[slot]
            is_penalized = score > 0 and self._audience.is_surging(proposals.slots.items[slot])
            self.penalized_scores[slot] = score * _SELECTION_PENALTY if is_penalized else score

    @kernel
    def sort_candidates(self, candidates: Candidates, scores: np.ndarray, order: np.ndarray) -> None:
        """Write the indices of `candidates` to `order` by descending `scores`, except for surging items.

        Those are deferred, so that they take at most one in `_POSITIONS_PER_SURGING_ITEM` of the positions up
        to any length, until no other candidate is left.
        """
        count = sort_top_k(scores, candidates.size, candidates.size, order)
        position = deferred_count = released_count = 0
        for index in order[:count]:
            if self._audience.is_surging(candidates.items[index]):
                self._deferred[deferred_count] = index
                deferred_count += 1
            else:
                order[position] = index
                position += 1
            if released_count < min(deferred_count, (position + 1) // _POSITIONS_PER_SURGING_ITEM):
                order[position] = self._deferred[released_count]
                position, released_count = position + 1, released_count + 1
        for index in self._deferred[released_count:deferred_count]:
            order[position] = index
            position += 1
