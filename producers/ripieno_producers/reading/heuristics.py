"""Heuristics that infer a column's role from its values.

The `has_*` predicates test the majority of a column's non-missing values, unless stated otherwise.
"""

import polars as pl

from ripieno_common.options import DEFAULT_LOG_OPTIONS
from ripieno_common.tabular import cells, times
from ripieno_producers.reading.log import format_count

SAMPLE_SLICE_COUNT = 10
SAMPLE_SLICE_ROWS = 100
MIN_SAMPLE_ROWS = 5
"""Minimum row count for inferring a pattern."""
MAX_LOW_CARDINALITY = 4
"""Well below `SAMPLE_SLICE_COUNT`, since each slice may contain only one user."""
HIGH_MATCH_FRACTION = 0.9
MAX_RATING = 100
MAX_STARS = 10
MAX_EVENT_TYPES = 50
LINE_NUMBER_STEPS = (1, 10)
"""Order lines are numbered 1, 2, 3 or 10, 20, 30."""
FRACTION_PATTERN = r"^[-+]?[0-9]{1,3}[.,][0-9]*[1-9][0-9]*$"
WORDS_PATTERN = r"^\p{L}[\p{L} _-]*$"
YEAR_PATTERN = r"(^|[^0-9])(19|20)[0-9]{2}([^0-9]|$)"
_EVENT_VERB_PATTERN = (
    "(page|detail)?view|pv|click|impression|visit|open|search|purchase|buy|bought|order|transaction|checkout"
    "|(addto)?(cart|basket|wishlist)|add|remove|(dis|un)?like|love|fav|favou?rite|bookmark|collect|save|follow"
    "|share|comment|review|rate|rating|star|read|play|listen|watch|skip|download|install|forget|alias"
)
EVENT_TYPE_PATTERN = rf"(?i)^([a-z]+[ _-]){{0,2}}({_EVENT_VERB_PATTERN})(s|e?d)?([ _-][a-z]+){{0,2}}\.?$"


