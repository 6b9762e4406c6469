"""The event-time watermark, and each user's last activity in event time."""

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.state import USER, State, aligned_zeros, per_user
from ripieno.compute.user_hooks import replace_user
from ripieno.models.event import BACKFILL_AGE_MS, DAY_MS, SECOND_MS

_WINDOW_SIZE, _MAX_SAMPLES_PER_USER = 16, 6
_MAX_TIME_JUMP_MS = 15 * 60 * SECOND_MS
"""Smaller than the clock error of a client in the wrong time zone."""


class EventTimeWatermark(State):
    """The latest event time that more than one user confirms.

    The samples are the last `_WINDOW_SIZE` events, with at most `_MAX_SAMPLES_PER_USER` per user. An event
    can advance the watermark to at most `_MAX_TIME_JUMP_MS` past the other users' samples. A longer jump is
    accepted once all samples are past the watermark. Until then, such an event is processed at its own time,
    and leaves the watermark unchanged.

    An event more than `BACKFILL_AGE_MS` behind the watermark is a backfill, but only while such events are a
    minority. Once they outnumber the events that put the watermark ahead of them, it is rewound.
    """

    def __init__(self) -> None:
        self.time_ms = 0
        self.before_jump_ms = 0
        """The watermark before it last advanced by more than `BACKFILL_AGE_MS` at once."""
        self.live_count = self.live_count_since_jump = self.backfill_count_since_jump = 0
        self.sample_times = aligned_zeros(np.int64, _WINDOW_SIZE)
        """Oldest first. Until the window is full, the watermark is the time of the last event."""
        self.sample_users = aligned_zeros(USER, _WINDOW_SIZE)
        self.last_active_ms = per_user(np.int64)

    @kernel
    def forget(self, users: np.ndarray) -> None:
        for user in users:
            replace_user(self.sample_users, user, 0)

    @kernel
    def merge_user(self, user: int, visitor: int) -> None:
        self.last_active_ms[user] = max(self.last_active_ms[user], self.last_active_ms[visitor], self.time_ms)

    def find_idle_users(self, idle_days: float) -> np.ndarray:
        """Return the users idle for over `idle_days` in event time, or none until the window is full."""
        cutoff_ms = self.time_ms - idle_days * DAY_MS if self.sample_times[0] else 0
        return np.flatnonzero((self.last_active_ms > 0) & (self.last_active_ms < cutoff_ms))

    @kernel
    def assign_watermarks(self, events: np.ndarray) -> None:
        """Advance the watermark over `events`, and set each event's `watermark` and `is_backfill`."""
        for event in events:
            event.is_backfill = self._check_backfill(event.time)
            if not event.is_backfill:
                self._advance(event.user, event.time)
            event.watermark, self.last_active_ms[event.user] = self.time_ms, max(self.time_ms, event.time)

    @kernel
    def _check_backfill(self, time_ms: int) -> bool:
        """Return whether an event at `time_ms` is a backfill. If it completes a majority, rewind instead."""
        if not self.sample_times[0] or time_ms >= self.time_ms - BACKFILL_AGE_MS:
            return False
        predates_jump = time_ms < self.before_jump_ms - BACKFILL_AGE_MS
        opposing_count = self.live_count if predates_jump else self.live_count_since_jump
        if self.backfill_count_since_jump < opposing_count:
            self.backfill_count_since_jump += 1
            return True
        self.sample_times[:], self.sample_users[:] = 0, 0
        self.live_count += self.backfill_count_since_jump
        self.live_count_since_jump = self.live_count
        self.backfill_count_since_jump = self.before_jump_ms = 0
        return False

    @kernel
    def _advance(self, user: int, time_ms: int) -> None:
        """Update the watermark with a live event of `user` at `time_ms`."""
        self.live_count, self.live_count_since_jump = self.live_count + 1, self.live_count_since_jump + 1
        is_window_full, previous_ms = self.sample_times[0] > 0, self.time_ms
        confirmed_ms = min(self._record_sample(user, time_ms), self.time_ms)
        if not is_window_full:
            self.time_ms = self._compute_jump_target() if self.sample_times[0] else time_ms
        elif time_ms <= confirmed_ms + _MAX_TIME_JUMP_MS:
            self.time_ms = max(self.time_ms, time_ms)
        elif min(self.sample_times) > self.time_ms:
            self.time_ms = self._compute_jump_target()
        if self.time_ms > previous_ms + BACKFILL_AGE_MS:
            self.before_jump_ms = previous_ms
            self.live_count_since_jump, self.backfill_count_since_jump = _WINDOW_SIZE, 0

    @kernel
    def _compute_jump_target(self) -> int:
        """Return the earliest sample time, advanced in steps of at most `_MAX_TIME_JUMP_MS`."""
        target_ms = min(self.sample_times)
        for time_ms in self.sample_times:
            target_ms = max(target_ms, time_ms * (time_ms <= target_ms + _MAX_TIME_JUMP_MS))
        return target_ms

    @kernel
    def _record_sample(self, user: int, time_ms: int) -> int:
        """Add a sample of `user` at `time_ms`, and return the latest time among the other users' samples.

        It evicts the oldest sample, or the oldest of `user` if they have `_MAX_SAMPLES_PER_USER`.
        """
        user_sample_count = evicted_index = max_other_ms = 0
        for index in range(_WINDOW_SIZE - 1, -1, -1):
            if self.sample_users[index] == user:
                user_sample_count, evicted_index = user_sample_count + 1, index
            else:
                max_other_ms = max(max_other_ms, self.sample_times[index])
        start_index = evicted_index if user_sample_count >= _MAX_SAMPLES_PER_USER else 0
        for index in range(start_index, _WINDOW_SIZE - 1):
            self.sample_users[index] = self.sample_users[index + 1]
            self.sample_times[index] = self.sample_times[index + 1]
        self.sample_users[-1], self.sample_times[-1] = user, max(time_ms, 1)
        return max_other_ms
