"""Row allocation and eviction in `UserLists` and `RecentItems`."""

import numpy as np

from ripieno.compute.state import compute_capacity
from ripieno.models.tables.recent_items import RecentItems
from ripieno.models.tables.user_lists import BASE_ROW_CAPACITY, UserLists

USER_COUNT = 2 * BASE_ROW_CAPACITY


def make_filled_lists(is_persistent):
    lists = UserLists(2, is_persistent=is_persistent)
    lists.reserve(compute_capacity(USER_COUNT + 1), compute_capacity(USER_COUNT + 1))
    for user in range(1, USER_COUNT + 1):
        row = lists.items[lists.acquire_row(user)]
        assert not row[0]
        row[0] = user
    lists.validate(compute_capacity(USER_COUNT + 1), compute_capacity(USER_COUNT + 1))
    retained_users = np.flatnonzero(lists.row_by_user)
    assert (lists.items[lists.row_by_user[retained_users], 0] == retained_users).all()
    return lists, retained_users


def test_persistent_lists_are_retained_and_deleted_rows_reused():
    lists, retained_users = make_filled_lists(is_persistent=True)
    assert len(retained_users) == USER_COUNT
    row = lists.row_by_user[7]
    lists.forget(np.array([7], np.uint32))
    assert (lists.acquire_row(USER_COUNT + 1), lists.size) == (row, USER_COUNT + 1)


def test_evictable_lists_retain_recent_users():
    _, retained_users = make_filled_lists(is_persistent=False)
    assert len(retained_users) == BASE_ROW_CAPACITY + USER_COUNT // 8
    assert np.isin(np.arange(USER_COUNT - BASE_ROW_CAPACITY // 2, USER_COUNT + 1), retained_users).all()


def test_recent_items_row_is_allocated_on_second_item():
    recent_items = RecentItems(3)
    recent_items.reserve(32, 32)
    for user, item in [(1, 5), (1, 5), (2, 6)]:
        recent_items.push_front(user, item)
    assert [recent_items.get_item_list(user) for user in (1, 2, 3)] == [[5], [6], []]
    assert recent_items.size == 1
    recent_items.push_back(1, 7)
    recent_items.push_front(1, 8)
    recent_items.merge_user(2, 1)
    assert (recent_items.get_item_list(1), recent_items.get_item_list(2)) == ([8, 5, 7], [8, 5, 7])
