"""Adam and RMSProp against their formulas. AdaGrad and SGD are in `test_learner_gradients`."""

import numpy as np
import pytest

from ripieno.compute.simd import LANES
from ripieno.models.learners.gated_layer import DenseLayer
from ripieno.models.ranking.adam import AdamWeights
from tests.models.finite_differences import assert_close


@pytest.mark.parametrize("initial_step", [0, 490, 49_490])
def test_adam_update(initial_step):
    """Adam with β1 = 0.9, β2 = 0.998 and ε = 0.001, and three differences from Kingma and Ba (2015).

    The first moment has no bias correction, which acts as a warm-up. The second moment is the arithmetic
    mean of the first 500 squares, which needs none. The learning rate decays as 1 / √(1 + step / 500) to a
    tenth of its initial value, which it reaches at step 49,500.
    """
    rng, learning_rate = np.random.default_rng(0), 0.01
    weights = AdamWeights(4, learning_rate, set_count=2)
    weights.step_counts[1] = initial_step
    expected, first_moment, second_moment = np.zeros((3, 2, LANES))
    for step in range(initial_step + 1, initial_step + 21):
        # The smallest gradients are below ε.
        gradient = rng.normal(size=(2, LANES)) * np.geomspace(1e-4, 10, LANES)
        weights.gradient[2:] = gradient
        weights.apply_gradient(1, 2, 4)

        beta_2 = 1 - 1 / min(step, 500)
        first_moment = 0.9 * first_moment + 0.1 * gradient
        second_moment = beta_2 * second_moment + (1 - beta_2) * gradient**2
        decayed_rate = learning_rate * max((1 + step / 500) ** -0.5, 0.1)
        expected -= decayed_rate * first_moment / (np.sqrt(second_moment) + 1e-3)
        assert_close(weights.values[2:], expected, tolerance=1e-5)

    assert weights.step_counts.tolist() == [0, initial_step + 20]
    assert not weights.values[:2].any()
    assert not weights.gradient.any()


def test_rmsprop_update():
    """RMSProp with decoupled weight decay, and an exponential moving average of the weights.

    ε = 0.0001 is added to the second moment at each step, so it accumulates to 0.02 under the square root.
    """
    rng, layer = np.random.default_rng(0), DenseLayer(2 * LANES, LANES)
    layer.weights[:] = rng.normal(0, 0.1, layer.weights.shape)
    expected = layer.weights.astype(np.float64)
    second_moment, moving_average = np.zeros((2, *expected.shape))
    for _ in range(20):
        inputs = rng.normal(size=(LANES, 2 * LANES)).astype(np.float32)
        output_gradients = (rng.normal(size=(LANES, LANES)) * np.geomspace(1e-3, 1, LANES)).astype(np.float32)
        layer.backpropagate(inputs, output_gradients, np.empty_like(inputs))

        gradient = inputs.T.astype(np.float64) @ output_gradients
        second_moment = 0.995 * second_moment + 0.005 * gradient**2 + 1e-4
        expected -= 0.001 * (gradient / np.sqrt(second_moment) + 0.05 * expected)
        moving_average += 0.0005 * (expected - moving_average)
        assert_close(layer.weights, expected, tolerance=1e-5)
        assert_close(layer.averaged_weights, moving_average, tolerance=1e-5)
