"""Aggregation of the nodes' votes, stored per user."""

from typing import ClassVar

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.state import aligned_zeros, per_item
from ripieno.compute.top_k import select_top_k
from ripieno.compute.vectors import ONE, ZERO, fill_row, float32, mask_padding
from ripieno.models.members.member import Member
from ripieno.models.mode import get_ranking_mode
from ripieno.models.node.local_model import Votes
from ripieno.models.tables.history import History, Query
from ripieno.models.tables.proposals import Proposals
from ripieno.models.tables.slots import SlotMap
from ripieno.models.tables.user_lists import UserLists
from ripieno.settings.model import ModelSettings

_MAX_STORED_VOTES = 64
_MIN_SCORE = float32(1e-9)
"""Lower bound of a stored score: proposals must be positive, but ISGD votes can be negative."""


class NodeEnsemble(Member):
    """Bagging over user clusters: the mean vote of the local models that a user is assigned to.

    score(i) = Σ vote(n, i) / |N|,  over the set N of nodes n that voted for the user
    """

    NAME = "nodes"
    SOURCES: ClassVar = {"nodes": 1e-3}
    USES_TIME = False

    def __init__(self, settings: ModelSettings, history: History) -> None:
        super().__init__(settings, history)
        keeps_all_votes = get_ranking_mode(settings).KEEPS_ALL_VOTES
        self.votes = UserLists(_MAX_STORED_VOTES, has_scores=True, is_persistent=keeps_all_votes)
        self._read_offsets = aligned_zeros(np.int64, settings.nodes)
        """Offset of each node's next unread vote in `Votes.items` and `Votes.scores`."""
        self._slots = SlotMap()
        self._vote_sums = per_item(np.float32)
        self._top_slots = aligned_zeros(np.uint32, _MAX_STORED_VOTES)

    @kernel
    def merge_user(self, user: int, visitor: int) -> None:
        if self.votes.row_by_user[visitor]:
            self.votes.transfer_row(user, visitor)

    @kernel
    def reset_read_offsets(self, votes: Votes) -> None:
        """Point each node's read offset at its first vote in the batch `votes`.

        `aggregate_votes` must then be called for every event and phase of the batch, in order.
        """
        sizes, offset = votes.sizes.reshape(len(self._read_offsets), -1), 0
        for node in range(len(self._read_offsets)):
            self._read_offsets[node] = offset
            for size in sizes[node]:
                offset += size

    @kernel
    def aggregate_votes(self, user: int, votes: Votes, event_index: int, phase: int) -> bool:
        """Store the top items by mean vote for one event, and return whether any node voted.

        Args:
            user: The event's user.
            votes: All nodes' votes for the batch.
            event_index: Index of the event in the batch.
            phase: `BEFORE_EVENT` or `AFTER_EVENT`.
        """
        if not self.active:
            return False
        slots, sums, voter_count = self._slots, self._vote_sums, 0
        for node, start in enumerate(self._read_offsets):
            end = self._read_offsets[node] = (
                start + votes.sizes[node * len(votes.sizes) // len(self._read_offsets) + event_index, phase]
            )
            slots.add_scores(votes.items[start:end], votes.scores[start:end], ONE, sums)
            voter_count += end > start
        if not voter_count:
            return False
        mask_padding(sums, slots.size)
        top_count = select_top_k(sums, slots.size, _MAX_STORED_VOTES, self._top_slots)
        row = self.votes.acquire_row(user)
        items, scores, scale = self.votes.items[row], self.votes.scores[row], ONE / float32(voter_count)
        for position in range(_MAX_STORED_VOTES):
            slot = self._top_slots[position] * (position < top_count)
            items[position], scores[position] = slots.items[slot], max(sums[slot] * scale, _MIN_SCORE)
        fill_row(sums, slots.size, ZERO)
        slots.clear()
        return True

    @kernel
    def propose(self, query: Query, proposals: Proposals) -> None:
        row = self.votes.row_by_user[query.user]
        proposals.add(self.source, self.votes.items[row], self.votes.scores[row], ONE)
