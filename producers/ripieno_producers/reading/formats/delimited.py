"""Parsing of delimited text to a grid of strings, with separator detection and quote repair."""

import csv
import io
import re
from collections import Counter
from itertools import islice

import polars as pl

from ripieno_common.errors import SourceError, quote_value

SEPARATORS = ("::", "\t", ";", "|", ",")
"""In tie-breaking order: the later ones occur more often inside cells."""
UNQUOTED_SEPARATORS = "\t|"
"""Separators that rarely occur in cells, so many writers never quote and a quote may be a literal."""
UNIT_SEPARATOR = "\x1f"
MAX_ROW_LIKE_FRACTION = 0.75
"""If a larger fraction of the lines inside quoted cells looks like rows, the quoting is rejected."""
SAMPLE_ROWS = 100
SAMPLE_CHARACTERS = 1 << 17
MAX_COLUMNS = 4096
MAX_CELLS = 500_000_000
OVERFLOW_COLUMN = "overflow"
"""Name of the grid's last column, which has a row's first non-blank cell beyond the table's width."""


def read_grid(text: str) -> pl.DataFrame:
    """Parse `text` to string columns plus `OVERFLOW_COLUMN`. Header and title lines are included as rows."""
    separator = _detect_separator(text[:SAMPLE_CHARACTERS])
    if separator == "::":
        text, separator = text.replace("::", UNIT_SEPARATOR), UNIT_SEPARATOR
    text, quote = _normalize_quotes(text, separator)
    width = _infer_width(_parse_sample_rows(text[:SAMPLE_CHARACTERS], separator, quote))[1]
    try:
        grid = _parse_csv(text, separator, quote, width + 1)
    except pl.exceptions.PolarsError:
        max_width = max(map(len, csv.reader(io.StringIO(text), delimiter=separator, quotechar=quote)))
        grid = _parse_csv(text, separator, quote, max(max_width, width + 1))
    overflow = pl.coalesce(pl.nth(range(width, grid.width)).str.strip_chars().replace("", None))
    return grid.select(*grid.columns[:width], overflow.alias(OVERFLOW_COLUMN))


def reject_overflow(body: pl.DataFrame) -> pl.DataFrame:
    """Return `body` without `OVERFLOW_COLUMN`.

    Raises `SourceError` if a row has extra cells, since any of its cells could be in the wrong column.
    """
    if OVERFLOW_COLUMN in body.columns and len(overflow_rows := body.drop_nulls(OVERFLOW_COLUMN)):
        row_preview = quote_value(" ".join(filter(None, overflow_rows.row(0))))
        raise SourceError(
            f"The row that starts {row_preview} has more cells than the other rows. "
            "Quote every cell that contains the separator."
        )
    return body.drop(OVERFLOW_COLUMN, strict=False)


def _parse_csv(text: str, separator: str, quote: str | None, width: int) -> pl.DataFrame:
    check_table_size(text.count("\n") + 1, width)
    # Prepend a header: Polars infers the width from the first line, which could be a title.
    names = separator.join(map(str, range(width)))
    return pl.read_csv(f"{names}\n{text}".encode(), separator=separator, quote_char=quote, infer_schema=False)


def check_table_size(row_count: int, width: int) -> None:
    """Raise `SourceError` if `row_count` rows of `width` columns exceed `MAX_COLUMNS` or `MAX_CELLS`.

    Null cells use memory too, so a small file with one wide row and many short ones could exhaust it.
    """
    if width > MAX_COLUMNS or row_count * width > MAX_CELLS:
        raise SourceError(
            f"The table has {row_count:,} rows of {width:,} columns, expected at most {MAX_COLUMNS:,} "
            f"columns and {MAX_CELLS:,} cells. Export only the required columns."
        )


def _parse_sample_rows(sample: str, separator: str, quote: str | None = '"') -> list[list[str]]:
    if separator == "::":
        sample, separator = sample.replace("::", UNIT_SEPARATOR), UNIT_SEPARATOR
    rows = csv.reader(io.StringIO(sample), delimiter=separator, quotechar=quote)
    return list(islice((row for row in rows if any(cell.strip() for cell in row)), SAMPLE_ROWS))


def _infer_width(rows: list[list[str]]) -> tuple[int, int]:
    """Return the count of `rows` that have the most common width, and the inferred table width."""
    width_counts = Counter(len(row) for row in rows if len(row) > 1)
    count, modal_width = max(((count, width) for width, count in width_counts.items()), default=(0, 1))
    # The header is wider than the mode if rows omit their trailing empty cells.
    return count, next((len(row) for row in rows if len(row) >= modal_width), modal_width)


