"""Rate limiting: bounds the influence of one user id on the global model."""

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.random import splitmix
from ripieno.compute.state import State, aligned_zeros

_SHORT_WINDOW, _LONG_WINDOW = range(2)
_LONG_HALF_LIFE = 50_000
"""In events."""
_BURST_FACTOR = 3
"""A key's share of the short window may be this multiple of its long-term share before it has an excess."""

_REJECTED_EVENT_WEIGHT = 0.01
"""The decay that a rejected event causes, relative to an accepted one. It is small, so that prolonging a
burst gains little, and positive, so that every limit eventually expires.
"""

_RESCALE_THRESHOLD = 1e12


class BurstCounter(State):
    """Exponentially decayed event counts in a short and a long window, for keys hashed into buckets.

    A key's excess is its count in the short window, minus `_BURST_FACTOR` times the count expected from its
    share of the long window.
    """

    DERIVED = ("max_excess", "half_weight_excess", "decay_rates", "min_long_total")

    def __init__(
        self,
        bucket_count: int,
        half_life: int,
        max_excess: float,
        half_weight_excess: float,
        min_long_total: float = 1,
    ) -> None:
        """Create a counter with all counts at 0.

        Args:
            bucket_count: The number of hash buckets. Keys that collide share their counts.
            half_life: The half-life of the short window, in events.
            max_excess: The excess, in events, from which an event is rejected.
            half_weight_excess: The excess, in events, at which an event's popularity weight is halved.
            min_long_total: The long window counts as having at least this many events. Otherwise a key's
                share in a new app is the same in both windows, and never an excess.
        """
        self.min_long_total = float(min_long_total)
        self.max_excess, self.half_weight_excess = float(max_excess), float(half_weight_excess)
        self.decay_rates = np.log(2) / np.array([half_life, _LONG_HALF_LIFE])
        self.counts = aligned_zeros(np.float32, bucket_count, 2)
        self.totals = aligned_zeros(np.float64, 2)
        self.increments = np.ones(2)
        """The weight of one event in each window. Increasing it decays all counts in constant time."""
        self._bucket = 0

    @kernel
    def compute_damping(self, key: int) -> float:
        """Return `(excess / half_weight_excess) ** 2` for `key`, or infinity if the event is rejected.

        This also selects the bucket that the next `record_event` updates.
        """
        self._bucket = splitmix(0, key) % len(self.counts)
        counts = self.counts[self._bucket]
        long_total = max(self.totals[_LONG_WINDOW], self.min_long_total * self.increments[_LONG_WINDOW])
        expected_count = counts[_LONG_WINDOW] / long_total * self.totals[_SHORT_WINDOW]
        excess = (
            max(counts[_SHORT_WINDOW] - _BURST_FACTOR * expected_count, 0) / self.increments[_SHORT_WINDOW]
        )
        return (excess / self.half_weight_excess) ** 2 if excess < self.max_excess else np.inf

    @kernel
    def record_event(self, is_accepted: bool) -> None:
        """Advance the windows by one event, after `compute_damping`. It is counted if it `is_accepted`."""
        for window in range(2):
            increment = self.increments[window]
            self.counts[self._bucket, window] += increment * is_accepted
            self.totals[window] += increment * is_accepted
            growth = 1 + self.decay_rates[window] * (1 if is_accepted else _REJECTED_EVENT_WEIGHT)
            increment = self.increments[window] = increment * growth
            if increment > _RESCALE_THRESHOLD:
                for counts in self.counts:
                    counts[window] = counts[window] / increment if counts[window] > 1 else 0
                self.totals[window] /= increment
                self.increments[window] = 1


class BurstCounters(State):
    """The burst counters of one event stream: by user, and by user and item."""

    def __init__(self) -> None:
        self.by_user = BurstCounter(2**12, half_life=1000, max_excess=600, half_weight_excess=6)
        self.by_user_item = BurstCounter(
            2**15, half_life=1000, max_excess=3.5, half_weight_excess=2, min_long_total=15_000
        )

    @kernel
    def check_and_record(self, user: int, item: int) -> tuple[bool, float]:
        """Record an event. Return whether `user` is within their limit, and the sum of both dampings."""
        damping = self.by_user.compute_damping(user)
        is_user_within_limit = damping < np.inf
        damping += self.by_user_item.compute_damping(splitmix(user, item))
        self.by_user.record_event(is_user_within_limit)
        self.by_user_item.record_event(damping < np.inf)
        return is_user_within_limit, damping


class RateLimiter(State):
    """Rejects or down-weights the events of a user id that bursts.

    A crowd of new ids is not limited, since its events equal those of real visitors: see `SurgeCap`.
    """

    def __init__(self) -> None:
        self.live_counters, self.backfill_counters = BurstCounters(), BurstCounters()

    @kernel
    def apply_limits(self, events: np.ndarray) -> None:
        """Lower `updates_global_model` and `trend` in each of `events`, an `EVENT_DTYPE` array, in place."""
        for event in events:
            if not event.updates_global_model:
                continue
            if event.is_backfill:
                _, damping = self.backfill_counters.check_and_record(event.user, event.item)
                event.updates_global_model, event.trend = damping < np.inf, 0
            else:
                is_within_limit, damping = self.live_counters.check_and_record(event.user, event.item)
                event.updates_global_model, event.trend = is_within_limit, 1 / (1 + damping)
