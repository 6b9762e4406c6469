"""Conversion of pandas frames and other in-memory data to Polars."""

import json
from typing import Any

import numpy as np
import polars as pl

NESTED_TYPES = (list, dict, np.ndarray)


def to_polars_frame(frame: Any) -> pl.DataFrame:
    """Convert `frame`: a pandas frame, a Polars lazy frame, or any `polars.DataFrame` input."""
    if isinstance(frame, pl.LazyFrame):
        return frame.collect()
    if type(frame).__module__.partition(".")[0] == "pandas":
        column_by_name = _extract_index_columns(frame.index) | {
            str(name): column for name, column in frame.items()
        }
        frame = {name: _convert_pandas_column(column) for name, column in column_by_name.items()}
    return pl.DataFrame(frame, strict=False)


def _extract_index_columns(index: Any) -> dict[str, Any]:
    """Return the levels of a pandas `index` that are named or temporal. Others are only row numbers."""
    levels = (index.get_level_values(level) for level in range(index.nlevels))
    return {
        "index" if level.name is None else str(level.name): level.to_series()
        for level in levels
        if level.name is not None or level.inferred_type in ("datetime64", "datetime", "date", "period")
    }


def _convert_pandas_column(column: Any) -> pl.Series:
    """Convert a pandas `column` without PyArrow, which Polars requires for non-NumPy dtypes."""
    if column.dtype.name.startswith("period"):
        column = column.dt.start_time
    if column.dtype.kind == "M":
        datetimes = pl.Series(column.to_numpy("datetime64[ms]"))
        return datetimes if column.dt.tz is None else datetimes.dt.replace_time_zone("UTC")
    if column.dtype.kind in "iuf" and (values := column.to_numpy()).dtype.kind == column.dtype.kind:
        return pl.Series(values)
    if column.dtype == object and any(isinstance(cell, NESTED_TYPES) for cell in column.dropna().head(1)):
        # Field paths can index into JSON text, but not into the `repr` of a list or dict.
        column = column.map(lambda cell: json.dumps(cell, default=_to_json_value), na_action="ignore")
    return pl.Series(column.astype("string").to_numpy(object, na_value=None).tolist(), dtype=pl.String)


def _to_json_value(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)
