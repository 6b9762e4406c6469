"""Item attributes as Polars columns, so that conditions share the implementation of `--where` on files."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np
import polars as pl

from ripieno.pipeline.ids.catalog import Catalog
from ripieno.pipeline.input import fields
from ripieno_common.options import LogOptions
from ripieno_common.protocol.limits import MAX_TIME_MS
from ripieno_common.tabular.conditions import COMPARISON_OPERATORS, Condition

_LOG_OPTIONS = LogOptions()
_NULL_VALUES = ("",)
"""Only the empty string is null. Unlike in files, `NA` and `None` are ordinary values."""


class AttributeColumn:
    """Dictionary-encoded values of the attribute `name` for the rows `items`.

    Each distinct value is evaluated once. Unlike in a file, no result depends on the other values, so
    evaluating all items and evaluating only the changed ones are equivalent.
    """

    def __init__(self, catalog: Catalog, name: str, items: Sequence[int]) -> None:
        codes: dict[str | float | None, int] = {}
        item_indices, value_codes = [], []
        for item_index, values in enumerate(catalog.iter_attribute_values(name, items)):
            for value in values or (None,):
                item_indices.append(item_index)
                value_codes.append(codes.setdefault(value, len(codes)))
        self._item_count, self._distinct_values = len(items), list(codes)
        self._item_indices, self._codes = np.array(item_indices, np.int32), np.array(value_codes, np.int32)
        self._is_numeric = np.array([type(value) is float for value in codes], bool)
        self._numeric_values = pl.Series([value for value in codes if type(value) is float], dtype=pl.Float64)
        self._string_values = pl.Series(
            [value for value in codes if type(value) is not float], dtype=pl.String
        )

    def evaluate_condition(self, condition: Condition) -> np.ndarray:
        """Return a bool per item: whether it satisfies `condition`.

        A multi-valued item satisfies `=` if any value matches, and `!=` if none does.
        """
        value_mask = np.zeros(len(self._distinct_values), bool)
        if condition.operator in COMPARISON_OPERATORS:
            series = self._as_times if condition.parse_numeric_value() is None else self._as_numbers
            value_mask = condition.match_column(series, _LOG_OPTIONS).to_numpy()
        else:
            for type_mask, series in (
                (self._is_numeric, self._numeric_values),
                (~self._is_numeric, self._string_values),
            ):
                if len(series):
                    matches = condition.match_column(series, _LOG_OPTIONS, _NULL_VALUES)
                    value_mask[type_mask] = matches.to_numpy()
        item_mask = np.zeros(self._item_count, bool)
        item_mask[self._item_indices[value_mask.take(self._codes)]] = True
        return ~item_mask if condition.is_negated else item_mask

    @cached_property
    def _as_numbers(self) -> pl.Series:
        """The distinct values as floats, or null. Numeric strings, such as database decimals, are parsed."""
        numbers = np.empty(len(self._distinct_values))
        numbers[self._is_numeric] = self._numeric_values.to_numpy()
        numbers[~self._is_numeric] = self._string_values.cast(pl.Float64, strict=False).to_numpy()
        return pl.Series(numbers, nan_to_null=True)

    @cached_property
    def _as_times(self) -> pl.Series:
        times_ms = pl.Series(list(map(_parse_time_ms, self._distinct_values)), dtype=pl.Int64)
        return times_ms.cast(pl.Datetime("ms"))


def _parse_time_ms(value: str | float | None) -> int | None:
    with suppress(fields.InvalidMessageError):
        return min(fields.parse_timestamp_ms(value, "", allow_any_unit=True), MAX_TIME_MS)
    return None
