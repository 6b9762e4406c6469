"""Nested fields as columns, named by the field paths of mapped topics: `context.user`, `events[].item`."""

import re
from collections.abc import Iterable, Mapping

import polars as pl

from ripieno_common.errors import SourceError
from ripieno_common.tabular.columns import ARRAY_MARKER
from ripieno_producers.reading.formats import delimited, json_lines

ARRAY_INDEX_COLUMN = f"{ARRAY_MARKER}#"
"""Name of the column with each element's 0-based index in the expanded array."""


def flatten_structs(frame: pl.DataFrame) -> pl.DataFrame:
    """Replace each struct column of `frame` with one column per field, named `parent.field`."""
    frame = frame.clone()
    frame.columns = list(map(escape_column_name, frame.columns))
    while struct_names := [name for name, dtype in frame.schema.items() if dtype == pl.Struct]:
        frame = frame.unnest(struct_names, separator=".")
        frame.columns = list(map(escape_column_name, frame.columns))
    return frame


def escape_column_name(name: str) -> str:
    """Return `name`, in parentheses if Polars would treat it as a wildcard or a regular expression."""
    return f"({name})" if name == "*" or (name.startswith("^") and name.endswith("$")) else name


def list_field_paths(schema: Mapping[str, object]) -> list[str]:
    """Return the path of every scalar field in `schema`, including those in arrays and structs."""
    names = []
    for name, dtype in schema.items():
        if isinstance(dtype, pl.List | pl.Array):
            names += list_field_paths({name + ARRAY_MARKER: dtype.inner})
        elif isinstance(dtype, pl.Struct):
            names += list_field_paths({f"{name}.{field.name}": field.dtype for field in dtype.fields})
        elif name != ARRAY_INDEX_COLUMN:
            names.append(name)
    return names


def expand_paths(frame: pl.DataFrame, paths: Iterable[str]) -> pl.DataFrame:
    """Add a column to `frame` for each of `paths` that resolves, with one row per element of a `[]` array.

    Raises `SourceError` if the paths mark more than one array.
    """
    for path in paths:
        while path not in frame.columns and (expanded_frame := _expand_next_segment(frame, path)) is not None:
            frame = flatten_structs(expanded_frame)
    return frame


def _expand_next_segment(frame: pl.DataFrame, path: str) -> pl.DataFrame | None:
    """Expand by one level the column that is the longest prefix of `path`, or return None."""
    name = max(
        (name for name in frame.columns if path.startswith((f"{name}.", name + ARRAY_MARKER))),
        key=len,
        default="",
    )
    if not name:
        return None
    column, path_suffix = frame[name], path.removeprefix(name)
    if column.dtype == pl.String:
        parsed = _parse_json_cells(column)
        return frame.with_columns(parsed) if parsed.dtype.is_nested() else None
    if isinstance(column.dtype, pl.Array):
        column = column.arr.to_list()
    if column.dtype != pl.List:
        return None
    if path_suffix.startswith(ARRAY_MARKER):
        if ARRAY_INDEX_COLUMN in frame.columns:
            raise SourceError(f"Only one array can be marked with {ARRAY_MARKER}.")
        delimited.check_table_size(int(column.list.len().sum()), frame.width)
        array_indices = pl.int_ranges(column.list.len()).alias(ARRAY_INDEX_COLUMN)
        frame = frame.with_columns(column, array_indices).rename({name: name + ARRAY_MARKER})
        return frame.explode(name + ARRAY_MARKER, ARRAY_INDEX_COLUMN, empty_as_null=True)
    index_match = re.match(r"\.([0-9]{1,9})(?![^.\[])", path_suffix)
    if index_match is None or any(
        f"{column_name}.".startswith(f"{name}{index_match[0]}.") for column_name in frame.columns
    ):
        return None
    return frame.with_columns(
        column.list.get(int(index_match[1]), null_on_oob=True).alias(name + index_match[0])
    )


def _parse_json_cells(column: pl.Series) -> pl.Series:
    """Parse the JSON objects and arrays in the string `column`. Returns it unchanged if there are none."""
    is_json = column.str.contains(r"^\s*[\[{]").fill_null(False)
    if not is_json.any():
        return column
    values = pl.select(pl.when(is_json).then(column.str.replace_all("\n", " ")).otherwise(pl.lit("null")))
    lines = ('{"cell":' + values.to_series() + "}").str.join("\n").item()
    return json_lines.read_objects(lines).to_series().alias(column.name)
