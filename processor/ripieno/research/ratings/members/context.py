"""Context features for the stackers: rating counts and statistics, and the user's short-term bias."""

from typing import Self

import msgspec
import numba
import numpy as np

from ripieno.research.ratings.data import GroupedValues, Ratings

# Ratings close in time have correlated errors: within a page, a minute, a session or a day.
TIME_SCALES_SECONDS = (1.0, 30.0, 300.0, 3600.0, 86_400.0)
TEMPORAL_SHRINKAGE = 2.0
MEAN_RATING_COLUMN = 1
"""Column of the mean rating in the result of `_compute_rating_statistics`."""


class ContextFeatures(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Rating statistics per user and item and, with timestamps, each user's residuals in time order."""

    users: np.ndarray
    items: np.ndarray
    residuals: GroupedValues | None

    @classmethod
    def fit(cls, ratings: Ratings, fitted_values: np.ndarray, has_timestamps: bool) -> Self:
        """Fit to `ratings` and a model's `fitted_values`. `has_timestamps` enables the temporal features."""
        residual, order = ratings.value - fitted_values, np.argsort(ratings.seconds, kind="stable")
        user_statistics = _compute_rating_statistics(ratings.user, ratings.value, residual, ratings.shape[0])
        # Both columns are centered on zero, the value for a pair with no ratings close in time.
        values = np.column_stack(
            [residual, ratings.value - user_statistics[ratings.user, MEAN_RATING_COLUMN]]
        )
        item_statistics = _compute_rating_statistics(ratings.item, ratings.value, residual, ratings.shape[1])
        residuals = None
        if has_timestamps:
            residuals = GroupedValues.from_rows(
                ratings.user[order], ratings.seconds[order], values[order], ratings.shape[0]
            )
        return cls(user_statistics, item_statistics, residuals)

    def compute_features(self, pairs: Ratings) -> np.ndarray:
        """Return a row per pair: user and item statistics, then 3 features per time scale, if any."""
        columns = [self.users[pairs.user], self.items[pairs.item]]
        if self.residuals is not None:
            for scale_seconds in TIME_SCALES_SECONDS:
                sums = _compute_decayed_sums(self.residuals.arrays, pairs.user, pairs.seconds, scale_seconds)
                weight = sums[:, -1:]
                columns += [
                    sums[:, :-1] / (weight + TEMPORAL_SHRINKAGE),
                    weight / (weight + TEMPORAL_SHRINKAGE),
                ]
        return np.hstack(columns)


def _compute_rating_statistics(
    rows: np.ndarray, values: np.ndarray, residual: np.ndarray, row_count: int
) -> np.ndarray:
    """Return per row: log(count + 1), mean rating and mean absolute residual.

    Both means are smoothed with one pseudo-observation at the global mean.
    """
    counts = np.bincount(rows, minlength=row_count) + 1
    means = [(np.bincount(rows, x, row_count) + x.mean()) / counts for x in (values, np.abs(residual))]
    return np.column_stack([np.log(counts), *means])


@numba.njit(cache=True, boundscheck=True)
def _compute_decayed_sums(
    grouped: tuple, users: np.ndarray, seconds: np.ndarray, scale_seconds: float
) -> np.ndarray:
    """Return per query the weighted sums of the user's values, followed by the sum of the weights.

    A weight is exp(-|Δt| / `scale_seconds`), and a NaN in `seconds` gives zeros. Forward and backward running
    sums reduce each query to one binary search.
    """
    starts, times, values = grouped
    forward_sums = np.hstack((values, np.ones((len(values), 1))))
    backward_sums, width = forward_sums.copy(), forward_sums.shape[1]
    for user in range(len(starts) - 1):
        start, last = starts[user], starts[user + 1] - 1
        for step in range(1, last - start + 1):
            forward_index, backward_index = start + step, last - step
            for column in range(width):
                forward_sums[forward_index, column] += forward_sums[forward_index - 1, column] * np.exp(
                    (times[forward_index - 1] - times[forward_index]) / scale_seconds
                )
                backward_sums[backward_index, column] += backward_sums[backward_index + 1, column] * np.exp(
                    (times[backward_index] - times[backward_index + 1]) / scale_seconds
                )
    sums = np.zeros((len(users), width))
    for pair_index in np.flatnonzero(~np.isnan(seconds)):
        start, end, query_time = starts[users[pair_index]], starts[users[pair_index] + 1], seconds[pair_index]
        index = start + np.searchsorted(times[start:end], query_time)
        for column in range(width):
            if index > start:
                sums[pair_index, column] += forward_sums[index - 1, column] * np.exp(
                    (times[index - 1] - query_time) / scale_seconds
                )
            if index < end:
                sums[pair_index, column] += backward_sums[index, column] * np.exp(
                    (query_time - times[index]) / scale_seconds
                )
    return sums
