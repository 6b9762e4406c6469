"""Bayesian matrix factorization by Gibbs sampling, with priors that depend on side features.

    rating = mean + user[0] + item[0] + user[1:] · item[1:] + noise

The prior mean of a user vector is a linear function of the user's attributes and rated items. That of an item
vector is a linear function of the item's categories and raters.
"""

from typing import Self

import msgspec
import numba
import numpy as np
from scipy import sparse, stats
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import randomized_svd

from ripieno.research.ratings.data import GroupedValues, Ratings, SideFeatures, build_rating_matrix

FACTOR_COUNT = 10
BURN_IN_ITERATIONS = 20
SAMPLE_COUNT = 100
# Rank of the SVD of the binary rating matrix (implicit feedback), which is an input of the priors.
SVD_COMPONENT_COUNT = 64
INITIAL_SCALE = 0.1
COVARIANCE_PRIOR = 3.0
# Likelihood tempering: ratings are less independent than the model assumes.
TEMPERING = 0.85
BYTES_PER_ID = SAMPLE_COUNT * (FACTOR_COUNT + 1) * np.dtype(np.float32).itemsize


class FactorizationModel(
    msgspec.Struct, frozen=True, tag="factorization", forbid_unknown_fields=True, rename={"std": "spread"}
):
    """Posterior samples of shape [row, sample, coordinate]. A prediction is the mean over the samples."""

    mean: float
    std: float
    users: np.ndarray
    items: np.ndarray

    @classmethod
    def fit(cls, ratings: Ratings, side_features: SideFeatures, seed: int) -> Self:
        """Standardize `ratings`, and draw `SAMPLE_COUNT` Gibbs samples after `BURN_IN_ITERATIONS`."""
        rng = np.random.default_rng(seed)
        mean, std = float(ratings.value.mean()), float(ratings.value.std()) or 1.0
        values, indicator_matrix = (ratings.value - mean) / std, build_rating_matrix(ratings)
        by_user = GroupedValues.from_rows(ratings.user, ratings.item, values, ratings.shape[0])
        by_item = GroupedValues.from_rows(ratings.item, ratings.user, values, ratings.shape[1])
        user_chain = _GibbsChain(by_user, indicator_matrix, side_features.user_features, rng)
        item_chain = _GibbsChain(by_item, indicator_matrix.T.tocsr(), side_features.categories, rng)
        user_samples, item_samples = (
            np.empty((row_count, SAMPLE_COUNT, FACTOR_COUNT + 1), np.float32) for row_count in ratings.shape
        )
        noise_precision = 1.0
        for sample in range(-BURN_IN_ITERATIONS, SAMPLE_COUNT):
            item_chain.sample_vectors(user_chain.vectors, noise_precision)
            # Store the conditional means: they predict as well as the samples, with lower variance.
            posterior_means = user_chain.sample_vectors(item_chain.vectors, noise_precision)
            if sample >= 0:
                user_samples[:, sample], item_samples[:, sample] = posterior_means, item_chain.vectors
            errors = values - _predict_ratings(
                user_chain.vectors[:, None], item_chain.vectors[:, None], ratings.user, ratings.item
            )
            noise_precision = TEMPERING * rng.gamma(1 + len(errors) / 2) / (1 + errors @ errors / 2)
        return cls(mean, std, user_samples, item_samples)

    def predict(self, pairs: Ratings) -> np.ndarray:
        return self.mean + self.std * _predict_ratings(self.users, self.items, pairs.user, pairs.item)


