"""A node's local model: it learns the events that are routed to it, and votes on its users' next items."""

from typing import NamedTuple

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.random import splitmix
from ripieno.compute.state import State, aligned_zeros, per_item, per_user
from ripieno.compute.struct import Struct
from ripieno.models.event import Event, RoutedBatch, read_event, replace_item
from ripieno.models.learners import LEARNERS
from ripieno.models.learners.sequence_learner import CONTEXT_SIZE
from ripieno.models.learners.set_learner import MAX_SAMPLE_SIZE
from ripieno.models.mode import get_ranking_mode
from ripieno.models.node.shortlist import Shortlist
from ripieno.models.records import AFTER_EVENT, BEFORE_EVENT
from ripieno.models.tables.interactions import SEEN_AT, InteractionTable, sample_items
from ripieno.models.tables.recent_items import RecentItems, count_items
from ripieno.settings.model import ModelSettings

_HISTORY_SAMPLE_SIZE = 256
_REFRESHES_PER_EVENT = 4
"""Shortlist vectors that each event refreshes, for learners that also update other items' vectors."""


class Votes(NamedTuple):
    """The votes of one or more nodes for a batch of events, concatenated by node, event and phase."""

    sizes: np.ndarray
    """The number of votes: a row for each node and event, and a column for each phase."""
    items: np.ndarray
    scores: np.ndarray


class VoteCursor(Struct):
    """The write position in a `Votes` that several nodes fill in turn."""

    def __init__(self) -> None:
        self.has_capacity = True
        self.row = self.vote_count = 0


