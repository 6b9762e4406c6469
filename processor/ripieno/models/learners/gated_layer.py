"""A SwiGLU hidden layer with hand-written backpropagation, trained on minibatches of `LANES` rows."""

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.random import fill_normal
from ripieno.compute.simd import LANES, Lanes, exp, fma, load, maximum, minimum, sqrt, store
from ripieno.compute.state import State, aligned_zeros
from ripieno.compute.vectors import matmul, transpose

_LEARNING_RATE = 0.001
_WEIGHT_DECAY = 0.05
_RMSPROP_DECAY = 0.995
_AVERAGING_RATE = 0.0005
"""Rate per training step of the exponential moving average of the weights."""


class DenseLayer(State):
    """A linear layer without bias, trained by RMSProp with decoupled weight decay.

    Inference uses `averaged_weights`, an exponential moving average of `weights`, which has lower variance.
    """

    def __init__(self, input_size: int, output_size: int) -> None:
        self.weights = aligned_zeros(np.float32, input_size, output_size)
        self.averaged_weights = aligned_zeros(np.float32, input_size, output_size)
        self.squared_gradients = aligned_zeros(np.float32, input_size, output_size)
        self._gradient = aligned_zeros(np.float32, input_size, output_size)
        self._inputs_t = aligned_zeros(np.float32, input_size, LANES)
        self._outputs_t = aligned_zeros(np.float32, output_size, LANES)

    @kernel
    def backpropagate(
        self, inputs: np.ndarray, output_gradients: np.ndarray, input_gradients: np.ndarray
    ) -> None:
        """Write the gradients of `inputs` to `input_gradients`, then update the weights by one step.

        All three arrays have one row per example. `input_gradients` may alias `inputs`.
        """
        matmul(inputs.T, output_gradients, self._gradient)
        transpose(output_gradients, self._outputs_t)
        matmul(self.weights, self._outputs_t, self._inputs_t)
        transpose(self._inputs_t, input_gradients)
        weights = self.weights.reshape(-1)
        averages = self.averaged_weights.reshape(-1)
        mean_squares = self.squared_gradients.reshape(-1)
        weight_gradients = self._gradient.reshape(-1)
        for offset in range(0, len(weights), LANES):
            gradient = load(weight_gradients, offset)
            mean_square = fma(
                load(mean_squares, offset),
                _RMSPROP_DECAY,
                fma(gradient * (1 - _RMSPROP_DECAY), gradient, 1e-4),
            )
            decayed_weight = load(weights, offset) * (1 - _LEARNING_RATE * _WEIGHT_DECAY)
            weight = decayed_weight - _LEARNING_RATE * gradient / sqrt(mean_square)
            store(mean_squares, offset, mean_square)
            store(weights, offset, weight)
            average = load(averages, offset)
            store(averages, offset, fma(weight - average, _AVERAGING_RATE, average))


class GatedLayer(State):
    """A SwiGLU feed-forward block (Shazeer 2020).

        out = (silu(x A) ⊙ x B) C

    `input_layer` holds A and B side by side, initialized from the random `key`. `output_layer` holds C, which
    is initialized to 0, so an untrained block outputs 0.
    """

    def __init__(self, input_size: int, unit_count: int, output_size: int, key: int) -> None:
        self.input_layer = DenseLayer(input_size, 2 * unit_count)
        self.output_layer = DenseLayer(unit_count, output_size)
        fill_normal(self.input_layer.weights.ravel(), key, max(input_size, 1) ** -0.5)
        self.input_layer.averaged_weights[:] = self.input_layer.weights
        self._preactivations = aligned_zeros(np.float32, LANES, 2 * unit_count)
        self._activations = aligned_zeros(np.float32, LANES, unit_count)

    @kernel
    def forward(self, inputs: np.ndarray, out: np.ndarray, is_training: bool) -> None:
        """Write the outputs for at most `LANES` rows of `inputs` to `out`.

        Uses the current weights if `is_training`, and otherwise the averaged weights.
        """
        row_count, unit_count = len(inputs), self._activations.shape[1]
        matmul(
            inputs,
            self.input_layer.weights if is_training else self.input_layer.averaged_weights,
            self._preactivations,
        )
        for row in range(row_count):
            for offset in range(0, unit_count, LANES):
                gate = load(self._preactivations[row], offset)
                value = load(self._preactivations[row], unit_count + offset)
                store(self._activations[row], offset, gate * _sigmoid(gate) * value)
        matmul(
            self._activations[:row_count],
            self.output_layer.weights if is_training else self.output_layer.averaged_weights,
            out,
        )

    @kernel
    def backpropagate(
        self, inputs: np.ndarray, output_gradients: np.ndarray, input_gradients: np.ndarray
    ) -> None:
        """Backpropagate `output_gradients` to `input_gradients`, and update both layers.

        Must follow `forward` on the same full batch of `inputs`, whose activations it overwrites.
        """
        unit_count = self._activations.shape[1]
        self.output_layer.backpropagate(self._activations, output_gradients, self._activations)
        for row in range(LANES):
            preactivations = self._preactivations[row]
            for offset in range(0, unit_count, LANES):
                gate = load(preactivations, offset)
                value = load(preactivations, unit_count + offset)
                gradient = load(self._activations[row], offset)
                sigmoid = _sigmoid(gate)
                store(preactivations, offset, gradient * value * sigmoid * (1 + gate * (1 - sigmoid)))
                store(preactivations, unit_count + offset, gradient * gate * sigmoid)
        self.input_layer.backpropagate(inputs, self._preactivations, input_gradients)


@kernel
def _sigmoid(x: Lanes) -> Lanes:
    """Return the logistic function of `x`, which is clipped to [-20, 20] to avoid overflow."""
    return 1 / (1 + exp(minimum(maximum(0 - x, -20), 20)))
