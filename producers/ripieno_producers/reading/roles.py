"""Inference of column roles: which columns contain the user, the item, the time and the other fields."""

import re
from collections.abc import Callable

import polars as pl

from ripieno_common.errors import SourceError, quote_value
from ripieno_common.options import COLUMN_ROLES, LogOptions
from ripieno_common.tabular import cells, columns, times
from ripieno_producers.reading import heuristics
from ripieno_producers.reading.formats import field_paths
from ripieno_producers.reading.formats.tables import Table

ID_ROLES = ("user", "item")
TIME_NAME_PATTERN = re.compile(r"time|date|epoch|when|(ts|at|on|ed)$")
NON_EVENT_DATE_PATTERN = re.compile(r"birth|dob|release|publish|expir|signup|regist|joined")
"""Names of date columns that describe the user or the item, not the event."""
TYPE_NAME_PATTERN = re.compile(r"event|action|activity|behaviou?r|feedback|verb|kind")
ID_NAME_PATTERN = re.compile(r"(id|sku|code|asin|isbn|user|username)$")
"""Names that reliably denote ids. Others, such as `Item` or `Member`, may denote line numbers or flags."""

RoleColumns = dict[str, list[str]]
"""Column names by role. Only the user and the item may have several."""


def infer_roles(table: Table, options: LogOptions) -> RoleColumns:
    """Assign the columns of `table` to roles: by `options`, then by conventional name, then by value.

    Roles without a column are omitted. Raises `SourceError` if a required role has no column, or an inferred
    column is ambiguous or implausible.
    """
    frame = table.frame
    roles = {
        role: _resolve_column_option(frame, role, option_value)
        for role in COLUMN_ROLES
        if (option_value := getattr(options, f"{role}_col")) is not None
    }
    explicit_roles, inferred_roles = set(roles), [role for role in ID_ROLES if role not in roles]
    sample = heuristics.sample_rows(frame.drop(field_paths.ARRAY_INDEX_COLUMN, strict=False))
    # Assign partition columns last: a `date=2024-01-31` directory must not override a time in the files.
    assign_roles = _assign_roles_by_name if table.has_header else _assign_roles_by_position
    assign_roles(sample.drop(table.partition_columns, strict=False), roles)
    if table.partition_columns:
        roles = {role: names for role, names in roles.items() if names or role in explicit_roles}
        _assign_roles_by_name(
            sample.select(name for name in sample.columns if name in table.partition_columns), roles
        )

    for role in (*ID_ROLES, "rating") if options.min_rating is not None else ID_ROLES:
        if not roles.get(role):
            raise SourceError(
                f"Cannot infer the {role} column. The columns are {_format_column_choices(frame)}. "
                f"Choose one with --{role}-col, or pass --no-header if the first row is data."
            )
    if shared_columns := set(roles["user"]) & set(roles["item"]):
        raise SourceError(
            f"The column {quote_value(min(shared_columns))} cannot be both the user and the item."
        )
    for role in inferred_roles:
        _validate_inferred_role(sample, roles, role, table.has_header)
    if "user" in inferred_roles:
        roles["user"] += (
            priority_group[0]
            for priority_group in columns.group_by_priority(
                _list_unassigned_columns(sample, roles), columns.VISITOR_COLUMN_NAMES
            )
        )
    return {role: roles[role] for role in COLUMN_ROLES if roles.get(role)}


def build_time_column(frame: pl.DataFrame, name: str) -> pl.Series:
    """Return the column `name` of `frame`, joined with its counterpart if date and time are separate."""
    part_names = [
        columns.find_column(frame.columns, re.sub("time$|date$", suffix, columns.normalize_name(name)))
        for suffix in ("date", "time")
    ]
    date_name, time_name = part_names
    if date_name is None or time_name is None or date_name == time_name:
        return frame[name]
    # Spreadsheets store a time of day as a datetime on the day before their epoch.
    times_of_day = cells.parse_text(frame[time_name]).str.replace(r"^1899-12-3[01] ", "")
    if not heuristics.is_mostly_true(times_of_day.str.contains(rf"(?i)^{times.TIME_OF_DAY_PATTERN}$")):
        return frame[name]
    dates = cells.parse_text(frame[date_name]).str.replace(r"[ T]00:00:00(\.0+)?$", "")
    return (dates + " " + times_of_day.fill_null("00:00")).alias(date_name)


