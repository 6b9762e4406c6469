"""A node's candidate items, stored in tiles so that one matrix product scores a batch of queries."""

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.simd import LANES
from ripieno.compute.state import ITEM, ScratchState, State, aligned_zeros, resize_rows
from ripieno.compute.vectors import (
    ACCUMULATE,
    MASKED_SCORE,
    OVERWRITE,
    ZERO,
    fill_row,
    mask_padding,
    matmul_tile,
    pad_to_lanes,
)
from ripieno.models.tables.clock_cache import ClockItemCache
from ripieno.models.tables.slots import UNLIMITED

_MAX_PENDING_QUERIES = 16
_MAX_PENDING_UPDATES = 4 * LANES


class PendingQueries(ScratchState):
    """Queued query vectors and their score buffers, one row per query."""

    def __init__(self, width: int) -> None:
        self.count = 0
        self.vectors = aligned_zeros(np.float32, _MAX_PENDING_QUERIES, width)
        self.tags = aligned_zeros(np.int64, _MAX_PENDING_QUERIES)
        """The caller's identifier of each query."""
        self.slot_counts = aligned_zeros(np.int64, _MAX_PENDING_QUERIES)
        """Number of shortlist slots when the query was enqueued."""
        self.update_counts = aligned_zeros(np.int64, _MAX_PENDING_QUERIES)
        """Number of queued updates that precede the query."""
        self.scores = aligned_zeros(np.float32, _MAX_PENDING_QUERIES, 0)
        self.update_scores = aligned_zeros(np.float32, _MAX_PENDING_QUERIES, _MAX_PENDING_UPDATES)


class PendingUpdates(ScratchState):
    """Queued item vectors that have yet to be written to their shortlist slots."""

    def __init__(self, width: int) -> None:
        self.count = self.applied_count = 0
        self.slots = aligned_zeros(ITEM, _MAX_PENDING_UPDATES)
        self.items = aligned_zeros(np.uint32, _MAX_PENDING_UPDATES)
        self.tiles = aligned_zeros(np.float32, _MAX_PENDING_UPDATES // LANES, width, LANES)


class Shortlist(State):
    """The output vectors of at most `max_size` items (None: unlimited), scored in batches.

    Queries and updates are queued and take effect in order. Each query is scored against the vectors as of
    its enqueueing, by the same floating-point operations in the same order, so the result does not depend on
    the batch boundaries.

    To drain the queues, call `score_queries`, `finalize_query` for each row, and `flush_updates`.
    """

    def __init__(self, width: int, max_size: int | None) -> None:
        self.slots = ClockItemCache(max_size or UNLIMITED)
        self.items = aligned_zeros(ITEM, LANES)
        """The item in each slot, as of the last applied update."""
        self.tiles = aligned_zeros(np.float32, 1, width, LANES)
        """The slots' vectors as columns, `LANES` slots per tile."""
        self.queries, self.updates = PendingQueries(width), PendingUpdates(width)

    def reserve(self, user_capacity: int, item_capacity: int) -> None:
        super().reserve(user_capacity, item_capacity)
        size = pad_to_lanes(min(item_capacity, self.slots.max_size))
        if size > len(self.items):
            self.items = resize_rows(self.items, size)
            self.tiles = resize_rows(self.tiles, size // LANES)
        if size > self.queries.scores.shape[1]:
            # A row stride of an odd multiple of LANES avoids cache set conflicts between rows.
            self.queries.scores = aligned_zeros(np.float32, _MAX_PENDING_QUERIES, (size // LANES | 1) * LANES)

    def drop_items(self, dropped: np.ndarray) -> None:
        """Remove the items flagged in `dropped`, and compact the remaining slots in order."""
        old_slots = np.flatnonzero(~dropped[self.items[: self.slots.size]])
        new_slots = np.arange(len(old_slots))
        vectors = self.tiles[old_slots // LANES, :, old_slots % LANES]
        self.tiles[new_slots // LANES, :, new_slots % LANES] = vectors
        self.items[new_slots], self.items[len(old_slots) :] = self.items[old_slots], 0
        self.slots.drop_items(dropped)

    @kernel
    def is_full(self, update_count: int) -> bool:
        """Return whether the queues lack capacity for one more query or `update_count` more updates."""
        return (
            self.queries.count == _MAX_PENDING_QUERIES
            or self.updates.count + update_count > _MAX_PENDING_UPDATES
        )

    @kernel
    def enqueue_update(self, slot: int, vector: np.ndarray) -> None:
        """Queue `vector` as the new vector of `slot`."""
        updates, index = self.updates, self.updates.count
        updates.slots[index], updates.items[index] = slot, self.slots.items[slot]
        tile = updates.tiles[index // LANES]
        for factor in range(len(tile)):
            tile[factor, index % LANES] = vector[factor]
        updates.count += 1

    @kernel
    def enqueue_query(self, tag: int) -> int:
        """Queue the vector in the next row of `queries.vectors` under `tag`, and return that row's index.

        The caller may then exclude slots by writing `MASKED_SCORE` to the same row of `queries.scores`.
        """
        queries, row, size = self.queries, self.queries.count, self.slots.size
        fill_row(queries.scores[row], size, ZERO)
        mask_padding(queries.scores[row], size)
        queries.tags[row] = tag
        queries.slot_counts[row] = size
        queries.update_counts[row] = self.updates.count
        queries.count += 1
        return row

    @kernel
    def score_queries(self) -> None:
        """Score all queued queries against the stored vectors and against the queued updates."""
        queries, updates = self.queries, self.updates
        for tile in range(pad_to_lanes(self.slots.size) // LANES):
            matmul_tile(
                queries.vectors, queries.count, self.tiles[tile], queries.scores, tile * LANES, 0, ACCUMULATE
            )
        for tile in range(pad_to_lanes(updates.count) // LANES):
            matmul_tile(
                queries.vectors,
                queries.count,
                updates.tiles[tile],
                queries.update_scores,
                tile * LANES,
                0,
                OVERWRITE,
            )

    @kernel
    def finalize_query(self, row: int) -> None:
        """Correct the scores of query `row` for the updates that precede it, and apply those updates.

        Call this after `score_queries`, for each row in ascending order.
        """
        scores, corrections = self.queries.scores[row], self.queries.update_scores[row]
        for index in range(self.queries.update_counts[row]):
            slot = self.updates.slots[index]
            scores[slot] = corrections[index] if scores[slot] > MASKED_SCORE else MASKED_SCORE
        self._apply_updates(self.queries.update_counts[row])

    @kernel
    def flush_updates(self) -> None:
        """Apply the remaining updates, and clear both queues."""
        self._apply_updates(self.updates.count)
        self.queries.count = self.updates.count = self.updates.applied_count = 0

    @kernel
    def _apply_updates(self, end: int) -> None:
        """Write the queued updates before index `end` to `items` and `tiles`."""
        updates = self.updates
        for index in range(updates.applied_count, end):
            slot = updates.slots[index]
            self.items[slot] = updates.items[index]
            source_tile, tile = updates.tiles[index // LANES], self.tiles[slot // LANES]
            for factor in range(len(tile)):
                tile[factor, slot % LANES] = source_tile[factor, index % LANES]
        updates.applied_count = end
