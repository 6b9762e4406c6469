"""A two-way mapping between a small set of items and dense slots, which index arrays of scores."""

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.state import ITEM, State, check_range, per_item
from ripieno.compute.vectors import int64, uint64

UNLIMITED = 2**32


class SlotMap(State):
    """Assigns consecutive slots from 1 to items. `size` and `max_size` include slot 0.

    Every item outside the set maps to slot 0, so writing a score needs no branch.
    """

    DERIVED = ("max_size",)

    def __init__(self, max_size: int = UNLIMITED) -> None:
        self.max_size = max_size
        self.size = 1
        self.items = per_item(ITEM)
        self.slot_by_item = per_item(np.uint32)

    def validate(self, user_capacity: int, item_capacity: int) -> None:
        super().validate(user_capacity, item_capacity)
        max_size = min(self.max_size, item_capacity - 1)
        check_range(1 <= self.size <= max_size, "SlotMap.size", f"1 to {max_size}", self.size)
        assigned_items = self.items[1 : self.size]
        is_inverse = np.array_equal(self.slot_by_item[assigned_items], np.arange(1, self.size))
        check_range(
            assigned_items.all()
            and is_inverse
            and np.count_nonzero(self.slot_by_item) == len(assigned_items),
            "SlotMap.slot_by_item",
            "the inverse of SlotMap.items",
        )

    @kernel
    def get_or_assign(self, item: int) -> int:
        """Return the slot of `item`, assigning one if necessary, or 0 if it is new and the map is full."""
        slot, self.size = _get_or_assign_slot(
            self.slot_by_item, self.items, item, uint64(self.size), uint64(self.max_size)
        )
        return int64(slot)

    @kernel
    def add_scores(self, items: np.ndarray, scores: np.ndarray, scale: float, sums: np.ndarray) -> None:
        """Assign slots to the zero-terminated `items`, and add `scale * scores` to those slots of `sums`."""
        size, max_size = uint64(self.size), uint64(self.max_size)
        for index in range(len(items)):
            item = items[index]
            if not item:
                break
            slot, size = _get_or_assign_slot(self.slot_by_item, self.items, item, size, max_size)
            sums[slot] += scale * scores[index]
        self.size = size

    @kernel
    def clear(self) -> None:
        for item in self.items[1 : self.size]:
            self.slot_by_item[item] = 0
        self.size = 1


@kernel
def _get_or_assign_slot(
    slot_by_item: np.ndarray, items: np.ndarray, item: int, size: int, max_size: int
) -> tuple[int, int]:
    """Return the slot of `item`, and the new `size`.

    This is the innermost loop of retrieval. It does not branch on `is_new`, which is unpredictable, and uses
    unsigned indices to avoid Numba's check for negative ones.
    """
    slot = uint64(slot_by_item[item])
    if size == max_size:
        return slot, size
    is_new = uint64(slot == 0)
    slot |= size & -is_new
    items[size], slot_by_item[item] = item, slot
    return slot, size + is_new
