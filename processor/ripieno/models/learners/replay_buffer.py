"""A replay buffer of the most recent training examples."""

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.state import ITEM, State, allocate_pool, check_range, per_item, per_user


class ReplayBuffer(State):
    """A ring buffer of (context, target) examples, with sequential ids from 1.

    `capacity` must be a power of two. Each user's examples form a linked list, newest first, so deleting a
    user needs no scan of the buffer.
    """

    DERIVED = ("capacity",)

    def __init__(self, capacity: int, context_size: int) -> None:
        self.capacity = capacity
        self.total_count = 0
        self.targets = allocate_pool(ITEM, capacity)
        """The item to predict, by slot. 0 for a deleted example."""
        self.contexts = allocate_pool(ITEM, capacity, context_size)
        """The items that the target is predicted from, padded with 0."""
        self.previous_offsets = allocate_pool(np.uint32, capacity)
        """Difference in id to the same user's previous example, or 0 if there is none."""
        self.last_example_ids = per_user(np.int64)
        """The head of each user's linked list, or 0."""
        self.target_counts = per_item(np.float32)
        """Number of buffered examples with the item as their target."""

    def get_used_row_count(self) -> int:
        return min(self.total_count, self.capacity)

    def validate(self, user_capacity: int, item_capacity: int) -> None:
        super().validate(user_capacity, item_capacity)
        check_range(self.last_example_ids.max() <= self.total_count, "ReplayBuffer.last_example_ids")

    def drop_items(self, dropped: np.ndarray) -> None:
        """Do nothing: every buffered item is in a user's history, and such items are never dropped."""

    @kernel
    def merge_user(self, user: int, visitor: int) -> None:
        """Merge the linked list of `visitor` into that of `user`, in order of id."""
        current_id, other_id, linked_id = self.last_example_ids[user], self.last_example_ids[visitor], 0
        self.last_example_ids[user], self.last_example_ids[visitor] = max(current_id, other_id), 0
        while self._has_example(max(current_id, other_id)):
            newer_id, older_id = max(current_id, other_id), min(current_id, other_id)
            if linked_id:
                self.previous_offsets[self.get_slot(linked_id)] = linked_id - newer_id
            if not self._has_example(older_id):
                break
            linked_id, current_id, other_id = newer_id, self._get_previous_id(newer_id), older_id

    @kernel
    def get_size(self) -> int:
        return min(self.total_count, self.capacity)

    @kernel
    def get_slot(self, example_id: int) -> int:
        """Return the ring index of `example_id`."""
        return (example_id - 1) & (self.capacity - 1)

    @kernel
    def add_example(self, user: int, item: int, context: np.ndarray) -> None:
        """Append an example of `user` with the target `item`, overwriting the oldest if the buffer is full.

        `context` is truncated or zero-padded to the buffer's context size.
        """
        self.total_count += 1
        slot = self.get_slot(self.total_count)
        self.target_counts[self.targets[slot]] -= self.targets[slot] != 0
        self.target_counts[item] += 1
        self.targets[slot] = item
        for position in range(self.contexts.shape[1]):
            self.contexts[slot, position] = context[position] if position < len(context) else 0
        previous_id = self.last_example_ids[user]
        self.previous_offsets[slot] = (self.total_count - previous_id) * self._has_example(previous_id)
        self.last_example_ids[user] = self.total_count

    @kernel
    def _has_example(self, example_id: int) -> bool:
        return example_id > self.total_count - self.get_size()

    @kernel
    def _get_previous_id(self, example_id: int) -> int:
        offset = self.previous_offsets[self.get_slot(example_id)]
        return example_id - offset if offset else 0

    @kernel
    def forget(self, users: np.ndarray) -> None:
        """Zero the examples of `users`. Their slots stay in the ring until overwritten."""
        for user in users:
            example_id, self.last_example_ids[user] = self.last_example_ids[user], 0
            while self._has_example(example_id):
                slot, example_id = self.get_slot(example_id), self._get_previous_id(example_id)
                self.target_counts[self.targets[slot]] -= self.targets[slot] != 0
                self.targets[slot], self.previous_offsets[slot], self.contexts[slot] = 0, 0, 0
