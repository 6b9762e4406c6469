"""Each user's most recent items. A row holds distinct items, newest first, and is zero-padded."""

from typing import NamedTuple

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.state import ITEM, per_user
from ripieno.models.tables.user_lists import UserLists


class RecentItemsView(NamedTuple):
    """A view of one user's row. Kernels can return an array view only inside a tuple."""

    items: np.ndarray


@kernel
def move_to_front(row: np.ndarray, item: int) -> None:
    """Move or insert `item` at the front of `row`. An insertion into a full row drops the oldest item."""
    displaced = item
    for index in range(len(row)):
        row[index], displaced = displaced, row[index]
        if displaced == item:
            break


@kernel
def count_items(row: np.ndarray) -> int:
    """Return the number of nonzero elements of `row`."""
    count = 0
    for item in row:
        count += item != 0
    return count


class RecentItems(UserLists):
    """Up to `depth` recent items per user.

    Most visitors interact with only one item, so a full row is allocated on a user's second distinct item.
    """

    def __init__(self, depth: int) -> None:
        super().__init__(depth)
        self.last_items = per_user(ITEM, 1)

    def get_item_list(self, user: int) -> list[int]:
        """Return the items of `user`, newest first."""
        row = self.items[self.row_by_user[user]] if self.row_by_user[user] else self.last_items[user]
        return row[row > 0].tolist()

    @kernel
    def get_view(self, user: int) -> RecentItemsView:
        """Return the row of `user`, which has length 1 until their second distinct item."""
        row = self.row_by_user[user]
        return RecentItemsView(self.items[row] if row else self.last_items[user])

    @kernel
    def push_front(self, user: int, item: int) -> None:
        """Make `item` the most recent item of `user`."""
        self._ensure_row(user, item)
        move_to_front(self.get_view(user).items, item)
        self.last_items[user, 0] = item

    @kernel
    def push_back(self, user: int, item: int) -> None:
        """Append `item` as the oldest item of `user`, unless it is present or the row is full."""
        self._ensure_row(user, item)
        row = self.get_view(user).items
        for index in range(len(row)):
            if row[index] == item or not row[index]:
                row[index] = item
                break

    @kernel
    def merge_user(self, user: int, visitor: int) -> None:
        visitor_items = self.get_view(visitor).items
        for index in range(count_items(visitor_items) - 1, -1, -1):
            self.push_front(user, visitor_items[index])

    @kernel
    def _ensure_row(self, user: int, item: int) -> None:
        """Allocate a full row for `user` if `item` is their second distinct item."""
        last_item = self.last_items[user, 0]
        if last_item and last_item != item and not self.row_by_user[user]:
            self.items[self.acquire_row(user), 0] = last_item
