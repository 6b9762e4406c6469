"""The `Log` type: events and side data, read from a source or generated."""

from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import polars as pl

from ripieno_common.errors import quote_value
from ripieno_common.protocol.user_kinds import IMPORTED_USER, VISITOR_USER
from ripieno_common.tabular import columns

EVENT_SCHEMA = pl.Schema(
    {
        "user": pl.String,
        "item": pl.String,
        "ts": pl.Int64,
        "type": pl.String,
        "id": pl.String,
        "rating": pl.Float64,
    }
)


class Column(NamedTuple):
    """A source column that was assigned to a role."""

    name: str
    """The header name, or the 1-based position if there is no header."""
    sample: str | None
    """The first non-missing value."""


@dataclass(frozen=True)
class Log:
    """Events sorted by time, with ties in source order, and side data. Every event is valid for intake."""

    events: pl.DataFrame
    """See `EVENT_SCHEMA`. `ts` is in Unix milliseconds, and the last three columns may be null."""
    left_out: dict[str, int] = field(default_factory=dict)
    """Counts of skipped rows, by the first reason that applied."""
    items: pl.DataFrame | None = None
    users: pl.DataFrame | None = None
    timed: bool = True
    """Whether the source has a time column. If not, `ts` is the row index in seconds since 1970."""
    origin: str | None = None
    """Digest of the source files, by which `replay_log` recognizes them when read with other options."""
    unlimited: pl.DataFrame | None = None
    """The events before `LogOptions.limit` was applied, or None if there is no limit."""
    columns: dict[str, tuple[Column, ...]] = field(default_factory=dict)
    """The source columns of each role. Of several, the first non-null one was used in each row."""
    unused_columns: tuple[str, ...] = ()
    """Names of the source columns without a role."""
    notes: tuple[str, ...] = ()
    """Report lines about the side data."""
    is_shuffled: bool = False
    """Whether ties are in random order instead of source order."""
    user_kind: int = IMPORTED_USER
    """The kind of the user ids, as in `protocol.user_kinds`, except for `visitor_ids`."""
    visitor_ids: pl.Series = field(default_factory=lambda: pl.Series(dtype=pl.String))
    """The user ids that occur only in a fallback column of visitor ids."""

    def add_user_kinds(self, events: pl.DataFrame) -> pl.DataFrame:
        """Return `events`, which are rows of this log, with the column `user_kind`."""
        is_visitor = pl.col("user").is_in(self.visitor_ids.implode())
        return events.with_columns(user_kind=pl.when(is_visitor).then(VISITOR_USER).otherwise(self.user_kind))

    @property
    def span(self) -> tuple[datetime, datetime] | None:
        """The UTC times of the first and the last event, or None if the log is untimed or empty."""
        if not self.timed or self.events.is_empty():
            return None
        epoch, times = datetime.fromtimestamp(0, UTC), self.events["ts"]
        return epoch + timedelta(milliseconds=times[0]), epoch + timedelta(milliseconds=times[-1])

    def report(self, source: str) -> list[str]:
        """Return lines that summarize the column roles, time range and skipped rows of the log `source`."""
        lines = [f"Read {format_count(len(self.events), 'event')} from {source}."]
        for role, role_columns in self.columns.items():
            descriptions = (
                f"column {name if name.isdecimal() else quote_value(name)}, "
                + ("empty" if sample is None else f"such as {quote_value(sample)}")
                for name, sample in role_columns
            )
            lines.append(f"  {role:<9}{', or else '.join(descriptions)}")
        if self.unused_columns:
            lines.append(f"  not used {columns.format_names(self.unused_columns)}")
        if span := self.span:
            lines.append("Time range: {:%Y-%m-%d %H:%M:%S} to {:%Y-%m-%d %H:%M:%S} UTC.".format(*span))
        if self.is_shuffled:
            lines.append("Events with equal times or none are in random order.")
        elif not self.timed:
            lines.append("The log has no time column, so events are in source order.")
        lines += (
            f"Skipped {format_count(row_count, 'row')}: {reason}."
            for reason, row_count in self.left_out.items()
        )
        return [*lines, *self.notes]


def format_count(count: int, noun: str) -> str:
    """Return `count` and `noun`, pluralized if needed, as in `1,200 rows`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
