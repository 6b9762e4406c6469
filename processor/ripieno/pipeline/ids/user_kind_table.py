"""The kind of each user id, which protects customers from being merged as visitors."""

import re

import numpy as np
from msgspec import Struct, field

from ripieno_common.protocol.limits import DAY_MS
from ripieno_common.protocol.user_kinds import ACCOUNT_USER, LATE_USER, VISITOR_USER

MAX_LATE_VISITOR_IDLE_MS = 30 * DAY_MS
"""Replayed traffic has logins too, so a `LATE_USER` is a visitor until it is idle for this long."""
_VISITOR_ID_PATTERN = re.compile(r"(anon|anonymous|visitor|guest|session|cookie)[-_:.0-9]", re.IGNORECASE)


class UserKindTable(Struct, forbid_unknown_fields=True):
    """By user index, the `user_kind` of the user's last event. `ACCOUNT_USER` is never overwritten."""

    kinds: bytearray = field(default_factory=lambda: bytearray(1))

    def reserve_rows(self, row_count: int) -> None:
        """Extend the table to `row_count` rows."""
        self.kinds += bytes(max(0, row_count - len(self.kinds)))

    def record_events(self, rows: np.ndarray, event_kinds: np.ndarray) -> None:
        """Record events in order, given their user indices `rows` and their `event_kinds`."""
        kinds = np.frombuffer(self.kinds, np.uint8)
        account_rows = rows[np.maximum(kinds[rows], event_kinds) == ACCOUNT_USER]
        kinds[rows] = event_kinds
        kinds[account_rows] = ACCOUNT_USER

    def is_visitor(self, user_id: str, row: int, idle_ms: int) -> bool:
        """Return whether an alias may merge `user_id`, at index `row`, after `idle_ms` without an event."""
        return (
            self.kinds[row] == VISITOR_USER
            or (self.kinds[row] == LATE_USER and idle_ms <= MAX_LATE_VISITOR_IDLE_MS)
            or _VISITOR_ID_PATTERN.match(user_id) is not None
        )

    def clear_rows(self, rows: list[int]) -> None:
        for row in rows:
            self.kinds[row] = VISITOR_USER
