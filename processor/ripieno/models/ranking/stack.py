"""The stack, which is the ranker's model: retrieval, pre-ranking and ranking, and their training."""

from collections import ChainMap
from collections.abc import Iterable
from itertools import chain
from typing import Any, cast

import numpy as np

from ripieno.compute.dispatch import MethodTable
from ripieno.compute.kernel import kernel
from ripieno.compute.random import splitmix
from ripieno.compute.state import Arrays, State, aligned_zeros, pack_names, unpack_names
from ripieno.compute.top_k import sort_top_k
from ripieno.compute.vectors import MASKED_SCORE, ZERO, fill_row, pad_to_lanes, softmax
from ripieno.models.event import Event
from ripieno.models.members.member import Member
from ripieno.models.mode import get_ranking_mode
from ripieno.models.node.local_model import Votes
from ripieno.models.ranking.baseline import Baseline
from ripieno.models.ranking.context import RankingContext
from ripieno.models.ranking.diagnostics import Diagnostics
from ripieno.models.ranking.head import Label
from ripieno.models.ranking.item_filter import ItemFilter
from ripieno.models.ranking.member_set import MemberSet
from ripieno.models.ranking.pre_ranker import PreRanker
from ripieno.models.ranking.stackers import BLEND, LEVEL_1_NAMES, NETWORK, Stackers, StackerScores
from ripieno.models.ranking.surge_cap import SurgeCap
from ripieno.models.ranking.visit_buffer import VisitBuffer
from ripieno.models.tables.candidates import Candidates
from ripieno.models.tables.history import TARGET_CART, TARGET_VISIT, UNKNOWN_GAP, History, Query
from ripieno.models.tables.proposals import Proposals
from ripieno.models.tables.request_filter import RequestFilter
from ripieno.settings.model import ModelSettings
from ripieno.settings.rules import MAX_LIST_LENGTH

_SIMILARITY_RANKING_WEIGHT = 1e-3
"""The weight of the ranking's probability in the score of a similar item. Each member's similarity has 1."""

_MIN_CANDIDATES_WITH_REPEATS = 128
"""The minimum candidate count once repeats are allowed, since seen items then compete with the others."""


