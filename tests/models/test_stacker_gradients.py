"""The stackers' gradients against finite differences of their losses."""

import numpy as np
import pytest

from ripieno.compute.simd import LANES
from ripieno.compute.vectors import MASKED_SCORE
from ripieno.models.event import SECOND_MS
from ripieno.models.ranking.head import Label, SoftmaxLoss
from ripieno.models.ranking.stackers import BLEND, LEVEL_1_NAMES, Stackers, StackerScores
from ripieno.models.tables.candidates import Candidates
from ripieno.models.tables.history import UNKNOWN_GAP, VISIT_TIMEOUT_MS
from tests.models.finite_differences import assert_close, estimate_gradient

# The counts span more than one SIMD vector and end inside one, so the kernels must mask the padding.
FEATURE_COUNT, CANDIDATE_COUNT = 39, 45
MAX_FEATURES, MAX_CANDIDATES = 48, 96
TARGET_INDEX, EVENT_WEIGHT = 37, np.float32(1.75)
ONE_HOT_TARGETS = np.eye(CANDIDATE_COUNT)[TARGET_INDEX]
ADAM_BETA_1 = 0.9
LEVEL_1_COUNT = len(LEVEL_1_NAMES)
EVENT_LABEL = Label(targets=np.eye(MAX_CANDIDATES, dtype=np.float32)[TARGET_INDEX], weight=EVENT_WEIGHT)


@pytest.fixture
def stackers():
    rng, stackers = np.random.default_rng(0), Stackers(MAX_FEATURES, MAX_CANDIDATES, 0)
    for weights in list_weights(stackers):
        weights.values[:] = rng.normal(0, 0.2, weights.values.shape)
    return stackers


@pytest.fixture
def outputs():
    return StackerScores(MAX_CANDIDATES)


@pytest.fixture
def candidates(stackers, outputs):
    """Scored by level 1. The padding of `features` is random too."""
    candidates = Candidates(MAX_FEATURES, MAX_CANDIDATES)
    candidates.feature_count, candidates.size = FEATURE_COUNT, CANDIDATE_COUNT
    candidates.features[:] = np.random.default_rng(1).normal(size=candidates.features.shape)
    candidates.prerank_scores[CANDIDATE_COUNT:] = MASKED_SCORE
    stackers.score_level_1(candidates, outputs)
    return candidates


def list_weights(stackers):
    return [
        stackers.linear.scorer.weights,
        stackers.network.scorer.hidden_layer,
        stackers.network.scorer.output_layer,
        stackers.blend.scorer.weights,
        stackers.gap_correction.scorer.weights,
        stackers.visit_start.scorer.linear.weights,
        stackers.visit_start.scorer.mlp.hidden_layer,
        stackers.visit_start.scorer.mlp.output_layer,
    ]


def copy_features(candidates):
    """A row for each candidate. The first `LEVEL_1_COUNT` columns are level 1's scores."""
    return candidates.features[:FEATURE_COUNT, :CANDIDATE_COUNT].T.astype(np.float64)


def copy_linear_weights(linear):
    """A row for each weight set, padding included."""
    return linear.weights.values.reshape(-1, linear.rows_per_segment * LANES).astype(np.float64)


def copy_network_weights(network):
    return network.hidden_layer.values.astype(np.float64), network.output_layer.values.astype(np.float64)


def score_linear(features, weights):
    return features @ weights[: features.shape[1]]


def score_network(features, hidden_weights, output_weights):
    return np.maximum(features @ hidden_weights[: features.shape[1]], 0) @ output_weights[0]


def compute_cross_entropy(scores, targets=ONE_HOT_TARGETS):
    return float(EVENT_WEIGHT) * (np.log(np.exp(scores).sum()) - targets @ scores)


def assert_gradient(weights, compute_loss, parameters):
    """After the first Adam step, the first moment of `weights` is (1 - β1) times the gradient."""
    actual = weights.first_moments.reshape(parameters.shape) / (1 - ADAM_BETA_1)
    assert_close(actual, estimate_gradient(compute_loss, parameters))


def test_linear_stacker_gradient(stackers, candidates, outputs):
    features, weights = (
        copy_features(candidates)[:, LEVEL_1_COUNT:],
        copy_linear_weights(stackers.linear.scorer),
    )
    stackers.learn_event(candidates, 0, outputs, EVENT_LABEL)
    assert_gradient(
        stackers.linear.scorer.weights,
        lambda: compute_cross_entropy(score_linear(features, weights[0])),
        weights,
    )


