"""Item popularity among new and among established users, and the detection of surges of new users."""

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.state import State, per_item
from ripieno.compute.vectors import float32

_SURGE_FACTOR = float32(8)
"""An item is surging if its ratio of new to established users is this many times the site's."""
_PRIOR_COUNT = float32(0.5)
"""Added to an item's established count, so that a few new users on a new item are no surge."""
_MIN_SITE_RATIO = 0.5
_LONG_RUN_FACTOR, _LONG_RUN_WEIGHT = 20, 4
"""A run of new users is long at this multiple of the site's mean run, and then each has this weight."""
_POPULAR_FRACTION = 1e-3
"""An item with this fraction of the established users' interactions is popular without any surge."""

_RESCALE_THRESHOLD = 1e20


class DecayedCounts(State):
    """A count for each item that halves every `half_life` calls of `advance`."""

    def __init__(self, half_life: int) -> None:
        self.increment = 1.0
        """The stored value of a count of 1. Increasing it decays all counts in constant time."""
        self.total = 0.0
        self.values = per_item(np.float32)
        self._growth = 2 ** (1 / half_life)

    def repair_values(self, prefix: str = "") -> list[str]:
        """Without `increment`, the stored values have no scale, so the counts restart."""
        repaired_keys = super().repair_values(prefix)
        if not self.increment:
            self.values[:], self.total, self.increment = 0, 0.0, 1.0
        return repaired_keys

    @kernel
    def add(self, item: int, count: float) -> None:
        self.values[item] += count * self.increment
        self.total += count * self.increment

    @kernel
    def advance(self) -> None:
        self.increment *= self._growth
        if self.increment > _RESCALE_THRESHOLD:
            for item, value in enumerate(self.values):
                self.values[item] = value / self.increment if value > 1 else 0  # No denormal numbers.
            self.total, self.increment = self.total / self.increment, 1


class AudienceCounts(State):
    """Counts first interactions by audience. A burst of new ids cannot raise the established counts."""

    def __init__(self) -> None:
        self.new = DecayedCounts(20_000)
        self.established = DecayedCounts(20_000)
        """It decays in step with `new`, so their stored values are comparable."""
        self.recent_established = DecayedCounts(200)
        """Only established users' events advance it, so a burst does not decay it either."""
        self.site_counts = np.ones(2)
        """The site's recent interactions by new users, surges excluded, and by established users."""
        self.new_run_length = 0.0
        """The new users' interactions since the last one by an established user."""

    def repair_values(self, prefix: str = "") -> list[str]:
        repaired_keys = super().repair_values(prefix)
        self.site_counts[:] = np.maximum(self.site_counts, 1)
        return repaired_keys

    @kernel
    def record_interaction(self, item: int, is_established: bool, count: float) -> None:
        """Add `count`, from 0 to 1, for a user's first interaction with `item`.

        New users weigh more during a long run of them, so that a burst is detected sooner if it is spread
        over many items.
        """
        self.new_run_length = 0 if is_established else self.new_run_length + count
        if is_established or not self.is_surging(item):
            for audience in range(2):
                self.site_counts[audience] += count * (audience == is_established)
                self.site_counts[audience] = max(self.site_counts[audience] * (1 - 1 / 50_000), 1)
        if is_established:
            self.established.add(item, count)
            self.recent_established.add(item, count)
            self.recent_established.advance()
        else:
            is_long_run = self.new_run_length > _LONG_RUN_FACTOR * self._compute_site_ratio()
            self.new.add(item, count * _LONG_RUN_WEIGHT if is_long_run else count)
        self.new.advance()
        self.established.advance()

    @kernel
    def is_surging(self, item: int) -> bool:
        """Return whether the popularity of `item` comes from new users alone."""
        established = self.established.values[item]
        expected = (established + _PRIOR_COUNT * self.established.increment) * self._compute_site_ratio()
        is_popular = established > _POPULAR_FRACTION * self.established.total + self.established.increment
        return (self.new.values[item] > _SURGE_FACTOR * expected) & (not is_popular)

    @kernel
    def _compute_site_ratio(self) -> float:
        """Return the site's new users' interactions per interaction by an established user."""
        return float32(max(self.site_counts[0] / self.site_counts[1], _MIN_SITE_RATIO))
