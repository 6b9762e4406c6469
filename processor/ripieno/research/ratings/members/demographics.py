"""Demographic user groups: partitioning around medoids (PAM) on Gower distance, k chosen by silhouette."""

from dataclasses import dataclass

import kmedoids
import numpy as np
import polars as pl

from ripieno.models.gower import compute_gower_distances

MAX_GROUPS = 60
# Medoids are fitted on a sample, since PAM needs the full pairwise distance matrix.
MAX_SAMPLE_SIZE = 1500
# A categorical value with fewer users than this generalizes no better than the user id.
MIN_VALUE_FREQUENCY = 10
MAX_ONE_HOT_VALUES = 32


@dataclass(frozen=True)
class Grouping:
    """The group label of each user, and the mean silhouette for each group count that was evaluated."""

    labels: np.ndarray
    silhouettes: dict[int, float]


def group_users(attributes: pl.DataFrame, seed: int) -> Grouping:
    """Cluster the users in `attributes`, one per row, with the group count that maximizes the silhouette."""
    table, ranges = _encode_attributes(attributes)
    sample = table[np.random.default_rng(seed).permutation(len(table))[:MAX_SAMPLE_SIZE]]
    distances = compute_gower_distances(sample, sample, ranges)
    np.fill_diagonal(distances, 0)
    max_group_count = min(MAX_GROUPS, len(np.unique(distances, axis=0)), len(sample) // 2)
    fits = {
        k: kmedoids.fasterpam(distances, k, random_state=seed, n_cpu=1) for k in range(2, max_group_count + 1)
    }
    silhouettes = {
        k: float(kmedoids.silhouette(distances, fit.labels, n_cpu=1)[0]) for k, fit in fits.items()
    }
    if not fits:
        return Grouping(np.zeros(len(table), np.int64), {})
    medoids = sample[fits[max(silhouettes, key=silhouettes.__getitem__)].medoids]
    return Grouping(compute_gower_distances(table, medoids, ranges).argmin(axis=1), silhouettes)


def build_user_features(attributes: pl.DataFrame) -> np.ndarray:
    """Return `attributes` as regression features: numbers as ranks in [-1, 1], frequent values one-hot."""
    table, ranges = _encode_attributes(attributes)
    features = [np.zeros((len(table), 0))]
    for column, value_range in zip(table.T, ranges, strict=True):
        if value_range > 0:
            ranks = pl.Series(column, nan_to_null=True).rank().to_numpy() / np.isfinite(column).sum()
            features.append(np.nan_to_num(2 * ranks - 1)[:, None])
        else:
            codes, frequencies = np.unique(column[~np.isnan(column)], return_counts=True)
            top_indices = np.argsort(-frequencies, kind="stable")[:MAX_ONE_HOT_VALUES]
            features.append(
                column[:, None] == codes[top_indices[frequencies[top_indices] >= MIN_VALUE_FREQUENCY]]
            )
    return np.hstack(features)


def _encode_attributes(attributes: pl.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Return the table and column ranges for `compute_gower_distances`. Range 0 marks a categorical column.

    Numbers are scaled to [0, 1] in float64, before the cast to float32.
    """
    columns, ranges = [], []
    for column in attributes:
        if column.dtype.is_numeric():
            number = pl.first().cast(pl.Float64).fill_nan(None)
            scaled = ((number - number.min()) / (number.max() - number.min())).fill_nan(0)
            columns.append(column.to_frame().select(scaled).to_series())
        else:
            columns.append(column.cast(pl.String).rank("dense"))
        ranges.append(float(column.dtype.is_numeric()))
    return np.column_stack([column.cast(pl.Float32).to_numpy() for column in columns]), np.array(ranges)
