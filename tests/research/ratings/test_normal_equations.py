"""The rating members use closed-form updates instead of gradient steps. These must be stationary points."""

import numpy as np

from ripieno.research.ratings.data import GroupedValues
from ripieno.research.ratings.members.factorization import FACTOR_COUNT, _sample_vectors
from tests.models.finite_differences import estimate_gradient


def test_gibbs_step_matches_gradient_of_log_posterior():
    """The gradient is 0 at the mean. At a sample it is L z, where L Lᵀ is the Hessian and z the noise."""
    rng, width, item_count, noise_precision = np.random.default_rng(0), FACTOR_COUNT + 1, 20, 1.7
    item_vectors, ratings = rng.normal(size=(item_count, width)), rng.integers(-2, 3, item_count) / 2
    prior_mean, noise = rng.normal(size=(2, 1, width))
    prior_precision = np.cov(rng.normal(size=(width, 50)))
    by_user = GroupedValues.from_rows(
        np.zeros(item_count, np.int32), np.arange(item_count, dtype=np.int32), ratings, 1
    )

    def compute_negative_log_posterior(vector):
        errors = ratings - (vector[0] + item_vectors[:, 0] + item_vectors[:, 1:] @ vector[1:])
        deviation = vector - prior_mean[0]
        return (noise_precision * errors @ errors + deviation @ prior_precision @ deviation) / 2

    def estimate_posterior_gradient(vector):
        return estimate_gradient(lambda: compute_negative_log_posterior(vector), vector)

    prior = prior_mean @ prior_precision, prior_precision
    (mean,), (sample,) = _sample_vectors(by_user.arrays, item_vectors, noise_precision, prior, noise)
    np.testing.assert_allclose(estimate_posterior_gradient(mean), 0, atol=1e-5)
    # The function is quadratic, so its gradients at unit offsets from the mean are the Hessian's rows.
    hessian = np.array([estimate_posterior_gradient(mean + offset) for offset in np.eye(width)])
    expected = np.linalg.cholesky(hessian) @ noise[0]
    np.testing.assert_allclose(estimate_posterior_gradient(sample), expected, atol=1e-5)
