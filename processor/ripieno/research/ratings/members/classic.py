"""The paper's five members: a bias model, and four that predict the residual of a baseline.

`plain` selects the textbook variant of a member, without shrinkage and with a simpler baseline.
"""

from typing import Self

import msgspec
import numba
import numpy as np

from ripieno.research.ratings.data import GroupedValues, Ratings, SideFeatures, build_rating_matrix

# Shrinkage constants are pseudo-counts at the baseline, which regularize estimates from few ratings.
USER_SHRINKAGE = 5.0
ITEM_SHRINKAGE = 5.0
GROUP_SHRINKAGE = 20.0
CATEGORY_SHRINKAGE = 8.0
SIMILARITY_SHRINKAGE = 100.0
WEIGHT_SHRINKAGE = 0.15
MIN_SHRINKAGE = 1e-9
BIAS_ITERATIONS = 10
NEIGHBOR_COUNT = 40


class BiasModel(msgspec.Struct, frozen=True, tag="biases", forbid_unknown_fields=True):
    """POP: the user's mean rating plus the item's bias, its mean deviation from its raters' means."""

    user: np.ndarray
    item: np.ndarray

    @classmethod
    def fit(cls, ratings: Ratings, plain: bool) -> Self:
        """Fit the biases to `ratings` by alternating updates, or in one pass if `plain`."""
        mean, (user_count, item_count) = ratings.value.mean(), ratings.shape
        shrinkages = (MIN_SHRINKAGE, MIN_SHRINKAGE) if plain else (USER_SHRINKAGE, ITEM_SHRINKAGE)
        item_biases = np.zeros(item_count)
        for _ in range(1 if plain else BIAS_ITERATIONS):
            user_biases = mean + _compute_shrunk_means(
                ratings.user, ratings.value - mean - item_biases[ratings.item], user_count, shrinkages[0]
            )
            item_biases = _compute_shrunk_means(
                ratings.item, ratings.value - user_biases[ratings.user], item_count, shrinkages[1]
            )
        return cls(user_biases, item_biases)

    def predict(self, pairs: Ratings) -> np.ndarray:
        return self.user[pairs.user] + self.item[pairs.item]


class NeighborhoodModel(
    msgspec.Struct,
    frozen=True,
    tag="neighbours",
    forbid_unknown_fields=True,
    rename={"is_user_based": "of_users"},
):
    """UBCF or IBCF (k-NN collaborative filtering): the weighted mean residual of similar users or items."""

    baseline: BiasModel
    by_user: GroupedValues
    by_item: GroupedValues
    is_user_based: bool
    plain: bool

    @classmethod
    def fit(cls, ratings: Ratings, plain: bool, is_user_based: bool) -> Self:
        baseline, residual = _fit_baseline(ratings, plain)
        by_user = GroupedValues.from_rows(ratings.user, ratings.item, residual, ratings.shape[0])
        by_item = GroupedValues.from_rows(ratings.item, ratings.user, residual, ratings.shape[1])
        return cls(baseline, by_user, by_item, is_user_based, plain)

    def predict(self, pairs: Ratings) -> np.ndarray:
        orientations = [(self.by_user.arrays, pairs.user), (self.by_item.arrays, pairs.item)]
        (by_row, rows), (by_column, columns) = orientations if self.is_user_based else orientations[::-1]
        shrinkages = (MIN_SHRINKAGE,) * 2 if self.plain else (SIMILARITY_SHRINKAGE, WEIGHT_SHRINKAGE)
        means, order = np.empty(len(pairs)), np.argsort(rows)
        means[order] = _compute_neighbor_means(by_row, by_column, rows[order], columns[order], *shrinkages)
        return self.baseline.predict(pairs) + means


class ContentModel(
    msgspec.Struct,
    frozen=True,
    tag="content",
    forbid_unknown_fields=True,
    rename={"category_residuals": "tastes", "category_weights": "shares"},
):
    """Content-based model: the user's mean residual per category, averaged over the item's categories."""

    baseline: BiasModel
    category_residuals: np.ndarray
    category_weights: np.ndarray

    @classmethod
    def fit(cls, ratings: Ratings, side_features: SideFeatures, plain: bool) -> Self:
        baseline, residual = _fit_baseline(ratings, plain)
        shrinkage = MIN_SHRINKAGE if plain else CATEGORY_SHRINKAGE
        counts = build_rating_matrix(ratings) @ side_features.categories + shrinkage
        category_residuals = build_rating_matrix(ratings, residual) @ side_features.categories / counts
        category_weights = side_features.categories / np.maximum(
            side_features.categories.sum(axis=1, keepdims=True), 1
        )
        return cls(baseline, category_residuals.astype(np.float32), category_weights)

    def predict(self, pairs: Ratings) -> np.ndarray:
        weighted_residuals = self.category_residuals[pairs.user] * self.category_weights[pairs.item]
        return self.baseline.predict(pairs) + weighted_residuals.sum(axis=1)


