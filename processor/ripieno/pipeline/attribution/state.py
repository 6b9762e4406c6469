"""Last-touch attribution: an event is credited to the user's latest impression that contained its item."""

from bisect import insort
from collections.abc import Iterator
from copy import deepcopy
from itertools import islice, takewhile
from operator import attrgetter
from typing import ClassVar

from msgspec import Struct, field, json
from xxhash import xxh3_64_digest

from ripieno.pipeline.blocks.arms import Arm, ArmTotals
from ripieno.pipeline.blocks.entries import EventBatch, Impression
from ripieno.pipeline.ids.name_table import NameTable
from ripieno_common.protocol.limits import DAY_MS, MAX_TIME_MS, normalize_event_type

MAX_ARMS = 100
ARM_IDLE_DAYS = 30
"""At `MAX_ARMS`, an arm without impressions for this many days is evicted first, however frequent it was."""
MAX_USERS = 2_000_000
MAX_IMPRESSIONS_PER_USER = 1000
MAX_IMPRESSION_BYTES = 256 << 20
"""Memory budget for the open impressions of all users."""
MAX_TYPES, UNTYPED, OTHER_TYPES = 8, "untyped", "other"
ALLOWED_LATENESS_MS = 3_600_000
"""How long an impression is retained after its attribution window ends, for late events."""

_IMPRESSION_OVERHEAD_BYTES, _MAX_TYPE_BYTES = 200, 32
_MIN_CLEANUP_INTERVAL = 256
"""Minimum number of impressions between periodic cleanups."""
_TIMESTAMP_KEY = attrgetter("ts")

EventRow = tuple[str, str, str | None, int, float, float, Impression | None]
"""(user, item, event type, timestamp in ms, weight, value, impression or None)."""


class _ArmTable(NameTable):
    """Its names come from `_format_arm_name`."""

    CAPACITY: ClassVar[int] = MAX_ARMS


class _EventTypeTable(NameTable):
    CAPACITY: ClassVar[int] = MAX_TYPES


class _OpenImpression(Struct, array_like=True, gc=False):
    """An impression to which events with a timestamp from `ts` to `expires_ms` can be attributed."""

    arm_id: int
    ts: int
    expires_ms: int
    item_hashes: bytes
    """Concatenated 8-byte hashes of the item ids, so that unknown items need no vocabulary row."""
    is_clicked: bool = False


class _UserImpressions(Struct, array_like=True, gc=False):
    """One user's open impressions, and their totals by arm id."""

    last_impression_ms: int = 0
    impressions: list[_OpenImpression] = []
    """Sorted by ascending timestamp."""
    totals: dict[int, ArmTotals] = {}


def _format_arm_name(arm: Arm | Impression) -> str:
    return json.encode((arm.placement, arm.variant)).decode()


def iter_event_rows(events: EventBatch) -> Iterator[EventRow]:
    """Return an iterator over the columnar batch `events`, one `EventRow` per event."""
    numeric_columns = (column.tolist() for column in (events.ts, events.weight, events.value))
    return zip(events.user, events.item, events.type, *numeric_columns, events.impression, strict=True)


