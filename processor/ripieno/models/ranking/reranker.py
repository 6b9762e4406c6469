"""Re-ranking: from the stack's ranking to a list that follows a plan's pins, exploration, boosts and caps."""

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.random import draw_integer, draw_uniform, splitmix
from ripieno.compute.simd import LANES, count_bits
from ripieno.compute.state import ScratchState, aligned_zeros, per_item
from ripieno.compute.top_k import sort_top_k
from ripieno.compute.vectors import MASKED_SCORE, ONE, ZERO, float32, int64, pad_to_lanes
from ripieno.models.event import DAY_MS, SECOND_MS
from ripieno.models.ranking.context import RankingContext
from ripieno.models.ranking.stack import Stack
from ripieno.models.tables.bitsets import find_nth_item, get_bit, set_bit
from ripieno.models.tables.interactions import (
    CELL_ITEM,
    DISLIKED,
    INTERACTED_AT,
    INTERACTION_COUNT,
    SEEN_AT,
    encode_timestamp,
)
from ripieno.models.tables.plans import REPEATS_ALLOWED, REPEATS_BY_RULES, REPEATS_ONLY
from ripieno.settings.placements import MAX_CAPS
from ripieno.settings.rules import MAX_LIST_LENGTH

MAX_RERANK_ITEMS = 1024
"""The maximum number of items in a list, and in one round's input."""

REASON_RANKED, REASON_PINNED, REASON_EXPLORED = range(3)

_ALL_CAPS = MAX_CAPS + 1
"""A placement's caps, and the cap on product variants."""
_MAX_DRAWS_PER_POSITION = 64
"""The number of random draws to find one exploration item that the rules and the caps allow."""


