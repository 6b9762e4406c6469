"""Prequential evaluation: the ranker's loop, which tests on each event and then trains on it."""

from typing import NamedTuple

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.state import aligned_zeros
from ripieno.compute.struct import Struct
from ripieno.models.event import Event, read_event
from ripieno.models.node.local_model import Votes
from ripieno.models.ranking.context import RankingContext
from ripieno.models.ranking.reranker import Reranker
from ripieno.models.ranking.stack import Stack
from ripieno.models.records import AFTER_EVENT, BEFORE_EVENT, CUTOFF, TEST_DTYPE
from ripieno.models.tables.history import SAME_INSTANT, TARGET_VISIT, UNKNOWN_GAP, classify_gap

SCHEDULE_DTYPE = np.dtype([("plan_index", np.int64), ("seed", np.int64)])
"""How to re-rank one published list: see `Reranker.begin_list`."""

_CORRELATION_INTERVAL = 64
"""Correlations are updated once in this many training examples."""

_SUBSAMPLING_STEP_EVENTS, _MAX_SUBSAMPLING_FACTOR = 500_000, 32
"""The heads have few weights, so after n steps of this many events they train on one event in n² + 1."""
_VISIT_INTERVAL_DIVISOR = 4
"""Return visits are rarer than events, so they are subsampled about this many times less."""


class RankerBatch(NamedTuple):
    """Consecutive events, and which lists this ranker makes for them."""

    first_seq: int
    events: np.ndarray
    """Records of `EVENT_DTYPE`."""
    is_assigned_user: np.ndarray
    """By user: whether this ranker tests and publishes for them."""
    list_length: int
    """`rules.list_length`."""
    schedule: np.ndarray
    """A `SCHEDULE_DTYPE` record for each event, or none if published lists are not re-ranked."""


class BatchResults(NamedTuple):
    """A row for each event of an assigned user. Lists are padded with item 0."""

    tests: np.ndarray
    """Records of `TEST_DTYPE`."""
    lists: np.ndarray
    """By event and phase: the model's `CUTOFF` items, then the baseline's."""
    hits: np.ndarray
    """By event and scorer: whether that scorer's own list has the event's item."""
    published_items: np.ndarray
    published_scores: np.ndarray


