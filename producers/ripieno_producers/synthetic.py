"""Generator of a synthetic bookshop log with popularity skew, communities, sequences and concept drift.

Items belong to subgenres, and subgenres to genres. Each user prefers one subgenre, so the genres form user
communities. Within a visit, an item is often followed by its sequel. At the drift point, some users'
preferred subgenre and some items' sequel change.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl

from ripieno_common.errors import SourceError
from ripieno_common.protocol.limits import DAY_MS
from ripieno_producers.reading.log import EVENT_SCHEMA, Log

NOUNS_BY_GENRE = {
    "Mystery": "Alibi Witness Cipher Verdict Inquest Motive",
    "Science fiction": "Orbit Android Nebula Signal Colony Reactor",
    "Fantasy": "Dragon Crown Spell Citadel Oracle Sword",
    "Romance": "Promise Letter Waltz Wedding Kiss Summer",
    "History": "Empire Treaty Dynasty Siege Republic Frontier",
    "Cooking": "Kitchen Loaf Feast Pantry Harvest Supper",
    "Travel": "Island Railway Harbour Desert Compass Trail",
    "Music": "Fugue Chorus Sonata Encore Ballad Quartet",
}
SUBGENRES = ("classics", "modern", "for beginners", "illustrated")
ADJECTIVES = (
    "Last Silent Hidden Golden Broken Distant Midnight Forgotten Crimson Secret Wandering Frozen Little "
    "Burning Northern Hollow Endless Painted Second Restless Silver Stolen Ancient Quiet Wild Bitter Velvet "
    "Lucky Patient Glass Amber Winter Lonely Perfect Curious Borrowed Bright Humble Vanishing Honest Iron"
)
COUNTRIES = ("PT", "DE", "BR", "US", "JP", "IN", "FR", "NG")
EVENT_TYPE_PROBABILITIES = {"view": 0.8, "cart": 0.13, "purchase": 0.07}

START_MS = 1_735_689_600_000
"""The start of 2025."""
DURATION_MS = 90 * DAY_MS
MEAN_VISIT_LENGTH = 5
MEDIAN_EVENT_INTERVAL_MS = 40_000
ZIPF_SHIFT = 10
"""The item of popularity rank r has the weight 1 / (r + ZIPF_SHIFT), so that no single item dominates."""
MIN_SUBGENRE_SIZE = 8
SEQUEL_PROBABILITY = 0.45
SCOPE_PROBABILITIES = {"subgenre": 0.55, "genre": 0.3, "catalog": 0.15}
"""Probability of sampling a non-sequel from the preferred subgenre, its genre or the whole catalog."""
LATE_ARRIVAL_FRACTION = 0.3
"""Fraction of items, and of users, that first appear after the start of the log."""
UNRELEASED_FRACTION = 0.02
MAX_SAMPLING_ATTEMPTS = 8
BASE_MEAN_AGE, AGE_STEP, AGE_STD, MIN_AGE = 22, 6, 5, 18
GENRE_COUNTRY_PROBABILITY = 0.6


def generate(
    events: int = 100_000,
    users: int = 4_000,
    items: int = 3_000,
    seed: int = 0,
    *,
    drift_at: int | None = None,
    drift_share: float = 0.25,
    every_item: bool = False,
) -> Log:
    """Generate a log with items and users. The result is deterministic for given arguments.

    Args:
        events: Event count, at least 1.
        users: User count, at least 1. Every user has an event if `events >= users`.
        items: Item count, at least 1.
        seed: Seed of the random generator.
        drift_at: Index of the first event after the drift. Defaults to `events // 2`.
        drift_share: Fraction of users and of sequels that change at the drift, from 0 to 1.
        every_item: Give every item at least one event, which requires `events >= items`. Otherwise a few
            items have none.

    Raises:
        SourceError: A count is out of range.
    """
    if min(events, users, items) < 1 or (every_item and events < items):
        raise SourceError(
            "events, users and items must each be at least 1, and every_item requires events >= items. "
            f"Got events={events}, users={users}, items={items}."
        )
    rng = np.random.default_rng(seed)
    catalog = _CatalogModel(rng, items, drift_share, should_release_all=every_item)
    visits = _Visits.sample_visits(rng, events, users)
    order = np.argsort(visits.times_ms, kind="stable")
    is_after_drift = np.zeros(events, np.bool_)
    is_after_drift[order[events // 2 if drift_at is None else drift_at :]] = True

    initial_subgenres = rng.integers(catalog.subgenre_count, size=users)
    subgenre_shifts = rng.integers(1, max(2, catalog.genre_count), size=users) * catalog.subgenres_per_genre
    drifted_subgenres = (
        initial_subgenres + subgenre_shifts * (rng.random(users) < drift_share)
    ) % catalog.subgenre_count
    preferred_subgenres = np.where(
        is_after_drift, drifted_subgenres[visits.users], initial_subgenres[visits.users]
    )
    event_items = _sample_event_items(rng, catalog, visits, preferred_subgenres, is_after_drift)
    if every_item:
        _cover_unused_items(rng, event_items, items)

    item_ids = rng.permutation(items) + 1
    frame = pl.DataFrame(
        {"user": visits.users[order] + 1, "item": item_ids[event_items[order]], "ts": visits.times_ms[order]}
    )
    event_types = pl.Series(list(EVENT_TYPE_PROBABILITIES)).gather(
        rng.choice(len(EVENT_TYPE_PROBABILITIES), events, p=list(EVENT_TYPE_PROBABILITIES.values()))
    )
    return Log(
        frame.with_columns(type=event_types, id=None, rating=None).cast(EVENT_SCHEMA),
        items=_build_item_frame(rng, catalog, item_ids),
        users=_build_user_frame(rng, initial_subgenres // catalog.subgenres_per_genre),
    )


class _CatalogModel:
    """Item popularity, release times and sequels.

    Items are indexed in subgenre order, so that each subgenre and each genre is a contiguous index range.
    """

    def __init__(
        self, rng: np.random.Generator, item_count: int, drift_fraction: float, should_release_all: bool
    ) -> None:
        self.genre_count = min(len(NOUNS_BY_GENRE), item_count)
        self.subgenres_per_genre = max(
            1, min(len(SUBGENRES), item_count // (self.genre_count * MIN_SUBGENRE_SIZE))
        )
        self.subgenre_count = self.genre_count * self.subgenres_per_genre
        subgenre_by_rank = rng.permutation(self.subgenre_count)[np.arange(item_count) % self.subgenre_count]
        popularity_ranks = np.argsort(subgenre_by_rank, kind="stable")
        self.item_subgenres = subgenre_by_rank[popularity_ranks]
        self.subgenre_offsets = np.searchsorted(self.item_subgenres, np.arange(self.subgenre_count + 1))
        self.cumulative_weights = np.append(0, np.cumsum(1 / (popularity_ranks + ZIPF_SHIFT)))

        self.release_times_ms = np.full(item_count, START_MS)
        if not should_release_all:
            is_late = rng.random(item_count) < LATE_ARRIVAL_FRACTION
            self.release_times_ms[is_late] += rng.integers(DURATION_MS, size=is_late.sum())
            self.release_times_ms[rng.random(item_count) < UNRELEASED_FRACTION] = np.iinfo(np.int64).max
            self.release_times_ms[self.subgenre_offsets[:-1]] = START_MS
        initial_sequels, drifted_sequels = self._sample_sequels(rng), self._sample_sequels(rng)
        self.sequels = np.stack(
            [
                initial_sequels,
                np.where(rng.random(item_count) < drift_fraction, drifted_sequels, initial_sequels),
            ]
        )
        """Shape (2, item_count): each item's sequel before and after the drift."""

    def _sample_sequels(self, rng: np.random.Generator) -> np.ndarray:
        """Return each item's sequel, such that the items of each subgenre form one random cycle."""
        cycle_order = np.lexsort((rng.random(len(self.item_subgenres)), self.item_subgenres))
        next_positions = np.arange(1, len(cycle_order) + 1)
        next_positions[self.subgenre_offsets[1:] - 1] = self.subgenre_offsets[:-1]
        sequels = np.empty_like(cycle_order)
        sequels[cycle_order] = cycle_order[next_positions]
        return sequels

    def sample_items(
        self, rng: np.random.Generator, preferred_subgenres: np.ndarray, times_ms: np.ndarray
    ) -> np.ndarray:
        """Sample by popularity, for each of `preferred_subgenres`, an item released by its `times_ms`.

        After `MAX_SAMPLING_ATTEMPTS` rejections, the subgenre's most popular item is used.
        """
        event_items = self.subgenre_offsets[preferred_subgenres]
        pending_indices = np.arange(len(preferred_subgenres))
        for _ in range(MAX_SAMPLING_ATTEMPTS):
            scope_widths = rng.choice(
                [1, self.subgenres_per_genre, self.subgenre_count],
                len(pending_indices),
                p=list(SCOPE_PROBABILITIES.values()),
            )
            first_subgenres = preferred_subgenres[pending_indices] // scope_widths * scope_widths
            start = self.subgenre_offsets[first_subgenres]
            end = self.subgenre_offsets[first_subgenres + scope_widths]
            weight_samples = rng.uniform(self.cumulative_weights[start], self.cumulative_weights[end])
            sampled_items = (
                np.minimum(np.searchsorted(self.cumulative_weights, weight_samples, side="right"), end) - 1
            )
            is_released = self.release_times_ms[sampled_items] <= times_ms[pending_indices]
            event_items[pending_indices[is_released]] = sampled_items[is_released]
            pending_indices = pending_indices[~is_released]
        return event_items