class Stack(State):
    """Ranks in a `RankingContext` from `create_context`: call `rank_candidates`, then `write_top_items`."""

    def __init__(self, settings: ModelSettings) -> None:
        self.mode = get_ranking_mode(settings)
        history = History()
        self.members = MemberSet(settings, history)  # First: their `forget` hooks still read the history.
        self.history = history
        self.item_filter = ItemFilter(self.members.trending)

        layout = self.members.feature_layout
        source_count, max_features = len(layout.source_names), layout.max_row_count
        max_candidates = max(settings.candidates, _MIN_CANDIDATES_WITH_REPEATS, pad_to_lanes(MAX_LIST_LENGTH))
        self._surge_cap = SurgeCap(self.members.trending.audience, max_candidates, self.mode.LIMITS_TRAFFIC)
        self.pre_ranker = PreRanker(self.members, self.item_filter, self._surge_cap, history)
        self.stackers = Stackers(max_features, max_candidates, splitmix(settings.seed, -2))
        self.visit_buffer = VisitBuffer(max_features, source_count, max_candidates)
        self.diagnostics = Diagnostics(self.members, max_candidates)
        self.baseline = Baseline(history.interactions, self.item_filter)
        self.repeats_allowed = False

        # A virtual call, so that both modes share the compiled kernels of the stack.
        self._rescore = MethodTable("rescore_proposals", Proposals(0), 0)
        self._rescore.bind([self.mode()])
        self._uses_stackers = settings.ranking in ("level-1", "level-2")
        self._output_stacker = BLEND if settings.ranking == "level-2" else NETWORK
        self._default_candidate_count = settings.candidates
        self._context_shape = source_count, max_features, max_candidates

        self._revision = 0
        """Increases whenever rankings can change. Contexts use it to invalidate their results."""
        self._is_dirty = True
        """Whether members may have work pending in `before_events`. No ranking is reused until it is done."""

        # Scratch buffers. None of them carries a value from one call to the next.
        self._probabilities = aligned_zeros(np.float32, max_candidates)
        self._top_indices = aligned_zeros(np.uint32, max_candidates)
        self._targets = aligned_zeros(np.float32, max_candidates)
        self._visit_candidates = Candidates(max_features, max_candidates)
        self._visit_scores = StackerScores(max_candidates)

    def create_context(self, request_filter: RequestFilter) -> RankingContext:
        """Return a new context with `request_filter`. Its owner must `reserve` the stack's capacities."""
        return RankingContext(*self._context_shape, request_filter)

    def allow_repeats(self, members: Iterable[Member] | None = None) -> None:
        """Allow seen items in lists from now on, and notify `members`, by default all."""
        self.repeats_allowed = True
        self.members.notify(lambda member: member.allow_repeats(), members)
        self.mark_dirty()

    def mark_dirty(self) -> None:
        """Record that something other than an event has changed the model."""
        if not self._is_dirty:
            self._is_dirty = True
            self._revision += 1

    def before_events(self) -> None:
        """Let the members finish deferred work. Call this before learning a batch of events."""
        if self._is_dirty:
            self._is_dirty = False
            self.members.notify(lambda member: member.before_events(), self.members.active)

    def recommend_items(
        self, context: RankingContext, gap_ms: int, length: int
    ) -> tuple[list[int], list[float]]:
        """Rank for a request, and return at most `length` items and their scores, best first."""
        self.members.before_read(context.query.user)
        items, scores = np.empty(length, np.uint32), np.empty(length, np.float32)
        self.rank_candidates(context, length)
        count = self.write_top_items(context, gap_ms, items, scores)
        return items[:count].tolist(), scores[:count].tolist()

    def find_similar_items(self, context: RankingContext) -> tuple[list[int], list[float]]:
        """Return the items most similar to the query's only item, and their scores, best first.

        The candidates are the item's next-item list and the members' nearest neighbors.
        """
        item = int(context.query.items[0])
        next_items, probabilities = self.recommend_items(context, UNKNOWN_GAP, MAX_LIST_LENGTH)
        neighbor_lists = (member.nearest(item) for member in self.members.active)
        candidates = np.fromiter(dict.fromkeys(chain(next_items, *neighbor_lists)), np.uint32)
        neighbor_count = self.pre_ranker.filter_recommendable(context, candidates[len(next_items) :])
        candidates = candidates[: len(next_items) + neighbor_count]
        scores = np.zeros(len(candidates))
        scores[: len(next_items)] = probabilities
        scores *= _SIMILARITY_RANKING_WEIGHT
        for member in self.members.active:
            if (similarities := member.similarity(item, candidates)) is not None:
                scores += np.where(np.isfinite(similarities), similarities, 0)
        order = (-scores).argsort(kind="stable")
        return candidates[order].tolist(), scores[order].tolist()

    @kernel
    def rank_candidates(self, context: RankingContext, min_count: int) -> None:
        """Retrieve, pre-rank and score at least `min_count` candidates, if that many items are allowed.

        The results in `context` are reused if their inputs have not changed: the ranking after a user's event
        is often also the one before their next event.
        """
        query, proposals, candidates = context.query, context.proposals, context.candidates
        is_cacheable = query.user > 0 and not self._is_dirty
        is_cacheable = is_cacheable and not self.item_filter.is_request_specific(context.request_filter)
        time_ms = query.now() if self._is_time_dependent() else 0
        if is_cacheable and context.cache_key.is_match(self._revision, time_ms, min_count):
            return
        context.cache_key.clear()

        proposals.clear()
        if query.target == TARGET_CART:
            self._retrieve_for_cart(context)
        else:
            self.members.propose.call_all((query, proposals))
        proposals.zero_invalid_scores(self.members.custom_sources)

        self.pre_ranker.score_proposals(context, min_count)
        self._rescore.call_all((proposals, min_count))
        repeat_count = _MIN_CANDIDATES_WITH_REPEATS * self.repeats_allowed
        max_count = max(self._default_candidate_count, repeat_count, pad_to_lanes(min_count))
        self.pre_ranker.select_candidates(context, max_count)

        context.has_scores = self._uses_stackers and query.target != TARGET_CART
        if context.has_scores:
            self.members.feature_layout.write_features(query, proposals, candidates)
            self.members.describe.call_all((query, candidates))
            candidates.zero_invalid_features(len(LEVEL_1_NAMES))
            self.stackers.score_level_1(candidates, context.scores)

        if is_cacheable:
            context.cache_key.store(self._revision, time_ms, min_count)

    @kernel
    def _retrieve_for_cart(self, context: RankingContext) -> None:
        """Fill `context.proposals` from every item of the cart in `context.query`, regardless of position."""
        query, item_query, proposals = context.query, context.cart_item_query, context.proposals
        self.members.propose_for_cart.call_all((query, proposals))
        for index in range(query.size):
            self.history.build_anonymous_query(
                item_query, query.items[index : index + 1], query.now(), TARGET_CART
            )
            self.members.propose_for_cart_item.call_all((item_query, proposals))

    @kernel
    def write_top_items(
        self, context: RankingContext, gap_ms: int, items: np.ndarray, scores: np.ndarray
    ) -> int:
        """Write the best candidates of `context` to `items` and `scores`, padded with 0. Return their count.

        `gap_ms` is the time since the user's previous event, or `UNKNOWN_GAP`.
        """
        candidates, probabilities = context.candidates, context.candidates.prerank_scores
        if context.has_scores:
            self.stackers.score_level_2(candidates, gap_ms, context.scores)
            probabilities = self._probabilities
            softmax(context.scores.values[self._output_stacker], candidates.size, probabilities, MASKED_SCORE)
        count = sort_top_k(probabilities, candidates.size, len(items), self._top_indices)
        if self._surge_cap.count_surging(context.query, candidates.items, self._top_indices[:count]):
            self._surge_cap.sort_candidates(candidates, probabilities, self._top_indices)
        score = -MASKED_SCORE
        for position in range(len(items)):
            is_filled = position < count
            index = self._top_indices[position] * is_filled
            items[position] = candidates.items[index] * is_filled
            score = min(score, probabilities[index])  # A deferred item gets the score of the one before it.
            scores[position] = max(score, ZERO) * is_filled
        return count

    @kernel
    def train_rankers(self, context: RankingContext, gap_ms: int, event: Event) -> None:
        """Train on `event` as the next event. `context` has the ranking for its user just before it."""
        if context.query.target != TARGET_VISIT:
            self.pre_ranker.learn_event(context, event.item)
        target_index = context.candidates.find_index(event.item)
        if context.has_scores and target_index >= 0:
            fill_row(self._targets, context.candidates.size, ZERO)
            self._targets[target_index] = 1
            label = Label(targets=self._targets, weight=event.weight)
            self.stackers.learn_event(context.candidates, gap_ms, context.scores, label)

    @kernel
    def start_visit(self, context: RankingContext, event: Event) -> None:
        """Buffer the visit that `event` starts, with the ranking in `context`. Train on the evicted visit."""
        visit_buffer, candidates = self.visit_buffer, self._visit_candidates
        candidates.feature_count = context.candidates.feature_count
        label = visit_buffer.load_oldest_visit(candidates, self._targets)
        if label.weight > 0:
            contributions = visit_buffer.contributions[visit_buffer.write_index]
            self.pre_ranker.learn_visit(contributions, label.targets, candidates.size)
            if self._uses_stackers:
                self.stackers.learn_visit(candidates, self._visit_scores, label)
        visit_buffer.open_visit(event, context.proposals, context.candidates)

    @kernel
    def record_votes(self, user: int, votes: Votes, event_index: int, phase: int) -> None:
        """Store the nodes' `votes` for `user` from one `phase` of the event at `event_index` of a batch."""
        self._revision += self.members.nodes.aggregate_votes(user, votes, event_index, phase)

    @kernel
    def learn_event(self, event: Event, query: Query) -> None:
        """Update the members and the history. `query` describes the event's user just before `event`."""
        self._revision += 1
        if event.updates_global_model and (event.trend > 0 or event.is_backfill):
            self.members.learn.call_all((event, query))
            is_first_interaction = not self.history.interactions.get_count(event.user, event.item)
            self.item_filter.record_interaction(event.item, event.trend * is_first_interaction)
        elif event.weight >= 0:
            self.item_filter.record_interaction(event.item, ZERO)
            self.members.trending.retract_events(event)
        self.history.record_event(event)

    @kernel
    def _is_time_dependent(self) -> bool:
        """Return whether a ranking can change with `Query.now` alone."""
        has_expiry = self.item_filter.has_restrictions or self.history.interactions.has_seen_ttl()
        return has_expiry or self.members.uses_time

    def snapshot(self, prefix: str = "") -> dict[str, np.ndarray]:
        return super().snapshot(prefix) | {f"{prefix}features": pack_names(self.members.feature_layout.names)}

    def restore(self, arrays: Arrays, prefix: str = "") -> None:
        """Match members and features by name. Those that the snapshot lacks start empty, with weight 0."""
        stored_features = unpack_names(arrays[f"{prefix}features"])
        self.members.activate_stored(arrays, f"{prefix}members.", stored_features)
        features = self.members.feature_layout.names
        overrides: dict[str, Any] = self.stackers.reindex_weights(
            arrays, f"{prefix}stackers.", stored_features, features
        )
        if stored_features != features or not self.visit_buffer.can_restore(arrays, f"{prefix}visit_buffer."):
            overrides[f"{prefix}visit_buffer"] = None
        super().restore(ChainMap(overrides, cast(dict[str, np.ndarray], arrays)), prefix)
        self.mark_dirty()
