"""Fixed-length item lists, allocated from a pool only for the users who need one."""

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.state import ITEM, USER, State, allocate_pool, check_range, compact_rows, per_user

BASE_ROW_CAPACITY = 2**14
_USERS_PER_ROW = 8


class UserLists(State):
    """At most one list per user. Row 0 is always empty, and represents the list of a user who has none."""

    DERIVED = ("is_persistent",)

    def __init__(self, length: int, has_scores: bool = False, is_persistent: bool = True) -> None:
        """Store lists of `length` items, with a score per item if `has_scores`.

        Set `is_persistent` to False for lists that matter only during a visit. Their number is then limited
        to `BASE_ROW_CAPACITY` plus an eighth of the users, and rows are evicted in round-robin order.
        """
        self.is_persistent = is_persistent
        self.size = 1
        self.free_list_head = self.eviction_cursor = self.max_user = 0
        self.row_by_user = per_user(np.uint32)
        self.items = allocate_pool(ITEM, 1, length)
        self.scores = allocate_pool(np.float32, 1, length * has_scores)
        self.user_by_row, self.next_free = allocate_pool(USER, 1), allocate_pool(np.uint32, 1)

    def get_used_row_count(self) -> int:
        return self.size

    def reserve(self, user_capacity: int, item_capacity: int) -> None:
        super().reserve(user_capacity, item_capacity)
        self.grow_pools(user_capacity)

    def validate(self, user_capacity: int, item_capacity: int) -> None:
        super().validate(user_capacity, item_capacity)
        rows = (
            self.free_list_head,
            self.eviction_cursor,
            self.row_by_user.max(),
            self.next_free[: self.size].max(initial=0),
        )
        check_range(0 < self.size <= user_capacity, "UserLists.size", f"1 to {user_capacity}", self.size)
        for row in rows:
            check_range(0 <= row < self.size, "a row index of UserLists", f"0 to {self.size - 1}", row)
        max_user = self.max_user
        check_range(max_user < user_capacity, "UserLists.max_user", f"below {user_capacity}", max_user)

    def drop_items(self, dropped: np.ndarray) -> None:
        if self.scores.size:
            compact_rows(dropped, self.items[: self.size], self.scores[: self.size])
        super().drop_items(dropped)

    @kernel
    def acquire_row(self, user: int) -> int:
        """Return the row of `user`, allocating an empty one if necessary."""
        if not self.row_by_user[user]:
            self.max_user = max(self.max_user, user)
            capacity = min(self.max_user, BASE_ROW_CAPACITY + self.max_user // _USERS_PER_ROW)
            if not self.free_list_head and self.size > (self.max_user if self.is_persistent else capacity):
                self.eviction_cursor = self.eviction_cursor % (self.size - 1) + 1
                self.release_row(self.user_by_row[self.eviction_cursor])
            row = self.free_list_head or self.size
            self.free_list_head, self.size = self.next_free[row], max(self.size, row + 1)
            self.row_by_user[user], self.user_by_row[row] = row, user
        return self.row_by_user[user]

    @kernel
    def release_row(self, user: int) -> None:
        """Clear the row of `user`, if any, and add it to the free list."""
        row = self.row_by_user[user]
        if row:
            self.items[row], self.scores[row], self.user_by_row[row], self.row_by_user[user] = 0, 0, 0, 0
            self.next_free[row], self.free_list_head = self.free_list_head, row

    @kernel
    def transfer_row(self, user: int, visitor: int) -> None:
        """Replace the list of `user` with that of `visitor`. If `visitor` has none, `user` has none."""
        self.release_row(user)
        row, self.row_by_user[visitor] = self.row_by_user[visitor], 0
        self.row_by_user[user] = row
        self.user_by_row[row] = user * (row > 0)
        self.max_user = max(self.max_user, user)

    @kernel
    def forget(self, users: np.ndarray) -> None:
        for user in users:
            self.release_row(user)
