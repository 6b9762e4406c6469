"""Protection against formula injection in CSV output."""

import polars as pl

_FORMULA_PATTERN = r"^(\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n])"
_NEGATIVE_NUMBER_PATTERN = r"^-[0-9]+(\.[0-9]+)?$"


def escape_formulas(frame: pl.DataFrame) -> pl.DataFrame:
    """Return `frame` with an apostrophe before each string that a spreadsheet would run as a formula."""
    text = pl.col(pl.String)
    is_formula = text.str.contains(_FORMULA_PATTERN) & ~text.str.contains(_NEGATIVE_NUMBER_PATTERN)
    return frame.with_columns(pl.when(is_formula).then("'" + text).otherwise(text).name.keep())
