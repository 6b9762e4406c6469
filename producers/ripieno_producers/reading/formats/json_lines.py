"""Parsing of JSON Lines, or of one JSON array of objects, to a data frame with string values."""

import json
import re

import polars as pl

from ripieno_common.errors import SourceError, quote_value
from ripieno_common.protocol.limits import MAX_NESTING_DEPTH
from ripieno_producers.reading.formats.delimited import MAX_COLUMNS, check_table_size

JSON_START_PATTERN = re.compile(r'\s*(?:(?://|#).*\s+){0,9}(?P<array>\[\s*)?\{\s*"')
"""Also matches leading comments, so that such a file is rejected as JSON instead of parsed as CSV."""
_STRING_OR_CONSTANT_PATTERN = re.compile(r'("(?:[^"\\]|\\.)*+"?)|NaN|-?Infinity')


def read_objects(text: str) -> pl.DataFrame:
    """Parse the JSON `text`. Raises `SourceError` if it is malformed, too deeply nested or too large.

    The schema is inferred first and all scalars are then read as strings, because a single float would make
    Polars round a whole column of integer ids.
    """
    start_match = JSON_START_PATTERN.match(text)
    is_array = start_match is not None and start_match["array"] is not None
    _check_nesting(text)
    text = _replace_non_finite_constants(text)
    data = text.encode()
    try:
        if is_array:
            schema = pl.read_json(data, infer_schema_length=None).schema
        else:
            line_count = text.count("\n") + 1
            # Schema inference is quadratic in the count of distinct keys, so check a prefix first.
            for inference_length in (MAX_COLUMNS + 1, None):
                schema = pl.scan_ndjson(data, infer_schema_length=inference_length).collect_schema()
                check_table_size(line_count, len(schema))
        read_json = pl.read_json if is_array else pl.read_ndjson
        return read_json(data, schema={name: _to_string_dtype(dtype) for name, dtype in schema.items()})
    except pl.exceptions.PolarsError as error:
        raise SourceError(
            _find_syntax_error([text] if is_array else text.split("\n"))
            or f"The JSON cannot be read as a table: {quote_value(error, 200)}."
        ) from None


def _replace_non_finite_constants(text: str) -> str:
    """Replace `NaN` and `Infinity` outside strings with `null`. Python writes them, but they are not JSON."""
    if "NaN" not in text and "Infinity" not in text:
        return text
    return "\n".join(
        _STRING_OR_CONSTANT_PATTERN.sub(lambda match: match[1] or "null", line)
        if "NaN" in line or "Infinity" in line
        else line
        for line in text.split("\n")
    )


def _check_nesting(text: str) -> None:
    """Raise `SourceError` if `text` exceeds `MAX_NESTING_DEPTH`, since the Polars parser has no depth limit.

    Each pass removes the innermost bracket pairs.
    """
    if "[" not in text and text.count("{") == text.count("}\n{") + 1:
        return
    brackets = pl.Series([text]).str.replace_all(r'(?:"(?:[^"\\\n]|\\.)*"|[^\[\]{}"])+', "")
    brackets = brackets.str.replace_many(["[", "]"], ["{", "}"])
    for _ in range(MAX_NESTING_DEPTH):
        brackets = brackets.str.replace_all("{}", "", literal=True)
    if (
        brackets.str.contains("{}", literal=True).item()
        or brackets.str.contains("{" * MAX_NESTING_DEPTH, literal=True).item()
    ):
        raise SourceError(
            f"The JSON is nested more than {MAX_NESTING_DEPTH} levels deep, or has unclosed brackets."
        )


def _to_string_dtype(dtype: pl.DataType) -> pl.DataType:
    if isinstance(dtype, pl.Struct):
        return pl.Struct({field.name: _to_string_dtype(field.dtype) for field in dtype.fields})  # type: ignore[arg-type]
    return pl.List(_to_string_dtype(dtype.inner)) if isinstance(dtype, pl.List) else pl.String()  # type: ignore[arg-type]


def _find_syntax_error(documents: list[str]) -> str | None:
    """Describe the first syntax error in `documents` with its line number, which Polars does not report."""
    for line_offset, document in enumerate(documents):
        try:
            json.loads(document.strip() or "{}", parse_int=str)
        except json.JSONDecodeError as error:
            return f"Line {line_offset + error.lineno:,} is not valid JSON: {error.msg}."
    return None
