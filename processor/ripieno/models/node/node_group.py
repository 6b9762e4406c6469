"""Several local models that process the same batch of events in one kernel call."""

from collections.abc import Sequence

import numpy as np

from ripieno.compute.dispatch import MethodTable
from ripieno.compute.kernel import kernel
from ripieno.compute.struct import Struct
from ripieno.models.event import EVENT_DTYPE, RoutedBatch
from ripieno.models.node.local_model import LocalModel, VoteCursor, Votes

_EMPTY_BATCH = RoutedBatch(
    first_seq=0,
    events=np.zeros(0, EVENT_DTYPE),
    multiplicities=np.zeros((0, 0), np.uint8),
    voters=np.zeros((0, 0), np.bool_),
)


class NodeGroup(Struct):
    """Runs `models` in order, and concatenates their votes."""

    def __init__(self, models: Sequence[LocalModel]) -> None:
        self._models, self._cursor = models, VoteCursor()
        self._capacity_checks = MethodTable("check_capacity", _EMPTY_BATCH.events, self._cursor)
        self._event_processors = MethodTable(
            "process_events", _EMPTY_BATCH, self._allocate_votes(0), self._cursor
        )
        self._capacity_checks.bind(models)
        self._event_processors.bind(models)

    def process_events(self, batch: RoutedBatch) -> Votes:
        """Learn `batch` in every model, and return their votes."""
        votes = self._allocate_votes(len(batch.events))
        while (count := self._try_process_events(batch, votes)) < 0:
            for model in self._models:
                model.interactions.grow_pool()
        return Votes(sizes=votes.sizes, items=votes.items[:count], scores=votes.scores[:count])

    def _allocate_votes(self, event_count: int) -> Votes:
        row_count, model = len(self._models) * event_count, self._models[0]
        capacity = 2 * row_count * (model.max_votes or len(model.shortlist.items))
        return Votes(
            sizes=np.zeros((row_count, 2), np.uint32),
            items=np.empty(capacity, np.uint32),
            scores=np.empty(capacity, np.float32),
        )

    @kernel
    def _try_process_events(self, batch: RoutedBatch, votes: Votes) -> int:
        """Return the number of votes written, or -1, with nothing learned, if a model's table must grow."""
        cursor = self._cursor
        cursor.has_capacity, cursor.row, cursor.vote_count = True, 0, 0
        self._capacity_checks.call_all((batch.events, cursor))
        if not cursor.has_capacity:
            return -1
        self._event_processors.call_all((batch, votes, cursor))
        return cursor.vote_count
