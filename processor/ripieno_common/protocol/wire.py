"""Encoding of data frames as messages for the input topics.

Each encoder returns the string columns `key` and `value` (JSON). A row's message is independent of the other
rows.
"""

import polars as pl

from ripieno_common.protocol.limits import MIN_UNIX_TIME_MS
from ripieno_common.protocol.user_kinds import USER_KINDS_BY_NAME

ISO_8601_FORMAT = "%Y-%m-%dT%H:%M:%S%.3fZ"


def encode_events(events: pl.DataFrame) -> pl.DataFrame:
    """Encode `events` keyed by user. A null `type` or `id` is omitted from the value.

    If `events` has the column `user_kind`, a third column, `annotated_value`, is the value with that field.
    """
    optional_columns = [name for name in ("type", "id") if events[name].count()]
    value = _encode_json(events.select("user", "item", "ts", *optional_columns), "ts")
    for name in optional_columns:
        if events[name].has_nulls():
            value = value.str.replace(f',"{name}":null', "", literal=True)
    messages = pl.DataFrame({"key": events["user"], "value": value})
    if "user_kind" not in events.columns:
        return messages
    suffixes = {kind: f',"user_kind":"{name}"}}' for name, kind in USER_KINDS_BY_NAME.items()}
    suffix = events["user_kind"].replace_strict(suffixes, return_dtype=pl.String)
    return messages.with_columns(annotated_value=value.str.strip_suffix("}") + suffix)


def encode_items(items: pl.DataFrame) -> pl.DataFrame:
    """Encode `items` keyed by the `item` column, with all other columns in the value."""
    return pl.DataFrame({"key": items["item"], "value": _encode_json(items.drop("item"), "expires")})


def encode_users(users: pl.DataFrame) -> pl.DataFrame:
    """Encode `users` keyed by the `user` column, with all other columns in the value."""
    value = _encode_json(users.drop("user")) if users.width > 1 else pl.repeat("{}", len(users), eager=True)
    return pl.DataFrame({"key": users["user"], "value": value})


def _encode_json(frame: pl.DataFrame, time_column: str | None = None) -> pl.Series:
    value = frame.to_struct().struct.json_encode()
    # Intake would parse milliseconds before March 1973 as seconds, so encode those as ISO 8601.
    if time_column is not None and (is_ambiguous_time := frame[time_column] < MIN_UNIX_TIME_MS).any():
        iso_frame = frame.with_columns(
            pl.col(time_column).cast(pl.Datetime("ms")).dt.to_string(ISO_8601_FORMAT)
        )
        return _encode_json(iso_frame).zip_with(is_ambiguous_time.fill_null(False), value)
    return value