class DemographicModel(msgspec.Struct, frozen=True, tag="demographic", forbid_unknown_fields=True):
    """PAM: the item's mean residual among the users of the same demographic group."""

    baseline: BiasModel
    groups: np.ndarray
    means: np.ndarray

    @classmethod
    def fit(cls, ratings: Ratings, side_features: SideFeatures, plain: bool) -> Self:
        assert side_features.groups is not None
        user_count, item_count = ratings.shape
        global_mean_model = BiasModel(np.full(user_count, ratings.value.mean()), np.zeros(item_count))
        baseline = global_mean_model if plain else BiasModel.fit(ratings, plain)
        cell_indices = side_features.groups[ratings.user] * item_count + ratings.item
        cell_count = (side_features.groups.max() + 1) * item_count
        residual = ratings.value - baseline.predict(ratings)
        means = _compute_shrunk_means(
            cell_indices, residual, cell_count, MIN_SHRINKAGE if plain else GROUP_SHRINKAGE
        )
        return cls(baseline, side_features.groups, means.reshape(-1, item_count).astype(np.float32))

    def predict(self, pairs: Ratings) -> np.ndarray:
        return self.baseline.predict(pairs) + self.means[self.groups[pairs.user], pairs.item]


def _fit_baseline(ratings: Ratings, plain: bool) -> tuple[BiasModel, np.ndarray]:
    """Return the baseline model and the residuals of `ratings`. If `plain`, it is only the user's mean."""
    biases = BiasModel.fit(ratings, plain)
    baseline = BiasModel(biases.user, np.zeros_like(biases.item)) if plain else biases
    return baseline, ratings.value - baseline.predict(ratings)


def _compute_shrunk_means(
    rows: np.ndarray, values: np.ndarray, row_count: int, shrinkage: float
) -> np.ndarray:
    """Return sum / (count + `shrinkage`) of `values` for each of the `row_count` indices in `rows`."""
    return np.bincount(rows, values, row_count) / (np.bincount(rows, minlength=row_count) + shrinkage)


@numba.njit(cache=True, boundscheck=True)
def _accumulate_similarity_sums(
    by_row: tuple, by_column: tuple, row: int, sums: np.ndarray, row_stamps: np.ndarray
) -> None:
    """Write to `sums` the dot product, both squared norms and the count over the columns shared with `row`.

    `sums[neighbor]` is valid only if `row_stamps[neighbor] == row`, so rows without a shared column need not
    be cleared.
    """
    (starts, columns, values), (column_starts, column_rows, column_values) = by_row, by_column
    for index in range(starts[row], starts[row + 1]):
        for neighbor_index in range(column_starts[columns[index]], column_starts[columns[index] + 1]):
            neighbor = column_rows[neighbor_index]
            value = values[index]
            neighbor_value = column_values[neighbor_index]
            if row_stamps[neighbor] != row:
                row_stamps[neighbor], sums[neighbor] = row, 0
            terms = value * neighbor_value, value * value, neighbor_value * neighbor_value, 1.0
            for column, term in enumerate(terms):
                sums[neighbor, column] += term


@numba.njit(cache=True, boundscheck=True)
def _compute_neighbor_means(
    by_row: tuple,
    by_column: tuple,
    rows: np.ndarray,
    columns: np.ndarray,
    shrinkage: float,
    weight_shrinkage: float,
) -> np.ndarray:
    """Return the weighted mean residual of the `NEIGHBOR_COUNT` nearest neighbors for each query pair.

    A neighbor's weight is its positive cosine similarity over the n shared columns, times n / (n +
    `shrinkage`). `weight_shrinkage` is added to the sum of weights. The pairs (`rows`, `columns`) must be
    sorted by row.
    """
    (starts, neighbors, values), row_count = by_column, len(by_row[0]) - 1
    means, sums, row_stamps = np.zeros(len(rows)), np.zeros((row_count, 4)), np.full(row_count, -1)
    for pair_index, row in enumerate(rows):
        if pair_index == 0 or row != rows[pair_index - 1]:
            _accumulate_similarity_sums(by_row, by_column, row, sums, row_stamps)
        start, end = starts[columns[pair_index]], starts[columns[pair_index] + 1]
        weights = np.zeros(end - start)
        for offset, neighbor in enumerate(neighbors[start:end]):
            dot_product, squared_norm, neighbor_squared_norm, shared_count = sums[neighbor]
            if row_stamps[neighbor] == row and neighbor != row and dot_product > 0:
                cosine = dot_product / (np.sqrt(squared_norm * neighbor_squared_norm) + MIN_SHRINKAGE)
                weights[offset] = cosine * shared_count / (shared_count + shrinkage)
        excess_count = len(weights) - NEIGHBOR_COUNT
        min_weight = np.partition(weights, excess_count)[excess_count] if excess_count > 0 else 0.0
        weighted_sum = weight_sum = 0.0
        for offset, weight in enumerate(weights):
            if weight >= min_weight:
                weighted_sum, weight_sum = weighted_sum + weight * values[start + offset], weight_sum + weight
        means[pair_index] = weighted_sum / (weight_sum + weight_shrinkage)
    return means
