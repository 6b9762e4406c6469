"""The item filter: which items may be recommended at all, by availability, rules and the catalog."""

from collections.abc import Sequence

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.simd import greater_mask, load
from ripieno.compute.state import State, aligned_zeros, per_item
from ripieno.compute.top_k import select_top_k
from ripieno.compute.vectors import MASKED_SCORE
from ripieno.models.event import DAY_MS
from ripieno.models.members.popularity_model import LONGEST_HALF_LIFE_INDEX, PopularityModel
from ripieno.models.tables.request_filter import RequestFilter

_UNKNOWN, _WITHDRAWN, _NEVER_EXPIRES = 0, -1, 2**62
"""Special expiry times. An unknown item has had neither an update nor an interaction."""

_ESTABLISHED_MIN_SUPPORT = 3
"""The support from which an item is established, as opposed to cold."""
_ESTABLISHED_EXCLUSIVE_BOUND = np.nextafter(np.float32(_ESTABLISHED_MIN_SUPPORT), np.float32(0))
_EXPLORATION_MIN_SUPPORT = 0.1
"""Without a catalog, exploration needs more support than a user id in a burst can give."""
_COMPLETE_CATALOG_MIN_ITEMS, _COMPLETE_CATALOG_MIN_FRACTION = 10, 0.8
"""A complete catalog has at least this many of the established items, and this fraction of them."""
_BEST_SELLER_COUNT = 20
"""A complete catalog also has `_COMPLETE_CATALOG_MIN_FRACTION` of this many top items."""
_BEST_SELLER_CHECK_INTERVAL = 16
"""In interactions."""

_LIVE_EXPIRY_WINDOW_MS = 365 * DAY_MS
"""An expiry time further behind the wall clock is from a replayed log, so only the watermark applies."""


