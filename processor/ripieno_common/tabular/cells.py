"""Parsing of id, text and number columns, including repair of spreadsheet and data frame export artifacts."""

import html
import re
from collections.abc import Sequence
from html.entities import html5

import polars as pl

from ripieno_common.errors import SourceError, quote_value
from ripieno_common.protocol.limits import MAX_EXACT_FLOAT, PADDING_CHARACTERS, PLACEHOLDER_IDS

NULL_VALUES = ["", "NULL", "null", "NaN", "nan", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaT", "None", r"\N"]
"""Strings that databases, data frames and spreadsheets write for a missing value."""
MIN_ROUNDED_NUMBER = 10**11
"""From this magnitude on, spreadsheets save numbers in scientific notation and drop digits."""
MIN_ROUNDED_ID_DIGITS = 19
"""A float64 has at most 17 significant digits, so one expanded to this many digits ends in two zeros."""
MAX_EXACT_FLOAT32 = 2**24
HEAD_ROW_COUNT = 100
DECIMAL_COMMA_PATTERN = r"^[-+]?(\d+,(\d{1,2}|\d{4,})|(0|\d{4,}),\d+|\d+(\.\d{3})+(,\d+|\.\d{3}))([eE].*)?$"
DECIMAL_POINT_PATTERN = r"^[-+]?(\d*\.\d+|\d+(,\d{3})+(\.\d*|,\d{3}))$"
CLEAN_ID_PATTERN = r"(?-u)^([\w-]*[1-9][\w-]*|\w*0)$"
"""Fast path: matches common ids that need no normalization and are not placeholders."""
PLACEHOLDER_PATTERN = f"(?i)^(?:{'|'.join(map(pl.escape_regex, sorted(PLACEHOLDER_IDS)))})$"
NEGATIVE_PATTERN = r"^\s*[-\u2212(].*[1-9]|[1-9].*-\s*$"
"""Matches `-2`, and the accounting notations `(2)` and `2-`."""
TOTALS_PATTERN = r"(?i)^\s*((grand |sub)?totals?|sum):?\s*$"


def parse_text(column: pl.Series, null_values: Sequence[str] = NULL_VALUES) -> pl.Series:
    """Return `column` as stripped, NFC-normalized strings, with `null_values` replaced by null.

    Raises `SourceError` if the column has a nested or object dtype.
    """
    if column.dtype.is_nested() or column.dtype == pl.Object:
        raise SourceError(
            f"The column {quote_value(column.name)} must hold single values, not {column.dtype}."
        )
    if column.dtype.is_integer():
        return column.cast(pl.String)
    column = column.cast(pl.String)
    if column.str.contains(r"[^ -~]|^ | $").any():
        column = column.str.strip_chars(PADDING_CHARACTERS).str.normalize("NFC")
    return mask_values(column, column.is_in(null_values))


def parse_ids(column: pl.Series) -> pl.Series:
    """Return `column` as id strings: `17850.0` becomes `17850`, and `007` is unchanged.

    Raises `SourceError` if ids have lost digits to floating-point rounding.
    """
    if column.dtype.is_float():
        max_exact_value = MAX_EXACT_FLOAT32 if column.dtype == pl.Float32 else MAX_EXACT_FLOAT
        _reject_rounded_ids(column, column.is_finite() & (column.abs() >= max_exact_value))
    if column.dtype.is_integer():
        return column.cast(pl.String)
    _reject_expanded_float_ids(column := parse_text(column))
    if not column.str.contains_any([".", "+"]).any():
        return column
    if (has_exponent := column.str.contains(r"^-?\d([.,]\d+)?[eE]\+\d+$")).any():
        number = parse_numbers(column)
        _reject_rounded_ids(column, has_exponent & (number.abs() >= MIN_ROUNDED_NUMBER))
        is_integer = (has_exponent & (number == number.round())).fill_null(False)
        column = number.cast(pl.Int64, strict=False).cast(pl.String).zip_with(is_integer, column)
    return column.str.replace(r"^(-?\d+)\.0+$", "${1}")


def parse_entity_ids(column: pl.Series) -> pl.Series:
    """Parse user or item ids like `parse_ids`, and replace placeholders such as `undefined` with null."""
    if column.dtype.is_integer():
        return column.cast(pl.String)
    if column.dtype == pl.String and column.str.contains(CLEAN_ID_PATTERN).all():
        _reject_expanded_float_ids(column)
        return column
    column = parse_ids(column)
    return mask_values(column, column.str.contains(PLACEHOLDER_PATTERN))


def unescape_html(column: pl.Series) -> pl.Series:
    """Decode the HTML entities in `column`, as in `Home &amp; Garden`."""
    matches = column.str.extract_all("&#?[0-9A-Za-z]{1,31};").explode().drop_nulls().unique()
    entities = {
        entity: html.unescape(entity) for entity in matches if entity[1] == "#" or entity[1:] in html5
    }
    return column.str.replace_many(entities) if entities else column


def normalize_labels(column: pl.Series) -> pl.Series:
    """Replace variants of a label in `column` (`view`, `VIEW`, `View.`) with the most frequent one."""
    label_counts = column.drop_nulls().rename("label").value_counts().sort("count", "label", descending=True)
    normalized_label = pl.col("label").str.normalize("NFKC").str.to_lowercase().str.strip_suffix(".")
    replacements = label_counts.with_columns(canonical=pl.first("label").over(normalized_label)).filter(
        pl.col("label") != pl.col("canonical")
    )
    return column.replace(replacements["label"], replacements["canonical"]) if len(replacements) else column


def parse_event_types(column: pl.Series) -> pl.Series:
    """Return `column` as normalized labels. The distinct values are checked first, since they are few."""
    distinct = column.unique() if column.dtype == pl.String else None
    is_clean = distinct is not None and normalize_labels(parse_ids(distinct)).equals(distinct)
    return column if is_clean else normalize_labels(parse_ids(column))


def drop_empty_rows(frame: pl.DataFrame, key_column: str) -> pl.DataFrame:
    """Drop the rows of `frame` in which every cell is blank.

    `key_column` should rarely be blank: if it never is, the other columns are not scanned.
    """
    if not frame[key_column].has_nulls() and (
        frame[key_column].dtype != pl.String or frame[key_column].str.contains(r"\S").all()
    ):
        return frame
    empty_masks = [
        column.str.strip_chars() == "" if column.dtype == pl.String else column.is_null() for column in frame
    ]
    return frame.filter(~pl.all_horizontal(column.fill_null(True) for column in empty_masks))


def drop_totals_row(frame: pl.DataFrame) -> pl.DataFrame:
    """Drop the last row of `frame` if it has a blank cell and its first value is a label such as `Total`."""
    # Python's types cannot represent every time that a file can store, so only their presence is read.
    last_cells = (
        column.count() if column.dtype.is_temporal() or column.dtype.is_nested() else column.item()
        for column in frame.tail(1)
    )
    last_row = [str(cell or "").strip() for cell in last_cells] if len(frame) else [""]
    return (
        frame[:-1] if "" in last_row and re.match(TOTALS_PATTERN, next(filter(None, last_row), "")) else frame
    )


def parse_numbers(column: pl.Series) -> pl.Series:
    """Parse `column` to finite floats, with null for all other values.

    `4,5` and `1,234.5` are accepted. `1,234` is null unless another value determines the decimal separator.
    """
    if column.dtype.is_numeric() or column.dtype == pl.Boolean:
        number = column.cast(pl.Float64)
    elif column.dtype != pl.String or (number := column.cast(pl.Float64, strict=False)).null_count() > (
        column.null_count()
    ):
        number = _parse_localized_numbers(parse_text(column))
    return mask_values(number, ~number.is_finite())


def is_negative(column: pl.Series) -> pl.Series:
    """Return a mask of the negative values in the numeric or string `column`."""
    return column < 0 if column.dtype.is_numeric() else column.cast(pl.String).str.contains(NEGATIVE_PATTERN)


def mask_values(column: pl.Series, mask: pl.Series) -> pl.Series:
    """Return `column` with null wherever `mask` is true."""
    return pl.select(pl.when(~mask).then(column)).to_series().alias(column.name) if mask.any() else column


def get_first_value(column: pl.Series) -> str | None:
    """Return the first non-missing value of `column` as a string, or None."""
    head_values = (
        value.strip(PADDING_CHARACTERS) for value in column.head(HEAD_ROW_COUNT).cast(pl.String).drop_nulls()
    )
    first_value = next((value for value in head_values if value not in NULL_VALUES), None)
    return first_value or next(iter(parse_text(column).drop_nulls().head(1)), None)


def format_example(column: pl.Series, mask: pl.Series) -> str:
    """Describe, for a message, the first value of `column` where `mask` is true."""
    return f"{quote_value(column.filter(mask)[0])} in the column {quote_value(column.name)}"


def _parse_localized_numbers(column: pl.Series) -> pl.Series:
    """Parse formatted numbers. One unambiguous value determines the decimal separator of the whole column."""
    column = column.str.normalize("NFKC").str.replace("\u2212", "-").str.replace_all(r"[\p{Sc} ']", "")
    if column.str.contains(DECIMAL_COMMA_PATTERN).any():
        has_digit_groups = column.str.contains(r"^[-+]?[1-9]\d{0,2}(\.\d{3})+(,|$)").fill_null(False)
        column = (
            column.str.replace_all(".", "", literal=True)
            .zip_with(has_digit_groups, column)
            .str.replace(",", ".")
        )
    elif column.str.contains(DECIMAL_POINT_PATTERN).any():
        column = column.str.replace_all(r",(\d{3})", "${1}")
    return column.cast(pl.Float64, strict=False)


def _reject_expanded_float_ids(column: pl.Series) -> None:
    """Raise `SourceError` if the long numeric ids all end in `00`, and more than two are distinct."""
    if (column.str.len_bytes() >= MIN_ROUNDED_ID_DIGITS).any():
        is_long = column.str.contains(rf"^-?[1-9][0-9]{{{MIN_ROUNDED_ID_DIGITS - 1},}}$")
        if column.filter(is_long).str.ends_with("00").all() and column.filter(is_long).n_unique() > 2:
            _reject_rounded_ids(column, is_long)


def _reject_rounded_ids(column: pl.Series, is_rounded: pl.Series) -> None:
    if is_rounded.any():
        raise SourceError(
            f"The id {format_example(column, is_rounded)} was saved as a rounded number, so distinct ids "
            "may collide. Export the column again as text or integers."
        )
