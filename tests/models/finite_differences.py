"""Central finite differences in float64, the reference for hand-written gradients."""

import numpy as np

STEP_SIZE = 1e-6


def estimate_derivative(compute_loss, parameters, index):
    """Return the derivative of `compute_loss()` with respect to `parameters[index]`.

    `parameters` is perturbed in place, and then restored.
    """
    assert parameters.dtype == np.float64
    original = parameters[index].copy()
    parameters[index] = original + STEP_SIZE
    upper_loss = compute_loss()
    parameters[index] = original - STEP_SIZE
    lower_loss = compute_loss()
    parameters[index] = original
    return (upper_loss - lower_loss) / (2 * STEP_SIZE)


def estimate_gradient(compute_loss, parameters):
    """Return the gradient of the scalar `compute_loss()` with respect to `parameters`."""
    derivatives = [
        estimate_derivative(compute_loss, parameters, index) for index in np.ndindex(parameters.shape)
    ]
    return np.reshape(derivatives, parameters.shape)


def estimate_example_gradients(compute_losses, parameters):
    """Return the gradient of each `compute_losses()[i]`, which must depend only on `parameters[i]`.

    All rows are perturbed at once, so the number of evaluations does not grow with the batch size.
    """
    gradients = np.empty_like(parameters)
    for index in np.ndindex(parameters.shape[1:]):
        gradients[:, *index] = estimate_derivative(compute_losses, parameters, (slice(None), *index))
    return gradients


def assert_close(actual, expected, tolerance=5e-4):
    """Assert that `actual` equals `expected` within `tolerance`, relative to the largest expected magnitude.

    The default allows for the kernels' four-digit `exp`.
    """
    scale = np.abs(expected).max()
    assert scale > 0, "The expected array is all zeros, so the comparison is vacuous."
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)
