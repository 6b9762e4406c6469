"""What the source of an event says about its user id, which decides whether an `alias` may merge that id."""

import re
from collections.abc import Collection, Sequence

from ripieno_common.protocol.limits import DAY_MS

# The values of `InputEvent.user_kind`. They are stored in blocks and snapshots.
VISITOR_USER = 0
"""The id is a visitor's, or is in live traffic that does not say."""
LATE_USER = 1
"""The source does not say, and sent the event over `MAX_LIVE_DELAY_MS` after it happened."""
IMPORTED_USER = 2
"""The id is from a log's user column, which may hold both accounts and visitors."""
ACCOUNT_USER = 3

USER_KINDS_BY_NAME = {"visitor": VISITOR_USER, "imported": IMPORTED_USER, "account": ACCOUNT_USER}
"""By the value of a message's `user_kind` field."""
MAX_LIVE_DELAY_MS = 2 * DAY_MS

_FIELD_NAME_PATTERN = re.compile(
    r"(visitor|anon|session|cookie|pseudo|device|guest)|customer|cust_?id|account|member|household|buyer|mail",
    re.IGNORECASE,
)
"""Words in the names of id fields. The group matches those for visitors, and the rest are for accounts."""


def get_default_kind(event_ms: int, record_ms: int) -> int:
    """Return the user kind of an event at `event_ms`, sent at `record_ms` by a source that gives none."""
    return LATE_USER if record_ms - event_ms > MAX_LIVE_DELAY_MS else VISITOR_USER


def infer_field_kinds(names: Sequence[str], visitor_names: Collection[str] = ()) -> list[int | None]:
    """Return the kind of the ids in each field that a source takes its user from, or None if unknown.

    The last telling word of a field's name decides. A field that has none holds accounts if the source falls
    back from it to a field of visitors.

    Args:
        names: The column names or field paths, in priority order.
        visitor_names: Fields that are known to hold visitor ids, whatever their names.
    """
    kinds: list[int | None] = []
    for name in reversed(names):
        visitor_words = _FIELD_NAME_PATTERN.findall(name)
        if name in visitor_names or any(visitor_words[-1:]):
            kinds.append(VISITOR_USER)
        else:
            kinds.append(ACCOUNT_USER if visitor_words or VISITOR_USER in kinds else None)
    return kinds[::-1]