def _format_column_choices(frame: pl.DataFrame) -> str:
    return columns.format_names(field_paths.list_field_paths(frame.schema))


def _resolve_column_option(frame: pl.DataFrame, role: str, option_value: str) -> list[str]:
    """Return the columns that `option_value`, the value of `--ROLE-col`, selects. "none" selects none."""
    names = frame.columns
    if option_value.lower() in (columns.NO_COLUMN, "") and option_value not in names:
        return []
    matches = []
    for name in option_value.split(",") if role in ID_ROLES and option_value not in names else [option_value]:
        if (column := columns.find_column(names, name)) is None and not name.strip().isdecimal():
            raise SourceError(
                f"--{role}-col: there is no column {quote_value(name)}. "
                f"The columns are {_format_column_choices(frame)}."
            )
        matches.append(column or columns.resolve_column(names, name.strip(), f"--{role}-col"))
    return matches


def _list_unassigned_columns(sample: pl.DataFrame, roles: RoleColumns) -> list[str]:
    assigned_names = {name for names in roles.values() for name in names}
    return [
        name for name, dtype in sample.schema.items() if name not in assigned_names and not dtype.is_nested()
    ]


def _assign_roles_by_name(sample: pl.DataFrame, roles: RoleColumns) -> None:
    """Add the missing entries to `roles` in place, from the header names of `sample`."""
    for role in COLUMN_ROLES:
        if role in roles:
            continue
        unassigned_names = _list_unassigned_columns(sample, roles)
        if role == "time":
            matches = _find_time_columns(sample, unassigned_names)
        elif role == "type":
            matches = _find_type_columns(sample, unassigned_names)
        elif role == "id":
            # The `id` field of an array element is often a product id, not an event id.
            matches = columns.find_role_columns(
                (name for name in unassigned_names if not name.endswith(f"{columns.ARRAY_MARKER}.id")), role
            )
        else:
            matches = columns.find_role_columns(unassigned_names, role)
        roles[role] = matches[:1] if role == "quantity" else columns.require_unambiguous(matches, role)


def _find_time_columns(sample: pl.DataFrame, unassigned_names: list[str]) -> list[str]:
    """Return the best candidates for the time column, by name and then by value.

    Dates in an unknown format qualify too, so that they cause an error instead of being ignored.
    """
    candidates = [
        name for name in unassigned_names if not NON_EVENT_DATE_PATTERN.search(columns.normalize_name(name))
    ]
    keyword_matches = [name for name in candidates if TIME_NAME_PATTERN.search(columns.normalize_name(name))]
    return (
        columns.find_role_columns((name for name in unassigned_names if columns.ARRAY_MARKER in name), "time")
        or columns.find_role_columns(unassigned_names, "time")
        or [
            name
            for name in candidates
            if heuristics.has_dates(sample[name])
            or (name in keyword_matches and heuristics.has_unix_times(sample[name]))
        ]
        or [
            name
            for name in candidates
            if heuristics.has_date_like_values(sample[name], name in keyword_matches)
        ]
    )


def _find_type_columns(sample: pl.DataFrame, unassigned_names: list[str]) -> list[str]:
    """Return the best candidates for the event type column.

    Columns whose values look like event types have priority, since Segment's `type` is always `track`.
    """
    priority_groups = columns.group_by_priority(unassigned_names, columns.COLUMN_NAMES_BY_ROLE["type"])
    keyword_matches = [
        [name]
        for name in unassigned_names
        if TYPE_NAME_PATTERN.search(columns.normalize_name(name.rpartition(columns.ARRAY_MARKER)[2]))
    ]
    for priority_group in priority_groups + keyword_matches:
        if matches := [name for name in priority_group if heuristics.has_event_types(sample[name])]:
            return matches
    return next(iter(priority_groups), [])


