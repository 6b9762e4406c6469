"""The learners' gradients against finite differences of their losses, and the updates that apply them."""

import numpy as np
import pytest

from ripieno.models.event import PROTOTYPE_EVENT
from ripieno.models.learners.gated_layer import GatedLayer
from ripieno.models.learners.isgd import IsgdLearner
from ripieno.models.learners.pooled_learner import (
    BATCH_SIZE,
    BIAS_INDEX,
    INPUT_VECTOR,
    LAST_ITEM_VECTOR,
    TrainingConfig,
)
from ripieno.models.learners.sequence_learner import _HIDDEN_LAYER_MIN_EXAMPLES, CONTEXT_SIZE, SequenceLearner
from ripieno.models.learners.set_learner import MAX_SAMPLE_SIZE, SetLearner
from ripieno.settings.model import ModelSettings
from tests.models.finite_differences import (
    assert_close,
    estimate_derivative,
    estimate_example_gradients,
    estimate_gradient,
)

WIDTH = UNIT_COUNT = 32
SETTINGS = ModelSettings(factors=WIDTH, learning_rate=0.5, regularization=0.05)
ROW_COUNT, ITEM_COUNT, EXAMPLE_COUNT = 64, 50, 128
"""Items are few, so a batch has repeated items, and negatives that equal a target."""
NEW_EXAMPLE_WEIGHTS = (0.25, 1, 0.5, 0.75)
OUTPUT_VECTOR = 2
"""The column of `squared_gradients` after `INPUT_VECTOR` and `LAST_ITEM_VECTOR`."""
LAST_ITEM_WEIGHT = 0.4
NON_BIAS_MASK = np.arange(WIDTH) != BIAS_INDEX
MEMBER_TRAINING = TrainingConfig(
    replay_capacity=EXAMPLE_COUNT, negative_count=64, prior_strength=0.4, use_averaging=True
)
LINEAR_STEP_KEY, HIDDEN_STEP_KEY = 2, 3
"""A step uses the hidden layer if its key is odd."""


def compute_sequence_weights(length):
    weights = 0.8 ** np.arange(length)
    return weights / np.linalg.norm(weights)


def compute_set_weights(length):
    return np.ones(length) / np.sqrt(length)


def apply_swiglu(inputs, input_weights, output_weights):
    gates, values = np.split(inputs @ input_weights, 2, axis=-1)
    return (gates / (1 + np.exp(-gates)) * values) @ output_weights


def normalize_rms(vectors):
    return vectors / np.sqrt(np.mean(vectors**2, axis=-1, keepdims=True) + 0.01)


def compute_hidden_term(pooled, last_item_vectors, input_weights, output_weights):
    inputs = np.hstack([normalize_rms(pooled), normalize_rms(last_item_vectors)])
    return apply_swiglu(inputs, input_weights, output_weights) * NON_BIAS_MASK


def randomize_embeddings(rng, table):
    """Randomize a `table` of input or last-item vectors, whose `BIAS_INDEX` coordinate is always 0."""
    table[:] = rng.normal(0, 0.3, table.shape)
    table[:, BIAS_INDEX::WIDTH] = 0


def randomize_layer(rng, layer):
    for dense in (layer.input_layer, layer.output_layer):
        dense.weights[:], dense.averaged_weights[:] = rng.normal(0, 0.15, (2, *dense.weights.shape))


def initialize_learner(learner, max_length):
    """Set random parameters, and add examples of every context length. User 1's examples are then erased."""
    rng = np.random.default_rng(0)
    learner.reserve(ROW_COUNT, ROW_COUNT)
    randomize_embeddings(rng, learner.input_vectors)
    learner.output_vectors[:] = rng.normal(0, 0.3, learner.output_vectors.shape)
    learner.squared_gradients[:] = rng.uniform(0.1, 3, learner.squared_gradients.shape)
    if isinstance(learner, SequenceLearner):
        randomize_embeddings(rng, learner.last_item_vectors)
        randomize_layer(rng, learner.hidden_layer)
    for index in range(EXAMPLE_COUNT):
        items = rng.integers(1, ITEM_COUNT + 1, 1 + index % (max_length + 1), np.uint32)
        learner.replay_buffer.add_example(1 + index % 9, int(items[0]), items[1:])
    learner.replay_buffer.forget(np.array([1], np.uint32))
    learner.max_item, learner.pending_event_count = ITEM_COUNT, len(NEW_EXAMPLE_WEIGHTS)
    learner.pending_weights[: learner.pending_event_count] = NEW_EXAMPLE_WEIGHTS
    return learner