class PrequentialLoop(Struct):
    """Runs batches of events through `stack`, in a `context` and a `reranker` of its own.

    Rankers partition the users for testing and publishing, but all train on the same events, so their models
    are equal. Initially they train on one event in `training_interval`.
    """

    def __init__(
        self, stack: Stack, context: RankingContext, reranker: Reranker, training_interval: int
    ) -> None:
        self.stack = stack
        self.result_count = 0
        """The number of rows of the current batch's `BatchResults` that are written."""
        self._context, self._reranker = context, reranker
        self._training_interval = training_interval
        self._trains_rankers, self._fills_lists = stack.mode.TRAINS_RANKERS, stack.mode.FILLS_LISTS
        self._unused_scores = aligned_zeros(np.float32, CUTOFF)

    def allocate_results(self, event_count: int, published_length: int) -> BatchResults:
        """Return zeroed results for `event_count` events. A `published_length` of 0 publishes no lists."""
        return BatchResults(
            tests=np.zeros(event_count, TEST_DTYPE),
            lists=np.zeros((event_count, 2, 2 * CUTOFF), np.uint32),
            hits=np.zeros((event_count, len(self.stack.diagnostics.scorer_names)), np.bool_),
            published_items=np.zeros((event_count, published_length), np.uint32),
            published_scores=np.zeros((event_count, published_length), np.float32),
        )

    def process_events(
        self, batch: RankerBatch, start: int, end: int, votes: Votes, results: BatchResults
    ) -> None:
        """Process `batch.events[start:end]`, and append to `results`. A batch's slices must come in order."""
        stack = self.stack
        stack.before_events()
        while (start := self._process_until_blocked(batch, start, end, votes, results)) < end:
            stack.history.interactions.grow_pool()
            if not (stack.repeats_allowed or batch.events[start]["marks_seen"]):
                stack.allow_repeats()
                stack.before_events()

    @kernel
    def _process_until_blocked(
        self, batch: RankerBatch, start: int, end: int, votes: Votes, results: BatchResults
    ) -> int:
        """Return the index of the first event that needs Python code to run first, or `end`.

        That is the case if the interaction table must grow, and at the first event that allows repeats by not
        marking its item as seen.
        """
        stack, query = self.stack, self._context.query
        min_count = max(CUTOFF, batch.list_length) if self._fills_lists else 0
        if not start:
            self.result_count = 0
            stack.members.nodes.reset_read_offsets(votes)
        if not stack.history.interactions.has_capacity(batch.events[start:end]):
            return start
        for index in range(start, end):
            event = read_event(batch.first_seq, batch.events, index)
            if not (stack.repeats_allowed or event.marks_seen):
                return index
            is_assigned = batch.is_assigned_user[event.user]
            stack.record_votes(event.user, votes, index, BEFORE_EVENT)
            self._test_and_train(event, is_assigned, min_count, results)
            if event.is_backfill:
                stack.history.build_training_query(query, event)
            stack.learn_event(event, query)
            stack.baseline.count_event(event)
            stack.record_votes(event.user, votes, index, AFTER_EVENT)
            if is_assigned:
                if results.published_items.shape[1]:
                    self._write_published_list(event, batch.schedule[index:], min_count, results)
                self.result_count += 1
        return end

    @kernel
    def _test_and_train(self, event: Event, is_assigned: bool, min_count: int, results: BatchResults) -> None:
        """Rank for the user just before `event`, record the test, and train the rankers on that ranking."""
        stack, context = self.stack, self._context
        gap_ms = stack.history.get_gap_ms(event.user, event.time)
        stack.history.build_query(context.query, event.user, event.now, gap_ms)
        starts_visit = context.query.target == TARGET_VISIT

        is_scored = event.weight >= 0 and not event.is_backfill
        is_scored = is_scored and not stack.history.interactions.is_seen(event.user, event.item, event.now)
        is_trainable = self._trains_rankers and event.updates_global_model and not event.is_backfill
        subsampling = min(1 + (event.seq // _SUBSAMPLING_STEP_EVENTS) ** 2, _MAX_SUBSAMPLING_FACTOR)
        interval = self._training_interval * subsampling
        should_train = is_scored and is_trainable and event.seq % interval == 0
        is_sampled_visit = starts_visit and event.seq % (1 + interval // _VISIT_INTERVAL_DIVISOR) == 0
        should_buffer_visit = is_trainable and is_sampled_visit and stack.visit_buffer.has_capacity(event.now)

        # Every ranker tests the baseline on the first event of a visit, since those hits are stored state.
        is_first_in_visit, baseline_hit_mask = starts_visit or gap_ms == UNKNOWN_GAP, 0
        if is_scored and (is_assigned or is_first_in_visit):
            baseline_hit_mask = stack.baseline.test_event(event)

        if is_assigned or should_train or should_buffer_visit:
            stack.rank_candidates(context, min_count)
        if is_assigned:
            self._write_test(event, is_scored, gap_ms, results)
            results.tests[self.result_count].baseline_hit_mask = baseline_hit_mask
        if is_first_in_visit:
            stack.baseline.record_visit_hits(baseline_hit_mask)
        if should_train:
            if event.seq // interval % _CORRELATION_INTERVAL == 0:
                stack.diagnostics.update_correlations(context)
            stack.train_rankers(context, gap_ms, event)
        if should_buffer_visit:
            stack.start_visit(context, event)
        if is_scored and is_trainable:
            stack.visit_buffer.record_event(event)

    @kernel
    def _write_test(self, event: Event, is_scored: bool, gap_ms: int, results: BatchResults) -> None:
        stack, context, row = self.stack, self._context, self.result_count
        test, lists = results.tests[row], results.lists[row, BEFORE_EVENT]
        test.seq, test.user, test.item, test.type = event.seq, event.user, event.item, event.type
        test.is_scored, test.is_backfill = is_scored, event.is_backfill
        is_learned = event.updates_global_model and (event.is_backfill or event.trend > 0)
        test.is_rate_limited = event.weight >= 0 and not is_learned
        test.gap_category = SAME_INSTANT if event.is_backfill else classify_gap(gap_ms)
        stack.write_top_items(context, gap_ms, lists[:CUTOFF], self._unused_scores)
        stack.diagnostics.write_hits(context, event.item, results.hits[row])
        if gap_ms:
            stack.baseline.write_list(event.user, event.now, lists[CUTOFF:])

    @kernel
    def _write_published_list(
        self, event: Event, schedule: np.ndarray, min_count: int, results: BatchResults
    ) -> None:
        """Rank for the user just after `event`, and re-rank by `schedule[0]` unless `schedule` is empty."""
        stack, context, row = self.stack, self._context, self.result_count
        items, scores = results.published_items[row], results.published_scores[row]
        stack.history.build_query(context.query, event.user, event.now, UNKNOWN_GAP)
        if len(schedule):
            self._reranker.write_user_list(
                UNKNOWN_GAP, schedule[0].plan_index, schedule[0].seed, 0, items, scores
            )
        else:
            stack.rank_candidates(context, min_count)
            stack.write_top_items(context, UNKNOWN_GAP, items, scores)
        lists = results.lists[row, AFTER_EVENT]
        for position, item in enumerate(items[:CUTOFF]):
            lists[position] = item
        stack.baseline.write_list(event.user, event.now, lists[CUTOFF:])
