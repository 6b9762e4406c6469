"""Clustering method names and options. No heavy imports, so that the command's help loads quickly."""

from dataclasses import dataclass
from typing import Literal

ClusteringMethod = Literal[
    "nmf",
    "hdbscan",
    "fuzzy-c-means",
    "constrained-k-means",
    "birch",
    "agglomerative",
    "dbscan",
    "clustream",
    "odac",
    "fishdbc",
]
Linkage = Literal["average", "complete", "single"]

DEFAULT_CLUSTER_COUNT = 8
MAX_CLUSTERS = 1000


@dataclass(frozen=True)
class ClusteringParameters:
    """Clustering options. Each method supports a subset, and uses its own default for those that are None."""

    clusters: int | None = None
    min_size: int | None = None
    max_size: int | None = None
    radius: float | None = None
    linkage: Linkage | None = None
    keep_outliers: bool | None = None
