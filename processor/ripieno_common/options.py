"""Options for reading a log. This module does not import Polars, so that the CLI starts quickly."""

from dataclasses import dataclass
from pathlib import Path

COLUMN_ROLES = ("user", "item", "time", "type", "rating", "id", "quantity")


@dataclass(frozen=True, kw_only=True)
class LogOptions:
    """Options that override what the readers infer from a source. See docs/files.md.

    Each `*_col` is a column name, a 1-based position, a field path or "none". `user_col` and `item_col` may
    list several comma-separated columns, of which the first non-null one is used in each row.
    """

    user_col: str | None = None
    item_col: str | None = None
    time_col: str | None = None
    type_col: str | None = None
    rating_col: str | None = None
    id_col: str | None = None
    quantity_col: str | None = None
    """Rows with a negative quantity are product returns, and are skipped."""
    guest_id: str | int | None = None
    """The user id that all guests share, such as 0, or "none" if every id is a single user."""
    min_rating: float | None = None
    where: tuple[str, ...] = ()
    """Conditions that a row must all satisfy, such as `Quantity>0` or `StockCode!=POST,DOT`."""
    limit: int | None = None
    """Maximum event count. The earliest events are kept."""
    items: str | Path | None = None
    users: str | Path | None = None
    time_format: str | None = None
    """A strftime pattern, or `seconds` or `milliseconds` for Unix time."""
    day_first: bool | None = None
    timezone: str | None = None
    """IANA time zone of times without an offset. Defaults to UTC."""
    encoding: str | None = None
    sheet: str | None = None
    header: bool | None = None
    """Whether the log's first row is a header. None means infer."""
    row_order: str | None = None
    """`keep` or `shuffle`, for rows with equal times or none. None keeps it, unless it is grouped by item."""

    @property
    def requested_columns(self) -> list[str]:
        """The value of every `*_col` option that is set, both unsplit and split at commas."""
        option_values = (getattr(self, f"{role}_col") for role in COLUMN_ROLES)
        return [name.strip() for names in option_values if names for name in (names, *names.split(","))]


DEFAULT_LOG_OPTIONS = LogOptions()