class Reranker(ScratchState):
    """Builds one list at a time, from the rankings of `stack` in `context`.

    The steps are `begin_list`, any further restriction of the request filter, `fill_fixed_positions`, rounds
    of `consume_ranking`, and `finish_list`. Each round selects the best items that the caps allow. If the
    list is still short, the next round ranks the remaining items, until no other item qualifies.
    """

    def __init__(self, stack: Stack, context: RankingContext) -> None:
        self.input_items = aligned_zeros(np.uint32, MAX_RERANK_ITEMS)
        self.input_scores = aligned_zeros(np.float32, MAX_RERANK_ITEMS)
        """With `input_items`, one round's ranking, best first."""
        self.items = aligned_zeros(np.uint32, MAX_RERANK_ITEMS)
        self.scores = aligned_zeros(np.float32, MAX_RERANK_ITEMS)
        self.reasons = aligned_zeros(np.uint8, MAX_RERANK_ITEMS)
        """With `items` and `scores`, the finished list."""
        self._stack, self._context, self._filter = stack, context, context.request_filter
        self._item_filter, self._interactions = stack.item_filter, stack.history.interactions
        self._user = self._seed = self._now = self._length = self._unfilled_count = self._ranked_count = 0
        self._ranks_by_frequency = False
        self._ranked_items = aligned_zeros(np.uint32, MAX_RERANK_ITEMS)
        self._ranked_scores = aligned_zeros(np.float32, MAX_RERANK_ITEMS)
        self._order = aligned_zeros(np.uint32, MAX_RERANK_ITEMS)
        self._allowed_items, self._frequency_scores = per_item(np.uint32), per_item(np.float32)

    @kernel
    def build_user_list(self, gap_ms: int, plan_index: int, seed: int, wall_clock_ms: int) -> int:
        """Run all steps for the user of the context's query, and return the list's length.

        See `begin_list` and `fill_list` for the arguments.
        """
        self.begin_list(plan_index, self._context.query.user, True, seed, wall_clock_ms)
        size = self.fill_list(gap_ms)
        self._filter.end_request()
        return size

    @kernel
    def write_user_list(
        self,
        gap_ms: int,
        plan_index: int,
        seed: int,
        wall_clock_ms: int,
        items: np.ndarray,
        scores: np.ndarray,
    ) -> None:
        """Call `build_user_list`, and copy the list to `items` and `scores`, padded with 0."""
        size = self.build_user_list(gap_ms, plan_index, seed, wall_clock_ms)
        for position in range(len(items)):
            items[position] = self.items[position] * (position < size)
            scores[position] = self.scores[position] * (position < size)

    @kernel
    def begin_list(
        self, plan_index: int, user: int, is_user_query: bool, seed: int, wall_clock_ms: int
    ) -> None:
        """Start a list for the context's query. The caller must end the request filter's request afterwards.

        Args:
            plan_index: The plan's row in the plan table.
            user: The user whose seen items the plan's repeat mode applies to, or 0.
            is_user_query: Whether the query is that user's own, as opposed to one built from items.
            seed: The seed of exploration.
            wall_clock_ms: The time of the request, or 0 for a published list.
        """
        request_filter = self._filter
        request_filter.begin_request(plan_index, wall_clock_ms)
        repeat_mode = request_filter.plans.repeat_modes[plan_index]
        self._user, self._seed, self._now = user, seed, self._context.query.now()
        self._length = self._unfilled_count = request_filter.plans.lengths[plan_index]
        self._ranked_count = 0
        # Unless the rules allow repeats, the stackers have never been trained on seen items.
        are_repeats_excluded = self._interactions.seen_ttl_seconds > 0
        self._ranks_by_frequency = repeat_mode == REPEATS_ONLY and is_user_query and are_repeats_excluded
        self.items[: self._length] = 0
        request_filter.overrides_seen = repeat_mode != REPEATS_BY_RULES or not is_user_query
        if request_filter.overrides_seen:
            self._apply_repeat_mode(repeat_mode)

    @kernel
    def fill_list(self, gap_ms: int) -> int:
        """Run the steps after `begin_list` on the stack's ranking for `gap_ms`. Return the list's length."""
        stack, context = self._stack, self._context
        plans, plan_index = self._filter.plans, self._filter.plan_index
        needs_all_candidates = plans.cap_indices[plan_index, 0] or plans.boost_bitsets[plan_index, 0]
        requested_count = self.fill_fixed_positions()
        while requested_count:
            if self._ranks_by_frequency:
                count = self._rank_by_frequency()
            else:
                stack.rank_candidates(context, requested_count)
                size = context.candidates.size
                size = size if needs_all_candidates else min(self._unfilled_count, size)
                count = stack.write_top_items(
                    context, gap_ms, self.input_items[:size], self.input_scores[:size]
                )
            requested_count = self.consume_ranking(count)
        return self.finish_list()

    @kernel
    def fill_fixed_positions(self) -> int:
        """Insert pinned and exploration items. Return the number of items that the first round needs."""
        plans, plan_index = self._filter.plans, self._filter.plan_index
        for index, item in enumerate(plans.pinned_items[plan_index]):
            if not item:
                break
            position = plans.pin_positions[plan_index, index]
            if position < self._length and self._is_recommendable(item):
                self._insert_fixed_item(item, position, REASON_PINNED)
        if plans.exploration_rates[plan_index]:
            expected_count = self._length * plans.exploration_rates[plan_index]
            count = int(expected_count + draw_uniform(splitmix(self._seed, 0)))  # Stochastic rounding.
            self._insert_exploration_items(min(count, self._unfilled_count))
        return min(self._unfilled_count, MAX_LIST_LENGTH)

    @kernel
    def consume_ranking(self, count: int) -> int:
        """Select from the first `count` input items. Return how many the next round needs, or 0 to finish."""
        request_filter, items, scores = self._filter, self.input_items, self.input_scores
        requested_count, round_start = min(self._unfilled_count, MAX_LIST_LENGTH), self._ranked_count
        for index in range(count):
            self._order[index] = index
        if request_filter.has_boosts:
            for index in range(count):
                scores[index] = scores[index] * request_filter.get_boost_factor(items[index])
            scores[count : pad_to_lanes(count)] = MASKED_SCORE
            sort_top_k(scores, count, count, self._order)
        # Each round's scores are normalized separately, so scale them to stay below the previous round's.
        max_score, scale = self._ranked_scores[max(round_start - 1, 0)], ONE
        for index in self._order[:count]:
            if not self._unfilled_count:
                break
            if request_filter.is_allowed(items[index]):
                score = scores[index]
                if round_start:
                    if self._ranked_count == round_start and score > max_score:
                        scale = max_score / score
                    score = min(score * scale, max_score)
                self._ranked_items[self._ranked_count] = items[index]
                self._ranked_scores[self._ranked_count] = score
                self._ranked_count += 1
                self._record_selection(items[index])
        is_exhausted = count < requested_count or self._ranked_count == round_start
        return 0 if is_exhausted else min(self._unfilled_count, MAX_LIST_LENGTH)

    @kernel
    def finish_list(self) -> int:
        """Merge ranked and fixed items, and return the length. A fixed item gets the next ranked score."""
        size = ranked_index = 0
        for position in range(self._length):
            score_index = min(ranked_index, self._ranked_count - 1)
            score = self._ranked_scores[score_index] if self._ranked_count else ZERO
            if self.items[position]:
                self.items[size], self.reasons[size] = self.items[position], self.reasons[position]
            elif ranked_index < self._ranked_count:
                self.items[size], self.reasons[size] = self._ranked_items[ranked_index], REASON_RANKED
                ranked_index += 1
            else:
                continue
            self.scores[size] = score
            size += 1
        return size

    @kernel
    def try_append_unranked(self, item: int) -> bool:
        """Return whether the unranked `item` may follow the list, and count it if so. 0 is an unknown id."""
        is_blocked = self._item_filter.is_blocked(item, self._now, self._filter.wall_clock_ms)
        if is_blocked or not self._filter.is_allowed(item):
            return False
        if item:
            self._record_selection(item)
        return True

    @kernel
    def _apply_repeat_mode(self, repeat_mode: int) -> None:
        """Restrict the request filter by the user's seen and disliked items."""
        request_filter, cells = self._filter, self._interactions.get_user_table(self._user).cells
        if repeat_mode == REPEATS_ONLY:
            request_filter.scratch_bitset[:] = 0
            for cell in cells:
                set_bit(request_filter.scratch_bitset, cell[CELL_ITEM], 0 < cell[SEEN_AT] < DISLIKED)
            request_filter.restrict_to_scratch()
            return
        seen_cutoff = 0
        if repeat_mode == REPEATS_ALLOWED:
            seen_cutoff = DISLIKED - 1
        elif repeat_mode == REPEATS_BY_RULES:
            seen_cutoff = self._interactions.get_seen_cutoff(self._now)
        for cell in cells:
            if cell[SEEN_AT] > seen_cutoff:
                request_filter.exclude_item(cell[CELL_ITEM])

    @kernel
    def _is_recommendable(self, item: int) -> bool:
        """Return whether `item` passes every filter except the caps."""
        request_filter = self._filter
        is_seen = not request_filter.overrides_seen and self._interactions.is_seen(
            self._user, item, self._now
        )
        is_eligible = self._item_filter.is_eligible(item, self._now, request_filter.wall_clock_ms)
        return get_bit(request_filter.allowed_bitset, item) and is_eligible and not is_seen

    @kernel
    def _record_selection(self, item: int) -> None:
        self._filter.exclude_item(item)
        self._filter.count_toward_caps(item, _ALL_CAPS)
        self._unfilled_count -= 1

    @kernel
    def _insert_fixed_item(self, item: int, position: int, reason: int) -> None:
        """Put `item` at the first free position from `position` on, wrapping around."""
        while self.items[position]:
            position = (position + 1) % self._length
        self.items[position], self.reasons[position] = item, reason
        self._record_selection(item)

    @kernel
    def _insert_exploration_items(self, count: int) -> None:
        """Draw `count` cold items uniformly, and spread them evenly over the positions after the first."""
        if not count:
            return
        cold_items = self._filter.scratch_bitset
        remaining_count, inserted_count = self._find_cold_items(cold_items), 0
        for draw in range(1, 1 + count * _MAX_DRAWS_PER_POSITION):
            if inserted_count == count or not remaining_count:
                break
            random_bits = splitmix(self._seed, draw)
            item = find_nth_item(cold_items, draw_integer(random_bits, remaining_count))
            set_bit(cold_items, item, False)
            remaining_count -= 1
            if self._is_recommendable(item) and self._filter.is_allowed(item):
                fraction = (inserted_count + draw_uniform(splitmix(random_bits, 0))) / count
                position = (1 + int(fraction * (self._length - 1))) % self._length
                self._insert_fixed_item(item, position, REASON_EXPLORED)
                inserted_count += 1

    @kernel
    def _find_cold_items(self, bitset: np.ndarray) -> int:
        """Write the allowed items that are not established to `bitset`, and return their count.

        They come from the catalog or, if there is none, from the items with enough support.
        """
        plans, item_filter, count = self._filter.plans, self._item_filter, 0
        catalog_index = plans.catalog_bitsets[self._filter.plan_index]
        for word in range(len(bitset)):
            if catalog_index:
                known_mask = int64(plans.bitsets[catalog_index, word])
            else:
                known_mask = item_filter.load_supported_mask(word * LANES)
            cold_mask = known_mask & ~item_filter.load_established_mask(word * LANES)
            bitset[word] = cold_mask & int64(self._filter.allowed_bitset[word])
            count += count_bits(int64(bitset[word]))
        return count

    @kernel
    def _rank_by_frequency(self) -> int:
        """Write the user's items as input, by interaction count and then by recency. Return their count."""
        interactions, items, scores = self._interactions, self._allowed_items, self._frequency_scores
        size = self._filter.collect_allowed_items(items)
        for index in range(pad_to_lanes(size)):
            scores[index] = MASKED_SCORE
            if index < size and self._item_filter.is_allowed(self._filter, items[index], self._now):
                cell = interactions.cells[interactions.find_cell(self._user, items[index])]
                age_days = abs(encode_timestamp(self._now) - int64(cell[INTERACTED_AT])) * SECOND_MS / DAY_MS
                scores[index] = float32(cell[INTERACTION_COUNT] + 1 / (2 + age_days))
        count = sort_top_k(scores, size, MAX_RERANK_ITEMS, self._order)
        for position in range(count):
            index = self._order[position]
            self.input_items[position], self.input_scores[position] = items[index], scores[index]
        return count
