"""Pre-ranking: filter the retrieved items, and select candidates by a mixture of the sources' scores."""

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.simd import LANES, broadcast, load, reduce_sum, select_greater, store
from ripieno.compute.state import (
    Arrays,
    State,
    aligned_zeros,
    pack_names,
    per_item,
    reindex_by_name,
    unpack_names,
)
from ripieno.compute.top_k import count_above, select_top_k
from ripieno.compute.vectors import (
    MASKED_SCORE,
    ONE,
    ZERO,
    add_scaled,
    dot,
    fill_row,
    float32,
    mask_padding,
    pad_to_lanes,
)
from ripieno.models.members.popularity_model import LONGEST_HALF_LIFE_INDEX
from ripieno.models.ranking.context import RankingContext
from ripieno.models.ranking.item_filter import ItemFilter
from ripieno.models.ranking.member_set import MemberSet
from ripieno.models.ranking.surge_cap import MAX_SURGING_CANDIDATE_FRACTION, SurgeCap
from ripieno.models.tables.history import TARGET_CART, TARGET_VISIT, History, Query
from ripieno.models.tables.interactions import SEEN_AT, get_cell_value
from ripieno.models.tables.proposals import Proposals
from ripieno.settings.rules import MAX_LIST_LENGTH

_NEW_USER_ROW, _NEXT_ITEM_ROW, _VISIT_ROW = _WEIGHT_ROWS = range(3)
_INITIAL_WEIGHT = 1 / 15
_LEARNING_RATE, _VISIT_LEARNING_RATE = float32(0.002), float32(0.01)
_WEIGHT_FLOOR = float32(0.01)
"""Added to every source's weight, so that a source whose weight has decayed to 0 can recover."""
_CART_WEIGHT_FLOOR = float32(1e-4)

_FULL_SCAN_MAX_ITEMS = 512
"""With more allowed items than this, the fallback tests only the most popular ones first."""
_EPSILON = float32(1e-20)