def _detect_separator(sample: str) -> str:
    """Return the separator that splits the most rows of `sample`. A space is the fallback candidate."""

    def score_separator(separator: str) -> tuple[int, int]:
        rows = _parse_sample_rows(sample, separator)
        return sum(len(row) > 1 for row in rows), _infer_width(rows)[0]

    best_separator = max(SEPARATORS, key=score_separator)
    if score_separator(best_separator)[0] * 2 > len(_parse_sample_rows(sample, best_separator)):
        return best_separator
    return max(best_separator, " ", key=lambda separator: score_separator(separator)[1])


def _normalize_quotes(text: str, separator: str) -> tuple[str, str | None]:
    """Return `text` with valid quoting, and its quote character, or None if quotes are literals.

    Polars supports only RFC 4180, but real files contain cells such as `12" vinyl` and `a, "b"`.
    """
    if '"' not in text or separator == UNIT_SEPARATOR:
        return text, None
    if _has_valid_quoting(text, separator, quoted_character=r'[^"\n]'):
        return text, '"'
    try:
        normalized_text = (
            text
            if _has_valid_quoting(text, separator, quoted_character='[^"]')
            else _rewrite_quotes(text, separator)
        )
        _reject_merged_rows(normalized_text, separator)
    except SourceError:
        if separator not in UNQUOTED_SEPARATORS:
            raise
        cell_character = f"[^\\n{_escape_separator(separator)}]"
        return re.sub(f'"(?<!{cell_character}")({cell_character}*)"(?!{cell_character})', r"\1", text), None
    return normalized_text, '"'


def _escape_separator(separator: str) -> str:
    return rf"\x{ord(separator):02x}"


def _has_valid_quoting(text: str, separator: str, quoted_character: str) -> bool:
    """Return whether `text` follows RFC 4180, with quoted cells limited to the regex `quoted_character`."""
    escaped_separator = _escape_separator(separator)
    cell_pattern = rf'(?:"(?:{quoted_character}|"")*"|[^"\n{escaped_separator}]*)'
    return bool(
        pl.Series([text])
        .str.contains(rf"\A(?:{cell_pattern}[\n{escaped_separator}])*{cell_pattern}\z")
        .item()
    )


def _rewrite_quotes(text: str, separator: str) -> str:
    """Rewrite `text` as RFC 4180 with the `csv` module. Raises `SourceError` for an unclosed quote."""
    padding = re.compile(rf'(?<=") +(?={_escape_separator(separator)}|$)', re.MULTILINE)
    rows = csv.reader(
        io.StringIO(padding.sub("", text)), delimiter=separator, skipinitialspace=True, strict=True
    )
    normalized_text = io.StringIO()
    try:
        csv.writer(normalized_text, delimiter=separator, lineterminator="\n").writerows(rows)
    except csv.Error:
        raise SourceError(
            f"A quote on or before line {rows.line_num:,} is not closed at the end of a cell."
        ) from None
    return normalized_text.getvalue()


def _reject_merged_rows(normalized_text: str, separator: str) -> None:
    """Raise `SourceError` if two stray quotes have merged the rows between them into one cell.

    Unlike a genuine multi-line cell, such a cell has lines with the width and the digits of table rows.
    """
    lines = pl.Series([normalized_text]).str.split("\n").explode()
    quote_counts = lines.str.count_matches('"', literal=True)
    is_quoted = (quote_counts.cum_sum() - quote_counts) % 2 == 1
    is_non_empty = lines.str.contains(r"\S")
    quoted_lines = lines.filter(is_quoted & is_non_empty).head(SAMPLE_ROWS * 10).str.split(separator)
    unquoted_lines = lines.filter(~is_quoted & is_non_empty).head(SAMPLE_ROWS).str.split(separator)
    if quoted_lines.is_empty():
        return
    width = unquoted_lines.list.len().mode().max()
    assert isinstance(width, int)
    is_row_like = quoted_lines.list.len() >= max(width, 2)
    rows = unquoted_lines.filter(unquoted_lines.list.len() == width)[1:]
    for column_index in range(min(width, MAX_COLUMNS)):
        if len(rows) and rows.list.get(column_index).str.contains("[0-9]").all():
            is_row_like &= (
                quoted_lines.list.get(column_index, null_on_oob=True).str.contains("[0-9]").fill_null(False)
            )
            break
    if is_row_like.sum() > MAX_ROW_LIKE_FRACTION * len(is_row_like):
        opening_line = is_quoted.arg_true()[0]
        raise SourceError(
            f"Line {opening_line:,}, {quote_value(lines[opening_line - 1])}, opens a quote that spans the "
            "following rows. Remove the quote, or double it and quote its cell."
        )