class LocalModel(State):
    """The model of node `node_index`. Unless it `publishes_lists`, it skips votes that no test needs."""

    DERIVED = ("max_votes", "max_catch_up_events")

    def __init__(self, settings: ModelSettings, node_index: int, publishes_lists: bool = True) -> None:
        self.learner = LEARNERS[settings.learner](settings, splitmix(settings.seed, node_index))
        self.shortlist = Shortlist(self.learner.width, settings.shortlist)
        self.recent_items = RecentItems(max(CONTEXT_SIZE, settings.catch_up))
        self.interactions = InteractionTable(SEEN_AT)
        self.max_votes = settings.votes
        self.max_catch_up_events = settings.catch_up
        self.is_assigned_user = per_user(np.bool_)
        self.missed_event_counts = per_user(np.uint8)
        self.refresh_slot = 0
        self._should_vote_before = get_ranking_mode(settings).VOTES_BEFORE_EVENT
        self._should_vote_after = publishes_lists or not self._should_vote_before
        self._node_index, self._vote_count = node_index, 0
        self._sampled_items = aligned_zeros(np.uint32, _HISTORY_SAMPLE_SIZE)
        self._top_slots = per_item(np.uint32)

    @kernel
    def merge_user(self, user: int, visitor: int) -> None:
        self.is_assigned_user[user] |= self.is_assigned_user[visitor]

    @kernel
    def check_capacity(self, events: np.ndarray, cursor: VoteCursor) -> None:
        cursor.has_capacity &= self.interactions.has_capacity(events)

    @kernel
    def process_events(self, batch: RoutedBatch, out: Votes, cursor: VoteCursor) -> None:
        """Learn `batch`, write this node's votes to `out` at `cursor`, and advance `cursor`."""
        seq, events = batch.first_seq, batch.events
        multiplicities, is_voter = batch.multiplicities[self._node_index], batch.voters[self._node_index]
        votes = Votes(sizes=out.sizes[cursor.row :], items=out.items, scores=out.scores)
        self._vote_count = cursor.vote_count
        for event_index in range(len(events)):
            event = read_event(seq, events, event_index)
            user = event.user
            if self._should_vote_before and self.is_assigned_user[user]:
                self._enqueue_query(event, 2 * event_index + BEFORE_EVENT, votes)
            for _ in range(multiplicities[event_index]):
                self._learn_event(event, 0, votes)
            self.interactions.add_event(event)
            if event.weight >= 0 and not event.is_backfill:
                self.recent_items.push_front(user, event.item)
                missed_count = self.missed_event_counts[user] + (multiplicities[event_index] == 0)
                max_count = self.max_catch_up_events * (event.trend > 0)
                self.missed_event_counts[user] = min(missed_count, max_count)
            self.is_assigned_user[user] = is_voter[event_index]
            if is_voter[event_index]:
                if event.trend:
                    self._learn_missed_events(event, votes)
                if self._should_vote_after:
                    self._enqueue_query(event, 2 * event_index + AFTER_EVENT, votes)
        self._flush_queries(votes)
        cursor.row, cursor.vote_count = cursor.row + len(events), self._vote_count

    @kernel
    def _learn_missed_events(self, event: Event, votes: Votes) -> None:
        """Learn the most recent events that the user had before joining this node."""
        recent_items = self.recent_items.get_view(event.user).items
        missed_count = min(self.missed_event_counts[event.user], count_items(recent_items))
        for history_offset in range(missed_count, 0, -1):
            self._learn_event(replace_item(event, recent_items[history_offset - 1]), history_offset, votes)
        self.missed_event_counts[event.user] = 0

    @kernel
    def _learn_event(self, event: Event, history_offset: int, votes: Votes) -> None:
        """Learn `event`, in the context of its user's history without the newest `history_offset` items."""
        shortlist, learner = self.shortlist, self.learner
        if shortlist.is_full(1 + _REFRESHES_PER_EVENT):
            self._flush_queries(votes)
        recent_items = self.recent_items.get_view(event.user).items[history_offset:]
        if learner.uses_full_history:
            table, seed = self.interactions.get_user_table(event.user), splitmix(0, event.seq) >> 1
            count = sample_items(table, seed, self._sampled_items[:MAX_SAMPLE_SIZE])
            recent_items = self._sampled_items[:count]
        learner.learn(event, recent_items)
        shortlist.enqueue_update(
            shortlist.slots.record_access(event.item), learner.output_vectors[event.item]
        )
        for _ in range(_REFRESHES_PER_EVENT * learner.updates_other_items):
            self.refresh_slot = self.refresh_slot % (shortlist.slots.size - 1) + 1
            shortlist.enqueue_update(
                self.refresh_slot, learner.output_vectors[shortlist.slots.items[self.refresh_slot]]
            )

    @kernel
    def _enqueue_query(self, event: Event, tag: int, votes: Votes) -> None:
        """Queue a vote for the user of `event`. `tag` is twice the event's index, plus the phase."""
        shortlist, queries = self.shortlist, self.shortlist.queries
        if shortlist.is_full(0):
            self._flush_queries(votes)
        recent_items = self.recent_items.get_view(event.user).items
        table = self.interactions.get_user_table(event.user)
        if self.learner.uses_full_history:
            recent_items = self._sampled_items[: sample_items(table, 0, self._sampled_items)]
        if self.learner.build_query_vector(event.user, recent_items, queries.vectors[queries.count]):
            scores = queries.scores[shortlist.enqueue_query(tag)]
            self.interactions.mask_seen(table, event.now, shortlist.slots, scores)

    @kernel
    def _flush_queries(self, votes: Votes) -> None:
        """Score the queued queries together, and append their best items to `votes`."""
        shortlist, queries, top_slots = self.shortlist, self.shortlist.queries, self._top_slots
        shortlist.score_queries()
        for row in range(queries.count):
            shortlist.finalize_query(row)
            scores, size, offset = queries.scores[row], queries.slot_counts[row], self._vote_count
            vote_count = self.learner.select_votes(
                scores, size, self.max_votes or size, top_slots, votes.scores[offset:]
            )
            for index in range(vote_count):
                votes.items[offset + index] = shortlist.items[top_slots[index]]
            votes.sizes[queries.tags[row] // 2, queries.tags[row] % 2] = vote_count
            self._vote_count += vote_count
        shortlist.flush_updates()