def _assign_roles_by_position(sample: pl.DataFrame, roles: RoleColumns) -> None:
    """Add the missing entries to `roles` in place, for a `sample` without a header.

    The user and the item are the first two columns that are not dates or event types. A Unix time, a rating
    and a type are detected among the remaining columns.
    """

    def find_columns(predicate: Callable[[pl.Series], bool]) -> list[str]:
        return [name for name in _list_unassigned_columns(sample, roles) if predicate(sample[name])]

    if "time" not in roles and (
        date_columns := find_columns(heuristics.has_dates) or find_columns(heuristics.has_date_like_values)
    ):
        roles["time"] = columns.require_unambiguous(date_columns, "time")
    inferred_roles = [role for role in ID_ROLES if role not in roles]
    if len(_list_unassigned_columns(sample, roles)) > len(inferred_roles) and (
        type_columns := find_columns(heuristics.has_only_event_types)
    ):
        roles.setdefault("type", type_columns[-1:])
    roles.update(
        {
            role: [name]
            for role, name in zip(inferred_roles, _list_unassigned_columns(sample, roles), strict=False)
        }
    )
    if "time" not in roles and (remaining_names := _list_unassigned_columns(sample, roles)):
        matches = find_columns(heuristics.has_unix_times)
        if not matches and any(heuristics.has_unix_times(sample[roles[role][0]]) for role in inferred_roles):
            raise SourceError(
                "The source has no header, and one of the first two columns could be ids or times. "
                "Pass positions, as in --user-col 1 --item-col 2."
            )
        is_movielens = len(remaining_names) == 2 and find_columns(heuristics.has_numbers) == remaining_names
        is_movielens &= sample[remaining_names[-1]].n_unique() > 1 or len(sample) < heuristics.MIN_SAMPLE_ROWS
        roles["time"] = columns.require_unambiguous(matches, "time") or (
            remaining_names[-1:] if is_movielens else []
        )
    roles.setdefault("rating", find_columns(heuristics.has_ratings)[:1])
    roles.setdefault("type", find_columns(heuristics.has_event_types)[:1])


def _validate_inferred_role(sample: pl.DataFrame, roles: RoleColumns, role: str, has_header: bool) -> None:
    """Raise `SourceError` if the column inferred for `role` does not look like ids.

    A name that matches `ID_NAME_PATTERN` is trusted, unless it is the item's and another item column matches
    the pattern too.
    """
    (name,), other_names = roles[role], _list_unassigned_columns(sample, roles)
    if not has_header:
        other_names += roles.get("rating", [])
    elif ID_NAME_PATTERN.search(columns.normalize_name(name)):
        alternative_groups = (
            columns.group_by_priority(other_names, columns.COLUMN_NAMES_BY_ROLE[role])
            if role == "item"
            else []
        )
        other_names = [
            alternative
            for priority_group in alternative_groups
            for alternative in priority_group
            if ID_NAME_PATTERN.search(columns.normalize_name(alternative))
        ]
    if problem := heuristics.diagnose_id_column(
        sample[name], [sample[other_name] for other_name in other_names], role, has_header
    ):
        hint = f"Choose with --{role}-col" if has_header else "Pass positions with --user-col and --item-col"
        column_previews = (
            f"{column.name}: {cells.get_first_value(column)}"
            for column in sample
            if not column.dtype.is_nested()
        )
        raise SourceError(
            f"Column {quote_value(name) if has_header else name} {problem}, so it may not be the {role}. "
            f"{hint}. The columns are {columns.format_names(list(column_previews))}."
        )
