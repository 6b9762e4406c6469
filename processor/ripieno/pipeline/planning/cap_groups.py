"""Groups of items that share an attribute value, for enforcing `at_most` caps."""

from collections.abc import Sequence

import numpy as np

from ripieno.compute.state import ensure_capacity, resize_rows
from ripieno.models.tables.plans import PlanTable
from ripieno.pipeline.ids.catalog import Catalog


class CapGroups:
    """Writes `group_lists` and `group_list_offsets` of `plans`.

    An item is in one group per attribute value.
    """

    def __init__(self, catalog: Catalog, plans: PlanTable) -> None:
        self._catalog, self._plans = catalog, plans
        self._cap_indices: dict[str, int] = {}
        self._applied_change_counts: dict[int, int] = {}
        """By cap index, the number of entries of `catalog.changed_items` already applied."""
        self._group_ids: dict[tuple[int, str | float], int] = {}
        self._list_offsets: dict[tuple[int, ...], int] = {(): 0}
        self._used_length = 1

    def get_cap_index(self, attribute: str) -> int:
        """Return the cap index (from 1) of the normalized `attribute`, after updating its groups."""
        catalog, plans = self._catalog, self._plans
        cap_index = self._cap_indices.setdefault(attribute, len(self._cap_indices) + 1)
        if cap_index == len(plans.group_list_offsets):
            plans.group_list_offsets = resize_rows(plans.group_list_offsets, cap_index + 1)
        if cap_index not in self._applied_change_counts:
            self._write_groups(cap_index, attribute, range(len(catalog.items.names)))
        elif changed_items := catalog.changed_items[self._applied_change_counts[cap_index] :]:
            self._write_groups(cap_index, attribute, changed_items)
        self._applied_change_counts[cap_index] = len(catalog.changed_items)
        return cap_index

    def _write_groups(self, cap_index: int, attribute: str, items: Sequence[int]) -> None:
        """Write the zero-terminated group list of each row in `items`. Identical lists share storage."""
        plans, group_ids = self._plans, self._group_ids
        offsets, new_entries = [], list[int]()
        for values in self._catalog.iter_attribute_values(attribute, items):
            # Values are case-insensitive, except for parent ids.
            keys = {
                value.lower() if type(value) is str and attribute != "parent" else value for value in values
            }
            item_groups = tuple(group_ids.setdefault((cap_index, key), len(group_ids) + 1) for key in keys)
            if item_groups not in self._list_offsets:
                self._list_offsets[item_groups] = self._used_length + len(new_entries)
                new_entries += (*item_groups, 0)
            offsets.append(self._list_offsets[item_groups])
        plans.group_lists = ensure_capacity(plans.group_lists, self._used_length + len(new_entries))
        plans.group_lists[self._used_length : self._used_length + len(new_entries)] = new_entries
        self._used_length += len(new_entries)
        plans.group_counts = ensure_capacity(plans.group_counts, len(group_ids))
        plans.group_list_offsets[cap_index, np.array(items)] = offsets
