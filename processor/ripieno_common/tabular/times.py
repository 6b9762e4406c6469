"""Parsing of time columns in common formats to Unix milliseconds."""

import re
import time
from contextlib import suppress
from datetime import date

import polars as pl

from ripieno_common.errors import SourceError, quote_value
from ripieno_common.options import LogOptions
from ripieno_common.protocol.limits import DAY_MS, MIN_UNIX_TIME_MS, MIN_UNIX_TIME_NS, MIN_UNIX_TIME_US
from ripieno_common.tabular import cells

MS_PER_UNIT = {"seconds": 1000, "milliseconds": 1}
SERIAL_DATE_1970 = 25_569
SERIAL_DATE_1980 = 29_221
SERIAL_DATE_2100 = 73_051
"""Spreadsheet serial dates (days since 1899-12-30) of 1 January of each year."""
OUTLIER_FRACTION = 0.01
"""Fraction ignored at each end of a numeric column, so that outliers do not affect format inference."""
MIN_PLAUSIBLE_FRACTION = 0.1
"""Unless a larger fraction of times is plausible, small numbers are kept as a relative clock."""
MAX_ROUNDED_FRACTION = 0.9
"""A column is rejected if a larger fraction of its times looks rounded. Fewer can be coincidence."""
SAMPLE_ROWS = 1000
EPOCH = date(1970, 1, 1)
MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
COMPACT_FORMATS = {8: "%Y%m%d", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
"""Formats of all-digit dates, by digit count."""

_MONTH_PATTERN = rf"(?:{'|'.join(MONTHS)})[a-z]*\.?"
_DAY_PATTERN = r"[0-9]{1,2}(?:st|nd|rd|th|\.)?"
_YEAR_PATTERN = r"(?:[0-9]{4}|[0-9]{2})"
_DATE_PATTERN = (
    r"[0-9]{4}[-/.][0-9]{1,2}[-/.][0-9]{1,2}"
    rf"|[0-9]{{1,2}}[/.][0-9]{{1,2}}[/.]{_YEAR_PATTERN}|[0-9]{{1,2}}-[0-9]{{1,2}}-[0-9]{{4}}"
    rf"|{_DAY_PATTERN}[-/ ]?{_MONTH_PATTERN}[-/, ]*{_YEAR_PATTERN}"
    rf"|{_MONTH_PATTERN}[- ]{_DAY_PATTERN}[-, ]+{_YEAR_PATTERN}"
)
TIME_OF_DAY_PATTERN = (
    r"(?<hour>[01]?[0-9]|2[0-3])[:.](?<minute>[0-5][0-9])(?:[:.](?<second>[0-5][0-9](?:[.,][0-9]+)?))?"
    r" ?(?<meridiem>[ap]m)? ?"
    r"(?<zone>(?:z|utc|gmt)?(?:(?<sign>[-+])(?<zone_hours>[0-9]{2}):?(?<zone_minutes>[0-9]{2})?)?)"
)
DATETIME_PATTERN = (
    rf"(?i)^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?(?<date>{_DATE_PATTERN})"
    rf"(?:(?:[t_:, ]+| at ){TIME_OF_DAY_PATTERN})?$"
)
FORMAT_REWRITES = {
    # Go and JavaScript name the zone after its offset.
    r"([-+][0-9]{4}) (?:[a-z]{3,5}|[-+][0-9]{2,4}|\(.*\))(?: m=.*)?$": "${1}",
    # C's `ctime`, Ruby and Twitter put the year last.
    rf"^(?:[a-z]{{3}} )?({_MONTH_PATTERN}) +([0-9]{{1,2}}) ([0-9]+:.*) ([0-9]{{4}})$": "${1} ${2} ${4} ${3}",
    r"^([0-9]{4}-[0-9]{2}-[0-9]{2}[ t][0-9]{2})$": "${1}:00",
    r"^([0-9]{4})([0-9]{2})([0-9]{2})t([0-9]{2})([0-9]{2})([0-9]{2})": "${1}-${2}-${3} ${4}:${5}:${6}",
}
"""Regex replacements that convert other lower-case formats to ones that `DATETIME_PATTERN` matches."""
ROUNDED_TIME_PATTERN = r"^\s*[0-9]([.,][0-9]{1,6})?[eE]\+?(09|9|1[0-9])\s*$"
"""A Unix time that a spreadsheet has rounded to scientific notation, such as `1.70674E+12`."""
MIN_PLAUSIBLE_TIME_MS = 631_152_000_000
"""The start of 1990."""


def get_current_time_ms() -> int:
    return time.time_ns() // 1_000_000


def parse_event_times(column: pl.Series, options: LogOptions) -> pl.Series:
    """Parse `column` like `parse_times_ms`, with additional checks for event times.

    In a column of plausible times, a value from 1970 to March 1973, such as `0` or `93`, becomes null unless
    `options.time_format` is a unit. Raises `SourceError` if the times were saved as rounded numbers.
    """
    sample = column.head(SAMPLE_ROWS).drop_nulls()
    if column.dtype == pl.Float32:
        is_rounded = sample >= cells.MAX_EXACT_FLOAT32
    else:
        text_sample = sample if column.dtype == pl.String else pl.Series(dtype=pl.String)
        is_rounded = text_sample.str.contains(ROUNDED_TIME_PATTERN)
    if is_rounded.sum() > MAX_ROUNDED_FRACTION * len(sample):
        raise SourceError(
            f"The time {cells.format_example(sample, is_rounded)} was saved as a rounded number, so the "
            "event order is lost. Export the column again as text or integers, or pass --time-col none."
        )
    times_ms = parse_times_ms(column, options)
    if (
        options.time_format in MS_PER_UNIT
        or not (is_too_early := times_ms.is_between(0, MIN_UNIX_TIME_MS, "left")).any()
    ):
        return times_ms
    return (
        cells.mask_values(times_ms, is_too_early)
        if (times_ms >= MIN_PLAUSIBLE_TIME_MS).sum() > MIN_PLAUSIBLE_FRACTION * times_ms.count()
        else times_ms
    )


def is_datetime_text(column: pl.Series) -> pl.Series:
    """Return a mask of the values in the string `column` that match a known date format."""
    return _normalize_formats(column.str.to_lowercase()).str.contains(DATETIME_PATTERN)


def parse_times_ms(column: pl.Series, options: LogOptions, is_past_only: bool = True) -> pl.Series:
    """Parse `column` to Unix milliseconds, with null for unparsable values.

    The format is `options.time_format`, or else inferred. If `is_past_only`, numbers are not interpreted as
    spreadsheet serial dates when those would be in the future. Raises `SourceError` for an invalid format or
    time zone, or an ambiguous day/month order.
    """
    if column.dtype in (pl.Date, pl.Datetime):
        return _convert_datetimes(column, options)
    if options.time_format in MS_PER_UNIT:
        return (
            (cells.parse_numbers(column) * MS_PER_UNIT[options.time_format])
            .round()
            .cast(pl.Int64, strict=False)
        )
    if options.time_format is not None:
        text, pattern = cells.parse_text(column), options.time_format
        if re.search("%-?[HIkl]", pattern) and not re.search("%-?M", pattern):
            text, pattern = text + " 00", pattern + " %M"  # Polars rejects an hour without minutes.
        try:
            parsed = text.str.to_datetime(pattern, time_unit="ms", strict=False)
        except pl.exceptions.PolarsError:
            raise SourceError(
                f"--time-format: {quote_value(options.time_format)} is not a valid strftime pattern."
            ) from None
        return _convert_datetimes(parsed, options)

    number = (
        column.cast(pl.Float64, strict=False) if column.dtype == pl.String else cells.parse_numbers(column)
    )
    if number.null_count() == column.null_count():
        return _parse_numeric_times(number, options, is_past_only)
    result = _parse_text_times(text := cells.parse_text(column), options)
    if result.null_count() > text.null_count():
        unparsed_numbers = cells.parse_numbers(cells.mask_values(text, result.is_not_null()))
        result = result.fill_null(_parse_numeric_times(unparsed_numbers, options, is_past_only))
    return result


def _convert_datetimes(column: pl.Series, options: LogOptions) -> pl.Series:
    """Convert a date or datetime `column` to Unix milliseconds. Naive values are in `options.timezone`."""
    if getattr(column.dtype, "time_zone", None) is None and options.timezone is not None:
        try:
            column = column.cast(pl.Datetime("ms")).dt.replace_time_zone(
                options.timezone, ambiguous="earliest", non_existent="null"
            )
        except pl.exceptions.PolarsError:
            raise SourceError(
                f"--timezone: {quote_value(options.timezone)} is not an IANA zone such as Europe/Lisbon."
            ) from None
    return column.dt.epoch("ms")


def _convert_local_times(local_ms: pl.Series, options: LogOptions) -> pl.Series:
    return _convert_datetimes(local_ms.cast(pl.Datetime("ms")), options)


def _parse_numeric_times(number: pl.Series, options: LogOptions, is_past_only: bool) -> pl.Series:
    """Parse serial dates or compact dates (20240131) if nearly all values fit, and otherwise Unix times."""
    number = cells.mask_values(number, ~number.is_finite())
    if number.null_count() == len(number):
        return number.cast(pl.Int64)
    low, high = (
        float(number.quantile(quantile) or 0) for quantile in (OUTLIER_FRACTION, 1 - OUTLIER_FRACTION)
    )
    if low >= SERIAL_DATE_1980 and high <= (
        SERIAL_DATE_1970 + get_current_time_ms() / DAY_MS + 1 if is_past_only else SERIAL_DATE_2100
    ):
        seconds = ((number - SERIAL_DATE_1970) * (DAY_MS / 1000)).round()
        return _convert_local_times((seconds * 1000).cast(pl.Int64, strict=False), options)
    digit_count = len(str(int(high)))
    if (
        digit_count in COMPACT_FORMATS
        and low >= 1970 * 10 ** (digit_count - 4)
        and high < 2100 * 10 ** (digit_count - 4)
    ):
        digit_strings = number.cast(pl.Int64, strict=False).cast(pl.String)
        parsed = digit_strings.str.to_datetime(COMPACT_FORMATS[digit_count], time_unit="ms", strict=False)
        if parsed.count() >= (1 - OUTLIER_FRACTION) * number.count():
            return _convert_datetimes(parsed, options)
    value = pl.lit(number)
    scaled = (
        pl.when(value < MIN_UNIX_TIME_MS).then(value * 1000)
        .when(value < MIN_UNIX_TIME_US).then(value)
        .when(value < MIN_UNIX_TIME_NS).then(value / 1000)
        .otherwise(value / 1_000_000)
    )  # fmt: skip
    return pl.select(scaled.round().cast(pl.Int64, strict=False)).to_series()


def _parse_text_times(column: pl.Series, options: LogOptions) -> pl.Series:
    """Parse the strings in `column` that match a known date format. All others become null."""
    # Fast path: ISO 8601 is the most common format, and Polars parses it much faster than the regex.
    for pattern in ("%Y-%m-%d %H:%M:%S%.f", "%Y-%m-%dT%H:%M:%S%.f", "%Y-%m-%dT%H:%M:%S%.f%#z"):
        if column.head(1).str.to_datetime(pattern, strict=False).count():
            parsed = column.str.to_datetime(pattern, time_unit="ms", strict=False)
            if parsed.count() == column.count() and column.str.contains(r"^[0-9]{4}-").all():
                return _convert_datetimes(parsed, options)

    distinct = column.unique(maintain_order=True).drop_nulls()
    lowercase_text = distinct.str.normalize("NFKC").str.to_lowercase()
    fields = _normalize_formats(lowercase_text).str.extract_groups(DATETIME_PATTERN).struct.unnest()
    days = _parse_epoch_days(
        fields["date"].drop_nulls().unique(maintain_order=True).to_list(), options.day_first
    )

    def parse_field(name: str) -> pl.Expr:
        return pl.col(name).str.replace(",", ".").cast(pl.Float64).fill_null(0)

    meridiem = pl.col("meridiem")
    hour = (
        pl.when(meridiem.is_null())
        .then(parse_field("hour"))
        .otherwise(parse_field("hour") % 12 + (meridiem == "pm") * 12)
    )
    offset_sign = pl.when(pl.col("sign") == "-").then(-1).otherwise(1)
    offset_minutes = (parse_field("zone_hours") * 60 + parse_field("zone_minutes")) * offset_sign
    # Truncate to milliseconds, as Polars does. The epsilon compensates for floating-point error.
    time_of_day_ms = (
        (hour * 60 + parse_field("minute") - offset_minutes) * 60_000
        + (parse_field("second") * 1000 + 1e-7).floor()
    ).cast(pl.Int64)
    day = pl.col("date").replace_strict(days, default=None, return_dtype=pl.Int64)
    parsed_ms = fields.select(day * DAY_MS + time_of_day_ms).to_series()
    result = parsed_ms.zip_with(
        (fields["zone"] != "").fill_null(False), _convert_local_times(parsed_ms, options)
    )
    return column.replace_strict(distinct, result, default=None, return_dtype=pl.Int64)


def _normalize_formats(lowercase_text: pl.Series) -> pl.Series:
    if lowercase_text.str.contains("|".join(FORMAT_REWRITES)).any():
        for pattern, replacement in FORMAT_REWRITES.items():
            lowercase_text = lowercase_text.str.replace(pattern, replacement)
    return lowercase_text


def _parse_epoch_days(date_strings: list[str], day_first: bool | None) -> dict[str, int]:
    """Map each valid date in `date_strings` to days since 1970. A `day_first` of None means infer."""
    numeric_dates = [date_string for date_string in date_strings if re.match(r"\d\d?[-/.]\d", date_string)]
    if day_first is None:
        day_first = _is_day_first(numeric_dates)
    days = {}
    for date_string in date_strings:
        numbers = re.findall(r"\d+", date_string)
        if month_match := re.search("|".join(MONTHS), date_string):
            (day, year), month = numbers, str(MONTHS.index(month_match[0]) + 1)
        elif len(numbers[0]) == 4:
            year, month, day = numbers
        else:
            day, month, year = numbers if day_first else (numbers[1], numbers[0], numbers[2])
        century = 0 if len(year) == 4 else 1900 if int(year) >= 70 else 2000
        with suppress(ValueError):
            days[date_string] = (date(century + int(year), int(month), int(day)) - EPOCH).days
    return days


def _is_day_first(date_strings: list[str]) -> bool:
    """Infer whether the day precedes the month. Raises `SourceError` if that cannot be determined."""
    pairs = {
        date_string: [int(number) for number in re.findall(r"\d+", date_string)[:2]]
        for date_string in date_strings
    }
    day_first_dates = [date_string for date_string, (first, second) in pairs.items() if first > 12 >= second]
    month_first_dates = [
        date_string for date_string, (first, second) in pairs.items() if second > 12 >= first
    ]
    ambiguous_dates = [date_string for date_string, (first, second) in pairs.items() if first != second]
    if day_first_dates and month_first_dates:
        cause = (
            f"{quote_value(day_first_dates[0])} has the day first and "
            f"{quote_value(month_first_dates[0])} the month"
        )
    elif ambiguous_dates and not day_first_dates and not month_first_dates:
        cause = f"The date {quote_value(ambiguous_dates[0])} could have the day or the month first"
    else:
        return bool(day_first_dates)
    raise SourceError(f"{cause}. Pass --day-first or --month-first.")
