"""Weights trained online with Adam (Kingma and Ba 2015), one example per step."""

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.simd import LANES, fma, load, sqrt, store
from ripieno.compute.state import State, aligned_zeros, check_range

_MOMENTUM = 0.9
_SECOND_MOMENT_WINDOW = 500
"""The second moment is an arithmetic mean for this many steps, and then a moving average (β2 = 0.998)."""
_RATE_DECAY_STEPS = 500
"""The learning rate decays as `1 / sqrt(1 + step / _RATE_DECAY_STEPS)`."""
_MIN_RATE_FRACTION = 0.1
"""The learning rate's floor, as a fraction of its initial value, so that the weights keep tracking drift."""

_EPSILON = 1e-3
_DENORMAL_GUARD = 1e-15
"""Added to each gradient, so that the moments never decay to denormal numbers, which are slow."""


class AdamWeights(State):
    """A `row_count` by `LANES` weight matrix, with its gradient buffer and Adam moments.

    The rows can form `set_count` parameter sets, each with its own step count.
    """

    DERIVED = ("learning_rate", "gradient")

    def __init__(self, row_count: int, learning_rate: float, set_count: int = 1) -> None:
        self.learning_rate = learning_rate
        self.values = aligned_zeros(np.float32, row_count, LANES)
        self.first_moments = aligned_zeros(np.float32, row_count, LANES)
        self.second_moments = aligned_zeros(np.float32, row_count, LANES)
        self.gradient = aligned_zeros(np.float32, row_count, LANES)
        self.step_counts = aligned_zeros(np.int64, set_count)

    def validate(self, user_capacity: int, item_capacity: int) -> None:
        min_count = self.step_counts.min(initial=0)
        check_range(min_count >= 0, "AdamWeights.step_counts", "at least 0", min_count)

    @kernel
    def apply_gradient(self, set_index: int, start_row: int, end_row: int) -> None:
        """Update rows [`start_row`, `end_row`) as one step of set `set_index`, and zero their gradient."""
        step_count = self.step_counts[set_index] = self.step_counts[set_index] + 1
        rate_fraction = max(1 / np.sqrt(1 + step_count / _RATE_DECAY_STEPS), _MIN_RATE_FRACTION)
        learning_rate = self.learning_rate * rate_fraction
        smoothing = 1 / min(step_count, _SECOND_MOMENT_WINDOW)
        for row in range(start_row, end_row):
            gradient = load(self.gradient[row], 0) + _DENORMAL_GUARD
            first_moment = fma(load(self.first_moments[row], 0) - gradient, _MOMENTUM, gradient)
            second_moment = load(self.second_moments[row], 0)
            second_moment = fma(gradient * gradient - second_moment, smoothing, second_moment)
            store(self.first_moments[row], 0, first_moment)
            store(self.second_moments[row], 0, second_moment)
            update = learning_rate * first_moment / (sqrt(second_moment) + _EPSILON)
            store(self.values[row], 0, load(self.values[row], 0) - update)
            store(self.gradient[row], 0, 0)
