"""Tests for parsing time columns."""

import polars as pl
import pytest

from ripieno_common.errors import SourceError
from ripieno_common.options import LogOptions
from ripieno_common.tabular.times import parse_times_ms

MIDNIGHT_MS = 1706659200000
"""31 January 2024, UTC."""
EVENING_MS = MIDNIGHT_MS + (21 * 60 + 5) * 60_000


def parse_values(*values, **options):
    return parse_times_ms(pl.Series(values), LogOptions(**options)).to_list()


@pytest.mark.parametrize(
    "value",
    [
        *(
            EVENING_MS // 1000,
            EVENING_MS,
            EVENING_MS * 1000,
            EVENING_MS * 1_000_000,
            f"{EVENING_MS // 1000}.0",
        ),
        *("1,706,735,100", "45322.878472", 20240131210500, "202401312105", "20240131T210500Z"),
        *(
            "2024-01-31T21:05:00Z",
            "2024-01-31 21:05",
            "2024-01-31 22:05:00+01",
            "2024-01-31T16:05:00.000-05:00",
        ),
        *(
            "2024-01-31 21:05:00 UTC",
            "2024/1/31 21:05",
            "31/01/2024 21:05",
            "1/31/24 9:05 PM",
            "31.01.2024, 21:05",
        ),
        *("31-Jan-2024 21:05", "January 31st, 2024 at 9:05pm", "Wed, 31 Jan 2024 21:05:00 GMT"),
        *("31/Jan/2024:22:05:00 +0100", " 2024-01-31 21:05:00 "),
        *("2024-01-31 22:05:00 +0100 CET", "Wed Jan 31 2024 22:05:00 GMT+0100 (Central European Time)"),
        *("Wed Jan 31 14:05:00 -0700 2024", "Wed Jan 31 21:05:00 2024", "Wed Jan 31 21:05:00 UTC 2024"),
    ],
)
def test_datetime_formats_parse_identically(value):
    assert parse_values(value) == [EVENING_MS]


@pytest.mark.parametrize("value", ["2024-01-31", 20240131, 45322, "31 jan 24", "1/31/2024 12:00 AM"])
def test_date_formats_parse_identically(value):
    assert parse_values(value) == [MIDNIGHT_MS]


def test_mixed_formats_and_fractional_seconds_are_parsed():
    assert parse_values("2024-01-31 21:05:00.2899") == [EVENING_MS + 289]
    mixed = parse_values(
        "2024-01-31 21:05:00.2899", "31 Jan 2024", "1706735100.29", "2024-02-30", "soon", None
    )
    assert mixed == [EVENING_MS + 289, MIDNIGHT_MS, EVENING_MS + 290, None, None, None]


def test_day_month_order_is_inferred_per_column():
    assert parse_values("01/02/2024", "31/01/2024") == [MIDNIGHT_MS + 86_400_000, MIDNIGHT_MS]
    assert parse_values("02/01/2024", "01/31/2024") == [MIDNIGHT_MS + 86_400_000, MIDNIGHT_MS]
    assert (
        parse_values("01/02/2024", day_first=True)
        == parse_values("02/01/2024", day_first=False)
        == [MIDNIGHT_MS + 86_400_000]
    )
    with pytest.raises(SourceError, match="'31/01/2024' has the day first and '01/31/2024' the month"):
        parse_values("31/01/2024", "01/31/2024")


def test_timezone_applies_only_to_naive_times():
    assert parse_values("2024-02-01 06:05", "2024-01-31 21:05Z", timezone="Asia/Tokyo") == [
        EVENING_MS,
        EVENING_MS,
    ]
    assert parse_values("2024-02-01 06:05:00", timezone="Asia/Tokyo") == [EVENING_MS]
    with pytest.raises(SourceError, match="--timezone"):
        parse_values("2024-01-31", timezone="Mars/Olympus")


def test_explicit_format_overrides_inference():
    assert parse_values("2024|31|01 21h05", time_format="%Y|%d|%m %Hh%M") == [EVENING_MS]
    assert parse_values("2024|31|01", time_format="%Y|%d|%m") == [MIDNIGHT_MS]
    assert (
        parse_values("2024-01-31 21")
        == parse_values("31|01|24 21", time_format="%d|%m|%y %H")
        == [EVENING_MS - 300_000]
    )
    assert parse_values(45322, time_format="seconds") == [45_322_000]
