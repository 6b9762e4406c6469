"""Conversion of hard cluster labels: an integer per user, with -1 for an outlier."""

import numpy as np

from ripieno.errors import UserError
from ripieno.research.clustering.parameters import MAX_CLUSTERS


def count_clusters(labels: np.ndarray) -> int:
    """Return the number of clusters in `labels`. Raise `UserError` above `MAX_CLUSTERS`."""
    if (count := int(labels.max()) + 1) > MAX_CLUSTERS:
        raise UserError(f"Found {count:,} clusters; the limit is {MAX_CLUSTERS:,}. Increase --min-size.")
    return count


def encode_one_hot(labels: np.ndarray) -> np.ndarray:
    """Return `labels` as a [user, cluster] membership matrix. An outlier's row is all zeros."""
    return (labels[:, None] == np.arange(count_clusters(labels))).astype(np.float64)
