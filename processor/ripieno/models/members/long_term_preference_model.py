"""Long-term preferences, modelled from a user's full history."""

from typing import ClassVar

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.random import splitmix
from ripieno.compute.state import aligned_zeros
from ripieno.models.event import Event
from ripieno.models.members.set_member import SetMember
from ripieno.models.tables.history import TARGET_VISIT, History, Query
from ripieno.models.tables.interactions import sample_items
from ripieno.models.tables.proposals import Proposals
from ripieno.settings.model import ModelSettings

_VISIT_START_SAMPLE_SIZE, _IN_VISIT_SAMPLE_SIZE = 2048, 64
"""Maximum number of history items in a query at the start of a visit, and within a visit."""


class LongTermPreferenceModel(SetMember):
    """A low-rank item-item model of full histories, trained by `SetLearner`.

        P(i) = softmax(query(the user's items) · output(i))

    A user's first interaction with an item is an example, with a sample of their other items as context. It
    retrieves only at the start of a visit.
    """

    NAME = "taste"
    SOURCES: ClassVar = {"taste": None}

    def __init__(self, settings: ModelSettings, history: History) -> None:
        super().__init__(settings, history, 1)
        self._query_items = aligned_zeros(np.uint32, _VISIT_START_SAMPLE_SIZE)

    @kernel
    def propose(self, query: Query, proposals: Proposals) -> None:
        max_sample_size = _VISIT_START_SAMPLE_SIZE if query.target == TARGET_VISIT else _IN_VISIT_SAMPLE_SIZE
        items = self._query_items[:max_sample_size]
        sample_size = sample_items(self._history.get_interactions(query), 0, items)
        self.learner.build_query_vector(query.user, items[:sample_size], self._query_vector)
        if query.target == TARGET_VISIT:
            self.retriever.retrieve_top_k(self._query_vector, query, proposals, self.source)

    @kernel
    def learn(self, event: Event, query: Query) -> None:
        interactions = self._history.interactions
        if not event.is_backfill:
            self.retriever.record_access(event.item)
        if query.size and not interactions.get_count(event.user, event.item):
            sample_size = sample_items(
                interactions.get_user_table(event.user),
                splitmix(self.learner.key, event.seq) >> 1,
                self._sampled_items,
            )
            self.learner.learn(event, self._sampled_items[:sample_size])