class _GibbsChain:
    """Gibbs sampler state for one side of the factorization: the users or the items."""

    def __init__(
        self,
        ratings: GroupedValues,
        indicator_matrix: sparse.csr_array,
        side_features: np.ndarray,
        rng: np.random.Generator,
    ):
        self.ratings, self.rng = ratings, rng
        counts = np.diff(ratings.starts)
        normalized = normalize(indicator_matrix)
        left_vectors, singular_values, _ = randomized_svd(
            normalized, min(SVD_COMPONENT_COUNT, *normalized.shape), n_iter=3, random_state=0
        )
        activity = np.log1p(counts) - np.log1p(counts).mean()
        # All coefficients share one prior, so the scale of an input sets its prior importance.
        self.inputs = np.column_stack(
            [np.ones(len(counts)), activity / 4, side_features / 4, left_vectors * singular_values]
        )
        self.eigenvalues, self.eigenvectors = np.linalg.eigh(self.inputs.T @ self.inputs)
        self.vectors = INITIAL_SCALE * rng.standard_normal((len(counts), FACTOR_COUNT + 1))
        self.ridge_penalty = 1.0

    def sample_vectors(self, fixed_vectors: np.ndarray, noise_precision: float) -> np.ndarray:
        """Resample the prior, then `vectors` given the other side's `fixed_vectors` and `noise_precision`.

        Returns the conditional posterior means of the new samples.
        """
        means, precision = self._sample_prior()
        noise = self.rng.standard_normal(self.vectors.shape)
        posterior_means, self.vectors = _sample_vectors(
            self.ratings.arrays, fixed_vectors, noise_precision, (means @ precision, precision), noise
        )
        return posterior_means

    def _sample_prior(self) -> tuple[np.ndarray, np.ndarray]:
        """Sample the prior mean of each vector, and their shared precision matrix.

        The model is a multivariate regression of `vectors` on `inputs`, with a conjugate normal-Wishart
        prior.
        """
        row_count, dimension = self.vectors.shape
        variances = 1 / (self.eigenvalues + self.ridge_penalty)[:, None]
        moments = self.eigenvectors.T @ (self.inputs.T @ self.vectors)
        scatter = self.vectors.T @ self.vectors - moments.T @ (variances * moments)
        scale = np.linalg.inv(scatter + COVARIANCE_PRIOR * np.eye(dimension))
        precision = stats.wishart.rvs(row_count + dimension, scale, random_state=self.rng)
        noise = self.rng.standard_normal(moments.shape) @ np.linalg.inv(np.linalg.cholesky(precision))
        weights = variances * moments + np.sqrt(variances) * noise
        self.ridge_penalty = self.rng.gamma(1 + weights.size / 2) / (
            1 + np.sum(weights @ precision * weights) / 2
        )
        return self.inputs @ (self.eigenvectors @ weights), precision


@numba.njit(cache=True, fastmath=True)
def _sample_vectors(
    ratings: tuple, fixed_vectors: np.ndarray, noise_precision: float, prior: tuple, noise: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's posterior mean and one posterior sample, by Bayesian linear regression.

    Args:
        ratings: `GroupedValues.arrays` of the standardized ratings.
        fixed_vectors: Vectors of the other side, with the bias in column 0.
        noise_precision: Inverse variance of the rating noise.
        prior: Each row's prior mean times the prior precision matrix, and that matrix.
        noise: Standard normal samples of shape [row, coordinate].
    """
    (starts, columns, values), (prior_information, prior_precision) = ratings, prior
    posterior_means, samples = np.empty_like(noise), np.empty_like(noise)
    inputs = np.ones(FACTOR_COUNT + 1)
    for row in range(len(noise)):
        precision, information = prior_precision.copy(), prior_information[row].copy()
        for index in range(starts[row], starts[row + 1]):
            column = columns[index]
            target = values[index] - fixed_vectors[column, 0]
            for i in range(1, FACTOR_COUNT + 1):
                inputs[i] = fixed_vectors[column, i]
            for i in range(FACTOR_COUNT + 1):
                weighted = noise_precision * inputs[i]
                information[i] += weighted * target
                for j in range(FACTOR_COUNT + 1):
                    precision[i, j] += weighted * inputs[j]
        cholesky_factor = np.linalg.cholesky(precision)
        for i in range(FACTOR_COUNT + 1):
            for j in range(i):
                information[i] -= cholesky_factor[i, j] * information[j]
            information[i] /= cholesky_factor[i, i]
        for i in range(FACTOR_COUNT, -1, -1):
            mean, sample = information[i], information[i] + noise[row, i]
            for j in range(i + 1, FACTOR_COUNT + 1):
                mean -= cholesky_factor[j, i] * posterior_means[row, j]
                sample -= cholesky_factor[j, i] * samples[row, j]
            posterior_means[row, i] = mean / cholesky_factor[i, i]
            samples[row, i] = sample / cholesky_factor[i, i]
    return posterior_means, samples


@numba.njit(cache=True, fastmath=True, boundscheck=True)
def _predict_ratings(
    user_samples: np.ndarray, item_samples: np.ndarray, user_rows: np.ndarray, item_rows: np.ndarray
) -> np.ndarray:
    """Return the standardized rating of each pair in `user_rows` and `item_rows`, averaged over samples."""
    _, sample_count, dimension = user_samples.shape
    predictions = np.empty(len(user_rows))
    for pair_index in range(len(user_rows)):
        user_row, item_row, score_sum = user_rows[pair_index], item_rows[pair_index], 0.0
        for sample in range(sample_count):
            score_sum += user_samples[user_row, sample, 0] + item_samples[item_row, sample, 0]
            for factor in range(1, dimension):
                score_sum += user_samples[user_row, sample, factor] * item_samples[item_row, sample, factor]
        predictions[pair_index] = score_sum / sample_count
    return predictions
