"""The times of the current dislikes. They are rare, so they are stored outside the interactions' cells."""

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.state import State, allocate_pool, check_range

MAX_DISLIKES = 2**28
UNKNOWN_TIME_SLOT = 0
"""The slot that is shared by all dislikes from formats 1 and 2, which stored no time."""


class DislikeTimes(State):
    """A pool of slots with a free list. Each slot holds the time of one dislike, in Unix milliseconds."""

    def __init__(self) -> None:
        self.times = allocate_pool(np.int64, 1)
        """A free slot holds the index of the next free slot, or 0."""
        self.used_slot_count = 1
        self.free_list_head = 0

    def get_used_row_count(self) -> int:
        return self.used_slot_count

    def validate_slots(self, referenced_slots: np.ndarray) -> None:
        """Check that `referenced_slots` and the free list together contain each slot from 1 exactly once."""
        slots, slot = referenced_slots[referenced_slots != UNKNOWN_TIME_SLOT].tolist(), self.free_list_head
        while 0 < slot < self.used_slot_count and len(slots) < self.used_slot_count:
            slots.append(slot)
            slot = self.times.item(slot)
        is_partition = not slot and sorted([UNKNOWN_TIME_SLOT, *slots]) == [*range(self.used_slot_count)]
        check_range(is_partition, "DislikeTimes.times", "slots that are each referenced once or free")

    @kernel
    def acquire_slot(self, time_ms: int) -> int:
        """Store `time_ms` in a free slot, and return that slot."""
        slot = self.free_list_head
        if slot:
            self.free_list_head = self.times[slot]
        else:
            slot = self.used_slot_count
            if slot >= min(len(self.times), MAX_DISLIKES):
                raise MemoryError("DislikeTimes is full. Call has_capacity and grow_pool first.")
            self.used_slot_count += 1
        self.times[slot] = time_ms
        return slot

    @kernel
    def release_slot(self, slot: int) -> None:
        """Erase the time in `slot`, and add it to the free list, unless it is `UNKNOWN_TIME_SLOT`."""
        if slot != UNKNOWN_TIME_SLOT:
            self.times[slot], self.free_list_head = self.free_list_head, slot
