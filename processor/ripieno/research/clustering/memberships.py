"""Clustering of a log's users, its summary, and its output file for `model.memberships`."""

import dataclasses
import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from scipy import sparse

from ripieno.errors import UserError
from ripieno.research.clustering.methods import METHODS
from ripieno.research.clustering.parameters import ClusteringMethod, ClusteringParameters
from ripieno_common.files import atomic_write

# Thresholds beyond which a result is reported as degenerate.
UNIFORM_TOLERANCE = 0.01
"""Minimum relative excess of the median strongest membership over the uniform probability."""
MAX_CLUSTER_FRACTION = 0.8
MAX_OUTLIER_FRACTION = 0.5
# The overlap values of the thesis's Tables 4 and 7.
UNIFORM_RULE_OVERLAPS = (1.0, 0.975, 0.95, 0.9, 0.85)
TOP_RULE_OVERLAPS = (0.4, 0.5, 0.6, 0.7)
MEMBERSHIP_DECIMALS = 8


@dataclass(frozen=True)
class Clustering:
    """Cluster memberships of the user ids in `users`."""

    users: pl.Series
    memberships: np.ndarray
    """Shape [user, cluster]. Each row sums to 1, or to 0 for an outlier."""

    @property
    def inlier_memberships(self) -> np.ndarray:
        return self.memberships[self.memberships.any(axis=1)]

    def build_summary(self) -> dict[str, Any]:
        """Return cluster sizes, outlier count, degeneracies, and the overlap under each overlap rule.

        Overlap is the mean fraction of the clusters that a user is assigned to, excluding outliers.
        """
        inlier_memberships, cluster_count = self.inlier_memberships, self.memberships.shape[1]
        sizes = assign_clusters(inlier_memberships, "top", 0).sum(axis=0)
        rules = [("top", overlap) for overlap in TOP_RULE_OVERLAPS]
        rules += [("uniform", overlap) for overlap in UNIFORM_RULE_OVERLAPS]
        assignments_by_rule = {
            rule: assign_clusters(inlier_memberships, *rule) for rule in rules if len(inlier_memberships)
        }
        return {
            "users": len(self.users),
            "clusters": cluster_count,
            "outliers": len(self.users) - len(inlier_memberships),
            "soft": bool(((inlier_memberships > 0).sum(axis=1) > 1).any()),
            "sizes": sizes.tolist(),
            "overlaps": [
                {
                    "rule": rule,
                    "share": overlap,
                    "overlap": float(assignments.mean()),
                    "sizes": assignments.sum(axis=0).tolist(),
                }
                for (rule, overlap), assignments in assignments_by_rule.items()
            ],
            "degenerate": self._find_degeneracies(inlier_memberships, sizes),
        }

    def write_memberships(self, path: Path) -> None:
        """Write one JSON line per user to `path`, atomically. An outlier's `memberships` is null."""
        rows = pl.Series(self.memberships.round(MEMBERSHIP_DECIMALS)).arr.to_list()
        nullable_rows = pl.when(pl.Series(self.memberships.sum(axis=1) > 0)).then(rows)
        frame = pl.DataFrame({"user": self.users}).with_columns(memberships=nullable_rows)
        with atomic_write(path) as temporary_path:
            frame.write_ndjson(temporary_path)

    def _find_degeneracies(self, inlier_memberships: np.ndarray, sizes: np.ndarray) -> list[str]:
        if not len(inlier_memberships):
            return ["no clusters: every user is an outlier"]
        degeneracies, outlier_fraction = [], 1 - len(inlier_memberships) / len(self.users)
        if outlier_fraction > MAX_OUTLIER_FRACTION:
            degeneracies.append(f"mostly outliers: {outlier_fraction:.1%} of the users are in no cluster")
        if len(sizes) > 1 and np.median(inlier_memberships.max(axis=1)) * len(sizes) < 1 + UNIFORM_TOLERANCE:
            degeneracies.append("uniform memberships: users belong to every cluster equally")
        elif (largest_fraction := sizes.max() / len(inlier_memberships)) > MAX_CLUSTER_FRACTION:
            degeneracies.append(
                f"one giant cluster: it contains {largest_fraction:.1%} of the clustered users"
            )
        return degeneracies


def cluster_users(
    events: pl.DataFrame, method: ClusteringMethod, parameters: ClusteringParameters, seed: int
) -> Clustering:
    """Cluster users by the sets of items that they interacted with.

    Raises `UserError` for an option that `method` does not support, too few users, or an oversized job.

    Args:
        events: Interactions, with the columns `user` and `item`.
        method: A key of `METHODS`.
        parameters: The method's options. None selects its default.
        seed: Random seed.
    """
    explicit_options = {
        name: value for name, value in dataclasses.asdict(parameters).items() if value is not None
    }
    signature = inspect.signature(METHODS[method]).parameters
    default_options = {
        name: parameter.default
        for name, parameter in signature.items()
        if parameter.kind is parameter.KEYWORD_ONLY
    }
    if unsupported_options := explicit_options.keys() - default_options.keys():
        raise UserError(
            f"{method} does not support {_format_options(sorted(unsupported_options))}. "
            f"Supported options: {_format_options(list(default_options))}."
        )
    pairs = events.select("user", "item").unique()
    rows, columns = (column.rank("dense").to_numpy().astype(np.int32) - 1 for column in pairs)
    interactions = sparse.csr_array((np.ones(len(pairs)), (rows, columns)))
    interactions.sort_indices()
    options = default_options | explicit_options
    min_user_count = max(2, options.get("clusters", 0), options.get("min_size", 0))
    if min_user_count > interactions.shape[0]:
        raise UserError(
            f"{method} needs at least {min_user_count:,} users with these options; "
            f"the log has {interactions.shape[0]:,}."
        )
    memberships = METHODS[method](interactions, seed, **explicit_options).clip(min=0)
    row_sums = memberships.sum(axis=1, keepdims=True)
    return Clustering(pairs["user"].unique().sort(), memberships / np.where(row_sums > 0, row_sums, 1))


def assign_clusters(memberships: np.ndarray, rule: str, overlap: float) -> np.ndarray:
    """Return a boolean [user, cluster] assignment matrix. A user's strongest cluster is always assigned.

    With k clusters, the `rule` "top" assigns the `overlap` · k strongest `memberships`, rounded, and
    "uniform" those above `overlap` / k.
    """
    cluster_count = memberships.shape[1]
    ranks = np.argsort(np.argsort(-memberships, axis=1, kind="stable"), axis=1)
    is_assigned = (
        ranks < int(overlap * cluster_count + 0.5) if rule == "top" else memberships > overlap / cluster_count
    )
    return is_assigned | (ranks == 0)


def _format_options(names: list[str]) -> str:
    return ", ".join(f"--{name.replace('_', '-')}" for name in names)
