"""Conversion of a table to a log. Each row becomes an event, or is counted under a skip reason."""

from dataclasses import replace

import polars as pl

from ripieno_common.errors import SourceError, quote_value
from ripieno_common.options import LogOptions
from ripieno_common.protocol.limits import (
    ALIAS_TYPE,
    FORGET_TYPE,
    MAX_CLOCK_LEAD_MS,
    MAX_NAME_LENGTH,
    normalize_event_type,
)
from ripieno_common.protocol.user_kinds import IMPORTED_USER, VISITOR_USER, infer_field_kinds
from ripieno_common.tabular import cells, columns, conditions, times
from ripieno_producers.reading import row_order, users
from ripieno_producers.reading.formats import field_paths
from ripieno_producers.reading.formats.tables import Table
from ripieno_producers.reading.log import EVENT_SCHEMA, Column, Log
from ripieno_producers.reading.roles import RoleColumns, build_time_column, infer_roles

UNTIMED_STEP_MS = 1000
MAX_UNPARSABLE_FRACTION = 0.1
"""A larger fraction of unparsable times or ratings indicates a wrong column or format, and is an error."""
TOLERATED_UNPARSABLE_ROWS = 2
"""Unparsable rows tolerated even in a small table, provided that they are less than half of it."""


class _RowFilter:
    """A mask of the rows to keep. Each dropped row is counted once, under the first reason that applies."""

    def __init__(self, row_count: int) -> None:
        self.keep_mask = pl.repeat(True, row_count, eager=True)
        self.drop_counts: dict[str, int] = {}

    def drop_rows(self, reason: str, mask: pl.Series) -> None:
        if count := int((mask := mask.fill_null(False) & self.keep_mask).sum()):
            self.drop_counts[reason] = self.drop_counts.get(reason, 0) + count
            self.keep_mask &= ~mask

    def drop_unparsable_rows(self, role: str, source: pl.Series, values: pl.Series, hint: str) -> None:
        """Drop the rows where `values`, parsed from the column `source` for `role`, is null.

        Raises a `SourceError` that ends with `hint` if too many non-missing cells are unparsable.
        """
        if values.has_nulls():
            self.drop_rows(f"no {role}", cells.parse_text(source).is_null())
            is_unparsable, row_count = values.is_null() & self.keep_mask, int(self.keep_mask.sum())
            if is_unparsable.sum() > max(
                MAX_UNPARSABLE_FRACTION * row_count, min(TOLERATED_UNPARSABLE_ROWS, (row_count - 1) // 2)
            ):
                raise SourceError(
                    f"The {role} {cells.format_example(source, is_unparsable)} cannot be parsed. {hint}"
                )
            self.drop_rows(f"unreadable {role}", is_unparsable)


def build_log(table: Table, options: LogOptions) -> Log:
    """Infer the column roles of `table`, then parse, filter and sort its rows according to `options`.

    Raises `SourceError` if an option is invalid, a column is missing, ambiguous or unparsable, or rows that
    times do not order are grouped by item.
    """
    if options.limit is not None and options.limit < 0:
        raise SourceError(f"--limit must not be negative, got {options.limit}.")
    row_order.check_row_order_option(options.row_order)
    table = replace(table, frame=field_paths.expand_paths(table.frame, options.requested_columns))
    roles = infer_roles(table, options)
    frame = cells.drop_empty_rows(table.frame, roles["item"][0])
    column_by_role = {
        role: build_time_column(frame, name) if role == "time" else frame[name]
        for role, (name, *_) in roles.items()
    }
    user_ids = users.parse_user_ids(column_by_role["user"], options.guest_id)
    if not user_ids.has_nulls():
        del roles["user"][1:]
    visitor_ids = [users.parse_visitor_ids(frame[name]) for name in roles["user"][1:]]
    events = pl.select(
        user=pl.coalesce(user_ids, *visitor_ids),
        item=pl.coalesce(cells.parse_entity_ids(frame[name]) for name in roles["item"]),
    )
    events = _add_event_columns(events, column_by_role, options)
    if "id" in column_by_role:
        events = _add_event_ids(events, frame, column_by_role["id"], options.id_col is None)
        if not events["id"].count():
            del roles["id"]

    row_filter = _RowFilter(len(frame))
    if table.origin is not None and table.has_header:
        row_filter.drop_rows(
            "totals", pl.int_range(len(frame), eager=True) >= len(cells.drop_totals_row(frame))
        )
        is_header = (events["user"] == column_by_role["user"].name) & (
            events["item"] == column_by_role["item"].name
        )
        row_filter.drop_rows("repeated header", is_header)
    row_filter.drop_rows("no user", events["user"].is_null())
    _apply_forget_requests(row_filter, events, frame, visitor_ids)
    row_filter.drop_rows("no item", events["item"].is_null())
    for condition in conditions.split_conditions(options.where):
        row_filter.drop_rows(
            f"not {quote_value(condition)}", ~conditions.evaluate_condition(frame, condition, options)
        )
    if "quantity" in column_by_role:
        row_filter.drop_rows("negative quantity", cells.is_negative(column_by_role["quantity"]))
    if "time" in column_by_role:
        hint = (
            "Pass its format, as in --time-format '%d/%m/%Y %H:%M', another --time-col, or --time-col none."
        )
        row_filter.drop_unparsable_rows("time", column_by_role["time"], events["ts"], hint)
    if options.min_rating is not None:
        row_filter.drop_unparsable_rows(
            "rating", column_by_role["rating"], events["rating"], "Choose another --rating-col."
        )
        row_filter.drop_rows(f"rating below {options.min_rating:g}", events["rating"] < options.min_rating)
    _drop_invalid_events(row_filter, events)

    events = events.filter(row_filter.keep_mask)
    if not events["ts"].is_sorted():
        events = events.sort("ts", maintain_order=True)
    time_column = column_by_role["time"].name if "time" in column_by_role else None
    if options.row_order == "shuffle":
        events = row_order.shuffle_ties(events, is_timed=time_column is not None)
    elif options.row_order is None:
        row_order.reject_item_grouping(events, time_column)
    user_kinds = [IMPORTED_USER if kind is None else kind for kind in infer_field_kinds(roles["user"])]
    role_columns = _describe_role_columns(frame, roles, column_by_role)
    used_names = {column.name for role in role_columns.values() for column in role}
    return Log(
        events[: options.limit],
        row_filter.drop_counts,
        timed="time" in column_by_role,
        origin=table.origin,
        unlimited=None if options.limit is None else events,
        columns=role_columns,
        unused_columns=tuple(
            name for name in field_paths.list_field_paths(frame.schema) if name not in used_names
        ),
        is_shuffled=options.row_order == "shuffle",
        user_kind=max(user_kinds),
        visitor_ids=_find_visitor_ids([user_ids, *visitor_ids], user_kinds),
    )


def _find_visitor_ids(id_columns: list[pl.Series], user_kinds: list[int]) -> pl.Series:
    """Return the ids that occur only in those `id_columns` whose entry in `user_kinds` marks visitors."""
    visitor_ids = other_ids = pl.Series(dtype=pl.String)
    for ids, kind in zip(id_columns, user_kinds, strict=True) if len(id_columns) > 1 else ():
        if kind == VISITOR_USER:
            visitor_ids = pl.concat([visitor_ids, ids.drop_nulls().unique()])
        else:
            other_ids = pl.concat([other_ids, ids.drop_nulls().unique()])
    return visitor_ids.filter(~visitor_ids.is_in(other_ids.implode()))


def _describe_role_columns(
    frame: pl.DataFrame, roles: RoleColumns, column_by_role: dict[str, pl.Series]
) -> dict[str, tuple[Column, ...]]:
    columns_by_role = {
        role: (column_by_role[role], *(frame[name] for name in names[1:])) for role, names in roles.items()
    }
    return {
        role: tuple(Column(column.name, cells.get_first_value(column)) for column in role_columns)
        for role, role_columns in columns_by_role.items()
    }


def _add_event_columns(
    events: pl.DataFrame, column_by_role: dict[str, pl.Series], options: LogOptions
) -> pl.DataFrame:
    """Extend `events` to `EVENT_SCHEMA`, with null for absent or unparsable values and for `id`."""
    return events.with_columns(
        ts=times.parse_event_times(column_by_role["time"], options)
        if "time" in column_by_role
        else pl.int_range(pl.len()) * UNTIMED_STEP_MS,
        type=cells.parse_event_types(column_by_role["type"]) if "type" in column_by_role else None,
        id=None,
        rating=cells.parse_numbers(column_by_role["rating"]) if "rating" in column_by_role else None,
    ).cast(EVENT_SCHEMA)


def _add_event_ids(
    events: pl.DataFrame, frame: pl.DataFrame, source: pl.Series, is_inferred: bool
) -> pl.DataFrame:
    """Return `events` with the `id` column parsed from `source`.

    If `is_inferred`, the column is ignored when it is unparsable or one id has several (user, item) pairs.
    It is then an order or a session, in which equal rows are repeated interactions, not duplicates.
    """
    try:
        ids = cells.parse_entity_ids(source)
    except SourceError:
        if is_inferred:
            return events
        raise
    if field_paths.ARRAY_INDEX_COLUMN in frame.columns and columns.ARRAY_MARKER not in source.name:
        # Append the array index as a mapped topic does, so that both deduplicate the same events.
        array_indices = frame[field_paths.ARRAY_INDEX_COLUMN].fill_null(0)
        ids = ids.zip_with(array_indices == 0, ids + "#" + array_indices.cast(pl.String))
    events_with_ids = events.with_columns(id=ids)
    if not is_inferred:
        return events_with_ids
    non_null_events = events_with_ids.drop_nulls("id")
    distinct_count = non_null_events["id"].n_unique()
    return (
        events_with_ids
        if distinct_count == len(non_null_events)
        or distinct_count == non_null_events.n_unique(["id", "user", "item"])
        else events
    )


def _drop_invalid_events(row_filter: _RowFilter, events: pl.DataFrame) -> None:
    """Drop the events that intake would reject for their time or for the length of a field."""
    row_filter.drop_rows("time before 1970", events["ts"] < 0)
    row_filter.drop_rows("time in the future", events["ts"] > times.get_current_time_ms() + MAX_CLOCK_LEAD_MS)
    for name in ("user", "item", "type", "id"):
        if (events[name].str.len_bytes() > MAX_NAME_LENGTH).any():
            row_filter.drop_rows(
                f"{name} over {MAX_NAME_LENGTH} characters", events[name].str.len_chars() > MAX_NAME_LENGTH
            )


def _apply_forget_requests(
    row_filter: _RowFilter, events: pl.DataFrame, frame: pl.DataFrame, visitor_ids: list[pl.Series]
) -> None:
    """Drop `forget` and `alias` rows, and the rows of each forgotten user up to the time of the request.

    The user's aliases and visitor ids are included, so that an export of the events topic does not restore
    erased data.
    """
    event_types = events["type"].drop_nulls().unique()
    forget_types, alias_types = (
        [event_type for event_type in event_types if normalize_event_type(event_type) == expected_type]
        for expected_type in (FORGET_TYPE, ALIAS_TYPE)
    )
    if not forget_types and not alias_types:
        return
    row_filter.drop_rows("forget or alias", events["type"].is_in(forget_types + alias_types))
    erasures = (
        events.filter(events["type"].is_in(forget_types))
        .group_by("user")
        .agg(erasure_ms=pl.col("ts").fill_null(times.get_current_time_ms()).max())
    )
    links = [events.with_columns(previous=visitor_column) for visitor_column in visitor_ids]
    if (previous := columns.find_column(frame.columns, "previous")) is not None:
        links.append(
            events.with_columns(previous=cells.parse_entity_ids(frame[previous])).filter(
                events["type"].is_in(alias_types)
            )
        )
    linked_erasures = (
        link.join(erasures, on="user").filter(pl.col("ts").fill_null(0) <= pl.col("erasure_ms"))
        for link in links
    )
    erasures = pl.concat(
        [erasures, *(link.select(user="previous", erasure_ms="erasure_ms") for link in linked_erasures)]
    )
    erasure_times = events.join(
        erasures.group_by("user").max(), on="user", how="left", maintain_order="left"
    )["erasure_ms"]
    row_filter.drop_rows("user forgotten later", events["ts"] <= erasure_times)
