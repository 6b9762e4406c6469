"""Scorers: small models that map candidates' features to scores, and are trained by Adam.

Every scorer has the methods `add_scores`, `update_weights` and `reindex_weights`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.random import fill_normal
from ripieno.compute.simd import LANES, broadcast, fma, load, maximum, reduce_sum, select_greater, store
from ripieno.compute.state import Arrays, State, reindex_by_name
from ripieno.compute.vectors import OVERWRITE, ROW_TILE_SIZE, dot, matmul_tile, pad_to_lanes
from ripieno.models.ranking.adam import AdamWeights

_INIT_STDDEV = 0.15
_PER_FEATURE_ARRAYS = ("values", "first_moments", "second_moments")
"""The fields of `AdamWeights` that have an element for each weight."""


class ScorerInput(NamedTuple):
    """The features of one list's candidates."""

    features: np.ndarray
    """A row for each feature and a column for each candidate, with padding in both directions."""
    feature_count: int
    candidate_count: int
    segment: int
    """Selects one of a linear model's weight sets."""
    activations: np.ndarray
    """A row for each candidate, in which an MLP keeps its hidden layer until `update_weights`."""


class LinearModel(State):
    """A linear model of up to `feature_count` features, with a weight set for each segment."""

    DERIVED = ("rows_per_segment", "segment_count")

    def __init__(self, feature_count: int, learning_rate: float, segment_count: int = 1) -> None:
        self.rows_per_segment = pad_to_lanes(feature_count) // LANES
        self.segment_count = segment_count
        self.weights = AdamWeights(segment_count * self.rows_per_segment, learning_rate, segment_count)

    def reindex_weights(
        self, arrays: Arrays, prefix: str, stored_names: Sequence[str], names: Sequence[str]
    ) -> dict[str, np.ndarray]:
        """Return the `arrays` under `prefix`, reordered from the features `stored_names` to `names`."""
        reindexed, width = {}, self.rows_per_segment * LANES
        for key in (f"{prefix}weights.{field}" for field in _PER_FEATURE_ARRAYS):
            segments = arrays[key].reshape(self.segment_count, -1)
            reindexed[key] = reindex_by_name(segments, stored_names, names, width, axis=1).reshape(-1, LANES)
        return reindexed

    @kernel
    def add_scores(self, inputs: ScorerInput, scores: np.ndarray) -> None:
        """Add each candidate's score to `scores`."""
        weights = self.weights.values[inputs.segment * self.rows_per_segment :]
        for offset in range(0, inputs.candidate_count, LANES):
            sums = load(scores, offset)
            for row in range(inputs.feature_count):
                sums = fma(weights[row // LANES, row % LANES], load(inputs.features[row], offset), sums)
            store(scores, offset, sums)

    @kernel
    def update_weights(self, inputs: ScorerInput, score_gradients: np.ndarray) -> None:
        """Take one step, given the gradient of the loss with respect to each candidate's score."""
        start_row, gradient = inputs.segment * self.rows_per_segment, self.weights.gradient
        for row in range(inputs.feature_count):
            gradient[start_row + row // LANES, row % LANES] = dot(
                inputs.features[row], score_gradients, inputs.candidate_count
            )
        end_row = start_row + pad_to_lanes(inputs.feature_count) // LANES
        self.weights.apply_gradient(inputs.segment, start_row, end_row)


class Mlp(State):
    """A network of up to `feature_count` inputs and one hidden layer of `LANES` ReLU units."""

    def __init__(self, feature_count: int, learning_rate: float, seed: int) -> None:
        self.hidden_layer = AdamWeights(feature_count + ROW_TILE_SIZE, learning_rate)
        self.output_layer = AdamWeights(1, learning_rate)
        fill_normal(self.hidden_layer.values.ravel(), seed, _INIT_STDDEV)
        fill_normal(self.output_layer.values.ravel(), seed + 1, _INIT_STDDEV)

    def reindex_weights(
        self, arrays: Arrays, prefix: str, stored_names: Sequence[str], names: Sequence[str]
    ) -> dict[str, np.ndarray]:
        """See `LinearModel.reindex_weights`. A snapshot that lacks the network is left as it is."""
        keys = (f"{prefix}hidden_layer.{field}" for field in _PER_FEATURE_ARRAYS)
        row_count = len(self.hidden_layer.values)
        return {
            key: reindex_by_name(arrays[key], stored_names, names, row_count) for key in keys if key in arrays
        }

    @kernel
    def add_scores(self, inputs: ScorerInput, scores: np.ndarray) -> None:
        """Add each candidate's score to `scores`, and write `inputs.activations`."""
        features, activations = inputs.features[: inputs.feature_count], inputs.activations
        output_weights = load(self.output_layer.values[0], 0)
        matmul_tile(
            features.T, inputs.candidate_count, self.hidden_layer.values, activations, 0, 0, OVERWRITE
        )
        for index in range(inputs.candidate_count):
            scores[index] += reduce_sum(maximum(load(activations[index], 0), 0) * output_weights)

    @kernel
    def update_weights(self, inputs: ScorerInput, score_gradients: np.ndarray) -> None:
        """Take one step by backpropagation. It consumes the `inputs.activations` from `add_scores`."""
        activations, feature_count = inputs.activations, inputs.feature_count
        output_weights, output_gradient = load(self.output_layer.values[0], 0), broadcast(0)
        for index in range(inputs.candidate_count):
            units = maximum(load(activations[index], 0), 0)
            output_gradient = fma(score_gradients[index], units, output_gradient)
            store(activations[index], 0, select_greater(units, 0, score_gradients[index] * output_weights, 0))
        store(self.output_layer.gradient[0], 0, output_gradient)
        features, hidden_gradient = inputs.features[:, : inputs.candidate_count], self.hidden_layer.gradient
        matmul_tile(features, feature_count, activations, hidden_gradient, 0, 0, OVERWRITE)
        for padding_row in range(feature_count, feature_count + ROW_TILE_SIZE):
            store(hidden_gradient[padding_row], 0, 0)
        self.hidden_layer.apply_gradient(0, 0, feature_count)
        self.output_layer.apply_gradient(0, 0, 1)


class WideAndDeep(State):
    """The sum of the scores of `linear` and `mlp`."""

    def __init__(self, linear: LinearModel, mlp: Mlp) -> None:
        self.linear, self.mlp = linear, mlp

    def reindex_weights(
        self, arrays: Arrays, prefix: str, stored_names: Sequence[str], names: Sequence[str]
    ) -> dict[str, np.ndarray]:
        reindexed = self.linear.reindex_weights(arrays, f"{prefix}linear.", stored_names, names)
        return reindexed | self.mlp.reindex_weights(arrays, f"{prefix}mlp.", stored_names, names)

    @kernel
    def add_scores(self, inputs: ScorerInput, scores: np.ndarray) -> None:
        self.linear.add_scores(inputs, scores)
        self.mlp.add_scores(inputs, scores)

    @kernel
    def update_weights(self, inputs: ScorerInput, score_gradients: np.ndarray) -> None:
        self.linear.update_weights(inputs, score_gradients)
        self.mlp.update_weights(inputs, score_gradients)
