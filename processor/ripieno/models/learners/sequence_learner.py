"""Next-item prediction from a user's most recent items."""

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.simd import LANES, fma, load, store
from ripieno.compute.state import aligned_zeros, per_item
from ripieno.compute.vectors import ONE, ROW_TILE_SIZE, ZERO, add_scaled, dot, fill_row, float32
from ripieno.models.learners.gated_layer import GatedLayer
from ripieno.models.learners.pooled_learner import (
    BATCH_SIZE,
    BIAS_INDEX,
    LAST_ITEM_VECTOR,
    Minibatch,
    PooledLearner,
    TrainingConfig,
)
from ripieno.settings.model import ModelSettings

CONTEXT_SIZE = 10
"""Number of recent items in a query."""

_DECAYED_WEIGHTS = np.tri(CONTEXT_SIZE + 1, CONTEXT_SIZE, -1) * 0.8 ** np.arange(CONTEXT_SIZE)
_POOLING_WEIGHTS = _DECAYED_WEIGHTS / np.linalg.norm(_DECAYED_WEIGHTS, axis=1, keepdims=True).clip(1)
"""Row n holds the weights for a context of n items: 0.8^position, normalized to unit length."""
_LAST_ITEM_WEIGHT = float32(0.4)
_NORM_EPSILON = float32(0.01)
_NODE_TRAINING_CONFIG = TrainingConfig()

_HIDDEN_LAYER_MIN_EXAMPLES = 100_000
"""Example count above which the hidden layer is enabled. It overfits on fewer."""


