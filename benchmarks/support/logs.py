"""Loading of the public datasets that the benchmarks use. docs/accuracy.md lists their sources."""

import argparse
from dataclasses import replace
from pathlib import Path

import polars as pl

from ripieno_producers.logs import Log, LogOptions, events_of, read_log

_FILES = {
    "ml-1m": ("ml-1m/ratings.dat", LogOptions(min_rating=5)),
    "ml-100k": ("ml-100k/u.data", LogOptions(min_rating=4)),
    "yoochoose": ("yoochoose/clicks.tsv", LogOptions()),
    "deskdrop": ("deskdrop/users_interactions.csv", LogOptions(user_col="personId", item_col="contentId")),
    "journey": (
        "complete-journey/transactions.parquet",
        LogOptions(user_col="household_id", item_col="product_id", time_col="transaction_timestamp"),
    ),
}
SIDE_DATA_FILES = {"ml-1m": ("movies.dat", "users.dat"), "ml-100k": ("u.item", "u.user")}

PUBLIC_LOG_NAMES = tuple(_FILES)
_FILES |= {
    "tmall-2014": ("tmall-2014/events.parquet", LogOptions()),
    "deskdrop-sessions": (_FILES["deskdrop"][0], LogOptions(user_col="sessionId", item_col="contentId")),
    "rees46": ("rees46/events.parquet", LogOptions(limit=150_000)),
}
ANONYMOUS_LOG_NAMES = ("deskdrop-sessions", "ebnerd-sessions", "rees46")
LOG_NAMES = (*PUBLIC_LOG_NAMES, "synthetic")


def add_data_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, default=Path("data"), help="directory of the public datasets")


def load_log(name: str, directory: Path, side_data: bool = False) -> Log:
    """Read the dataset `name` from `directory`. `side_data` adds its item and user metadata."""
    if name == "synthetic":
        log = read_log(name)
        return log if side_data else replace(log, items=None, users=None)
    if name == "ebnerd-sessions":
        impressions = pl.read_parquet(directory / "ebnerd/impressions.parquet")
        return events_of(
            impressions.select(user="session", item="clicked", ts="ts").explode("item").drop_nulls()
        )
    file, options = _FILES[name]
    path = Path(directory, file)
    if side_data:
        items, users = (path.with_name(file_name) for file_name in SIDE_DATA_FILES[name])
        options = replace(options, items=items, users=users)
    return read_log(path, options)
