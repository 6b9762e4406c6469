"""Demographic filtering: item popularity within clusters of users with similar attributes."""

import zlib
from collections import Counter
from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.simd import LANES, load, log, store
from ripieno.compute.state import (
    USER,
    aligned_zeros,
    allocate_resizable,
    check_range,
    ensure_capacity,
    per_item,
    per_user,
)
from ripieno.compute.user_hooks import replace_user
from ripieno.compute.vectors import ONE, float32, pad_to_lanes
from ripieno.models.event import Event
from ripieno.models.gower import compute_gower_distances
from ripieno.models.members.member import Member
from ripieno.models.tables.candidates import Candidates
from ripieno.models.tables.history import History, Query
from ripieno.models.tables.links import Links
from ripieno.models.tables.proposals import Proposals
from ripieno.settings.model import ModelSettings

GROUP_COUNT = 8

_MAX_ATTRIBUTES = 16
"""The number of attributes that are stored per user, and of columns on which users are compared."""
_KEY_COUNTER_COUNT = 4093
_MAX_UPDATES_PER_USER_BETWEEN_FITS = 4
_UNMATCHED_UPDATE_WEIGHT = 4
"""An update with none of the fitted columns counts as this many updates towards the next fit."""
_SAMPLE_SIZE = 512
"""Maximum number of users to fit the medoids on. The distance matrix is quadratic in it."""
_ASSIGNMENT_BATCH_SIZE = 8192
_MAX_ATTRIBUTE_VALUE = 1e30
_PRIOR_EVENTS = 10
"""Pseudo-count that shrinks the lift of rare items towards 0."""
_HALVING_THRESHOLD = 2000
"""An item's counts are halved when their total exceeds this, so that they track drift."""