def test_network_stacker_gradient(stackers, candidates, outputs):
    features = copy_features(candidates)[:, LEVEL_1_COUNT:]
    hidden_weights, output_weights = copy_network_weights(stackers.network.scorer)

    def compute_loss():
        return compute_cross_entropy(score_network(features, hidden_weights, output_weights))

    stackers.learn_event(candidates, 0, outputs, EVENT_LABEL)
    assert_gradient(stackers.network.scorer.hidden_layer, compute_loss, hidden_weights)
    assert_gradient(stackers.network.scorer.output_layer, compute_loss, output_weights)


@pytest.mark.parametrize("gap", [UNKNOWN_GAP, 0, VISIT_TIMEOUT_MS + 1])
def test_blender_gradient_excludes_gap_correction(stackers, candidates, outputs, gap):
    """The blender's loss has no gap-dependent term, and level 1's scores are constants in it."""
    scores, weights = copy_features(candidates)[:, :LEVEL_1_COUNT], copy_linear_weights(stackers.blend.scorer)
    stackers.learn_event(candidates, gap, outputs, EVENT_LABEL)
    assert_gradient(
        stackers.blend.scorer.weights,
        lambda: compute_cross_entropy(score_linear(scores, weights[0])),
        weights,
    )


@pytest.mark.parametrize(
    ("gap", "segment"),
    [(0, 0), (10 * SECOND_MS, 1), (10 * SECOND_MS + 1, 2), (60 * SECOND_MS, 2), (VISIT_TIMEOUT_MS, 3)],
)
def test_gap_correction_gradient(stackers, candidates, outputs, gap, segment):
    features, weights = copy_features(candidates), copy_linear_weights(stackers.gap_correction.scorer)
    blended_scores = score_linear(features[:, :LEVEL_1_COUNT], copy_linear_weights(stackers.blend.scorer)[0])

    def compute_loss():
        return compute_cross_entropy(blended_scores + score_linear(features, weights[segment]))

    stackers.learn_event(candidates, gap, outputs, EVENT_LABEL)
    assert_gradient(stackers.gap_correction.scorer.weights, compute_loss, weights)


@pytest.mark.parametrize("gap", [UNKNOWN_GAP, VISIT_TIMEOUT_MS + 1])
def test_first_event_of_visit_does_not_train_gap_dependent_weights(stackers, candidates, outputs, gap):
    stackers.learn_event(candidates, gap, outputs, EVENT_LABEL)
    assert [weights.step_counts.sum() for weights in list_weights(stackers)] == [1, 1, 1, 1, 0, 0, 0, 0]


def test_visit_loss_gradient(stackers, candidates, outputs):
    """The cross-entropy with a distribution over a visit's items, which trains only the visit-start terms."""
    features, correction_weights = (
        copy_features(candidates),
        copy_linear_weights(stackers.visit_start.scorer.linear),
    )
    hidden_weights, output_weights = copy_network_weights(stackers.visit_start.scorer.mlp)
    blended_scores = score_linear(features[:, :LEVEL_1_COUNT], copy_linear_weights(stackers.blend.scorer)[0])
    targets = np.zeros(MAX_CANDIDATES, np.float32)
    targets[[0, 9, CANDIDATE_COUNT - 1]] = 0.5, 0.125, 0.375

    def compute_scores():
        correction = score_linear(features, correction_weights[0])
        return blended_scores + correction + score_network(features, hidden_weights, output_weights)

    def compute_loss():
        return compute_cross_entropy(compute_scores(), targets[:CANDIDATE_COUNT])

    stackers.learn_visit(candidates, outputs, Label(targets, EVENT_WEIGHT))
    assert_close(outputs.values[BLEND, :CANDIDATE_COUNT], compute_scores())
    assert_gradient(stackers.visit_start.scorer.linear.weights, compute_loss, correction_weights)
    assert_gradient(stackers.visit_start.scorer.mlp.hidden_layer, compute_loss, hidden_weights)
    assert_gradient(stackers.visit_start.scorer.mlp.output_layer, compute_loss, output_weights)
    assert [weights.step_counts.sum() for weights in list_weights(stackers)] == [0, 0, 0, 0, 0, 1, 1, 1]


def test_softmax_loss_gradient_is_zero_in_padding():
    loss, scores = SoftmaxLoss(MAX_CANDIDATES), np.random.default_rng(2).normal(0, 2, CANDIDATE_COUNT)
    padded_scores = np.full(MAX_CANDIDATES, MASKED_SCORE, np.float32)
    padded_scores[:CANDIDATE_COUNT] = scores
    loss.compute_gradient(padded_scores, CANDIDATE_COUNT, EVENT_LABEL)
    expected = estimate_gradient(lambda: compute_cross_entropy(scores), scores)
    assert_close(loss.score_gradients[:CANDIDATE_COUNT], expected)
    assert not loss.score_gradients[CANDIDATE_COUNT:].any()
