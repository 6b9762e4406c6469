"""Filter conditions on rows or items, such as `Quantity>0`, `StockCode!=POST,DOT` or `Invoice!~^C`."""

import csv
import operator
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import polars as pl

from ripieno_common.errors import SourceError, quote_value
from ripieno_common.options import LogOptions
from ripieno_common.tabular import cells, columns, times

COMPARISON_OPERATORS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
OPERATOR_PATTERN = r"!=|<>|!~|<=|>=|==|[=~<>]"
NEXT_CONDITION_PATTERN = rf"\s+(?=[^=~<>!]+?(?:{OPERATOR_PATTERN}))"


class Condition(NamedTuple):
    """A parsed condition: a column or attribute name, an operator and the unparsed right-hand side."""

    name: str
    operator: str
    value: str

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse one condition from `text`. Raises `SourceError` if it is malformed or uses `or`."""
        match = re.fullmatch(rf"(.+?)\s*({OPERATOR_PATTERN})\s*(.*)", text)
        if match is None or re.search(rf"(?i)\sor{NEXT_CONDITION_PATTERN}", text):
            raise SourceError(
                f"{quote_value(text)} must be a column or an attribute, one of = != < <= > >= ~ !~, "
                "and a value, as in Quantity>0 or Country=France,Spain."
            )
        return cls(match[1].strip("\"'`"), match[2], match[3])

    @classmethod
    def from_values(cls, name: str, values: Iterable[str]) -> Self:
        """Return the condition that the column `name` equals one of `values`."""
        return cls(name, "=", ",".join('"' + value.replace('"', '""') + '"' for value in values))

    @property
    def is_negated(self) -> bool:
        return self.operator in ("!=", "<>", "!~")

    def parse_numeric_value(self) -> float | None:
        """Return the right-hand side as a number, or None if it is not one (a date, for example)."""
        return cells.parse_numbers(pl.Series([self.value.strip("\"'")])).item()

    def match_column(
        self, column: pl.Series, options: LogOptions, null_values: Sequence[str] = cells.NULL_VALUES
    ) -> pl.Series:
        """Return a mask of the cells in `column` that match, ignoring `is_negated`.

        A missing cell (null or one of `null_values`) matches only a value list with an empty value. `options`
        controls time parsing. Raises `SourceError` if the right-hand side is invalid for the operator, or a
        compared number is ambiguous.
        """
        if self.operator in COMPARISON_OPERATORS:
            values, bound = self._parse_operands(column, options)
            return COMPARISON_OPERATORS[self.operator](values, bound).fill_null(False)
        if "~" in self.operator:
            return _match_regex(cells.parse_text(column, null_values), self.value.strip("\"'"))
        return _match_value_list(column, self.value, null_values)

    def _parse_operands(self, column: pl.Series, options: LogOptions) -> tuple[pl.Series, float]:
        """Return `column` and the right-hand side, both as numbers or both as Unix milliseconds."""
        if (bound := self.parse_numeric_value()) is not None:
            values = cells.parse_numbers(column)
        else:
            literal = self.value.strip("\"'")
            bound = times.parse_times_ms(pl.Series([literal]), replace(options, time_format=None)).item()
            if bound is None:
                raise SourceError(f"{quote_value(literal)} is neither a number nor a date.")
            values = times.parse_times_ms(column, options)
        if not (column.dtype.is_float() or column.dtype.is_temporal()):
            is_unparsable = values.is_null() & cells.parse_text(column).str.contains(r"^[-+]?[\d,.]+$")
            if is_unparsable.any():
                raise SourceError(
                    f"{cells.format_example(column, is_unparsable)} is ambiguous. "
                    "Save it without thousands separators."
                )
        return values, bound


def split_conditions(clauses: Iterable[str]) -> Iterator[str]:
    """Split each of `clauses` at `and`, `&` or `&&`, and yield the individual conditions."""
    for clause in [clauses] if isinstance(clauses, str) else clauses:
        yield from (part.strip() for part in re.split(rf"(?i)\s(?:and|&&?){NEXT_CONDITION_PATTERN}", clause))


def parse_conditions(clauses: Iterable[str], max_count: int) -> tuple[Condition, ...]:
    """Split and parse `clauses`. Raises `SourceError` if one is malformed or there are over `max_count`."""
    texts = list(split_conditions(clauses))
    if len(texts) > max_count:
        raise SourceError(f"Expected at most {max_count} conditions, got {len(texts):,}.")
    return tuple(map(Condition.parse, texts))


def validate_conditions(clauses: Iterable[str], max_count: int) -> None:
    """Raise `SourceError` unless `clauses` are at most `max_count` conditions with valid operands."""
    for condition in parse_conditions(clauses, max_count):
        condition.match_column(pl.Series([None], dtype=pl.String), LogOptions())


def evaluate_condition(frame: pl.DataFrame, text: str, options: LogOptions) -> pl.Series:
    """Return a mask of the rows of `frame` that satisfy the `--where` condition `text`."""
    try:
        condition = Condition.parse(text)
    except SourceError as error:
        raise SourceError(f"--where: {error}") from None
    column = frame[columns.resolve_column(frame.columns, condition.name, "--where")]
    try:
        mask = condition.match_column(column, options)
    except SourceError as error:
        raise SourceError(f"--where: {error}") from None
    return ~mask if condition.is_negated else mask


def _match_regex(text: pl.Series, pattern: str) -> pl.Series:
    try:
        return text.str.contains(pattern).fill_null(False)
    except pl.exceptions.PolarsError:
        raise SourceError(f"{quote_value(pattern)} is not a regular expression.") from None


def _match_value_list(column: pl.Series, value_list: str, null_values: Sequence[str]) -> pl.Series:
    """Return a mask of the cells that equal one of the comma-separated `value_list`, ignoring case."""
    quote = "'" if value_list.startswith("'") else '"'
    try:
        values = pl.Series(next(csv.reader([value_list], quotechar=quote, skipinitialspace=True)) or [""])
    except csv.Error:
        raise SourceError(
            f"{quote_value(value_list)} is not a single line of comma-separated values."
        ) from None

    def normalize_values(values: pl.Series) -> pl.Series:
        text = cells.parse_text(values, null_values).str.replace(r"^(-?\d+)[.,]0+$", "${1}")
        return text.str.to_lowercase().fill_null("")

    allowed_values = normalize_values(values).to_list()
    if column.dtype == pl.Float64:  # Compare numerically, so that 12.50 matches 12.5.
        numbers = cells.parse_numbers(values).drop_nulls().to_list()
        return column.fill_nan(None).is_in(numbers).fill_null("" in allowed_values)
    return normalize_values(column).is_in(allowed_values)
