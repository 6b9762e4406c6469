"""Array representations of ratings, ids, and user and item side features."""

from collections import Counter
from dataclasses import dataclass
from typing import Self

import msgspec
import numpy as np
import polars as pl
from scipy import sparse

MAX_CATEGORIES = 128


@dataclass(frozen=True)
class Ratings:
    """Parallel arrays with one element per rating.

    `user` and `item` are rows of an `IdIndex` with the given `shape`. `value` is NaN for a pair to be
    predicted, and `seconds`, a Unix time, is NaN if unknown.
    """

    user: np.ndarray
    item: np.ndarray
    value: np.ndarray
    seconds: np.ndarray
    shape: tuple[int, int]

    def __len__(self) -> int:
        return len(self.user)

    def __getitem__(self, rows: np.ndarray) -> "Ratings":
        return Ratings(self.user[rows], self.item[rows], self.value[rows], self.seconds[rows], self.shape)


class GroupedValues(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Values grouped by row, as in a CSR matrix, but retaining zeros and the order within each row."""

    starts: np.ndarray
    columns: np.ndarray
    values: np.ndarray

    @classmethod
    def from_rows(cls, rows: np.ndarray, columns: np.ndarray, values: np.ndarray, row_count: int) -> Self:
        """Group `columns` and `values` by `rows`, which are indices below `row_count`."""
        order = np.argsort(rows, kind="stable")
        return cls(np.searchsorted(rows[order], np.arange(row_count + 1)), columns[order], values[order])

    @property
    def arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.starts, self.columns, self.values


class IdIndex(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Maps user and item ids to rows. An extra last row represents all unknown ids."""

    users: list[str]
    items: list[str]

    @classmethod
    def from_frames(
        cls, events: pl.DataFrame, items: pl.DataFrame | None, users: pl.DataFrame | None
    ) -> Self:
        """Index the ids in `events` and in the optional side tables `items` and `users`, in sorted order."""

        def collect_ids(column: str, side_frame: pl.DataFrame | None) -> list[str]:
            return sorted({*events[column].unique(), *(() if side_frame is None else side_frame[column])})

        return cls(collect_ids("user", users), collect_ids("item", items))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.users) + 1, len(self.items) + 1

    def lookup_rows(self, ids: pl.Series) -> np.ndarray:
        """Return the row of each id in `ids`, a series named `user` or `item`."""
        known_ids = self.users if ids.name == "user" else self.items
        rows = ids.replace_strict(known_ids, range(len(known_ids)), default=len(known_ids))
        return rows.to_numpy().astype(np.int64)

    def encode_ratings(self, events: pl.DataFrame) -> Ratings:
        """Convert `events`, with the columns `user`, `item`, `rating` and `ts` (Unix ms), to `Ratings`."""
        value, seconds = events["rating"].cast(pl.Float64), events["ts"].cast(pl.Float64) / 1000
        users, items = self.lookup_rows(events["user"]), self.lookup_rows(events["item"])
        return Ratings(
            users, items, value.to_numpy(writable=True), seconds.to_numpy(writable=True), self.shape
        )


@dataclass(frozen=True)
class SideFeatures:
    """Features independent of the ratings: item categories, user attributes and demographic groups."""

    categories: np.ndarray
    user_features: np.ndarray
    groups: np.ndarray | None


def build_category_matrix(items: pl.DataFrame | None, ids: IdIndex) -> np.ndarray:
    """Return a binary [item, category] matrix for the `MAX_CATEGORIES` most frequent categories."""
    category_lists = [] if items is None else [names or [] for names in items["categories"].to_list()]
    top_categories = Counter(name for names in category_lists for name in names).most_common(MAX_CATEGORIES)
    columns = {name: column for column, (name, _) in enumerate(top_categories)}
    matrix = np.zeros((ids.shape[1], len(columns)), np.float32)
    if items is not None:
        for row, names in zip(ids.lookup_rows(items["item"]), category_lists, strict=True):
            matrix[row, [columns[name] for name in names if name in columns]] = 1
    return matrix


def build_rating_matrix(ratings: Ratings, values: np.ndarray | None = None) -> sparse.csr_array:
    """Return a sparse [user, item] matrix of the sum of `values` per pair; by default, the rating count."""
    values = np.ones(len(ratings)) if values is None else values
    return sparse.csr_array((values, (ratings.user, ratings.item)), shape=ratings.shape)
