"""A bounded cache of the items with the most recent and frequent interactions."""

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.state import per_item
from ripieno.models.tables.slots import SlotMap

_MAX_REFERENCE_COUNT = 8


class ClockItemCache(SlotMap):
    """A `SlotMap` with generalized CLOCK eviction.

    When all slots are in use, a cursor cycles through them and decrements their reference counts. A new item
    replaces the first item whose count is 0.
    """

    def __init__(self, max_size: int) -> None:
        super().__init__(max_size)
        self.eviction_cursor = 0
        self.reference_counts = per_item(np.uint8)

    def drop_items(self, dropped: np.ndarray) -> None:
        """Remove the items in the mask `dropped`, and compact the remaining slots in order."""
        keep_mask = ~dropped[self.items[: self.size]]
        self.size, self.eviction_cursor = int(keep_mask.sum()), 0
        for array in (self.items, self.reference_counts):
            array[: self.size], array[self.size :] = array[: len(keep_mask)][keep_mask], 0
        self.slot_by_item[dropped], self.slot_by_item[self.items[: self.size]] = 0, np.arange(self.size)

    @kernel
    def record_access(self, item: int) -> int:
        """Increment the reference count of `item`, inserting it if necessary, and return its slot."""
        slot = self.get_or_assign(item)
        while not slot:
            self.eviction_cursor = self.eviction_cursor % (self.size - 1) + 1
            if self.reference_counts[self.eviction_cursor]:
                self.reference_counts[self.eviction_cursor] -= 1
            else:
                slot = self.eviction_cursor
                self.slot_by_item[self.items[slot]] = 0
                self.items[slot], self.slot_by_item[item] = item, slot
        self.reference_counts[slot] = min(self.reference_counts[slot] + 1, _MAX_REFERENCE_COUNT)
        return slot
