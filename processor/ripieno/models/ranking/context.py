"""The ranking context: the inputs and the intermediate results of ranking for one query."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from ripieno.compute.kernel import kernel
from ripieno.compute.state import ScratchState, aligned_zeros
from ripieno.models.ranking.stackers import StackerScores
from ripieno.models.tables.candidates import Candidates
from ripieno.models.tables.history import HISTORY_DEPTH, Query
from ripieno.models.tables.proposals import MAX_PROPOSALS, Proposals
from ripieno.models.tables.request_filter import RequestFilter

_NO_REVISION = -1
_MAX_PROPOSALS_PER_CART_ITEM = 1024


class RankingContext(ScratchState):
    """Preallocated buffers that are passed to every ranking step, so that the model holds no request state.

    The caller writes `query` and `request_filter`. Retrieval writes `proposals`, pre-ranking selects
    `candidates`, and ranking writes their features and `scores`. The results stay valid until the next
    `Stack.rank_candidates` on this context. Training and serving each own a context.

    Args:
        source_count: The number of retrieval sources.
        feature_count: The maximum number of features.
        candidate_count: The maximum number of candidates, a multiple of `LANES`.
        request_filter: The filter of the request. Contexts that rank for the same request share it.
    """

    def __init__(
        self, source_count: int, feature_count: int, candidate_count: int, request_filter: RequestFilter
    ) -> None:
        self.query = Query()
        self.cart_item_query = Query()
        """A query of one item of the cart in `query`."""
        self.request_filter = request_filter
        self.proposals = Proposals(source_count)
        self.candidates = Candidates(feature_count, candidate_count)
        self.scores = StackerScores(candidate_count)
        self.has_scores = False
        """If false, the candidates are ranked by their pre-ranking scores, and have no features."""
        self.cache_key = CacheKey(self.query)

    @contextmanager
    def expand_for_cart(self, item_count: int) -> Iterator[None]:
        """Within the block, `query` holds `item_count` items, and `proposals` all that they retrieve."""
        history_items = self.query.items
        self.cache_key.clear()
        try:
            self.query.items = np.zeros(max(item_count, HISTORY_DEPTH), np.uint32)
            self.proposals.set_capacity(MAX_PROPOSALS + _MAX_PROPOSALS_PER_CART_ITEM * item_count)
            yield
        finally:
            self.query.items = history_items
            self.proposals.set_capacity(MAX_PROPOSALS)


class CacheKey(ScratchState):
    """The inputs from which the results in a context were computed.

    It covers every public scalar field of `query`, so a new field is part of the key without a change here.
    `query.items` follows from the user and the model's revision.
    """

    def __init__(self, query: Query) -> None:
        self._query_words, self._word_indices = query.locate_public_scalars()
        self._stored_words = aligned_zeros(np.int64, len(self._word_indices))
        self._revision = _NO_REVISION
        self._time_ms = self._min_count = 0

    @kernel
    def is_match(self, revision: int, time_ms: int, min_count: int) -> bool:
        """Return whether the query and the arguments equal those of the last `store`."""
        is_equal = (revision, time_ms, min_count) == (self._revision, self._time_ms, self._min_count)
        for index, word_index in enumerate(self._word_indices):
            is_equal &= self._stored_words[index] == self._query_words[word_index]
        return is_equal

    @kernel
    def store(self, revision: int, time_ms: int, min_count: int) -> None:
        """Record the query, the model's `revision`, and the `time_ms` and `min_count` of the ranking."""
        self._revision, self._time_ms, self._min_count = revision, time_ms, min_count
        for index, word_index in enumerate(self._word_indices):
            self._stored_words[index] = self._query_words[word_index]

    @kernel
    def clear(self) -> None:
        self._revision = _NO_REVISION