class PreRanker(State):
    """A mixture model over the sources of `members`, each normalized to a distribution over allowed items.

    The mixture weights are learned by online EM: each moves toward its source's contribution to the item
    that the user interacted with.
    """

    def __init__(
        self, members: MemberSet, item_filter: ItemFilter, surge_cap: SurgeCap, history: History
    ) -> None:
        self._source_names = members.feature_layout.source_names
        self.weights = np.full((len(_WEIGHT_ROWS), len(self._source_names)), _INITIAL_WEIGHT, np.float32)
        """By kind of query (`_WEIGHT_ROWS`) and source."""
        cart_weights = [
            member.FOR_CARTS.get(source, 0.0)
            for member in members.by_name.values()
            for source in member.SOURCES
        ]
        self._cart_weights = np.array(cart_weights, np.float32) + _CART_WEIGHT_FLOOR
        self._item_filter, self._trending = item_filter, members.trending
        self._surge_cap = surge_cap
        self._history, self._interactions = history, history.interactions
        self._allowed_items, self._popularity = per_item(np.uint32), per_item(np.float32)
        self._top_indices = aligned_zeros(np.uint32, MAX_LIST_LENGTH)

    def snapshot(self, prefix: str = "") -> dict[str, np.ndarray]:
        return super().snapshot(prefix) | {f"{prefix}sources": pack_names(self._source_names)}

    def restore(self, arrays: Arrays, prefix: str = "") -> None:
        """Match sources by name. A new source starts with an effective weight of 0."""
        stored_names, names = unpack_names(arrays[f"{prefix}sources"]), self._source_names
        weights = reindex_by_name(
            arrays[f"{prefix}weights"], stored_names, names, len(names), axis=1, fill_value=-_WEIGHT_FLOOR
        )
        super().restore({"weights": weights})

    @kernel
    def score_proposals(self, context: RankingContext, min_count: int) -> None:
        """Score `context.proposals`. If fewer than `min_count` pass the filters, add popular items."""
        query, proposals = context.query, context.proposals
        self._mask_filtered_slots(context)
        if count_above(proposals.prerank_scores, proposals.slots.size, MASKED_SCORE) < min_count:
            self._propose_popular(context, min_count)
            self._mask_filtered_slots(context)
        for source, weight in enumerate(self.weights[_select_weight_row(query)]):
            weight = self._cart_weights[source] if query.target == TARGET_CART else weight + _WEIGHT_FLOOR
            _mix_source(proposals, source, weight)

    @kernel
    def select_candidates(self, context: RankingContext, max_count: int) -> None:
        """Copy the best `max_count` of `context.proposals` to `context.candidates`, unsorted."""
        proposals, candidates = context.proposals, context.candidates
        slots = candidates.slots[:max_count]
        size = context.request_filter.select_top_slots(proposals, proposals.prerank_scores, slots)
        surging_count = self._surge_cap.count_surging(context.query, proposals.slots.items, slots[:size])
        if surging_count > MAX_SURGING_CANDIDATE_FRACTION * max_count:
            self._surge_cap.penalize_proposals(proposals)
            size = context.request_filter.select_top_slots(proposals, self._surge_cap.penalized_scores, slots)
        candidates.size = size
        for index in range(pad_to_lanes(candidates.size)):
            slot = candidates.slots[index] = candidates.slots[index] * (index < candidates.size)
            candidates.items[index] = proposals.slots.items[slot]
            candidates.prerank_scores[index] = proposals.prerank_scores[slot]

    @kernel
    def learn_event(self, context: RankingContext, item: int) -> None:
        """Take an EM step for the observed `item`, if it is among the scored proposals of `context`."""
        proposals, weights = context.proposals, self.weights[_select_weight_row(context.query)]
        slot = proposals.slots.slot_by_item[item]
        if proposals.prerank_scores[slot] > 0:
            for source in range(len(weights)):
                contribution = proposals.get_contribution(source, slot)
                weights[source] += _LEARNING_RATE * (contribution + _EPSILON - weights[source])

    @kernel
    def learn_visit(self, contributions: np.ndarray, targets: np.ndarray, candidate_count: int) -> None:
        """Take an EM step for a visit. `contributions` is by source and candidate; `targets` sums to 1."""
        weights = self.weights[_VISIT_ROW]
        for source in range(len(weights)):
            contribution = dot(contributions[source], targets, candidate_count)
            weights[source] += _VISIT_LEARNING_RATE * (contribution + _EPSILON - weights[source])

    @kernel
    def filter_recommendable(self, context: RankingContext, items: np.ndarray) -> int:
        """Move the `items` that pass the filters of `context` to the front, and return their count."""
        count = 0
        for item in items:
            items[count] = item
            count += self._is_recommendable(context, item)
        return count

    @kernel
    def _is_recommendable(self, context: RankingContext, item: int) -> bool:
        request_filter, now = context.request_filter, context.query.now()
        table = self._history.get_interactions(context.query)
        seen_cutoff = self._interactions.get_seen_cutoff(now)
        if not request_filter.overrides_seen and get_cell_value(table, item, SEEN_AT) > seen_cutoff:
            return False
        return self._item_filter.is_allowed(request_filter, item, now)

    @kernel
    def _mask_filtered_slots(self, context: RankingContext) -> None:
        """Set each pre-ranking score to 0, or to `MASKED_SCORE` if its item is not recommendable."""
        item_filter, request_filter, now = self._item_filter, context.request_filter, context.query.now()
        slots, scores = context.proposals.slots, context.proposals.prerank_scores
        fill_row(scores, slots.size, ZERO)
        mask_padding(scores, slots.size)
        if not request_filter.overrides_seen:
            self._interactions.mask_seen(self._history.get_interactions(context.query), now, slots, scores)
        if item_filter.needs_filtering(request_filter):
            for slot in range(1, slots.size):
                is_allowed = item_filter.is_allowed(request_filter, slots.items[slot], now)
                scores[slot] = scores[slot] if is_allowed else MASKED_SCORE

    @kernel
    def _propose_popular(self, context: RankingContext, min_count: int) -> None:
        """Add the most popular recommendable items from the whole catalog. Only narrow filters need this.

        Testing an item costs far more than reading its popularity, so all items are tested only if the most
        popular ones yield fewer than `min_count`.
        """
        items, popularity, top_indices = self._allowed_items, self._popularity, self._top_indices
        size = context.request_filter.collect_allowed_items(items)
        fill_row(popularity, size, MASKED_SCORE)
        for index in range(size):
            popularity[index] = self._trending.get_decayed_count(items[index], LONGEST_HALF_LIFE_INDEX)
        count = 0
        if size > _FULL_SCAN_MAX_ITEMS:
            for index in top_indices[: select_top_k(popularity, size, len(top_indices), top_indices)]:
                top_indices[count] = index
                count += self._can_add(context, items[index])
        if count < min_count:
            for index in range(size):
                if not self._can_add(context, items[index]):
                    popularity[index] = MASKED_SCORE
            count = select_top_k(popularity, size, len(top_indices), top_indices)
        source = self._trending.source + LONGEST_HALF_LIFE_INDEX
        for index in top_indices[:count]:
            context.proposals.add(source, items[index : index + 1], popularity[index : index + 1], ONE)

    @kernel
    def _can_add(self, context: RankingContext, item: int) -> bool:
        return not context.proposals.slots.slot_by_item[item] and self._is_recommendable(context, item)


@kernel
def _select_weight_row(query: Query) -> int:
    if query.target == TARGET_VISIT:
        return _VISIT_ROW
    return _NEXT_ITEM_ROW if query.size else _NEW_USER_ROW


@kernel
def _mix_source(proposals: Proposals, source: int, weight: float) -> None:
    """Zero the masked scores of `source`, and add the rest to the mixture, scaled to a sum of `weight`."""
    proposals.mixture_weights[source] = 0
    if not proposals.is_source_used[source]:
        return
    scores, prerank_scores, sums = proposals.scores[source], proposals.prerank_scores, broadcast(0)
    for offset in range(0, proposals.slots.size, LANES):
        unmasked_scores = select_greater(load(prerank_scores, offset), MASKED_SCORE, load(scores, offset), 0)
        store(scores, offset, unmasked_scores)
        sums += unmasked_scores
    proposals.mixture_weights[source] = weight / max(reduce_sum(sums), _EPSILON)
    add_scaled(prerank_scores, scores, proposals.slots.size, proposals.mixture_weights[source])
