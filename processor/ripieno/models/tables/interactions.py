"""A hash table of all (user, item) interactions, which also determines the items that count as seen."""

from typing import NamedTuple

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.simd import bit_length
from ripieno.compute.state import State, aligned_zeros, allocate_pool, check_range, compute_capacity, per_user
from ripieno.compute.vectors import MASKED_SCORE, int64
from ripieno.models.event import DAY_MS, SECOND_MS, Event
from ripieno.models.tables.dislike_times import MAX_DISLIKES, UNKNOWN_TIME_SLOT, DislikeTimes
from ripieno.models.tables.slots import SlotMap

CELL_ITEM, SEEN_AT, INTERACTED_AT, INTERACTION_COUNT, DECAYED_COUNT = range(5)
"""The columns of a cell. Times come from `encode_timestamp`, and 0 means never. `DECAYED_COUNT` is the
exponentially decayed interaction count as of `INTERACTED_AT`, multiplied by `DECAYED_COUNT_SCALE`.
"""

DECAYED_COUNT_SCALE = 256
DECAY_RATE_PER_SECOND = np.log(2) / (90 * DAY_MS // SECOND_MS)
"""A half-life of 90 days."""

_NO_EXPIRY_SECONDS = 2**40
DISLIKED = 2**32 - MAX_DISLIKES
"""The lowest `SEEN_AT` of a disliked item. It exceeds every cutoff, so the item always counts as seen."""
_MAX_SEEN_AT = 2**32 - 1
"""The `SEEN_AT` of a disliked item is this minus its slot in `DislikeTimes`."""

_MIN_SIZE_CLASS = 1
_LOOKUP_COST_IN_CELLS = 4
"""One hash lookup costs about as much as scanning this many consecutive cells."""


@kernel
def encode_timestamp(time_ms: int) -> int:
    """Convert `time_ms` to Unix seconds plus 1, capped below `DISLIKED`."""
    return min(time_ms // SECOND_MS + 1, DISLIKED - 1)


@kernel
def _get_size_class(size: int) -> int:
    """Return log2 of the cell count of a table for `size` interactions, at a load factor of at most 3/4."""
    return max(_MIN_SIZE_CLASS, bit_length(max(4 * size - 1, 0) // 3))


@kernel
def _needs_resize(size: int) -> bool:
    """Return whether growing from `size - 1` to `size` interactions requires a new table."""
    return size == 1 or _get_size_class(size) > _get_size_class(size - 1)


class UserInteractions(NamedTuple):
    """A view of one user's hash table. Kernels can return an array view only inside a tuple."""

    cells: np.ndarray


@kernel
def compute_cell_count(size: int) -> int:
    """Return the number of cells, a power of two, in a table for `size` interactions."""
    return 1 << _get_size_class(size)


@kernel
def probe_table(table: np.ndarray, item: int) -> int:
    """Return the index of the cell of `item` in `table`, or of the empty cell where linear probing ends."""
    mask = len(table) - 1
    index = (item * 0x9E3779B1 >> 15) & mask
    while table[index, CELL_ITEM] != item and table[index, CELL_ITEM]:
        index = (index + 1) & mask
    return index


@kernel
def get_cell_value(table: UserInteractions, item: int, column: int) -> int:
    """Return `column` of the cell of `item` in `table`, or 0 if the item is absent."""
    return table.cells[probe_table(table.cells, item), column]


@kernel
def sample_items(table: UserInteractions, random_bits: int, out: np.ndarray) -> int:
    """Write up to `len(out)` items of `table` to `out`, except disliked ones, and return their count.

    The sample is a cyclic scan of the cells, which starts at an offset given by `random_bits`.
    """
    cells, count = table.cells, 0
    for index in range(random_bits, random_bits + len(cells)):
        cell = cells[index & len(cells) - 1]
        out[count] = cell[CELL_ITEM]
        count += (cell[CELL_ITEM] != 0) & (cell[SEEN_AT] < DISLIKED)
        if count == len(out):
            break
    return count


@kernel
def update_cell(cell: np.ndarray, time_ms: int, marks_seen: bool) -> None:
    """Record an interaction at `time_ms` in `cell`. `SEEN_AT` is updated only if `marks_seen`."""
    timestamp = encode_timestamp(time_ms)
    if marks_seen:
        cell[SEEN_AT] = max(cell[SEEN_AT], timestamp)
    if len(cell) > INTERACTION_COUNT:
        decay = np.exp(-DECAY_RATE_PER_SECOND * abs(timestamp - int64(cell[INTERACTED_AT])))
        decayed_count = (
            cell[DECAYED_COUNT] * decay + DECAYED_COUNT_SCALE
            if timestamp >= cell[INTERACTED_AT]
            else cell[DECAYED_COUNT] + decay * DECAYED_COUNT_SCALE
        )
        cell[INTERACTED_AT] = max(cell[INTERACTED_AT], timestamp)
        cell[DECAYED_COUNT] = min(decayed_count, 2.0**31)
        cell[INTERACTION_COUNT] += 1


class InteractionTable(State):
    """One open-addressing hash table per user, each contiguous in a shared pool for memory locality.

    Cell 0 is always empty, and represents a missing interaction. Tables that a resize frees are reused.

    Of an item's dislikes and the events that mark it as seen, the latest by event time determines `SEEN_AT`.
    """

    def __init__(self, last_column: int) -> None:
        """Store the columns from `CELL_ITEM` up to and including `last_column`."""
        self.cells = allocate_pool(np.uint32, 1, last_column + 1)
        self.used_cell_count = 1
        self.free_list_heads = aligned_zeros(np.int64, 32)
        """The offset of the first free table of each size class. A free table's first cell links to the next.
        """
        self.offsets = per_user(np.uint32)
        """The offset of the user's table in `cells`, or 0."""
        self.sizes = per_user(np.int32)
        """The number of distinct items in the user's table."""
        self.dislike_times = DislikeTimes()
        self.seen_ttl_seconds = _NO_EXPIRY_SECONDS
        self._required_cell_count = self._required_dislike_count = 0

    def set_rules(self, repeats: bool, seen_days: float | None) -> None:
        """Make items count as seen for `seen_days`, or forever if None. With `repeats`, only dislikes do."""
        seconds = _NO_EXPIRY_SECONDS if seen_days is None else round(seen_days * DAY_MS / SECOND_MS)
        self.seen_ttl_seconds = -_NO_EXPIRY_SECONDS if repeats else seconds

    def get_used_row_count(self) -> int:
        return self.used_cell_count

    def grow_pool(self) -> None:
        """Allocate the cells that the last capacity check required, since kernels cannot allocate.

        Call it when `has_capacity` returns False, and then retry.
        """
        self.grow_pools(compute_capacity(self._required_cell_count))
        self.dislike_times.grow_pools(compute_capacity(self._required_dislike_count))

    def merge_user(self, user: int, visitor: int) -> None:
        while not self._try_merge(user, visitor):
            self.grow_pool()

    def get_referenced_item_mask(self, item_capacity: int) -> np.ndarray:
        """Return a mask of length `item_capacity` of the items that are in any user's table."""
        mask = np.zeros(item_capacity, np.bool_)
        self._mark_referenced_items(mask)
        return mask

    def validate(self, user_capacity: int, item_capacity: int) -> None:
        """Check that the used and free tables partition the used cells, and that `sizes` matches them."""
        super().validate(user_capacity, item_capacity)
        cell_items = self.cells[: self.used_cell_count, CELL_ITEM].copy()
        sizes = self.sizes[self.sizes != 0].astype(np.int64)
        cell_count, min_size = self.used_cell_count, sizes.min(initial=0)
        check_range(cell_count > 0, "InteractionTable.used_cell_count", "at least 1", cell_count)
        check_range(min_size >= 0, "InteractionTable.sizes", "at least 0", min_size)
        is_consistent = np.array_equal(self.offsets != 0, self.sizes != 0)
        check_range(is_consistent, "InteractionTable.offsets", "0 exactly where the size is 0")
        tables = [(0, 1, 0)]
        tables += zip(
            self.offsets[self.offsets != 0],
            [1 << _get_size_class(size) for size in sizes],
            sizes,
            strict=True,
        )
        for size_class, start in enumerate(self.free_list_heads.tolist()):
            while start:
                check_range(
                    0 < start < cell_count and len(tables) < cell_count,
                    "a free list of InteractionTable",
                    f"offsets from 1 to {cell_count - 1} without a cycle",
                    start,
                )
                tables.append((start, 1 << size_class, 0))
                next_start, cell_items[start] = int(cell_items[start]), 0
                start = next_start
        starts, lengths, counts = np.array(sorted(tables), np.int64).T
        is_partition = np.array_equal(starts + lengths, [*starts[1:], cell_count])
        check_range(is_partition, "InteractionTable.offsets", f"tables that partition {cell_count} cells")
        has_matching_sizes = np.array_equal(np.add.reduceat(cell_items != 0, starts, dtype=np.int64), counts)
        check_range(has_matching_sizes, "InteractionTable.sizes", "each table's number of occupied cells")
        max_item, item_limit = cell_items.max(), item_capacity - 1
        check_range(max_item < item_limit, "InteractionTable.cells", f"items below {item_limit}", max_item)
        seen_times = self.cells[:cell_count, SEEN_AT : SEEN_AT + 1]
        dislike_slots = _MAX_SEEN_AT - seen_times[seen_times >= DISLIKED]
        self.dislike_times.validate_slots(dislike_slots)

    @kernel
    def add_event(self, event: Event) -> None:
        """Record `event`, as a dislike if its weight is negative. Check `has_capacity` first."""
        cell = self.cells[self.insert_cell(event.user, event.item)]
        if event.weight < 0:
            if self._is_superseded_by_dislike(cell[SEEN_AT], event.time):
                self._release_dislike(cell[SEEN_AT])
                cell[SEEN_AT] = _MAX_SEEN_AT - self.dislike_times.acquire_slot(event.time)
            return
        if event.marks_seen and cell[SEEN_AT] >= DISLIKED:
            slot = _MAX_SEEN_AT - int64(cell[SEEN_AT])
            is_later = event.time >= self.dislike_times.times[slot]
            if (not event.is_backfill) if slot == UNKNOWN_TIME_SLOT else is_later:
                self.dislike_times.release_slot(slot)
                cell[SEEN_AT] = 0
        update_cell(cell, event.time, event.marks_seen)

    @kernel
    def _is_superseded_by_dislike(self, seen_at: int, time_ms: int) -> bool:
        """Return whether a dislike at `time_ms` replaces the `SEEN_AT` value `seen_at`. It wins a tie."""
        if seen_at >= DISLIKED:
            return time_ms >= self.dislike_times.times[_MAX_SEEN_AT - seen_at]
        return encode_timestamp(time_ms) >= seen_at

    @kernel
    def _release_dislike(self, seen_at: int) -> None:
        """Free the slot of the `SEEN_AT` value `seen_at`, if it is a dislike."""
        if seen_at >= DISLIKED:
            self.dislike_times.release_slot(_MAX_SEEN_AT - seen_at)

    @kernel
    def _merge_seen_at(self, first: int, second: int) -> int:
        """Return the later of the `SEEN_AT` values `first` and `second`, and release the other."""
        lower, higher = min(first, second), max(first, second)
        slot = _MAX_SEEN_AT - higher
        is_lower_later = higher >= DISLIKED and not self._is_superseded_by_dislike(
            lower, self.dislike_times.times[slot]
        )
        # A dislike of unknown time is kept, unless the other value is a dislike too.
        if is_lower_later and (slot != UNKNOWN_TIME_SLOT or lower >= DISLIKED):
            self._release_dislike(higher)
            return lower
        self._release_dislike(lower)
        return higher

    @kernel
    def get_user_table(self, user: int) -> UserInteractions:
        """Return the hash table of `user`, which is the empty cell 0 if they have no interactions."""
        start = self.offsets[user]
        return UserInteractions(
            self.cells[start : start + (compute_cell_count(self.sizes[user]) if start else 1)]
        )

    @kernel
    def find_cell(self, user: int, item: int) -> int:
        """Return the index in `cells` of the cell of (`user`, `item`), or of an empty cell."""
        return self.offsets[user] + probe_table(self.get_user_table(user).cells, item)

    @kernel
    def get_count(self, user: int, item: int) -> int:
        """Return the number of interactions of `user` with `item`."""
        return get_cell_value(self.get_user_table(user), item, INTERACTION_COUNT)

    @kernel
    def is_seen(self, user: int, item: int, now: int) -> bool:
        """Return whether `item` counts as seen by `user` at `now`, in Unix milliseconds."""
        return get_cell_value(self.get_user_table(user), item, SEEN_AT) > self.get_seen_cutoff(now)

    @kernel
    def has_seen_ttl(self) -> bool:
        """Return whether the rules let seen items expire, which is immediate if repeats are allowed."""
        return self.seen_ttl_seconds < _NO_EXPIRY_SECONDS

    @kernel
    def get_seen_cutoff(self, now: int) -> int:
        """Return the `SEEN_AT` above which an item counts as seen at `now`, in Unix milliseconds."""
        return min(max(encode_timestamp(now) - self.seen_ttl_seconds, 0), DISLIKED - 1)

    @kernel
    def mask_seen(self, table: UserInteractions, now: int, slots: SlotMap, scores: np.ndarray) -> None:
        """Write `MASKED_SCORE` to `scores` at the `slots` of the items of `table` that are seen at `now`.

        It either scans the table or looks up each slot, whichever is cheaper. Slot 0 may be masked too.
        """
        cutoff = self.get_seen_cutoff(now)
        if len(table.cells) <= _LOOKUP_COST_IN_CELLS * slots.size:
            for cell in table.cells:
                scores[slots.slot_by_item[cell[CELL_ITEM]] * (cell[SEEN_AT] > cutoff)] = MASKED_SCORE
        else:
            for slot in range(1, slots.size):
                if get_cell_value(table, slots.items[slot], SEEN_AT) > cutoff:
                    scores[slot] = MASKED_SCORE

    @kernel
    def insert_cell(self, user: int, item: int) -> int:
        """Return the index in `cells` of the cell of (`user`, `item`), inserting it if necessary."""
        index = self.find_cell(user, item)
        if not self.cells[index, CELL_ITEM]:
            size = self.sizes[user] + 1
            if _needs_resize(size):
                self._rehash_user(user, _get_size_class(size))
            self.sizes[user] = size
            index = self.find_cell(user, item)
            self.cells[index, CELL_ITEM] = item
        return index

    @kernel
    def _rehash_user(self, user: int, size_class: int) -> None:
        """Move the interactions of `user` to a table of `size_class`, and free the old table."""
        cells, start = self.cells, self.free_list_heads[size_class]
        if start:
            self.free_list_heads[size_class], cells[start, CELL_ITEM] = cells[start, CELL_ITEM], 0
        else:
            start = self.used_cell_count
            if start + (1 << size_class) > len(cells):
                raise MemoryError("InteractionTable is full. Call has_capacity and grow_pool first.")
            self.used_cell_count += 1 << size_class
        table = cells[start : start + (1 << size_class)]
        for cell in self.get_user_table(user).cells:
            if cell[CELL_ITEM]:
                index = probe_table(table, cell[CELL_ITEM])
                for column in range(len(cell)):
                    table[index, column] = cell[column]
        self._free_user_table(user)
        self.offsets[user] = start

    @kernel
    def _free_user_table(self, user: int) -> None:
        start, size_class = self.offsets[user], _get_size_class(self.sizes[user])
        if start:
            self.get_user_table(user).cells[:] = 0
            self.cells[start, CELL_ITEM] = self.free_list_heads[size_class]
            self.free_list_heads[size_class] = start

    @kernel
    def forget(self, users: np.ndarray) -> None:
        for user in users:
            if self.dislike_times.used_slot_count > 1:
                for cell in self.get_user_table(user).cells:
                    self._release_dislike(cell[SEEN_AT])
            self._free_user_table(user)

    @kernel
    def has_capacity(self, events: np.ndarray) -> bool:
        """Return whether the pool can hold a new interaction for each of `events`, an `EVENT_DTYPE` array."""
        self._required_cell_count = self.used_cell_count
        self._required_dislike_count = self.dislike_times.used_slot_count
        for event in events:
            self._required_dislike_count += event.weight < 0
            self.sizes[event.user] += 1
            size = self.sizes[event.user]
            self._required_cell_count += compute_cell_count(size) * _needs_resize(size)
        for event in events:
            self.sizes[event.user] -= 1
        has_dislike_capacity = self._required_dislike_count <= len(self.dislike_times.times)
        return has_dislike_capacity and self._required_cell_count <= len(self.cells)

    @kernel
    def _try_merge(self, user: int, visitor: int) -> bool:
        """Add the interactions of `visitor` to `user`, or return False if the pool must grow first.

        Counts are summed, and the later of two timestamps is kept. Dislike slots move to `user`.
        """
        max_merged_size = self.sizes[user] + self.sizes[visitor]
        self._required_cell_count = self.used_cell_count + 2 * compute_cell_count(max_merged_size)
        if self._required_cell_count > len(self.cells):
            return False
        for visitor_cell in self.get_user_table(visitor).cells:
            if visitor_cell[CELL_ITEM]:
                cell = self.cells[self.insert_cell(user, visitor_cell[CELL_ITEM])]
                for column in range(SEEN_AT, len(cell)):
                    if column == SEEN_AT:
                        cell[column] = self._merge_seen_at(cell[column], visitor_cell[column])
                        visitor_cell[column] = 0
                    elif column == INTERACTED_AT:
                        cell[column] = max(cell[column], visitor_cell[column])
                    else:
                        cell[column] += visitor_cell[column]
        return True

    @kernel
    def _mark_referenced_items(self, mask: np.ndarray) -> None:
        for user in range(len(self.offsets)):
            for cell in self.get_user_table(user).cells:
                mask[cell[CELL_ITEM]] = True
