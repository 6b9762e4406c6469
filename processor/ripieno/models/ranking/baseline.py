"""The popularity baseline that the summary reports. No recommendation depends on it."""

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.simd import LANES
from ripieno.compute.state import Arrays, State, aligned_zeros, per_item, resize_rows
from ripieno.models.event import Event
from ripieno.models.ranking.item_filter import ItemFilter
from ripieno.models.records import CUTOFF
from ripieno.models.tables.interactions import SEEN_AT, InteractionTable, UserInteractions, get_cell_value

HALF_LIVES = (30, 200, 2000, 20_000)
"""In counted events."""

_DECAY_RATES = np.log(2) / np.array(HALF_LIVES)
_TOP_SIZE = 256
"""The number of items that are kept sorted per half-life. A power of two."""
_BLOCK_SIZE = LANES
"""The number of consecutive items that share a maximum score. It divides every item capacity."""


class Baseline(State):
    """An exact, exponentially decayed event count per item, at each of `HALF_LIVES`.

    Every event except a dislike counts 1, regardless of its weight, rate limits and time. A user's list is
    the top `CUTOFF` of the items that are not seen in `interactions` and not blocked by `item_filter`.
    """

    def __init__(self, interactions: InteractionTable, item_filter: ItemFilter) -> None:
        self.clock = 0
        """Advances by 1 before each counted event."""
        self.scores = per_item(np.float64, len(HALF_LIVES))
        """`log(Σ 2^(clock / half_life))` over the item's events, which is positive, or 0 if it has none.

        It orders items as their decayed counts do, but an event changes only the score of its own item.
        """
        self.visit_hit_counts = aligned_zeros(np.int64, len(HALF_LIVES))
        """For each half-life, its hits on the first events of visits."""
        self._interactions, self._item_filter = interactions, item_filter
        self._top_items = aligned_zeros(np.uint32, len(HALF_LIVES), _TOP_SIZE)
        self._top_scores = aligned_zeros(np.float64, len(HALF_LIVES), _TOP_SIZE)
        """With `_top_items`, an index of the highest `scores` in descending order, padded with 0."""
        self._block_maxima = aligned_zeros(np.float64, 0, len(HALF_LIVES))
        """An upper bound on the `scores` of each block of items, so that a scan can skip most blocks."""

    def reserve(self, user_capacity: int, item_capacity: int) -> None:
        super().reserve(user_capacity, item_capacity)
        if (block_count := len(self.scores) // _BLOCK_SIZE) > len(self._block_maxima):
            self._block_maxima = resize_rows(self._block_maxima, block_count)

    def restore(self, arrays: Arrays, prefix: str = "") -> None:
        super().restore(arrays, prefix)
        self._rebuild_index()

    def repair_values(self, prefix: str = "") -> list[str]:
        if repaired_keys := super().repair_values(prefix):
            self._rebuild_index()
        return repaired_keys

    def drop_items(self, dropped: np.ndarray) -> None:
        super().drop_items(dropped)
        if dropped[self._top_items].any():
            self._rebuild_index()

    def _rebuild_index(self) -> None:
        self._block_maxima[:] = self.scores.reshape(-1, _BLOCK_SIZE, len(HALF_LIVES)).max(axis=1)
        self._top_items[:] = self._top_scores[:] = 0
        for index, scores in enumerate(np.asarray(self.scores).T):
            items = np.flatnonzero(scores > 0)
            if len(items) > _TOP_SIZE:
                items = items[np.argpartition(-scores[items], _TOP_SIZE)[:_TOP_SIZE]]
            items = items[np.argsort(-scores[items])]
            self._top_items[index, : len(items)], self._top_scores[index, : len(items)] = items, scores[items]

    @kernel
    def count_event(self, event: Event) -> None:
        """Add 1 to the counts of the item of `event`, unless it is a dislike."""
        if event.weight < 0:
            return
        self.clock += 1
        scores, maxima = self.scores[event.item], self._block_maxima[event.item // _BLOCK_SIZE]
        for index in range(len(HALF_LIVES)):
            old_score, event_score = scores[index], self.clock * _DECAY_RATES[index]
            scores[index] = np.logaddexp(old_score, event_score) if old_score > 0 else event_score
            maxima[index] = max(maxima[index], scores[index])
            if scores[index] > self._top_scores[index, -1]:
                _promote_item(
                    self._top_items[index], self._top_scores[index], event.item, old_score, scores[index]
                )

    @kernel
    def test_event(self, event: Event) -> int:
        """Return a bit for each half-life: whether its list has the item of `event`, which must be unseen."""
        hit_mask = 0
        if not self._item_filter.is_blocked(event.item, event.now, 0):
            for index in range(len(HALF_LIVES)):
                hit_mask |= self._is_in_list(index, event) << index
        return hit_mask

    @kernel
    def record_visit_hits(self, hit_mask: int) -> None:
        """Add `hit_mask`, from `test_event` on the first event of a visit, to `visit_hit_counts`."""
        for index in range(len(HALF_LIVES)):
            self.visit_hit_counts[index] += hit_mask >> index & 1

    @kernel
    def write_list(self, user: int, now: int, out: np.ndarray) -> None:
        """Write the list of `user` at `now` to `out`, which must be zeroed.

        It uses the half-life with the most `visit_hit_counts`, and the shortest one in a tie.
        """
        index, table, count = self.visit_hit_counts.argmax(), self._interactions.get_user_table(user), 0
        seen_cutoff = self._interactions.get_seen_cutoff(now)
        for item in self._top_items[index]:
            if not item or count == len(out):
                return
            if self._is_allowed(table, seen_cutoff, item, now):
                out[count] = item
                count += 1
        if count < len(out):
            self._select_unindexed(int(index), user, now, out[count:])

    @kernel
    def _select_unindexed(self, index: int, user: int, now: int, out: np.ndarray) -> None:
        """Write the best items outside `_top_items[index]` that `user` is allowed at `now` to `out`.

        This completes a list when almost all indexed items are seen or blocked. `out` must be zeroed.
        """
        scores, min_score, max_score = self.scores[:, index], 0.0, self._top_scores[index, -1]
        table, seen_cutoff = self._interactions.get_user_table(user), self._interactions.get_seen_cutoff(now)
        for block in range(
            len(self._block_maxima) - 1, -1, -1
        ):  # Newer items tend to raise `min_score` most.
            if self._block_maxima[block, index] <= min_score:
                continue
            for item in range(block * _BLOCK_SIZE, (block + 1) * _BLOCK_SIZE):
                if min_score < scores[item] < max_score and self._is_allowed(table, seen_cutoff, item, now):
                    position = len(out) - 1
                    while position and scores[out[position - 1]] < scores[item]:
                        out[position] = out[position - 1]
                        position -= 1
                    out[position] = item
                    min_score = scores[out[-1]]

    @kernel
    def _is_in_list(self, index: int, event: Event) -> bool:
        """Return whether fewer than `CUTOFF` allowed items outrank `event.item` at `HALF_LIVES[index]`."""
        score, top_scores = self.scores[event.item, index], self._top_scores[index]
        if not score > 0:
            return False
        rank = _count_greater(top_scores, score)
        if rank < CUTOFF:
            return True
        if rank >= CUTOFF + self._interactions.sizes[event.user] and not self._item_filter.has_restrictions:
            return False
        table, count = self._interactions.get_user_table(event.user), 0
        seen_cutoff = self._interactions.get_seen_cutoff(event.now)
        for position in range(rank - 1, -1, -1):  # Less popular items are less often seen: this ends sooner.
            count += self._is_allowed(table, seen_cutoff, self._top_items[index, position], event.now)
            if count == CUTOFF:
                return False
        for block in range(len(self._block_maxima) if rank == _TOP_SIZE else 0):
            if self._block_maxima[block, index] > score:
                for item in range(block * _BLOCK_SIZE, (block + 1) * _BLOCK_SIZE):
                    if score < self.scores[item, index] < top_scores[-1]:
                        count += self._is_allowed(table, seen_cutoff, item, event.now)
                if count >= CUTOFF:
                    return False
        return True

    @kernel
    def _is_allowed(self, table: UserInteractions, seen_cutoff: int, item: int, now: int) -> bool:
        is_blocked = self._item_filter.has_restrictions and self._item_filter.is_blocked(item, now, 0)
        return not is_blocked and get_cell_value(table, item, SEEN_AT) <= seen_cutoff


@kernel
def _count_greater(top_scores: np.ndarray, score: float) -> int:
    """Return how many of the `_TOP_SIZE` descending `top_scores` exceed `score`, by binary search."""
    if top_scores[-1] > score:
        return _TOP_SIZE
    count, step = 0, _TOP_SIZE // 2
    while step:
        count += step * (top_scores[count + step - 1] > score)
        step //= 2
    return count


@kernel
def _promote_item(items: np.ndarray, scores: np.ndarray, item: int, old_score: float, score: float) -> None:
    """Move `item` from `old_score` to the higher `score` in the sorted `items` and `scores`.

    If it was absent, it replaces the first padding element, or else the last item.
    """
    start, end = _count_greater(scores, score), min(_count_greater(scores, old_score), _TOP_SIZE - 1)
    while end < _TOP_SIZE - 1 and items[end] and items[end] != item:  # Skips items with an equal score.
        end += 1
    _push_front(items[start : end + 1], item)
    _push_front(scores[start : end + 1], score)


@kernel
def _push_front(values: np.ndarray, value: float) -> None:
    """Insert `value` at the start of `values`, and discard the last element."""
    for offset in range(1, len(values)):
        index = np.uint64(len(values) - offset)  # Unsigned, so that the loop compiles to a block copy.
        values[index] = values[index - np.uint64(1)]
    values[:1] = value