def create_member_learner(example_count):
    """Return a learner configured as in the `sequence` member, whose example counter is `example_count`."""
    learner = initialize_learner(SequenceLearner(SETTINGS, 0, MEMBER_TRAINING, UNIT_COUNT), CONTEXT_SIZE)
    learner.replay_buffer.total_count = example_count
    return learner


class ReferenceStep:
    """Runs one training step of `learner`, and repeats it in float64 on the minibatch that it sampled.

    Each occurrence of a vector in the minibatch is a separate parameter, since each gets its own update.
    """

    def __init__(self, learner, key, compute_context_weights, prior, uses_hidden_layer=False):
        self.learner, self.prior, self.uses_hidden_layer = learner, prior, uses_hidden_layer
        self.has_last_item_vectors = isinstance(learner, SequenceLearner)
        self.tables = {INPUT_VECTOR: learner.input_vectors, OUTPUT_VECTOR: learner.output_vectors}
        if self.has_last_item_vectors:
            self.tables[LAST_ITEM_VECTOR] = learner.last_item_vectors
            self.input_weights = learner.hidden_layer.input_layer.weights.astype(np.float64)
            self.output_weights = learner.hidden_layer.output_layer.weights.astype(np.float64)
        self.initial_tables = {role: np.array(table, np.float64) for role, table in self.tables.items()}
        self.accumulators = np.array(learner.squared_gradients, np.float64)

        learner._train_batch(key)

        replay_buffer, examples = learner.replay_buffer, learner._batch.example_slots
        self.sampled_items = learner._batch.sampled_items
        self.contexts = np.array(replay_buffer.contexts[examples])
        self.item_counts = np.bincount(replay_buffer.targets[:EXAMPLE_COUNT], minlength=ROW_COUNT)
        self.item_counts[0] = 0
        targets = np.array(replay_buffer.targets[examples])
        self.example_weights = np.ones(BATCH_SIZE)
        self.example_weights[: len(NEW_EXAMPLE_WEIGHTS)] = NEW_EXAMPLE_WEIGHTS
        self.example_weights[targets == 0] = 0
        self.context_weights = np.zeros(self.contexts.shape)
        for index, length in enumerate(np.count_nonzero(self.contexts, axis=1)):
            self.context_weights[index, :length] = compute_context_weights(length)

        self.inputs = self.initial_tables[INPUT_VECTOR][self.contexts, :WIDTH]
        self.outputs = self.initial_tables[OUTPUT_VECTOR][self.sampled_items, :WIDTH]
        if self.has_last_item_vectors:
            self.last_item_vectors = self.initial_tables[LAST_ITEM_VECTOR][self.contexts[:, 0], :WIDTH]

        # The targets and a quarter of the extra negatives follow the item counts. The rest are uniform.
        extra_count = len(self.sampled_items) - BATCH_SIZE
        frequencies = self.item_counts[self.sampled_items] / EXAMPLE_COUNT
        self.log_expected_counts = np.log(
            (BATCH_SIZE + extra_count / 4) * frequencies + 0.75 * extra_count / ITEM_COUNT
        )
        is_negative = (self.sampled_items != targets[:, None]) & (self.sampled_items != 0)
        self.softmax_mask = is_negative | np.eye(*is_negative.shape, dtype=bool)
        assert 0 in targets and len(set(targets)) < BATCH_SIZE

    def compute_queries(self):
        queries = pooled = np.einsum("ec,ecw->ew", self.context_weights, self.inputs) * NON_BIAS_MASK
        if self.has_last_item_vectors:
            last_item_vectors = self.last_item_vectors * NON_BIAS_MASK
            queries = pooled + LAST_ITEM_WEIGHT * last_item_vectors
            if self.uses_hidden_layer:
                queries += compute_hidden_term(
                    pooled, last_item_vectors, self.input_weights, self.output_weights
                )
        return np.where(NON_BIAS_MASK, queries, 1)

    def compute_losses(self, queries=None):
        """Return each example's sampled softmax loss, with the log-Q correction."""
        queries = self.compute_queries() if queries is None else queries
        logits = queries @ self.outputs.T - self.log_expected_counts
        log_partitions = np.log((np.exp(logits) * self.softmax_mask).sum(axis=1))
        return self.example_weights * (log_partitions - logits.diagonal())

    def apply_adagrad(self, role, items, gradients, decay_scales):
        """Return the table of `role` after an update for each of `items`, in order.

        This is row-wise AdaGrad whose accumulator decays by 0.999 per update, down to 0.5. Weight decay is
        decoupled from the gradient, and multiplied by `decay_scales`.
        """
        table = self.initial_tables[role].copy()
        for item, gradient, decay_scale in zip(items, gradients, decay_scales, strict=True):
            vector, average, count = table[item, :WIDTH], table[item, WIDTH:], self.item_counts[item]
            accumulator = max(0.999 * self.accumulators[item, role], 0.5) + gradient @ gradient
            self.accumulators[item, role] = accumulator
            weight_decay = decay_scale * (SETTINGS.regularization + self.prior / np.sqrt(16 + count))
            vector -= SETTINGS.learning_rate / np.sqrt(accumulator) * (gradient + weight_decay * vector)
            if average.size:
                average += (0.1 if role == INPUT_VECTOR else 1) / (count + 1) * (vector - average)
        return table

    def assert_update(self, role, items, gradients, decay_scales):
        initial = self.initial_tables[role]
        expected = self.apply_adagrad(role, items, gradients, decay_scales)
        assert_close(np.array(self.tables[role]) - initial, expected - initial)
        np.testing.assert_allclose(
            self.learner.squared_gradients[:, role], self.accumulators[:, role], rtol=1e-3
        )


