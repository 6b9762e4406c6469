"""A factor model without per-user parameters that predicts an item from pooled context vectors."""

from typing import NamedTuple

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.random import draw_integer, fill_normal, splitmix
from ripieno.compute.simd import (
    CACHE_LINE_BYTES,
    LANES,
    broadcast,
    equal_mask,
    exp,
    fma,
    load,
    lowest_set_bit,
    maximum,
    prefetch,
    reduce_sum,
    store,
)
from ripieno.compute.state import ScratchState, aligned_zeros, check_range, per_item
from ripieno.compute.top_k import select_top_k
from ripieno.compute.vectors import MASKED_SCORE, ONE, ZERO, dot, float32, matmul, transpose
from ripieno.models.event import Event
from ripieno.models.learners.learner import Learner
from ripieno.models.learners.replay_buffer import ReplayBuffer
from ripieno.settings.model import ModelSettings

BIAS_INDEX = 0
"""The coordinate that is 1 in queries and 0 in input vectors, so it is the item bias in output vectors."""

BATCH_SIZE = LANES
INPUT_VECTOR, LAST_ITEM_VECTOR, _OUTPUT_VECTOR = range(3)
"""The vector types of an item, which index `squared_gradients` and `_AVERAGING_RATES`."""

_RECENT_EXAMPLE_COUNT = 2**12
"""Size of the window of newest examples that replay oversamples."""
_INITIAL_STD = 0.1
_ADAGRAD_DECAY, _MIN_ADAGRAD_SUM = float32(0.999), float32(0.5)
"""Decay per update and lower bound of the AdaGrad accumulators."""
_AVERAGING_RATES = np.array([0.1, 1, 1], np.float32)
"""By vector type: the averaging rate per update is this value / (1 + the item's target count).

It is lower for input vectors, which are updated once per context position.
"""


class TrainingConfig(NamedTuple):
    """Training hyperparameters that are not user settings. The defaults are those of a node."""

    replay_capacity: int = 2**16
    """Capacity of the replay buffer, in examples. Must be a power of two."""
    negative_count: int = BATCH_SIZE
    """Number of sampled negatives per batch, in addition to the in-batch negatives."""
    recency_bias_examples: int = 2**62
    """Example count after which the oversampling of recent examples decays as 1 / count."""
    prior_strength: float = 0.0
    """Additional weight decay per item: `prior_strength` / √(16 + the item's target count)."""
    use_averaging: bool = False
    """Whether each row also stores a moving average of its vector (Polyak averaging) for inference."""


class Minibatch(ScratchState):
    """Buffers for one training step. Examples are rows, or columns in arrays with the suffix `_t`."""

    def __init__(self, width: int, negative_count: int) -> None:
        self.example_slots = aligned_zeros(np.int64, BATCH_SIZE)
        self.context_sizes = aligned_zeros(np.int64, BATCH_SIZE)
        self.weights = aligned_zeros(np.float32, BATCH_SIZE)
        self.queries = aligned_zeros(np.float32, BATCH_SIZE, width)
        self.gradients = aligned_zeros(np.float32, BATCH_SIZE, width)
        self.vectors_t = aligned_zeros(np.float32, width, BATCH_SIZE)
        self.sampled_items = aligned_zeros(np.uint32, BATCH_SIZE + negative_count)
        """The examples' targets, which are also in-batch negatives, followed by the sampled negatives."""
        self.sampled_vectors = aligned_zeros(np.float32, BATCH_SIZE + negative_count, width)
        self.logit_gradients_t = aligned_zeros(np.float32, BATCH_SIZE + negative_count, BATCH_SIZE)