def sample_rows(frame: pl.DataFrame) -> pl.DataFrame:
    """Return evenly spaced slices of `frame`, since its first rows may all belong to one user."""
    if len(frame) <= SAMPLE_SLICE_COUNT * SAMPLE_SLICE_ROWS:
        return frame
    starts = (slice_index * len(frame) // SAMPLE_SLICE_COUNT for slice_index in range(SAMPLE_SLICE_COUNT))
    return pl.concat([frame.slice(start, SAMPLE_SLICE_ROWS) for start in starts], rechunk=True)


def is_mostly_true(mask: pl.Series, min_fraction: float = 0.5) -> bool:
    """Return whether more than `min_fraction` of the non-null values of `mask` are true."""
    return mask.sum() > min_fraction * mask.count()


def has_numbers(column: pl.Series) -> bool:
    return is_mostly_true(cells.parse_numbers(_get_text_values(column)).is_not_null())


def has_ratings(column: pl.Series) -> bool:
    return is_mostly_true(
        (cells.parse_numbers(_get_text_values(column)).abs() <= MAX_RATING).fill_null(False)
    )


def has_dates(column: pl.Series) -> bool:
    return column.dtype in (pl.Date, pl.Datetime) or is_mostly_true(
        times.is_datetime_text(_get_text_values(column))
    )


def has_date_like_values(column: pl.Series, has_time_name: bool = False) -> bool:
    """Return whether most values of `column` contain a year and a time of day, in any format.

    If `has_time_name`, a year and any second number suffice.
    """
    values = _get_text_values(column)
    has_time_part = values.str.contains("[0-9][^0-9]+[0-9]" if has_time_name else "[0-9]:[0-5][0-9]")
    return is_mostly_true(
        has_time_part & values.str.contains(YEAR_PATTERN) & values.str.contains(r"^[^{\[]{1,60}$")
    )


def has_unix_times(column: pl.Series) -> bool:
    """Return whether most values of `column` are numeric times between 1990 and now."""
    times_ms = times.parse_times_ms(cells.parse_numbers(_get_text_values(column)), DEFAULT_LOG_OPTIONS)
    return is_mostly_true(
        times_ms.is_between(times.MIN_PLAUSIBLE_TIME_MS, times.get_current_time_ms()).fill_null(False)
    )


def has_event_types(column: pl.Series, min_fraction: float = 0.25) -> bool:
    """Return whether `column` has few distinct values, and over `min_fraction` look like event types."""
    values = _get_text_values(column)
    return values.n_unique() <= MAX_EVENT_TYPES and is_mostly_true(
        values.str.contains(EVENT_TYPE_PATTERN), min_fraction
    )


def has_only_event_types(column: pl.Series) -> bool:
    """Return whether `column` has at least `MIN_SAMPLE_ROWS` rows, and nearly all look like event types."""
    return len(column) >= MIN_SAMPLE_ROWS and has_event_types(column, HIGH_MATCH_FRACTION)


def diagnose_id_column(
    column: pl.Series, other_columns: list[pl.Series], role: str, has_header: bool
) -> str | None:
    """Return why `column` is unlikely to contain ids, as a phrase for an error message, or None.

    Args:
        column: A sample of the column inferred for `role`.
        other_columns: Samples of the alternative columns.
        role: "user" or "item".
        has_header: If true, `column` is accepted unless one of `other_columns` could contain ids.
    """
    alternative_cardinalities = [
        alternative.n_unique()
        for alternative in map(_get_text_values, other_columns)
        if _can_be_ids(alternative)
    ]
    if has_header and not alternative_cardinalities:
        return None
    cardinality = (values := _get_text_values(column)).n_unique()
    if is_mostly_true(values.str.contains(FRACTION_PATTERN)):
        return "contains fractions, like a latitude or a price"
    if len(values) < MIN_SAMPLE_ROWS:
        return None
    numbers = values.cast(pl.Int64, strict=False)
    steps = numbers.diff().fill_null(0)[1:]
    # Row numbers of a filtered table increase with gaps. So do a user's sorted items, so that pattern counts
    # only for the user role.
    is_sequential = is_mostly_true(steps == 1, HIGH_MATCH_FRACTION) or (role == "user" and (steps > 0).all())
    if is_sequential and cardinality > len(values) / 2:
        return (
            "looks like row numbers"
            if not has_header
            or any(1 < alternative < cardinality for alternative in alternative_cardinalities)
            else None
        )
    if max(alternative_cardinalities, default=0) <= cardinality:
        return None
    if any(
        is_mostly_true((numbers[1:] == step).fill_null(False) | (steps == step), HIGH_MATCH_FRACTION)
        for step in LINE_NUMBER_STEPS
    ):
        return "looks like order line numbers"
    if cardinality > len(values) / 2:
        return None
    if role == "item" and not has_header and _has_star_ratings(values):
        return "contains only small numbers, like ratings"
    is_large_sample = len(values) >= SAMPLE_SLICE_ROWS
    is_low_cardinality = cardinality <= (MAX_LOW_CARDINALITY if is_large_sample or not has_header else 2)
    if is_low_cardinality and (
        values.str.contains(WORDS_PATTERN).all() or (is_large_sample and not has_header)
    ):
        return f"contains only {format_count(cardinality, 'distinct value')}"
    return None


def _has_star_ratings(values: pl.Series) -> bool:
    return bool(cells.parse_numbers(values).is_between(0, MAX_STARS).fill_null(False).all())


def _can_be_ids(values: pl.Series) -> bool:
    return not (
        _has_star_ratings(values)
        or is_mostly_true(values.str.contains(FRACTION_PATTERN))
        or has_dates(values)
    )


def _get_text_values(column: pl.Series) -> pl.Series:
    is_readable = column.dtype not in (pl.Binary, pl.Object, pl.Duration)
    return cells.parse_text(column).drop_nulls() if is_readable else pl.Series(dtype=pl.String)
