"""Parsing of user and visitor id columns, and detection of an id that all guests share."""

import polars as pl

from ripieno_common.errors import SourceError, quote_value
from ripieno_common.tabular import cells, columns

GUEST_IDS = ["0", "-1", "guest", "Guest", "GUEST", "anonymous", "Anonymous", "unknown", "Unknown"]
MIN_GUEST_ROWS = 4
MIN_GUEST_FRACTION = 0.02
GUEST_ROW_RATIO = 2
"""A `GUEST_IDS` value with this many times the rows of the most active other user is considered shared."""
ZERO_ID_GUEST_ROW_RATIO = 5
"""The stricter ratio for the id 0 when the id 1 also occurs, since ids may be zero-based."""


def parse_user_ids(column: pl.Series, guest_id: str | int | None) -> pl.Series:
    """Parse `column` to user ids, with null for `guest_id` unless that is "none".

    If `guest_id` is None, raises `SourceError` when an id appears to be shared by all guests.
    """
    users = cells.parse_entity_ids(column)
    if guest_id is None:
        _reject_shared_guest_id(users)
    elif str(guest_id).lower() != columns.NO_COLUMN:
        return cells.mask_values(users, users.str.to_lowercase() == str(guest_id).strip().lower())
    return users


def parse_visitor_ids(column: pl.Series) -> pl.Series:
    """Parse `column` to visitor ids. Numeric ids get the column name as a prefix, to differ from user ids."""
    return cells.parse_entity_ids(column).str.replace(
        "^([0-9]+)$", f"{columns.normalize_name(column.name)}:${{1}}"
    )


def _reject_shared_guest_id(users: pl.Series) -> None:
    candidate_ids = users.filter(users.is_in(GUEST_IDS))
    if len(candidate_ids) < max(MIN_GUEST_ROWS, MIN_GUEST_FRACTION * len(users)):
        return
    guest_id = candidate_ids.mode().sort()[0]
    row_count, other_ids = int((candidate_ids == guest_id).sum()), users.filter(users != guest_id)
    max_other_row_count = max(other_ids.unique_counts(), default=0)
    if guest_id == "0" and (other_ids == "1").any():
        is_shared = row_count >= ZERO_ID_GUEST_ROW_RATIO * max_other_row_count
    else:
        is_shared = row_count >= GUEST_ROW_RATIO * max_other_row_count or row_count > len(other_ids)
    if is_shared:
        raise SourceError(
            f"The user {quote_value(guest_id)} in the column {quote_value(users.name)} has {row_count:,} of "
            f"{len(users):,} rows, so all guests may share this id. If so, pass --guest-id={guest_id}. "
            "If it is a single user, pass --guest-id=none."
        )
