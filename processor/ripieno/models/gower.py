"""Gower's distance between rows of mixed numeric and categorical attributes."""

import numpy as np
from numpy.typing import NDArray


def compute_gower_distances(
    a: NDArray[np.float32], b: NDArray[np.float32], ranges: NDArray[np.floating]
) -> NDArray[np.float32]:
    """Return the matrix of distances, in [0, 1], from each row of `a` to each row of `b`.

    Each column is an attribute, with NaN for a missing value. `ranges[j] > 0` is the range of a numeric
    column, and `ranges[j] == 0` marks a column of category codes. A distance is the mean over the attributes
    that both rows have, each capped at 1. It is 1 for rows with no attribute in common.

    >>> users = np.array([[20, 0], [30, 1], [np.nan, 1]], np.float32)
    >>> compute_gower_distances(users[:1], users, np.array([40.0, 0.0])).tolist()
    [[0.0, 0.625, 1.0]]
    """
    distance_sums = np.zeros((len(a), len(b)), np.float32)
    common_counts = np.zeros_like(distance_sums)
    for column, value_range in enumerate(ranges):
        with np.errstate(over="ignore", invalid="ignore"):  # A difference that overflows is still capped.
            differences = np.abs(a[:, column, None] - b[None, :, column])
            is_present = ~np.isnan(differences)
            distances = np.minimum(differences / value_range, 1) if value_range > 0 else differences > 0
            distance_sums += np.where(is_present, distances, 0)
        common_counts += is_present
    return np.divide(distance_sums, common_counts, out=np.ones_like(distance_sums), where=common_counts > 0)
