"""Batch clustering methods, and the registry of all methods.

Each `fit_*` function takes `interactions`, a binary [user, item] matrix, and a random `seed`. It returns
unnormalized [user, cluster] memberships, all zero for an outlier, or raises `UserError` if the job is too
large. Its keyword parameters are its command-line options, with the thesis's defaults where it gives them.
`clusters` is the number of clusters.
"""

import math
import warnings
from collections.abc import Callable
from types import SimpleNamespace

import numpy as np
from scipy import sparse
from sklearn.cluster import DBSCAN, AgglomerativeClustering, Birch
from sklearn.decomposition import NMF
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics.pairwise import cosine_distances
from sklearn.preprocessing import minmax_scale

from ripieno.errors import UserError
from ripieno.research.clustering import incremental
from ripieno.research.clustering.labels import count_clusters, encode_one_hot
from ripieno.research.clustering.limits import check_memory_limit
from ripieno.research.clustering.parameters import DEFAULT_CLUSTER_COUNT, ClusteringMethod, Linkage
from ripieno.research.extras import import_optional

BATCH_ROWS = 512
# Without a minimum distance, users with identical items would have infinite density.
MIN_DISTANCE = 1e-6


def fit_nmf(
    interactions: sparse.csr_array, seed: int, *, clusters: int = DEFAULT_CLUSTER_COUNT
) -> np.ndarray:
    """Return the user factors of a non-negative matrix factorization, each min-max scaled to [0, 1]."""
    check_memory_limit(interactions, 4 * sum(interactions.shape) * clusters)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return minmax_scale(NMF(clusters, random_state=seed).fit_transform(interactions))


def fit_hdbscan(
    interactions: sparse.csr_array, seed: int, *, min_size: int = 5, keep_outliers: bool = False
) -> np.ndarray:
    """Return HDBSCAN's soft memberships under Jaccard distance, for clusters of at least `min_size` users.

    With `keep_outliers`, outliers also get memberships. The library's Jaccard metric on dense rows is much
    slower than sparse products, so it gets precomputed distances, and a lookup metric for the soft
    memberships.
    """
    library, user_count = import_optional("hdbscan", "HDBSCAN"), interactions.shape[0]
    check_memory_limit(interactions, 5 * user_count**2)
    distances = compute_jaccard_distances(interactions)
    model = library.HDBSCAN(min_size, metric="precomputed").fit(distances)
    if count_clusters(model.labels_) == 0:
        return np.zeros((user_count, 0))
    prediction_data = library.prediction.PredictionData(
        np.arange(user_count)[:, None], model.condensed_tree_, 1
    )
    prediction_data.dist_metric = library.dist_metrics.DistanceMetric.get_metric(
        lambda left, right: distances[int(left[0]), int(right[0])]
    )
    with np.errstate(invalid="ignore", divide="ignore"):
        fitted_model = SimpleNamespace(
            condensed_tree_=model.condensed_tree_, prediction_data_=prediction_data
        )
        memberships = np.nan_to_num(library.all_points_membership_vectors(fitted_model))
    return memberships if keep_outliers else memberships * (model.labels_ >= 0)[:, None]


def fit_fuzzy_c_means(
    interactions: sparse.csr_array, seed: int, *, clusters: int = DEFAULT_CLUSTER_COUNT
) -> np.ndarray:
    """Return fuzzy c-means memberships, with the fuzzifier m = 2."""
    library = import_optional("skfuzzy", "Fuzzy c-means")
    check_memory_limit(interactions, 2 * math.prod(interactions.shape))
    return library.cmeans(interactions.toarray().T, clusters, m=2, error=1e-5, maxiter=150, seed=seed)[1].T