class SequenceLearner(PooledLearner):
    """A factorized higher-order Markov chain with an optional hidden layer.

        pooled = Σ w(k) input(item k),  with w(k) ∝ 0.8^k and k = 0 for the last item
        query  = pooled + 0.4 last(item 0) + SwiGLU(norm(pooled), norm(last(item 0)))

    `last` is a row of `last_item_vectors`, whose reserved row 0 serves an empty history, and `norm` is RMS
    normalization. There are no per-user parameters, so a user can move between nodes at no cost.

    The SwiGLU term requires `hidden_unit_count` > 0. A random half of the training steps omit it, so that the
    linear query remains accurate on its own.
    """

    def __init__(
        self,
        settings: ModelSettings,
        key: int,
        config: TrainingConfig = _NODE_TRAINING_CONFIG,
        hidden_unit_count: int = 0,
    ) -> None:
        super().__init__(settings, key, _POOLING_WEIGHTS, config)
        width = self.width
        self.last_item_vectors = per_item(np.float32, self.average_offset + width)
        self.hidden_layer = GatedLayer(2 * width, hidden_unit_count, width, key)
        self._has_hidden_layer, self._uses_hidden_layer = hidden_unit_count > 0, False
        self._normalized = aligned_zeros(np.float32, BATCH_SIZE, 2 * width)
        self._norm_scales = aligned_zeros(np.float32, BATCH_SIZE, 2)
        self._gradients = aligned_zeros(np.float32, BATCH_SIZE, 2 * width)
        self._hidden_outputs = aligned_zeros(np.float32, BATCH_SIZE, width)

    @kernel
    def build_query_vector(self, user: int, recent_items: np.ndarray, out: np.ndarray) -> bool:
        """Write the linear query for `recent_items` to `out`, from the current (not averaged) vectors."""
        self._pool_context(recent_items, 0, out)
        add_scaled(out, self.last_item_vectors[recent_items[0]], self.width, _LAST_ITEM_WEIGHT)
        return True

    @kernel
    def build_averaged_query(
        self, recent_items: np.ndarray, linear_query: np.ndarray, hidden_output: np.ndarray
    ) -> None:
        """Write the query for `recent_items` from the averaged vectors, as two terms that sum to it.

        `linear_query` receives the linear term, and `hidden_output` the hidden layer's, or 0 if it is
        disabled.
        """
        last_item_vector = self.last_item_vectors[recent_items[0], self.average_offset :]
        self._pool_context(recent_items, self.average_offset, linear_query)
        fill_row(hidden_output, self.width, ZERO)
        if self._has_hidden_layer and self.replay_buffer.total_count > _HIDDEN_LAYER_MIN_EXAMPLES:
            self._normalize_inputs(0, linear_query, last_item_vector)
            self.hidden_layer.forward(self._normalized[:ROW_TILE_SIZE], self._hidden_outputs, False)
            add_scaled(hidden_output, self._hidden_outputs[0], self.width, ONE)
            hidden_output[BIAS_INDEX] = 0
        add_scaled(linear_query, last_item_vector, self.width, _LAST_ITEM_WEIGHT)

    @kernel
    def _normalize_inputs(self, row: int, pooled: np.ndarray, last_item_vector: np.ndarray) -> None:
        """Write `pooled`, without its bias, and `last_item_vector`, each RMS-normalized, to batch `row`."""
        width, pooled[BIAS_INDEX] = self.width, 0
        for segment, vector in enumerate((pooled, last_item_vector)):
            scale = ONE / np.sqrt(dot(vector, vector, width) / float32(width) + _NORM_EPSILON)
            self._norm_scales[row, segment] = scale
            for offset in range(0, width, LANES):
                store(self._normalized[row], segment * width + offset, load(vector, offset) * scale)
        pooled[BIAS_INDEX] = 1

    @kernel
    def _forward_extension(self, batch: Minibatch, key: int) -> None:
        """Add the last-item term to the queries of `batch` and, if `key` is odd, the hidden layer's."""
        contexts = self.replay_buffer.contexts
        self._uses_hidden_layer = (
            self._has_hidden_layer
            and self.replay_buffer.total_count > _HIDDEN_LAYER_MIN_EXAMPLES
            and key % 2 > 0
        )
        for slot in batch.example_slots:
            self.prefetch_row(self.last_item_vectors[contexts[slot, 0]])
        for row, slot in enumerate(batch.example_slots):
            if self._uses_hidden_layer:
                self._normalize_inputs(row, batch.queries[row], self.last_item_vectors[contexts[slot, 0]])
            add_scaled(
                batch.queries[row], self.last_item_vectors[contexts[slot, 0]], self.width, _LAST_ITEM_WEIGHT
            )
        if self._uses_hidden_layer:
            self.hidden_layer.forward(self._normalized, self._hidden_outputs, True)
            for row in range(BATCH_SIZE):
                add_scaled(batch.queries[row], self._hidden_outputs[row], self.width, ONE)
                batch.queries[row, BIAS_INDEX] = 1

    @kernel
    def _backpropagate_extension(self, batch: Minibatch) -> None:
        """Update the hidden layer and the last-item vectors from the query gradients of `batch`."""
        width = self.width
        if self._uses_hidden_layer:
            self.hidden_layer.backpropagate(self._normalized, batch.gradients, self._gradients)
        for row, slot in enumerate(batch.example_slots):
            pooled_gradient = batch.gradients[row]
            last_item_gradient = self._hidden_outputs[row]
            last_item = self.replay_buffer.contexts[slot, 0]
            for offset in range(0, width, LANES):
                store(last_item_gradient, offset, load(pooled_gradient, offset) * _LAST_ITEM_WEIGHT)
            if self._uses_hidden_layer:
                self._backpropagate_norm(row, 0, pooled_gradient)
                self._backpropagate_norm(row, 1, last_item_gradient)
            self._apply_adagrad_step(
                self.last_item_vectors[last_item],
                LAST_ITEM_VECTOR,
                last_item,
                ONE,
                last_item_gradient,
                dot(last_item_gradient, last_item_gradient, width),
            )

    @kernel
    def _backpropagate_norm(self, row: int, segment: int, out: np.ndarray) -> None:
        """Backpropagate through the RMS normalization of batch `row`, and add the gradient to `out`.

        `segment` is 0 for the pooled vector and 1 for the last-item vector.
        """
        width, scale = self.width, self._norm_scales[row, segment]
        normalized = self._normalized[row, segment * width :]
        gradient = self._gradients[row, segment * width :]
        projection = dot(normalized, gradient, width) / float32(width)
        for offset in range(0, width, LANES):
            store(
                out,
                offset,
                fma(scale, load(gradient, offset) - projection * load(normalized, offset), load(out, offset)),
            )
        out[BIAS_INDEX] = 0