class AttributionState(Struct, dict=True, forbid_unknown_fields=True):
    """Open impressions and totals per user, and sums per arm. `users` is in LRU order of impressions."""

    users: dict[str, _UserImpressions] = {}
    arms: dict[int, Arm] = {}
    next_arm_id: int = 0
    arm_names: _ArmTable = field(default_factory=_ArmTable)
    event_types: _EventTypeTable = field(default_factory=_EventTypeTable)
    impression_bytes: int = 0
    cleanup_countdown: int = _MIN_CLEANUP_INTERVAL
    min_timestamp_ms: int = MAX_TIME_MS
    """Earliest impression timestamp since the last cleanup.

    The next cleanup uses it as the current time, so that one outlier timestamp cannot expire other users'
    impressions.
    """

    def __post_init__(self) -> None:
        self._arm_ids = {_format_arm_name(arm): arm_id for arm_id, arm in self.arms.items()}
        self._dirty_arm_ids: set[int] = set()
        self._skipped_count = 0
        self._users_by_type: dict[str, set[str]] = {name: set() for name in self.event_types.counts}
        """The users whose totals contain each of `event_types`, so that evicting a type scans no others."""
        for user, user_state in self.users.items():
            self._index_user_types(user, user_state)

    def process_rows(self, rows: Iterator[EventRow], max_events: int | None) -> int:
        """Record the impressions and attribute the interactions in `rows`.

        Stops after `max_events` interactions (at least 1), or at the end of `rows` if it is None. Returns the
        number of impressions that are not reported because their arm was rejected or displaced at `MAX_ARMS`.
        """
        users, self._skipped_count = self.users, 0
        for user, item, event_type, ts, weight, value, impression in rows:
            if impression is not None:
                self._record_impression(user, ts, impression)
                continue
            if user in users:
                self._attribute_event(user, xxh3_64_digest(item.encode()), event_type, ts, weight >= 0, value)
            if max_events is not None and not (max_events := max_events - 1):
                break
        return self._skipped_count

    def pop_changed_arms(self) -> dict[int, Arm | None]:
        """Return a copy of each arm changed since the last call, by arm id. An evicted arm maps to None."""
        if not self._dirty_arm_ids:
            return {}
        dirty_ids, self._dirty_arm_ids = self._dirty_arm_ids, set()
        return {arm_id: deepcopy(self.arms.get(arm_id)) for arm_id in sorted(dirty_ids)}

    def delete_user(self, user: str) -> None:
        """Delete the state of `user`. The arms' sums are anonymous and are retained."""
        if (user_state := self._pop_user(user)) is not None:
            self._close_impressions(user_state, len(user_state.impressions))

    def delete_idle_users(self, cutoff_ms: float) -> None:
        """Delete users in LRU order, up to the first whose last impression is at or after `cutoff_ms`."""
        for user in list(takewhile(lambda user: self.users[user].last_impression_ms < cutoff_ms, self.users)):
            self.delete_user(user)

    def merge_user(self, user: str, visitor: str) -> None:
        """Move the open impressions and totals of `visitor` to `user`, so that both count as one user."""
        if (visitor_state := self._pop_user(visitor)) is None:
            return
        user_state = self._touch_user(user, visitor_state.last_impression_ms)
        user_state.impressions = sorted(
            [*user_state.impressions, *visitor_state.impressions], key=_TIMESTAMP_KEY
        )
        self._close_impressions(
            user_state, len(user_state.impressions) - MAX_IMPRESSIONS_PER_USER, is_early=True
        )
        for arm_id, totals in visitor_state.totals.items():
            self._merge_user_totals(user_state, arm_id, totals)
        self._index_user_types(user, visitor_state)

    def _record_impression(self, user: str, ts: int, impression: Impression) -> None:
        """Open `impression` for `user` at `ts`, or count it as skipped if its arm is rejected."""
        if (arm_id := self._get_or_create_arm_id(impression, ts)) is None:
            self._skipped_count += 1
            return
        user_state = self._touch_user(user, ts)
        self._expire_impressions(user_state, ts)
        item_hashes = b"".join([xxh3_64_digest(item.encode()) for item in impression.items])
        insort(
            user_state.impressions,
            _OpenImpression(arm_id, ts, ts + impression.window_ms, item_hashes),
            key=_TIMESTAMP_KEY,
        )
        self.impression_bytes += _IMPRESSION_OVERHEAD_BYTES + len(item_hashes)
        self._close_impressions(
            user_state, len(user_state.impressions) - MAX_IMPRESSIONS_PER_USER, is_early=True
        )
        self._add_totals(user_state, arm_id, ArmTotals(impression_count=1))
        self.min_timestamp_ms = min(self.min_timestamp_ms, ts)
        self.cleanup_countdown -= 1
        if (
            not self.cleanup_countdown
            or self.impression_bytes > MAX_IMPRESSION_BYTES
            or len(self.users) > MAX_USERS
        ):
            self._run_cleanup()

    def _attribute_event(
        self,
        user: str,
        item_hash: bytes,
        event_type: str | None,
        ts: int,
        is_positive: bool,
        value: float,
    ) -> None:
        """Credit an event to the latest impression that contains its item and whose window covers `ts`.

        Only an impression's first event with `is_positive` counts as a click.
        """
        user_state = self.users[user]
        for impression in reversed(user_state.impressions):
            if impression.ts <= ts <= impression.expires_ms and item_hash in impression.item_hashes:
                if impression.arm_id in self.arms:
                    is_first_click = is_positive and not impression.is_clicked
                    impression.is_clicked |= is_positive
                    event_counts = {self._record_event_type(user, event_type): 1}
                    totals = ArmTotals(0, int(is_first_click), value, event_counts)
                    self._add_totals(user_state, impression.arm_id, totals)
                return

    def _add_totals(self, user_state: _UserImpressions, arm_id: int, totals: ArmTotals) -> None:
        """Add `totals` to the arm as a new user, then merge that user with the existing one, if any."""
        self.arms[arm_id].add_user(totals)
        self._merge_user_totals(user_state, arm_id, totals)

    def _merge_user_totals(self, user_state: _UserImpressions, arm_id: int, totals: ArmTotals) -> None:
        if arm_id in self.arms:
            self._dirty_arm_ids.add(arm_id)
            if (existing := user_state.totals.setdefault(arm_id, totals)) is not totals:
                self.arms[arm_id].merge_users(existing, totals)

    def _touch_user(self, user: str, ts: int) -> _UserImpressions:
        """Return the state of `user`, created if missing, and mark it as the most recently used."""
        user_state = self.users[user] = self.users.pop(user) if user in self.users else _UserImpressions()
        user_state.last_impression_ms = max(user_state.last_impression_ms, ts)
        return user_state

    def _pop_user(self, user: str) -> _UserImpressions | None:
        """Remove and return the state of `user`, or None if there is none."""
        for users in self._users_by_type.values():
            users.discard(user)
        return self.users.pop(user, None)

    def _index_user_types(self, user: str, user_state: _UserImpressions) -> None:
        """Add `user` to `_users_by_type` for each event type in the totals of `user_state`."""
        for totals in user_state.totals.values():
            for name in totals.event_counts:
                if name in self._users_by_type:
                    self._users_by_type[name].add(user)

    def _get_or_create_arm_id(self, impression: Impression, ts: int) -> int | None:
        """Count `impression` at `ts` for its arm, and return the arm's id, or None if it is rejected."""
        name, arms = _format_arm_name(impression), self.arms
        if name not in self._arm_ids and len(arms) == MAX_ARMS:
            oldest_arm = min(arms.values(), key=attrgetter("last_impression_time"))
            if oldest_arm.last_impression_time <= ts - ARM_IDLE_DAYS * DAY_MS:
                self.arm_names.remove_name(idle_name := _format_arm_name(oldest_arm))
                self._pop_arm(idle_name)
        if (evicted_name := self.arm_names.record_name(name)) is not None:
            self._skipped_count += self._pop_arm(evicted_name).sums.impression_count
        if (arm_id := self._arm_ids.get(name)) is None:
            if name not in self.arm_names:
                return None
            arm_id = self._arm_ids[name] = self.next_arm_id
            arms[arm_id], self.next_arm_id = Arm(impression.placement, impression.variant), arm_id + 1
        arms[arm_id].last_impression_time = max(arms[arm_id].last_impression_time, ts)
        return arm_id

    def _pop_arm(self, name: str) -> Arm:
        """Remove and return the arm `name`. The next cleanup deletes its users' totals."""
        self._dirty_arm_ids.add(arm_id := self._arm_ids.pop(name))
        return self.arms.pop(arm_id)

    def _record_event_type(self, user: str, event_type: str | None) -> str:
        """Count an attributed event of `event_type` by `user`, and return the label to report it under.

        Labels are limited in number and length to bound the size of the summary.
        """
        name = (
            normalize_event_type(event_type).encode()[:_MAX_TYPE_BYTES].decode(errors="ignore")
            if event_type
            else UNTYPED
        )
        if name == OTHER_TYPES or not name.isprintable():
            return OTHER_TYPES
        if (evicted_name := self.event_types.record_name(name)) is not None:
            self._merge_into_other_types(evicted_name)
        if name not in self.event_types:
            return OTHER_TYPES
        self._users_by_type.setdefault(name, set()).add(user)
        return name

    def _merge_into_other_types(self, name: str) -> None:
        """Move all counts of the evicted event type `name` to `OTHER_TYPES`."""
        for user in self._users_by_type.pop(name):
            for arm_id, totals in self.users[user].totals.items():
                if arm_id in self.arms:
                    self.arms[arm_id].merge_user_types(totals, name, OTHER_TYPES)
        for arm_id, arm in self.arms.items():
            if name in arm.sums.event_counts:
                arm.merge_types(name, OTHER_TYPES)
                self._dirty_arm_ids.add(arm_id)

    def _expire_impressions(self, user_state: _UserImpressions, now_ms: int) -> None:
        expired_count = 0
        while (
            expired_count < len(user_state.impressions)
            and user_state.impressions[expired_count].expires_ms + ALLOWED_LATENESS_MS < now_ms
        ):
            expired_count += 1
        self._close_impressions(user_state, expired_count)

    def _close_impressions(self, user_state: _UserImpressions, count: int, is_early: bool = False) -> None:
        """Drop the user's oldest `count` impressions. With `is_early`, count them as evicted."""
        if count <= 0:
            return
        for impression in user_state.impressions[:count]:
            self.impression_bytes -= _IMPRESSION_OVERHEAD_BYTES + len(impression.item_hashes)
            if is_early and impression.arm_id in self.arms:
                self.arms[impression.arm_id].evicted_count += 1
                self._dirty_arm_ids.add(impression.arm_id)
        del user_state.impressions[:count]

    def _run_cleanup(self) -> None:
        """Expire old impressions, and evict LRU users or their impressions down to 7/8 of an exceeded limit.

        This scans all users, so the periodic cleanup runs once per `len(users) // 4` impressions.
        """
        users = self.users
        is_over_byte_limit = self.impression_bytes > MAX_IMPRESSION_BYTES
        excess_user_count = len(users) - MAX_USERS * 7 // 8 if len(users) > MAX_USERS else 0
        for user_state in users.values():
            self._expire_impressions(user_state, self.min_timestamp_ms)
            if not user_state.totals.keys() <= self.arms.keys():
                user_state.totals = {
                    arm_id: totals for arm_id, totals in user_state.totals.items() if arm_id in self.arms
                }
        for user in list(islice(users, excess_user_count)):
            self._close_impressions(users[user], len(users[user].impressions), is_early=True)
            self._pop_user(user)
        for user_state in users.values() if is_over_byte_limit else ():
            if self.impression_bytes <= MAX_IMPRESSION_BYTES * 7 // 8:
                break
            self._close_impressions(user_state, len(user_state.impressions), is_early=True)
        self.min_timestamp_ms = MAX_TIME_MS
        self.cleanup_countdown = max(_MIN_CLEANUP_INTERVAL, len(users) // 4)