def run_set_step():
    learner = initialize_learner(SetLearner(SETTINGS, 0), MAX_SAMPLE_SIZE)
    return ReferenceStep(learner, LINEAR_STEP_KEY, compute_set_weights, prior=0.3)


def run_node_step():
    learner = initialize_learner(SequenceLearner(SETTINGS, 0), CONTEXT_SIZE)
    return ReferenceStep(learner, HIDDEN_STEP_KEY, compute_sequence_weights, prior=0)


def run_member_step(example_count, key, uses_hidden_layer):
    learner = create_member_learner(example_count)
    return ReferenceStep(
        learner, key, compute_sequence_weights, MEMBER_TRAINING.prior_strength, uses_hidden_layer
    )


def run_step_at_threshold():
    return run_member_step(_HIDDEN_LAYER_MIN_EXAMPLES, HIDDEN_STEP_KEY, uses_hidden_layer=False)


def run_linear_step_above_threshold():
    return run_member_step(_HIDDEN_LAYER_MIN_EXAMPLES + 1, LINEAR_STEP_KEY, uses_hidden_layer=False)


def run_hidden_step():
    return run_member_step(_HIDDEN_LAYER_MIN_EXAMPLES + 1, HIDDEN_STEP_KEY, uses_hidden_layer=True)


SEQUENCE_STEPS = (run_node_step, run_step_at_threshold, run_linear_step_above_threshold, run_hidden_step)


@pytest.mark.parametrize("run_step", [run_set_step, *SEQUENCE_STEPS])
def test_output_vector_gradient_and_adagrad_update(run_step):
    """An output vector's weight decay is proportional to the norm of its gradient."""
    step = run_step()
    queries, is_item = step.compute_queries(), step.sampled_items != 0
    gradients = estimate_gradient(lambda: step.compute_losses(queries).sum(), step.outputs)[is_item]
    step.assert_update(
        OUTPUT_VECTOR, step.sampled_items[is_item], gradients, np.linalg.norm(gradients, axis=1)
    )


@pytest.mark.parametrize("run_step", [run_set_step, *SEQUENCE_STEPS])
def test_input_vector_gradient_and_adagrad_update(run_step):
    """An input vector's weight decay is proportional to its weight in the context."""
    step = run_step()
    gradients, is_item = estimate_example_gradients(step.compute_losses, step.inputs), step.contexts != 0
    step.assert_update(
        INPUT_VECTOR, step.contexts[is_item], gradients[is_item], step.context_weights[is_item]
    )


@pytest.mark.parametrize("run_step", SEQUENCE_STEPS)
def test_last_item_vector_gradient_and_adagrad_update(run_step):
    step = run_step()
    gradients = estimate_example_gradients(step.compute_losses, step.last_item_vectors)
    step.assert_update(LAST_ITEM_VECTOR, step.contexts[:, 0], gradients, np.ones(BATCH_SIZE))


def test_hidden_weight_gradient_of_sampled_softmax_loss():
    """Checks a sample of the weights. `test_gated_layer_gradient` covers all, with a cheaper loss."""
    rng, step = np.random.default_rng(1), run_hidden_step()
    layer = step.learner.hidden_layer
    cases = (layer.input_layer, step.input_weights), (layer.output_layer, step.output_weights)
    for dense, weights in cases:
        indices = [tuple(index) for index in rng.integers(weights.shape, size=(200, 2))]
        expected = [estimate_derivative(step.compute_losses, weights, index).sum() for index in indices]
        assert_close([dense._gradient[index] for index in indices], expected)