@dataclass(frozen=True)
class _Visits:
    """The user and the time of each event, with the events of a visit stored contiguously."""

    starts: np.ndarray
    """Index of each visit's first event."""
    lengths: np.ndarray
    users: np.ndarray
    """Indexed by event, like `times_ms`."""
    times_ms: np.ndarray

    @classmethod
    def sample_visits(cls, rng: np.random.Generator, event_count: int, user_count: int) -> "_Visits":
        visit_count = min(event_count, max(user_count, event_count // MEAN_VISIT_LENGTH))
        starts = np.append(0, 1 + np.sort(rng.choice(event_count - 1, visit_count - 1, replace=False)))
        lengths = np.diff(starts, append=event_count)
        activity = rng.lognormal(size=user_count)
        visit_users = rng.choice(user_count, visit_count, p=activity / activity.sum())
        visit_users[:user_count] = np.arange(min(user_count, visit_count))

        join_offsets_ms = np.where(
            rng.random(user_count) < LATE_ARRIVAL_FRACTION, rng.integers(DURATION_MS, size=user_count), 0
        )
        start_times_ms = START_MS + rng.integers(join_offsets_ms[visit_users], DURATION_MS)
        elapsed_ms = np.cumsum(
            1 + (MEDIAN_EVENT_INTERVAL_MS * rng.lognormal(size=event_count)).astype(np.int64)
        )
        return cls(
            starts,
            lengths,
            np.repeat(visit_users, lengths),
            elapsed_ms + np.repeat(start_times_ms - elapsed_ms[starts], lengths),
        )


def _sample_event_items(
    rng: np.random.Generator,
    catalog: _CatalogModel,
    visits: _Visits,
    preferred_subgenres: np.ndarray,
    is_after_drift: np.ndarray,
) -> np.ndarray:
    """Return each event's item index. Sequels are vectorized across visits, one position at a time."""
    event_items = catalog.sample_items(rng, preferred_subgenres, visits.times_ms)
    event_indices, visit_ends = visits.starts, visits.starts + visits.lengths
    while (has_next_event := event_indices + 1 < visit_ends).any():
        event_indices, visit_ends = event_indices[has_next_event] + 1, visit_ends[has_next_event]
        sequels = catalog.sequels[
            is_after_drift[event_indices].astype(np.intp), event_items[event_indices - 1]
        ]
        is_sequel = (rng.random(len(event_indices)) < SEQUEL_PROBABILITY) & (
            catalog.release_times_ms[sequels] <= visits.times_ms[event_indices]
        )
        event_items[event_indices[is_sequel]] = sequels[is_sequel]
    return event_items


def _cover_unused_items(rng: np.random.Generator, event_items: np.ndarray, item_count: int) -> None:
    """Modify `event_items` in place so that every item occurs, by reassigning events of repeated items."""
    last_event_indices = np.full(item_count, -1)
    last_event_indices[event_items] = np.arange(len(event_items))
    unused_items = np.flatnonzero(last_event_indices < 0)
    redundant_events = np.delete(np.arange(len(event_items)), last_event_indices[last_event_indices >= 0])
    event_items[rng.choice(redundant_events, len(unused_items), replace=False)] = unused_items


def _build_item_frame(rng: np.random.Generator, catalog: _CatalogModel, item_ids: np.ndarray) -> pl.DataFrame:
    genre, subgenre = np.divmod(catalog.item_subgenres, catalog.subgenres_per_genre)
    base_titles = [
        [f"The {adjective} {noun}" for adjective in ADJECTIVES.split() for noun in nouns.split()]
        for nouns in NOUNS_BY_GENRE.values()
    ]
    index_in_genre = np.arange(len(genre)) - np.searchsorted(genre, genre)
    volume, title_index = np.divmod(index_in_genre, len(base_titles[0]))
    items = pl.DataFrame(
        {
            "item": item_ids,
            "base_title": pl.Series(np.ravel(base_titles)).gather(
                genre * len(base_titles[0]) + rng.permutation(len(base_titles[0]))[title_index]
            ),
            "volume": volume + 1,
            "genre": pl.Series(list(NOUNS_BY_GENRE)).gather(genre),
            "subgenre": pl.Series(SUBGENRES).gather(subgenre),
        }
    )
    return items.sort("item").select(
        pl.col("item").cast(pl.String),
        title=pl.when(pl.col("volume") > 1)
        .then(pl.format("{}, vol. {}", "base_title", "volume"))
        .otherwise("base_title"),
        categories=pl.concat_list("genre", pl.format("{}: {}", "genre", "subgenre")),
        available=True,
        expires=pl.lit(None, pl.Int64),
    )


def _build_user_frame(rng: np.random.Generator, genre: np.ndarray) -> pl.DataFrame:
    """Return user attributes. Age and country correlate with `genre`, each user's preferred genre index."""
    user_count = len(genre)
    age = rng.normal(BASE_MEAN_AGE + AGE_STEP * genre, AGE_STD).round().clip(MIN_AGE)
    country = np.where(
        rng.random(user_count) < GENRE_COUNTRY_PROBABILITY,
        genre,
        rng.integers(len(COUNTRIES), size=user_count),
    )
    ids = pl.Series(np.arange(user_count) + 1).cast(pl.String)
    return pl.DataFrame({"user": ids, "age": age, "country": pl.Series(COUNTRIES).gather(country)})