class DemographicModel(Member):
    """Demographic filtering: users are grouped by k-medoids (PAM) over Gower's distance.

        lift(i) = log((count(i, group) + 10) / (count(i) · the group's fraction of events + 10))

    It retrieves the most popular items of the user's group. The medoids are fitted on a bounded sample of
    users, and refitted at the latest when the number of user updates has doubled. Each user's attributes are
    stored with their keys, and each fit selects the most common keys in the sample as its columns, so a rare
    name takes no column from a common one. Groups are numbered from 1: a user's group 0 means unassigned, and
    index 0 of the counts holds the total over all groups.
    """

    NAME = "demographics"
    SOURCES: ClassVar = {"demographics": 0.3}
    FEATURES = ("lift",)
    WAITS = True
    USES_TIME = False
    NAN_FIELDS = ("attributes", "medoids")

    def __init__(self, settings: ModelSettings, history: History) -> None:
        super().__init__(settings, history)
        self.attributes = per_user(np.float32, _MAX_ATTRIBUTES)
        """Numeric values, or hashes of categorical values. NaN marks a missing attribute."""
        self.attribute_keys = per_user(np.uint32, _MAX_ATTRIBUTES)
        """The result of `_compute_key` for each element of `attributes`, or 0 if it is unused."""
        self.key_counts = aligned_zeros(np.int64, _KEY_COUNTER_COUNT)
        """Occurrences by key modulo the length. A user with too many attributes keeps the most frequent."""
        self.has_attributes = per_user(np.bool_)
        self.groups = per_user(np.uint8)
        self.medoids = allocate_resizable(np.float32, 0, _MAX_ATTRIBUTES)
        self.medoid_users = allocate_resizable(USER, 0)
        self.attribute_ranges = aligned_zeros(np.float32, _MAX_ATTRIBUTES)
        self.column_keys = aligned_zeros(np.uint32, _MAX_ATTRIBUTES)
        """The key of each column of `medoids` and `attribute_ranges`, or 0 if it is unused."""
        self.update_count = self.next_fit_update_count = 0
        self.pending_users = allocate_resizable(USER, _SAMPLE_SIZE)
        """Users whose group assignment is deferred to the next event, so a bulk import is one batch."""
        self.pending_user_count = 0
        self.item_counts = per_item(np.float32, 1 + GROUP_COUNT)
        self.group_totals = aligned_zeros(np.float32, 1 + GROUP_COUNT)
        self.top_items = Links(2 * LANES, 1 + GROUP_COUNT)
        self._request_user = self._request_group = 0

    def update_user(self, user: int, attributes: Mapping[str, str | float]) -> None:
        if not (attributes or (self.active and self.has_attributes[user])):
            return
        self.activate()
        values_by_key = {_compute_key(name, value): value for name, value in sorted(attributes.items())}
        keys = np.array([*values_by_key], np.uint32)
        counter_indices = keys % _KEY_COUNTER_COUNT
        if len(keys) > _MAX_ATTRIBUTES:
            keys = keys[_select_most_frequent(self.key_counts[counter_indices])]
        values = np.array([_encode_value(values_by_key[key]) for key in keys.tolist()], np.float32)
        stored_values = _map_keys_to_values(self.attribute_keys[user], self.attributes[user])
        if attributes and stored_values == _map_keys_to_values(keys, values):
            return  # A repeated update must not count towards the next refit.
        self.key_counts[counter_indices] += 1
        self.attribute_keys[user], self.attributes[user] = 0, np.nan
        self.attribute_keys[user, : len(keys)], self.attributes[user, : len(keys)] = keys, values
        self.has_attributes[user], self.groups[user] = bool(attributes), 0
        self.pending_users = ensure_capacity(self.pending_users, self.pending_user_count)
        self.pending_users[self.pending_user_count] = user
        self.pending_user_count += 1
        self.update_count += 1

    def forget(self, users: np.ndarray) -> None:
        """Remove `users`, and refit if one was a medoid, since a medoid is a copy of a user's attributes."""
        if self._remove_users(users):
            self._fit_medoids()

    def before_events(self) -> None:
        """Assign the pending users to groups. If a refit is due, refit and reassign all users."""
        if self.pending_user_count:
            unmatched_count = self._assign_groups(self.pending_users[: self.pending_user_count])
            self.next_fit_update_count -= (_UNMATCHED_UPDATE_WEIGHT - 1) * unmatched_count
            if self.update_count >= self.next_fit_update_count:
                users = np.flatnonzero(self.has_attributes)
                fit_interval = min(self.update_count, _MAX_UPDATES_PER_USER_BETWEEN_FITS * len(users))
                self.next_fit_update_count = self.update_count + fit_interval
                self._fit_medoids()
                self._assign_groups(users)
        self.pending_users[: self.pending_user_count] = self.pending_user_count = self._request_group = 0

    def before_read(self, user: int) -> None:
        """If `user` is pending, compute their group for this request only, without storing it."""
        is_pending = (
            self.pending_user_count
            and self.has_attributes[user]
            and not self.groups[user]
            and len(self.medoids)
        )
        self._request_user = user
        self._request_group = self._find_nearest_groups(self._read_columns([user]))[0] if is_pending else 0

    def validate(self, user_capacity: int, item_capacity: int) -> None:
        super().validate(user_capacity, item_capacity)
        check_range(
            self.groups.max() <= GROUP_COUNT and len(self.medoid_users) == len(self.medoids) <= GROUP_COUNT,
            "DemographicModel.groups or the medoid count",
        )
        check_range(
            0 <= self.pending_user_count <= len(self.pending_users), "DemographicModel.pending_user_count"
        )

    def _fit_medoids(self) -> None:
        """Fit the columns, their ranges and the medoids on a sample of the users that have attributes."""
        import kmedoids  # Imported lazily: these two imports take about a second.
        from scipy.optimize import linear_sum_assignment

        users = np.flatnonzero(self.has_attributes).astype(np.uint32)
        if len(users) > _SAMPLE_SIZE:  # Sample randomly: a fixed stride is biased on periodic data.
            users = np.sort(np.random.default_rng(0).choice(users, _SAMPLE_SIZE, replace=False))
        previous_keys = np.broadcast_to(self.column_keys.copy(), self.medoids.shape)
        self._select_columns(users)
        sample = self._read_columns(users)
        maxima = np.fmax.reduce(sample, initial=-_MAX_ATTRIBUTE_VALUE)
        ranges = maxima - np.fmin.reduce(sample, initial=_MAX_ATTRIBUTE_VALUE)
        self.attribute_ranges[:] = np.where(self.column_keys & 1, np.where(ranges > 0, ranges, 1), 0)
        medoid_indices = np.arange(len(users))
        if len(users) > GROUP_COUNT:
            distances = compute_gower_distances(sample, sample, self.attribute_ranges)
            medoid_indices = kmedoids.fastpam1(distances, GROUP_COUNT, init="build").medoids
        if len(self.medoids) == len(medoid_indices):
            # Match new medoids to old ones, so that each group keeps its index and its counts.
            previous_medoids = self._arrange_in_columns(previous_keys, self.medoids)
            distances = compute_gower_distances(
                previous_medoids, sample[medoid_indices], self.attribute_ranges
            )
            medoid_indices = medoid_indices[linear_sum_assignment(distances)[1]]
        self.medoids = allocate_resizable(np.float32, len(medoid_indices), _MAX_ATTRIBUTES)
        self.medoid_users = allocate_resizable(USER, len(medoid_indices))
        self.medoids[:], self.medoid_users[:] = sample[medoid_indices], users[medoid_indices]

    def _select_columns(self, users: np.ndarray) -> None:
        """Set `column_keys` to the most common keys of `users`, in order of first occurrence."""
        key_counts = Counter(filter(None, self.attribute_keys[users].ravel().tolist()))
        keys = np.array([*key_counts], np.uint32)[_select_most_frequent(np.array([*key_counts.values()]))]
        self.column_keys[:] = np.pad(keys, (0, _MAX_ATTRIBUTES - len(keys)))

    def _read_columns(self, users: np.ndarray | list[int]) -> np.ndarray:
        """Return the attributes of `users`, arranged by `column_keys`."""
        return self._arrange_in_columns(np.asarray(self.attribute_keys[users]), self.attributes[users])

    def _arrange_in_columns(self, keys: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return each row of `values`, whose keys are `keys`, arranged by `column_keys`. NaN is missing."""
        rows, indices, columns = np.nonzero((keys[:, :, None] == self.column_keys) & (self.column_keys != 0))
        arranged_values = np.full(values.shape, np.nan, np.float32)
        arranged_values[rows, columns] = values[rows, indices]
        return arranged_values

    def _assign_groups(self, users: np.ndarray) -> int:
        """Assign `users` to their nearest groups, and return how many have none of the fitted columns."""
        users, unmatched_count = users[self.has_attributes[users]], 0
        for start in range(0, len(users) if len(self.medoids) else 0, _ASSIGNMENT_BATCH_SIZE):
            batch = users[start : start + _ASSIGNMENT_BATCH_SIZE]
            attributes = self._read_columns(batch)
            self.groups[batch] = self._find_nearest_groups(attributes)
            unmatched_count += int(np.isnan(attributes).all(axis=1).sum())
        return unmatched_count

    def _find_nearest_groups(self, attributes: np.ndarray) -> np.ndarray:
        return 1 + compute_gower_distances(attributes, self.medoids, self.attribute_ranges).argmin(axis=1)

    @kernel
    def _remove_users(self, users: np.ndarray) -> bool:
        """Exclude `users` from fitting and assignment, and return whether any of them is a medoid."""
        is_medoid = False
        for user in users:
            is_medoid |= user in self.medoid_users
            self.has_attributes[user] = False
            replace_user(self.pending_users[: self.pending_user_count], user, 0)
        return is_medoid

    @kernel
    def _get_group(self, user: int) -> int:
        return self.groups[user] + self._request_group * (user == self._request_user)

    @kernel
    def propose(self, query: Query, proposals: Proposals) -> None:
        self.top_items.propose(self._get_group(query.user), proposals, self.source, ONE)

    @kernel
    def describe(self, query: Query, candidates: Candidates) -> None:
        group, lifts = self._get_group(query.user), candidates.features[self.feature]
        group_fraction = (self.group_totals[group] + ONE) / (self.group_totals[0] + ONE)
        for index in range(pad_to_lanes(candidates.size)):
            counts = self.item_counts[candidates.items[index]]
            lifts[index] = (counts[group] + float32(_PRIOR_EVENTS)) / (
                counts[0] * group_fraction + float32(_PRIOR_EVENTS)
            )
        for index in range(0, candidates.size, LANES):
            store(lifts, index, log(load(lifts, index)) * 2)

    @kernel
    def learn(self, event: Event, query: Query) -> None:
        group = self.groups[event.user]
        if group and not event.is_backfill:
            _increment_counts(self.item_counts[event.item], group, event.weight, _HALVING_THRESHOLD)
            _increment_counts(self.group_totals, group, event.weight, 100 * _HALVING_THRESHOLD)
            self.top_items.fade(group, float32(0.9995))
            self.top_items.add(group, event.item, event.weight * event.trend)


@kernel
def _increment_counts(counts: np.ndarray, group: int, weight: float, halving_threshold: int) -> None:
    """Add `weight` to `counts[group]` and the total `counts[0]`. Halve all above `halving_threshold`."""
    counts[0] += weight
    counts[group] += weight
    if counts[0] > halving_threshold:
        for index in range(len(counts)):
            counts[index] /= 2


def _select_most_frequent(counts: np.ndarray) -> np.ndarray:
    """Return the sorted indices of the `_MAX_ATTRIBUTES` highest `counts`. The lower index wins a tie."""
    return np.sort((-counts).argsort(kind="stable")[:_MAX_ATTRIBUTES])


def _compute_key(name: str, value: str | float) -> int:
    """Return a nonzero hash of `name`, whose lowest bit is set if `value` is numeric.

    Numbers and text under one name are thus separate attributes, and no single value determines the type.
    """
    return 2 * _hash_text(name) + (not isinstance(value, str))


def _map_keys_to_values(keys: np.ndarray, values: np.ndarray) -> dict[int, float]:
    return {key: value for key, value in zip(keys.tolist(), values.tolist(), strict=True) if key}


def _encode_value(value: str | float) -> float:
    if isinstance(value, str):
        return _hash_text(value)
    return min(max(value, -_MAX_ATTRIBUTE_VALUE), _MAX_ATTRIBUTE_VALUE)


def _hash_text(text: str) -> int:
    """Return a hash of `text` in [1, 2^24), the range in which float32 represents integers exactly."""
    return 1 + zlib.crc32(text.encode()) % (2**24 - 1)