class PooledLearner(Learner):
    """Base class of learners whose query is a weighted sum of the context items' input vectors.

        loss = -log softmax(query · output(i) - log expected_count(i)) at the target,  over sampled items i

    This is a sampled softmax with log-Q correction. Each vector has one AdaGrad accumulator, which decays
    slowly so that its learning rate recovers. A step trains on `BATCH_SIZE` examples with shared negatives,
    which reduces it to a few matrix products.

    Each event schedules `iterations` examples: itself and replayed ones, half of which are drawn from the
    most recent. Replay helps most while data are scarce, so after the buffer has wrapped n times an event
    schedules only ⌈iterations / (n + 1)⌉.
    """

    DERIVED = ("average_offset",)

    def __init__(
        self, settings: ModelSettings, key: int, pooling_weights: np.ndarray, config: TrainingConfig
    ) -> None:
        """Row n of `pooling_weights` holds the weight of each position in a context of n items."""
        super().__init__(settings, key)
        self.updates_other_items = True
        self.average_offset = self.width * config.use_averaging
        """Offset of the averaged vector within a row. 0 without averaging."""
        self.input_vectors = per_item(np.float32, self.average_offset + self.width)
        self.output_vectors = per_item(np.float32, self.average_offset + self.width)
        self.squared_gradients = per_item(np.float32, 3)
        """AdaGrad accumulators, by item and vector type."""
        self.replay_buffer = ReplayBuffer(config.replay_capacity, pooling_weights.shape[1])
        self.max_item = 1
        """The highest item index so far, which bounds the uniformly sampled negatives."""
        self.pending_event_count = self.pending_example_count = 0
        """New examples that await a step, and all scheduled examples, including replays."""
        self.pending_weights = aligned_zeros(np.float32, BATCH_SIZE)
        """Loss weights of the `pending_event_count` new examples."""
        self._pooling_weights = pooling_weights.astype(np.float32)
        self._recency_bias_examples = config.recency_bias_examples
        self._prior_strength = config.prior_strength
        self._batch = Minibatch(self.width, config.negative_count)

    def validate(self, user_capacity: int, item_capacity: int) -> None:
        super().validate(user_capacity, item_capacity)
        check_range(
            0 <= self.pending_event_count <= min(self.replay_buffer.total_count, self.pending_example_count)
            and self.pending_example_count < BATCH_SIZE,
            "PooledLearner.pending_event_count or pending_example_count",
        )
        check_range(0 < self.max_item < item_capacity, "PooledLearner.max_item")

    @kernel
    def learn(self, event: Event, recent_items: np.ndarray) -> None:
        """Add `event` as an example with the context `recent_items`.

        Its weight is capped at 1, since a larger step only adds noise. The stackers apply the full weight.
        """
        self.add_example(event.user, event.item, recent_items, min(event.weight, ONE))

    @kernel
    def add_example(self, user: int, item: int, context: np.ndarray, weight: float) -> None:
        """Buffer an example, and run a training step for each full batch of scheduled examples.

        Args:
            user: Owner of the example, recorded so that it can be deleted.
            item: Target to predict.
            context: Items to predict it from, optionally padded with 0.
            weight: Loss weight in its first step, from 0 to 1. Replays have weight 1.
        """
        self.replay_buffer.add_example(user, item, context)
        self.max_item = max(self.max_item, item)
        self.pending_weights[self.pending_event_count] = weight
        self.pending_event_count += 1
        wrap_count = self.replay_buffer.total_count // self.replay_buffer.capacity
        self.pending_example_count += (self.iterations + wrap_count) // (1 + wrap_count)
        while self.pending_example_count >= BATCH_SIZE:
            self._train_batch(
                splitmix(splitmix(self.key, self.replay_buffer.total_count), self.pending_example_count)
            )
            self.pending_event_count = 0
            self.pending_example_count -= BATCH_SIZE

    @kernel
    def select_votes(
        self, scores: np.ndarray, size: int, max_count: int, top_indices: np.ndarray, votes: np.ndarray
    ) -> int:
        """Select the top items by score. A vote is the item's softmax probability among all `size` items."""
        vote_count = select_top_k(scores, size, max_count, top_indices)
        max_score = MASKED_SCORE
        sums = broadcast(0)
        for index in top_indices[:vote_count]:
            max_score = max(max_score, scores[index])
        for index in range(0, size, LANES):
            exponentials = exp(load(scores, index) - max_score)
            store(scores, index, exponentials)
            sums += exponentials
        scale = ONE / reduce_sum(sums)
        for index in range(vote_count):
            votes[index] = scores[top_indices[index]] * scale
        return vote_count

    @kernel
    def prefetch_row(self, row: np.ndarray) -> None:
        """Prefetch every cache line of the float32 array `row`."""
        for offset in range(0, len(row), CACHE_LINE_BYTES // 4):
            prefetch(row[offset:])

    @kernel
    def _forward_extension(self, batch: Minibatch, key: int) -> None:
        """Subclass hook: add terms to the pooled `batch.queries`. `key` is the step's random key."""

    @kernel
    def _backpropagate_extension(self, batch: Minibatch) -> None:
        """Subclass hook: train the added terms, and leave the pooled gradients in `batch.gradients`."""

    @kernel
    def _train_batch(self, key: int) -> None:
        """Run one training step with the random `key`. An input vector's first update initializes it."""
        batch, contexts = self._batch, self.replay_buffer.contexts
        self._sample_batch(batch, key)
        for row, slot in enumerate(batch.example_slots):
            batch.context_sizes[row] = self._pool_context(contexts[slot], 0, batch.queries[row])
        self._forward_extension(batch, key)
        self._compute_logit_gradients(batch)
        matmul(batch.sampled_vectors.T, batch.logit_gradients_t, batch.vectors_t)
        transpose(batch.vectors_t, batch.gradients)
        matmul(batch.logit_gradients_t, batch.queries, batch.sampled_vectors)
        for row, item in enumerate(batch.sampled_items):
            gradient = batch.sampled_vectors[row]
            if item:
                self._apply_adagrad_step(
                    self.output_vectors[item],
                    _OUTPUT_VECTOR,
                    item,
                    ONE,
                    gradient,
                    dot(gradient, gradient, self.width),
                )
        batch.gradients[:, BIAS_INDEX] = 0
        self._backpropagate_extension(batch)
        for row, slot in enumerate(batch.example_slots):
            gradient, context_size = batch.gradients[row], batch.context_sizes[row]
            squared_norm = dot(gradient, gradient, self.width)
            for position in range(context_size):
                item = contexts[slot, position]
                if not self.squared_gradients[item, INPUT_VECTOR]:
                    for start in range(0, self.input_vectors.shape[1], self.width):
                        vector = self.input_vectors[item, start + BIAS_INDEX + 1 : start + self.factors]
                        fill_normal(vector, splitmix(self.key, -1 - item), _INITIAL_STD)
                self._apply_adagrad_step(
                    self.input_vectors[item],
                    INPUT_VECTOR,
                    item,
                    self._pooling_weights[context_size, position],
                    gradient,
                    squared_norm,
                )

    @kernel
    def _sample_batch(self, batch: Minibatch, key: int) -> None:
        """Fill `batch` with the pending examples, replayed examples and negatives, using the random `key`.

        A quarter of the negatives follow the buffer's target distribution, and the rest are uniform.
        """
        buffer, buffer_size = self.replay_buffer, self.replay_buffer.get_size()
        recent_threshold = 128 * min(1, self._recency_bias_examples / buffer.total_count)
        for row in range(BATCH_SIZE):
            random_bits, is_new = splitmix(key, row), row < self.pending_event_count
            is_recent = random_bits % 256 < recent_threshold
            window_size = min(buffer_size, _RECENT_EXAMPLE_COUNT) if is_recent else buffer_size
            replay_age = draw_integer(random_bits, window_size)
            age = self.pending_event_count - 1 - row if is_new else replay_age
            slot = buffer.get_slot(buffer.total_count - age)
            batch.example_slots[row], batch.weights[row] = slot, self.pending_weights[row] if is_new else ONE
            prefetch(buffer.contexts[slot])
        for row in range(len(batch.sampled_items)):
            random_bits = splitmix(key, row)
            target_slot = (
                batch.example_slots[row] if row < BATCH_SIZE else draw_integer(random_bits, buffer_size)
            )
            item = (
                buffer.targets[target_slot]
                if row < BATCH_SIZE or row % 4 == 0
                else 1 + draw_integer(random_bits, self.max_item)
            )
            batch.sampled_items[row] = item
        for row, slot in enumerate(batch.example_slots):
            batch.weights[row] *= batch.sampled_items[row] != 0
            for item in buffer.contexts[slot]:
                self.prefetch_row(self.input_vectors[item])
                prefetch(self.squared_gradients[item])
        for item in batch.sampled_items:
            self.prefetch_row(self.output_vectors[item])
            prefetch(self.squared_gradients[item])

    @kernel
    def _compute_logit_gradients(self, batch: Minibatch) -> None:
        """Write the loss gradient by sampled item and example to `batch.logit_gradients_t`."""
        logits, negative_count = batch.logit_gradients_t, len(batch.sampled_items) - BATCH_SIZE
        for row, item in enumerate(batch.sampled_items):
            for offset in range(0, self.width, LANES):
                store(batch.sampled_vectors[row], offset, load(self.output_vectors[item], offset))
        transpose(batch.queries, batch.vectors_t)
        matmul(batch.sampled_vectors, batch.vectors_t, logits)
        frequency_scale = float32((BATCH_SIZE + negative_count / 4) / self.replay_buffer.get_size())
        uniform_rate, max_logits = float32(0.75 * negative_count / self.max_item), broadcast(MASKED_SCORE)
        for row, item in enumerate(batch.sampled_items):
            expected_count = self.replay_buffer.target_counts[item] * frequency_scale + uniform_rate
            store(logits[row], 0, load(logits[row], 0) - (np.log(expected_count) if item else -MASKED_SCORE))
            # Mask accidental hits: a duplicate of an example's target is not a negative for it.
            positive_mask = (row < BATCH_SIZE) << row % BATCH_SIZE
            duplicate_mask = equal_mask(batch.sampled_items, 0, item) & ~positive_mask
            while duplicate_mask:
                logits[row, lowest_set_bit(duplicate_mask)] = MASKED_SCORE
                duplicate_mask &= duplicate_mask - 1
            max_logits = maximum(max_logits, load(logits[row], 0))
        sums = broadcast(0)
        for row in range(len(logits)):
            exponentials = exp(maximum(load(logits[row], 0) - max_logits, -25))
            store(logits[row], 0, exponentials)
            sums += exponentials
        scales = load(batch.weights, 0) / sums
        for row in range(len(logits)):
            store(logits[row], 0, load(logits[row], 0) * scales)
        for row in range(BATCH_SIZE):
            logits[row, row] -= batch.weights[row]

    @kernel
    def _apply_adagrad_step(
        self,
        row: np.ndarray,
        vector_type: int,
        item: int,
        scale: float,
        direction: np.ndarray,
        squared_norm: float,
    ) -> None:
        """Update one vector by AdaGrad with weight decay, then update its moving average.

        Args:
            row: The vector, followed by its average if averaging is enabled.
            vector_type: `INPUT_VECTOR`, `LAST_ITEM_VECTOR` or `_OUTPUT_VECTOR`.
            item: The item that `row` belongs to.
            scale: Scalar factor of the gradient, which is `scale * direction`.
            direction: Vector factor of the gradient.
            squared_norm: Squared Euclidean norm of `direction`.
        """
        adagrad_sum = (
            max(self.squared_gradients[item, vector_type] * _ADAGRAD_DECAY, _MIN_ADAGRAD_SUM)
            + scale * scale * squared_norm
        )
        self.squared_gradients[item, vector_type] = adagrad_sum
        target_count = self.replay_buffer.target_counts[item]
        step = scale * self.learning_rate / np.sqrt(adagrad_sum)
        decay = self.regularization + (
            self._prior_strength / np.sqrt(float32(16) + target_count) if self._prior_strength else ZERO
        )
        shrinkage = max(
            ONE - step * decay * (np.sqrt(squared_norm) if vector_type == _OUTPUT_VECTOR else ONE), ZERO
        )
        for offset in range(0, self.width, LANES):
            store(row, offset, fma(-step, load(direction, offset), load(row, offset) * shrinkage))
        averaging_rate = min(ONE, _AVERAGING_RATES[vector_type] / (target_count + ONE))
        for offset in range(0, self.average_offset, LANES):
            average = load(row, self.average_offset + offset)
            store(
                row, self.average_offset + offset, fma(averaging_rate, load(row, offset) - average, average)
            )

    @kernel
    def _pool_context(self, context: np.ndarray, start: int, out: np.ndarray) -> int:
        """Write the weighted sum of the input vectors of `context` to `out`, and return the item count.

        `start` is the offset within each row: 0 for current vectors, `average_offset` for averaged ones.
        """
        context_size = 0
        for item in context[: self._pooling_weights.shape[1]]:
            context_size += item != 0
        for offset in range(0, self.width, LANES):
            sums = broadcast(0)
            for position in range(context_size):
                sums = fma(
                    self._pooling_weights[context_size, position],
                    load(self.input_vectors[context[position]], start + offset),
                    sums,
                )
            store(out, offset, sums)
        out[BIAS_INDEX] = 1
        return context_size
