"""Ranking heads: a scorer over a range of features, trained on a label with a loss."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.simd import LANES, load, store
from ripieno.compute.state import Arrays, ScratchState, State, aligned_zeros
from ripieno.compute.vectors import ZERO, softmax
from ripieno.models.ranking.scorers import LinearModel, Mlp, ScorerInput, WideAndDeep
from ripieno.models.tables.candidates import Candidates

Scorer = TypeVar("Scorer", LinearModel, Mlp, WideAndDeep)


class Label(NamedTuple):
    """What a head should have predicted for one list."""

    targets: np.ndarray
    """A float32 for each candidate, padded with zeros."""
    weight: float
    """The weight of the example in the loss."""


class SoftmaxLoss(ScratchState):
    """Cross-entropy between the softmax of at most `max_candidates` scores and targets that sum to 1."""

    def __init__(self, max_candidates: int) -> None:
        self.score_gradients = aligned_zeros(np.float32, max_candidates)

    @kernel
    def compute_gradient(self, scores: np.ndarray, candidate_count: int, label: Label) -> None:
        """Write `score_gradients`, the gradient with respect to `scores`. It is 0 in the padding."""
        gradients = self.score_gradients
        softmax(scores, candidate_count, gradients, ZERO)
        for offset in range(0, candidate_count, LANES):
            store(gradients, offset, (load(gradients, offset) - load(label.targets, offset)) * label.weight)


class RankingHead(State, Generic[Scorer]):
    """One prediction task: `scorer` reads the rows `feature_rows` of the features, and minimizes `loss`.

    A head adds to the scores that it is given, so it can learn a residual on the scores of other heads.
    """

    def __init__(self, feature_rows: range, scorer: Scorer, loss: SoftmaxLoss) -> None:
        self.scorer: Scorer = scorer
        self._loss = loss
        self._start_row, self._end_row = feature_rows.start, feature_rows.stop

    def reindex_weights(
        self, arrays: Arrays, prefix: str, stored_names: Sequence[str], names: Sequence[str]
    ) -> dict[str, np.ndarray]:
        """Return its stored `arrays` under `prefix`, reordered from the features `stored_names` to `names`.

        A feature that is not in `stored_names` gets the weight 0.
        """
        start = self._start_row
        return self.scorer.reindex_weights(
            arrays, f"{prefix}scorer.", stored_names[start:], names[start : self._end_row]
        )

    @kernel
    def add_scores(
        self, candidates: Candidates, segment: int, scores: np.ndarray, activations: np.ndarray
    ) -> None:
        """Add its scores of `candidates` to `scores`. See `ScorerInput` for `segment` and `activations`."""
        self.scorer.add_scores(self._select_input(candidates, segment, activations), scores)

    @kernel
    def learn(
        self, candidates: Candidates, segment: int, scores: np.ndarray, activations: np.ndarray, label: Label
    ) -> None:
        """Take one gradient step toward `label`. The other arguments are as `add_scores` left them."""
        self._loss.compute_gradient(scores, candidates.size, label)
        inputs = self._select_input(candidates, segment, activations)
        self.scorer.update_weights(inputs, self._loss.score_gradients)

    @kernel
    def _select_input(self, candidates: Candidates, segment: int, activations: np.ndarray) -> ScorerInput:
        return ScorerInput(
            features=candidates.features[self._start_row :],
            feature_count=min(candidates.feature_count, self._end_row) - self._start_row,
            candidate_count=candidates.size,
            segment=segment,
            activations=activations,
        )