def test_gated_layer_gradient():
    """The loss is a random linear function of the layer's outputs."""
    rng, layer = np.random.default_rng(0), GatedLayer(2 * WIDTH, UNIT_COUNT, WIDTH, 0)
    randomize_layer(rng, layer)
    inputs = rng.normal(size=(BATCH_SIZE, 2 * WIDTH)).astype(np.float32)
    output_gradients = rng.normal(size=(BATCH_SIZE, WIDTH)).astype(np.float32)
    outputs, input_gradients = np.empty_like(output_gradients), np.empty_like(inputs)
    parameters = [
        array.astype(np.float64) for array in (inputs, layer.input_layer.weights, layer.output_layer.weights)
    ]

    def compute_loss():
        return np.vdot(apply_swiglu(*parameters), output_gradients)

    layer.forward(inputs, outputs, True)
    layer.backpropagate(inputs, output_gradients, input_gradients)
    assert_close(outputs, apply_swiglu(*parameters))
    gradients = input_gradients, layer.input_layer._gradient, layer.output_layer._gradient
    for actual, array in zip(gradients, parameters, strict=True):
        assert_close(actual, estimate_gradient(compute_loss, array))


def test_serving_query_uses_averaged_parameters():
    learner = create_member_learner(_HIDDEN_LAYER_MIN_EXAMPLES + 1)
    items = np.array([5, 9, 2, *[0] * 7], np.uint32)
    linear_query, hidden_term = np.empty((2, WIDTH), np.float32)
    learner.build_averaged_query(items, linear_query, hidden_term)
    pooled = compute_sequence_weights(3) @ np.array(learner.input_vectors[items[:3], WIDTH:])
    last_item_vector, layer = np.array(learner.last_item_vectors[items[0], WIDTH:]), learner.hidden_layer
    assert_close(linear_query, np.where(NON_BIAS_MASK, pooled + LAST_ITEM_WEIGHT * last_item_vector, 1))
    assert_close(
        hidden_term,
        compute_hidden_term(
            pooled, last_item_vector, layer.input_layer.averaged_weights, layer.output_layer.averaged_weights
        ),
    )


def apply_isgd_iteration(user_vector, item_vector):
    """Return both vectors after one SGD step on ½ (1 - p·q)² + ½ λ (|p|² + |q|²)."""

    def compute_loss(prediction, vector):
        return ((1 - prediction) ** 2 + SETTINGS.regularization * vector @ vector) / 2

    gradient = estimate_gradient(lambda: compute_loss(user_vector @ item_vector, user_vector), user_vector)
    new_user_vector = user_vector - SETTINGS.learning_rate * gradient
    offset = (user_vector - new_user_vector) @ item_vector
    gradient = estimate_gradient(
        lambda: compute_loss(new_user_vector @ item_vector + offset, item_vector), item_vector
    )
    return new_user_vector, item_vector - SETTINGS.learning_rate * gradient


@pytest.mark.parametrize(("event_weight", "iteration_count"), [(0.1, 1), (1, 2), (2.5, 5)])
def test_isgd_gradient_and_update(event_weight, iteration_count):
    """The user's step is the exact gradient, and the item's step is not.

    As in the update rule of `IsgdLearner`, the item's step multiplies the updated user vector by the
    error from before that update. In the reference, a constant `offset` restores that error.
    """
    learner, user, item = IsgdLearner(SETTINGS, 0), np.uint32(1), np.uint32(2)
    learner.reserve(ROW_COUNT, ROW_COUNT)
    rng = np.random.default_rng(0)
    learner.user_vectors[user], learner.output_vectors[item] = rng.normal(0, 0.1, (2, WIDTH))
    learner.is_user_initialized[user] = learner.is_item_initialized[item] = True
    expected = initial = np.array([learner.user_vectors[user], learner.output_vectors[item]], np.float64)
    for _ in range(iteration_count):
        expected = np.array(apply_isgd_iteration(*expected))

    event = PROTOTYPE_EVENT._replace(user=user, item=item, weight=np.float32(event_weight))
    learner.learn(event, np.zeros(CONTEXT_SIZE, np.uint32))
    actual = np.array([learner.user_vectors[user], learner.output_vectors[item]])
    assert_close(actual - initial, expected - initial, tolerance=1e-5)
