"""Incremental clustering methods, which process one user or item at a time in an order set by `seed`.

See `methods` for the common parameters and the return value.
"""

import math
import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from scipy import sparse
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import pairwise_distances_argmin

from ripieno.research.clustering.labels import encode_one_hot
from ripieno.research.clustering.limits import check_memory_limit, check_runtime_limit
from ripieno.research.clustering.parameters import DEFAULT_CLUSTER_COUNT
from ripieno.research.extras import import_optional

MICRO_CLUSTERS_PER_CLUSTER = 10
BOUNDARY_FACTOR = 2
"""A micro-cluster absorbs the users within this many RMS deviations of its center."""
MIN_BEAM_WIDTH = 50
"""FISHDBC's default `ef`: the size of the candidate list during an HNSW search."""

# Cost model of the libraries: time measured on one core, and memory in float64 values.
SECONDS_PER_COORDINATE, DOUBLES_PER_COORDINATE = 20e-9, 64
SECONDS_PER_CORRELATION, DOUBLES_PER_CORRELATION = 0.5e-6, 256
SECONDS_PER_JACCARD, SECONDS_PER_JACCARD_ITEM = 0.6e-6, 45e-9
DISTANCES_PER_NEIGHBOR, DOUBLES_PER_EDGE, DOUBLES_PER_SET_ITEM = 6, 10, 16


def fit_clustream(
    interactions: sparse.csr_array, seed: int, *, clusters: int = DEFAULT_CLUSTER_COUNT
) -> np.ndarray:
    """Fit CluStream (Aggarwal et al., 2003): River's micro-clusters, then size-weighted k-means on them.

    River's own second phase is a single pass from random centers. In high dimensions, the first center to
    move becomes the nearest to all points, and even well-separated communities collapse into one cluster.
    """
    library, (user_count, item_count) = import_optional("river.cluster", "CluStream"), interactions.shape
    micro_cluster_count = min(user_count, MICRO_CLUSTERS_PER_CLUSTER * clusters)
    check_memory_limit(interactions, DOUBLES_PER_COORDINATE * micro_cluster_count * item_count)
    # Worst case: no user fits a micro-cluster, and each triggers a search for the closest pair to merge.
    search_count, pair_count = user_count - micro_cluster_count, math.comb(micro_cluster_count + 2, 2)
    check_runtime_limit(interactions, SECONDS_PER_COORDINATE * search_count * pair_count * item_count)
    model = library.CluStream(
        max_micro_clusters=micro_cluster_count,
        # River averages the deviation over the coordinates, but its distance sums over all of them.
        micro_cluster_r_factor=math.ceil(BOUNDARY_FACTOR * math.sqrt(item_count)),
        time_window=math.inf,
        time_gap=user_count + 1,
    )
    for user in _iter_shuffled_rows(interactions, seed):
        model.learn_one(user)
    micro_clusters = model.micro_clusters.values()
    centers = np.array(
        [[micro_cluster.center[item] for item in range(item_count)] for micro_cluster in micro_clusters]
    )
    # The warning is about too few distinct clusters, which the summary reports.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        labels = KMeans(clusters, n_init=10, random_state=seed).fit_predict(
            centers, sample_weight=[micro_cluster.weight for micro_cluster in micro_clusters]
        )
    return encode_one_hot(labels[pairwise_distances_argmin(interactions, centers)])


def fit_odac(
    interactions: sparse.csr_array, seed: int, *, clusters: int = DEFAULT_CLUSTER_COUNT
) -> np.ndarray:
    """Fit ODAC (Rodrigues et al., 2008). As in the thesis, a user is a time series with one step per item.

    A leaf can split in two at each check, and its children restart their correlation statistics. The items
    are therefore divided evenly among the minimum number of checks for `clusters` leaves, and the tree is cut
    by expanding its largest nodes first.
    """
    library, (user_count, item_count) = import_optional("river.cluster", "ODAC"), interactions.shape
    check_memory_limit(interactions, DOUBLES_PER_CORRELATION * math.comb(user_count, 2))
    check_runtime_limit(interactions, SECONDS_PER_CORRELATION * math.comb(user_count, 2) * item_count)
    model = library.ODAC(n_min=max(1, item_count // math.ceil(math.log2(clusters))))
    for item in _iter_shuffled_rows(interactions.T.tocsr(), seed):
        model.learn_one(item)
    frontier = [model._root_node]  # River has no public accessor for the tree.
    while len(frontier) < clusters and (parents := [node for node in frontier if node.children]):
        largest = max(parents, key=lambda node: len(node.timeseries_names))
        frontier.remove(largest)
        frontier += [largest.children.first, largest.children.second]
    labels = np.empty(user_count, int)
    for label, node in enumerate(frontier):
        labels[node.timeseries_names] = label
    return encode_one_hot(labels)


def fit_fishdbc(interactions: sparse.csr_array, seed: int, *, min_size: int = 5) -> np.ndarray:
    """Fit FISHDBC (Dell'Amico, 2019): HDBSCAN on only the Jaccard distances that an HNSW index computes.

    `min_size` is both the minimum cluster size and the neighbor count of a core point.
    """
    library, user_count = import_optional("fishdbc", "FISHDBC"), interactions.shape[0]
    beam_width = max(MIN_BEAM_WIDTH, min_size)
    distance_count = min(math.comb(user_count, 2), DISTANCES_PER_NEIGHBOR * beam_width * user_count)
    check_memory_limit(
        interactions, DOUBLES_PER_EDGE * distance_count + DOUBLES_PER_SET_ITEM * interactions.nnz
    )
    check_runtime_limit(
        interactions,
        distance_count * (SECONDS_PER_JACCARD + SECONDS_PER_JACCARD_ITEM * interactions.nnz / user_count),
    )
    order = np.random.default_rng(seed).permutation(user_count)
    rows = np.split(interactions.indices, interactions.indptr[1:-1])
    model = library.FISHDBC.from_metric(_compute_jaccard_distance, min_samples=min_size, ef=beam_width)
    with _seed_global_rng(seed):
        for user in order:
            model.add(frozenset(rows[user].tolist()))
    # The library warns about each user with too few neighbors, who becomes an outlier in the result.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return encode_one_hot(model.cluster(min_cluster_size=min_size).labels[order.argsort()])


def _iter_shuffled_rows(matrix: sparse.csr_array, seed: int) -> Iterator[dict[int, float]]:
    """Yield the rows of `matrix` in random order, as dicts that include the zeros.

    River treats a missing key as a missing value, and excludes it from its means.
    """
    for row in np.random.default_rng(seed).permutation(matrix.shape[0]):
        yield dict(enumerate(matrix[[row]].toarray()[0].tolist()))


def _compute_jaccard_distance(left: frozenset[int], right: frozenset[int]) -> float:
    intersection_size = len(left & right)
    return 1 - intersection_size / (len(left) + len(right) - intersection_size)


@contextmanager
def _seed_global_rng(seed: int) -> Iterator[None]:
    """Seed the global `random` generator temporarily. FISHDBC's index uses it, and accepts no seed."""
    state = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(state)
