"""Cached bitsets of the items that match conditions, computed once and then updated for changed items."""

from collections.abc import Hashable, Iterable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from ripieno.compute.simd import LANES
from ripieno.errors import UserError
from ripieno.models.tables.bitsets import pack_bits, set_bits
from ripieno.pipeline.ids.catalog import Catalog, normalize_attribute_name
from ripieno.settings.placements import MAX_CONDITIONS
from ripieno_common.errors import SourceError

if TYPE_CHECKING:
    from ripieno.pipeline.planning.columns import AttributeColumn
    from ripieno_common.tabular.conditions import Condition


@lru_cache(maxsize=1024)
def parse_conditions(clauses: tuple[str, ...]) -> tuple["Condition", ...]:
    """Parse the `where` `clauses`. Raise `UserError` if one is invalid or they exceed `MAX_CONDITIONS`."""
    from ripieno_common.tabular import conditions  # Lazy import: it loads Polars.

    try:
        return conditions.parse_conditions(clauses, MAX_CONDITIONS)
    except SourceError as error:
        raise UserError(f"where: {error}") from None


def build_category_condition(categories: Iterable[str]) -> "Condition":
    """Return the condition that an item is in any of `categories`."""
    from ripieno_common.tabular.conditions import Condition

    return Condition.from_values("categories", categories)


class BitsetCache:
    """Allocates and fills the rows of `bitsets`, from row 1. Bit 0 represents an item without metadata."""

    def __init__(self, catalog: Catalog, bitsets: np.ndarray) -> None:
        self._catalog, self._bitsets = catalog, bitsets
        self._index_by_key: dict[Hashable, int] = {}
        self._applied_change_counts: dict[int, int] = {}
        """By bitset index, the number of entries of `catalog.changed_items` already applied."""
        self._columns: dict[str, tuple[AttributeColumn, int]] = {}

    @property
    def free_count(self) -> int:
        return len(self._bitsets) - 1 - len(self._index_by_key)

    def clear(self) -> None:
        self._index_by_key, self._applied_change_counts = {}, {}

    def get_matching_bitset(self, conditions: tuple["Condition", ...]) -> int:
        """Return the index of the up-to-date bitset of the items that match all `conditions`.

        Raises `UserError` if a condition cannot be evaluated.
        """
        try:
            return self._update_matching_bitset(conditions)
        except SourceError as error:
            raise UserError(f"where: {error}") from None

    def store_mask(self, key: Hashable, mask: np.ndarray) -> int:
        """Store `mask`, a bool per item row, as the bitset for `key`, and return its index."""
        bitset_index = self._index_by_key.setdefault(key, len(self._index_by_key) + 1)
        self._bitsets[bitset_index] = pack_bits(mask)
        return bitset_index

    def get_exclusion_bitset(self, items: Sequence[str]) -> int:
        """Return the index of a bitset of all items except the ids in `items`."""
        mask = self._create_mask(True)
        mask[self._catalog.items.get_known_rows(items)] = False
        return self.store_mask(frozenset(items), mask)

    def _update_matching_bitset(self, conditions: tuple["Condition", ...]) -> int:
        from ripieno.pipeline.planning.columns import AttributeColumn

        catalog, changed_items = self._catalog, self._catalog.changed_items
        if (bitset_index := self._index_by_key.get(conditions)) is None:
            mask, applied_change_count = self._create_mask(True), len(changed_items)
            for condition in conditions:
                if (name := normalize_attribute_name(condition.name)) not in self._columns:
                    all_items = range(len(catalog.items.names))
                    self._columns[name] = AttributeColumn(catalog, name, all_items), len(changed_items)
                column, column_change_count = self._columns[name]
                condition_mask = column.evaluate_condition(condition)
                mask[: len(condition_mask)] &= condition_mask
                applied_change_count = min(applied_change_count, column_change_count)
            bitset_index = self.store_mask(conditions, mask)
            self._applied_change_counts[bitset_index] = applied_change_count
        if items := list(set(changed_items[self._applied_change_counts[bitset_index] :])):
            mask = np.ones(len(items), bool)
            for condition in conditions:
                column = AttributeColumn(catalog, normalize_attribute_name(condition.name), items)
                mask &= column.evaluate_condition(condition)
            set_bits(self._bitsets[bitset_index], np.array(items), mask)
            self._applied_change_counts[bitset_index] = len(changed_items)
        return bitset_index

    def _create_mask(self, value: bool) -> np.ndarray:
        return np.full(self._bitsets.shape[1] * LANES, value)