class ItemFilter(State):
    """Per-item eligibility. `now` is always event time, and `wall_clock_ms` is a request's time, or 0."""

    DERIVED = ("catalogue_only",)

    def __init__(self, trending: PopularityModel) -> None:
        self.expiry_times = per_item(np.int64)
        self.is_banned = per_item(np.bool_)
        """By `rules.exclude_categories`."""
        self.has_restrictions = False
        """Whether any item has ever been withdrawn, banned or given an expiry time."""
        self.lacks_best_sellers = False
        self.interaction_count = 0
        self.is_in_catalog = per_item(np.bool_)
        self.support = per_item(np.float32)
        """The sum of `Event.trend` over distinct users. It stops growing once the item is established."""
        self.established_counts = aligned_zeros(np.int64, 2)
        """The number of established items that are not withdrawn: outside the catalog, and in it."""
        self.catalogue_only = -1
        """`rules.catalogue_only` as 0 or 1, or -1 to apply it whenever the catalog is complete."""
        self._trending = trending
        self._popularity = aligned_zeros(np.float32, trending.top_items.items.shape[1])
        self._best_sellers = aligned_zeros(np.uint32, _BEST_SELLER_COUNT)

    def update_item(self, item: int, available: bool, expires: int | None) -> None:
        """Add `item` to the catalog, with its availability and its expiry time in Unix milliseconds."""
        self._update_established_count(item, -1)
        expiry_time = _NEVER_EXPIRES if expires is None else max(expires, 1)
        self.expiry_times[item], self.is_in_catalog[item] = expiry_time if available else _WITHDRAWN, True
        self.has_restrictions |= not available or expires is not None
        self._update_established_count(item, 1)
        self._check_best_sellers()

    def is_available(self, item: int) -> bool:
        return bool(self.expiry_times[item] != _WITHDRAWN)

    def set_banned(self, items: Sequence[int], is_banned: bool) -> None:
        self.is_banned[items] = is_banned
        self.has_restrictions |= is_banned and len(items) > 0

    def get_catalog_mask(self) -> np.ndarray:
        """Return a flag for each item: whether it is in the catalog and not withdrawn."""
        return self.is_in_catalog & (self.expiry_times != _WITHDRAWN)

    @kernel
    def load_supported_mask(self, offset: int) -> int:
        """Return a bit for each of the `LANES` items from `offset`: whether exploration may list it."""
        return greater_mask(load(self.support, offset), _EXPLORATION_MIN_SUPPORT)

    @kernel
    def load_established_mask(self, offset: int) -> int:
        """Return a bit for each of the `LANES` items from `offset`: whether it is established."""
        return greater_mask(load(self.support, offset), _ESTABLISHED_EXCLUSIVE_BOUND)

    @kernel
    def record_interaction(self, item: int, trend: float) -> None:
        """Mark `item` as known, and add `trend`, from 0 to 1, to its support."""
        if self.expiry_times[item] == _UNKNOWN:
            self.expiry_times[item] = _NEVER_EXPIRES
        if self.support[item] < _ESTABLISHED_MIN_SUPPORT:
            self.support[item] += trend
            self._update_established_count(item, 1)
        self.interaction_count += 1
        if self.interaction_count % _BEST_SELLER_CHECK_INTERVAL == 0:
            self._check_best_sellers()

    @kernel
    def is_request_specific(self, request_filter: RequestFilter) -> bool:
        """Return whether `request_filter` can make a ranking differ from the user's unfiltered one."""
        uses_wall_clock = self.has_restrictions and request_filter.wall_clock_ms > 0
        has_options = (
            request_filter.has_exclusions or request_filter.has_boosts or request_filter.overrides_seen
        )
        return has_options or uses_wall_clock

    @kernel
    def needs_filtering(self, request_filter: RequestFilter) -> bool:
        """Return whether `is_allowed` can be false for a retrieved item."""
        return self.has_restrictions or request_filter.has_exclusions or self._is_catalog_required()

    @kernel
    def is_allowed(self, request_filter: RequestFilter, item: int, now: int) -> bool:
        """Return whether `item` is eligible, and passes `request_filter`."""
        if request_filter.has_exclusions and not request_filter.is_allowed(item):
            return False
        return self.is_eligible(item, now, request_filter.wall_clock_ms)

    @kernel
    def is_eligible(self, item: int, now: int, wall_clock_ms: int) -> bool:
        """Return whether `item` is known, unexpired, not banned, and in the catalog if that is required."""
        passes_catalog = self.is_in_catalog[item] >= self._is_catalog_required()
        return self._is_unexpired(item, now, wall_clock_ms) & (not self.is_banned[item]) & passes_catalog

    @kernel
    def is_blocked(self, item: int, now: int, wall_clock_ms: int) -> bool:
        """Return whether `item` is withdrawn, expired or banned. An unknown item is not blocked."""
        is_known = self.expiry_times[item] != _UNKNOWN
        return self.is_banned[item] or (is_known and not self._is_unexpired(item, now, wall_clock_ms))

    @kernel
    def _is_unexpired(self, item: int, now: int, wall_clock_ms: int) -> bool:
        expiry_time = self.expiry_times[item]
        is_replayed = expiry_time < wall_clock_ms - _LIVE_EXPIRY_WINDOW_MS
        return (now < expiry_time) & ((wall_clock_ms < expiry_time) | is_replayed)

    @kernel
    def _update_established_count(self, item: int, delta: int) -> None:
        if self.support[item] >= _ESTABLISHED_MIN_SUPPORT and self.expiry_times[item] != _WITHDRAWN:
            self.established_counts[1 if self.is_in_catalog[item] else 0] += delta

    @kernel
    def _is_catalog_required(self) -> bool:
        if self.catalogue_only >= 0:
            return self.catalogue_only > 0
        outside_count, inside_count = self.established_counts[0], self.established_counts[1]
        min_count = _COMPLETE_CATALOG_MIN_FRACTION * (inside_count + outside_count)
        return inside_count >= max(_COMPLETE_CATALOG_MIN_ITEMS, min_count) and not self.lacks_best_sellers

    @kernel
    def _check_best_sellers(self) -> None:
        """Update `lacks_best_sellers`, from every half-life but the shortest, which is too noisy."""
        self.lacks_best_sellers = False
        if self.established_counts[1] >= _COMPLETE_CATALOG_MIN_ITEMS:
            for half_life_index in range(1, LONGEST_HALF_LIFE_INDEX + 1):
                self.lacks_best_sellers |= self._lacks_top_items(half_life_index)

    @kernel
    def _lacks_top_items(self, half_life_index: int) -> bool:
        """Return whether the catalog covers too few top items. A burst does not count, as its items surge."""
        items = self._trending.top_items.items[half_life_index]
        for index, item in enumerate(items):
            is_established = self.support[item] >= _ESTABLISHED_MIN_SUPPORT
            is_ranked = is_established and not self._trending.audience.is_surging(item)
            count = self._trending.top_items.weights[half_life_index, index]
            self._popularity[index] = count if is_ranked else MASKED_SCORE
        size = select_top_k(self._popularity, len(items), _BEST_SELLER_COUNT, self._best_sellers)
        covered_count = _BEST_SELLER_COUNT
        for index in self._best_sellers[:size]:
            covered_count -= not self.is_in_catalog[items[index]]
        return covered_count < _COMPLETE_CATALOG_MIN_FRACTION * _BEST_SELLER_COUNT
