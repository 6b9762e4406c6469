"""Compare the thesis's incremental clustering methods with their batch counterparts, in result and time.

python -m benchmarks.clustering [LOG] --data DIR [--limit N] [--methods A B] [--seed N]

Agreement is the adjusted Rand index of the users' strongest clusters, with the outliers as one more cluster:
1 for identical partitions, and about 0 for independent ones.
"""

import argparse
import functools
import time
from typing import get_args

import numpy as np
from sklearn.metrics import adjusted_rand_score

from benchmarks.support import logs
from benchmarks.support.timing import print_table, truncate_log
from ripieno.errors import UserError
from ripieno.research.clustering.memberships import Clustering, cluster_users
from ripieno.research.clustering.parameters import ClusteringMethod, ClusteringParameters

METHODS = ("nmf", "birch", "clustream", "odac", "hdbscan", "fishdbc")
BATCH_COUNTERPARTS = {"clustream": "birch", "odac": "nmf", "fishdbc": "hdbscan"}


def compute_labels(clustering: Clustering) -> np.ndarray:
    """Return each user's strongest cluster, numbered from 1, or 0 for an outlier."""
    return np.pad(clustering.memberships, ((0, 0), (1, 0))).argmax(axis=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", nargs="?", choices=logs.LOG_NAMES, default="ml-100k")
    logs.add_data_option(parser)
    parser.add_argument("--limit", type=int, help="use only the first LIMIT events")
    parser.add_argument("--methods", nargs="+", choices=get_args(ClusteringMethod), default=METHODS)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    events = truncate_log(logs.load_log(arguments.log, arguments.data), arguments.limit).events

    @functools.cache
    def time_clustering(method: ClusteringMethod) -> tuple[Clustering, float]:
        start_time = time.process_time()
        clustering = cluster_users(events, method, ClusteringParameters(), arguments.seed)
        return clustering, time.process_time() - start_time

    def format_row(method: ClusteringMethod) -> list[str]:
        try:
            clustering, seconds = time_clustering(method)
            counterpart = (
                time_clustering(BATCH_COUNTERPARTS[method])[0] if method in BATCH_COUNTERPARTS else None
            )
        except UserError as error:
            return [f"`{method}`", str(error)]
        summary, agreement = clustering.build_summary(), ""
        if counterpart:
            rand_index = adjusted_rand_score(compute_labels(clustering), compute_labels(counterpart))
            agreement = f"{rand_index:.2f} with `{BATCH_COUNTERPARTS[method]}`"
        return [
            f"`{method}`",
            f"{summary['clusters']:,}",
            f"{max(summary['sizes'], default=0) / summary['users']:.0%}",
            f"{summary['outliers'] / summary['users']:.0%}",
            agreement,
            f"{seconds:.1f}",
        ]

    title = f"{arguments.log}: {events['user'].n_unique():,} users, {events['item'].n_unique():,} items"
    print_table(
        (title, "Clusters", "Users in the largest", "Outliers", "Agreement", "CPU seconds"),
        map(format_row, arguments.methods),
    )


if __name__ == "__main__":
    main()
