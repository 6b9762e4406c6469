"""Tests for the sizes and the statistical properties of generated logs."""

import numpy as np
import polars as pl
import pytest

from ripieno_producers.logs import EVENT_SCHEMA, LogOptions, events_of, read_log
from ripieno_producers.synthetic import generate


def join_genres(log):
    genres = log.items.select("item", genre=pl.col("categories").list.first())
    return log.events.join(genres, on="item", maintain_order="left")


def compute_top_genres(events):
    return events.group_by("user").agg(top_genre=pl.col("genre").mode().sort().first())


def test_generated_log_is_deterministic_and_valid():
    log = generate(2000, 100, 200, seed=1)
    assert log.events.equals(generate(2000, 100, 200, seed=1).events)
    assert not log.events.equals(generate(2000, 100, 200, seed=2).events)
    assert log.events.equals(events_of(log.events).events)


@pytest.mark.parametrize("sizes", [(1, 1, 1), (5, 10, 3), (100, 100, 9), (1000, 7, 5000)])
def test_generated_log_has_requested_sizes(sizes):
    event_count, user_count, item_count = sizes
    log = generate(*sizes)
    assert (log.events.schema, len(log.events), len(log.users)) == (EVENT_SCHEMA, event_count, user_count)
    assert log.events["user"].n_unique() == min(event_count, user_count)
    assert log.items["title"].n_unique() == item_count


def test_synthetic_source_loads_default_log_with_side_data():
    log = read_log("synthetic", LogOptions(limit=10))
    assert log.events.equals(generate().events[:10])
    assert (len(log.items), len(log.users)) == (3000, 4000)


def test_preferences_change_at_drift_point():
    events = join_genres(generate(20_000, 100, 400, drift_at=12_000, drift_share=1))
    events = events.join(compute_top_genres(events[:6000]), on="user", how="left", maintain_order="left")
    is_top_genre = events["genre"] == events["top_genre"]
    assert is_top_genre[11_800:12_000].mean() > 0.7
    assert is_top_genre[12_000:12_200].mean() < 0.1


def test_items_have_dominant_successor_within_visit():
    transitions = generate(20_000, 500, 300, drift_share=0).events.with_columns(
        pl.col("ts").diff().over("user"), previous=pl.col("item").shift().over("user")
    )
    transitions = transitions.filter(pl.col("ts") < 30 * 60_000)
    assert len(transitions) > 15_000
    top_successor_counts = transitions.group_by("previous", "item").len().group_by("previous").max()["len"]
    assert top_successor_counts.sum() > 0.35 * len(transitions)


def test_age_correlates_with_genre_and_releases_are_staggered():
    log = generate(40_000, 1000, 500, drift_share=0)
    ages = (
        compute_top_genres(join_genres(log))
        .join(log.users, on="user")
        .group_by("top_genre")
        .agg(pl.mean("age"))
    )
    assert ages["age"].max() - ages["age"].min() > 30
    assert log.events[:20_000]["item"].n_unique() + 40 < log.events["item"].n_unique() < 500


def test_every_item_option_covers_catalog_with_zipf_popularity():
    counts = generate(200_000, 5000, 50_000, every_item=True).events["item"].value_counts(sort=True)["count"]
    ranks = np.geomspace(50, 5000, 20).astype(int)
    assert len(counts) == 50_000
    assert np.polyfit(np.log(ranks), np.log(counts.to_numpy()[ranks]), 1)[0] == pytest.approx(-1, abs=0.15)