def fit_constrained_k_means(
    interactions: sparse.csr_array,
    seed: int,
    *,
    clusters: int = DEFAULT_CLUSTER_COUNT,
    min_size: int = 0,
    max_size: int = 0,
) -> np.ndarray:
    """Fit k-means with `min_size` to `max_size` users per cluster.

    A bound of 0 selects the default: half and twice the mean cluster size, respectively.
    """
    library = import_optional("k_means_constrained", "Size-constrained k-means")
    user_count = interactions.shape[0]
    size_min = min_size or max(1, user_count // (2 * clusters))
    size_max = min(user_count, max_size or math.ceil(2 * user_count / clusters))
    if not size_min * clusters <= user_count <= size_max * clusters:
        raise UserError(
            f"{user_count:,} users do not fit in {clusters} clusters of {size_min:,} to {size_max:,} each. "
            "Change --clusters, --min-size or --max-size."
        )
    check_memory_limit(interactions, 4 * math.prod(interactions.shape))
    model = library.KMeansConstrained(clusters, size_min, size_max, n_init=1, random_state=seed)
    return encode_one_hot(model.fit_predict(interactions.toarray()))


def fit_birch(
    interactions: sparse.csr_array, seed: int, *, clusters: int = DEFAULT_CLUSTER_COUNT, radius: float = 1.6
) -> np.ndarray:
    """Fit BIRCH, with subclusters of at most `radius` in Euclidean distance."""
    # Worst case: every user becomes a subcluster with a dense center, and all pairs are compared.
    check_memory_limit(interactions, 6 * math.prod(interactions.shape) + interactions.shape[0] ** 2)
    # The warning is about too few clusters, which the summary reports.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return encode_one_hot(
            Birch(threshold=radius, branching_factor=300, n_clusters=clusters).fit_predict(interactions)
        )


def fit_agglomerative(
    interactions: sparse.csr_array,
    seed: int,
    *,
    clusters: int = DEFAULT_CLUSTER_COUNT,
    linkage: Linkage = "average",
) -> np.ndarray:
    """Fit agglomerative clustering on cosine distances, with the `linkage` criterion."""
    check_memory_limit(interactions, 3 * interactions.shape[0] ** 2)
    model = AgglomerativeClustering(clusters, metric="precomputed", linkage=linkage)
    return encode_one_hot(model.fit_predict(cosine_distances(interactions)))


def fit_dbscan(
    interactions: sparse.csr_array, seed: int, *, min_size: int = 15, radius: float = 0.5
) -> np.ndarray:
    """Fit DBSCAN, where a core point has `min_size` users within the cosine distance `radius`."""
    check_memory_limit(interactions, 2 * interactions.shape[0] ** 2)
    return encode_one_hot(DBSCAN(radius, min_samples=min_size, metric="cosine").fit_predict(interactions))


METHODS: dict[ClusteringMethod, Callable[..., np.ndarray]] = {
    "nmf": fit_nmf,
    "hdbscan": fit_hdbscan,
    "fuzzy-c-means": fit_fuzzy_c_means,
    "constrained-k-means": fit_constrained_k_means,
    "birch": fit_birch,
    "agglomerative": fit_agglomerative,
    "dbscan": fit_dbscan,
    "clustream": incremental.fit_clustream,
    "odac": incremental.fit_odac,
    "fishdbc": incremental.fit_fishdbc,
}


def compute_jaccard_distances(interactions: sparse.csr_array) -> np.ndarray:
    """Return the dense [user, user] Jaccard distances, at least `MIN_DISTANCE` off the diagonal."""
    sizes, user_count, transposed = interactions.sum(axis=1), interactions.shape[0], interactions.T.tocsr()
    distances = np.empty((user_count, user_count))
    for start in range(0, user_count, BATCH_ROWS):
        rows = slice(start, start + BATCH_ROWS)
        intersection_sizes = (interactions[rows] @ transposed).toarray()
        distances[rows] = np.maximum(
            1 - intersection_sizes / (sizes[rows, None] + sizes - intersection_sizes), MIN_DISTANCE
        )
    np.fill_diagonal(distances, 0)
    return distances
