"""Diagnostics of each source, member and stacker as a ranker by itself: its hits and its correlations."""

from typing import Any

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.simd import LANES, load, store
from ripieno.compute.state import Arrays, State, aligned_zeros, pack_names, reindex_by_name, unpack_names
from ripieno.compute.top_k import is_in_top_k
from ripieno.compute.vectors import ZERO, dot, pad_to_lanes
from ripieno.models.ranking.context import RankingContext
from ripieno.models.ranking.member_set import MemberSet
from ripieno.models.ranking.stackers import LEVEL_1_NAMES, STACKER_NAMES
from ripieno.models.records import CUTOFF
from ripieno.models.tables.proposals import Proposals

_CORRELATION_WINDOW = 200
"""The number of lists over which correlations are averaged."""


class Diagnostics(State):
    """Evaluates the scorers of `members` on a ranked context with at most `max_candidates` candidates."""

    def __init__(self, members: MemberSet, max_candidates: int) -> None:
        layout = members.feature_layout
        self.scorer_names = [*layout.source_names, *layout.scorer_names, *STACKER_NAMES]
        self._first_member_index = len(layout.source_names)
        self._first_stacker_index = len(self.scorer_names) - len(STACKER_NAMES)
        correlated_count = self._first_stacker_index + len(LEVEL_1_NAMES)
        self.correlations = aligned_zeros(np.float32, correlated_count, correlated_count)
        self.sample_counts = aligned_zeros(np.float32, correlated_count, correlated_count)
        self._layout = layout
        self._scores = aligned_zeros(np.float32, correlated_count, max_candidates)

    def get_correlation_report(self) -> dict[str, Any]:
        """Return the `correlations` section of the summary."""

        def build_submatrix(start: int, end: int) -> dict[str, Any]:
            scorers = [scorer for scorer in range(start, end) if self.sample_counts[scorer, scorer]]
            matrix = self.correlations[np.ix_(scorers, scorers)].astype(float).round(3)
            return {"names": [self.scorer_names[scorer] for scorer in scorers], "matrix": matrix.tolist()}

        split, end = self._first_stacker_index, len(self.sample_counts)
        return {"members": build_submatrix(0, split), "stackers": build_submatrix(split, end)}

    def snapshot(self, prefix: str = "") -> dict[str, np.ndarray]:
        names = self.scorer_names[: len(self.sample_counts)]
        return super().snapshot(prefix) | {f"{prefix}scorers": pack_names(names)}

    def restore(self, arrays: Arrays, prefix: str = "") -> None:
        """Match scorers by name. A new scorer starts with no samples."""
        stored_names, size = unpack_names(arrays[f"{prefix}scorers"]), len(self.sample_counts)
        restored = {}
        for name in ("correlations", "sample_counts"):
            restored[name] = arrays[prefix + name]
            for axis in (0, 1):
                restored[name] = reindex_by_name(
                    restored[name], stored_names, self.scorer_names[:size], size, axis
                )
        super().restore(restored)

    @kernel
    def write_hits(self, context: RankingContext, item: int, hits: np.ndarray) -> None:
        """Set `hits[scorer]` for each scorer that has `item` in its own top `CUTOFF`.

        `Stack.write_top_items` must have scored level 2 in `context`.
        """
        candidates = context.candidates
        for source in range(self._first_member_index):
            hits[source] = _is_source_hit(context.proposals, source, item)
        target_index = candidates.find_index(item)
        if target_index < 0 or not context.has_scores:
            return
        for scorer, row in enumerate(self._layout.score_rows, self._first_member_index):
            scores = self._scores[scorer]
            for offset in range(0, candidates.size, LANES):
                store(
                    scores,
                    offset,
                    load(candidates.features[row], offset) + candidates.load_padding_mask(offset),
                )
            hits[scorer] = row > 0 and is_in_top_k(scores, candidates.size, target_index, CUTOFF)
        for stacker in range(len(STACKER_NAMES)):
            scores = context.scores.values[stacker]
            hits[self._first_stacker_index + stacker] = is_in_top_k(
                scores, candidates.size, target_index, CUTOFF
            )

    @kernel
    def update_correlations(self, context: RankingContext) -> None:
        """Update the running mean of Pearson's correlation between scorers, over the context's candidates."""
        if not context.has_scores:
            return
        scores, size = self._scores, context.candidates.size
        for a in range(len(scores)):
            self._write_centered_scores(context, a)
            for b in range(a + 1):
                variance_product = dot(scores[a], scores[a], size) * dot(scores[b], scores[b], size)
                if variance_product > 1e-12:
                    self.sample_counts[a, b] = min(self.sample_counts[a, b] + 1, _CORRELATION_WINDOW)
                    correlation = dot(scores[a], scores[b], size) / np.sqrt(variance_product)
                    self.correlations[a, b] += (correlation - self.correlations[a, b]) / self.sample_counts[
                        a, b
                    ]
                    self.correlations[b, a] = self.correlations[a, b]

    @kernel
    def _write_centered_scores(self, context: RankingContext, scorer: int) -> None:
        """Write the candidates' scores from `scorer`, minus their mean, to `_scores[scorer]`."""
        candidates, scores, mean = context.candidates, self._scores[scorer], ZERO
        for index in range(candidates.size):
            if scorer < self._first_member_index:
                scores[index] = np.sqrt(context.proposals.scores[scorer, candidates.slots[index]])
            elif scorer < self._first_stacker_index:
                row = self._layout.score_rows[scorer - self._first_member_index]
                scores[index] = candidates.features[row, index] * (row > 0)
            else:
                scores[index] = context.scores.values[scorer - self._first_stacker_index, index]
            mean += scores[index] / candidates.size
        for index in range(pad_to_lanes(candidates.size)):
            scores[index] = scores[index] - mean if index < candidates.size else ZERO


@kernel
def _is_source_hit(proposals: Proposals, source: int, item: int) -> bool:
    scores, slot = proposals.scores[source], proposals.slots.slot_by_item[item]
    return scores[slot] > 0 and is_in_top_k(scores, proposals.slots.size, slot, CUTOFF)
